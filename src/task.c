/*
 * task.c
 *	  Workers that take turns in one process, each on a stack of its own.
 *
 * A task is written as if it had the process to itself.  Where it waits outside a transaction, the
 * others run.  The server then has no state that belongs to the task but its memory context and its
 * error handlers, and our own static variables are exchanged by TASK_LOCAL().
 *
 * A process has only one transaction, so any other wait holds up all tasks.  A task that does so
 * for too long is evicted: it is canceled, and its successor asks for a process of its own.
 *
 * A task that is not running holds only memory and what is freed with that, so it can be ended
 * without being resumed.
 */
#include "postgres.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "compat.h"
#include "task.h"

/* The address sanitizer must know which stack is in use. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define __sanitizer_start_switch_fiber(saved, bottom, size) ((void) 0)
#define __sanitizer_finish_switch_fiber(saved, bottom, size) ((void) 0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void) 0)
#endif

/* What the server leaves beyond max_stack_depth */
#define STACK_MARGIN ((Size) 512 * 1024)

/* The tasks of a process may together use as much memory as so many processes. */
#define MEMORY_SHARES 4

typedef struct Local
{
	void *variable;
	Size size;
	char other_value[FLEXIBLE_ARRAY_MEMBER]; /* the process's while the task runs, else its own */
} Local;

struct Task
{
	MemoryContext memory;
	ucontext_t state;
	char *stack;
	Size stack_size;
	List *locals;
	void (*work)(void *);
	void *argument;
	pg_on_exit_callback on_exit;
	Datum exit_argument;
	bool is_finished;
	volatile ProcessNeed need;

	/* What it waits for */
	volatile bool *has_news;
	WaitReason reason; /* news does not end a wait for the subscriber, and is kept until later */
	TimestampTz deadline;
	pgsocket socket;
	int events;
	bool is_socket_ready;
};

static List *tasks = NIL;
static Task *volatile running = NULL;
static ucontext_t scheduler;
static TimeoutId patience_timer;

void
task_localize(void *variable, Size size)
{
	MemoryContext caller;
	ListCell *cell;
	Local *local;

	if (running == NULL)
		return;
	foreach(cell, running->locals)
		if (((Local *) lfirst(cell))->variable == variable)
			return;
	caller = MemoryContextSwitchTo(running->memory);
	local = palloc(offsetof(Local, other_value) + size);
	local->variable = variable;
	local->size = size;
	memcpy(local->other_value, variable, size);
	running->locals = lappend(running->locals, local);
	MemoryContextSwitchTo(caller);
}

static void
exchange_locals(const Task *task)
{
	ListCell *cell;

	foreach(cell, task->locals)
	{
		Local *local = lfirst(cell);
		char *variable = local->variable;

		for (Size i = 0; i < local->size; i++)
		{
			char byte = variable[i];

			variable[i] = local->other_value[i];
			local->other_value[i] = byte;
		}
	}
}

/* What is allocated here lasts as long as the worker. */
MemoryContext
task_memory(void)
{
	return running != NULL ? running->memory : TopMemoryContext;
}

/* Returns how much to take where a worker with a process of its own would take so many bytes. */
int64
task_share(int64 bytes)
{
	return bytes * MEMORY_SHARES / Max(list_length(tasks), MEMORY_SHARES);
}

/* Like before_shmem_exit(), for one function. */
void
task_on_exit(pg_on_exit_callback function, Datum argument)
{
	if (running == NULL)
	{
		before_shmem_exit(function, argument);
		return;
	}
	Assert(running->on_exit == NULL);
	running->on_exit = function;
	running->exit_argument = argument;
}

bool
task_is_running(void)
{
	return running != NULL;
}

bool
task_can_yield(void)
{
	return running != NULL && !IsTransactionOrTransactionBlock();
}

/* Returns when the other side switches back. */
static void
switch_stacks(ucontext_t *from, const ucontext_t *to)
{
	MemoryContext memory = CurrentMemoryContext;
	sigjmp_buf *handler = PG_exception_stack;
	ErrorContextCallback *callbacks = error_context_stack;
	pg_stack_base_t base = set_stack_base();

	__sanitizer_start_switch_fiber(NULL, to->uc_stack.ss_sp, to->uc_stack.ss_size);
	if (swapcontext(from, to) != 0)
		elog(FATAL, "could not switch stacks: %m");
	__sanitizer_finish_switch_fiber(NULL, NULL, NULL);
	restore_stack_base(base);
	error_context_stack = callbacks;
	PG_exception_stack = handler;
	MemoryContextSwitchTo(memory);
}

static bool
suspend(pgsocket socket, int events, long timeout_ms, WaitReason reason)
{
	Task *task = running;

	disable_timeout(patience_timer, false);
	CHECK_FOR_INTERRUPTS();
	task->socket = socket;
	task->events = events;
	task->reason = reason;
	task->is_socket_ready = false;
	task->deadline =
		timeout_ms < 0 ? DT_NOEND : TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_ms);
	switch_stacks(&task->state, &scheduler);
	return task->is_socket_ready;
}

/* Lets the others have a turn, if that is possible now. */
void
task_yield(void)
{
	if (task_can_yield())
		suspend(PGINVALID_SOCKET, 0, 0, WAIT_FOR_SUBSCRIBER);
}

/*
 * Waits for events of the socket, a wake-up or the timeout (-1: none), and says if the socket is
 * ready.
 */
bool
task_wait(pgsocket socket, int events, long timeout_ms, WaitReason reason, bool may_yield)
{
	int occurred = WL_LATCH_SET | WL_EXIT_ON_PM_DEATH | (timeout_ms >= 0 ? WL_TIMEOUT : 0);

	if (may_yield && task_can_yield())
		return suspend(socket, events, timeout_ms, reason);
	occurred =
		WaitLatchOrSocket(MyLatch, occurred | events, socket, timeout_ms, wait_event_for(reason));
	if (occurred & WL_LATCH_SET)
	{
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
	return (occurred & events) != 0;
}

void
task_sleep(long timeout_ms, WaitReason reason)
{
	task_wait(PGINVALID_SOCKET, 0, timeout_ms, reason, true);
}

/* Precedes long work in a transaction.  In a task it does not return. */
void
task_require_process(void)
{
	if (running == NULL)
		return;
	running->need = PROCESS_REQUIRED;
	ereport(ERROR, errcode(ERRCODE_QUERY_CANCELED), errmsg("this work needs a process of its own"));
}

/* A cancellation is then no fault. */
bool
task_is_evicted(void)
{
	return running != NULL && running->need != PROCESS_NOT_NEEDED;
}

/* A signal handler */
static void
lose_patience(void)
{
	if (running == NULL || running->need == PROCESS_REQUIRED)
		return;
	running->need = PROCESS_PREFERRED;
	QueryCancelPending = true;
	InterruptPending = true;
}

static void
task_main(void)
{
	__sanitizer_finish_switch_fiber(NULL, (const void **) &scheduler.uc_stack.ss_sp,
									&scheduler.uc_stack.ss_size);
	PG_exception_stack = NULL;
	error_context_stack = NULL;
	set_stack_base();
	MemoryContextSwitchTo(running->memory);
	running->work(running->argument);
	disable_timeout(patience_timer, false);
	if (running->need == PROCESS_PREFERRED)
		QueryCancelPending = false;
	running->is_finished = true;
	switch_stacks(&running->state, &scheduler);
}

/* Only the pages that are touched take memory.  The lowest one catches an overflow. */
static void
allocate_stack(Task *task)
{
	Size page = sysconf(_SC_PAGESIZE);

	task->stack_size = TYPEALIGN(page, (Size) max_stack_depth * 1024 + STACK_MARGIN) + page;
	task->stack =
		mmap(NULL, task->stack_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (task->stack == MAP_FAILED || mprotect(task->stack, page, PROT_NONE) != 0 ||
		getcontext(&task->state) != 0)
		ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not allocate a stack: %m"));
	task->state.uc_stack.ss_sp = task->stack;
	task->state.uc_stack.ss_size = task->stack_size;
	makecontext(&task->state, task_main, 0);
}

/* The work must catch its errors.  To wake the task, set *has_news and then the latch. */
Task *
task_create(void (*work)(void *), void *argument, volatile bool *has_news)
{
	static bool has_timer = false;
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	MemoryContext memory = AllocSetContextCreate(TopMemoryContext, "task", ALLOCSET_SMALL_SIZES);
	Task *task = MemoryContextAllocZero(memory, sizeof(Task));

	if (!has_timer)
		patience_timer = RegisterTimeout(USER_TIMEOUT, lose_patience);
	has_timer = true;
	task->memory = memory;
	task->work = work;
	task->argument = argument;
	task->has_news = has_news;
	allocate_stack(task);
	tasks = lappend(tasks, task);
	MemoryContextSwitchTo(caller);
	return task;
}

static bool
is_woken(const Task *task)
{
	return task->reason != WAIT_FOR_SUBSCRIBER && *task->has_news;
}

static void
resume(Task *task)
{
	if (is_woken(task))
		*task->has_news = false;
	pg_memory_barrier();
	exchange_locals(task);
	running = task;
	enable_timeout_after(patience_timer, TASK_PATIENCE_MS);
	switch_stacks(&scheduler, &task->state);
	running = NULL;
	exchange_locals(task);
}

/* Returns whether the latch was set. */
static bool
collect_events(WaitEventSet *set, long timeout_ms, WaitReason reason)
{
	int most = list_length(tasks) + 1;
	WaitEvent *events = palloc(most * sizeof(WaitEvent));
	int count = WaitEventSetWait(set, timeout_ms, events, most, wait_event_for(reason));
	bool is_latch_set = false;

	for (int i = 0; i < count; i++)
	{
		if (events[i].events & WL_LATCH_SET)
			is_latch_set = true;
		else
			((Task *) events[i].user_data)->is_socket_ready = true;
	}
	pfree(events);
	if (is_latch_set)
		ResetLatch(MyLatch);
	return is_latch_set;
}

/* A task may have reset the latch, so the flags are read before each wait. */
static void
await_any(bool has_news)
{
	WaitEventSet *set = create_wait_event_set(list_length(tasks) + 2);
	TimestampTz deadline = has_news ? 0 : DT_NOEND;
	WaitReason reason = WAIT_FOR_WORK;
	long timeout_ms = -1;
	ListCell *cell;

	AddWaitEventToSet(set, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, NULL);
	AddWaitEventToSet(set, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, NULL, NULL);
	foreach(cell, tasks)
	{
		Task *task = lfirst(cell);

		if (task->events != 0)
			AddWaitEventToSet(set, task->events, task->socket, NULL, task);
		if (task->reason == WAIT_FOR_SUBSCRIBER)
			reason = WAIT_FOR_SUBSCRIBER;
		deadline = Min(deadline, is_woken(task) ? 0 : task->deadline);
	}
	if (deadline != DT_NOEND)
		timeout_ms = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);

	/* A latch that is set hides the sockets. */
	if (collect_events(set, timeout_ms, reason))
		collect_events(set, 0, reason);
	FreeWaitEventSet(set);
}

/*
 * Waits until a task can go on or *has_news is set, and gives a turn to each that can.  The caller
 * frees those that have finished.
 */
void
task_run_all(const volatile bool *has_news)
{
	ListCell *cell;
	TimestampTz now;

	await_any(*has_news);
	now = GetCurrentTimestamp();
	foreach(cell, tasks)
	{
		Task *task = lfirst(cell);

		CHECK_FOR_INTERRUPTS();
		if (task->is_socket_ready || task->deadline <= now || is_woken(task))
			resume(task);
	}
}

bool
task_is_finished(const Task *task)
{
	return task->is_finished;
}

ProcessNeed
task_need(const Task *task)
{
	return task->need;
}

/* Runs the task's exit function.  A process that is exiting may call this on any stack. */
void
task_wind_up(Task *task)
{
	pg_on_exit_callback on_exit = task->on_exit;
	MemoryContext caller = CurrentMemoryContext;

	if (running != NULL)
		exchange_locals(running);
	running = NULL;
	task->on_exit = NULL;
	if (on_exit == NULL)
		return;
	exchange_locals(task);
	running = task;
	MemoryContextSwitchTo(task->memory);
	on_exit(0, task->exit_argument);
	MemoryContextSwitchTo(caller);
	running = NULL;
	exchange_locals(task);
}

void
task_free(Task *task)
{
	tasks = list_delete_ptr(tasks, task);
	ASAN_UNPOISON_MEMORY_REGION(task->stack, task->stack_size);
	munmap(task->stack, task->stack_size);
	MemoryContextDelete(task->memory);
}
