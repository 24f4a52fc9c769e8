/*
 * cut.c
 *	  Which transactions a copy of a table already contains.
 *
 * The text form of the snapshot is that of type pg_snapshot.
 */
#include "postgres.h"

#include "format/cut.h"

int
cut_compare_xids(const void *a, const void *b)
{
	uint64 first = *(const uint64 *) a;
	uint64 second = *(const uint64 *) b;

	return (first > second) - (first < second);
}

static uint64
widen(FullTransactionId next, TransactionId xid)
{
	return U64FromFullTransactionId(FullTransactionIdFromAllowableAt(next, xid));
}

/* lsn is the end of WAL at some moment after the snapshot was taken. */
Cut
cut_of_snapshot(Snapshot snapshot, XLogRecPtr lsn)
{
	FullTransactionId next = ReadNextFullTransactionId();
	Cut cut = {lsn, widen(next, snapshot->xmin), widen(next, snapshot->xmax), (int) snapshot->xcnt};

	cut.running = palloc(cut.nrunning * sizeof(uint64));
	for (int i = 0; i < cut.nrunning; i++)
		cut.running[i] = widen(next, snapshot->xip[i]);
	qsort(cut.running, cut.nrunning, sizeof(uint64), cut_compare_xids);
	return cut;
}

char *
cut_snapshot_to_text(const Cut *cut)
{
	StringInfoData text;

	initStringInfo(&text);
	appendStringInfo(&text, UINT64_FORMAT ":" UINT64_FORMAT ":", cut->xmin, cut->xmax);
	for (int i = 0; i < cut->nrunning; i++)
		appendStringInfo(&text, "%s" UINT64_FORMAT, i > 0 ? "," : "", cut->running[i]);
	return text.data;
}

Cut
cut_from_text(XLogRecPtr lsn, const char *snapshot)
{
	Cut cut = {.lsn = lsn, .running = palloc(strlen(snapshot) * sizeof(uint64))};
	char *rest;

	cut.xmin = strtou64(snapshot, &rest, 10);
	cut.xmax = strtou64(rest + (rest[0] != '\0'), &rest, 10);
	while (rest[0] != '\0' && rest[1] != '\0')
		cut.running[cut.nrunning++] = strtou64(rest + 1, &rest, 10);
	return cut;
}

void
cut_encode(const Cut *cut, StringInfo out)
{
	bytes_put64(out, cut->lsn);
	bytes_put_string(out, cut_snapshot_to_text(cut));
}

Cut
cut_decode(Bytes *source)
{
	XLogRecPtr lsn = bytes_take64(source);

	return cut_from_text(lsn, bytes_take_string(source));
}

/*
 * Returns a snapshot that is yet to be registered or pushed, and sees nothing of this transaction.
 * The cut must have been taken in that.
 */
Snapshot
cut_to_snapshot(const Cut *cut)
{
	Snapshot snapshot = palloc0(sizeof(SnapshotData));

	snapshot->snapshot_type = SNAPSHOT_MVCC;
	snapshot->xmin = (TransactionId) cut->xmin;
	snapshot->xmax = (TransactionId) cut->xmax;
	snapshot->xcnt = cut->nrunning;
	snapshot->xip = palloc(cut->nrunning * sizeof(TransactionId));
	for (int i = 0; i < cut->nrunning; i++)
		snapshot->xip[i] = (TransactionId) cut->running[i];

	/* A cut has only top-level xids; this has subtransactions looked up in pg_subtrans. */
	snapshot->suboverflowed = true;
	return snapshot;
}

/* xid is a top-level transaction's. */
bool
cut_sees(const Cut *cut, uint64 xid)
{
	return xid < cut->xmin ||
		   (xid < cut->xmax &&
			bsearch(&xid, cut->running, cut->nrunning, sizeof(uint64), cut_compare_xids) == NULL);
}
