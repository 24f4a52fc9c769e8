/*
 * outlet.c
 *	  Passes what the log reader sends on to a remote distributor.
 *
 * The distributor's session takes the place of the queue writer, and is polled by worker/feed.c.
 * It is no walsender, so it can never count as a synchronous standby.
 *
 *	 request	the watermark that the distributor holds durably
 *	 reply		u64 LSN that should be decoded, i64 microseconds since the end of WAL was reached or
 *				-1, the publications or NULL, the sequences that have moved or NULL, u32 size, and
 *				one LZ4 block of messages
 *	 message	u8 kind, u32 piece, u8 is committed, i64 stream, u64 LSN, sized body
 *
 * Publications and sequences are read after the messages, so they are never behind those.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xloginsert.h"
#include "catalog/pg_control.h"
#include "replication/origin.h"
#include "utils/memutils.h"

#include "apply/sources.h"
#include "catalog/capture.h"
#include "catalog/query.h"
#include "catalog/sequence.h"
#include "format/packing.h"
#include "worker/log_reader.h"
#include "worker/outlet.h"
#include "worker/process.h"
#include "worker/registry.h"
#include "worker/upgrade.h"

#define REPLY_SIZE (4 * 1024 * 1024)
#define BOUND_INTERVAL_MS 1000

typedef struct WatchedSequence
{
	Oid relid;
	bool was_sent;
	SequenceState sent;
} WatchedSequence;

static bool has_begun = false;
static WatchedSequence *sequences = NULL;
static int nsequences = 0;

/* Returns an LSN that has not been decoded yet, and has it decoded. */
XLogRecPtr
outlet_mark_wal(void)
{
	char filler = 0;
	XLogRecPtr lsn;

	XLogBeginInsert();
	XLogRegisterData(&filler, sizeof(filler));
	lsn = XLogInsert(RM_XLOG_ID, XLOG_NOOP);
	XLogFlush(lsn);
	registry_note_commit(lsn, true);
	return lsn;
}

/* The distributor has claimed this database. */
void
outlet_serve_begin(Bytes *request, StringInfo reply)
{
	ChannelStart start;
	MemoryContext caller;

	start.watermark = bytes_take64(request);
	start.last_stream = (int64) bytes_take64(request);
	if (my_worker != NULL)
		elog(ERROR, "this session is capturing already");
	registry_require();
	registry_attach_as_capture();
	upgrade_admit_session();
	my_worker->has_news = true;

	replorigin_session_origin = DoNotReplicateId;
	catalog_query("SELECT replicate.begin_distribution()", NO_PARAMETERS);
	caller = MemoryContextSwitchTo(TopMemoryContext);
	log_reader_start(start);
	MemoryContextSwitchTo(caller);
	has_begun = true;
}

static void
put_message(StringInfo out, const Message *message, Bytes body)
{
	bytes_put8(out, message->kind);
	bytes_put32(out, message->piece);
	bytes_put8(out, message->is_committed);
	bytes_put64(out, message->stream);
	bytes_put64(out, message->lsn);
	bytes_put_sized(out, body.size > 0 ? body.data : "", body.size);
}

/*
 * Mere progress is worth a reply of its own only if somebody waits for it.  Says if there is more.
 */
static bool
gather(StringInfo messages)
{
	CaptureSignals *signals = &my_worker->capture;
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), OUTLET_PATIENCE_MS);
	XLogRecPtr reported = pg_atomic_read_u64(&signals->queued_lsn);
	XLogRecPtr decoded = reported;
	bool has_changes;

	for (;;)
	{
		long timeout_ms = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
		Message message;
		Bytes body;

		while (messages->len < REPLY_SIZE && channel_receive(&message, &body))
		{
			if (message.kind == MESSAGE_NEWS)
			{
				registry_wake(WORKER_MANAGER);
				registry_wake(WORKER_CAPTURE);
			}
			else if (message.kind != MESSAGE_PROGRESS)
				put_message(messages, &message, body);
			decoded = Max(decoded, message.lsn);
		}
		if (messages->len > 0 || my_worker->has_news || timeout_ms == 0 ||
			(decoded > reported && reported < Max(pg_atomic_read_u64(&signals->awaited_lsn), 1)))
			break;
		process_sleep(timeout_ms, WAIT_FOR_WAL);
	}

	has_changes = messages->len > 0;
	if (decoded > reported)
		put_message(messages, &(Message){.kind = MESSAGE_PROGRESS, .lsn = decoded}, (Bytes){0});
	pg_atomic_write_u64(&signals->queued_lsn, decoded);
	return has_changes;
}

/* A restored copy of this database goes by this to tell where its backup ends. */
static void
store_bound(bool has_changes)
{
	static TimestampTz stored_at = 0;
	static bool is_owed = false;
	TimestampTz now = GetCurrentTimestamp();

	is_owed |= has_changes;
	if (!is_owed || !TimestampDifferenceExceeds(stored_at, now, BOUND_INTERVAL_MS))
		return;
	capture_store_watermark(pg_atomic_read_u64(&my_worker->capture.queued_lsn));
	stored_at = now;
	is_owed = false;
}

static void
list_sequences(void)
{
	Rows *rows = catalog_query(
		"SELECT DISTINCT relid FROM replicate.publication_settings p, replicate.published_sequences(p.id)",
		NO_PARAMETERS);

	if (sequences != NULL)
		pfree(sequences);
	nsequences = 0;
	sequences = MemoryContextAllocZero(TopMemoryContext, rows->count * sizeof(WatchedSequence));
	while (nsequences < rows->count)
	{
		sequences[nsequences].relid = (Oid) rows_integer(rows, nsequences, "relid");
		nsequences++;
	}
}

/* Returns JSON for replicate.store_sequences(), or NULL. */
static char *
moved_sequences(void)
{
	StringInfo moved = makeStringInfo();

	for (WatchedSequence *sequence = sequences; sequence < sequences + nsequences; sequence++)
	{
		SequenceState state;

		if (!sequence_read(sequence->relid, &state) ||
			(sequence->was_sent && state.value == sequence->sent.value &&
			 state.is_called == sequence->sent.is_called))
			continue;
		sequence->sent = state;
		sequence->was_sent = true;
		append_item(moved, ",",
					psprintf("{\"relid\": %u, \"value\": " INT64_FORMAT
							 ", \"is_called\": %s, \"logged_at\": \"%s\"}",
							 sequence->relid, state.value, state.is_called ? "true" : "false",
							 lsn_to_text(state.logged_at)));
	}
	return moved->len > 0 ? psprintf("[%s]", moved->data) : NULL;
}

static bool
has_other_sources(void)
{
	static uint64 described = 0;
	uint64 before = described;

	described = sources_stamp(0);
	return described != before;
}

void
outlet_serve_poll(Bytes *request, StringInfo reply)
{
	StringInfo messages = makeStringInfo();
	char *publications = NULL;
	TimestampTz caught_up_at;
	bool has_news;

	if (!has_begun)
		elog(ERROR, "this session is not capturing");
	channel_set_durable(bytes_take64(request));
	store_bound(gather(messages));
	has_news = registry_take_news(false);
	if (has_other_sources() || has_news)
	{
		publications =
			rows_text(catalog_query("SELECT replicate.describe_offers() AS offers", NO_PARAMETERS),
					  0, "offers");
		list_sequences();
	}

	caught_up_at = (TimestampTz) pg_atomic_read_u64(&my_worker->capture.caught_up_at);
	bytes_put64(reply, pg_atomic_read_u64(&my_worker->capture.wanted_lsn));
	bytes_put64(reply, caught_up_at != 0 ? Max(GetCurrentTimestamp() - caught_up_at, 0) : -1);
	bytes_put_text(reply, publications);
	bytes_put_text(reply, moved_sequences());
	bytes_put32(reply, messages->len);
	packing_append(reply, bytes_of(messages));
}
