/*
 * retry.c
 *	  Gets changes through that have failed together.
 *
 * They are tried in ever shorter runs, first of transactions and then of changes, until the one
 * change that cannot be applied is found.  That is repaired or reported.  Runs grow again after
 * each success, so one conflict does not slow down a whole backlog.
 */
#include "postgres.h"

#include "apply/retry.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "apply/commit.h"
#include "apply/exchange.h"
#include "apply/repair.h"
#include "apply/triage.h"

#define STRIDE_SHRINK_FACTOR 4
#define STRIDE_GROWTH_FACTOR 2

/* Whoever decodes the subscriber's WAL, or writes there beside us, could tell it from an update. */
static bool
is_replacing_seen(Destination *destination, const Target *target)
{
	return target->extra_columns != NIL ||
		   remote_count(
			   pipeline_query(destination->remote,
							  "SELECT FROM pg_replication_slots WHERE database = current_database()"
							  " UNION ALL SELECT FROM pg_constraint WHERE confrelid = $1",
							  (Arguments){PARAMETERS(integer_to_text(target->remote_relid))})) > 0;
}

/*
 * Where updates collide, unique values are likely to be changing hands.  Until
 * retry_forget_detours(), the table's rows are then deleted and inserted anew, which gets past that
 * in one statement, or else are not folded.  The failure must be due to the rows, and have been
 * rolled back.
 */
static void
choose_detour(Destination *destination, const RemoteFailure *failure)
{
	const Statement *statement;
	MemoryContext caller;

	if (failure->sqlerrcode != ERRCODE_UNIQUE_VIOLATION || exchange_delivers(destination))
		return;
	statement = ((const Command *) failure->tag)->statement;
	if (statement == NULL ||
		(statement->form.kind != STATEMENT_UPDATE && statement->form.kind != STATEMENT_REPLACE))
		return;
	if (statement->target->detour != DETOUR_NONE)
	{
		statement->target->detour = DETOUR_IN_ORDER;
		return;
	}
	statement->target->detour =
		command_count(failure->tag) == 1 || is_replacing_seen(destination, statement->target)
			? DETOUR_IN_ORDER
			: DETOUR_REPLACE;
	caller = MemoryContextSwitchTo(destination->context);
	destination->detoured_targets = lappend(destination->detoured_targets, statement->target);
	MemoryContextSwitchTo(caller);
}

void
retry_forget_detours(Destination *destination)
{
	ListCell *cell;

	foreach(cell, destination->detoured_targets)
		((Target *) lfirst(cell))->detour = DETOUR_NONE;
	list_free(destination->detoured_targets);
	destination->detoured_targets = NIL;
}

static MemoryContext
create_attempt_context(void)
{
	return AllocSetContextCreate(CurrentMemoryContext, "attempt", ALLOCSET_DEFAULT_SIZES);
}

static int
next_stride(int length, bool succeeded)
{
	return succeeded ? length * STRIDE_GROWTH_FACTOR : Max(length / STRIDE_SHRINK_FACTOR, 1);
}

/* Applies changes of one transaction, which have failed together, in the open transaction. */
void
retry_changes(Applier *applier, const Change *changes, int count, const Position *transaction)
{
	MemoryContext context = create_attempt_context();
	MemoryContext caller = MemoryContextSwitchTo(context);
	int stride = next_stride(count, false);

	commit_note_unchecked(applier, changes, count);
	for (int done = 0; done < count;)
	{
		int length = Min(stride, count - done);
		bool is_single = length == 1;
		RemoteFailure *failure;

		CHECK_FOR_INTERRUPTS();
		while (done + length < count &&
			   changes[done + length - 1].operation == OPERATION_TRUNCATE &&
			   changes[done + length].operation == OPERATION_TRUNCATE)
			length++;
		failure = command_try_all(applier->destination, fold_changes(changes + done, length));
		if (failure != NULL && is_single && exchange_delivers(applier->destination))
			exchange_insist(applier->destination, changes + done, length, transaction);
		else if (failure != NULL && is_single)
			repair_change(applier->destination, changes[done], transaction, failure);
		else if (failure != NULL)
			choose_detour(applier->destination, failure);
		stride = next_stride(Min(stride, length), failure == NULL);
		if (failure == NULL || is_single)
			done += length;
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* Waits for what is in flight.  If that has failed, rolls it back and returns false. */
bool
retry_succeed_or_roll_back(Applier *applier)
{
	RemoteFailure *failure = pipeline_finish(applier->destination->remote);

	if (failure == NULL)
		return true;
	destination_raise_unless_in_data(applier->destination, failure);
	destination_roll_back(applier->destination, NULL);
	choose_detour(applier->destination, failure);
	return false;
}

/* Applies transactions that have failed together.  All before one that cannot be are committed. */
static void
apply_transactions_apart(Applier *applier, const Batch *batch)
{
	MemoryContext context = create_attempt_context();
	MemoryContext caller = MemoryContextSwitchTo(context);
	int stride = next_stride(batch->ntransactions, false);

	for (int done = 0; done < batch->ntransactions;)
	{
		int length = Min(stride, batch->ntransactions - done);
		const BatchTransaction *last = &batch->transactions[done + length - 1];
		bool succeeded = false;

		CHECK_FOR_INTERRUPTS();
		if (length < batch->ntransactions)
		{
			commit_begin(applier, &last->position);
			command_send_all(applier->destination, batch_fold(batch, done, length));
			succeeded = retry_succeed_or_roll_back(applier);
		}
		if (succeeded)
			commit_now(applier, &last->position);
		else if (length == 1)
		{
			commit_begin(applier, &last->position);
			retry_changes(applier, batch->changes + last->first_change,
						  batch_end_of(batch, done) - last->first_change, &last->position);
			commit_now(applier, &last->position);
		}
		stride = next_stride(length, succeeded);
		if (succeeded || length == 1)
			done += length;
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* Applies whole transactions that have failed together, and been rolled back. */
void
retry_batch(Applier *applier, const Batch *batch)
{
	Destination *destination = applier->destination;

	if (triage_is_possible(destination, batch))
	{
		commit_begin(applier, batch_last_position(batch));
		applier->expects_conflicts = triage_apply(destination, batch);
		if (applier->expects_conflicts)
		{
			commit_now(applier, batch_last_position(batch));
			return;
		}
		destination_roll_back(destination, NULL);
	}
	apply_transactions_apart(applier, batch);
}

/* The same for a part of a transaction, which has been rolled back to where the part began. */
void
retry_part(Applier *applier, const Batch *batch, const RemoteFailure *failure)
{
	Destination *destination = applier->destination;

	choose_detour(destination, failure);
	applier->expects_conflicts =
		triage_is_possible(destination, batch) && triage_apply(destination, batch);
	if (!applier->expects_conflicts)
		retry_changes(applier, batch->changes, batch->nchanges, batch_last_position(batch));
}
