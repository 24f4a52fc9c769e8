/*
 * reader.c
 *	  Reading the queue by position.
 *
 * Each row of the main stream names the position before it, so a reader can tell the row that it
 * needs from a later one, and a missing row never goes unnoticed.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "catalog/capture.h"
#include "catalog/query.h"
#include "queue/reader.h"

/* Where the last row was found; the next is nearly always there too. */
static int recent_segment = 0;

static bool
begin_reading(void)
{
	bool began = catalog_begin();

	PushActiveSnapshot(began ? GetTransactionSnapshot() : GetLatestSnapshot());
	return began;
}

static void
end_reading(bool began)
{
	PopActiveSnapshot();
	catalog_end(began);
}

/* Finds the main stream's nearest row on one side of an ordinal, without its frame. */
static bool
find_nearest_row(StrategyNumber side, int64 ordinal, QueueRow *row)
{
	bool began = begin_reading();
	bool found = false;
	QueueRow candidate;

	for (int segment = 0; segment < QUEUE_SEGMENTS; segment++)
	{
		if (store_fetch(segment, MAIN_STREAM, side, ordinal, false, &candidate) &&
			(!found || llabs(candidate.ordinal - ordinal) < llabs(row->ordinal - ordinal)))
		{
			*row = candidate;
			found = true;
		}
	}
	end_reading(began);
	return found;
}

/* Finds the newest row, without its frame.  There is none until capture has begun. */
bool
queue_read_head(QueueRow *row)
{
	return find_nearest_row(BTLessEqualStrategyNumber, PG_INT64_MAX, row);
}

/* Finds the first row that ends after lsn, without its frame, even across a gap. */
bool
queue_read_next_row(XLogRecPtr lsn, QueueRow *row)
{
	return find_nearest_row(BTGreaterEqualStrategyNumber, (int64) lsn + 1, row);
}

/*
 * Finds the row that ends at or holds the given LSN.  If there is none, *has_later says whether
 * rows follow.
 */
static bool
find_covering_row(XLogRecPtr lsn, bool accept_marker, QueueRow *row, bool *has_later)
{
	bool began = begin_reading();
	bool found = false;

	*has_later = false;
	for (int i = 0; i < QUEUE_SEGMENTS && !found; i++)
	{
		int segment = (recent_segment + i) % QUEUE_SEGMENTS;

		if (!store_fetch(segment, MAIN_STREAM, BTGreaterEqualStrategyNumber, (int64) lsn, true,
						 row))
			continue;
		found = row->after < lsn || (accept_marker && row->last.lsn == lsn);
		if (found)
			recent_segment = segment;
		else
			*has_later = true;
	}
	end_reading(began);
	return found;
}

/*
 * Opens the frame that holds the transaction after lsn; it may begin with earlier ones.
 * Returns false at the head, and at a gap.
 */
bool
queue_read_after(XLogRecPtr lsn, Frame *frame)
{
	QueueRow row;
	bool has_later;

	if (find_covering_row(lsn + 1, false, &row, &has_later))
	{
		frame_open(frame, row.frame);
		return true;
	}
	return false;
}

void
queue_report_gap(void)
{
	const char *cause = capture_load_gap();

	ereport(ERROR, errcode(ERRCODE_QUEUE_GAP),
			errmsg("the distribution queue has a gap where the subscriber needs changes"),
			cause ? errdetail_internal("%s", cause)
				  : errdetail("The subscriber is older than the history that the queue keeps."));
}

static bool
find_piece(int64 stream, int piece, bool with_frame, QueueRow *row)
{
	bool began = begin_reading();
	int tried = 0;

	while (tried < QUEUE_SEGMENTS &&
		   !store_fetch(recent_segment, stream, BTEqualStrategyNumber, piece, with_frame, row))
	{
		recent_segment = (recent_segment + 1) % QUEUE_SEGMENTS;
		tried++;
	}
	end_reading(began);
	return tried < QUEUE_SEGMENTS;
}

void
queue_read_piece(int64 stream, int piece, Frame *frame)
{
	QueueRow row;

	if (!find_piece(stream, piece, true, &row))
		queue_report_gap();
	frame_open(frame, row.frame);
}

/* The pieces of a delivered transaction can be trimmed before its commit is. */
bool
queue_has_pieces(const Manifest *manifest)
{
	QueueRow row;

	for (int piece = 0; piece < manifest->pieces; piece++)
		if (!find_piece(manifest->stream, piece, false, &row))
			return false;
	return true;
}

/* Finds the row that ends at lsn. */
bool
queue_read_row_at(XLogRecPtr lsn, QueueRow *row)
{
	bool has_later;

	return find_covering_row(lsn, true, row, &has_later) && row->last.lsn == lsn;
}

/* Finds the last position up to any LSN.  Returns false if the queue lacks what follows that. */
bool
queue_find_position(XLogRecPtr lsn, Position *position)
{
	FrameTransaction transaction;
	QueueRow row;
	Frame frame;
	bool has_later;

	if (!find_covering_row(lsn, true, &row, &has_later) && (has_later || !queue_read_head(&row)))
		return false;
	*position = row.last;
	if (row.last.lsn <= lsn)
		return true;

	frame_open(&frame, row.frame);
	if (!queue_read_row_at(row.after, &row))
		return false;
	*position = row.last;
	while (frame_next_transaction(&frame, &transaction) && transaction.position.lsn <= lsn)
		*position = transaction.position;
	return true;
}

static bool
is_same_position(const Position *a, const Position *b)
{
	return a->lsn == b->lsn && a->xid == b->xid && a->committed_at == b->committed_at;
}

/* Can delivery go on from what a subscriber says that it has? */
PositionVerdict
queue_check_position(const Position *position)
{
	FrameTransaction transaction;
	QueueRow row;
	Frame frame;
	bool has_later;

	if (!find_covering_row(position->lsn, true, &row, &has_later))
		return has_later ? POSITION_LOST : POSITION_BEYOND_HEAD;
	if (row.last.lsn == position->lsn)
		return is_same_position(&row.last, position) ? POSITION_IN_QUEUE : POSITION_FOREIGN;
	frame_open(&frame, row.frame);
	while (frame_next_transaction(&frame, &transaction))
		if (is_same_position(&transaction.position, position))
			return POSITION_IN_QUEUE;
	return POSITION_FOREIGN;
}

/* Counts what follows lsn for a publication, in constant time.  Returns false at a gap. */
bool
queue_measure_backlog(XLogRecPtr lsn, int32 publication, Backlog *backlog)
{
	FrameTransaction transaction;
	QueueRow first;
	QueueRow head;
	Frame frame;
	bool has_later;
	List *totals;
	List *passed;
	List *in_first = NIL;
	TallyEntry *rest;

	*backlog = (Backlog){0};
	if (!find_covering_row(lsn + 1, false, &first, &has_later))
		return !has_later;
	if (!queue_read_head(&head))
		return false;
	frame_open(&frame, first.frame);
	tally_add_frame(&in_first, frame, lsn);
	rest = tally_entry(&in_first, publication);
	totals = tally_decode(head.totals);
	passed = tally_decode(first.totals);
	backlog->transactions = tally_entry(&totals, publication)->transactions -
							tally_entry(&passed, publication)->transactions + rest->transactions;
	backlog->commands = tally_entry(&totals, publication)->commands -
						tally_entry(&passed, publication)->commands + rest->commands;

	while (backlog->transactions > 0 && backlog->oldest_commit == 0 &&
		   frame_next_transaction(&frame, &transaction))
		if (transaction.position.lsn > lsn)
			backlog->oldest_commit = transaction.position.committed_at;
	return true;
}
