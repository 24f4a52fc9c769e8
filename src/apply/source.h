/*
 * source.h
 *	  The publisher's current version of a row.
 */
#ifndef REPLICATE_SOURCE_H
#define REPLICATE_SOURCE_H

#include "format/row.h"

extern Row source_fetch_row(const Shape *shape, Row key_row);

#endif
