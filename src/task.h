/*
 * task.h
 *	  Workers that take turns in one process, each on a stack of its own.
 */
#ifndef REPLICATE_TASK_H
#define REPLICATE_TASK_H

#include "nodes/pg_list.h"
#include "storage/ipc.h"

#include "wait_event.h"

/* The longest that a task may keep the others waiting */
#define TASK_PATIENCE_MS 1000

typedef struct Task Task;

typedef enum ProcessNeed
{
	PROCESS_NOT_NEEDED,
	PROCESS_PREFERRED, /* it has kept other tasks waiting */
	PROCESS_REQUIRED   /* it is sure to */
} ProcessNeed;

/* Gives the running task a copy of a static variable.  Must precede the first assignment. */
/* NOLINTNEXTLINE(bugprone-sizeof-expression): it may be a pointer */
#define TASK_LOCAL(variable) task_localize((void *) &(variable), sizeof(variable))

/* These also work in a process that has no tasks. */
extern void task_localize(void *variable, Size size);
extern MemoryContext task_memory(void);
extern int64 task_share(int64 bytes);
extern void task_on_exit(pg_on_exit_callback function, Datum argument);
extern bool task_is_running(void);
extern bool task_can_yield(void);
extern void task_yield(void);
extern bool task_wait(pgsocket socket, int events, long timeout_ms, WaitReason reason,
					  bool may_yield);
extern void task_sleep(long timeout_ms, WaitReason reason);
extern void task_require_process(void);
extern bool task_is_evicted(void);

/* For the process that has them */
extern Task *task_create(void (*work)(void *), void *argument, volatile bool *has_news);
extern void task_run_all(const volatile bool *has_news);
extern bool task_is_finished(const Task *task);
extern ProcessNeed task_need(const Task *task);
extern void task_wind_up(Task *task);
extern void task_free(Task *task);

#endif
