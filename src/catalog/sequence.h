/*
 * sequence.h
 *	  Reads this database's sequences without waiting.
 */
#ifndef REPLICATE_SEQUENCE_H
#define REPLICATE_SEQUENCE_H

#include "access/xlogdefs.h"

typedef struct SequenceState
{
	int64 value;
	bool is_called;
	XLogRecPtr logged_at;
} SequenceState;

extern bool sequence_read(Oid relid, SequenceState *state);

#endif
