/*
 * source.c
 *	  The publisher's tables, and their rows by key.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relscan.h"
#include "access/stratnum.h"
#include "access/table.h"
#include "optimizer/plancat.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "apply/admit.h"
#include "apply/source.h"
#include "catalog/capture.h"
#include "catalog/role.h"
#include "publisher/link.h"

#define MOST_FETCHED_BYTES (16 * 1024 * 1024)

static StringInfo
request_about(Oid relid)
{
	StringInfo request = makeStringInfo();

	bytes_put32(request, relid);
	return request;
}

void
source_serve_shape(Bytes *request, StringInfo reply)
{
	Oid relid = bytes_take32(request);
	Relation relation = try_table_open(relid, AccessShareLock);
	Bytes shape;

	if (relation == NULL)
		return;
	shape = shape_encode(shape_of_relation(relation, capture_articles_of(relid, false)));
	bytes_put(reply, shape.data, shape.size);
	table_close(relation, AccessShareLock);
}

/*
 * Returns the table's shape as the stream would name it now, which is empty if the table is gone.
 */
Bytes
source_shape(Oid relid)
{
	return publisher_call(SERVICE(source_serve_shape), request_about(relid));
}

/* For messages. */
char *
source_table_name(Oid relid)
{
	return rows_text(
		publisher_query("SELECT coalesce((SELECT relname::text FROM pg_class WHERE oid = $1::oid),"
						" $1::oid::text) AS name",
						PARAMETERS(integer_to_text(relid))),
		0, "name");
}

void
source_serve_estimate(Bytes *request, StringInfo reply)
{
	Relation relation = table_open(bytes_take32(request), AccessShareLock);
	BlockNumber pages;
	double rows;
	double all_visible;

	estimate_rel_size(relation, NULL, &pages, &rows, &all_visible);
	bytes_put64(reply, (uint64) Max(rows, (double) pages));
	table_close(relation, AccessShareLock);
}

double
source_estimate_rows(Oid relid)
{
	Bytes reply = publisher_call(SERVICE(source_serve_estimate), request_about(relid));

	return (double) bytes_take64(&reply);
}

/* Returns SQL on "t" for the published rows, or NULL if all are. */
char *
source_condition(const Subscription *subscription, const Target *target, bool only_join)
{
	if (!target->options.is_joined && (only_join || target->filter == NULL))
		return NULL;
	return rows_text(publisher_query("SELECT replicate.row_condition($1::int, $2::oid, $3::jsonb,"
									 " only_join => $4::bool) AS condition",
									 PARAMETERS(integer_to_text(subscription->publication),
												integer_to_text(target->shape->relid),
												subscription->parameters, only_join ? "t" : "f")),
					 0, "condition");
}

/* Begins a request that source_open() reads. */
StringInfo
source_begin_request(const Subscription *subscription, const Target *target)
{
	StringInfo request = request_about(subscription->publication);

	bytes_put_string(request, subscription->parameters);
	bytes_put_sized(request, target->encoded_shape.data, target->encoded_shape.size);
	return request;
}

/* The caller closes the relation. */
Source
source_open(Bytes *request)
{
	Source source = {palloc0(sizeof(Subscription))};

	source.subscription->publication = (int32) bytes_take32(request);
	source.subscription->parameters = bytes_take_string(request);
	source.target = target_create(source.subscription, NULL, bytes_take_sized(request));
	source.relation = try_table_open(source.target->shape->relid, AccessShareLock);
	if (source.relation == NULL)
		return source;

	if (!shape_has_same_columns(source.target->source, shape_of_relation(source.relation, NIL)))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot repair a row of table %s, whose columns have been altered since",
					   source.target->shape->name));
	source.encoder = row_create_encoder(source.relation, source.target->shape);
	return source;
}

void
source_put_tid(StringInfo out, ItemPointerData tid)
{
	bytes_put32(out, ItemPointerGetBlockNumberNoCheck(&tid));
	bytes_put32(out, ItemPointerGetOffsetNumberNoCheck(&tid));
}

ItemPointerData
source_take_tid(Bytes *in)
{
	BlockNumber block = bytes_take32(in);
	OffsetNumber offset = bytes_take32(in);
	ItemPointerData tid;

	ItemPointerSet(&tid, block, offset);
	return tid;
}

static void
init_scan_key(ScanKey key, Relation relation, Relation index, int position,
			  const RowEncoder *encoder, Row key_row)
{
	AttrNumber attnum = index->rd_index->indkey.values[position];
	Oid type = getBaseType(TupleDescAttr(RelationGetDescr(relation), attnum - 1)->atttypid);
	Oid operand_type = index->rd_opcintype[position];
	Oid equality = get_opfamily_member(index->rd_opfamily[position], operand_type, operand_type,
									   BTEqualStrategyNumber);
	int column = 0;
	Bytes value;

	while (encoder->shape->columns[column].attnum != attnum)
		column++;
	value = row_value_at(key_row, column);
	if (value.size < 0)
		ereport(
			ERROR, errcode(ERRCODE_NOT_NULL_VIOLATION),
			errmsg("table %s has a row without a key on the subscriber", encoder->shape->name),
			errhint("Delete the rows in which column \"%s\" is null there, and make it NOT NULL.",
					encoder->shape->columns[column].name));
	ScanKeyEntryInitialize(
		key, 0, attnum, BTEqualStrategyNumber, InvalidOid, index->rd_indcollation[position],
		get_opcode(equality),
		value_to_datum(encoder->shape->columns[column].binary_type, type, value));
}

static bool
is_published(const Source *source, const char *join_condition, TupleTableSlot *slot)
{
	SavedRole saved;
	Portal portal;
	bool found;

	if (source->target->filter != NULL && !admit_slot(source->target, source->encoder, slot))
		return false;
	if (join_condition == NULL)
		return true;

	saved = role_assume(source->relation->rd_rel->relowner);
	portal = catalog_open_cursor(
		psprintf("SELECT FROM ONLY %s t WHERE t.ctid = '(%u,%u)' AND %s",
				 source->target->shape->name, ItemPointerGetBlockNumber(&slot->tts_tid),
				 ItemPointerGetOffsetNumber(&slot->tts_tid), join_condition),
		GetActiveSnapshot());
	found = catalog_fetch(portal, 1)->count > 0;
	PortalDrop(portal, false);
	role_restore(saved);
	return found;
}

/*
 * Appends if the active snapshot has a published row with that key, and then its ctid and values.
 */
static void
look_up(const Source *source, Relation index, const char *join_condition, Row key_row,
		StringInfo reply)
{
	int nkeys = IndexRelationGetNumberOfKeyAttributes(index);
	ScanKeyData keys[INDEX_MAX_KEYS];
	SavedRole saved = role_assume(source->relation->rd_rel->relowner);
	SysScanDesc scan;
	bool found;

	/* Reading a value can run a domain's check. */
	for (int i = 0; i < nkeys; i++)
		init_scan_key(&keys[i], source->relation, index, i, source->encoder, key_row);
	role_restore(saved);

	scan = systable_beginscan_ordered(source->relation, index, GetActiveSnapshot(), nkeys, keys);
	found = systable_getnext_ordered(scan, ForwardScanDirection) != NULL &&
			is_published(source, join_condition, scan->slot);
	bytes_put8(reply, found);
	if (found)
	{
		source_put_tid(reply, scan->slot->tts_tid);
		row_load_slot(source->encoder, scan->slot);
		row_encode(source->encoder, reply);
	}
	systable_endscan_ordered(scan);
}

void
source_serve_fetch(Bytes *request, StringInfo reply)
{
	Source source = source_open(request);
	bool has_cut = bytes_take8(request);
	Cut cut = has_cut ? cut_decode(request) : (Cut){0};
	char *join_condition;
	Relation index;

	if (source.relation == NULL)
		return;
	join_condition = source_condition(source.subscription, source.target, true);
	index = index_open(shape_key_index(source.relation), AccessShareLock);
	(void) GetTransactionSnapshot();
	PushActiveSnapshot(has_cut ? cut_to_snapshot(&cut) : GetLatestSnapshot());
	while (request->size > 0 && reply->len < MOST_FETCHED_BYTES)
		look_up(&source, index, join_condition, row_take(request), reply);
	PopActiveSnapshot();
	index_close(index, AccessShareLock);
	table_close(source.relation, AccessShareLock);
}

/*
 * Looks up as many of the keys as fit into memory, and returns that number.  The table must have a
 * key.  Without a cut it is read as it is now, if it is still there.
 */
int
source_fetch(const Subscription *subscription, const Target *target, const Cut *cut,
			 const Row *keys, int count, SourceRow *rows)
{
	StringInfo request = source_begin_request(subscription, target);
	int done = 0;
	Bytes reply;

	bytes_put8(request, cut != NULL);
	if (cut != NULL)
		cut_encode(cut, request);
	for (int i = 0; i < count && request->len < MOST_FETCHED_BYTES; i++)
		bytes_put(request, keys[i], row_size(keys[i]));

	for (reply = publisher_call(SERVICE(source_serve_fetch), request);
		 reply.size > 0 && done < count; done++)
	{
		rows[done] = (SourceRow){0};
		if (!bytes_take8(&reply))
			continue;
		rows[done].tid = source_take_tid(&reply);
		rows[done].row = row_take(&reply);
	}
	return done;
}

/*
 * For a repair whose change does not carry all that it must write.  The row may be newer than the
 * change; the changes in between then write the same values again.
 */
Row
source_fetch_row(const Destination *destination, const Target *target, Row key_row)
{
	SourceRow current = {0};

	source_fetch(destination->subscription, target, NULL, &key_row, 1, &current);
	return current.row;
}
