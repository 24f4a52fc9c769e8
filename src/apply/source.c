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
#include "access/stratnum.h"
#include "access/table.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "apply/source.h"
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

	while (encoder->attnums[column] != attnum)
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

/* Returns NULL if the snapshot has no row with that key.  The table must have a key. */
Row
source_fetch(Relation relation, RowEncoder *encoder, Snapshot snapshot, Row key_row,
			 ItemPointer tid)
{
	Relation index = index_open(shape_key_index(relation), AccessShareLock);
	int nkeys = IndexRelationGetNumberOfKeyAttributes(index);
	ScanKeyData keys[INDEX_MAX_KEYS];
	StringInfoData row = {0};
	SysScanDesc scan;
	HeapTuple tuple;
	SavedRole saved;

	/* Reading a value can run a domain's check, which needs an active snapshot. */
	PushActiveSnapshot(snapshot);
	saved = role_assume(relation->rd_rel->relowner);
	for (int i = 0; i < nkeys; i++)
		init_scan_key(&keys[i], relation, index, i, encoder, key_row);
	role_restore(saved);
	scan = systable_beginscan_ordered(relation, index, snapshot, nkeys, keys);
	tuple = systable_getnext_ordered(scan, ForwardScanDirection);
	if (tuple != NULL)
	{
		*tid = tuple->t_self;
		initStringInfo(&row);
		heap_deform_tuple(tuple, RelationGetDescr(relation), encoder->datums, encoder->nulls);
		row_encode(encoder, &row);
	}
	systable_endscan_ordered(scan);
	index_close(index, AccessShareLock);
	PopActiveSnapshot();
	return row.data;
}

/* The same as of now, for a table that may have been altered since it had this shape. */
Row
source_fetch_row(const Shape *shape, Row key_row)
{
	bool began = catalog_begin();
	Relation relation = try_table_open(shape->relid, AccessShareLock);
	Row row = NULL;

	if (relation != NULL)
	{
		RowEncoder *encoder = row_create_encoder(relation, NIL);
		ItemPointerData tid;
		Snapshot snapshot;

		if (!shape_has_same_columns(shape, encoder->shape))
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("cannot repair a row of table %s, whose columns have been altered since",
						   shape->name));
		snapshot = RegisterSnapshot(began ? GetTransactionSnapshot() : GetLatestSnapshot());
		row = source_fetch(relation, encoder, snapshot, key_row, &tid);
		UnregisterSnapshot(snapshot);
		table_close(relation, AccessShareLock);
	}
	catalog_end(began);
	return row;
}
