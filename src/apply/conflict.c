/*
 * conflict.c
 *	  Records of conflicts, with the rows that were replaced.
 *
 * A repair and its record commit together on the subscriber.  The agent then moves the record to
 * the publisher, where a unique id makes that harmless to repeat after a crash.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "utils/memutils.h"

#include "apply/conflict.h"

/* As many records as fit into a few megabytes, and at least one. */
static const char fetch_records[] =
	"SELECT json_agg(c ORDER BY id) AS records, array_agg(id) AS ids FROM ("
	" SELECT *, sum(size) OVER (ORDER BY id) - size AS preceding FROM ("
	"  SELECT *, coalesce(octet_length(local_row), 0)::bigint"
	"   + coalesce(octet_length(remote_row), 0) AS size"
	"  FROM replicate.subscriber_conflicts WHERE token = $1 ORDER BY id LIMIT 5000) s) c"
	" WHERE preceding < 4000000";

static const char *
lsn_or_null(XLogRecPtr lsn)
{
	return XLogRecPtrIsInvalid(lsn) ? NULL : lsn_to_text(lsn);
}

/* Part of the subscriber's open transaction. */
void
conflict_record_repair(Destination *destination, const Conflict *conflict)
{
	const char *values[] = {destination->subscription->token,
							lsn_or_null(conflict->lsn),
							conflict->table_name,
							conflict->key,
							conflict->kind,
							conflict->local_row,
							conflict->remote_row,
							conflict->resolution};

	destination->record_conflict.sql =
		"INSERT INTO replicate.subscriber_conflicts"
		" (token, lsn, table_name, key, kind, local_row, remote_row, resolution)"
		" VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
	pipeline_execute(destination->remote, &destination->record_conflict,
					 (Arguments){lengthof(values), values}, 1, NULL);
	destination->has_conflicts = true;
}

/* For a conflict that replaces nothing on the subscriber. */
void
conflict_record_here(const char *subscription, const Conflict *conflict)
{
	catalog_query("INSERT INTO replicate.conflict_log"
				  " (subscription, lsn, table_name, key, kind, local_row, remote_row, resolution)"
				  " VALUES ($1, $2::pg_lsn, $3, $4::json, $5, $6::json, $7::json, $8)",
				  PARAMETERS(subscription, lsn_or_null(conflict->lsn), conflict->table_name,
							 conflict->key, conflict->kind, conflict->local_row,
							 conflict->remote_row, conflict->resolution));
}

/* Needs both sides to be outside a transaction. */
void
conflict_fetch_all(Remote *remote, const char *token, const char *subscription)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "conflicts", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);

	for (;;)
	{
		RemoteRows *rows = remote_query(remote, fetch_records, PARAMETERS(token));

		if (remote_text(rows, 0, "records") == NULL)
			break;
		catalog_query("SELECT replicate.store_conflicts($1, $2::json)",
					  PARAMETERS(subscription, remote_string(rows, 0, "records")));
		XLogFlush(GetXLogInsertEndRecPtr());
		remote_query(
			remote, "DELETE FROM replicate.subscriber_conflicts WHERE token = $1 AND id = ANY ($2)",
			PARAMETERS(token, remote_text(rows, 0, "ids")));
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}
