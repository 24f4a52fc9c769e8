/*
 * store.h
 *	  Rows of the queue's segment tables.
 */
#ifndef REPLICATE_STORE_H
#define REPLICATE_STORE_H

#include "access/stratnum.h"

#include "format/frame.h"

#define QUEUE_SEGMENTS 8
#define MAIN_STREAM 0

typedef struct QueueRow
{
	int64 stream;  /* MAIN_STREAM, or a staged transaction's */
	int64 ordinal; /* last.lsn in the main stream, else the piece's number */

	/* In the main stream only */
	XLogRecPtr after; /* the row holds the transactions in (after, last.lsn] */
	Position last;
	Bytes totals; /* a tally of everything up to last */

	Bytes frame; /* empty in a marker, whose after is its last.lsn */
} QueueRow;

/* What a reader can get from the queue at some moment. */
typedef struct QueueExtent
{
	XLogRecPtr queued; /* every commit up to here is in the queue */
	XLogRecPtr head;   /* the last of those */

	/* A staged transaction that has committed, although its commit is not queued yet; else zero */
	int64 early_stream;
	int early_pieces;
} QueueExtent;

extern void store_insert(int segment, const QueueRow *row);
extern bool store_fetch(int segment, int64 stream, StrategyNumber strategy, int64 ordinal,
						bool with_frame, QueueRow *row, bool *met_damage);

#endif
