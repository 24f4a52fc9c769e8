/*
 * rows.c
 *	  Reading what a subscriber has answered.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "mb/pg_wchar.h"

#include "format/value.h"
#include "remote/rows.h"

/* The text lives as long as the rows do. */
char *
remote_text(const RemoteRows *rows, int row, const char *column)
{
	int field = PQfnumber(rows, column);

	if (field < 0 || row >= PQntuples(rows))
		elog(ERROR, "the subscriber's answer has no column \"%s\" in row %d", column, row);
	return PQgetisnull(rows, row, field) ? NULL : PQgetvalue(rows, row, field);
}

void
remote_report_nonsense(void)
{
	ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
			errmsg("the subscriber has given an answer that PostgreSQL would not"),
			errhint("Check that its catalogs and its tables in schema replicate are unaltered."));
}

/* For a value that cannot be NULL.  A pull subscriber is not trusted to keep to that. */
char *
remote_string(const RemoteRows *rows, int row, const char *column)
{
	char *text = remote_text(rows, row, column);

	if (text == NULL || !pg_verifymbstr(text, (int) strlen(text), true))
		remote_report_nonsense();
	return text;
}

/* This and the next read NULL as zero. */
int64
remote_integer(const RemoteRows *rows, int row, const char *column)
{
	const char *text = remote_text(rows, row, column);

	return text ? pg_strtoint64(text) : 0;
}

bool
remote_boolean(const RemoteRows *rows, int row, const char *column)
{
	const char *text = remote_text(rows, row, column);

	return text != NULL && text[0] == 't';
}

char *
remote_row_to_json(const RemoteRows *rows, int row)
{
	StringInfoData object;

	initStringInfo(&object);
	appendStringInfoChar(&object, '{');
	for (int field = 0; field < PQnfields(rows); field++)
		value_append_json(&object, PQfname(rows, field), PQftype(rows, field),
						  PQgetisnull(rows, row, field) ? NULL : PQgetvalue(rows, row, field));
	appendStringInfoChar(&object, '}');
	return object.data;
}

/* For code that reads both sides alike.  The text still belongs to the subscriber's rows. */
Rows *
remote_as_rows(const RemoteRows *rows)
{
	Rows *result = palloc(sizeof(Rows));
	char **value;

	result->count = PQntuples(rows);
	result->ncolumns = PQnfields(rows);
	result->names = palloc(result->ncolumns * sizeof(char *));
	value = result->values = palloc(sizeof(char *) * result->count * result->ncolumns);
	for (int field = 0; field < result->ncolumns; field++)
		result->names[field] = PQfname(rows, field);
	for (int row = 0; row < result->count; row++)
		for (int field = 0; field < result->ncolumns; field++)
			*value++ = PQgetisnull(rows, row, field) ? NULL : PQgetvalue(rows, row, field);
	return result;
}
