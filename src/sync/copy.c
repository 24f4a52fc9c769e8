/*
 * copy.c
 *	  Copies one table's rows to the subscriber.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "catalog/namespace.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "apply/admit.h"
#include "apply/owner.h"
#include "apply/repair.h"
#include "catalog/role.h"
#include "sync/copy.h"
#include "sync/progress.h"

#define COPY_SLICE_SIZE (256 * 1024)
#define INSERT_SLICE_SIZE (2 * 1024 * 1024)
#define CONVERSION_SLICE_SIZE 1024
#define TIDS_PER_FETCH 1000

/* The published rows of a table: all that pass its filter, or those of them that a query finds. */
typedef struct RowScan
{
	const Target *target;
	Relation relation;
	Snapshot snapshot;
	RowEncoder *encoder;
	TupleTableSlot *slot;
	TableScanDesc scan;
	Portal portal;
	ItemPointerData tids[TIDS_PER_FETCH];
	int ntids;
	int next_tid;
} RowScan;

void
copy_require_empty(Destination *destination, const Target *target)
{
	if (!owner_finds_empty(destination, target))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("table %s already has rows on the subscriber", target->name),
				errhint("Empty or drop the table there, or keep its rows with init => 'nosync'."));
}

static RowScan *
begin_scan(const Target *target, Relation relation, Snapshot snapshot, const char *condition)
{
	RowScan *rows = palloc(sizeof(RowScan));

	*rows = (RowScan){target, relation, snapshot, row_create_encoder(relation, target->shape),
					  table_slot_create(relation, NULL)};
	if (condition == NULL)
		rows->scan = table_beginscan_strat(relation, snapshot, 0, NULL, true, false);
	else
	{
		SavedRole saved = role_assume(relation->rd_rel->relowner);

		rows->portal = catalog_open_cursor(
			psprintf("SELECT t.ctid FROM ONLY %s t WHERE %s", target->shape->name, condition),
			snapshot);
		role_restore(saved);
	}
	return rows;
}

static void
end_scan(RowScan *rows)
{
	ExecDropSingleTupleTableSlot(rows->slot);
	if (rows->scan != NULL)
		table_endscan(rows->scan);
	else
		PortalDrop(rows->portal, false);
}

static bool
fetch_found_row(RowScan *rows)
{
	if (rows->next_tid == rows->ntids)
	{
		SavedRole saved = role_assume(rows->relation->rd_rel->relowner);
		Rows *found = catalog_fetch(rows->portal, TIDS_PER_FETCH);

		role_restore(saved);
		for (int i = 0; i < found->count; i++)
			rows->tids[i] = *(ItemPointer) DatumGetPointer(
				DirectFunctionCall1(tidin, CStringGetDatum(found->values[i])));
		rows->ntids = found->count;
		rows->next_tid = 0;
	}
	return rows->ntids > 0 &&
		   table_tuple_fetch_row_version(rows->relation, &rows->tids[rows->next_tid++],
										 rows->snapshot, rows->slot);
}

/* Appends the next row, or returns false. */
static inline bool
read_row(RowScan *rows, StringInfo out)
{
	do
	{
		CHECK_FOR_INTERRUPTS();
		if (rows->scan ? !table_scan_getnextslot(rows->scan, ForwardScanDirection, rows->slot)
					   : !fetch_found_row(rows))
			return false;
	} while (rows->target->filter != NULL && !admit_slot(rows->target, rows->encoder, rows->slot));
	row_load_slot(rows->encoder, rows->slot);
	row_encode(rows->encoder, out);
	return true;
}

static void
send_slice(Destination *destination, Statement *statement, Bytes rows)
{
	Command *command = command_create(statement);

	while (rows.size > 0)
		command_add_row(command, (NetRow){.latest = row_take(&rows)});
	progress_advance(0, command_count(command));
	command_encode(command);
	if (statement->form.kind == STATEMENT_COPY)
		pipeline_put_copy(destination->remote, command->copy_data);
	else
	{
		command_send(destination, command);
		pipeline_dispatch(destination->remote);
	}
}

/* Each slice is read while the subscriber works on the one before. */
static RemoteFailure *
send_rows(Destination *destination, Statement *statement, RowScan *scan)
{
	bool is_copy = statement->form.kind == STATEMENT_COPY;
	int slice_size = is_copy ? COPY_SLICE_SIZE : INSERT_SLICE_SIZE;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "slice", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = CurrentMemoryContext;
	RemoteFailure *failure = NULL;

	for (bool has_more = true; has_more && failure == NULL;)
	{
		StringInfo rows;

		MemoryContextSwitchTo(context);
		rows = makeStringInfo();
		while (has_more && rows->len < slice_size)
			has_more = read_row(scan, rows);
		MemoryContextSwitchTo(caller);
		failure = is_copy ? NULL : pipeline_finish(destination->remote);
		MemoryContextSwitchTo(context);
		if (failure == NULL)
			send_slice(destination, statement, bytes_of(rows));
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	if (is_copy)
		pipeline_end_copy(destination->remote);
	return failure ? failure : pipeline_finish(destination->remote);
}

/* Is there a character that the encoding lacks?  The text may be too large to convert at once. */
static bool
is_untranslatable(const char *text, int encoding, Oid conversion)
{
	unsigned char converted[CONVERSION_SLICE_SIZE * MAX_CONVERSION_GROWTH + 1];

	for (int left = (int) strlen(text), size; left > 0; left -= size, text += size)
	{
		size = pg_mbcliplen(text, left, CONVERSION_SLICE_SIZE);
		if (pg_do_encoding_conversion_buf(conversion, GetDatabaseEncoding(), encoding,
										  (unsigned char *) text, size, converted,
										  sizeof(converted), true) < size)
			return true;
	}
	return false;
}

/* The subscriber's own error would not say which of many rows it is. */
void
copy_require_translatable(const Destination *destination, Target *target, Row row)
{
	const char *name = remote_encoding(destination->remote);
	int encoding = pg_char_to_encoding(name);
	Oid conversion = FindDefaultConversionProc(GetDatabaseEncoding(), encoding);

	if (!OidIsValid(conversion) ||
		!is_untranslatable(row_as_json(target->shape, row, false), encoding, conversion))
		return;
	repair_note_place(InvalidXLogRecPtr, &(Change){target, .new_row = row});
	ereport(
		ERROR, errcode(ERRCODE_UNTRANSLATABLE_CHARACTER),
		errmsg(
			"row %s of table %s has a character with no equivalent in the subscriber's encoding \"%s\"",
			repair_fault_place.key, target->shape->name, name),
		errhint("Change the row, or withhold it with replicate.alter_article()."));
}

static void
find_untranslatable_row(const Destination *destination, Target *target, RowScan *scan)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "row", ALLOCSET_DEFAULT_SIZES);
	StringInfo row = makeStringInfo();
	MemoryContext caller = MemoryContextSwitchTo(context);

	while (read_row(scan, row))
	{
		copy_require_translatable(destination, target, row->data);
		resetStringInfo(row);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
}

static void
copy(Destination *destination, Target *target, Relation relation, Snapshot snapshot,
	 const char *condition, bool freezes)
{
	Statement *statement = statement_for(
		target, (StatementForm){target->can_copy ? STATEMENT_COPY : STATEMENT_INSERT});
	RowScan *scan = begin_scan(target, relation, snapshot, condition);
	RemoteFailure *failure;

	if (!target->can_copy || command_begin_copy(destination, statement, freezes, NULL))
		failure = send_rows(destination, statement, scan);
	else
		failure = pipeline_finish(destination->remote);
	end_scan(scan);
	if (failure == NULL)
		return;
	if (failure->sqlerrcode == ERRCODE_UNTRANSLATABLE_CHARACTER)
		find_untranslatable_row(destination, target,
								begin_scan(target, relation, snapshot, condition));
	target_raise(target, failure, psprintf("fill table %s", target->name));
}

/* Copies those that meet a condition on "t", in the subscriber's open transaction. */
void
copy_rows(Destination *destination, Target *target, Relation relation, Snapshot snapshot,
		  const char *condition)
{
	destination_check_targets(destination, list_make1(target));
	destination_finish_or_raise(destination);
	copy(destination, target, relation, snapshot, condition, false);
}

/* Fills an empty table, in the subscriber's open transaction. */
void
copy_table(Destination *destination, Target *target, Relation relation, Snapshot snapshot)
{
	Remote *remote = destination->remote;
	bool freezes = target->can_copy && target->can_freeze;

	pipeline_run(remote, psprintf("LOCK TABLE %s IN EXCLUSIVE MODE", target->relation),
				 NO_PARAMETERS, NULL);
	destination_check_targets(destination, list_make1(target));
	destination_finish_or_raise(destination);
	copy_require_empty(destination, target);

	/* The table is empty; this is only what FREEZE asks for, which spares a later rewrite. */
	if (freezes)
		pipeline_run(remote, psprintf("TRUNCATE %s", target->relation), NO_PARAMETERS, NULL);
	copy(destination, target, relation, snapshot,
		 source_condition(destination->subscription, target, true), freezes);
}
