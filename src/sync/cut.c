/*
 * cut.c
 *	  Taking a publisher snapshot that can be lined up with the queue.
 *
 * Every commit that a snapshot sees lies before the end of WAL as read just afterwards, and every
 * commit that was queued beforehand is one that it sees.  The transactions in between are told
 * apart by their xids.
 *
 * TRUNCATE and rewrites show an older snapshot an empty table, so tables are locked first.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/snapmgr.h"

#include "sync/cut.h"

/* What a transaction wrote before its table was published is in no queue, so the cut must see it.
 */
void
cut_await_writers(const List *relids)
{
	List *tags = NIL;
	ListCell *cell;

	foreach(cell, relids)
	{
		LOCKTAG *tag = palloc(sizeof(LOCKTAG));

		SET_LOCKTAG_RELATION(*tag, MyDatabaseId, lfirst_oid(cell));
		tags = lappend(tags, tag);
	}
	WaitForLockersMultiple(tags, ShareLock, false);
	list_free_deep(tags);
}

/* Never waits while it holds one of the locks, or a user's statement could die in a deadlock. */
void
cut_lock_tables(const List *relids)
{
	for (int locked = 0; locked < list_length(relids);)
	{
		Oid relid = list_nth_oid(relids, locked);

		if (ConditionalLockRelationOid(relid, AccessShareLock))
		{
			locked++;
			continue;
		}
		while (locked > 0)
			UnlockRelationOid(list_nth_oid(relids, --locked), AccessShareLock);
		LockRelationOid(relid, AccessShareLock);
		UnlockRelationOid(relid, AccessShareLock);
	}
}

/* The caller unregisters the snapshot. */
Snapshot
cut_take(Cut *cut)
{
	Snapshot snapshot;

	(void) GetTransactionSnapshot();
	snapshot = RegisterSnapshot(GetLatestSnapshot());
	*cut = cut_of_snapshot(snapshot, GetXLogInsertEndRecPtr());

	/* A crash must not take back a commit that the subscriber is about to be given. */
	XLogFlush(cut->lsn);
	return snapshot;
}
