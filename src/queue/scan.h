/*
 * scan.h
 *	  Walks the queue's transactions without opening their pieces.
 */
#ifndef REPLICATE_SCAN_H
#define REPLICATE_SCAN_H

#include "format/frame.h"

typedef struct QueueScan
{
	MemoryContext context; /* of the frame; reset when the scan moves to the next */
	XLogRecPtr lsn;		   /* of the last transaction that was returned */
	XLogRecPtr end;
	Frame frame;
	FrameTransaction transaction;
} QueueScan;

extern void scan_begin(QueueScan *scan, XLogRecPtr after, XLogRecPtr end);
extern bool scan_next(QueueScan *scan);
extern bool scan_end(QueueScan *scan);
extern bool scan_find_commit(XLogRecPtr after, int64 stream, Position *position,
							 Manifest *manifest);
extern uint64 *scan_count_commands(const QueueScan *scan, uint64 *bytes);

#endif
