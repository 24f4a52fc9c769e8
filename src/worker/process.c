/*
 * process.c
 *	  What all background workers have in common.
 *
 * A worker never recovers from an error.  It records the error and ends, and the launcher starts
 * a fresh one, so the path that handles a crash is the only recovery path.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_database.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "postmaster/interrupt.h"
#include "replication/origin.h"
#include "storage/ipc.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "catalog/query.h"
#include "format/value.h"
#include "task.h"
#include "wait_event.h"
#include "worker/process.h"
#include "worker/upgrade.h"

static const Setting worker_settings[] = {
	{"default_transaction_isolation", "read committed"},
	{"default_transaction_read_only", "off"},
	{"jit", "off"},
	{"lock_timeout", "0"},
	{"row_security", "off"},
	{"synchronous_commit", "off"},
	{"transaction_timeout", "0"},

	/* Streaming early keeps the reorder buffer in the processor's cache. */
	{"logical_decoding_work_mem", "4MB"},
	{"output_plugin_libraries", EXTENSION_NAME},
	{NULL, NULL},
};

void
process_describe(BackgroundWorker *process, const char *function, const char *role)
{
	memset(process, 0, sizeof(BackgroundWorker));
	process->bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION;
	process->bgw_start_time = BgWorkerStart_RecoveryFinished;
	process->bgw_restart_time = BGW_NEVER_RESTART;
	strlcpy(process->bgw_library_name, EXTENSION_NAME, sizeof(process->bgw_library_name));
	strlcpy(process->bgw_function_name, function, sizeof(process->bgw_function_name));
	snprintf(process->bgw_type, sizeof(process->bgw_type), "replicate %s", role);
	strlcpy(process->bgw_name, process->bgw_type, sizeof(process->bgw_name));
}

void
process_handle_signals(void)
{
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
}

/* Settings that this server's version lacks are passed over. */
static void
pin_settings(const Setting *settings)
{
	for (; settings->name != NULL; settings++)
		if (GetConfigOption(settings->name, true, false) != NULL)
			SetConfigOption(settings->name, settings->value, PGC_SUSET, PGC_S_OVERRIDE);
}

void
process_connect(Oid database)
{
	BackgroundWorkerInitializeConnectionByOid(database, InvalidOid, BGWORKER_BYPASS_ALLOWCONN);
	pin_settings(worker_settings);
	pin_settings(value_settings);
	SetConfigOption("client_encoding", GetDatabaseEncodingName(), PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("application_name", MyBgworkerEntry->bgw_type, PGC_SUSET, PGC_S_OVERRIDE);
	replorigin_session_origin = DoNotReplicateId;
}

/* Runs work.  If that fails, logs the error and calls on_error, if any, outside any transaction. */
void
process_guard(void (*work)(void), void (*on_error)(ErrorData *))
{
	MemoryContext context = AllocSetContextCreate(task_memory(), "worker", ALLOCSET_DEFAULT_SIZES);

	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		work();
	}
	PG_CATCH();
	{
		ErrorData *error;
		bool is_fault;

		HOLD_INTERRUPTS();
		MemoryContextSwitchTo(task_memory());
		error = CopyErrorData();
		is_fault = error->sqlerrcode != ERRCODE_QUERY_CANCELED || !task_is_evicted();
		if (is_fault)
			EmitErrorReport();
		FlushErrorState();
		LWLockReleaseAll();
		ConditionVariableCancelSleep();
		AbortOutOfAnyTransaction();
		MemoryContextSwitchTo(task_memory());
		RESUME_INTERRUPTS();
		if (is_fault && on_error != NULL)
			on_error(error);
	}
	PG_END_TRY();
}

/* The main function of a worker that the launcher starts. */
void
process_run(Datum argument, void (*work)(void), void (*on_error)(ErrorData *))
{
	uint32 launch;

	memcpy(&launch, MyBgworkerEntry->bgw_extra, sizeof(launch));
	process_handle_signals();
	if (!registry_attach(DatumGetInt32(argument), launch))
		return;
	process_connect(my_worker->key.database);

	/* The update that ends the difference asks for a manager again. */
	while (!upgrade_admits_worker())
		if (!registry_take_news(true))
			return;
	process_guard(work, on_error);
}

/* Returns whether the server's settings were reloaded. */
bool
process_check_interrupts(void)
{
	CHECK_FOR_INTERRUPTS();
	if (!ConfigReloadPending)
		return false;
	ConfigReloadPending = false;
	ProcessConfigFile(PGC_SIGHUP);
	return true;
}

/* Waits for the latch or the timeout (-1: none), and says whether it was woken. */
bool
process_sleep(long timeout_ms, WaitReason reason)
{
	int events = WL_LATCH_SET | WL_EXIT_ON_PM_DEATH | (timeout_ms >= 0 ? WL_TIMEOUT : 0);

	events = WaitLatch(MyLatch, events, timeout_ms, wait_event_for(reason));
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
	return (events & WL_LATCH_SET) != 0;
}
