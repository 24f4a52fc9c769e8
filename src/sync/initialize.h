/*
 * initialize.h
 *	  Brings the subscriber the tables that it does not have yet.
 */
#ifndef REPLICATE_INITIALIZE_H
#define REPLICATE_INITIALIZE_H

#include "apply/destination.h"

extern void initialize_check(Destination *destination);
extern bool initialize_is_needed(Destination *destination);
extern void initialize_load(Destination *destination);
extern XLogRecPtr initialize_last_cut(const Destination *destination);
extern void initialize_finish(Destination *destination);

#endif
