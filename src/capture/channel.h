/*
 * channel.h
 *	  The link from the log reader to the queue writer.
 */
#ifndef REPLICATE_CHANNEL_H
#define REPLICATE_CHANNEL_H

#include "access/xlogdefs.h"
#include "postmaster/bgworker.h"
#include "storage/dsm.h"

#include "format/bytes.h"

typedef enum MessageKind
{
	MESSAGE_SLOT_LOST,	  /* the body says why */
	MESSAGE_NEW_SLOT,	  /* starts at lsn */
	MESSAGE_TRANSACTIONS, /* the body is a frame */
	MESSAGE_PIECE,		  /* likewise */
	MESSAGE_STREAM_END,
	MESSAGE_NEWS,	  /* precedes a commit that has changed what workers go by, and is visible */
	MESSAGE_PROGRESS, /* every commit up to lsn has been sent */
	MESSAGE_WATERMARK /* the same, and worth storing */
} MessageKind;

typedef struct Message
{
	MessageKind kind;
	int piece;
	bool is_committed; /* the piece's transaction is, although its commit is yet to be decoded */
	int64 stream;
	XLogRecPtr lsn;
} Message;

/* Where the queue stands when the log reader starts */
typedef struct ChannelStart
{
	XLogRecPtr watermark;
	int64 last_stream; /* only that of a remote queue, which does not advance this server's WAL */
} ChannelStart;

/* In the queue writer */
extern dsm_handle channel_create(ChannelStart start);
extern void channel_watch_sender(BackgroundWorkerHandle *sender);
extern bool channel_receive(Message *message, Bytes *body);
extern void channel_set_durable(XLogRecPtr watermark);

/* In the log reader */
extern void channel_attach(dsm_handle handle);
extern bool channel_is_attached(void);
extern void channel_send(Message message, Bytes head, Bytes rest, bool urgent);
extern ChannelStart channel_start(void);
extern XLogRecPtr channel_durable(void);
extern void channel_store_error(const ErrorData *error);

#endif
