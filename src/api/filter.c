/*
 * filter.c
 *	  SQL's access to row filters.
 */
#include "postgres.h"

#include "access/table.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"

#include "api/api.h"
#include "apply/filter.h"
#include "apply/source.h"
#include "catalog/publisher.h"
#include "catalog/role.h"
#include "sync/condition.h"

PG_FUNCTION_INFO_V1(replicate_parse_filter);
PG_FUNCTION_INFO_V1(replicate_filter_to_sql);
PG_FUNCTION_INFO_V1(replicate_check_parameters);

/* Returns the tree for a text, a table, a search path and the role that has written the text. */
Datum
replicate_parse_filter(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	PG_RETURN_TEXT_P(cstring_to_text(nodeToString(condition_parse_filter(
		PG_GETARG_STRING(0), PG_GETARG_OID(1), PG_GETARG_STRING(2), PG_GETARG_OID(3)))));
}

/*
 * Takes a tree, its table, an alias and a subscription's parameters.  Without the last two, the
 * text can be parsed again for any table with the same column names.
 */
Datum
replicate_filter_to_sql(PG_FUNCTION_ARGS)
{
	bool is_bound = !PG_ARGISNULL(2);
	int level;
	Node *filter;
	char *sql;

	api_require_internal_call();
	level = settings_push(value_settings);
	filter = is_bound ? filter_bind(PG_GETARG_STRING(0), PG_GETARG_STRING(3))
					  : stringToNode(PG_GETARG_STRING(0));
	sql = deparse_expression(
		filter, deparse_context_for(is_bound ? PG_GETARG_STRING(2) : "t", PG_GETARG_OID(1)),
		is_bound, false);
	AtEOXact_GUC(false, level);
	PG_RETURN_TEXT_P(cstring_to_text(sql));
}

static void
blame_parameters(void *table)
{
	if (ERRCODE_TO_CATEGORY(geterrcode()) == ERRCODE_DATA_EXCEPTION)
		errhint("Give the subscription parameters that suit the row filter of table \"%s\".",
				(char *) table);
}

/* Raises an error unless a subscription's parameters suit one version of a table's filter. */
Datum
replicate_check_parameters(PG_FUNCTION_ARGS)
{
	ErrorContextCallback blame = {error_context_stack, blame_parameters};
	ArticleOptions options;
	Relation relation;
	int level;

	api_require_internal_call();
	current_publisher = THIS_DATABASE;
	options = article_load_options(PG_GETARG_INT64(1));
	relation = table_open(PG_GETARG_OID(0), AccessShareLock);
	level = settings_push(value_settings);
	blame.arg = RelationGetRelationName(relation);
	error_context_stack = &blame;
	filter_create(&options, PG_GETARG_STRING(2), shape_of_relation(relation, NIL));
	error_context_stack = blame.previous;
	AtEOXact_GUC(false, level);
	table_close(relation, AccessShareLock);
	PG_RETURN_VOID();
}
