/*
 * writers.c
 *	  SQL's access to versions and to the conflict engine.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_trigger.h"
#include "commands/sequence.h"
#include "parser/parse_func.h"
#include "parser/parser.h"
#include "storage/ipc.h"
#include "utils/rel.h"

#include "api/api.h"
#include "catalog/query.h"
#include "conflict/clock.h"
#include "conflict/link.h"
#include "conflict/local.h"
#include "conflict/receive.h"
#include "conflict/stamp.h"
#include "worker/registry.h"

PG_FUNCTION_INFO_V1(replicate_stamp_row);
PG_FUNCTION_INFO_V1(replicate_stamp_ddl);
PG_FUNCTION_INFO_V1(replicate_next_stamp);
PG_FUNCTION_INFO_V1(replicate_await_earlier_stamps);
PG_FUNCTION_INFO_V1(replicate_advance_clock);
PG_FUNCTION_INFO_V1(replicate_last_version);
PG_FUNCTION_INFO_V1(replicate_receive);
PG_FUNCTION_INFO_V1(replicate_finish_receiving);
PG_FUNCTION_INFO_V1(replicate_hold_receivers);
PG_FUNCTION_INFO_V1(replicate_exchange_now);
PG_FUNCTION_INFO_V1(replicate_write_own_row);
PG_FUNCTION_INFO_V1(replicate_version_key);
PG_FUNCTION_INFO_V1(replicate_create_hidden_trigger);
PG_FUNCTION_INFO_V1(replicate_drop_hidden_trigger);
PG_FUNCTION_INFO_V1(replicate_alter_sequence_unseen);

Datum
replicate_stamp_row(PG_FUNCTION_ARGS)
{
	const TriggerData *event = (TriggerData *) fcinfo->context;

	if (!CALLED_AS_TRIGGER(fcinfo))
		elog(ERROR, "stamp_row() must be called as a trigger");
	stamp_note_event(event, fcinfo->flinfo);
	return PointerGetDatum(TRIGGER_FIRED_BY_UPDATE(event->tg_event) ? event->tg_newtuple
																	: event->tg_trigtuple);
}

Datum
replicate_stamp_ddl(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	stamp_note_ddl();
	PG_RETURN_VOID();
}

Datum
replicate_next_stamp(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	PG_RETURN_INT64(clock_next());
}

Datum
replicate_await_earlier_stamps(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	PG_RETURN_INT64(stamp_await_earlier());
}

/* For stamps that come with versions, and not through replicate_receive(). */
Datum
replicate_advance_clock(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	clock_advance(PG_GETARG_INT64(0));
	if (PG_GETARG_BOOL(1))
		clock_note_version(PG_GETARG_INT64(0));
	PG_RETURN_VOID();
}

Datum
replicate_last_version(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	PG_RETURN_INT64(clock_last_version());
}

Datum
replicate_receive(PG_FUNCTION_ARGS)
{
	bytea *frame = PG_GETARG_BYTEA_PP(0);

	api_require_internal_call();
	PreventCommandIfReadOnly("receive()");
	receive_changes((Bytes){VARDATA_ANY(frame), VARSIZE_ANY_EXHDR(frame)}, PG_GETARG_CHAR(1));
	PG_RETURN_VOID();
}

Datum
replicate_finish_receiving(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	receive_finish(PG_GETARG_BOOL(0));
	PG_RETURN_VOID();
}

Datum
replicate_hold_receivers(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	link_take_turn(PG_GETARG_INT32(0));
	PG_RETURN_VOID();
}

/* Takes a subscription and a deadline.  The job that it reports keeps a scheduled agent running. */
Datum
replicate_exchange_now(PG_FUNCTION_ARGS)
{
	int32 subscription = PG_GETARG_INT32(0);

	api_require_internal_call();
	registry_require();
	registry_begin_session(subscription);
	PG_ENSURE_ERROR_CLEANUP(registry_end_session, (Datum) 0);
	{
		progress_begin("synchronization");
		registry_wake(WORKER_MANAGER);
		catalog_query("SELECT replicate.await_both_ways($1::int, $2::timestamptz)",
					  PARAMETERS(integer_to_text(subscription), PG_GETARG_STRING(1)));
	}
	PG_END_ENSURE_ERROR_CLEANUP(registry_end_session, (Datum) 0);
	registry_end_session(0, (Datum) 0);
	registry_wake(WORKER_AGENT);
	PG_RETURN_VOID();
}

Datum
replicate_write_own_row(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	receive_own_row(PG_GETARG_INT32(0), PG_GETARG_OID(1), PG_GETARG_STRING(2),
					PG_ARGISNULL(3) ? NULL : PG_GETARG_STRING(3));
	PG_RETURN_VOID();
}

/* Takes a table and a key as JSON.  Returns NULL if the table has none. */
Datum
replicate_version_key(PG_FUNCTION_ARGS)
{
	LocalTable *table;
	Bytes key = {0};

	api_require_internal_call();
	table = local_open(PG_GETARG_OID(0), AccessShareLock);
	if (table->key != NULL)
		key = local_key(table, local_from_json(table, PG_GETARG_STRING(1)));
	local_close(table);
	if (key.data == NULL)
		PG_RETURN_NULL();
	PG_RETURN_POINTER(cstring_to_text_with_len(key.data, key.size));
}

static Node *
parse_statement(const char *sql)
{
	return linitial_node(RawStmt, raw_parser(sql, RAW_PARSE_DEFAULT))->stmt;
}

/* An internal trigger is neither dumped nor published, and this one goes with the extension. */
Datum
replicate_create_hidden_trigger(PG_FUNCTION_ARGS)
{
	CreateTrigStmt *statement;
	ObjectAddress trigger;
	ObjectAddress function;

	api_require_internal_call();
	statement = castNode(CreateTrigStmt, parse_statement(PG_GETARG_STRING(0)));
	ObjectAddressSet(function, ProcedureRelationId,
					 LookupFuncName(statement->funcname, 0, NULL, false));
	trigger = CreateTriggerFiringOn(statement, NULL, InvalidOid, InvalidOid, InvalidOid, InvalidOid,
									function.objectId, InvalidOid, NULL, true, false,
									TRIGGER_FIRES_ALWAYS);
	recordDependencyOn(&trigger, &function, DEPENDENCY_AUTO);
	CommandCounterIncrement();
	PG_RETURN_VOID();
}

Datum
replicate_drop_hidden_trigger(PG_FUNCTION_ARGS)
{
	ObjectAddress trigger;

	api_require_internal_call();
	ObjectAddressSet(trigger, TriggerRelationId, PG_GETARG_OID(0));
	performDeletion(&trigger, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	PG_RETURN_VOID();
}

/* Fires no event trigger, so that the statement is not replicated. */
Datum
replicate_alter_sequence_unseen(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	AlterSequence(make_parsestate(NULL),
				  castNode(AlterSeqStmt, parse_statement(PG_GETARG_STRING(0))));
	CommandCounterIncrement();
	PG_RETURN_VOID();
}
