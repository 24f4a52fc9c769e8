/*
 * hiding.c
 *	  Keeps the extension's tables out of built-in logical replication.
 *
 * A publication FOR ALL TABLES takes every permanent table, and pgoutput cannot be told to leave
 *one out.  Its subscribers would get our queue and connection strings, or stop for want of the
 *tables. Three things prevent that:
 *
 * - replicate.hide_tables() sets pg_class.relrewrite, as a rewrite does for its transient table.
 *   The server uses that column only to withhold changes from the plugins that do not ask for them.
 * - A subscriber lists the published tables by a query in a walsender, where we filter those out.
 * - TRUNCATE would be decoded in spite of the first, so replicate.truncate_segment() is used.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/planner.h"
#include "replication/walsender.h"
#include "utils/fmgroids.h"

#include "catalog/hiding.h"

static planner_hook_type next_planner_hook;

static bool
lists_published_tables(Node *node, void *context)
{
	if (node == NULL)
		return false;
	if (IsA(node, Query))
		return query_tree_walker((Query *) node, lists_published_tables, context, 0);
	if (IsA(node, FuncExpr) && ((FuncExpr *) node)->funcid == F_PG_GET_PUBLICATION_TABLES)
		return true;
	return expression_tree_walker(node, lists_published_tables, context);
}

/* relrewrite = 0, for the pg_class at that place of a range table */
static FuncExpr *
make_visibility_test(int place)
{
	Var *column = makeVar(place, Anum_pg_class_relrewrite, OIDOID, -1, InvalidOid, 0);
	Const *zero =
		makeConst(OIDOID, -1, InvalidOid, sizeof(Oid), ObjectIdGetDatum(InvalidOid), false, true);

	return makeFuncExpr(F_OIDEQ, BOOLOID, list_make2(column, zero), InvalidOid, InvalidOid,
						COERCE_EXPLICIT_CALL);
}

/* The names come from a join to pg_class, which is restricted as if by row security. */
static void
leave_out_hidden_tables(Query *query)
{
	ListCell *cell;

	foreach(cell, query->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_SUBQUERY)
			leave_out_hidden_tables(entry->subquery);
		else if (entry->rtekind == RTE_RELATION && entry->relid == RelationRelationId)
			entry->securityQuals = lappend(entry->securityQuals,
										   make_visibility_test(foreach_current_index(cell) + 1));
	}
}

static PlannedStmt *
on_planning(Query *query, const char *text, int options, ParamListInfo parameters)
{
	if (am_db_walsender && lists_published_tables((Node *) query, NULL))
		leave_out_hidden_tables(query);
	return (next_planner_hook ? next_planner_hook : standard_planner)(query, text, options,
																	  parameters);
}

void
hiding_install(void)
{
	next_planner_hook = planner_hook;
	planner_hook = on_planning;
}
