/*
 * hooks.c
 *	  What ordinary sessions tell the workers, at commit and before drops.
 *
 * Administrative calls only change tables and leave a note here.  A call that is rolled back has
 * therefore started nothing.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_database.h"
#include "catalog/pg_extension.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/memutils.h"

#include "capture/call.h"
#include "capture/ddl.h"
#include "capture/marks.h"
#include "capture/roles.h"
#include "catalog/query.h"
#include "compat.h"
#include "worker/hooks.h"
#include "worker/upgrade.h"

/* All of these are reset when the transaction ends. */
static List *restarts = NIL;
static bool wakes_workers = false;
static List *stopped_databases = NIL;
static Oid database_being_dropped = InvalidOid;

static object_access_hook_type next_access_hook;
static ProcessUtility_hook_type next_utility_hook;

/*
 * Has the manager look at the configuration, and ends the given worker's process if there is one.
 * A restart that outlives its savepoint is harmless.
 */
void
hooks_restart_at_commit(WorkerKind kind, int32 subscription)
{
	MemoryContext caller;
	WorkerKey *key;

	if (registry == NULL)
		return;
	caller = MemoryContextSwitchTo(TopTransactionContext);
	key = palloc(sizeof(WorkerKey));
	*key = (WorkerKey){MyDatabaseId, kind, subscription};
	restarts = lappend(restarts, key);
	MemoryContextSwitchTo(caller);
}

bool
hooks_have_restarts(void)
{
	return restarts != NIL;
}

/* For changes that the workers would also find by themselves, only later. */
void
hooks_wake_workers_at_commit(void)
{
	wakes_workers = true;
}

/* Must not fail: the transaction is over. */
static void
request_manager(Oid database)
{
	if (!registry_request_manager(database))
		registry->needs_scan = true;
}

/*
 * after_commit() comes a moment after others can see the commit, and never if that has two phases.
 * So the stream carries the news too.
 */
static void
mark_news(void)
{
	if ((restarts != NIL || wakes_workers) && XLogLogicalInfoActive() &&
		replorigin_session_origin != DoNotReplicateId &&
		TransactionIdIsValid(GetTopTransactionIdIfAny()) && catalog_is_installed())
		marks_write(MARK_NEWS, 0);
}

/* The commit is visible by now, which the log reader may be waiting for. */
static void
after_commit(void)
{
	static XLogRecPtr last_commit = InvalidXLogRecPtr;
	ListCell *cell;

	foreach(cell, restarts)
	{
		WorkerKey key = *(WorkerKey *) lfirst(cell);

		registry_restart(key);
		if (key.kind == WORKER_AGENT)
			registry_restart((WorkerKey){key.database, WORKER_LOADER, key.subscription});
	}
	if (restarts != NIL)
		request_manager(MyDatabaseId);
	else if (wakes_workers)
		registry_wake(WORKER_MANAGER);
	/* A remote distributor must hear of it too. */
	if (restarts != NIL || wakes_workers)
		registry_wake(WORKER_CAPTURE);
	if (XactLastCommitEnd != last_commit && replorigin_session_origin != DoNotReplicateId &&
		OidIsValid(MyDatabaseId))
		registry_note_commit(XactLastCommitEnd, wakes_workers);
	last_commit = XactLastCommitEnd;
}

static void
on_transaction_event(XactEvent event, void *argument)
{
	if (event == XACT_EVENT_PRE_PREPARE && (restarts != NIL || stopped_databases != NIL))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot prepare a transaction that has administered replication"),
				errhint("Commit it in one phase."));
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		mark_news();
	if (event != XACT_EVENT_COMMIT && event != XACT_EVENT_ABORT && event != XACT_EVENT_PREPARE)
		return;

	if (event == XACT_EVENT_COMMIT)
		after_commit();
	else if (OidIsValid(database_being_dropped))
		request_manager(database_being_dropped);
	for (int i = 0; i < list_length(stopped_databases); i++)
		request_manager(list_nth_oid(stopped_databases, i));
	restarts = NIL;
	wakes_workers = false;
	stopped_databases = NIL;
	database_being_dropped = InvalidOid;
}

/* DROP DATABASE gets here after its permission check, and drops the idle slot by itself. */
static void
on_object_access(ObjectAccessType access, Oid class_id, Oid object, int sub_id, void *argument)
{
	if (next_access_hook)
		next_access_hook(access, class_id, object, sub_id, argument);
	if (access != OAT_DROP)
		return;
	if (sub_id == 0)
		ddl_note_drop(class_id, object);
	if (class_id == DatabaseRelationId && object != MyDatabaseId)
	{
		database_being_dropped = object;
		registry_stop_database(object);
	}
	else if (class_id == ExtensionRelationId && registry_has_workers(MyDatabaseId, WORKER_NONE))
		hooks_restart_at_commit(WORKER_MANAGER, 0);
}

static void
stop_until_end_of_transaction(Oid database)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);

	if (registry_has_workers(database, WORKER_NONE))
		stopped_databases = lappend_oid(stopped_databases, database);
	MemoryContextSwitchTo(caller);
	registry_stop_database(database);
}

static bool
drops_extension(const Node *statement)
{
	const DropStmt *drop = (const DropStmt *) statement;

	return IsA(statement, DropStmt) &&
		   (drop->removeType == OBJECT_EXTENSION || drop->removeType == OBJECT_SCHEMA) &&
		   list_member(drop->objects, makeString(EXTENSION_NAME));
}

static bool
updates_extension(const Node *statement)
{
	return IsA(statement, AlterExtensionStmt) &&
		   strcmp(((const AlterExtensionStmt *) statement)->extname, EXTENSION_NAME) == 0;
}

/* Returns the database that a statement needs to itself, if the user may use it so. */
static Oid
database_needed_alone(const Node *statement)
{
	const char *name = NULL;
	ListCell *cell;
	Oid database;

	if (IsA(statement, RenameStmt) && ((RenameStmt *) statement)->renameType == OBJECT_DATABASE)
		name = ((RenameStmt *) statement)->subname;
	else if (IsA(statement, AlterDatabaseStmt))
	{
		foreach(cell, ((AlterDatabaseStmt *) statement)->options)
			if (strcmp(lfirst_node(DefElem, cell)->defname, "tablespace") == 0)
				name = ((AlterDatabaseStmt *) statement)->dbname;
	}
	else if (IsA(statement, CreatedbStmt))
	{
		foreach(cell, ((CreatedbStmt *) statement)->options)
			if (strcmp(lfirst_node(DefElem, cell)->defname, "template") == 0 &&
				lfirst_node(DefElem, cell)->arg != NULL)
				name = defGetString(lfirst(cell));
	}
	database = name != NULL ? get_database_oid(name, true) : InvalidOid;
	return OidIsValid(database) && owns_database(database) ? database : InvalidOid;
}

/*
 * Workers would hold up some statements or deadlock with them.  After DROP EXTENSION, the next
 * manager removes the slot.
 */
static void
prepare_workers_for(const Node *statement)
{
	Oid database =
		drops_extension(statement) && superuser() ? MyDatabaseId : database_needed_alone(statement);

	if (updates_extension(statement) && superuser())
	{
		upgrade_close_gate();
		hooks_restart_at_commit(WORKER_MANAGER, 0);
		database = MyDatabaseId;
	}
	if (OidIsValid(database))
		stop_until_end_of_transaction(database);
}

static void
on_utility(PlannedStmt *plan, const char *query, bool read_only_tree, ProcessUtilityContext context,
		   ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *receiver,
		   QueryCompletion *completion)
{
	PlannedStmt *to_run = plan;
	volatile bool succeeded = false;
	RangeVar *unannounced = ddl_unannounced(plan->utilityStmt);
	char *dependents = roles_describe(plan->utilityStmt);
	DdlStatement *ddl;
	List *call_publications;

	prepare_workers_for(plan->utilityStmt);
	call_publications = IsA(plan->utilityStmt, CallStmt) ? call_begin(&to_run, parameters) : NIL;
	ddl = context != PROCESS_UTILITY_SUBCOMMAND ? ddl_begin(plan, query) : NULL;
	PG_TRY();
	{
		(next_utility_hook ? next_utility_hook : standard_ProcessUtility)(
			to_run, query, read_only_tree, context, parameters, environment, receiver, completion);
		succeeded = true;
	}
	PG_FINALLY();
	{
		if (ddl != NULL)
			ddl_end(ddl);
		if (call_publications != NIL)
			call_end(call_publications, succeeded);
	}
	PG_END_TRY();
	if (unannounced != NULL)
		ddl_announce(unannounced);
	if (dependents != NULL)
		roles_announce(plan->utilityStmt, dependents);
}

void
hooks_install(void)
{
	RegisterXactCallback(on_transaction_event, NULL);
	next_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = on_utility;
}
