/*
 * copy.h
 *	  Copies one table's rows to the subscriber.
 */
#ifndef REPLICATE_COPY_H
#define REPLICATE_COPY_H

#include "apply/source.h"

extern void copy_require_translatable(const Destination *destination, Target *target, Row row);
extern void copy_require_empty(Destination *destination, const Target *target);
extern void copy_rows(Destination *destination, Target *target, const Cut *cut,
					  const char *condition);
extern void copy_table(Destination *destination, Target *target, const Cut *cut);
/* The steps of copy_table() */
extern void copy_lock_empty(Destination *destination, Target *target);
extern void copy_send_table(const List *sessions, Target *target, const Cut *cut);
extern void copy_await_table(Destination *session, Target *target, const Cut *cut);

#endif
