/*
 * mend.c
 *	  Makes the subscriber's table equal to the publisher's, moving only what differs.
 *
 * The comparison only names suspects, since delivery has gone on meanwhile.  Each batch holds
 * delivery, looks at both sides again, and rewrites what still differs, in one transaction that
 * also keeps the rows that it replaces.  A crash or a cancel loses at most that batch.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "apply/blockers.h"
#include "sync/mend.h"
#include "sync/progress.h"

/* A batch can lose a race against someone who writes on the subscriber. */
#define MOST_ATTEMPTS 3

typedef struct MendBatch
{
	Mend *mend;
	Views views;
	Target *target;
	List *mismatches;
} MendBatch;

static Change
change_for(Target *target, const Mismatch *mismatch)
{
	if (mismatch->kind == MISMATCH_EXTRA)
		return (Change){target, mismatch->key_row, NULL, OPERATION_DELETE, true, true};
	return (Change){target,
					NULL,
					mismatch->publisher_row,
					mismatch->kind == MISMATCH_MISSING ? OPERATION_INSERT : OPERATION_UPDATE,
					true,
					true};
}

/* An apply routine takes the subscriber's whole row as the old one. */
static Change
delivered_change(Target *target, const Mismatch *mismatch)
{
	Change change = change_for(target, mismatch);

	change.bypasses_routine = false;
	if (mismatch->subscriber_rows != NULL &&
		target_routine(target, change.operation)->invocation != NULL)
		change.old_row =
			target_read_row(target, mismatch->subscriber_rows, mismatch->subscriber_row, false);
	return change;
}

static List *
commands_for(const MendBatch *batch, MismatchKind kind)
{
	Change *changes = palloc(list_length(batch->mismatches) * sizeof(Change));
	int count = 0;
	ListCell *cell;

	foreach(cell, batch->mismatches)
		if (((Mismatch *) lfirst(cell))->kind == kind)
			changes[count++] = (batch->mend->is_delivery ? delivered_change
														 : change_for)(batch->target, lfirst(cell));
	return fold_changes(changes, count);
}

/* Slower than updates, but rows can swap unique values and identity columns can change. */
static List *
replacing_commands(const MendBatch *batch)
{
	Command *command =
		command_create(statement_for(batch->target, (StatementForm){STATEMENT_REPLACE}));
	ListCell *cell;

	foreach(cell, batch->mismatches)
	{
		const Mismatch *mismatch = lfirst(cell);

		if (mismatch->kind == MISMATCH_DIFFERENT)
			command_add_row(command, (NetRow){0, mismatch->publisher_row, mismatch->publisher_row});
	}
	if (command_count(command) == 0)
		return NIL;
	command_encode(command);
	return list_make1(command);
}

static RemoteFailure *
try_writing(const MendBatch *batch, bool replaces)
{
	List *commands = commands_for(batch, MISMATCH_EXTRA);

	commands = list_concat(commands, replaces ? replacing_commands(batch)
											  : commands_for(batch, MISMATCH_DIFFERENT));
	commands = list_concat(commands, commands_for(batch, MISMATCH_MISSING));
	return command_try_all(batch->views.destination, commands);
}

static bool
is_new_key(HTAB *keys, const Shape *shape, Row row)
{
	uint64 hash = row_hash_key(shape, row);
	bool found;

	hash_search(keys, &hash, HASH_ENTER, &found);
	return !found;
}

/*
 * A row that holds a value which the publisher gives to another differs too, but may be in a later
 * batch or outside the condition.  Adds such rows, and those in their way; says if there were any.
 */
static bool
add_blockers(MendBatch *batch, const char *index)
{
	HASHCTL options = {
		.keysize = sizeof(uint64), .entrysize = sizeof(uint64), .hcxt = CurrentMemoryContext};
	HTAB *keys = hash_create("keys", 256, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	int known = list_length(batch->mismatches);
	ListCell *cell;

	foreach(cell, batch->mismatches)
		is_new_key(keys, batch->target->shape, ((Mismatch *) lfirst(cell))->key_row);
	for (int i = 0; i < list_length(batch->mismatches); i++)
	{
		Change change = change_for(batch->target, list_nth(batch->mismatches, i));
		RemoteRows *rows =
			change.new_row ? blockers_find(batch->views.destination, &change, index) : NULL;
		List *suspects = NIL;

		for (int row = 0; rows != NULL && row < remote_count(rows); row++)
		{
			Suspect *suspect = palloc0(sizeof(Suspect));

			suspect->key_row = target_read_row(batch->target, rows, row, true);
			if (is_new_key(keys, batch->target->shape, suspect->key_row))
				suspects = lappend(suspects, suspect);
		}
		while (suspects != NIL)
			batch->mismatches =
				list_concat(batch->mismatches, mismatch_fetch(batch->mend->comparison, batch->views,
															  &suspects, PG_INT32_MAX));
	}
	return list_length(batch->mismatches) > known;
}

/* Replacing rows would go around an apply routine, and hide its error. */
static RemoteFailure *
write_batch(MendBatch *batch)
{
	bool may_replace = !batch->mend->is_delivery ||
					   target_routine(batch->target, OPERATION_UPDATE)->invocation == NULL;
	RemoteFailure *failure = try_writing(batch, false);

	if (failure != NULL && may_replace)
		failure = try_writing(batch, true);
	while (failure != NULL && failure->constraint != NULL && batch->target->has_unique_key &&
		   add_blockers(batch, failure->constraint))
		failure = try_writing(batch, may_replace);
	return failure;
}

static bool
may_alter_rows(const Target *target)
{
	for (int i = 0; i < target->shape->ncolumns; i++)
		if (target->columns[i].is_generated)
			return true;
	return target->keeps_order;
}

pg_noreturn static void
report_no_progress(const Target *target)
{
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("rows of table %s still differ after they are written on the subscriber",
				   target->name),
			errhint("Look there for a trigger, rule or generated column that changes them."));
}

/* Columns of another type may spell an equal value differently, so they cannot be checked so. */
static void
verify_batch(const MendBatch *batch, const List *suspects)
{
	const Comparison *comparison = batch->mend->comparison;
	List *rest;

	if (batch->mismatches == NIL ||
		(batch->mend->is_delivery && article_has_routines(&batch->target->options)) ||
		!may_alter_rows(batch->target) || batch->target->type_differences[0] != '\0')
		return;
	rest = batch->target->shape->identity == IDENTITY_KEY
			   ? list_copy(suspects)
			   : compare_list_again(comparison, batch->views, suspects);
	while (rest != NIL)
		if (mismatch_fetch(comparison, batch->views, &rest, batch->mend->batch_size) != NIL)
			report_no_progress(batch->target);
}

static void
keep_replaced_rows(const MendBatch *batch)
{
	ListCell *cell;

	foreach(cell, batch->mismatches)
	{
		const Mismatch *mismatch = lfirst(cell);

		batch->mend->counts[mismatch->kind]++;
		if (mismatch->kind != MISMATCH_MISSING && !batch->mend->is_delivery)
		{
			Conflict conflict = mismatch_describe(batch->mend->comparison, mismatch);

			conflict_record_repair(batch->views.destination, &conflict);
		}
	}
}

/* Mends some of the suspects in one transaction.  On success, *left is how many remain. */
static RemoteFailure *
mend_batch(Mend *mend, const List *suspects, int *left)
{
	const Comparison *comparison = mend->comparison;
	MendBatch batch = {mend,
					   {comparison->views.cut, mend->writer},
					   destination_target(mend->writer, comparison->shape)};
	bool has_key = batch.target->shape->identity == IDENTITY_KEY;
	RemoteFailure *failure;
	List *taken;
	List *current;

	if (mend->hold != NULL)
		batch.views.cut = mend->hold(mend->argument, batch.target->shape->relid);
	else
		destination_begin(mend->writer);
	taken = has_key ? list_copy(suspects) : compare_list_again(comparison, batch.views, suspects);
	current = list_copy(taken);
	batch.mismatches = mismatch_fetch(comparison, batch.views, &current, mend->batch_size);
	failure = write_batch(&batch);
	if (failure == NULL)
	{
		verify_batch(&batch, list_copy_tail(taken, list_length(current)));
		keep_replaced_rows(&batch);
		destination_commit(mend->writer);

		/* Without a key, the next listing leaves out those that are done. */
		if (has_key || current == NIL)
			*left = list_length(current);
	}
	else
		destination_roll_back(mend->writer, NULL);

	return failure;
}

static int64
count_rows(const List *suspects)
{
	int64 rows = 0;
	ListCell *cell;

	foreach(cell, suspects)
		rows += 1 + ((Suspect *) lfirst(cell))->copies[SIDE_PUBLISHER] +
				((Suspect *) lfirst(cell))->copies[SIDE_SUBSCRIBER];
	return rows;
}

/* The argument is the Mend. */
void
mend_suspects(List *suspects, void *argument)
{
	Mend *mend = argument;
	const Target *target = mend->comparison->digest.target;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "mend", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	int left = list_length(suspects);
	int64 most_rounds = count_rows(suspects) + MOST_ATTEMPTS;

	for (int failures = 0; left > 0;)
	{
		RemoteFailure *failure = mend_batch(mend, list_truncate(suspects, left), &left);

		if (most_rounds-- == 0)
			report_no_progress(target);
		if (failure != NULL && ++failures == MOST_ATTEMPTS)
			target_raise(target, failure, psprintf("mend table %s", target->name));
		destination_finish_or_raise(mend->writer);
		progress_set_phase("mending rows that differ", target->shape->name);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* The subscriber does not check these for us, and between batches they need not hold. */
void
mend_check_deferrable_keys(const Mend *mend)
{
	Target *target = destination_target(mend->writer, mend->comparison->shape);
	RemoteFailure *failure;

	if (target->deferrable_keys == NIL)
		return;
	destination_begin(mend->writer);
	command_send_all(mend->writer, fold_table_checks(list_make1(target)));
	failure = pipeline_finish(mend->writer->remote);
	if (failure != NULL)
	{
		destination_raise_unless_in_data(mend->writer, failure);
		ereport(
			ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
			errmsg("table %s has duplicates under a deferrable key on the subscriber",
				   target->name),
			errhint(
				"Resync the table without a condition, or drop a key that the publisher lacks."));
	}
	destination_commit(mend->writer);
}

/* The comparison's digests must have been compared. */
void
mend_table(Mend *mend)
{
	Listing *listing = compare_list(mend->comparison);

	/* DDL there would wait for the reader, and the writer for the DDL, unseen by the server. */
	compare_end_reading(mend->comparison->views.destination);
	progress_set_phase("mending rows that differ", mend->comparison->digest.target->shape->name);
	mismatch_visit_suspects(listing, mend->batch_size, mend_suspects, mend);
	if (mend->comparison->differing_buckets != NULL)
		mend_check_deferrable_keys(mend);
}
