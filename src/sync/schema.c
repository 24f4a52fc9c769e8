/*
 * schema.c
 *	  Creating on the subscriber what the published tables need.
 *
 * sql/script writes the steps, each with a guard that says if the subscriber lacks its object.
 * The steps that are needed are stored there, and each is deleted by the transaction that runs it,
 * so the work goes on after a crash without looking at what exists a second time.
 */
#include "postgres.h"

#include "apply/position.h"
#include "sync/cut.h"
#include "sync/progress.h"
#include "sync/schema.h"

#define GUARDS_PER_QUERY 200

static const struct
{
	const char *name;
	const char *activity;
	int steps_per_transaction; /* few enough for the subscriber's lock table */
} phases[] = {
	[SCHEMA_DEFINE] = {"define", "creating the schema", 200},
	[SCHEMA_INDEX] = {"index", "building indexes", 1},
	[SCHEMA_FINISH] = {"finish", "completing the schema", 20},
};

/* guard_number counts the distinct guards from zero. */
Rows *
schema_script(const Subscription *subscription, int server_version)
{
	bool began = catalog_begin();
	bool may_create = subscription->articles == NIL;
	List *relids = NIL;
	ListCell *cell;
	Rows *script;

	foreach(cell, subscription->articles)
	{
		relids = lappend_oid(relids, ((Article *) lfirst(cell))->relid);
		may_create |= ((Article *) lfirst(cell))->may_create;
	}
	cut_lock_tables(relids);
	script =
		!may_create
			? palloc0(sizeof(Rows))
			: catalog_query(
				  "SELECT *, dense_rank() OVER (ORDER BY guard COLLATE \"C\") - 1 AS guard_number"
				  " FROM replicate.script_articles($1::int, $2::int) ORDER BY ordinal",
				  PARAMETERS(integer_to_text(subscription->publication),
							 integer_to_text(server_version)));
	catalog_end(began);
	return script;
}

/* Returns a string with 't' or 'f' at each guard number. */
static char *
evaluate_guards(Remote *remote, const Rows *script)
{
	char **guards = palloc0((script->count + 1) * sizeof(char *));
	StringInfo verdicts = makeStringInfo();
	StringInfo sql = makeStringInfo();

	for (int row = 0; row < script->count; row++)
		guards[rows_integer(script, row, "guard_number")] = rows_text(script, row, "guard");
	while (guards[verdicts->len] != NULL)
	{
		resetStringInfo(sql);
		appendStringInfoString(sql, "SELECT array_to_string(ARRAY[");
		for (int i = 0; i < GUARDS_PER_QUERY && guards[verdicts->len + i] != NULL; i++)
			appendStringInfo(sql, "%s(%s) IS TRUE", i > 0 ? ", " : "", guards[verdicts->len + i]);
		appendStringInfoString(sql, "], '') AS verdicts");
		appendStringInfoString(
			verdicts, remote_text(remote_query(remote, sql->data, NO_PARAMETERS), 0, "verdicts"));
	}
	return verdicts->data;
}

/* Stores the steps for the articles that the subscriber does not know of. */
void
schema_plan(Destination *destination)
{
	Remote *remote = destination->remote;
	const char *token = destination->subscription->token;
	Prepared store_step = {
		"INSERT INTO replicate.subscriber_steps (token, phase, object, statement)"
		" VALUES ($1, $2, $3, $4)"};
	Rows *script = schema_script(destination->subscription, remote_version(remote));
	char *verdicts = evaluate_guards(remote, script);
	ListCell *cell;

	/* What an earlier plan has left to do still looks missing. */
	if (schema_has_steps(destination))
		store_step.sql = "INSERT INTO replicate.subscriber_steps (token, phase, object, statement)"
						 " SELECT $1::uuid, $2::text, $3::text, $4::text EXCEPT"
						 " SELECT token, phase, object, statement FROM replicate.subscriber_steps";
	destination_begin(destination);
	for (int row = 0; row < script->count; row++)
		if (verdicts[rows_integer(script, row, "guard_number")] == 't')
			pipeline_execute(remote, &store_step,
							 (Arguments){PARAMETERS(token, rows_text(script, row, "phase"),
													rows_text(script, row, "object"),
													rows_text(script, row, "statement"))},
							 ANY_ROW_COUNT, NULL);
	foreach(cell, destination->subscription->articles)
	{
		Route *route = destination_route(destination, ((Article *) lfirst(cell))->relid);

		if (!route->is_planned)
			position_store_planned(destination, route);
	}
	destination_commit(destination);
}

bool
schema_has_steps(Destination *destination)
{
	return remote_count(
			   remote_query(destination->remote,
							"SELECT FROM replicate.subscriber_steps WHERE token = $1 LIMIT 1",
							PARAMETERS(destination->subscription->token))) > 0;
}

static void
run_steps(Destination *destination, const RemoteRows *steps, int first, int end)
{
	Remote *remote = destination->remote;
	RemoteFailure *failure;

	destination_begin(destination);
	destination_use_planner(destination, PLANNER_ORDINARY);
	for (int i = first; i < end; i++)
	{
		pipeline_run(remote, remote_text(steps, i, "statement"), NO_PARAMETERS,
					 remote_text(steps, i, "object"));
		pipeline_run(remote, "DELETE FROM replicate.subscriber_steps WHERE token = $1 AND id = $2",
					 PARAMETERS(destination->subscription->token, remote_text(steps, i, "id")),
					 NULL);
	}
	failure = pipeline_finish(remote);
	if (failure != NULL)
		remote_raise(failure,
					 failure->tag ? psprintf("create %s", (const char *) failure->tag) : NULL);
	destination_commit(destination);
}

void
schema_run(Destination *destination, SchemaPhase phase)
{
	int stride = phases[phase].steps_per_transaction;
	RemoteRows *steps =
		remote_query(destination->remote,
					 "SELECT id, object, statement FROM replicate.subscriber_steps"
					 " WHERE token = $1 AND phase = $2 ORDER BY id",
					 PARAMETERS(destination->subscription->token, phases[phase].name));

	for (int first = 0; first < remote_count(steps); first += stride)
	{
		progress_set_phase(phases[phase].activity, remote_text(steps, first, "object"));
		run_steps(destination, steps, first, Min(first + stride, remote_count(steps)));
	}
	if (remote_count(steps) > 0)
		destination_refresh_targets(destination);
}
