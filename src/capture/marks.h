/*
 * marks.h
 *	  Rows by which a session tells the output plugin what WAL does not.
 */
#ifndef REPLICATE_MARKS_H
#define REPLICATE_MARKS_H

#include "replication/reorderbuffer.h"

typedef enum MarkKind
{
	MARK_ORIGIN = 'o', /* the subtransaction's rows come from this subscription's subscriber */
	MARK_TRACE = 't',
	MARK_NEWS = 'n',  /* the transaction has changed what workers go by */
	MARK_STAMP = 's', /* the last thing that a transaction writes: see conflict/stamp.c */
	MARK_FRAMES = 'f' /* logical messages that begin with this number are frames of ours */
} MarkKind;

typedef struct Mark
{
	TransactionId top_xid;
	TransactionId subxid;
	MarkKind kind;
	int64 value;
} Mark;

extern void marks_write(MarkKind kind, int64 value);

/* In the output plugin */
extern const Mark *marks_read(const ReorderBufferTXN *txn, Relation relation,
							  ReorderBufferChange *change);
extern int32 marks_origin_of(TransactionId subxid);
extern int64 marks_stamp_of(const ReorderBufferTXN *txn);
extern bool marks_have_news(const ReorderBufferTXN *txn);
extern const Mark *marks_vouching_for(const ReorderBufferTXN *txn, int64 number);
extern void marks_forget(const ReorderBufferTXN *txn);

#endif
