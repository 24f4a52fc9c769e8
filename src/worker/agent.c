/*
 * agent.c
 *	  The worker that serves one subscription.
 *
 * It asks the subscriber where it stands, initializes it if need be, and delivers the queue.  On
 * any error, and when the publication's tables change, it exits and a fresh agent starts over.  A
 * gap in the queue has the subscription start over.  Any other error that will not pass by itself
 * stops the subscription until it is resumed.
 *
 * An agent has a process of its own or is a task of a pool, and runs the same code in both.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/ipc.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "apply/backup.h"
#include "apply/conflict.h"
#include "apply/exchange.h"
#include "apply/inventory.h"
#include "apply/position.h"
#include "apply/repair.h"
#include "apply/sequences.h"
#include "catalog/publisher.h"
#include "publisher/wal.h"
#include "queue/reader.h"
#include "sync/initialize.h"
#include "sync/refresh.h"
#include "worker/agent.h"
#include "worker/await.h"
#include "worker/establish.h"
#include "worker/lockstep.h"
#include "worker/process.h"
#include "worker/schedule.h"

/* How long delivered changes may wait to be made durable, which frees the queue of them. */
#define DURABILITY_INTERVAL_MS 2000

/* A session that has mended rows asks for their records to be fetched, unless it dies first. */
#define CONFLICT_INTERVAL_MS 10000
#define CAPTURE_POLL_MS 100

/* An agent that has been evicted from a pool returns once it has not been slow for a while. */
#define SLOW_STEP_MS (TASK_PATIENCE_MS / 2)
#define PROBATION_MS 10000

/* For the hint of an error */
static char *subscription_name = NULL;
static bool is_retry = false;

static void
make_durable(Agent *agent)
{
	position_make_durable(agent->destination);
	agent->subscription->is_expired &=
		agent->durable_at == 0 || agent->durable_lsn == agent->destination->position.lsn;
	agent->durable_lsn = agent->destination->position.lsn;
	agent->durable_at = GetCurrentTimestamp();
	subscription_store_position(agent->subscription->id, agent->durable_lsn);
	pgstat_report_stat(false);
}

static void
publish_position(const Destination *destination)
{
	AgentSignals *signals = &my_worker->agent;

	if (pg_atomic_read_u64(&signals->applied_lsn) == destination->position.lsn)
		return;
	pg_atomic_write_u64(&signals->applied_at, GetCurrentTimestamp());
	pg_atomic_exchange_u64(&signals->applied_lsn, destination->position.lsn);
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
note_pace(Agent *agent, TimestampTz start)
{
	if (TimestampDifferenceExceeds(start, GetCurrentTimestamp(), SLOW_STEP_MS))
		agent->slow_at = GetCurrentTimestamp();
}

/* Returns false if the subscription is not to run. */
bool
agent_load(Agent *agent)
{
	TASK_LOCAL(subscription_name);
	TASK_LOCAL(is_retry);
	TASK_LOCAL(current_publisher);
	if (!catalog_is_installed())
		return false;
	subscription_lock(my_worker->key.subscription, false);
	subscription_watch();
	agent->subscription = subscription_load(my_worker->key.subscription);
	if (agent->subscription == NULL || !agent->subscription->is_runnable)
		return false;
	agent->duties.agent_token = agent->subscription->token;
	agent->duties.await_queued = await_queued;
	subscription_name = agent->subscription->name;
	is_retry = agent->subscription->has_error;
	if (!task_is_running())
		pgstat_report_activity(STATE_RUNNING,
							   psprintf("subscription %s", agent->subscription->name));
	return true;
}

/* Does all that comes before delivery.  Unless that is done, a fresh worker must take over. */
LoadOutcome
agent_start(Agent *agent)
{
	Subscription *subscription = agent->subscription;
	TimestampTz start = GetCurrentTimestamp();
	LoadOutcome outcome = LOAD_DONE;

	agent->destination = destination_connect(subscription);
	note_pace(agent, start);

	/* Only now, so that a subscriber that is down takes no process. */
	if (!subscription->has_position)
		task_require_process();
	position_claim(agent->destination);
	establish_position(agent);
	if (!agent->is_loader)
	{
		subscription_store_version(subscription->id, remote_version(agent->destination->remote));
		publish_position(agent->destination);
		make_durable(agent);

		/* Once rows are loaded, a crash must not make the next agent start afresh. */
		XLogFlush(XactLastCommitEnd);
		exchange_prepare_node(agent->destination);
	}
	if (subscription->has_connection_error)
		note_health(agent);
	if (initialize_is_needed(agent->destination, &agent->duties))
	{
		subscription_store_ready(subscription, false);
		outcome = initialize_load(agent->destination, &agent->duties);
	}
	if (outcome != LOAD_DONE)
		return outcome;

	agent->last_cut = initialize_last_cut(agent->destination);
	agent->articles_read_at = Max(publisher_known_lsn(), agent->last_cut);
	agent->destination->has_conflicts = true;

	agent->applier = applier_create(agent->destination);
	MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "step", ALLOCSET_DEFAULT_SIZES));
	return LOAD_DONE;
}

/* Says if a fresh worker should take over, for which the subscriber is between transactions. */
bool
agent_is_outdated(Agent *agent)
{
	catalog_end(catalog_begin());
	if (subscription_is_stale())
	{
		Subscription *current = subscription_load(agent->subscription->id);

		agent->destination->is_worn |=
			current == NULL || current->articles_stamp > agent->subscription->articles_stamp ||
			current->has_joins != agent->subscription->has_joins ||
			(!agent->is_loader && current->names_stamp != agent->subscription->names_stamp);
		sequences_note_ddl(agent->destination, PG_UINT64_MAX);
	}
	return agent->destination->is_worn && applier_settle(agent->applier);
}

/* Delivers a batch, and says if more may be waiting.  The subscriber shows all up to *shown. */
bool
agent_step(Agent *agent, XLogRecPtr *shown)
{
	Destination *destination = agent->destination;
	const BatchReader *reader = &agent->applier->reader;
	XLogRecPtr before = destination->position.lsn;
	QueueExtent extent;
	bool is_busy;

	MemoryContextReset(CurrentMemoryContext);
	process_check_interrupts();
	extent = await_read_extent();

	/*
	 * Cuts, stamps, the delay and backups go by a transaction's commit, so they cannot do without
	 * it.
	 */
	if (!agent->is_consistent || destination->exchange != NULL ||
		agent->subscription->apply_delay > 0 || agent->subscription->syncs_with_backup)
		extent.early_stream = 0;
	if (!agent->subscription->has_joins)
		is_busy = applier_step(agent->applier, &extent);
	else
		is_busy = !lockstep_deliver(agent->applier, &extent);
	agent->queued = extent.queued;
	if (reader->held_until == 0)
		meter_set_wait("");
	if (!is_busy || destination->position.lsn != before)
		note_health(agent);
	if (!agent->is_loader)
		publish_position(destination);
	*shown = destination->position.lsn;
	if (!is_busy)
		*shown = Max(*shown, reader->held_until != 0 ? reader->held_lsn - 1 : agent->queued);
	return is_busy;
}

static void
report_hold(const BatchReader *reader)
{
	if (reader->is_held_by_publisher)
		meter_set_wait("the publisher, where the subscription is paused or not due");
	else if (reader->is_held_by_backup)
		backup_report_wait(reader->held_lsn);
	else if (reader->is_held_by_delay)
		meter_set_wait(psprintf("apply_delay, until %s", timestamptz_to_str(reader->held_until)));
	else
		meter_set_wait("the tables that are being loaded, before it can run DDL");
}

void
agent_sleep(Agent *agent, long timeout_ms)
{
	TimestampTz held_until = agent->applier->reader.held_until;

	if (held_until != 0)
	{
		report_hold(&agent->applier->reader);
		timeout_ms =
			Min(timeout_ms, TimestampDifferenceMilliseconds(GetCurrentTimestamp(), held_until));
	}
	else if (agent->applier->reader.is_early)
		timeout_ms = CAPTURE_POLL_MS;
	else if (!agent->is_ready && !agent->has_loader)
	{
		registry_request_capture(Max(agent->last_cut, agent->articles_read_at), true);
		timeout_ms = Min(timeout_ms, CAPTURE_POLL_MS);
	}

	/* Waiting for the subscriber may have swallowed a wake-up. */
	if (await_read_extent().queued == agent->queued)
		remote_idle(agent->destination->remote, timeout_ms);
}

static bool
are_all_streamed(const List *articles)
{
	ListCell *cell;

	foreach(cell, articles)
		if (!((Article *) lfirst(cell))->is_streamed)
			return false;
	return true;
}

/*
 * Tables that have joined since the first copy are left to the loader, so that the rest flow on.
 * Those that DDL has created are in the stream, unless delivery passes them by.
 */
static void
review_articles(Agent *agent, XLogRecPtr shown)
{
	Subscription *subscription = agent->subscription;
	List *unplanned = initialize_unplanned_articles(agent->destination, subscription->articles);

	if (shown >= agent->articles_read_at)
		inventory_store_departures(agent->destination);
	else if (unplanned != NIL ? are_all_streamed(unplanned) : agent->destination->leaving != NIL)
		return;
	agent->is_ready = unplanned == NIL;
	agent->has_loader = !agent->is_ready;
	if (agent->is_ready)
	{
		position_forget(agent->destination->remote, subscription->loader_token);
		agent->destination->takes_calls_after = agent->last_cut;
	}
	subscription_store_loader(subscription->id,
							  agent->is_ready ? InvalidXLogRecPtr : agent->durable_lsn);
	subscription_store_ready(subscription, agent->is_ready);
	registry_wake(WORKER_MANAGER);
}

static void
become_consistent(Agent *agent)
{
	initialize_finish(agent->destination);
	make_durable(agent);
	sequences_attach(agent->destination);
	sequences_follow_all(agent->destination);
	agent->is_consistent = agent->destination->takes_ddl = true;
	agent->applier->uses_streams = agent->subscription->streams > 1;
}

static long
milliseconds_left(TimestampTz start, int interval_ms)
{
	return TimestampDifferenceMilliseconds(GetCurrentTimestamp(),
										   TimestampTzPlusMilliseconds(start, interval_ms));
}

static long
durability_timeout(const Agent *agent)
{
	if (agent->durable_lsn == agent->destination->position.lsn)
		return CONFLICT_INTERVAL_MS;
	/* The first progress ends an expiry, and so is recorded at once. */
	if (agent->subscription->is_expired)
		return 0;
	return milliseconds_left(agent->durable_at, DURABILITY_INTERVAL_MS);
}

/* Those who wait for the subscriber ask for this. */
static void
fetch_and_sweep(Agent *agent, uint64 requests)
{
	Destination *destination = agent->destination;

	conflict_fetch_all(destination->remote, agent->subscription->token, agent->subscription->name);
	sequences_follow_all(destination);
	destination->has_conflicts = false;
	agent->conflicts_fetched_at = GetCurrentTimestamp();
	pg_atomic_write_u64(&my_worker->agent.conflict_fetches, requests);
}

/* Does what is due between the subscriber's transactions, and tells those who wait. */
static void
attend(Agent *agent, XLogRecPtr shown)
{
	Destination *destination = agent->destination;
	AgentSignals *signals = &my_worker->agent;
	uint64 requests = pg_atomic_read_u64(&signals->conflict_requests);
	bool can_finish = !agent->is_consistent && shown >= agent->last_cut;
	bool can_review = (can_finish || (agent->is_consistent && shown >= agent->articles_read_at)) &&
					  !agent->is_ready && !agent->has_loader;

	sequences_note_shown(destination, shown);
	destination->has_conflicts |=
		requests != pg_atomic_read_u64(&signals->conflict_fetches) ||
		milliseconds_left(agent->conflicts_fetched_at, CONFLICT_INTERVAL_MS) == 0;
	if ((can_review || destination->has_conflicts || destination->lent_routes != NIL ||
		 durability_timeout(agent) == 0) &&
		applier_settle(agent->applier))
	{
		if (destination->has_conflicts && !position_is_intact(destination, &agent->positions_table))
		{
			destination->is_worn = true;
			return;
		}
		if (destination->has_conflicts)
			exchange_confer(destination, shown);
		if (destination->has_conflicts)
			fetch_and_sweep(agent, requests);
		inventory_settle_loans(destination, shown);
		if (can_finish)
			become_consistent(agent);
		else if (durability_timeout(agent) == 0)
			make_durable(agent);
		if (can_review && exchange_join(destination, shown))
			review_articles(agent, shown);
	}
	if (destination->has_requested_checks)
		registry_wake(WORKER_MANAGER);
	destination->has_requested_checks = false;
	publish_position(destination);

	/* A fresh agent may find a table that this one has passed by. */
	if (agent->is_ready && !destination->has_conflicts && !destination->is_worn)
		pg_atomic_write_u64(&signals->synced_lsn, shown);
	ConditionVariableBroadcast(&registry->changed);
}

/* The status of a subscription that is paused or stopped goes by this. */
static void
store_applied_lsn(int code, Datum argument)
{
	const Destination *destination = (Destination *) DatumGetPointer(argument);

	AbortOutOfAnyTransaction();
	subscription_store_applied(my_worker->key.subscription, destination->is_holding
																? destination->held_from
																: destination->position.lsn);
}

/* A process that was lent for the first copy is kept until that is complete or held up. */
static void
review_process(Agent *agent)
{
	if (my_worker->need != PROCESS_NOT_NEEDED &&
		TimestampDifferenceExceeds(agent->slow_at, GetCurrentTimestamp(), PROBATION_MS))
		registry_drop_need();
	if (my_worker->is_recalled &&
		(agent->is_ready || agent->has_loader || agent->applier->reader.held_until != 0))
		agent->destination->is_worn = true;
}

/* Says if a scheduled run has ended. */
static bool
end_run(Agent *agent, XLogRecPtr shown)
{
	if (!schedule_run_is_over(agent, shown))
		return false;
	make_durable(agent);
	schedule_end_run(agent);
	return true;
}

static void
deliver(Agent *agent)
{
	XLogRecPtr shown = InvalidXLogRecPtr;

	task_on_exit(store_applied_lsn, PointerGetDatum(agent->destination));
	schedule_begin_run(agent);
	while (!agent_is_outdated(agent) && !end_run(agent, shown))
	{
		TimestampTz start = GetCurrentTimestamp();
		bool is_busy = agent_step(agent, &shown);

		attend(agent, shown);
		note_pace(agent, start);
		review_process(agent);
		if (is_busy || agent->destination->is_worn || schedule_run_is_over(agent, shown))
			task_yield();
		else
			agent_sleep(agent, durability_timeout(agent));
	}
}

/* In a pool the process ID does not say whose error it is. */
static void
name_subscription(void *name)
{
	errcontext("agent of subscription \"%s\"", (const char *) name);
}

static void
run_subscription(Agent *agent)
{
	if (agent->subscription->is_snapshot)
	{
		task_require_process();
		refresh_subscriber(agent->subscription->id, true);
		registry_note_health();
		registry_wake(WORKER_MANAGER);
	}
	else if (agent_start(agent) == LOAD_DONE)
		deliver(agent);
}

static void
run_agent(void)
{
	ErrorContextCallback context = {error_context_stack, name_subscription};
	Agent agent = {0};

	if (!agent_load(&agent))
		return;
	context.arg = agent.subscription->name;
	error_context_stack = &context;
	run_subscription(&agent);
	error_context_stack = context.previous;
}

/* What lets delivery go on after an error that will not pass. */
static char *
mending_command(const ErrorData *error)
{
	const char *quoted_name = quote_literal_cstr(subscription_name);

	if (ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_HISTORY_LOST ||
		error->sqlerrcode == ERRCODE_DATA_CORRUPTED)
		return psprintf("SELECT replicate.reinitialize(%s);", quoted_name);
	if (error->sqlerrcode == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION &&
		repair_fault_place.table_name != NULL)
		return psprintf("SELECT * FROM replicate.resync(%s, tables => ARRAY[%s]);", quoted_name,
						quote_literal_cstr(repair_fault_place.table_name));
	return psprintf("SELECT replicate.resume_subscription(%s);", quoted_name);
}

/* A dump that is restored in place drops the tables first.  The next agent can tell. */
static bool
may_be_restore(const ErrorData *error)
{
	return !is_retry && (error->sqlerrcode == ERRCODE_UNDEFINED_TABLE ||
						 error->sqlerrcode == ERRCODE_UNDEFINED_SCHEMA);
}

void
agent_record_error(ErrorData *error)
{
	bool stops = !error_may_pass(error->sqlerrcode) && !may_be_restore(error);

	if (subscription_name == NULL || !catalog_is_installed())
		return;
	if (error->sqlerrcode == ERRCODE_QUEUE_GAP &&
		subscription_mend_gap(my_worker->key.subscription, error))
	{
		if (my_worker->key.kind == WORKER_LOADER)
			registry_restart((WorkerKey){MyDatabaseId, WORKER_AGENT, my_worker->key.subscription});
		registry_note_health();
		registry_wake(WORKER_MANAGER);
		return;
	}
	if (repair_stopping_conflict.kind != NULL)
		conflict_record_here(subscription_name, &repair_stopping_conflict);
	subscription_store_error(my_worker->key.subscription, error,
							 stops ? mending_command(error) : NULL, &repair_fault_place);
	if (stops)
	{
		XLogFlush(XactLastCommitEnd);
		registry_wake(WORKER_MANAGER);
	}
}

const Job agent_job = {run_agent, agent_record_error};

void
agent_main(Datum argument)
{
	process_run(argument, agent_job.work, agent_job.on_error);
}
