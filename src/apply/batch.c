/*
 * batch.c
 *	  Takes as much from the queue as goes to the subscriber at once.
 *
 * A batch is whatever is waiting, up to a size: one transaction when all is quiet, tens of
 * thousands in a backlog.  It ends before a transaction with DDL, whose later rows cannot be
 * read until that has run.
 *
 * When capture is behind, a large transaction has committed long before its commit is decoded.  If
 * nothing else is waiting, its pieces are applied early, as they are queued.  That is a bet that it
 * is the next to commit and has undone no savepoint; if the bet is lost, all is rolled back.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "apply/admit.h"
#include "apply/backup.h"
#include "apply/batch.h"
#include "apply/share.h"
#include "queue/reader.h"
#include "queue/scan.h"
#include "task.h"

#define BATCH_SIZE (8 * 1024 * 1024)
#define BATCH_CHANGES 200000

/* A large transaction has little to fold, so its parts can be smaller. */
#define PART_SIZE (3 * 1024 * 1024)

/* Another writer goes over a batch several times, which is quick while it stays in the cache. */
#define EXCHANGED_SIZE ((int64) 2 * 1024 * 1024)

#define STRETCH_STEP_US 8000
#define LARGEST_SIZE ((int64) 16 * 1024 * 1024)

/* A frame whose shapes have been looked up. */
typedef struct RoutedFrame
{
	Frame frame;
	Destination *destination;
	Route **routes;	  /* NULL where the subscriber does not take the table */
	Target **targets; /* NULL where it has not been resolved yet */
} RoutedFrame;

typedef struct BatchBuilder
{
	Batch *batch;
	StringInfoData changes;
	StringInfoData transactions;
	TimestampTz now;
	bool is_wanted; /* the subscriber takes a table of the current transaction */
} BatchBuilder;

static void
expect_rows(const RoutedFrame *routed, Bytes changes)
{
	FrameChange change;

	while (frame_next_change(&routed->frame, &changes, &change))
	{
		const Target *target = routed->routes[change.shape] ? routed->targets[change.shape] : NULL;
		Verdicts *verdicts = target ? filter_verdicts(target->filter) : NULL;
		Row rows[] = {change.old_row, change.new_row};

		for (size_t i = 0; verdicts != NULL && i < lengthof(rows); i++)
			if (rows[i] != NULL && row_check(rows[i], target->source->ncolumns))
				verdicts_expect(verdicts, rows[i]);
	}
}

/* Lets a remote publisher judge all of a frame's rows in one round trip. */
static void
expect_frame(const RoutedFrame *routed, bool is_piece)
{
	Frame frame = routed->frame;
	FrameTransaction transaction;
	bool asks = false;

	for (int i = 0; i < frame.nshapes; i++)
		asks |= routed->targets[i] != NULL && filter_verdicts(routed->targets[i]->filter) != NULL;
	if (asks && is_piece)
		expect_rows(routed, frame.records);
	while (asks && !is_piece && frame_next_transaction(&frame, &transaction))
		if (!transaction.staged)
			expect_rows(routed, transaction.body);
}

static void
route_frame(Destination *destination, RoutedFrame *routed)
{
	const Frame *frame = &routed->frame;

	routed->destination = destination;
	routed->routes = palloc0(frame->nshapes * sizeof(Route *));
	routed->targets = palloc0(frame->nshapes * sizeof(Target *));
	for (int i = 0; i < frame->nshapes; i++)
		routed->routes[i] = admit_shape(destination, frame->shapes[i], &routed->targets[i]);
}

/* Transactions with records are left to migration.c. */
static bool
stops_at_record(Batch *batch, const RoutedFrame *routed, int shape, const Position *transaction)
{
	if (!admit_record(routed->destination, routed->frame.shapes[shape], transaction->lsn))
		return false;
	batch->ends_at_record = true;
	batch->new_shapes = NIL;
	batch->blocked_lsn = transaction->lsn;
	return true;
}

static void
add_change(BatchBuilder *builder, const RoutedFrame *routed, FrameChange *source,
		   const Position *transaction)
{
	Batch *batch = builder->batch;
	Route *route = routed->routes[source->shape];
	Change change = {routed->targets[source->shape]};

	if (batch->ends_at_record || batch->obstacle != NULL ||
		(route == NULL && stops_at_record(batch, routed, source->shape, transaction)) ||
		!admit_transaction(routed->destination, route, transaction))
		return;
	builder->is_wanted = true;
	if (unlikely(change.target == NULL))
	{
		Bytes *shape = &routed->frame.shapes[source->shape];

		if (batch->new_shapes == NIL || llast(batch->new_shapes) != shape)
			batch->new_shapes = lappend(batch->new_shapes, shape);
		batch->blocked_lsn = transaction->lsn;
		return;
	}

	frame_inherit_stamp(source, transaction);
	batch->obstacle = admit_obstacle(change.target, source->operation);
	if (unlikely(batch->obstacle != NULL))
		batch->blocked_lsn = transaction->lsn;
	else if (admit_change(routed->destination, route, source, transaction->lsn, &change) &&
			 (likely(XLogRecPtrIsInvalid(routed->destination->shares_end)) ||
			  !share_is_applied(routed->destination, &change, transaction->lsn)))
	{
		bytes_put(&builder->changes, &change, sizeof(change));
		batch->nchanges++;
	}
}

static bool
is_blocked(const Batch *batch)
{
	return batch->new_shapes != NIL || batch->obstacle != NULL || batch->ends_at_record;
}

/* Forgets the changes from this one on. */
static void
cut_back(BatchBuilder *builder, int nchanges)
{
	builder->batch->nchanges = nchanges;
	builder->changes.len = nchanges * (int) sizeof(Change);
}

static void
add_transaction(BatchBuilder *builder, const Position *position, int first_change)
{
	BatchTransaction transaction = {*position, first_change};

	bytes_put(&builder->transactions, &transaction, sizeof(transaction));
	builder->batch->ntransactions++;
}

/* The subscriber is idle for a round trip after each batch, so on a long line they are larger. */
static int64
size_limit(const BatchReader *reader, int64 size)
{
	int64 steps = remote_round_trip(reader->destination->remote) / STRETCH_STEP_US;

	if (reader->destination->exchange != NULL)
		size = Min(size, EXCHANGED_SIZE);
	return task_share(Min(size * (1 + steps), LARGEST_SIZE));
}

static bool
is_full(const BatchReader *reader, const BatchBuilder *builder)
{
	return builder->batch->size >= size_limit(reader, BATCH_SIZE) ||
		   builder->batch->nchanges >= BATCH_CHANGES;
}

/* Returns false, having added nothing, if something in the piece blocks the batch. */
static bool
read_piece(BatchReader *reader, BatchBuilder *builder)
{
	int first_change = builder->batch->nchanges;
	uint64 ordinal = reader->ordinal;
	RoutedFrame routed;
	FrameChange change;

	queue_read_piece(reader->manifest.stream, reader->next_piece, &routed.frame);
	route_frame(reader->destination, &routed);
	expect_frame(&routed, true);
	builder->batch->size += routed.frame.records.size;
	while (frame_next_change(&routed.frame, &routed.frame.records, &change))
		if (!frame_is_undone(&reader->manifest, ordinal++))
			add_change(builder, &routed, &change, &reader->staged);
	if (is_blocked(builder->batch))
	{
		cut_back(builder, first_change);
		return false;
	}
	reader->ordinal = ordinal;
	reader->next_piece++;
	return true;
}

static void
read_part(BatchReader *reader, BatchBuilder *builder)
{
	Batch *batch = builder->batch;
	int first_piece = reader->next_piece;

	while (reader->next_piece < reader->manifest.pieces &&
		   builder->batch->size < size_limit(reader, PART_SIZE))
		if (!read_piece(reader, builder))
			break;
	if (reader->next_piece == first_piece && (is_blocked(batch) || !reader->owes_last_part))
		return;
	batch->is_part = true;
	batch->is_first_part = first_piece == 0;
	batch->is_last_part = !reader->is_early && reader->next_piece == reader->manifest.pieces;
	batch->is_early = reader->is_early;
	reader->owes_last_part &= !batch->is_last_part;
	add_transaction(builder, &reader->staged, 0);
	if (batch->is_last_part)
		reader->lsn = reader->staged.lsn;
}

/* Says if apply_delay holds a transaction back, and notes until when. */
static bool
is_held(BatchReader *reader, const BatchBuilder *builder, const Position *transaction)
{
	int64 delay = reader->destination->subscription->apply_delay;

	if (delay == 0 || transaction->committed_at + delay <= builder->now)
		return false;
	reader->is_held_by_delay = true;
	reader->held_lsn = transaction->lsn;
	reader->held_until = transaction->committed_at + delay;
	return true;
}

/* Even one that the subscriber takes nothing of would move its position past the backups. */
static bool
awaits_backup(BatchReader *reader, const BatchBuilder *builder, const Position *transaction)
{
	if (likely(backup_holds(reader->destination->subscription, transaction->lsn)))
		return false;
	reader->is_held_by_backup = true;
	reader->held_lsn = transaction->lsn;
	reader->held_until = TimestampTzPlusMilliseconds(builder->now, BACKUP_POLL_MS);
	return true;
}

/* Makes a staged transaction the one to read, unless the subscriber takes nothing of it. */
static bool
begin_staged(BatchReader *reader, Batch *batch, const RoutedFrame *routed,
			 const FrameTransaction *transaction)
{
	MemoryContext caller = MemoryContextSwitchTo(reader->staged_context);
	bool wanted = false;

	MemoryContextReset(reader->staged_context);
	frame_read_manifest(&routed->frame, transaction->body, &reader->manifest);
	MemoryContextSwitchTo(caller);
	for (int i = 0; i < reader->manifest.ncounts; i++)
	{
		int shape = reader->manifest.counts[i].shape;

		wanted |=
			stops_at_record(batch, routed, shape, &transaction->position) ||
			admit_transaction(reader->destination, routed->routes[shape], &transaction->position);
	}
	reader->staged = transaction->position;
	reader->next_piece = wanted && !batch->ends_at_record ? 0 : reader->manifest.pieces;
	reader->ordinal = 0;
	return wanted;
}

/* Returns false if it had to stop before the end of the frame. */
static bool
read_transactions(BatchReader *reader, BatchBuilder *builder, RoutedFrame *routed)
{
	FrameTransaction transaction;
	FrameChange change;

	route_frame(reader->destination, routed);
	expect_frame(routed, false);
	builder->batch->size += routed->frame.records.size;
	while (frame_next_transaction(&routed->frame, &transaction))
	{
		int first_change = builder->batch->nchanges;

		if (transaction.position.lsn <= reader->lsn)
			continue;
		if (awaits_backup(reader, builder, &transaction.position))
			return false;
		builder->is_wanted =
			transaction.staged && begin_staged(reader, builder->batch, routed, &transaction);
		while (!transaction.staged && frame_next_change(&routed->frame, &transaction.body, &change))
			add_change(builder, routed, &change, &transaction.position);
		if ((builder->is_wanted || builder->batch->ends_at_record) &&
			is_held(reader, builder, &transaction.position))
		{
			reader->next_piece = reader->manifest.pieces;
			builder->batch->obstacle = NULL;
			builder->batch->ends_at_record = false;
		}
		if (is_blocked(builder->batch) || reader->held_until != 0 ||
			(transaction.staged && builder->is_wanted))
		{
			cut_back(builder, first_change);
			return false;
		}
		add_transaction(builder, &transaction.position, first_change);
		reader->lsn = transaction.position.lsn;
	}
	return true;
}

static bool
has_part_to_read(const BatchReader *reader)
{
	return reader->next_piece < reader->manifest.pieces || reader->owes_last_part;
}

bool
batch_is_between_transactions(const BatchReader *reader)
{
	return reader->next_piece == 0 || (!reader->is_early && !has_part_to_read(reader));
}

/* Begins or goes on with a transaction that is read early.  Returns false if the bet is lost. */
bool
batch_follow_early(BatchReader *reader, const QueueExtent *extent)
{
	Manifest manifest;

	if (!reader->is_early)
	{
		if (extent->early_stream == 0 || extent->early_stream == reader->abandoned_stream ||
			extent->early_stream == reader->manifest.stream || reader->lsn < extent->head ||
			has_part_to_read(reader) || reader->lsn < reader->destination->shares_end)
			return true;
		reader->is_early = true;
		reader->staged = (Position){.lsn = PG_UINT64_MAX};
		reader->manifest = (Manifest){.stream = extent->early_stream};
		reader->next_piece = 0;
		reader->ordinal = 0;
	}
	if (reader->lsn >= extent->head)
	{
		reader->manifest.pieces = extent->early_pieces;
		return extent->early_stream == reader->manifest.stream;
	}
	if (!scan_find_commit(reader->lsn, reader->manifest.stream, &reader->staged, &manifest) ||
		manifest.nundone > 0)
		return false;
	reader->manifest.pieces = manifest.pieces;
	reader->is_early = false;
	reader->owes_last_part = true;
	return true;
}

/*
 * Goes back to the subscriber's position.  The staged transaction is read anew when its turn comes.
 */
void
batch_rewind(BatchReader *reader)
{
	reader->lsn = reader->destination->position.lsn;
	reader->abandoned_stream = reader->manifest.stream;
	reader->is_early = reader->owes_last_part = false;
	reader->next_piece = reader->manifest.pieces = 0;
	reader->rewinds++;
}

static void
fill(BatchReader *reader, BatchBuilder *builder, XLogRecPtr head)
{
	bool began = catalog_begin();
	RoutedFrame routed;

	while (!has_part_to_read(reader) && reader->lsn < head && !is_full(reader, builder))
	{
		XLogRecPtr before = reader->lsn;

		builder->batch->ends_at_gap = !queue_read_after(before, &routed.frame);
		if (builder->batch->ends_at_gap || !read_transactions(reader, builder, &routed))
			break;
		if (reader->lsn == before)
			bytes_report_damage();
	}
	if (has_part_to_read(reader) && builder->batch->ntransactions == 0)
		read_part(reader, builder);
	catalog_end(began);
}

/*
 * Returns NULL if all of the extent has been read or is not due.  The batch
 * has its own memory context.  It has no transaction if it is blocked at once.
 */
Batch *
batch_read(BatchReader *reader, const QueueExtent *extent)
{
	MemoryContext context;
	MemoryContext caller;
	BatchBuilder builder = {.now = GetCurrentTimestamp()};

	if ((reader->lsn >= extent->head && !has_part_to_read(reader)) ||
		builder.now < reader->held_until)
		return NULL;
	reader->held_until = 0;
	reader->is_held_by_backup = reader->is_held_by_publisher = false;
	context = AllocSetContextCreate(reader->destination->context, "batch", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(context);
	builder.batch = palloc0(sizeof(Batch));
	builder.batch->context = context;
	initStringInfo(&builder.changes);
	initStringInfo(&builder.transactions);
	fill(reader, &builder, extent->head);
	builder.batch->changes = (Change *) builder.changes.data;
	builder.batch->transactions = (BatchTransaction *) builder.transactions.data;
	MemoryContextSwitchTo(caller);
	return builder.batch;
}

/* Returns the commands for some of its whole transactions. */
List *
batch_fold(const Batch *batch, int first, int count)
{
	int first_change = batch->transactions[first].first_change;
	List *commands = fold_changes(batch->changes + first_change,
								  batch_end_of(batch, first + count - 1) - first_change);

	return list_concat(commands, fold_duplicate_checks(commands));
}
