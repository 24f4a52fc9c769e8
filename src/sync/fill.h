/*
 * fill.h
 *	  Fills the empty tables of a first copy, over all of a subscription's streams.
 */
#ifndef REPLICATE_FILL_H
#define REPLICATE_FILL_H

#include "apply/destination.h"

typedef struct Filler
{
	Destination *destination;
	Cut cut;
	int turn;
	Target *unfinished[MOST_STREAMS]; /* the table that each stream has not committed yet */
} Filler;

extern void fill_table(Filler *filler, Target *target);
extern void fill_finish(Filler *filler);

#endif
