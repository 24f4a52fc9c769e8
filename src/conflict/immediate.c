/*
 * immediate.c
 *	  Commits a site's transaction together with the publisher.
 *
 * Just before the commit, its net changes are applied on the publisher and prepared there.  It then
 * commits here, durably, with a row in replicate.site_commits, and that is the decision.  If the
 * session does not get to tell the publisher, the site's agent does: a prepared transaction whose
 * counterpart has ended commits if the row is there, and is otherwise rolled back.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "catalog/query.h"
#include "catalog/role.h"
#include "conflict/immediate.h"
#include "conflict/journal.h"
#include "conflict/key.h"
#include "conflict/receive.h"
#include "format/frame.h"
#include "format/writers.h"
#include "remote/pipeline.h"

#define FRAME_SIZE (3 * 1024 * 1024)

/* After the commit nothing can interrupt a wait, so the rest is then left to the agent. */
#define ENDING_PATIENCE_MS 5000

typedef struct Event
{
	Oid relid;
	Oid file;
	ItemPointerData old_tid; /* invalid unless that row is older than the transaction */
	ItemPointerData new_tid;
} Event;

typedef struct Upload
{
	Versions *versions;
	int64 stamp;
	bool takes_removals; /* which all go first */
	FrameBuilder builder;
	MemoryContext table_context;
	MemoryContext row_context;

	/* The table of the last event */
	Relation relation;
	RowEncoder *encoder;
	KeyEncoder *key;
	TupleTableSlot *old_slot;
	TupleTableSlot *new_slot;
	int shape; /* in the frame, or -1 */
} Upload;

/* The session's connection to a publisher */
static MemoryContext connection_context = NULL;
static Remote *hub = NULL;
static char *hub_identity;

/* Of this transaction */
static Journal *events = NULL;
static int32 own_node;
static bool has_begun = false;
static char prepared_as[GIDSIZE];

void
immediate_note_event(const TriggerData *data, int32 node)
{
	Event event = {RelationGetRelid(data->tg_relation), data->tg_relation->rd_rel->relfilenode};

	if (TRIGGER_FIRED_BY_INSERT(data->tg_event))
		event.new_tid = data->tg_trigtuple->t_self;
	else if (!TransactionIdIsCurrentTransactionId(
				 HeapTupleHeaderGetXmin(data->tg_trigtuple->t_data)))
		event.old_tid = data->tg_trigtuple->t_self;
	if (TRIGGER_FIRED_BY_UPDATE(data->tg_event))
		event.new_tid = data->tg_newtuple->t_self;
	own_node = node;
	journal_add(&events, (Bytes){(char *) &event, sizeof(event)});
}

static void
note_presence(Bytes entry, void *found)
{
	*(bool *) found = true;
}

bool
immediate_has_rows(void)
{
	bool found = false;

	journal_visit(events, note_presence, &found);
	return found;
}

static void
disconnect(void)
{
	hub = NULL;
	if (connection_context != NULL)
		MemoryContextReset(connection_context);
}

static void
connect_to_hub(const Rows *settings)
{
	MemoryContext caller;

	disconnect();
	if (connection_context == NULL)
		connection_context =
			AllocSetContextCreate(TopMemoryContext, "publisher", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(connection_context);
	hub_identity = pstrdup(rows_text(settings, 0, "identity"));
	hub = remote_connect_to(PEER_PUBLISHER, rows_text(settings, 0, "dsn"), false);
	MemoryContextSwitchTo(caller);
	remote_run(hub, psprintf("SET session_replication_role = replica; SET synchronous_commit = on;"
							 " SET replicate.receiving_from = %d",
							 own_node));
}

/* Returns the error if the publisher cannot be reached. */
static ErrorData *
try_beginning(const Rows *settings, bool reconnects)
{
	MemoryContext context = CurrentMemoryContext;
	uint32 holdoff = InterruptHoldoffCount;
	ErrorData *volatile error = NULL;

	PG_TRY();
	{
		if (reconnects)
			connect_to_hub(settings);
		remote_run(hub, "BEGIN");
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		disconnect();
		if (geterrcode() == ERRCODE_QUERY_CANCELED)
			PG_RE_THROW();
		error = CopyErrorData();
		FlushErrorState();
		InterruptHoldoffCount = holdoff;
	}
	PG_END_TRY();
	return error;
}

/* Returns false if the transaction is to be queued instead. */
static bool
begin_on_hub(const Rows *settings)
{
	const char *queued_at = rows_text(settings, 0, "queued_at");
	bool is_connected =
		hub != NULL && strcmp(hub_identity, rows_text(settings, 0, "identity")) == 0;
	ErrorData *error = is_connected && try_beginning(settings, false) == NULL
						   ? NULL
						   : try_beginning(settings, true);

	if (error != NULL && rows_boolean(settings, 0, "falls_back"))
		return false;
	if (error != NULL)
		ereport(
			ERROR, errcode(ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION),
			errmsg("cannot commit without the publisher"), errdetail_internal("%s", error->message),
			errhint(
				"Try again when it is back, or have such writes queued with updates => 'immediate_or_queued'."));
	has_begun = true;

	/* It must not overtake those that have been queued. */
	if (queued_at == NULL ||
		remote_count(remote_query(hub, "SELECT WHERE replicate.has_uploads_until($1)",
								  PARAMETERS(queued_at))) > 0)
		return true;
	remote_run(hub, "ROLLBACK");
	has_begun = false;
	return false;
}

static void
send_frame(Upload *upload)
{
	static const char manner = MANNER_IMMEDIATE;
	Bytes frame = frame_join(&upload->builder);

	remote_send_binary(hub, "SELECT replicate.receive($1, $2)", 2,
					   (const char *[]){frame.data, &manner}, (int[]){frame.size, sizeof(manner)});
	remote_receive_rows(hub);
	frame_reset_builder(&upload->builder);
	upload->shape = -1;
}

static void
close_table(Upload *upload)
{
	if (upload->relation == NULL)
		return;
	ExecDropSingleTupleTableSlot(upload->old_slot);
	ExecDropSingleTupleTableSlot(upload->new_slot);
	table_close(upload->relation, NoLock);
	MemoryContextReset(upload->table_context);
}

static void
open_table(Upload *upload, Oid relid)
{
	MemoryContext caller = MemoryContextSwitchTo(upload->table_context);

	close_table(upload);
	upload->relation = try_table_open(relid, NoLock);
	upload->shape = -1;
	if (upload->relation != NULL)
	{
		upload->encoder =
			row_create_encoder(upload->relation, shape_of_relation(upload->relation, NIL));
		upload->key = key_create_encoder(upload->relation);
		upload->old_slot = table_slot_create(upload->relation, NULL);
		upload->new_slot = table_slot_create(upload->relation, NULL);
	}
	MemoryContextSwitchTo(caller);
}

/* Returns NULL unless the snapshot sees it. */
static Row
read_row(Upload *upload, ItemPointerData tid, Snapshot snapshot, TupleTableSlot *slot)
{
	StringInfo row;

	if (!ItemPointerIsValid(&tid) ||
		!table_tuple_fetch_row_version(upload->relation, &tid, snapshot, slot))
		return NULL;
	row = makeStringInfo();
	row_load_slot(upload->encoder, slot);
	row_encode(upload->encoder, row);
	return row->data;
}

static bool
has_same_key(const Shape *shape, Row a, Row b)
{
	return bytes_equal(row_values(row_keep_key(shape, a)), row_values(row_keep_key(shape, b)));
}

/*
 * Triggers can fire out of order.  But each row that was there before is the old row of one event,
 * and each that is there now the new row of one.
 */
static FrameChange
change_of(Upload *upload, const Event *event)
{
	Row old_row = read_row(upload, event->old_tid, SnapshotAny, upload->old_slot);
	Row new_row = read_row(upload, event->new_tid, SnapshotSelf, upload->new_slot);

	if (old_row != NULL && new_row != NULL &&
		has_same_key(upload->encoder->shape, old_row, new_row))
		return upload->takes_removals
				   ? (FrameChange){0}
				   : (FrameChange){OPERATION_UPDATE, .old_row = old_row, .new_row = new_row};
	return upload->takes_removals ? (FrameChange){OPERATION_DELETE, .old_row = old_row}
								  : (FrameChange){OPERATION_INSERT, .new_row = new_row};
}

/* A key that has come and gone gets no verdict, and so must not wait for one. */
static void
store_version(Upload *upload, bool is_deleted)
{
	StringInfo key = makeStringInfo();

	key_encode(upload->key, is_deleted ? upload->old_slot : upload->new_slot, key);
	versions_add(upload->versions, RelationGetRelid(upload->relation), bytes_of(key),
				 (Version){upload->stamp, own_node, is_deleted ? VERSION_DELETED : VERSION_CHANGED,
						   upload->stamp});
}

static void
add_event(Bytes entry, void *argument)
{
	Upload *upload = argument;
	MemoryContext caller = MemoryContextSwitchTo(upload->row_context);
	FrameChange change;
	Event event;

	memcpy(&event, entry.data, sizeof(event));
	if (upload->relation == NULL || RelationGetRelid(upload->relation) != event.relid)
		open_table(upload, event.relid);
	if (upload->relation == NULL || upload->relation->rd_rel->relfilenode != event.file ||
		upload->key == NULL)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot send the publisher rows of a table that has been rewritten or dropped"),
			errhint("Do that in a transaction of its own."));

	change = change_of(upload, &event);
	if (change.old_row != NULL || change.new_row != NULL)
	{
		if (upload->shape < 0)
			upload->shape = frame_add_shape(&upload->builder, shape_encode(upload->encoder->shape));
		change.shape = upload->shape;
		change.stamp = upload->stamp;
		frame_put_change(&upload->builder, &change);
		store_version(upload, change.new_row == NULL);
	}
	if (upload->builder.records.len >= FRAME_SIZE)
		send_frame(upload);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(upload->row_context);
}

static void
prepare_on_hub(Versions *versions, int64 stamp)
{
	Upload upload = {versions, stamp, true};
	char *name = psprintf("replicate:%d:%u:" INT64_FORMAT, own_node, GetTopTransactionId(), stamp);

	upload.table_context =
		AllocSetContextCreate(CurrentMemoryContext, "table", ALLOCSET_SMALL_SIZES);
	upload.row_context = AllocSetContextCreate(CurrentMemoryContext, "row", ALLOCSET_DEFAULT_SIZES);
	frame_init_builder(&upload.builder);
	journal_visit(events, add_event, &upload);
	upload.takes_removals = false;
	journal_visit(events, add_event, &upload);
	send_frame(&upload);
	close_table(&upload);

	remote_run(hub,
			   psprintf("SELECT replicate.finish_receiving(true); PREPARE TRANSACTION '%s'", name));
	strlcpy(prepared_as, name, sizeof(prepared_as));
	ForceSyncCommit();
}

/* Returns false if the transaction's changes are left to the queue. */
bool
immediate_prepare(Versions *versions, int64 stamp)
{
	bool is_immediate = immediate_has_rows();

	if (is_immediate)
	{
		SavedRole saved = role_assume(BOOTSTRAP_SUPERUSERID);
		const char *node = integer_to_text(own_node);

		settings_push(value_settings);
		is_immediate = begin_on_hub(
			catalog_query("SELECT * FROM replicate.immediate_settings($1::int)", PARAMETERS(node)));
		if (is_immediate)
			prepare_on_hub(versions, stamp);
		catalog_query(
			"INSERT INTO replicate.site_commits"
			" VALUES ($1::int, $2::bigint, CASE WHEN $3::bool THEN clock_timestamp() END)",
			PARAMETERS(node, integer_to_text(stamp), is_immediate ? "f" : "t"));
		role_restore(saved);
	}
	journal_close(&events);
	return is_immediate;
}

/* The transaction is over, so no error may leave this. */
static void
tell_hub(bool has_committed)
{
	MemoryContext context = CurrentMemoryContext;
	uint32 holdoff = InterruptHoldoffCount;

	PG_TRY();
	{
		remote_set_deadline(hub,
							TimestampTzPlusMilliseconds(GetCurrentTimestamp(), ENDING_PATIENCE_MS));
		remote_run(hub, writers_ending_statement(prepared_as, has_committed));
		remote_set_deadline(hub, DT_NOEND);
	}
	PG_CATCH();
	{
		InterruptHoldoffCount = holdoff;
		MemoryContextSwitchTo(context);
		FlushErrorState();
		disconnect();
	}
	PG_END_TRY();
}

/* Closing the connection takes back what has not been prepared. */
void
immediate_end(bool has_committed)
{
	if (prepared_as[0] != '\0')
		tell_hub(has_committed);
	else if (has_begun)
		disconnect();
	events = NULL;
	has_begun = false;
	prepared_as[0] = '\0';
}
