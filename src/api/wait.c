/*
 * wait.c
 *	  The parts of administrative calls that wait for the workers.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "funcapi.h"
#include "tcop/utility.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "catalog/publisher.h"
#include "publisher/wal.h"
#include "queue/reader.h"
#include "sync/cut.h"
#include "sync/locks.h"
#include "worker/await.h"
#include "worker/registry.h"
#include "worker/trace.h"

#define SLOT_PATIENCE_MS 10000

PG_FUNCTION_INFO_V1(replicate_await_sync);
PG_FUNCTION_INFO_V1(replicate_take_trusted_cut);
PG_FUNCTION_INFO_V1(replicate_halt_delivery);
PG_FUNCTION_INFO_V1(replicate_halt_capture);
PG_FUNCTION_INFO_V1(replicate_follow_token);

Datum
replicate_await_sync(PG_FUNCTION_ARGS)
{
	XLogRecPtr lsn;

	api_require_internal_call();
	if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
		ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				errmsg("cannot wait for replication in a transaction that has written"),
				errdetail("The workers cannot see what it has done, and may be waiting for it."),
				errhint("Commit first."));
	PreventCommandDuringRecovery("wait_for_sync()");
	publisher_select_for(PG_GETARG_INT32(0));
	lsn = publisher_lsn();
	await_sync(PG_GETARG_INT32(0), lsn, PG_GETARG_TIMESTAMPTZ(1));

	/* Only this has the agent look at the subscriber, which it may find restored. */
	await_conflicts(PG_GETARG_INT32(0));
	await_sync(PG_GETARG_INT32(0), lsn, PG_GETARG_TIMESTAMPTZ(1));
	PG_RETURN_VOID();
}

/*
 * Returns the queue's head and a cut of the tables as they are now, or NULL if it is not certain
 * that all their later changes will be captured.  The second argument says if capture may still be
 * starting, and is worth waiting for.
 */
Datum
replicate_take_trusted_cut(PG_FUNCTION_ARGS)
{
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), SLOT_PATIENCE_MS);
	Report report = {0};
	QueueRow head;
	Cut cut;

	api_require_internal_call();
	current_publisher = PG_GETARG_INT32(2);
	if (!queue_read_head(&head) && PG_GETARG_BOOL(1) &&
		!TransactionIdIsValid(GetTopTransactionIdIfAny()))
		await_capture(InvalidXLogRecPtr + 1, deadline);
	if (!queue_read_head(&head))
		PG_RETURN_NULL();
	if (locks_find_writers(api_oid_list(PG_GETARG_ARRAYTYPE_P(0))))
		PG_RETURN_NULL();
	cut = cut_take();
	report_add_unless_zero(&report, head.last.lsn);
	report_add_unless_zero(&report, cut.lsn);
	report_add_text(&report, cut_snapshot_to_text(&cut));
	PG_RETURN_DATUM(report_to_datum(&report, fcinfo));
}

/* Until the transaction ends.  Its commit must be durable before an agent acts on it. */
Datum
replicate_halt_delivery(PG_FUNCTION_ARGS)
{
	int32 subscription = PG_GETARG_INT32(0);

	api_require_internal_call();
	registry_require();
	subscription_lock(subscription, true);
	registry_restart_and_wait((WorkerKey){MyDatabaseId, WORKER_AGENT, subscription});
	registry_restart_and_wait((WorkerKey){MyDatabaseId, WORKER_LOADER, subscription});
	ForceSyncCommit();
	PG_RETURN_VOID();
}

/*
 * Ends a remote publisher's queue writer, and keeps the next one waiting until the transaction
 * ends.
 */
Datum
replicate_halt_capture(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	registry_require();
	publisher_lock(PG_GETARG_INT32(0), true);
	registry_restart_and_wait((WorkerKey){MyDatabaseId, WORKER_CAPTURE, PG_GETARG_INT32(0)});
	PG_RETURN_VOID();
}

/* Returns a row without a subscription for capture, and one for each subscription. */
Datum
replicate_follow_token(PG_FUNCTION_ARGS)
{
	List *subscriptions = api_oid_list(PG_GETARG_ARRAYTYPE_P(0));
	Trace trace;

	api_require_internal_call();
	PreventCommandDuringRecovery("trace()");
	InitMaterializedSRF(fcinfo, 0);
	current_publisher = PG_GETARG_INT32(2);
	trace = trace_follow_token(subscriptions, PG_GETARG_TIMESTAMPTZ(1));
	for (int i = -1; i < list_length(subscriptions); i++)
	{
		Report report = {0};

		report_add(&report, i >= 0 ? ObjectIdGetDatum(list_nth_oid(subscriptions, i)) : 0, i >= 0);
		report_add_unless_zero(&report, trace.committed_at);
		report_add_unless_zero(&report, trace.queued_at);
		report_add_unless_zero(&report, i >= 0 ? trace.delivered_at[i] : 0);
		report_put(&report, fcinfo);
	}
	return (Datum) 0;
}
