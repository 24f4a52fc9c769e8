/*
 * copy.c
 *	  Copies one table's rows into an empty table on the subscriber.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "apply/command.h"
#include "sync/copy.h"
#include "sync/progress.h"

#define COPY_SLICE_SIZE (256 * 1024)
#define INSERT_SLICE_SIZE (2 * 1024 * 1024)

bool
copy_is_empty(Remote *remote, const Target *target)
{
	char *sql = psprintf("SELECT FROM %s LIMIT 1", target->relation);

	return remote_count(pipeline_query(remote, sql, (Arguments){0})) == 0;
}

void
copy_require_empty(Remote *remote, const Target *target)
{
	if (!copy_is_empty(remote, target))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("table %s already has rows on the subscriber", target->article->target),
				errhint("Empty or drop the table there, or keep its rows with init => 'nosync'."));
}

/* Encodes rows until they fill a slice, and returns their number. */
static int
read_slice(TableScanDesc scan, TupleTableSlot *slot, RowEncoder *encoder, int size, StringInfo rows)
{
	int natts = slot->tts_tupleDescriptor->natts;
	int count = 0;

	while (rows->len < size && table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		slot_getallattrs(slot);
		memcpy(encoder->datums, slot->tts_values, natts * sizeof(Datum));
		memcpy(encoder->nulls, slot->tts_isnull, natts * sizeof(bool));
		row_encode(encoder, rows);
		count++;
	}
	return count;
}

static void
send_slice(Destination *destination, Statement *statement, Bytes rows, const char *doing)
{
	Command *command = command_create(statement);

	while (rows.size > 0)
		command_add_row(command, (NetRow){.latest = row_take(&rows)});
	command_encode(command);
	if (statement->form.kind == STATEMENT_COPY)
		pipeline_put_copy(destination->remote, command->copy_data);
	else
	{
		pipeline_finish_or_raise(destination->remote, doing);
		command_send(destination, command);
		pipeline_dispatch(destination->remote);
	}
}

static void
send_rows(Destination *destination, Statement *statement, Relation relation, RowEncoder *encoder,
		  Snapshot snapshot, const char *doing)
{
	int slice_size = statement->form.kind == STATEMENT_COPY ? COPY_SLICE_SIZE : INSERT_SLICE_SIZE;
	TableScanDesc scan = table_beginscan_strat(relation, snapshot, 0, NULL, true, false);
	TupleTableSlot *slot = table_slot_create(relation, NULL);
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "slice", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	int size;

	do
	{
		StringInfo rows = makeStringInfo();
		int count = read_slice(scan, slot, encoder, slice_size, rows);

		CHECK_FOR_INTERRUPTS();
		send_slice(destination, statement, bytes_of(rows), doing);
		progress_advance(0, count);
		size = rows->len;
		MemoryContextReset(context);
	} while (size >= slice_size);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	ExecDropSingleTupleTableSlot(slot);
	table_endscan(scan);
}

/* Part of the subscriber's open transaction. */
void
copy_table(Destination *destination, Target *target, Relation relation, RowEncoder *encoder,
		   Snapshot snapshot)
{
	Remote *remote = destination->remote;
	char *doing = psprintf("fill table %s", target->article->target);
	bool freezes = target->can_copy && target->can_freeze;
	Statement *statement = statement_for(
		target, (StatementForm){target->can_copy ? STATEMENT_COPY : STATEMENT_INSERT});
	RemoteFailure *failure;

	pipeline_run(remote, psprintf("LOCK TABLE %s IN EXCLUSIVE MODE", target->relation),
				 NO_PARAMETERS, NULL);
	copy_require_empty(remote, target);

	/* The table is empty; this is only what FREEZE asks for, which spares a later rewrite. */
	if (freezes)
		pipeline_run(remote, psprintf("TRUNCATE %s", target->relation), NO_PARAMETERS, NULL);
	if (!target->can_copy || command_begin_copy(destination, statement, freezes, NULL))
	{
		send_rows(destination, statement, relation, encoder, snapshot, doing);
		if (target->can_copy)
			pipeline_end_copy(remote);
	}
	failure = pipeline_finish(remote);
	if (failure != NULL)
		target_raise(target, failure, doing);
	destination_check_targets(destination, list_make1(target));
}
