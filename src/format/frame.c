/*
 * frame.c
 *	  Frames: the unit in which changes travel and are stored.
 *
 * A frame opens with the shapes of the tables that it mentions, so it can be read alone.  What
 * follows is either whole transactions in commit order or, in a piece of a large transaction,
 * bare changes.  Pieces are staged before the outcome is known; the commit then appears among the
 * whole transactions, with a manifest in place of its changes.
 *
 *	frame		count, sized shape ..., then transaction ... or change ...
 *	transaction	lsn, xid, commit time, flags, sized (change ... or manifest), [stamp]
 *	change		operation, shape index, flags, [origin], [stamp], [old row], [new row]
 *
 * Any change to this, or to shapes, rows or values, needs a new FRAME_FORMAT.
 */
#include "postgres.h"

#include "format/frame.h"

/* Of a transaction */
#define IS_STAGED 0x01
#define IS_STAMPED 0x02
#define FLAGS_OFFSET (3 * sizeof(uint64))

/* Of a change */
#define HAS_OLD_ROW 0x01
#define HAS_ORIGIN 0x02
#define IS_RELOAD 0x04
#define HAS_STAMP 0x08
#define IS_VERDICT 0x10
#define IS_UNLOCKED 0x20

/* A buffer that one huge value has stretched is given back. */
#define KEPT_BUFFER_SIZE (8 * 1024 * 1024)

void
bytes_report_damage(void)
{
	ereport(
		ERROR, errcode(ERRCODE_DATA_CORRUPTED), errmsg("the distribution queue is damaged"),
		errhint(
			"Check the storage. A subscription that needs the damaged changes must be reinitialized or resynced."));
}

void
frame_init_builder(FrameBuilder *builder)
{
	initStringInfo(&builder->shapes);
	initStringInfo(&builder->records);
	frame_reset_builder(builder);
}

void
frame_reset_builder(FrameBuilder *builder)
{
	if (builder->records.maxlen > KEPT_BUFFER_SIZE)
	{
		builder->records.data = repalloc(builder->records.data, KEPT_BUFFER_SIZE);
		builder->records.maxlen = KEPT_BUFFER_SIZE;
	}
	resetStringInfo(&builder->records);
	resetStringInfo(&builder->shapes);
	bytes_put32(&builder->shapes, 0);
	builder->nshapes = 0;
}

/* Returns the index by which changes refer to the shape. */
int
frame_add_shape(FrameBuilder *builder, Bytes shape)
{
	bytes_put_sized(&builder->shapes, shape.data, shape.size);
	return builder->nshapes++;
}

/* Returns what goes before the builder's records, or any run of them, to make a frame. */
Bytes
frame_head(FrameBuilder *builder)
{
	bytes_store32(builder->shapes.data, builder->nshapes);
	return bytes_of(&builder->shapes);
}

/* Returns a copy of the whole frame. */
Bytes
frame_join(FrameBuilder *builder)
{
	Bytes head = frame_head(builder);
	char *frame = palloc(head.size + builder->records.len);

	memcpy(frame, head.data, head.size);
	memcpy(frame + head.size, builder->records.data, builder->records.len);
	return (Bytes){frame, head.size + builder->records.len};
}

/* Returns the offset of the body, which the caller appends and ends with bytes_end_sized(). */
int
frame_begin_transaction(FrameBuilder *builder, const Position *position, bool staged)
{
	bytes_put64(&builder->records, position->lsn);
	bytes_put64(&builder->records, position->xid);
	bytes_put64(&builder->records, position->committed_at);
	bytes_put8(&builder->records, staged ? IS_STAGED : 0);
	return bytes_begin_sized(&builder->records);
}

/* For the builder's last transaction, which begins at that offset and is complete. */
void
frame_stamp_transaction(FrameBuilder *builder, int start, int64 stamp)
{
	builder->records.data[start + FLAGS_OFFSET] |= IS_STAMPED;
	bytes_put64(&builder->records, stamp);
}

void
frame_put_manifest(FrameBuilder *builder, const Manifest *manifest)
{
	StringInfo out = &builder->records;

	bytes_put64(out, manifest->stream);
	bytes_put32(out, manifest->pieces);
	bytes_put64(out, manifest->bytes);
	bytes_put32(out, manifest->nundone);
	for (int i = 0; i < manifest->nundone; i++)
	{
		bytes_put64(out, manifest->undone[i].first);
		bytes_put64(out, manifest->undone[i].end);
	}
	bytes_put32(out, manifest->ncounts);
	for (int i = 0; i < manifest->ncounts; i++)
	{
		bytes_put32(out, manifest->counts[i].shape);
		bytes_put64(out, manifest->counts[i].commands);
	}
}

/* The caller appends the rows. */
void
frame_begin_change(FrameBuilder *builder, const FrameChange *change, bool has_old_row)
{
	bytes_put8(&builder->records, change->operation);
	bytes_put32(&builder->records, change->shape);
	bytes_put8(&builder->records,
			   (has_old_row ? HAS_OLD_ROW : 0) | (change->origin != 0 ? HAS_ORIGIN : 0) |
				   (change->is_reload ? IS_RELOAD : 0) | (change->stamp != 0 ? HAS_STAMP : 0) |
				   (change->is_verdict ? IS_VERDICT : 0) | (change->is_unlocked ? IS_UNLOCKED : 0));
	if (change->origin != 0)
		bytes_put32(&builder->records, change->origin);
	if (change->stamp != 0)
		bytes_put64(&builder->records, change->stamp);
}

void
frame_put_change(FrameBuilder *builder, const FrameChange *change)
{
	frame_begin_change(builder, change, change->old_row != NULL);
	if (change->old_row != NULL)
		bytes_put(&builder->records, change->old_row, row_size(change->old_row));
	if (change->new_row != NULL)
		bytes_put(&builder->records, change->new_row, row_size(change->new_row));
}

/* The frame, and all that is read from it, points into encoded. */
void
frame_open(Frame *frame, Bytes encoded)
{
	frame->nshapes = bytes_take_count(&encoded);
	frame->shapes = palloc(frame->nshapes * sizeof(Bytes));
	for (int i = 0; i < frame->nshapes; i++)
		frame->shapes[i] = bytes_take_sized(&encoded);
	frame->records = encoded;
}

bool
frame_next_transaction(Frame *frame, FrameTransaction *transaction)
{
	Bytes *source = &frame->records;
	uint8 flags;

	if (source->size == 0)
		return false;
	transaction->position.lsn = bytes_take64(source);
	transaction->position.xid = bytes_take64(source);
	transaction->position.committed_at = (TimestampTz) bytes_take64(source);
	flags = bytes_take8(source);
	transaction->staged = (flags & IS_STAGED) != 0;
	transaction->body = bytes_take_sized(source);
	transaction->position.stamp = flags & IS_STAMPED ? (int64) bytes_take64(source) : 0;
	return true;
}

static inline int
take_shape_index(const Frame *frame, Bytes *source)
{
	uint32 index = bytes_take32(source);

	if (index >= (uint32) frame->nshapes)
		bytes_report_damage();
	return (int) index;
}

void
frame_read_manifest(const Frame *frame, Bytes body, Manifest *manifest)
{
	manifest->stream = (int64) bytes_take64(&body);
	manifest->pieces = (int) bytes_take32(&body);
	if (manifest->stream <= 0 || manifest->pieces < 0)
		bytes_report_damage();
	manifest->bytes = bytes_take64(&body);
	manifest->nundone = bytes_take_count(&body);
	manifest->undone = palloc(manifest->nundone * sizeof(UndoneRange));
	for (int i = 0; i < manifest->nundone; i++)
	{
		manifest->undone[i].first = bytes_take64(&body);
		manifest->undone[i].end = bytes_take64(&body);
	}
	manifest->ncounts = bytes_take_count(&body);
	manifest->counts = palloc(manifest->ncounts * sizeof(ShapeCount));
	for (int i = 0; i < manifest->ncounts; i++)
	{
		manifest->counts[i].shape = take_shape_index(frame, &body);
		manifest->counts[i].commands = bytes_take64(&body);
	}
}

/* Reads from a transaction's body or a piece's records.  The rows still need row_check(). */
bool
frame_next_change(const Frame *frame, Bytes *changes, FrameChange *change)
{
	uint8 flags;

	if (changes->size == 0)
		return false;
	change->operation = bytes_take8(changes);
	change->shape = take_shape_index(frame, changes);
	flags = bytes_take8(changes);
	change->origin = flags & HAS_ORIGIN ? (int32) bytes_take32(changes) : 0;
	change->stamp = flags & HAS_STAMP ? (int64) bytes_take64(changes) : 0;
	change->old_row = flags & HAS_OLD_ROW ? row_take(changes) : NULL;
	change->new_row = NULL;
	change->is_reload = (flags & IS_RELOAD) != 0;
	change->is_verdict = (flags & IS_VERDICT) != 0;
	change->is_unlocked = (flags & IS_UNLOCKED) != 0;
	if (change->operation == OPERATION_INSERT || change->operation == OPERATION_UPDATE)
		change->new_row = row_take(changes);
	else if (change->operation != (change->old_row ? OPERATION_DELETE : OPERATION_TRUNCATE) &&
			 change->operation != OPERATION_OVERSIZE)
		bytes_report_damage();
	return true;
}

static int
compare_with_range(const void *ordinal, const void *range)
{
	return (*(const uint64 *) ordinal >= ((const UndoneRange *) range)->end) -
		   (*(const uint64 *) ordinal < ((const UndoneRange *) range)->first);
}

/* ordinal counts a staged transaction's changes from zero. */
bool
frame_is_undone(const Manifest *manifest, uint64 ordinal)
{
	return manifest->nundone > 0 && bsearch(&ordinal, manifest->undone, manifest->nundone,
											sizeof(UndoneRange), compare_with_range) != NULL;
}
