/*
 * sequences.h
 *	  Keeps the subscriber's sequences ahead of its rows.
 */
#ifndef REPLICATE_SEQUENCES_H
#define REPLICATE_SEQUENCES_H

#include "apply/destination.h"

extern void sequences_attach(Destination *destination);
extern void sequences_note_ddl(Destination *destination, XLogRecPtr lsn);
extern void sequences_note_shown(Destination *destination, XLogRecPtr lsn);
extern void sequences_follow(Destination *destination, const List *targets);
extern void sequences_follow_all(Destination *destination);

#endif
