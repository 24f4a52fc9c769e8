/*
 * receive.h
 *	  Applies another node's changes to this one.
 */
#ifndef REPLICATE_RECEIVE_H
#define REPLICATE_RECEIVE_H

#include "format/writers.h"

#include "format/bytes.h"

/* Raised in place of what would pass if the same were tried in smaller steps */
#define ERRCODE_CONTENTION MAKE_SQLSTATE('R', 'P', '0', '0', '3')

extern void receive_changes(Bytes frame, Manner manner);
extern void receive_finish(bool is_strict);
extern void receive_own_row(int32 node, Oid relid, const char *row, const char *json_nulls);

#endif
