/*
 * lockstep.c
 *	  Delivers a publication that has join filters.
 *
 * Whether a row is published then depends on other rows, which can be read only as they are now. So
 * each round takes a snapshot, and brings the subscriber to exactly that in one transaction: first
 * the queued changes, then the children of parents that have entered or left.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "apply/inventory.h"
#include "apply/join.h"
#include "apply/owner.h"
#include "publisher/link.h"
#include "publisher/wal.h"
#include "queue/reader.h"
#include "sync/copy.h"
#include "sync/cut.h"
#include "sync/initialize.h"
#include "sync/locks.h"
#include "worker/await.h"
#include "worker/lockstep.h"
#include "worker/registry.h"

/* Capture is waited for under the tables' locks no longer than this. */
#define CAPTURE_PATIENCE_MS 2000

static bool
capture_reaches(XLogRecPtr lsn)
{
	return await_capture(lsn,
						 TimestampTzPlusMilliseconds(GetCurrentTimestamp(), CAPTURE_PATIENCE_MS));
}

/* The children of a link's keys at any depth, from the top down. */
static Rows *
moves_of(const Subscription *subscription, const JoinLink *link)
{
	return publisher_query(
		"SELECT * FROM replicate.join_moves($1::int, $2::oid, $3::jsonb, $4::jsonb) ORDER BY depth",
		PARAMETERS(integer_to_text(subscription->publication), integer_to_text(link->child),
				   link->has_all_keys ? NULL : psprintf("[%s]", link->keys->data),
				   subscription->parameters));
}

/* Removes one table's from the subscriber.  Given a cut, then copies those that it shows. */
static void
move(Destination *destination, const Rows *moves, int row, const Cut *cut)
{
	Oid relid = (Oid) rows_integer(moves, row, "relid");
	const Route *route = destination_route(destination, relid);
	Target *target;

	if (route == NULL || !route->is_loaded)
		return;
	destination_finish_or_raise(destination);
	target = initialize_target(destination, relid);
	destination_use_planner(destination, PLANNER_ORDINARY);
	owner_run_on(destination, target,
				 psprintf("DELETE FROM %s t WHERE (%s) AND %s", target->relation,
						  target_scope(target), rows_text(moves, row, "there")),
				 NULL);
	if (cut != NULL)
		copy_rows(destination, target, cut, rows_text(moves, row, "here"));
}

/*
 * All go before any come, as they may share a unique value.  The subscriber finds a row through its
 * parent, so those that have come ahead of theirs are removed only on the way down.
 */
static void
move_children(Destination *destination, const Cut *cut)
{
	List *all_moves = NIL;
	ListCell *cell;

	foreach(cell, join_moved_links(destination->joins))
	{
		Rows *moves = moves_of(destination->subscription, lfirst(cell));

		for (int row = moves->count - 1; row >= 0; row--)
			move(destination, moves, row, NULL);
		all_moves = lappend(all_moves, moves);
	}
	foreach(cell, all_moves)
		for (int row = 0; row < ((Rows *) lfirst(cell))->count; row++)
			move(destination, lfirst(cell), row, cut);
}

/*
 * A load that was interrupted has taken the tables at several cuts, so any row may lack its parent.
 */
static void
note_uneven_cuts(Destination *destination, const List *relids)
{
	XLogRecPtr earliest = PG_UINT64_MAX;
	XLogRecPtr latest = InvalidXLogRecPtr;
	ListCell *cell;

	foreach(cell, relids)
	{
		const Route *route = destination_route(destination, lfirst_oid(cell));

		if (route == NULL || !route->is_loaded || route->cut.lsn <= destination->position.lsn)
			continue;
		earliest = Min(earliest, route->cut.lsn);
		latest = Max(latest, route->cut.lsn);
	}
	if (earliest < latest)
		foreach(cell, relids)
			join_note_all(destination->joins, lfirst_oid(cell));
}

/* For a commit before children have moved: has them mended, or only if we do not get to it. */
static void
note_unmoved_children(Destination *destination, const List *relids, bool gives_up)
{
	ListCell *cell;

	if (join_moved_links(destination->joins) == NIL)
		return;
	foreach(cell, relids)
	{
		Route *route = destination_route(destination, lfirst_oid(cell));

		if (route == NULL || !route->is_loaded)
			continue;
		inventory_store_loan(destination, route, destination->position.lsn);
		if (gives_up)
			route->last_partial_move = destination->position.lsn;
	}
}

/* A new shape is resolved at once, which needs an empty pipeline. */
static void
begin_holding(Destination *destination)
{
	destination_hold(destination);
	destination_finish_or_raise(destination);
}

static void
deliver_round(Applier *applier, const QueueExtent *extent, const List *relids, const Cut *cut)
{
	Destination *destination = applier->destination;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "round", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = CurrentMemoryContext;
	uint64 migrations = applier->migrations;

	destination->joins = join_begin(destination->subscription, cut);
	note_uneven_cuts(destination, relids);
	begin_holding(destination);
	MemoryContextSwitchTo(context);
	while (applier_step(applier, extent))
	{
		CHECK_FOR_INTERRUPTS();
		MemoryContextReset(context);
		if (applier->migrations == migrations)
			continue;
		migrations = applier->migrations;
		note_unmoved_children(destination, relids, false);
		destination_release(destination);
		begin_holding(destination);
	}
	if (applier->reader.lsn >= extent->head)
		move_children(destination, cut);
	else
		note_unmoved_children(destination, relids, true);
	destination_release(destination);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	join_end(destination->joins);
	destination->joins = NULL;
}

/*
 * Delivers at least the extent, which is moved to where delivery has got.  Returns false, having
 * done nothing, if capture is too far behind.
 */
bool
lockstep_deliver(Applier *applier, QueueExtent *extent)
{
	bool is_aligned;
	List *relids;
	QueueRow head;
	bool began;
	Cut cut;

	if (applier->reader.lsn >= extent->head || GetCurrentTimestamp() < applier->reader.held_until)
		return true;
	if (!capture_reaches(publisher_lsn()))
		return false;

	began = catalog_begin();
	relids = join_tables(applier->destination->subscription);
	locks_take(relids);
	if (!queue_read_head(&head))
		queue_report_gap();
	cut = cut_take();
	is_aligned = capture_reaches(cut.lsn);
	if (is_aligned)
	{
		*extent = registry_read_extent();
		extent->early_stream = 0;
		is_aligned = extent->queued >= cut.lsn && cut_extend(&cut, head.last.lsn, extent->head);
	}
	if (is_aligned)
		deliver_round(applier, extent, relids, &cut);
	catalog_end(began);
	return is_aligned;
}
