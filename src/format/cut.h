/*
 * cut.h
 *	  Which transactions a copy of a table already contains.
 */
#ifndef REPLICATE_FORMAT_CUT_H
#define REPLICATE_FORMAT_CUT_H

#include "utils/snapshot.h"

#include "format/frame.h"

/* The transactions up to lsn that a snapshot saw.  A zeroed cut contains none. */
typedef struct Cut
{
	XLogRecPtr lsn;
	uint64 xmin;
	uint64 xmax;
	int nrunning;
	uint64 *running; /* ascending */
} Cut;

extern Cut cut_of_snapshot(Snapshot snapshot, XLogRecPtr lsn);
extern char *cut_snapshot_to_text(const Cut *cut);
extern Cut cut_from_text(XLogRecPtr lsn, const char *snapshot);
extern void cut_encode(const Cut *cut, StringInfo out);
extern Cut cut_decode(Bytes *source);
extern Snapshot cut_to_snapshot(const Cut *cut);
extern int cut_compare_xids(const void *a, const void *b);
extern bool cut_sees(const Cut *cut, uint64 xid);

static inline bool
cut_contains(const Cut *cut, const Position *transaction)
{
	return transaction->lsn <= cut->lsn && cut_sees(cut, transaction->xid);
}

#endif
