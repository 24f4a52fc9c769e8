/*
 * agent.h
 *	  What the agent shares with the loader, which is an agent for some of the tables.
 */
#ifndef REPLICATE_AGENT_H
#define REPLICATE_AGENT_H

#include "apply/applier.h"
#include "sync/initialize.h"

typedef struct Agent
{
	Subscription *subscription;
	Destination *destination;
	Applier *applier;
	bool is_loader;
	LoadDuties duties;
	XLogRecPtr articles_read_at; /* the stream has brought its articles once it is past this */
	bool has_loader;
	XLogRecPtr queued; /* as last seen */
	XLogRecPtr last_cut;
	bool is_consistent;		  /* delivery is past the last cut, and the schema is complete */
	bool is_ready;			  /* and no table is left to the loader */
	TimestampTz run_began_at; /* zero unless there is a schedule */
	XLogRecPtr run_until;
	XLogRecPtr durable_lsn;
	TimestampTz durable_at;
	TimestampTz conflicts_fetched_at;
	TimestampTz slow_at; /* when it last took too long for a pool */
	Oid positions_table; /* on the subscriber */
} Agent;

extern bool agent_load(Agent *agent);
extern LoadOutcome agent_start(Agent *agent);
extern bool agent_step(Agent *agent, XLogRecPtr *shown);
extern void agent_sleep(Agent *agent, long timeout_ms);
extern bool agent_is_outdated(Agent *agent);
extern void agent_record_error(ErrorData *error);

#endif
