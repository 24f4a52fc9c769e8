/*
 * plugin.h
 *	  The output plugin.
 */
#ifndef REPLICATE_PLUGIN_H
#define REPLICATE_PLUGIN_H

#include "access/xlogdefs.h"

extern void plugin_flush(bool urgent);
extern XLogRecPtr plugin_last_sent(void);
extern uint64 plugin_transactions_seen(void);

#endif
