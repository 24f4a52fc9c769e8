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
#include "sync/slices.h"

#define COPY_SLICE_SIZE (256 * 1024)
#define INSERT_SLICE_SIZE (2 * 1024 * 1024)
#define CONVERSION_SLICE_SIZE 1024

void
copy_require_empty(Destination *destination, const Target *target)
{
	if (!owner_finds_empty(destination, target))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("table %s already has rows on the subscriber", target->name),
				errhint("Empty or drop the table there, or keep its rows with init => 'nosync'."));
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
send_rows(Destination *destination, Statement *statement)
{
	bool is_copy = statement->form.kind == STATEMENT_COPY;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "slice", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = CurrentMemoryContext;
	RemoteFailure *failure = NULL;

	for (bool has_more = true; has_more && failure == NULL;)
	{
		Bytes rows;

		MemoryContextSwitchTo(context);
		rows = slices_next(is_copy ? COPY_SLICE_SIZE : INSERT_SLICE_SIZE);
		has_more = rows.size > 0;

		MemoryContextSwitchTo(caller);
		failure = is_copy ? NULL : pipeline_finish(destination->remote);
		MemoryContextSwitchTo(context);
		if (has_more && failure == NULL)
			send_slice(destination, statement, rows);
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
find_untranslatable_row(const Destination *destination, Target *target)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "slice", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);

	for (Bytes rows; (rows = slices_next(COPY_SLICE_SIZE)).size > 0; MemoryContextReset(context))
		while (rows.size > 0)
			copy_require_translatable(destination, target, row_take(&rows));
	MemoryContextSwitchTo(caller);
}

static void
copy(Destination *destination, Target *target, const Cut *cut, const char *condition, bool freezes)
{
	Statement *statement = statement_for(
		target, (StatementForm){target->can_copy ? STATEMENT_COPY : STATEMENT_INSERT});
	RemoteFailure *failure;

	slices_begin(destination->subscription, target, cut, condition);
	if (!target->can_copy || command_begin_copy(destination, statement, freezes, NULL))
		failure = send_rows(destination, statement);
	else
		failure = pipeline_finish(destination->remote);
	slices_end();
	if (failure == NULL)
		return;
	if (failure->sqlerrcode == ERRCODE_UNTRANSLATABLE_CHARACTER)
	{
		slices_begin(destination->subscription, target, cut, condition);
		find_untranslatable_row(destination, target);
	}
	target_raise(target, failure, psprintf("fill table %s", target->name));
}

/* Copies those that meet a condition on "t", in the subscriber's open transaction. */
void
copy_rows(Destination *destination, Target *target, const Cut *cut, const char *condition)
{
	destination_check_targets(destination, list_make1(target));
	destination_finish_or_raise(destination);
	copy(destination, target, cut, condition, false);
}

/* Fills an empty table, in the subscriber's open transaction. */
void
copy_table(Destination *destination, Target *target, const Cut *cut)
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
	copy(destination, target, cut, source_condition(destination->subscription, target, true),
		 freezes);
}
