/*
 * destination.c
 *	  A session on a subscriber, and where each published table goes there.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "apply/destination.h"
#include "apply/exchange.h"
#include "apply/meter.h"
#include "apply/sources.h"
#include "apply/statement.h"

/* About half a second of the subscriber's time */
#define MOST_REVISITED_STATEMENTS 1000000

/* pglz would take most of the time for large values.  What the DBA has chosen stays. */
static const char prefer_lz4[] =
	"SELECT set_config(name, 'lz4', false) FROM pg_settings"
	" WHERE name = 'default_toast_compression' AND source = 'default' AND 'lz4' = ANY (enumvals)";

/* Looking for code takes most of its time, even where that is passed over. */
#define CHECK_QUERY(has_code) \
	"SELECT 1 / (count(*) = cardinality($1::oid[]))::int" \
	" FROM (SELECT unnest($1::oid[]) AS oid, unnest($2::bigint[]) AS signature) c" \
	" WHERE signature = " TARGET_SIGNATURE(has_code)

static const Arguments no_arguments = {0};

/* Returns the table's route, which is made if there is none. */
Route *
destination_add_route(Destination *destination, Oid relid)
{
	bool found;
	Route *route = hash_search(destination->routes, &relid, HASH_ENTER, &found);

	if (!found)
		*route = (Route){.relid = relid,
						 .repairs_conflicts = destination->subscription->repairs_conflicts};
	return route;
}

/* Gives each of the subscription's articles a route, on which the subscriber has nothing yet. */
void
destination_reset_routes(Destination *destination)
{
	HASH_SEQ_STATUS scan;
	ListCell *cell;
	Route *route;

	hash_seq_init(&scan, destination->routes);
	while ((route = hash_seq_search(&scan)) != NULL)
	{
		destination_forget_targets(destination, route);
		hash_search(destination->routes, &route->relid, HASH_REMOVE, NULL);
	}
	destination->lent_routes = destination->leaving = NIL;
	foreach(cell, destination->subscription->articles)
		destination_add_route(destination, ((Article *) lfirst(cell))->relid)->article =
			lfirst(cell);
}

/* The session lives in the current memory context. */
Destination *
destination_connect(Subscription *subscription)
{
	Destination *destination = palloc0(sizeof(Destination));
	HASHCTL options = {.keysize = sizeof(Oid), .entrysize = sizeof(Route)};
	RemoteFailure *failure;

	destination->context = options.hcxt = CurrentMemoryContext;
	destination->routes =
		hash_create("routes", 64, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	destination->begin.sql = "BEGIN";
	destination->commit.sql = "COMMIT";
	destination->remote = remote_connect(subscription->dsn, subscription->needs_password);
	if (MyBackendType == B_BG_WORKER)
		remote_watch(destination->remote, meter_set_wait);
	destination->subscription = subscription;
	destination->takes_calls_after = PG_UINT64_MAX;
	destination_reset_routes(destination);

	pipeline_run(destination->remote, prefer_lz4, NO_PARAMETERS, NULL);

	/* Foreign keys and ordinary triggers have done their work on the publisher. */
	pipeline_run(destination->remote, "SET session_replication_role = replica", NO_PARAMETERS,
				 NULL);
	failure = pipeline_finish(destination->remote);
	if (failure != NULL)
	{
		failure->hint = "Run replicate.check_setup() with the connection string for the grant.";
		remote_raise(failure, NULL);
	}
	exchange_attach(destination);
	return destination;
}

/* Returns NULL for a table that the subscription does not take. */
Route *
destination_route(const Destination *destination, Oid relid)
{
	return hash_search(destination->routes, &relid, HASH_FIND, NULL);
}

Target *
destination_known_target(const Route *route, Bytes encoded_shape)
{
	Target *target = route->target;

	while (target != NULL && !bytes_equal(target->encoded_shape, encoded_shape))
		target = target->other_shape != route->target ? target->other_shape : NULL;
	return target;
}

void
destination_add_target(Route *route, Target *target)
{
	if (route->target != NULL)
	{
		target->other_shape = route->target->other_shape;
		route->target->other_shape = target;
	}
	route->target = target;
}

/* Asks the subscriber if the shape is new, which needs an empty pipeline. */
Target *
destination_target(Destination *destination, Bytes encoded_shape)
{
	Route *route = destination_route(destination, shape_decode_relid(encoded_shape));
	Target *target = destination_known_target(route, encoded_shape);

	if (target == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(
			AllocSetContextCreate(destination->context, "target", ALLOCSET_SMALL_SIZES));

		target = exchange_delivers(destination)
					 ? exchange_target(destination, route, encoded_shape)
					 : target_resolve(destination->remote, destination->subscription,
									  route->article, encoded_shape);
		destination_add_target(route, target);
		MemoryContextSwitchTo(caller);
	}
	return target;
}

/* A session may be in no state to deallocate it now, so each does when it next writes. */
static void
forget_prepared(Destination *destination, const Prepared *prepared)
{
	MemoryContext caller = MemoryContextSwitchTo(destination->context);

	for (int stream = 0; stream < MOST_STREAMS; stream++)
	{
		Destination *session = stream == 0 ? destination : destination->sessions[stream];

		if ((prepared->streams & 1U << stream) != 0)
			session->forgotten = lappend(session->forgotten, pstrdup(prepared->name));
	}
	MemoryContextSwitchTo(caller);
}

static void
deallocate_forgotten(Destination *destination)
{
	ListCell *cell;

	foreach(cell, destination->forgotten)
		pipeline_deallocate(destination->remote, lfirst(cell));
	list_free_deep(destination->forgotten);
	destination->forgotten = NIL;
}

static void
forget_target(Destination *destination, Target *target)
{
	ListCell *cell;

	foreach(cell, target->statements)
	{
		forget_prepared(destination, &((Statement *) lfirst(cell))->prepared);
		forget_prepared(destination, &((Statement *) lfirst(cell))->handover);
	}
	MemoryContextDelete(target->context);
}

/* Call this after DDL on the subscriber's table, when nothing refers to its targets. */
void
destination_forget_targets(Destination *destination, Route *route)
{
	Target *outdated = route->target;

	if (outdated == NULL)
		return;
	route->target = NULL;
	while (outdated->other_shape != outdated)
	{
		Target *other = outdated->other_shape;

		outdated->other_shape = other->other_shape;
		forget_target(destination, other);
	}
	forget_target(destination, outdated);
}

void
destination_forget_all_targets(Destination *destination)
{
	HASH_SEQ_STATUS scan;
	Route *route;

	hash_seq_init(&scan, destination->routes);
	while ((route = hash_seq_search(&scan)) != NULL)
		destination_forget_targets(destination, route);
}

/* Any DDL makes the session look through all that it has prepared, so a fresh one comes to pay. */
void
destination_note_ddl(Destination *destination)
{
	destination->statements_revisited += destination->remote->statements_prepared;
	destination->is_worn |= destination->statements_revisited > MOST_REVISITED_STATEMENTS;
}

/* A prepared statement may be planned again at any execution, so this precedes each. */
void
destination_use_planner(Destination *destination, Planner planner)
{
	/* In the order of the parameters.  The sort of a merge join is to hold a batch. */
	static const char *const settings[][5] = {
		[PLANNER_ORDINARY] = {"on", "on", "on", "auto", NULL},
		[PLANNER_PROBING] = {"off", "on", "on", "force_generic_plan", NULL},
		[PLANNER_MERGING] = {"off", "off", "off", "force_generic_plan", "64MB"},
		[PLANNER_HASHING] = {"on", "off", "on", "force_generic_plan", NULL},
	};

	if (planner == PLANNER_UNKNOWN || planner == destination->planner)
		return;
	destination->set_planner.sql =
		"SELECT set_config('enable_seqscan', $1, false), set_config('enable_bitmapscan', $1, false),"
		" set_config('enable_nestloop', $2, false), set_config('enable_hashjoin', $3, false),"
		" set_config('plan_cache_mode', $4, false), set_config('work_mem', $5, false),"
		" set_config('enable_indexscan', 'on', false), set_config('enable_mergejoin', 'on', false)";
	pipeline_execute(destination->remote, &destination->set_planner,
					 (Arguments){lengthof(settings[0]), settings[planner]}, ANY_ROW_COUNT, NULL);
	destination->planner = planner;
}

void
destination_begin(Destination *destination)
{
	if (destination->is_holding)
		pipeline_run(destination->remote, "SAVEPOINT held", NO_PARAMETERS, NULL);
	else
		pipeline_execute(destination->remote, &destination->begin, no_arguments, ANY_ROW_COUNT,
						 NULL);
}

/* Row counts are checked on our side, so all that was sent must be known to have succeeded. */
void
destination_send_commit(Destination *destination)
{
	destination_finish_or_raise(destination);
	sources_follow(destination);
	if (destination->is_holding)
		pipeline_run(destination->remote, "RELEASE held", NO_PARAMETERS, &destination->commit);
	else
		pipeline_execute(destination->remote, &destination->commit, no_arguments, ANY_ROW_COUNT,
						 &destination->commit);
}

void
destination_commit(Destination *destination)
{
	destination_send_commit(destination);
	pipeline_finish_or_raise(destination->remote, "commit");
}

/* Sends a ROLLBACK to a savepoint or, for NULL, to destination_begin(). */
void
destination_roll_back(Destination *destination, const char *savepoint)
{
	Remote *remote = destination->remote;

	if (savepoint != NULL)
		pipeline_run(remote, psprintf("ROLLBACK TO %s", savepoint), NO_PARAMETERS, NULL);
	else
		pipeline_run(remote, destination->is_holding ? "ROLLBACK TO held" : "ROLLBACK",
					 NO_PARAMETERS, NULL);
	if (savepoint == NULL && destination->is_holding)
		pipeline_run(remote, "RELEASE held", NO_PARAMETERS, NULL);
	destination->planner = PLANNER_UNKNOWN;
	destination->has_owner_functions = false;
	destination->rollbacks++;
}

/* Makes all that is committed until destination_release() one transaction. */
void
destination_hold(Destination *destination)
{
	destination_begin(destination);
	destination->is_holding = true;
	destination->held_from = destination->position.lsn;
}

void
destination_release(Destination *destination)
{
	destination->is_holding = false;
	destination_commit(destination);
}

/*
 * Locks the tables, and fails what follows in the pipeline unless they are as we know them.  An
 * altered column could round or misread values, a new trigger must not be given folded changes,
 * and new code must not run with our rights.
 */
void
destination_check_targets(Destination *destination, const List *targets)
{
	StringInfo names = makeStringInfo();
	StringInfo relids = makeStringInfo();
	StringInfo signatures = makeStringInfo();
	Prepared *check = &destination->check_targets;
	ListCell *cell;

	if (targets == NIL)
		return;
	deallocate_forgotten(destination);
	foreach(cell, targets)
	{
		const Target *target = lfirst(cell);

		append_item(names, ", ", target->relation);
		append_item(relids, ",", integer_to_text(target->remote_relid));
		append_item(signatures, ",", integer_to_text(target->signature));
		if (target->owner != NULL)
			check = &destination->check_owned_targets;
	}
	destination->check_targets.sql = CHECK_QUERY("false");
	destination->check_owned_targets.sql = CHECK_QUERY(TARGET_HAS_CODE);
	destination_use_planner(destination, PLANNER_PROBING);
	pipeline_run(destination->remote, psprintf("LOCK TABLE %s IN ROW EXCLUSIVE MODE", names->data),
				 NO_PARAMETERS, &destination->check_targets);
	pipeline_execute(
		destination->remote, check,
		(Arguments){PARAMETERS(psprintf("{%s}", relids->data), psprintf("{%s}", signatures->data))},
		ANY_ROW_COUNT, &destination->check_targets);
}

/* Raises the failures that are not due to the rows.  A fresh session mends the first two. */
void
destination_raise_unless_in_data(const Destination *destination, const RemoteFailure *failure)
{
	bool is_position = failure->tag == &destination->move_position;
	bool is_check = failure->tag == &destination->check_targets;

	if (is_check ? !error_may_pass(failure->sqlerrcode) : is_position && failure->sqlerrcode == 0)
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				is_check ? errmsg("a table has been altered on the subscriber")
						 : errmsg("the subscriber's position was moved by someone else"),
				errhint("Try again."));
	if (failure->tag == NULL || is_position || is_check || error_may_pass(failure->sqlerrcode))
		remote_raise(failure, NULL);
}

void
destination_finish_or_raise(Destination *destination)
{
	RemoteFailure *failure = pipeline_finish(destination->remote);

	if (failure == NULL)
		return;
	destination_raise_unless_in_data(destination, failure);
	remote_raise(failure, NULL);
}
