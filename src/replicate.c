/*
 * replicate.c
 *	  The library's entry point and settings.
 */
#include "postgres.h"

#include <limits.h>

#include "fmgr.h"
#include "miscadmin.h"
#include "utils/guc.h"

#include "api/passwords.h"
#include "api/recovery.h"
#include "capture/fence.h"
#include "catalog/hiding.h"
#include "catalog/query.h"
#include "conflict/stamp.h"
#include "remote/connection.h"
#include "worker/hooks.h"
#include "worker/placement.h"
#include "worker/process.h"
#include "worker/upgrade.h"

PG_MODULE_MAGIC;

#define MOST_SUBSCRIPTIONS 10000

/* Only the extension's SQL reads these. */
static int queue_history_size_mb = 256;
static int max_queue_size_mb = 0;
static int conflict_retention_minutes = 30 * 24 * 60;
static char *library_version;

extern PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	DefineCustomIntVariable("replicate.queue_history_size",
							"Sets how much of the delivered changes each database's queue keeps.",
							"A subscriber that is restored from a backup catches up from them.",
							&queue_history_size_mb, queue_history_size_mb, 0, INT_MAX, PGC_SIGHUP,
							GUC_UNIT_MB, NULL, NULL, NULL);
	DefineCustomIntVariable("replicate.max_queue_size",
							"Sets the size of a database's queue at which subscriptions expire.",
							"Zero sets no limit.", &max_queue_size_mb, max_queue_size_mb, 0,
							INT_MAX, PGC_SIGHUP, GUC_UNIT_MB, NULL, NULL, NULL);
	DefineCustomIntVariable("replicate.conflict_retention",
							"Sets how long conflicts, replaced rows and validations are kept.",
							NULL, &conflict_retention_minutes, conflict_retention_minutes, 0,
							INT_MAX, PGC_SIGHUP, GUC_UNIT_MIN, NULL, NULL, NULL);
	DefineCustomIntVariable(
		"replicate.link_timeout",
		"Sets how long a link to another server may be silent before it counts as lost.", NULL,
		&link_timeout_ms, link_timeout_ms, 2000, INT_MAX, PGC_SIGHUP, GUC_UNIT_MS, NULL, NULL,
		NULL);
	DefineCustomIntVariable("replicate.dedicated_agents",
							"Sets how many subscriptions of a database may have a process each.",
							"Beyond that they share at most so many processes.", &dedicated_agents,
							dedicated_agents, 0, MOST_SUBSCRIPTIONS, PGC_SIGHUP, 0, NULL, NULL,
							NULL);
	DefineCustomStringVariable("replicate.library_version", "Shows the version of the library.",
							   NULL, &library_version, LIBRARY_VERSION, PGC_INTERNAL,
							   GUC_NO_SHOW_ALL | GUC_DISALLOW_IN_FILE, NULL, NULL, NULL);
	if (process_shared_preload_libraries_in_progress)
		DefineCustomIntVariable("replicate.max_subscriptions",
								"Sets how many subscriptions the server can run.", NULL,
								&max_subscriptions, max_subscriptions, 1, MOST_SUBSCRIPTIONS,
								PGC_POSTMASTER, 0, NULL, NULL, NULL);
	stamp_install();
	MarkGUCPrefixReserved(EXTENSION_NAME);

	/* Without the preload, check_setup() must still load the library, to say so. */
	if (!process_shared_preload_libraries_in_progress)
		return;
	api_note_server_start();
	registry_request_memory();
	hooks_install();
	fence_install();
	passwords_install_hooks();
	hiding_install();
	if (IsBinaryUpgrade)
		upgrade_install_check();
	else
		launcher_register();
}
