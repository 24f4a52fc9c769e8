/*
 * relay.c
 *	  The distributor's end of a pull subscriber's link.
 *
 * The subscriber's backend here listens on a socket, and gives each process that connects a channel
 * to a session on the subscriber.  Agents and comparisons thus work as they do for any subscriber.
 * The backend holds neither a snapshot nor a lock on a table meanwhile.
 */
#include "postgres.h"

#include <sys/socket.h>

#include "libpq/libpq.h"
#include "libpq/pqformat.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/memutils.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "pull/serve.h"
#include "pull/tunnel.h"
#include "remote/duplex.h"
#include "remote/rendezvous.h"
#include "wait_event.h"
#include "worker/process.h"
#include "worker/registry.h"

/* Somewhat longer than the subscriber takes to ask for a report */
#define REVIEW_INTERVAL_MS 1500
#define MESSAGES_PER_TURN 16

PG_FUNCTION_INFO_V1(replicate_relay_pull);

typedef struct Relay
{
	Tunnel tunnel;
	const char *request;
	pgsocket listener;
	uint32 last_channel;
	StringInfoData message;
	bool is_asked;
	TimestampTz heard_at;
	TimestampTz review_at;
} Relay;

static volatile sig_atomic_t is_silent = false;

/* This also ends a read that has blocked in the middle of a message. */
static void
cut_silent_link(void)
{
	is_silent = true;
	shutdown(MyProcPort->sock, SHUT_RDWR);
}

static TimeoutId
silence_timeout(void)
{
	static TimeoutId id = MAX_TIMEOUTS;

	if (id == MAX_TIMEOUTS)
		id = RegisterTimeout(USER_TIMEOUT, cut_silent_link);
	return id;
}

static void
watch_silence(const Relay *relay)
{
	enable_timeout_at(silence_timeout(),
					  TimestampTzPlusMilliseconds(relay->heard_at, link_timeout_ms));
}

pg_noreturn static void
report_lost_link(void)
{
	ereport(FATAL, errcode(ERRCODE_CONNECTION_FAILURE),
			is_silent ? errmsg("a pull subscriber has been silent for replicate.link_timeout")
					  : errmsg("lost the connection to a pull subscriber"));
}

static void
send_to_subscriber(void *unused, Bytes message)
{
	pq_putmessage_noblock('d', message.data, message.size);
}

static bool
flush_to_subscriber(void *unused)
{
	if (pq_flush_if_writable() != 0)
		report_lost_link();
	return !pq_is_send_pending();
}

/* Returns false if no message has begun to arrive. */
static bool
receive_message(Relay *relay)
{
	unsigned char type;
	int found;

	pq_startmsgread();
	found = pq_getbyte_if_available(&type);
	if (found == 0)
	{
		pq_endmsgread();
		return false;
	}
	if (found < 0 || pq_getmessage(&relay->message, TUNNEL_MESSAGE_SIZE + sizeof(uint32)) != 0)
		report_lost_link();

	/* Terminate */
	if (type == 'X')
		proc_exit(0);

	/* The Sync that has followed the call means nothing during COPY. */
	if (type == 'd')
		relay->is_asked |=
			tunnel_receive(&relay->tunnel, bytes_of(&relay->message)).signal == TUNNEL_ASK;
	else if (type != 'S')
		tunnel_report_violation();
	relay->heard_at = GetCurrentTimestamp();
	watch_silence(relay);
	return true;
}

static void
close_socket(void *socket)
{
	closesocket((pgsocket) (intptr_t) socket);
	ReleaseExternalFD();
}

/* The client is a process of this server, which either writes at once or has gone. */
static bool
read_exactly(pgsocket socket, char *buffer, int size)
{
	while (size > 0)
	{
		ssize_t got = recv(socket, buffer, size, 0);

		if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
			return false;
		buffer += Max(got, 0);
		size -= (int) Max(got, 0);
		if (got > 0)
			continue;
		(void) WaitLatchOrSocket(MyLatch, WL_LATCH_SET | WL_SOCKET_READABLE | WL_EXIT_ON_PM_DEATH,
								 socket, -1, wait_event_for(WAIT_FOR_WORKERS));
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
	return true;
}

/* Returns the client's parameters, which end with an empty name; or NULL. */
static char *
read_startup_packet(pgsocket socket)
{
	char header[2 * sizeof(uint32)];
	uint32 size;
	char *parameters;

	if (!read_exactly(socket, header, sizeof(header)))
		return NULL;
	size = bytes_load32(header) - sizeof(header);
	if (size > MAX_STARTUP_PACKET_LENGTH)
		return NULL;
	parameters = palloc0(size + 2);
	return read_exactly(socket, parameters, (int) size) ? parameters : NULL;
}

static const char *
startup_parameter(const char *parameters, const char *name)
{
	while (parameters[0] != '\0')
	{
		const char *value = parameters + strlen(parameters) + 1;

		if (strcmp(parameters, name) == 0)
			return value;
		parameters = value + strlen(value) + 1;
	}
	return "";
}

/*
 * We say that authentication is over, so that the subscriber cannot ask for this server's
 * credentials.  That is none of the subscriber's data, and so earns it no credit.
 */
static void
admit_client(Channel *channel)
{
	bytes_put8(&channel->inbound, 'R');
	bytes_put32(&channel->inbound, 2 * sizeof(uint32));
	bytes_put32(&channel->inbound, AUTH_REQ_OK);
	duplex_put_parameter(&channel->inbound, "server_encoding", "SQL_ASCII");
	channel->owed_credit = -channel->inbound.len;
}

static void
open_channel(Relay *relay, pgsocket socket)
{
	MemoryContext context = tunnel_channel_context(&relay->tunnel);
	MemoryContextCallback *closer = MemoryContextAlloc(context, sizeof(MemoryContextCallback));
	const char *parameters;
	const char *encoding;
	Channel *channel;

	ReserveExternalFD();
	*closer = (MemoryContextCallback){close_socket, (void *) (intptr_t) socket};
	MemoryContextRegisterResetCallback(context, closer);
	parameters = pg_set_noblock(socket) ? read_startup_packet(socket) : NULL;
	if (parameters == NULL)
	{
		MemoryContextDelete(context);
		return;
	}

	channel = tunnel_add_channel(&relay->tunnel, context, ++relay->last_channel, socket);
	channel->client = (int) strtol(startup_parameter(parameters, "user"), NULL, 10);
	admit_client(channel);
	encoding = startup_parameter(parameters, "client_encoding");
	tunnel_send(&relay->tunnel, TUNNEL_OPEN, channel->number,
				(Bytes){encoding, (int) strlen(encoding)});
}

static void
accept_client(Relay *relay)
{
	pgsocket socket = accept(relay->listener, NULL, NULL);

	if (socket != PGINVALID_SOCKET)
		open_channel(relay, socket);
	else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)
		ereport(ERROR, errcode_for_socket_access(), errmsg("could not accept a connection: %m"));
}

static char *
list_clients(const Relay *relay)
{
	StringInfo clients = makeStringInfo();
	ListCell *cell;

	foreach(cell, relay->tunnel.channels)
		append_item(clients, ",", integer_to_text(((Channel *) lfirst(cell))->client));
	return psprintf("{%s}", clients->data);
}

/* Whether or not the subscriber asks, since this also finds the reasons to end the link. */
static void
review(Relay *relay)
{
	bool answers = relay->is_asked && !pq_is_send_pending();
	char *report;

	if (!answers && GetCurrentTimestamp() < relay->review_at)
		return;
	report = serve_run("review_pull", relay->request, list_clients(relay));
	relay->review_at = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), REVIEW_INTERVAL_MS);
	if (!answers)
		return;
	report = pg_server_to_client(report, (int) strlen(report));
	tunnel_send(&relay->tunnel, TUNNEL_REPORT, 0, (Bytes){report, (int) strlen(report)});
	relay->is_asked = false;
}

static void
take_turn(Relay *relay)
{
	bool is_busy = false;

	if (process_check_interrupts())
		watch_silence(relay);
	for (int i = 0; i < MESSAGES_PER_TURN && receive_message(relay); i++)
		is_busy = true;
	accept_client(relay);
	review(relay);
	if (!tunnel_pump(&relay->tunnel) && !is_busy)
		tunnel_wait(&relay->tunnel, relay->listener, REVIEW_INTERVAL_MS);
}

static void
begin_copy_both(void)
{
	StringInfoData response;

	pq_beginmessage(&response, 'W');
	pq_sendbyte(&response, 1);
	pq_sendint16(&response, 0);
	pq_endmessage(&response);
	pq_flush();
}

/* The clients must be free before the error is sent, which may block. */
static void
end_relay(int code, Datum context)
{
	disable_timeout(silence_timeout(), false);
	rendezvous_close();
	MemoryContextDeleteChildren((MemoryContext) DatumGetPointer(context));
	registry_request_manager(MyDatabaseId);
}

static void
run_relay(Relay *relay, const char *address, bool is_lasting)
{
	relay->listener = rendezvous_open(address, is_lasting);
	registry_request_manager(MyDatabaseId);
	relay->heard_at = GetCurrentTimestamp();
	watch_silence(relay);
	begin_copy_both();

	MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "turn", ALLOCSET_DEFAULT_SIZES));
	for (;;)
	{
		take_turn(relay);
		MemoryContextReset(CurrentMemoryContext);
	}
}

/* Ends only with the session, or by an error. */
Datum
replicate_relay_pull(PG_FUNCTION_ARGS)
{
	Relay relay = {{.send = send_to_subscriber, .flush = flush_to_subscriber}, serve_begin(fcinfo)};
	char *address = serve_run("open_pull", relay.request, NULL);

	tunnel_init(&relay.tunnel);
	relay.tunnel.context =
		AllocSetContextCreate(CurrentMemoryContext, "relay", ALLOCSET_SMALL_SIZES);
	relay.tunnel.link = MyProcPort->sock;
	initStringInfo(&relay.message);

	PG_ENSURE_ERROR_CLEANUP(end_relay, PointerGetDatum(relay.tunnel.context));
	{
		run_relay(&relay, address, PG_GETARG_BOOL(1));
	}
	PG_END_ENSURE_ERROR_CLEANUP(end_relay, PointerGetDatum(relay.tunnel.context));
	PG_RETURN_VOID();
}
