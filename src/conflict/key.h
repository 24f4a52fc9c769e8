/*
 * key.h
 *	  The bytes by which versions name a row.
 */
#ifndef REPLICATE_KEY_H
#define REPLICATE_KEY_H

#include "executor/tuptable.h"
#include "utils/relcache.h"

#include "format/bytes.h"

typedef struct KeyEncoder KeyEncoder;

extern KeyEncoder *key_create_encoder(Relation relation);
extern void key_encode(const KeyEncoder *encoder, TupleTableSlot *slot, StringInfo out);

#endif
