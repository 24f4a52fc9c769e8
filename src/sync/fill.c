/*
 * fill.c
 *	  Fills the empty tables of a first copy, over all of a subscription's streams.
 *
 * Small tables go to the streams in turn, and each commits with its cut.  A large one is dealt out
 * to all of them, which cannot commit as one.  So it is marked first, and mended if a later load
 * finds rows in it.
 */
#include "postgres.h"

#include "apply/inventory.h"
#include "apply/source.h"
#include "apply/streams.h"
#include "sync/copy.h"
#include "sync/fill.h"
#include "sync/progress.h"

/* About what a socket takes while the next table is begun */
#define SMALLEST_DEALT_ROWS 50000

/* A stream may wait for one that waits for us, which no server would notice. */
static const char limit_lock_waits[] = "SET LOCAL lock_timeout = '2s'";

/* After an error, such as that time-out, the first stream goes on alone. */
static int
count_streams(const Filler *filler)
{
	const Subscription *subscription = filler->destination->subscription;

	return subscription->has_error ? 1 : subscription->streams;
}

static Destination *
begin_stream(const Filler *filler, int stream)
{
	Destination *session = streams_begin_one(filler->destination, stream);
	if (count_streams(filler) > 1)
		pipeline_run(session->remote, limit_lock_waits, NO_PARAMETERS, NULL);
	return session;
}

static void
commit_table(const Filler *filler, Destination *session, const Target *target)
{
	inventory_store_loaded(session, destination_route(filler->destination, target->shape->relid),
						   &filler->cut);
	destination_commit(session);
	progress_advance(1, 0);
}

static void
finish_stream(Filler *filler, int stream)
{
	Target *target = filler->unfinished[stream];

	if (target == NULL)
		return;
	copy_await_table(streams_session(filler->destination, stream), target, &filler->cut);
	commit_table(filler, streams_session(filler->destination, stream), target);
	filler->unfinished[stream] = NULL;
}

void
fill_finish(Filler *filler)
{
	for (int stream = 0; stream < count_streams(filler); stream++)
		finish_stream(filler, stream);
}

/* Nothing else there depends on such a table, so it can stay locked while the next is begun. */
static bool
stands_alone(const Target *target)
{
	return target->can_copy && target->can_freeze;
}

static void
fill_in_turn(Filler *filler, Target *target)
{
	int stream = filler->turn = (filler->turn + 1) % count_streams(filler);
	Destination *session;

	finish_stream(filler, stream);
	if (!stands_alone(target))
		fill_finish(filler);
	session = begin_stream(filler, stream);
	copy_lock_empty(session, target);
	copy_send_table(list_make1(session), target, &filler->cut);
	filler->unfinished[stream] = target;

	/* The first stream is needed to look at the next table. */
	if (stream == 0 || !stands_alone(target))
		finish_stream(filler, stream);
}

static void
deal_out(Filler *filler, Target *target)
{
	Destination *destination = filler->destination;
	List *sessions = NIL;
	ListCell *cell;

	fill_finish(filler);
	destination_begin(destination);
	copy_lock_empty(destination, target);
	inventory_store_filling(destination, target->shape->relid);
	destination_commit(destination);

	for (int stream = 0; stream < count_streams(filler); stream++)
	{
		sessions = lappend(sessions, begin_stream(filler, stream));
		destination_check_targets(llast(sessions), list_make1(target));
		destination_finish_or_raise(llast(sessions));
	}
	copy_send_table(sessions, target, &filler->cut);
	foreach(cell, sessions)
		copy_await_table(lfirst(cell), target, &filler->cut);
	for_each_from(cell, sessions, 1)
		destination_commit(lfirst(cell));
	commit_table(filler, destination, target);
}

/* The table may be committed only by fill_finish(). */
void
fill_table(Filler *filler, Target *target)
{
	if (count_streams(filler) > 1 && stands_alone(target) &&
		source_estimate_rows(target->shape->relid) >= SMALLEST_DEALT_ROWS)
		deal_out(filler, target);
	else
		fill_in_turn(filler, target);
}
