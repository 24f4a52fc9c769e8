/*
 * wal.h
 *	  How far the current publisher has got.
 */
#ifndef REPLICATE_WAL_H
#define REPLICATE_WAL_H

#include "access/xlogdefs.h"

extern XLogRecPtr publisher_lsn(void);
extern XLogRecPtr publisher_known_lsn(void);
extern uint64 publisher_next_xid(void);

#endif
