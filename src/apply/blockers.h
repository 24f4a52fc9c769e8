/*
 * blockers.h
 *	  Finds the subscriber's rows that hold a value which must be unique.
 */
#ifndef REPLICATE_BLOCKERS_H
#define REPLICATE_BLOCKERS_H

#include "apply/fold.h"

extern RemoteRows *blockers_find(Destination *destination, const Change *change, const char *index);
extern RemoteRows *blockers_find_deferred(Destination *destination, const Statement *check,
										  bool written);

#endif
