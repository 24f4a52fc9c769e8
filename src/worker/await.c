/*
 * await.c
 *	  Lets a session wait for a subscription's agent.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "catalog/query.h"
#include "worker/await.h"
#include "worker/registry.h"

#define STATE_RECHECK_MS 100

static bool
is_synced(int32 subscription, XLogRecPtr lsn)
{
	Worker *agent;
	bool synced;

	LWLockAcquire(registry->lock, LW_SHARED);
	agent = registry_find((WorkerKey){MyDatabaseId, WORKER_AGENT, subscription});
	synced = agent != NULL && pg_atomic_read_u64(&agent->agent.synced_lsn) >= lsn;
	LWLockRelease(registry->lock);
	return synced;
}

/* Raises the cause if the subscription has stopped or time is up; else says if it is initialized.
 */
static bool
check_state(int32 subscription, bool timed_out)
{
	Rows *rows = catalog_query("SELECT replicate.check_wait($1::int, $2::bool) AS is_ready",
							   PARAMETERS(integer_to_text(subscription), timed_out ? "t" : "f"));

	return rows_boolean(rows, 0, "is_ready");
}

/* Returns once the subscriber is initialized and shows every commit up to lsn. */
void
await_sync(int32 subscription, XLogRecPtr lsn, TimestampTz deadline)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "await", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TimestampTz recheck_at = 0;

	registry_require();
	for (;;)
	{
		TimestampTz now = GetCurrentTimestamp();
		bool synced = is_synced(subscription, lsn);

		/* The agent may not have heard of the newest articles yet. */
		if (synced && check_state(subscription, false))
			break;
		if (now >= recheck_at)
		{
			registry_request_capture(lsn, true);
			registry_wake(WORKER_AGENT);
			if (recheck_at != 0 || now >= deadline)
				check_state(subscription, now >= deadline);
			recheck_at = Min(TimestampTzPlusMilliseconds(now, STATE_RECHECK_MS), deadline);
		}
		MemoryContextReset(context);
		ConditionVariableTimedSleep(&registry->changed,
									TimestampDifferenceMilliseconds(now, recheck_at),
									PG_WAIT_EXTENSION);
	}
	ConditionVariableCancelSleep();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}
