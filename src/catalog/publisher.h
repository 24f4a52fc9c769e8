/*
 * publisher.h
 *	  The publishers that this database distributes for.
 */
#ifndef REPLICATE_PUBLISHER_H
#define REPLICATE_PUBLISHER_H

#include "access/xlogdefs.h"

#define THIS_DATABASE 0

typedef struct Publisher
{
	char *name;
	char *dsn;
	char *origin;
	XLogRecPtr described_lsn; /* what we know of its publications is from before this */
	bool syncs_with_backup;
} Publisher;

/*
 * Whose queue, capture and tables are meant.  subscription_load() sets it, and so must any function
 * that SQL calls without a subscription.  catalog_query() keeps it.
 */
extern int32 current_publisher;

extern void publisher_select_for(int32 subscription);
extern void publisher_lock(int32 id, bool exclusively);
extern Publisher publisher_load(void);
extern bool publisher_knows_run(const char *run);

static inline bool
publisher_is_remote(void)
{
	return current_publisher != THIS_DATABASE;
}

#endif
