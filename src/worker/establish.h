/*
 * establish.h
 *	  Finds out where a subscriber stands, and whether delivery may go on from there.
 */
#ifndef REPLICATE_ESTABLISH_H
#define REPLICATE_ESTABLISH_H

#include "worker/agent.h"

extern void establish_position(Agent *agent);
extern void establish_history(Destination *destination);

#endif
