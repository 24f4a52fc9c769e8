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
	cut.xmax = strtou64(rest + 1, &rest, 10);
	while (rest[0] != '\0' && rest[1] != '\0')
		cut.running[cut.nrunning++] = strtou64(rest + 1, &rest, 10);
	return cut;
}

/* xid is a top-level transaction's. */
bool
cut_sees(const Cut *cut, uint64 xid)
{
	return xid < cut->xmin ||
		   (xid < cut->xmax &&
			bsearch(&xid, cut->running, cut->nrunning, sizeof(uint64), cut_compare_xids) == NULL);
}
