/*
 * skipped.h
 *	  Makes good what a skipped transaction did to one table.
 */
#ifndef REPLICATE_SKIPPED_H
#define REPLICATE_SKIPPED_H

#include "sync/mend.h"

extern bool skipped_mend_keys(Mend *mend, XLogRecPtr lsn);

#endif
