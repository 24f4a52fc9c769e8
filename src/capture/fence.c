/*
 * fence.c
 *	  Refuses writes to the tables of a publication that another server publishes.
 *
 * A fence is a row of replicate.fences, so it survives a crash and no subscriber hears of it.  A
 * statement is checked once it has locked its tables.  Whoever commits a fence therefore has to
 * wait only for those who hold such a lock then: any later one brings the news with it.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_authid.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "storage/bufmgr.h"
#include "tcop/utility.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "capture/fence.h"
#include "catalog/query.h"
#include "catalog/role.h"
#include "compat.h"

/* The fenced tables, or NULL if there are none.  Any change to any relation outdates this. */
static Rows *fenced = NULL;
static MemoryContext fenced_context = NULL;
static uint64 invalidations = 1;
static uint64 loaded_after = 0;

static ExecutorStart_hook_type next_start_hook;
static ProcessUtility_hook_type next_utility_hook;
static object_access_hook_type next_access_hook;

static void
note_invalidation(Datum argument, Oid relid)
{
	invalidations++;
}

/* Spares the query to databases that have never had a fence. */
static bool
may_have_fences(void)
{
	Oid relid = catalog_relid("fences");
	Relation relation = OidIsValid(relid) ? try_relation_open(relid, AccessShareLock) : NULL;
	bool may_have;

	if (relation == NULL)
		return false;
	may_have = catalog_is_installed() && RelationGetNumberOfBlocks(relation) > 0;
	relation_close(relation, AccessShareLock);
	return may_have;
}

static void
load_fenced_tables(void)
{
	uint64 seen = invalidations;
	MemoryContext caller;
	SavedRole saved;

	if (loaded_after == seen)
		return;
	fenced = NULL;
	if (may_have_fences())
	{
		if (fenced_context == NULL)
			fenced_context =
				AllocSetContextCreate(TopMemoryContext, "fences", ALLOCSET_SMALL_SIZES);
		MemoryContextReset(fenced_context);
		caller = MemoryContextSwitchTo(fenced_context);
		saved = role_assume(BOOTSTRAP_SUPERUSERID);
		fenced = catalog_query("SELECT * FROM replicate.fenced_tables()", NO_PARAMETERS);
		role_restore(saved);
		MemoryContextSwitchTo(caller);
	}
	loaded_after = seen;
}

/* An agent's session leaves the replica role for part of a transaction, to make a call. */
static bool
is_replicating(void)
{
	static TimestampTz replica_transaction = 0;

	if (SessionReplicationRole == SESSION_REPLICATION_ROLE_REPLICA)
		replica_transaction = GetCurrentTransactionStartTimestamp();
	return replica_transaction == GetCurrentTransactionStartTimestamp() ||
		   replorigin_session_origin == DoNotReplicateId;
}

/* Returns the row of the fenced tables that has this value in a column, or -1. */
static int
find_fence(const char *column, int64 value)
{
	if (is_replicating() || IsBinaryUpgrade)
		return -1;
	load_fenced_tables();
	for (int row = 0; fenced != NULL && row < fenced->count; row++)
		if (rows_integer(fenced, row, column) == value)
			return row;
	return -1;
}

pg_noreturn static void
refuse(int row, const char *what)
{
	ereport(ERROR, errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION), errmsg("cannot %s here", what),
			errdetail_internal("%s", rows_text(fenced, row, "detail")),
			errhint("%s", rows_text(fenced, row, "hint")));
}

static void
check_table(Oid relid)
{
	int row = OidIsValid(relid) ? find_fence("relid", relid) : -1;

	if (row >= 0)
		refuse(row, psprintf("write to table \"%s\"", get_rel_name(relid)));
}

/* The caller holds the DDL gate, and is about to record DDL for the publication. */
void
fence_check_ddl(int32 publication)
{
	int row;

	AcceptInvalidationMessages();
	row = find_fence("publication", publication);
	if (row >= 0)
		refuse(row, "change the published schema");
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	const PlannedStmt *plan = query->plannedstmt;
	ListCell *cell;

	if (!(flags & EXEC_FLAG_EXPLAIN_ONLY) &&
		(plan->commandType != CMD_SELECT || plan->hasModifyingCTE))
		foreach(cell, plan->rtable)
			if (lfirst_node(RangeTblEntry, cell)->rellockmode == RowExclusiveLock)
				check_table(lfirst_node(RangeTblEntry, cell)->relid);
	(next_start_hook ? next_start_hook : standard_ExecutorStart)(query, flags);
}

static void
on_utility(PlannedStmt *plan, const char *query, bool read_only_tree, ProcessUtilityContext context,
		   ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *receiver,
		   QueryCompletion *completion)
{
	const CopyStmt *copy = (const CopyStmt *) plan->utilityStmt;

	if (!is_replicating() && IsA(copy, CopyStmt) && copy->is_from)
		check_table(RangeVarGetRelid(copy->relation, RowExclusiveLock, true));
	(next_utility_hook ? next_utility_hook : standard_ProcessUtility)(
		plan, query, read_only_tree, context, parameters, environment, receiver, completion);
}

static void
on_object_access(ObjectAccessType access, Oid class_id, Oid object, int sub_id, void *argument)
{
	if (next_access_hook)
		next_access_hook(access, class_id, object, sub_id, argument);
	if (access == OAT_TRUNCATE)
		check_table(object);
}

void
fence_install(void)
{
	CacheRegisterRelcacheCallback(note_invalidation, (Datum) 0);
	next_start_hook = ExecutorStart_hook;
	ExecutorStart_hook = on_executor_start;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = on_utility;
	next_access_hook = object_access_hook;
	object_access_hook = on_object_access;
}
