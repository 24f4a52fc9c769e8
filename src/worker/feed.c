/*
 * feed.c
 *	  Fetches what a remote publisher's log reader sends, for the queue writer.
 *
 * One poll is always outstanding; worker/outlet.c answers it.  Each tells the publisher up to where
 * it may release its WAL: what the queue holds durably or, with sync_with_backup, what the
 * backups of this server hold of that.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "catalog/publisher.h"
#include "catalog/query.h"
#include "format/packing.h"
#include "publisher/session.h"
#include "worker/feed.h"
#include "worker/outlet.h"
#include "worker/registry.h"

#define BACKUP_POLL_MS 200
#define MOST_MILESTONES 1024

/* A backup of this server that reaches the LSN holds the watermark. */
typedef struct Milestone
{
	XLogRecPtr lsn;
	XLogRecPtr watermark;
} Milestone;

static Publisher publisher;
static Remote *remote;
static TimestampTz heard_at;
static MemoryContext reply_context;
static Bytes messages;

static XLogRecPtr releasable = InvalidXLogRecPtr;
static Milestone milestones[MOST_MILESTONES];
static int nmilestones = 0;

/*
 * Progress is announced further than it is stored, so even a restore that the queue fits can take
 * back LSNs that count as captured, and that agents claim to have delivered.
 */
static void
forget_progress(const char *id)
{
	CaptureSignals *signals = &my_worker->capture;
	Rows *agents = catalog_query(
		"SELECT id FROM replicate.remote_subscriptions WHERE publisher = $1::int", PARAMETERS(id));

	pg_atomic_write_u64(&signals->queued_lsn, InvalidXLogRecPtr);
	pg_atomic_write_u64(&signals->head_lsn, InvalidXLogRecPtr);
	pg_atomic_write_u64(&signals->awaited_lsn, InvalidXLogRecPtr);
	pg_atomic_write_u64(&signals->wanted_lsn, InvalidXLogRecPtr);
	for (int i = 0; i < agents->count; i++)
		registry_restart_and_wait(
			(WorkerKey){MyDatabaseId, WORKER_AGENT, (int32) rows_integer(agents, i, "id")});
}

static void
discard_queue(const char *id)
{
	if (catalog_query("SELECT WHERE replicate.discard_queue($1::int)", PARAMETERS(id))->count == 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"the publisher has been restored, and the queue has undelivered transactions that it has lost"),
			errhint(
				"Let the subscriptions catch up. To discard those transactions, run: SELECT replicate.adopt();"));
}

/* Claims the publisher, and makes sure that nothing is kept here which it has lost in a restore. */
void
feed_connect(void)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	char *id = integer_to_text(current_publisher);
	char *claim =
		rows_text(catalog_query("SELECT replicate.write_claim($1::int) AS claim", PARAMETERS(id)),
				  0, "claim");
	RemoteRows *answer;
	bool is_rewound;
	char *run;

	publisher = publisher_load();
	remote = session_open(publisher.dsn, publisher.origin, &run);
	answer = remote_query(remote, "SELECT * FROM replicate.accept_claim($1)", PARAMETERS(claim));
	remote_run(remote, "SET synchronous_commit = off");

	is_rewound = remote_boolean(answer, 0, "is_rewound");
	if (is_rewound)
		discard_queue(id);
	if (is_rewound || !publisher_knows_run(run))
		forget_progress(id);
	catalog_query("SELECT replicate.follow_run($1::int, $2::timestamptz, $3::jsonb)",
				  PARAMETERS(id, run, remote_text(answer, 0, "lineage")));
	MemoryContextSwitchTo(caller);
}

/* Old milestones are thinned out, as backups are recent. */
void
feed_set_durable(XLogRecPtr watermark)
{
	if (!publisher.syncs_with_backup)
	{
		releasable = watermark;
		return;
	}
	if (nmilestones > 0 && milestones[nmilestones - 1].watermark == watermark)
		return;
	if (nmilestones == MOST_MILESTONES)
	{
		nmilestones /= 2;
		for (int i = 0; i < nmilestones; i++)
			milestones[i] = milestones[(size_t) 2 * i];
	}
	milestones[nmilestones++] = (Milestone){GetFlushRecPtr(NULL), watermark};
}

static void
follow_backups(void)
{
	static TimestampTz looked_at = 0;
	XLogRecPtr backed_up;
	int passed = 0;

	if (nmilestones == 0 ||
		!TimestampDifferenceExceeds(looked_at, GetCurrentTimestamp(), BACKUP_POLL_MS))
		return;
	looked_at = GetCurrentTimestamp();
	backed_up =
		rows_lsn(catalog_query("SELECT replicate.backed_up_lsn() AS lsn", NO_PARAMETERS), 0, "lsn");
	while (passed < nmilestones && milestones[passed].lsn <= backed_up)
		releasable = milestones[passed++].watermark;
	nmilestones -= passed;
	memmove(milestones, milestones + passed, nmilestones * sizeof(Milestone));
}

static void
send_poll(void)
{
	StringInfo request = makeStringInfo();

	follow_backups();
	bytes_put64(request, releasable);
	heard_at = GetCurrentTimestamp();
	session_send(remote, "outlet_serve_poll", bytes_of(request));
}

void
feed_start(XLogRecPtr watermark)
{
	StringInfo request = makeStringInfo();
	Rows *streams = catalog_query("SELECT replicate.last_stream($1::int) AS last",
								  PARAMETERS(integer_to_text(current_publisher)));

	bytes_put64(request, watermark);
	bytes_put64(request, rows_integer(streams, 0, "last"));
	session_send(remote, "outlet_serve_begin", bytes_of(request));
	session_receive(remote);
	reply_context = AllocSetContextCreate(TopMemoryContext, "reply", ALLOCSET_DEFAULT_SIZES);
	send_poll();
}

static void
store_news(const char *function, const char *news)
{
	if (news != NULL)
		catalog_query(psprintf("SELECT replicate.%s($1::int, $2::jsonb)", function),
					  PARAMETERS(integer_to_text(current_publisher), news));
}

static void
take_reply(void)
{
	CaptureSignals *signals = &my_worker->capture;
	MemoryContext caller = MemoryContextSwitchTo(reply_context);
	int64 behind_for;
	int size;
	Bytes reply;

	MemoryContextReset(reply_context);
	reply = session_receive(remote);
	send_poll();

	pg_atomic_write_u64(&signals->wanted_lsn, bytes_take64(&reply));
	behind_for = (int64) bytes_take64(&reply);
	pg_atomic_write_u64(&signals->caught_up_at, behind_for >= 0 ? heard_at - behind_for : 0);
	store_news("store_offers", bytes_take_text(&reply));
	store_news("store_sequences", bytes_take_text(&reply));
	size = (int) bytes_take32(&reply);
	messages = packing_expand(reply, size);
	MemoryContextSwitchTo(caller);
}

/* Like channel_receive(). */
bool
feed_receive(Message *message, Bytes *body)
{
	if (messages.size == 0 && !remote_is_busy(remote))
		take_reply();
	if (messages.size == 0)
		return false;

	message->kind = bytes_take8(&messages);
	message->piece = (int) bytes_take32(&messages);
	message->is_committed = bytes_take8(&messages);
	message->stream = (int64) bytes_take64(&messages);
	message->lsn = bytes_take64(&messages);
	*body = bytes_take_sized(&messages);
	if (message->kind > MESSAGE_WATERMARK ||
		(message->kind == MESSAGE_PIECE &&
		 (message->stream <= 0 || message->piece < 0 || message->piece == PG_INT32_MAX)))
		bytes_report_damage();
	return true;
}

void
feed_sleep(long timeout_ms)
{
	if (remote_idle(remote, timeout_ms < 0 ? OUTLET_PATIENCE_MS : timeout_ms))
		heard_at = GetCurrentTimestamp();
	else if (TimestampDifferenceExceeds(heard_at, GetCurrentTimestamp(),
										OUTLET_PATIENCE_MS + link_timeout_ms))
		ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("the link to the publisher has gone silent"),
				errhint("Check the network, or raise replicate.link_timeout."));
}
