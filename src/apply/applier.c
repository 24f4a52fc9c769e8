/*
 * applier.c
 *	  Delivers the queue to one subscriber, exactly once.
 *
 * A batch of whole transactions becomes one transaction on the subscriber, and so do all the parts
 * of a staged one.  Each begins by moving the subscriber's position row, so the position commits
 * with the changes, and whoever locks that row holds delivery at a transaction's end.
 *
 * While the subscriber works on one batch, the next is read and folded.  If a batch fails, it is
 * rolled back and tried in ever shorter runs, first of transactions and then of changes, until the
 * one change that cannot be applied is found.  That is repaired or reported.  Runs grow again after
 * each success, so one conflict does not slow down a whole backlog.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "apply/applier.h"
#include "apply/backup.h"
#include "apply/foresight.h"
#include "apply/meter.h"
#include "apply/migration.h"
#include "apply/position.h"
#include "apply/repair.h"
#include "apply/share.h"
#include "apply/sources.h"
#include "apply/streams.h"
#include "apply/triage.h"
#include "conflict/exchange.h"
#include "queue/reader.h"

#define STRIDE_SHRINK_FACTOR 4
#define STRIDE_GROWTH_FACTOR 2

/* A smaller batch is not worth the round trips of several streams. */
#define SMALLEST_DIVIDED_SIZE ((int64) 128 * 1024)

Applier *
applier_create(Destination *destination)
{
	Applier *applier = MemoryContextAllocZero(destination->context, sizeof(Applier));

	exchange_begin_delivery(destination);
	share_load_all(destination);
	applier->destination = destination;
	applier->reader.destination = destination;
	applier->reader.lsn = destination->position.lsn;
	applier->reader.staged_context =
		AllocSetContextCreate(destination->context, "manifest", ALLOCSET_SMALL_SIZES);
	return applier;
}

static bool
is_committing(const Applier *applier)
{
	return !XLogRecPtrIsInvalid(applier->committing.lsn);
}

void
applier_begin(Applier *applier, const Position *end)
{
	Destination *destination = applier->destination;

	destination_begin(destination);
	position_move(destination,
				  is_committing(applier) ? &applier->committing : &destination->position, end);
}

/* Deferrable keys hold again at the end of a transaction. */
void
applier_check_keys(Applier *applier, const Position *transaction)
{
	Destination *destination = applier->destination;

	for (int repairs = 0; applier->unchecked != NIL; repairs++)
	{
		RemoteFailure *failure =
			command_try_all(destination, fold_table_checks(applier->unchecked));

		if (failure == NULL)
			break;
		if (repairs == MOST_REPAIRS)
			remote_raise(failure, "remove duplicates under a deferrable key");
		repair_duplicates(destination, transaction, failure);
	}
	list_free(applier->unchecked);
	applier->unchecked = NIL;
}

/* A repair may have borrowed values that are newer than the transaction. */
static void
await_backup_of_loans(const Destination *destination)
{
	ListCell *cell;

	foreach(cell, destination->lent_routes)
		backup_await(destination->subscription, ((Route *) lfirst(cell))->loan_until);
}

static void
end_division(Applier *applier)
{
	MemoryContextDelete(applier->division->context);
	applier->division = NULL;
}

static void
commit_shares(Applier *applier, const Position *end)
{
	Destination *destination = applier->destination;

	if (applier->division != NULL)
	{
		destination_finish_or_raise(destination);
		sources_follow(destination);
		streams_commit(destination, applier->division, end->lsn);
		end_division(applier);
	}
	else if (!XLogRecPtrIsInvalid(destination->shares_end) && end->lsn >= destination->shares_end)
	{
		share_forget_all(destination);
		destination->shares_end = InvalidXLogRecPtr;
	}
}

static void
send_commit(Applier *applier, const Position *end)
{
	applier_check_keys(applier, end);
	exchange_finish(applier->destination);
	await_backup_of_loans(applier->destination);
	commit_shares(applier, end);
	destination_send_commit(applier->destination);
	applier->committing = *end;
}

/* Reads the answer to a commit, if one is due.  What was sent after it must have been dispatched.
 */
static void
confirm_commit(Applier *applier)
{
	Destination *destination = applier->destination;
	RemoteFailure *failure;

	if (!is_committing(applier))
		return;
	failure = pipeline_await_first(destination->remote, &destination->commit);
	if (failure != NULL)
		remote_raise(failure, "commit");
	destination->position = applier->committing;
	applier->committing = (Position){0};
}

static void
await_all(Applier *applier)
{
	pipeline_dispatch(applier->destination->remote);
	confirm_commit(applier);
	pipeline_finish_or_raise(applier->destination->remote, NULL);
}

void
applier_commit(Applier *applier, const Position *end)
{
	send_commit(applier, end);
	await_all(applier);
}

static void
note_unchecked(Applier *applier, const Change *changes, int count)
{
	MemoryContext caller = MemoryContextSwitchTo(applier->destination->context);

	for (int i = 0; i < count; i++)
		if (changes[i].target->deferrable_keys != NIL && changes[i].new_row != NULL)
			applier->unchecked = list_append_unique_ptr(applier->unchecked, changes[i].target);
	MemoryContextSwitchTo(caller);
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
static void
apply_changes_apart(Applier *applier, const Change *changes, int count, const Position *transaction)
{
	MemoryContext context = create_attempt_context();
	MemoryContext caller = MemoryContextSwitchTo(context);
	int stride = next_stride(count, false);

	note_unchecked(applier, changes, count);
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
			fold_note_failure(applier->destination, failure);
		stride = next_stride(Min(stride, length), failure == NULL);
		if (failure == NULL || is_single)
			done += length;
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* Applies changes of one transaction in the open one, and waits for the outcome. */
void
applier_apply(Applier *applier, const Change *changes, int count, const Position *transaction)
{
	note_unchecked(applier, changes, count);
	if (count > 0 && command_try_all(applier->destination, fold_changes(changes, count)) != NULL)
		apply_changes_apart(applier, changes, count, transaction);
	fold_forget_failures(applier->destination);
	destination_finish_or_raise(applier->destination);
	meter_count(count);
}

static List *
fold_transactions(const Batch *batch, int first, int count)
{
	int first_change = batch->transactions[first].first_change;
	List *commands = fold_changes(batch->changes + first_change,
								  batch_end_of(batch, first + count - 1) - first_change);

	return list_concat(commands, fold_duplicate_checks(commands));
}

/* Waits for what is in flight.  If that has failed, rolls it back and returns false. */
static bool
succeed_or_roll_back(Applier *applier)
{
	RemoteFailure *failure = pipeline_finish(applier->destination->remote);

	if (failure == NULL)
		return true;
	destination_raise_unless_in_data(applier->destination, failure);
	destination_roll_back(applier->destination, NULL);
	fold_note_failure(applier->destination, failure);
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
			applier_begin(applier, &last->position);
			command_send_all(applier->destination, fold_transactions(batch, done, length));
			succeeded = succeed_or_roll_back(applier);
		}
		if (succeeded)
			applier_commit(applier, &last->position);
		else if (length == 1)
		{
			applier_begin(applier, &last->position);
			apply_changes_apart(applier, batch->changes + last->first_change,
								batch_end_of(batch, done) - last->first_change, &last->position);
			applier_commit(applier, &last->position);
		}
		stride = next_stride(length, succeeded);
		if (succeeded || length == 1)
			done += length;
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

static const Position *
end_of(const Batch *batch)
{
	return &batch->transactions[batch->ntransactions - 1].position;
}

/* Applies whole transactions that have failed together, and been rolled back. */
static void
recover_batch(Applier *applier, const Batch *batch)
{
	Destination *destination = applier->destination;

	if (triage_is_possible(destination, batch))
	{
		applier_begin(applier, end_of(batch));
		if (triage_apply(destination, batch))
		{
			applier_commit(applier, end_of(batch));
			return;
		}
		destination_roll_back(destination, NULL);
	}
	apply_transactions_apart(applier, batch);
}

/* Takes back a staged transaction that was applied early, or divided.  Nothing may be in flight. */
static void
take_back(Applier *applier)
{
	if (applier->division != NULL)
	{
		streams_roll_back(applier->destination);
		end_division(applier);
	}
	else if (applier->began_early)
		destination_roll_back(applier->destination, NULL);
	destination_finish_or_raise(applier->destination);
	applier->began_early = false;
	list_free(applier->unchecked);
	applier->unchecked = NIL;
	batch_rewind(&applier->reader);
	meter_begin(InvalidXLogRecPtr, 0);
}

static void
give_up_dividing(Applier *applier)
{
	applier->undivided = applier->reader.manifest.stream;
	take_back(applier);
}

static void
complete_part(Applier *applier, const Batch *batch)
{
	Destination *destination = applier->destination;
	RemoteFailure *failure = pipeline_finish(destination->remote);

	if (failure != NULL)
	{
		destination_raise_unless_in_data(destination, failure);

		/* It may only be that another transaction comes first. */
		if (batch->is_early)
		{
			take_back(applier);
			return;
		}
		destination_roll_back(destination, "part");
		fold_note_failure(destination, failure);
		if (!triage_is_possible(destination, batch) || !triage_apply(destination, batch))
			apply_changes_apart(applier, batch->changes, batch->nchanges, end_of(batch));
	}
	note_unchecked(applier, batch->changes, batch->nchanges);
	if (batch->is_last_part)
		send_commit(applier, end_of(batch));
	else
		pipeline_run(destination->remote, "RELEASE part", NO_PARAMETERS, NULL);
}

static void
complete_divided(Applier *applier, const Batch *batch)
{
	if (streams_succeed(applier->destination))
	{
		note_unchecked(applier, batch->changes, batch->is_part ? batch->nchanges : 0);
		if (!batch->is_part || batch->is_last_part)
			send_commit(applier, end_of(batch));
	}
	else if (batch->is_part)
		give_up_dividing(applier);
	else
	{
		streams_roll_back(applier->destination);
		end_division(applier);
		recover_batch(applier, batch);
	}
}

/* Waits for the batch in flight, but not for the statement that ends it. */
static void
complete_batch(Applier *applier)
{
	Batch *batch = applier->in_flight;
	MemoryContext caller;

	if (batch == NULL)
		return;
	caller = MemoryContextSwitchTo(batch->context);
	if (batch->division != NULL)
		complete_divided(applier, batch);
	else if (batch->is_part)
		complete_part(applier, batch);
	else if (succeed_or_roll_back(applier))
		send_commit(applier, end_of(batch));
	else
		recover_batch(applier, batch);
	fold_forget_failures(applier->destination);
	meter_count(batch->nchanges);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(batch->context);
	applier->in_flight = NULL;
}

/* Waits for the batch in flight.  Returns whether the subscriber is between transactions. */
bool
applier_settle(Applier *applier)
{
	if (applier->in_flight != NULL)
	{
		complete_batch(applier);
		await_all(applier);
	}
	return batch_is_between_transactions(&applier->reader);
}

/*
 * On a long line, the next batch follows a commit without waiting for its answer.  If the commit
 * fails, so does the next move of the position.
 */
static void
make_way(Applier *applier, const Batch *next)
{
	Remote *remote = applier->destination->remote;

	complete_batch(applier);
	if (is_committing(applier) && pipeline_is_long(remote) && !next->is_early &&
		next->division == NULL)
		pipeline_hurry(remote);
	else if (is_committing(applier))
		await_all(applier);
}

static bool
continues_transaction(const Batch *batch)
{
	return batch->is_part && !batch->is_first_part;
}

/* The subscriber has room for the shares of one division. */
static bool
is_worth_dividing(const Applier *applier, const Batch *batch)
{
	return applier->uses_streams && !applier->destination->is_holding &&
		   XLogRecPtrIsInvalid(applier->destination->shares_end) &&
		   (batch->is_part ? applier->reader.manifest.stream != applier->undivided
						   : batch->size >= SMALLEST_DIVIDED_SIZE && batch->nchanges > 1);
}

static void
divide(const Applier *applier, Batch *batch)
{
	Division *division = NULL;

	if (continues_transaction(batch))
		division = applier->division;
	else if (is_worth_dividing(applier, batch))
		division = division_create(applier->destination->subscription->streams);
	if (division != NULL)
		batch->shares = division_fold(division, batch->changes, batch->nchanges);
	if (batch->shares == NIL)
		return;
	batch->division = division;
	if (!batch->is_part)
		linitial(batch->shares) =
			list_concat(linitial(batch->shares), fold_duplicate_checks(linitial(batch->shares)));
}

static void
fold_batch(const Applier *applier, Batch *batch)
{
	bool began = catalog_begin();

	divide(applier, batch);
	if (batch->division == NULL)
		batch->commands = batch->is_part ? fold_changes(batch->changes, batch->nchanges)
										 : fold_transactions(batch, 0, batch->ntransactions);
	catalog_end(began);
}

static void
begin_batch(Applier *applier, const Batch *batch)
{
	Destination *destination = applier->destination;

	/* Other streams' rows will commit before anything that this transaction says of them. */
	if (batch->division != NULL)
		sources_follow(destination);
	meter_begin(batch->is_early ? InvalidXLogRecPtr : end_of(batch)->lsn,
				batch->is_part ? applier->reader.manifest.stream : 0);
	applier_begin(applier, batch->is_early ? &destination->position : end_of(batch));
	if (batch->division == NULL)
		return;
	applier->division = batch->division;
	MemoryContextSetParent(batch->division->context, destination->context);
	streams_begin(destination);
}

static void
send_batch(Applier *applier, Batch *batch)
{
	Destination *destination = applier->destination;

	if (!continues_transaction(batch))
		begin_batch(applier, batch);
	else if (applier->began_early && !batch->is_early)
		position_move(destination, &destination->position, end_of(batch));
	applier->began_early = batch->is_early;
	if (batch->division != NULL)
		streams_send(destination, batch->shares);
	else
	{
		if (batch->is_part)
			pipeline_run(destination->remote, "SAVEPOINT part", NO_PARAMETERS, NULL);
		command_send_all(destination, batch->commands);
		pipeline_dispatch(destination->remote);
	}
	confirm_commit(applier);
	applier->in_flight = batch;
}

/* The shapes belong to the batch, which may be the one that has to be settled first. */
static void
resolve_shapes(Applier *applier, const List *shapes, XLogRecPtr lsn)
{
	StringInfoData copies;
	ListCell *cell;
	Bytes rest;

	initStringInfo(&copies);
	foreach(cell, shapes)
		bytes_put_sized(&copies, ((Bytes *) lfirst(cell))->data, ((Bytes *) lfirst(cell))->size);
	applier_settle(applier);
	if (!exchange_delivers(applier->destination))
		foresight_resolve(applier->destination, applier->reader.lsn);
	repair_note_place(lsn, NULL);
	for (rest = bytes_of(&copies); rest.size > 0;)
		destination_target(applier->destination, bytes_take_sized(&rest));
	repair_note_place(InvalidXLogRecPtr, NULL);
	pfree(copies.data);
}

/* What comes before it is still delivered. */
pg_noreturn static void
report_obstacle(Applier *applier, const Batch *batch)
{
	char *obstacle = batch->obstacle ? pstrdup(batch->obstacle) : NULL;
	XLogRecPtr lsn = batch->blocked_lsn;

	applier_settle(applier);
	repair_note_place(lsn, NULL);
	if (obstacle == NULL)
		queue_report_gap();
	ereport(ERROR, errcode(ERRCODE_HISTORY_LOST), errmsg_internal("%s", obstacle));
}

/*
 * Sends the next batch of the extent, after completing the one before.  Returns
 * false once all has been committed on the subscriber.
 */
bool
applier_step(Applier *applier, const QueueExtent *extent)
{
	MemoryContext caller = CurrentMemoryContext;
	BatchReader *reader = &applier->reader;
	uint64 rewinds = reader->rewinds;
	Batch *batch;
	XLogRecPtr record_lsn;
	bool is_empty;

	/* A round of join filters has read the tables as of the extent's end, and cannot stop short. */
	if (applier->destination->joins != NULL)
		backup_await(applier->destination->subscription, extent->head);
	if (applier->in_flight == NULL && batch_is_between_transactions(reader))
		sources_follow(applier->destination);
	if (exchange_is_held(applier, extent))
		return false;
	if (!batch_follow_early(reader, extent))
	{
		applier_settle(applier);
		take_back(applier);
		return true;
	}
	batch = batch_read(reader, extent);
	if (batch == NULL)
	{
		applier_settle(applier);
		return reader->rewinds != rewinds;
	}
	is_empty = batch->ntransactions == 0;
	if (!is_empty)
	{
		MemoryContextSwitchTo(batch->context);
		fold_batch(applier, batch);
		make_way(applier, batch);
		if (applier->division != NULL && batch->division == NULL)
			give_up_dividing(applier);
		MemoryContextSwitchTo(caller);
	}
	/* What may stop the subscription waits for its turn, and its LSN. */
	if (reader->is_early &&
		(batch->obstacle != NULL || batch->new_shapes != NIL || batch->ends_at_record))
	{
		applier_settle(applier);
		take_back(applier);
	}
	if (reader->rewinds != rewinds)
	{
		MemoryContextDelete(batch->context);
		return true;
	}
	if (!is_empty)
	{
		MemoryContextSwitchTo(batch->context);
		send_batch(applier, batch);
		MemoryContextSwitchTo(caller);
	}
	if (batch->ends_at_gap || batch->obstacle != NULL)
		report_obstacle(applier, batch);
	record_lsn = batch->ends_at_record ? batch->blocked_lsn : InvalidXLogRecPtr;
	if (batch->new_shapes != NIL)
		resolve_shapes(applier, batch->new_shapes, batch->blocked_lsn);
	if (is_empty)
		MemoryContextDelete(batch->context);

	/* A divided transaction can still be taken back, so nothing is read past it. */
	if (applier->in_flight != NULL && applier->in_flight->is_last_part && applier->division != NULL)
		applier_settle(applier);
	if (!XLogRecPtrIsInvalid(record_lsn))
	{
		applier_settle(applier);
		migration_apply(applier, record_lsn);
	}
	return true;
}
