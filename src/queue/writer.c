/*
 * writer.c
 *	  Appending to the queue.
 *
 * The writer's commits are asynchronous.  A crash takes away the newest rows and their watermark
 * together, and decoding from the watermark that is left yields them again.  Pieces whose
 * transaction is aborted, or is staged anew after a restart, are never referred to and go with
 * their segment.
 *
 * Every segment opens with a marker, a row without transactions that repeats the head, so that the
 * head outlives the trimming of earlier segments.  A marker that is not the previous head is a gap.
 */
#include "postgres.h"

#include "catalog/capture.h"
#include "catalog/query.h"
#include "queue/reader.h"
#include "queue/writer.h"

/* A transaction whose pieces keep segments from being trimmed. */
typedef struct OpenStream
{
	int64 stream;
	int segments; /* bit mask */
} OpenStream;

static void
insert_head(QueueWriter *writer, XLogRecPtr after, Bytes frame)
{
	QueueRow row = {.stream = MAIN_STREAM, .after = after, .last = writer->head, .frame = frame};
	StringInfoData totals;

	initStringInfo(&totals);
	tally_encode(writer->totals, &totals);
	row.ordinal = (int64) writer->head.lsn;
	row.totals = bytes_of(&totals);
	store_insert(writer->segment, &row);
}

static void
insert_marker(QueueWriter *writer)
{
	insert_head(writer, writer->head.lsn, (Bytes){"", 0});
}

/* Hands the sealed segments that no running transaction has pieces in over to the cleanup. */
static void
settle_segments(const QueueWriter *writer)
{
	int pinned = 0;
	ListCell *cell;

	foreach(cell, writer->open_streams)
		pinned |= ((OpenStream *) lfirst(cell))->segments;
	capture_settle_segments(pinned, writer->head.lsn);
}

static void
add_totals(QueueWriter *writer, const List *tally)
{
	MemoryContext caller = MemoryContextSwitchTo(writer->context);
	ListCell *cell;

	foreach(cell, tally)
	{
		const TallyEntry *added = lfirst(cell);
		TallyEntry *total = tally_entry(&writer->totals, added->publication);

		total->transactions += added->transactions;
		total->commands += added->commands;
	}
	MemoryContextSwitchTo(caller);
}

QueueWriter *
writer_open(MemoryContext context)
{
	QueueWriter *writer = MemoryContextAllocZero(context, sizeof(QueueWriter));
	List *publications = capture_load_publications();
	QueueRow head;
	List *totals;
	ListCell *cell;

	writer->context = context;
	writer->segment = -1;
	queue_discard_damaged_end();
	if (!queue_read_head(&head))
		return writer;
	writer->segment = capture_load_open_segment();
	writer->head = head.last;
	writer->watermark = Max(capture_load_watermark(), head.last.lsn);
	totals = tally_decode(head.totals);
	foreach(cell, totals)
		if (!list_member_int(publications, ((TallyEntry *) lfirst(cell))->publication))
			totals = foreach_delete_current(totals, cell);
	add_totals(writer, totals);
	settle_segments(writer);
	return writer;
}

/* Records where a new slot starts. */
void
writer_begin_capture(QueueWriter *writer, XLogRecPtr lsn)
{
	writer->head = (Position){.lsn = lsn};
	if (writer->segment < 0)
		writer_rotate(writer);
	else
		insert_marker(writer);
	writer_store_watermark(writer, lsn);
}

void
writer_add_transactions(QueueWriter *writer, Bytes frame)
{
	XLogRecPtr after = writer->head.lsn;
	FrameTransaction transaction;
	List *tally = NIL;
	Frame opened;

	frame_open(&opened, frame);
	if (opened.records.size == 0 || writer->segment < 0)
		bytes_report_damage();
	tally_add_frame(&tally, opened, InvalidXLogRecPtr);
	add_totals(writer, tally);
	while (frame_next_transaction(&opened, &transaction))
	{
		if (transaction.position.lsn <= Max(writer->watermark, writer->head.lsn))
			elog(ERROR, "transaction at %X/%X was captured twice",
				 LSN_FORMAT_ARGS(transaction.position.lsn));
		writer->head = transaction.position;
	}
	insert_head(writer, after, frame);
	writer->watermark = writer->head.lsn;
}

static OpenStream *
find_stream(const QueueWriter *writer, int64 stream)
{
	ListCell *cell;

	foreach(cell, writer->open_streams)
		if (((OpenStream *) lfirst(cell))->stream == stream)
			return lfirst(cell);
	return NULL;
}

void
writer_add_piece(QueueWriter *writer, int64 stream, int piece, bool is_committed, Bytes frame)
{
	OpenStream *open = find_stream(writer, stream);

	if (writer->segment < 0)
		bytes_report_damage();
	if (open == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(writer->context);

		open = palloc0(sizeof(OpenStream));
		open->stream = stream;
		writer->open_streams = lappend(writer->open_streams, open);
		MemoryContextSwitchTo(caller);
	}
	if (is_committed && (writer->early_stream == 0 || writer->early_stream == stream))
	{
		writer->early_stream = stream;
		writer->early_pieces = piece + 1;
	}
	open->segments |= 1 << writer->segment;
	store_insert(writer->segment, &(QueueRow){.stream = stream, .ordinal = piece, .frame = frame});
}

/* The staged transaction was aborted, or its commit has been added. */
void
writer_end_stream(QueueWriter *writer, int64 stream)
{
	OpenStream *open = find_stream(writer, stream);

	if (open == NULL)
		return;
	if (writer->early_stream == stream)
		writer->early_stream = writer->early_pieces = 0;
	writer->open_streams = list_delete_ptr(writer->open_streams, open);
	if (open->segments != 1 << writer->segment)
		settle_segments(writer);
	pfree(open);
}

void
writer_store_watermark(QueueWriter *writer, XLogRecPtr lsn)
{
	writer->watermark = Max(writer->watermark, lsn);
	capture_store_extent(writer->watermark, writer->head.lsn);
}

/* Moves on to a fresh segment if the open one is full.  Returns false if that has to wait. */
bool
writer_rotate(QueueWriter *writer)
{
	bool is_full;
	int segment = capture_rotate_segments(&is_full);

	if (segment != writer->segment)
	{
		writer->segment = segment;
		insert_marker(writer);
		settle_segments(writer);
	}
	return !is_full;
}
