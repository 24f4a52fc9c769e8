/*
 * await.h
 *	  Lets a session wait for a subscription's agent.
 */
#ifndef REPLICATE_AWAIT_H
#define REPLICATE_AWAIT_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"

extern void await_sync(int32 subscription, XLogRecPtr lsn, TimestampTz deadline);
extern bool await_delivery(int32 subscription, XLogRecPtr lsn, Oid locked_table);
extern void await_refresh(int32 subscription, TimestampTz since, TimestampTz deadline);
extern bool await_capture(XLogRecPtr lsn, TimestampTz deadline);
extern void await_conflicts(int32 subscription);

#endif
