/*
 * ddl.c
 *	  What the event triggers need to know of the DDL statement that is running.
 *
 * The triggers in sql/ddl turn each statement into steps for subscribers.  The server tells them
 * which objects it has touched, but not its text, its settings or the owners of what it drops.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/catalog.h"
#include "catalog/dependency.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_class.h"
#include "catalog/pg_depend.h"
#include "commands/extension.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "tcop/utility.h"
#include "utils/aclchk_internal.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "capture/ddl.h"
#include "capture/subcommands.h"
#include "catalog/query.h"
#include "catalog/role.h"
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

static char *
join_oids(const List *oids)
{
	StringInfo text = makeStringInfo();
	ListCell *cell;

	foreach(cell, oids)
		append_item(text, ", ", integer_to_text(lfirst_oid(cell)));
	return text->data;
}

static List *
lasting_search_path(void)
{
	List *schemas = fetch_search_path(false);
	ListCell *cell;

	foreach(cell, schemas)
		if (isAnyTempNamespace(lfirst_oid(cell)))
			schemas = foreach_delete_current(schemas, cell);
	return schemas;
}

/* Appends a JSON object with the settings under which a text is to be run again. */
void
ddl_append_settings(StringInfo json)
{
	StringInfo path = makeStringInfo();
	ListCell *cell;

	foreach(cell, lasting_search_path())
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

/*
 * SET ... FROM CURRENT cannot be replayed, nor can a policy's list of roles that subscribers may
 * lack, so these objects are defined anew.
 */
static bool
replaces_definition(const Node *tree)
{
	ListCell *cell;

	if (IsA(tree, AlterFunctionStmt))
		foreach(cell, ((const AlterFunctionStmt *) tree)->actions)
		{
			const Node *action = lfirst_node(DefElem, cell)->arg;

			if (IsA(action, VariableSetStmt) &&
				((const VariableSetStmt *) action)->kind == VAR_SET_CURRENT)
				return true;
		}
	return IsA(tree, AlterPolicyStmt) ||
		   (IsA(tree, CreateTrigStmt) && ((const CreateTrigStmt *) tree)->replace) ||
		   (IsA(tree, RuleStmt) && ((const RuleStmt *) tree)->replace) ||
		   (IsA(tree, DefineStmt) && ((const DefineStmt *) tree)->replace);
}

/* These change the names or the text with which rows travel, and lock no table. */
static bool
respells_rows(const Node *tree)
{
	return (IsA(tree, RenameStmt) && ((const RenameStmt *) tree)->renameType == OBJECT_SCHEMA) ||
		   (IsA(tree, AlterEnumStmt) && ((const AlterEnumStmt *) tree)->oldVal != NULL) ||
		   (IsA(tree, AlterTableStmt) && ((const AlterTableStmt *) tree)->objtype == OBJECT_TYPE);
}

static void
describe_tree(StringInfo facts, const Node *tree, const char *query, int start, int end)
{
	add_flag(facts, "respells_rows", respells_rows(tree));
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
	else if (IsA(tree, RenameStmt) && ((const RenameStmt *) tree)->renameType == OBJECT_POLICY)
	{
		appendStringInfoString(facts, ", \"former_name\": ");
		escape_json(facts, ((const RenameStmt *) tree)->subname);
	}
	else if (IsA(tree, DropStmt))
		add_flag(facts, "cascades", ((const DropStmt *) tree)->behavior == DROP_CASCADE);
	else
	{
		add_flag(facts, "changes_owner", IsA(tree, AlterOwnerStmt));
		add_flag(facts, "moves", IsA(tree, AlterObjectSchemaStmt));
		add_flag(facts, "replaces", replaces_definition(tree));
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
	appendStringInfo(statement->facts, ", \"path\": [%s], \"issuer\": %u",
					 join_oids(lasting_search_path()), GetUserId());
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

/* Is it dropped only with another object, such as its extension? */
static bool
is_member(Oid class_id, Oid object)
{
	Relation catalog = table_open(DependRelationId, AccessShareLock);
	bool found = false;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], Anum_pg_depend_classid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(class_id));
	ScanKeyInit(&keys[1], Anum_pg_depend_objid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(object));
	scan = systable_beginscan(catalog, DependDependerIndexId, true, NULL, lengthof(keys), keys);
	while (!found && HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_depend link = (Form_pg_depend) GETSTRUCT(tuple);

		found = link->objsubid == 0 &&
				(link->deptype == DEPENDENCY_EXTENSION || link->deptype == DEPENDENCY_INTERNAL);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

/* Call this while the object is still there. */
void
ddl_note_drop(Oid class_id, Oid object)
{
	bool has_owner;

	if (current == NULL || creating_extension || !is_objectclass_supported(class_id))
		return;
	has_owner = get_object_attnum_owner(class_id) != InvalidAttrNumber;
	ddl_add_note(
		psprintf("{\"note\": \"dropping\", \"classid\": %u, \"objid\": %u, \"owner\": %u,"
				 " \"indexed\": %u, \"is_member\": %s}",
				 class_id, object, has_owner ? owner_of(class_id, object) : InvalidOid,
				 class_id == RelationRelationId ? IndexGetRelation(object, true) : InvalidOid,
				 is_member(class_id, object) ? "true" : "false"));
}

static RangeVar *
invalid_index_of(const ReindexStmt *reindex)
{
	Oid index = reindex->kind == REINDEX_OBJECT_INDEX
					? RangeVarGetRelid(reindex->relation, NoLock, true)
					: InvalidOid;

	if (get_rel_relkind(index) != RELKIND_INDEX || get_index_isvalid(index))
		return NULL;
	return copyObject(reindex->relation);
}

static RangeVar *
new_table_of(const ExplainStmt *explain)
{
	const Node *statement =
		IsA(explain->query, Query) ? ((const Query *) explain->query)->utilityStmt : NULL;
	const RangeVar *name;
	Oid schema;

	if (statement == NULL || !IsA(statement, CreateTableAsStmt))
		return NULL;
	name = ((const CreateTableAsStmt *) statement)->into->rel;
	if (name->relpersistence != RELPERSISTENCE_PERMANENT)
		return NULL;
	schema = RangeVarGetCreationNamespace(name);
	if (OidIsValid(get_relname_relid(name->relname, schema)))
		return NULL;
	return makeRangeVar(get_namespace_name(schema), pstrdup(name->relname), -1);
}

/*
 * Returns the relation that a statement may bring about without an event trigger: an index that a
 * failed concurrent build has left invalid, or the table of an EXPLAIN ANALYZE.
 */
RangeVar *
ddl_unannounced(const Node *statement)
{
	if (!(IsA(statement, ReindexStmt) || IsA(statement, ExplainStmt)) || creating_extension ||
		!OidIsValid(catalog_relid("marks")))
		return NULL;
	return IsA(statement, ReindexStmt) ? invalid_index_of((const ReindexStmt *) statement)
									   : new_table_of((const ExplainStmt *) statement);
}

/* Call this after such a statement. */
void
ddl_announce(const RangeVar *name)
{
	SavedRole saved;
	Oid relid;

	CommandCounterIncrement();
	relid = RangeVarGetRelid(name, AccessShareLock, true);
	if (!OidIsValid(relid))
		return;
	saved = role_assume(BOOTSTRAP_SUPERUSERID);
	catalog_query("SELECT replicate.follow_unannounced($1::pg_catalog.oid)",
				  PARAMETERS(integer_to_text(relid)));
	role_restore(saved);
}

/* Returns a JSON object, or NULL if the statement has not passed ddl_begin(). */
char *
ddl_describe(void)
{
	if (current == NULL || creating_extension)
		return NULL;
	return psprintf("{%s, \"notes\": [%s]}", current->facts->data, current->notes->data);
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
