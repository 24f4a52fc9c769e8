/*
 * cut.c
 *	  Taking a publisher snapshot that can be lined up with the queue.
 *
 * Every commit that a snapshot sees lies before the end of WAL as read just afterwards, and every
 * commit that was queued beforehand is one that it sees.  The transactions in between are told
 * apart by their xids.
 *
 * TRUNCATE and rewrites show an older snapshot an empty table, so tables are locked first: see
 * locks.c.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"

#include "catalog/publisher.h"
#include "publisher/link.h"
#include "publisher/wal.h"
#include "queue/reader.h"
#include "queue/scan.h"
#include "sync/cut.h"

#define PINNING_CURSOR "replicate_cut"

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

/* The cursor keeps what the snapshot sees from being vacuumed. */
void
cut_serve_take(Bytes *request, StringInfo reply)
{
	Cut cut;

	(void) GetTransactionSnapshot();
	if (GetPortalByName(PINNING_CURSOR) == NULL)
		catalog_open_named_cursor(PINNING_CURSOR, "SELECT", GetLatestSnapshot(), 0);
	cut = cut_of_snapshot(GetLatestSnapshot(), InvalidXLogRecPtr);
	cut.lsn = GetXLogInsertEndRecPtr();

	/* A crash must not take back a commit that the subscriber is about to be given. */
	XLogFlush(cut.lsn);
	cut_encode(&cut, reply);
}

/*
 * The tables can be read at the cut until the current subtransaction is rolled back, or all
 * commits.
 */
Cut
cut_take(void)
{
	Bytes reply;
	Cut cut;

	publisher_join_transaction();
	reply = publisher_call(SERVICE(cut_serve_take), makeStringInfo());
	cut = cut_decode(&reply);
	if (publisher_is_remote())
		cut.lsn = publisher_lsn();
	return cut;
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
 * Makes the cut see the queued transactions up to a subscriber's position too: in the published
 * tables, exactly what that subscriber should hold.  This moves the publisher's view to the
 * subscriber, so delivery need not be stopped at a cut.
 *
 * head is where the queue ended before the cut was taken.  Returns false if it has been trimmed.
 */
bool
cut_extend(Cut *cut, XLogRecPtr head, XLogRecPtr position)
{
	uint64 next = publisher_next_xid();
	uint64 *unseen = palloc((cut->nrunning + next - cut->xmax) * sizeof(uint64));
	int count = cut->nrunning;

	/* All that is left out must have ended, or readers would set false hint bits. */
	memcpy(unseen, cut->running, count * sizeof(uint64));
	for (uint64 xid = cut->xmax; xid < next; xid++)
		if (TransactionIdIsNormal((TransactionId) xid))
			unseen[count++] = xid;
	count = remove_queued(unseen, count, head, position);
	if (count < 0)
		return false;

	*cut = (Cut){Max(cut->lsn, position), cut->xmin, next, count, unseen};
	return true;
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
