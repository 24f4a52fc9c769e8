/*
 * digest.c
 *	  The SQL by which either side sums up or lists the rows of a table.
 *
 * Each row has a 64-bit hash of its values and an identity, which stands for its key.  Neither
 * depends on a collation.  A bucket's digest is the count and the sum of its rows' hashes.
 *
 * A type's own hash function is used only where it tells all values apart: most call 1.0 and 1.00,
 * or 0 and -0, the same, and some fold 64 bits into 32.  The rest is hashed as text.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_type.h"
#include "port/pg_bitutils.h"
#include "utils/builtins.h"

#include "sync/digest.h"

#define MOST_BUCKETS 65536

/* Digests and listings then move about the same amount when this many rows differ. */
#define EXPECTED_DIFFERENCES 100

/* Keys that are spread more thinly could crowd into a few ranges. */
#define SPARSEST_RANGE 100

static bool
is_string_type(Oid type)
{
	return type == TEXTOID || type == VARCHAROID;
}

/* The type in which a column is compared: the subscriber's, or none if that is not built in. */
static Oid
compared_type(const Target *target, int column)
{
	return value_binary_type(target->columns[column].type);
}

/* The column as the subscriber should have it, where its type there differs. */
static const char *
column_value(const Target *target, int column, Side side)
{
	const TargetColumn *there = &target->columns[column];
	const ShapeColumn *here = &target->shape->columns[column];
	Oid type = compared_type(target, column);
	char *value = psprintf("t.%s", there->name);
	char *text;

	if (side == SIDE_SUBSCRIBER || !OidIsValid(type))
		return value;
	if (type == here->binary_type && (here->typmod == there->typmod || is_string_type(type)))
		return value;
	text = psprintf("CASE num_nulls(%s) WHEN 0 THEN format('%%s', %s) END", value, value);
	if (is_string_type(type))
		return text;

	/* This runs on the publisher, so the subscriber's name for the type must not go into it. */
	return psprintf("(%s)::%s", text, format_type_with_typemod(type, there->typmod));
}

static char *
hash_by_own_function(const char *value, int seed)
{
	return psprintf("hash_array_extended(ARRAY[%s], %d)", value, seed);
}

static char *
hash_text(const Digest *digest, const char *text, int seed)
{
	if (digest->converts_text)
		return hash_by_own_function(psprintf("convert_to(%s, 'UTF8')", text), seed);
	return psprintf("hashtextextended(%s COLLATE \"C\", %d)", text, seed);
}

/* The result may be NULL only if the value is. */
static char *
hash_column(const Digest *digest, int column, Side side)
{
	const char *value = column_value(digest->target, column, side);
	int seed = column + 1;

	switch (compared_type(digest->target, column))
	{
		case INT2OID:
		case INT4OID:
			return psprintf("hashint4extended(%s, %d)", value, seed);
		case INT8OID:
			return psprintf("hashint4extended(%d, %s)", -seed, value);
		case BOOLOID:
		case BYTEAOID:
		case DATEOID:
		case UUIDOID:
			return psprintf("CASE WHEN %s IS NOT NULL THEN %s END", value,
							hash_by_own_function(value, seed));
		case FLOAT4OID:
		case FLOAT8OID:
		case JSONBOID:
		case JSONOID:
		case NUMERICOID:
		case TEXTOID:
		case VARCHAROID:
			return hash_text(digest, psprintf("%s::text", value), seed);
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			/* In these years a float8 holds every microsecond. */
			return psprintf("CASE WHEN %s BETWEEN '1800-01-01' AND '2200-01-01'"
							" THEN hashfloat8extended(date_part('epoch', %s), %d) ELSE %s END",
							value, value, seed,
							hash_text(digest, psprintf("%s::text", value), seed));
		default:
			return hash_text(digest, psprintf("ROW(%s)::text", value), seed);
	}
}

/* Without the last step, a sum would not notice two rows that have swapped a value. */
static char *
hash_columns(const Digest *digest, Side side, bool key_only)
{
	const Shape *shape = digest->target->shape;
	StringInfo sql = makeStringInfo();

	appendStringInfoString(sql, "hashint4extended(0, 0");
	for (int i = 0; i < shape->ncolumns; i++)
		if (shape->columns[i].is_key || !key_only)
			appendStringInfo(sql, " # coalesce(%s, %d)", hash_column(digest, i, side), i + 1);
	appendStringInfoChar(sql, ')');
	return sql->data;
}

static const char *
range_key(const Digest *digest)
{
	return digest->target->columns[digest->target->keys[0]].name;
}

/* Keys beyond the publisher's own share the first or the last range. */
static char *
bucket_expression(const Digest *digest, Side side)
{
	if (!digest->by_range)
		return psprintf("%s & %d", hash_columns(digest, side, true), digest->nbuckets - 1);
	return psprintf("(least(greatest(t.%s, '" INT64_FORMAT "'::bigint), '" INT64_FORMAT "'::bigint)"
					" - '" INT64_FORMAT "'::bigint) >> %d",
					range_key(digest), digest->lowest, digest->highest, digest->lowest,
					digest->shift);
}

static char *
rows_of(const Digest *digest, Side side)
{
	const Target *target = digest->target;

	if (side == SIDE_SUBSCRIBER)
		return psprintf("%s t WHERE (%s) AND (%s)", target->relation, target_scope(target),
						digest->condition);
	return psprintf("ONLY %s t WHERE (%s) AND (%s)", target->shape->name,
					digest->published ? digest->published : "true", digest->condition);
}

/*
 * Those of the rows that pass a test on their hash.  That casts to the subscriber's types, so it
 * must not be planned to run before a filter: a withheld value need not fit.
 */
static char *
hashed_rows_of(const Digest *digest, Side side, const char *test)
{
	if (side == SIDE_SUBSCRIBER || digest->published == NULL)
		return psprintf("%s AND %s", rows_of(digest, side), test);
	return psprintf("(SELECT t.ctid, t.* FROM %s OFFSET 0) t WHERE %s", rows_of(digest, side),
					test);
}

/* Returns the publisher's query for the ends of an integer key, or NULL if there is none. */
char *
digest_bounds_query(const Digest *digest)
{
	const Target *target = digest->target;

	if (!target->has_unique_key || target->nkeys != 1 ||
		target->columns[target->keys[0]].is_nullable ||
		!is_integer_type(target->columns[target->keys[0]].type) ||
		!is_integer_type(target->shape->columns[target->keys[0]].binary_type))
		return NULL;

	/* The subscriber gets to see them, so they must be those of rows that are published. */
	return psprintf("SELECT min(t.%s), max(t.%s) FROM ONLY %s t WHERE %s", range_key(digest),
					range_key(digest), target->shape->name,
					digest->published ? digest->published : "true");
}

/* rows is an estimate; bounds is the result of digest_bounds_query(), or NULL. */
void
digest_choose_buckets(Digest *digest, double rows, const Rows *bounds)
{
	double wanted = Min(sqrt(rows * EXPECTED_DIFFERENCES), rows / 8);
	uint64 span;

	digest->nbuckets = (int) pg_nextpower2_32((uint32) Max(Min(wanted, MOST_BUCKETS), 1));
	if (bounds == NULL || rows_text(bounds, 0, "min") == NULL)
		return;
	digest->lowest = rows_integer(bounds, 0, "min");
	digest->highest = rows_integer(bounds, 0, "max");
	span = (uint64) digest->highest - (uint64) digest->lowest;
	digest->by_range = (double) span <= rows * SPARSEST_RANGE;
	if (!digest->by_range)
		return;
	while (span >> digest->shift >= (uint64) digest->nbuckets)
		digest->shift++;
	digest->nbuckets = (int) (span >> digest->shift) + 1;
}

char *
digest_count_query(const Digest *digest, Side side)
{
	return psprintf("SELECT count(*) FROM %s", rows_of(digest, side));
}

/* The columns are bucket, count and sum. */
char *
digest_sums_query(const Digest *digest, Side side)
{
	return psprintf("SELECT %s AS bucket, count(*), sum(%s) FROM %s GROUP BY 1",
					bucket_expression(digest, side), hash_columns(digest, side, false),
					rows_of(digest, side));
}

/* A query for the first and last key of each run of neighbouring buckets. */
static char *
ranges_query(const Digest *digest, const Bitmapset *buckets)
{
	StringInfo firsts = makeStringInfo();
	StringInfo lasts = makeStringInfo();

	for (int end = -1, first; (first = bms_next_member(buckets, end)) >= 0;)
	{
		const char *separator = firsts->len > 0 ? "," : "";

		for (end = first + 1; bms_is_member(end, buckets);)
			end++;
		appendStringInfo(firsts, "%s" INT64_FORMAT, separator,
						 first == 0 ? PG_INT64_MIN
									: digest->lowest + ((int64) first << digest->shift));
		appendStringInfo(lasts, "%s" INT64_FORMAT, separator,
						 end == digest->nbuckets
							 ? PG_INT64_MAX
							 : digest->lowest + ((int64) end << digest->shift) - 1);
	}
	return psprintf("SELECT unnest('{%s}'::bigint[]) AS first, unnest('{%s}'::bigint[]) AS last",
					firsts->data, lasts->data);
}

/* The identity, the hash, the publisher's ctid, and then the key's columns. */
static char *
listed_columns(const Digest *digest, Side side)
{
	const Target *target = digest->target;
	StringInfo columns = makeStringInfo();

	appendStringInfo(columns, "%s, %s, %s",
					 digest->by_range ? psprintf("t.%s::bigint", range_key(digest))
									  : hash_columns(digest, side, true),
					 hash_columns(digest, side, false),
					 side == SIDE_PUBLISHER ? "t.ctid" : "NULL::tid");
	for (int i = 0; i < target->shape->ncolumns; i++)
		if (target->shape->columns[i].is_key)
			appendStringInfo(columns, ", t.%s", target->columns[i].name);
	return columns->data;
}

/* Those of the subscriber's listings, as a column definition list. */
char *
digest_listed_types(const Digest *digest)
{
	const Target *target = digest->target;
	StringInfo types = makeStringInfo();

	appendStringInfoString(types, "identity bigint, hash bigint, tid tid");
	for (int i = 0; i < target->shape->ncolumns; i++)
		if (target->shape->columns[i].is_key)
			appendStringInfo(types, ", k%d %s", i, target->columns[i].declared_type);
	return types->data;
}

/* Lists the rows with the given identities, whatever the condition says. */
char *
digest_lookup_query(const Digest *digest, Side side, const char *identities)
{
	Digest unconditioned = *digest;
	char *test =
		psprintf("%s = ANY ('{%s}'::bigint[])", hash_columns(digest, side, true), identities);

	unconditioned.condition = "true";
	return psprintf("SELECT %s FROM %s ORDER BY 1, 2", listed_columns(digest, side),
					hashed_rows_of(&unconditioned, side, test));
}

/* Lists the rows of some buckets. */
char *
digest_list_query(const Digest *digest, Side side, const Bitmapset *buckets)
{
	char *columns = listed_columns(digest, side);
	StringInfo members = makeStringInfo();
	char *test;

	if (digest->by_range)
		return psprintf(
			"SELECT listed.* FROM (%s) r, LATERAL (SELECT %s FROM %s AND t.%s BETWEEN r.first AND r.last"
			" OFFSET 0) listed ORDER BY 1, 2",
			ranges_query(digest, buckets), columns, rows_of(digest, side), range_key(digest));

	for (int bucket = -1; (bucket = bms_next_member(buckets, bucket)) >= 0;)
		appendStringInfo(members, "%s%d", members->len > 0 ? "," : "", bucket);
	test =
		psprintf("(%s) = ANY ('{%s}'::bigint[])", bucket_expression(digest, side), members->data);
	return psprintf("SELECT %s FROM %s ORDER BY 1, 2", columns, hashed_rows_of(digest, side, test));
}
