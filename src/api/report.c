/*
 * report.c
 *	  What the views show of shared memory and of the queue.
 */
#include "postgres.h"

#include "access/xact.h"
#include "funcapi.h"
#include "utils/pg_lsn.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "catalog/publisher.h"
#include "queue/reader.h"
#include "queue/scan.h"
#include "worker/registry.h"

/* A worker whose restarts have backed off this far keeps dying. */
#define FAILING_DELAY_MS 800

PG_FUNCTION_INFO_V1(replicate_worker_report);
PG_FUNCTION_INFO_V1(replicate_agents_elsewhere);
PG_FUNCTION_INFO_V1(replicate_progress_report);
PG_FUNCTION_INFO_V1(replicate_backlog_report);

static const char *
describe_trouble(const Worker *worker)
{
	if (worker->is_starved)
		return "starved";
	return worker->pid == 0 && worker->queued_at == 0 && worker->delay_ms >= FAILING_DELAY_MS
			   ? "failing"
			   : "";
}

/* An agent that is well also speaks for its subscription's other workers. */
static const char *
describe_troubles(const Worker *worker)
{
	const char *trouble = describe_trouble(worker);

	for (WorkerKind kind = WORKER_LOADER; kind <= WORKER_VALIDATOR && trouble[0] == '\0'; kind++)
	{
		const Worker *helper =
			registry_find((WorkerKey){MyDatabaseId, kind, worker->key.subscription});

		if (helper != NULL)
			trouble = describe_trouble(helper);
	}
	return trouble;
}

static MeterReading
read_meter(Worker *worker)
{
	MeterReading reading = meter_read(&worker->meter);

	if (worker->queued_at != 0 && worker->key.kind != WORKER_CAPTURE)
		strlcpy(reading.waiting_for, "its turn for a background worker",
				sizeof(reading.waiting_for));
	return reading;
}

/* The loader's wait is shown while the agent has none. */
static void
add_loader_wait(MeterReading *reading, int32 subscription)
{
	Worker *loader = registry_find((WorkerKey){MyDatabaseId, WORKER_LOADER, subscription});

	if (loader != NULL && reading->waiting_for[0] == '\0')
		strlcpy(reading->waiting_for, read_meter(loader).waiting_for, sizeof(reading->waiting_for));
}

/* An agent that has begun a large transaction early does not know its LSN. */
static XLogRecPtr
delivering_until(const MeterReading *reading, XLogRecPtr applied)
{
	Position position;
	Manifest manifest;

	if (XLogRecPtrIsInvalid(reading->delivering_until) && reading->stream != 0 &&
		scan_find_commit(applied, reading->stream, &position, &manifest))
		return position.lsn;
	return reading->delivering_until;
}

/* Of a subscription's agent or, for zero, of capture.  The second argument is the publisher. */
Datum
replicate_worker_report(PG_FUNCTION_ARGS)
{
	int32 subscription = PG_GETARG_INT32(0);
	int32 publisher = PG_GETARG_INT32(1);
	WorkerKey key = subscription != 0 ? (WorkerKey){MyDatabaseId, WORKER_AGENT, subscription}
									  : (WorkerKey){MyDatabaseId, WORKER_CAPTURE, publisher};
	XLogRecPtr applied = InvalidXLogRecPtr;
	MeterReading reading = {0};
	Report report = {0};
	Worker *worker;

	if (registry == NULL)
		PG_RETURN_NULL();
	LWLockAcquire(registry->lock, LW_SHARED);
	worker = registry_find(key);

	/* A manager that cannot start is why the others are not even asked for. */
	if (worker == NULL)
		worker = registry_find((WorkerKey){MyDatabaseId, WORKER_MANAGER, 0});
	if (worker != NULL)
	{
		CaptureSignals *capture = &worker->capture;
		XLogRecPtr queued = pg_atomic_read_u64(&capture->queued_lsn);

		reading = read_meter(worker);
		add_loader_wait(&reading, subscription);
		applied = pg_atomic_read_u64(&worker->agent.applied_lsn);
		report_add(&report, Int32GetDatum(worker->pid),
				   worker->pid != 0 && worker->key.kind == key.kind);
		report_add_text(&report, subscription != 0 && worker->is_over_limit
									 ? "over limit"
									 : describe_troubles(worker));
		report_add_unless_zero(&report, subscription != 0 ? applied : queued);
		report_add_unless_zero(&report, pg_atomic_read_u64(&capture->caught_up_at));
		report_add(&report, BoolGetDatum(pg_atomic_read_u64(&capture->wanted_lsn) > queued), true);
	}
	LWLockRelease(registry->lock);
	if (worker == NULL)
		PG_RETURN_NULL();
	current_publisher = publisher;
	report_add_unless_zero(&report, delivering_until(&reading, applied));
	report_add(&report, Int64GetDatum(reading.commands_done), reading.stream != 0);
	report_add(&report, Float8GetDatum(meter_rate(&reading)), true);
	report_add_text(&report, reading.waiting_for);
	PG_RETURN_DATUM(report_to_datum(&report, fcinfo));
}

/* Counts the subscriptions that other databases want run. */
Datum
replicate_agents_elsewhere(PG_FUNCTION_ARGS)
{
	int32 count;

	if (registry == NULL)
		PG_RETURN_INT32(0);
	LWLockAcquire(registry->lock, LW_SHARED);
	count = registry_count(WORKER_AGENT, MyDatabaseId);
	LWLockRelease(registry->lock);
	PG_RETURN_INT32(count);
}

Datum
replicate_progress_report(PG_FUNCTION_ARGS)
{
	InitMaterializedSRF(fcinfo, 0);
	for (int i = 0; registry != NULL && i < registry->used; i++)
	{
		Worker *worker = &registry->workers[i];
		ProgressReport progress;
		Report report = {0};
		WorkerKey key;

		LWLockAcquire(registry->lock, LW_SHARED);
		key = worker->key;
		progress = progress_read(&worker->progress);
		LWLockRelease(registry->lock);
		if (key.database != MyDatabaseId || progress.operation[0] == '\0')
			continue;
		report_add(&report, Int32GetDatum(key.subscription), true);
		report_add_text(&report, progress.operation);
		report_add_text(&report, progress.phase);
		report_add_text(&report, progress.object);
		report_add_integer(&report, progress.tables_done);
		report_add_integer(&report, progress.tables_total);
		report_add_integer(&report, progress.rows_done);
		report_add_integer(&report, progress.rows_total);
		report_add_unless_zero(&report, progress.started_at);
		report_put(&report, fcinfo);
	}
	return (Datum) 0;
}

/* Damage stops the subscription, and the status must still be able to say so. */
static bool
measure_backlog(XLogRecPtr lsn, int32 publication, Backlog *backlog)
{
	MemoryContext caller = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	volatile bool is_known = false;

	BeginInternalSubTransaction(NULL);
	PG_TRY();
	{
		is_known = queue_measure_backlog(lsn, publication, backlog);
	}
	PG_CATCH();
	{
		if (geterrcode() != ERRCODE_DATA_CORRUPTED && geterrcode() != ERRCODE_FEATURE_NOT_SUPPORTED)
			PG_RE_THROW();
		MemoryContextSwitchTo(caller);
		FlushErrorState();
	}
	PG_END_TRY();
	RollbackAndReleaseCurrentSubTransaction();
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;
	return is_known;
}

Datum
replicate_backlog_report(PG_FUNCTION_ARGS)
{
	Report report = {0};
	Backlog backlog;

	current_publisher = PG_GETARG_INT32(0);
	if (!measure_backlog(PG_GETARG_LSN(2), PG_GETARG_INT32(1), &backlog))
		PG_RETURN_NULL();
	report_add_integer(&report, backlog.transactions);
	report_add_integer(&report, backlog.commands);
	report_add_unless_zero(&report, backlog.oldest_commit);
	PG_RETURN_DATUM(report_to_datum(&report, fcinfo));
}
