/*
 * statement.c
 *	  The SQL that applies many rows to one table.
 *
 * A statement takes one array for each column and unnests them side by side as "u".  Column n
 * of the rows to find is u.kn, and of the rows to write u.vn.  The table is "t".
 *
 * Values are cast to the base type only.  Lengths and domains are left to the assignment, which
 * raises an error where a cast would truncate.
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "apply/statement.h"

/* How many columns narrow down the search for rows that have no unique key. */
#define MAX_FILTER_COLUMNS 4

static void
add_parameter(Statement *statement, int column, bool is_origin)
{
	statement->parameters[statement->nparameters++] = (Parameter){column, is_origin};
}

static void
add_key_parameters(Statement *statement)
{
	for (int i = 0; i < statement->target->nkeys; i++)
		add_parameter(statement, statement->target->keys[i], true);
}

static bool
is_written(const Statement *statement, int column)
{
	const StatementForm *form = &statement->form;

	if (statement->target->columns[column].is_generated || bms_is_member(column, form->absent))
		return false;
	return form->kind != STATEMENT_UPDATE || form->changes_key ||
		   !statement->target->shape->columns[column].is_key;
}

static void
add_value_parameters(Statement *statement)
{
	for (int column = 0; column < statement->target->shape->ncolumns; column++)
		if (is_written(statement, column))
			add_parameter(statement, column, false);
}

static const char *
wire_type_name(const TargetColumn *column)
{
	return column->wire_type == TEXTOID ? "text" : column->base_type;
}

static char *
array_parameter(const TargetColumn *column, int number)
{
	return psprintf("$%d::%s[]", number, wire_type_name(column));
}

/* In a select list unnest streams; in FROM it would fill a tuplestore first. */
static char *
source_query(const Statement *statement)
{
	StringInfo items = makeStringInfo();

	for (int i = 0; i < statement->nparameters; i++)
	{
		Parameter parameter = statement->parameters[i];
		const TargetColumn *column = &statement->target->columns[parameter.column];
		char *value = statement->form.is_single
						  ? psprintf("$%d::%s", i + 1, wire_type_name(column))
						  : psprintf("unnest(%s)", array_parameter(column, i + 1));

		append_item(items, ", ",
					psprintf("%s::%s AS %c%d", value, column->base_type,
							 parameter.is_origin ? 'k' : 'v', parameter.column));
	}
	return psprintf("(SELECT %s)", items->len > 0 ? items->data : "unnest($1::boolean[])");
}

/*
 * With "=" on the leading column, statistics that call the table tiny make the planner walk the
 * whole index and compare each row with the whole batch.  "= ANY" leaves it only the probe.
 */
static char *
key_condition(const Statement *statement)
{
	const Target *target = statement->target;
	StringInfo condition = makeStringInfo();

	for (int i = 0; i < target->nkeys; i++)
	{
		const TargetColumn *column = &target->columns[target->keys[i]];
		bool forces_probe =
			i == 0 && !column->is_array && !statement->form.is_single && !statement->form.is_merged;

		appendStringInfo(condition, "%st.%s::%s%s %s %su.k%d%s", i > 0 ? " AND " : "", column->name,
						 column->base_type, column->collation, column->equality,
						 forces_probe ? "ANY (ARRAY[" : "", target->keys[i],
						 forces_probe ? "])" : "");
	}
	return condition->data;
}

/* One index scan over all the keys beats a probe for each.  They are the first parameter. */
static char *
scan_condition(const Target *target)
{
	const TargetColumn *key = &target->columns[target->keys[0]];

	return psprintf("t.%s::%s%s %s ANY (%s)", key->name, key->base_type, key->collation,
					key->equality, array_parameter(key, 1));
}

static char *
filter_condition(const Statement *statement)
{
	const Target *target = statement->target;
	StringInfo condition = makeStringInfo();
	int nfilters = 0;

	appendStringInfo(condition, "(%s)", target_scope(target));
	for (int i = 0; i < target->nkeys; i++)
	{
		const TargetColumn *column = &target->columns[target->keys[i]];

		if (!column->is_plain || (nfilters >= MAX_FILTER_COLUMNS && !column->leads_index))
			continue;
		nfilters++;
		appendStringInfo(condition, " AND (t.%s = ANY (%s(SELECT k%d FROM wanted))", column->name,
						 statement->form.is_small ? "ARRAY" : "", target->keys[i]);
		if (column->is_nullable)
			appendStringInfo(condition, " OR t.%s IS NULL", column->name);
		appendStringInfoChar(condition, ')');
	}
	return condition->data;
}

/*
 * Without a unique key, rows are matched by the text of their identity: some types have no "=",
 * and others call different values equal.  The nth copy that is wanted gets the nth that is there.
 */
static char *
pairing_query(const Statement *statement)
{
	const Target *target = statement->target;
	StringInfo wanted = makeStringInfo();
	StringInfo stored = makeStringInfo();

	for (int i = 0; i < target->nkeys; i++)
	{
		const TargetColumn *column = &target->columns[target->keys[i]];

		append_item(wanted, ", ", psprintf("k%d::%s", target->keys[i], column->exact_type));
		append_item(stored, ", ", psprintf("t.%s", column->name));
	}
	return psprintf(
		"wanted AS MATERIALIZED (SELECT *, ROW(%s)::text COLLATE \"C\" AS image FROM %s u),"
		" stored AS (SELECT t.tableoid AS rel, t.ctid AS tid, ROW(%s)::text COLLATE \"C\" AS image"
		" FROM %s t WHERE %s OFFSET 0),"
		" pairs AS MATERIALIZED (SELECT * FROM"
		" (SELECT *, row_number() OVER (PARTITION BY image) AS n FROM wanted) w JOIN"
		" (SELECT *, row_number() OVER (PARTITION BY image) AS n FROM stored"
		" WHERE image IN (SELECT image FROM wanted)) s USING (image, n))",
		wanted->data, source_query(statement), stored->data, target->relation,
		filter_condition(statement));
}

/* The clauses by which a statement finds its rows. */
typedef struct Match
{
	char *with; /* without the keyword; empty if there is none */
	char *source;
	char *condition;
} Match;

static Match
match_rows(Statement *statement)
{
	if (statement->form.is_merged)
	{
		statement->planner = PLANNER_MERGING;
		return (Match){
			"", source_query(statement),
			psprintf("%s AND %s", scan_condition(statement->target), key_condition(statement))};
	}
	if (statement->target->has_unique_key)
	{
		statement->planner = PLANNER_PROBING;
		return (Match){"", source_query(statement), key_condition(statement)};
	}
	statement->planner = statement->form.is_small ? PLANNER_ORDINARY : PLANNER_HASHING;
	return (Match){pairing_query(statement), "pairs",
				   "t.ctid = ANY (ARRAY(SELECT tid FROM pairs))"
				   " AND t.ctid = u.tid AND t.tableoid = u.rel"};
}

static char *
with_clause(const Match *match)
{
	return match->with[0] != '\0' ? psprintf("WITH %s ", match->with) : "";
}

static char *
build_delete(Statement *statement)
{
	const Target *target = statement->target;
	Match match;

	add_key_parameters(statement);
	match = match_rows(statement);
	if (target->can_scan_keys && !statement->form.is_single && !statement->form.is_merged)
		return psprintf("DELETE FROM %s t WHERE %s", target->relation, scan_condition(target));
	return psprintf("%sDELETE FROM %s t USING %s u WHERE %s", with_clause(&match), target->relation,
					match.source, match.condition);
}

static char *
select_matches(const Target *target, const Match *match, const char *items)
{
	return psprintf("%sSELECT %s FROM %s t, %s u WHERE %s", with_clause(match), items,
					target->relation, match->source, match->condition);
}

static char *
build_find(Statement *statement)
{
	Match match;

	add_key_parameters(statement);
	match = match_rows(statement);
	if (statement->form.is_scoped)
		match.condition = psprintf("%s AND (%s)", match.condition, target_scope(statement->target));
	if (statement->form.kind == STATEMENT_FIND)
		return select_matches(statement->target, &match, "");
	return psprintf("%s%s", select_matches(statement->target, &match, "t.*"),
					statement->form.only_reads ? "" : " FOR UPDATE OF t");
}

static char *
build_probe(Statement *statement)
{
	Match match;

	add_key_parameters(statement);
	match = match_rows(statement);
	return psprintf(
		"SELECT string_agg(CASE WHEN EXISTS (SELECT FROM %s t WHERE %s) THEN 't' ELSE 'f' END,"
		" '') AS found FROM %s u",
		statement->target->relation, match.condition, match.source);
}

/*
 * UPDATE cannot set an identity column that is GENERATED ALWAYS.  A row in which that would change
 * is not found, and is then replaced instead.
 */
static char *
build_update(Statement *statement)
{
	const Target *target = statement->target;
	StringInfo assignments = makeStringInfo();
	Match match;

	add_key_parameters(statement);
	add_value_parameters(statement);
	match = match_rows(statement);
	for (int i = 0; i < target->shape->ncolumns; i++)
	{
		const char *name = target->columns[i].name;

		if (!is_written(statement, i))
			continue;
		if (target->columns[i].is_always_identity)
			match.condition = psprintf("%s AND (t.%s = u.v%d) IS TRUE", match.condition, name, i);
		else
			append_item(assignments, ", ", psprintf("%s = u.v%d", name, i));
	}
	if (assignments->len == 0)
		return select_matches(target, &match, "");
	return psprintf("%sUPDATE %s t SET %s FROM %s u WHERE %s", with_clause(&match),
					target->relation, assignments->data, match.source, match.condition);
}

static char *
insert_query(const Target *target, StringInfo names, StringInfo values, const char *source)
{
	return psprintf("INSERT INTO %s%s OVERRIDING SYSTEM VALUE SELECT %s FROM %s u", target->name,
					names->len > 0 ? psprintf(" (%s)", names->data) : "", values->data, source);
}

static char *
build_insert(Statement *statement)
{
	StringInfo names = makeStringInfo();
	StringInfo values = makeStringInfo();

	/* For the queries of triggers and checks, which must not inherit another statement's. */
	statement->planner = PLANNER_PROBING;
	add_value_parameters(statement);
	for (int i = 0; i < statement->nparameters; i++)
	{
		int column = statement->parameters[i].column;

		append_item(names, ", ", statement->target->columns[column].name);
		append_item(values, ", ", psprintf("u.v%d", column));
	}
	if (statement->form.kind == STATEMENT_COPY)
		return psprintf("COPY %s (%s) FROM STDIN", statement->target->name, names->data);
	return insert_query(statement->target, names, values, source_query(statement));
}

/*
 * Columns that the change does not carry keep their values.  The count makes all the deletes come
 * first, so the rows may swap unique values.
 */
static char *
build_replace(Statement *statement)
{
	const Target *target = statement->target;
	List *kept = list_copy(target->extra_columns);
	StringInfo names = makeStringInfo();
	StringInfo values = makeStringInfo();
	ListCell *cell;
	Match match;

	add_key_parameters(statement);
	add_value_parameters(statement);
	match = match_rows(statement);
	for (int i = 0; i < target->shape->ncolumns; i++)
	{
		if (is_written(statement, i))
		{
			append_item(names, ", ", target->columns[i].name);
			append_item(values, ", ", psprintf("u.v%d", i));
		}
		else if (!target->columns[i].is_generated)
			kept = lappend(kept, unconstify(char *, target->columns[i].name));
	}
	foreach(cell, kept)
	{
		append_item(names, ", ", lfirst(cell));
		append_item(values, ", ", psprintf("(u.gone).%s", (char *) lfirst(cell)));
	}
	return psprintf(
		"WITH %s%sremoved AS (DELETE FROM %s t USING %s u WHERE %s"
		" RETURNING u.*, ROW(t.*)::%s AS gone) %s",
		match.with, match.with[0] != '\0' ? ", " : "", target->relation, match.source,
		match.condition, target->name,
		insert_query(target, names, values,
					 "(SELECT * FROM removed WHERE (SELECT count(*) FROM removed) > 0)"));
}

/* Looks at the whole table unless the statement is small, meaning that it has the new rows. */
static char *
build_find_duplicates(Statement *statement)
{
	const DeferrableKey *key = statement->form.key;
	const char *among = "";

	statement->planner = statement->form.is_small ? PLANNER_PROBING : PLANNER_ORDINARY;
	if (statement->form.is_small)
	{
		const TargetColumn *column = &statement->target->columns[key->first_column];

		add_parameter(statement, key->first_column, false);
		among = psprintf(" AND %s = ANY (%s::%s[])", column->name, array_parameter(column, 1),
						 column->base_type);
	}
	else
		among = " AND $1::boolean[] IS NOT NULL";
	return psprintf("SELECT FROM %s WHERE %s%s GROUP BY %s HAVING count(*) > 1 LIMIT 1",
					statement->target->relation, key->comparable, among, key->columns);
}

/* The table's row type, from the only element of each array. */
static char *
routine_argument(Statement *statement, bool is_origin)
{
	const Target *target = statement->target;
	StringInfo fields = makeStringInfo();
	int first = statement->nparameters + 1;
	ListCell *cell;

	for (int column = 0; column < target->shape->ncolumns; column++)
		add_parameter(statement, column, is_origin);
	foreach(cell, target->row_type)
	{
		int column = lfirst_int(cell);

		append_item(fields, ", ",
					column < 0 ? "NULL"
							   : psprintf("(%s)[1]::%s",
										  array_parameter(&target->columns[column], first + column),
										  target->columns[column].base_type));
	}
	return psprintf("ROW(%s)::%s", fields->data, target->name);
}

static char *
build_routine(Statement *statement)
{
	Operation operation = statement->form.operation;
	StringInfo arguments = makeStringInfo();

	statement->planner = PLANNER_ORDINARY;
	if (operation != OPERATION_INSERT)
		append_item(arguments, ", ", routine_argument(statement, true));
	if (operation != OPERATION_DELETE)
		append_item(arguments, ", ", routine_argument(statement, false));
	return psprintf("%s(%s)", target_routine(statement->target, operation)->invocation,
					arguments->data);
}

/* Returns each parameter with its type, as SQL. */
List *
statement_parameters(const Statement *statement)
{
	List *parameters = NIL;

	for (int i = 0; i < statement->nparameters; i++)
		parameters = lappend(
			parameters,
			array_parameter(&statement->target->columns[statement->parameters[i].column], i + 1));
	return parameters != NIL ? parameters : list_make1("$1::boolean[]");
}

static Statement *
allocate(Target *target, StatementForm form, MemoryContext context)
{
	Statement *statement = MemoryContextAllocZero(context, sizeof(Statement));

	statement->form = form;
	statement->target = target;
	statement->parameters =
		MemoryContextAlloc(context, sizeof(Parameter) * 2 * target->shape->ncolumns);
	return statement;
}

static bool
is_same_form(const StatementForm *a, const StatementForm *b)
{
	return a->kind == b->kind && a->operation == b->operation && a->changes_key == b->changes_key &&
		   a->is_small == b->is_small && a->is_single == b->is_single &&
		   a->is_merged == b->is_merged && a->only_reads == b->only_reads &&
		   a->is_scoped == b->is_scoped && a->key == b->key && bms_equal(a->absent, b->absent);
}

/* Returns the target's statement of that form, which is built on first use. */
Statement *
statement_for(Target *target, StatementForm form)
{
	static char *(*const builders[])(Statement *) = {
		[STATEMENT_DELETE] = build_delete,	 [STATEMENT_UPDATE] = build_update,
		[STATEMENT_FIND] = build_find,		 [STATEMENT_INSERT] = build_insert,
		[STATEMENT_COPY] = build_insert,	 [STATEMENT_ROUTINE] = build_routine,
		[STATEMENT_FETCH] = build_find,		 [STATEMENT_PROBE] = build_probe,
		[STATEMENT_REPLACE] = build_replace, [STATEMENT_FIND_DUPLICATES] = build_find_duplicates,
	};
	MemoryContext caller;
	Statement *statement;
	ListCell *cell;
	char *sql;

	foreach(cell, target->statements)
		if (is_same_form(&((Statement *) lfirst(cell))->form, &form))
			return lfirst(cell);

	statement = allocate(target, form, target->context);
	sql = builders[form.kind](statement);
	caller = MemoryContextSwitchTo(target->context);
	statement->form.absent = bms_copy(form.absent);
	statement->prepared.sql = pstrdup(sql);
	target->statements = lappend(target->statements, statement);
	MemoryContextSwitchTo(caller);
	return statement;
}

/*
 * Returns a statement, for one use, that selects the rows in the way of one new row.  values are
 * expressions on the new row's columns, which condition finds in the relation "candidate".  The
 * target must have a unique key.
 */
Statement *
statement_find_blockers(Target *target, Bitmapset *absent, const char *values,
						const char *condition)
{
	Statement *statement =
		allocate(target, (StatementForm){STATEMENT_FIND, absent}, CurrentMemoryContext);
	StringInfo columns = makeStringInfo();

	add_key_parameters(statement);
	for (int i = 0; i < target->shape->ncolumns; i++)
	{
		if (bms_is_member(i, absent))
			continue;
		add_parameter(statement, i, false);
		append_item(columns, ", ", psprintf("v%d AS %s", i, target->columns[i].name));
	}
	statement->prepared.sql =
		psprintf("WITH u AS %s, candidate AS (SELECT %s FROM (SELECT %s FROM u) c)"
				 " SELECT t.* FROM %s t WHERE %s AND NOT EXISTS (SELECT FROM u WHERE %s)"
				 " FOR UPDATE OF t",
				 source_query(statement), values, columns->data, target->relation, condition,
				 key_condition(statement));
	return statement;
}
