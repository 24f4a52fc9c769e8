/*
 * locks.h
 *	  The locks on the publisher that a cut needs.
 */
#ifndef REPLICATE_LOCKS_H
#define REPLICATE_LOCKS_H

#include "catalog/subscription.h"
#include "format/bytes.h"

/* These need a transaction. */
extern void locks_await_writers(const List *relids);
extern bool locks_find_writers(const List *relids);
extern void locks_take(const List *relids);
extern void locks_release(const List *relids);
extern void locks_take_with_ancestors(const List *relids);
extern List *locks_freeze_schema(Subscription *subscription);
extern void locks_thaw_schema(const List *ancestors);

extern void locks_serve(Bytes *request, StringInfo reply);

#endif
