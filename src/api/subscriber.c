/*
 * subscriber.c
 *	  SQL's access to subscribers.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/pg_lsn.h"

#include "api/api.h"
#include "apply/position.h"
#include "apply/share.h"
#include "sync/cut.h"
#include "sync/initialize.h"
#include "sync/locks.h"
#include "sync/schema.h"

PG_FUNCTION_INFO_V1(replicate_redact);
PG_FUNCTION_INFO_V1(replicate_ask_subscriber);
PG_FUNCTION_INFO_V1(replicate_call_subscriber);
PG_FUNCTION_INFO_V1(replicate_ask_position);
PG_FUNCTION_INFO_V1(replicate_check_subscription);

/* Switches to a memory context for connections, and returns the caller's. */
static MemoryContext
begin_visit(void)
{
	api_require_internal_call();
	return MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "visit", ALLOCSET_DEFAULT_SIZES));
}

/* Closes the connections, and returns the answer as text. */
static Datum
end_visit(MemoryContext caller, const char *answer)
{
	MemoryContext visit = MemoryContextSwitchTo(caller);
	Datum result = CStringGetTextDatum(answer);

	MemoryContextDelete(visit);
	return result;
}

Datum
replicate_redact(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(cstring_to_text(remote_redact(PG_GETARG_STRING(0))));
}

/* Returns the first row of a query as JSON text. */
Datum
replicate_ask_subscriber(PG_FUNCTION_ARGS)
{
	MemoryContext caller = begin_visit();
	Remote *remote;
	char *answer;

	remote = remote_connect(PG_GETARG_STRING(0), PG_GETARG_BOOL(1));
	answer = remote_row_to_json(remote_query(remote, PG_GETARG_STRING(2), NO_PARAMETERS), 0);
	return end_visit(caller, answer);
}

/*
 * Calls one of our functions on a subscriber that has the extension, and commits durably.  The
 * argument, which is JSON text, may hold passwords, so it stays out of the statement.
 */
Datum
replicate_call_subscriber(PG_FUNCTION_ARGS)
{
	MemoryContext caller = begin_visit();
	Remote *remote = remote_connect(PG_GETARG_STRING(0), false);
	RemoteRows *rows;

	remote_run(remote, "SET synchronous_commit = on; SET log_parameter_max_length = 0;"
					   " SET log_parameter_max_length_on_error = 0");
	rows = remote_query(remote,
						psprintf("SELECT coalesce(replicate.%s($1)::text, '') AS answer",
								 quote_identifier(PG_GETARG_STRING(1))),
						PARAMETERS(PG_GETARG_STRING(2)));
	return end_visit(caller, remote_text(rows, 0, "answer"));
}

/* Raises what loading the articles after the given id would.  Returns the subscriber's address. */
Datum
replicate_check_subscription(PG_FUNCTION_ARGS)
{
	MemoryContext caller = begin_visit();
	Destination *destination;
	List *articles = NIL;
	ListCell *cell;
	char *address;

	destination = destination_connect(subscription_load(PG_GETARG_INT32(0)));
	position_tables_exist(destination->remote);
	foreach(cell, destination->subscription->articles)
		if (((Article *) lfirst(cell))->id > PG_GETARG_INT64(1))
			articles = lappend(articles, lfirst(cell));
	initialize_check(destination, articles);
	locks_take_with_ancestors(articles_tables(articles));
	schema_script(destination->subscription, remote_version(destination->remote));
	address = remote_address(destination->remote);
	return end_visit(caller, address);
}

/*
 * Returns how far the subscriber has any changes, after ending what a halted agent has left
 * running.
 */
Datum
replicate_ask_position(PG_FUNCTION_ARGS)
{
	MemoryContext caller = begin_visit();
	Destination *destination;
	XLogRecPtr lsn;
	XLogRecPtr shares_end;

	destination = destination_connect(subscription_load(PG_GETARG_INT32(0)));
	position_claim(destination);
	lsn = position_load(destination, false) ? destination->position.lsn : InvalidXLogRecPtr;
	shares_end = share_find_end(destination);
	end_visit(caller, "");
	PG_RETURN_LSN(Max(lsn, shares_end));
}
