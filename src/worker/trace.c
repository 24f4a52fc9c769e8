/*
 * trace.c
 *	  A token that takes the path of a change, and is timed on the way.
 *
 * A function cannot commit, so the manager does it for the session.  The token is queued as a
 * transaction without changes, which agents deliver like any other by moving the position.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "utils/timestamp.h"

#include "capture/marks.h"
#include "catalog/publisher.h"
#include "publisher/link.h"
#include "wait_event.h"
#include "worker/registry.h"
#include "worker/trace.h"

#define RECHECK_MS 100

/* In the manager: does so if a session has asked. */
void
trace_commit_token(void)
{
	TraceSignals *signals = &my_worker->trace;
	uint64 requests;
	bool began;

	LWLockAcquire(registry->lock, LW_SHARED);
	requests = signals->requests;
	LWLockRelease(registry->lock);
	if (requests == signals->served)
		return;

	replorigin_session_origin = InvalidRepOriginId;
	began = catalog_begin();
	marks_write(MARK_TRACE, 0);
	catalog_end(began);
	replorigin_session_origin = DoNotReplicateId;

	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	signals->served = requests;
	signals->lsn = XactLastCommitEnd;
	signals->committed_at = GetCurrentTransactionStopTimestamp();
	LWLockRelease(registry->lock);
	ConditionVariableBroadcast(&registry->changed);
}

/* Returns the token's position once the manager has committed it.  The caller holds the lock. */
static XLogRecPtr
obtain_token(uint64 *ticket, Trace *trace)
{
	Worker *manager = registry_find((WorkerKey){MyDatabaseId, WORKER_MANAGER, 0});

	if (manager == NULL)
		return InvalidXLogRecPtr;
	if (*ticket == 0)
	{
		*ticket = ++manager->trace.requests;
		registry_wake(WORKER_MANAGER);
	}
	if (manager->trace.served < *ticket)
		return InvalidXLogRecPtr;
	trace->committed_at = manager->trace.committed_at;
	return manager->trace.lsn;
}

/*
 * Takes a time-out in microseconds, and returns the token's position and how long its commit took.
 */
void
trace_serve_token(Bytes *request, StringInfo reply)
{
	TimestampTz start = GetCurrentTimestamp();
	TimestampTz deadline = start + (int64) bytes_take64(request);
	XLogRecPtr token = InvalidXLogRecPtr;
	Trace trace = {.committed_at = start};
	uint64 ticket = 0;

	while (XLogRecPtrIsInvalid(token) && GetCurrentTimestamp() < deadline)
	{
		ConditionVariableTimedSleep(&registry->changed, RECHECK_MS,
									wait_event_for(WAIT_FOR_WORKERS));
		LWLockAcquire(registry->lock, LW_EXCLUSIVE);
		token = obtain_token(&ticket, &trace);
		LWLockRelease(registry->lock);
	}
	ConditionVariableCancelSleep();
	bytes_put64(reply, token);
	bytes_put64(reply, Max(trace.committed_at - start, 0));
}

/* A remote publisher's clock may be off, so the time is told by ours. */
static XLogRecPtr
request_token(TimestampTz deadline, Trace *trace)
{
	StringInfo request = makeStringInfo();
	TimestampTz start = GetCurrentTimestamp();
	XLogRecPtr token;
	Bytes reply;

	bytes_put64(request, Max(deadline - start, 0));
	reply = publisher_call(SERVICE(trace_serve_token), request);
	token = bytes_take64(&reply);
	trace->committed_at = XLogRecPtrIsInvalid(token) ? 0 : start + (int64) bytes_take64(&reply);
	return token;
}

/* Notes where the token has got to, and says if that is everywhere.  The caller holds the lock. */
static bool
observe(XLogRecPtr token, const List *subscriptions, Trace *trace)
{
	Worker *capture = registry_find((WorkerKey){MyDatabaseId, WORKER_CAPTURE, current_publisher});
	bool has_arrived = true;

	for (int i = 0; i < list_length(subscriptions); i++)
	{
		Worker *agent = registry_find(
			(WorkerKey){MyDatabaseId, WORKER_AGENT, (int32) list_nth_oid(subscriptions, i)});

		if (trace->delivered_at[i] == 0 && agent != NULL &&
			pg_atomic_read_u64(&agent->agent.applied_lsn) >= token)
			trace->delivered_at[i] = (TimestampTz) pg_atomic_read_u64(&agent->agent.applied_at);
		has_arrived &= trace->delivered_at[i] != 0;
	}
	if (trace->queued_at == 0 && capture != NULL &&
		pg_atomic_read_u64(&capture->capture.head_lsn) >= token)
		trace->queued_at = (TimestampTz) pg_atomic_read_u64(&capture->capture.head_at);

	/* A later transaction may have been queued before we looked. */
	for (int i = 0; i < list_length(subscriptions); i++)
		if (trace->delivered_at[i] != 0)
			trace->queued_at = Min(trace->queued_at, trace->delivered_at[i]);
	return has_arrived && trace->queued_at != 0;
}

Trace
trace_follow_token(const List *subscriptions, TimestampTz deadline)
{
	Trace trace = {.delivered_at = palloc0(list_length(subscriptions) * sizeof(TimestampTz))};
	XLogRecPtr token;
	bool has_arrived = false;

	registry_require();
	token = request_token(deadline, &trace);
	while (!has_arrived && !XLogRecPtrIsInvalid(token) && GetCurrentTimestamp() < deadline)
	{
		ConditionVariableTimedSleep(&registry->changed, RECHECK_MS,
									wait_event_for(WAIT_FOR_WORKERS));
		LWLockAcquire(registry->lock, LW_EXCLUSIVE);
		has_arrived = observe(token, subscriptions, &trace);
		LWLockRelease(registry->lock);
	}
	ConditionVariableCancelSleep();
	return trace;
}
