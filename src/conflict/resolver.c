/*
 * resolver.c
 *	  What a hub's rule makes of two versions of a row.
 *
 * The site's old row is the common ancestor, so it tells which columns each side has changed, and
 * by how much.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/numeric.h"

#include "catalog/query.h"
#include "conflict/resolver.h"

/* The three rows of a conflict between updates, by column. */
typedef struct Columns
{
	Bytes *base;
	Bytes *local;
	Bytes *remote;
} Columns;

/* In a tie the hub's row stays.  A row without a version is the publisher's, and old. */
bool
resolver_prefers_remote(const Contest *contest, Version local, Version remote)
{
	const Link *link = contest->link;

	switch (contest->rule->resolver)
	{
		case RESOLVER_SUBSCRIBER:
			return true;
		case RESOLVER_PRIORITY:
			return link_priority(link, remote.node) >
				   link_priority(link, local.state != VERSION_NONE ? local.node : link->own_node);
		case RESOLVER_FIRST:
			return remote.stamp < local.changed_at;
		case RESOLVER_LAST:
			return remote.stamp > local.changed_at;
		default:
			return false;
	}
}

static Bytes *
split(const LocalTable *table, Row row)
{
	Bytes *values = palloc(table->shape->ncolumns * sizeof(Bytes));

	row_split(row, table->shape->ncolumns, values);
	return values;
}

static Datum
number_of(const ShapeColumn *column, Bytes value)
{
	return DirectFunctionCall3(numeric_in,
							   CStringGetDatum(value_to_text(column->binary_type, value)),
							   ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1));
}

static Bytes
add_differences(LocalTable *table, const Columns *columns, int i)
{
	const ShapeColumn *column = &table->shape->columns[i];
	Datum difference = DirectFunctionCall2(numeric_sub, number_of(column, columns->remote[i]),
										   number_of(column, columns->base[i]));
	Datum sum = DirectFunctionCall2(numeric_add, number_of(column, columns->local[i]), difference);

	return local_convert(table, i, DatumGetCString(DirectFunctionCall1(numeric_out, sum)));
}

static bool
is_additive(const Contest *contest, const Columns *columns, int i)
{
	return bms_is_member(contest->table->shape->columns[i].attnum, contest->rule->additive) &&
		   columns->base[i].size >= 0 && columns->local[i].size >= 0 &&
		   columns->remote[i].size >= 0;
}

static bool
prefers_remote_column(const Contest *contest, const Claim *claim, int i)
{
	const Shape *shape = contest->table->shape;
	Version local = {0};

	if (contest->rule->tracks_columns)
		local = versions_find(contest->versions, shape->relid,
							  version_column_key(claim->key, shape->columns[i].attnum));
	return resolver_prefers_remote(contest, local.state != VERSION_NONE ? local : claim->known,
								   claim->version);
}

/* Gives the claim both sides' changes.  Returns whether they have met in a column. */
static bool
merge_columns(Contest *contest, Claim *claim)
{
	LocalTable *table = contest->table;
	Columns columns = {split(table, claim->base), split(table, claim->current),
					   split(table, claim->row)};
	bool has_clash = false;

	for (int i = 0; i < table->shape->ncolumns; i++)
	{
		bool clashes = value_differs(columns.base[i], columns.local[i]);

		if (!value_differs(columns.base[i], columns.remote[i]) ||
			table->shape->columns[i].is_generated)
			continue;
		has_clash |= clashes;
		if (clashes && is_additive(contest, &columns, i))
			columns.local[i] = add_differences(table, &columns, i);
		else if (!clashes || prefers_remote_column(contest, claim, i))
			columns.local[i] = columns.remote[i];
	}
	claim->result = row_join(columns.local, table->shape->ncolumns);
	return has_clash;
}

static const char *
json_of(const LocalTable *table, Row row)
{
	return row != NULL ? row_as_json(table->shape, row, false) : NULL;
}

static Row
call_function(Contest *contest, const Claim *claim)
{
	LocalTable *table = contest->table;
	Rows *answer = catalog_query(
		psprintf(
			"SELECT %s($1::pg_catalog.jsonb, $2::pg_catalog.jsonb, $3::pg_catalog.jsonb) AS row",
			contest->rule->name),
		PARAMETERS(json_of(table, claim->current), json_of(table, claim->row),
				   json_of(table, claim->base)));
	Row row;

	if (rows_text(answer, 0, "row") == NULL)
		return NULL;
	row = local_complete(table, local_from_json(table, rows_text(answer, 0, "row")),
						 claim->current != NULL ? claim->current : claim->row);
	row =
		local_keep_json_nulls(table, local_keep_json_nulls(table, row, claim->current), claim->row);
	if (!bytes_equal(local_key(table, row), claim->key))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("resolver %s has returned a row with another key", contest->rule->name),
				errhint("Have it return one of its arguments, a mix of them, or NULL."));
	return row;
}

static Outcome
outcome_of(const LocalTable *table, const Claim *claim)
{
	if (local_is_same(table, claim->result, claim->current))
		return OUTCOME_LOCAL;
	return local_is_same(table, claim->result, claim->row) ? OUTCOME_REMOTE : OUTCOME_MERGED;
}

/* Returns whether there was anything to choose. */
static bool
choose_result(Contest *contest, Claim *claim)
{
	const Rule *rule = contest->rule;
	bool prefers_remote = resolver_prefers_remote(contest, claim->known, claim->version);
	bool merges = claim->base != NULL && claim->row != NULL && claim->current != NULL &&
				  (rule->tracks_columns || rule->resolver == RESOLVER_ADDITIVE);

	if (merges && !merge_columns(contest, claim))
		return false;
	if (rule->resolver == RESOLVER_FUNCTION)
		claim->result = call_function(contest, claim);
	else if (!merges && !prefers_remote)
		claim->result = claim->current;
	else if (!merges && claim->row != NULL)
		claim->result = local_complete(contest->table, claim->row, claim->current);
	return true;
}

/* For a claim whose old row is not the current one, which has been read. */
void
resolver_settle(Contest *contest, Claim *claim, const char *kind)
{
	bool is_conflict = contest->authority == AUTHORITY_STRICT || choose_result(contest, claim);
	Outcome outcome = outcome_of(contest->table, claim);
	int32 node = claim->known.state != VERSION_NONE ? claim->known.node : contest->link->own_node;

	claim->writes = outcome != OUTCOME_LOCAL;
	if (is_conflict)
		contest_note_conflict(contest, kind, claim->key_row, (Party){claim->current, node},
							  (Party){claim->row, claim->version.node}, outcome);
}
