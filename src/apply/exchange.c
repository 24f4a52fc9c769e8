/*
 * exchange.c
 *	  An agent's side of a link between two nodes that both take writes.
 *
 * Such a link is two subscriptions, one in each direction.  Their agents read the queue like any
 * other, but hand the changes to the other node's replicate.receive() instead of applying them.
 * A hub sends all that it has; a site and a peer send only what has their own stamp.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "apply/exchange.h"
#include "apply/meter.h"
#include "apply/repair.h"
#include "apply/source.h"
#include "format/writers.h"
#include "publisher/wal.h"

#define HOLD_RECHECK_MS 250
#define OPENING_PATIENCE_MS 30000
#define DDL_POLL_MS 10
#define DDL_PATIENCE_MS 5000

struct Exchange
{
	NodeRole role; /* this node's */
	int32 own_node;
	int32 node;
	bool is_sponsor; /* this subscription has brought the other node in */
	bool is_open;
	bool is_leaving;
	bool has_left;
	XLogRecPtr last_verdict;   /* for a site that is leaving */
	XLogRecPtr forwards_until; /* a peer that is joining gets the other peers' changes from here */
	bool delivers;
	bool has_ddl; /* in the open transaction there */
	Prepared receive;
	Prepared finish;
};

static const char *
id_of(const Destination *destination)
{
	return integer_to_text(destination->subscription->id);
}

static bool
load_link(Destination *destination, Exchange *exchange)
{
	Rows *link =
		catalog_query("SELECT * FROM replicate.linked_nodes WHERE subscription_id = $1::int",
					  PARAMETERS(id_of(destination)));

	if (link->count == 0)
		return false;
	exchange->role = writers_parse_role(rows_text(link, 0, "role"));
	exchange->own_node = (int32) rows_integer(link, 0, "own_node");
	exchange->node = (int32) rows_integer(link, 0, "node");
	exchange->is_sponsor = rows_boolean(link, 0, "is_sponsor");
	exchange->is_open = strcmp(rows_text(link, 0, "state"), "open") == 0;
	exchange->is_leaving = strcmp(rows_text(link, 0, "state"), "leaving") == 0;
	exchange->has_left = strcmp(rows_text(link, 0, "state"), "left") == 0;
	exchange->forwards_until = rows_lsn(link, 0, "forwards_until");
	return true;
}

/* Leaves destination->exchange NULL if the subscription is one-way. */
void
exchange_attach(Destination *destination)
{
	Exchange *exchange = palloc0(sizeof(Exchange));

	if (!load_link(destination, exchange))
		return;
	exchange->receive.sql = "SELECT replicate.receive($1, $2)";
	exchange->finish.sql = "SELECT replicate.finish_receiving(false)";
	destination->exchange = exchange;
	remote_run(destination->remote,
			   psprintf("SET replicate.receiving_from = %d", exchange->own_node));
}

/* Both take the name of one of our functions, which has JSON for its last argument and result. */
static char *
call_here(const Destination *destination, const char *function, const char *argument)
{
	return rows_text(
		catalog_query(psprintf("SELECT replicate.%s($1::int, $2::jsonb) AS answer", function),
					  PARAMETERS(id_of(destination), argument)),
		0, "answer");
}

static char *
call_there(const Destination *destination, const char *function, const char *argument)
{
	return remote_text(remote_query(destination->remote,
									psprintf("SELECT replicate.%s($1) AS answer", function),
									PARAMETERS(argument)),
					   0, "answer");
}

static void
remove_site(Destination *destination)
{
	call_here(destination, "remove_site", NULL);
	remote_run(destination->remote, "RESET replicate.receiving_from");
	destination->exchange = NULL;
}

static void
await_uploads(Destination *destination)
{
	char *flush = call_here(destination, "uploads_to_await", NULL);

	if (flush == NULL)
		return;
	if (destination->exchange->is_leaving)
		call_there(destination, "close_node", flush);
	call_there(destination, "flush_node", flush);
	destination->exchange->last_verdict = publisher_known_lsn();
}

/* Comes before anything is written there.  It refuses writes until exchange_join() is done. */
void
exchange_prepare_node(Destination *destination)
{
	Exchange *exchange = destination->exchange;

	if (exchange == NULL || !exchange->is_sponsor)
		return;
	if (exchange->has_left)
	{
		remove_site(destination);
		return;
	}
	exchange->is_open &= strcmp(call_there(destination, "prepare_node",
										   call_here(destination, "describe_node", NULL)),
								"true") == 0;
	if (exchange->is_open || exchange->is_leaving)
		await_uploads(destination);
}

/* A subscriber that has taken writes keeps its rows, and stops sending them. */
void
exchange_dismiss(Remote *remote, const char *token)
{
	if (remote_count(remote_query(remote,
								  "SELECT FROM pg_extension WHERE extname = 'replicate'"
								  " AND current_setting('is_superuser')::boolean",
								  NO_PARAMETERS)) > 0)
		remote_query(remote, "SELECT replicate.dismiss_node(jsonb_build_object('token', $1::text))",
					 PARAMETERS(token));
}

/* Does the other node take writes? */
bool
exchange_is_open(const Destination *destination)
{
	return destination->exchange != NULL && destination->exchange->is_open;
}

/* A site may have only some of the hub's rows, and those as they were. */
void
exchange_require_comparable(const Destination *destination)
{
	if (destination->exchange != NULL && destination->exchange->role == NODE_SITE)
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("cannot compare or mend the publisher through subscription \"%s\"",
				   destination->subscription->name),
			errhint(
				"Make the call on the publisher. Skipped changes are taken back here by themselves."));
}

bool
exchange_is_with_peer(const Destination *destination)
{
	return destination->exchange != NULL && destination->exchange->role == NODE_PEER;
}

static char *
progress_of(XLogRecPtr shown)
{
	return psprintf("\"%s\"", lsn_to_text(shown));
}

/* Ends what immediate transactions have left prepared.  Their sessions may be first. */
static void
resolve_doubts(Remote *remote, int32 node)
{
	RemoteRows *doubts = remote_query(remote, "SELECT gid FROM replicate.doubts_of($1) gid",
									  PARAMETERS(integer_to_text(node)));

	for (int i = 0; i < remote_count(doubts); i++)
	{
		const char *name = remote_text(doubts, i, "gid");
		Rows *outcome = catalog_query("SELECT replicate.has_committed($1)", PARAMETERS(name));

		if (rows_text(outcome, 0, "has_committed") == NULL)
			continue;
		pipeline_run(remote,
					 writers_ending_statement(name, rows_boolean(outcome, 0, "has_committed")),
					 NO_PARAMETERS, NULL);
		if (pipeline_finish(remote) != NULL &&
			remote_count(remote_query(remote, "SELECT FROM pg_prepared_xacts WHERE gid = $1",
									  PARAMETERS(name))) > 0)
			ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
					errmsg("could not end prepared transaction \"%s\" on the publisher", name),
					errhint("The publisher's log has the cause."));
	}
}

/*
 * Tells the other node how far this one has got, and gives it what it lacks: see sql/writers.  It
 * shows all up to that LSN.  Needs both sides to be outside a transaction, or a refresh.
 */
void
exchange_confer(Destination *destination, XLogRecPtr shown)
{
	char *report;
	char *ranges;

	if (destination->exchange == NULL)
		return;
	report = call_here(destination, "make_report", progress_of(shown));

	/* After the promise was made, which covers these too */
	if (destination->exchange->role == NODE_SITE)
		resolve_doubts(destination->remote, destination->exchange->own_node);
	ranges = call_here(destination, "take_answer", call_there(destination, "take_report", report));
	if (ranges == NULL)
		return;

	/* No crash may take back that they were given away. */
	XLogFlush(XactLastCommitEnd);
	call_there(destination, "take_ranges", ranges);
}

/* Takes the next step towards the other node's first write, and says if that can come now. */
bool
exchange_join(Destination *destination, XLogRecPtr shown)
{
	Exchange *exchange = destination->exchange;
	bool is_done;

	if (exchange == NULL || exchange->is_open)
		return true;
	if (exchange->is_leaving && shown < exchange->last_verdict)
		return false;
	exchange_confer(destination, shown);
	is_done = strcmp(call_here(destination, "advance_join", progress_of(shown)), "true") == 0;
	XLogFlush(XactLastCommitEnd);
	load_link(destination, exchange);
	destination->is_worn |= exchange->has_left;
	return exchange->is_open = is_done;
}

/* No agent stays to do this. */
void
exchange_end_refresh(Destination *destination)
{
	TimestampTz start = GetCurrentTimestamp();

	if (exchange_is_open(destination))
		exchange_confer(destination, InvalidXLogRecPtr);
	else if (destination->exchange != NULL && destination->exchange->is_leaving)
		remove_site(destination);
	while (!exchange_join(destination, InvalidXLogRecPtr))
	{
		if (TimestampDifferenceExceeds(start, GetCurrentTimestamp(), OPENING_PATIENCE_MS))
			ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
					errmsg("the subscriber cannot take writes yet"),
					errhint("See replicate.capture_status there."));
		remote_idle(destination->remote, HOLD_RECHECK_MS);
	}
}

/* From here on the session's targets are not resolved, and are of no use for plain statements. */
void
exchange_begin_delivery(Destination *destination)
{
	if (destination->exchange == NULL)
		return;
	if (MyBackendType != B_BG_WORKER)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot resync subscription \"%s\", which has stopped and has several writers",
				   destination->subscription->name),
			errhint("Remove the cause or skip the transaction, and resume it first."));
	destination_forget_all_targets(destination);
	destination->exchange->delivers = true;

	/* The hub has all the tables, so there is none to load. */
	if (!exchange_is_upload(destination))
		return;
	destination->subscription->articles = NIL;

	/* The first change may need their locks. */
	resolve_doubts(destination->remote, destination->exchange->own_node);
}

bool
exchange_delivers(const Destination *destination)
{
	return destination->exchange != NULL && destination->exchange->delivers;
}

bool
exchange_is_upload(const Destination *destination)
{
	return exchange_delivers(destination) && destination->exchange->role == NODE_SITE;
}

/* A site's changes wait while its subscription on the hub is paused, or between its runs. */
bool
exchange_is_held(Applier *applier, const QueueExtent *extent)
{
	BatchReader *reader = &applier->reader;

	if (!exchange_is_upload(applier->destination) || applier->in_flight != NULL ||
		reader->lsn >= extent->head || !batch_is_between_transactions(reader) ||
		GetCurrentTimestamp() < reader->held_until ||
		remote_count(remote_query(applier->destination->remote,
								  "SELECT WHERE replicate.accepts_uploads()", NO_PARAMETERS)) > 0)
		return false;
	reader->is_held_by_publisher = true;
	reader->held_lsn = reader->lsn + 1;
	reader->held_until = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), HOLD_RECHECK_MS);
	return true;
}

/* The other node finds the table by itself, and takes a reloaded row whether it has it or not. */
Target *
exchange_target(Destination *destination, Route *route, Bytes shape)
{
	Target *target = target_create(destination->subscription, route->article, shape);

	target->is_exchanged = true;
	route->may_have_kept_rows = false;
	return target;
}

/* What follows DDL here may need it, so it must have arrived there from where it was issued. */
static void
await_original(Destination *destination, const char *cause)
{
	TimestampTz start = GetCurrentTimestamp();

	while (
		remote_count(pipeline_query(destination->remote, "SELECT WHERE replicate.has_received($1)",
									(Arguments){PARAMETERS(cause)})) == 0)
	{
		if (TimestampDifferenceExceeds(start, GetCurrentTimestamp(), DDL_PATIENCE_MS))
			ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
					errmsg("the peer has not yet got DDL that was issued on another peer"),
					errhint("See replicate.status on the other peers."));
		remote_idle(destination->remote, DDL_POLL_MS);
	}
}

/* Are the steps of a DDL record to run on the other node? */
bool
exchange_takes_steps(Destination *destination, const char *record, XLogRecPtr lsn)
{
	char *cause = NULL;

	/* This has the agent confer at once, about new tables and sequences. */
	destination->has_conflicts = destination->exchange->has_ddl = true;
	if (destination->exchange->role != NODE_PEER)
		return true;
	if (lsn > destination->exchange->forwards_until)
		cause = rows_text(catalog_query("SELECT $1::jsonb -> 'cause' AS cause", PARAMETERS(record)),
						  0, "cause");
	if (cause != NULL)
		await_original(destination, cause);
	else
		pipeline_run(destination->remote, "SELECT replicate.take_turn()", NO_PARAMETERS, NULL);
	return cause == NULL;
}

static bool
has_current_shape(const Target *target)
{
	Relation relation = try_table_open(target->shape->relid, AccessShareLock);
	bool is_same;

	if (relation == NULL)
		return true;
	is_same = shape_has_same_columns(target->source, shape_of_relation(relation, NIL));
	table_close(relation, AccessShareLock);
	return is_same;
}

/*
 * An insert that committed just before the verdict has been passed over by the site, which was
 * still waiting.  So it gets the row if there is one now; any change since then is yet to follow.
 */
static void
review_unlocked_verdict(Destination *destination, const Target *target, FrameChange *verdict)
{
	if (!has_current_shape(target))
	{
		subscription_request_resync(destination->subscription->id, target->shape->relid);
		destination->has_requested_checks = true;
		return;
	}
	verdict->new_row = source_fetch_row(destination, target, verdict->old_row);
	if (verdict->new_row == NULL)
		return;
	verdict->operation = OPERATION_INSERT;
	verdict->old_row = NULL;
}

/* Is the change for the other node?  It may be altered.  Needs a transaction if it is a verdict. */
bool
exchange_admit(Destination *destination, Target *target, FrameChange *change, XLogRecPtr lsn)
{
	const Exchange *exchange = destination->exchange;

	if (exchange->role == NODE_HUB)
	{
		if (change->is_verdict && change->origin != exchange->node)
			return false;
		if (change->is_unlocked)
			review_unlocked_verdict(destination, target, change);
		return true;
	}
	if (lsn > exchange->forwards_until)
		return change->stamp != 0 || change->is_verdict;

	/* Without a stamp it is taken as it is. */
	change->stamp = 0;
	return !change->is_verdict;
}

/* Returns a command whose copy_data is a frame. */
Command *
exchange_encode(const Change *changes, int count)
{
	Command *command = command_create(NULL);
	FrameBuilder builder;
	List *targets = NIL;
	int shape = -1;

	frame_init_builder(&builder);
	for (const Change *change = changes; change < changes + count; change++)
	{
		if (shape < 0 || list_nth(targets, shape) != change->target)
			for (shape = 0;
				 shape < list_length(targets) && list_nth(targets, shape) != change->target;)
				shape++;
		if (shape == list_length(targets))
		{
			targets = lappend(targets, change->target);
			frame_add_shape(&builder, change->target->encoded_shape);
		}
		frame_put_change(&builder,
						 &(FrameChange){change->operation, shape, change->old_row, change->new_row,
										change->version->node, .stamp = change->version->stamp,
										.is_verdict = change->version->is_verdict});
	}
	command->copy_data = frame_join(&builder);
	pfree(builder.records.data);
	return command;
}

static void
send_command(Destination *destination, const Command *command, Manner manner)
{
	char letter = (char) manner;

	pipeline_execute(destination->remote, &destination->exchange->receive,
					 (Arguments){2, (const char *[]){command->copy_data.data, &letter},
								 (int[]){command->copy_data.size, sizeof(letter)}},
					 ANY_ROW_COUNT, command);
}

/* A large transaction that has lost a deadlock there would lose it again and again. */
void
exchange_send(Destination *destination, const List *commands)
{
	ListCell *cell;

	foreach(cell, commands)
		send_command(destination, lfirst(cell),
					 destination->subscription->has_error ? MANNER_EXCLUSIVE : MANNER_YIELDING);
}

/* For changes that have failed and cannot be taken apart any further: waits for locks this time. */
void
exchange_insist(Destination *destination, const Change *changes, int count,
				const Position *transaction)
{
	RemoteFailure *failure;

	send_command(destination, exchange_encode(changes, count), MANNER_PATIENT);
	failure = pipeline_finish(destination->remote);
	if (failure == NULL)
		return;
	catalog_begin();
	repair_note_place(transaction->lsn, changes);
	remote_raise(failure, psprintf("apply a change of table %s", changes->target->name));
}

/* Call this before the commit. */
void
exchange_finish(Destination *destination)
{
	Exchange *exchange = destination->exchange;

	if (exchange == NULL)
		return;
	if (exchange->has_ddl)
		pipeline_run(destination->remote, "SELECT replicate.exhaust_sequences()", NO_PARAMETERS,
					 NULL);
	exchange->has_ddl = false;
	if (exchange_is_upload(destination))
		pipeline_execute(destination->remote, &exchange->finish, (Arguments){0}, ANY_ROW_COUNT,
						 NULL);
}
