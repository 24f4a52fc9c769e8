/*
 * schedule.h
 *	  The runs of a subscription that is delivered on a schedule.
 */
#ifndef REPLICATE_SCHEDULE_H
#define REPLICATE_SCHEDULE_H

#include "worker/agent.h"

extern void schedule_begin_run(Agent *agent);
extern bool schedule_run_is_over(Agent *agent, XLogRecPtr shown);
extern void schedule_end_run(const Agent *agent);

#endif
