/*
 * batch.h
 *	  Takes as much from the queue as goes to the subscriber at once.
 */
#ifndef REPLICATE_BATCH_H
#define REPLICATE_BATCH_H

#include "apply/division.h"
#include "queue/store.h"

typedef struct BatchTransaction
{
	Position position;
	int first_change;
} BatchTransaction;

/* Either whole transactions, or a part of one that was staged. */
typedef struct Batch
{
	MemoryContext context;
	Change *changes;
	int nchanges;
	int64 size; /* of its frames */
	BatchTransaction *transactions;
	int ntransactions;
	bool is_part;
	bool is_first_part;
	bool is_last_part;
	bool is_early;			/* read before the position was known */
	List *new_shapes;		/* of Bytes; they need targets before more can be read */
	bool ends_at_gap;		/* the queue lacks what follows */
	const char *obstacle;	/* or why the next transaction cannot be applied */
	bool ends_at_record;	/* the next transaction has DDL or a call */
	XLogRecPtr blocked_lsn; /* the transaction with the new shapes, obstacle or record */
	List *commands;
	Division *division; /* if it goes over several streams */
	List *shares;		/* the commands of each */
} Batch;

typedef struct BatchReader
{
	Destination *destination;
	XLogRecPtr lsn; /* of the last transaction that was read to its end */

	/* The next transaction, if it is held back */
	bool is_held_by_publisher; /* of an updating subscriber */
	bool is_held_by_backup;
	bool is_held_by_delay; /* if by neither, then by tables that are being loaded */
	XLogRecPtr held_lsn;
	TimestampTz held_until; /* else zero */

	/* The staged transaction that is being read, if pieces are left */
	MemoryContext staged_context;
	Position staged;
	Manifest manifest;
	int next_piece;
	uint64 ordinal;
	bool is_early;		 /* its commit is not queued yet */
	bool owes_last_part; /* it was, and has to be ended even if no piece is left */
	int64 abandoned_stream;
	uint64 rewinds;
} BatchReader;

extern Batch *batch_read(BatchReader *reader, const QueueExtent *extent);
extern bool batch_follow_early(BatchReader *reader, const QueueExtent *extent);
extern List *batch_fold(const Batch *batch, int first, int count);
extern void batch_rewind(BatchReader *reader);
extern bool batch_is_between_transactions(const BatchReader *reader);

static inline int
batch_end_of(const Batch *batch, int transaction)
{
	return transaction + 1 < batch->ntransactions
			   ? batch->transactions[transaction + 1].first_change
			   : batch->nchanges;
}
static inline const Position *
batch_last_position(const Batch *batch)
{
	return &batch->transactions[batch->ntransactions - 1].position;
}

#endif
