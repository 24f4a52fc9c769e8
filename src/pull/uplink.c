/*
 * uplink.c
 *	  The subscriber's end of its link to the distributor.
 *
 * For each channel that the distributor opens, this logs in to the subscriber's own database and
 * passes the session on.  So the distributor never learns a password of the subscriber's.  The
 * requests for a report serve as heartbeats in both directions.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "catalog/subscription.h"
#include "pull/uplink.h"
#include "remote/duplex.h"

#define HEARTBEAT_MS 1000
#define MESSAGES_PER_TURN 16

/* The lock is a mark for replicate.require_no_deadlock(). */
static const char prepare_session[] =
	"SELECT set_config('client_encoding', $1, false),"
	" pg_try_advisory_lock_shared(hashtext('replicate.pull'), hashtext($2))";

Dial
uplink_read_dial(const Rows *rows)
{
	return (Dial){rows_text(rows, 0, "name"), rows_text(rows, 0, "dsn"),
				  rows_text(rows, 0, "local_dsn"), rows_boolean(rows, 0, "needs_password"),
				  rows_text(rows, 0, "greeting")};
}

Remote *
uplink_connect(const Dial *dial)
{
	return remote_connect_to(PEER_DISTRIBUTOR, dial->dsn, dial->needs_password);
}

static void
send_to_distributor(void *remote, Bytes message)
{
	duplex_send(remote, message);
}

static bool
flush_to_distributor(void *remote)
{
	return duplex_flush(remote);
}

/* The link lives in the current memory context. */
Uplink *
uplink_open(Dial dial, bool is_lasting)
{
	Uplink *uplink = palloc0(sizeof(Uplink));

	uplink->dial = dial;
	uplink->remote = uplink_connect(&dial);
	duplex_start_query(uplink->remote,
					   psprintf("CALL replicate.relay_pull($1, %s)", is_lasting ? "true" : "false"),
					   dial.greeting);
	duplex_begin(uplink->remote);

	uplink->tunnel = (Tunnel){.link = duplex_socket(uplink->remote),
							  .peer = uplink->remote,
							  .send = send_to_distributor,
							  .flush = flush_to_distributor};
	tunnel_init(&uplink->tunnel);
	initStringInfo(&uplink->message);
	uplink->heard_at = GetCurrentTimestamp();
	return uplink;
}

/* Leaves us in the channel's memory context. */
static void
log_in(Uplink *uplink, const TunnelMessage *request, MemoryContext context)
{
	StringInfo greeting = makeStringInfo();
	char *encoding = pnstrdup(request->payload.data, request->payload.size);
	Remote *session;

	MemoryContextSwitchTo(context);
	session = remote_connect(uplink->dial.local_dsn, uplink->dial.needs_password);
	remote_query(session, prepare_session, PARAMETERS(encoding, uplink->dial.name));
	duplex_greet(session, greeting);
	tunnel_send(&uplink->tunnel, TUNNEL_DATA, request->channel, bytes_of(greeting));
	tunnel_add_channel(&uplink->tunnel, context, request->channel, duplex_socket(session))
		->credit -= greeting->len;
}

/* As the server itself would, with an ErrorResponse. */
static void
refuse_channel(Uplink *uplink, uint32 channel, const ErrorData *error)
{
	StringInfo response = makeStringInfo();
	StringInfo fields = makeStringInfo();

	appendStringInfo(fields, "SFATAL%cC%s%cMits pull agent cannot use local_dsn: %.2000s%c%c", 0,
					 unpack_sql_state(error->sqlerrcode), 0, error_summary(error), 0, 0);
	bytes_put8(response, 'E');
	bytes_put32(response, sizeof(uint32) + fields->len);
	bytes_put(response, fields->data, fields->len);
	tunnel_send(&uplink->tunnel, TUNNEL_DATA, channel, bytes_of(response));
	tunnel_send(&uplink->tunnel, TUNNEL_CLOSE, channel, (Bytes){0});
}

/* A server that has no room for one more session must not cost the others theirs. */
static void
open_channel(Uplink *uplink, const TunnelMessage *request)
{
	MemoryContext context = tunnel_channel_context(&uplink->tunnel);
	MemoryContext caller = CurrentMemoryContext;

	PG_TRY();
	{
		log_in(uplink, request, context);
	}
	PG_CATCH();
	{
		ErrorData *error;

		if (geterrcode() == ERRCODE_QUERY_CANCELED)
			PG_RE_THROW();
		MemoryContextSwitchTo(caller);
		error = CopyErrorData();
		FlushErrorState();
		MemoryContextDelete(context);
		refuse_channel(uplink, request->channel, error);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
}

/* Says if there were any.  Stops after a report, which it returns in *report. */
static bool
receive_messages(Uplink *uplink, char **report)
{
	int count = 0;

	while (*report == NULL && count < MESSAGES_PER_TURN &&
		   duplex_receive(uplink->remote, &uplink->message))
	{
		TunnelMessage message = tunnel_receive(&uplink->tunnel, bytes_of(&uplink->message));

		if (message.signal == TUNNEL_OPEN)
			open_channel(uplink, &message);
		else if (message.signal == TUNNEL_REPORT)
			*report = pnstrdup(message.payload.data, message.payload.size);
		uplink->heard_at = GetCurrentTimestamp();
		count++;
	}
	uplink->awaits_report &= *report == NULL;
	return count > 0;
}

/* Returns the milliseconds until the next request is due. */
static long
ask_for_report(Uplink *uplink, bool asks_now)
{
	TimestampTz now = GetCurrentTimestamp();
	long left_ms = TimestampDifferenceMilliseconds(
		now, TimestampTzPlusMilliseconds(uplink->asked_at, HEARTBEAT_MS));

	if (uplink->awaits_report)
		return HEARTBEAT_MS;
	if (left_ms > 0 && !asks_now)
		return left_ms;
	tunnel_send(&uplink->tunnel, TUNNEL_ASK, 0, (Bytes){0});
	uplink->asked_at = now;
	uplink->awaits_report = true;
	return HEARTBEAT_MS;
}

static void
require_sign_of_life(const Uplink *uplink)
{
	if (TimestampDifferenceExceeds(uplink->heard_at, GetCurrentTimestamp(), link_timeout_ms))
		ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("lost the connection to the distributor: the link has gone silent"),
				errhint("Check the network, and any proxy on the way.  replicate.link_timeout sets "
						"how long a link may be silent."));
}

/*
 * Moves what can be moved, or else waits for that, the latch or another socket, for at most a
 * second. Returns the report that was asked for at asked_at if it has come, or NULL.
 */
char *
uplink_take_turn(Uplink *uplink, bool asks_now, pgsocket other)
{
	long timeout_ms = ask_for_report(uplink, asks_now);
	bool is_busy = tunnel_pump(&uplink->tunnel);
	char *report = NULL;

	/* Sending can read, so this comes last. */
	duplex_flush(uplink->remote);
	if (receive_messages(uplink, &report))
		return report;
	require_sign_of_life(uplink);
	if (!is_busy)
		tunnel_wait(&uplink->tunnel, other, timeout_ms);
	return NULL;
}

static LOCKTAG
lock_of(int32 subscription, UplinkFlag flag)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, 0, subscription, flag);
	return tag;
}

/* A session's flags come down with its transaction, and the agent's with its process. */
void
uplink_raise_flag(int32 subscription, UplinkFlag flag)
{
	LOCKTAG tag = lock_of(subscription, flag);

	(void) LockAcquire(&tag, ShareLock, flag <= UPLINK_IS_UP, false);
}

void
uplink_lower_flag(int32 subscription, UplinkFlag flag)
{
	LOCKTAG tag = lock_of(subscription, flag);

	LockRelease(&tag, ShareLock, flag <= UPLINK_IS_UP);
}

bool
uplink_has_flag(int32 subscription, UplinkFlag flag)
{
	LOCKTAG tag = lock_of(subscription, flag);

	return LockWaiterCount(&tag) > 0;
}
