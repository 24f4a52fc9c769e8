/*
 * outlet.h
 *	  Passes what the log reader sends on to a remote distributor.
 */
#ifndef REPLICATE_OUTLET_H
#define REPLICATE_OUTLET_H

#include "access/xlogdefs.h"

#include "format/bytes.h"

/* A poll is answered within this time. */
#define OUTLET_PATIENCE_MS 1000

extern XLogRecPtr outlet_mark_wal(void);
extern void outlet_serve_begin(Bytes *request, StringInfo reply);
extern void outlet_serve_poll(Bytes *request, StringInfo reply);

#endif
