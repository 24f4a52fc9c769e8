/*
 * journal.h
 *	  What a transaction has to come back to before it ends.
 */
#ifndef REPLICATE_JOURNAL_H
#define REPLICATE_JOURNAL_H

#include "format/bytes.h"

typedef struct Journal Journal;
typedef void (*JournalVisitor)(Bytes entry, void *argument);

extern void journal_add(Journal **journal, Bytes entry);
extern void journal_visit(Journal *journal, JournalVisitor visit, void *argument);
extern void journal_close(Journal **journal);

#endif
