/*
 * value.h
 *	  The form in which one column value travels.
 */
#ifndef REPLICATE_VALUE_H
#define REPLICATE_VALUE_H

#include "fmgr.h"

#include "format/bytes.h"

/* A value is a 32-bit size and that many bytes, as in binary COPY.  These sizes stand alone. */
#define VALUE_NULL (-1)
#define VALUE_ABSENT (-2) /* unchanged out-of-line value, or no part of an old row's key */

typedef enum ValueMethod
{
	VALUE_BY_WIDTH,	  /* the datum in network byte order */
	VALUE_BY_CONTENT, /* the bytes of the varlena */
	VALUE_BY_SEND,
	VALUE_BY_VERSIONED_TEXT, /* as jsonb_send() does, but not in the client's encoding */
	VALUE_BY_OUTPUT
} ValueMethod;

typedef struct ValueEncoder
{
	ValueMethod method;
	int16 width;
	FmgrInfo function;
} ValueEncoder;

typedef struct Setting
{
	const char *name;
	const char *value;
} Setting;

/* What both sides must run under for text forms to mean the same; ends with a NULL name. */
extern const Setting value_settings[];

extern Oid value_binary_type(Oid base_type);
extern void value_init_encoder(ValueEncoder *encoder, Oid base_type);
extern void value_encode(ValueEncoder *encoder, Datum datum, StringInfo out);
extern void value_encode_text(Oid binary_type, const char *text, StringInfo out);
extern Datum value_to_datum(Oid binary_type, Oid type, Bytes value);
extern Datum value_decode(Oid binary_type, Oid type, Bytes value);
extern char *value_to_text(Oid binary_type, Bytes value);
extern void value_append_json(StringInfo object, const char *name, Oid type, const char *text);

/* Reads the value at *cursor, in a row that has been checked, and steps over it. */
static inline Bytes
value_next(const char **cursor)
{
	Bytes value = {*cursor + sizeof(int32), (int32) bytes_load32(*cursor)};

	*cursor = value.data + Max(value.size, 0);
	return value;
}

/* Appends a value that value_next() returned. */
static inline void
value_copy(StringInfo out, Bytes value)
{
	bytes_put(out, value.data - sizeof(int32), (int) sizeof(int32) + Max(value.size, 0));
}

#endif
