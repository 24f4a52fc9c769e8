/*
 * reader.h
 *	  Reading the queue by position.
 */
#ifndef REPLICATE_READER_H
#define REPLICATE_READER_H

#include "format/tally.h"
#include "queue/store.h"

/* "Snapshot too old": the stream cannot bring the subscriber up to date; only a comparison can. */
#define ERRCODE_HISTORY_LOST MAKE_SQLSTATE('7', '2', '0', '0', '0')

/* The same for want of queued changes, which the agent mends by itself. */
#define ERRCODE_QUEUE_GAP MAKE_SQLSTATE('7', '2', '0', '0', '1')

/* The subscriber has what the publisher has lost, so only a person may have it overwritten. */
#define ERRCODE_PUBLISHER_REWOUND MAKE_SQLSTATE('7', '2', '0', '0', '2')

typedef enum PositionVerdict
{
	POSITION_IN_QUEUE,
	POSITION_BEYOND_HEAD,
	POSITION_LOST,	 /* what follows it has been trimmed, or was never captured */
	POSITION_FOREIGN /* the queue covers that LSN, and no such commit is there */
} PositionVerdict;

typedef struct Backlog
{
	int64 transactions;
	int64 commands;
	TimestampTz oldest_commit; /* zero if there is none */
} Backlog;

extern bool queue_read_head(QueueRow *row);
extern bool queue_ends_soundly(XLogRecPtr head);
extern void queue_discard_damaged_end(void);
extern bool queue_read_next_row(XLogRecPtr lsn, QueueRow *row);
extern bool queue_read_row_at(XLogRecPtr lsn, QueueRow *row);
extern bool queue_read_after(XLogRecPtr lsn, Frame *frame);
pg_noreturn extern void queue_report_gap(void);
extern void queue_read_piece(int64 stream, int piece, Frame *frame);
extern bool queue_has_pieces(const Manifest *manifest);
extern bool queue_holds_intact(XLogRecPtr lsn);
extern bool queue_find_position(XLogRecPtr lsn, Position *position);
extern PositionVerdict queue_check_position(const Position *position);
extern bool queue_measure_backlog(XLogRecPtr lsn, int32 publication, Backlog *backlog);

#endif
