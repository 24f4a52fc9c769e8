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
#include "catalog/publisher.h"
#include "catalog/query.h"
#include "queue/writer.h"
#include "worker/feed.h"
#include "worker/log_reader.h"
#include "worker/process.h"

#define COMMIT_SIZE (1024 * 1024)
#define FLUSH_INTERVAL_MS 250
#define ROTATION_RETRY_MS 1000

/* Where the messages come from: this database's log reader, or a remote publisher's. */
typedef struct Inlet
{
	void (*start)(XLogRecPtr watermark);
	bool (*receive)(Message *message, Bytes *body);
	void (*set_durable)(XLogRecPtr watermark);
	void (*sleep)(long timeout_ms);
} Inlet;

static const Inlet *inlet;

static void
start_here(XLogRecPtr watermark)
{
	log_reader_start((ChannelStart){watermark});
}

static void
sleep_here(long timeout_ms)
{
	process_sleep(timeout_ms, WAIT_FOR_WORK);
}

static const Inlet local_inlet = {start_here, channel_receive, channel_set_durable, sleep_here};
static const Inlet remote_inlet = {feed_start, feed_receive, feed_set_durable, feed_sleep};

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
		case MESSAGE_NEWS:
			registry_wake(WORKER_MANAGER);
			registry_wake(WORKER_AGENT);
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
	bool has_new_slot = false;
	int size = -1;
	Message message;
	Bytes body;

	while (size < COMMIT_SIZE && inlet->receive(&message, &body))
	{
		if (message.kind != MESSAGE_PROGRESS)
			began |= catalog_begin();
		store_message(writer, &message, body);
		has_new_slot |= message.kind == MESSAGE_NEW_SLOT;
		*decoded_lsn = Max(*decoded_lsn, message.lsn);
		size = Max(size, 0) + body.size;
	}
	catalog_end(began);

	/* A gap makes scheduled runs due. */
	if (has_new_slot)
		registry_wake(WORKER_MANAGER);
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
	inlet->set_durable(writer->watermark);
	pgstat_report_stat(false);
	return has_room;
}

static void
write_queue(QueueWriter *writer)
{
	/* The last writer may have left a full segment open. */
	TimestampTz flush_due = writer->segment >= 0 ? GetCurrentTimestamp() : DT_NOEND;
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
			inlet->sleep(flush_due == DT_NOEND ? -1
											   : TimestampDifferenceMilliseconds(now, flush_due));
	}
}

static void
run_queue_writer(void)
{
	MemoryContext work_context = CurrentMemoryContext;
	QueueWriter *writer;
	bool began;

	current_publisher = my_worker->key.subscription;
	if (!catalog_is_installed())
		return;
	publisher_lock(current_publisher, false);
	if (!capture_is_wanted())
		return;
	inlet = publisher_is_remote() ? &remote_inlet : &local_inlet;
	if (publisher_is_remote())
		feed_connect();
	began = catalog_begin();
	writer = writer_open(TopMemoryContext);
	catalog_end(began);

	/* The last writer's commits may not have been flushed. */
	XLogFlush(GetXLogInsertEndRecPtr());

	/* What the queue has lost of its end no longer counts as queued. */
	if (pg_atomic_read_u64(&my_worker->capture.head_lsn) > writer->head.lsn)
		pg_atomic_write_u64(&my_worker->capture.queued_lsn, InvalidXLogRecPtr);
	announce(writer, InvalidXLogRecPtr);
	pg_atomic_write_u64(&my_worker->capture.caught_up_at, 0);
	MemoryContextSwitchTo(TopMemoryContext);
	inlet->start(writer->watermark);
	inlet->set_durable(writer->watermark);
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
