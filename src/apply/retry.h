/*
 * retry.h
 *	  Gets changes through that have failed together.
 */
#ifndef REPLICATE_RETRY_H
#define REPLICATE_RETRY_H

#include "apply/applier.h"

extern void retry_forget_detours(Destination *destination);
extern void retry_changes(Applier *applier, const Change *changes, int count,
						  const Position *transaction);
extern bool retry_succeed_or_roll_back(Applier *applier);
extern void retry_batch(Applier *applier, const Batch *batch);
extern void retry_part(Applier *applier, const Batch *batch, const RemoteFailure *failure);

#endif
