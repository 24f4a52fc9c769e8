/*
 * change.c
 *	  Turns one decoded change into a record of a frame.
 *
 * Rows that are brought back from a subscriber must reach all subscribers but that one.  The
 * subtransaction that writes them first inserts a row into replicate.origin_marks: any role can
 * emit a logical message, but none can write that table.  A mark of no subscription is a trace
 *token.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "capture/change.h"
#include "catalog/query.h"

/* Leaves room for the rest of its frame within the largest allocation. */
#define LARGEST_CHANGE (1000 * 1024 * 1024)

typedef struct OriginMark
{
	TransactionId top_xid;
	TransactionId subxid;
	int32 subscription;
} OriginMark;

static List *origin_marks = NIL;

/* Call this for changes of tables that are not published.  Returns true for a trace token. */
bool
change_note_control(const ReorderBufferTXN *txn, Relation relation, ReorderBufferChange *change)
{
	MemoryContext caller;
	HeapTuple tuple;
	OriginMark *mark;
	bool is_null;

	if (change->action != REORDER_BUFFER_CHANGE_INSERT ||
		strcmp(RelationGetRelationName(relation), "origin_marks") != 0 ||
		RelationGetRelid(relation) != catalog_relid("origin_marks"))
		return false;
	tuple = decoded_tuple(change->data.tp.newtuple);
	if (tuple == NULL)
		elog(ERROR, "decoded origin mark has no row");
	caller = MemoryContextSwitchTo(TopMemoryContext);
	mark = palloc(sizeof(OriginMark));
	mark->top_xid = txn->xid;
	mark->subxid = change->txn->xid;
	mark->subscription =
		DatumGetInt32(heap_getattr(tuple, 1, RelationGetDescr(relation), &is_null));
	origin_marks = lappend(origin_marks, mark);
	MemoryContextSwitchTo(caller);
	return mark->subscription == 0;
}

void
change_forget_control(const ReorderBufferTXN *txn)
{
	ListCell *cell;

	foreach(cell, origin_marks)
	{
		OriginMark *mark = lfirst(cell);

		if (mark->top_xid != txn->xid)
			continue;
		origin_marks = foreach_delete_current(origin_marks, cell);
		pfree(mark);
	}
}

/* Updates go back to their origin too: that does no harm, and keeps their order with others. */
static int32
origin_of(const ReorderBufferChange *change)
{
	if (change->action == REORDER_BUFFER_CHANGE_UPDATE)
		return 0;
	for (int i = list_length(origin_marks) - 1; i >= 0; i--)
	{
		const OriginMark *mark = list_nth(origin_marks, i);

		if (mark->subxid == change->txn->xid)
			return mark->subscription;
	}
	return 0;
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
	frame_begin_change(builder, operation, table->shape_index, has_old_row, origin_of(change));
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
		frame_begin_change(builder, OPERATION_TRUNCATE, table->shape_index, false, 0);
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
	frame_begin_change(builder, OPERATION_OVERSIZE, table->shape_index, false, 0);
}
