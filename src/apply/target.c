/*
 * target.c
 *	  How one shape of a published table fits its table on the subscriber.
 *
 * Columns are matched by name.  A table that cannot hold the publisher's rows exactly is refused
 * here, as far as that can be known without the values.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/datetime.h"
#include "utils/memutils.h"

#include "apply/target.h"
#include "remote/pipeline.h"

/*
 * COPY is faster for each row than INSERT, but costs two round trips more.  It takes a few rows to
 * make up for each microsecond of one.
 */
#define SMALLEST_COPY 100
#define COPIED_ROWS_PER_MICROSECOND 3

static const char table_query[] =
	"SELECT c.oid, c.relkind = 'p' AS is_partitioned,"
	" " TARGET_SIGNATURE(
		TARGET_HAS_CODE) " AS signature, " TARGET_KEEPS_ORDER " AS keeps_order,"
						 " c.relkind = 'r' AND has_table_privilege(c.oid, 'TRUNCATE') AND NOT c.relhastriggers"
						 "  AS can_freeze,"
						 " c.relkind = 'r' AND (SELECT count(*) = 1 AND bool_and(NOT EXISTS (SELECT FROM pg_collation"
						 "  WHERE oid = ANY (indcollation) AND NOT collisdeterministic)) FROM pg_index"
						 "  WHERE indrelid = c.oid AND (indisunique OR indisexclusion)) AS has_one_exact_index,"
						 " EXISTS (SELECT FROM pg_index k, pg_index i WHERE k.indrelid = c.oid AND i.indrelid = c.oid"
						 "  AND k.indisunique AND k.indkey[0] = ANY (i.indkey) AND k.indkey[0] <> i.indkey[0])"
						 "  AS has_rival_index,"
						 " concat_ws(', ', VARIADIC ARRAY(SELECT p FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) p"
						 "  WHERE NOT has_table_privilege(c.oid, p))) AS missing_rights,"
						 " relforcerowsecurity, row_security_active(c.oid) AS is_restricted, quote_ident(current_user) AS role,"
						 " (SELECT relowner::regrole FROM pg_class r WHERE r.oid = c.oid AND " TARGET_HAS_LESSER_OWNER
						 ") AS owner,"
						 " (SELECT " TARGET_HAS_CODE
						 " FROM pg_class r WHERE r.oid = c.oid) AS has_code"
						 " FROM pg_class c WHERE c.oid = to_regclass($1) AND c.relkind IN ('r', 'p')";

/* What the owner must be lent to read and write its own table: see script_loans(). */
static const char needs_query[] =
	"WITH RECURSIVE types(id) AS (SELECT atttypid FROM pg_attribute WHERE attrelid = to_regclass($1)"
	" UNION SELECT unnest(ARRAY[typbasetype, typelem]) FROM types,"
	"  LATERAL (SELECT * FROM pg_type WHERE oid = id OFFSET 0) t)"
	" SELECT array_agg(need) AS needs FROM pg_class c, LATERAL ("
	" SELECT 'USAGE ON SCHEMA ' || n::regnamespace FROM (SELECT relnamespace UNION"
	"  SELECT (SELECT typnamespace FROM pg_type WHERE oid = id) FROM types) s(n)"
	"  WHERE NOT has_schema_privilege(relowner, n, 'USAGE')"
	" UNION ALL SELECT format('%s ON TABLE %s', p, c.oid::regclass)"
	"  FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) p"
	"  WHERE NOT has_table_privilege(relowner, c.oid, p)"
	" UNION ALL SELECT 'ROWS ON TABLE ' || c.oid::regclass WHERE relforcerowsecurity) n(need)"
	" WHERE c.oid = to_regclass($1) AND NOT pg_has_role(relowner, current_user, 'MEMBER')";

/* A name without a schema is looked for beside the table, and then in public. */
static const char routine_query[] =
	"SELECT format('%s %s.%I', CASE prokind WHEN 'p' THEN 'CALL' ELSE 'SELECT' END,"
	" pronamespace::regnamespace, proname) AS invocation,"
	" format('pg_catalog, %s, pg_temp', pronamespace::regnamespace) AS search_path"
	" FROM pg_proc, pg_class c, parse_ident($2) parts WHERE c.oid = $1"
	" AND proname = parts[cardinality(parts)] AND pronargs = $3 AND proargtypes[0] = c.reltype"
	" AND CASE cardinality(parts) WHEN 1 THEN pronamespace IN (relnamespace, to_regnamespace('public'))"
	" ELSE pronamespace = to_regnamespace(quote_ident(parts[1])) END"
	" ORDER BY pronamespace = relnamespace DESC LIMIT 1";

static const char columns_query[] =
	"WITH RECURSIVE a AS ("
	" SELECT attnum, attname, attnotnull, attgenerated, attidentity, atttypid, atttypmod"
	"  FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped"
	" UNION ALL"
	" SELECT attnum, attname, attnotnull, attgenerated, attidentity, typbasetype, typtypmod"
	"  FROM a, LATERAL (SELECT * FROM pg_type WHERE oid = atttypid OFFSET 0) t WHERE typtype = 'd')"
	" SELECT attname, atttypid, atttypmod, NOT attnotnull AS is_nullable,"
	" attgenerated <> '' AS is_generated, attidentity = 'a' AS is_always_identity,"
	" format_type(atttypid, -1) AS base_type, format_type(atttypid, atttypmod) AS exact_type,"
	" typtype = 'e' AS is_enum, typarray = 0 AS is_array, typelem,"
	" EXISTS (SELECT FROM pg_index WHERE indrelid = to_regclass($1) AND indkey[0] = a.attnum"
	"  AND indisvalid AND indpred IS NULL OFFSET 0) AS leads_index,"
	" (SELECT format_type(atttypid, atttypmod) FROM pg_attribute"
	"  WHERE attrelid = to_regclass($1) AND attnum = a.attnum) AS declared_type"
	" FROM a, LATERAL (SELECT * FROM pg_type WHERE oid = atttypid OFFSET 0) t"
	" WHERE typtype <> 'd' ORDER BY attnum";

/* One row for each column of each unique index on plain columns. */
static const char keys_query[] =
	"SELECT indexrelid::regclass AS index, indimmediate, indnkeyatts, indnullsnotdistinct,"
	" (SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum = indkey[n]),"
	" nullif(indcollation[n], 0)::regcollation AS collation,"
	" (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator"
	"  WHERE oid = (SELECT (SELECT amopopr FROM pg_amop WHERE amopfamily = opcfamily"
	"   AND amoplefttype = opcintype AND amoprighttype = opcintype AND amopstrategy = 3)"
	"   FROM pg_opclass WHERE oid = indclass[n])) AS equality"
	" FROM pg_index, generate_series(0, indnkeyatts - 1) n"
	" WHERE indrelid = to_regclass($1) AND indisunique AND NOT indisexclusion AND indisvalid"
	" AND indpred IS NULL AND indexprs IS NULL ORDER BY indisprimary DESC, indexrelid, n";

/* A newer subscriber has reserved a word that this server may not know. */
static const char *
quote_column(const char *name)
{
	return strcmp(name, "system_user") == 0 ? "\"system_user\"" : quote_identifier(name);
}

static int
find_shape_column(const Shape *shape, const char *name)
{
	for (int i = 0; i < shape->ncolumns; i++)
		if (strcmp(shape->columns[i].name, name) == 0)
			return i;
	return -1;
}

static int
scale_of(int32 typmod)
{
	return typmod < 0 ? PG_INT32_MAX : (((typmod - VARHDRSZ) & 0x7ff) ^ 1024) - 1024;
}

static int
time_precision(int32 typmod)
{
	return typmod < 0 ? MAX_TIMESTAMP_PRECISION : typmod;
}

/* Most types refuse a value that does not fit.  These would round or clip it without a word. */
static bool
may_lose_silently(const ShapeColumn *source, Oid type, int32 typmod)
{
	Oid source_type = source->binary_type;

	switch (type)
	{
		case NUMERICOID:
			if (is_integer_type(source_type))
				return scale_of(typmod) < 0;
			return scale_of(typmod) < scale_of(source_type == type ? source->typmod : -1);
		case FLOAT4OID:
			return source_type != type && source_type != INT2OID;
		case FLOAT8OID:
			return source_type != type && source_type != FLOAT4OID && source_type != INT2OID &&
				   source_type != INT4OID;
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
		case TIMEOID:
		case TIMETZOID:
			if (source_type == type)
				return time_precision(typmod) < time_precision(source->typmod);
			return source_type != DATEOID || type != TIMESTAMPOID;
		case INTERVALOID:
			return typmod >= 0 && (source_type != type || typmod != source->typmod);
		case CASHOID:
		case DATEOID:
			return source_type != type;
		case CHAROID:
		case NAMEOID:
			return OidIsValid(source_type);
		default:
			return false;
	}
}

static bool
is_plain_type(Oid type)
{
	return is_integer_type(type) || type == TEXTOID || type == VARCHAROID || type == UUIDOID ||
		   type == DATEOID || type == TIMESTAMPOID || type == TIMESTAMPTZOID;
}

static void
read_column(Target *target, int index, const RemoteRows *rows, int row)
{
	const ShapeColumn *source = &target->shape->columns[index];
	TargetColumn *column = &target->columns[index];
	Oid type = (Oid) remote_integer(rows, row, "atttypid");
	int32 typmod = (int32) remote_integer(rows, row, "atttypmod");
	bool is_binary = OidIsValid(source->binary_type);

	column->name = quote_column(source->name);
	column->base_type = pstrdup(remote_string(rows, row, "base_type"));
	column->declared_type = pstrdup(remote_string(rows, row, "declared_type"));
	column->exact_type = pstrdup(remote_string(rows, row, "exact_type"));
	column->wire_type = type == source->binary_type ? type : TEXTOID;
	column->is_converted = is_binary && type != source->binary_type;
	column->is_array = remote_boolean(rows, row, "is_array");
	column->is_nullable = remote_boolean(rows, row, "is_nullable");
	column->is_generated = remote_boolean(rows, row, "is_generated");
	column->is_always_identity = remote_boolean(rows, row, "is_always_identity");
	column->leads_index = remote_boolean(rows, row, "leads_index");
	column->is_plain = is_plain_type(type);
	column->type = type;
	column->typmod = typmod;

	if (column->is_generated && !source->is_generated)
		ereport(
			ERROR, errcode(ERRCODE_GENERATED_ALWAYS),
			errmsg("column %s of table %s is generated on the subscriber, but not on the publisher",
				   column->name, target->name),
			errhint("On the subscriber, run: ALTER TABLE %s ALTER COLUMN %s DROP EXPRESSION;",
					target->name, column->name));
	if ((is_binary || strcmp(source->declared_type, column->declared_type) != 0) &&
		may_lose_silently(
			source, column->is_array ? (Oid) remote_integer(rows, row, "typelem") : type, typmod))
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("column %s of table %s has type %s on the subscriber, which would change "
					   "values of type %s",
					   column->name, target->name, column->exact_type, source->declared_type),
				errhint("On the subscriber, run: ALTER TABLE %s ALTER COLUMN %s TYPE %s;",
						target->name, column->name, source->declared_type));
	if (column->is_converted || (is_binary && typmod != source->typmod))
		target->type_differences = psprintf(
			"%sColumn %s is %s on the publisher and %s on the subscriber. ",
			target->type_differences, column->name, source->declared_type, column->exact_type);

	/* An enum's binary form is its text. */
	if (!column->is_generated && type != source->binary_type &&
		(is_binary || !remote_boolean(rows, row, "is_enum")))
		target->can_copy = false;
}

static void
read_columns(Target *target, const RemoteRows *rows)
{
	const Shape *shape = target->shape;
	int written = 0;

	target->columns = palloc0(shape->ncolumns * sizeof(TargetColumn));
	for (int row = 0; row < remote_count(rows); row++)
	{
		const char *name = remote_string(rows, row, "attname");
		int index = find_shape_column(shape, name);

		target->row_type = lappend_int(target->row_type, index);
		if (index >= 0)
			read_column(target, index, rows, row);
		else if (!remote_boolean(rows, row, "is_generated"))
			target->extra_columns = lappend(target->extra_columns, pstrdup(quote_column(name)));
	}
	for (int i = 0; i < shape->ncolumns; i++)
	{
		const char *name = quote_column(shape->columns[i].name);

		if (target->columns[i].name == NULL)
			ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
					errmsg("table %s has no column %s on the subscriber", target->name, name),
					errhint("On the subscriber, run: ALTER TABLE %s ADD COLUMN %s %s;",
							target->name, name, shape->columns[i].declared_type));
		written += !target->columns[i].is_generated;
		if (shape->columns[i].is_key)
			target->keys[target->nkeys++] = i;
	}
	target->can_copy &= written > 0;
}

/* Takes the index in rows [first, end) as the key if it is on exactly the publisher's key. */
static void
consider_key(Target *target, const RemoteRows *rows, int first, int end)
{
	Bitmapset *covered = NULL;

	for (int row = first; row < end; row++)
	{
		int index = find_shape_column(target->shape, remote_string(rows, row, "attname"));

		if (index < 0 || !target->shape->columns[index].is_key)
			return;
		covered = bms_add_member(covered, index);
	}
	if (bms_num_members(covered) != target->nkeys || end - first != target->nkeys)
		return;
	for (int row = first; row < end; row++)
	{
		int index = find_shape_column(target->shape, remote_string(rows, row, "attname"));
		const char *collation = remote_text(rows, row, "collation");

		target->keys[row - first] = index;
		target->columns[index].equality = pstrdup(remote_string(rows, row, "equality"));
		target->columns[index].collation = collation ? psprintf(" COLLATE %s", collation) : "";
	}
	target->has_unique_key = true;
}

static void
add_deferrable_key(Target *target, const RemoteRows *rows, int first, int end)
{
	DeferrableKey *key = palloc0(sizeof(DeferrableKey));
	int leading = find_shape_column(target->shape, remote_string(rows, first, "attname"));
	bool nulls_collide = remote_boolean(rows, first, "indnullsnotdistinct");

	key->name = pstrdup(remote_string(rows, first, "index"));
	key->columns = "";
	for (int row = first; row < end; row++)
		key->columns = psprintf("%s%s%s", key->columns, row > first ? ", " : "",
								quote_column(remote_string(rows, row, "attname")));
	key->comparable = nulls_collide ? "true" : psprintf("num_nulls(%s) = 0", key->columns);
	key->first_column =
		leading >= 0 && !nulls_collide &&
				(target->columns[leading].is_plain || target->columns[leading].wire_type != TEXTOID)
			? leading
			: -1;
	target->deferrable_keys = lappend(target->deferrable_keys, key);
}

static void
read_keys(Target *target, const RemoteRows *rows)
{
	for (int first = 0, end; first < remote_count(rows); first = end)
	{
		end = first + (int) remote_integer(rows, first, "indnkeyatts");
		if (end <= first || end > remote_count(rows))
			remote_report_nonsense();
		if (!remote_boolean(rows, first, "indimmediate"))
			add_deferrable_key(target, rows, first, end);
		else if (target->shape->identity == IDENTITY_KEY && !target->has_unique_key)
			consider_key(target, rows, first, end);
	}
	target->keys_adjoin = target->nkeys > 0;
	for (int i = 1; i < target->nkeys; i++)
		target->keys_adjoin &= target->keys[i] == target->keys[i - 1] + 1;
}

static bool
has_bytewise_key(const Target *target)
{
	for (int i = 0; i < target->nkeys && target->has_unique_key; i++)
	{
		const TargetColumn *column = &target->columns[target->keys[i]];
		Oid source_type = target->shape->columns[target->keys[i]].binary_type;

		if (!is_plain_type(column->type) ||
			strcmp(column->equality, "OPERATOR(pg_catalog.=)") != 0 ||
			(source_type != column->type &&
			 !(is_integer_type(source_type) && is_integer_type(column->type))))
			return false;
	}
	return target->has_unique_key;
}

/* Every partition would be searched for all of them. */
static bool
can_scan_keys(const Target *target, bool is_partitioned)
{
	const TargetColumn *key;

	if (!target->has_unique_key || target->nkeys > 1 || is_partitioned)
		return false;
	key = &target->columns[target->keys[0]];
	return key->wire_type == key->type;
}

static void
check_table(const char *name, const RemoteRows *table)
{
	if (remote_count(table) == 0)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("table %s does not exist on the subscriber", name),
				errhint("Create it there, or rename it as on the publisher."));
	if (remote_string(table, 0, "missing_rights")[0] != '\0')
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied for table %s on the subscriber", name),
				errhint("On the subscriber, run: GRANT %s ON %s TO %s;",
						remote_string(table, 0, "missing_rights"), name,
						remote_string(table, 0, "role")));
	if (remote_boolean(table, 0, "is_restricted"))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("row-level security would hide rows of table %s on the subscriber", name),
				errhint("On the subscriber, run: ALTER ROLE %s BYPASSRLS;",
						remote_string(table, 0, "role")));
}

static Routine
find_routine(Remote *remote, const Target *target, Operation operation)
{
	const char *name = article_routine(&target->options, operation);
	bool is_update = operation == OPERATION_UPDATE;
	RemoteRows *rows;

	if (name == NULL || article_ignores(&target->options, operation))
		return (Routine){0};
	rows = remote_query(
		remote, routine_query,
		PARAMETERS(integer_to_text(target->remote_relid), name, is_update ? "2" : "1"));
	if (remote_count(rows) == 0)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_FUNCTION),
				errmsg("routine %s(%s%s%s) does not exist on the subscriber", name, target->name,
					   is_update ? ", " : "", is_update ? target->name : ""),
				errhint("Create it there; replicate.script_publication() writes a template."));
	return (Routine){remote_string(rows, 0, "invocation"), remote_string(rows, 0, "search_path")};
}

static void
find_routines(Remote *remote, Target *target)
{
	target->on_insert = find_routine(remote, target, OPERATION_INSERT);
	target->on_update = find_routine(remote, target, OPERATION_UPDATE);
	target->on_delete = find_routine(remote, target, OPERATION_DELETE);
	if (target->on_insert.invocation || target->on_update.invocation ||
		target->on_delete.invocation)
	{
		target->keeps_order = true;
		target->runs_as_owner = target->owner != NULL;
	}
}

static void
read_owner(Target *target, const RemoteRows *table, const RemoteRows *needs)
{
	if (remote_text(table, 0, "owner") == NULL)
		return;
	target->owner = pstrdup(remote_text(table, 0, "owner"));
	if (remote_text(needs, 0, "needs") != NULL)
		target->owner_needs = pstrdup(remote_text(needs, 0, "needs"));

	/* Columns that only the subscriber has get their defaults. */
	target->runs_as_owner = remote_boolean(table, 0, "has_code") || target->extra_columns != NIL;
}

/* Fills in all that the publisher knows. */
Target *
target_create(const Subscription *subscription, const Article *article, Bytes encoded_shape)
{
	Target *target = palloc0(sizeof(Target));
	ArticleOptions *options = &target->options;
	const ShapeArticle *published;
	bool began = catalog_begin();

	target->context = CurrentMemoryContext;
	target->other_shape = target;
	target->encoded_shape.data =
		memcpy(palloc(encoded_shape.size), encoded_shape.data, encoded_shape.size);
	target->encoded_shape.size = encoded_shape.size;
	target->shape = target->source = shape_decode(encoded_shape);

	published = shape_find_article(target->source->articles, subscription->publication);
	if (published == NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("table %s is no longer published", target->source->name),
				errhint("Try again."));
	target->article = published->id;
	*options = article_load_options(published->version);
	if (options->columns != NULL)
		target->shape = shape_narrow(target->source, options->columns);
	if (options->filter != NULL)
		target->filter = filter_create(options, subscription->parameters, target->source);
	target->is_selective = published->version != 0 || subscription->has_joins;

	/* If renames are left to the DBA, changes that were queued before one follow it too. */
	target->name =
		!subscription->replicates_ddl && article != NULL ? article->target : target->source->name;
	if (options->target != NULL)
		target->name = options->target;
	catalog_end(began);
	return target;
}

/* Sends the queries for a description, which is complete when the pipeline has been finished. */
void
target_ask(Remote *remote, const Target *target, Description *description)
{
	Arguments name = {PARAMETERS(target->name)};

	pipeline_fetch(remote, table_query, name, &description->table);
	pipeline_fetch(remote, columns_query, name, &description->columns);
	pipeline_fetch(remote, keys_query, name, &description->keys);
	pipeline_fetch(remote, needs_query, name, &description->needs);
}

/*
 * Fills in all that the subscriber knows.  If there are apply routines, it needs an empty pipeline.
 */
void
target_complete(Remote *remote, Target *target, const Description *description)
{
	const RemoteRows *table = description->table;
	MemoryContext caller = MemoryContextSwitchTo(target->context);

	check_table(target->name, table);
	target->relation =
		psprintf("%s%s", remote_boolean(table, 0, "is_partitioned") ? "" : "ONLY ", target->name);
	target->remote_relid = (Oid) remote_integer(table, 0, "oid");
	target->signature = remote_integer(table, 0, "signature");
	target->type_differences = "";
	target->keys = palloc(target->shape->ncolumns * sizeof(int));
	target->keeps_order = remote_boolean(table, 0, "keeps_order");
	target->can_freeze = remote_boolean(table, 0, "can_freeze") && target->options.scope == NULL;
	target->forces_row_security = remote_boolean(table, 0, "relforcerowsecurity");
	target->can_copy = true;
	target->smallest_copy = SMALLEST_COPY;
	if (pipeline_is_long(remote))
		target->smallest_copy += remote_round_trip(remote) * COPIED_ROWS_PER_MICROSECOND;
	read_columns(target, description->columns);
	read_keys(target, description->keys);
	target->can_split = has_bytewise_key(target) && remote_boolean(table, 0, "has_one_exact_index");

	target->can_scan_keys = can_scan_keys(target, remote_boolean(table, 0, "is_partitioned"));
	target->has_rival_index = target->can_scan_keys && remote_boolean(table, 0, "has_rival_index");
	read_owner(target, table, description->needs);
	find_routines(remote, target);
	target->can_copy &= !target->runs_as_owner;
	MemoryContextSwitchTo(caller);
}

/*
 * Needs an empty pipeline.  The target lives in the current memory context.  article is NULL if
 * the table has joined or left the publication since the subscription was loaded.
 */
Target *
target_resolve(Remote *remote, const Subscription *subscription, const Article *article,
			   Bytes encoded_shape)
{
	Target *target = target_create(subscription, article, encoded_shape);
	MemoryContext answers = AllocSetContextCreate(target->context, "answers", ALLOCSET_SMALL_SIZES);
	Description description;

	MemoryContextSwitchTo(answers);
	target_ask(remote, target, &description);
	pipeline_finish_or_raise(remote, NULL);
	MemoryContextSwitchTo(target->context);
	target_complete(remote, target, &description);
	MemoryContextDelete(answers);
	return target;
}

/* Passes on the subscriber's error, which does not say what column could not take a value. */
void
target_raise(const Target *target, RemoteFailure *failure, const char *doing)
{
	const char *differences = target->type_differences;

	if (ERRCODE_TO_CATEGORY(failure->sqlerrcode) == ERRCODE_DATA_EXCEPTION &&
		differences[0] != '\0')
	{
		failure->detail = pnstrdup(differences, strlen(differences) - 1);
		failure->hint = "Give the subscriber's column the publisher's type with ALTER TABLE.";
	}
	remote_raise(failure, doing);
}

/* Turns a row that the subscriber has returned into the form that changes have. */
Row
target_read_row(const Target *target, const RemoteRows *rows, int row, bool key_only)
{
	StringInfo out = makeStringInfo();
	int start = bytes_begin_sized(out);

	for (int i = 0; i < target->shape->ncolumns; i++)
	{
		const ShapeColumn *column = &target->shape->columns[i];

		if (column->is_key || !key_only)
			value_encode_text(column->binary_type, remote_text(rows, row, target->columns[i].name),
							  out);
		else
			bytes_put32(out, VALUE_ABSENT);
	}
	bytes_end_sized(out, start);
	return out->data;
}
