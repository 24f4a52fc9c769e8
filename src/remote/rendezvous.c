/*
 * rendezvous.c
 *	  Where a distributor's processes meet a subscriber that has dialled in.
 *
 * A pull subscription's connection string is only a key.  While its subscriber is connected, the
 * backend that serves it listens on a Unix socket, which is among the temporary files so that other
 * users cannot reach it, backups leave it out and a restart removes it.
 */
#include "postgres.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/file_utils.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/lock.h"

#include "remote/rendezvous.h"

/* As in replicate.pull_address() */
#define ADDRESS_PREFIX "service=replicate_pull_"
#define KEY_DIGITS 16

#define TEMPORARY_FILES "base/" PG_TEMP_FILES_DIR
#define SOCKET_NAME ".s.PGSQL.1"

/* SQL's advisory locks have 1 or 2 in this field. */
typedef enum RendezvousLock
{
	LOCK_CLAIMED = 0x5201,
	LOCK_LISTENING,
	LOCK_LASTING /* the link is not only for creating the subscription */
} RendezvousLock;

static pgsocket listener = PGINVALID_SOCKET;
static uint64 claimed_key = 0;

/* Returns zero for an ordinary connection string. */
static uint64
key_of(const char *dsn)
{
	char digits[KEY_DIGITS + 1];

	if (strncmp(dsn, ADDRESS_PREFIX, strlen(ADDRESS_PREFIX)) != 0)
		return 0;
	strlcpy(digits, dsn + strlen(ADDRESS_PREFIX), sizeof(digits));
	return strtou64(digits, NULL, 16);
}

static LOCKTAG
lock_of(uint64 key, RendezvousLock kind)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) (key >> 32), (uint32) key, kind);
	return tag;
}

/* Relative to the data directory */
static char *
folder_of(uint64 key)
{
	return psprintf("%s/%s%u_%llx", TEMPORARY_FILES, PG_TEMP_FILE_PREFIX, MyDatabaseId,
					(unsigned long long) key);
}

static struct sockaddr_un
address_of(uint64 key)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	snprintf(address.sun_path, sizeof(address.sun_path), "%s/" SOCKET_NAME, folder_of(key));
	return address;
}

/* libpq wants an absolute path, and a short one without commas. */
static const char *
data_directory_for(uint64 key)
{
	struct sockaddr_un address = address_of(key);
	bool fits = strlen(DataDir) + 1 + strlen(address.sun_path) < sizeof(address.sun_path);

	return fits && strpbrk(DataDir, ",'\\") == NULL ? DataDir : "/proc/self/cwd";
}

static bool
is_locked(uint64 key, RendezvousLock kind)
{
	LOCKTAG tag = lock_of(key, kind);

	return LockWaiterCount(&tag) > 0;
}

static void
lock(uint64 key, RendezvousLock kind)
{
	LOCKTAG tag = lock_of(key, kind);

	(void) LockAcquire(&tag, ExclusiveLock, true, false);
}

/* Only whoever has claimed the key can hold its other locks. */
static void
unlock(uint64 key, RendezvousLock kind)
{
	LOCKTAG tag = lock_of(key, kind);

	if (is_locked(key, kind))
		LockRelease(&tag, ExclusiveLock, true);
}

/* Is it worth starting an agent?  For an ordinary connection string it always is. */
bool
rendezvous_is_lasting(const char *dsn)
{
	return key_of(dsn) == 0 || is_locked(key_of(dsn), LOCK_LASTING);
}

/* Returns what libpq is to connect to.  The user's name tells the relay who is calling. */
const char *
rendezvous_resolve(const char *dsn)
{
	uint64 key = key_of(dsn);

	if (key == 0)
		return dsn;
	if (!is_locked(key, LOCK_LISTENING))
		ereport(ERROR, errcode(ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION),
				errmsg("the subscriber of this pull subscription is not connected"),
				errhint("Make the call on the subscriber, or look at replicate.status there."));
	return psprintf("host='%s/%s' hostaddr='' port=1 user=%d dbname=pull", data_directory_for(key),
					folder_of(key), MyProcPid);
}

/* A backend whose subscriber has gone can linger until the link times out. */
static void
claim(uint64 key)
{
	LOCKTAG tag = lock_of(key, LOCK_CLAIMED);
	LockData *locks = GetLockStatusData();

	for (int i = 0; i < locks->nelements; i++)
		if (memcmp(&locks->locks[i].locktag, &tag, sizeof(tag)) == 0)
			kill(locks->locks[i].pid, SIGTERM);
	lock(key, LOCK_CLAIMED);
	claimed_key = key;
}

/* Returns the listening socket.  Call rendezvous_close() afterwards, even if this fails. */
pgsocket
rendezvous_open(const char *dsn, bool is_lasting)
{
	uint64 key = key_of(dsn);
	struct sockaddr_un address = address_of(key);

	claim(key);
	PathNameCreateTemporaryDir(TEMPORARY_FILES, folder_of(key));
	unlink(address.sun_path);
	listener = socket(AF_UNIX, SOCK_STREAM, 0);
	if (listener == PGINVALID_SOCKET || chmod(folder_of(key), S_IRWXU) != 0 ||
		bind(listener, (struct sockaddr *) &address, sizeof(address)) != 0 ||
		listen(listener, SOMAXCONN) != 0 || !pg_set_noblock(listener))
		ereport(ERROR, errcode_for_socket_access(),
				errmsg("could not listen on socket \"%s\": %m", address.sun_path));

	lock(key, LOCK_LISTENING);
	if (is_lasting)
		lock(key, LOCK_LASTING);
	return listener;
}

void
rendezvous_close(void)
{
	if (claimed_key == 0)
		return;
	unlock(claimed_key, LOCK_LASTING);
	unlock(claimed_key, LOCK_LISTENING);
	if (listener != PGINVALID_SOCKET)
		closesocket(listener);
	unlink(address_of(claimed_key).sun_path);
	rmdir(folder_of(claimed_key));
	unlock(claimed_key, LOCK_CLAIMED);
	listener = PGINVALID_SOCKET;
	claimed_key = 0;
}
