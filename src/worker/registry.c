/*
 * registry.c
 *	  The workers that should be running, and what they tell each other, in shared memory.
 *
 * Commits that change the configuration ask for their database's manager.  The manager says which
 * other workers are wanted there.  The launcher keeps each wanted entry running, and
 * an entry is freed once it is unwanted and its run has ended.  Nothing here is durable: after
 * a restart the launcher asks for a manager in every database.
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/timestamp.h"

#include "catalog/query.h"
#include "catalog/publisher.h"
#include "wait_event.h"
#include "worker/registry.h"

#define FIRST_RESTART_DELAY_MS 50
#define LONGEST_RESTART_DELAY_MS 5000

int max_subscriptions = 256;
Registry *registry = NULL;
Worker *my_worker = NULL;

static Worker *my_session = NULL;
static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

/* Agents, loaders, validators and farewells may each be as many as the subscriptions. */
static int
registry_capacity(void)
{
	return 4 * max_subscriptions + 2 * max_worker_processes + 16;
}

static Size
registry_size(void)
{
	return offsetof(Registry, workers) + registry_capacity() * sizeof(Worker);
}

static void
request_memory(void)
{
	if (next_request_hook)
		next_request_hook();
	RequestAddinShmemSpace(registry_size());
	RequestNamedLWLockTranche(EXTENSION_NAME, 1);
}

static void
reset_worker(Worker *worker, WorkerKey key)
{
	*worker = (Worker){.key = key};
	pg_atomic_init_u64(&worker->capture.wanted_lsn, InvalidXLogRecPtr);
	pg_atomic_init_u64(&worker->capture.awaited_lsn, InvalidXLogRecPtr);
	pg_atomic_init_u64(&worker->capture.queued_lsn, InvalidXLogRecPtr);
	pg_atomic_init_u64(&worker->capture.head_lsn, InvalidXLogRecPtr);
	pg_atomic_init_u64(&worker->capture.caught_up_at, 0);
	pg_atomic_init_u64(&worker->agent.applied_lsn, InvalidXLogRecPtr);
	pg_atomic_init_u64(&worker->capture.head_at, 0);
	pg_atomic_init_u64(&worker->agent.applied_at, 0);
	pg_atomic_init_u64(&worker->agent.synced_lsn, InvalidXLogRecPtr);
	pg_atomic_init_u64(&worker->agent.conflict_requests, 0);
	pg_atomic_init_u64(&worker->agent.conflict_fetches, 0);
	SpinLockInit(&worker->meter.mutex);
	SpinLockInit(&worker->progress.mutex);
	pg_atomic_fetch_add_u32(&registry->generation, 1);
}

static void
start_memory(void)
{
	bool found;

	if (next_startup_hook)
		next_startup_hook();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	registry = ShmemInitStruct(EXTENSION_NAME, registry_size(), &found);
	if (!found)
	{
		memset(registry, 0, registry_size());
		registry->lock = &GetNamedLWLockTranche(EXTENSION_NAME)->lock;
		registry->needs_scan = true;
		registry->capacity = registry_capacity();
		pg_atomic_init_u32(&registry->generation, 1);
		ConditionVariableInit(&registry->changed);
	}
	LWLockRelease(AddinShmemInitLock);
}

void
registry_request_memory(void)
{
	next_request_hook = shmem_request_hook;
	shmem_request_hook = request_memory;
	next_startup_hook = shmem_startup_hook;
	shmem_startup_hook = start_memory;
}

void
registry_require(void)
{
	if (registry == NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("replicate is not in shared_preload_libraries"),
				errhint("Add replicate to shared_preload_libraries and restart the server."));
}

static void
wake(Latch *latch)
{
	if (latch != NULL)
		SetLatch(latch);
}

static bool
is_same_key(WorkerKey a, WorkerKey b)
{
	return a.database == b.database && a.kind == b.kind && a.subscription == b.subscription;
}

/* The caller holds the lock. */
Worker *
registry_find(WorkerKey key)
{
	foreach_worker(worker) if (is_same_key(worker->key, key)) return worker;
	return NULL;
}

int
registry_count(WorkerKind kind, Oid except_database)
{
	int count = 0;

	foreach_worker(worker)
	{
		if (worker->key.kind == kind && worker->key.database != except_database)
			count++;
	}
	return count;
}

/* This and the next return NULL if the registry is full. */
static Worker *
take_entry(WorkerKey key)
{
	Worker *worker = registry_find((WorkerKey){0});

	if (worker == NULL && registry->used < registry->capacity)
		worker = &registry->workers[registry->used++];
	if (worker != NULL)
		reset_worker(worker, key);
	return worker;
}

Worker *
registry_want(WorkerKey key)
{
	Worker *worker = registry_find(key);

	if (worker == NULL)
		worker = take_entry(key);
	if (worker == NULL)
		return NULL;
	if (!worker->is_wanted)
		wake(registry->launcher);
	worker->is_wanted = true;
	return worker;
}

static void
free_if_finished(Worker *worker)
{
	if (!worker->is_wanted && worker->pid == 0)
		reset_worker(worker, (WorkerKey){0});
}

/* The flag says who is meant in a pool, and outlasts a wait for a lock, which resets the latch. */
static void
notify(Worker *worker)
{
	worker->has_news = true;
	wake(worker->latch);
}

static void
terminate(Worker *worker)
{
	if (worker->pid == 0)
		return;
	worker->must_exit = true;
	if (worker->pool != NULL)
		notify(worker->pool);
	else
		kill(worker->pid, SIGTERM);
}

/* The next run begins without delay. */
void
registry_end_run(Worker *worker)
{
	terminate(worker);
	worker->delay_ms = 0;
	worker->next_launch = 0;
}

void
registry_dismiss(Worker *worker)
{
	if (worker->is_wanted)
		terminate(worker);
	worker->is_wanted = false;
	free_if_finished(worker);
}

/* Has a database's manager look at its configuration.  Returns false if the registry is full. */
bool
registry_request_manager(Oid database)
{
	Worker *manager;

	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	manager = registry_want((WorkerKey){database, WORKER_MANAGER, 0});
	if (manager != NULL)
	{
		manager->next_launch = 0;
		notify(manager);
	}
	LWLockRelease(registry->lock);
	wake(registry->launcher);
	return manager != NULL;
}

/* Says if the calling worker has been asked for since it last called this. */
bool
registry_take_news(bool leave_if_none)
{
	bool has_news;

	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	has_news = my_worker->has_news;
	my_worker->has_news = false;
	if (!has_news && leave_if_none)
		my_worker->is_wanted = false;
	LWLockRelease(registry->lock);
	return has_news;
}

static bool
is_listed(const List *keys, WorkerKey key)
{
	ListCell *cell;

	foreach(cell, keys)
		if (is_same_key(*(WorkerKey *) lfirst(cell), key))
			return true;
	return false;
}

static bool
want_within_limit(WorkerKey key)
{
	if (key.kind == WORKER_CAPTURE || registry_find(key) != NULL ||
		registry_count(key.kind, InvalidOid) < max_subscriptions)
		return registry_want(key) != NULL;
	my_worker->is_over_limit |= key.kind == WORKER_AGENT;
	return false;
}

/* Makes these the workers beside the calling manager.  Returns false if some did not fit. */
bool
registry_reconcile(const List *wanted)
{
	bool all_fit = true;
	ListCell *cell;

	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	if (my_worker->is_wanted)
	{
		foreach_worker(worker)
		{
			if (worker->key.database == MyDatabaseId && worker != my_worker &&
				worker->key.kind != WORKER_POOL && !is_listed(wanted, worker->key))
				registry_dismiss(worker);
		}
		my_worker->is_over_limit = false;
		foreach(cell, wanted)
			all_fit &= want_within_limit(*(WorkerKey *) lfirst(cell));
	}
	LWLockRelease(registry->lock);
	wake(registry->launcher);
	return all_fit;
}

/* Ends a worker's run, so that the next reads the configuration afresh. */
void
registry_restart(WorkerKey key)
{
	Worker *worker;

	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	worker = registry_find(key);
	if (worker != NULL)
		registry_end_run(worker);
	LWLockRelease(registry->lock);
	wake(registry->launcher);
}

static uint32
run_of(WorkerKey key)
{
	Worker *worker;
	uint32 run;

	LWLockAcquire(registry->lock, LW_SHARED);
	worker = registry_find(key);
	run = worker != NULL ? worker->run : 0;
	LWLockRelease(registry->lock);
	return run;
}

/* The same, and returns once that run has ended. */
void
registry_restart_and_wait(WorkerKey key)
{
	uint32 run = run_of(key);

	registry_restart(key);
	while (run != 0 && run_of(key) == run)
		ConditionVariableTimedSleep(&registry->changed, 100, wait_event_for(WAIT_FOR_WORKERS));
	ConditionVariableCancelSleep();
}

/* WORKER_NONE stands for any kind. */
bool
registry_has_workers(Oid database, WorkerKind kind)
{
	bool found = false;

	LWLockAcquire(registry->lock, LW_SHARED);
	foreach_worker(worker) found |=
		worker->key.database == database &&
		(kind == WORKER_NONE ? worker->key.kind != WORKER_SESSION : worker->key.kind == kind);
	LWLockRelease(registry->lock);
	return found;
}

/* Returns once the database has no worker.  None comes back until its manager is asked for. */
void
registry_stop_database(Oid database)
{
	while (registry_has_workers(database, WORKER_NONE))
	{
		LWLockAcquire(registry->lock, LW_EXCLUSIVE);
		foreach_worker(worker) if (worker->key.database == database)
		{
			/* A distributor's session is not wanted, and must go all the same. */
			if (worker->key.kind == WORKER_CAPTURE && !worker->is_wanted)
				terminate(worker);
			registry_dismiss(worker);
		}
		LWLockRelease(registry->lock);
		ConditionVariableTimedSleep(&registry->changed, 100, wait_event_for(WAIT_FOR_WORKERS));
	}
	ConditionVariableCancelSleep();
}

/* Schedules the next start of a process that has gone or never came.  The caller holds the lock. */
void
registry_note_exit(Worker *worker)
{
	worker->pid = 0;
	worker->latch = NULL;
	worker->launch = worker->run = 0;
	worker->pool = NULL;
	worker->stuck_since = 0;
	worker->must_exit = worker->is_newcomer = worker->is_recalled = worker->was_evicted = false;
	pg_atomic_write_u64(&worker->agent.synced_lsn, InvalidXLogRecPtr);
	meter_clear(&worker->meter);
	progress_clear(&worker->progress);
	worker->next_launch = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), worker->delay_ms);
	worker->delay_ms =
		Min(Max(2 * worker->delay_ms, FIRST_RESTART_DELAY_MS), LONGEST_RESTART_DELAY_MS);
	free_if_finished(worker);
}

static void
announce_exit(void)
{
	wake(registry->launcher);
	ConditionVariableBroadcast(&registry->changed);
}

/* A pool takes its members with it. */
static void
detach(int code, Datum argument)
{
	Worker *own = (Worker *) DatumGetPointer(argument);

	progress_attach(NULL);
	meter_attach(NULL);
	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	foreach_worker(worker) if (worker->pool == own) registry_note_exit(worker);
	registry_note_exit(own);
	LWLockRelease(registry->lock);
	announce_exit();
}

static void
begin_run(Worker *worker, pid_t pid, Latch *latch)
{
	registry->last_run = Max(registry->last_run + 1, 1);
	worker->run = registry->last_run;
	worker->pid = pid;
	worker->latch = latch;
	worker->launch = 0;

	/* Should it fail, its successor can wait for the subscriber in a pool. */
	if (worker->need == PROCESS_REQUIRED)
		worker->need = PROCESS_NOT_NEEDED;
}

/* Makes the entry that of the calling process or task. */
void
registry_assume(Worker *worker)
{
	TASK_LOCAL(my_worker);
	my_worker = worker;
	progress_attach(&worker->progress);
	meter_attach(&worker->meter);
}

/* Makes this process the entry's, unless that has been dismissed since the launch. */
bool
registry_attach(int index, uint32 launch)
{
	Worker *worker = &registry->workers[index];
	bool is_expected;

	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	is_expected = worker->launch == launch;
	if (is_expected)
		begin_run(worker, MyProcPid, MyLatch);
	LWLockRelease(registry->lock);
	if (!is_expected)
		return false;
	registry_assume(worker);
	before_shmem_exit(detach, PointerGetDatum(worker));
	wake(registry->launcher);
	return true;
}

/* Has a pool, which is running, run the worker. */
void
registry_hand_over(Worker *worker, Worker *pool)
{
	begin_run(worker, pool->pid, pool->latch);
	worker->pool = pool;
	worker->is_newcomer = true;
	notify(pool);
}

/* Returns a worker that has been handed over to the calling pool, or NULL. */
Worker *
registry_take_newcomer(void)
{
	Worker *newcomer = NULL;

	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	foreach_worker(worker)
	{
		if (worker->pool != my_worker || !worker->is_newcomer)
			continue;
		worker->is_newcomer = false;
		newcomer = worker;
		break;
	}
	LWLockRelease(registry->lock);
	return newcomer;
}

/* Ends a run in the calling pool.  To need a process is no failure, and adds no delay. */
void
registry_release(Worker *worker, ProcessNeed need)
{
	int delay_ms;

	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	delay_ms = worker->delay_ms;
	registry_note_exit(worker);
	if (worker->is_wanted && need != PROCESS_NOT_NEEDED)
	{
		worker->need = need;
		worker->was_evicted = need == PROCESS_PREFERRED;
		worker->delay_ms = delay_ms;
		worker->next_launch = 0;
	}
	LWLockRelease(registry->lock);
	announce_exit();
}

/* Puts this session in the place of the queue writer, or of a session whose link is lost. */
void
registry_attach_as_capture(void)
{
	WorkerKey key = {MyDatabaseId, WORKER_CAPTURE, THIS_DATABASE};

	while (my_worker == NULL)
	{
		Worker *predecessor;

		LWLockAcquire(registry->lock, LW_EXCLUSIVE);
		predecessor = registry_find(key);
		if (predecessor != NULL)
		{
			terminate(predecessor);
			registry_dismiss(predecessor);
		}
		else if ((my_worker = take_entry(key)) != NULL)
		{
			begin_run(my_worker, MyProcPid, MyLatch);
			before_shmem_exit(detach, PointerGetDatum(my_worker));
		}
		LWLockRelease(registry->lock);
		if (my_worker == NULL)
			ConditionVariableTimedSleep(&registry->changed, 100, wait_event_for(WAIT_FOR_WORKERS));
	}
	ConditionVariableCancelSleep();
}

/* Gives this process an entry to report progress in.  Not being wanted, it is never started. */
void
registry_begin_session(int32 subscription)
{
	if (my_session != NULL)
		elog(ERROR, "a comparison is already running in this session");
	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	my_session = take_entry((WorkerKey){MyDatabaseId, WORKER_SESSION, subscription});
	if (my_session != NULL)
		my_session->pid = MyProcPid;
	LWLockRelease(registry->lock);
	if (my_session == NULL)
		ereport(ERROR, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
				errmsg("too many comparisons are running"),
				errhint("Wait for some to end, or raise replicate.max_subscriptions."));
	progress_attach(&my_session->progress);
}

void
registry_end_session(int code, Datum argument)
{
	progress_attach(my_worker != NULL ? &my_worker->progress : NULL);
	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	reset_worker(my_session, (WorkerKey){0});
	LWLockRelease(registry->lock);
	my_session = NULL;
}

/* The calling worker is doing its job, so the back-off starts over. */
void
registry_note_health(void)
{
	if (my_worker->delay_ms <= FIRST_RESTART_DELAY_MS && my_worker->setbacks == 0)
		return;
	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	my_worker->delay_ms = FIRST_RESTART_DELAY_MS;
	my_worker->setbacks = 0;
	LWLockRelease(registry->lock);
}

/* Keeps the next slot that comes free from those who are queued for one. */
void
registry_pause_lending(int milliseconds)
{
	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	registry->lending_paused_until =
		TimestampTzPlusMilliseconds(GetCurrentTimestamp(), milliseconds);
	LWLockRelease(registry->lock);
	wake(registry->launcher);
}

/* The calling agent could share a process again. */
void
registry_drop_need(void)
{
	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	my_worker->need = PROCESS_NOT_NEEDED;
	LWLockRelease(registry->lock);
	wake(registry->launcher);
}

/*
 * Returns this database's capture entry or NULL.  Every commit comes here, hence the cache.  The
 * entry may be reused at any time.
 */
static Worker *
find_capture(void)
{
	static uint32 cached_generation = 0;
	static Worker *cached = NULL;

	if (cached_generation != pg_atomic_read_u32(&registry->generation))
	{
		LWLockAcquire(registry->lock, LW_SHARED);
		cached_generation = pg_atomic_read_u32(&registry->generation);
		cached = registry_find((WorkerKey){MyDatabaseId, WORKER_CAPTURE, THIS_DATABASE});
		LWLockRelease(registry->lock);
	}
	return cached;
}

/* Returns the extent of the current publisher's queue, or zeros if capture is not running. */
QueueExtent
registry_read_extent(void)
{
	QueueExtent extent = {0};
	Worker *worker;

	LWLockAcquire(registry->lock, LW_SHARED);
	worker = registry_find((WorkerKey){MyDatabaseId, WORKER_CAPTURE, current_publisher});
	if (worker != NULL)
	{
		extent.queued = pg_atomic_read_u64(&worker->capture.queued_lsn);
		pg_read_barrier();
		extent.head = pg_atomic_read_u64(&worker->capture.head_lsn);
		extent.early_stream = worker->pid != 0 ? worker->capture.early_stream : 0;
		extent.early_pieces = worker->capture.early_pieces;
	}
	LWLockRelease(registry->lock);
	return extent;
}

/* Wakes this database's workers of one kind.  Without the lock, at worst it wakes a stranger. */
void
registry_wake(WorkerKind kind)
{
	foreach_worker(worker)
	{
		if (worker->key.database == MyDatabaseId && worker->key.kind == kind)
			notify(worker);
	}
}

static void
advance(pg_atomic_uint64 *position, XLogRecPtr lsn)
{
	uint64 seen = pg_atomic_read_u64(position);

	while (seen < lsn && !pg_atomic_compare_exchange_u64(position, &seen, lsn))
		continue;
}

static void
request_capture(Worker *worker, XLogRecPtr lsn, bool wake_agents)
{
	if (worker == NULL)
		return;
	if (wake_agents)
		advance(&worker->capture.awaited_lsn, lsn);
	advance(&worker->capture.wanted_lsn, lsn);
	pg_memory_barrier();
	wake(worker->capture.log_reader);
}

/* Has this database's WAL captured up to lsn.  Agents hear of that only if asked, or of changes. */
void
registry_note_commit(XLogRecPtr lsn, bool wake_agents)
{
	request_capture(find_capture(), lsn, wake_agents);
}

/* The same for the current publisher.  A remote one has been asked by whoever got lsn from it. */
void
registry_request_capture(XLogRecPtr lsn, bool wake_agents)
{
	LWLockAcquire(registry->lock, LW_SHARED);
	request_capture(registry_find((WorkerKey){MyDatabaseId, WORKER_CAPTURE, current_publisher}),
					lsn, wake_agents);
	LWLockRelease(registry->lock);
}
