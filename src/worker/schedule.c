/*
 * schedule.c
 *	  The runs of a subscription that is delivered on a schedule.
 *
 * A run lasts until the subscriber has all that had committed when it began, and until no session
 * needs delivery.  Such a session shows itself by reporting progress: see replicate.due_runs.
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
#include "worker/schedule.h"

#define RECHECK_MS 100

PG_FUNCTION_INFO_V1(replicate_run_now);
PG_FUNCTION_INFO_V1(replicate_await_run);

static bool
ask(const char *sql, int32 subscription)
{
	return catalog_query(sql, PARAMETERS(integer_to_text(subscription)))->count > 0;
}

static XLogRecPtr
remote_goal(void)
{
	return rows_lsn(catalog_query("SELECT replicate.remote_goal($1::int) AS lsn",
								  PARAMETERS(integer_to_text(current_publisher))),
					0, "lsn");
}

/* The run stays due until it has ended. */
void
schedule_begin_run(Agent *agent)
{
	int32 id = agent->subscription->id;
	XLogRecPtr goal;

	if (!ask(
			"SELECT FROM replicate.subscription_settings WHERE id = $1::int AND schedule IS NOT NULL",
			id))
		return;
	ask("UPDATE replicate.subscription_state SET ran_at = NULL WHERE id = $1::int", id);
	agent->run_began_at = GetCurrentTimestamp();
	goal = publisher_is_remote() ? remote_goal() : publisher_lsn();
	agent->run_until = Max(goal, agent->articles_read_at);
}

/* If it is, the subscriber is between transactions. */
bool
schedule_run_is_over(Agent *agent, XLogRecPtr shown)
{
	if (agent->run_began_at == 0)
		return false;

	/* WAL without changes wakes no agent that has not asked for it. */
	if (shown < agent->run_until)
		registry_request_capture(agent->run_until, true);
	return agent->is_ready && shown >= agent->run_until &&
		   !ask("SELECT WHERE replicate.needs_delivery($1::int)", agent->subscription->id) &&
		   applier_settle(agent->applier);
}

void
schedule_end_run(const Agent *agent)
{
	catalog_query(
		"UPDATE replicate.subscription_state SET ran_at = $2::timestamptz WHERE id = $1::int",
		PARAMETERS(integer_to_text(agent->subscription->id),
				   timestamptz_to_str(agent->run_began_at)));
	registry_wake(WORKER_MANAGER);
}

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
