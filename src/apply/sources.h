/*
 * sources.h
 *	  Tells a subscriber where its rows come from, and refuses to send any back there.
 */
#ifndef REPLICATE_SOURCES_H
#define REPLICATE_SOURCES_H

#include "apply/destination.h"

extern uint64 sources_stamp(int32 publisher);
extern void sources_check(const Subscription *subscription);

extern void sources_attach(Destination *destination);
extern void sources_note_tables(Destination *destination, bool by_ddl);
extern void sources_follow(Destination *destination);

#endif
