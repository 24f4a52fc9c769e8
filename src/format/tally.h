/*
 * tally.h
 *	  Counts of transactions and commands, by publication.
 */
#ifndef REPLICATE_TALLY_H
#define REPLICATE_TALLY_H

#include "format/frame.h"

typedef struct TallyEntry
{
	int32 publication;
	int64 transactions;
	int64 commands;
	XLogRecPtr last_counted; /* keeps a transaction from counting twice */
} TallyEntry;

/* A tally is a List of TallyEntry. */
extern TallyEntry *tally_entry(List **tally, int32 publication);
extern void tally_add_frame(List **tally, Frame frame, XLogRecPtr after);
extern void tally_encode(const List *tally, StringInfo out);
extern List *tally_decode(Bytes encoded);

#endif
