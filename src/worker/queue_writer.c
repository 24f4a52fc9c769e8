/*
 * queue_writer.c
 *	  The worker that stores what the log reader sends.
 *
 * Agents may deliver a row as soon as it is committed.  The commit is flushed a little later, and
 * only then may the log reader confirm the slot.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/ipc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "capture/channel.h"
#include "catalog/capture.h"
#include "catalog/query.h"
#include "queue/writer.h"
#include "worker/log_reader.h"
#include "worker/process.h"

#define COMMIT_SIZE (1024 * 1024)
#define FLUSH_INTERVAL_MS 250
#define ROTATION_RETRY_MS 1000

static BackgroundWorkerHandle *log_reader = NULL;

/* DROP DATABASE needs the slot released by the time that this worker is seen to be gone. */
static void
stop_log_reader(int code, Datum argument)
{
	AbortOutOfAnyTransaction();
	TerminateBackgroundWorker(log_reader);
	WaitForBackgroundWorkerShutdown(log_reader);
	my_worker->capture.log_reader = NULL;
}

static void
start_log_reader(XLogRecPtr watermark)
{
	LogReaderStart start = {channel_create(watermark), (int) (my_worker - registry->workers)};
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

static void
store_message(QueueWriter *writer, const Message *message, Bytes body)
{
	switch (message->kind)
	{
		case MESSAGE_SLOT_LOST:
			capture_store_gap(pnstrdup(body.data, body.size));
			break;
		case MESSAGE_NEW_SLOT:
			writer_begin_capture(writer, message->lsn);
			break;
		case MESSAGE_TRANSACTIONS:
			writer_add_transactions(writer, body);
			break;
		case MESSAGE_PIECE:
			writer_add_piece(writer, message->stream, message->piece, message->is_committed, body);
			break;
		case MESSAGE_STREAM_END:
			writer_end_stream(writer, message->stream);
			break;
		case MESSAGE_WATERMARK:
			writer_store_watermark(writer, message->lsn);
			break;
		case MESSAGE_PROGRESS:
			break;
	}
}

/* Tells agents and waiters what has been committed. */
static void
announce(const QueueWriter *writer, XLogRecPtr decoded_lsn)
{
	CaptureSignals *signals = &my_worker->capture;
	XLogRecPtr previous = pg_atomic_read_u64(&signals->queued_lsn);
	XLogRecPtr queued = Max(previous, Max(decoded_lsn, writer->watermark));
	bool has_changes = pg_atomic_read_u64(&signals->head_lsn) != writer->head.lsn;

	/* Others read these in the opposite order. */
	if (has_changes)
		pg_atomic_write_u64(&signals->head_at, GetCurrentTimestamp());
	pg_atomic_exchange_u64(&signals->head_lsn, writer->head.lsn);
	pg_atomic_exchange_u64(&signals->queued_lsn, queued);
	if (signals->early_stream != writer->early_stream ||
		signals->early_pieces != writer->early_pieces)
	{
		LWLockAcquire(registry->lock, LW_EXCLUSIVE);
		signals->early_stream = writer->early_stream;
		signals->early_pieces = writer->early_pieces;
		LWLockRelease(registry->lock);
		has_changes = true;
	}
	if (has_changes || previous < pg_atomic_read_u64(&signals->awaited_lsn))
	{
		registry_wake(WORKER_AGENT);
		ConditionVariableBroadcast(&registry->changed);
	}
}

/* Stores what is waiting in one transaction.  Returns its size, or -1 if nothing was. */
static int
store_messages(QueueWriter *writer, XLogRecPtr *decoded_lsn)
{
	bool began = false;
	int size = -1;
	Message message;
	Bytes body;

	while (size < COMMIT_SIZE && channel_receive(&message, &body))
	{
		if (message.kind != MESSAGE_PROGRESS)
			began |= catalog_begin();
		store_message(writer, &message, body);
		*decoded_lsn = Max(*decoded_lsn, message.lsn);
		size = Max(size, 0) + body.size;
	}
	catalog_end(began);
	return size;
}

/* Returns whether the open segment has room. */
static bool
flush_and_rotate(QueueWriter *writer)
{
	bool began = catalog_begin();
	bool has_room = writer_rotate(writer);

	catalog_end(began);
	XLogFlush(XactLastCommitEnd);
	channel_set_durable(writer->watermark);
	pgstat_report_stat(false);
	return has_room;
}

static void
write_queue(QueueWriter *writer)
{
	TimestampTz flush_due = DT_NOEND;
	XLogRecPtr flushed_commit = XactLastCommitEnd;
	int segment_at_flush = writer->segment;
	bool is_healthy = false;

	for (;;)
	{
		bool reloaded = process_check_interrupts();
		XLogRecPtr decoded_lsn = InvalidXLogRecPtr;
		int size = store_messages(writer, &decoded_lsn);
		TimestampTz now = GetCurrentTimestamp();

		if (size >= 0)
			announce(writer, decoded_lsn);
		if (!is_healthy && !XLogRecPtrIsInvalid(decoded_lsn))
		{
			capture_store_error(NULL);
			registry_note_health();
			is_healthy = true;
		}
		if ((XactLastCommitEnd != flushed_commit || reloaded) && writer->segment >= 0)
			flush_due = Min(flush_due, TimestampTzPlusMilliseconds(now, FLUSH_INTERVAL_MS));
		if (now >= flush_due)
		{
			bool has_room = flush_and_rotate(writer);

			flush_due = has_room ? DT_NOEND : TimestampTzPlusMilliseconds(now, ROTATION_RETRY_MS);
			flushed_commit = XactLastCommitEnd;
			if (writer->segment != segment_at_flush)
				registry_wake(WORKER_MANAGER);
			segment_at_flush = writer->segment;
		}
		MemoryContextReset(CurrentMemoryContext);
		if (size < 0)
			process_sleep(flush_due == DT_NOEND ? -1
												: TimestampDifferenceMilliseconds(now, flush_due),
						  WAIT_FOR_WORK);
	}
}

static void
run_queue_writer(void)
{
	MemoryContext work_context = CurrentMemoryContext;
	QueueWriter *writer;
	bool began;

	if (!catalog_is_installed() || !capture_is_wanted())
		return;
	began = catalog_begin();
	writer = writer_open(TopMemoryContext);
	catalog_end(began);

	/* The last writer's commits may not have been flushed. */
	XLogFlush(GetXLogInsertEndRecPtr());
	announce(writer, InvalidXLogRecPtr);
	pg_atomic_write_u64(&my_worker->capture.caught_up_at, 0);
	MemoryContextSwitchTo(TopMemoryContext);
	start_log_reader(writer->watermark);
	MemoryContextSwitchTo(work_context);
	write_queue(writer);
}

static void
record_error(ErrorData *error)
{
	if (catalog_is_installed())
		capture_store_error(error);
}

void
queue_writer_main(Datum argument)
{
	process_run(argument, run_queue_writer, record_error);
}
