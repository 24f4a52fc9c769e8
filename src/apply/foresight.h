/*
 * foresight.h
 *	  Asks the subscriber about many tables in one round trip.
 */
#ifndef REPLICATE_FORESIGHT_H
#define REPLICATE_FORESIGHT_H

#include "apply/destination.h"

extern void foresight_resolve(Destination *destination, XLogRecPtr after);

#endif
