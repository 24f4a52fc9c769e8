/*
 * stamp.c
 *	  Gives versions to the rows that this node's users write.
 *
 * A trigger notes the keys.  Just before the commit, when all the rows are locked, the transaction
 * takes one stamp, stores it as their version and puts it into the stream.  What a session receives
 * from another node gets no stamp, and is therefore not sent back.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "capture/marks.h"
#include "catalog/query.h"
#include "conflict/clock.h"
#include "conflict/immediate.h"
#include "conflict/journal.h"
#include "conflict/key.h"
#include "conflict/references.h"
#include "conflict/stamp.h"
#include "conflict/version.h"

/* The arguments of a row trigger: see replicate.set_triggers(). */
enum
{
	ARGUMENT_NODE,
	ARGUMENT_MODE
};

/* Lasts for one statement. */
typedef struct StampedTable
{
	KeyEncoder *key;
	int32 node;
	bool is_immediate;
	bool needs_key;
	bool tracks_columns;
} StampedTable;

typedef struct Stamping
{
	Versions *versions;
	int64 stamp;
} Stamping;

int receiving_from = 0;

/* Of this transaction */
static Journal *keys = NULL;
static bool has_ddl = false;
static int32 last_node = 0;
static bool has_several_nodes = false;

pg_noreturn static void
refuse_statement(const TriggerData *event)
{
	const char *name = RelationGetRelationName(event->tg_relation);

	if (TRIGGER_FIRED_BY_TRUNCATE(event->tg_event))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot truncate table \"%s\", which other nodes write too", name),
				errhint("Use DELETE."));
	ereport(
		ERROR, errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
		errmsg("cannot write to table \"%s\", whose node is joining or leaving the other writers",
			   name),
		errhint("Wait with replicate.wait_for_sync() on the node that has added it."));
}

static StampedTable *
describe_table(const TriggerData *event, MemoryContext context)
{
	MemoryContext caller = MemoryContextSwitchTo(context);
	char **arguments = event->tg_trigger->tgargs;
	StampedTable *table = palloc(sizeof(StampedTable));

	if (event->tg_trigger->tgnargs != ARGUMENT_MODE + 1 || !event->tg_trigger->tgisinternal)
		elog(ERROR, "stamp_row() must be called by the extension's own trigger");
	*table = (StampedTable){key_create_encoder(event->tg_relation),
							pg_strtoint32(arguments[ARGUMENT_NODE]),
							strcmp(arguments[ARGUMENT_MODE], "immediate") == 0,
							strncmp(arguments[ARGUMENT_MODE], "hub", strlen("hub")) != 0,
							strcmp(arguments[ARGUMENT_MODE], "hubcolumns") == 0};
	MemoryContextSwitchTo(caller);
	if (table->key == NULL && table->needs_key)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"cannot write to table \"%s\", which other nodes write too and which has no primary key",
				RelationGetRelationName(event->tg_relation)),
			errhint("Give it one."));
	return table;
}

static Bytes
key_of(const StampedTable *table, TupleTableSlot *slot)
{
	StringInfoData key = {.data = palloc(64), .maxlen = 64};

	key_encode(table->key, slot, &key);
	return bytes_of(&key);
}

static void
note_key(const StampedTable *table, Relation relation, Bytes key, VersionState state)
{
	StringInfoData entry = {.data = palloc(64), .maxlen = 64};

	bytes_put32(&entry, RelationGetRelid(relation));
	bytes_put32(&entry, table->node);
	bytes_put8(&entry, state);
	bytes_put(&entry, key.data, key.size);
	journal_add(&keys, bytes_of(&entry));
	has_several_nodes |= last_node != 0 && last_node != table->node;
	last_node = table->node;
}

static void
note_columns(const StampedTable *table, const TriggerData *event, Bytes key)
{
	TupleTableSlot *before = event->tg_trigslot;
	TupleTableSlot *after = event->tg_newslot;

	slot_getallattrs(before);
	slot_getallattrs(after);
	for (int i = 0; i < before->tts_nvalid; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(before->tts_tupleDescriptor, i);

		if (before->tts_isnull[i] != after->tts_isnull[i] ||
			(!before->tts_isnull[i] && !datumIsEqual(before->tts_values[i], after->tts_values[i],
													 attribute->attbyval, attribute->attlen)))
			note_key(table, event->tg_relation, version_column_key(key, i + 1), VERSION_PART);
	}
}

/* For all our triggers.  Those that fire before the event refuse it. */
void
stamp_note_event(const TriggerData *event, FmgrInfo *function)
{
	const StampedTable *table;
	Bytes key;

	if (receiving_from != 0)
		return;
	if (TRIGGER_FIRED_BEFORE(event->tg_event))
		refuse_statement(event);
	if (function->fn_extra == NULL)
		function->fn_extra = describe_table(event, function->fn_mcxt);
	table = function->fn_extra;
	if (table->key == NULL)
		return;

	key = key_of(table, event->tg_trigslot);
	if (TRIGGER_FIRED_BY_UPDATE(event->tg_event))
	{
		Bytes old_key = key;

		key = key_of(table, event->tg_newslot);
		if (!bytes_equal(old_key, key))
			note_key(table, event->tg_relation, old_key, VERSION_DELETED);
		else if (table->tracks_columns)
			note_columns(table, event, key);
	}
	note_key(table, event->tg_relation, key,
			 TRIGGER_FIRED_BY_DELETE(event->tg_event) ? VERSION_DELETED : VERSION_CHANGED);
	if (table->is_immediate)
		immediate_note_event(event, table->node);
}

/* Rows that DDL has made reach the other peers only in a transaction with a stamp. */
void
stamp_note_ddl(void)
{
	has_ddl = true;
}

static void
store_version(Bytes entry, void *argument)
{
	Stamping *stamping = argument;
	Oid relid = bytes_take32(&entry);
	int32 node = (int32) bytes_take32(&entry);
	VersionState state = bytes_take8(&entry);

	versions_add(stamping->versions, relid, entry,
				 (Version){stamping->stamp, node, state, stamping->stamp});
}

static void
require_lone_partner(XactEvent event)
{
	if (event == XACT_EVENT_PRE_PREPARE)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot prepare a transaction that must commit together with a publisher"),
				errhint("Commit it in one phase."));
	if (has_several_nodes)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg(
				"cannot write the tables of an immediate subscription together with those of another"),
			errhint("Write them in separate transactions."));
}

static void
stamp_transaction(XactEvent event)
{
	Stamping stamping = {0};

	/* The transaction may have dropped the extension. */
	if (!OidIsValid(catalog_relid("row_versions")))
		return;
	PushActiveSnapshot(GetTransactionSnapshot());
	stamping.versions = versions_open();
	stamping.stamp = clock_next();
	if (immediate_has_rows())
		require_lone_partner(event);
	if (!immediate_prepare(stamping.versions, stamping.stamp))
	{
		journal_visit(keys, store_version, &stamping);
		marks_write(MARK_STAMP, stamping.stamp);
	}
	versions_close(stamping.versions);
	PopActiveSnapshot();
}

static void
on_transaction_event(XactEvent event, void *argument)
{
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
	{
		if (keys != NULL || has_ddl)
			stamp_transaction(event);
		journal_close(&keys);
	}
	else if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
	{
		keys = NULL;
		last_node = 0;
		has_ddl = has_several_nodes = false;
		references_forget();
		immediate_end(event == XACT_EVENT_COMMIT);
	}
}

/* Returns a stamp once every transaction with an earlier one has ended. */
int64
stamp_await_earlier(void)
{
	int64 stamp = clock_next();
	LOCKTAG versions;

	SET_LOCKTAG_RELATION(versions, MyDatabaseId, catalog_relid("row_versions"));
	WaitForLockers(versions, ShareLock, false);
	return stamp;
}

void
stamp_install(void)
{
	DefineCustomIntVariable(
		"replicate.receiving_from", "Names the node whose changes this session applies.",
		"Only agents set this.", &receiving_from, 0, 0, INT_MAX, PGC_SUSET,
		GUC_NO_RESET_ALL | GUC_NO_SHOW_ALL | GUC_DISALLOW_IN_FILE, NULL, NULL, NULL);
	RegisterXactCallback(on_transaction_event, NULL);
	if (process_shared_preload_libraries_in_progress)
		clock_request_memory();
}
