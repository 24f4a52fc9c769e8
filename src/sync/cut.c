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
#include "utils/inval.h"
#include "utils/snapmgr.h"

#include "capture/ddl.h"
#include "publisher/link.h"
#include "queue/reader.h"
#include "queue/scan.h"
#include "sync/cut.h"

/*
 * What a transaction wrote before its table was published is in no queue, so the cut must see it.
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

bool
cut_has_writers(const List *relids)
{
	int writers = 0;

	for (int i = 0; i < list_length(relids) && writers == 0; i++)
	{
		LOCKTAG tag;

		SET_LOCKTAG_RELATION(tag, MyDatabaseId, list_nth_oid(relids, i));
		GetLockConflicts(&tag, ShareLock, &writers);
	}
	return writers > 0;
}

/* Takes all the locks and returns InvalidOid, or takes none and returns a table that is busy. */
static Oid
try_locking(const List *relids)
{
	for (int locked = 0; locked < list_length(relids); locked++)
	{
		Oid relid = list_nth_oid(relids, locked);

		if (ConditionalLockRelationOid(relid, AccessShareLock))
			continue;
		while (locked > 0)
			UnlockRelationOid(list_nth_oid(relids, --locked), AccessShareLock);
		return relid;
	}
	return InvalidOid;
}

static void
await_table(Oid relid)
{
	LockRelationOid(relid, AccessShareLock);
	UnlockRelationOid(relid, AccessShareLock);
}

/* Never waits while it holds one of the locks, or a user's statement could die in a deadlock. */
void
cut_lock_tables(const List *relids)
{
	Oid busy;

	while (OidIsValid(busy = try_locking(relids)))
		await_table(busy);
}

/*
 * Waits until no transaction has DDL to commit, and keeps it so until cut_allow_ddl().  It does not
 * queue up, since new DDL would then wait for the old.
 */
static void
hold_off_ddl(void)
{
	LOCKTAG gate = ddl_gate();

	while (LockAcquire(&gate, ShareLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		WaitForLockers(gate, ShareLock, false);
	AcceptInvalidationMessages();
}

/* Holds off DDL, reads the articles anew and locks their tables. */
void
cut_freeze_schema(Subscription *subscription)
{
	for (;;)
	{
		Oid busy;

		hold_off_ddl();
		subscription_take_articles(
			subscription,
			publisher_query(
				"SELECT * FROM replicate.articles_under($1::replicate.terms) ORDER BY id",
				PARAMETERS(subscription->terms)));
		busy = try_locking(articles_tables(subscription->articles));
		if (!OidIsValid(busy))
			return;
		cut_allow_ddl();
		await_table(busy);
	}
}

void
cut_allow_ddl(void)
{
	LOCKTAG gate = ddl_gate();

	LockRelease(&gate, ShareLock, false);
}

/* Has the queue DDL for the publication in (after, end], or a gap?  It must reach to the end. */
bool
cut_has_ddl(int32 publication, XLogRecPtr after, XLogRecPtr end)
{
	bool has_ddl = false;
	QueueScan scan;
	QueueRow head;

	if (!queue_read_head(&head))
		bytes_report_damage();
	scan_begin(&scan, after, Min(end, head.last.lsn));
	while (!has_ddl && scan_next(&scan) && scan.lsn <= end)
	{
		uint64 bytes;
		uint64 *commands = scan_count_commands(&scan, &bytes);

		for (int i = 0; i < scan.frame.nshapes; i++)
			has_ddl |= commands[i] > 0 && shape_decode_relid(scan.frame.shapes[i]) == DDL_RELID &&
					   shape_find_article(shape_decode_articles(scan.frame.shapes[i]),
										  publication) != NULL;
		pfree(commands);
	}
	return !scan_end(&scan) || has_ddl;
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

/* Returns those of the xids, a sorted array, that do not commit in (after, end], or -1 at a gap. */
static int
remove_queued(uint64 *xids, int count, XLogRecPtr after, XLogRecPtr end)
{
	bool *is_queued = palloc0(count * sizeof(bool));
	QueueScan scan;
	int kept = 0;

	scan_begin(&scan, after, end);
	while (scan_next(&scan))
	{
		uint64 *found =
			bsearch(&scan.transaction.position.xid, xids, count, sizeof(uint64), cut_compare_xids);

		if (found != NULL)
			is_queued[found - xids] = true;
	}
	for (int i = 0; i < count; i++)
		if (!is_queued[i])
			xids[kept++] = xids[i];
	return scan_end(&scan) ? kept : -1;
}

/*
 * Returns a registered snapshot that sees, besides what the cut's does, the queued transactions up
 * to a subscriber's position: in the published tables, exactly what that subscriber should hold.
 * This moves the publisher's view to the subscriber, so delivery need not be stopped at a cut.
 *
 * head is where the queue ended before the cut was taken.  Returns NULL if it has been trimmed.
 */
Snapshot
cut_extend(Snapshot snapshot, const Cut *cut, XLogRecPtr head, XLogRecPtr position)
{
	uint64 next = U64FromFullTransactionId(ReadNextFullTransactionId());
	uint64 *unseen = palloc((cut->nrunning + next - cut->xmax) * sizeof(uint64));
	SnapshotData extended = *snapshot;
	int count = cut->nrunning;

	/* All that is left out of xip must have ended, or readers would set false hint bits. */
	memcpy(unseen, cut->running, count * sizeof(uint64));
	for (uint64 xid = cut->xmax; xid < next; xid++)
		if (TransactionIdIsNormal((TransactionId) xid))
			unseen[count++] = xid;
	count = remove_queued(unseen, count, head, position);
	if (count < 0)
		return NULL;

	extended.xmax = (TransactionId) next;
	extended.xcnt = count;
	extended.xip = palloc(count * sizeof(TransactionId));
	for (int i = 0; i < count; i++)
		extended.xip[i] = (TransactionId) unseen[i];

	/* The queue knows only top-level xids; this has subtransactions looked up in pg_subtrans. */
	extended.suboverflowed = true;
	extended.subxcnt = 0;
	extended.copied = false;
	return RegisterSnapshot(&extended);
}

/* Does the cut contain a change of the table that a subscriber at this position lacks? */
bool
cut_is_ahead(const Cut *cut, const Subscription *subscription, Oid relid, XLogRecPtr position)
{
	bool is_ahead = false;
	QueueScan scan;
	QueueRow head;

	if (!queue_read_head(&head))
		bytes_report_damage();
	scan_begin(&scan, position, head.last.lsn);
	while (!is_ahead && scan_next(&scan))
	{
		uint64 bytes;
		uint64 *commands = scan_count_commands(&scan, &bytes);

		for (int i = 0; i < scan.frame.nshapes; i++)
			is_ahead |= commands[i] > 0 && shape_decode_relid(scan.frame.shapes[i]) == relid &&
						cut_contains(cut, &scan.transaction.position) &&
						!subscription_skips(subscription, scan.lsn, relid);
		pfree(commands);
	}
	if (!scan_end(&scan) && !is_ahead)
		queue_report_gap();
	return is_ahead;
}
