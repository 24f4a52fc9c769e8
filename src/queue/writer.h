/*
 * writer.h
 *	  Appending to the queue.
 */
#ifndef REPLICATE_WRITER_H
#define REPLICATE_WRITER_H

#include "queue/store.h"

typedef struct QueueWriter
{
	MemoryContext context;
	int segment; /* the open one */
	Position head;
	XLogRecPtr watermark; /* every commit up to here is queued; invalid before capture began */
	List *totals;
	List *open_streams;
	int64 early_stream; /* as in QueueExtent */
	int early_pieces;
} QueueWriter;

/* These need a transaction, and leak into the current memory context. */
extern QueueWriter *writer_open(MemoryContext context);
extern void writer_begin_capture(QueueWriter *writer, XLogRecPtr lsn);
extern void writer_add_transactions(QueueWriter *writer, Bytes frame);
extern void writer_add_piece(QueueWriter *writer, int64 stream, int piece, bool is_committed,
							 Bytes frame);
extern void writer_end_stream(QueueWriter *writer, int64 stream);
extern void writer_store_watermark(QueueWriter *writer, XLogRecPtr lsn);
extern bool writer_rotate(QueueWriter *writer);

#endif
