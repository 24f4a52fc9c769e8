/*
 * wal.c
 *	  How far the current publisher has got.
 */
#include "postgres.h"

#include "access/xlog.h"

#include "catalog/publisher.h"
#include "publisher/link.h"
#include "publisher/wal.h"

/*
 * Returns the end of its WAL.  Once that is queued, a distributor also has the publications and the
 * sequences as they are now.
 */
XLogRecPtr
publisher_lsn(void)
{
	if (!publisher_is_remote())
		return GetXLogInsertEndRecPtr();
	return rows_lsn(publisher_query("SELECT replicate.mark_wal() AS lsn", NO_PARAMETERS), 0, "lsn");
}

/* Returns an LSN past all that this database knows of it, without asking it. */
XLogRecPtr
publisher_known_lsn(void)
{
	return publisher_is_remote() ? publisher_load().described_lsn : GetXLogInsertEndRecPtr();
}

/* Returns a transaction ID beyond all that have committed. */
uint64
publisher_next_xid(void)
{
	return rows_integer(
		publisher_query("SELECT pg_snapshot_xmax(pg_current_snapshot()) AS xid", NO_PARAMETERS), 0,
		"xid");
}
