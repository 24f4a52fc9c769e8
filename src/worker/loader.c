/*
 * loader.c
 *	  The worker that adds tables to a subscription while its agent delivers the others.
 *
 * It is an agent for the new tables alone, with a position of its own on the subscriber.  Once it
 * has loaded them and got at least as far as the agent, it hands them over in one transaction,
 * which also keeps that agent from committing again.  The next agent delivers all the tables.
 *
 * Neither runs DDL that is newer than the schema of the load, so they meet before it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "apply/conflict.h"
#include "apply/inventory.h"
#include "apply/position.h"
#include "catalog/query.h"
#include "sync/cut.h"
#include "sync/initialize.h"
#include "worker/agent.h"
#include "worker/establish.h"
#include "worker/process.h"

#define HANDOVER_RETRY_MS 10

/* The tables stay locked while the agent is waited for, so after this the loader starts over. */
#define AGENT_PATIENCE_MS 5000

/* The subscription as the agent has it, and a session to see where that stands. */
static Subscription agent_subscription;
static Destination *survey = NULL;

/* What the subscriber has from us already is mended, and takes no rows from the agent meanwhile. */
static List *
choose_articles(Destination *destination, const List *articles)
{
	List *chosen;
	ListCell *cell;

	agent_subscription.articles = unconstify(List *, articles);
	destination_reset_routes(survey);
	inventory_store_outdated(destination, agent_subscription.token, inventory_load_routes(survey));
	chosen = initialize_unplanned_articles(survey, articles);
	foreach(cell, chosen)
	{
		Article *article = lfirst(cell);

		article->may_have_rows |= destination_route(survey, article->relid)->is_present;
	}
	return chosen;
}

static bool
await_agent(Destination *destination, XLogRecPtr lsn)
{
	TimestampTz start = GetCurrentTimestamp();

	while (position_load(survey, false) &&
		   cut_has_ddl(agent_subscription.publication, survey->position.lsn, lsn))
	{
		if (TimestampDifferenceExceeds(start, GetCurrentTimestamp(), AGENT_PATIENCE_MS))
			return false;
		remote_idle(destination->remote, HANDOVER_RETRY_MS);
	}
	return true;
}

/* Returns false if the articles have changed meanwhile. */
static bool
catch_up_and_hand_over(Agent *agent)
{
	Subscription *subscription = agent->subscription;
	XLogRecPtr shown;

	while (!agent_is_outdated(agent))
	{
		bool is_busy = agent_step(agent, &shown);

		if (shown >= agent->last_cut && applier_settle(agent->applier))
		{
			conflict_fetch_all(agent->destination->remote, subscription->token, subscription->name);
			if (position_hand_over(agent->destination, agent_subscription.token))
				return true;
		}
		if (!is_busy)
			agent_sleep(agent, HANDOVER_RETRY_MS);
	}
	return false;
}

/*
 * The next agent may take long to see that nothing is left to load.  Until then loaders would come
 * and go, and each would end that agent in the midst of its work.
 */
static void
retire(void)
{
	/* A crash must not undo the handover once the queue is no longer kept for the loader. */
	position_make_durable(survey);
	catalog_query("UPDATE replicate.subscription_state SET loader_lsn = NULL"
				  " WHERE id = $1::int AND loader_lsn IS NOT NULL"
				  " RETURNING replicate.restart_agent(id)",
				  PARAMETERS(integer_to_text(agent_subscription.id)));
}

static void
run_loader(void)
{
	Agent agent = {.is_loader = true,
				   .duties = {.choose = choose_articles, .await_agent = await_agent}};
	Subscription *subscription;
	LoadOutcome outcome = LOAD_DONE;

	if (!agent_load(&agent))
		return;
	subscription = agent.subscription;
	agent_subscription = *subscription;
	survey = destination_connect(&agent_subscription);

	/* The agent may not have found out yet that the subscriber must be left alone. */
	if (!subscription->has_position || !position_load(survey, false))
		return;
	establish_history(survey);
	subscription->token = subscription->loader_token;
	subscription->apply_delay = 0;
	subscription->articles = choose_articles(survey, subscription->articles);
	if (subscription->articles != NIL)
		outcome = agent_start(&agent);
	if (outcome == LOAD_RETRY)
		registry_note_health();
	else if (outcome == LOAD_GIVEN_UP)
		registry_restart((WorkerKey){MyDatabaseId, WORKER_AGENT, subscription->id});
	else if (agent.applier == NULL || catch_up_and_hand_over(&agent))
		retire();
}

void
loader_main(Datum argument)
{
	process_run(argument, run_loader, agent_record_error);
}
