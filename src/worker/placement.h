/*
 * placement.h
 *	  Decides which workers get one of the server's few processes, and which share one.
 */
#ifndef REPLICATE_PLACEMENT_H
#define REPLICATE_PLACEMENT_H

#include "worker/registry.h"

extern int dedicated_agents;

extern void placement_run(bool (*launch)(Worker *worker, TimestampTz now), TimestampTz now);

#endif
