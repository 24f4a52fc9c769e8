/*
 * placement.c
 *	  Decides which workers get one of the server's few processes, and which share one.
 *
 * Managers, capture, pull agents and pools are permanent, and their slots are kept for them.  While
 * a database has few agents, each has a process.  Past that they share pools, which take half of
 * the slots that are left.  The other half is lent in turn to loaders, validators, and agents that
 * cannot share for the moment.
 *
 * A borrower that is stuck gives way to one that is queued.  What it waits for may only be slow to
 * come, so each such setback doubles its own patience with the others, and all get through.
 *
 * All of this runs in the launcher, under the registry's lock.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "replication/logicallauncher.h"
#include "storage/fd.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "utils/timestamp.h"

#include "catalog/publisher.h"
#include "worker/placement.h"

/* The slot of a process that has exited is not free at once. */
#define STARVATION_MS 2000

/* How long it is remembered that others' workers take slots */
#define SHORTAGE_MEMORY_MS 60000

/* These double with each setback. */
#define STUCK_PATIENCE_MS 3000
#define PREFERENCE_PATIENCE_MS 10000
#define MOST_PREFERENCE_DOUBLINGS 5
#define MOST_DOUBLINGS 16

#define MOST_UNSHARED_FAREWELLS 2

/* An agent's connection, its observer's, and room for the server's own files */
#define DESCRIPTORS_PER_AGENT 3

typedef struct Database
{
	Oid oid;
	int agents;
	int farewells;
	int fixed_slots; /* for capture and pull agents */
	bool shares;	 /* its agents do */
	int pools;		 /* that it may have */
} Database;

typedef struct Plan
{
	TimestampTz now;
	List *databases; /* those that have more than a manager */
	bool has_errand; /* which goes before the queue */
	List *queue;	 /* of the workers that are due for a process */
} Plan;

int dedicated_agents = 8;

/* What the server was last seen to have for us, if that was less than its settings allow */
static int slots_in_shortage;
static TimestampTz shortage_until = 0;
static TimestampTz refused_since = 0;
static TimestampTz borrower_seen_at = 0;

static bool
has_process(const Worker *worker)
{
	return worker->key.kind != WORKER_SESSION && worker->pool == NULL &&
		   (worker->pid != 0 || worker->launch != 0);
}

static bool
is_permanent(const Worker *worker)
{
	return worker->key.kind == WORKER_MANAGER || worker->key.kind == WORKER_CAPTURE ||
		   worker->key.kind == WORKER_PULL_AGENT || worker->key.kind == WORKER_POOL;
}

/* The database's own capture has a log reader, and a distributor's session may be its writer. */
static int
slots_of(const Worker *worker)
{
	if (worker->key.kind != WORKER_CAPTURE || worker->key.subscription != THIS_DATABASE)
		return 1;
	return worker->is_wanted || worker->launched_at != 0 ? 2 : 1;
}

/* Less our launcher, and the server's own. */
static int
configured_slots(void)
{
	return max_worker_processes - 1 - (max_logical_replication_workers > 0);
}

static int
count_taken_slots(bool with_kept)
{
	int count = 0;

	foreach_worker(worker)
	{
		if (has_process(worker) || (with_kept && worker->is_wanted && is_permanent(worker)))
			count += slots_of(worker);
	}
	return count;
}

static Database *
database_of(Plan *plan, const Worker *worker)
{
	Database *database;
	ListCell *cell;

	foreach(cell, plan->databases)
		if (((Database *) lfirst(cell))->oid == worker->key.database)
			return lfirst(cell);
	database = palloc0(sizeof(Database));
	database->oid = worker->key.database;
	plan->databases = lappend(plan->databases, database);
	return database;
}

static void
take_census(Plan *plan)
{
	foreach_worker(worker)
	{
		if (worker->key.kind == WORKER_CAPTURE || worker->key.kind == WORKER_PULL_AGENT)
			database_of(plan, worker)->fixed_slots += slots_of(worker);
		else if (worker->key.kind == WORKER_AGENT && worker->is_wanted)
			database_of(plan, worker)->agents++;
		else if (worker->key.kind == WORKER_FAREWELL && worker->is_wanted)
			database_of(plan, worker)->farewells++;
	}
}

static int
count_pools(const Database *database, int slots)
{
	int seats = Max(max_safe_fds / DESCRIPTORS_PER_AGENT, 1);

	if (!database->shares)
		return database->farewells > MOST_UNSHARED_FAREWELLS ? 1 : 0;
	return Max(Min(slots, Min(dedicated_agents, database->agents)),
			   (database->agents + seats - 1) / seats);
}

/* Agents have a process each only if that leaves one to lend. */
static void
decide_sharing(Plan *plan)
{
	int room = plan->now < shortage_until ? slots_in_shortage : configured_slots();
	int agents = 0;
	int sharing = 0;
	bool is_crowded;
	ListCell *cell;

	foreach(cell, plan->databases)
	{
		room -= 1 + ((Database *) lfirst(cell))->fixed_slots;
		agents += Min(((Database *) lfirst(cell))->agents, dedicated_agents);
	}
	is_crowded = agents >= room;
	foreach(cell, plan->databases)
	{
		Database *database = lfirst(cell);

		database->shares =
			database->agents > (is_crowded ? Min(dedicated_agents, 1) : dedicated_agents);
		sharing += database->shares;
		room -= database->shares ? 0 : database->agents;
	}
	foreach(cell, plan->databases)
		((Database *) lfirst(cell))->pools = count_pools(lfirst(cell), room / 2 / Max(sharing, 1));
}

static int
count_members(const Worker *pool)
{
	int count = 0;

	foreach_worker(worker) count += pool != NULL && worker->pool == pool;
	return count;
}

/* Returns the pool with the fewest members, or NULL if the registry is full. */
static Worker *
choose_pool(const Database *database)
{
	WorkerKey chosen = {0};
	int fewest = PG_INT32_MAX;

	for (int number = 1; number <= database->pools; number++)
	{
		WorkerKey key = {database->oid, WORKER_POOL, number};
		int members = count_members(registry_find(key));

		if (members < fewest)
			chosen = key;
		fewest = Min(fewest, members);
	}
	return registry_want(chosen);
}

static void
leave_queue(Worker *worker)
{
	worker->queued_at = 0;
	worker->is_starved = false;
}

static void
place_in_pool(Worker *worker, const Database *database)
{
	Worker *pool = choose_pool(database);

	leave_queue(worker);
	if (pool != NULL && pool->pid != 0)
		registry_hand_over(worker, pool);
	else
		worker->is_starved = pool == NULL || pool->is_starved;
}

static bool
has_lasted(const Plan *plan, TimestampTz since, int milliseconds, int doublings)
{
	return since != 0 && TimestampDifferenceExceeds(since, plan->now,
													milliseconds << Min(doublings, MOST_DOUBLINGS));
}

/* An agent that finds no process of its own tries a pool again, ever more rarely. */
static void
review_need(const Plan *plan, Worker *worker)
{
	if (worker->need == PROCESS_PREFERRED &&
		has_lasted(plan, worker->queued_at, PREFERENCE_PATIENCE_MS,
				   Min(worker->setbacks, MOST_PREFERENCE_DOUBLINGS)))
	{
		worker->need = PROCESS_NOT_NEEDED;
		worker->setbacks++;
	}
}

static bool
belongs_in_pool(Plan *plan, const Worker *worker)
{
	if (worker->need != PROCESS_NOT_NEEDED)
		return false;
	if (worker->key.kind == WORKER_AGENT)
		return database_of(plan, worker)->shares;
	return worker->key.kind == WORKER_FAREWELL && database_of(plan, worker)->pools > 0;
}

/* An agent whose delivery has been interrupted goes before work that has not begun. */
static int
compare_turns(const ListCell *first, const ListCell *second)
{
	const Worker *a = lfirst(first);
	const Worker *b = lfirst(second);

	if (is_permanent(a) != is_permanent(b))
		return is_permanent(b) - is_permanent(a);
	if (a->setbacks != b->setbacks)
		return a->setbacks - b->setbacks;
	if (a->was_evicted != b->was_evicted)
		return b->was_evicted - a->was_evicted;
	return a->queued_at != b->queued_at ? (a->queued_at > b->queued_at ? 1 : -1)
										: a->key.subscription - b->key.subscription;
}

static void
place_due_workers(Plan *plan)
{
	foreach_worker(worker)
	{
		if (!worker->is_wanted || worker->pid != 0 || worker->launch != 0 ||
			worker->next_launch > plan->now)
			continue;
		review_need(plan, worker);
		if (belongs_in_pool(plan, worker))
			place_in_pool(worker, database_of(plan, worker));
		else
		{
			if (worker->queued_at == 0)
				worker->queued_at = plan->now;
			plan->queue = lappend(plan->queue, worker);
		}
	}
	list_sort(plan->queue, compare_turns);
}

/* The server does not say how many slots others' workers have, except by refusing. */
static void
note_refusal(const Plan *plan)
{
	if (refused_since == 0)
		refused_since = plan->now;
	if (!has_lasted(plan, refused_since, STARVATION_MS / 2, 0))
		return;
	slots_in_shortage = Min(count_taken_slots(false), configured_slots());
	shortage_until = TimestampTzPlusMilliseconds(plan->now, SHORTAGE_MEMORY_MS);
}

static void
serve_queue(Plan *plan, bool (*launch)(Worker *worker, TimestampTz now))
{
	while (plan->queue != NIL)
	{
		Worker *worker = linitial(plan->queue);

		if (!is_permanent(worker) &&
			(plan->has_errand || count_taken_slots(true) >= configured_slots()))
			break;
		if (!launch(worker, plan->now))
		{
			note_refusal(plan);
			return;
		}
		refused_since = 0;
		leave_queue(worker);
		plan->queue = list_delete_first(plan->queue);
	}
	refused_since = 0;
}

static bool
is_short(const Plan *plan)
{
	return plan->has_errand || plan->queue != NIL;
}

static bool
is_borrower(Plan *plan, const Worker *worker)
{
	return has_process(worker) && !is_permanent(worker) &&
		   (worker->key.kind != WORKER_AGENT || database_of(plan, worker)->shares);
}

static bool
reports_wait(Worker *worker)
{
	return meter_read(&worker->meter).waiting_for[0] != '\0';
}

static bool
waits_for_lock(const Worker *worker)
{
	const PGPROC *process = BackendPidGetProc(worker->pid);

	return process != NULL && process->waitLock != NULL;
}

/* A comparison waits for the agent, which may be queued for this very slot. */
static Worker *
agent_awaited_by(const Worker *worker)
{
	if (worker->key.kind != WORKER_VALIDATOR)
		return NULL;
	return registry_find((WorkerKey){worker->key.database, WORKER_AGENT, worker->key.subscription});
}

static bool
is_stuck(Worker *worker)
{
	Worker *agent = agent_awaited_by(worker);

	return reports_wait(worker) || waits_for_lock(worker) ||
		   (agent != NULL && (agent->pid == 0 || reports_wait(agent)));
}

/* While slots are short, we come here several times a second. */
static void
watch_borrower(const Plan *plan, Worker *worker)
{
	borrower_seen_at = plan->now;
	if (!is_short(plan) || !is_stuck(worker))
		worker->stuck_since = 0;
	else if (worker->stuck_since == 0)
		worker->stuck_since = plan->now;
}

/* One at a time, since one may be enough.  NULL stands for an errand. */
static void
preempt_for(Plan *plan, const Worker *next)
{
	Worker *victim = NULL;

	foreach_worker(worker)
	{
		if (!is_borrower(plan, worker) || worker->pid == 0)
			continue;
		if (worker->must_exit)
			return;
		if (has_lasted(plan, worker->stuck_since, STUCK_PATIENCE_MS,
					   next == NULL || next == agent_awaited_by(worker) ? 0 : next->setbacks))
			victim = worker;
	}
	if (victim == NULL)
		return;
	victim->setbacks++;
	registry_end_run(victim);
}

static void
recall_agent(Worker *agent)
{
	if (agent->is_recalled || agent->pid == 0)
		return;
	agent->is_recalled = true;
	SetLatch(agent->latch);
}

static void
take_back_slots(Plan *plan)
{
	foreach_worker(worker)
	{
		if (worker->key.kind == WORKER_POOL &&
			worker->key.subscription > database_of(plan, worker)->pools &&
			(is_short(plan) || count_members(worker) == 0))
			registry_dismiss(worker);
		if (!is_borrower(plan, worker))
			continue;
		watch_borrower(plan, worker);
		if (worker->key.kind == WORKER_AGENT &&
			(is_short(plan) || worker->need == PROCESS_NOT_NEEDED))
			recall_agent(worker);
	}
	if (is_short(plan))
		preempt_for(plan, plan->has_errand ? NULL : linitial(plan->queue));
}

/* To wait for a slot that has been lent is no fault. */
static void
mark_starved(const Plan *plan)
{
	ListCell *cell;

	if (plan->has_errand)
		borrower_seen_at = plan->now;
	foreach(cell, plan->queue)
	{
		Worker *worker = lfirst(cell);
		TimestampTz since = Max(worker->queued_at, is_permanent(worker) ? 0 : borrower_seen_at);

		worker->is_starved = has_lasted(plan, since, STARVATION_MS, 0);
	}
}

/* Finds a place for each worker that is due, if it can.  Leaks into the current memory context. */
void
placement_run(bool (*launch)(Worker *worker, TimestampTz now), TimestampTz now)
{
	Plan plan = {now, .has_errand = now < registry->lending_paused_until};

	take_census(&plan);
	decide_sharing(&plan);
	place_due_workers(&plan);
	serve_queue(&plan, launch);
	take_back_slots(&plan);
	mark_starved(&plan);
}
