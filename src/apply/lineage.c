/*
 * lineage.c
 *	  What a subscriber's position says of the publisher's past.
 *
 * Beside its LSN, the position names the publisher's last runs, the subscription's incarnation, the
 * last resync and the open skips.  A restore takes each of them back on one side only; sql/recovery
 * has the rest.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "apply/inventory.h"
#include "apply/lineage.h"
#include "catalog/publisher.h"
#include "publisher/link.h"
#include "queue/reader.h"

/* Was the position taken since the subscription last started over? */
bool
lineage_is_current(Destination *destination)
{
	const Subscription *subscription = destination->subscription;

	return remote_count(remote_query(
			   destination->remote,
			   "SELECT FROM replicate.subscriber_positions WHERE token = $1 AND incarnation = $2",
			   PARAMETERS(subscription->token, subscription->incarnation))) > 0;
}

/* Is all that the subscriber has been sent, in the stream or at a cut, in this server's WAL? */
bool
lineage_is_ours(Destination *destination)
{
	RemoteRows *sent = remote_query(
		destination->remote,
		"SELECT lineage, greatest(lsn, schema_lsn,"
		" (SELECT max(lsn) FROM replicate.subscriber_shares WHERE token = $1),"
		" (SELECT max(cut_lsn) FROM replicate.subscriber_tables WHERE token = $1)) AS lsn"
		" FROM replicate.subscriber_positions WHERE token = $1",
		PARAMETERS(destination->subscription->token));

	/* A remote publisher may be down, or have lost what is queued. */
	if (publisher_is_remote() && !destination->subscription->is_snapshot &&
		catalog_query("SELECT WHERE $1::pg_lsn <= replicate.shared_until($2::jsonb, $3::int)",
					  PARAMETERS(remote_text(sent, 0, "lsn"), remote_text(sent, 0, "lineage"),
								 integer_to_text(current_publisher)))
				->count > 0)
		return true;
	return publisher_query("SELECT WHERE $1::pg_lsn <= replicate.shared_until($2::jsonb)",
						   PARAMETERS(remote_text(sent, 0, "lsn"), remote_text(sent, 0, "lineage")))
			   ->count > 0;
}

/* A worker's error gets its command when it is recorded. */
void
lineage_report_rewind(const Subscription *subscription)
{
	const char *name = quote_literal_cstr(subscription->name);

	ereport(
		ERROR, errcode(ERRCODE_PUBLISHER_REWOUND),
		errmsg("the subscriber has transactions that this publisher does not"),
		errdetail("The publisher has been restored or rewound since it sent them."),
		errhint(
			"To list the rows: SELECT * FROM replicate.diff(%s, 'TABLE');\n"
			"To bring them back: SELECT * FROM replicate.resync(%s, direction => 'to_publisher');\n"
			"Then go on, discarding what still differs on the subscriber:%s",
			name, name,
			MyBackendType == B_BG_WORKER ? ""
										 : psprintf(" SELECT replicate.reinitialize(%s);", name)));
}

/* Has a subscription that this server was restored to before sent what the server has lost? */
bool
lineage_has_lost_positions(Destination *destination)
{
	RemoteRows *others = remote_query(
		destination->remote,
		"SELECT json_agg(p) AS positions FROM replicate.subscriber_positions p WHERE epoch < $1",
		PARAMETERS(integer_to_text(PG_INT64_MAX)));

	return publisher_query("SELECT FROM json_to_recordset($1::json)"
						   " p(lsn pg_lsn, schema_lsn pg_lsn, lineage jsonb)"
						   " WHERE greatest(lsn, schema_lsn) > replicate.shared_until(lineage)",
						   PARAMETERS(remote_text(others, 0, "positions")))
			   ->count > 0;
}

/* A publisher that is restored from a dump has no lineage, but knows when that was taken. */
bool
lineage_is_past_dump(const Destination *destination)
{
	return catalog_query("SELECT FROM replicate.subscription_settings"
						 " WHERE id = $1::int AND dumped_at < $2::timestamptz",
						 PARAMETERS(integer_to_text(destination->subscription->id),
									DatumGetCString(DirectFunctionCall1(
										timestamptz_out,
										TimestampTzGetDatum(destination->position.committed_at)))))
			   ->count > 0;
}

/* This must precede whatever is sent in this run of the server. */
void
lineage_store(Destination *destination)
{
	const Subscription *subscription = destination->subscription;

	remote_query(
		destination->remote,
		"UPDATE replicate.subscriber_positions SET lineage = $2 WHERE token = $1 AND lineage <> $2",
		PARAMETERS(subscription->token, subscription->lineage));
}

/* A refresh overwrites all, so it first makes sure that the last one has not been lost here. */
void
lineage_begin_refresh(Destination *destination, XLogRecPtr lsn)
{
	const Subscription *subscription = destination->subscription;
	bool starts_over = !lineage_is_current(destination) &&
					   catalog_query("SELECT FROM replicate.subscription_state"
									 " WHERE id = $1::int AND ready_stamp IS NULL",
									 PARAMETERS(integer_to_text(subscription->id)))
							   ->count > 0;

	if (starts_over ? lineage_is_past_dump(destination) : !lineage_is_ours(destination))
		lineage_report_rewind(subscription);
	remote_query(
		destination->remote,
		"UPDATE replicate.subscriber_positions SET lsn = $2, lineage = $3, incarnation = $4,"
		" committed_at = $5 WHERE token = $1",
		PARAMETERS(subscription->token, lsn_to_text(lsn), subscription->lineage,
				   subscription->incarnation, timestamptz_to_str(GetCurrentTimestamp())));
}

static void
store_mended_at(Destination *destination, const char *time)
{
	remote_query(
		destination->remote,
		"UPDATE replicate.subscriber_positions SET mended_at = greatest(mended_at, $2) WHERE token = $1",
		PARAMETERS(destination->subscription->token, time));
}

/* The publisher's half of the record commits with the caller's transaction. */
void
lineage_note_mend(Destination *destination, Oid relid)
{
	const Subscription *subscription = destination->subscription;
	Rows *mend =
		catalog_query("SELECT replicate.note_mend($1::int, $2::oid) AS at",
					  PARAMETERS(integer_to_text(subscription->id), integer_to_text(relid)));

	store_mended_at(destination, rows_text(mend, 0, "at"));
}

/* Has the tables mended again whose resync a restore of the subscriber has undone. */
void
lineage_redo_mends(Destination *destination)
{
	const Subscription *subscription = destination->subscription;
	RemoteRows *known =
		remote_query(destination->remote,
					 "SELECT mended_at FROM replicate.subscriber_positions WHERE token = $1",
					 PARAMETERS(subscription->token));
	Rows *undone = catalog_query(
		"SELECT string_agg(relid::text, ',') AS relids, max(mended_at) AS at FROM replicate.mend_log"
		" WHERE subscription_id = $1::int AND mended_at > $2::timestamptz HAVING count(*) > 0",
		PARAMETERS(integer_to_text(subscription->id), remote_text(known, 0, "mended_at")));

	if (undone->count == 0)
		return;
	inventory_store_outdated(destination, subscription->token, rows_text(undone, 0, "relids"));
	store_mended_at(destination, rows_text(undone, 0, "at"));
	catalog_query(
		"SELECT replicate.log_event($1, 'mending', 'the subscriber was restored to before a resync')",
		PARAMETERS(subscription->name));
}

/* This must precede delivery past a skip, and any mending that would undo one. */
void
lineage_recall_skips(Destination *destination)
{
	const Subscription *subscription = destination->subscription;
	RemoteRows *noted = remote_query(
		destination->remote, "SELECT skips FROM replicate.subscriber_positions WHERE token = $1",
		PARAMETERS(subscription->token));
	Rows *changed = catalog_query(
		"SELECT skips FROM replicate.recall_skips($1::int, $2::jsonb, $3::pg_lsn) skips"
		" WHERE skips <> $2::jsonb",
		PARAMETERS(integer_to_text(subscription->id), remote_string(noted, 0, "skips"),
				   lsn_to_text(destination->position.lsn)));

	if (changed->count > 0)
		remote_query(destination->remote,
					 "UPDATE replicate.subscriber_positions SET skips = $2 WHERE token = $1",
					 PARAMETERS(subscription->token, rows_text(changed, 0, "skips")));
}
