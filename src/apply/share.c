/*
 * share.c
 *	  What further streams have committed on a subscriber ahead of its position.
 *
 * Each commits a row that describes its share of the transactions up to an LSN.  The first stream
 * commits last, and deletes those rows as it moves the position.  If it does not get that far, the
 * next agent applies the same transactions without the shares that are recorded.
 */
#include "postgres.h"

#include "apply/position.h"
#include "apply/share.h"

/*
 * A further stream holds this while it may commit.  pg_locks shows it much like the agent's lock.
 */
#define STREAM_LOCK "(" POSITION_LOCK_CLASS "::bigint << 32) + hashtext($1)::oid::bigint"

typedef struct Share
{
	int stream;
	int nstreams;
	XLogRecPtr lsn;
	bool is_whole; /* the stream has had all of the table */
} Share;

/* Part of a further stream's open transaction. */
void
share_begin(Destination *session)
{
	pipeline_run(session->remote, "SELECT pg_advisory_xact_lock_shared(" STREAM_LOCK ")",
				 PARAMETERS(session->subscription->token), NULL);
}

void
share_store(Destination *session, const Division *division, int stream, XLogRecPtr lsn)
{
	pipeline_run(
		session->remote, "INSERT INTO replicate.subscriber_shares VALUES ($1, $2, $3, $4, $5, $6)",
		PARAMETERS(session->subscription->token, lsn_to_text(lsn), integer_to_text(stream),
				   integer_to_text(division->nstreams), oids_to_text(division->split_tables),
				   oids_to_text(division->whole_tables[stream])),
		NULL);
}

/* Part of the transaction that moves the position past them. */
void
share_forget_all(Destination *destination)
{
	pipeline_run(destination->remote, "DELETE FROM replicate.subscriber_shares WHERE token = $1",
				 PARAMETERS(destination->subscription->token), NULL);
}

/* Ends the streams of an agent that has gone, one of whose commits may still be on its way. */
void
share_fence(Destination *destination)
{
	remote_query(
		destination->remote,
		"SELECT CASE WHEN NOT pg_try_advisory_xact_lock(" STREAM_LOCK ")"
		" THEN (SELECT pg_advisory_xact_lock(" STREAM_LOCK ") FROM ("
		"  SELECT count(pg_terminate_backend(pid)) FROM pg_locks WHERE locktype = 'advisory'"
		"  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
		"  AND (classid, objid, objsubid) = (" POSITION_LOCK_CLASS ", hashtext($1)::oid, 1)"
		"  AND mode = 'ShareLock') evicted) END",
		PARAMETERS(destination->subscription->token));
}

/* Returns the last transaction of which the subscriber has only a part, or an invalid LSN. */
XLogRecPtr
share_find_end(Destination *destination)
{
	return rows_lsn(remote_as_rows(remote_query(
						destination->remote,
						"SELECT max(lsn) AS lsn FROM replicate.subscriber_shares WHERE token = $1",
						PARAMETERS(destination->subscription->token))),
					0, "lsn");
}

/* Gives the routes their shares.  The position must have been claimed. */
void
share_load_all(Destination *destination)
{
	RemoteRows *rows = remote_query(
		destination->remote,
		"SELECT lsn, stream, streams, relid, relid = ANY (whole_tables) AS is_whole"
		" FROM replicate.subscriber_shares, unnest(split_tables || whole_tables) relid WHERE token = $1",
		PARAMETERS(destination->subscription->token));
	MemoryContext caller = MemoryContextSwitchTo(destination->context);

	destination->shares_end = share_find_end(destination);
	for (int row = 0; row < remote_count(rows); row++)
	{
		Route *route = destination_add_route(destination, (Oid) remote_integer(rows, row, "relid"));
		Share *share = palloc(sizeof(Share));

		*share = (Share){
			(int) remote_integer(rows, row, "stream"), (int) remote_integer(rows, row, "streams"),
			lsn_from_text(remote_string(rows, row, "lsn")), remote_boolean(rows, row, "is_whole")};
		if (share->nstreams < 1)
			remote_report_nonsense();
		route->shares = lappend(route->shares, share);
	}
	MemoryContextSwitchTo(caller);
}

/* Has another stream committed this change of the transaction at lsn? */
bool
share_is_applied(const Destination *destination, const Change *change, XLogRecPtr lsn)
{
	const Shape *shape = change->target->shape;
	ListCell *cell;

	foreach(cell, destination_route(destination, shape->relid)->shares)
	{
		const Share *share = lfirst(cell);

		if (lsn <= share->lsn &&
			(share->is_whole ||
			 share->stream ==
				 division_stream_of_key(shape, change_key_row(change), share->nstreams)))
			return true;
	}
	return false;
}
