/*
 * log_reader.h
 *	  The worker that decodes a database's WAL.
 */
#ifndef REPLICATE_LOG_READER_H
#define REPLICATE_LOG_READER_H

#include "capture/channel.h"

extern void log_reader_start(ChannelStart queue);

#endif
