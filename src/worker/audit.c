/*
 * audit.c
 *	  Lets a session compare and mend a subscriber beside its agent.
 *
 * For each table, the session takes a cut, waits until the subscriber is past it, and reads the
 * subscriber's position in the same snapshot as its rows.  It then extends its own snapshot to that
 * position.  The two show the same transactions, so lag cannot look like drift, and the agent is
 * never told of any of it.  To write, the session locks the position row, which holds delivery.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "apply/backup.h"
#include "apply/conflict.h"
#include "apply/exchange.h"
#include "apply/inventory.h"
#include "apply/join.h"
#include "apply/lineage.h"
#include "apply/owner.h"
#include "apply/position.h"
#include "apply/sequences.h"
#include "apply/share.h"
#include "catalog/publisher.h"
#include "catalog/role.h"
#include "publisher/link.h"
#include "publisher/wal.h"
#include "queue/reader.h"
#include "sync/condition.h"
#include "sync/cut.h"
#include "sync/initialize.h"
#include "sync/locks.h"
#include "sync/refresh.h"
#include "worker/audit.h"
#include "worker/await.h"
#include "worker/establish.h"
#include "worker/hooks.h"
#include "worker/lockstep.h"

static XLogRecPtr
queue_head(void)
{
	QueueRow head;

	return queue_read_head(&head) ? head.last.lsn : InvalidXLogRecPtr;
}

/* Returns false if the subscription is paused or stopped; the queue then has all up to lsn. */
static bool
catch_up(Audit *audit, XLogRecPtr lsn, Oid locked_table)
{
	QueueExtent extent = {0};

	if (audit->subscription->is_snapshot ||
		await_delivery(audit->subscription->id, lsn, locked_table))
		return true;
	if (audit->applier == NULL)
		return false;
	extent.head = queue_head();
	while (audit->subscription->has_joins ? !lockstep_deliver(audit->applier, &extent)
										  : applier_step(audit->applier, &extent))
		CHECK_FOR_INTERRUPTS();
	return audit->applier->reader.held_until == 0;
}

static void
read_position(const Audit *audit, Destination *destination, bool locks)
{
	if (!position_load(destination, locks) && !audit->subscription->is_rewound)
		ereport(ERROR, errcode(ERRCODE_HISTORY_LOST),
				errmsg("the subscriber has no record of this subscription"),
				errhint("Run: SELECT replicate.reinitialize(%s);",
						quote_literal_cstr(audit->subscription->name)));
}

static void
require_in_queue(const Audit *audit, const Position *position)
{
	if (queue_check_position(position) != POSITION_IN_QUEUE)
		ereport(
			ERROR, errcode(ERRCODE_HISTORY_LOST),
			errmsg("the subscriber's position is not in the distribution queue"),
			errhint(
				"To have that mended or explained, run: SELECT replicate.resume_subscription(%s);",
				quote_literal_cstr(audit->subscription->name)));
}

/* No snapshot can be moved back to a subscriber that is behind it. */
static void
require_nothing_pending(const Audit *audit, const Cut *cut, Oid relid, const Position *position)
{
	char *name = quote_literal_cstr(audit->subscription->name);

	require_in_queue(audit, position);
	if (cut_is_ahead(cut, audit->subscription, relid, position->lsn))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot compare table \"%s\", which has changes pending",
				   source_table_name(relid)),
			errdetail("Subscription \"%s\" is paused or stopped, or has an apply_delay.",
					  audit->subscription->name),
			errhint(
				"Run SELECT replicate.resume_subscription(%s); or set apply_delay to 0 first. After a conflict, run SELECT * FROM replicate.resync(%s);",
				name, name));
}

/* While an agent runs, that lasts only for a round trip. */
static bool
has_part_of_batch(const Audit *audit, Destination *destination, bool is_delivered)
{
	if (destination == audit->writer)
		share_fence(destination);
	if (XLogRecPtrIsInvalid(share_find_end(destination)))
		return false;
	if (!is_delivered)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("subscription \"%s\" has halted between the commits of its streams",
					   audit->subscription->name),
				errhint("Run SELECT replicate.resume_subscription(%s); first.",
						quote_literal_cstr(audit->subscription->name)));
	return true;
}

/* Begins a transaction there, and returns a cut that should show the same rows. */
static Cut
align(Audit *audit, Destination *destination, Oid relid)
{
	bool holds = destination == audit->writer;

	for (;;)
	{
		XLogRecPtr head = queue_head();
		Cut cut = cut_take();
		bool is_delivered = catch_up(audit, cut.lsn, relid);

		if (holds && audit->is_unaligned)
			backup_await_cut(audit->subscription, cut.lsn);
		if (holds)
			remote_run(destination->remote, "BEGIN");
		else
			compare_begin_reading(destination, destination_route(destination, relid)->target);
		read_position(audit, destination, holds);
		if (audit->is_unaligned)
			return cut;

		if (!is_delivered || destination->position.lsn < head)
			require_nothing_pending(audit, &cut, relid, &destination->position);
		if (!has_part_of_batch(audit, destination, is_delivered) &&
			cut_extend(&cut, head, destination->position.lsn))
			return cut;
		destination_roll_back(destination, NULL);
		destination_finish_or_raise(destination);
	}
}

/* Serves as Mend.hold. */
Cut
audit_hold_delivery(void *argument, Oid relid)
{
	Audit *audit = argument;
	MemoryContext caller = MemoryContextSwitchTo(audit->writer->context);

	audit->mended = list_append_unique_oid(audit->mended, relid);
	MemoryContextSwitchTo(caller);
	return align(audit, audit->writer, relid);
}

typedef struct TableAudit
{
	Audit *audit;
	Oid relid;
	char *condition;
	AuditVisitor visit;
	void *argument;
} TableAudit;

static Target *
require_target(const Audit *audit, Oid relid)
{
	Target *target =
		destination_route(audit->reader, relid) ? initialize_target(audit->reader, relid) : NULL;

	if (target == NULL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("table \"%s\" is no longer published", source_table_name(relid)),
				errhint("Try again."));
	return target;
}

static void
name_table(void *name)
{
	errcontext("comparing table \"%s\"", (char *) name);
}

static void
audit_table(void *argument)
{
	const TableAudit *table = argument;
	Audit *audit = table->audit;
	ErrorContextCallback place = {error_context_stack, name_table, source_table_name(table->relid)};
	Views views = {.destination = audit->reader};

	error_context_stack = &place;
	/* DDL that came before our lock must be there, and the parents of a join filter must stay. */
	locks_take(lappend_oid(audit->subscription->has_joins ? join_tables(audit->subscription) : NIL,
						   table->relid));
	catch_up(audit, publisher_lsn(), table->relid);
	destination_forget_targets(audit->reader, destination_route(audit->reader, table->relid));
	require_target(audit, table->relid);
	views.cut = align(audit, audit->reader, table->relid);
	table->visit(audit,
				 compare_begin(table->relid, views, table->condition ? table->condition : "true"),
				 table->argument);
	compare_end_reading(audit->reader);
	error_context_stack = place.previous;
	progress_advance(1, 0);
}

/* Conflicts in the chosen tables are repaired, whatever on_conflict says. */
static void
take_over_delivery(Audit *audit)
{
	ListCell *cell;

	position_claim(audit->writer);
	read_position(audit, audit->writer, false);
	require_in_queue(audit, &audit->writer->position);
	lineage_recall_skips(audit->writer);
	establish_history(audit->writer);
	inventory_load_routes(audit->writer);
	foreach(cell, audit->request.relids)
		destination_route(audit->writer, lfirst_oid(cell))->repairs_conflicts = true;
	audit->writer->takes_ddl = true;
	sequences_attach(audit->writer);
	audit->applier = applier_create(audit->writer);
}

static Destination *
connect_to_subscriber(const Audit *audit, const char *time_zone)
{
	Destination *destination = destination_connect(audit->subscription);

	exchange_require_comparable(destination);
	if (time_zone != NULL)
		remote_query(destination->remote, "SELECT set_config('TimeZone', $1, false)",
					 PARAMETERS(time_zone));
	return destination;
}

/* Finds all that is wrong with a table before anything is changed. */
static void
check_table(const Audit *audit, Oid relid, const char *condition)
{
	Target *target = require_target(audit, relid);

	if (condition != NULL)
		owner_query(audit->reader, target,
					psprintf("SELECT FROM %s t WHERE %s LIMIT 0", target->relation, condition));
}

/* Its own changes would look like drift, and the workers cannot see what it has configured. */
void
audit_serve_check(Bytes *tables, StringInfo reply)
{
	bool has_written = hooks_have_restarts();

	while (tables->size > 0)
	{
		LOCKTAG tag;

		SET_LOCKTAG_RELATION(tag, MyDatabaseId, bytes_take32(tables));
		has_written |= LockHeldByMe(&tag, RowExclusiveLock, true);
	}
	if (has_written)
		ereport(
			ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
			errmsg(
				"cannot compare tables in a transaction that has written them or changed replication"),
			errhint("Commit first."));
}

/* On a distributor, the transaction has a part in each database. */
static void
require_clean_transaction(const List *relids)
{
	StringInfo tables = makeStringInfo();
	ListCell *cell;

	foreach(cell, relids)
		bytes_put32(tables, lfirst_oid(cell));
	if (publisher_is_remote())
		audit_serve_check(&(Bytes){0}, NULL);
	if (!publisher_is_remote() || publisher_has_joined())
		publisher_call(SERVICE(audit_serve_check), tables);
}

static Subscription *
load_subscription(int32 id)
{
	Subscription *subscription = subscription_load(id);

	if (subscription == NULL)
		elog(ERROR, "subscription %d does not exist", id);
	return subscription;
}

/* What a rewound publisher has lost is overwritten only for a person who has seen it stop. */
static bool
accepts_rewind(const Audit *audit)
{
	if (!audit->subscription->is_rewound)
		return false;
	if (my_worker != NULL || (audit->request.writes && !audit->request.delivers))
		ereport(ERROR, errcode(ERRCODE_PUBLISHER_REWOUND),
				errmsg("subscription \"%s\" has transactions that this publisher does not",
					   audit->subscription->name),
				errhint("replicate.status has the commands that keep or discard them."));
	return true;
}

/* The queue cannot bring such a subscriber to a cut, so resync() has it start over afterwards. */
static bool
has_stopped_at_damage(const Audit *audit)
{
	return audit->request.delivers &&
		   catalog_query(
			   "SELECT FROM replicate.subscription_state WHERE id = $1::int AND error_code = 'XX001'"
			   " AND id NOT IN (SELECT id FROM replicate.subscriptions_among_equals)",
			   PARAMETERS(integer_to_text(audit->subscription->id)))
				   ->count > 0;
}

static void
audit_tables(Audit *audit, AuditVisitor visit, void *argument)
{
	const AuditRequest *request = &audit->request;
	MemoryContext table_context =
		AllocSetContextCreate(CurrentMemoryContext, "table", ALLOCSET_DEFAULT_SIZES);
	char *time_zone = NULL;
	List *conditions = NIL;
	ListCell *cell;
	int level;

	foreach(cell, request->relids)
	{
		bool is_mutable = false;

		conditions = lappend(
			conditions, request->condition ? condition_to_sql(request->condition, lfirst_oid(cell),
															  request->search_path, &is_mutable)
										   : NULL);

		/* What a day is, in "at::date", is for the caller to say. */
		if (is_mutable)
			time_zone = pstrdup(GetConfigOption("TimeZone", false, false));
	}
	level = settings_push(value_settings);
	settings_push(
		(Setting[]){{"row_security", "off"}, {time_zone ? "TimeZone" : NULL, time_zone}, {NULL}});

	/* The first copy, or a backlog, is not waited for under any lock. */
	if (!audit->subscription->is_snapshot)
		await_delivery(request->subscription, publisher_lsn(), InvalidOid);
	else if (!audit->subscription->is_rewound)
		await_refresh(request->subscription, 0, DT_NOEND);
	audit->subscription = load_subscription(request->subscription);
	audit->is_unaligned =
		audit->subscription->is_snapshot || accepts_rewind(audit) || has_stopped_at_damage(audit);
	audit->reader = connect_to_subscriber(audit, time_zone);
	audit->writer = request->writes ? connect_to_subscriber(audit, time_zone) : NULL;
	if (request->delivers && !audit->is_unaligned)
	{
		take_over_delivery(audit);
		catch_up(audit, publisher_lsn(), InvalidOid);
	}
	foreach(cell, request->relids)
		check_table(audit, lfirst_oid(cell), list_nth(conditions, foreach_current_index(cell)));

	MemoryContextSwitchTo(table_context);
	foreach(cell, request->relids)
	{
		TableAudit table = {audit, lfirst_oid(cell),
							list_nth(conditions, foreach_current_index(cell)), visit, argument};

		/*
		 * Queries keep their locks, which would hold up DDL on this table until the last is done.
		 */
		if (visit != NULL)
			catalog_in_subtransaction(audit_table, &table, request->writes_here);
		MemoryContextReset(table_context);
	}
	if (audit->writer != NULL)
	{
		foreach(cell, audit->mended)
			lineage_note_mend(audit->writer, lfirst_oid(cell));
		position_make_durable(audit->writer);
		if (audit->subscription->is_snapshot)
			conflict_fetch_all(audit->writer->remote, audit->subscription->token,
							   audit->subscription->name);
		else if (audit->writer->has_conflicts)
			await_conflicts(request->subscription);
	}
	AtEOXact_GUC(false, level);
}

/* Does an agent's work for a snapshot publication in this session. */
void
audit_refresh(int32 subscription)
{
	PreventCommandDuringRecovery("synchronize()");
	registry_require();
	require_clean_transaction(articles_tables(load_subscription(subscription)->articles));
	registry_begin_session(subscription);
	PG_ENSURE_ERROR_CLEANUP(registry_end_session, (Datum) 0);
	{
		refresh_subscriber(subscription, false);
	}
	PG_END_ENSURE_ERROR_CLEANUP(registry_end_session, (Datum) 0);
	registry_end_session(0, (Datum) 0);
}

/*
 * Calls visit with a comparison of each table, in which nothing has been compared yet.
 * Without a visitor, only checks that it could.
 */
void
audit_run(AuditRequest request, AuditVisitor visit, void *argument)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "audit", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Audit audit = {request};

	PreventCommandDuringRecovery("a comparison");
	registry_require();
	audit.subscription = load_subscription(request.subscription);
	require_clean_transaction(request.relids);
	registry_begin_session(request.subscription);
	PG_ENSURE_ERROR_CLEANUP(registry_end_session, (Datum) 0);
	{
		progress_begin(request.operation);

		/* A subscription that has a schedule now needs its agent. */
		registry_wake(WORKER_MANAGER);
		progress_set_totals(list_length(request.relids), initialize_estimate_rows(request.relids));
		audit_tables(&audit, visit, argument);
	}
	PG_END_ENSURE_ERROR_CLEANUP(registry_end_session, (Datum) 0);
	registry_end_session(0, (Datum) 0);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}
