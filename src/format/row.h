/*
 * row.h
 *	  Rows: made from tuples, and taken apart again.
 */
#ifndef REPLICATE_ROW_H
#define REPLICATE_ROW_H

#include "access/htup.h"
#include "access/tupdesc.h"
#include "executor/tuptable.h"

#include "format/shape.h"
#include "format/value.h"

/* Points at a 32-bit size, which is followed by one value for each column of the shape. */
typedef const char *Row;

typedef struct RowEncoder
{
	Shape *shape;
	ValueEncoder *encoders;
	bool logs_whole_row; /* REPLICA IDENTITY FULL */

	/* The tuple to encode, by attribute */
	Datum *datums;
	bool *nulls;
} RowEncoder;

extern RowEncoder *row_create_encoder(Relation relation, Shape *shape);
extern void row_load_slot(RowEncoder *encoder, TupleTableSlot *slot);
extern void row_encode(RowEncoder *encoder, StringInfo out);
extern void row_encode_old(RowEncoder *encoder, TupleDesc descriptor, HeapTuple tuple,
						   StringInfo out);
extern void row_encode_new(RowEncoder *encoder, TupleDesc descriptor, HeapTuple tuple,
						   int old_row_offset, StringInfo out);

extern bool row_check(Row row, int ncolumns);
extern Bytes row_value_at(Row row, int column);
extern void row_split(Row row, int ncolumns, Bytes *values);
extern void row_overlay(Row row, int ncolumns, Bytes *values);
extern Row row_join(const Bytes *values, int ncolumns);
extern Row row_complete(Row row, Row other, int ncolumns);
extern uint64 row_hash_key(const Shape *shape, Row row);
extern Row row_keep_key(const Shape *shape, Row row);
extern char *row_as_json(const Shape *shape, Row row, bool key_only);

static inline Row
row_take(Bytes *source)
{
	return bytes_take_sized(source).data - sizeof(uint32);
}

static inline int
row_size(Row row)
{
	return (int) (sizeof(uint32) + bytes_load32(row));
}

static inline Row
row_copy(Row row)
{
	return row ? memcpy(palloc(row_size(row)), row, row_size(row)) : NULL;
}

static inline Bytes
row_values(Row row)
{
	return (Bytes){row + sizeof(uint32), (int) bytes_load32(row)};
}

/* An absent value differs from none. */
static inline bool
value_differs(Bytes a, Bytes b)
{
	if (a.size == VALUE_ABSENT || b.size == VALUE_ABSENT)
		return false;
	return a.size < 0 ? b.size >= 0 : !bytes_equal(a, b);
}

#endif
