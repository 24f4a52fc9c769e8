/*
 * receive.h
 *	  Applies another node's changes to this one.
 */
#ifndef REPLICATE_RECEIVE_H
#define REPLICATE_RECEIVE_H

#include "format/bytes.h"

/* Raised in place of what would pass if the same were tried in smaller steps */
#define ERRCODE_CONTENTION MAKE_SQLSTATE('R', 'P', '0', '0', '3')

typedef enum Manner
{
	MANNER_YIELDING = 'y', /* gives way to this node's transactions */
	MANNER_PATIENT = 'p',
	MANNER_EXCLUSIVE = 'x', /* keeps other writers out of the tables */
	MANNER_IMMEDIATE = 'i'	/* for a transaction that has not committed at its site */
} Manner;

extern void receive_changes(Bytes frame, Manner manner);
extern void receive_finish(bool is_strict);
extern void receive_own_row(int32 node, Oid relid, const char *row, const char *json_nulls);

#endif
