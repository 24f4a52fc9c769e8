/*
 * slices.h
 *	  Reads the published rows of a table as of a cut, a slice at a time.
 */
#ifndef REPLICATE_SLICES_H
#define REPLICATE_SLICES_H

#include "apply/destination.h"

/* A process reads one table at a time, and within one subtransaction. */
extern void slices_begin(const Subscription *subscription, const Target *target, const Cut *cut,
						 const char *condition);
extern Bytes slices_next(int size);
extern void slices_end(void);

extern void slices_serve_begin(Bytes *request, StringInfo reply);
extern void slices_serve_next(Bytes *request, StringInfo reply);
extern void slices_serve_end(Bytes *request, StringInfo reply);

#endif
