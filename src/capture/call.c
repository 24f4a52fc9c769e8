/*
 * call.c
 *	  Records the calls of procedures whose execution is replicated.
 *
 * One record with the call precedes its row changes, and an empty one follows them.  An agent
 * either makes the call and leaves out what lies between, or ignores the two and delivers the rows.
 * Those are always right, so a call is not recorded wherever there is doubt.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_proc.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "capture/call.h"
#include "capture/ddl.h"
#include "capture/inject.h"
#include "catalog/capture.h"
#include "catalog/query.h"
#include "catalog/role.h"
#include "format/shape.h"

static bool is_in_call = false;

/* Subscribers make the call as the procedure's owner, whose rights its caller must not gain. */
static bool
is_replayable(Form_pg_proc procedure)
{
	SavedRole saved;
	Rows *rows;

	if (!procedure->prosecdef && !has_privs_of_role(GetUserId(), procedure->proowner))
		return false;
	saved = role_assume(BOOTSTRAP_SUPERUSERID);
	rows = catalog_query("SELECT replicate.replay_obstacle($1::oid) AS obstacle",
						 PARAMETERS(integer_to_text(procedure->oid)));
	role_restore(saved);
	return rows_text(rows, 0, "obstacle") == NULL;
}

/* Turns the arguments into constants, so that they are evaluated once. */
static void
evaluate_arguments(FuncExpr *call, ParamListInfo parameters)
{
	EState *state = CreateExecutorState();
	ListCell *cell;

	state->es_param_list_info = parameters;
	PushActiveSnapshot(GetTransactionSnapshot());
	foreach(cell, call->args)
	{
		Node *argument = lfirst(cell);
		Const *value =
			makeNullConst(exprType(argument), exprTypmod(argument), exprCollation(argument));
		Datum datum = ExecEvalExprSwitchContext(ExecPrepareExpr((Expr *) argument, state),
												GetPerTupleExprContext(state), &value->constisnull);

		if (!value->constisnull)
			value->constvalue = value->constlen == -1
									? PointerGetDatum(PG_DETOAST_DATUM_COPY(datum))
									: datumCopy(datum, value->constbyval, value->constlen);
		lfirst(cell) = value;
	}
	PopActiveSnapshot();
	FreeExecutorState(state);
}

static char *
literal_of(const Const *value)
{
	Oid function;
	bool is_varlena;

	getTypeOutputInfo(value->consttype, &function, &is_varlena);
	return psprintf("%s::%s",
					value->constisnull
						? "NULL"
						: quote_literal_cstr(OidOutputFunctionCall(function, value->constvalue)),
					format_type_with_typemod(value->consttype, -1));
}

static char *
text_of_call(HeapTuple procedure, const FuncExpr *call)
{
	Form_pg_proc form = (Form_pg_proc) GETSTRUCT(procedure);
	int level = settings_push(value_settings);
	StringInfo arguments = makeStringInfo();
	Oid *types;
	char **names;
	char *modes;
	int count = get_func_arg_info(procedure, &types, &names, &modes);

	for (int i = 0, given = 0; i < count; i++)
	{
		if (modes != NULL && modes[i] == PROARGMODE_OUT)
			append_item(arguments, ", ", "NULL");
		else
			append_item(
				arguments, ", ",
				psprintf("%s%s",
						 modes != NULL && modes[i] == PROARGMODE_VARIADIC ? "VARIADIC " : "",
						 literal_of(list_nth_node(Const, call->args, given++))));
	}
	AtEOXact_GUC(false, level);
	return psprintf(
		"CALL %s(%s)",
		quote_qualified_identifier(get_namespace_name(form->pronamespace), NameStr(form->proname)),
		arguments->data);
}

/* In the form of a DDL record with one step. */
static char *
record_of_call(HeapTuple procedure, const FuncExpr *call)
{
	Oid owner = ((Form_pg_proc) GETSTRUCT(procedure))->proowner;
	char *text = text_of_call(procedure, call);
	StringInfo json = makeStringInfo();

	appendStringInfoString(json, "{\"text\": ");
	escape_json(json, text);
	appendStringInfoString(json, ", \"steps\": {\"0\": [{\"statement\": ");
	escape_json(json, text);
	if (!superuser_arg(owner))
	{
		appendStringInfoString(json, ", \"role\": ");
		escape_json(json, quote_identifier(GetUserNameFromId(owner, false)));
	}
	appendStringInfoString(json, ", \"settings\": ");
	ddl_append_settings(json);
	appendStringInfoString(json, "}]}}");
	return json->data;
}

static bool
has_anonymous_argument(const FuncExpr *call)
{
	ListCell *cell;

	foreach(cell, call->args)
		if (get_typtype(exprType(lfirst(cell))) == TYPTYPE_PSEUDO)
			return true;
	return false;
}

/*
 * Returns the publications for which a CALL has been recorded.  If there are any, *plan is the
 * statement to run, and call_end() must follow.
 */
List *
call_begin(PlannedStmt **plan, ParamListInfo parameters)
{
	FuncExpr *call = castNode(CallStmt, (*plan)->utilityStmt)->funcexpr;
	List *publications =
		is_in_call || XactReadOnly ? NIL : capture_executing_publications(call->funcid);
	HeapTuple procedure =
		publications != NIL ? SearchSysCacheCopy1(PROCOID, ObjectIdGetDatum(call->funcid)) : NULL;
	ListCell *cell;
	char *record;

	if (procedure == NULL || has_anonymous_argument(call) ||
		!is_replayable((Form_pg_proc) GETSTRUCT(procedure)))
		return NIL;
	*plan = copyObject(*plan);
	call = ((CallStmt *) (*plan)->utilityStmt)->funcexpr;
	evaluate_arguments(call, parameters);
	record = record_of_call(procedure, call);
	foreach(cell, publications)
		inject_record(CALL_RELID, lfirst_int(cell), record);
	is_in_call = true;
	return publications;
}

/* After an error, the rollback takes the first record with it. */
void
call_end(const List *publications, bool succeeded)
{
	ListCell *cell;

	is_in_call = false;
	if (succeeded)
		foreach(cell, publications)
			inject_record(CALL_RELID, lfirst_int(cell), "");
}
