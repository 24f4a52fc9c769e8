/*
 * plugin.c
 *	  The output plugin.
 *
 * Small transactions gather in one frame, which is sent when it is full or when the log reader has
 * run out of WAL.  A large one goes out in pieces: either the reorder buffer streams it, or it
 * outgrows the frame on its way through the ordinary callbacks.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "replication/logical.h"
#include "replication/origin.h"
#include "storage/latch.h"
#include "storage/procarray.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "capture/change.h"
#include "capture/channel.h"
#include "capture/marks.h"
#include "capture/plugin.h"
#include "capture/stream.h"
#include "capture/tables.h"
#include "catalog/query.h"
#include "wait_event.h"

#define FRAME_TARGET_SIZE (256 * 1024)
#define LARGEST_UNSTAGED_TRANSACTION (4 * 1024 * 1024)

/* Commits wake the log reader; this only covers those that cannot. */
#define VISIBILITY_RECHECK_MS 100

typedef struct OpenFrame
{
	FrameBuilder builder;
	uint64 serial; /* differs between any two frames */
	int complete;  /* size of the records, without one that is being written */
} OpenFrame;

static OpenFrame transactions;
static OpenFrame piece;
static MemoryContext change_context;

/* Where the current transaction's changes start in the transactions frame; 0 if it has none. */
static int open_body = 0;
static XLogRecPtr last_completed = InvalidXLogRecPtr;
static XLogRecPtr last_sent = InvalidXLogRecPtr;
static uint64 transactions_seen = 0;

extern PGDLLEXPORT void _PG_output_plugin_init(OutputPluginCallbacks *callbacks);

static void
reset_frame(OpenFrame *frame)
{
	static uint64 last_serial = 0;

	frame_reset_builder(&frame->builder);
	frame->serial = ++last_serial;
	frame->complete = 0;
}

static Bytes
complete_records(const OpenFrame *frame)
{
	return (Bytes){frame->builder.records.data, frame->complete};
}

/* Sends the transactions that are complete, and drops the rest of the frame. */
void
plugin_flush(bool urgent)
{
	if (transactions.complete > 0)
		channel_send((Message){.kind = MESSAGE_TRANSACTIONS}, frame_head(&transactions.builder),
					 complete_records(&transactions), urgent);
	reset_frame(&transactions);
	last_sent = last_completed;
}

/* The position of the last transaction that was sent. */
XLogRecPtr
plugin_last_sent(void)
{
	return last_sent;
}

uint64
plugin_transactions_seen(void)
{
	return transactions_seen;
}

static void
flush_piece(Stream *stream)
{
	if (piece.complete > 0)
		stream_send_piece(stream, frame_head(&piece.builder), complete_records(&piece));
	reset_frame(&piece);
}

/*
 * A commit can be decoded before it is visible, as while it waits for a synchronous standby.
 * Subscribers must not show it first, and cuts rely on every queued commit being visible.
 */
static Position
await_visible(const ReorderBufferTXN *txn)
{
	static FullTransactionId next_xid;

	while (TransactionIdIsInProgress(txn->xid))
	{
		plugin_flush(true);
		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
						 VISIBILITY_RECHECK_MS, wait_event_for(WAIT_FOR_WAL));
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
	if (!FullTransactionIdIsValid(next_xid) ||
		!TransactionIdPrecedes(txn->xid, XidFromFullTransactionId(next_xid)))
		next_xid = ReadNextFullTransactionId();
	return (Position){
		txn->end_lsn,
		U64FromFullTransactionId(FullTransactionIdFromAllowableAt(next_xid, txn->xid)),
		txn->xact_time.commit_time};
}

static void
complete_transaction(const ReorderBufferTXN *txn)
{
	int64 stamp = marks_stamp_of(txn);

	if (stamp != 0)
		frame_stamp_transaction(&transactions.builder, transactions.complete, stamp);
	transactions.complete = transactions.builder.records.len;
	last_completed = txn->end_lsn;
	transactions_seen++;
}

/* Turns what the current transaction has put into the shared frame into its first piece. */
static void
stage_open_transaction(ReorderBufferTXN *txn)
{
	const StringInfoData *records = &transactions.builder.records;
	Bytes head = frame_head(&transactions.builder);
	Bytes body = {records->data + open_body, records->len - open_body};
	Stream *stream = stream_create(txn->xid);
	FrameChange change;
	Frame frame;

	stream_send_piece(stream, head, body);
	frame_open(&frame, head);
	while (frame_next_change(&frame, &body, &change))
		stream_count_change(stream, InvalidTransactionId, frame.shapes[change.shape]);
	txn->output_plugin_private = stream;
	open_body = 0;
	plugin_flush(false);
}

static void
put_change(OpenFrame *frame, CapturedTable *table, Relation relation, ReorderBufferChange *change)
{
	if (table->frame_serial != frame->serial)
	{
		table->shape_index = frame_add_shape(&frame->builder, table->shape);
		table->frame_serial = frame->serial;
	}
	change_encode(&frame->builder, table, relation, change);
}

/* A transaction has a stream from the moment that it is staged. */
static OpenFrame *
frame_for(ReorderBufferTXN *txn)
{
	if (txn->output_plugin_private != NULL)
		return &piece;
	if (open_body == 0)
	{
		Position position = await_visible(txn);

		open_body = frame_begin_transaction(&transactions.builder, &position, false);
	}
	return &transactions;
}

static void
note_change(ReorderBufferTXN *txn, TransactionId subxid, Bytes shape)
{
	if (txn->output_plugin_private == NULL)
		return;
	piece.complete = piece.builder.records.len;
	stream_count_change(txn->output_plugin_private,
						subxid == txn->xid ? InvalidTransactionId : subxid, shape);
}

static void
capture_change(ReorderBufferTXN *txn, Relation relation, ReorderBufferChange *change)
{
	CapturedTable *table = captured_table(relation);
	const Mark *mark = table == NULL ? marks_read(txn, relation, change) : NULL;

	if (table != NULL)
	{
		put_change(frame_for(txn), table, relation, change);
		note_change(txn, change->txn->xid, table->shape);
	}
	else if (mark != NULL && mark->kind == MARK_TRACE)
		frame_for(txn);
}

static void
send_if_full(ReorderBufferTXN *txn)
{
	if (piece.complete >= FRAME_TARGET_SIZE)
		flush_piece(txn->output_plugin_private);
	else if (open_body > 0 &&
			 transactions.builder.records.len - open_body > LARGEST_UNSTAGED_TRANSACTION)
		stage_open_transaction(txn);
}

/* Takes the changes of a frame that capture/inject.c has emitted, which has one shape. */
static void
on_message(LogicalDecodingContext *context, ReorderBufferTXN *txn, XLogRecPtr lsn,
		   bool is_transactional, const char *prefix, Size size, const char *message)
{
	Bytes rest = {message, (int) size};
	const Mark *voucher = NULL;
	MemoryContext caller;
	FrameBuilder *builder;
	FrameChange change;
	Frame frame;
	int shape;

	if (is_transactional && size > sizeof(int64) && strcmp(prefix, EXTENSION_NAME) == 0)
		voucher = marks_vouching_for(txn, (int64) bytes_take64(&rest));
	if (voucher == NULL)
		return;

	caller = MemoryContextSwitchTo(change_context);
	frame_open(&frame, rest);
	builder = &frame_for(txn)->builder;
	shape = frame_add_shape(builder, frame.shapes[0]);
	while (frame_next_change(&frame, &frame.records, &change))
	{
		change.shape = shape;
		frame_put_change(builder, &change);
		note_change(txn, voucher->subxid, frame.shapes[0]);
	}
	send_if_full(txn);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(change_context);
}

/* All the tables of one TRUNCATE stay in one frame, since they must be applied together. */
static void
on_changes(LogicalDecodingContext *context, ReorderBufferTXN *txn, int nrelations,
		   Relation relations[], ReorderBufferChange *change)
{
	MemoryContext caller = MemoryContextSwitchTo(change_context);

	for (int i = 0; i < nrelations; i++)
		capture_change(txn, relations[i], change);
	send_if_full(txn);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(change_context);
}

static void
on_change(LogicalDecodingContext *context, ReorderBufferTXN *txn, Relation relation,
		  ReorderBufferChange *change)
{
	on_changes(context, txn, 1, &relation, change);
}

static void
on_begin(LogicalDecodingContext *context, ReorderBufferTXN *txn)
{
	open_body = 0;
}

static void
end_stream(ReorderBufferTXN *txn)
{
	stream_end(txn->output_plugin_private);
	txn->output_plugin_private = NULL;
}

static void
on_commit(LogicalDecodingContext *context, ReorderBufferTXN *txn, XLogRecPtr commit_lsn)
{
	Stream *stream = txn->output_plugin_private;

	if (marks_have_news(txn))
	{
		await_visible(txn);
		channel_send((Message){.kind = MESSAGE_NEWS}, (Bytes){0}, (Bytes){0}, false);
	}
	if (stream != NULL)
	{
		Position position;

		flush_piece(stream);
		position = await_visible(txn);
		if (stream_add_commit(stream, &position, &transactions.builder))
			complete_transaction(txn);
		plugin_flush(false);
		end_stream(txn);
	}
	else if (open_body > 0)
	{
		bytes_end_sized(&transactions.builder.records, open_body);
		open_body = 0;
		complete_transaction(txn);
		if (transactions.complete >= FRAME_TARGET_SIZE)
			plugin_flush(false);
	}
	marks_forget(txn);
}

static void
on_stream_start(LogicalDecodingContext *context, ReorderBufferTXN *txn)
{
	if (txn->output_plugin_private == NULL)
		txn->output_plugin_private = stream_create(txn->xid);
}

/* Also comes after a change that a concurrent abort has cut short, which is dropped here. */
static void
on_stream_stop(LogicalDecodingContext *context, ReorderBufferTXN *txn)
{
	flush_piece(txn->output_plugin_private);
}

/* Only top-level transactions have streams; savepoints are settled at commit. */
static void
on_stream_abort(LogicalDecodingContext *context, ReorderBufferTXN *txn, XLogRecPtr abort_lsn)
{
	marks_forget(txn);
	if (txn->output_plugin_private != NULL)
		end_stream(txn);
}

/* Our own workers write under this origin, so their rows are dropped before they are queued up. */
static bool
is_filtered_origin(LogicalDecodingContext *context, RepOriginId origin)
{
	return origin == DoNotReplicateId;
}

static void
on_startup(LogicalDecodingContext *context, OutputPluginOptions *options, bool is_init)
{
	if (!channel_is_attached())
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("only the log reader can use the output plugin \"replicate\""),
				errhint("Use replicate.create_publication() to capture changes."));
	options->output_type = OUTPUT_PLUGIN_BINARY_OUTPUT;

	/* For the marks: see catalog/hiding.c. */
	options->receive_rewrites = true;
	if (change_context == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		change_context = AllocSetContextCreate(TopMemoryContext, "change", ALLOCSET_DEFAULT_SIZES);
		frame_init_builder(&transactions.builder);
		frame_init_builder(&piece.builder);
		reset_frame(&transactions);
		reset_frame(&piece);
		captured_tables_init();
		MemoryContextSwitchTo(caller);
	}
}

void
_PG_output_plugin_init(OutputPluginCallbacks *callbacks)
{
	callbacks->startup_cb = on_startup;
	callbacks->filter_by_origin_cb = is_filtered_origin;
	callbacks->begin_cb = on_begin;
	callbacks->change_cb = on_change;
	callbacks->truncate_cb = on_changes;
	callbacks->message_cb = on_message;
	callbacks->commit_cb = on_commit;
	callbacks->stream_start_cb = on_stream_start;
	callbacks->stream_change_cb = on_change;
	callbacks->stream_truncate_cb = on_changes;
	callbacks->stream_message_cb = on_message;
	callbacks->stream_stop_cb = on_stream_stop;
	callbacks->stream_abort_cb = on_stream_abort;
	callbacks->stream_commit_cb = on_commit;
}
