/*
 * query.c
 *	  Statements on the extension's own tables.
 *
 * Workers spend most of their time outside any transaction, while SQL functions are always inside
 * one.  Code that serves both brackets its work with catalog_begin() and catalog_end().
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "commands/extension.h"
#include "executor/spi.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/pg_lsn.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "catalog/publisher.h"
#include "catalog/query.h"
#include "format/bytes.h"

/* Starts a transaction unless one is open, and says which.  The memory context stays. */
bool
catalog_begin(void)
{
	MemoryContext caller = CurrentMemoryContext;

	if (IsTransactionState())
		return false;
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	MemoryContextSwitchTo(caller);
	return true;
}

void
catalog_end(bool began)
{
	MemoryContext caller = CurrentMemoryContext;

	if (!began)
		return;
	CommitTransactionCommand();
	MemoryContextSwitchTo(caller);
}

/* One that is not kept gives up its locks.  Errors are passed on. */
void
catalog_in_subtransaction(void (*work)(void *), void *argument, bool keep)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		work(argument);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();
	if (keep && error == NULL)
		ReleaseCurrentSubTransaction();
	else
		RollbackAndReleaseCurrentSubTransaction();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;
	if (error != NULL)
		ReThrowError(error);
}

bool
catalog_is_installed(void)
{
	bool began = catalog_begin();
	bool installed = OidIsValid(get_extension_oid(EXTENSION_NAME, true));

	catalog_end(began);
	return installed;
}

/* Returns InvalidOid if the extension has no such table, or does not exist. */
Oid
catalog_relid(const char *table)
{
	return get_relname_relid(table, get_namespace_oid(EXTENSION_NAME, true));
}

static Rows *
copy_result(const SPITupleTable *table, MemoryContext context)
{
	MemoryContext caller = MemoryContextSwitchTo(context);
	Rows *rows = palloc0(sizeof(Rows));

	rows->count = (int) SPI_processed;
	if (table != NULL)
	{
		char **value;

		rows->ncolumns = table->tupdesc->natts;
		rows->names = palloc(rows->ncolumns * sizeof(char *));
		value = rows->values = palloc(sizeof(char *) * rows->count * rows->ncolumns);
		for (int column = 0; column < rows->ncolumns; column++)
			rows->names[column] = SPI_fname(table->tupdesc, column + 1);
		for (int row = 0; row < rows->count; row++)
			for (int column = 0; column < rows->ncolumns; column++)
				*value++ = SPI_getvalue(table->vals[row], table->tupdesc, column + 1);
	}
	MemoryContextSwitchTo(caller);
	return rows;
}

/*
 * Runs one statement, whose parameters have type text.  It sees all that has committed, whatever
 * the isolation level, since callers wait for what workers write.
 */
Rows *
catalog_query(const char *sql, int nparameters, const char *const *parameters)
{
	MemoryContext caller = CurrentMemoryContext;
	int32 publisher = current_publisher;
	bool began = catalog_begin();
	Oid *types;
	Datum *values;
	char *nulls;
	Rows *rows;
	int status;

	PushActiveSnapshot(GetTransactionSnapshot());
	SPI_connect();
	types = palloc(nparameters * sizeof(Oid));
	values = palloc(nparameters * sizeof(Datum));
	nulls = palloc(nparameters);
	for (int i = 0; i < nparameters; i++)
	{
		types[i] = TEXTOID;
		values[i] = parameters[i] ? CStringGetTextDatum(parameters[i]) : (Datum) 0;
		nulls[i] = parameters[i] ? ' ' : 'n';
	}
	status = SPI_execute_snapshot(SPI_prepare(sql, nparameters, types), values, nulls,
								  GetLatestSnapshot(), InvalidSnapshot, false, true, 0);
	if (status < 0)
		elog(ERROR, "could not run \"%s\": %s", sql, SPI_result_code_string(status));
	rows = copy_result(SPI_tuptable, caller);
	SPI_finish();
	PopActiveSnapshot();
	catalog_end(began);
	current_publisher = publisher;
	return rows;
}

Rows *
catalog_fetch(Portal portal, long count)
{
	MemoryContext caller = CurrentMemoryContext;
	Rows *rows;

	SPI_connect();
	SPI_cursor_fetch(portal, true, count);
	rows = copy_result(SPI_tuptable, caller);
	SPI_finish();
	return rows;
}

char *
rows_text(const Rows *rows, int row, const char *column)
{
	for (int i = 0; i < rows->ncolumns && row < rows->count; i++)
		if (strcmp(rows->names[i], column) == 0)
			return rows->values[row * rows->ncolumns + i];
	elog(ERROR, "result has no column \"%s\" in row %d", column, row);
}

/* This and the next two read NULL as zero. */
int64
rows_integer(const Rows *rows, int row, const char *column)
{
	const char *text = rows_text(rows, row, column);

	return text ? pg_strtoint64(text) : 0;
}

bool
rows_boolean(const Rows *rows, int row, const char *column)
{
	const char *text = rows_text(rows, row, column);

	return text != NULL && text[0] == 't';
}

XLogRecPtr
rows_lsn(const Rows *rows, int row, const char *column)
{
	const char *text = rows_text(rows, row, column);

	return text ? lsn_from_text(text) : InvalidXLogRecPtr;
}

char *
integer_to_text(int64 value)
{
	return psprintf(INT64_FORMAT, value);
}

/* As an array */
char *
oids_to_text(const List *relids)
{
	StringInfo list = makeStringInfo();
	ListCell *cell;

	foreach(cell, relids)
		append_item(list, ",", integer_to_text(lfirst_oid(cell)));
	return psprintf("{%s}", list->data);
}

char *
lsn_to_text(XLogRecPtr lsn)
{
	return psprintf("%X/%X", LSN_FORMAT_ARGS(lsn));
}

XLogRecPtr
lsn_from_text(const char *text)
{
	return DatumGetLSN(DirectFunctionCall1(pg_lsn_in, CStringGetDatum(text)));
}
