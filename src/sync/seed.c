/*
 * seed.c
 *	  Gives a restored backup the position at which it stands.
 *
 * create_subscription() has found that out; see sql/recovery/40_seeds.sql.
 */
#include "postgres.h"

#include "apply/inventory.h"
#include "apply/position.h"
#include "format/shape.h"
#include "queue/reader.h"
#include "queue/scan.h"
#include "sync/seed.h"

/* Or it would go on capturing what it is sent, for subscriptions that are the original's. */
static const char stop_publishing[] =
	"SELECT replicate.drop_subscription(subscription) FROM replicate.subscriptions"
	" WHERE NOT replicate.is_pulled(subscription);"
	" SELECT replicate.drop_publication(publication) FROM replicate.publications;"
	" SELECT replicate.drop_distributor() WHERE replicate.is_distributed()";

/* Returns the tables that the queue has changes of in (after, end], as an array's text. */
static char *
tables_written(XLogRecPtr after, XLogRecPtr end)
{
	List *relids = NIL;
	QueueScan scan;

	scan_begin(&scan, after, end);
	while (scan_next(&scan))
	{
		uint64 bytes;
		uint64 *commands = scan_count_commands(&scan, &bytes);

		for (int i = 0; i < scan.frame.nshapes; i++)
			if (commands[i] > 0)
				relids = list_append_unique_oid(relids, shape_decode_relid(scan.frame.shapes[i]));
		pfree(commands);
	}

	/* DDL that may have run already leaves nothing but to start over. */
	if (!scan_end(&scan) || list_member_oid(relids, DDL_RELID))
		queue_report_gap();
	return oids_to_text(relids);
}

static Position
position_up_to(Destination *destination, const LoadDuties *duties, XLogRecPtr lsn)
{
	Position position;

	duties->await_queued(destination, lsn);
	if (!queue_find_position(lsn, &position))
		queue_report_gap();
	return position;
}

/* If this is interrupted, the position has no schema_lsn, and the next agent does it all again. */
void
seed_plant(Destination *destination, const LoadDuties *duties)
{
	Rows *seed = catalog_query(
		"SELECT is_publisher, lsn, schema_lsn, coalesce(unsure_until, lsn) AS unsure_until, tables"
		" FROM jsonb_to_record($1::jsonb)"
		" s(is_publisher boolean, lsn pg_lsn, schema_lsn pg_lsn, unsure_until pg_lsn, tables jsonb)",
		PARAMETERS(destination->subscription->seed));
	Position start = position_up_to(destination, duties, rows_lsn(seed, 0, "lsn"));
	Position latest = position_up_to(destination, duties, rows_lsn(seed, 0, "unsure_until"));
	char *unsure = tables_written(start.lsn, latest.lsn);

	if (rows_boolean(seed, 0, "is_publisher"))
		remote_run(destination->remote, stop_publishing);
	position_reset(destination, &start);
	destination_begin(destination);
	inventory_store_tables(destination, rows_text(seed, 0, "tables"), unsure);
	position_store_schema_lsn(destination, rows_lsn(seed, 0, "schema_lsn"));
	destination_commit(destination);
}
