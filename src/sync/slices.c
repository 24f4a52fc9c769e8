/*
 * slices.c
 *	  Reads the published rows of a table as of a cut, a slice at a time.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "miscadmin.h"
#include "utils/fmgrprotos.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "apply/admit.h"
#include "apply/source.h"
#include "catalog/publisher.h"
#include "catalog/role.h"
#include "publisher/link.h"
#include "sync/slices.h"

#define TIDS_PER_FETCH 1000

/* Each slice from a remote publisher costs a round trip. */
#define SMALLEST_REMOTE_SLICE (2 * 1024 * 1024)

/* All the rows that pass the table's filter, or those of them that a query finds. */
typedef struct RowScan
{
	MemoryContextCallback on_end;
	Source source;
	Snapshot snapshot;
	TupleTableSlot *slot;
	bool is_done;

	TableScanDesc scan;

	Portal portal;
	ItemPointerData tids[TIDS_PER_FETCH];
	int ntids;
	int next_tid;
} RowScan;

static RowScan *rows = NULL;

static void
forget_scan(void *scan)
{
	if (rows == scan)
		rows = NULL;
}

static void
require_scan(void)
{
	if (rows == NULL)
		elog(ERROR, "no table is being read");
}

void
slices_serve_begin(Bytes *request, StringInfo reply)
{
	MemoryContext context =
		AllocSetContextCreate(CurTransactionContext, "row scan", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	RowScan *scan = palloc0(sizeof(RowScan));
	Relation relation;
	char *condition;
	Cut cut;

	scan->source = source_open(request);
	relation = scan->source.relation;
	if (relation == NULL)
		elog(ERROR, "table %s is gone", scan->source.target->shape->name);
	cut = cut_decode(request);
	condition = bytes_take_text(request);
	scan->snapshot = RegisterSnapshot(cut_to_snapshot(&cut));
	scan->slot = table_slot_create(relation, NULL);
	if (condition == NULL)
		scan->scan = table_beginscan_strat(relation, scan->snapshot, 0, NULL, true, false);
	else
	{
		SavedRole saved = role_assume(relation->rd_rel->relowner);

		scan->portal = catalog_open_cursor(psprintf("SELECT t.ctid FROM ONLY %s t WHERE %s",
													scan->source.target->shape->name, condition),
										   scan->snapshot);
		role_restore(saved);
	}

	scan->on_end = (MemoryContextCallback){forget_scan, scan};
	MemoryContextRegisterResetCallback(context, &scan->on_end);
	rows = scan;
	MemoryContextSwitchTo(caller);
}

/* condition is SQL on "t", or NULL. */
void
slices_begin(const Subscription *subscription, const Target *target, const Cut *cut,
			 const char *condition)
{
	StringInfo request = source_begin_request(subscription, target);

	cut_encode(cut, request);
	bytes_put_text(request, condition);
	publisher_call(SERVICE(slices_serve_begin), request);
}

static bool
fetch_found_row(void)
{
	if (rows->next_tid == rows->ntids)
	{
		SavedRole saved = role_assume(rows->source.relation->rd_rel->relowner);
		Rows *found = catalog_fetch(rows->portal, TIDS_PER_FETCH);

		role_restore(saved);
		for (int i = 0; i < found->count; i++)
			rows->tids[i] = *(ItemPointer) DatumGetPointer(
				DirectFunctionCall1(tidin, CStringGetDatum(found->values[i])));
		rows->ntids = found->count;
		rows->next_tid = 0;
	}
	return rows->ntids > 0 &&
		   table_tuple_fetch_row_version(rows->source.relation, &rows->tids[rows->next_tid++],
										 rows->snapshot, rows->slot);
}

/* Appends the next row, or returns false. */
static inline bool
read_row(StringInfo out)
{
	const Source *source = &rows->source;

	do
	{
		CHECK_FOR_INTERRUPTS();
		if (rows->scan ? !table_scan_getnextslot(rows->scan, ForwardScanDirection, rows->slot)
					   : !fetch_found_row())
			return false;
	} while (source->target->filter != NULL &&
			 !admit_slot(source->target, source->encoder, rows->slot));

	row_load_slot(source->encoder, rows->slot);
	row_encode(source->encoder, out);
	return true;
}

void
slices_serve_next(Bytes *request, StringInfo reply)
{
	int size = (int) bytes_take32(request);

	require_scan();
	PushActiveSnapshot(rows->snapshot);
	while (!rows->is_done && reply->len < size)
		rows->is_done = !read_row(reply);
	PopActiveSnapshot();
}

/* Returns rows of about that size in all, and none at the end. */
Bytes
slices_next(int size)
{
	StringInfo request = makeStringInfo();
	Bytes slice;

	size = publisher_is_remote() ? Max(size, SMALLEST_REMOTE_SLICE) : size;
	bytes_put32(request, size);
	slice = publisher_call(SERVICE(slices_serve_next), request);
	if (slice.size > 0)
		publisher_call_ahead(SERVICE(slices_serve_next), request);
	return slice;
}

void
slices_serve_end(Bytes *request, StringInfo reply)
{
	require_scan();
	ExecDropSingleTupleTableSlot(rows->slot);
	if (rows->scan != NULL)
		table_endscan(rows->scan);
	else
		PortalDrop(rows->portal, false);
	UnregisterSnapshot(rows->snapshot);
	table_close(rows->source.relation, AccessShareLock);
	MemoryContextDelete(GetMemoryChunkContext(rows));
}

void
slices_end(void)
{
	publisher_call(SERVICE(slices_serve_end), makeStringInfo());
}
