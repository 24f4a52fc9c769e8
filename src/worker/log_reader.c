/*
 * log_reader.c
 *	  The worker that decodes a database's WAL.
 *
 * It reads until the flushed WAL ends, sends what it has, and sleeps until a commit wakes it.  The
 * WAL of an asynchronous commit is flushed from here, since subscribers must not get ahead of what
 * a crash would leave.  Nor may they get ahead of the standbys in synchronized_standby_slots.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xlogutils.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "replication/decode.h"
#include "storage/ipc.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "capture/channel.h"
#include "capture/plugin.h"
#include "capture/savepoints.h"
#include "capture/slot.h"
#include "catalog/query.h"
#include "compat.h"
#include "worker/log_reader.h"
#include "worker/process.h"

/* Storing a watermark writes WAL too, so only this much WAL without changes is worth one. */
#define WATERMARK_DISTANCE (1024 * 1024)

/* Covers WAL that no commit announces: running transactions, and other databases. */
#define FALLBACK_TIMEOUT_MS 1000

/* Above this many transactions a second, a short pause gathers them into cheaper batches. */
#define BUSY_RATE 2000
#define RATE_WINDOW_MS 50
#define BUSY_PAUSE_MS 10

#define RECORDS_BETWEEN_CHECKS 16384

/* Passed in bgw_extra. */
typedef struct LogReaderStart
{
	dsm_handle channel;
	int registry_index; /* of the queue writer's entry */
} LogReaderStart;

/* In the process that has started it */
static BackgroundWorkerHandle *log_reader = NULL;

static CaptureSignals *signals;
static LogicalDecodingContext *decoding;

static XLogRecPtr decoded_lsn = InvalidXLogRecPtr;
static XLogRecPtr reported_lsn = InvalidXLogRecPtr;
static XLogRecPtr last_watermark = InvalidXLogRecPtr;

/* Sends all that has been decoded, and how far that is. */
static void
report_progress(void)
{
	Message message = {.kind = MESSAGE_PROGRESS, .lsn = decoded_lsn};

	if (decoded_lsn <= reported_lsn)
		return;
	plugin_flush(false);
	last_watermark = Max(last_watermark, plugin_last_sent());
	if (decoded_lsn >= last_watermark + WATERMARK_DISTANCE ||
		(decoded_lsn > last_watermark && slot_would_release_wal(last_watermark)))
	{
		message.kind = MESSAGE_WATERMARK;
		last_watermark = decoded_lsn;
	}
	channel_send(message, (Bytes){0}, (Bytes){0}, true);
	reported_lsn = decoded_lsn;
}

/* TransactionIdIsInProgress() trusts this process's last snapshot, which must not grow ancient. */
static void
refresh_snapshot(void)
{
	bool began = catalog_begin();

	(void) GetTransactionSnapshot();
	catalog_end(began);
}

/* The slot follows to a watermark once the commit that stored it would survive a failover too. */
static void
confirm_durable(void)
{
	static XLogRecPtr confirmed = InvalidXLogRecPtr;
	static XLogRecPtr durable = InvalidXLogRecPtr;
	static XLogRecPtr stored_before = InvalidXLogRecPtr;

	if (durable == confirmed)
	{
		durable = channel_durable();
		stored_before = GetFlushRecPtr(NULL);
	}

	/* Until decoding has passed the watermark, the slot's candidates are older than it seems. */
	if (durable == confirmed || durable > decoded_lsn ||
		!StandbySlotsHaveCaughtup(stored_before, DEBUG1))
		return;
	slot_confirm(durable);
	confirmed = durable;
	refresh_snapshot();
	pgstat_report_stat(false);
}

static void
await_standbys(XLogRecPtr lsn)
{
	if (likely(StandbySlotsHaveCaughtup(lsn, DEBUG1)))
		return;
	report_progress();
	WaitForStandbyConfirmation(lsn);
}

static bool
is_flushed(XLogRecPtr lsn)
{
	XLogRecPtr wanted;

	if (lsn <= GetFlushRecPtr(NULL))
		return true;
	wanted = pg_atomic_read_u64(&signals->wanted_lsn);
	if (wanted >= lsn)
		XLogFlush(wanted);
	return lsn <= GetFlushRecPtr(NULL);
}

static bool
is_busy(void)
{
	static TimestampTz window_start = 0;
	static uint64 seen_at_start = 0;
	static bool was_busy = false;
	TimestampTz now = GetCurrentTimestamp();
	long elapsed_ms = TimestampDifferenceMilliseconds(window_start, now);

	if (elapsed_ms >= RATE_WINDOW_MS)
	{
		was_busy =
			(plugin_transactions_seen() - seen_at_start) * 1000 > (uint64) elapsed_ms * BUSY_RATE;
		seen_at_start = plugin_transactions_seen();
		window_start = now;
	}
	return was_busy;
}

/* Commits do not end the pause, and so are spared the cost of waking us too. */
static void
pause_briefly(void)
{
	pg_atomic_write_u64(&signals->caught_up_at, GetCurrentTimestamp());
	confirm_durable();
	signals->log_reader = NULL;
	ResetLatch(MyLatch);
	process_sleep(BUSY_PAUSE_MS, WAIT_FOR_WAL);
	signals->log_reader = MyLatch;
	pg_memory_barrier();
	process_check_interrupts();
}

static int
read_page(XLogReaderState *reader, XLogRecPtr page, int length, XLogRecPtr record, char *buffer)
{
	if (page + length > GetFlushRecPtr(NULL))
	{
		report_progress();
		if (pg_atomic_read_u64(&signals->awaited_lsn) <= decoded_lsn && is_busy())
			pause_briefly();
	}
	while (!is_flushed(page + length))
	{
		pg_atomic_write_u64(&signals->caught_up_at, GetCurrentTimestamp());
		confirm_durable();
		if (!process_sleep(FALLBACK_TIMEOUT_MS, WAIT_FOR_WAL))
			slot_request_restart_point(decoding);
		process_check_interrupts();
	}
	return read_local_xlog_page(reader, page, length, record, buffer);
}

static void
run_log_reader(void)
{
	signals->log_reader = MyLatch;
	decoding = slot_start_decoding(channel_start().watermark, read_page);
	last_watermark = Max(channel_start().watermark, MyReplicationSlot->data.confirmed_flush);
	refresh_snapshot();

	/* Commits before this point had nobody to wake. */
	XLogFlush(GetXLogInsertEndRecPtr());

	for (uint32 records = 1;; records++)
	{
		char *fault = NULL;

		if (XLogReadRecord(decoding->reader, &fault) == NULL)
			elog(ERROR, "could not read WAL for decoding: %s", fault ? fault : "no record");
		await_standbys(decoding->reader->EndRecPtr);
		savepoints_forget_rolled_back(decoding);
		LogicalDecodingProcessRecord(decoding, decoding->reader);
		decoded_lsn = decoding->reader->EndRecPtr;
		CHECK_FOR_INTERRUPTS();
		if (records % RECORDS_BETWEEN_CHECKS == 0)
		{
			report_progress();
			confirm_durable();
		}
	}
}

/* The queue writer records it. */
static void
pass_error_on(ErrorData *error)
{
	channel_store_error(error);
}

void
log_reader_main(Datum argument)
{
	LogReaderStart start;

	memcpy(&start, MyBgworkerEntry->bgw_extra, sizeof(start));
	signals = &registry->workers[start.registry_index].capture;
	process_handle_signals();
	channel_attach(start.channel);
	process_connect(DatumGetObjectId(argument));
	process_guard(run_log_reader, pass_error_on);
}

/* DROP DATABASE needs the slot released by the time that the caller is seen to be gone. */
static void
stop_log_reader(int code, Datum argument)
{
	AbortOutOfAnyTransaction();
	TerminateBackgroundWorker(log_reader);
	WaitForBackgroundWorkerShutdown(log_reader);
	my_worker->capture.log_reader = NULL;
}

/*
 * It sends to the calling process, which has capture's entry in the registry, and ends with that.
 */
void
log_reader_start(ChannelStart queue)
{
	LogReaderStart start = {channel_create(queue), (int) (my_worker - registry->workers)};
	BackgroundWorker process;

	process_describe(&process, "log_reader_main", "log reader");
	process.bgw_main_arg = ObjectIdGetDatum(MyDatabaseId);
	process.bgw_notify_pid = MyProcPid;
	memcpy(process.bgw_extra, &start, sizeof(start));
	if (!RegisterDynamicBackgroundWorker(&process, &log_reader))
		ereport(ERROR, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
				errmsg("no background worker is free for the log reader"),
				errhint("Raise max_worker_processes and restart the server."));
	before_shmem_exit(stop_log_reader, (Datum) 0);
	channel_watch_sender(log_reader);
}
