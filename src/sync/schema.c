/*
 * schema.c
 *	  Creating on the subscriber what the published tables need.
 *
 * sql/script writes the steps, each with a guard that says if the subscriber lacks its object.
 * The steps that are needed are stored there, and each is deleted by the transaction that runs it,
 * so the work goes on after a crash without looking at what exists a second time.
 */
#include "postgres.h"

#include "apply/inventory.h"
#include "apply/steps.h"
#include "apply/streams.h"
#include "publisher/link.h"
#include "sync/progress.h"
#include "sync/schema.h"

static const struct
{
	const char *name;
	const char *activity;
	int steps_per_transaction; /* few enough for the subscriber's lock table */
} phases[] = {
	[SCHEMA_DEFINE] = {"define", "creating the schema", 200},
	[SCHEMA_INDEX] = {"index", "building indexes", 1},
	[SCHEMA_FINISH] = {"finish", "completing the schema", 20},
	[SCHEMA_UNDO] = {"undo", "starting over", 20},
};

/*
 * A snapshot publication keeps a row in this phase, which never runs: see sql/refresh_schema.sql.
 */
#define BASELINE "'baseline'"

/* What an earlier plan has left to do still looks missing. */
static const char drop_repeated_steps[] =
	"DELETE FROM replicate.subscriber_steps WHERE token = $1 AND id = ANY (ARRAY("
	" SELECT id FROM (SELECT id, min(id) OVER (PARTITION BY phase, object, statement, role, schemas)"
	"  FROM replicate.subscriber_steps WHERE token = $1) s WHERE id > min))";

typedef struct Scripting
{
	const Subscription *subscription;
	int server_version;
	Rows *script;
} Scripting;

/* DDL may hold a view while it waits for our caller, and must not be the one to give way. */
static void
write_script(void *argument)
{
	Scripting *scripting = argument;

	publisher_query("SELECT set_config('lock_timeout', '500ms', true)", NO_PARAMETERS);
	scripting->script = publisher_query(
		"SELECT *, dense_rank() OVER (ORDER BY guard COLLATE \"C\") - 1 AS guard_number"
		" FROM replicate.script_articles($1::int, $2::int) ORDER BY ordinal",
		PARAMETERS(integer_to_text(scripting->subscription->publication),
				   integer_to_text(scripting->server_version)));
}

/* Needs a transaction, in which the caller has locked the tables.  It leaves no other locks. */
Rows *
schema_script(const Subscription *subscription, int server_version)
{
	Scripting scripting = {subscription, server_version, palloc0(sizeof(Rows))};
	bool may_create = subscription->articles == NIL;
	ListCell *cell;

	foreach(cell, subscription->articles)
		may_create |= ((Article *) lfirst(cell))->may_create;
	if (may_create)
		catalog_in_subtransaction(write_script, &scripting, false);
	return scripting.script;
}

/*
 * Stores the steps for the articles that the subscriber does not know of, in an open transaction.
 */
void
schema_plan(Destination *destination, const Rows *script)
{
	Remote *remote = destination->remote;
	const char *token = destination->subscription->token;
	Prepared store_step = {
		"INSERT INTO replicate.subscriber_steps (token, phase, object, statement, role, schemas)"
		" VALUES ($1, $2, $3, $4, $5, $6)"};
	bool *is_needed = steps_evaluate_guards(remote, script);
	bool has_earlier_plan = schema_has_steps(destination);
	ListCell *cell;

	for (int row = 0; row < script->count; row++)
		if (is_needed[row])
			pipeline_execute(remote, &store_step,
							 (Arguments){PARAMETERS(token, rows_text(script, row, "phase"),
													rows_text(script, row, "object"),
													rows_text(script, row, "statement"),
													rows_text(script, row, "role"),
													rows_text(script, row, "schemas"))},
							 ANY_ROW_COUNT, NULL);
	if (has_earlier_plan)
		pipeline_run(remote, drop_repeated_steps, PARAMETERS(token), NULL);
	foreach(cell, destination->subscription->articles)
	{
		const Article *article = lfirst(cell);
		Route *route = destination_route(destination, article->relid);

		if (!route_is_planned(route))
			inventory_store_planned(destination, route, article->id, article->target);
	}
	destination_finish_or_raise(destination);
}

/* All that was created now stays. */
void
schema_forget_undo(Destination *destination)
{
	remote_query(destination->remote,
				 "DELETE FROM replicate.subscriber_steps WHERE token = $1 AND phase = $2",
				 PARAMETERS(destination->subscription->token, phases[SCHEMA_UNDO].name));
}

/* Returns NULL if no refresh has stored one. */
char *
schema_baseline(Destination *destination)
{
	return remote_text(
		remote_query(
			destination->remote,
			"SELECT (SELECT statement FROM replicate.subscriber_steps WHERE token = $1 AND phase = " BASELINE
			") AS baseline",
			PARAMETERS(destination->subscription->token)),
		0, "baseline");
}

void
schema_forget_old_baseline(Destination *destination)
{
	remote_query(
		destination->remote,
		"DELETE FROM replicate.subscriber_steps WHERE token = $1 AND phase = " BASELINE
		" AND id < (SELECT max(id) FROM replicate.subscriber_steps WHERE token = $1 AND phase = " BASELINE
		")",
		PARAMETERS(destination->subscription->token));
}

bool
schema_has_steps(Destination *destination)
{
	return remote_count(pipeline_query(destination->remote,
									   "SELECT FROM replicate.subscriber_steps WHERE token = $1"
									   " AND phase <> " BASELINE " LIMIT 1",
									   (Arguments){PARAMETERS(destination->subscription->token)})) >
		   0;
}

static void
send_steps(Destination *session, const Rows *steps, int first, int end)
{
	for (int i = first; i < end; i++)
	{
		steps_send(session, steps, i);
		pipeline_run(session->remote,
					 "DELETE FROM replicate.subscriber_steps WHERE token = $1 AND id = $2",
					 PARAMETERS(session->subscription->token, rows_text(steps, i, "id")), NULL);
	}
}

static Rows *
stored_steps(Destination *destination, SchemaPhase phase)
{
	return remote_as_rows(remote_query(
		destination->remote,
		"SELECT * FROM replicate.subscriber_steps WHERE token = $1 AND phase = $2 ORDER BY id",
		PARAMETERS(destination->subscription->token, phases[phase].name)));
}

/* A step may fail only because it has overtaken another, so what is left is then run in order. */
static void
try_side_by_side(Destination *destination, SchemaPhase phase)
{
	const Rows *steps = stored_steps(destination, phase);
	int nstreams = Min(destination->subscription->streams, steps->count);

	if (nstreams < 2)
		return;
	progress_set_phase(phases[phase].activity, "");
	for (int i = 0; i < steps->count; i++)
	{
		Destination *session = streams_begin_one(destination, i % nstreams);
		send_steps(session, steps, i, i + 1);
		pipeline_run(session->remote, "COMMIT", NO_PARAMETERS, NULL);
		pipeline_flush(session->remote);
	}
	for (int stream = 0; stream < nstreams; stream++)
		pipeline_dispatch(streams_session(destination, stream)->remote);
	for (int stream = 0; stream < nstreams; stream++)
	{
		Destination *session = streams_session(destination, stream);

		if (pipeline_finish(session->remote) != NULL)
			destination_roll_back(session, NULL);
		destination_finish_or_raise(session);
	}
	destination_forget_all_targets(destination);
}

void
schema_run(Destination *destination, SchemaPhase phase)
{
	int stride = phases[phase].steps_per_transaction;
	Rows *steps;

	if (phase == SCHEMA_INDEX && destination->subscription->streams > 1)
		try_side_by_side(destination, phase);
	steps = stored_steps(destination, phase);
	for (int first = 0; first < steps->count; first += stride)
	{
		if (rows_text(steps, first, "object") == NULL)
			remote_report_nonsense();
		progress_set_phase(phases[phase].activity, rows_text(steps, first, "object"));
		destination_begin(destination);
		send_steps(destination, steps, first, Min(first + stride, steps->count));
		steps_finish(destination, "create");
		destination_commit(destination);
	}
	if (steps->count > 0)
		destination_forget_all_targets(destination);
}
