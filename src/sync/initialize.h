/*
 * initialize.h
 *	  Brings the subscriber the tables that it does not have yet.
 */
#ifndef REPLICATE_INITIALIZE_H
#define REPLICATE_INITIALIZE_H

#include "apply/destination.h"

extern List *initialize_unplanned_articles(const Destination *destination);
extern Target *initialize_target(Destination *destination, Relation relation);
extern int64 initialize_estimate_rows(const List *relids);
extern void initialize_check(Destination *destination, const List *articles);
extern bool initialize_is_needed(Destination *destination, bool is_loader);
extern void initialize_load(Destination *destination, bool is_loader);
extern XLogRecPtr initialize_last_cut(const Destination *destination);
extern void initialize_finish(Destination *destination);

#endif
