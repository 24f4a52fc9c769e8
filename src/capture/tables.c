/*
 * tables.c
 *	  What the output plugin knows about each table.
 *
 * Entries are built under the historic snapshot, so they say what was published, and in which
 * shape, when the change was made.
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "capture/tables.h"
#include "catalog/capture.h"

typedef struct TableEntry
{
	Oid relid;
	CapturedTable *table; /* NULL if it is not published */
} TableEntry;

static HTAB *entries;

/* An invalidation can arrive while its table is in use, so the memory waits here. */
static MemoryContext retired;

static void
retire(TableEntry *entry)
{
	if (entry->table != NULL)
		MemoryContextSetParent(entry->table->context, retired);
	hash_search(entries, &entry->relid, HASH_REMOVE, NULL);
}

static void
invalidate(Datum argument, Oid relid)
{
	HASH_SEQ_STATUS scan;
	TableEntry *entry;

	if (OidIsValid(relid))
	{
		entry = hash_search(entries, &relid, HASH_FIND, NULL);
		if (entry != NULL)
			retire(entry);
		return;
	}
	hash_seq_init(&scan, entries);
	while ((entry = hash_seq_search(&scan)) != NULL)
		retire(entry);
}

/* Renaming a schema invalidates no table. */
static void
invalidate_names(Datum argument, int cache, uint32 hash)
{
	invalidate(argument, InvalidOid);
}

void
captured_tables_init(void)
{
	HASHCTL options = {.keysize = sizeof(Oid), .entrysize = sizeof(TableEntry)};

	entries = hash_create("replicate captured tables", 256, &options, HASH_ELEM | HASH_BLOBS);
	retired = AllocSetContextCreate(TopMemoryContext, "retired tables", ALLOCSET_SMALL_SIZES);
	CacheRegisterRelcacheCallback(invalidate, (Datum) 0);
	CacheRegisterSyscacheCallback(NAMESPACEOID, invalidate_names, (Datum) 0);
}

/*
 * Any catalog access fails if the transaction being streamed has meanwhile been aborted, and
 * decoding goes on after that.  The table counts as retired until it is complete.
 */
static CapturedTable *
build_table(Relation relation)
{
	MemoryContext context = AllocSetContextCreate(retired, "captured table", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	List *articles = capture_articles_of(RelationGetRelid(relation), true);
	CapturedTable *table = NULL;

	if (articles != NIL)
	{
		table = palloc0(sizeof(CapturedTable));
		table->context = context;
		table->encoder = row_create_encoder(relation, shape_of_relation(relation, articles));
		table->shape = shape_encode(table->encoder->shape);
		MemoryContextSetParent(context, CacheMemoryContext);
	}
	MemoryContextSwitchTo(caller);
	return table;
}

/* Returns NULL unless the table is published.  The result lasts until the next call. */
CapturedTable *
captured_table(Relation relation)
{
	Oid relid = RelationGetRelid(relation);
	TableEntry *entry = hash_search(entries, &relid, HASH_FIND, NULL);
	CapturedTable *table;

	if (entry != NULL)
		return entry->table;
	MemoryContextDeleteChildren(retired);
	table = build_table(relation);
	entry = hash_search(entries, &relid, HASH_ENTER, NULL);
	entry->table = table;
	return table;
}
