/*
 * transit.c
 *	  Tells rows that are on their way between two writers from drift.
 *
 * A comparison aligns the publisher with the subscriber's position, but knows nothing of what the
 * subscriber has written itself or has got from another peer.  The rows' versions do.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "apply/exchange.h"
#include "publisher/cursor.h"
#include "sync/mismatch.h"
#include "sync/transit.h"

static char *
versions_query(const Shape *shape, const List *mismatches)
{
	StringInfo keys = makeStringInfo();
	ListCell *cell;

	foreach(cell, mismatches)
		append_item(keys, ",", row_as_json(shape, ((Mismatch *) lfirst(cell))->key_row, true));
	return psprintf("SELECT * FROM replicate.compared_versions(%s, %s)",
					quote_literal_cstr(shape->name),
					quote_literal_cstr(psprintf("[%s]", keys->data)));
}

static const Rows *
query_here(const Cut *cut, const char *sql)
{
	CutCursor *cursor = cursor_open(cut, InvalidOid, sql);
	Rows *rows = cursor_fetch(cursor, FETCH_ALL);

	cursor_close(cursor);
	return rows;
}

static bool
awaits_verdict(const Rows *there, int row)
{
	return rows_integer(there, row, "stamp") != 0 && !rows_boolean(there, row, "is_judged");
}

/* Up to its horizon, a node may have had the version and cleaned it up. */
static bool
lacks_version(const Rows *node, const Rows *other, int row)
{
	int64 stamp = rows_integer(other, row, "stamp");

	return stamp > rows_integer(node, row, "horizon") &&
		   (stamp != rows_integer(node, row, "stamp") ||
			rows_integer(other, row, "node") != rows_integer(node, row, "node") ||
			rows_boolean(other, row, "is_judged") != rows_boolean(node, row, "is_judged"));
}

/* The comparison is aligned with all that this node itself sends. */
static bool
is_between_peers(const Rows *here, const Rows *there, int row)
{
	if (rows_boolean(here, row, "is_own") &&
		rows_integer(here, row, "stamp") > rows_integer(there, row, "stamp"))
		return false;
	return lacks_version(here, there, row) || lacks_version(there, here, row);
}

/* Returns the other Mismatches. */
List *
transit_leave_out(Views views, const Shape *shape, List *mismatches)
{
	const Rows *here = NULL;
	const Rows *there;
	List *drift = NIL;
	char *sql;

	if (mismatches == NIL || shape->identity != IDENTITY_KEY ||
		!exchange_is_open(views.destination))
		return mismatches;
	sql = versions_query(shape, mismatches);
	there = remote_as_rows(pipeline_query(views.destination->remote, sql, (Arguments){0}));
	if (exchange_is_with_peer(views.destination))
		here = query_here(&views.cut, sql);
	for (int row = 0; row < list_length(mismatches); row++)
		if (here == NULL ? !awaits_verdict(there, row) : !is_between_peers(here, there, row))
			drift = lappend(drift, list_nth(mismatches, row));
	return drift;
}
