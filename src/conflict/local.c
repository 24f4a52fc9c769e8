/*
 * local.c
 *	  Reads and writes single rows of a table of this node.
 *
 * From local_open() to local_close() the session is the table's owner, in a security-restricted
 * operation, since even reading a value can run the owner's code.  Scans keep memory, so the
 *current context must last as long.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "executor/nodeModifyTable.h"
#include "miscadmin.h"
#include "rewrite/rewriteHandler.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/jsonb.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "conflict/local.h"
#include "conflict/stamp.h"

struct UniqueIndex
{
	Relation relation;
	IndexInfo *info;
	SnapshotData dirty;
	IndexScanDesc scan;
	ScanKeyData keys[INDEX_MAX_KEYS];
};

static const ItemPointerData no_row = {{0, 0}, InvalidOffsetNumber};

static UniqueIndex *
open_index(LocalTable *table, Relation relation, IndexInfo *info)
{
	UniqueIndex *index = palloc0(sizeof(UniqueIndex));

	index->relation = relation;
	index->info = info;
	InitDirtySnapshot(index->dirty);
	index->scan = index_beginscan(table->relation, relation, &index->dirty, NULL,
								  info->ii_NumIndexKeyAttrs, 0);
	for (int i = 0; i < info->ii_NumIndexKeyAttrs; i++)
	{
		Oid type = relation->rd_opcintype[i];
		Oid equality =
			get_opfamily_member(relation->rd_opfamily[i], type, type, BTEqualStrategyNumber);

		ScanKeyEntryInitialize(&index->keys[i], 0, (AttrNumber) (i + 1), BTEqualStrategyNumber,
							   InvalidOid, relation->rd_indcollation[i], get_opcode(equality), 0);
	}
	if (info->ii_Predicate != NIL)
		info->ii_PredicateState = ExecPrepareQual(info->ii_Predicate, table->executor);
	if (info->ii_Expressions != NIL)
		info->ii_ExpressionsState = ExecPrepareExprList(info->ii_Expressions, table->executor);
	return index;
}

static void
open_indexes(LocalTable *table)
{
	Oid key = shape_key_index(table->relation);

	ExecOpenIndices(table->result, false);
	for (int i = 0; i < table->result->ri_NumIndices; i++)
	{
		Relation relation = table->result->ri_IndexRelationDescs[i];
		IndexInfo *info = table->result->ri_IndexRelationInfo[i];

		if (RelationGetRelid(relation) == key && table->key != NULL)
			table->key_index = open_index(table, relation, info);
		else if (info->ii_Unique && relation->rd_index->indisvalid &&
				 !relation->rd_index->indisexclusion)
			table->other_indexes = lappend(table->other_indexes, open_index(table, relation, info));
	}
}

/* Queueing events for triggers that do nothing would take much of the time. */
static bool
has_triggers_to_fire(const TriggerDesc *triggers)
{
	for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
	{
		const Trigger *trigger = &triggers->triggers[i];

		if (receiving_from == 0 ||
			(!trigger->tgisinternal && trigger->tgenabled != TRIGGER_FIRES_ON_ORIGIN))
			return true;
	}
	return false;
}

LocalTable *
local_open(Oid relid, LOCKMODE mode)
{
	LocalTable *table = palloc0(sizeof(LocalTable));
	Relation relation = table_open(relid, mode);
	TupleDesc descriptor = RelationGetDescr(relation);

	table->relation = relation;
	table->saved_role = role_assume(relation->rd_rel->relowner);
	table->shape = shape_of_relation(relation, NIL);
	table->encoder = row_create_encoder(relation, table->shape);
	table->key = key_create_encoder(relation);
	table->base_types = palloc(table->shape->ncolumns * sizeof(Oid));
	for (int i = 0; i < table->shape->ncolumns; i++)
		table->base_types[i] =
			getBaseType(TupleDescAttr(descriptor, table->shape->columns[i].attnum - 1)->atttypid);

	table->executor = CreateExecutorState();
	table->result = makeNode(ResultRelInfo);
	InitResultRelInfo(table->result, relation, 0, NULL, 0);
	if (!has_triggers_to_fire(table->result->ri_TrigDesc))
		table->result->ri_TrigDesc = NULL;
	table->stored = table_slot_create(relation, &table->executor->es_tupleTable);
	table->given = ExecInitExtraTupleSlot(table->executor, descriptor, &TTSOpsVirtual);
	open_indexes(table);
	return table;
}

void
local_close(LocalTable *table)
{
	ListCell *cell;

	if (table->key_index != NULL)
		index_endscan(table->key_index->scan);
	foreach(cell, table->other_indexes)
		index_endscan(((UniqueIndex *) lfirst(cell))->scan);
	ExecCloseIndices(table->result);
	ExecCloseResultRelations(table->executor);
	ExecResetTupleTable(table->executor->es_tupleTable, false);
	FreeExecutorState(table->executor);
	CommandCounterIncrement();
	role_restore(table->saved_role);
	table_close(table->relation, NoLock);
}

/* What is not decoded is null.  The values last until the next call. */
static TupleTableSlot *
decode(LocalTable *table, Row row, bool key_only)
{
	TupleTableSlot *slot = ExecClearTuple(table->given);
	const char *cursor = row_values(row).data;
	MemoryContext caller;

	ResetPerTupleExprContext(table->executor);
	caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(table->executor));
	memset(slot->tts_isnull, true, slot->tts_tupleDescriptor->natts);
	for (int i = 0; i < table->shape->ncolumns; i++)
	{
		const ShapeColumn *column = &table->shape->columns[i];
		Bytes value = value_next(&cursor);

		if (value.size < 0 || (key_only && !column->is_key))
			continue;
		slot->tts_values[column->attnum - 1] =
			value_decode(column->binary_type, table->base_types[i], value);
		slot->tts_isnull[column->attnum - 1] = false;
	}
	MemoryContextSwitchTo(caller);
	return ExecStoreVirtualTuple(slot);
}

TupleTableSlot *
local_slot(LocalTable *table, Row row)
{
	return decode(table, row, false);
}

Bytes
local_key(LocalTable *table, Row row)
{
	StringInfoData key = {.data = palloc(16), .maxlen = 16};

	key_encode(table->key, decode(table, row, true), &key);
	return bytes_of(&key);
}

static Bytes
encode_datum(LocalTable *table, int column, Datum datum, bool is_null)
{
	StringInfoData out = {.data = palloc(32), .maxlen = 32};
	const char *cursor;

	if (is_null)
		bytes_put32(&out, VALUE_NULL);
	else
		value_encode(&table->encoder->encoders[column], datum, &out);
	cursor = out.data;
	return value_next(&cursor);
}

static Form_pg_attribute
attribute_of(const LocalTable *table, int column)
{
	return TupleDescAttr(RelationGetDescr(table->relation),
						 table->shape->columns[column].attnum - 1);
}

/* Returns a column's value for its text, which may be NULL. */
Bytes
local_convert(LocalTable *table, int column, const char *text)
{
	Oid function;
	Oid io_parameter;

	if (text == NULL)
		return encode_datum(table, column, 0, true);
	getTypeInputInfo(attribute_of(table, column)->atttypid, &function, &io_parameter);
	return encode_datum(table, column,
						OidInputFunctionCall(function, unconstify(char *, text), io_parameter,
											 attribute_of(table, column)->atttypmod),
						false);
}

static char *
text_of_json(JsonbValue *value, Oid type)
{
	if (value->type == jbvNull)
		return NULL;
	if (value->type == jbvString && type != JSONBOID)
		return pnstrdup(value->val.string.val, value->val.string.len);
	return JsonbToCString(NULL, &JsonbValueToJsonb(value)->root, 0);
}

/* The reverse of row_as_json().  Columns that the object lacks are absent. */
Row
local_from_json(LocalTable *table, const char *json)
{
	static const char absent[sizeof(int32)] = {'\377', '\377', '\377', '\376'};
	Jsonb *object = DatumGetJsonbP(DirectFunctionCall1(jsonb_in, CStringGetDatum(json)));
	Bytes *values = palloc(table->shape->ncolumns * sizeof(Bytes));
	int taken = 0;

	for (int i = 0; i < table->shape->ncolumns && JB_ROOT_IS_OBJECT(object); i++)
	{
		const ShapeColumn *column = &table->shape->columns[i];
		JsonbValue *value = getKeyJsonValueFromContainer(&object->root, column->name,
														 (int) strlen(column->name), NULL);

		values[i] = value != NULL
						? local_convert(table, i, text_of_json(value, column->binary_type))
						: (Bytes){absent + sizeof(int32), VALUE_ABSENT};
		taken += value != NULL;
	}
	if (!JB_ROOT_IS_OBJECT(object) || taken < (int) JB_ROOT_COUNT(object))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("the JSON value is not a row of table %s", table->shape->name),
				errhint("It must be an object with no other fields than the table's columns."));
	return row_join(values, table->shape->ncolumns);
}

static bool
is_json_null(const LocalTable *table, int column, Bytes value)
{
	return table->base_types[column] == JSONBOID && value.size >= 0 &&
		   strcmp(value_to_text(table->shape->columns[column].binary_type, value), "null") == 0;
}

/* As JSON, a row has null for both NULL and a JSON null.  Returns an object of the latter. */
char *
local_list_json_nulls(const LocalTable *table, Row row)
{
	StringInfo object = makeStringInfo();

	appendStringInfoChar(object, '{');
	for (int i = 0; i < table->shape->ncolumns; i++)
		if (table->base_types[i] == JSONBOID && is_json_null(table, i, row_value_at(row, i)))
			value_append_json(object, table->shape->columns[i].name, JSONBOID, NULL);
	appendStringInfoChar(object, '}');
	return object->data;
}

/* Puts those back into a row that has come from JSON. */
Row
local_set_json_nulls(LocalTable *table, Row row, const char *json_nulls)
{
	Row listed = local_from_json(table, json_nulls);
	Bytes *values = palloc(table->shape->ncolumns * sizeof(Bytes));

	row_split(row, table->shape->ncolumns, values);
	for (int i = 0; i < table->shape->ncolumns; i++)
		if (row_value_at(listed, i).size != VALUE_ABSENT)
			values[i] = local_convert(table, i, "null");
	return row_join(values, table->shape->ncolumns);
}

/* For a row of which there is no such list: makes a NULL a JSON null where "other" has that. */
Row
local_keep_json_nulls(const LocalTable *table, Row row, Row other)
{
	Bytes *values = palloc(table->shape->ncolumns * sizeof(Bytes));

	if (row == NULL || other == NULL)
		return row;
	row_split(row, table->shape->ncolumns, values);
	for (int i = 0; i < table->shape->ncolumns; i++)
	{
		Bytes value = row_value_at(other, i);

		if (values[i].size == VALUE_NULL && is_json_null(table, i, value))
			values[i] = value;
	}
	return row_join(values, table->shape->ncolumns);
}

/* A row that was written before the column was added gets what the rows here have got. */
static Bytes
default_value(LocalTable *table, int column)
{
	Form_pg_attribute attribute = attribute_of(table, column);
	Node *expression = attribute->atthasmissing || attribute->attgenerated
						   ? NULL
						   : build_column_default(table->relation, attribute->attnum);
	bool is_null;
	Datum datum =
		expression != NULL
			? ExecEvalExprSwitchContext(ExecPrepareExpr((Expr *) expression, table->executor),
										GetPerTupleExprContext(table->executor), &is_null)
			: getmissingattr(RelationGetDescr(table->relation), attribute->attnum, &is_null);

	return encode_datum(table, column, datum, is_null);
}

/* Fills in the absent values from the current row or, if that is NULL, from the defaults. */
Row
local_complete(LocalTable *table, Row row, Row current)
{
	Bytes *values = palloc(table->shape->ncolumns * sizeof(Bytes));

	row_split(current != NULL ? current : row, table->shape->ncolumns, values);
	row_overlay(row, table->shape->ncolumns, values);
	for (int i = 0; i < table->shape->ncolumns; i++)
		if (values[i].size == VALUE_ABSENT)
			values[i] = default_value(table, i);
	return row_join(values, table->shape->ncolumns);
}

/* Either may be NULL.  Values that are absent or generated do not count. */
bool
local_is_same(const LocalTable *table, Row a, Row b)
{
	if (a == NULL || b == NULL)
		return a == b;
	a = row_values(a).data;
	b = row_values(b).data;
	for (int i = 0; i < table->shape->ncolumns; i++)
		if (value_differs(value_next(&a), value_next(&b)) && !table->shape->columns[i].is_generated)
			return false;
	return true;
}

/* Returns false if the row has changed since it was found. */
static bool
lock_row(LocalTable *table, ItemPointerData tid, LockTupleMode mode)
{
	TM_FailureData failure;
	TM_Result result =
		table_tuple_lock(table->relation, &tid, GetActiveSnapshot(), table->stored,
						 GetCurrentCommandId(true), mode, LockWaitBlock, 0, &failure);

	if (result != TM_Ok && result != TM_Updated && result != TM_Deleted)
		elog(ERROR, "could not lock a row of table %s: %d", table->shape->name, result);
	return result == TM_Ok;
}

/* Returns false if no row can collide with the given one in that index. */
static bool
set_scan_keys(LocalTable *table, UniqueIndex *index, TupleTableSlot *slot)
{
	ExprContext *context = GetPerTupleExprContext(table->executor);
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];

	context->ecxt_scantuple = slot;
	if (!ExecQual(index->info->ii_PredicateState, context))
		return false;
	FormIndexDatum(index->info, slot, table->executor, values, nulls);
	for (int i = 0; i < index->info->ii_NumIndexKeyAttrs; i++)
	{
		if (nulls[i] && !index->info->ii_NullsNotDistinct)
			return false;
		index->keys[i].sk_argument = values[i];
		index->keys[i].sk_flags = nulls[i] ? SK_ISNULL | SK_SEARCHNULL : 0;
	}
	return true;
}

/* Waits for those who are writing such a row, also if it is new, and locks what they leave. */
static ItemPointerData
lock_in_index(LocalTable *table, UniqueIndex *index, TupleTableSlot *slot)
{
	if (!set_scan_keys(table, index, slot))
		return no_row;
	for (;;)
	{
		ItemPointerData tid;
		TransactionId writer;

		CHECK_FOR_INTERRUPTS();
		index_rescan(index->scan, index->keys, index->info->ii_NumIndexKeyAttrs, NULL, 0);
		if (!index_getnext_slot(index->scan, ForwardScanDirection, table->stored))
			return no_row;
		tid = table->stored->tts_tid;
		writer = TransactionIdIsValid(index->dirty.xmin) ? index->dirty.xmin : index->dirty.xmax;
		if (TransactionIdIsValid(writer))
			XactLockTableWait(writer, table->relation, &tid, XLTW_Lock);
		else if (lock_row(table, tid, LockTupleNoKeyExclusive))
			return tid;
	}
}

static ItemPointerData
lock_by_values(LocalTable *table, Row row)
{
	TableScanDesc scan = table_beginscan(table->relation, SnapshotSelf, 0, NULL);
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(table->executor));
	ItemPointerData tid = no_row;

	while (!ItemPointerIsValid(&tid) &&
		   table_scan_getnextslot(scan, ForwardScanDirection, table->stored))
	{
		ItemPointerData candidate = table->stored->tts_tid;

		if (local_is_same(table, row, local_read(table, candidate)) &&
			lock_row(table, candidate, LockTupleExclusive))
			tid = candidate;
		ResetPerTupleExprContext(table->executor);
	}
	MemoryContextSwitchTo(caller);
	table_endscan(scan);
	return tid;
}

/* Finds the row with that key or, in a table without one, a row with those values. */
ItemPointerData
local_lock(LocalTable *table, Row row)
{
	if (table->key == NULL)
		return lock_by_values(table, row);
	return lock_in_index(table, table->key_index, decode(table, row, true));
}

Row
local_read(LocalTable *table, ItemPointerData tid)
{
	StringInfoData row;

	if (!ItemPointerIsValid(&tid))
		return NULL;
	if (!table_tuple_fetch_row_version(table->relation, &tid, SnapshotAny, table->stored))
		elog(ERROR, "could not fetch a row of table %s", table->shape->name);
	row = (StringInfoData){.data = palloc(128), .maxlen = 128};
	row_load_slot(table->encoder, table->stored);
	row_encode(table->encoder, &row);
	return row.data;
}

/*
 * Locks and returns, as ItemPointers, the rows that keep the one at tid from getting these values.
 */
List *
local_find_blockers(LocalTable *table, ItemPointerData tid, Row row)
{
	const TupleConstr *constraints = RelationGetDescr(table->relation)->constr;
	TupleTableSlot *slot = decode(table, row, false);
	List *blockers = NIL;
	ListCell *cell;

	if (constraints != NULL && constraints->has_generated_stored)
		ExecComputeStoredGenerated(table->result, table->executor, slot, CMD_INSERT);
	foreach(cell, table->other_indexes)
	{
		UniqueIndex *index = lfirst(cell);
		ItemPointerData other = lock_in_index(table, index, slot);

		if (!ItemPointerIsValid(&other) ||
			(ItemPointerIsValid(&tid) && ItemPointerEquals(&tid, &other)))
			continue;

		/* It may only be that the rest of the transaction is still to come. */
		if (!index->relation->rd_index->indimmediate)
			ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
					errmsg("cannot judge a collision under deferrable key \"%s\"",
						   RelationGetRelationName(index->relation)),
					errhint("Replace it with a key that is not deferrable."));
		blockers = lappend(blockers, memcpy(palloc(sizeof(other)), &other, sizeof(other)));
	}
	return blockers;
}

static void
write_slot(LocalTable *table, ItemPointerData tid, TupleTableSlot *slot)
{
	EPQState unused = {0}; /* the row is locked */

	table->stored->tts_tid = tid;
	if (!ItemPointerIsValid(&tid))
		ExecSimpleRelationInsert(table->result, table->executor, slot);
	else if (slot != NULL)
		ExecSimpleRelationUpdate(table->result, table->executor, &unused, table->stored, slot);
	else
		ExecSimpleRelationDelete(table->result, table->executor, &unused, table->stored);
}

/* Inserts, updates or, for NULL, deletes.  Returns where the row is now. */
ItemPointerData
local_write(LocalTable *table, ItemPointerData tid, Row row)
{
	TupleTableSlot *slot = row != NULL ? decode(table, row, false) : NULL;
	bool has_triggers = table->result->ri_TrigDesc != NULL;
	MemoryContext caller;

	if (row == NULL && !ItemPointerIsValid(&tid))
		return no_row;
	table->executor->es_output_cid = GetCurrentCommandId(true);
	table->executor->es_snapshot = GetActiveSnapshot();
	if (has_triggers)
		AfterTriggerBeginQuery();
	caller = MemoryContextSwitchTo(table->executor->es_query_cxt);
	write_slot(table, tid, slot);
	MemoryContextSwitchTo(caller);
	tid = slot != NULL ? slot->tts_tid : no_row;
	if (has_triggers)
		AfterTriggerEndQuery(table->executor);
	return tid;
}

void
local_empty(LocalTable *table)
{
	TableScanDesc scan = table_beginscan(table->relation, SnapshotSelf, 0, NULL);
	TupleTableSlot *slot = table_slot_create(table->relation, NULL);

	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		CHECK_FOR_INTERRUPTS();
		if (lock_row(table, slot->tts_tid, LockTupleExclusive))
			local_write(table, slot->tts_tid, NULL);
	}
	ExecDropSingleTupleTableSlot(slot);
	table_endscan(scan);
}
