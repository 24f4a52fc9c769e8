/*
 * destination.c
 *	  A session on a subscriber, and where each published table goes there.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/destination.h"

static const Arguments no_arguments = {0};

Route *
destination_add_route(Destination *destination, const Article *article)
{
	Route *route = hash_search(destination->routes, &article->relid, HASH_ENTER, NULL);

	*route = (Route){.relid = article->relid,
					 .article = article,
					 .repairs_conflicts = destination->subscription->repairs_conflicts};
	return route;
}

/* The session lives in the current memory context. */
Destination *
destination_connect(Subscription *subscription)
{
	Destination *destination = palloc0(sizeof(Destination));
	HASHCTL options = {.keysize = sizeof(Oid), .entrysize = sizeof(Route)};
	RemoteFailure *failure;
	ListCell *cell;

	destination->context = options.hcxt = CurrentMemoryContext;
	destination->routes =
		hash_create("routes", 64, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	destination->begin.sql = "BEGIN";
	destination->commit.sql = "COMMIT";
	destination->remote = remote_connect(subscription->dsn, subscription->needs_password);
	destination->subscription = subscription;
	foreach(cell, subscription->articles)
		destination_add_route(destination, lfirst(cell));

	/* Foreign keys and ordinary triggers have done their work on the publisher. */
	pipeline_run(destination->remote, "SET session_replication_role = replica", NO_PARAMETERS,
				 NULL);
	failure = pipeline_finish(destination->remote);
	if (failure != NULL)
	{
		failure->hint = "Run replicate.check_setup() with the connection string for the grant.";
		remote_raise(failure, NULL);
	}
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

		target = target_resolve(destination->remote, route->article, encoded_shape);
		if (route->target != NULL)
		{
			target->other_shape = route->target->other_shape;
			route->target->other_shape = target;
		}
		route->target = target;
		MemoryContextSwitchTo(caller);
	}
	return target;
}

/* Call this between transactions, after giving the subscriber's tables indexes or triggers. */
void
destination_refresh_targets(Destination *destination)
{
	HASH_SEQ_STATUS scan;
	Route *route;

	hash_seq_init(&scan, destination->routes);
	while ((route = hash_seq_search(&scan)) != NULL)
	{
		Target *outdated = route->target;

		if (outdated == NULL)
			continue;
		route->target = NULL;
		destination_target(destination, outdated->encoded_shape);
		while (outdated->other_shape != outdated)
		{
			Target *other = outdated->other_shape;

			outdated->other_shape = other->other_shape;
			MemoryContextDelete(other->context);
		}
		MemoryContextDelete(outdated->context);
	}
}

/* A prepared statement may be planned again at any execution, so this precedes each. */
void
destination_use_planner(Destination *destination, Planner planner)
{
	const char *values[] = {
		planner == PLANNER_PROBING ? "off" : "on",
		planner == PLANNER_HASHING ? "off" : "on",
		planner == PLANNER_ORDINARY ? "auto" : "force_generic_plan",
	};

	if (planner == PLANNER_UNKNOWN || planner == destination->planner)
		return;
	destination->set_planner.sql =
		"SELECT set_config('enable_seqscan', $1, false), set_config('enable_bitmapscan', $1, false),"
		" set_config('enable_nestloop', $2, false), set_config('plan_cache_mode', $3, false),"
		" set_config('enable_indexscan', 'on', false), set_config('enable_hashjoin', 'on', false)";
	pipeline_execute(destination->remote, &destination->set_planner,
					 (Arguments){lengthof(values), values}, ANY_ROW_COUNT, NULL);
	destination->planner = planner;
}

void
destination_begin(Destination *destination)
{
	pipeline_execute(destination->remote, &destination->begin, no_arguments, ANY_ROW_COUNT, NULL);
}

/* Row counts are checked on our side, so all that was sent must be known to have succeeded. */
void
destination_commit(Destination *destination)
{
	destination_finish_or_raise(destination);
	pipeline_execute(destination->remote, &destination->commit, no_arguments, ANY_ROW_COUNT, NULL);
	pipeline_finish_or_raise(destination->remote, "commit");
}

/* Sends a ROLLBACK, whole or to a savepoint, which takes the planner settings with it. */
void
destination_roll_back(Destination *destination, const char *command)
{
	pipeline_run(destination->remote, command, NO_PARAMETERS, NULL);
	destination->planner = PLANNER_UNKNOWN;
}

/* Sends a check that the tables, which must have been written and so locked, are as we know them.
 */
void
destination_check_targets(Destination *destination, const List *targets)
{
	StringInfo relids = makeStringInfo();
	StringInfo signatures = makeStringInfo();
	ListCell *cell;

	if (targets == NIL)
		return;
	foreach(cell, targets)
	{
		const Target *target = lfirst(cell);
		char separator = relids->len == 0 ? '{' : ',';

		appendStringInfo(relids, "%c%u", separator, target->remote_relid);
		appendStringInfo(signatures, "%c" INT64_FORMAT, separator, target->signature);
	}
	appendStringInfoChar(relids, '}');
	appendStringInfoChar(signatures, '}');
	destination->check_targets.sql =
		"SELECT FROM (SELECT unnest($1::oid[]) AS oid, unnest($2::bigint[]) AS signature) c"
		" WHERE signature = " TARGET_SIGNATURE;
	destination_use_planner(destination, PLANNER_PROBING);
	pipeline_execute(destination->remote, &destination->check_targets,
					 (Arguments){PARAMETERS(relids->data, signatures->data)}, list_length(targets),
					 &destination->check_targets);
}

/* Raises the failures that are not due to the rows.  A fresh session mends the first two. */
void
destination_raise_unless_in_data(const Destination *destination, const RemoteFailure *failure)
{
	bool is_position = failure->tag == &destination->move_position;
	bool is_check = failure->tag == &destination->check_targets;

	if (failure->sqlerrcode == 0 && (is_position || is_check))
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
