/*
 * value.c
 *	  The form in which one column value travels.
 *
 * Built-in scalar types whose binary form means the same on every server travel in that form.
 * All others travel as text, under pinned settings.  A domain travels as its base type.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/lsyscache.h"

#include "format/value.h"

#define JSONB_SEND_VERSION 1

const Setting value_settings[] = {
	{"array_nulls", "on"},
	{"bytea_output", "hex"},
	{"DateStyle", "ISO, MDY"},
	{"extra_float_digits", "3"},
	{"IntervalStyle", "postgres"},
	{"lc_monetary", "C"},
	{"quote_all_identifiers", "off"},
	{"search_path", "pg_catalog, pg_temp"},
	{"standard_conforming_strings", "on"},
	{"TimeZone", "UTC"},
	{"xmloption", "content"},
	{NULL, NULL},
};

static ValueMethod
method_for(Oid base_type)
{
	switch (base_type)
	{
		case BOOLOID:
		case CASHOID:
		case DATEOID:
		case FLOAT4OID:
		case FLOAT8OID:
		case INT2OID:
		case INT4OID:
		case INT8OID:
		case OIDOID:
		case TIMEOID:
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return FLOAT8PASSBYVAL ? VALUE_BY_WIDTH : VALUE_BY_SEND;
		case BPCHAROID:
		case BYTEAOID:
		case JSONOID:
		case TEXTOID:
		case VARCHAROID:
			return VALUE_BY_CONTENT;
		case BITOID:
		case CIDROID:
		case INETOID:
		case INTERVALOID:
		case MACADDR8OID:
		case MACADDROID:
		case NUMERICOID:
		case POINTOID:
		case TIMETZOID:
		case UUIDOID:
		case VARBITOID:
			return VALUE_BY_SEND;
		case JSONBOID:
			return VALUE_BY_VERSIONED_TEXT;
		default:
			return VALUE_BY_OUTPUT;
	}
}

/* Returns the type if its values travel in binary, else InvalidOid.  Needs no transaction. */
Oid
value_binary_type(Oid base_type)
{
	return method_for(base_type) == VALUE_BY_OUTPUT ? InvalidOid : base_type;
}

void
value_init_encoder(ValueEncoder *encoder, Oid base_type)
{
	Oid function;
	bool is_varlena;

	encoder->method = method_for(base_type);
	encoder->width = get_typlen(base_type);
	if (encoder->method == VALUE_BY_OUTPUT || encoder->method == VALUE_BY_VERSIONED_TEXT)
		getTypeOutputInfo(base_type, &function, &is_varlena);
	else
		getTypeBinaryOutputInfo(base_type, &function, &is_varlena);
	fmgr_info(function, &encoder->function);
}

static inline void
encode_by_width(int width, Datum datum, StringInfo out)
{
	bytes_put32(out, width);
	if (width == sizeof(int32))
		bytes_put32(out, DatumGetInt32(datum));
	else if (width == sizeof(int64))
		bytes_put64(out, DatumGetInt64(datum));
	else if (width == sizeof(int16))
		bytes_put16(out, DatumGetInt16(datum));
	else
		bytes_put8(out, DatumGetBool(datum));
}

static inline void
encode_content(const struct varlena *content, StringInfo out)
{
	bytes_put_sized(out, VARDATA_ANY(content), VARSIZE_ANY_EXHDR(content));
}

static void
encode_versioned_text(const char *text, StringInfo out)
{
	int start = bytes_begin_sized(out);

	bytes_put8(out, JSONB_SEND_VERSION);
	bytes_put(out, text, (int) strlen(text));
	bytes_end_sized(out, start);
}

/* A receive function would take such text to be in the client's encoding. */
static bool
holds_text(Oid binary_type)
{
	return !OidIsValid(binary_type) || binary_type == JSONBOID ||
		   (method_for(binary_type) == VALUE_BY_CONTENT && binary_type != BYTEAOID);
}

/* Appends a datum that is not null.  Leaks into the current memory context. */
void
value_encode(ValueEncoder *encoder, Datum datum, StringInfo out)
{
	switch (encoder->method)
	{
		case VALUE_BY_WIDTH:
			encode_by_width(encoder->width, datum, out);
			break;
		case VALUE_BY_CONTENT:
			encode_content(PG_DETOAST_DATUM_PACKED(datum), out);
			break;
		case VALUE_BY_SEND:
			encode_content(SendFunctionCall(&encoder->function, datum), out);
			break;
		case VALUE_BY_VERSIONED_TEXT:
			encode_versioned_text(OutputFunctionCall(&encoder->function, datum), out);
			break;
		case VALUE_BY_OUTPUT:
			bytes_put_string(out, OutputFunctionCall(&encoder->function, datum));
			break;
	}
}

/* Appends a value that is given by its text form, or NULL. */
void
value_encode_text(Oid binary_type, const char *text, StringInfo out)
{
	ValueEncoder encoder;

	if (text == NULL)
		bytes_put32(out, VALUE_NULL);
	else if (binary_type == JSONBOID)
		encode_versioned_text(text, out);
	else if (holds_text(binary_type))
		bytes_put_string(out, text);
	else
	{
		value_init_encoder(&encoder, binary_type);
		value_encode(&encoder,
					 value_to_datum(InvalidOid, binary_type, (Bytes){text, (int) strlen(text)}),
					 out);
	}
}

/* Turns a value that is present and not null into a datum of a type of this server. */
Datum
value_to_datum(Oid binary_type, Oid type, Bytes value)
{
	Oid function;
	Oid io_parameter;
	StringInfoData buffer;

	if (binary_type != type || holds_text(binary_type))
	{
		getTypeInputInfo(type, &function, &io_parameter);
		return OidInputFunctionCall(function, value_to_text(binary_type, value), io_parameter, -1);
	}
	initStringInfo(&buffer);
	appendBinaryStringInfo(&buffer, value.data, value.size);
	getTypeBinaryInputInfo(type, &function, &io_parameter);
	return OidReceiveFunctionCall(function, &buffer, io_parameter, -1);
}

/* The same, but without a catalog look-up for the commonest types. */
Datum
value_decode(Oid binary_type, Oid type, Bytes value)
{
	ValueMethod method = binary_type == type ? method_for(type) : VALUE_BY_OUTPUT;

	if (method == VALUE_BY_CONTENT)
		return PointerGetDatum(cstring_to_text_with_len(value.data, value.size));
	if (method != VALUE_BY_WIDTH)
		return value_to_datum(binary_type, type, value);
	if (value.size == sizeof(int64))
		return Int64GetDatum((int64) bytes_take64(&value));
	if (value.size == sizeof(int32))
		return Int32GetDatum((int32) bytes_take32(&value));
	if (value.size == sizeof(int16))
		return Int16GetDatum((int16) ((uint8) value.data[0] << 8 | (uint8) value.data[1]));
	return BoolGetDatum(bytes_take8(&value) != 0);
}

/* Returns the text form, or NULL for a value that is null or absent. */
char *
value_to_text(Oid binary_type, Bytes value)
{
	Oid function;
	bool is_varlena;

	if (value.size < 0)
		return NULL;
	if (binary_type == JSONBOID)
		bytes_take8(&value);
	if (holds_text(binary_type))
		return pnstrdup(value.data, value.size);
	getTypeOutputInfo(binary_type, &function, &is_varlena);
	return OidOutputFunctionCall(function, value_to_datum(binary_type, binary_type, value));
}

static bool
is_json_literal(Oid type, const char *text)
{
	switch (type)
	{
		case FLOAT4OID:
		case FLOAT8OID:
		case INT2OID:
		case INT4OID:
		case INT8OID:
		case NUMERICOID:
			/* Not NaN or an infinity. */
			return isdigit((unsigned char) text[strlen(text) - 1]);
		default:
			return type == JSONBOID;
	}
}

/* Adds a value, given by its text form, to a JSON object that is still open. */
void
value_append_json(StringInfo object, const char *name, Oid type, const char *text)
{
	if (object->data[object->len - 1] != '{')
		appendStringInfoString(object, ", ");
	escape_json(object, name);
	appendStringInfoString(object, ": ");
	if (text == NULL)
		appendStringInfoString(object, "null");
	else if (type == BOOLOID)
		appendStringInfoString(object, text[0] == 't' ? "true" : "false");
	else if (is_json_literal(type, text))
		appendStringInfoString(object, text);
	else
		escape_json(object, text);
}
