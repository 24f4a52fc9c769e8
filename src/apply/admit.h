/*
 * admit.h
 *	  Decides what a captured change comes to for one subscriber.
 */
#ifndef REPLICATE_ADMIT_H
#define REPLICATE_ADMIT_H

#include "apply/fold.h"

extern Route *admit_shape(Destination *destination, Bytes shape, Target **target);
extern bool admit_record(const Destination *destination, Bytes shape, XLogRecPtr lsn);
extern const char *admit_obstacle(const Target *target, Operation operation);
extern bool admit_change(Destination *destination, Route *route, const FrameChange *source,
						 XLogRecPtr lsn, Change *change);
extern bool admit_slot(const Target *target, RowEncoder *encoder, TupleTableSlot *slot);

static inline bool
admit_transaction(const Destination *destination, const Route *route, const Position *transaction)
{
	return route != NULL && !cut_contains(&route->cut, transaction) &&
		   !subscription_skips(destination->subscription, transaction->lsn, route->relid);
}

#endif
