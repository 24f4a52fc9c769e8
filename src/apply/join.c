/*
 * join.c
 *	  Decides by a parent table which rows are published.
 *
 * A change does not say what its row's parent was like, so parents are looked up in one snapshot,
 * and all changes up to that snapshot are delivered as one transaction (see worker/lockstep.c).
 * Where the snapshot misjudges a change, the parent has changed since.  The keys of such parents
 * are noted here, and their children are moved before the commit.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "executor/spi.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "apply/join.h"
#include "catalog/role.h"
#include "publisher/link.h"

/* Past this, all children are moved. */
#define MOST_KEY_BYTES (1024 * 1024)

#define MOST_KEPT_PLANS 256

/* One end of a link, in one table that has rows. */
typedef struct JoinEnd
{
	JoinLink *link;
	List *attnums;

	/* At the child's end */
	char *probe; /* selects a row if the parent with the key $1, a JSON array, is published */
	Oid role;
	char *last_key;
	bool last_answer;
} JoinEnd;

typedef struct JoinTable
{
	Oid relid;
	JoinEnd *to_parent;
	List *to_children;
} JoinTable;

struct Joins
{
	MemoryContext context;
	MemoryContext scratch;
	Cut cut;
	HTAB *tables;
	List *links;
};

/* Returns the OIDs of the tables at both ends of the links. */
List *
join_tables(const Subscription *subscription)
{
	Rows *rows = publisher_query("SELECT replicate.joined_tables($1::int) AS relid",
								 PARAMETERS(integer_to_text(subscription->publication)));
	List *relids = NIL;

	for (int row = 0; row < rows->count; row++)
		relids = lappend_oid(relids, (Oid) rows_integer(rows, row, "relid"));
	return relids;
}

static void
add_end(Joins *joins, const Rows *rows, int row)
{
	Oid relid = (Oid) rows_integer(rows, row, "relid");
	JoinEnd *end = palloc0(sizeof(JoinEnd));
	bool found;
	JoinTable *table = hash_search(joins->tables, &relid, HASH_ENTER, &found);

	if (!found)
		*table = (JoinTable){relid};
	end->link = llast(joins->links);
	for (char *rest = rows_text(rows, row, "attnums"); *rest != '}';)
		end->attnums = lappend_int(end->attnums, (int) strtol(rest + 1, &rest, 10));
	end->probe = rows_text(rows, row, "probe");
	end->role = (Oid) rows_integer(rows, row, "role");
	if (end->probe != NULL)
		table->to_parent = end;
	else
		table->to_children = lappend(table->to_children, end);
}

/* The caller has locked the tables, and keeps its transaction open until join_end(). */
Joins *
join_begin(const Subscription *subscription, const Cut *cut)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "joins", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	HASHCTL options = {.keysize = sizeof(Oid), .entrysize = sizeof(JoinTable), .hcxt = context};
	Joins *joins = palloc(sizeof(Joins));
	Rows *rows = publisher_query(
		"SELECT * FROM replicate.join_ends($1::int, $2::jsonb) ORDER BY child",
		PARAMETERS(integer_to_text(subscription->publication), subscription->parameters));

	*joins =
		(Joins){context, AllocSetContextCreate(context, "probe", ALLOCSET_DEFAULT_SIZES), *cut,
				hash_create("joined tables", 16, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT)};
	for (int row = 0; row < rows->count; row++)
	{
		Oid child = (Oid) rows_integer(rows, row, "child");

		if (joins->links == NIL || ((JoinLink *) llast(joins->links))->child != child)
		{
			JoinLink *link = palloc(sizeof(JoinLink));

			*link =
				(JoinLink){child, !rows_boolean(rows, row, "has_foreign_key"), makeStringInfo()};
			joins->links = lappend(joins->links, link);
		}
		add_end(joins, rows, row);
	}
	MemoryContextSwitchTo(caller);
	return joins;
}

void
join_end(Joins *joins)
{
	MemoryContextDelete(joins->context);
}

/* Returns a JSON array of texts, or NULL if one is null, which joins nothing. */
static char *
key_of(const JoinEnd *end, const Shape *shape, Row row)
{
	StringInfo key = makeStringInfo();
	ListCell *cell;

	foreach(cell, end->attnums)
	{
		int column = shape_find_column(shape, (AttrNumber) lfirst_int(cell));
		char *text = column < 0 ? NULL
								: value_to_text(shape->columns[column].binary_type,
												row_value_at(row, column));

		if (text == NULL)
			return NULL;
		appendStringInfoChar(key, key->len == 0 ? '[' : ',');
		escape_json(key, text);
	}
	appendStringInfoChar(key, ']');
	return key->data;
}

/* Call this while connected to SPI. */
static SPIPlanPtr
plan_of(const char *sql)
{
	static struct
	{
		char *sql;
		SPIPlanPtr plan;
	} kept[MOST_KEPT_PLANS];
	int place =
		(int) (hash_bytes((const unsigned char *) sql, (int) strlen(sql)) % MOST_KEPT_PLANS);
	Oid type = TEXTOID;
	SPIPlanPtr plan;

	if (kept[place].sql != NULL && strcmp(kept[place].sql, sql) == 0)
		return kept[place].plan;
	plan = SPI_prepare_cursor(sql, 1, &type, CURSOR_OPT_GENERIC_PLAN);
	SPI_keepplan(plan);
	if (kept[place].sql != NULL)
	{
		pfree(kept[place].sql);
		SPI_freeplan(kept[place].plan);
	}
	kept[place].sql = MemoryContextStrdup(TopMemoryContext, sql);
	return kept[place].plan = plan;
}

void
join_serve_probe(Bytes *request, StringInfo reply)
{
	Cut cut = cut_decode(request);
	Oid role = bytes_take32(request);
	char *sql = bytes_take_text(request);
	Datum key = CStringGetTextDatum(bytes_take_text(request));
	SavedRole saved;

	SPI_connect();
	PushActiveSnapshot(cut_to_snapshot(&cut));
	saved = role_assume(role);
	if (SPI_execute_plan(plan_of(sql), &key, NULL, true, 1) != SPI_OK_SELECT)
		elog(ERROR, "could not run \"%s\"", sql);
	bytes_put8(reply, SPI_processed > 0);
	role_restore(saved);
	PopActiveSnapshot();
	SPI_finish();
}

static bool
probe(const Joins *joins, const JoinEnd *end, const char *key)
{
	MemoryContext caller = MemoryContextSwitchTo(joins->scratch);
	StringInfo request = makeStringInfo();
	Bytes reply;
	bool found;

	cut_encode(&joins->cut, request);
	bytes_put32(request, end->role);
	bytes_put_text(request, end->probe);
	bytes_put_text(request, key);
	reply = publisher_call(SERVICE(join_serve_probe), request);
	found = bytes_take8(&reply);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(joins->scratch);
	return found;
}

static JoinTable
find_table(const Joins *joins, Oid relid)
{
	JoinTable *table = joins ? hash_search(joins->tables, &relid, HASH_FIND, NULL) : NULL;

	return table != NULL ? *table : (JoinTable){relid};
}

/* Is the parent of a whole row published? */
bool
join_has_parent(Joins *joins, const Shape *shape, Row row)
{
	JoinEnd *end = find_table(joins, shape->relid).to_parent;
	char *key = end != NULL ? key_of(end, shape, row) : NULL;

	/* Without a link, the table has been dropped or is about to be mended under other options. */
	if (key == NULL)
		return false;
	if (end->last_key == NULL || strcmp(end->last_key, key) != 0)
	{
		if (end->last_key != NULL)
			pfree(end->last_key);
		end->last_key = MemoryContextStrdup(joins->context, key);
		end->last_answer = probe(joins, end, key);
	}
	return end->last_answer;
}

static void
add_key(const JoinEnd *end, const Shape *shape, Row row)
{
	JoinLink *link = end->link;
	char *key = key_of(end, shape, row);

	link->has_all_keys |= link->keys->len > MOST_KEY_BYTES;
	if (key != NULL && !link->has_all_keys)
		append_item(link->keys, ",", key);
}

static bool
keeps_key(const JoinEnd *end, const Shape *shape, Row old_row, Row new_row)
{
	char *old_key = old_row ? key_of(end, shape, old_row) : NULL;
	char *new_key = new_row ? key_of(end, shape, new_row) : NULL;

	return old_key != NULL && new_key != NULL && strcmp(old_key, new_key) == 0;
}

/* The row comes to the subscriber or goes from it, and so must its children. */
void
join_note_row(Joins *joins, const Shape *shape, Row row)
{
	ListCell *cell;

	foreach(cell, find_table(joins, shape->relid).to_children)
		add_key(lfirst(cell), shape, row);
}

/* The rows are whole, and NULL where the operation has none. */
void
join_note_change(Joins *joins, const Shape *shape, JudgedRow before, JudgedRow after)
{
	JoinTable table = find_table(joins, shape->relid);
	ListCell *cell;

	/* The old parent may have entered only now, so that the subscriber lacks the children. */
	bool stays =
		before.is_published && after.is_published &&
		(table.to_parent == NULL || keeps_key(table.to_parent, shape, before.row, after.row));

	foreach(cell, table.to_children)
	{
		const JoinEnd *end = lfirst(cell);
		bool has_same_key = keeps_key(end, shape, before.row, after.row);

		/* Even a foreign key lets another row take its place before the transaction ends. */
		if (before.row != NULL && !before.is_published && !has_same_key)
			end->link->may_have_orphans = true;
		if (before.row == NULL ? !end->link->may_have_orphans : stays && has_same_key)
			continue;
		if (before.is_published)
			add_key(end, shape, before.row);
		if (after.is_published)
			add_key(end, shape, after.row);
	}
}

/* Any row of the table may have come or gone. */
void
join_note_all(Joins *joins, Oid relid)
{
	ListCell *cell;

	foreach(cell, find_table(joins, relid).to_children)
		((JoinEnd *) lfirst(cell))->link->has_all_keys = true;
}

/* Returns the JoinLinks that have keys. */
List *
join_moved_links(const Joins *joins)
{
	List *moved = NIL;
	ListCell *cell;

	foreach(cell, joins->links)
		if (((JoinLink *) lfirst(cell))->has_all_keys || ((JoinLink *) lfirst(cell))->keys->len > 0)
			moved = lappend(moved, lfirst(cell));
	return moved;
}
