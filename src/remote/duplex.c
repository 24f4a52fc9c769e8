/*
 * duplex.c
 *	  Connections that carry something other than our own statements.
 *
 * That is either messages in both directions, by COPY BOTH, or another client's session.
 */
#include "postgres.h"

#include "remote/duplex.h"

pgsocket
duplex_socket(const Remote *remote)
{
	return PQsocket(remote->connection);
}

void
duplex_start_query(Remote *remote, const char *sql, const char *parameter)
{
	remote_check_sent(
		remote, PQsendQueryParams(remote->connection, sql, 1, NULL, &parameter, NULL, NULL, 0));
	remote_flush(remote);
}

bool
duplex_has_answer(Remote *remote)
{
	remote_check_sent(remote, PQconsumeInput(remote->connection));
	return !remote_is_busy(remote);
}

static void
expect_result(Remote *remote, ExecStatusType expected)
{
	PGresult *result = remote_next_result(remote);
	RemoteFailure *failure =
		PQresultStatus(result) != expected ? remote_failure_of(remote, result) : NULL;

	PQclear(result);
	if (failure != NULL)
		remote_raise(failure, NULL);
}

/* Waits until the query that has been started is ready for messages. */
void
duplex_begin(Remote *remote)
{
	expect_result(remote, PGRES_COPY_BOTH);
}

void
duplex_send(Remote *remote, Bytes message)
{
	remote_check_sent(remote, PQputCopyData(remote->connection, message.data, message.size));
}

/* Says if all has been sent. */
bool
duplex_flush(Remote *remote)
{
	int unsent = PQflush(remote->connection);

	remote_check_sent(remote, unsent >= 0);
	return unsent == 0;
}

/* Returns false if no message has arrived.  One read can leave the end of a TLS record behind. */
bool
duplex_receive(Remote *remote, StringInfo message)
{
	char *data;
	int size = PQgetCopyData(remote->connection, &data, true);

	for (int reads = 0; size == 0 && reads < 2; reads++)
	{
		remote_check_sent(remote, PQconsumeInput(remote->connection));
		size = PQgetCopyData(remote->connection, &data, true);
	}
	if (size == 0)
		return false;
	if (size == -1)
		expect_result(remote, PGRES_COPY_BOTH);
	remote_check_sent(remote, size);

	resetStringInfo(message);
	appendBinaryStringInfo(message, data, size);
	PQfreemem(data);
	return true;
}

/* Appends a ParameterStatus message. */
void
duplex_put_parameter(StringInfo out, const char *name, const char *value)
{
	bytes_put8(out, 'S');
	bytes_put32(out, sizeof(uint32) + strlen(name) + 1 + strlen(value) + 1);
	bytes_put(out, name, (int) strlen(name) + 1);
	bytes_put(out, value, (int) strlen(value) + 1);
}

/*
 * Appends what the server has said since authentication, for a client that takes the session over.
 * From then on, only the socket may be used.
 */
void
duplex_greet(const Remote *remote, StringInfo out)
{
	static const char *const names[] = {"server_version", "server_encoding", "client_encoding",
										"standard_conforming_strings"};
	PGconn *connection = remote->connection;

	if (PQsslInUse(connection) || PQgssEncInUse(connection))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("the subscriber's connection to itself must not be encrypted"),
				errhint("Put sslmode=disable and gssencmode=disable into local_dsn."));
	for (int i = 0; i < lengthof(names); i++)
		duplex_put_parameter(out, names[i], PQparameterStatus(connection, names[i]));

	/* BackendKeyData without the secret, and ReadyForQuery */
	bytes_put8(out, 'K');
	bytes_put32(out, 3 * sizeof(uint32));
	bytes_put32(out, PQbackendPID(connection));
	bytes_put32(out, 0);
	bytes_put8(out, 'Z');
	bytes_put32(out, sizeof(uint32) + 1);
	bytes_put8(out, 'I');
}
