/*
 * clock.c
 *	  The hybrid clock that stamps versions.
 *
 * A stamp is the time in microseconds, or one more than the highest stamp that this server has
 * given or received.  A change is therefore later than any that its node had seen, whatever the
 * nodes' clocks say.  The server has one clock, which each database moves up to what it has stored
 * before its first use.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/ipc.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/timestamp.h"

#include "catalog/query.h"
#include "catalog/role.h"
#include "conflict/clock.h"

/* A database that another has displaced only looks at its versions once more. */
#define RESTORED_DATABASES 251

typedef struct Clock
{
	pg_atomic_uint64 stamp;
	pg_atomic_uint64 last_version;
	Oid restored[RESTORED_DATABASES];
} Clock;

static Clock *shared = NULL;
static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static void
request_memory(void)
{
	if (next_request_hook)
		next_request_hook();
	RequestAddinShmemSpace(sizeof(Clock));
}

static void
attach_memory(void)
{
	bool found;

	if (next_startup_hook)
		next_startup_hook();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	shared = ShmemInitStruct("replicate clock", sizeof(Clock), &found);
	if (!found)
	{
		memset(shared, 0, sizeof(Clock));
		pg_atomic_init_u64(&shared->stamp, 0);
		pg_atomic_init_u64(&shared->last_version, 0);
	}
	LWLockRelease(AddinShmemInitLock);
}

void
clock_request_memory(void)
{
	next_request_hook = shmem_request_hook;
	shmem_request_hook = request_memory;
	next_startup_hook = shmem_startup_hook;
	shmem_startup_hook = attach_memory;
}

static void
raise_to(pg_atomic_uint64 *value, int64 floor)
{
	uint64 seen = pg_atomic_read_u64(value);

	while ((int64) seen < floor && !pg_atomic_compare_exchange_u64(value, &seen, floor))
		continue;
}

static void
restore(void)
{
	SavedRole saved = role_assume_reader(BOOTSTRAP_SUPERUSERID, value_settings);
	Rows *stored = catalog_query("SELECT * FROM replicate.stored_stamps()", NO_PARAMETERS);

	role_restore(saved);
	raise_to(&shared->stamp, rows_integer(stored, 0, "clock"));
	raise_to(&shared->last_version, rows_integer(stored, 0, "last_version"));
}

static Clock *
the_clock(void)
{
	if (unlikely(shared == NULL))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("replicate is not in shared_preload_libraries"),
				errhint("Add it there and restart the server."));
	if (unlikely(shared->restored[MyDatabaseId % RESTORED_DATABASES] != MyDatabaseId))
	{
		restore();
		shared->restored[MyDatabaseId % RESTORED_DATABASES] = MyDatabaseId;
	}
	return shared;
}

int64
clock_next(void)
{
	raise_to(&the_clock()->stamp, GetCurrentTimestamp() - 1);
	return (int64) pg_atomic_add_fetch_u64(&shared->stamp, 1);
}

void
clock_advance(int64 stamp)
{
	raise_to(&the_clock()->stamp, stamp);
}

int64
clock_read(void)
{
	pg_memory_barrier();
	return (int64) pg_atomic_read_u64(&the_clock()->stamp);
}

void
clock_note_version(int64 stamp)
{
	raise_to(&the_clock()->last_version, stamp);
}

/* No version on this server is later. */
int64
clock_last_version(void)
{
	return (int64) pg_atomic_read_u64(&the_clock()->last_version);
}
