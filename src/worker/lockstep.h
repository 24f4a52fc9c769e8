/*
 * lockstep.h
 *	  Delivers a publication that has join filters.
 */
#ifndef REPLICATE_LOCKSTEP_H
#define REPLICATE_LOCKSTEP_H

#include "apply/applier.h"

extern bool lockstep_deliver(Applier *applier, QueueExtent *extent);

#endif
