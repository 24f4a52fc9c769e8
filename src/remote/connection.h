/*
 * connection.h
 *	  Connections to other servers.
 */
#ifndef REPLICATE_CONNECTION_H
#define REPLICATE_CONNECTION_H

#include "datatype/timestamp.h"
#include "nodes/pg_list.h"

#include "compat.h"
#include "remote/rows.h"

/* What our own code there raises when a statement touches an unexpected number of rows */
#define ROW_COUNT_STATE "RP001"

/* What the other server is to us, for messages */
#define PEER_SUBSCRIBER "subscriber"
#define PEER_PUBLISHER "publisher"

/* What went wrong on the other server. */
typedef struct RemoteFailure
{
	int sqlerrcode; /* zero if a statement only touched an unexpected number of rows */
	char *message;
	char *detail;
	char *hint;
	char *constraint;
	const void *tag;  /* as passed with the statement */
	const char *peer; /* NULL stands for the subscriber */
} RemoteFailure;

typedef void (*RemoteWatcher)(const char *reason);

/* Only the files of this folder look inside. */
typedef struct Remote
{
	PGconn *connection;
	const char *peer;
	char *dsn;
	bool needs_password;
	TimestampTz deadline;
	char *session_pid; /* these two name the session there */
	char *session_start;
	int64 round_trip;
	MemoryContext context;
	List *awaited; /* statements whose results have not been read */
	RemoteFailure *failure;
	bool needs_sync;
	bool is_copying; /* by its last result */
	int stream;
	int statements_prepared;
	List *shared_statements; /* see pipeline_fetch() */
	RemoteWatcher watcher;
} Remote;

/* The silence after which a link counts as lost */
extern int link_timeout_ms;

extern Remote *remote_connect(const char *dsn, bool needs_password);
extern Remote *remote_connect_to(const char *peer, const char *dsn, bool needs_password);
extern Remote *remote_connect_until(const char *peer, const char *dsn, bool needs_password,
									TimestampTz deadline);
extern void remote_set_deadline(Remote *remote, TimestampTz deadline);
extern void remote_relay_notices(Remote *remote);
extern bool remote_is_ready(Remote *remote);
extern bool remote_is_busy(Remote *remote);
extern char *remote_address(const Remote *remote);
extern char *remote_redact(const char *dsn);
extern const char *remote_encoding(const Remote *remote);
extern bool remote_in_transaction(const Remote *remote);
extern int64 remote_round_trip(const Remote *remote);
extern void remote_watch(Remote *remote, RemoteWatcher watcher);
extern int remote_version(const Remote *remote);
extern bool remote_idle(Remote *remote, long timeout_ms);

extern void remote_send(Remote *remote, const char *sql);
extern void remote_send_binary(Remote *remote, const char *sql, int nparameters,
							   const char *const *values, const int *sizes);
extern RemoteRows *remote_receive_rows(Remote *remote);
extern void remote_run(Remote *remote, const char *sql);
extern RemoteRows *remote_query(Remote *remote, const char *sql, int nparameters,
								const char *const *parameters);

extern bool error_may_pass(int sqlerrcode);
pg_noreturn extern void remote_raise(const RemoteFailure *failure, const char *doing);

/* For the other files of this folder */
extern void remote_check_sent(Remote *remote, int result);
extern void remote_flush(Remote *remote);
extern PGresult *remote_next_result(Remote *remote);
extern RemoteFailure *remote_failure_of(Remote *remote, const PGresult *result);

#endif
