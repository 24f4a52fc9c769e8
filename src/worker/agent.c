/*
 * agent.c
 *	  The worker that serves one subscription.
 *
 * It asks the subscriber where it stands, initializes it if need be, and delivers the queue.  On
 * any error, and when the publication's tables change, it exits and a fresh agent starts over.  An
 * error that will not pass by itself stops the subscription until it is resumed.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "apply/applier.h"
#include "apply/conflict.h"
#include "apply/position.h"
#include "catalog/capture.h"
#include "queue/reader.h"
#include "sync/initialize.h"
#include "worker/process.h"

/* How long delivered changes may wait to be made durable, which frees the queue of them. */
#define DURABILITY_INTERVAL_MS 2000
#define IDLE_TIMEOUT_MS 10000
#define CAPTURE_POLL_MS 100

typedef struct Agent
{
	Subscription *subscription;
	Destination *destination;
	Applier *applier;
	XLogRecPtr last_cut;
	bool is_ready;
	XLogRecPtr durable_lsn;
	TimestampTz durable_at;
} Agent;

/* For the hint of an error */
static char *resume_command = NULL;

/* The queue ends with the transaction at *head, and has every commit up to the result. */
static XLogRecPtr
read_queue_extent(XLogRecPtr *head)
{
	XLogRecPtr queued = registry_read_queued(head);
	QueueRow row;

	if (!XLogRecPtrIsInvalid(queued))
		return queued;
	*head = queue_read_head(&row) ? row.last.lsn : InvalidXLogRecPtr;
	return *head;
}

static void
await_queued(Agent *agent, XLogRecPtr lsn)
{
	XLogRecPtr head;

	while (read_queue_extent(&head) < lsn)
	{
		registry_request_capture(Min(lsn, GetXLogInsertEndRecPtr()), true);
		remote_idle(agent->destination->remote, CAPTURE_POLL_MS);
	}
}

pg_noreturn static void
report_lost_position(const Agent *agent, const char *message, const char *cause)
{
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg_internal("%s", message), errdetail_internal("%s", cause),
			errhint("To make the subscriber equal to this publisher again, run: "
					"SELECT replicate.reinitialize(%s);",
					quote_literal_cstr(agent->subscription->name)));
}

static void
verify_position(Agent *agent)
{
	const Position *position = &agent->destination->position;
	PositionVerdict verdict = POSITION_FOREIGN;
	const char *gap;

	/* A crash can take the newest rows from the queue; decoding brings them back. */
	if (Max(position->lsn, agent->last_cut) <= GetXLogInsertEndRecPtr())
	{
		await_queued(agent, position->lsn);
		verdict = queue_check_position(position);
	}
	if (verdict == POSITION_IN_QUEUE)
		return;
	if (verdict != POSITION_LOST)
		report_lost_position(agent, "the subscriber has transactions that this publisher does not",
							 "The publisher has been restored or rewound since it sent them.");
	gap = capture_load_gap();
	report_lost_position(
		agent, "the distribution queue has a gap where the subscriber needs changes",
		gap ? gap : "The subscriber is older than the history that the queue keeps.");
}

/* Every queued commit is visible, so any cut that is taken later contains all up to the head. */
static void
establish_position(Agent *agent)
{
	Destination *destination = agent->destination;
	QueueRow head;

	if (position_load(destination))
	{
		position_load_routes(destination);
		agent->last_cut = initialize_last_cut(destination);
		verify_position(agent);
		return;
	}
	if (agent->subscription->has_position)
		report_lost_position(agent, "the subscriber has no record of this subscription",
							 "It is another database, or was restored from an earlier backup.");
	await_queued(agent, InvalidXLogRecPtr + 1);
	if (!queue_read_head(&head))
		bytes_report_damage();

	/* After a crash, a slot that was new may start elsewhere. */
	XLogFlush(GetXLogInsertEndRecPtr());
	position_create(destination, &head.last);
}

static void
make_durable(Agent *agent)
{
	position_make_durable(agent->destination);
	agent->durable_lsn = agent->destination->position.lsn;
	agent->durable_at = GetCurrentTimestamp();
	subscription_store_position(agent->subscription->id, agent->durable_lsn);
	pgstat_report_stat(false);
}

static void
note_health(Agent *agent)
{
	if (agent->subscription->has_error)
		subscription_clear_error(agent->subscription->id);
	agent->subscription->has_error = false;
	registry_note_health();
}

static void
start(Agent *agent)
{
	Subscription *subscription = agent->subscription;

	agent->destination = destination_connect(subscription);
	position_claim(agent->destination);
	establish_position(agent);
	pg_atomic_write_u64(&my_worker->agent.applied_lsn, agent->destination->position.lsn);
	make_durable(agent);
	if (subscription->has_connection_error)
		note_health(agent);
	conflict_fetch_all(agent->destination);

	if (!subscription->has_position || initialize_is_needed(agent->destination))
	{
		subscription_store_ready(subscription, false);
		initialize_load(agent->destination);
		agent->last_cut = initialize_last_cut(agent->destination);
	}
	agent->applier = applier_create(agent->destination);
}

static void
become_ready(Agent *agent)
{
	initialize_finish(agent->destination);
	make_durable(agent);
	subscription_store_ready(agent->subscription, true);
	agent->is_ready = true;
}

/* Returns the milliseconds until the position should be made durable. */
static long
durability_timeout(const Agent *agent)
{
	if (agent->durable_lsn == agent->destination->position.lsn)
		return IDLE_TIMEOUT_MS;
	return TimestampDifferenceMilliseconds(
		GetCurrentTimestamp(),
		TimestampTzPlusMilliseconds(agent->durable_at, DURABILITY_INTERVAL_MS));
}

/* The subscriber shows every commit up to lsn.  Does what is due between its transactions. */
static void
attend(Agent *agent, XLogRecPtr lsn)
{
	Destination *destination = agent->destination;
	bool can_finish = !agent->is_ready && lsn >= agent->last_cut;

	if ((can_finish || destination->has_conflicts || durability_timeout(agent) == 0) &&
		applier_settle(agent->applier))
	{
		if (destination->has_conflicts)
			conflict_fetch_all(destination);
		if (can_finish)
			become_ready(agent);
		else if (durability_timeout(agent) == 0)
			make_durable(agent);
	}
	pg_atomic_write_u64(&my_worker->agent.applied_lsn, destination->position.lsn);
	if (agent->is_ready && !destination->has_conflicts)
	{
		pg_atomic_write_u64(&my_worker->agent.synced_lsn, lsn);
		ConditionVariableBroadcast(&registry->changed);
	}
}

static bool
articles_have_changed(const Agent *agent)
{
	Subscription *current;

	catalog_end(catalog_begin());
	if (!subscription_is_stale())
		return false;
	current = subscription_load(agent->subscription->id);
	return current == NULL || current->articles_stamp != agent->subscription->articles_stamp;
}

static void
deliver(Agent *agent)
{
	Destination *destination = agent->destination;
	XLogRecPtr first_lsn = destination->position.lsn;
	bool is_outdated = false;

	MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "step", ALLOCSET_DEFAULT_SIZES));
	for (;;)
	{
		XLogRecPtr head;
		XLogRecPtr queued = read_queue_extent(&head);
		bool is_busy;

		process_check_interrupts();
		is_outdated |= articles_have_changed(agent);
		if (is_outdated && applier_settle(agent->applier))
			return;
		is_busy = applier_step(agent->applier, head);
		if (!is_busy || destination->position.lsn != first_lsn)
			note_health(agent);
		attend(agent, is_busy ? destination->position.lsn : Max(queued, destination->position.lsn));
		MemoryContextReset(CurrentMemoryContext);

		if (is_busy)
			continue;
		if (!agent->is_ready)
			registry_request_capture(agent->last_cut, true);

		/* Waiting for the subscriber may have swallowed a wake-up. */
		if (read_queue_extent(&head) == queued)
			remote_idle(destination->remote,
						agent->is_ready ? durability_timeout(agent) : CAPTURE_POLL_MS);
	}
}

static void
run_agent(void)
{
	Agent agent = {0};

	if (!catalog_is_installed())
		return;
	subscription_watch();
	agent.subscription = subscription_load(my_worker->key.subscription);
	if (agent.subscription == NULL || !agent.subscription->is_runnable)
		return;
	resume_command = psprintf("SELECT replicate.resume_subscription(%s);",
							  quote_literal_cstr(agent.subscription->name));
	pgstat_report_activity(STATE_RUNNING, psprintf("subscription %s", agent.subscription->name));
	start(&agent);
	deliver(&agent);
}

static void
record_error(ErrorData *error)
{
	bool stops = !error_may_pass(error->sqlerrcode);

	if (resume_command == NULL || !catalog_is_installed())
		return;
	if (stops && error->hint == NULL)
		error->hint = psprintf("Remove the cause, then run: %s", resume_command);
	else if (stops && strstr(error->hint, "SELECT replicate.") == NULL)
		error->hint = psprintf("%s Then, on the publisher: %s", error->hint, resume_command);
	subscription_store_error(my_worker->key.subscription, error, stops);
	if (stops)
	{
		XLogFlush(XactLastCommitEnd);
		registry_wake(WORKER_MANAGER);
	}
}

void
agent_main(Datum argument)
{
	process_run(argument, run_agent, record_error);
}
