/*
 * publisher.c
 *	  The publishers that this database distributes for.
 */
#include "postgres.h"

#include "storage/lmgr.h"

#include "catalog/publisher.h"
#include "catalog/query.h"

int32 current_publisher = THIS_DATABASE;

/* Makes a subscription's publisher the current one. */
void
publisher_select_for(int32 subscription)
{
	Rows *rows = catalog_query("SELECT max(replicate.publisher_of(publication_id)) AS publisher"
							   " FROM replicate.subscription_settings WHERE id = $1::int",
							   PARAMETERS(integer_to_text(subscription)));

	current_publisher = (int32) rows_integer(rows, 0, "publisher");
}

/* The current publisher must be remote. */
Publisher
publisher_load(void)
{
	Rows *rows = catalog_query("SELECT * FROM replicate.publisher_settings"
							   " JOIN replicate.publisher_state USING (id) WHERE id = $1::int",
							   PARAMETERS(integer_to_text(current_publisher)));

	if (rows->count == 0)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("the publisher has been dropped"),
				errhint("The publishers are listed in replicate.publishers."));
	return (Publisher){rows_text(rows, 0, "name"), rows_text(rows, 0, "dsn"),
					   rows_text(rows, 0, "origin"), rows_lsn(rows, 0, "described_lsn"),
					   rows_boolean(rows, 0, "sync_with_backup")};
}

/* Is the queue known to fit that run of its server?  One that is not in use fits any. */
bool
publisher_knows_run(const char *run)
{
	return catalog_query("SELECT FROM replicate.publisher_state"
						 " WHERE id = $1::int AND (run IS NULL OR run = $2::timestamptz)",
						 PARAMETERS(integer_to_text(current_publisher), run))
			   ->count > 0;
}

/* An exclusive lock, held to the end of the transaction, keeps its queue writer from starting. */
void
publisher_lock(int32 id, bool exclusively)
{
	bool began = catalog_begin();

	LockDatabaseObject(catalog_relid("publisher_settings"), id, 0,
					   exclusively ? ExclusiveLock : ShareLock);
	catalog_end(began);
}
