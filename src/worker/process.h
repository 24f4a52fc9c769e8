/*
 * process.h
 *	  What all background workers have in common.
 */
#ifndef REPLICATE_PROCESS_H
#define REPLICATE_PROCESS_H

#include "postmaster/bgworker.h"

#include "wait_event.h"
#include "worker/registry.h"

/* What a worker does, in a process of its own or in a pool */
typedef struct Job
{
	void (*work)(void);
	void (*on_error)(ErrorData *);
} Job;

extern const Job agent_job;
extern const Job farewell_job;

extern void process_describe(BackgroundWorker *process, const char *function, const char *role);
extern void process_handle_signals(void);
extern void process_connect(Oid database);
extern void process_run(Datum argument, void (*work)(void), void (*on_error)(ErrorData *));
extern void process_guard(void (*work)(void), void (*on_error)(ErrorData *));
extern bool process_check_interrupts(void);
extern bool process_sleep(long timeout_ms, WaitReason reason);

extern PGDLLEXPORT void launcher_main(Datum argument);
extern PGDLLEXPORT void manager_main(Datum argument);
extern PGDLLEXPORT void queue_writer_main(Datum argument);
extern PGDLLEXPORT void log_reader_main(Datum argument);
extern PGDLLEXPORT void agent_main(Datum argument);
extern PGDLLEXPORT void pool_main(Datum argument);
extern PGDLLEXPORT void loader_main(Datum argument);
extern PGDLLEXPORT void validator_main(Datum argument);
extern PGDLLEXPORT void pull_agent_main(Datum argument);
extern PGDLLEXPORT void farewell_main(Datum argument);

extern void launcher_register(void);

#endif
