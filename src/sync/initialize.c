/*
 * initialize.c
 *	  Brings the subscriber the tables that it does not have yet.
 *
 * The position comes first, then the schema, the rows and the indexes.  Each table commits together
 * with the cut that it was copied at, so a restart goes on with the next table, at a new cut.
 * Delivery then starts at the position and leaves out what each table's cut contains.  Once it is
 * past the last cut all tables agree, and foreign keys and the rest of the schema can follow.
 */
#include "postgres.h"

#include "access/table.h"
#include "storage/lmgr.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "apply/position.h"
#include "catalog/capture.h"
#include "sync/copy.h"
#include "sync/cut.h"
#include "sync/initialize.h"
#include "sync/mend.h"
#include "sync/progress.h"
#include "sync/schema.h"

/* Bounds the locks that are held, and how long each table's are. */
#define TABLES_PER_CUT 500

static Route *
route_of(const Destination *destination, const ListCell *article)
{
	return destination_route(destination, ((Article *) lfirst(article))->relid);
}

/* Those that the subscriber does not know of. */
List *
initialize_unplanned_articles(const Destination *destination)
{
	List *articles = NIL;
	ListCell *cell;

	foreach(cell, destination->subscription->articles)
		if (!route_of(destination, cell)->is_planned)
			articles = lappend(articles, lfirst(cell));
	return articles;
}

/* The agent plans new articles only if it has no others to deliver. */
static bool
has_articles_to_plan(const Destination *destination, bool is_loader)
{
	int unplanned = list_length(initialize_unplanned_articles(destination));

	return unplanned > 0 &&
		   (is_loader || unplanned == list_length(destination->subscription->articles));
}

static List *
unloaded_tables(const Destination *destination)
{
	List *relids = NIL;
	ListCell *cell;

	foreach(cell, destination->subscription->articles)
		if (route_of(destination, cell)->is_planned && !route_of(destination, cell)->is_loaded)
			relids = lappend_oid(relids, route_of(destination, cell)->relid);
	return relids;
}

/* With the publications that the stream will name, it finds the target that is resolved here. */
static RowEncoder *
create_encoder(Relation relation)
{
	return row_create_encoder(relation, capture_publications_of(RelationGetRelid(relation)));
}

/* Returns the target for a table as it is now. */
Target *
initialize_target(Destination *destination, Relation relation)
{
	return destination_target(destination, shape_encode(create_encoder(relation)->shape));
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
	Relation relation;
	Target *target;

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
	relation = try_table_open(article->relid, AccessShareLock);
	if (relation == NULL)
		return;
	target = target_resolve(remote, article, shape_encode(create_encoder(relation)->shape));
	if (!article->may_have_rows)
		copy_require_empty(remote, target);
	table_close(relation, AccessShareLock);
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
initialize_is_needed(Destination *destination, bool is_loader)
{
	return has_articles_to_plan(destination, is_loader) || unloaded_tables(destination) != NIL ||
		   schema_has_steps(destination);
}

typedef struct Load
{
	Destination *destination;
	Relation relation;
	Snapshot snapshot;
} Load;

/* Nothing is delivered to the table yet, so all batches can be written as of the one cut. */
static void
mend_to_cut(void *argument)
{
	Destination *destination = ((Load *) argument)->destination;
	Relation relation = ((Load *) argument)->relation;
	Snapshot snapshot = ((Load *) argument)->snapshot;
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
	initialize_target(destination->companion, relation);
	compare_begin_reading(destination->companion, RelationGetRelid(relation));
	mend.comparison = comparison =
		compare_begin(relation, (Views){snapshot, destination->companion}, "true");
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
load_table(Destination *destination, Route *route, Snapshot snapshot, Cut cut)
{
	Relation relation = try_table_open(route->relid, NoLock);
	const Article *article = route->article;
	Target *target;
	bool copies;

	/* Its article has been dropped with it. */
	if (relation == NULL)
		return;
	progress_set_phase("copying rows", article->target);
	target = initialize_target(destination, relation);
	copies = !article->is_trusted &&
			 (!article->may_have_rows || copy_is_empty(destination->remote, target));
	if (article->is_trusted)
		cut = trusted_cut(destination);
	else if (!copies)
		catalog_in_subtransaction(mend_to_cut, &(Load){destination, relation, snapshot}, false);
	destination_begin(destination);
	if (copies)
		copy_table(destination, target, relation, create_encoder(relation), snapshot);
	position_store_loaded(destination, route, &cut);
	destination_commit(destination);
	table_close(relation, NoLock);
	progress_advance(1, 0);
}

static void
load_at_one_cut(Destination *destination, const List *relids)
{
	MemoryContext caller = MemoryContextSwitchTo(destination->context);
	MemoryContext context = AllocSetContextCreate(caller, "table", ALLOCSET_DEFAULT_SIZES);
	bool began = catalog_begin();
	Snapshot snapshot;
	ListCell *cell;
	Cut cut;

	progress_set_phase("waiting for transactions that write the tables", "");
	cut_await_writers(relids);
	cut_lock_tables(relids);
	snapshot = cut_take(&cut);
	PushActiveSnapshot(snapshot);
	MemoryContextSwitchTo(context);
	foreach(cell, relids)
	{
		load_table(destination, destination_route(destination, lfirst_oid(cell)), snapshot, cut);
		UnlockRelationOid(lfirst_oid(cell), AccessShareLock);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	PopActiveSnapshot();
	UnregisterSnapshot(snapshot);
	catalog_end(began);
}

int64
initialize_estimate_rows(const List *relids)
{
	bool began = catalog_begin();
	double rows = 0;
	ListCell *cell;

	foreach(cell, relids)
	{
		HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(lfirst_oid(cell)));

		if (!HeapTupleIsValid(tuple))
			continue;
		rows += Max(((Form_pg_class) GETSTRUCT(tuple))->reltuples, 0);
		ReleaseSysCache(tuple);
	}
	catalog_end(began);
	return (int64) rows;
}

/* Does all that comes before delivery.  The subscriber must have a position. */
void
initialize_load(Destination *destination, bool is_loader)
{
	int ntables = list_length(destination->subscription->articles);
	List *relids;

	progress_begin("first copy");
	schema_run(destination, SCHEMA_DEFINE);
	if (has_articles_to_plan(destination, is_loader) || ntables == 0)
	{
		progress_set_phase("reading the schema", "");
		initialize_check(destination, initialize_unplanned_articles(destination));
		schema_plan(destination);
	}
	relids = unloaded_tables(destination);
	progress_set_totals(ntables, initialize_estimate_rows(relids));
	progress_advance(ntables - list_length(relids), 0);
	schema_run(destination, SCHEMA_DEFINE);
	while (relids != NIL)
	{
		load_at_one_cut(destination, list_truncate(list_copy(relids), TABLES_PER_CUT));
		relids = list_copy_tail(relids, TABLES_PER_CUT);
	}
	if (destination->companion != NULL)
		MemoryContextDelete(destination->companion->context);
	destination->companion = NULL;
	schema_run(destination, SCHEMA_INDEX);
	progress_set_phase("catching up", "");
}

/* Delivery must get past this before the tables agree. */
XLogRecPtr
initialize_last_cut(const Destination *destination)
{
	XLogRecPtr lsn = InvalidXLogRecPtr;
	ListCell *cell;

	foreach(cell, destination->subscription->articles)
		lsn = Max(lsn, route_of(destination, cell)->cut.lsn);
	return lsn;
}

void
initialize_finish(Destination *destination)
{
	schema_run(destination, SCHEMA_FINISH);
	progress_end();
}
