/*
 * cut.h
 *	  Taking a publisher snapshot that can be lined up with the queue.
 */
#ifndef REPLICATE_SYNC_CUT_H
#define REPLICATE_SYNC_CUT_H

#include "nodes/pg_list.h"

#include "catalog/subscription.h"
#include "format/cut.h"

/* These need a transaction. */
extern bool cut_has_ddl(int32 publication, XLogRecPtr after, XLogRecPtr end);
extern Cut cut_take(void);
extern void cut_serve_take(Bytes *request, StringInfo reply);
extern bool cut_extend(Cut *cut, XLogRecPtr head, XLogRecPtr position);
extern bool cut_is_ahead(const Cut *cut, const Subscription *subscription, Oid relid,
						 XLogRecPtr position);

#endif
