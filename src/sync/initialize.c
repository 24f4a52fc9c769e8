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
#include "sync/progress.h"
#include "sync/schema.h"

/* Bounds the locks that are held, and how long each table's are. */
#define TABLES_PER_CUT 500

static List *
unloaded_tables(const Destination *destination, bool only_unplanned)
{
	List *relids = NIL;
	ListCell *cell;

	foreach(cell, destination->subscription->articles)
	{
		const Route *route = destination_route(destination, ((Article *) lfirst(cell))->relid);

		if (!route->is_loaded && !(only_unplanned && route->is_planned))
			relids = lappend_oid(relids, route->relid);
	}
	return relids;
}

/* With the publications that the stream will name, it finds the target that is resolved here. */
static RowEncoder *
create_encoder(Relation relation)
{
	return row_create_encoder(relation, capture_publications_of(RelationGetRelid(relation)));
}

static void
check_existing_table(Destination *destination, const Article *article)
{
	Remote *remote = destination->remote;
	RemoteRows *state = remote_query(
		remote,
		"SELECT to_regclass($1) IS NOT NULL AS exists, quote_ident(current_user) AS role,"
		" (SELECT quote_ident(nspname) FROM pg_namespace WHERE nspname = (parse_ident($1))[1]"
		"  AND NOT has_schema_privilege(oid, 'CREATE')) AS closed_schema",
		PARAMETERS(article->target));
	Relation relation;

	if (!remote_boolean(state, 0, "exists"))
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
	copy_check_empty(
		remote, target_resolve(remote, article, shape_encode(create_encoder(relation)->shape)));
	table_close(relation, AccessShareLock);
}

/* Raises an error if the tables that the subscriber does not know of cannot go there. */
void
initialize_check(Destination *destination)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "check", ALLOCSET_DEFAULT_SIZES);
	List *relids = unloaded_tables(destination, true);
	MemoryContext caller = MemoryContextSwitchTo(context);
	ListCell *cell;

	foreach(cell, relids)
	{
		bool began = catalog_begin();

		check_existing_table(destination,
							 destination_route(destination, lfirst_oid(cell))->article);
		catalog_end(began);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

bool
initialize_is_needed(Destination *destination)
{
	return unloaded_tables(destination, false) != NIL || schema_has_steps(destination);
}

static void
load_table(Destination *destination, Route *route, Snapshot snapshot, const Cut *cut)
{
	Relation relation = try_table_open(route->relid, NoLock);
	RowEncoder *encoder;
	Target *target;

	/* Its article has been dropped with it. */
	if (relation == NULL)
		return;
	progress_set_phase("copying rows", route->article->target);
	encoder = create_encoder(relation);
	target = destination_target(destination, shape_encode(encoder->shape));
	destination_begin(destination);
	copy_table(destination, target, relation, encoder, snapshot);
	position_store_loaded(destination, route, cut);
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
		load_table(destination, destination_route(destination, lfirst_oid(cell)), snapshot, &cut);
		UnlockRelationOid(lfirst_oid(cell), AccessShareLock);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	PopActiveSnapshot();
	UnregisterSnapshot(snapshot);
	catalog_end(began);
}

static int64
estimate_rows(const List *relids)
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
initialize_load(Destination *destination)
{
	List *relids = unloaded_tables(destination, false);
	int ntables = list_length(destination->subscription->articles);

	progress_begin("first copy");
	progress_set_totals(ntables, estimate_rows(relids));
	progress_advance(ntables - list_length(relids), 0);
	schema_run(destination, SCHEMA_DEFINE);
	if (unloaded_tables(destination, true) != NIL || ntables == 0)
	{
		progress_set_phase("reading the schema", "");
		initialize_check(destination);
		schema_plan(destination);
		schema_run(destination, SCHEMA_DEFINE);
	}
	while (relids != NIL)
	{
		load_at_one_cut(destination, list_truncate(list_copy(relids), TABLES_PER_CUT));
		relids = list_copy_tail(relids, TABLES_PER_CUT);
	}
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
		lsn = Max(lsn, destination_route(destination, ((Article *) lfirst(cell))->relid)->cut.lsn);
	return lsn;
}

void
initialize_finish(Destination *destination)
{
	schema_run(destination, SCHEMA_FINISH);
	progress_end();
}
