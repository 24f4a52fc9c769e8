/*
 * schedule.c
 *	  The calls that start a scheduled run, or wait for one.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/ipc.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "catalog/publisher.h"
#include "publisher/wal.h"
#include "worker/await.h"
#include "worker/process.h"

#define RECHECK_MS 100

PG_FUNCTION_INFO_V1(replicate_run_now);
PG_FUNCTION_INFO_V1(replicate_await_run);

static void
require_subscription(int32 id)
{
	api_require_internal_call();
	registry_require();
	PreventCommandDuringRecovery("waiting for a subscription");
	if (subscription_load(id) == NULL)
		elog(ERROR, "subscription %d does not exist", id);
}

/* Returns false if the subscription is paused or stops. */
Datum
replicate_run_now(PG_FUNCTION_ARGS)
{
	int32 subscription = PG_GETARG_INT32(0);
	volatile bool is_delivered = false;

	require_subscription(subscription);
	registry_begin_session(subscription);
	PG_ENSURE_ERROR_CLEANUP(registry_end_session, (Datum) 0);
	{
		progress_begin("synchronization");
		registry_wake(WORKER_MANAGER);
		is_delivered = await_delivery(subscription, publisher_lsn(), InvalidOid);
		await_conflicts(subscription);
	}
	PG_END_ENSURE_ERROR_CLEANUP(registry_end_session, (Datum) 0);
	registry_end_session(0, (Datum) 0);
	registry_wake(WORKER_AGENT);
	PG_RETURN_BOOL(is_delivered);
}

/* wait_for_sync() where there may be no agent to ask. */
Datum
replicate_await_run(PG_FUNCTION_ARGS)
{
	TimestampTz deadline = PG_GETARG_TIMESTAMPTZ(1);
	XLogRecPtr lsn;
	bool is_queued = false;

	require_subscription(PG_GETARG_INT32(0));
	lsn = publisher_lsn();
	for (;;)
	{
		TimestampTz now = GetCurrentTimestamp();

		is_queued = is_queued || await_capture(lsn, TimestampTzPlusMilliseconds(now, RECHECK_MS));
		if (catalog_query("SELECT WHERE replicate.has_run_past($1::int, $2::pg_lsn, $3::bool)",
						  PARAMETERS(integer_to_text(PG_GETARG_INT32(0)),
									 is_queued ? lsn_to_text(lsn) : NULL,
									 now >= deadline ? "t" : "f"))
				->count > 0)
			PG_RETURN_VOID();
		process_sleep(RECHECK_MS, WAIT_FOR_WORKERS);
	}
}
