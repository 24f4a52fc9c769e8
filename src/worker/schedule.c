/*
 * schedule.c
 *	  The runs of a subscription that is delivered on a schedule.
 *
 * A run lasts until the subscriber has all that had committed when it began, and until no session
 * needs delivery.  Such a session shows itself by reporting progress: see replicate.due_runs.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "catalog/publisher.h"
#include "publisher/wal.h"
#include "worker/registry.h"
#include "worker/schedule.h"

static bool
ask(const char *sql, int32 subscription)
{
	return catalog_query(sql, PARAMETERS(integer_to_text(subscription)))->count > 0;
}

static XLogRecPtr
remote_goal(void)
{
	return rows_lsn(catalog_query("SELECT replicate.remote_goal($1::int) AS lsn",
								  PARAMETERS(integer_to_text(current_publisher))),
					0, "lsn");
}

/* The run stays due until it has ended. */
void
schedule_begin_run(Agent *agent)
{
	int32 id = agent->subscription->id;
	XLogRecPtr goal;

	if (!ask(
			"SELECT FROM replicate.subscription_settings WHERE id = $1::int AND schedule IS NOT NULL",
			id))
		return;
	ask("UPDATE replicate.subscription_state SET ran_at = NULL WHERE id = $1::int", id);
	agent->run_began_at = GetCurrentTimestamp();
	goal = publisher_is_remote() ? remote_goal() : publisher_lsn();
	agent->run_until = Max(goal, agent->articles_read_at);
}

/* If it is, the subscriber is between transactions. */
bool
schedule_run_is_over(Agent *agent, XLogRecPtr shown)
{
	if (agent->run_began_at == 0)
		return false;

	/* WAL without changes wakes no agent that has not asked for it. */
	if (shown < agent->run_until)
		registry_request_capture(agent->run_until, true);
	return agent->is_ready && shown >= agent->run_until &&
		   !ask("SELECT WHERE replicate.needs_delivery($1::int)", agent->subscription->id) &&
		   applier_settle(agent->applier);
}

void
schedule_end_run(const Agent *agent)
{
	catalog_query(
		"UPDATE replicate.subscription_state SET ran_at = $2::timestamptz WHERE id = $1::int",
		PARAMETERS(integer_to_text(agent->subscription->id),
				   timestamptz_to_str(agent->run_began_at)));
	registry_wake(WORKER_MANAGER);
}
