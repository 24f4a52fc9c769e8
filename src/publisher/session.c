/*
 * session.c
 *	  A distributor's connection to a publisher.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/guc.h"

#include "format/frame.h"
#include "publisher/session.h"

static const char inspect_database[] =
	"SELECT EXISTS (SELECT FROM pg_extension WHERE extname = 'replicate') AS is_installed,"
	" current_setting('is_superuser')::bool AS is_superuser, pg_is_in_recovery() AS is_standby";

static void
require_extension(Remote *remote)
{
	RemoteRows *facts = remote_query(remote, inspect_database, NO_PARAMETERS);

	if (!remote_boolean(facts, 0, "is_installed"))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("the publisher's database does not have the extension"),
				errhint("Run there: CREATE EXTENSION replicate;"));
	if (!remote_boolean(facts, 0, "is_superuser"))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("a distributor must connect to its publisher as a superuser"),
				errhint("Name another user in the connection string."));
	if (remote_boolean(facts, 0, "is_standby"))
		ereport(ERROR, errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
				errmsg("the publisher is a physical standby"),
				errhint("Name the primary in the connection string."));
	if (strcmp(remote_encoding(remote), GetDatabaseEncodingName()) != 0)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("the publisher has encoding %s, but this database has %s",
					   remote_encoding(remote), GetDatabaseEncodingName()),
				errhint("Distribute it from a database with its encoding."));
}

/*
 * Connects in the current memory context.  origin is what the publisher must be, or NULL.  *run
 * tells this run of its server from others.
 */
Remote *
session_open(const char *dsn, const char *origin, char **run)
{
	Remote *remote = remote_connect_to(PEER_PUBLISHER, dsn, false);
	RemoteRows *greeting;

	require_extension(remote);
	greeting = remote_query(remote, "SELECT * FROM replicate.greet_distributor()", NO_PARAMETERS);
	if (remote_integer(greeting, 0, "protocol") != DISTRIBUTION_PROTOCOL ||
		remote_integer(greeting, 0, "format") != FRAME_FORMAT)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("the publisher has protocol %s and format %s, but this library has %d and %d",
				   remote_text(greeting, 0, "protocol"), remote_text(greeting, 0, "format"),
				   DISTRIBUTION_PROTOCOL, FRAME_FORMAT),
			errhint("Install the same release of replicate on both servers."));
	if (origin != NULL && strcmp(remote_text(greeting, 0, "origin"), origin) != 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("the connection string leads to another database than the publisher"),
			errhint("Correct it with replicate.alter_publisher(), or drop the publisher and add "
					"this one."));

	remote_run(remote, psprintf("RESET synchronous_commit; SET client_min_messages = notice;"
								" SELECT replicate.act_for(%d)",
								MyProcPid));
	remote_relay_notices(remote);
	*run = remote_text(greeting, 0, "run");
	return remote;
}

/* The settings say how the caller writes and reads times. */
void
session_send(Remote *remote, const char *service, Bytes request)
{
	const char *values[] = {request.data, service, GetConfigOption("TimeZone", false, false),
							GetConfigOption("DateStyle", false, false),
							GetConfigOption("IntervalStyle", false, false)};
	int sizes[lengthof(values)] = {request.size};

	for (size_t i = 1; i < lengthof(values); i++)
		sizes[i] = (int) strlen(values[i]);
	remote_send_binary(remote, "SELECT replicate.serve($1, $2, $3, $4, $5)", lengthof(values),
					   values, sizes);
}

/* The reply lives in the current memory context. */
Bytes
session_receive(Remote *remote)
{
	RemoteRows *rows = remote_receive_rows(remote);

	return (Bytes){remote_text(rows, 0, "serve"), remote_size(rows, 0, "serve")};
}
