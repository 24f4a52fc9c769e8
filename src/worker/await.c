/*
 * await.c
 *	  Waiting for a subscription's workers and for capture.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "catalog/publisher.h"
#include "catalog/query.h"
#include "publisher/link.h"
#include "queue/reader.h"
#include "task.h"
#include "wait_event.h"
#include "worker/await.h"
#include "worker/registry.h"

#define STATE_RECHECK_MS 100
#define CAPTURE_POLL_MS 1
#define AGENT_POLL_MS 100
#define LOCK_PATIENCE_MS 5000

/* The records are safe on the subscriber, so an agent that is busy is not waited for long. */
#define CONFLICT_PATIENCE_MS 10000

/* The caller holds the registry's lock. */
static AgentSignals *
find_signals(int32 subscription)
{
	Worker *agent = registry_find((WorkerKey){MyDatabaseId, WORKER_AGENT, subscription});

	return agent != NULL && agent->pid != 0 ? &agent->agent : NULL;
}

static bool
is_synced(int32 subscription, XLogRecPtr lsn)
{
	AgentSignals *signals;
	bool synced;

	LWLockAcquire(registry->lock, LW_SHARED);
	signals = find_signals(subscription);
	synced = signals != NULL && pg_atomic_read_u64(&signals->synced_lsn) >= lsn;
	LWLockRelease(registry->lock);
	return synced;
}

static bool
is_queued(XLogRecPtr lsn)
{
	return registry_read_extent().queued >= lsn;
}

/* Raises the cause if there is no point in waiting; see check_wait() in SQL. */
static const char *
check_state(int32 subscription, bool timed_out, bool accepts_halt)
{
	Rows *rows = catalog_query(
		"SELECT replicate.check_wait($1::int, $2::bool, $3::bool) AS state",
		PARAMETERS(integer_to_text(subscription), timed_out ? "t" : "f", accepts_halt ? "t" : "f"));

	return rows_text(rows, 0, "state");
}

/* The agent may be queued behind them, and the server cannot see that we wait for it. */
static void
yield_to_waiters(Oid relid)
{
	/* LockHasWaiters() cannot be asked about a lock that was taken by the fast path. */
	Rows *waiters = publisher_query(
		"SELECT FROM pg_locks JOIN pg_database d ON d.oid = database"
		" WHERE relation = $1::oid AND datname = current_database() AND NOT granted",
		PARAMETERS(integer_to_text(relid)));

	if (waiters->count > 0)
		ereport(
			ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			errmsg(
				"canceling the comparison, which holds up a statement while the subscriber is behind"),
			errhint("Try again when that statement is done."));
}

/* Returns false if the subscription is paused or stopped, once the queue has all up to lsn. */
static bool
await(int32 subscription, XLogRecPtr lsn, TimestampTz deadline, bool accepts_halt, Oid locked_table)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "await", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TimestampTz start = GetCurrentTimestamp();
	TimestampTz recheck_at = 0;
	bool is_halted = false;
	bool synced;

	registry_require();
	for (;;)
	{
		TimestampTz now = GetCurrentTimestamp();

		/* The agent may not have heard of the newest articles yet. */
		synced = is_synced(subscription, lsn) &&
				 strcmp(check_state(subscription, false, accepts_halt), "ready") == 0;
		if (synced || (is_halted && is_queued(lsn)))
			break;
		if (now >= recheck_at)
		{
			if (OidIsValid(locked_table) &&
				TimestampDifferenceExceeds(start, now, LOCK_PATIENCE_MS))
				yield_to_waiters(locked_table);
			registry_request_capture(lsn, true);
			registry_wake(WORKER_AGENT);
			if (recheck_at != 0 || now >= deadline || !is_synced(subscription, InvalidXLogRecPtr))
				is_halted =
					strcmp(check_state(subscription, now >= deadline, accepts_halt), "halted") == 0;
			recheck_at = Min(TimestampTzPlusMilliseconds(now, STATE_RECHECK_MS), deadline);
		}
		MemoryContextReset(context);
		ConditionVariableTimedSleep(&registry->changed,
									is_halted ? CAPTURE_POLL_MS
											  : TimestampDifferenceMilliseconds(now, recheck_at),
									wait_event_for(WAIT_FOR_WORKERS));
	}
	ConditionVariableCancelSleep();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return synced;
}

/* Returns once the subscriber is initialized and shows every commit up to lsn. */
void
await_sync(int32 subscription, XLogRecPtr lsn, TimestampTz deadline)
{
	await(subscription, lsn, deadline, false, InvalidOid);
}

/* The same; but if the subscription is paused or stopped, waits only for the queue and says so. */
bool
await_delivery(int32 subscription, XLogRecPtr lsn, Oid locked_table)
{
	return await(subscription, lsn, DT_NOEND, true, locked_table);
}

/* Has the agent, if there is one, fetch the subscriber's conflict records and set its sequences. */
void
await_conflicts(int32 subscription)
{
	TimestampTz start = GetCurrentTimestamp();
	uint64 ticket = 0;
	bool is_done = false;

	while (!is_done)
	{
		AgentSignals *signals;

		LWLockAcquire(registry->lock, LW_SHARED);
		signals = find_signals(subscription);
		if (signals != NULL && ticket == 0)
			ticket = pg_atomic_add_fetch_u64(&signals->conflict_requests, 1);
		is_done = signals == NULL || pg_atomic_read_u64(&signals->conflict_fetches) >= ticket ||
				  TimestampDifferenceExceeds(start, GetCurrentTimestamp(), CONFLICT_PATIENCE_MS);
		LWLockRelease(registry->lock);
		registry_wake(WORKER_AGENT);
		if (!is_done)
			ConditionVariableTimedSleep(&registry->changed, STATE_RECHECK_MS,
										wait_event_for(WAIT_FOR_WORKERS));
	}
	ConditionVariableCancelSleep();
}

/* Returns whether the queue has every commit up to lsn by the deadline. */
bool
await_capture(XLogRecPtr lsn, TimestampTz deadline)
{
	registry_require();
	while (!is_queued(lsn) && GetCurrentTimestamp() < deadline)
	{
		registry_request_capture(lsn, task_can_yield());
		if (task_can_yield())
			task_sleep(AGENT_POLL_MS, WAIT_FOR_WORKERS);
		else
			ConditionVariableTimedSleep(&registry->changed, CAPTURE_POLL_MS,
										wait_event_for(WAIT_FOR_WORKERS));
	}
	ConditionVariableCancelSleep();
	return is_queued(lsn);
}

/*
 * Waits until a snapshot subscription is initialized, and for a refresh that is due by the
 * deadline.
 */
void
await_refresh(int32 subscription, TimestampTz since, TimestampTz deadline)
{
	char *since_text = pstrdup(timestamptz_to_str(since));
	char *deadline_text = pstrdup(timestamptz_to_str(deadline));

	registry_require();
	while (!rows_boolean(
		catalog_query("SELECT replicate.is_refreshed($1::int, $2::timestamptz, $3::timestamptz)",
					  PARAMETERS(integer_to_text(subscription), since_text, deadline_text)),
		0, "is_refreshed"))
		ConditionVariableTimedSleep(&registry->changed, STATE_RECHECK_MS,
									wait_event_for(WAIT_FOR_WORKERS));
	ConditionVariableCancelSleep();
}

/* While capture is not running, the queue still has what it had. */
QueueExtent
await_read_extent(void)
{
	QueueExtent extent = registry_read_extent();
	QueueRow row;

	if (XLogRecPtrIsInvalid(extent.queued) && queue_read_head(&row))
		extent.queued = extent.head = row.last.lsn;
	return extent;
}

/* Returns once the queue has every commit up to lsn, or fails if the subscriber goes away. */
void
await_queued(Destination *destination, XLogRecPtr lsn)
{
	while (await_read_extent().queued < lsn)
	{
		registry_request_capture(publisher_is_remote() ? lsn : Min(lsn, GetXLogInsertEndRecPtr()),
								 true);
		remote_idle(destination->remote, AGENT_POLL_MS);
	}
}
