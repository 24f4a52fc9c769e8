/*
 * registry.h
 *	  The workers that should be running, and what they tell each other, in shared memory.
 */
#ifndef REPLICATE_REGISTRY_H
#define REPLICATE_REGISTRY_H

#include "access/xlogdefs.h"
#include "nodes/pg_list.h"
#include "port/atomics.h"
#include "storage/condition_variable.h"
#include "storage/latch.h"
#include "storage/lwlock.h"

#include "apply/meter.h"
#include "queue/store.h"
#include "sync/progress.h"
#include "task.h"

typedef enum WorkerKind
{
	WORKER_NONE,
	WORKER_MANAGER,
	WORKER_CAPTURE, /* the queue writer, which starts the log reader */
	WORKER_AGENT,
	WORKER_LOADER,
	WORKER_VALIDATOR,
	WORKER_POOL,	   /* runs several agents; the key has its number in place of a subscription */
	WORKER_PULL_AGENT, /* on a subscriber */
	WORKER_SESSION,	   /* not a worker: a session that reports progress */
	WORKER_FAREWELL	   /* removes a dropped subscription's rows from its subscriber */
} WorkerKind;

typedef struct WorkerKey
{
	Oid database;
	WorkerKind kind;
	int32 subscription; /* for capture, the publisher */
} WorkerKey;

typedef struct CaptureSignals
{
	pg_atomic_uint64 wanted_lsn;   /* WAL up to here should be decoded now */
	pg_atomic_uint64 awaited_lsn;  /* agents must hear when queued_lsn gets here */
	pg_atomic_uint64 queued_lsn;   /* every commit up to here is in the queue */
	pg_atomic_uint64 head_lsn;	   /* the last of those */
	pg_atomic_uint64 head_at;	   /* when it was queued */
	pg_atomic_uint64 caught_up_at; /* when the log reader last saw the end of WAL */
	int64 early_stream;			   /* this and the next are under the registry's lock */
	int early_pieces;
	Latch *volatile log_reader; /* NULL while commits need not wake it */
} CaptureSignals;

typedef struct AgentSignals
{
	pg_atomic_uint64 applied_lsn; /* the subscriber's position */
	pg_atomic_uint64 applied_at;  /* when it got there */
	pg_atomic_uint64 synced_lsn;  /* it is initialized and shows every commit up to here */
	pg_atomic_uint64 conflict_requests;
	pg_atomic_uint64 conflict_fetches; /* the requests that have been met */
} AgentSignals;

/* A manager's, under the registry's lock */
typedef struct TraceSignals
{
	uint64 requests;
	uint64 served;
	XLogRecPtr lsn; /* of the last token */
	TimestampTz committed_at;
} TraceSignals;

typedef struct Worker
{
	/* Under the registry's lock */
	WorkerKey key;
	bool is_wanted;
	bool has_news;		/* it has been woken; a manager must look again before it may leave */
	bool is_starved;	/* the server has no process for it */
	bool is_over_limit; /* a manager has wanted more agents than there is room for */
	pid_t pid;
	uint32 run; /* tells its runs apart; zero between them */
	volatile bool must_exit;
	Latch *volatile latch;
	uint32 launch; /* of the process that may attach; zero if none is on its way */
	TimestampTz launched_at;
	TimestampTz next_launch;
	int delay_ms;

	/* See placement.c */
	struct Worker *pool; /* whose process it runs in */
	bool is_newcomer;	 /* the pool has not started it yet */
	bool is_recalled;	 /* an agent is to give its process back */
	bool was_evicted;	 /* its last run, for keeping a pool waiting */
	ProcessNeed need;
	TimestampTz queued_at; /* zero unless it waits for a process */
	TimestampTz stuck_since;
	int setbacks;

	CaptureSignals capture;
	AgentSignals agent;
	TraceSignals trace;
	Meter meter;
	Progress progress;
} Worker;

typedef struct Registry
{
	LWLock *lock;
	Latch *volatile launcher;
	bool needs_scan;				  /* every database must be looked at */
	pg_atomic_uint32 generation;	  /* advances when an entry is taken or freed */
	ConditionVariable changed;		  /* a worker has exited or made progress */
	TimestampTz lending_paused_until; /* an errand is waiting for a slot */
	uint32 last_run;
	int capacity;
	int used; /* no later entry has ever been taken */
	Worker workers[FLEXIBLE_ARRAY_MEMBER];
} Registry;

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is a declarator */
#define foreach_worker(worker) \
	for (Worker *worker = registry->workers; worker < registry->workers + registry->used; worker++)
/* NOLINTEND(bugprone-macro-parentheses) */

extern int max_subscriptions;

/* NULL unless the library was preloaded. */
extern Registry *registry;
extern Worker *my_worker;

extern void registry_request_memory(void);
extern void registry_require(void);

extern bool registry_request_manager(Oid database);
extern bool registry_reconcile(const List *wanted);
extern bool registry_take_news(bool leave_if_none);
extern void registry_restart(WorkerKey key);
extern void registry_restart_and_wait(WorkerKey key);
extern void registry_stop_database(Oid database);
extern bool registry_has_workers(Oid database, WorkerKind kind);

extern bool registry_attach(int index, uint32 launch);
extern void registry_attach_as_capture(void);
extern void registry_begin_session(int32 subscription);
extern void registry_end_session(int code, Datum argument);
extern void registry_note_health(void);
extern void registry_drop_need(void);
extern void registry_pause_lending(int milliseconds);
extern QueueExtent registry_read_extent(void);
extern void registry_wake(WorkerKind kind);
extern void registry_request_capture(XLogRecPtr lsn, bool wake_agents);
extern void registry_note_commit(XLogRecPtr lsn, bool wake_agents);

/* For a pool */
extern Worker *registry_take_newcomer(void);
extern void registry_assume(Worker *worker);
extern void registry_release(Worker *worker, ProcessNeed need);

/* For those who hold the lock */
extern Worker *registry_find(WorkerKey key);
extern int registry_count(WorkerKind kind, Oid except_database);
extern Worker *registry_want(WorkerKey key);
extern void registry_dismiss(Worker *worker);
extern void registry_end_run(Worker *worker);
extern void registry_hand_over(Worker *worker, Worker *pool);
extern void registry_note_exit(Worker *worker);

#endif
