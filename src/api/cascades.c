/*
 * cascades.c
 *	  SQL's access to the nodes upstream and downstream of this one.
 */
#include "postgres.h"

#include "access/relation.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "apply/sources.h"
#include "catalog/role.h"
#include "format/value.h"

PG_FUNCTION_INFO_V1(replicate_read_records);
PG_FUNCTION_INFO_V1(replicate_check_for_loop);
PG_FUNCTION_INFO_V1(replicate_ask_survey);

static const char find_survey[] =
	"SELECT FROM pg_extension JOIN pg_proc p ON pronamespace = extnamespace"
	" WHERE extname = 'replicate' AND proname = 'survey' AND has_function_privilege(p.oid, 'EXECUTE')";

/* The table is of the role that delivers here, which could make any query on it run its code. */
Datum
replicate_read_records(PG_FUNCTION_ARGS)
{
	const char *name = PG_GETARG_STRING(0);
	Oid relid = catalog_relid(name);
	Relation relation;
	SavedRole saved;
	Rows *rows;

	api_require_internal_call();
	relation = OidIsValid(relid) ? try_relation_open(relid, AccessShareLock) : NULL;
	if (relation == NULL)
		PG_RETURN_TEXT_P(cstring_to_text("[]"));

	saved = role_assume_reader(relation->rd_rel->relowner, value_settings);
	rows =
		catalog_query(psprintf("SELECT coalesce(json_agg(r), '[]') AS records FROM replicate.%s r",
							   quote_identifier(name)),
					  NO_PARAMETERS);
	role_restore(saved);
	relation_close(relation, AccessShareLock);
	PG_RETURN_TEXT_P(cstring_to_text(rows_text(rows, 0, "records")));
}

/* Switches to a memory context for connections, and returns the caller's. */
static MemoryContext
begin_visit(void)
{
	api_require_internal_call();
	return MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "visit", ALLOCSET_DEFAULT_SIZES));
}

Datum
replicate_check_for_loop(PG_FUNCTION_ARGS)
{
	MemoryContext caller = begin_visit();

	sources_check(subscription_load(PG_GETARG_INT32(0)));
	MemoryContextDelete(MemoryContextSwitchTo(caller));
	PG_RETURN_VOID();
}

/* The subscriber gets half of the time that is left, so that its answer is in time. */
Datum
replicate_ask_survey(PG_FUNCTION_ARGS)
{
	MemoryContext caller = begin_visit();
	TimestampTz deadline = PG_GETARG_TIMESTAMPTZ(3);
	Remote *remote =
		remote_connect_until(PEER_SUBSCRIBER, PG_GETARG_STRING(0), PG_GETARG_BOOL(1), deadline);
	char *answer = NULL;

	if (remote_count(remote_query(remote, find_survey, NO_PARAMETERS)) > 0)
	{
		long left_ms = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
		RemoteRows *rows =
			remote_query(remote, "SELECT coalesce(replicate.survey($1, $2), '{}') AS answer",
						 PARAMETERS(OidOutputFunctionCall(F_ARRAY_OUT, PG_GETARG_DATUM(2)),
									psprintf("%ld ms", left_ms / 2)));

		answer = MemoryContextStrdup(caller, remote_string(rows, 0, "answer"));
	}
	MemoryContextDelete(MemoryContextSwitchTo(caller));
	if (answer == NULL)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(answer));
}
