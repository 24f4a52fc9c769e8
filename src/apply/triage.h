/*
 * triage.h
 *	  Repairs all the simple conflicts of a batch at once.
 */
#ifndef REPLICATE_TRIAGE_H
#define REPLICATE_TRIAGE_H

#include "apply/batch.h"

extern bool triage_is_possible(const Destination *destination, const Batch *batch);
extern bool triage_apply(Destination *destination, const Batch *batch);

#endif
