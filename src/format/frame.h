/*
 * frame.h
 *	  Frames: the unit in which changes travel and are stored.
 */
#ifndef REPLICATE_FRAME_H
#define REPLICATE_FRAME_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"

#include "format/row.h"

#define FRAME_FORMAT 1

/*
 * A place in the stream: just after this commit.  A restored server reuses LSNs, so the xid and
 * the time must match too.  Both are zero at the place where capture began.
 */
typedef struct Position
{
	XLogRecPtr lsn; /* end of the commit record */
	uint64 xid;
	TimestampTz committed_at;
	int64 stamp; /* if it has written rows that other nodes write too; only frames have it */
} Position;

typedef enum Operation
{
	OPERATION_INSERT = 'I',
	OPERATION_UPDATE = 'U',
	OPERATION_DELETE = 'D',
	OPERATION_TRUNCATE = 'T',
	OPERATION_OVERSIZE = 'X' /* stands for a change that no frame can hold */
} Operation;

typedef struct FrameChange
{
	Operation operation;
	int shape;	 /* index into the frame's shapes */
	Row old_row; /* of a delete; of an update, only if the key may have changed */
	Row new_row;
	int32 origin;	/* the subscription whose subscriber has it already, or zero */
	bool is_reload; /* an insert that only tells what DDL has made of a row */

	/* For several writers: see conflict/judge.c.  The origin of a verdict is a node. */
	bool is_verdict;  /* it changes nothing here, but says what has become of a version */
	bool is_unlocked; /* a verdict that there is no row, which an insert may have overtaken */
	int64 stamp;	  /* a verdict's own; readers give the others that of their transaction */
} FrameChange;

typedef struct FrameTransaction
{
	Position position;
	bool staged; /* the body is a Manifest, not changes */
	Bytes body;
} FrameTransaction;

/* Changes [first, end) of a staged transaction, which a rolled-back savepoint has undone. */
typedef struct UndoneRange
{
	uint64 first;
	uint64 end;
} UndoneRange;

typedef struct ShapeCount
{
	int shape;
	uint64 commands;
} ShapeCount;

/* Says where the changes of a staged transaction are, and what they come to. */
typedef struct Manifest
{
	int64 stream;
	int pieces;
	uint64 bytes;
	int nundone;
	UndoneRange *undone; /* ascending */
	int ncounts;
	ShapeCount *counts;
} Manifest;

typedef struct Frame
{
	int nshapes;
	Bytes *shapes; /* encoded */
	Bytes records; /* what has not been read yet */
} Frame;

typedef struct FrameBuilder
{
	int nshapes;
	StringInfoData shapes;
	StringInfoData records;
} FrameBuilder;

extern void frame_init_builder(FrameBuilder *builder);
extern void frame_reset_builder(FrameBuilder *builder);
extern int frame_add_shape(FrameBuilder *builder, Bytes shape);
extern Bytes frame_head(FrameBuilder *builder);
extern Bytes frame_join(FrameBuilder *builder);
extern int frame_begin_transaction(FrameBuilder *builder, const Position *position, bool staged);
extern void frame_stamp_transaction(FrameBuilder *builder, int start, int64 stamp);
extern void frame_put_manifest(FrameBuilder *builder, const Manifest *manifest);
extern void frame_begin_change(FrameBuilder *builder, const FrameChange *change, bool has_old_row);
extern void frame_put_change(FrameBuilder *builder, const FrameChange *change);

extern void frame_open(Frame *frame, Bytes encoded);
extern bool frame_next_transaction(Frame *frame, FrameTransaction *transaction);
extern void frame_read_manifest(const Frame *frame, Bytes body, Manifest *manifest);
extern bool frame_is_undone(const Manifest *manifest, uint64 ordinal);
extern bool frame_next_change(const Frame *frame, Bytes *changes, FrameChange *change);

static inline void
frame_inherit_stamp(FrameChange *change, const Position *transaction)
{
	if (likely(!change->is_verdict))
		change->stamp = transaction->stamp;
}

#endif
