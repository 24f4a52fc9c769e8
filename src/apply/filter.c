/*
 * filter.c
 *	  Evaluates a row filter.
 *
 * A filter is stored as an analyzed expression, which renames leave alone.  It is immutable once a
 * subscription's parameters are put in, so the first copy, the stream and comparisons agree.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "nodes/pathnodes.h"
#include "optimizer/optimizer.h"
#include "parser/parse_func.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "apply/filter.h"
#include "catalog/query.h"
#include "catalog/role.h"

/* A column that the filter reads. */
typedef struct FilterInput
{
	int column; /* in the shape */
	AttrNumber attnum;
	Oid binary_type;
	Oid base_type;
} FilterInput;

struct Filter
{
	Verdicts *verdicts; /* in place of the rest, if only a remote publisher can evaluate it */
	ExprState *condition;
	ExprContext *context;
	TupleTableSlot *slot;
	int ninputs;
	FilterInput *inputs; /* in the order of the shape */
	Oid role;			 /* invalid if the filter reaches only built-in code */
};

static bool
is_parameter(const Node *node)
{
	Oid argument = TEXTOID;

	return IsA(node, FuncExpr) &&
		   ((const FuncExpr *) node)->funcid ==
			   LookupFuncName(list_make2(makeString(EXTENSION_NAME), makeString("parameter")), 1,
							  &argument, false);
}

static char *
name_of_parameter(const Node *node)
{
	const Node *name = linitial(((const FuncExpr *) node)->args);

	if (!IsA(name, Const) || ((const Const *) name)->constisnull)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("the name of a filter's parameter must be a literal"),
				errhint("Write it as in replicate.parameter('region')."));
	return TextDatumGetCString(((const Const *) name)->constvalue);
}

static Node *
substitute(Node *node, void *parameters)
{
	Const *value;
	char *text;

	if (node == NULL || !is_parameter(node))
		return expression_tree_mutator(node, substitute, parameters);
	text = rows_text(catalog_query("SELECT replicate.parameter_value($1::jsonb, $2) AS value",
								   PARAMETERS(parameters, name_of_parameter(node))),
					 0, "value");
	value = makeNullConst(TEXTOID, -1, exprCollation(node));
	value->constisnull = text == NULL;
	value->constvalue = text ? CStringGetTextDatum(text) : (Datum) 0;
	return (Node *) value;
}

static Node *
blank_parameters(Node *node, void *context)
{
	if (node == NULL)
		return NULL;
	if (IsA(node, CoerceViaIO) && is_parameter((Node *) ((CoerceViaIO *) node)->arg))
		name_of_parameter((Node *) ((CoerceViaIO *) node)->arg);
	else if (is_parameter(node))
		name_of_parameter(node);
	else
		return expression_tree_mutator(node, blank_parameters, context);
	return (Node *) makeNullConst(exprType(node), -1, exprCollation(node));
}

/* Puts NULL for each parameter and for a cast of it, as those are evaluated only once. */
Node *
filter_without_parameters(Node *expression)
{
	return blank_parameters(expression, NULL);
}

/* Returns the filter for a subscription's parameters, a JSON object.  No user's code is run. */
Node *
filter_bind(const char *tree, const char *parameters)
{
	return substitute(stringToNode(tree), unconstify(char *, parameters));
}

static bool
is_user_function(Oid function, void *context)
{
	return function >= FirstNormalObjectId;
}

static bool
reaches_user_code(Node *node, void *context)
{
	if (node == NULL)
		return false;
	return ((IsA(node, Var) || IsA(node, CoerceToDomain) || IsA(node, CoerceViaIO)) &&
			exprType(node) >= FirstNormalObjectId) ||
		   check_functions_in_node(node, is_user_function, NULL) ||
		   expression_tree_walker(node, reaches_user_code, context);
}

static void
find_inputs(Filter *filter, Node *expression, const Shape *shape)
{
	List *variables = pull_var_clause(expression, 0);
	AttrNumber last =
		(AttrNumber) (shape->ncolumns > 0 ? shape->columns[shape->ncolumns - 1].attnum : 0);
	TupleDesc descriptor = CreateTemplateTupleDesc(last);
	int found = 0;
	ListCell *cell;

	filter->inputs = palloc(shape->ncolumns * sizeof(FilterInput));
	for (AttrNumber attnum = 1; attnum <= last; attnum++)
	{
		int column = shape_find_column(shape, attnum);
		Oid type = InvalidOid;

		foreach(cell, variables)
		{
			if (column < 0 || lfirst_node(Var, cell)->varattno != attnum)
				continue;
			type = lfirst_node(Var, cell)->vartype;
			found++;
		}
		TupleDescInitEntry(descriptor, attnum, NULL, OidIsValid(type) ? type : BOOLOID, -1, 0);
		if (OidIsValid(type))
			filter->inputs[filter->ninputs++] = (FilterInput){
				column, attnum, shape->columns[column].binary_type, getBaseType(type)};
	}
	if (found < list_length(variables))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("the row filter of table %s uses a column that is not stored", shape->name),
				errhint("Change the filter with replicate.alter_article()."));
	filter->slot = MakeSingleTupleTableSlot(descriptor, &TTSOpsVirtual);
	memset(filter->slot->tts_isnull, true, descriptor->natts);
	ExecStoreVirtualTuple(filter->slot);
}

/* Needs a transaction.  The filter lives in the current memory context. */
Filter *
filter_create(const ArticleOptions *options, const char *parameters, const Shape *shape)
{
	PlannerInfo planner = {.type = T_PlannerInfo, .glob = makeNode(PlannerGlobal)};
	Filter *filter = palloc0(sizeof(Filter));
	Node *expression;
	SavedRole saved;

	if (options->is_asked)
	{
		filter->verdicts = verdicts_create(options, parameters, shape);
		return filter;
	}

	expression = filter_bind(options->filter, parameters);
	saved = role_assume(options->owner);
	if (reaches_user_code(expression, NULL))
		filter->role = options->owner;
	PushActiveSnapshot(GetTransactionSnapshot());
	expression = estimate_expression_value(&planner, expression);
	fix_opfuncids(expression);
	find_inputs(filter, expression, shape);
	filter->condition = ExecInitQual(list_make1(expression), NULL);
	filter->context = CreateStandaloneExprContext();
	PopActiveSnapshot();
	role_restore(saved);
	return filter;
}

static void
load_row(Filter *filter, Row row)
{
	const char *cursor = row_values(row).data;

	for (int i = 0, column = 0; i < filter->ninputs; i++)
	{
		const FilterInput *input = &filter->inputs[i];
		Bytes value;

		do
			value = value_next(&cursor);
		while (column++ < input->column);
		if (value.size == VALUE_ABSENT)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg(
					"the change lacks a value, as the table did not have REPLICA IDENTITY FULL"));
		filter->slot->tts_isnull[input->attnum - 1] = value.size == VALUE_NULL;
		if (value.size != VALUE_NULL)
			filter->slot->tts_values[input->attnum - 1] =
				value_decode(input->binary_type, input->base_type, value);
	}
}

/* Reads the row into the slot first, unless it is NULL. */
static bool
evaluate(Filter *filter, TupleTableSlot *slot, Row row)
{
	MemoryContext caller = MemoryContextSwitchTo(filter->context->ecxt_per_tuple_memory);
	SavedRole saved = {0};
	bool passes;

	if (OidIsValid(filter->role))
	{
		PushActiveSnapshot(GetTransactionSnapshot());
		saved = role_assume(filter->role);
	}
	if (row != NULL)
		load_row(filter, row);
	filter->context->ecxt_scantuple = slot;
	passes = ExecQual(filter->condition, filter->context);
	if (OidIsValid(filter->role))
	{
		role_restore(saved);
		PopActiveSnapshot();
	}
	MemoryContextSwitchTo(caller);
	ResetExprContext(filter->context);
	return passes;
}

/* This and the next need a transaction. */
bool
filter_passes_row(Filter *filter, Row row)
{
	return filter->verdicts ? verdicts_ask(filter->verdicts, row)
							: evaluate(filter, filter->slot, row);
}

/* The slot is one of the table as it is now, whose shape the filter was made for. */
bool
filter_passes_slot(Filter *filter, TupleTableSlot *slot)
{
	return evaluate(filter, slot, NULL);
}

/* Returns NULL unless a remote publisher is asked. */
Verdicts *
filter_verdicts(const Filter *filter)
{
	return filter != NULL ? filter->verdicts : NULL;
}
