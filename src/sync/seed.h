/*
 * seed.h
 *	  Gives a restored backup the position at which it stands.
 */
#ifndef REPLICATE_SEED_H
#define REPLICATE_SEED_H

#include "sync/initialize.h"

extern void seed_plant(Destination *destination, const LoadDuties *duties);

#endif
