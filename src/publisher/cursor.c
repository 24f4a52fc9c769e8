/*
 * cursor.c
 *	  Queries on the publisher's tables as of a cut.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/procarray.h"

#include "catalog/role.h"
#include "publisher/cursor.h"
#include "publisher/link.h"

/* The planner cannot know how few buckets a comparison has, and would sort the table. */
static const Setting query_settings[] = {
	{"enable_sort", "off"},
	{"jit", "off"},
	{"work_mem", "32MB"},
	{NULL, NULL},
};

static SavedRole
assume_reader(Bytes *request)
{
	Oid owned = bytes_take32(request);

	return role_assume_reader(OidIsValid(owned) ? role_owning(owned) : GetOuterUserId(),
							  query_settings);
}

static Portal
take_portal(Bytes *request)
{
	char *name = bytes_take_string(request);
	Portal portal = GetPortalByName(name);

	if (portal == NULL)
		elog(ERROR, "cursor \"%s\" does not exist", name);
	return portal;
}

void
cursor_serve_open(Bytes *request, StringInfo reply)
{
	SavedRole saved = assume_reader(request);
	Cut cut = cut_decode(request);
	char *sql = bytes_take_string(request);

	/* A parallel worker has no room for a snapshot that is larger than any of the server's own. */
	bool is_parallel = bytes_take8(request) && cut.nrunning <= GetMaxSnapshotXidCount();

	bytes_put_string(reply, catalog_open_named_cursor(NULL, sql, cut_to_snapshot(&cut),
													  is_parallel ? CURSOR_OPT_PARALLEL_OK : 0)
								->name);
	role_restore(saved);
}

static CutCursor *
open_cursor(const Cut *cut, Oid owned, const char *sql, bool fetches_all)
{
	CutCursor *cursor = palloc(sizeof(CutCursor));
	StringInfo request = makeStringInfo();
	Bytes reply;

	bytes_put32(request, owned);
	cut_encode(cut, request);
	bytes_put_string(request, sql);
	bytes_put8(request, fetches_all);
	reply = publisher_call(SERVICE(cursor_serve_open), request);
	*cursor = (CutCursor){bytes_take_string(&reply), owned};
	return cursor;
}

CutCursor *
cursor_open(const Cut *cut, Oid owned, const char *sql)
{
	return open_cursor(cut, owned, sql, false);
}

void
cursor_serve_fetch(Bytes *request, StringInfo reply)
{
	SavedRole saved = assume_reader(request);
	Portal portal = take_portal(request);
	Rows *rows = catalog_fetch(portal, (long) bytes_take64(request));

	role_restore(saved);
	bytes_put32(reply, rows->ncolumns);
	bytes_put32(reply, rows->count);
	for (int i = 0; i < rows->ncolumns; i++)
		bytes_put_text(reply, rows->names[i]);
	for (int i = 0; i < rows->count * rows->ncolumns; i++)
		bytes_put_text(reply, rows->values[i]);
}

static char **
take_texts(Bytes *reply, int count)
{
	char **texts = palloc(count * sizeof(char *));

	for (int i = 0; i < count; i++)
		texts[i] = bytes_take_text(reply);
	return texts;
}

Rows *
cursor_fetch(const CutCursor *cursor, long count)
{
	StringInfo request = makeStringInfo();
	Rows *rows = palloc(sizeof(Rows));
	Bytes reply;

	bytes_put32(request, cursor->owned);
	bytes_put_string(request, cursor->name);
	bytes_put64(request, count);
	reply = publisher_call(SERVICE(cursor_serve_fetch), request);

	rows->ncolumns = bytes_take_count(&reply);
	rows->count = bytes_take_count(&reply);
	rows->names = take_texts(&reply, rows->ncolumns);
	rows->values = take_texts(&reply, rows->count * rows->ncolumns);
	return rows;
}

void
cursor_serve_close(Bytes *request, StringInfo reply)
{
	PortalDrop(take_portal(request), false);
}

void
cursor_close(const CutCursor *cursor)
{
	StringInfo request = makeStringInfo();

	bytes_put_string(request, cursor->name);
	publisher_call(SERVICE(cursor_serve_close), request);
}

/* Returns all rows at once, which lets the query run in parallel. */
Rows *
cursor_query(const Cut *cut, Oid owned, const char *sql)
{
	CutCursor *cursor = open_cursor(cut, owned, sql, true);
	Rows *rows = cursor_fetch(cursor, FETCH_ALL);

	cursor_close(cursor);
	return rows;
}
