/*
 * changes.c
 *	  Reads the changes of one queued transaction, a piece at a time.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "queue/changes.h"
#include "queue/reader.h"

/* Returns NULL unless the queue has a transaction at lsn.  The cursor holds only memory. */
ChangeCursor *
changes_open(XLogRecPtr lsn)
{
	ChangeCursor *cursor = palloc0(sizeof(ChangeCursor));

	if (XLogRecPtrIsInvalid(lsn) || lsn > PG_INT64_MAX)
		return NULL;
	scan_begin(&cursor->scan, lsn - 1, lsn);
	if (!scan_next(&cursor->scan) || cursor->scan.lsn != lsn)
		return NULL;
	cursor->piece_context =
		AllocSetContextCreate(CurrentMemoryContext, "piece", ALLOCSET_DEFAULT_SIZES);
	cursor->frame = cursor->scan.frame;
	if (cursor->scan.transaction.staged)
		frame_read_manifest(&cursor->frame, cursor->scan.transaction.body, &cursor->manifest);
	else
		cursor->rest = cursor->scan.transaction.body;
	return cursor;
}

static void
read_piece(ChangeCursor *cursor)
{
	CHECK_FOR_INTERRUPTS();
	MemoryContextReset(cursor->piece_context);
	queue_read_piece(cursor->manifest.stream, cursor->next_piece++, &cursor->frame);
	cursor->rest = cursor->frame.records;
	cursor->shapes = NULL;
}

static void
take_shape(ChangeCursor *cursor)
{
	const FrameChange *change = &cursor->change;

	if (cursor->shapes == NULL)
		cursor->shapes = palloc0(cursor->frame.nshapes * sizeof(Shape *));
	if (cursor->shapes[change->shape] == NULL)
		cursor->shapes[change->shape] = shape_decode(cursor->frame.shapes[change->shape]);
	cursor->shape = cursor->shapes[change->shape];
	if (change->old_row != NULL)
		row_check(change->old_row, cursor->shape->ncolumns);
	if (change->new_row != NULL)
		row_check(change->new_row, cursor->shape->ncolumns);
	if (shape_is_record(cursor->shape->relid) &&
		(change->new_row == NULL || row_value_at(change->new_row, 0).size < 0))
		bytes_report_damage();
}

/* The change and its shape last until the next call. */
bool
changes_next(ChangeCursor *cursor)
{
	MemoryContext caller = MemoryContextSwitchTo(cursor->piece_context);
	bool found = false;

	while (!found && (cursor->rest.size > 0 || cursor->next_piece < cursor->manifest.pieces))
	{
		if (frame_next_change(&cursor->frame, &cursor->rest, &cursor->change))
			found = !frame_is_undone(&cursor->manifest, cursor->staged_changes++);
		else
			read_piece(cursor);
	}
	if (found)
	{
		take_shape(cursor);
		frame_inherit_stamp(&cursor->change, &cursor->scan.transaction.position);
		cursor->ordinal++;
	}
	MemoryContextSwitchTo(caller);
	return found;
}
