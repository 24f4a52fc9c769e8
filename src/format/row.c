/*
 * row.c
 *	  Rows: made from tuples, and taken apart again.
 *
 * The stream, the first copy and repairs all encode here, so that they cannot disagree.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "common/hashfn.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "format/row.h"

/* The shape may lack some of the table's columns. */
RowEncoder *
row_create_encoder(Relation relation, Shape *shape)
{
	TupleDesc descriptor = RelationGetDescr(relation);
	RowEncoder *encoder = palloc0(sizeof(RowEncoder));

	encoder->encoders = palloc(descriptor->natts * sizeof(ValueEncoder));
	encoder->datums = palloc(descriptor->natts * sizeof(Datum));
	encoder->nulls = palloc(descriptor->natts * sizeof(bool));
	encoder->shape = shape;
	encoder->logs_whole_row = relation->rd_rel->relreplident == REPLICA_IDENTITY_FULL;
	for (int i = 0; i < encoder->shape->ncolumns; i++)
	{
		Oid type = TupleDescAttr(descriptor, encoder->shape->columns[i].attnum - 1)->atttypid;

		value_init_encoder(&encoder->encoders[i], getBaseType(type));
	}
	return encoder;
}

void
row_load_slot(RowEncoder *encoder, TupleTableSlot *slot)
{
	int natts = slot->tts_tupleDescriptor->natts;

	slot_getallattrs(slot);
	memcpy(encoder->datums, slot->tts_values, natts * sizeof(Datum));
	memcpy(encoder->nulls, slot->tts_isnull, natts * sizeof(bool));
}

static inline void
encode_column(RowEncoder *encoder, int column, StringInfo out)
{
	int attribute = encoder->shape->columns[column].attnum - 1;

	if (encoder->nulls[attribute])
		bytes_put32(out, VALUE_NULL);
	else
		value_encode(&encoder->encoders[column], encoder->datums[attribute], out);
}

/* Appends the whole row that the encoder's datums and nulls hold. */
void
row_encode(RowEncoder *encoder, StringInfo out)
{
	int start = bytes_begin_sized(out);

	for (int i = 0; i < encoder->shape->ncolumns; i++)
		encode_column(encoder, i, out);
	bytes_end_sized(out, start);
}

/* Appends as much of a decoded old tuple as was logged.  tuple is NULL if nothing was. */
void
row_encode_old(RowEncoder *encoder, TupleDesc descriptor, HeapTuple tuple, StringInfo out)
{
	int start = bytes_begin_sized(out);

	if (tuple != NULL)
		heap_deform_tuple(tuple, descriptor, encoder->datums, encoder->nulls);
	for (int i = 0; i < encoder->shape->ncolumns; i++)
	{
		if (tuple != NULL && (encoder->logs_whole_row || encoder->shape->columns[i].is_key))
			encode_column(encoder, i, out);
		else
			bytes_put32(out, VALUE_ABSENT);
	}
	bytes_end_sized(out, start);
}

static inline bool
is_unchanged(const RowEncoder *encoder, int column)
{
	int attribute = encoder->shape->columns[column].attnum - 1;

	return encoder->encoders[column].width == -1 && !encoder->nulls[attribute] &&
		   VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(encoder->datums[attribute]));
}

Bytes
row_value_at(Row row, int column)
{
	const char *cursor = row_values(row).data;

	while (column-- > 0)
		value_next(&cursor);
	return value_next(&cursor);
}

/*
 * Appends a decoded new tuple.  WAL lacks its unchanged out-of-line values, so they are absent,
 * but for those of the key: they come from the old row at old_row_offset in out, unless that is -1.
 */
void
row_encode_new(RowEncoder *encoder, TupleDesc descriptor, HeapTuple tuple, int old_row_offset,
			   StringInfo out)
{
	int start = bytes_begin_sized(out);

	heap_deform_tuple(tuple, descriptor, encoder->datums, encoder->nulls);
	for (int i = 0; i < encoder->shape->ncolumns; i++)
	{
		if (!is_unchanged(encoder, i))
			encode_column(encoder, i, out);
		else if (old_row_offset >= 0 && encoder->shape->columns[i].is_key)
		{
			/* Grow the buffer first, as that may move the old row. */
			enlargeStringInfo(out, row_values(out->data + old_row_offset).size);
			value_copy(out, row_value_at(out->data + old_row_offset, i));
		}
		else
			bytes_put32(out, VALUE_ABSENT);
	}
	bytes_end_sized(out, start);
}

/* Raises an error unless the values fill the row exactly.  Returns whether none is absent. */
bool
row_check(Row row, int ncolumns)
{
	Bytes rest = row_values(row);
	bool whole = true;

	for (int i = 0; i < ncolumns; i++)
	{
		int32 size = (int32) bytes_take32(&rest);

		if (size == VALUE_ABSENT)
			whole = false;
		else if (size != VALUE_NULL)
			bytes_take(&rest, size);
	}
	if (rest.size != 0)
		bytes_report_damage();
	return whole;
}

void
row_split(Row row, int ncolumns, Bytes *values)
{
	const char *cursor = row_values(row).data;

	for (int i = 0; i < ncolumns; i++)
		values[i] = value_next(&cursor);
}

/* Replaces those values that are present in the row. */
void
row_overlay(Row row, int ncolumns, Bytes *values)
{
	const char *cursor = row_values(row).data;

	for (int i = 0; i < ncolumns; i++)
	{
		Bytes value = value_next(&cursor);

		if (value.size != VALUE_ABSENT)
			values[i] = value;
	}
}

/* The reverse of row_split(). */
Row
row_join(const Bytes *values, int ncolumns)
{
	StringInfoData out = {.maxlen = sizeof(uint32) + 1};
	int start;

	for (int i = 0; i < ncolumns; i++)
		out.maxlen += (int) sizeof(int32) + Max(values[i].size, 0);
	out.data = palloc(out.maxlen);
	start = bytes_begin_sized(&out);
	for (int i = 0; i < ncolumns; i++)
		value_copy(&out, values[i]);
	bytes_end_sized(&out, start);
	return out.data;
}

/* Takes the values that the row lacks from the other. */
Row
row_complete(Row row, Row other, int ncolumns)
{
	Bytes *values = palloc(ncolumns * sizeof(Bytes));

	row_split(other, ncolumns, values);
	row_overlay(row, ncolumns, values);
	return row_join(values, ncolumns);
}

/* Makes all other values absent. */
Row
row_keep_key(const Shape *shape, Row row)
{
	const char *cursor = row_values(row).data;
	StringInfo out = makeStringInfo();
	int start = bytes_begin_sized(out);

	for (int i = 0; i < shape->ncolumns; i++)
	{
		Bytes value = value_next(&cursor);

		if (shape->columns[i].is_key)
			value_copy(out, value);
		else
			bytes_put32(out, VALUE_ABSENT);
	}
	bytes_end_sized(out, start);
	return out->data;
}

/* Returns the values that are present as a JSON object. */
char *
row_as_json(const Shape *shape, Row row, bool key_only)
{
	const char *cursor = row_values(row).data;
	StringInfoData object;

	initStringInfo(&object);
	appendStringInfoChar(&object, '{');
	for (int i = 0; i < shape->ncolumns; i++)
	{
		const ShapeColumn *column = &shape->columns[i];
		Bytes value = value_next(&cursor);

		if (value.size != VALUE_ABSENT && (column->is_key || !key_only))
			value_append_json(&object, column->name, column->binary_type,
							  value_to_text(column->binary_type, value));
	}
	appendStringInfoChar(&object, '}');
	return object.data;
}

uint64
row_hash_key(const Shape *shape, Row row)
{
	const char *cursor = row_values(row).data;
	uint64 hash = 0;

	for (int i = 0; i < shape->ncolumns; i++)
	{
		Bytes value = value_next(&cursor);

		if (shape->columns[i].is_key)
			hash = hash_bytes_extended((const unsigned char *) value.data, Max(value.size, 0),
									   hash + 1);
	}
	return hash;
}
