/*
 * transit.h
 *	  Tells rows that are on their way between two writers from drift.
 */
#ifndef REPLICATE_TRANSIT_H
#define REPLICATE_TRANSIT_H

#include "sync/compare.h"

extern List *transit_leave_out(Views views, const Shape *shape, List *mismatches);

#endif
