/*
 * align.h
 *	  Brings a subscriber's columns and enum labels into line with the publisher's.
 */
#ifndef REPLICATE_ALIGN_H
#define REPLICATE_ALIGN_H

#include "apply/destination.h"

typedef struct Alignment
{
	Rows *types;  /* these come first, as a new label cannot be used before it is committed */
	Rows *tables; /* and these once the types of new columns are there */
} Alignment;

extern Alignment align_read(const Subscription *subscription);
extern void align_run(Destination *destination, const Rows *steps);

#endif
