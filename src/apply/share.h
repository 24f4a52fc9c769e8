/*
 * share.h
 *	  What further streams have committed on a subscriber ahead of its position.
 */
#ifndef REPLICATE_SHARE_H
#define REPLICATE_SHARE_H

#include "apply/division.h"

extern void share_begin(Destination *session);
extern void share_store(Destination *session, const Division *division, int stream, XLogRecPtr lsn);
extern void share_forget_all(Destination *destination);

extern void share_fence(Destination *destination);
extern XLogRecPtr share_find_end(Destination *destination);
extern void share_load_all(Destination *destination);
extern bool share_is_applied(const Destination *destination, const Change *change, XLogRecPtr lsn);

#endif
