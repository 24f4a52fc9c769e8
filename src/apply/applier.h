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
	Batch *in_flight;		/* the subscriber is working on it */
	bool began_early;		/* its open transaction has not moved the position yet */
	Position committing;	/* of a commit whose answer has not been read; else zero */
	List *unchecked;		/* targets whose deferrable keys must be checked before the commit */
	bool expects_conflicts; /* since triage has got the last batch through */
	bool uses_streams;
	Division *division; /* of the open transaction, if that has several streams */
	int64 undivided;	/* the staged transaction that has failed over several */
	uint64 migrations;	/* counts the transactions with DDL or calls */
} Applier;

extern Applier *applier_create(Destination *destination);
extern bool applier_step(Applier *applier, const QueueExtent *extent);
extern bool applier_settle(Applier *applier);

extern void applier_apply(Applier *applier, const Change *changes, int count,
						  const Position *transaction);

#endif
