/*
 * pipeline.c
 *	  Statements and COPY, sent without waiting for their results.
 *
 * Callers send any mix of the two inside a transaction block, and learn of the first failure from
 * pipeline_finish().  libpq allows no COPY in pipeline mode, so a COPY first waits for what was
 * sent before it, and what follows waits for the COPY.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "remote/pipeline.h"

/* libpq moves its unsent bytes after every write, so they must stay few. */
#define COPY_SLICE_SIZE (128 * 1024)

static const char copy_header[19] = "PGCOPY\n\377\r\n";
static const char copy_trailer[2] = {'\377', '\377'};

typedef struct Awaited
{
	Prepared *preparing;
	int64 expected_rows;
	const void *tag;
	RemoteRows **rows; /* where its result is wanted, or NULL */
} Awaited;

static void
await(Remote *remote, Prepared *preparing, int64 expected_rows, const void *tag)
{
	MemoryContext caller = MemoryContextSwitchTo(remote->context);
	Awaited *awaited = palloc(sizeof(Awaited));

	*awaited = (Awaited){preparing, expected_rows, tag};
	remote->awaited = lappend(remote->awaited, awaited);
	MemoryContextSwitchTo(caller);
}

static void
note_failure(Remote *remote, RemoteFailure *failure, const void *tag)
{
	failure->tag = tag;
	if (remote->failure == NULL)
		remote->failure = failure;
}

static void
check_result(Remote *remote, const Awaited *awaited, PGresult *result)
{
	ExecStatusType status = PQresultStatus(result);

	if (status != PGRES_COMMAND_OK && status != PGRES_TUPLES_OK)
	{
		if (awaited->preparing != NULL)
			awaited->preparing->streams &= ~(1U << remote->stream);
		if (status != PGRES_PIPELINE_ABORTED)
			note_failure(remote, remote_failure_of(remote, result), awaited->tag);
	}
	else if (awaited->expected_rows != ANY_ROW_COUNT &&
			 awaited->expected_rows != strtoi64(PQcmdTuples(result), NULL, 10))
	{
		RemoteFailure *failure = palloc0(sizeof(RemoteFailure));

		failure->message = psprintf("found %s rows, expected " INT64_FORMAT, PQcmdTuples(result),
									awaited->expected_rows);
		note_failure(remote, failure, awaited->tag);
	}
}

static bool
in_pipeline_mode(const Remote *remote)
{
	return PQpipelineStatus(remote->connection) != PQ_PIPELINE_OFF;
}

/* Lets the subscriber work on all that was sent.  Only pipeline_finish() may follow. */
void
pipeline_dispatch(Remote *remote)
{
	if (remote->needs_sync)
		remote_check_sent(remote, PQpipelineSync(remote->connection));
	remote->needs_sync = false;
	remote_flush(remote);
}

static void
clear_rows(void *rows)
{
	PQclear(rows);
}

static RemoteRows *
keep_rows(PGresult *result)
{
	MemoryContextCallback *callback = palloc(sizeof(MemoryContextCallback));

	*callback = (MemoryContextCallback){clear_rows, result};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
	return result;
}

static void
read_result(Remote *remote, const Awaited *awaited)
{
	PGresult *result;

	while ((result = remote_next_result(remote)) != NULL)
	{
		check_result(remote, awaited, result);
		if (awaited->rows != NULL)
			*awaited->rows = keep_rows(result);
		else
			PQclear(result);
	}
	if (PQstatus(remote->connection) == CONNECTION_BAD)
	{
		if (remote->failure != NULL && error_may_pass(remote->failure->sqlerrcode))
			remote_raise(remote->failure, NULL);
		remote_check_sent(remote, 0);
	}
}

/* Waits until what was sent so far has left, lest it pile up in libpq. */
void
pipeline_flush(Remote *remote)
{
	remote_flush(remote);
}

/* Has the results so far returned at once, whatever is sent next. */
void
pipeline_hurry(Remote *remote)
{
	remote_check_sent(remote, PQsendFlushRequest(remote->connection));
}

/*
 * Waits only for the first statements, which have the tag and have been hurried and dispatched, and
 * returns their failure or NULL.
 */
RemoteFailure *
pipeline_await_first(Remote *remote, const void *tag)
{
	while (remote->awaited != NIL && ((Awaited *) linitial(remote->awaited))->tag == tag)
	{
		read_result(remote, linitial(remote->awaited));
		pfree(linitial(remote->awaited));
		remote->awaited = list_delete_first(remote->awaited);
	}
	return remote->failure != NULL && remote->failure->tag == tag ? remote->failure : NULL;
}

/* Reads all outstanding results, and leaves pipeline mode. */
static void
collect(Remote *remote)
{
	ListCell *cell;

	pipeline_dispatch(remote);
	foreach(cell, remote->awaited)
		read_result(remote, lfirst(cell));
	list_free_deep(remote->awaited);
	remote->awaited = NIL;
	if (in_pipeline_mode(remote))
	{
		PQclear(remote_next_result(remote));
		remote_check_sent(remote, PQexitPipelineMode(remote->connection));
	}
}

static void
enter_pipeline_mode(Remote *remote)
{
	if (!in_pipeline_mode(remote))
	{
		collect(remote);
		remote_check_sent(remote, PQenterPipelineMode(remote->connection));
	}
	remote->needs_sync = true;
}

static const int *
formats_of(Arguments arguments)
{
	int *formats = palloc(arguments.count * sizeof(int));

	for (int i = 0; i < arguments.count; i++)
		formats[i] = arguments.sizes != NULL;
	return formats;
}

/* Lets the connection use the statements of another.  Call it before any is prepared. */
void
pipeline_set_stream(Remote *remote, int stream)
{
	Assert(remote->statements_prepared == 0);
	remote->stream = stream;
}

/* Sends a statement that is not worth preparing, with text parameters. */
void
pipeline_run(Remote *remote, const char *sql, int nparameters, const char *const *parameters,
			 const void *tag)
{
	enter_pipeline_mode(remote);
	remote_check_sent(remote, PQsendQueryParams(remote->connection, sql, nparameters, NULL,
												parameters, NULL, NULL, 0));
	await(remote, NULL, ANY_ROW_COUNT, tag);
}

/* Sends a statement, which fails unless it affects or returns expected_rows. */
void
pipeline_execute(Remote *remote, Prepared *statement, Arguments arguments, int64 expected_rows,
				 const void *tag)
{
	static uint64 last_name = 0;
	PGconn *connection = remote->connection;

	enter_pipeline_mode(remote);
	if (statement->name[0] == '\0')
		snprintf(statement->name, sizeof(statement->name), "s" UINT64_FORMAT, ++last_name);
	if ((statement->streams & 1U << remote->stream) == 0)
	{
		statement->streams |= 1U << remote->stream;
		remote->statements_prepared++;
		remote_check_sent(remote,
						  PQsendPrepare(connection, statement->name, statement->sql, 0, NULL));
		await(remote, statement, ANY_ROW_COUNT, tag);
	}
	remote_check_sent(remote, PQsendQueryPrepared(connection, statement->name, arguments.count,
												  arguments.values, arguments.sizes,
												  formats_of(arguments), 0));
	await(remote, NULL, expected_rows, tag);
}

/* Frees the subscriber's memory of a statement that this connection has prepared. */
void
pipeline_deallocate(Remote *remote, const char *name)
{
	pipeline_run(remote, psprintf("DEALLOCATE %s", name), 0, NULL, NULL);
	remote->statements_prepared--;
}

static Prepared *
shared_statement(Remote *remote, const char *sql)
{
	MemoryContext caller;
	Prepared *statement;
	ListCell *cell;

	foreach(cell, remote->shared_statements)
		if (((Prepared *) lfirst(cell))->sql == sql)
			return lfirst(cell);

	caller = MemoryContextSwitchTo(remote->context);
	statement = palloc0(sizeof(Prepared));
	statement->sql = sql;
	remote->shared_statements = lappend(remote->shared_statements, statement);
	MemoryContextSwitchTo(caller);
	return statement;
}

/*
 * Has pipeline_finish() set *rows to the result of the last statement.  They belong to the memory
 * context that is current then.
 */
void
pipeline_keep_rows(Remote *remote, RemoteRows **rows)
{
	((Awaited *) llast(remote->awaited))->rows = rows;
	*rows = NULL;
}

/* Sends a query, a constant that is prepared on first use, and keeps its rows. */
void
pipeline_fetch(Remote *remote, const char *sql, Arguments arguments, RemoteRows **rows)
{
	pipeline_execute(remote, shared_statement(remote, sql), arguments, ANY_ROW_COUNT, NULL);
	pipeline_keep_rows(remote, rows);
}

/* Starts a binary COPY FROM STDIN.  Returns false if this or anything before it has failed. */
bool
pipeline_begin_copy(Remote *remote, const char *sql, const void *tag)
{
	PGresult *result;
	bool began;

	collect(remote);
	if (remote->failure != NULL)
		return false;
	remote_send(remote, sql);
	await(remote, NULL, ANY_ROW_COUNT, tag);
	result = remote_next_result(remote);
	began = PQresultStatus(result) == PGRES_COPY_IN;
	if (!began)
		note_failure(remote, remote_failure_of(remote, result), tag);
	PQclear(result);
	if (began)
		pipeline_put_copy(remote, (Bytes){copy_header, sizeof(copy_header)});
	return began;
}

/* A COPY that has failed swallows the rest; its error is collected like any other. */
void
pipeline_put_copy(Remote *remote, Bytes tuples)
{
	while (tuples.size > 0)
	{
		Bytes slice = bytes_take(&tuples, Min(tuples.size, COPY_SLICE_SIZE));

		remote_check_sent(remote, PQputCopyData(remote->connection, slice.data, slice.size));
		if (slice.size > (int) sizeof(copy_header))
			remote_flush(remote);
	}
}

void
pipeline_end_copy(Remote *remote)
{
	pipeline_put_copy(remote, (Bytes){copy_trailer, sizeof(copy_trailer)});
	remote_check_sent(remote, PQputCopyEnd(remote->connection, NULL));
}

/* Waits for all that was sent, and returns the first failure or NULL. */
RemoteFailure *
pipeline_finish(Remote *remote)
{
	RemoteFailure *failure;

	collect(remote);
	failure = remote->failure;
	remote->failure = NULL;
	return failure;
}

void
pipeline_finish_or_raise(Remote *remote, const char *doing)
{
	RemoteFailure *failure = pipeline_finish(remote);

	if (failure != NULL)
		remote_raise(failure, doing);
}

/* Waits for all that was sent, then runs a query; any failure is an error. */
RemoteRows *
pipeline_query(Remote *remote, const char *sql, Arguments arguments)
{
	pipeline_finish_or_raise(remote, NULL);
	remote_check_sent(remote, PQsendQueryParams(remote->connection, sql, arguments.count, NULL,
												arguments.values, arguments.sizes,
												formats_of(arguments), 0));
	return remote_receive_rows(remote);
}
