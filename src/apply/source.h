/*
 * source.h
 *	  The publisher's current version of a row.
 */
#ifndef REPLICATE_SOURCE_H
#define REPLICATE_SOURCE_H

#include "utils/snapshot.h"

#include "apply/destination.h"

/* A table as one subscriber is to have it. */
typedef struct Source
{
	const Target *target;
	Relation relation;
	RowEncoder *encoder;
	char *join_condition; /* SQL on "t", or NULL */
} Source;

extern Bytes source_shape(Relation relation);
extern Source source_open(const Subscription *subscription, const Target *target,
						  Relation relation);
extern char *source_condition(const Subscription *subscription, const Target *target,
							  bool only_join);
extern Row source_fetch(const Source *source, Snapshot snapshot, Row key_row, ItemPointer tid);
extern Row source_fetch_row(const Destination *destination, const Target *target, Row key_row);

#endif
