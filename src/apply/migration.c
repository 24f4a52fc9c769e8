/*
 * migration.c
 *	  Applies a transaction that has DDL or calls among its changes.
 *
 * What follows a DDL record can be matched with the subscriber's tables only once that has run, so
 * such a transaction goes a step at a time.  It commits alone, since a new enum value must.
 *
 * DDL waits while a first copy or a loader has steps left that were written for an older schema.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "apply/admit.h"
#include "apply/commit.h"
#include "apply/exchange.h"
#include "apply/inventory.h"
#include "apply/join.h"
#include "apply/meter.h"
#include "apply/migration.h"
#include "apply/owner.h"
#include "apply/position.h"
#include "apply/repair.h"
#include "apply/sequences.h"
#include "apply/steps.h"
#include "queue/changes.h"
#include "queue/reader.h"
#include "task.h"

#define RUN_SIZE (3 * 1024 * 1024)
#define LOADER_RECHECK_MS 50

typedef struct Migration
{
	Applier *applier;
	Destination *destination;
	ChangeCursor *cursor;
	Position position;
	MemoryContext run_context;
	StringInfoData changes; /* the run that has not been applied yet */
	int64 size;
	bool is_in_call; /* which the subscriber has made, so its rows are left out */
	List *covered;	 /* the tables of such rows */
} Migration;

/* Two subscriptions of one database may share a type or a function, whose DDL must run once. */
static const char claim_steps[] =
	"WITH expired AS (DELETE FROM replicate.subscriber_commands WHERE at < now() - interval '30 days')"
	" INSERT INTO replicate.subscriber_commands (id, token) SELECT unnest($2::uuid[]), $1"
	" WHERE EXISTS (SELECT FROM replicate.subscriber_positions WHERE token <> $1)"
	" ON CONFLICT (id) DO NOTHING";

static void
apply_run(Migration *migration)
{
	applier_apply(migration->applier, (Change *) migration->changes.data,
				  migration->changes.len / (int) sizeof(Change), &migration->position);
	MemoryContextReset(migration->run_context);
	resetStringInfo(&migration->changes);
	migration->size = 0;
	repair_note_place(migration->position.lsn, NULL);
}

/* Does the subscriber have all the tables in an array's text?  Else the loader is yet to come. */
static bool
has_tables(const Destination *destination, char *relids)
{
	while (relids != NULL && relids[0] != '}' && relids[1] != '}')
	{
		const Route *route = destination_route(destination, (Oid) strtoul(relids + 1, &relids, 10));

		if (route == NULL || !route->is_present)
			return false;
	}
	return true;
}

/* Returns the ids of the steps that another subscription has run, as one text. */
static const char *
steps_of_others(Destination *destination, const Rows *steps)
{
	const char *token = destination->subscription->token;
	StringInfo list = makeStringInfo();
	char *ids;

	for (int row = 0; row < steps->count; row++)
		if (has_tables(destination, rows_text(steps, row, "tables")))
			append_item(list, ",", rows_text(steps, row, "id"));
	ids = psprintf("{%s}", list->data);
	pipeline_run(destination->remote, claim_steps, PARAMETERS(token, ids), NULL);
	return remote_string(
		pipeline_query(destination->remote,
					   "SELECT concat(array_agg(id)) AS ids FROM replicate.subscriber_commands"
					   " WHERE id = ANY ($2) AND token <> $1",
					   (Arguments){PARAMETERS(token, ids)}),
		0, "ids");
}

static Rows *
steps_of(const Destination *destination, const char *record)
{
	return catalog_query(
		"SELECT * FROM replicate.record_steps($1::jsonb, $2::int) ORDER BY ordinal",
		PARAMETERS(record, integer_to_text(remote_version(destination->remote))));
}

static void
run_steps(Destination *destination, const char *record)
{
	Rows *steps = steps_of(destination, record);
	const char *done = steps_of_others(destination, steps);
	bool *is_needed = steps_evaluate_guards(destination->remote, steps);

	for (int row = 0; row < steps->count; row++)
		if (is_needed[row] && has_tables(destination, rows_text(steps, row, "tables")) &&
			strstr(done, rows_text(steps, row, "id")) == NULL)
			steps_send(destination, steps, row);
	steps_finish(destination, "run the DDL for");
}

/* If the DDL has not emptied the table for its new values, they may not reach all rows. */
static void
look_for_kept_rows(Destination *destination, Route *route, const Target *target)
{
	route->may_have_kept_rows = false;
	route->kept_rows = !owner_finds_empty(destination, target);
	destination->has_requested_checks |= route->kept_rows;
	if (route->kept_rows)
		subscription_request_resync(destination->subscription->id, route->relid);
}

static void
take_effect(Destination *destination, const Rows *effects, int row)
{
	const char *effect = rows_text(effects, row, "effect");
	Oid relid = (Oid) rows_integer(effects, row, "relid");
	Route *route = OidIsValid(relid) ? destination_add_route(destination, relid) : NULL;

	if (route == NULL)
	{
		destination_forget_all_targets(destination);
		return;
	}
	destination_forget_targets(destination, route);
	if (strcmp(effect, "joins") == 0 && has_tables(destination, rows_text(effects, row, "tables")))
		inventory_store_joined(destination, route, rows_integer(effects, row, "article"),
							   rows_text(effects, row, "target"));
	else if (strcmp(effect, "joins") == 0)
		destination->is_worn = true; /* a fresh agent has it loaded */
	else if (strcmp(effect, "leaves") == 0)
		inventory_store_left(destination, route);
	else if (strcmp(effect, "reloads") == 0 && destination->joins != NULL)
		join_note_all(destination->joins, relid);
	else if (strcmp(effect, "alters") == 0)
		inventory_store_name(destination, route, rows_text(effects, row, "target"));
	route->may_have_kept_rows = true;
}

static bool
concerns_all_tables(const Rows *effects)
{
	for (int row = 0; row < effects->count; row++)
		if (rows_text(effects, row, "relid") == NULL)
			return true;
	return false;
}

static void
apply_ddl(Migration *migration, const char *record)
{
	Destination *destination = migration->destination;
	Rows *effects =
		catalog_query("SELECT * FROM replicate.record_effects($1::jsonb)", PARAMETERS(record));
	char *places = concerns_all_tables(effects) ? inventory_locate_tables(destination) : NULL;

	commit_check_keys(migration->applier, &migration->position);
	if (!exchange_delivers(destination) ||
		exchange_takes_steps(destination, record, migration->position.lsn))
		run_steps(destination, record);
	if (places != NULL)
		inventory_store_names(destination, places);
	for (int row = 0; row < effects->count; row++)
		take_effect(destination, effects, row);
	destination_finish_or_raise(destination);
	sequences_note_ddl(destination, migration->position.lsn);
}

/* Triggers and foreign keys did their work inside the call, so they must do it again. */
static void
make_call(Destination *destination, const char *record)
{
	Remote *remote = destination->remote;

	pipeline_run(remote, "SET LOCAL session_replication_role = origin", NO_PARAMETERS, NULL);
	pipeline_run(remote, "SET CONSTRAINTS ALL IMMEDIATE", NO_PARAMETERS, NULL);
	steps_send(destination, steps_of(destination, record), 0);
	pipeline_run(remote, "SET LOCAL session_replication_role = replica", NO_PARAMETERS, NULL);
	steps_finish(destination, "run");
}

static void
take_record(Migration *migration, Bytes shape)
{
	char *record;

	if (!admit_record(migration->destination, shape, migration->position.lsn))
		return;
	apply_run(migration);
	record = value_to_text(TEXTOID, row_value_at(migration->cursor->change.new_row, 0));
	if (shape_decode_relid(shape) == CALL_RELID)
	{
		migration->is_in_call = record[0] != '\0';
		if (migration->is_in_call)
			make_call(migration->destination, record);
	}
	else if (!migration->is_in_call)
		apply_ddl(migration, record);
}

static void
take_change(Migration *migration, Bytes shape)
{
	Destination *destination = migration->destination;
	FrameChange source = migration->cursor->change;
	Change change = {0};
	Route *route = admit_shape(destination, shape, &change.target);
	const char *obstacle;
	bool began;

	if (!admit_transaction(destination, route, &migration->position))
		return;
	if (migration->is_in_call)
	{
		MemoryContext caller =
			MemoryContextSwitchTo(MemoryContextGetParent(migration->run_context));

		migration->covered = list_append_unique_oid(migration->covered, route->relid);
		MemoryContextSwitchTo(caller);
		return;
	}
	if (change.target == NULL)
		change.target = destination_target(destination, shape);
	if (source.is_reload && route->may_have_kept_rows)
		look_for_kept_rows(destination, route, change.target);
	obstacle = admit_obstacle(change.target, source.operation);
	if (obstacle != NULL)
		ereport(ERROR, errcode(ERRCODE_HISTORY_LOST), errmsg_internal("%s", obstacle));

	/* The cursor reuses its memory. */
	source.old_row = row_copy(source.old_row);
	source.new_row = row_copy(source.new_row);
	migration->size += (int64) sizeof(Change) + (source.old_row ? row_size(source.old_row) : 0) +
					   (source.new_row ? row_size(source.new_row) : 0);
	began = change.target->is_selective && catalog_begin();
	if (admit_change(destination, route, &source, migration->position.lsn, &change))
		bytes_put(&migration->changes, &change, sizeof(change));
	catalog_end(began);

	/* The tables of one TRUNCATE must go together. */
	if (migration->size >= task_share(RUN_SIZE) && source.operation != OPERATION_TRUNCATE)
		apply_run(migration);
}

/* A call may have computed other values there, so its tables are compared before long. */
static void
request_checks(const Migration *migration)
{
	ListCell *cell;

	migration->destination->has_requested_checks |= migration->covered != NIL;
	foreach(cell, migration->covered)
		catalog_query("SELECT replicate.request_later_check($1::int, $2::oid)",
					  PARAMETERS(integer_to_text(migration->destination->subscription->id),
								 integer_to_text(lfirst_oid(cell))));
}

static void
apply_transaction(Migration *migration)
{
	ChangeCursor *cursor = migration->cursor;
	MemoryContext caller = MemoryContextSwitchTo(migration->run_context);

	meter_begin(migration->position.lsn, cursor->manifest.stream);
	repair_note_place(migration->position.lsn, NULL);
	commit_begin(migration->applier, &migration->position);
	destination_finish_or_raise(migration->destination);
	while (changes_next(cursor))
	{
		Bytes shape = cursor->frame.shapes[cursor->change.shape];

		CHECK_FOR_INTERRUPTS();
		if (shape_is_record(cursor->shape->relid))
			take_record(migration, shape);
		else
			take_change(migration, shape);
	}
	apply_run(migration);
	request_checks(migration);
	commit_now(migration->applier, &migration->position);
	repair_note_place(InvalidXLogRecPtr, NULL);
	MemoryContextSwitchTo(caller);
}

/* Nothing may be in flight.  If the transaction has to wait, the applier's reader holds it back. */
void
migration_apply(Applier *applier, XLogRecPtr lsn)
{
	Destination *destination = applier->destination;
	Migration migration = {applier, destination};
	MemoryContext context;
	MemoryContext caller;

	if (!destination->takes_ddl || position_loader_precedes(destination, lsn))
	{
		applier->reader.is_held_by_delay = false;
		applier->reader.held_lsn = lsn;
		applier->reader.held_until =
			TimestampTzPlusMilliseconds(GetCurrentTimestamp(), LOADER_RECHECK_MS);
		return;
	}

	context = AllocSetContextCreate(CurrentMemoryContext, "migration", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(context);
	migration.cursor = changes_open(lsn);
	if (migration.cursor == NULL)
		queue_report_gap();
	migration.position = migration.cursor->scan.transaction.position;
	migration.run_context = AllocSetContextCreate(context, "run", ALLOCSET_DEFAULT_SIZES);
	initStringInfo(&migration.changes);
	apply_transaction(&migration);
	applier->reader.lsn = lsn;
	applier->migrations++;
	destination_note_ddl(destination);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}
