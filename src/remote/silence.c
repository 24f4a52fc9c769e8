/*
 * silence.c
 *	  Tells a server that takes long to answer from a link that is lost.
 *
 * Keepalives cannot, behind a proxy that acknowledges for a peer that it no longer reaches.  The
 * session that we wait for cannot be asked either, so a second one, the observer, is opened for as
 * long as the wait lasts.  A session that works or waits for a lock is waited for without limit.
 * The link is lost once nothing of the kind has been seen for replicate.link_timeout: because the
 * session waits for us as we do for it, or is gone, or the observer gets no answer either.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "catalog/query.h"
#include "remote/silence.h"

#define FIRST_WATCH_MS 500
#define WATCH_INTERVAL_MS 1000
#define LOOKS_PER_TIMEOUT 4

/* The answer that we wait for is not noticed during a look. */
#define LONGEST_LOOK_MS 10000

/* The holder's query is left out, since those who read the status may not see rows. */
static const char describe_session[] =
	"SELECT a.pid IS NOT NULL AND wait_event_type IS DISTINCT FROM 'Client' AS is_busy,"
	" concat(query_start, state_change, bytes_processed) AS activity,"
	" (SELECT format('a lock%s on the %s, held by %s',"
	"   (SELECT ' on ' || relation::regclass FROM pg_locks WHERE pid = a.pid"
	"    AND (NOT granted OR locktype = 'tuple') AND relation IS NOT NULL LIMIT 1), $3::text,"
	"   CASE holder WHEN 0 THEN 'a prepared transaction' ELSE format('process %s (%s)', holder,"
	"    concat_ws(', ', 'user ' || h.usename, nullif(h.application_name, ''), h.state)) END)"
	"  FROM unnest(pg_blocking_pids(a.pid)) holder LEFT JOIN pg_stat_activity h ON h.pid = holder"
	"  ORDER BY h.wait_event_type = 'Lock' NULLS FIRST LIMIT 1) AS lock"
	" FROM (SELECT) one LEFT JOIN pg_stat_get_activity($1) a ON (backend_start = $2) IS NOT FALSE"
	" LEFT JOIN pg_stat_progress_copy c ON c.pid = a.pid";

/* It would keep its locks until the network tells it, which may be never. */
static const char end_session[] =
	"SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity($1) WHERE backend_start = $2";

static TimestampTz
next_look(const Remote *remote, TimestampTz now, int watch_ms)
{
	int interval_ms = link_timeout_ms / LOOKS_PER_TIMEOUT;

	if (remote->watcher != NULL)
		interval_ms = Min(interval_ms, watch_ms);
	return Min(TimestampTzPlusMilliseconds(now, interval_ms), remote->deadline);
}

Silence
silence_begin(Remote *remote)
{
	TimestampTz now = GetCurrentTimestamp();

	return (Silence){remote, now, next_look(remote, now, FIRST_WATCH_MS)};
}

static void
report_reason(const Silence *silence, const char *reason)
{
	if (silence->remote->watcher != NULL)
		silence->remote->watcher(reason);
}

/* Leaves us in a memory context for its answer. */
static Remote *
ready_observer(Silence *silence)
{
	const Remote *remote = silence->remote;
	TimestampTz deadline =
		TimestampTzPlusMilliseconds(GetCurrentTimestamp(), Min(link_timeout_ms, LONGEST_LOOK_MS));

	if (silence->observer == NULL)
	{
		report_reason(silence, psprintf("the network, or a %s that does not answer", remote->peer));
		silence->observer =
			remote_connect_until(remote->peer, remote->dsn, remote->needs_password, deadline);
	}
	silence->observer->deadline = deadline;
	MemoryContextDeleteChildren(silence->context);
	MemoryContextSwitchTo(AllocSetContextCreate(silence->context, "answer", ALLOCSET_SMALL_SIZES));
	return silence->observer;
}

/* A session that is fed slowly waits for us too, but gets on. */
static void
observe_session(Silence *silence)
{
	const Remote *remote = silence->remote;
	RemoteRows *session =
		remote_query(ready_observer(silence), describe_session,
					 PARAMETERS(remote->session_pid, remote->session_start, remote->peer));
	const char *lock = remote_text(session, 0, "lock");
	const char *activity = remote_string(session, 0, "activity");
	uint32 hash = string_hash(activity, strlen(activity) + 1);
	bool is_busy = remote_boolean(session, 0, "is_busy");

	if (is_busy || hash != silence->activity)
		silence->since = GetCurrentTimestamp();
	silence->activity = hash;
	report_reason(silence, lock != NULL ? lock : is_busy ? "" : "the network");
}

static void
terminate_session(Silence *silence)
{
	remote_query(ready_observer(silence), end_session,
				 PARAMETERS(silence->remote->session_pid, silence->remote->session_start));
}

/* libpq keeps the code to itself, but writes "SEVERITY:  message" only for a server's errors. */
static bool
is_refusal(const ErrorData *error)
{
	return ERRCODE_TO_CATEGORY(error->sqlerrcode) != ERRCODE_CONNECTION_EXCEPTION ||
		   strstr(error->message, ":  ") != NULL;
}

/* A server that has no room for the observer, or wants another password by now, is still there. */
static void
use_observer(Silence *silence, void (*action)(Silence *))
{
	MemoryContext caller = MemoryContextSwitchTo(silence->context);

	PG_TRY();
	{
		action(silence);
	}
	PG_CATCH();
	{
		ErrorData *error;

		if (geterrcode() == ERRCODE_QUERY_CANCELED)
			PG_RE_THROW();
		MemoryContextSwitchTo(silence->context);
		error = CopyErrorData();
		FlushErrorState();
		if (is_refusal(error))
		{
			silence->since = GetCurrentTimestamp();
			report_reason(silence, psprintf("the %s, which cannot be asked why: %s",
											silence->remote->peer, error->message));
		}
		MemoryContextReset(silence->context);
		silence->observer = NULL;
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
}

pg_noreturn static void
report_loss(Silence *silence)
{
	const char *peer = silence->remote->peer;

	if (silence->observer != NULL)
		use_observer(silence, terminate_session);
	silence_end(silence);
	ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
			errmsg("lost the connection to the %s: the link has gone silent", peer),
			errhint("Check the network, and any proxy on the way.  replicate.link_timeout sets how "
					"long a link may be silent."));
}

/* Call this once look_at has come, and the socket has been found not ready since the last call. */
void
silence_look(Silence *silence)
{
	const Remote *remote = silence->remote;
	TimestampTz now = GetCurrentTimestamp();

	if (silence->is_lost || now >= remote->deadline)
		report_loss(silence);

	/* An observer has a deadline in place of an observer. */
	if (remote->deadline == DT_NOEND && remote->session_pid != NULL)
	{
		if (silence->context == NULL)
			silence->context =
				AllocSetContextCreate(remote->context, "observer", ALLOCSET_SMALL_SIZES);
		use_observer(silence, observe_session);
		now = GetCurrentTimestamp();
	}
	silence->is_lost = TimestampDifferenceExceeds(silence->since, now, link_timeout_ms);
	silence->look_at = silence->is_lost ? now : next_look(remote, now, WATCH_INTERVAL_MS);
}

void
silence_end(Silence *silence)
{
	if (silence->context == NULL)
		return;
	MemoryContextDelete(silence->context);
	report_reason(silence, "");
}
