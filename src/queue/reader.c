/*
 * reader.c
 *	  Reading the queue by position.
 *
 * Each row of the main stream names the position before it, so a reader can tell the row that it
 * needs from a later one, and a missing row never goes unnoticed.  A damaged row is an error only
 * for those who cannot do without it.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "catalog/capture.h"
#include "catalog/publisher.h"
#include "catalog/query.h"
#include "queue/reader.h"

typedef enum Finding
{
	FOUND_ROW,
	FOUND_NOTHING,
	FOUND_GAP, /* only later rows */
	FOUND_DAMAGE
} Finding;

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

/* Finds the main stream's nearest sound row on one side of an ordinal, without its frame. */
static bool
find_nearest_row(StrategyNumber side, int64 ordinal, QueueRow *row, bool *met_damage)
{
	bool began = begin_reading();
	bool found = false;
	QueueRow candidate;

	*met_damage = false;
	for (int segment = 0; segment < QUEUE_SEGMENTS; segment++)
	{
		if (store_fetch(segment, MAIN_STREAM, side, ordinal, false, &candidate, met_damage) &&
			(!found || (side == BTLessEqualStrategyNumber ? candidate.ordinal > row->ordinal
														  : candidate.ordinal < row->ordinal)))
		{
			*row = candidate;
			found = true;
		}
	}
	end_reading(began);
	return found;
}

/* Finds the newest sound row, without its frame.  There is none until capture has begun. */
bool
queue_read_head(QueueRow *row)
{
	bool met_damage;

	return find_nearest_row(BTLessEqualStrategyNumber, PG_INT64_MAX, row, &met_damage);
}

/* Finds the first sound row that ends after lsn, without its frame, even across a gap. */
bool
queue_read_next_row(XLogRecPtr lsn, QueueRow *row)
{
	bool met_damage;

	return find_nearest_row(BTGreaterEqualStrategyNumber, (int64) (lsn + 1), row, &met_damage);
}

/* Sets *head to the end of the last sound row, and says if damaged ones follow. */
static bool
has_damaged_end(XLogRecPtr *head)
{
	QueueRow row;
	bool met_damage;

	*head = queue_read_head(&row) ? row.last.lsn : InvalidXLogRecPtr;
	find_nearest_row(BTGreaterEqualStrategyNumber, (int64) (*head + 1), &row, &met_damage);
	return met_damage;
}

/* Does the queue reach a head that its writer has announced, and end in a sound row? */
bool
queue_ends_soundly(XLogRecPtr head)
{
	XLogRecPtr found;

	return !has_damaged_end(&found) && found >= head;
}

/* For the queue writer, before it writes. */
void
queue_discard_damaged_end(void)
{
	XLogRecPtr head;

	if (has_damaged_end(&head))
		catalog_query(
			"SELECT replicate.discard_past_head($1::int, $2::bigint)",
			PARAMETERS(integer_to_text(current_publisher), integer_to_text((int64) head)));
}

/* Looks for the row that ends at or holds the given LSN.  A marker serves if no frame is wanted. */
static Finding
search_main_stream(XLogRecPtr lsn, bool with_frame, QueueRow *row)
{
	bool began = begin_reading();
	Finding finding = FOUND_NOTHING;
	bool met_damage = false;

	for (int i = 0; i < QUEUE_SEGMENTS && finding != FOUND_ROW; i++)
	{
		int segment = (recent_segment + i) % QUEUE_SEGMENTS;

		if (!store_fetch(segment, MAIN_STREAM, BTGreaterEqualStrategyNumber, (int64) lsn,
						 with_frame, row, &met_damage))
			continue;
		finding = row->after < lsn || (!with_frame && row->last.lsn == lsn) ? FOUND_ROW : FOUND_GAP;
		if (finding == FOUND_ROW)
			recent_segment = segment;
	}
	end_reading(began);
	return finding != FOUND_ROW && met_damage ? FOUND_DAMAGE : finding;
}

static Finding
refuse_damage(Finding finding)
{
	if (finding == FOUND_DAMAGE)
		bytes_report_damage();
	return finding;
}

static Finding
find_covering_row(XLogRecPtr lsn, bool with_frame, QueueRow *row)
{
	return refuse_damage(search_main_stream(lsn, with_frame, row));
}

/* Readers advance by the LSNs in a frame, and would skip rows or never end if those were wrong. */
static void
open_transactions(const QueueRow *row, Frame *frame)
{
	FrameTransaction transaction;
	XLogRecPtr lsn = row->after;
	Frame rest;

	frame_open(frame, row->frame);
	for (rest = *frame; frame_next_transaction(&rest, &transaction); lsn = transaction.position.lsn)
		if (transaction.position.lsn <= lsn)
			bytes_report_damage();
	if (lsn != row->last.lsn)
		bytes_report_damage();
}

/*
 * Opens the frame that holds the transaction after lsn; it may begin with earlier ones.
 * Returns false at the head, and at a gap.
 */
bool
queue_read_after(XLogRecPtr lsn, Frame *frame)
{
	QueueRow row;

	if (find_covering_row(lsn + 1, true, &row) != FOUND_ROW)
		return false;
	open_transactions(&row, frame);
	return true;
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

static Finding
search_piece(int64 stream, int piece, bool with_frame, QueueRow *row)
{
	bool began = begin_reading();
	bool met_damage = false;
	int tried = 0;

	while (tried < QUEUE_SEGMENTS && !store_fetch(recent_segment, stream, BTEqualStrategyNumber,
												  piece, with_frame, row, &met_damage))
	{
		recent_segment = (recent_segment + 1) % QUEUE_SEGMENTS;
		tried++;
	}
	end_reading(began);
	if (tried < QUEUE_SEGMENTS)
		return FOUND_ROW;
	return met_damage ? FOUND_DAMAGE : FOUND_NOTHING;
}

void
queue_read_piece(int64 stream, int piece, Frame *frame)
{
	QueueRow row;

	if (refuse_damage(search_piece(stream, piece, true, &row)) != FOUND_ROW)
		queue_report_gap();
	frame_open(frame, row.frame);
}

/* Returns what is wrong with the first piece that cannot be had, or else FOUND_ROW. */
static Finding
search_pieces(const Manifest *manifest, bool with_frames)
{
	Finding finding = FOUND_ROW;
	QueueRow row;

	for (int piece = 0; piece < manifest->pieces && finding == FOUND_ROW; piece++)
	{
		finding = search_piece(manifest->stream, piece, with_frames, &row);
		if (finding == FOUND_ROW && with_frames)
			pfree(unconstify(char *, row.frame.data));
	}
	return finding;
}

/* The pieces of a delivered transaction can be trimmed before its commit is. */
bool
queue_has_pieces(const Manifest *manifest)
{
	return refuse_damage(search_pieces(manifest, false)) == FOUND_ROW;
}

/* Is all of the transaction at lsn there, and undamaged?  This reads it. */
bool
queue_holds_intact(XLogRecPtr lsn)
{
	FrameTransaction transaction;
	Manifest manifest = {0};
	QueueRow row;
	Frame frame;

	if (search_main_stream(lsn, true, &row) != FOUND_ROW)
		return false;
	frame_open(&frame, row.frame);
	while (frame_next_transaction(&frame, &transaction))
		if (transaction.position.lsn == lsn && transaction.staged)
			frame_read_manifest(&frame, transaction.body, &manifest);
	return search_pieces(&manifest, true) == FOUND_ROW;
}

/* Finds the row that ends at lsn, without its frame. */
bool
queue_read_row_at(XLogRecPtr lsn, QueueRow *row)
{
	return find_covering_row(lsn, false, row) == FOUND_ROW && row->last.lsn == lsn;
}

/* Finds the last position up to any LSN.  Returns false if the queue lacks what follows that. */
bool
queue_find_position(XLogRecPtr lsn, Position *position)
{
	FrameTransaction transaction;
	QueueRow row;
	Frame frame;
	Finding finding = find_covering_row(lsn, false, &row);

	if (finding == FOUND_GAP || (finding == FOUND_NOTHING && !queue_read_head(&row)))
		return false;
	*position = row.last;
	if (row.last.lsn <= lsn)
		return true;

	if (!queue_read_after(lsn, &frame) || !queue_read_row_at(row.after, &row))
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
	Finding finding = find_covering_row(position->lsn, false, &row);

	if (finding != FOUND_ROW)
		return finding == FOUND_GAP ? POSITION_LOST : POSITION_BEYOND_HEAD;
	if (row.last.lsn == position->lsn)
		return is_same_position(&row.last, position) ? POSITION_IN_QUEUE : POSITION_FOREIGN;
	if (!queue_read_after(position->lsn, &frame))
		return POSITION_LOST;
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
	Finding finding = find_covering_row(lsn + 1, true, &first);
	List *totals;
	List *passed;
	List *in_first = NIL;
	TallyEntry *rest;

	*backlog = (Backlog){0};
	if (finding != FOUND_ROW)
		return finding == FOUND_NOTHING;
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
