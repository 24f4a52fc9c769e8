/*
 * watch.h
 *	  Finds out why the subscriber takes long to answer.
 */
#ifndef REPLICATE_WATCH_H
#define REPLICATE_WATCH_H

#include "apply/destination.h"

extern void watch_destination(Destination *destination);

#endif
