/*
 * sql_text.c
 *	  A change as a statement that people can read and run.  Delivery does not use this.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "format/sql_text.h"

const char *
sql_text_of_operation(Operation operation)
{
	switch (operation)
	{
		case OPERATION_INSERT:
			return "INSERT";
		case OPERATION_UPDATE:
			return "UPDATE";
		case OPERATION_DELETE:
			return "DELETE";
		case OPERATION_TRUNCATE:
			return "TRUNCATE";
		default:
			return "NOT CAPTURED";
	}
}

static const char *
literal(const Shape *shape, int column, Row row)
{
	char *text = value_to_text(shape->columns[column].binary_type, row_value_at(row, column));

	return text ? quote_literal_cstr(text) : "NULL";
}

/* Without a key it finds one of the equal rows, by their text, since some types have no "=". */
static char *
where_clause(const Shape *shape, Row row)
{
	StringInfo terms = makeStringInfo();

	if (shape->identity == IDENTITY_NONE)
		return "false /* the table had no replica identity */";
	for (int i = 0; i < shape->ncolumns; i++)
	{
		const ShapeColumn *column = &shape->columns[i];
		const char *name = quote_identifier(column->name);

		if (shape->identity != IDENTITY_KEY)
			append_item(terms, " AND ",
						psprintf("%s::text IS NOT DISTINCT FROM %s::%s::text", name,
								 literal(shape, i, row), column->declared_type));
		else if (column->is_key)
			append_item(terms, " AND ",
						psprintf("%s = %s%s", name, literal(shape, i, row),
								 OidIsValid(column->binary_type)
									 ? ""
									 : psprintf("::%s", column->declared_type)));
	}
	if (shape->identity == IDENTITY_KEY)
		return terms->data;
	return psprintf("ctid = (SELECT ctid FROM ONLY %s WHERE %s LIMIT 1)", shape->name,
					terms->len > 0 ? terms->data : "true");
}

/* With a source, absent values come from its columns. */
static char *
insert_text(const Shape *shape, Row row, const char *source)
{
	StringInfo names = makeStringInfo();
	StringInfo values = makeStringInfo();

	for (int i = 0; i < shape->ncolumns; i++)
	{
		if (shape->columns[i].is_generated)
			continue;
		append_item(names, ", ", quote_identifier(shape->columns[i].name));
		append_item(values, ", ",
					row_value_at(row, i).size == VALUE_ABSENT
						? quote_identifier(shape->columns[i].name)
						: literal(shape, i, row));
	}
	if (source != NULL)
		return psprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s FROM %s;",
						shape->name, names->data, values->data, source);
	if (names->len == 0)
		return psprintf("INSERT INTO %s DEFAULT VALUES;", shape->name);
	return psprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE VALUES (%s);", shape->name,
					names->data, values->data);
}

/* Sets the columns that are not known to have stayed the same. */
static char *
update_text(const Shape *shape, const FrameChange *change)
{
	Row key_row = change->old_row ? change->old_row : change->new_row;
	StringInfo assignments = makeStringInfo();

	for (int i = 0; i < shape->ncolumns; i++)
	{
		Bytes value = row_value_at(change->new_row, i);
		Bytes old = row_value_at(key_row, i);
		bool is_known = change->old_row != NULL || shape->columns[i].is_key;
		bool is_same =
			is_known && (value.size < 0 ? old.size == value.size : bytes_equal(old, value));

		/* UPDATE cannot set such a column. */
		if (shape->columns[i].is_always_identity && !is_same)
			return psprintf("WITH old AS (DELETE FROM ONLY %s WHERE %s RETURNING *) %s",
							shape->name, where_clause(shape, key_row),
							insert_text(shape, change->new_row, "old"));
		if (!shape->columns[i].is_generated && value.size != VALUE_ABSENT && !is_same)
			append_item(assignments, ", ",
						psprintf("%s = %s", quote_identifier(shape->columns[i].name),
								 literal(shape, i, change->new_row)));
	}
	if (assignments->len == 0)
		return psprintf("SELECT FROM ONLY %s WHERE %s; -- an update that changed nothing",
						shape->name, where_clause(shape, key_row));
	return psprintf("UPDATE ONLY %s SET %s WHERE %s;", shape->name, assignments->data,
					where_clause(shape, key_row));
}

/* Returns NULL for a change that was not captured. */
char *
sql_text_of_change(const Shape *shape, const FrameChange *change)
{
	switch (change->operation)
	{
		case OPERATION_INSERT:
			return insert_text(shape, change->new_row, NULL);
		case OPERATION_UPDATE:
			return update_text(shape, change);
		case OPERATION_DELETE:
			return psprintf("DELETE FROM ONLY %s WHERE %s;", shape->name,
							where_clause(shape, change->old_row));
		case OPERATION_TRUNCATE:
			/* The tables that refer to it went with it on the publisher. */
			return psprintf("TRUNCATE ONLY %s CASCADE;", shape->name);
		default:
			return NULL;
	}
}
