/*
 * await.h
 *	  Waiting for a subscription's workers and for capture.
 */
#ifndef REPLICATE_AWAIT_H
#define REPLICATE_AWAIT_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"

#include "apply/destination.h"
#include "queue/store.h"

extern QueueExtent await_read_extent(void);
extern void await_queued(Destination *destination, XLogRecPtr lsn);
extern void await_sync(int32 subscription, XLogRecPtr lsn, TimestampTz deadline);
extern bool await_delivery(int32 subscription, XLogRecPtr lsn, Oid locked_table);
extern void await_refresh(int32 subscription, TimestampTz since, TimestampTz deadline);
extern bool await_capture(XLogRecPtr lsn, TimestampTz deadline);
extern void await_conflicts(int32 subscription);

#endif
