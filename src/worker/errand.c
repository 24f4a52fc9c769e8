/*
 * errand.c
 *	  Runs one of our functions in a transaction of its own.
 *
 * A function cannot commit, so a step that must be durable before its caller goes on is left to a
 * process that is started for it.  That process never outlives the wait for it.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/dsm.h"
#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "catalog/query.h"
#include "worker/errand.h"
#include "worker/process.h"

#define ERROR_TEXT_SIZE 1024

/* Long enough for a worker that is stuck to give way */
#define SLOT_PATIENCE_MS 10000
#define SLOT_POLL_MS 20

/* Errands come in a row, while writes are refused, so the slot is kept for the next. */
#define LENDING_PAUSE_MS 5000

typedef struct Errand
{
	Oid database;
	bool has_committed;
	int sqlerrcode;
	char message[ERROR_TEXT_SIZE];
	char detail[ERROR_TEXT_SIZE];
	char hint[ERROR_TEXT_SIZE];
	char texts[FLEXIBLE_ARRAY_MEMBER]; /* the statement, then its argument */
} Errand;

static Errand *my_errand;

static void
stop_errand(int code, Datum handle)
{
	HOLD_INTERRUPTS();
	TerminateBackgroundWorker((BackgroundWorkerHandle *) DatumGetPointer(handle));
	WaitForBackgroundWorkerShutdown((BackgroundWorkerHandle *) DatumGetPointer(handle));
	RESUME_INTERRUPTS();
}

static BackgroundWorkerHandle *
start_process(BackgroundWorker *process)
{
	TimestampTz start = GetCurrentTimestamp();
	BackgroundWorkerHandle *handle;

	while (!RegisterDynamicBackgroundWorker(process, &handle))
	{
		if (registry == NULL ||
			TimestampDifferenceExceeds(start, GetCurrentTimestamp(), SLOT_PATIENCE_MS))
			ereport(ERROR, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
					errmsg("no background worker is free"),
					errhint("Raise max_worker_processes and restart the server."));
		registry_pause_lending(LENDING_PAUSE_MS);
		task_sleep(SLOT_POLL_MS, WAIT_FOR_WORKERS);
	}
	return handle;
}

static void
start_and_wait(dsm_segment *segment)
{
	BackgroundWorkerHandle *handle;
	BackgroundWorker process;

	process_describe(&process, "errand_main", "errand");
	process.bgw_main_arg = UInt32GetDatum(dsm_segment_handle(segment));
	process.bgw_notify_pid = MyProcPid;
	handle = start_process(&process);
	PG_ENSURE_ERROR_CLEANUP(stop_errand, PointerGetDatum(handle));
	{
		WaitForBackgroundWorkerShutdown(handle);
	}
	PG_END_ENSURE_ERROR_CLEANUP(stop_errand, PointerGetDatum(handle));
}

/*
 * Returns once a statement with one parameter has committed durably, as a superuser, or raises its
 * error.  The caller must hold no lock that it needs.
 */
void
errand_run(const char *sql, const char *argument)
{
	size_t sql_size = strlen(sql) + 1;
	size_t argument_size = strlen(argument) + 1;
	dsm_segment *segment = dsm_create(offsetof(Errand, texts) + sql_size + argument_size, 0);
	Errand *errand = dsm_segment_address(segment);

	*errand = (Errand){.database = MyDatabaseId,
					   .sqlerrcode = ERRCODE_ADMIN_SHUTDOWN,
					   .message = "a background worker has exited before its work was done",
					   .hint = "The server log has the cause."};
	memcpy(errand->texts, sql, sql_size);
	memcpy(errand->texts + sql_size, argument, argument_size);
	start_and_wait(segment);
	if (!errand->has_committed)
		ereport(ERROR, errcode(errand->sqlerrcode), errmsg_internal("%s", errand->message),
				errand->detail[0] ? errdetail_internal("%s", errand->detail) : 0,
				errand->hint[0] ? errhint("%s", errand->hint) : 0);
	dsm_detach(segment);
}

static void
run_statement(void)
{
	SetConfigOption("synchronous_commit", "on", PGC_SUSET, PGC_S_OVERRIDE);
	catalog_query(my_errand->texts, PARAMETERS(strchr(my_errand->texts, '\0') + 1));
	my_errand->has_committed = true;
}

static void
store_text(char *field, const char *text)
{
	strlcpy(field, text ? text : "",
			text ? pg_mbcliplen(text, (int) strlen(text), ERROR_TEXT_SIZE - 1) + 1 : 1);
}

static void
pass_error_on(ErrorData *error)
{
	my_errand->sqlerrcode = error->sqlerrcode;
	store_text(my_errand->message, error->message);
	store_text(my_errand->detail, error->detail);
	store_text(my_errand->hint, error->hint);
}

void
errand_main(Datum argument)
{
	dsm_segment *segment;

	process_handle_signals();
	segment = dsm_attach(DatumGetUInt32(argument));
	if (segment == NULL)
		return;
	my_errand = dsm_segment_address(segment);
	process_connect(my_errand->database);
	process_guard(run_statement, pass_error_on);
}
