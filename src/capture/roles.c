/*
 * roles.c
 *	  Statements about roles that change published objects, and that no event trigger describes.
 *
 * Afterwards nothing tells which objects a role had, so they are listed first.  See
 * sql/ddl/45_roles.sql.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "commands/extension.h"
#include "commands/user.h"
#include "miscadmin.h"
#include "tcop/utility.h"

#include "capture/roles.h"
#include "catalog/query.h"
#include "catalog/role.h"
#include "format/bytes.h"

static bool
is_about_roles(const Node *statement)
{
	return IsA(statement, ReassignOwnedStmt) || IsA(statement, DropOwnedStmt) ||
		   (IsA(statement, RenameStmt) &&
			((const RenameStmt *) statement)->renameType == OBJECT_ROLE);
}

/* The roles that lose objects or privileges, as the text of an array. */
static char *
losing_roles(const Node *statement)
{
	StringInfo text = makeStringInfo();
	List *roles = NIL;
	ListCell *cell;

	if (IsA(statement, ReassignOwnedStmt))
		roles = ((const ReassignOwnedStmt *) statement)->roles;
	else if (IsA(statement, DropOwnedStmt))
		roles = ((const DropOwnedStmt *) statement)->roles;
	foreach(cell, roleSpecsToIds(roles))
		append_item(text, ",", integer_to_text(lfirst_oid(cell)));
	return psprintf("{%s}", text->data);
}

/* Call this before any statement.  Unless it returns NULL, roles_announce() must follow. */
char *
roles_describe(const Node *statement)
{
	char *roles;
	SavedRole saved;
	Rows *rows;

	if (!is_about_roles(statement) || creating_extension || !OidIsValid(catalog_relid("marks")) ||
		!catalog_is_installed())
		return NULL;
	roles = losing_roles(statement);
	saved = role_assume(BOOTSTRAP_SUPERUSERID);
	rows = catalog_query("SELECT replicate.describe_dependents($1::pg_catalog.oid[]) AS dependents",
						 PARAMETERS(roles));
	role_restore(saved);
	return rows_text(rows, 0, "dependents");
}

void
roles_announce(const Node *statement, const char *dependents)
{
	const char *tag = CreateCommandName((Node *) statement);
	const char *by_superuser = superuser() ? "true" : "false";
	SavedRole saved;

	/* DROP OWNED may have taken the extension along. */
	CommandCounterIncrement();
	if (!OidIsValid(catalog_relid("marks")))
		return;
	saved = role_assume(BOOTSTRAP_SUPERUSERID);
	catalog_query("SELECT replicate.follow_roles($1, $2::pg_catalog.jsonb, $3::pg_catalog.bool)",
				  PARAMETERS(tag, dependents, by_superuser));
	role_restore(saved);
}
