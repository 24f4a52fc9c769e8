/*
 * changes.h
 *	  Reads the changes of one queued transaction, a piece at a time.
 */
#ifndef REPLICATE_CHANGES_H
#define REPLICATE_CHANGES_H

#include "queue/scan.h"

typedef struct ChangeCursor
{
	QueueScan scan; /* stands on the transaction */
	Manifest manifest;
	int next_piece;
	uint64 staged_changes; /* read so far, undone ones included */

	MemoryContext piece_context;
	Frame frame; /* that the current change belongs to */
	Bytes rest;
	Shape **shapes;

	FrameChange change;
	const Shape *shape;
	int64 ordinal; /* counts from 1 */
} ChangeCursor;

extern ChangeCursor *changes_open(XLogRecPtr lsn);
extern bool changes_next(ChangeCursor *cursor);

#endif
