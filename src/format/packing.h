/*
 * packing.h
 *	  Compression, for the queue and for the way to a remote distributor.
 */
#ifndef REPLICATE_PACKING_H
#define REPLICATE_PACKING_H

#include "format/bytes.h"

extern void packing_append(StringInfo out, Bytes raw);
extern Bytes packing_expand(Bytes packed, int raw_size);

#endif
