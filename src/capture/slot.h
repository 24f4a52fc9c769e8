/*
 * slot.h
 *	  The database's replication slot.
 */
#ifndef REPLICATE_SLOT_H
#define REPLICATE_SLOT_H

#include "replication/logical.h"

extern LogicalDecodingContext *slot_start_decoding(XLogRecPtr watermark, XLogPageReadCB read_page);
extern void slot_confirm(XLogRecPtr durable_watermark);
extern bool slot_would_release_wal(XLogRecPtr watermark);
extern bool slot_request_restart_point(LogicalDecodingContext *context);
extern void slot_drop(void);

#endif
