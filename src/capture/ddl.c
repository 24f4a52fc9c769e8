/*
 * ddl.c
 *	  What the event triggers need to know of the DDL statement that is running.
 *
 * The triggers in sql/ddl turn each statement into steps for subscribers.  The server tells them
 * which objects it has touched, but not its text, its settings or the owners of what it drops.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/catalog.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_class.h"
#include "commands/extension.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/aclchk_internal.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "capture/ddl.h"
#include "capture/subcommands.h"
#include "catalog/query.h"
#include "format/bytes.h"

struct DdlStatement
{
	DdlStatement *outer;
	MemoryContext context;
	StringInfo facts; /* fields of a JSON object */
	StringInfo notes; /* elements of a JSON array */
};

/* Those that change what a statement's text means */
static const char *const replayed_settings[] = {"array_nulls",	 "bytea_output",
												"DateStyle",	 "extra_float_digits",
												"IntervalStyle", "standard_conforming_strings",
												"TimeZone",		 "transform_null_equals"};

static DdlStatement *current = NULL;

/* Appends a JSON object with the settings under which a text is to be run again. */
void
ddl_append_settings(StringInfo json)
{
	StringInfo path = makeStringInfo();
	ListCell *cell;

	foreach(cell, fetch_search_path(false))
		if (!isAnyTempNamespace(lfirst_oid(cell)))
			append_item(path, ", ", quote_identifier(get_namespace_name(lfirst_oid(cell))));
	append_item(path, ", ", "pg_temp");
	appendStringInfoString(json, "{\"search_path\": ");
	escape_json(json, path->data);
	for (size_t i = 0; i < lengthof(replayed_settings); i++)
	{
		appendStringInfo(json, ", \"%s\": ", replayed_settings[i]);
		escape_json(json, GetConfigOption(replayed_settings[i], false, false));
	}
	appendStringInfoChar(json, '}');
}

static void
add_flag(StringInfo facts, const char *name, bool value)
{
	appendStringInfo(facts, ", \"%s\": %s", name, value ? "true" : "false");
}

static char *
describe_privileges(const GrantStmt *grant)
{
	StringInfo text = makeStringInfo();
	ListCell *cell;
	ListCell *column;

	foreach(cell, grant->privileges)
	{
		const AccessPriv *privilege = lfirst_node(AccessPriv, cell);

		append_item(text, ", ",
					privilege->priv_name ? quote_identifier(privilege->priv_name) : "ALL");
		foreach(column, privilege->cols)
			appendStringInfo(text, "%s%s%s", foreach_current_index(column) == 0 ? " (" : ", ",
							 quote_identifier(strVal(lfirst(column))),
							 lnext(privilege->cols, column) ? "" : ")");
	}
	return text->len > 0 ? text->data : "ALL";
}

static void
describe_tree(StringInfo facts, const Node *tree, const char *query, int start, int end)
{
	if (IsA(tree, AlterTableStmt))
	{
		const AlterTableStmt *alter = (const AlterTableStmt *) tree;

		appendStringInfo(facts, ", \"relation\": %u, \"fragments\": ",
						 RangeVarGetRelid(alter->relation, NoLock, true));
		subcommands_describe(facts, alter, query, start, end);
		add_flag(facts, "is_only", !alter->relation->inh);
	}
	else if (IsA(tree, GrantStmt))
	{
		appendStringInfoString(facts, ", \"privileges\": ");
		escape_json(facts, describe_privileges((const GrantStmt *) tree));
		add_flag(facts, "grant_option", ((const GrantStmt *) tree)->grant_option);
		add_flag(facts, "cascades", ((const GrantStmt *) tree)->behavior == DROP_CASCADE);
	}
	else if (IsA(tree, DropStmt))
		add_flag(facts, "cascades", ((const DropStmt *) tree)->behavior == DROP_CASCADE);
	else
	{
		add_flag(facts, "changes_owner", IsA(tree, AlterOwnerStmt));
		add_flag(facts, "replaces",
				 (IsA(tree, CreateTrigStmt) && ((const CreateTrigStmt *) tree)->replace) ||
					 (IsA(tree, RuleStmt) && ((const RuleStmt *) tree)->replace) ||
					 (IsA(tree, DefineStmt) && ((const DefineStmt *) tree)->replace));
	}
}

/* Returns NULL unless this is DDL that may be replicated.  Else, ddl_end() must follow. */
DdlStatement *
ddl_begin(const PlannedStmt *plan, const char *query)
{
	int start = Max(plan->stmt_location, 0);
	MemoryContext caller = CurrentMemoryContext;
	DdlStatement *statement;
	int end;

	if (creating_extension || query == NULL ||
		!command_tag_event_trigger_ok(CreateCommandTag(plan->utilityStmt)) ||
		!OidIsValid(catalog_relid("marks")))
		return NULL;
	end = plan->stmt_len > 0 && plan->stmt_location >= 0 ? start + plan->stmt_len
														 : (int) strlen(query);

	/* The caller's context outlives the transactions of a concurrent index build. */
	MemoryContextSwitchTo(AllocSetContextCreate(caller, "DDL", ALLOCSET_SMALL_SIZES));
	statement = palloc(sizeof(DdlStatement));
	*statement = (DdlStatement){current, CurrentMemoryContext, makeStringInfo(), makeStringInfo()};
	appendStringInfoString(statement->facts, "\"text\": ");
	escape_json(statement->facts, pnstrdup(query + start, end - start));
	appendStringInfoString(statement->facts, ", \"settings\": ");
	ddl_append_settings(statement->facts);
	appendStringInfo(statement->facts, ", \"issuer\": %u", GetUserId());
	add_flag(statement->facts, "by_superuser", superuser());
	describe_tree(statement->facts, plan->utilityStmt, query, start, end);
	MemoryContextSwitchTo(caller);
	return current = statement;
}

void
ddl_end(DdlStatement *statement)
{
	current = statement->outer;
	MemoryContextDelete(statement->context);
}

/* The note is JSON. */
void
ddl_add_note(const char *note)
{
	if (current != NULL)
		append_item(current->notes, ", ", note);
}

static Oid
owner_of(Oid class_id, Oid object)
{
	Relation catalog = table_open(class_id, AccessShareLock);
	HeapTuple tuple = get_catalog_object_by_oid(catalog, get_object_attnum_oid(class_id), object);
	Oid owner = InvalidOid;
	bool is_null;

	if (tuple != NULL)
		owner = DatumGetObjectId(heap_getattr(tuple, get_object_attnum_owner(class_id),
											  RelationGetDescr(catalog), &is_null));
	table_close(catalog, AccessShareLock);
	return owner;
}

/* Call this while the object is still there. */
void
ddl_note_drop(Oid class_id, Oid object)
{
	if (current == NULL || creating_extension || !is_objectclass_supported(class_id) ||
		get_object_attnum_owner(class_id) == InvalidAttrNumber)
		return;
	ddl_add_note(psprintf(
		"{\"note\": \"dropping\", \"classid\": %u, \"objid\": %u, \"owner\": %u, \"indexed\": %u}",
		class_id, object, owner_of(class_id, object),
		class_id == RelationRelationId ? IndexGetRelation(object, true) : InvalidOid));
}

/* Returns a JSON object, or NULL if the statement has not passed ddl_begin(). */
char *
ddl_describe(void)
{
	if (current == NULL || creating_extension)
		return NULL;
	return psprintf("{%s, \"notes\": [%s]}", current->facts->data, current->notes->data);
}

static char *
join_oids(const List *oids)
{
	StringInfo text = makeStringInfo();
	ListCell *cell;

	foreach(cell, oids)
		append_item(text, ", ", integer_to_text(lfirst_oid(cell)));
	return text->data;
}

/* Returns the OIDs of the objects and grantees as a JSON object, or NULL for another command. */
char *
ddl_describe_grant(const CollectedCommand *command)
{
	if (command->type != SCT_Grant)
		return NULL;
	return psprintf("{\"objects\": [%s], \"grantees\": [%s]}",
					join_oids(command->d.grant.istmt->objects),
					join_oids(command->d.grant.istmt->grantees));
}

/*
 * Transactions that record DDL hold this in ROW EXCLUSIVE mode.  Whoever has it in SHARE mode can
 * therefore read a schema that is exactly that of the current end of WAL.
 */
LOCKTAG
ddl_gate(void)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, catalog_relid("publication_settings"), 0, 0);
	return tag;
}
