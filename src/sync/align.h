/*
 * align.h
 *	  Brings a subscriber's columns and enum labels into line with the publisher's.
 */
#ifndef REPLICATE_ALIGN_H
#define REPLICATE_ALIGN_H

#include "apply/destination.h"

extern void schema_align_types(Destination *destination);
extern void schema_align_tables(Destination *destination);

#endif
