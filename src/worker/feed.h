/*
 * feed.h
 *	  Fetches what a remote publisher's log reader sends, for the queue writer.
 */
#ifndef REPLICATE_FEED_H
#define REPLICATE_FEED_H

#include "capture/channel.h"

extern void feed_connect(void);
extern void feed_start(XLogRecPtr watermark);
extern bool feed_receive(Message *message, Bytes *body);
extern void feed_set_durable(XLogRecPtr watermark);
extern void feed_sleep(long timeout_ms);

#endif
