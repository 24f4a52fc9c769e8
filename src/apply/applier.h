/*
 * applier.h
 *	  Delivers the queue to one subscriber, exactly once.
 */
#ifndef REPLICATE_APPLIER_H
#define REPLICATE_APPLIER_H

#include "apply/batch.h"

typedef struct Applier
{
	Destination *destination;
	BatchReader reader;
	Batch *in_flight; /* the subscriber is working on it */
	bool began_early; /* its open transaction has not moved the position yet */
	List *unchecked;  /* targets whose deferrable keys must be checked before the commit */
} Applier;

extern Applier *applier_create(Destination *destination);
extern bool applier_step(Applier *applier, const QueueExtent *extent);
extern bool applier_settle(Applier *applier);

#endif
