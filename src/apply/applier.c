/*
 * applier.c
 *	  Delivers the queue to one subscriber, exactly once.
 *
 * A batch of whole transactions becomes one transaction on the subscriber, and so do all the parts
 * of a staged one.  Each begins by moving the subscriber's position row, so the position commits
 * with the changes, and whoever locks that row holds delivery at a transaction's end.
 *
 * While the subscriber works on one batch, the next is read and folded.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "apply/applier.h"
#include "apply/backup.h"
#include "apply/commit.h"
#include "apply/exchange.h"
#include "apply/foresight.h"
#include "apply/meter.h"
#include "apply/migration.h"
#include "apply/position.h"
#include "apply/repair.h"
#include "apply/retry.h"
#include "apply/share.h"
#include "apply/sources.h"
#include "apply/streams.h"
#include "apply/triage.h"
#include "queue/reader.h"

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

/* Applies changes of one transaction in the open one, and waits for the outcome. */
void
applier_apply(Applier *applier, const Change *changes, int count, const Position *transaction)
{
	commit_note_unchecked(applier, changes, count);
	if (count > 0 && command_try_all(applier->destination, fold_changes(changes, count)) != NULL)
		retry_changes(applier, changes, count, transaction);
	retry_forget_detours(applier->destination);
	destination_finish_or_raise(applier->destination);
	meter_count(count);
}

/* Takes back a staged transaction that was applied early, or divided.  Nothing may be in flight. */
static void
take_back(Applier *applier)
{
	if (applier->division != NULL)
	{
		streams_roll_back(applier->destination);
		commit_end_division(applier);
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
		retry_part(applier, batch, failure);
	}
	commit_note_unchecked(applier, batch->changes, batch->nchanges);
	if (batch->is_last_part)
		commit_send(applier, batch_last_position(batch));
	else
		pipeline_run(destination->remote, "RELEASE part", NO_PARAMETERS, NULL);
}

static void
complete_divided(Applier *applier, const Batch *batch)
{
	if (streams_succeed(applier->destination))
	{
		if (batch->is_part)
			commit_note_unchecked(applier, batch->changes, batch->nchanges);
		if (!batch->is_part || batch->is_last_part)
			commit_send(applier, batch_last_position(batch));
	}
	else if (batch->is_part)
		give_up_dividing(applier);
	else
	{
		streams_roll_back(applier->destination);
		commit_end_division(applier);
		retry_batch(applier, batch);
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
	else if (retry_succeed_or_roll_back(applier))
		commit_send(applier, batch_last_position(batch));
	else
		retry_batch(applier, batch);
	retry_forget_detours(applier->destination);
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
		commit_await_all(applier);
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
	if (commit_is_pending(applier) && pipeline_is_long(remote) && !next->is_early &&
		next->division == NULL)
		pipeline_hurry(remote);
	else if (commit_is_pending(applier))
		commit_await_all(applier);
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
										 : batch_fold(batch, 0, batch->ntransactions);
	catalog_end(began);
}

static void
begin_batch(Applier *applier, const Batch *batch)
{
	Destination *destination = applier->destination;

	/* Other streams' rows will commit before anything that this transaction says of them. */
	if (batch->division != NULL)
		sources_follow(destination);
	meter_begin(batch->is_early ? InvalidXLogRecPtr : batch_last_position(batch)->lsn,
				batch->is_part ? applier->reader.manifest.stream : 0);
	commit_begin(applier, batch->is_early ? &destination->position : batch_last_position(batch));
	if (batch->division == NULL)
		return;
	applier->division = batch->division;
	MemoryContextSetParent(batch->division->context, destination->context);
	streams_begin(destination);
}

/* Conflicts come in runs, and a batch that fails costs as much as one that does not. */
static void
send_undivided(Applier *applier, const Batch *batch)
{
	Destination *destination = applier->destination;

	if (batch->is_part)
		pipeline_run(destination->remote, "SAVEPOINT part", NO_PARAMETERS, NULL);
	applier->expects_conflicts = applier->expects_conflicts && !batch->is_early &&
								 triage_is_possible(destination, batch) &&
								 triage_apply(destination, batch);
	if (!applier->expects_conflicts)
		command_send_all(destination, batch->commands);
	pipeline_dispatch(destination->remote);
}

static void
send_batch(Applier *applier, Batch *batch)
{
	Destination *destination = applier->destination;

	if (!continues_transaction(batch))
		begin_batch(applier, batch);
	else if (applier->began_early && !batch->is_early)
		position_move(destination, &destination->position, batch_last_position(batch));
	applier->began_early = batch->is_early;
	if (batch->division != NULL)
		streams_send(destination, batch->shares);
	else
		send_undivided(applier, batch);
	commit_confirm(applier);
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
