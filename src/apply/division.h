/*
 * division.h
 *	  Divides changes among streams so that no two touch the same row.
 */
#ifndef REPLICATE_DIVISION_H
#define REPLICATE_DIVISION_H

#include "apply/fold.h"

/* Holds for one transaction on the subscriber.  Stream 0 is the session that moves the position. */
typedef struct Division
{
	MemoryContext context;
	uint64 serial;
	int nstreams;
	List *split_tables;				  /* OIDs of those that are divided by key */
	List *whole_tables[MOST_STREAMS]; /* and of the others */
	int64 loads[MOST_STREAMS];		  /* the changes of those */
} Division;

extern Division *division_create(int nstreams);
extern List *division_fold(Division *division, const Change *changes, int count);
extern int division_stream_of_key(const Shape *shape, Row row, int nstreams);

#endif
