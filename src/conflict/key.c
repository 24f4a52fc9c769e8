/*
 * key.c
 *	  The bytes by which versions name a row.
 *
 * Keys that the index takes for equal must have the same bytes, in any session and on any node, and
 * still after a column has been widened.  Nothing is ever read back from them.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/nbtree.h"
#include "catalog/pg_index.h"
#include "catalog/pg_type.h"
#include "common/md5.h"
#include "utils/lsyscache.h"
#include "utils/numeric.h"
#include "utils/rel.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "compat.h"
#include "conflict/key.h"
#include "format/shape.h"

/* A longer key is replaced by its digest. */
#define LONGEST_KEY 128

typedef enum KeyMethod
{
	KEY_BY_IMAGE,
	KEY_BY_TEXT,   /* an enum's OIDs differ between nodes */
	KEY_BY_DIGITS, /* 1.0 is 1.00 */
	KEY_BY_HASH	   /* 0 is -0, a day is 24 hours, and text may ignore case */
} KeyMethod;

typedef struct KeyColumn
{
	AttrNumber attnum;
	KeyMethod method;
	TypeCacheEntry *type;
	Oid collation;
	Oid output;
} KeyColumn;

struct KeyEncoder
{
	int ncolumns;
	KeyColumn columns[FLEXIBLE_ARRAY_MEMBER];
};

static KeyMethod
method_for(const TypeCacheEntry *type, Oid collation)
{
	Oid id = type->type_id;

	if (type->typtype == TYPTYPE_ENUM || type_is_enum(type->typelem))
		return KEY_BY_TEXT;
	if (id == NUMERICOID)
		return KEY_BY_DIGITS;
	if (id == TEXTOID || id == VARCHAROID)
		return get_collation_isdeterministic(collation) ? KEY_BY_IMAGE : KEY_BY_HASH;
	if (!OidIsValid(collation) && id != INTERVALOID &&
		OidIsValid(get_opfamily_proc(type->btree_opf, type->btree_opintype, type->btree_opintype,
									 BTEQUALIMAGE_PROC)))
		return KEY_BY_IMAGE;
	return OidIsValid(type->hash_extended_proc) ? KEY_BY_HASH : KEY_BY_TEXT;
}

/*
 * Returns NULL if the table has no primary key.  Of other keys, two nodes could choose differently.
 */
KeyEncoder *
key_create_encoder(Relation relation)
{
	Oid index = shape_key_index(relation);
	HeapTuple tuple =
		index == relation->rd_pkindex ? SearchSysCache1(INDEXRELID, ObjectIdGetDatum(index)) : NULL;
	Form_pg_index form;
	KeyEncoder *encoder;
	oidvector *collations;
	bool is_null;

	if (!HeapTupleIsValid(tuple))
		return NULL;
	form = (Form_pg_index) GETSTRUCT(tuple);
	collations = (oidvector *) DatumGetPointer(
		SysCacheGetAttr(INDEXRELID, tuple, Anum_pg_index_indcollation, &is_null));
	encoder = palloc(offsetof(KeyEncoder, columns) + form->indnkeyatts * sizeof(KeyColumn));
	encoder->ncolumns = form->indnkeyatts;
	for (int i = 0; i < encoder->ncolumns; i++)
	{
		AttrNumber attnum = form->indkey.values[i];
		Oid type = getBaseType(TupleDescAttr(RelationGetDescr(relation), attnum - 1)->atttypid);
		TypeCacheEntry *entry =
			lookup_type_cache(type, TYPECACHE_HASH_EXTENDED_PROC | TYPECACHE_BTREE_OPFAMILY);
		KeyColumn *column = &encoder->columns[i];
		bool is_varlena;

		*column = (KeyColumn){attnum, method_for(entry, collations->values[i]), entry,
							  collations->values[i]};
		getTypeOutputInfo(type, &column->output, &is_varlena);
	}
	ReleaseSysCache(tuple);
	return encoder;
}

static void
put_image(const TypeCacheEntry *type, Datum datum, StringInfo out)
{
	if (type->typlen == -1)
	{
		struct varlena *content = PG_DETOAST_DATUM_PACKED(datum);

		bytes_put_sized(out, VARDATA_ANY(content), VARSIZE_ANY_EXHDR(content));
	}
	else if (!type->typbyval)
		bytes_put(out, DatumGetPointer(datum), type->typlen);
	else if (type->typlen == sizeof(int64))
		bytes_put64(out, DatumGetInt64(datum));
	else if (type->typlen == sizeof(int32))
		bytes_put64(out, DatumGetInt32(datum));
	else
		bytes_put64(out,
					type->typlen == sizeof(int16) ? DatumGetInt16(datum) : DatumGetUInt8(datum));
}

static void
put_column(const KeyColumn *column, Datum datum, StringInfo out)
{
	switch (column->method)
	{
		case KEY_BY_IMAGE:
			put_image(column->type, datum, out);
			break;
		case KEY_BY_TEXT:
			bytes_put_string(out, OidOutputFunctionCall(column->output, datum));
			break;
		case KEY_BY_DIGITS:
			bytes_put_string(out, numeric_normalize(DatumGetNumeric(datum)));
			break;
		case KEY_BY_HASH:
			bytes_put64(out, DatumGetUInt64(OidFunctionCall2Coll(column->type->hash_extended_proc,
																 column->collation, datum,
																 UInt64GetDatum(0))));
			break;
	}
}

/* Appends the key of a row of the table.  Leaks into the current memory context. */
void
key_encode(const KeyEncoder *encoder, TupleTableSlot *slot, StringInfo out)
{
	uint8 digest[MD5_DIGEST_LENGTH];
	const char *failure;
	int start = out->len;

	for (int i = 0; i < encoder->ncolumns; i++)
	{
		bool is_null;
		Datum datum = slot_getattr(slot, encoder->columns[i].attnum, &is_null);

		if (is_null)
			ereport(ERROR, errcode(ERRCODE_NOT_NULL_VIOLATION),
					errmsg("a row lacks a value for a column of its key"));
		put_column(&encoder->columns[i], datum, out);
	}
	if (out->len - start <= LONGEST_KEY)
		return;
	if (!pg_md5_binary(out->data + start, out->len - start, digest, &failure))
		elog(ERROR, "could not compute the digest of a key: %s", failure);
	out->len = start;
	bytes_put(out, digest, sizeof(digest));
}
