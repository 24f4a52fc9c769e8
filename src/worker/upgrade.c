/*
 * upgrade.c
 *	  Keeps pg_upgrade from a database whose definitions it would damage.
 *
 * Schemas and routines get new OIDs, so publications and row filters would come to mean others.
 * pg_upgrade queries every database of the old cluster before it changes anything.
 */
#include "postgres.h"

#include "executor/executor.h"

#include "catalog/query.h"
#include "worker/upgrade.h"

static ExecutorStart_hook_type next_start_hook;

static void
require_dormant(void)
{
	Rows *rows;

	if (!catalog_is_installed() || !OidIsValid(catalog_relid("publication_settings")))
		return;
	rows = catalog_query(
		"SELECT pg_catalog.current_database() AS name FROM replicate.publication_settings",
		NO_PARAMETERS);
	if (rows->count > 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("database \"%s\" has publications that are not prepared for an upgrade",
				   rows_text(rows, 0, "name")),
			errhint("Start the old server, and run there: SELECT replicate.prepare_upgrade();"));
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	static bool has_checked = false;

	if (!has_checked)
	{
		has_checked = true;
		require_dormant();
	}
	(next_start_hook ? next_start_hook : standard_ExecutorStart)(query, flags);
}

/* For a server that pg_upgrade has started. */
void
upgrade_install_check(void)
{
	next_start_hook = ExecutorStart_hook;
	ExecutorStart_hook = on_executor_start;
}
