/*
 * backup.c
 *	  Keeps subscribers from getting ahead of the publisher's backups.
 *
 * The stream is held back a transaction at a time.  What is read from the publisher's tables waits,
 * before it commits on the subscriber, until the backups hold the WAL up to the moment of reading.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "pgstat.h"
#include "utils/memutils.h"

#include "apply/backup.h"
#include "apply/meter.h"
#include "catalog/query.h"
#include "publisher/link.h"
#include "task.h"
#include "wait_event.h"

bool
backup_holds(const Subscription *subscription, XLogRecPtr lsn)
{
	XLogRecPtr *backed_up = &unconstify(Subscription *, subscription)->backed_up_lsn;
	Rows *rows;

	if (!subscription->syncs_with_backup || lsn <= *backed_up)
		return true;
	pgstat_clear_snapshot();
	rows = publisher_query("SELECT replicate.backed_up_lsn() AS lsn", NO_PARAMETERS);
	*backed_up = Max(*backed_up, rows_lsn(rows, 0, "lsn"));
	return lsn <= *backed_up;
}

void
backup_report_wait(XLogRecPtr lsn)
{
	meter_set_wait(psprintf("a backup or WAL archive that holds %X/%X", LSN_FORMAT_ARGS(lsn)));
}

/* The next backup may be hours away, and writers would queue up behind whoever waits for us. */
static void
yield_to_waiters(void)
{
	if (publisher_query(
			"SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))",
			NO_PARAMETERS)
			->count > 0)
		ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				errmsg("gave way to a statement while waiting for a backup"),
				errhint("The rows are read again when that statement is done."));
}

void
backup_await(const Subscription *subscription, XLogRecPtr lsn)
{
	MemoryContext context;
	MemoryContext caller;

	if (backup_holds(subscription, lsn))
		return;
	context = AllocSetContextCreate(CurrentMemoryContext, "backup", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(context);
	backup_report_wait(lsn);
	do
	{
		MemoryContextReset(context);
		yield_to_waiters();
		task_sleep(BACKUP_POLL_MS, WAIT_FOR_WAL);
	} while (!backup_holds(subscription, lsn));
	meter_set_wait("");
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* A cut holds a snapshot and locks, so the archiver is not left to wait for a full segment. */
void
backup_await_cut(const Subscription *subscription, XLogRecPtr lsn)
{
	if (!backup_holds(subscription, lsn))
		publisher_query("SELECT pg_switch_wal() WHERE current_setting('archive_mode') <> 'off'",
						NO_PARAMETERS);
	backup_await(subscription, lsn);
}
