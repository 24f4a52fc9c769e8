/*
 * distributor.c
 *	  What a remote distributor and its publisher call.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/pg_lsn.h"

#include "api/api.h"
#include "apply/join.h"
#include "apply/source.h"
#include "apply/verdicts.h"
#include "catalog/publisher.h"
#include "catalog/role.h"
#include "catalog/sequence.h"
#include "publisher/cursor.h"
#include "publisher/link.h"
#include "publisher/session.h"
#include "sync/condition.h"
#include "sync/cut.h"
#include "sync/locks.h"
#include "sync/retrieve.h"
#include "sync/slices.h"
#include "worker/audit.h"
#include "worker/outlet.h"
#include "worker/registry.h"
#include "worker/trace.h"

PG_FUNCTION_INFO_V1(replicate_ask_publisher);
PG_FUNCTION_INFO_V1(replicate_inspect_publisher);
PG_FUNCTION_INFO_V1(replicate_protocol);
PG_FUNCTION_INFO_V1(replicate_mark_wal);
PG_FUNCTION_INFO_V1(replicate_request_description);
PG_FUNCTION_INFO_V1(replicate_read_sequence);
PG_FUNCTION_INFO_V1(replicate_serve);

static const struct
{
	const char *name;
	Service service;
} services[] = {
	{SERVICE(audit_serve_check)},  {SERVICE(condition_serve)},	  {SERVICE(cursor_serve_close)},
	{SERVICE(cursor_serve_fetch)}, {SERVICE(cursor_serve_open)},  {SERVICE(cut_serve_take)},
	{SERVICE(join_serve_probe)},   {SERVICE(locks_serve)},		  {SERVICE(outlet_serve_begin)},
	{SERVICE(outlet_serve_poll)},  {SERVICE(retrieve_serve)},	  {SERVICE(slices_serve_begin)},
	{SERVICE(slices_serve_end)},   {SERVICE(slices_serve_next)},  {SERVICE(source_serve_estimate)},
	{SERVICE(source_serve_fetch)}, {SERVICE(source_serve_shape)}, {SERVICE(trace_serve_token)},
	{SERVICE(verdicts_serve)},
};

/* Takes a publisher, a query, its parameters, and if it writes.  Returns its first value. */
Datum
replicate_ask_publisher(PG_FUNCTION_ARGS)
{
	const char **parameters;
	Datum *values;
	bool *nulls;
	Rows *rows;
	int count;

	api_require_internal_call();
	deconstruct_array(PG_GETARG_ARRAYTYPE_P(2), TEXTOID, -1, false, TYPALIGN_INT, &values, &nulls,
					  &count);
	parameters = palloc(count * sizeof(char *));
	for (int i = 0; i < count; i++)
		parameters[i] = nulls[i] ? NULL : TextDatumGetCString(values[i]);

	current_publisher = PG_GETARG_INT32(0);
	if (PG_GETARG_BOOL(3))
		publisher_join_transaction();
	rows = publisher_query(PG_GETARG_STRING(1), count, parameters);
	if (rows->count == 0 || rows->ncolumns == 0 || rows->values[0] == NULL)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(rows->values[0]));
}

/*
 * Takes a connection string and a query, and returns its first value.  No publisher need be known.
 */
Datum
replicate_inspect_publisher(PG_FUNCTION_ARGS)
{
	MemoryContext visit =
		AllocSetContextCreate(CurrentMemoryContext, "visit", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(visit);
	text *result;
	Rows *rows;
	char *run;

	api_require_internal_call();
	rows = remote_as_rows(remote_query(session_open(PG_GETARG_STRING(0), NULL, &run),
									   PG_GETARG_STRING(1), NO_PARAMETERS));
	MemoryContextSwitchTo(caller);
	result = rows->count > 0 && rows->values[0] != NULL ? cstring_to_text(rows->values[0]) : NULL;
	MemoryContextDelete(visit);
	fcinfo->isnull = result == NULL;
	return PointerGetDatum(result);
}

Datum
replicate_protocol(PG_FUNCTION_ARGS)
{
	Report report = {0};

	report_add_integer(&report, DISTRIBUTION_PROTOCOL);
	report_add_integer(&report, FRAME_FORMAT);
	PG_RETURN_DATUM(report_to_datum(&report, fcinfo));
}

Datum
replicate_mark_wal(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	registry_require();
	PG_RETURN_LSN(outlet_mark_wal());
}

Datum
replicate_request_description(PG_FUNCTION_ARGS)
{
	Datum lsn = replicate_mark_wal(fcinfo);

	registry_wake(WORKER_CAPTURE);
	return lsn;
}

Datum
replicate_read_sequence(PG_FUNCTION_ARGS)
{
	SequenceState state;
	Report report = {0};

	api_require_internal_call();
	if (!sequence_read(PG_GETARG_OID(0), &state))
		PG_RETURN_NULL();
	report_add_integer(&report, state.value);
	report_add(&report, BoolGetDatum(state.is_called), true);
	report_add(&report, LSNGetDatum(state.logged_at), true);
	PG_RETURN_DATUM(report_to_datum(&report, fcinfo));
}

static Service
find_service(const char *name)
{
	for (size_t i = 0; i < lengthof(services); i++)
		if (strcmp(services[i].name, name) == 0)
			return services[i].service;
	elog(ERROR, "unknown service \"%s\"", name);
}

/* The other end of session_send().  What a service locks or opens outlasts the statement. */
Datum
replicate_serve(PG_FUNCTION_ARGS)
{
	bytea *argument = PG_GETARG_BYTEA_PP(0);
	Bytes request = {VARDATA_ANY(argument), (int) VARSIZE_ANY_EXHDR(argument)};
	StringInfo reply = makeStringInfo();
	ResourceOwner owner = CurrentResourceOwner;
	int level;

	api_require_internal_call();
	level = settings_push((Setting[]){{"TimeZone", PG_GETARG_STRING(2)},
									  {"DateStyle", PG_GETARG_STRING(3)},
									  {"IntervalStyle", PG_GETARG_STRING(4)},
									  {NULL}});
	current_publisher = THIS_DATABASE;
	appendStringInfoSpaces(reply, VARHDRSZ);
	CurrentResourceOwner = CurTransactionResourceOwner;
	find_service(PG_GETARG_STRING(1))(&request, reply);
	CurrentResourceOwner = owner;
	AtEOXact_GUC(false, level);
	SET_VARSIZE(reply->data, reply->len);
	PG_RETURN_BYTEA_P(reply->data);
}
