/*
 * trace.h
 *	  A token that takes the path of a change, and is timed on the way.
 */
#ifndef REPLICATE_TRACE_H
#define REPLICATE_TRACE_H

#include "datatype/timestamp.h"
#include "nodes/pg_list.h"

#include "format/bytes.h"

/* A time is zero if the token did not get there. */
typedef struct Trace
{
	TimestampTz committed_at;
	TimestampTz queued_at;
	TimestampTz *delivered_at; /* parallel to the subscriptions */
} Trace;

extern void trace_commit_token(void);
extern Trace trace_follow_token(const List *subscriptions, TimestampTz deadline);
extern void trace_serve_token(Bytes *request, StringInfo reply);

#endif
