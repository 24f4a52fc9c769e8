/*
 * stream.h
 *	  Bookkeeping for a transaction that is staged in pieces.
 */
#ifndef REPLICATE_STREAM_H
#define REPLICATE_STREAM_H

#include "format/frame.h"

typedef struct Stream Stream;

extern Stream *stream_create(TransactionId xid);
extern void stream_count_change(Stream *stream, TransactionId subxid, Bytes shape);
extern void stream_send_piece(Stream *stream, Bytes head, Bytes changes);
extern bool stream_add_commit(Stream *stream, const Position *position, FrameBuilder *builder);
extern void stream_end(Stream *stream);

#endif
