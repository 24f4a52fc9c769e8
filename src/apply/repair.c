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
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "apply/conflict.h"
#include "apply/repair.h"
#include "apply/source.h"

#define LONGEST_KEY_IN_MESSAGE 200

/* More than any table's unique indexes can ask for; past it, something undoes our repairs. */
#define MOST_REPAIRS 100

/*
 * For the index named $2, unless it uses a column outside $3: its expressions on a new row, and
 * the condition under which a stored row collides with those.
 */
static const char describe_index[] =
	"SELECT string_agg(format('%s AS e%s', expression, n), ', ') AS candidate,"
	" string_agg(format('(%1$s%2$s %3$s (SELECT e%4$s FROM candidate)'"
	"  || CASE WHEN indnullsnotdistinct"
	"   THEN ' OR num_nulls(%1$s, (SELECT e%4$s FROM candidate)) = 2)' ELSE ')' END,"
	"  expression, ' COLLATE ' || nullif(indcollation[n], 0)::regcollation,"
	"  format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname), n), ' AND ')"
	" || coalesce(' AND ' || min(pg_get_expr(indpred, indrelid)), '') AS collision"
	" FROM pg_index i JOIN pg_class ON pg_class.oid = indexrelid,"
	" generate_series(0, indnkeyatts - 1) n,"
	" format('(%s)', pg_get_indexdef(indexrelid, n + 1, false)) expression, pg_operator o"
	" WHERE indrelid = $1::regclass AND relname = $2 AND o.oid = coalesce("
	"  (SELECT conexclop[n + 1] FROM pg_constraint WHERE conindid = indexrelid AND contype = 'x'),"
	"  (SELECT amopopr FROM pg_amop JOIN pg_opclass c ON amopfamily = opcfamily"
	"   WHERE c.oid = indclass[n] AND amoplefttype = opcintype AND amoprighttype = opcintype"
	"   AND amopstrategy = 3))"
	" AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = indrelid AND attnum > 0"
	"  AND NOT $3::jsonb ? attname AND (attnum = ANY (indkey) OR EXISTS (SELECT FROM pg_depend"
	"   WHERE (classid, objid, refobjid, refobjsubid)"
	"    = ('pg_class'::regclass, indexrelid, indrelid, attnum))))";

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

static char *
describe_change(const Change *change)
{
	const Target *target = change->target;
	char *key;
	int length;

	if (change->operation == OPERATION_TRUNCATE)
		return psprintf("truncate table %s", target->article->target);
	key = row_as_json(target->shape, change_key_row(change), true);
	length = pg_mbcliplen(key, (int) strlen(key), LONGEST_KEY_IN_MESSAGE);
	return psprintf("%s row %.*s%s of table %s",
					change->operation == OPERATION_INSERT	? "insert"
					: change->operation == OPERATION_UPDATE ? "update"
															: "delete",
					length, key, key[length] != '\0' ? "..." : "", target->article->target);
}

pg_noreturn static void
report_failure(const Repair *repair, RemoteFailure *failure)
{
	target_raise(repair->target, failure, describe_change(&repair->original));
}

void
repair_report_duplicates(const RemoteFailure *failure)
{
	const Statement *check = ((const Command *) failure->tag)->statement;

	if (failure->sqlerrcode != 0)
		remote_raise(failure, NULL);
	ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
			errmsg("table %s would hold duplicates under deferrable key %s on the subscriber",
				   check->target->article->target, check->form.key->name),
			errhint("On the subscriber, remove the rows that the publisher does not have."));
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
						 remote_row ? row_as_json(shape, remote_row, false) : NULL};
	const char *doing;

	if (repair->destination->subscription->repairs_conflicts)
	{
		conflict_record_repair(repair->destination, &conflict);
		return;
	}
	conflict_record_stop(repair->destination, &conflict);
	doing = describe_change(&repair->original);

	/* The error would take the record with it. */
	catalog_end(repair->began_transaction);
	ereport(ERROR, errcode(ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION),
			errmsg("conflict (%s): could not %s on the subscriber: %s", kind, doing, what),
			errhint("The rows are in replicate.conflicts. Correct the subscriber, or set "
					"on_conflict to 'repair'."));
}

/* Returns the subscriber's row with that key as JSON, or NULL. */
static char *
find_row(const Repair *repair, Row key_row)
{
	StatementForm form = {.kind = STATEMENT_FIND, .is_small = !repair->target->has_unique_key};
	Command *command = command_for_row(statement_for(repair->target, form), key_row, NULL);
	RemoteRows *rows = command_query(repair->destination, command);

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
	Change change = {repair->target, old_row, new_row, operation, true};
	RemoteFailure *failure = try_change(repair, &change);

	if (failure != NULL)
		report_failure(repair, failure);
}

/* Returns false if nothing is left to do. */
static bool
turn_into_insert(Repair *repair)
{
	const Shape *shape = repair->target->shape;
	Change *change = &repair->change;

	if (!change->is_whole)
	{
		Row current = source_fetch_row(shape, change->new_row);

		/* A later change removes the row, or moves it and is repaired in its turn. */
		if (current == NULL)
			return false;
		change->new_row = row_merge(change->new_row, current, shape->ncolumns);
	}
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

/* The statement touched no row.  Returns false if nothing is left to do. */
static bool
repair_miss(Repair *repair, RemoteFailure *failure)
{
	Change *change = &repair->change;
	bool is_update = change->operation == OPERATION_UPDATE;
	List *commands;

	if (find_row(repair, change_key_row(change)) == NULL)
	{
		declare_conflict(repair, is_update ? "update_missing" : "delete_missing",
						 "the row is missing", change_key_row(change), NULL);
		return is_update && turn_into_insert(repair);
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

/* Turns the key of a row that the subscriber has returned into the form that changes have. */
static Row
key_row_of(const Target *target, const RemoteRows *rows, int row)
{
	StringInfo out = makeStringInfo();
	int start = bytes_begin_sized(out);

	for (int i = 0; i < target->shape->ncolumns; i++)
	{
		const ShapeColumn *column = &target->shape->columns[i];

		if (column->is_key)
			value_encode_text(column->binary_type, remote_text(rows, row, target->columns[i].name),
							  out);
		else
			bytes_put32(out, VALUE_ABSENT);
	}
	bytes_end_sized(out, start);
	return out->data;
}

static RemoteRows *
find_blockers(const Repair *repair, const char *index)
{
	Target *target = repair->target;
	const Change *change = &repair->change;
	StringInfo present = makeStringInfo();
	Bitmapset *absent = command_absent_columns(target, change->new_row);
	RemoteRows *description;
	Statement *statement;

	appendStringInfoChar(present, '{');
	for (int i = 0; i < target->shape->ncolumns; i++)
		if (!bms_is_member(i, absent))
			value_append_json(present, target->shape->columns[i].name, InvalidOid, NULL);
	appendStringInfoChar(present, '}');
	description =
		pipeline_query(repair->destination->remote, describe_index,
					   (Arguments){PARAMETERS(target->article->target, index, present->data)});
	if (remote_text(description, 0, "collision") == NULL)
		return NULL;
	statement = statement_find_blockers(target, absent, remote_text(description, 0, "candidate"),
										remote_text(description, 0, "collision"));
	return command_query(repair->destination,
						 command_for_row(statement, change_key_row(change), change->new_row));
}

/*
 * Other rows hold a value that must be unique.  Those that the publisher has too get its version,
 * and the rest go.  If that does not help, the constraint is one that the publisher lacks.
 */
static void
clear_index(Repair *repair, RemoteFailure *failure)
{
	Node *name = failure->constraint ? (Node *) makeString(failure->constraint) : NULL;
	RemoteRows *blockers = NULL;

	if (name != NULL && !list_member(repair->cleared_indexes, name))
		blockers = find_blockers(repair, failure->constraint);
	if (blockers == NULL || remote_count(blockers) == 0)
		report_failure(repair, failure);
	repair->cleared_indexes = lappend(repair->cleared_indexes, name);

	for (int i = 0; i < remote_count(blockers); i++)
	{
		Row key_row = key_row_of(repair->target, blockers, i);
		Row current = source_fetch_row(repair->target->shape, key_row);

		declare_conflict(repair, "unique_violation", failure->message, key_row,
						 remote_row_to_json(blockers, i));
		make_change(repair, current ? OPERATION_UPDATE : OPERATION_DELETE, key_row, current);
	}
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

	/* A key that only changes its spelling, as from 1.0 to 1.00, finds the row itself. */
	if (occupant != NULL && change->old_row != NULL &&
		strcmp(occupant, find_row(repair, change->old_row)) == 0)
		occupant = NULL;
	if (occupant == NULL)
	{
		clear_index(repair, failure);
		return;
	}
	declare_conflict(repair, "insert_exists", "a row with that key exists", change->new_row,
					 occupant);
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

	for (int repairs = 0; failure != NULL; repairs++)
	{
		bool is_collision = failure->sqlerrcode == ERRCODE_UNIQUE_VIOLATION ||
							failure->sqlerrcode == ERRCODE_EXCLUSION_VIOLATION;

		if (repairs == MOST_REPAIRS)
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
