/*
 * tunnel.c
 *	  Carries any number of byte streams over one link.
 *
 * A channel joins a socket at one end of the link to a socket at the other.  Its sender may be only
 * a window ahead of what the receiver has written to its socket.  So both ends can always read the
 * link, in bounded memory, and a session that is blocked holds up neither the other channels nor
 * the heartbeats.
 */
#include "postgres.h"

#include <sys/socket.h>

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/memutils.h"

#include "compat.h"
#include "pull/tunnel.h"
#include "wait_event.h"

/* Enough for 100 MB a second at 40 ms a round trip */
#define WINDOW_SIZE (4 * 1024 * 1024)
#define HEADER_SIZE (1 + (int) sizeof(uint32))

/* The tunnel lives in the current memory context. */
void
tunnel_init(Tunnel *tunnel)
{
	tunnel->context = CurrentMemoryContext;
	initStringInfo(&tunnel->outbound);
	enlargeStringInfo(&tunnel->outbound, TUNNEL_MESSAGE_SIZE);
}

void
tunnel_report_violation(void)
{
	ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION),
			errmsg("invalid message on the link of a pull subscription"),
			errhint("Install the same release of replicate on both servers."));
}

static void
begin_message(Tunnel *tunnel, TunnelSignal signal, uint32 channel)
{
	resetStringInfo(&tunnel->outbound);
	bytes_put8(&tunnel->outbound, signal);
	bytes_put32(&tunnel->outbound, channel);
}

void
tunnel_send(Tunnel *tunnel, TunnelSignal signal, uint32 channel, Bytes payload)
{
	begin_message(tunnel, signal, channel);
	if (payload.size > 0)
		bytes_put(&tunnel->outbound, payload.data, payload.size);
	tunnel->send(tunnel->peer, bytes_of(&tunnel->outbound));
}

MemoryContext
tunnel_channel_context(const Tunnel *tunnel)
{
	return AllocSetContextCreate(tunnel->context, "channel", ALLOCSET_SMALL_SIZES);
}

/* The socket must not block. */
Channel *
tunnel_add_channel(Tunnel *tunnel, MemoryContext context, uint32 number, pgsocket socket)
{
	MemoryContext caller = MemoryContextSwitchTo(context);
	Channel *channel = palloc(sizeof(Channel));

	*channel = (Channel){context, number, socket, .credit = WINDOW_SIZE};
	initStringInfo(&channel->inbound);
	MemoryContextSwitchTo(tunnel->context);
	tunnel->channels = lappend(tunnel->channels, channel);
	MemoryContextSwitchTo(caller);
	return channel;
}

static void
remove_channel(Tunnel *tunnel, Channel *channel)
{
	tunnel->channels = list_delete_ptr(tunnel->channels, channel);
	MemoryContextDelete(channel->context);
}

static int
unwritten(const Channel *channel)
{
	return channel->inbound.len - channel->inbound.cursor;
}

static bool
would_block(void)
{
	return errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR;
}

/* A socket that takes no more may still have last words to be read, so it is not closed here. */
static bool
write_socket(Channel *channel)
{
	StringInfo inbound = &channel->inbound;
	ssize_t size;

	if (unwritten(channel) == 0)
		return false;
	size = send(channel->socket, inbound->data + inbound->cursor, unwritten(channel), 0);
	if (size < 0 && would_block())
		return false;
	if (size < 0)
		size = unwritten(channel);

	inbound->cursor += (int) size;
	channel->owed_credit += (int) size;
	if (inbound->cursor >= unwritten(channel))
	{
		memmove(inbound->data, inbound->data + inbound->cursor, unwritten(channel));
		inbound->len -= inbound->cursor;
		inbound->cursor = 0;
	}
	return true;
}

static void
give_credit(Tunnel *tunnel, Channel *channel)
{
	char credit[sizeof(uint32)];

	if (channel->owed_credit < WINDOW_SIZE / 8)
		return;
	bytes_store32(credit, channel->owed_credit);
	tunnel_send(tunnel, TUNNEL_CREDIT, channel->number, (Bytes){credit, sizeof(credit)});
	channel->owed_credit = 0;
}

/* Removes the channel at the end of its stream. */
static bool
read_socket(Tunnel *tunnel, Channel *channel)
{
	StringInfo message = &tunnel->outbound;
	ssize_t size;

	begin_message(tunnel, TUNNEL_DATA, channel->number);
	size = recv(channel->socket, message->data + HEADER_SIZE,
				Min(channel->credit, TUNNEL_MESSAGE_SIZE - HEADER_SIZE), 0);
	if (size < 0 && would_block())
		return false;
	if (size <= 0)
	{
		tunnel_send(tunnel, TUNNEL_CLOSE, channel->number, (Bytes){0});
		remove_channel(tunnel, channel);
		return true;
	}
	channel->credit -= (int) size;
	tunnel->send(tunnel->peer, (Bytes){message->data, HEADER_SIZE + (int) size});
	return true;
}

static void
take_data(Channel *channel, Bytes data)
{
	if (data.size > WINDOW_SIZE - unwritten(channel) - channel->owed_credit)
		tunnel_report_violation();
	bytes_put(&channel->inbound, data.data, data.size);
}

static void
take_credit(Channel *channel, Bytes payload)
{
	if (payload.size != sizeof(uint32) ||
		bytes_load32(payload.data) > (uint32) (WINDOW_SIZE - channel->credit))
		tunnel_report_violation();
	channel->credit += (int) bytes_load32(payload.data);
}

static Channel *
find_channel(const Tunnel *tunnel, uint32 number)
{
	ListCell *cell;

	foreach(cell, tunnel->channels)
		if (((Channel *) lfirst(cell))->number == number)
			return lfirst(cell);
	return NULL;
}

/* Acts on a message if it is about a channel that is still open here.  The rest is the caller's. */
TunnelMessage
tunnel_receive(Tunnel *tunnel, Bytes encoded)
{
	TunnelMessage message;
	Channel *channel;

	if (encoded.size < HEADER_SIZE)
		tunnel_report_violation();
	message.signal = bytes_take8(&encoded);
	message.channel = bytes_take32(&encoded);
	message.payload = encoded;

	channel = find_channel(tunnel, message.channel);
	if (channel != NULL && message.signal == TUNNEL_DATA)
		take_data(channel, message.payload);
	else if (channel != NULL && message.signal == TUNNEL_CREDIT)
		take_credit(channel, message.payload);
	else if (channel != NULL && message.signal == TUNNEL_CLOSE)
	{
		write_socket(channel);
		remove_channel(tunnel, channel);
	}
	return message;
}

/* Gives each channel a turn, and says if anything has moved. */
bool
tunnel_pump(Tunnel *tunnel)
{
	bool can_send = tunnel->flush(tunnel->peer);
	bool has_moved = false;

	for (int i = list_length(tunnel->channels) - 1; i >= 0; i--)
	{
		Channel *channel = list_nth(tunnel->channels, i);

		has_moved |= write_socket(channel);
		give_credit(tunnel, channel);
		if (can_send && channel->credit > 0)
			has_moved |= read_socket(tunnel, channel);
	}
	return has_moved;
}

static void
watch_channels(const Tunnel *tunnel, WaitEventSet *set, bool can_send)
{
	ListCell *cell;

	foreach(cell, tunnel->channels)
	{
		const Channel *channel = lfirst(cell);
		uint32 events = (can_send && channel->credit > 0 ? WL_SOCKET_READABLE : 0) |
						(unwritten(channel) > 0 ? WL_SOCKET_WRITEABLE : 0);

		if (events != 0)
			AddWaitEventToSet(set, events, channel->socket, NULL, NULL);
	}
}

/* Sleeps until something can move, or another socket, which may be invalid, can be read. */
void
tunnel_wait(Tunnel *tunnel, pgsocket other, long timeout_ms)
{
	bool can_send = tunnel->flush(tunnel->peer);
	WaitEventSet *set = CreateWaitEventSet(NULL, list_length(tunnel->channels) + 4);
	WaitEvent event;

	PG_TRY();
	{
		AddWaitEventToSet(set, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, NULL, NULL);
		AddWaitEventToSet(set, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, NULL);
		AddWaitEventToSet(set, WL_SOCKET_READABLE | (can_send ? 0 : WL_SOCKET_WRITEABLE),
						  tunnel->link, NULL, NULL);
		if (other != PGINVALID_SOCKET)
			AddWaitEventToSet(set, WL_SOCKET_READABLE, other, NULL, NULL);
		watch_channels(tunnel, set, can_send);
		WaitEventSetWait(set, timeout_ms, &event, 1, wait_event_for(WAIT_FOR_WORK));
	}
	PG_FINALLY();
	{
		FreeWaitEventSet(set);
	}
	PG_END_TRY();
	ResetLatch(MyLatch);
}
