/*
 * mismatch.h
 *	  Fetches both sides' versions of suspect rows.
 */
#ifndef REPLICATE_MISMATCH_H
#define REPLICATE_MISMATCH_H

#include "apply/conflict.h"
#include "sync/compare.h"

typedef enum MismatchKind
{
	MISMATCH_MISSING, /* on the subscriber */
	MISMATCH_EXTRA,
	MISMATCH_DIFFERENT,
	MISMATCH_KINDS
} MismatchKind;

typedef struct Mismatch
{
	MismatchKind kind;
	Row key_row;
	Row publisher_row;
	ItemPointerData publisher_tid;
	const RemoteRows *subscriber_rows;
	int subscriber_row;
	bool is_duplicated; /* the subscriber has more rows with this key */
} Mismatch;

typedef void (*SuspectVisitor)(List *suspects, void *argument);
typedef void (*MismatchVisitor)(const Comparison *comparison, const List *mismatches,
								void *argument);

extern List *mismatch_fetch(const Comparison *comparison, Views views, List **suspects, int limit);
extern void mismatch_visit_suspects(Listing *listing, int batch_size, SuspectVisitor visit,
									void *argument);
extern void mismatch_visit_all(const Comparison *comparison, MismatchVisitor visit, void *argument);
extern void mismatch_count_all(Comparison *comparison, int64 *counts);
extern Conflict mismatch_describe(const Comparison *comparison, const Mismatch *mismatch);

#endif
