/*
 * marks.c
 *	  Rows by which a session tells the output plugin what WAL does not.
 *
 * Any role can emit a logical message, but none can write replicate.marks.  A mark is deleted as
 * soon as it is inserted, since only its WAL record matters.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/table.h"
#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "capture/marks.h"
#include "catalog/query.h"
#include "compat.h"

#define MARKS_TABLE "marks"

/* Those of the transactions that are being decoded */
static List *origins = NIL;
static List *vouchers = NIL;

void
marks_write(MarkKind kind, int64 value)
{
	Relation relation = table_open(catalog_relid(MARKS_TABLE), RowExclusiveLock);
	Datum values[] = {CharGetDatum((char) kind), Int64GetDatum(value)};
	bool nulls[lengthof(values)] = {0};
	HeapTuple tuple = heap_form_tuple(RelationGetDescr(relation), values, nulls);

	simple_heap_insert(relation, tuple);
	CommandCounterIncrement();
	simple_heap_delete(relation, &tuple->t_self);
	table_close(relation, NoLock);
}

static List *
without_transaction(List *marks, TransactionId top_xid)
{
	ListCell *cell;

	foreach(cell, marks)
	{
		Mark *mark = lfirst(cell);

		if (mark->top_xid != top_xid)
			continue;
		marks = foreach_delete_current(marks, cell);
		pfree(mark);
	}
	return marks;
}

/* Call this for changes of tables that are not published.  Returns NULL unless it is a mark. */
const Mark *
marks_read(const ReorderBufferTXN *txn, Relation relation, ReorderBufferChange *change)
{
	MemoryContext caller;
	HeapTuple tuple;
	Mark *mark;
	bool is_null;

	if (change->action != REORDER_BUFFER_CHANGE_INSERT ||
		strcmp(RelationGetRelationName(relation), MARKS_TABLE) != 0 ||
		RelationGetRelid(relation) != catalog_relid(MARKS_TABLE))
		return NULL;
	tuple = decoded_tuple(change->data.tp.newtuple);
	if (tuple == NULL)
		elog(ERROR, "decoded mark has no row");

	caller = MemoryContextSwitchTo(TopMemoryContext);
	mark = palloc(sizeof(Mark));
	mark->top_xid = txn->xid;
	mark->subxid = change->txn->xid;
	mark->kind = DatumGetChar(heap_getattr(tuple, 1, RelationGetDescr(relation), &is_null));
	mark->value = DatumGetInt64(heap_getattr(tuple, 2, RelationGetDescr(relation), &is_null));
	if (mark->kind == MARK_FRAMES)
		vouchers = lappend(without_transaction(vouchers, txn->xid), mark);
	else
		origins = lappend(origins, mark);
	MemoryContextSwitchTo(caller);
	return mark;
}

/* Returns the subscription whose subscriber has the subtransaction's rows already, or zero. */
int32
marks_origin_of(TransactionId subxid)
{
	for (int i = list_length(origins) - 1; i >= 0; i--)
	{
		const Mark *mark = list_nth(origins, i);

		if (mark->kind == MARK_ORIGIN && mark->subxid == subxid)
			return (int32) mark->value;
	}
	return 0;
}

static const Mark *
last_mark(const ReorderBufferTXN *txn, MarkKind kind)
{
	for (int i = list_length(origins) - 1; i >= 0; i--)
	{
		const Mark *mark = list_nth(origins, i);

		if (mark->kind == kind && mark->top_xid == txn->xid)
			return mark;
	}
	return NULL;
}

/* Returns zero if the transaction has none. */
int64
marks_stamp_of(const ReorderBufferTXN *txn)
{
	const Mark *mark = last_mark(txn, MARK_STAMP);

	return mark != NULL ? mark->value : 0;
}

bool
marks_have_news(const ReorderBufferTXN *txn)
{
	return last_mark(txn, MARK_NEWS) != NULL;
}

/* Returns NULL for a message that somebody else has emitted. */
const Mark *
marks_vouching_for(const ReorderBufferTXN *txn, int64 number)
{
	ListCell *cell;

	foreach(cell, vouchers)
	{
		const Mark *mark = lfirst(cell);

		if (mark->top_xid == txn->xid && mark->value == number)
			return mark;
	}
	return NULL;
}

void
marks_forget(const ReorderBufferTXN *txn)
{
	origins = without_transaction(origins, txn->xid);
	vouchers = without_transaction(vouchers, txn->xid);
}
