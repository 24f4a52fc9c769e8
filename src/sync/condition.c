/*
 * condition.c
 *	  A user's condition on the rows of a table, made safe to run on both sides.
 *
 * The text is parsed as one expression, with the caller's rights and settings.  What does not
 * depend on the row, such as now(), is evaluated once.  Only the deparsed result goes into
 * statements.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "nodes/pathnodes.h"
#include "optimizer/optimizer.h"
#include "parser/parse_clause.h"
#include "parser/parse_coerce.h"
#include "parser/parse_collate.h"
#include "parser/parse_relation.h"
#include "parser/parser.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"
#include "utils/syscache.h"

#include "apply/filter.h"
#include "catalog/role.h"
#include "publisher/link.h"
#include "sync/condition.h"

pg_noreturn static void
refuse(const char *why)
{
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("invalid condition: %s", why),
			errhint("Write one expression on the table's columns, such as \"id < 1000\"."));
}

/* Errors of the parser point into the condition, not into the statement that passed it. */
static void
describe_place(void *table)
{
	errposition(0);
	errhint("Write one expression on the columns of table \"%s\".", (char *) table);
	errcontext("condition on table \"%s\"", (char *) table);
}

/* This parser mode takes all that can follow SELECT. */
static Node *
parse_expression(const char *condition)
{
	List *statements = raw_parser(condition, RAW_PARSE_PLPGSQL_EXPR);
	SelectStmt *select = castNode(SelectStmt, linitial_node(RawStmt, statements)->stmt);
	SelectStmt *bare = makeNode(SelectStmt);

	bare->targetList = select->targetList;
	if (!equal(select, bare) || list_length(select->targetList) != 1 ||
		linitial_node(ResTarget, select->targetList)->name != NULL)
		refuse("it is not a single expression");
	return linitial_node(ResTarget, select->targetList)->val;
}

static bool
is_untrusted_function(Oid function, void *context)
{
	HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	Form_pg_proc form;
	bool has_time;
	bool is_trusted;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for function %u", function);
	form = (Form_pg_proc) GETSTRUCT(tuple);

	/* Of built-in stable functions, those on dates and times depend only on the time zone. */
	has_time = TypeCategory(form->prorettype) == TYPCATEGORY_DATETIME ||
			   (form->pronargs > 0 &&
				TypeCategory(form->proargtypes.values[form->pronargs - 1]) == TYPCATEGORY_DATETIME);
	is_trusted = superuser_arg(form->proowner) && (form->provolatile == PROVOLATILE_IMMUTABLE ||
												   (has_time && function < FirstNormalObjectId));
	ReleaseSysCache(tuple);
	return !is_trusted;
}

static bool
check_node(Node *node, void *context)
{
	if (node == NULL)
		return false;
	if (IsA(node, SubLink))
		refuse("it has a subquery");
	if (IsA(node, Var) && ((Var *) node)->varattno <= 0)
		refuse("it uses a system column or the whole row");
	return expression_tree_walker(node, check_node, context);
}

/* Reading a literal of a domain, or of a type built on one, runs its checks. */
static bool
may_have_checks(Oid type)
{
	Oid element = get_element_type(type);
	char kind = get_typtype(OidIsValid(element) ? element : type);

	return type >= FirstNormalObjectId && kind != TYPTYPE_BASE && kind != TYPTYPE_ENUM;
}

/* What is left runs with the apply role's rights on the subscriber. */
static bool
has_untrusted_code(Node *node, void *context)
{
	if (node == NULL)
		return false;
	return IsA(node, CoerceToDomain) ||
		   (IsA(node, Const) && may_have_checks(((Const *) node)->consttype)) ||
		   IsA(node, CoerceViaIO) || check_functions_in_node(node, is_untrusted_function, NULL) ||
		   expression_tree_walker(node, has_untrusted_code, context);
}

static Node *
analyze(const char *condition, Relation relation)
{
	ParseState *state = make_parsestate(NULL);
	Node *expression;

	addNSItemToQuery(
		state, addRangeTableEntryForRelation(state, relation, AccessShareLock, NULL, false, false),
		false, true, true);
	expression =
		transformWhereClause(state, parse_expression(condition), EXPR_KIND_WHERE, "condition");
	assign_expr_collations(state, expression);
	check_node(expression, NULL);
	if (contain_volatile_functions(expression))
		refuse("it calls a volatile function, which may have side effects");
	return expression;
}

/* A filter must give the same answer whenever, and under whichever settings, it is asked. */
static Node *
check_filter(Node *filter, Relation relation)
{
	Node *blanked = filter_without_parameters(filter);
	ListCell *cell;

	if (contain_mutable_functions((Node *) expression_planner((Expr *) blanked)))
		refuse("a row filter must be immutable, but it depends on the time or on settings");
	foreach(cell, pull_var_clause(filter, 0))
		if (shape_find_column(shape_of_relation(relation, NIL), lfirst_node(Var, cell)->varattno) <
			0)
			refuse("it uses a virtual column");
	return blanked;
}

/* Filters are kept as they are written; of other conditions, what is constant is evaluated. */
static Node *
parse(const char *condition, Oid relid, const char *search_path, Oid role, bool is_filter)
{
	Relation relation = table_open(relid, AccessShareLock);
	ErrorContextCallback place = {error_context_stack, describe_place, get_rel_name(relid)};
	SavedRole saved = role_assume_reader(role, (Setting[]){{"search_path", search_path}, {NULL}});
	PlannerInfo planner = {.type = T_PlannerInfo, .glob = makeNode(PlannerGlobal)};
	Node *expression;
	Node *runnable;

	error_context_stack = &place;
	expression = analyze(condition, relation);
	runnable = is_filter ? check_filter(expression, relation)
						 : estimate_expression_value(&planner, expression);
	error_context_stack = place.previous;
	if (!superuser() && (!is_filter || !has_privs_of_role(role, relation->rd_rel->relowner)) &&
		has_untrusted_code(runnable, NULL))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied for a function or cast in the condition"),
				errhint("Use built-in operators and immutable functions, or ask a superuser."));
	role_restore(saved);
	table_close(relation, AccessShareLock);
	return is_filter ? expression : runnable;
}

/* The result runs as the table's owner, so role may bring only code that it could run as that. */
Node *
condition_parse_filter(const char *filter, Oid relid, const char *search_path, Oid role)
{
	return parse(filter, relid, search_path, role, true);
}

void
condition_serve(Bytes *request, StringInfo reply)
{
	Oid relid = bytes_take32(request);
	char *text = bytes_take_string(request);
	Node *condition = parse(text, relid, bytes_take_string(request), GetOuterUserId(), false);
	int level = settings_push(value_settings);

	bytes_put8(reply, contain_mutable_functions(condition));
	bytes_put_string(reply,
					 deparse_expression(condition, deparse_context_for("t", relid), true, false));
	AtEOXact_GUC(false, level);
}

/* Returns SQL on "t".  search_path is the caller's, in the form of the setting. */
char *
condition_to_sql(const char *condition, Oid relid, const char *search_path, bool *is_mutable)
{
	StringInfo request = makeStringInfo();
	Bytes reply;

	bytes_put32(request, relid);
	bytes_put_string(request, condition);
	bytes_put_string(request, search_path);
	reply = publisher_call(SERVICE(condition_serve), request);
	*is_mutable = bytes_take8(&reply);
	return bytes_take_string(&reply);
}
