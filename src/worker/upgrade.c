/*
 * upgrade.c
 *	  Guards for new versions, of the extension and of PostgreSQL.
 *
 * Workers run only on the SQL version that their library was built for.  Each enters the registry
 * and then passes a gate, which is a lock.  ALTER EXTENSION UPDATE closes the gate and then stops
 * all that are in the registry, so no worker holds a table that it needs, or sees it half done.
 * Meanwhile the slot and the queue keep the changes.
 */
#include "postgres.h"

#include "catalog/pg_extension.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/lock.h"

#include "catalog/query.h"
#include "worker/upgrade.h"

static ExecutorStart_hook_type next_start_hook;

/* The lock lasts to the end of the transaction.  It names no object, so nothing else takes it. */
static bool
lock_gate(LOCKMODE mode, bool may_wait)
{
	LOCKTAG gate;

	SET_LOCKTAG_OBJECT(gate, MyDatabaseId, ExtensionRelationId, InvalidOid, 0);
	return LockAcquire(&gate, mode, false, !may_wait) != LOCKACQUIRE_NOT_AVAIL;
}

void
upgrade_close_gate(void)
{
	lock_gate(ExclusiveLock, true);
}

/* Returns the version of the extension's SQL objects if it is not the library's, or else NULL. */
static const char *
other_version(void)
{
	Rows *rows = catalog_query("SELECT extversion FROM pg_catalog.pg_extension"
							   " WHERE extname OPERATOR(pg_catalog.=) '" EXTENSION_NAME "'",
							   NO_PARAMETERS);
	const char *version = rows->count > 0 ? rows_text(rows, 0, "extversion") : LIBRARY_VERSION;

	return strcmp(version, LIBRARY_VERSION) != 0 ? version : NULL;
}

/* Waits for an update that is under way. */
bool
upgrade_admits_worker(void)
{
	bool began = catalog_begin();
	const char *version;

	lock_gate(RowShareLock, true);
	version = other_version();
	catalog_end(began);
	if (version != NULL)
		ereport(LOG,
				errmsg("replication in database %u waits, as the extension has version %s and its "
					   "library has version %s",
					   MyDatabaseId, version, LIBRARY_VERSION),
				errhint("After installing a new version, restart the server and run ALTER "
						"EXTENSION replicate UPDATE."));
	return version == NULL;
}

/* For a session that does a worker's job.  It may hold locks already, so it must not wait. */
void
upgrade_admit_session(void)
{
	if (!lock_gate(RowShareLock, false) || other_version() != NULL)
		ereport(ERROR, errcode(ERRCODE_CANNOT_CONNECT_NOW),
				errmsg("the update of extension \"replicate\" on the publisher is not finished"),
				errhint("See replicate.capture_status there."));
}

/*
 * pg_upgrade gives schemas and routines new OIDs, so publications and row filters would come to
 * mean others.  It queries every database of the old cluster before it changes anything.
 */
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
