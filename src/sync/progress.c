/*
 * progress.c
 *	  How far a long job has got, for other sessions to see.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "sync/progress.h"
#include "task.h"

#define NOTICE_INTERVAL_MS 5000

static Progress *shared = NULL;
static ProgressReport report;

static void
store(Progress *progress, const ProgressReport *contents)
{
	SpinLockAcquire(&progress->mutex);
	progress->report = *contents;
	SpinLockRelease(&progress->mutex);
}

static void
publish(void)
{
	if (shared != NULL)
		store(shared, &report);
}

void
progress_clear(Progress *progress)
{
	store(progress, &(ProgressReport){0});
}

/* A session's long call also tells its client. */
static void
notify(void)
{
	static TimestampTz notified_at = 0;
	TimestampTz now = GetCurrentTimestamp();

	if (MyBackendType != B_BACKEND ||
		!TimestampDifferenceExceeds(Max(notified_at, report.started_at), now, NOTICE_INTERVAL_MS))
		return;
	notified_at = now;
	ereport(NOTICE, errmsg("%s: %s in %s, after " INT64_FORMAT " of " INT64_FORMAT " tables",
						   report.operation, report.phase, report.object, report.tables_done,
						   report.tables_total));
}

/* Names the place where this worker reports. */
void
progress_attach(Progress *progress)
{
	TASK_LOCAL(shared);
	TASK_LOCAL(report);
	shared = progress;
	progress_end();
}

void
progress_begin(const char *operation)
{
	report = (ProgressReport){.started_at = GetCurrentTimestamp()};
	strlcpy(report.operation, operation, sizeof(report.operation));
	publish();
}

void
progress_set_phase(const char *phase, const char *object)
{
	int length = pg_mbcliplen(object, (int) strlen(object), sizeof(report.object) - 1);

	strlcpy(report.phase, phase, sizeof(report.phase));
	strlcpy(report.object, object, length + 1);
	publish();
	notify();
}

void
progress_set_totals(int64 tables, int64 rows)
{
	report.tables_total = tables;
	report.rows_total = rows;
	publish();
}

void
progress_advance(int64 tables, int64 rows)
{
	report.tables_done += tables;
	report.rows_done += rows;
	report.rows_total = Max(report.rows_total, report.rows_done);
	publish();
}

void
progress_end(void)
{
	report = (ProgressReport){0};
	publish();
}

ProgressReport
progress_read(Progress *progress)
{
	ProgressReport copy;

	SpinLockAcquire(&progress->mutex);
	copy = progress->report;
	SpinLockRelease(&progress->mutex);
	return copy;
}
