/*
 * tunnel.h
 *	  Carries any number of byte streams over one link.
 */
#ifndef REPLICATE_TUNNEL_H
#define REPLICATE_TUNNEL_H

#include "nodes/pg_list.h"

#include "format/bytes.h"

/* No message is larger. */
#define TUNNEL_MESSAGE_SIZE (64 * 1024)

/*
 * A message is one of these, a channel's number and a payload.  Changes need a new pull_protocol().
 */
typedef enum TunnelSignal
{
	TUNNEL_OPEN = 'O', /* from the distributor, with its encoding */
	TUNNEL_DATA = 'D',
	TUNNEL_CREDIT = 'W', /* so many more bytes may be sent */
	TUNNEL_CLOSE = 'X',
	TUNNEL_ASK = '?',	/* from the subscriber, about every second */
	TUNNEL_REPORT = '!' /* the answer, as JSON */
} TunnelSignal;

typedef struct TunnelMessage
{
	TunnelSignal signal;
	uint32 channel;
	Bytes payload;
} TunnelMessage;

typedef struct Channel
{
	MemoryContext context; /* whose end closes the socket */
	uint32 number;
	pgsocket socket;
	int client;				/* on the distributor, the process at the socket's other end */
	StringInfoData inbound; /* from the cursor on, it is yet to be written to the socket */
	int credit;
	int owed_credit;
} Channel;

typedef struct Tunnel
{
	MemoryContext context;
	List *channels;
	StringInfoData outbound;

	pgsocket link;
	void *peer;
	void (*send)(void *peer, Bytes message); /* never waits */
	bool (*flush)(void *peer);				 /* nor does this, which says if all has been sent */
} Tunnel;

extern void tunnel_init(Tunnel *tunnel);
extern void tunnel_send(Tunnel *tunnel, TunnelSignal signal, uint32 channel, Bytes payload);
extern TunnelMessage tunnel_receive(Tunnel *tunnel, Bytes encoded);
extern MemoryContext tunnel_channel_context(const Tunnel *tunnel);
extern Channel *tunnel_add_channel(Tunnel *tunnel, MemoryContext context, uint32 number,
								   pgsocket socket);
extern bool tunnel_pump(Tunnel *tunnel);
extern void tunnel_wait(Tunnel *tunnel, pgsocket other, long timeout_ms);
pg_noreturn extern void tunnel_report_violation(void);

#endif
