/*
 * initialize.c
 *	  Brings the subscriber the tables that it does not have yet.
 *
 * The position comes first.  Then the schema is read at a cut, while no DDL is under way, and all
 * tables are copied at that cut; their indexes follow.  Delivery starts at the position and leaves
 * out what the cut contains.  Once it is past that, the rest of the schema is created, and only
 * then may later DDL be applied.
 *
 * Each table commits together with its cut, so a restart goes on with the next table, at a new cut.
 * If there has been DDL in between, the steps that are left no longer fit, and the load is undone.
 */
#include "postgres.h"

#include "access/table.h"
#include "replication/slot.h"
#include "storage/lmgr.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "apply/backup.h"
#include "apply/inventory.h"
#include "apply/owner.h"
#include "apply/position.h"
#include "catalog/publisher.h"
#include "compat.h"
#include "publisher/link.h"
#include "sync/align.h"
#include "sync/copy.h"
#include "sync/cut.h"
#include "sync/fill.h"
#include "sync/initialize.h"
#include "sync/locks.h"
#include "sync/mend.h"
#include "sync/progress.h"
#include "sync/schema.h"
#include "task.h"

static Route *
route_of(const Destination *destination, const ListCell *article)
{
	return destination_route(destination, ((Article *) lfirst(article))->relid);
}

/* Those whose rows the subscriber does not take. */
List *
initialize_unplanned_articles(const Destination *destination, const List *articles)
{
	List *unplanned = NIL;
	ListCell *cell;

	foreach(cell, articles)
		if (route_of(destination, cell) == NULL ||
			route_of(destination, cell)->planned_article != ((Article *) lfirst(cell))->id)
			unplanned = lappend(unplanned, lfirst(cell));
	return unplanned;
}

static List *
unloaded_tables(const Destination *destination)
{
	List *relids = NIL;
	ListCell *cell;

	foreach(cell, destination->subscription->articles)
		if (route_is_planned(route_of(destination, cell)) &&
			!route_of(destination, cell)->is_loaded)
			relids = lappend_oid(relids, route_of(destination, cell)->relid);
	return relids;
}

static bool
is_loader(const LoadDuties *duties)
{
	return duties->choose != NULL;
}

static bool
is_under_way(const Destination *destination, const LoadDuties *duties)
{
	const List *articles = destination->subscription->articles;

	if (is_loader(duties))
		return list_length(initialize_unplanned_articles(destination, articles)) <
			   list_length(articles);
	return !XLogRecPtrIsInvalid(destination->schema_lsn);
}

static bool
has_articles_to_plan(const Destination *destination, const LoadDuties *duties)
{
	ListCell *cell;

	if (!is_under_way(destination, duties))
		return true;
	if (is_loader(duties))
		foreach(cell,
				initialize_unplanned_articles(destination, destination->subscription->articles))
			if (!((Article *) lfirst(cell))->is_streamed)
				return true;
	return false;
}

/* Returns the target for a table as it is now, or NULL if that is gone. */
Target *
initialize_target(Destination *destination, Oid relid)
{
	Bytes shape = source_shape(relid);

	return shape.size > 0 ? destination_target(destination, shape) : NULL;
}

static void
check_article(Destination *destination, const Article *article)
{
	Remote *remote = destination->remote;
	RemoteRows *state = remote_query(
		remote,
		"SELECT to_regclass($1) IS NOT NULL AS exists, quote_ident(current_user) AS role,"
		" (SELECT quote_ident(nspname) FROM pg_namespace WHERE nspname = (parse_ident($1))[1]"
		"  AND NOT has_schema_privilege(oid, 'CREATE')) AS closed_schema",
		PARAMETERS(article->target));
	Target *target;
	Bytes shape;

	if (!remote_boolean(state, 0, "exists") && article->may_create)
	{
		if (remote_text(state, 0, "closed_schema") != NULL)
			ereport(
				ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied to create table %s on the subscriber", article->target),
				errhint("On the subscriber, run: GRANT CREATE ON SCHEMA %s TO %s;",
						remote_text(state, 0, "closed_schema"), remote_text(state, 0, "role")));
		return;
	}
	shape = source_shape(article->relid);
	if (shape.size == 0)
		return;
	target = target_resolve(remote, destination->subscription, article, shape);
	if (!article->may_have_rows)
		copy_require_empty(destination, target);
}

/* Raises an error if one of the articles cannot go to the subscriber. */
void
initialize_check(Destination *destination, const List *articles)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "check", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	ListCell *cell;

	foreach(cell, articles)
	{
		bool began = catalog_begin();

		check_article(destination, lfirst(cell));
		catalog_end(began);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

bool
initialize_is_needed(Destination *destination, const LoadDuties *duties)
{
	return has_articles_to_plan(destination, duties) || unloaded_tables(destination) != NIL ||
		   schema_has_steps(destination);
}

typedef struct Load
{
	Destination *destination;
	Oid relid;
	Cut cut;
} Load;

/* Nothing is delivered to the table yet, so all batches can be written as of the one cut. */
static void
mend_to_cut(void *argument)
{
	Destination *destination = ((Load *) argument)->destination;
	Oid relid = ((Load *) argument)->relid;
	Mend mend = {.writer = destination, .batch_size = DEFAULT_MEND_BATCH};
	Comparison *comparison;

	if (destination->companion == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(destination->context);

		MemoryContextSwitchTo(
			AllocSetContextCreate(CurrentMemoryContext, "companion", ALLOCSET_DEFAULT_SIZES));
		destination->companion = destination_connect(destination->subscription);
		MemoryContextSwitchTo(caller);
	}
	compare_begin_reading(destination->companion, initialize_target(destination->companion, relid));
	mend.comparison = comparison =
		compare_begin(relid, (Views){((Load *) argument)->cut, destination->companion}, "true");
	compare_digests(comparison);
	mend_table(&mend);
	destination_finish_or_raise(destination->companion);
}

static Cut
trusted_cut(const Destination *destination)
{
	MemoryContext caller = MemoryContextSwitchTo(destination->context);
	Cut cut = cut_from_text(destination->subscription->trusted_lsn,
							destination->subscription->trusted_snapshot);

	MemoryContextSwitchTo(caller);
	return cut;
}

static void
load_table(Filler *filler, Route *route)
{
	Destination *destination = filler->destination;
	Target *target = initialize_target(destination, route->relid);
	const Article *article = route->article;
	bool may_have_rows = article->may_have_rows || route->may_be_partly_filled;
	Cut cut = filler->cut;

	/* Its article has been dropped with it. */
	if (target == NULL)
		return;
	progress_set_phase("copying rows", article->target);

	if (may_have_rows)
		fill_finish(filler);
	if (article->is_trusted)
		cut = trusted_cut(destination);
	else if (!may_have_rows || owner_finds_empty(destination, target))
	{
		fill_table(filler, target);
		return;
	}
	else
		catalog_in_subtransaction(mend_to_cut, &(Load){destination, route->relid, cut}, false);
	destination_begin(destination);
	inventory_store_loaded(destination, route, &cut);
	destination_commit(destination);
	progress_advance(1, 0);
}

/* The caller has locked the tables.  Those of a join filter are read until the end. */
static void
load_tables(Destination *destination, const List *relids, Cut cut)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "table", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Filler filler = {destination, cut};
	ListCell *cell;

	foreach(cell, relids)
	{
		load_table(&filler, destination_route(destination, lfirst_oid(cell)));
		if (!destination->subscription->has_joins)
			locks_release(list_make1_oid(lfirst_oid(cell)));
		MemoryContextReset(context);
	}
	fill_finish(&filler);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	if (destination->companion != NULL)
		MemoryContextDelete(destination->companion->context);
	destination->companion = NULL;
}

int64
initialize_estimate_rows(const List *relids)
{
	return rows_integer(
		publisher_query(
			"SELECT sum(greatest(reltuples, 0)::bigint) AS rows FROM pg_class WHERE oid = ANY ($1::oid[])",
			PARAMETERS(oids_to_text(relids))),
		0, "rows");
}

static void
take_articles(Destination *destination, List *articles)
{
	destination->subscription->articles = articles;
	destination_reset_routes(destination);
	inventory_load_routes(destination);
}

/* What DDL creates after a load has begun waits for the agent. */
static List *
without_newcomers(const Destination *destination, List *articles)
{
	ListCell *cell;

	foreach(cell, articles)
		if (((Article *) lfirst(cell))->is_streamed &&
			(route_of(destination, cell) == NULL || !route_of(destination, cell)->is_present))
			articles = foreach_delete_current(articles, cell);
	return articles;
}

static void
give_up(Destination *destination, const LoadDuties *duties)
{
	schema_run(destination, SCHEMA_UNDO);
	destination_begin(destination);
	position_give_up(destination, duties->agent_token);
	destination_commit(destination);
}

/* The agent runs DDL up to lsn, and waits before any later until the loader is done. */
static void
announce_schema(Destination *destination, XLogRecPtr lsn)
{
	position_store_schema_lsn(destination, lsn);
	destination_finish_or_raise(destination);
}

/* A subscription that has started over may have missed DDL. */
static bool
may_lack_ddl(const Destination *destination, const LoadDuties *duties)
{
	return destination->subscription->has_started_over &&
		   destination->subscription->replicates_ddl && !is_loader(duties);
}

static void
plan(Destination *destination, const Rows *script, const LoadDuties *duties, XLogRecPtr schema_lsn)
{
	Subscription *subscription = destination->subscription;

	if (script != NULL && !may_lack_ddl(destination, duties))
		initialize_check(destination,
						 initialize_unplanned_articles(destination, subscription->articles));
	destination_begin(destination);
	if (script != NULL)
		schema_plan(destination, script);
	position_store_schema_lsn(destination, schema_lsn);
	destination_commit(destination);
}

static void
unlock_others(const Destination *destination, const List *locked)
{
	List *others = NIL;
	ListCell *cell;

	foreach(cell, locked)
	{
		const Route *route = destination_route(destination, lfirst_oid(cell));

		if (!destination->subscription->has_joins &&
			(route == NULL || !route_is_planned(route) || route->is_loaded))
			others = lappend_oid(others, lfirst_oid(cell));
	}
	locks_release(others);
}

/* The schema is frozen when this is called, and thawed once it has been read. */
static LoadOutcome
load_at_cut(Destination *destination, const LoadDuties *duties, const List *ancestors,
			bool is_resumed, bool plans)
{
	Cut cut = cut_take();
	Subscription *subscription = destination->subscription;
	List *all = subscription->articles;
	Alignment alignment = {0};
	List *relids;
	Rows *script;

	progress_set_phase("reading the schema", "");
	if (is_loader(duties))
		subscription->articles = duties->choose(destination, all);
	if (is_loader(duties) && !is_resumed)
		announce_schema(destination, cut.lsn);
	script = plans ? schema_script(subscription, remote_version(destination->remote)) : NULL;
	if (may_lack_ddl(destination, duties))
		alignment = align_read(subscription);
	locks_thaw_schema(ancestors);

	backup_await_cut(subscription, cut.lsn);

	/* Capture waits for the standbys that must not be overtaken. */
	if (is_resumed || is_loader(duties) || publisher_is_remote() ||
		!StandbySlotsHaveCaughtup(cut.lsn, DEBUG1))
		duties->await_queued(destination, cut.lsn);
	if (is_resumed && cut_has_ddl(subscription->publication, destination->schema_lsn, cut.lsn))
		return LOAD_GIVEN_UP;
	if (is_loader(duties) && !is_resumed && !duties->await_agent(destination, cut.lsn))
	{
		announce_schema(destination, InvalidXLogRecPtr);
		return LOAD_RETRY;
	}
	if (is_loader(duties))
		subscription->articles = duties->choose(destination, subscription->articles);
	take_articles(destination, is_resumed && is_loader(duties)
								   ? without_newcomers(destination, subscription->articles)
								   : subscription->articles);

	if (may_lack_ddl(destination, duties))
		align_run(destination, alignment.types);
	plan(destination, script, duties,
		 is_loader(duties) || XLogRecPtrIsInvalid(subscription->trusted_lsn)
			 ? cut.lsn
			 : subscription->trusted_lsn);
	unlock_others(destination, articles_tables(all));
	relids = unloaded_tables(destination);
	progress_set_totals(list_length(subscription->articles), initialize_estimate_rows(relids));
	progress_advance(list_length(subscription->articles) - list_length(relids), 0);
	schema_run(destination, SCHEMA_DEFINE);
	if (may_lack_ddl(destination, duties))
		align_run(destination, alignment.tables);
	load_tables(destination, relids, cut);
	return LOAD_DONE;
}

static LoadOutcome
take_cut_and_load(Destination *destination, const LoadDuties *duties, bool plans)
{
	bool is_resumed = is_under_way(destination, duties);
	int64 stamp = destination->subscription->articles_stamp;
	LoadOutcome outcome = LOAD_RETRY;
	bool began = catalog_begin();
	List *ancestors;

	progress_set_phase("waiting for transactions that write the tables", "");
	locks_await_writers(plans ? articles_tables(destination->subscription->articles)
							  : unloaded_tables(destination));
	ancestors = locks_freeze_schema(destination->subscription);

	/* The writers of a table that has been added meanwhile have not been waited for. */
	if (destination->subscription->articles_stamp <= stamp)
		outcome = load_at_cut(destination, duties, ancestors, is_resumed, plans);
	catalog_end(began);
	return outcome;
}

/*
 * Does all that comes before delivery, in the destination's memory context.  The subscriber must
 * have a position.  Unless the load is done, the destination is of no more use.
 */
LoadOutcome
initialize_load(Destination *destination, const LoadDuties *duties)
{
	bool plans = has_articles_to_plan(destination, duties);
	LoadOutcome outcome = LOAD_DONE;

	progress_begin("first copy");
	schema_run(destination, SCHEMA_DEFINE);
	if (plans || unloaded_tables(destination) != NIL)
	{
		task_require_process();
		outcome = take_cut_and_load(destination, duties, plans);
	}
	if (outcome == LOAD_GIVEN_UP)
		give_up(destination, duties);
	if (outcome != LOAD_DONE)
		return outcome;
	schema_run(destination, SCHEMA_INDEX);
	progress_set_phase("catching up", "");
	return LOAD_DONE;
}

/* Delivery must get past this before the tables agree. */
XLogRecPtr
initialize_last_cut(const Destination *destination)
{
	XLogRecPtr lsn = destination->schema_lsn;
	ListCell *cell;

	foreach(cell, destination->subscription->articles)
		lsn = Max(lsn, route_of(destination, cell)->cut.lsn);
	return lsn;
}

void
initialize_finish(Destination *destination)
{
	schema_forget_undo(destination);
	schema_run(destination, SCHEMA_FINISH);
	progress_end();
}
