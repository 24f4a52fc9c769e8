/*
 * scan.c
 *	  Walks the queue's transactions without opening their pieces.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "queue/reader.h"
#include "queue/scan.h"

/* Covers (after, end], where end is a position in the queue. */
void
scan_begin(QueueScan *scan, XLogRecPtr after, XLogRecPtr end)
{
	*scan = (QueueScan){.lsn = after, .end = end};
	scan->context =
		AllocSetContextCreate(CurrentMemoryContext, "queue scan", ALLOCSET_DEFAULT_SIZES);
}

static bool
read_frame(QueueScan *scan)
{
	MemoryContext caller = MemoryContextSwitchTo(scan->context);
	bool found;

	CHECK_FOR_INTERRUPTS();
	MemoryContextReset(scan->context);
	found = queue_read_after(scan->lsn, &scan->frame);
	MemoryContextSwitchTo(caller);
	return found;
}

/* Returns false at the end, and at a gap. */
bool
scan_next(QueueScan *scan)
{
	while (scan->lsn < scan->end)
	{
		if (scan->frame.records.size == 0 && !read_frame(scan))
			return false;
		if (!frame_next_transaction(&scan->frame, &scan->transaction))
			bytes_report_damage();
		if (scan->transaction.position.lsn > scan->lsn)
		{
			scan->lsn = scan->transaction.position.lsn;
			return true;
		}
	}
	return false;
}

/* Returns whether the scan got to its end. */
bool
scan_end(QueueScan *scan)
{
	MemoryContextDelete(scan->context);
	return scan->lsn >= scan->end;
}

/* Returns the current transaction's commands for each shape of the frame, and their size. */
uint64 *
scan_count_commands(const QueueScan *scan, uint64 *bytes)
{
	uint64 *commands = palloc0(scan->frame.nshapes * sizeof(uint64));
	Bytes body = scan->transaction.body;
	FrameChange change;
	Manifest manifest;

	*bytes = body.size;
	if (!scan->transaction.staged)
	{
		while (frame_next_change(&scan->frame, &body, &change))
			commands[change.shape]++;
		return commands;
	}
	frame_read_manifest(&scan->frame, body, &manifest);
	for (int i = 0; i < manifest.ncounts; i++)
		commands[manifest.counts[i].shape] += manifest.counts[i].commands;
	*bytes = manifest.bytes;
	return commands;
}

/* Is the transaction after the given position the one that was staged as this stream? */
bool
scan_find_commit(XLogRecPtr after, int64 stream, Position *position, Manifest *manifest)
{
	QueueScan scan;
	bool found;

	scan_begin(&scan, after, after + 1);
	found = scan_next(&scan) && scan.transaction.staged;
	if (found)
	{
		*position = scan.transaction.position;
		frame_read_manifest(&scan.frame, scan.transaction.body, manifest);
	}
	scan_end(&scan);
	return found && manifest->stream == stream;
}
