/*
 * link.c
 *	  What this node knows of the one whose changes it receives.
 *
 * A session keeps this until any relation's cache entry is invalidated, which those who change our
 * tables see to.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/json.h"
#include "utils/memutils.h"

#include "catalog/query.h"
#include "conflict/link.h"

typedef struct InboundEntry
{
	uint64 hash; /* of the shape */
	Inbound *inbound;
} InboundEntry;

static MemoryContext context = NULL;
static Link *cached = NULL;
static HTAB *tables;
static bool is_stale = false;

static void
note_invalidation(Datum argument, Oid relid)
{
	is_stale = true;
}

static Link *
read_link(int32 node)
{
	Rows *rows = catalog_query("SELECT * FROM replicate.describe_link($1::int)",
							   PARAMETERS(integer_to_text(node)));
	Link *link = palloc(sizeof(Link));

	*link = (Link){
		.publication = (int32) rows_integer(rows, 0, "publication"),
		.role = writers_parse_role(rows_text(rows, 0, "role")),
		.own_node = (int32) rows_integer(rows, 0, "own_node"),
		.node = node,
		.keeps_versions = rows_boolean(rows, 0, "keeps_versions"),
		.sends_verdicts = rows_boolean(rows, 0, "sends_verdicts"),
		.meets_doubts = rows_boolean(rows, 0, "meets_doubts"),
		.horizon = rows_integer(rows, 0, "horizon"),
		.priorities = rows,
	};
	return link;
}

/* The result, and all that is found through it, lasts until the next call. */
const Link *
link_load(int32 node)
{
	HASHCTL options = {.keysize = sizeof(uint64), .entrysize = sizeof(InboundEntry)};
	MemoryContext caller;

	if (cached != NULL && cached->node == node && !is_stale)
		return cached;
	if (context == NULL)
	{
		context = AllocSetContextCreate(TopMemoryContext, "link", ALLOCSET_DEFAULT_SIZES);
		CacheRegisterRelcacheCallback(note_invalidation, (Datum) 0);
	}
	cached = NULL;
	is_stale = false;
	MemoryContextReset(context);
	caller = MemoryContextSwitchTo(options.hcxt = context);
	tables = hash_create("inbound tables", 64, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	cached = read_link(node);
	MemoryContextSwitchTo(caller);
	return cached;
}

static char *
column_names(const Shape *shape)
{
	StringInfo names = makeStringInfo();

	for (int i = 0; i < shape->ncolumns; i++)
	{
		appendStringInfoString(names, i > 0 ? "," : "");
		escape_json(names, shape->columns[i].name);
	}
	return psprintf("[%s]", names->data);
}

static Inbound *
read_inbound(const Link *link, Shape *shape)
{
	Rows *rows = catalog_query(
		"SELECT * FROM replicate.inbound_columns($1::int, $2, $3::jsonb) ORDER BY ordinal",
		PARAMETERS(integer_to_text(link->publication), shape->name, column_names(shape)));
	Inbound *inbound = palloc0(sizeof(Inbound));

	inbound->shape = shape;
	if (rows->count == 0)
		return inbound;
	inbound->relid = (Oid) rows_integer(rows, 0, "relid");
	inbound->rule = (Rule){(Resolver) rows_integer(rows, 0, "resolver"), rows_text(rows, 0, "rule"),
						   .tracks_columns = rows_boolean(rows, 0, "tracks_columns")};
	if (link->role == NODE_PEER)
		inbound->fills = catalog_query("SELECT * FROM replicate.inbound_fills($1::oid)",
									   PARAMETERS(integer_to_text(inbound->relid)));
	inbound->attnums = palloc(shape->ncolumns * sizeof(AttrNumber));
	for (int i = 0; i < shape->ncolumns; i++)
	{
		inbound->attnums[i] = (AttrNumber) rows_integer(rows, i, "attnum");
		if (rows_boolean(rows, i, "is_additive"))
			inbound->rule.additive = bms_add_member(inbound->rule.additive, inbound->attnums[i]);
	}
	return inbound;
}

const Inbound *
link_find_table(const Link *link, Bytes shape)
{
	uint64 hash = hash_bytes_extended((const unsigned char *) shape.data, shape.size, 0);
	InboundEntry *entry = hash_search(tables, &hash, HASH_FIND, NULL);

	if (entry == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(context);
		Inbound *inbound = read_inbound(link, shape_decode(shape));

		entry = hash_search(tables, &hash, HASH_ENTER, NULL);
		entry->inbound = inbound;
		MemoryContextSwitchTo(caller);
	}
	return entry->inbound;
}

/* A node that has left has none. */
double
link_priority(const Link *link, int32 node)
{
	for (int i = 0; i < link->priorities->count; i++)
		if (rows_integer(link->priorities, i, "node") == node)
			return strtod(rows_text(link->priorities, i, "priority"), NULL);
	return 0;
}

/*
 * A key without a row cannot be locked, so the transactions that receive for one publication take
 * turns.  That also keeps them from deadlocking.
 */
void
link_take_turn(int32 publication)
{
	LockDatabaseObject(catalog_relid("writer_publications"), publication, 0, ExclusiveLock);
}
