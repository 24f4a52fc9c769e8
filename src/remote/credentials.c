/*
 * credentials.c
 *	  Keeps those who are no superusers from connecting with the server's own credentials.
 *
 * Such a role must bring a password, and the other server must ask for it.  That rules out trust,
 * peer authentication and password files, but not what a server may demand beside the password.
 */
#include "postgres.h"

#include "remote/credentials.h"

/* Whatever the environment says.  libpq goes without a certificate whose file does not exist. */
const Setting credentials_overrides[CREDENTIAL_OVERRIDES] = {
	{"sslcert", "/dev/null/none"},
	{"gssencmode", "disable"},
};

/* A later libpq may have further options that read or write the server's files. */
static const char harmless_options[] =
	" host hostaddr port dbname user password options application_name fallback_application_name"
	" client_encoding connect_timeout tcp_user_timeout keepalives keepalives_idle"
	" keepalives_interval keepalives_count target_session_attrs load_balance_hosts"
	" min_protocol_version max_protocol_version require_auth requirepeer channel_binding sslmode"
	" sslnegotiation sslcompression sslsni sslrootcert sslcrl sslcrldir ssl_min_protocol_version"
	" ssl_max_protocol_version ";

static bool
is_harmless(const PQconninfoOption *option)
{
	for (int i = 0; i < CREDENTIAL_OVERRIDES; i++)
		if (strcmp(option->keyword, credentials_overrides[i].name) == 0)
			return strcmp(option->val, credentials_overrides[i].value) == 0;
	return strstr(harmless_options, psprintf(" %s ", option->keyword)) != NULL;
}

static void
require_password(bool has_password)
{
	if (!has_password)
		ereport(ERROR, errcode(ERRCODE_S_R_E_PROHIBITED_SQL_STATEMENT_ATTEMPTED),
				errmsg("password is required"),
				errdetail("Only superusers may connect with the server's own credentials."),
				errhint("Put a password into the connection string, and have the subscriber ask "
						"for it."));
}

void
credentials_check_options(const PQconninfoOption *options)
{
	bool has_password = false;

	for (; options->keyword != NULL; options++)
	{
		if (options->val == NULL)
			continue;
		if (!is_harmless(options))
			ereport(ERROR, errcode(ERRCODE_S_R_E_PROHIBITED_SQL_STATEMENT_ATTEMPTED),
					errmsg("permission denied for connection option \"%s\"", options->keyword),
					errdetail("Only superusers may connect with the server's own credentials."),
					errhint("Leave it out, and log in with a password."));
		has_password |= strcmp(options->keyword, "password") == 0 && options->val[0] != '\0';
	}
	require_password(has_password);
}

void
credentials_check_login(const PGconn *connection)
{
	require_password(PQconnectionUsedPassword(connection));
}
