/*
 * connection.c
 *	  Connections to other servers.
 *
 * Only the lookup of a host name blocks in libpq.  Every other wait is on the latch as well, so
 * that a hung network cannot hold up a cancel or a shutdown.  Connections and results belong to the
 * memory context in which they were made, so errors leak neither.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/latch.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "format/value.h"
#include "remote/connection.h"
#include "remote/credentials.h"
#include "remote/rendezvous.h"
#include "remote/silence.h"
#include "task.h"
#include "wait_event.h"

#define DEFAULT_CONNECT_TIMEOUT_MS 10000

int link_timeout_ms = 60000;

/*
 * The user's connection string and service file override these.  There is no tcp_user_timeout,
 * which would also end a connection whose peer stops reading because it waits for a lock.
 */
static const Setting connection_defaults[] = {
	{"fallback_application_name", "replicate"},
	{"keepalives_idle", "20"},
	{"keepalives_interval", "5"},
	{"keepalives_count", "6"},
};

/* Whatever the subscriber's own settings say, our sessions run under these. */
static const Setting session_settings[] = {
	{"check_function_bodies", "off"},
	{"client_connection_check_interval", "1000"},
	{"client_min_messages", "error"},
	{"default_transaction_isolation", "read committed"},
	{"default_transaction_read_only", "off"},
	{"idle_in_transaction_session_timeout", "0"},
	{"idle_session_timeout", "0"},
	{"jit", "off"},
	{"lock_timeout", "0"},
	{"row_security", "off"},
	{"statement_timeout", "0"},
	{"synchronous_commit", "off"},
	{"tcp_keepalives_count", "6"},
	{"tcp_keepalives_idle", "60"},
	{"tcp_keepalives_interval", "10"},
	{"transaction_timeout", "0"},
	{NULL, NULL},
};

/*
 * Waits for the socket, a wake-up or the timeout (-1: none), and says if the socket is ready.  The
 * tasks of a process share its link to a publisher, so none may run while another waits for that.
 */
static bool
wait_for_socket(const Remote *remote, int socket_events, long timeout_ms, WaitReason reason)
{
	return task_wait(PQsocket(remote->connection), socket_events, timeout_ms, reason,
					 strcmp(remote->peer, PEER_PUBLISHER) != 0);
}

static void
close_connection(void *argument)
{
	PQfinish(((Remote *) argument)->connection);
	ReleaseExternalFD();
}

static void
free_options(void *options)
{
	PQconninfoFree(options);
}

static void
clear_result(void *result)
{
	PQclear(result);
}

static void
free_with_context(MemoryContextCallbackFunction function, void *object)
{
	MemoryContextCallback *callback = palloc(sizeof(MemoryContextCallback));

	callback->func = function;
	callback->arg = object;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
}

static PQconninfoOption *
parse_dsn(const char *dsn)
{
	PQconninfoOption *options = PQconninfoParse(dsn, NULL);

	/* libpq's own message may quote the password. */
	if (options == NULL)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("invalid connection string"),
				errhint("Write it as \"host=... dbname=... user=...\" or as "
						"\"postgresql://user@host/dbname\"."));
	free_with_context(free_options, options);
	return options;
}

/* Returns NULL if the option is not set. */
static const char *
option_value(const PQconninfoOption *options, const char *keyword)
{
	for (; options->keyword != NULL; options++)
		if (strcmp(options->keyword, keyword) == 0)
			return options->val != NULL && options->val[0] != '\0' ? options->val : NULL;
	return NULL;
}

static void
append_value(StringInfo out, const char *value)
{
	bool needs_quotes = value[0] == '\0' || strpbrk(value, " \t\n\r\f\v'\\") != NULL;

	appendStringInfoString(out, needs_quotes ? "'" : "");
	for (; *value != '\0'; value++)
		appendStringInfo(out, "%s%c", *value == '\'' || *value == '\\' ? "\\" : "", *value);
	appendStringInfoString(out, needs_quotes ? "'" : "");
}

/* Returns the connection string in keyword form, without its secrets. */
char *
remote_redact(const char *dsn)
{
	StringInfoData out;

	initStringInfo(&out);
	for (const PQconninfoOption *option = parse_dsn(dsn); option->keyword != NULL; option++)
	{
		if (option->val == NULL || option->dispchar[0] != '\0')
			continue;
		appendStringInfo(&out, "%s%s=", out.len > 0 ? " " : "", option->keyword);
		append_value(&out, option->val);
	}
	return out.data;
}

static PQconninfoOption *
options_of(PGconn *connection)
{
	PQconninfoOption *options = PQconninfo(connection);

	if (options == NULL)
		ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory"));
	free_with_context(free_options, options);
	return options;
}

static void
finish_probe(void *connection)
{
	PQfinish(connection);
}

/* libpq reads a service file only for a connection, which a bad option ends before it is tried. */
static PQconninfoOption *
resolve_dsn(const char *dsn)
{
	const char *keywords[] = {"dbname", "sslmode", NULL};
	const char *values[] = {dsn, "invalid", NULL};
	PGconn *probe = PQconnectStartParams(keywords, values, true);

	free_with_context(finish_probe, probe);
	return options_of(probe);
}

static PGconn *
start_connection(const char *dsn, bool needs_password)
{
	const PQconninfoOption *given = resolve_dsn(dsn);
	const char *keywords[lengthof(connection_defaults) + CREDENTIAL_OVERRIDES + 3] = {0};
	const char *values[lengthof(connection_defaults) + CREDENTIAL_OVERRIDES + 3] = {0};
	size_t count = 0;

	for (size_t i = 0; i < lengthof(connection_defaults); i++)
	{
		if (option_value(given, connection_defaults[i].name) != NULL)
			continue;
		keywords[count] = connection_defaults[i].name;
		values[count++] = connection_defaults[i].value;
	}
	keywords[count] = "dbname";
	values[count++] = dsn;
	for (size_t i = 0; needs_password && i < CREDENTIAL_OVERRIDES; i++)
	{
		keywords[count] = credentials_overrides[i].name;
		values[count++] = credentials_overrides[i].value;
	}
	keywords[count] = "client_encoding";
	values[count] = GetDatabaseEncodingName();
	return PQconnectStartParams(keywords, values, true);
}

pg_noreturn static void
report_connect_failure(const Remote *remote, const char *reason)
{
	ereport(ERROR, errcode(ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION),
			errmsg("could not connect to the %s: %s", remote->peer, reason),
			errhint("Check that the %s is running, that the host, port, database, user and "
					"password in the connection string are right, and that its pg_hba.conf admits "
					"this server.",
					remote->peer));
}

/* libpq leaves connect_timeout to those who poll. */
static TimestampTz
connect_deadline(const Remote *remote)
{
	const char *seconds = option_value(options_of(remote->connection), "connect_timeout");
	int64 timeout_ms = seconds != NULL ? (int64) pg_strtoint32(seconds) * 1000
									   : Min(DEFAULT_CONNECT_TIMEOUT_MS, link_timeout_ms);

	return Min(remote->deadline,
			   TimestampTzPlusMilliseconds(GetCurrentTimestamp(),
										   timeout_ms > 0 ? timeout_ms : link_timeout_ms));
}

static void
complete_connection(Remote *remote)
{
	PGconn *connection = remote->connection;
	PostgresPollingStatusType status = PGRES_POLLING_WRITING;
	TimestampTz deadline = connect_deadline(remote);

	while (status != PGRES_POLLING_OK)
	{
		int event = status == PGRES_POLLING_READING ? WL_SOCKET_READABLE : WL_SOCKET_WRITEABLE;
		long remaining = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);

		if (PQstatus(connection) == CONNECTION_BAD)
			report_connect_failure(remote, pchomp(PQerrorMessage(connection)));
		if (remaining == 0)
			report_connect_failure(remote, psprintf("timeout expired for %s, port %s",
													PQhost(connection), PQport(connection)));
		if (wait_for_socket(remote, event, remaining, WAIT_FOR_SUBSCRIBER))
			status = PQconnectPoll(connection);
	}
	remote_check_sent(remote, PQsetnonblocking(connection, true) == 0);
}

static void
append_settings(StringInfo sql, const Setting *settings)
{
	for (; settings->name != NULL; settings++)
		appendStringInfo(sql, "%s('%s', '%s')", sql->data[sql->len - 1] == ')' ? ", " : "",
						 settings->name, settings->value);
}

/*
 * Settings that the subscriber's version lacks are passed over.  The process ID that libpq has been
 * told may be a pooler's invention.
 */
static void
begin_session(Remote *remote)
{
	StringInfoData sql;
	RemoteRows *session;

	initStringInfo(&sql);
	appendStringInfoString(&sql, "SET search_path = pg_catalog, pg_temp;"
								 "SELECT set_config(name, value, false) FROM (VALUES ");
	append_settings(&sql, session_settings);
	append_settings(&sql, value_settings);
	appendStringInfoString(&sql,
						   ") s(name, value) WHERE current_setting(name, true) IS NOT NULL;"
						   "SELECT pid, backend_start FROM pg_stat_get_activity(pg_backend_pid())");
	remote_send(remote, sql.data);
	session = remote_receive_rows(remote);

	/* A role that the session has switched to may not see it. */
	remote->session_pid = remote_text(session, 0, "pid");
	remote->session_start = remote_text(session, 0, "backend_start");
}

/*
 * needs_password keeps those who are no superusers from borrowing the server's credentials.  Past
 * the deadline, any wait on the connection fails.
 */
Remote *
remote_connect_until(const char *peer, const char *dsn, bool needs_password, TimestampTz deadline)
{
	const PQconninfoOption *given = parse_dsn(dsn);
	Remote *remote = palloc0(sizeof(Remote));

	if (needs_password)
		credentials_check_options(given);

	ReserveExternalFD();
	remote->peer = peer;
	remote->dsn = pstrdup(dsn);
	remote->needs_password = needs_password;
	remote->deadline = deadline;
	remote->context = CurrentMemoryContext;
	free_with_context(close_connection, remote);
	remote->connection = start_connection(rendezvous_resolve(dsn), needs_password);
	complete_connection(remote);
	if (needs_password)
		credentials_check_login(remote->connection);
	begin_session(remote);
	return remote;
}

Remote *
remote_connect_to(const char *peer, const char *dsn, bool needs_password)
{
	return remote_connect_until(peer, dsn, needs_password, DT_NOEND);
}

Remote *
remote_connect(const char *dsn, bool needs_password)
{
	return remote_connect_to(PEER_SUBSCRIBER, dsn, needs_password);
}

static void
relay_notice(void *argument, const PGresult *result)
{
	const char *hint = PQresultErrorField(result, PG_DIAG_MESSAGE_HINT);

	ereport(NOTICE, errmsg_internal("%s", PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY)),
			hint ? errhint("%s", hint) : 0);
}

void
remote_relay_notices(Remote *remote)
{
	PQsetNoticeReceiver(remote->connection, relay_notice, NULL);
}

/* Can a statement be sent?  A server that has gone has left its last words, hence two reads. */
bool
remote_is_ready(Remote *remote)
{
	for (int reads = 0; reads < 2; reads++)
		if (!PQconsumeInput(remote->connection))
			return false;
	return PQtransactionStatus(remote->connection) != PQTRANS_ACTIVE;
}

/* Would taking the next result wait? */
bool
remote_is_busy(Remote *remote)
{
	return PQisBusy(remote->connection);
}

void
remote_set_deadline(Remote *remote, TimestampTz deadline)
{
	remote->deadline = deadline;
}

char *
remote_address(const Remote *remote)
{
	PGconn *connection = remote->connection;
	const char *address = PQhostaddr(connection);

	return psprintf("%s:%s/%s", address[0] != '\0' ? address : PQhost(connection),
					PQport(connection), PQdb(connection));
}

const char *
remote_encoding(const Remote *remote)
{
	return PQparameterStatus(remote->connection, "server_encoding");
}

/* Needs an empty pipeline. */
bool
remote_in_transaction(const Remote *remote)
{
	return PQtransactionStatus(remote->connection) != PQTRANS_IDLE;
}

/* The shortest time that a query has taken so far, in microseconds. */
int64
remote_round_trip(const Remote *remote)
{
	return remote->round_trip;
}

int
remote_version(const Remote *remote)
{
	return PQserverVersion(remote->connection);
}

/* Raises an error unless a libpq call that returns zero on failure has succeeded. */
void
remote_check_sent(Remote *remote, int result)
{
	if (result <= 0)
		ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("lost the connection to the %s: %s", remote->peer,
					   pchomp(PQerrorMessage(remote->connection))),
				errhint("Check that the %s is running and can be reached.", remote->peer));
}

/*
 * Sleeps until the latch is set, the time is up or the peer is heard from, and says if it was that.
 */
bool
remote_idle(Remote *remote, long timeout_ms)
{
	if (!wait_for_socket(remote, WL_SOCKET_READABLE, timeout_ms, WAIT_FOR_WORK))
		return false;
	remote_check_sent(remote, PQconsumeInput(remote->connection));
	return true;
}

/* During a long wait, the watcher is told now and then what it is for; after it, an empty text. */
void
remote_watch(Remote *remote, RemoteWatcher watcher)
{
	remote->watcher = watcher;
}

static void
await_subscriber(Remote *remote, int socket_events)
{
	Silence silence = silence_begin(remote);

	while (!wait_for_socket(remote, socket_events,
							TimestampDifferenceMilliseconds(GetCurrentTimestamp(), silence.look_at),
							WAIT_FOR_SUBSCRIBER))
		if (GetCurrentTimestamp() >= silence.look_at)
			silence_look(&silence);
	silence_end(&silence);
	remote_check_sent(remote, PQconsumeInput(remote->connection));
}

/* Reads while it writes, or both sides could wait for the other to drain its buffer. */
void
remote_flush(Remote *remote)
{
	int unsent;

	while ((unsent = PQflush(remote->connection)) != 0)
	{
		remote_check_sent(remote, unsent);
		await_subscriber(remote, WL_SOCKET_READABLE | WL_SOCKET_WRITEABLE);
	}
}

/* PQgetResult(), interruptibly.  The caller clears the result. */
PGresult *
remote_next_result(Remote *remote)
{
	bool was_copying = remote->is_copying;
	PGresult *result;
	ExecStatusType status;

	while (PQisBusy(remote->connection))
		await_subscriber(remote, WL_SOCKET_READABLE);
	result = PQgetResult(remote->connection);

	/* libpq would go on for ever to report a COPY that we have not asked for. */
	status = PQresultStatus(result);
	remote->is_copying =
		status == PGRES_COPY_IN || status == PGRES_COPY_OUT || status == PGRES_COPY_BOTH;
	if (was_copying && remote->is_copying)
	{
		PQclear(result);
		remote_report_nonsense();
	}
	return result;
}

static char *
copy_field(const PGresult *result, int field)
{
	const char *value = PQresultErrorField(result, field);

	return value ? pstrdup(value) : NULL;
}

RemoteFailure *
remote_failure_of(Remote *remote, const PGresult *result)
{
	RemoteFailure *failure = palloc0(sizeof(RemoteFailure));
	const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE);

	if (state != NULL && strlen(state) != strlen(ROW_COUNT_STATE))
		state = NULL;
	failure->sqlerrcode = state ? MAKE_SQLSTATE(state[0], state[1], state[2], state[3], state[4])
								: ERRCODE_CONNECTION_FAILURE;
	if (state != NULL && strcmp(state, ROW_COUNT_STATE) == 0)
		failure->sqlerrcode = 0;
	failure->peer = remote->peer;
	failure->message = copy_field(result, PG_DIAG_MESSAGE_PRIMARY);
	failure->detail = copy_field(result, PG_DIAG_MESSAGE_DETAIL);
	failure->hint = copy_field(result, PG_DIAG_MESSAGE_HINT);
	failure->constraint = copy_field(result, PG_DIAG_CONSTRAINT_NAME);
	if (failure->message == NULL)
		failure->message = pchomp(PQerrorMessage(remote->connection));
	return failure;
}

/* Might the same work succeed later without anybody's help? */
bool
error_may_pass(int sqlerrcode)
{
	switch (ERRCODE_TO_CATEGORY(sqlerrcode))
	{
		case ERRCODE_CONNECTION_EXCEPTION:
			return sqlerrcode != ERRCODE_PROTOCOL_VIOLATION;
		case ERRCODE_TRANSACTION_ROLLBACK:
		case ERRCODE_INSUFFICIENT_RESOURCES:
		case ERRCODE_OPERATOR_INTERVENTION:
		case ERRCODE_SYSTEM_ERROR:
			return true;
		default:
			return sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ||
				   sqlerrcode == ERRCODE_OBJECT_IN_USE ||
				   sqlerrcode == ERRCODE_READ_ONLY_SQL_TRANSACTION;
	}
}

/* Passes the peer's error on.  doing completes "could not", or is NULL. */
void
remote_raise(const RemoteFailure *failure, const char *doing)
{
	const char *peer = failure->peer ? failure->peer : PEER_SUBSCRIBER;

	ereport(ERROR, errcode(failure->sqlerrcode ? failure->sqlerrcode : ERRCODE_DATA_EXCEPTION),
			doing ? errmsg("could not %s on the %s: %s", doing, peer, failure->message)
				  : errmsg("error on the %s: %s", peer, failure->message),
			failure->detail ? errdetail_internal("%s", failure->detail) : 0,
			failure->hint ? errhint("%s", failure->hint) : 0);
}

/* Returns the last result of what has been sent outside a pipeline, or raises its error. */
RemoteRows *
remote_receive_rows(Remote *remote)
{
	RemoteFailure *failure = NULL;
	PGresult *last = NULL;
	PGresult *result;

	remote_flush(remote);
	while ((result = remote_next_result(remote)) != NULL)
	{
		free_with_context(clear_result, result);
		if (PQresultStatus(result) == PGRES_FATAL_ERROR && failure == NULL)
			failure = remote_failure_of(remote, result);
		last = result;
	}
	if (failure != NULL)
		remote_raise(failure, NULL);
	return last;
}

/* Starts statements without parameters.  This and the next two need an empty pipeline. */
void
remote_send(Remote *remote, const char *sql)
{
	remote_check_sent(remote, PQsendQuery(remote->connection, sql));
	remote_flush(remote);
}

void
remote_run(Remote *remote, const char *sql)
{
	remote_send(remote, sql);
	remote_receive_rows(remote);
}

RemoteRows *
remote_query(Remote *remote, const char *sql, int nparameters, const char *const *parameters)
{
	TimestampTz start = GetCurrentTimestamp();
	RemoteRows *rows;
	int64 elapsed;

	remote_check_sent(remote, PQsendQueryParams(remote->connection, sql, nparameters, NULL,
												parameters, NULL, NULL, 0));
	rows = remote_receive_rows(remote);
	elapsed = GetCurrentTimestamp() - start;
	if (elapsed > 0 && (remote->round_trip == 0 || elapsed < remote->round_trip))
		remote->round_trip = elapsed;
	return rows;
}

/* Starts a statement whose parameters and results are binary. */
void
remote_send_binary(Remote *remote, const char *sql, int nparameters, const char *const *values,
				   const int *sizes)
{
	int *formats = palloc(nparameters * sizeof(int));

	for (int i = 0; i < nparameters; i++)
		formats[i] = 1;
	remote_check_sent(remote, PQsendQueryParams(remote->connection, sql, nparameters, NULL, values,
												sizes, formats, 1));
	remote_flush(remote);
}
