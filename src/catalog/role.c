/*
 * role.c
 *	  Runs code that a less trusted role controls with that role's rights.
 *
 * After an error, the abort of the transaction restores all that is changed here.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/rel.h"

#include "catalog/publisher.h"
#include "catalog/role.h"

/* The caller has locked the table. */
Oid
role_owning(Oid relid)
{
	Relation relation = RelationIdGetRelation(relid);
	Oid owner;

	if (relation == NULL)
		elog(ERROR, "could not open relation with OID %u", relid);
	owner = relation->rd_rel->relowner;
	RelationClose(relation);
	return owner;
}

SavedRole
role_assume(Oid role)
{
	SavedRole saved;

	GetUserIdAndSecContext(&saved.user, &saved.security_context);
	SetUserIdAndSecContext(role, saved.security_context | SECURITY_RESTRICTED_OPERATION);
	saved.was_read_only = XactReadOnly;
	saved.publisher = current_publisher;
	saved.guc_level = NewGUCNestLevel();
	return saved;
}

/* The same under the given settings, and no statement may write. */
SavedRole
role_assume_reader(Oid role, const Setting *settings)
{
	SavedRole saved = role_assume(role);

	settings_push(settings);
	XactReadOnly = true;
	return saved;
}

void
role_restore(SavedRole saved)
{
	XactReadOnly = saved.was_read_only;
	current_publisher = saved.publisher;
	AtEOXact_GUC(false, saved.guc_level);
	SetUserIdAndSecContext(saved.user, saved.security_context);
}

/* Returns the level to pass to AtEOXact_GUC(), which takes the settings back. */
int
settings_push(const Setting *settings)
{
	int level = NewGUCNestLevel();

	for (; settings->name != NULL; settings++)
		set_config_option(settings->name, settings->value, PGC_SUSET, PGC_S_SESSION,
						  GUC_ACTION_SAVE, true, 0, false);
	return level;
}
