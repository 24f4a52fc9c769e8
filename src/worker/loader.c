/*
 * loader.c
 *	  The worker that adds tables to a subscription while its agent delivers the others.
 *
 * It is an agent for the new tables alone, with a position of its own on the subscriber.  Once it
 * has loaded them and got at least as far as the agent, it hands them over in one transaction,
 * which also keeps that agent from committing again.  The next agent delivers all the tables.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "apply/conflict.h"
#include "apply/position.h"
#include "sync/initialize.h"
#include "worker/agent.h"
#include "worker/process.h"

#define HANDOVER_RETRY_MS 10

static List *
find_new_articles(Subscription *subscription)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "survey", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Destination *destination = destination_connect(subscription);
	List *articles;

	position_load_routes(destination);
	MemoryContextSwitchTo(caller);
	articles = initialize_unplanned_articles(destination);
	MemoryContextDelete(context);
	return articles;
}

/* Returns false if the articles have changed meanwhile. */
static bool
load_and_hand_over(Agent *agent)
{
	Subscription *subscription = agent->subscription;
	const char *agent_token = subscription->token;
	XLogRecPtr shown;

	subscription->token = subscription->loader_token;
	subscription->apply_delay = 0;
	agent_start(agent);
	while (!agent_is_outdated(agent))
	{
		bool is_busy = agent_step(agent, &shown);

		if (shown >= agent->last_cut && applier_settle(agent->applier))
		{
			conflict_fetch_all(agent->destination->remote, subscription->token, subscription->name);
			if (position_hand_over(agent->destination, agent_token))
				return true;
		}
		if (!is_busy)
			agent_sleep(agent, HANDOVER_RETRY_MS);
	}
	return false;
}

static void
run_loader(void)
{
	Agent agent = {.is_loader = true};

	if (!agent_load(&agent))
		return;
	agent.subscription->articles = find_new_articles(agent.subscription);
	if (agent.subscription->articles != NIL && !load_and_hand_over(&agent))
		return;
	registry_restart((WorkerKey){MyDatabaseId, WORKER_AGENT, agent.subscription->id});
}

void
loader_main(Datum argument)
{
	process_run(argument, run_loader, agent_record_error);
}
