/*
 * browse.c
 *	  Looking into the queue.
 *
 * The listings return a row at a time and hold only memory in between, so that a LIMIT ends them
 * early.  They are SECURITY DEFINER themselves: a wrapper that is cannot be inlined, and would
 * collect all the rows first.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "funcapi.h"
#include "utils/guc.h"
#include "utils/json.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "catalog/publisher.h"
#include "catalog/role.h"
#include "catalog/subscription.h"
#include "format/sql_text.h"
#include "queue/changes.h"
#include "queue/reader.h"

PG_FUNCTION_INFO_V1(replicate_read_pending);
PG_FUNCTION_INFO_V1(replicate_describe_transaction);
PG_FUNCTION_INFO_V1(replicate_read_commands);

/* What a subscriber is to get of one table in one transaction. */
typedef struct TableShare
{
	Oid relid;
	char *name;
	uint64 commands;
} TableShare;

typedef struct PendingListing
{
	int32 publisher;
	Subscription *subscription;
	QueueScan scan;
	XLogRecPtr delivering_until;
	int64 commands_done;
} PendingListing;

typedef struct CommandListing
{
	int32 publisher;
	ChangeCursor *cursor;
	List *relids;
	char *last_record;
	int32 last_publication;
} CommandListing;

static void
add_share(List **shares, const Shape *shape, uint64 commands)
{
	TableShare *share;
	ListCell *cell;

	foreach(cell, *shares)
	{
		share = lfirst(cell);
		if (share->relid == shape->relid)
		{
			share->commands += commands;
			return;
		}
	}
	share = palloc(sizeof(TableShare));
	*share = (TableShare){shape->relid, shape->name, commands};
	*shares = lappend(*shares, share);
}

/* With a subscription, leaves out what it does not take or has skipped. */
static List *
shares_of(const QueueScan *scan, const Subscription *subscription, uint64 *bytes)
{
	uint64 *commands = scan_count_commands(scan, bytes);
	List *shares = NIL;

	for (int i = 0; i < scan->frame.nshapes; i++)
	{
		Shape *shape = commands[i] > 0 ? shape_decode(scan->frame.shapes[i]) : NULL;

		if (shape != NULL &&
			(subscription == NULL ||
			 (shape_find_article(shape->articles, subscription->publication) != NULL &&
			  !subscription_skips(subscription, scan->lsn, shape->relid))))
			add_share(&shares, shape, commands[i]);
	}
	return shares;
}

static PendingListing *
begin_pending(const char *name)
{
	Rows *state = catalog_query("SELECT * FROM replicate.delivery_state"
								" WHERE id = (SELECT id FROM replicate.find_subscription($1))",
								PARAMETERS(name));
	PendingListing *listing = palloc0(sizeof(PendingListing));
	XLogRecPtr applied = rows_lsn(state, 0, "applied_lsn");
	QueueRow head;

	listing->subscription = subscription_load((int32) rows_integer(state, 0, "id"));
	listing->publisher = current_publisher;
	listing->delivering_until = rows_lsn(state, 0, "delivering_until");
	listing->commands_done = rows_integer(state, 0, "commands_done");
	if (listing->subscription == NULL || XLogRecPtrIsInvalid(applied) || !queue_read_head(&head))
		head.last.lsn = InvalidXLogRecPtr;
	scan_begin(&listing->scan, applied, head.last.lsn);
	return listing;
}

static Datum
describe_pending(FunctionCallInfo fcinfo, const PendingListing *listing, const List *shares,
				 uint64 bytes)
{
	const Position *position = &listing->scan.transaction.position;
	StringInfo tables = makeStringInfo();
	int64 commands = 0;
	Report report = {0};
	ListCell *cell;

	foreach(cell, shares)
	{
		const TableShare *share = lfirst(cell);

		appendStringInfoChar(tables, tables->len == 0 ? '{' : ',');
		escape_json(tables, share->name);
		appendStringInfo(tables, ":" UINT64_FORMAT, share->commands);
		commands += (int64) share->commands;
	}
	appendStringInfoChar(tables, '}');
	report_add_unless_zero(&report, position->lsn);
	report_add_unless_zero(&report, position->xid);
	report_add_unless_zero(&report, position->committed_at);
	report_add_integer(&report, commands);
	report_add_integer(&report, (int64) bytes);
	report_add_text(&report, tables->data);
	report_add(&report, BoolGetDatum(position->lsn <= listing->delivering_until), true);
	report_add_integer(&report,
					   position->lsn == listing->delivering_until ? listing->commands_done : 0);
	return report_to_datum(&report, fcinfo);
}

Datum
replicate_read_pending(PG_FUNCTION_ARGS)
{
	FuncCallContext *call;
	PendingListing *listing;

	if (SRF_IS_FIRSTCALL())
	{
		MemoryContext caller;

		call = SRF_FIRSTCALL_INIT();
		caller = MemoryContextSwitchTo(call->multi_call_memory_ctx);
		call->user_fctx = begin_pending(PG_ARGISNULL(0) ? NULL : PG_GETARG_STRING(0));
		MemoryContextSwitchTo(caller);
	}
	call = SRF_PERCALL_SETUP();
	listing = call->user_fctx;
	current_publisher = listing->publisher;
	while (scan_next(&listing->scan))
	{
		MemoryContext caller = MemoryContextSwitchTo(listing->scan.context);
		uint64 bytes;
		List *shares = shares_of(&listing->scan, listing->subscription, &bytes);

		MemoryContextSwitchTo(caller);
		if (shares != NIL)
			SRF_RETURN_NEXT(call, describe_pending(fcinfo, listing, shares, bytes));
	}
	if (!scan_end(&listing->scan))
		queue_report_gap();
	SRF_RETURN_DONE(call);
}

/* Returns a row for each table of which the subscription takes changes in that transaction. */
Datum
replicate_describe_transaction(PG_FUNCTION_ARGS)
{
	Subscription *subscription;
	ChangeCursor *cursor;
	ListCell *cell;
	uint64 bytes;

	api_require_internal_call();
	InitMaterializedSRF(fcinfo, 0);
	subscription = subscription_load(PG_GETARG_INT32(0));
	cursor = changes_open(PG_GETARG_LSN(1));
	if (cursor == NULL)
		return (Datum) 0;
	foreach(cell, shares_of(&cursor->scan, subscription, &bytes))
	{
		const TableShare *share = lfirst(cell);
		Report report = {0};

		report_add(&report, ObjectIdGetDatum(share->relid), true);
		report_add_text(&report, share->name);
		report_add_integer(&report, (int64) share->commands);
		report_put(&report, fcinfo);
	}
	return (Datum) 0;
}

/* Makes the publisher the current one whose queue has the transaction.  Its name may be NULL. */
static ChangeCursor *
find_transaction(XLogRecPtr lsn, const char *publisher)
{
	Rows *candidates = catalog_query(
		"SELECT publisher FROM replicate.capture_state"
		" WHERE $1 IS NULL OR publisher = (SELECT id FROM replicate.find_publisher($1))",
		PARAMETERS(publisher));
	ChangeCursor *found = NULL;
	int32 holder = THIS_DATABASE;

	for (int row = 0; row < candidates->count; row++)
	{
		ChangeCursor *cursor;

		current_publisher = (int32) rows_integer(candidates, row, "publisher");
		cursor = changes_open(lsn);
		if (cursor != NULL && found != NULL)
			ereport(ERROR, errcode(ERRCODE_AMBIGUOUS_PARAMETER),
					errmsg("several publishers have a transaction at %X/%X", LSN_FORMAT_ARGS(lsn)),
					errhint("Name one with publisher => '...'."));
		holder = cursor != NULL ? current_publisher : holder;
		found = cursor != NULL ? cursor : found;
	}
	current_publisher = holder;
	return found;
}

static CommandListing *
begin_commands(XLogRecPtr lsn, const char *tables, const char *search_path, const char *publisher)
{
	CommandListing *listing = palloc0(sizeof(CommandListing));
	StringInfo touched = makeStringInfo();
	ListCell *cell;
	uint64 bytes;
	Rows *chosen;

	listing->cursor = find_transaction(lsn, publisher);
	listing->publisher = current_publisher;
	if (listing->cursor == NULL || !queue_has_pieces(&listing->cursor->manifest))
		ereport(
			ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
			errmsg("the distribution queue has no transaction at %X/%X", LSN_FORMAT_ARGS(lsn)),
			errhint(
				"Take the LSN from replicate.pending_transactions(). Delivered transactions are "
				"kept as far as replicate.queue_history_size allows."));
	foreach(cell, shares_of(&listing->cursor->scan, NULL, &bytes))
		appendStringInfo(touched, "%s%u", touched->len > 0 ? "," : "",
						 ((TableShare *) lfirst(cell))->relid);
	chosen = catalog_query(
		"SELECT unnest(replicate.choose_touched($1::int, $2::oid[], $3::text[], $4::name[])) AS relid",
		PARAMETERS(integer_to_text(current_publisher), psprintf("{%s}", touched->data), tables,
				   search_path));
	for (int i = 0; i < chosen->count; i++)
		listing->relids = lappend_oid(listing->relids, (Oid) rows_integer(chosen, i, "relid"));
	return listing;
}

static Datum
describe_command(FunctionCallInfo fcinfo, const ChangeCursor *cursor)
{
	const FrameChange *change = &cursor->change;
	Row key_row = change->old_row ? change->old_row : change->new_row;
	int level = settings_push(value_settings);
	Report report = {0};

	report_add_integer(&report, cursor->ordinal);
	report_add_text(&report, cursor->shape->name);
	report_add_text(&report, sql_text_of_operation(change->operation));
	report_add_text(&report, key_row ? row_as_json(cursor->shape, key_row, true) : NULL);
	report_add_text(&report,
					change->new_row ? row_as_json(cursor->shape, change->new_row, false) : NULL);
	report_add_text(&report, sql_text_of_change(cursor->shape, change));
	AtEOXact_GUC(false, level);
	return report_to_datum(&report, fcinfo);
}

/* Returns NULL for the end of a call, and for another publication's copy of a record. */
static char *
text_of_record(CommandListing *listing, MemoryContext context)
{
	const ChangeCursor *cursor = listing->cursor;
	char *record = value_to_text(TEXTOID, row_value_at(cursor->change.new_row, 0));
	int32 publication = ((ShapeArticle *) linitial(cursor->shape->articles))->publication;
	char *text = record[0] == '\0'
					 ? NULL
					 : rows_text(catalog_query("SELECT replicate.record_text($1::jsonb) AS text",
											   PARAMETERS(record)),
								 0, "text");

	if (text == NULL || (listing->last_record != NULL && strcmp(text, listing->last_record) == 0 &&
						 publication != listing->last_publication))
		return NULL;
	if (listing->last_record != NULL)
		pfree(listing->last_record);
	listing->last_record = MemoryContextStrdup(context, text);
	listing->last_publication = publication;
	return text;
}

static Datum
describe_record(FunctionCallInfo fcinfo, const ChangeCursor *cursor, const char *text)
{
	Report report = {0};

	report_add_integer(&report, cursor->ordinal);
	report_add_text(&report, cursor->shape->name);
	report_add_text(&report, cursor->shape->name);
	report_add_text(&report, NULL);
	report_add_text(&report, NULL);
	report_add_text(&report, text);
	return report_to_datum(&report, fcinfo);
}

/* The tables and the search path are arrays in their text form. */
Datum
replicate_read_commands(PG_FUNCTION_ARGS)
{
	FuncCallContext *call;
	CommandListing *listing;

	if (SRF_IS_FIRSTCALL())
	{
		MemoryContext caller;

		call = SRF_FIRSTCALL_INIT();
		caller = MemoryContextSwitchTo(call->multi_call_memory_ctx);
		call->user_fctx = begin_commands(PG_ARGISNULL(0) ? InvalidXLogRecPtr : PG_GETARG_LSN(0),
										 PG_ARGISNULL(1) ? NULL : PG_GETARG_STRING(1),
										 PG_ARGISNULL(2) ? NULL : PG_GETARG_STRING(2),
										 PG_ARGISNULL(3) ? NULL : PG_GETARG_STRING(3));
		MemoryContextSwitchTo(caller);
	}
	call = SRF_PERCALL_SETUP();
	listing = call->user_fctx;
	current_publisher = listing->publisher;
	while (changes_next(listing->cursor))
	{
		Oid relid = listing->cursor->shape->relid;
		char *text;

		if (!list_member_oid(listing->relids, relid))
			continue;
		if (!shape_is_record(relid))
			SRF_RETURN_NEXT(call, describe_command(fcinfo, listing->cursor));
		text = text_of_record(listing, call->multi_call_memory_ctx);
		if (text != NULL)
			SRF_RETURN_NEXT(call, describe_record(fcinfo, listing->cursor, text));
	}
	SRF_RETURN_DONE(call);
}
