/*
 * change.c
 *	  Turns one decoded change into a record of a frame.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "capture/change.h"
#include "capture/marks.h"

/* Leaves room for the rest of its frame within the largest allocation. */
#define LARGEST_CHANGE (1000 * 1024 * 1024)

/* Updates go back to their origin too: that does no harm, and keeps their order with others. */
static int32
origin_of(const ReorderBufferChange *change)
{
	return change->action == REORDER_BUFFER_CHANGE_UPDATE ? 0 : marks_origin_of(change->txn->xid);
}

static void
encode_rows(FrameBuilder *builder, CapturedTable *table, TupleDesc descriptor,
			ReorderBufferChange *change)
{
	HeapTuple old_tuple = decoded_tuple(change->data.tp.oldtuple);
	HeapTuple new_tuple = decoded_tuple(change->data.tp.newtuple);
	Operation operation = OPERATION_DELETE;
	int old_row_offset = -1;
	bool has_old_row;

	if (change->action != REORDER_BUFFER_CHANGE_DELETE)
		operation =
			change->action == REORDER_BUFFER_CHANGE_INSERT ? OPERATION_INSERT : OPERATION_UPDATE;
	if (operation != OPERATION_DELETE && new_tuple == NULL)
		elog(ERROR, "decoded change of table %s has no row", table->encoder->shape->name);

	has_old_row = old_tuple != NULL || operation == OPERATION_DELETE;
	frame_begin_change(builder,
					   &(FrameChange){operation, table->shape_index, .origin = origin_of(change)},
					   has_old_row);
	if (has_old_row)
	{
		old_row_offset = builder->records.len;
		row_encode_old(table->encoder, descriptor, old_tuple, &builder->records);
	}
	if (new_tuple != NULL)
		row_encode_new(table->encoder, descriptor, new_tuple, old_row_offset, &builder->records);
}

/*
 * The table's shape must be in the frame.  A change that is too large stops the subscriptions that
 * need it; an error here would stop capture for good.
 */
void
change_encode(FrameBuilder *builder, CapturedTable *table, Relation relation,
			  ReorderBufferChange *change)
{
	MemoryContext context = CurrentMemoryContext;
	int start = builder->records.len;
	volatile bool fits = false;

	if (change->action == REORDER_BUFFER_CHANGE_TRUNCATE)
	{
		frame_put_change(builder, &(FrameChange){OPERATION_TRUNCATE, table->shape_index});
		return;
	}
	PG_TRY();
	{
		encode_rows(builder, table, RelationGetDescr(relation), change);
		fits = builder->records.len - start <= LARGEST_CHANGE;
	}
	PG_CATCH();
	{
		/* A string that cannot grow leaves nothing but memory to clean up. */
		if (geterrcode() != ERRCODE_PROGRAM_LIMIT_EXCEEDED)
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		FlushErrorState();
	}
	PG_END_TRY();
	if (fits)
		return;
	builder->records.len = start;
	frame_put_change(builder, &(FrameChange){OPERATION_OVERSIZE, table->shape_index});
}
