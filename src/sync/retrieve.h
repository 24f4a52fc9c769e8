/*
 * retrieve.h
 *	  Brings a subscriber's rows back to the publisher.
 */
#ifndef REPLICATE_RETRIEVE_H
#define REPLICATE_RETRIEVE_H

#include "sync/mismatch.h"

extern void retrieve_table(Comparison *comparison, const bool *wanted, int64 *counts);
extern void retrieve_serve(Bytes *request, StringInfo reply);

#endif
