/*
 * refresh.c
 *	  Refreshes the subscriber of a snapshot publication.
 *
 * All tables are read in one snapshot and compared with the subscriber's, which gets what
 * differs in one transaction.  Only a first copy into new tables commits as it goes, to be as fast
 * as any.
 */
#include "postgres.h"

#include "access/table.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "apply/conflict.h"
#include "apply/exchange.h"
#include "apply/inventory.h"
#include "apply/lineage.h"
#include "apply/owner.h"
#include "apply/position.h"
#include "apply/sequences.h"
#include "apply/steps.h"
#include "catalog/publisher.h"
#include "catalog/role.h"
#include "publisher/link.h"
#include "sync/align.h"
#include "sync/copy.h"
#include "sync/cut.h"
#include "sync/initialize.h"
#include "sync/locks.h"
#include "sync/mend.h"
#include "sync/progress.h"
#include "sync/refresh.h"
#include "sync/schema.h"

typedef struct Refresh
{
	Destination *destination;
	Cut cut;
	char *baseline; /* the schema as of the last refresh, or NULL */
	Route *route;	/* of the table at hand */
	int64 rows;		/* that have been mended */
} Refresh;

/* The comparison shares the writer's transaction, so as to see the columns that it has added. */
static void
mend_rows(Refresh *refresh)
{
	Destination *destination = refresh->destination;
	Mend mend = {.writer = destination,
				 .batch_size = DEFAULT_MEND_BATCH,
				 .is_delivery = refresh->route->is_loaded};
	Comparison *comparison =
		compare_begin(refresh->route->relid, (Views){refresh->cut, destination}, "true");

	destination_use_planner(destination, PLANNER_ORDINARY);
	destination_finish_or_raise(destination);
	remote_run(destination->remote, "SET LOCAL work_mem = '32MB'; SET LOCAL enable_sort = off");
	compare_digests(comparison);
	remote_run(destination->remote, "SET LOCAL enable_sort = on");
	mend.comparison = comparison;
	mend_table(&mend);
	for (MismatchKind kind = 0; kind < MISMATCH_KINDS; kind++)
		refresh->rows += mend.counts[kind];
}

static void
refresh_table(void *argument)
{
	Refresh *refresh = argument;
	Destination *destination = refresh->destination;
	Target *target = initialize_target(destination, refresh->route->relid);
	bool was_holding = destination->is_holding;

	progress_set_phase("copying rows", target->name);
	if (!was_holding)
		destination_hold(destination);

	/* Frozen rows would show to readers whose other tables are still old. */
	target->can_freeze &= !was_holding;
	if (!refresh->route->is_loaded && owner_finds_empty(destination, target))
		copy_table(destination, target, &refresh->cut);
	else
		mend_rows(refresh);
	if (!refresh->route->is_loaded)
		inventory_store_loaded(
			destination, refresh->route,
			&(Cut){.xmin = FirstNormalTransactionId, .xmax = FirstNormalTransactionId});
	if (!was_holding)
		destination_release(destination);
	destination_finish_or_raise(destination);
	progress_advance(1, 0);
}

static void
refresh_tables(Refresh *refresh)
{
	const List *articles = refresh->destination->subscription->articles;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "table", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	ListCell *cell;

	progress_set_totals(list_length(articles), 0);
	foreach(cell, articles)
	{
		refresh->route = destination_route(refresh->destination, ((Article *) lfirst(cell))->relid);
		catalog_in_subtransaction(refresh_table, refresh, false);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* Runs the steps whose column has that value, whatever their guards say. */
static void
run_chosen_steps(Destination *destination, const Rows *script, const char *column,
				 const char *value)
{
	destination_begin(destination);
	for (int row = 0; row < script->count; row++)
		if (strcmp(rows_text(script, row, column), value) == 0)
			steps_send(destination, script, row);
	steps_finish(destination, "bring up to date");
	destination_commit(destination);
}

/* Returns whether the subscriber may have rows that readers rely on. */
static bool
take_routes(Destination *destination)
{
	bool has_rows = false;
	ListCell *cell;

	destination_reset_routes(destination);
	inventory_load_routes(destination);
	foreach(cell, destination->subscription->articles)
	{
		Article *article = lfirst(cell);

		article->may_have_rows |= destination_route(destination, article->relid)->is_present;
		has_rows |= article->may_have_rows;
	}
	return has_rows;
}

static void
transfer(Refresh *refresh, const Rows *script, Alignment alignment)
{
	Destination *destination = refresh->destination;
	const Subscription *subscription = destination->subscription;
	bool is_atomic = take_routes(destination) || refresh->baseline != NULL;
	bool aligns = is_atomic && subscription->replicates_ddl;

	if (aligns)
		align_run(destination, alignment.types);
	if (is_atomic)
		destination_hold(destination);
	run_chosen_steps(destination, script, "phase", "before");
	initialize_check(destination,
					 initialize_unplanned_articles(destination, subscription->articles));
	destination_begin(destination);
	schema_plan(destination, script);
	schema_forget_old_baseline(destination);
	destination_commit(destination);
	schema_run(destination, SCHEMA_DEFINE);
	if (aligns)
		align_run(destination, alignment.tables);

	refresh_tables(refresh);
	schema_run(destination, SCHEMA_INDEX);
	schema_run(destination, SCHEMA_FINISH);
	schema_forget_undo(destination);
	sequences_attach(destination);
	sequences_follow_all(destination);
	if (is_atomic)
	{
		/* The script refreshes only the materialized views that it creates. */
		run_chosen_steps(destination, script, "is_refresh", "t");
		destination_release(destination);
	}
	position_make_durable(destination);
}

/*
 * Only a first copy can leave steps behind, and the schema may have changed since it planned them.
 */
static void
undo_unfinished_copy(Destination *destination)
{
	if (!schema_has_steps(destination))
		return;
	schema_run(destination, SCHEMA_DEFINE);
	schema_run(destination, SCHEMA_UNDO);
	destination_begin(destination);
	position_give_up(destination, destination->subscription->token);
	destination_commit(destination);
}

static void
refresh_in_transaction(Subscription *subscription)
{
	Refresh refresh = {destination_connect(subscription)};
	Destination *destination = refresh.destination;
	TimestampTz as_of;
	Alignment alignment = {0};
	List *ancestors;
	Rows *script;

	position_claim(destination);
	if (!position_load(destination, false))
		position_reset(destination, &(Position){0});
	exchange_prepare_node(destination);
	undo_unfinished_copy(destination);
	refresh.baseline = schema_baseline(destination);

	progress_set_phase("reading the schema", "");
	ancestors = locks_freeze_schema(subscription);
	as_of = GetCurrentTimestamp();
	refresh.cut = cut_take();
	script = publisher_query(
		"SELECT *, dense_rank() OVER (ORDER BY guard COLLATE \"C\") - 1 AS guard_number"
		" FROM replicate.refresh_steps($1::replicate.terms, $2::int, $3::bool, $4::jsonb) ORDER BY ordinal",
		PARAMETERS(subscription->terms, integer_to_text(remote_version(destination->remote)),
				   subscription->replicates_ddl ? "t" : "f", refresh.baseline));
	if (subscription->replicates_ddl)
		alignment = align_read(subscription);
	locks_thaw_schema(ancestors);
	lineage_begin_refresh(destination, refresh.cut.lsn);
	transfer(&refresh, script, alignment);
	exchange_end_refresh(destination);
	conflict_fetch_all(destination->remote, subscription->token, subscription->name);
	catalog_query(
		"SELECT replicate.note_refresh($1::int, $2::uuid, $3::jsonb, $4::bigint, $5::timestamptz, $6::bigint)",
		PARAMETERS(integer_to_text(subscription->id), subscription->incarnation,
				   subscription->parameters, integer_to_text(subscription->articles_stamp),
				   timestamptz_to_str(as_of), integer_to_text(refresh.rows)));
}

/* Works in a session as in a worker. */
void
refresh_subscriber(int32 id, bool only_if_due)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "refresh", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	bool began = catalog_begin();
	int level = settings_push(value_settings);
	Subscription *subscription;

	settings_push((Setting[]){{"row_security", "off"}, {NULL}});
	catalog_query("SELECT replicate.begin_refresh($1::int)", PARAMETERS(integer_to_text(id)));

	/* A session can be quicker than the manager. */
	publisher_select_for(id);
	publisher_query("SELECT replicate.note_run()", NO_PARAMETERS);
	subscription = subscription_load(id);
	if (subscription != NULL && (subscription->is_runnable || !only_if_due))
	{
		progress_begin("refresh");
		refresh_in_transaction(subscription);
		progress_end();
	}
	AtEOXact_GUC(false, level);
	catalog_end(began);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}
