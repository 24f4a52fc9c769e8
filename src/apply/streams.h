/*
 * streams.h
 *	  Applies one batch, or one large transaction, over several sessions at once.
 */
#ifndef REPLICATE_STREAMS_H
#define REPLICATE_STREAMS_H

#include "apply/division.h"

extern Destination *streams_session(Destination *destination, int stream);

extern Destination *streams_begin_one(Destination *destination, int stream);
extern void streams_begin(Destination *destination);
extern void streams_send(Destination *destination, const List *shares);
extern bool streams_succeed(Destination *destination);
extern void streams_roll_back(Destination *destination);
extern void streams_commit(Destination *destination, const Division *division, XLogRecPtr lsn);

#endif
