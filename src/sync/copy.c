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

/*
 * Each slice is read while the subscriber works on the one before.  The sessions take them in turn.
 */
static RemoteFailure *
send_rows(const List *sessions, Statement *statement)
{
	bool is_copy = statement->form.kind == STATEMENT_COPY;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "slice", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = CurrentMemoryContext;
	RemoteFailure *failure = NULL;
	int turn = 0;

	for (bool has_more = true; has_more && failure == NULL;
		 turn = (turn + 1) % list_length(sessions))
	{
		Destination *session = list_nth(sessions, turn);
		Bytes rows;

		MemoryContextSwitchTo(context);
		rows = slices_next(is_copy ? COPY_SLICE_SIZE : INSERT_SLICE_SIZE);
		has_more = rows.size > 0;
		MemoryContextSwitchTo(caller);
		failure = is_copy ? NULL : pipeline_finish(session->remote);
		MemoryContextSwitchTo(context);
		if (has_more && failure == NULL)
			send_slice(session, statement, rows);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return failure;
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

pg_noreturn static void
report_failure(const Destination *session, Target *target, const Cut *cut, const char *condition,
			   RemoteFailure *failure)
{
	if (failure->sqlerrcode == ERRCODE_UNTRANSLATABLE_CHARACTER)
	{
		slices_begin(session->subscription, target, cut, condition);
		find_untranslatable_row(session, target);
	}
	target_raise(target, failure, psprintf("fill table %s", target->name));
}

/* Does not wait for the outcome of a COPY. */
static void
send_all(const List *sessions, Target *target, const Cut *cut, const char *condition, bool freezes)
{
	Statement *statement = statement_for(
		target, (StatementForm){target->can_copy ? STATEMENT_COPY : STATEMENT_INSERT});
	const Destination *first = linitial(sessions);
	const List *copying = target->can_copy ? sessions : NIL;
	RemoteFailure *failure;
	ListCell *cell;

	foreach(cell, copying)
	{
		Destination *session = lfirst(cell);

		if (!command_begin_copy(session, statement, freezes, NULL))
			report_failure(session, target, cut, condition, pipeline_finish(session->remote));
	}
	slices_begin(first->subscription, target, cut, condition);
	failure = send_rows(sessions, statement);
	slices_end();
	if (failure != NULL)
		report_failure(first, target, cut, condition, failure);
	foreach(cell, copying)
	{
		pipeline_end_copy(((Destination *) lfirst(cell))->remote);
		pipeline_flush(((Destination *) lfirst(cell))->remote);
	}
}

/* Copies those that meet a condition on "t", in the subscriber's open transaction. */
void
copy_rows(Destination *destination, Target *target, const Cut *cut, const char *condition)
{
	RemoteFailure *failure;

	destination_check_targets(destination, list_make1(target));
	destination_finish_or_raise(destination);
	send_all(list_make1(destination), target, cut, condition, false);
	failure = pipeline_finish(destination->remote);
	if (failure != NULL)
		report_failure(destination, target, cut, condition, failure);
}

void
copy_lock_empty(Destination *destination, Target *target)
{
	pipeline_run(destination->remote, psprintf("LOCK TABLE %s IN EXCLUSIVE MODE", target->relation),
				 NO_PARAMETERS, NULL);
	destination_check_targets(destination, list_make1(target));
	destination_finish_or_raise(destination);
	copy_require_empty(destination, target);
}

/* A single session must have locked the table. */
void
copy_send_table(const List *sessions, Target *target, const Cut *cut)
{
	const Destination *first = linitial(sessions);
	bool freezes = list_length(sessions) == 1 && target->can_copy && target->can_freeze;

	/* The table is empty; this is only what FREEZE asks for, which spares a later rewrite. */
	if (freezes)
		pipeline_run(first->remote, psprintf("TRUNCATE %s", target->relation), NO_PARAMETERS, NULL);
	send_all(sessions, target, cut, source_condition(first->subscription, target, true), freezes);
}

void
copy_await_table(Destination *session, Target *target, const Cut *cut)
{
	RemoteFailure *failure = pipeline_finish(session->remote);

	if (failure != NULL)
		report_failure(session, target, cut, source_condition(session->subscription, target, true),
					   failure);
}

/* Fills an empty table, in the subscriber's open transaction. */
void
copy_table(Destination *destination, Target *target, const Cut *cut)
{
	copy_lock_empty(destination, target);
	copy_send_table(list_make1(destination), target, cut);
	copy_await_table(destination, target, cut);
}
