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
extern void cut_await_writers(const List *relids);
extern bool cut_has_writers(const List *relids);
extern void cut_lock_tables(const List *relids);
extern void cut_freeze_schema(Subscription *subscription);
extern void cut_allow_ddl(void);
extern bool cut_has_ddl(int32 publication, XLogRecPtr after, XLogRecPtr end);
extern Snapshot cut_take(Cut *cut);
extern Snapshot cut_extend(Snapshot snapshot, const Cut *cut, XLogRecPtr head, XLogRecPtr position);
extern bool cut_is_ahead(const Cut *cut, const Subscription *subscription, Oid relid,
						 XLogRecPtr position);

#endif
