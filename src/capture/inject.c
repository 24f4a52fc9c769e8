/*
 * inject.c
 *	  Puts changes into the stream that WAL does not have.
 *
 * These are the records of DDL and of calls, the rows that DDL has made or changed, and verdicts.
 * The session encodes them as frames, and emits those as logical messages for which a mark vouches.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "miscadmin.h"
#include "replication/message.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "capture/inject.h"
#include "capture/marks.h"
#include "catalog/capture.h"
#include "catalog/query.h"
#include "catalog/role.h"
#include "compat.h"
#include "format/frame.h"

#define MESSAGE_SIZE (256 * 1024)

struct Injection
{
	int64 number;
	FrameBuilder builder;
};

static Injection *
begin_injection(const Shape *shape)
{
	Injection *injection = palloc(sizeof(Injection));

	if (!pg_strong_random(&injection->number, sizeof(injection->number)))
		elog(ERROR, "could not generate a random number");
	marks_write(MARK_FRAMES, injection->number);
	frame_init_builder(&injection->builder);
	frame_add_shape(&injection->builder, shape_encode(shape));
	return injection;
}

static void
emit(Injection *injection)
{
	StringInfo records = &injection->builder.records;
	Bytes head = frame_head(&injection->builder);
	StringInfo message = makeStringInfo();

	if (records->len == 0)
		return;
	bytes_put64(message, injection->number);
	bytes_put(message, head.data, head.size);
	bytes_put(message, records->data, records->len);
	LogLogicalMessage(EXTENSION_NAME, message->data, message->len, true, false);
	resetStringInfo(records);
}

/* relid is DDL_RELID or CALL_RELID. */
void
inject_record(Oid relid, int32 publication, const char *record)
{
	Injection *injection = begin_injection(shape_of_record(relid, publication));
	StringInfo records = &injection->builder.records;
	int start;

	frame_begin_change(&injection->builder, &(FrameChange){OPERATION_INSERT}, false);
	start = bytes_begin_sized(records);
	bytes_put_string(records, record);
	bytes_end_sized(records, start);
	emit(injection);
}

static Shape *
shape_for(Relation relation, const List *publications)
{
	List *articles = capture_articles_of(RelationGetRelid(relation), true);
	ListCell *cell;

	foreach(cell, articles)
		if (!list_member_int(publications, ((ShapeArticle *) lfirst(cell))->publication))
			articles = foreach_delete_current(articles, cell);
	return shape_of_relation(relation, articles);
}

Injection *
inject_begin(Relation relation, int32 publication)
{
	return begin_injection(shape_for(relation, list_make1_int(publication)));
}

void
inject_change(Injection *injection, FrameChange change)
{
	frame_put_change(&injection->builder, &change);
	if (injection->builder.records.len >= MESSAGE_SIZE)
		emit(injection);
}

void
inject_end(Injection *injection)
{
	emit(injection);
}

/* Sends all the rows of a table as inserts.  Nobody else may be able to write it. */
void
inject_rows(Oid relid, const List *publications, bool is_reload)
{
	int level = settings_push(value_settings);
	Relation relation = table_open(relid, ShareLock);
	RowEncoder *encoder = row_create_encoder(relation, shape_for(relation, publications));
	Injection *injection = begin_injection(encoder->shape);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TableScanDesc scan = table_beginscan(relation, snapshot, 0, NULL);
	TupleTableSlot *slot = table_slot_create(relation, NULL);
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "injected rows", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);

	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		frame_begin_change(&injection->builder,
						   &(FrameChange){OPERATION_INSERT, .is_reload = is_reload}, false);
		row_load_slot(encoder, slot);
		row_encode(encoder, &injection->builder.records);
		if (injection->builder.records.len < MESSAGE_SIZE)
			continue;
		CHECK_FOR_INTERRUPTS();
		emit(injection);
		MemoryContextReset(context);
	}
	emit(injection);

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	ExecDropSingleTupleTableSlot(slot);
	table_endscan(scan);
	UnregisterSnapshot(snapshot);
	table_close(relation, NoLock);
	AtEOXact_GUC(false, level);
}
