/*
 * subcommands.c
 *	  Takes the text of an ALTER TABLE apart.
 *
 * A subscriber may need only some subcommands, or a column without its foreign key.  The parse tree
 * says what each is and the lexer where it begins; sql/ddl puts the fragments together again.
 */
#include "postgres.h"

#include "catalog/heap.h"
#include "catalog/namespace.h"
#include "common/keywords.h"
#include "nodes/nodeFuncs.h"
#include "parser/scanner.h"
#include "utils/builtins.h"
#include "utils/json.h"

#include "capture/subcommands.h"

typedef struct Splitter
{
	StringInfo json;
	const char *query;
	int subcommand; /* counts from 1; 0 is the statement's head */
} Splitter;

/* The caller adds fields, and the closing brace. */
static void
begin_fragment(const Splitter *splitter, const char *kind, const char *text)
{
	appendStringInfo(splitter->json, "%s{\"subcommand\": %d, \"kind\": \"%s\", \"text\": ",
					 splitter->subcommand > 0 ? ", " : "", splitter->subcommand, kind);
	escape_json(splitter->json, text);
}

static char *
text_between(const Splitter *splitter, int start, int end)
{
	return pnstrdup(splitter->query + start, end - start);
}

/* column may be NULL. */
static void
add_fragment(const Splitter *splitter, const char *kind, const char *text, const char *column)
{
	begin_fragment(splitter, kind, text);
	if (column != NULL)
	{
		appendStringInfoString(splitter->json, ", \"column_name\": ");
		escape_json(splitter->json, column);
	}
	appendStringInfoChar(splitter->json, '}');
}

/* These are written anew: a bound may be computed, and CONCURRENTLY cannot run in a transaction. */
static void
add_partition(const Splitter *splitter, const AlterTableCmd *command)
{
	const PartitionCmd *partition = castNode(PartitionCmd, command->def);
	bool is_concurrent = partition->concurrent || command->subtype == AT_DetachPartitionFinalize;

	begin_fragment(splitter, command->subtype == AT_AttachPartition ? "attach" : "detach", "");
	appendStringInfo(splitter->json, ", \"partition\": %u, \"is_concurrent\": %s}",
					 RangeVarGetRelid(partition->name, NoLock, true),
					 is_concurrent ? "true" : "false");
}

static bool
is_attribute(const Constraint *constraint)
{
	return constraint->contype >= CONSTR_ATTR_DEFERRABLE;
}

static const char *
kind_of_clause(const Constraint *constraint)
{
	switch (constraint->contype)
	{
		case CONSTR_DEFAULT:
			return "default";
		case CONSTR_FOREIGN:
			return "foreign key";
		case CONSTR_GENERATED:
			return "generated";
		default:
			return "clause";
	}
}

/* Cuts the default and the foreign keys out of a column's definition. */
static void
add_column(const Splitter *splitter, const ColumnDef *column, int start, int end)
{
	int collation = column->collClause != NULL ? column->collClause->location : -1;
	const char *kind = "column";
	ListCell *cell;

	foreach(cell, column->constraints)
	{
		const Constraint *constraint = lfirst_node(Constraint, cell);

		if (is_attribute(constraint))
			continue;
		if (collation > start && collation < constraint->location)
		{
			add_fragment(splitter, kind, text_between(splitter, start, collation), column->colname);
			kind = "clause";
			start = collation;
		}
		add_fragment(splitter, kind, text_between(splitter, start, constraint->location),
					 column->colname);
		kind = kind_of_clause(constraint);
		start = constraint->location;
	}
	if (collation > start)
	{
		add_fragment(splitter, kind, text_between(splitter, start, collation), column->colname);
		kind = "clause";
		start = collation;
	}
	add_fragment(splitter, kind, text_between(splitter, start, end), column->colname);
}

/*
 * Casts and most operators give the same values anywhere.  Functions may not, or may not be there,
 * an order depends on the collation, and system columns are each server's own.
 */
static bool
may_differ(Node *node, void *context)
{
	static const char *const moments[] = {"now", "today", "tomorrow", "yesterday"};

	if (node == NULL)
		return false;
	if (IsA(node, A_Const) && !((A_Const *) node)->isnull && IsA(&((A_Const *) node)->val, String))
	{
		for (size_t i = 0; i < lengthof(moments); i++)
			if (pg_strcasecmp(((A_Const *) node)->val.sval.sval, moments[i]) == 0)
				return true;
	}
	if (IsA(node, ColumnRef))
	{
		Node *name = llast(((ColumnRef *) node)->fields);

		return IsA(name, String) && SystemAttributeByName(strVal(name)) != NULL;
	}
	if (IsA(node, A_Expr))
		return strspn(strVal(llast(((A_Expr *) node)->name)), "<>") > 0 ||
			   may_differ(((A_Expr *) node)->lexpr, context) ||
			   may_differ(((A_Expr *) node)->rexpr, context);
	return IsA(node, FuncCall) || IsA(node, SQLValueFunction) || IsA(node, MinMaxExpr) ||
		   raw_expression_tree_walker(node, may_differ, context);
}

static const char *
kind_of(const AlterTableCmd *command)
{
	switch (command->subtype)
	{
		case AT_AddConstraint:
			return castNode(Constraint, command->def)->contype == CONSTR_FOREIGN ? "foreign key"
																				 : "constraint";
		case AT_AlterColumnType:
			return may_differ(castNode(ColumnDef, command->def)->raw_default, NULL)
					   ? "computed type"
					   : "type";
		case AT_AlterConstraint:
		case AT_ValidateConstraint:
			return "optional";
		case AT_ChangeOwner:
			return "owner";
		case AT_SetTableSpace:
			return "tablespace";
		default:
			return "other";
	}
}

static void
add_subcommand(const Splitter *splitter, const AlterTableCmd *command, int start, int end)
{
	char *text = text_between(splitter, start, end);

	switch (command->subtype)
	{
		case AT_AddColumn:
			add_column(splitter, castNode(ColumnDef, command->def), start, end);
			break;
		case AT_AttachPartition:
		case AT_DetachPartition:
		case AT_DetachPartitionFinalize:
			add_partition(splitter, command);
			break;
		case AT_DropConstraint:
			/* A subscriber lacks the foreign keys that lead out of its publication. */
			add_fragment(splitter, "other",
						 psprintf("DROP CONSTRAINT IF EXISTS %s%s", quote_identifier(command->name),
								  command->behavior == DROP_CASCADE ? " CASCADE" : ""),
						 NULL);
			break;
		default:
			add_fragment(splitter, kind_of(command), text, command->name);
	}
}

/* Returns where each subcommand begins; each but the first follows a comma. */
static List *
find_subcommands(const char *text, int name_at)
{
	core_yy_extra_type extra;
	core_yyscan_t scanner = scanner_init(text, &extra, &ScanKeywords, ScanKeywordTokens);
	bool expects_name = true;
	List *starts = NIL;
	int depth = 0;
	core_YYSTYPE value;
	YYLTYPE at;
	int token;

	extra.escape_string_warning = false;
	while ((token = core_yylex(&value, &at, scanner)) != 0)
	{
		if (at < name_at)
			continue;
		if (starts == NIL)
		{
			bool continues = token == '.' || pg_strncasecmp(text + at, "uescape", 7) == 0;

			if (!expects_name && !continues && token != ')' && token != '*')
				starts = list_make1_int(at);
			expects_name = token == '.' || (continues && !expects_name);
		}
		else if (token == '(' || token == '[')
			depth++;
		else if (token == ')' || token == ']')
			depth--;
		else if (token == ',' && depth == 0)
			starts = lappend_int(starts, at + 1);
	}
	scanner_finish(scanner);
	return starts;
}

/* Appends a JSON array of the fragments of the statement, which is query[start, end). */
void
subcommands_describe(StringInfo json, const AlterTableStmt *statement, const char *query, int start,
					 int end)
{
	Splitter splitter = {json, query};
	List *starts = find_subcommands(text_between(&splitter, start, end),
									statement->relation->location - start);

	appendStringInfoChar(json, '[');
	if (list_length(starts) == list_length(statement->cmds))
	{
		add_fragment(&splitter, "head",
					 text_between(&splitter, start, start + linitial_int(starts)), NULL);
		for (int i = 0; i < list_length(starts); i++)
		{
			splitter.subcommand++;
			add_subcommand(&splitter, list_nth_node(AlterTableCmd, statement->cmds, i),
						   start + list_nth_int(starts, i),
						   i + 1 < list_length(starts) ? start + list_nth_int(starts, i + 1) - 1
													   : end);
		}
	}
	appendStringInfoChar(json, ']');
}
