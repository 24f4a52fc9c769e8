/*
 * portal.c
 *	  Opens queries on users' tables.
 *
 * The planner simplifies a table's index expressions and statistics, which runs its owner's code
 * even for a query that calls none.  So a query is planned as that owner, who need not be able to
 * run it.  SPI would plan it again after any invalidation.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "tcop/pquery.h"
#include "tcop/tcopprot.h"
#include "utils/snapmgr.h"

#include "catalog/query.h"
#include "catalog/role.h"

/* Only a join filter reads tables of several owners, and it runs as one of them already. */
static Oid
planning_role(Query *query)
{
	List *owners = NIL;
	List *relids;
	List *other_objects;
	bool has_policies;
	ListCell *cell;

	extract_query_dependencies((Node *) query, &relids, &other_objects, &has_policies);
	foreach(cell, relids)
	{
		Oid owner = role_owning(lfirst_oid(cell));

		if (!superuser_arg(owner))
			owners = list_append_unique_oid(owners, owner);
	}
	return list_length(owners) == 1 ? linitial_oid(owners) : GetUserId();
}

static PlannedStmt *
plan_query(const char *sql, int options)
{
	RawStmt *statement = linitial_node(RawStmt, pg_parse_query(sql));
	Query *query =
		linitial_node(Query, pg_analyze_and_rewrite_fixedparams(statement, sql, NULL, 0, NULL));
	SavedRole saved = role_assume(planning_role(query));
	PlannedStmt *plan = pg_plan_query(query, sql, options, NULL);

	role_restore(saved);
	return plan;
}

/* Takes one SELECT, in a transaction.  Without a name, the portal gets one. */
Portal
catalog_open_named_cursor(const char *name, const char *sql, Snapshot snapshot, int options)
{
	Portal portal = name != NULL ? CreatePortal(name, false, false) : CreateNewPortal();
	MemoryContext caller = MemoryContextSwitchTo(portal->portalContext);
	char *source = pstrdup(sql);

	PushActiveSnapshot(snapshot);
	portal->cursorOptions = CURSOR_OPT_NO_SCROLL | options;
	PortalDefineQuery(portal, NULL, source, CMDTAG_SELECT,
					  list_make1(plan_query(source, portal->cursorOptions)), NULL);
	MemoryContextSwitchTo(caller);
	PortalStart(portal, NULL, 0, GetActiveSnapshot());
	PopActiveSnapshot();
	return portal;
}
