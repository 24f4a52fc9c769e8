/*
 * establish.c
 *	  Finds out where a subscriber stands, and whether delivery may go on from there.
 *
 * A position that the queue cannot go on from has one of two causes.  Either changes are lost, and
 * the subscriber is mended; or the publisher has been restored, and the subscriber has the only
 * copy of some transactions.  The second is therefore ruled out first.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"

#include "apply/inventory.h"
#include "apply/lineage.h"
#include "apply/position.h"
#include "catalog/publisher.h"
#include "compat.h"
#include "publisher/wal.h"
#include "queue/reader.h"
#include "sync/seed.h"
#include "task.h"
#include "worker/await.h"
#include "worker/establish.h"
#include "worker/registry.h"

/* Like await_queued().  If the queue has lost its last row, a fresh queue writer sees to that. */
static void
await_sound_queue(Destination *destination, XLogRecPtr lsn)
{
	await_queued(destination, lsn);
	if (queue_ends_soundly(await_read_extent().head))
		return;
	registry_restart((WorkerKey){MyDatabaseId, WORKER_CAPTURE, current_publisher});
	ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
			errmsg("the end of the distribution queue is missing or damaged"),
			errhint("Capture mends that when it starts again."));
}

/* Raises an error unless the queue goes on from the position, which has been loaded. */
void
establish_history(Destination *destination)
{
	PositionVerdict verdict;

	if (!lineage_is_ours(destination))
		lineage_report_rewind(destination->subscription);

	/* A crash can take the newest rows from the queue; decoding brings them back. */
	await_sound_queue(destination, destination->position.lsn);
	verdict = queue_check_position(&destination->position);
	if (verdict == POSITION_LOST)
		queue_report_gap();
	if (verdict != POSITION_IN_QUEUE)
		lineage_report_rewind(destination->subscription);
	if (!lineage_is_current(destination))
		ereport(
			ERROR, errcode(ERRCODE_QUEUE_GAP),
			errmsg("the subscriber's position is from before the subscription last started over"));
	lineage_store(destination);
}

/* Every queued commit is visible, so any cut that is taken later contains all up to the head. */
static void
start_afresh(Agent *agent)
{
	XLogRecPtr trusted_head =
		agent->is_loader ? InvalidXLogRecPtr : agent->subscription->trusted_head;
	QueueRow start;

	/* If the slot has been lost, this waits for the gap, and starts after it. */
	await_sound_queue(agent->destination, publisher_lsn());
	if (XLogRecPtrIsInvalid(trusted_head) ? !queue_read_head(&start)
										  : !queue_read_row_at(trusted_head, &start))
		queue_report_gap();

	/* After a crash, a slot that was new may start elsewhere. */
	XLogFlush(GetXLogInsertEndRecPtr());
	if (agent->subscription->has_started_over && agent->subscription->replicates_ddl &&
		!agent->is_loader)
		inventory_follow_renames(agent->destination);
	position_reset(agent->destination, &start.last);
}

static void
load_routes(Destination *destination)
{
	inventory_store_outdated(destination, destination->subscription->token,
							 inventory_load_routes(destination));
}

static void
establish_loader(Agent *agent)
{
	Destination *destination = agent->destination;
	const List *articles = agent->subscription->articles;

	if (position_load(destination, false))
		load_routes(destination);
	if (list_length(initialize_unplanned_articles(destination, articles)) < list_length(articles))
		establish_history(destination);
	else
		start_afresh(agent);
}

/*
 * Has anything been sent that the subscription is to go on from?  The publisher may have been
 * restored to before it knew of the position.
 */
static bool
has_begun(Destination *destination)
{
	const Subscription *subscription = destination->subscription;

	if (!position_load(destination, false))
	{
		if (subscription->has_position)
			ereport(ERROR, errcode(ERRCODE_HISTORY_LOST),
					errmsg("the subscriber has no record of this subscription"),
					errdetail("It is another database, or was restored from an earlier backup."));
		if (subscription->is_nosync && lineage_has_lost_positions(destination))
			lineage_report_rewind(subscription);
		return false;
	}
	if (lineage_is_current(destination))
		return !XLogRecPtrIsInvalid(destination->schema_lsn);
	if (lineage_is_past_dump(destination))
		lineage_report_rewind(subscription);
	return subscription->has_position;
}

/* Gives the destination its position and routes. */
void
establish_position(Agent *agent)
{
	Destination *destination = agent->destination;

	if (agent->is_loader)
		establish_loader(agent);
	else if (has_begun(destination))
	{
		lineage_recall_skips(destination);
		establish_history(destination);
		lineage_redo_mends(destination);
		load_routes(destination);
	}
	else if (agent->subscription->seed != NULL)
	{
		task_require_process();
		seed_plant(destination, &agent->duties);
		load_routes(destination);
	}
	else
		start_afresh(agent);
}
