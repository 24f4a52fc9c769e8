/*
 * streams.c
 *	  Applies one batch, or one large transaction, over several sessions at once.
 *
 * The destination's own session is the first stream.  It holds the position row for as long as any
 * other has a transaction, so whoever locks that row still holds all delivery.  No stream commits
 * unless all have succeeded.  Otherwise all roll back, and the first goes on alone, which is where
 * conflicts are repaired and errors reported.
 */
#include "postgres.h"

#include "apply/sequences.h"
#include "apply/share.h"
#include "apply/streams.h"

/*
 * A stream may wait behind a session that waits for another stream, unseen by deadlock detection.
 */
static const char limit_lock_waits[] = "SET LOCAL lock_timeout = '1s'";

static int
count_streams(const Destination *destination)
{
	return destination->subscription->streams;
}

/* Connects on first use.  All sessions of a destination use its routes and targets. */
Destination *
streams_session(Destination *destination, int stream)
{
	if (stream == 0)
		return destination;
	if (destination->sessions[stream] == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(destination->context);

		destination->sessions[stream] = destination_connect(destination->subscription);
		pipeline_set_stream(destination->sessions[stream]->remote, stream);
		MemoryContextSwitchTo(caller);
	}
	return destination->sessions[stream];
}

/* A later agent can end the transaction of a further stream: see share_fence(). */
Destination *
streams_begin_one(Destination *destination, int stream)
{
	Destination *session = streams_session(destination, stream);

	destination_begin(session);
	if (stream > 0)
		share_begin(session);
	return session;
}

/* The first stream has begun, and has moved or locked the position. */
void
streams_begin(Destination *destination)
{
	destination_finish_or_raise(destination);
	for (int stream = 0; stream < count_streams(destination); stream++)
	{
		Destination *session = stream > 0 ? streams_begin_one(destination, stream) : destination;

		pipeline_run(session->remote, limit_lock_waits, NO_PARAMETERS, NULL);
	}
}

/*
 * Takes a list of commands for each stream.  They get a slice each in turn, so that all have work
 * whenever sending has to wait for one.
 */
void
streams_send(Destination *destination, const List *shares)
{
	int sent[MOST_STREAMS] = {0};
	ListCell *cell;

	foreach(cell, shares)
	{
		List *targets = command_targets(lfirst(cell));

		command_check_targets(streams_session(destination, foreach_current_index(cell)), targets);
		sequences_follow(destination, targets);
		destination->is_worn |= streams_session(destination, foreach_current_index(cell))->is_worn;
	}
	for (bool has_more = true; has_more;)
	{
		has_more = false;
		foreach(cell, shares)
		{
			int stream = foreach_current_index(cell);
			Destination *session = streams_session(destination, stream);

			if (sent[stream] == list_length(lfirst(cell)))
				continue;
			if (!command_send_slice(session, list_nth(lfirst(cell), sent[stream])))
				sent[stream]++;
			pipeline_flush(session->remote);
			has_more = true;
		}
	}
	for (int stream = 0; stream < count_streams(destination); stream++)
		pipeline_dispatch(streams_session(destination, stream)->remote);
}

/* Nothing may be in flight. */
void
streams_roll_back(Destination *destination)
{
	for (int stream = count_streams(destination) - 1; stream >= 0; stream--)
	{
		destination_roll_back(streams_session(destination, stream), NULL);
		destination_finish_or_raise(streams_session(destination, stream));
	}
}

/* Waits for what is in flight. */
bool
streams_succeed(Destination *destination)
{
	bool succeeded = true;

	for (int stream = 0; stream < count_streams(destination); stream++)
		succeeded &= pipeline_finish(streams_session(destination, stream)->remote) == NULL;
	return succeeded;
}

/* Commits all streams but the first, which must follow at once.  lsn is where that has moved to. */
void
streams_commit(Destination *destination, const Division *division, XLogRecPtr lsn)
{
	for (int stream = 1; stream < count_streams(destination); stream++)
	{
		Destination *session = streams_session(destination, stream);

		/* If the record fails, the pipeline leaves out the commit. */
		share_store(session, division, stream, lsn);
		pipeline_run(session->remote, "COMMIT", NO_PARAMETERS, NULL);
		pipeline_dispatch(session->remote);
	}
	for (int stream = 1; stream < count_streams(destination); stream++)
		pipeline_finish_or_raise(streams_session(destination, stream)->remote, "commit");
	share_forget_all(destination);
}
