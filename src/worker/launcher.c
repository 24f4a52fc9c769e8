/*
 * launcher.c
 *	  Keeps each worker running that the registry wants.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "catalog/query.h"
#include "worker/placement.h"
#include "worker/process.h"

/* A process that has not attached by then has failed to start. */
#define ATTACH_TIMEOUT_MS 10000
#define STARVED_RETRY_MS 200

static const struct
{
	const char *function;
	const char *role;
} kinds[] = {
	[WORKER_MANAGER] = {"manager_main", "manager"},
	[WORKER_CAPTURE] = {"queue_writer_main", "queue writer"},
	[WORKER_AGENT] = {"agent_main", "agent"},
	[WORKER_LOADER] = {"loader_main", "loader"},
	[WORKER_VALIDATOR] = {"validator_main", "validator"},
	[WORKER_POOL] = {"pool_main", "agent"},
	[WORKER_PULL_AGENT] = {"pull_agent_main", "pull agent"},
	[WORKER_FAREWELL] = {"farewell_main", "farewell"},
};

void
launcher_register(void)
{
	BackgroundWorker process;

	process_describe(&process, "launcher_main", "launcher");
	process.bgw_restart_time = 1;
	RegisterBackgroundWorker(&process);
}

static List *
list_databases(void)
{
	bool began = catalog_begin();
	Relation relation = table_open(DatabaseRelationId, AccessShareLock);
	TableScanDesc scan = table_beginscan_catalog(relation, 0, NULL);
	List *databases = NIL;
	HeapTuple tuple;

	while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_database database = (Form_pg_database) GETSTRUCT(tuple);

		if ((database->datallowconn || !database->datistemplate) &&
			database->datconnlimit != DATCONNLIMIT_INVALID_DB)
			databases = lappend_oid(databases, database->oid);
	}
	table_endscan(scan);
	table_close(relation, AccessShareLock);
	catalog_end(began);
	return databases;
}

/* Returns false if the server has no slot.  The caller holds the registry's lock. */
static bool
launch(Worker *worker, TimestampTz now)
{
	static uint32 launches = 0;
	BackgroundWorker process;
	uint32 number = (uint32) MyProcPid << 16 | (++launches & PG_UINT16_MAX) | 1U << 31;

	process_describe(&process, kinds[worker->key.kind].function, kinds[worker->key.kind].role);
	process.bgw_main_arg = Int32GetDatum(worker - registry->workers);
	memcpy(process.bgw_extra, &number, sizeof(number));

	/* The postmaster's notice of the exit says that the process slot is free again. */
	process.bgw_notify_pid = MyProcPid;
	if (!RegisterDynamicBackgroundWorker(&process, NULL))
		return false;
	worker->launch = number;
	worker->launched_at = now;
	return true;
}

static void
give_up_launches(TimestampTz now)
{
	foreach_worker(worker)
	{
		if (worker->launch != 0 &&
			TimestampDifferenceExceeds(worker->launched_at, now, ATTACH_TIMEOUT_MS))
			registry_note_exit(worker);
	}
}

/* When a worker that is not running has to be looked at again. */
static TimestampTz
next_look(const Worker *worker, TimestampTz now)
{
	if (worker->launch != 0)
		return TimestampTzPlusMilliseconds(worker->launched_at, ATTACH_TIMEOUT_MS);
	return worker->next_launch > now ? worker->next_launch
									 : TimestampTzPlusMilliseconds(now, STARVED_RETRY_MS);
}

/* Starts the workers that are due.  Returns the milliseconds until the next is, or -1. */
static long
launch_due_workers(int *managers_on_their_way)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "placement", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz next = DT_NOEND;

	*managers_on_their_way = 0;
	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	give_up_launches(now);
	placement_run(launch, now);
	foreach_worker(worker)
	{
		if (!worker->is_wanted || worker->pid != 0)
			continue;
		next = Min(next, next_look(worker, now));
		*managers_on_their_way += worker->key.kind == WORKER_MANAGER && worker->delay_ms == 0;
	}
	LWLockRelease(registry->lock);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return next == DT_NOEND ? -1 : Max(TimestampDifferenceMilliseconds(now, next), 1);
}

/* A manager that was asked for while its database was being dropped can never connect. */
static void
forget_dropped_databases(void)
{
	foreach_worker(worker)
	{
		Oid database = worker->key.database;

		if (worker->key.kind == WORKER_MANAGER && worker->pid == 0 && worker->delay_ms > 0)
		{
			List *databases = list_databases();

			if (OidIsValid(database) && !list_member_oid(databases, database))
				registry_stop_database(database);
			list_free(databases);
		}
	}
}

static bool
take_scan_request(void)
{
	bool requested;

	LWLockAcquire(registry->lock, LW_EXCLUSIVE);
	requested = registry->needs_scan;
	registry->needs_scan = false;
	LWLockRelease(registry->lock);
	return requested;
}

static void
detach_launcher(int code, Datum argument)
{
	registry->launcher = NULL;
	registry->needs_scan = true;
}

/*
 * Only a process that is connected to a database can tell whether it publishes, so every database
 * gets a manager once, one after the other.  Those with nothing to do leave at once.
 */
void
launcher_main(Datum argument)
{
	List *unvisited = NIL;

	process_handle_signals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	before_shmem_exit(detach_launcher, (Datum) 0);
	registry->launcher = MyLatch;

	for (;;)
	{
		int managers_on_their_way;
		long timeout_ms;

		process_check_interrupts();
		if (take_scan_request())
		{
			list_free(unvisited);
			unvisited = list_databases();
		}
		forget_dropped_databases();
		timeout_ms = launch_due_workers(&managers_on_their_way);
		if (unvisited != NIL && managers_on_their_way == 0 &&
			registry_request_manager(llast_oid(unvisited)))
			unvisited = list_delete_last(unvisited);
		process_sleep(unvisited != NIL ? STARVED_RETRY_MS : timeout_ms, WAIT_FOR_WORK);
	}
}
