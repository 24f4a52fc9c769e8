/*
 * inventory.c
 *	  Which tables a subscriber has from a subscription, and as of which cuts.
 *
 * It is stored there beside the position, in the same transactions as the rows.
 */
#include "postgres.h"

#include "utils/json.h"

#include "apply/inventory.h"
#include "apply/sources.h"
#include "publisher/wal.h"

static void
open_loan(Destination *destination, Route *route, XLogRecPtr lsn)
{
	MemoryContext caller = MemoryContextSwitchTo(destination->context);

	if (XLogRecPtrIsInvalid(route->loan_until))
	{
		route->loan_from = lsn;
		destination->lent_routes = lappend(destination->lent_routes, route);
	}
	route->loan_until = publisher_lsn();
	MemoryContextSwitchTo(caller);
}

/* Did the table get its rows under other options or parameters than those that hold now? */
static bool
is_outdated(const Destination *destination, const Route *route, const RemoteRows *rows, int row)
{
	const char *parameters = remote_text(rows, row, "parameters");

	if (route->article == NULL)
		return !destination->subscription->replicates_ddl && !remote_boolean(rows, row, "exists");
	if (route->article->id != remote_integer(rows, row, "article"))
		return !route->article->is_streamed;
	return route->article->has_parameters &&
		   (parameters == NULL || strcmp(parameters, destination->subscription->parameters) != 0);
}

/*
 * Learns which tables the subscriber has, and as of which cuts.  Some may have left the
 * publication, but changes from before that are queued.  Returns the OIDs of those that have to be
 * mended before they take more rows, as an array's elements.
 */
char *
inventory_load_routes(Destination *destination)
{
	RemoteRows *rows = remote_query(
		destination->remote,
		"SELECT *, to_regclass(target) IS NOT NULL AS exists FROM replicate.subscriber_tables WHERE token = $1",
		PARAMETERS(destination->subscription->token));
	StringInfo outdated = makeStringInfo();
	MemoryContext caller = MemoryContextSwitchTo(destination->context);

	for (int row = 0; row < remote_count(rows); row++)
	{
		const char *lsn = remote_text(rows, row, "cut_lsn");
		Route *route = destination_add_route(destination, (Oid) remote_integer(rows, row, "relid"));

		route->is_present = true;
		if (route->article == NULL && !remote_boolean(rows, row, "has_left"))
			destination->leaving = list_append_unique_oid(destination->leaving, route->relid);
		if (is_outdated(destination, route, rows, row))
		{
			append_item(outdated, ",", remote_string(rows, row, "relid"));
			continue;
		}
		if (!destination->subscription->replicates_ddl && route->article != NULL &&
			strcmp(route->article->target, remote_string(rows, row, "target")) != 0)
			inventory_store_name(destination, route, route->article->target);
		route->planned_article = remote_integer(rows, row, "article");
		route->is_loaded = lsn != NULL;
		route->may_be_partly_filled = remote_boolean(rows, row, "may_be_partly_filled");
		if (route->is_loaded)
			route->cut =
				cut_from_text(lsn_from_text(lsn), remote_string(rows, row, "cut_snapshot"));

		/* What was delivered since is not known, so the loan counts as gone wrong. */
		if (remote_boolean(rows, row, "has_loan"))
			open_loan(destination, route, InvalidXLogRecPtr);
	}
	MemoryContextSwitchTo(caller);
	if (destination->subscription->is_snapshot)
		inventory_store_departures(destination);
	destination_finish_or_raise(destination);
	return outdated->data;
}

/*
 * Records that these tables miss changes from now on.  An agent under that token that still
 * delivers to them fails at its next commit.
 */
void
inventory_store_outdated(Destination *destination, const char *token, const char *relids)
{
	if (relids[0] != '\0')
		remote_query(
			destination->remote,
			"WITH t AS (UPDATE replicate.subscriber_tables SET article = NULL, cut_lsn = NULL"
			" WHERE token = $1 AND relid = ANY ($2) AND article IS NOT NULL RETURNING 1)"
			" UPDATE replicate.subscriber_positions SET revision = revision + 1"
			" WHERE token = $1 AND token <> $3 AND EXISTS (SELECT FROM t)",
			PARAMETERS(token, psprintf("{%s}", relids), destination->subscription->token));
}

/*
 * Renames the tables that have been renamed in DDL that the subscriber will not get.  A second copy
 * could not have the same indexes.  A name that has been used twice is not certain to be the
 * table's.
 */
void
inventory_follow_renames(Destination *destination)
{
	StringInfo targets = makeStringInfo();
	RemoteRows *renames;
	ListCell *cell;

	foreach(cell, destination->subscription->articles)
	{
		append_item(targets, ",",
					psprintf("\"" INT64_FORMAT "\": ", ((Article *) lfirst(cell))->id));
		escape_json(targets, ((Article *) lfirst(cell))->target);
	}
	renames = remote_query(
		destination->remote,
		"SELECT format('ALTER TABLE %s RENAME TO %I', to_regclass(target), (parse_ident(value))[2]) AS sql"
		" FROM (SELECT target, min(article) AS article FROM replicate.subscriber_tables WHERE token = $1"
		"  GROUP BY target HAVING count(*) = 1) t JOIN json_each_text($2) ON key::bigint = article"
		" WHERE to_regclass(target) IS NOT NULL AND to_regclass(value) IS NULL"
		" AND (parse_ident(target))[1] = (parse_ident(value))[1]",
		PARAMETERS(destination->subscription->token, psprintf("{%s}", targets->data)));
	for (int row = 0; row < remote_count(renames); row++)
		remote_run(destination->remote, remote_string(renames, row, "sql"));
}

/* This and those that follow are part of the caller's transaction. */
void
inventory_store_planned(Destination *destination, Route *route, int64 article, const char *target)
{
	pipeline_run(
		destination->remote,
		"INSERT INTO replicate.subscriber_tables VALUES ($1, $2, $3, $4, $5) ON CONFLICT (token, relid)"
		" DO UPDATE SET (article, target, parameters, cut_lsn, has_left) = ($3, $4, $5, NULL, false)",
		PARAMETERS(destination->subscription->token, integer_to_text(route->relid),
				   integer_to_text(article), target, destination->subscription->parameters),
		NULL);
	sources_note_tables(destination, false);
	destination->leaving = list_delete_oid(destination->leaving, route->relid);
	route->is_present = true;
	route->planned_article = article;
	route->is_loaded = false;
}

/* Takes over tables that were there, given as JSON.  Those in an array of OIDs are to be mended. */
void
inventory_store_tables(Destination *destination, const char *tables, const char *outdated)
{
	pipeline_run(
		destination->remote,
		"INSERT INTO replicate.subscriber_tables SELECT $1, relid,"
		" CASE WHEN is_kept THEN article END, target, parameters, CASE WHEN is_kept THEN cut_lsn END,"
		" cut_snapshot, has_loan IS TRUE"
		" FROM jsonb_populate_recordset(NULL::replicate.subscriber_tables, $2),"
		" LATERAL (SELECT article IS NOT NULL AND relid <> ALL ($3)) k(is_kept)",
		PARAMETERS(destination->subscription->token, tables, outdated), NULL);
	sources_note_tables(destination, false);
}

void
inventory_store_filling(Destination *destination, Oid relid)
{
	pipeline_run(destination->remote,
				 "UPDATE replicate.subscriber_tables SET may_be_partly_filled = true"
				 " WHERE token = $1 AND relid = $2",
				 PARAMETERS(destination->subscription->token, integer_to_text(relid)), NULL);
}

/* The cut must live as long as the destination. */
void
inventory_store_loaded(Destination *destination, Route *route, const Cut *cut)
{
	pipeline_run(destination->remote,
				 "UPDATE replicate.subscriber_tables SET cut_lsn = $3, cut_snapshot = $4"
				 " WHERE token = $1 AND relid = $2",
				 PARAMETERS(destination->subscription->token, integer_to_text(route->relid),
							lsn_to_text(cut->lsn), cut_snapshot_to_text(cut)),
				 NULL);
	sources_note_tables(destination, false);
	route->is_loaded = true;
	route->cut = *cut;
}

/* For a table that DDL has created, all of whose rows are in the stream. */
void
inventory_store_joined(Destination *destination, Route *route, int64 article, const char *target)
{
	sources_note_tables(destination, true);
	inventory_store_planned(destination, route, article, target);
	inventory_store_loaded(
		destination, route,
		&(Cut){.xmin = FirstNormalTransactionId, .xmax = FirstNormalTransactionId});
}

/* Call this once all that was queued of the tables that are leaving has been delivered. */
void
inventory_store_departures(Destination *destination)
{
	ListCell *cell;

	foreach(cell, destination->leaving)
	{
		pipeline_run(
			destination->remote,
			"UPDATE replicate.subscriber_tables SET has_left = true WHERE token = $1 AND relid = $2",
			PARAMETERS(destination->subscription->token, integer_to_text(lfirst_oid(cell))), NULL);
		sources_note_tables(destination, false);
	}
	destination->leaving = NIL;
	destination_finish_or_raise(destination);
}

/* Returns where the tables are there, for inventory_store_names() after DDL that may rename any. */
char *
inventory_locate_tables(Destination *destination)
{
	return remote_text(
		pipeline_query(destination->remote,
					   "SELECT json_object_agg(relid, to_regclass(target)::oid) AS places"
					   " FROM replicate.subscriber_tables WHERE token = $1",
					   (Arguments){PARAMETERS(destination->subscription->token)}),
		0, "places");
}

void
inventory_store_names(Destination *destination, const char *places)
{
	pipeline_run(destination->remote,
				 "UPDATE replicate.subscriber_tables SET target = c.oid::regclass"
				 " FROM json_each_text($2) JOIN pg_class c ON c.oid = value::oid"
				 " WHERE token = $1 AND relid = key::oid AND to_regclass(target) IS NULL",
				 PARAMETERS(destination->subscription->token, places), NULL);
}

/* The table may have been renamed there. */
void
inventory_store_name(Destination *destination, const Route *route, const char *target)
{
	pipeline_run(
		destination->remote,
		"UPDATE replicate.subscriber_tables SET target = $3 WHERE token = $1 AND relid = $2"
		" AND to_regclass(target) IS NULL AND to_regclass($3) IS NOT NULL",
		PARAMETERS(destination->subscription->token, integer_to_text(route->relid), target), NULL);
}

void
inventory_store_left(Destination *destination, Route *route)
{
	pipeline_run(destination->remote,
				 "DELETE FROM replicate.subscriber_tables WHERE token = $1 AND relid = $2",
				 PARAMETERS(destination->subscription->token, integer_to_text(route->relid)), NULL);
	sources_note_tables(destination, false);
	route->is_present = route->is_loaded = false;
	route->planned_article = 0;
}

static void
store_has_loan(Destination *destination, const Route *route, const char *value)
{
	pipeline_run(destination->remote,
				 "UPDATE replicate.subscriber_tables SET has_loan = $3"
				 " WHERE token = $1 AND relid = $2 AND has_loan <> $3",
				 PARAMETERS(destination->subscription->token, integer_to_text(route->relid), value),
				 NULL);
}

/* Notes that a repair in the transaction at lsn has used the publisher's current row. */
void
inventory_store_loan(Destination *destination, Route *route, XLogRecPtr lsn)
{
	open_loan(destination, route, lsn);
	store_has_loan(destination, route, "true");
}

/*
 * Ends the loans that delivery, which is between transactions at lsn, has caught up with.  A table
 * in which one may have gone wrong is compared and mended.
 */
void
inventory_settle_loans(Destination *destination, XLogRecPtr lsn)
{
	ListCell *cell;

	foreach(cell, destination->lent_routes)
	{
		Route *route = lfirst(cell);

		if (route->loan_until > lsn)
			continue;
		if (route->last_partial_move >= route->loan_from)
		{
			subscription_request_resync(destination->subscription->id, route->relid);
			destination->has_requested_checks = true;
		}
		store_has_loan(destination, route, "false");
		route->loan_until = InvalidXLogRecPtr;
		destination->lent_routes = foreach_delete_current(destination->lent_routes, cell);
	}
	destination_finish_or_raise(destination);
}
