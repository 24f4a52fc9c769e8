/*
 * repair.c
 *	  What happens to a change that the subscriber does not accept.
 *
 * The subscriber is in the state just before the change.  If it differs from what the publisher's
 * was, that is a conflict: the subscription stops, or the publisher wins and the row that loses is
 * kept.  One repair can uncover the next, so the change is tried until it goes through.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/memutils.h"

#include "apply/blockers.h"
#include "apply/conflict.h"
#include "apply/inventory.h"
#include "apply/join.h"
#include "apply/repair.h"
#include "apply/source.h"
#include "task.h"

#define LONGEST_KEY_IN_MESSAGE 200

typedef struct Repair
{
	Destination *destination;
	Target *target;
	const Position *transaction;
	Change change;			/* what is left to do */
	Change original;		/* for messages */
	bool began_transaction; /* on the publisher */
	bool must_replace;		/* an UPDATE statement cannot make the change */
	List *cleared_indexes;	/* names of those whose blocking rows have been dealt with */
} Repair;

/* What the error that is being raised is about. */
FaultPlace repair_fault_place;
Conflict repair_stopping_conflict;

/* The change may be NULL.  One that is given must be followed by an error. */
void
repair_note_place(XLogRecPtr lsn, const Change *change)
{
	TASK_LOCAL(repair_fault_place);
	repair_fault_place = (FaultPlace){lsn};
	if (change == NULL)
		return;
	repair_fault_place.table_name = MemoryContextStrdup(task_memory(), change->target->shape->name);
	if (change_key_row(change) != NULL)
		repair_fault_place.key = MemoryContextStrdup(
			task_memory(), row_as_json(change->target->shape, change_key_row(change), true));
}

static Route *
route_of(const Repair *repair)
{
	return destination_route(repair->destination, repair->target->shape->relid);
}

static char *
describe_change(const Change *change)
{
	const Target *target = change->target;
	char *key;
	int length;

	if (change->operation == OPERATION_TRUNCATE)
		return psprintf("truncate table %s", target->name);
	if (change_key_row(change) == NULL)
		return psprintf("commit changes to table %s", target->name);
	key = row_as_json(target->shape, change_key_row(change), true);
	length = pg_mbcliplen(key, (int) strlen(key), LONGEST_KEY_IN_MESSAGE);
	return psprintf("%s row %.*s%s of table %s",
					change->operation == OPERATION_INSERT	? "insert"
					: change->operation == OPERATION_UPDATE ? "update"
															: "delete",
					length, key, key[length] != '\0' ? "..." : "", target->name);
}

pg_noreturn static void
report_failure(const Repair *repair, RemoteFailure *failure)
{
	repair_note_place(repair->transaction->lsn, &repair->original);
	target_raise(repair->target, failure, describe_change(&repair->original));
}

static const char *
keep_text(const char *text)
{
	return text ? MemoryContextStrdup(task_memory(), text) : NULL;
}

/* The error would take a record with it, so that is written afterwards. */
static void
keep_stopping_conflict(Conflict conflict)
{
	TASK_LOCAL(repair_stopping_conflict);
	repair_stopping_conflict = (Conflict){conflict.lsn,
										  keep_text(conflict.table_name),
										  conflict.kind,
										  keep_text(conflict.key),
										  keep_text(conflict.local_row),
										  keep_text(conflict.remote_row),
										  "stopped"};
}

/* Returns only if the publisher is to win. */
static void
declare_conflict(const Repair *repair, const char *kind, const char *what, Row key_row,
				 const char *local_row)
{
	const Shape *shape = repair->target->shape;
	Row remote_row = repair->original.new_row;
	Conflict conflict = {repair->transaction->lsn,
						 shape->name,
						 kind,
						 row_as_json(shape, key_row, true),
						 local_row,
						 remote_row ? row_as_json(shape, remote_row, false) : NULL,
						 "repaired"};
	const char *doing;

	if (route_of(repair)->repairs_conflicts)
	{
		conflict_record_repair(repair->destination, &conflict);
		return;
	}
	repair_note_place(repair->transaction->lsn, &repair->original);
	doing = describe_change(&repair->original);
	keep_stopping_conflict(conflict);
	ereport(
		ERROR, errcode(ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION),
		errmsg("conflict (%s): could not %s on the subscriber: %s", kind, doing, what),
		errhint(
			"The rows are in replicate.conflicts. A resync of the table lets the publisher win."));
}

static RemoteRows *
fetch_row(const Repair *repair, Row key_row)
{
	StatementForm form = {.kind = STATEMENT_FETCH, .is_small = !repair->target->has_unique_key};

	return command_query(repair->destination,
						 command_for_row(statement_for(repair->target, form), key_row, NULL));
}

/* Returns the subscriber's row with that key as JSON, or NULL. */
static char *
find_row(const Repair *repair, Row key_row)
{
	RemoteRows *rows = fetch_row(repair, key_row);

	return remote_count(rows) > 0 ? remote_row_to_json(rows, 0) : NULL;
}

static RemoteFailure *
try_change(const Repair *repair, const Change *change)
{
	return command_try_all(repair->destination, fold_changes(change, 1));
}

static void
make_change(const Repair *repair, Operation operation, Row old_row, Row new_row)
{
	Change change = {repair->target, old_row, new_row, operation, true, true};
	RemoteFailure *failure = try_change(repair, &change);

	if (failure != NULL)
		report_failure(repair, failure);
}

/* Returns the publisher's row as it is now, which is later than the change. */
static Row
borrow_row(const Repair *repair, Row key_row)
{
	Row row = source_fetch_row(repair->destination, repair->target, key_row);

	if (row != NULL)
		inventory_store_loan(repair->destination, route_of(repair), repair->transaction->lsn);
	return row;
}

/* Returns false if nothing is left to do. */
static bool
turn_into_insert(Repair *repair)
{
	const Shape *shape = repair->target->shape;
	Change *change = &repair->change;

	if (!change->is_whole)
	{
		Row current = borrow_row(repair, change->new_row);
		Bytes *values = palloc(shape->ncolumns * sizeof(Bytes));

		/* A later change removes the row, or moves it and is repaired in its turn. */
		if (current == NULL)
			return false;
		row_split(current, shape->ncolumns, values);
		row_overlay(change->new_row, shape->ncolumns, values);
		change->new_row = row_join(values, shape->ncolumns);
	}
	route_of(repair)->rows_restored++;
	*change = (Change){repair->target, NULL, change->new_row, OPERATION_INSERT, true};
	return true;
}

static bool
has_always_identity(const Target *target)
{
	for (int i = 0; i < target->shape->ncolumns; i++)
		if (target->columns[i].is_always_identity)
			return true;
	return false;
}

static void
declare_miss(const Repair *repair)
{
	declare_conflict(
		repair, repair->change.operation == OPERATION_UPDATE ? "update_missing" : "delete_missing",
		"the row is missing", change_key_row(&repair->change), NULL);
}

static void
declare_occupant(const Repair *repair, const char *occupant)
{
	declare_conflict(repair, "insert_exists", "a row with that key exists", repair->change.new_row,
					 occupant);
}

/* The statement touched no row.  Returns false if nothing is left to do. */
static bool
repair_miss(Repair *repair, RemoteFailure *failure)
{
	Change *change = &repair->change;
	bool is_update = change->operation == OPERATION_UPDATE;
	List *commands;

	if (find_row(repair, change_key_row(change)) == NULL)
	{
		/* The article's options or a reload can make that the normal case. */
		if (!repair->target->options.is_joined && !article_has_routines(&repair->target->options) &&
			!change->bypasses_routine)
			declare_miss(repair);
		return is_update && repair->target->options.on_insert == NULL && turn_into_insert(repair);
	}
	if (is_update && has_always_identity(repair->target) && !repair->must_replace)
	{
		repair->must_replace = true;
		return true;
	}
	if (!repair->target->keeps_order)
		report_failure(repair, failure);

	/* A trigger or rule took the change, and the rollback has undone its work. */
	commands = fold_changes(change, 1);
	((Command *) linitial(commands))->expected_rows = ANY_ROW_COUNT;
	failure = command_try_all(repair->destination, commands);
	if (failure != NULL)
		report_failure(repair, failure);
	return false;
}

/* A row whose parent has left would go at the end of the round, so it is no conflict. */
static bool
remove_if_leaving(const Repair *repair, const RemoteRows *rows, int row)
{
	const Target *target = repair->target;
	Joins *joins = repair->destination->joins;
	Row stored;

	if (!target->options.is_joined || joins == NULL)
		return false;
	stored = target_read_row(target, rows, row, false);
	if (join_has_parent(joins, target->shape, stored))
		return false;
	join_note_row(joins, target->shape, stored);
	make_change(repair, OPERATION_DELETE, stored, NULL);
	return true;
}

/* A row that the publisher has too gets its version; any other goes. */
static void
displace(const Repair *repair, const RemoteRows *rows, int row, const char *why)
{
	Row key_row = target_read_row(repair->target, rows, row, true);
	Row current;

	if (remove_if_leaving(repair, rows, row))
		return;
	declare_conflict(repair, "unique_violation", why, key_row, remote_row_to_json(rows, row));
	current = repair->target->shape->identity == IDENTITY_KEY ? borrow_row(repair, key_row) : NULL;
	make_change(repair, current ? OPERATION_UPDATE : OPERATION_DELETE, key_row, current);
	route_of(repair)->rows_replaced += current != NULL;
	route_of(repair)->rows_removed += current == NULL;
}

/* If this does not help, the constraint is one that the publisher lacks. */
static void
clear_index(Repair *repair, RemoteFailure *failure)
{
	Node *name = failure->constraint ? (Node *) makeString(failure->constraint) : NULL;
	RemoteRows *blockers = NULL;

	if (name != NULL && !list_member(repair->cleared_indexes, name))
		blockers = blockers_find(repair->destination, &repair->change, failure->constraint);
	if (blockers == NULL || remote_count(blockers) == 0)
		report_failure(repair, failure);
	repair->cleared_indexes = lappend(repair->cleared_indexes, name);
	for (int i = 0; i < remote_count(blockers); i++)
		displace(repair, blockers, i, failure->message);
}

static void
repair_collision(Repair *repair, RemoteFailure *failure)
{
	Change *change = &repair->change;
	const Shape *shape = repair->target->shape;
	bool takes_new_key = change->operation == OPERATION_INSERT ||
						 strcmp(row_as_json(shape, change_key_row(change), true),
								row_as_json(shape, change->new_row, true)) != 0;
	char *occupant = takes_new_key ? find_row(repair, change->new_row) : NULL;
	char *itself = change->old_row != NULL ? find_row(repair, change->old_row) : NULL;

	/* A key that only changes its spelling, as from 1.0 to 1.00, finds the row itself. */
	if (occupant != NULL && itself != NULL && strcmp(occupant, itself) == 0)
		occupant = NULL;
	if (occupant == NULL)
	{
		clear_index(repair, failure);
		return;
	}
	if (repair->target->options.is_joined &&
		remove_if_leaving(repair, fetch_row(repair, change->new_row), 0))
		return;
	declare_occupant(repair, occupant);
	route_of(repair)->rows_replaced++;
	if (change->operation == OPERATION_INSERT)
		change->operation = OPERATION_UPDATE;
	else
		make_change(repair, OPERATION_DELETE, change->new_row, NULL);
}

static RemoteFailure *
try_again(const Repair *repair)
{
	const Change *change = &repair->change;
	StatementForm form = {.kind = STATEMENT_UPDATE, .changes_key = true};

	if (change->operation != OPERATION_UPDATE)
		return try_change(repair, change);
	if (repair->must_replace)
		form.kind = STATEMENT_REPLACE;
	form.absent = command_absent_columns(repair->target, change->new_row);
	form.is_small = !repair->target->has_unique_key;
	return command_try_all(repair->destination,
						   list_make1(command_for_row(statement_for(repair->target, form),
													  change_key_row(change), change->new_row)));
}

/* Deals with a change that has failed alone and been rolled back, or raises an error. */
void
repair_change(Destination *destination, Change change, const Position *transaction,
			  RemoteFailure *failure)
{
	Repair repair = {destination, change.target, transaction, change, change, catalog_begin()};

	destination_check_targets(destination, list_make1(change.target));
	destination_finish_or_raise(destination);
	for (int repairs = 0; failure != NULL; repairs++)
	{
		bool is_collision = failure->sqlerrcode == ERRCODE_UNIQUE_VIOLATION ||
							failure->sqlerrcode == ERRCODE_EXCLUSION_VIOLATION;

		if (repairs == MOST_REPAIRS ||
			(repairs == 0 && target_routine(change.target, change.operation)->invocation != NULL &&
			 !change.bypasses_routine))
			report_failure(&repair, failure);
		if (is_collision && repair.target->has_unique_key && change.new_row != NULL)
			repair_collision(&repair, failure);
		else if (failure->sqlerrcode != 0)
			report_failure(&repair, failure);
		else if (!repair_miss(&repair, failure))
			break;
		failure = try_again(&repair);
	}
	catalog_end(repair.began_transaction);
}

/*
 * Records the conflict of a whole row that is known to be missing or, for an insert, to be there,
 * and makes the change fit.  Returns false if nothing is left to do.  Needs a transaction.
 */
bool
repair_ahead(Destination *destination, Change *change, const Position *transaction)
{
	Repair repair = {destination, change->target, transaction, *change, *change};
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "repair", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);

	if (change->operation == OPERATION_INSERT)
		declare_occupant(&repair, find_row(&repair, change->new_row));
	else
		declare_miss(&repair);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);

	change->operation = change->operation == OPERATION_INSERT ? OPERATION_UPDATE : OPERATION_INSERT;
	change->old_row = NULL;
	return change->new_row != NULL;
}

/* Deals with a failed check of a deferrable key at a transaction's end, or raises an error. */
void
repair_duplicates(Destination *destination, const Position *transaction, RemoteFailure *failure)
{
	const Statement *check = ((const Command *) failure->tag)->statement;
	Repair repair = {destination, check->target, transaction, .began_transaction = catalog_begin()};
	RemoteRows *rows =
		failure->sqlerrcode == 0 ? blockers_find_deferred(destination, check, false) : NULL;
	RemoteRows *winners;

	repair.original = (Change){check->target, .operation = OPERATION_INSERT};
	if (failure->sqlerrcode == 0)
	{
		failure->sqlerrcode = ERRCODE_UNIQUE_VIOLATION;
		failure->message =
			psprintf("duplicate key value violates deferrable key %s", check->form.key->name);
	}
	if (rows == NULL || remote_count(rows) == 0)
		report_failure(&repair, failure);
	winners = blockers_find_deferred(destination, check, true);
	for (int i = 0; i < remote_count(rows); i++)
	{
		if (remote_count(winners) == remote_count(rows))
			repair.original.new_row = target_read_row(check->target, winners, i, false);
		displace(&repair, rows, i, failure->message);
	}
	catalog_end(repair.began_transaction);
}
