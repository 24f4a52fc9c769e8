/*
 * source.c
 *	  The publisher's current version of a row.
 *
 * A repair needs this when the change does not carry all that it must write.  The row may be newer
 * than the change; the changes in between then write the same values again.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relscan.h"
#include "access/stratnum.h"
#include "access/table.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "apply/admit.h"
#include "apply/source.h"
#include "catalog/capture.h"
#include "catalog/query.h"
#include "catalog/role.h"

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

/* Returns the table's shape as the stream would name it now. */
Bytes
source_shape(Relation relation)
{
	return shape_encode(
		shape_of_relation(relation, capture_articles_of(RelationGetRelid(relation), false)));
}

/* Returns SQL on "t" for the published rows, or NULL if all are. */
char *
source_condition(const Subscription *subscription, const Target *target, bool only_join)
{
	if (!target->options.is_joined && (only_join || target->filter == NULL))
		return NULL;
	return rows_text(catalog_query("SELECT replicate.row_condition($1::int, $2::oid, $3::jsonb,"
								   " only_join => $4::bool) AS condition",
								   PARAMETERS(integer_to_text(subscription->publication),
											  integer_to_text(target->shape->relid),
											  subscription->parameters, only_join ? "t" : "f")),
					 0, "condition");
}

/* The table must have the columns of the target's shape. */
Source
source_open(const Subscription *subscription, const Target *target, Relation relation)
{
	return (Source){target, relation, row_create_encoder(relation, target->shape),
					source_condition(subscription, target, true)};
}

static bool
is_published(const Source *source, Snapshot snapshot, TupleTableSlot *slot)
{
	SavedRole saved;
	Portal portal;
	bool found;

	if (source->target->filter != NULL && !admit_slot(source->target, source->encoder, slot))
		return false;
	if (source->join_condition == NULL)
		return true;
	saved = role_assume(source->relation->rd_rel->relowner);
	portal = catalog_open_cursor(
		psprintf("SELECT FROM ONLY %s t WHERE t.ctid = '(%u,%u)' AND %s",
				 source->target->shape->name, ItemPointerGetBlockNumber(&slot->tts_tid),
				 ItemPointerGetOffsetNumber(&slot->tts_tid), source->join_condition),
		snapshot);
	found = catalog_fetch(portal, 1)->count > 0;
	PortalDrop(portal, false);
	role_restore(saved);
	return found;
}

/* Returns NULL if the snapshot has no published row with that key.  The table must have a key. */
Row
source_fetch(const Source *source, Snapshot snapshot, Row key_row, ItemPointer tid)
{
	Relation relation = source->relation;
	Relation index = index_open(shape_key_index(relation), AccessShareLock);
	int nkeys = IndexRelationGetNumberOfKeyAttributes(index);
	ScanKeyData keys[INDEX_MAX_KEYS];
	StringInfoData row = {0};
	SysScanDesc scan;
	SavedRole saved;

	/* Reading a value can run a domain's check, which needs an active snapshot. */
	PushActiveSnapshot(snapshot);
	saved = role_assume(relation->rd_rel->relowner);
	for (int i = 0; i < nkeys; i++)
		init_scan_key(&keys[i], relation, index, i, source->encoder, key_row);
	role_restore(saved);

	scan = systable_beginscan_ordered(relation, index, snapshot, nkeys, keys);
	if (systable_getnext_ordered(scan, ForwardScanDirection) != NULL &&
		is_published(source, snapshot, scan->slot))
	{
		*tid = scan->slot->tts_tid;
		initStringInfo(&row);
		row_load_slot(source->encoder, scan->slot);
		row_encode(source->encoder, &row);
	}
	systable_endscan_ordered(scan);
	index_close(index, AccessShareLock);
	PopActiveSnapshot();
	return row.data;
}

/* The same as of now, for a table that may have been altered since it had the target's shape. */
Row
source_fetch_row(const Destination *destination, const Target *target, Row key_row)
{
	bool began = catalog_begin();
	Relation relation = try_table_open(target->shape->relid, AccessShareLock);
	Row row = NULL;

	if (relation != NULL)
	{
		ItemPointerData tid;
		Snapshot snapshot;
		Source source;

		if (!shape_has_same_columns(target->source, shape_of_relation(relation, NIL)))
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("cannot repair a row of table %s, whose columns have been altered since",
						   target->shape->name));
		source = source_open(destination->subscription, target, relation);
		snapshot = RegisterSnapshot(began ? GetTransactionSnapshot() : GetLatestSnapshot());
		row = source_fetch(&source, snapshot, key_row, &tid);
		UnregisterSnapshot(snapshot);
		table_close(relation, AccessShareLock);
	}
	catalog_end(began);
	return row;
}
