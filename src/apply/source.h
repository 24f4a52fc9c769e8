/*
 * source.h
 *	  The publisher's current version of a row.
 */
#ifndef REPLICATE_SOURCE_H
#define REPLICATE_SOURCE_H

#include "utils/snapshot.h"

#include "format/row.h"

extern Row source_fetch(Relation relation, RowEncoder *encoder, Snapshot snapshot, Row key_row,
						ItemPointer tid);
extern Row source_fetch_row(const Shape *shape, Row key_row);

#endif
