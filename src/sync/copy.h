/*
 * copy.h
 *	  Copies one table's rows into an empty table on the subscriber.
 */
#ifndef REPLICATE_COPY_H
#define REPLICATE_COPY_H

#include "apply/destination.h"

extern bool copy_is_empty(Remote *remote, const Target *target);
extern void copy_require_empty(Remote *remote, const Target *target);
extern void copy_table(Destination *destination, Target *target, Relation relation,
					   RowEncoder *encoder, Snapshot snapshot);

#endif
