/*
 * scan.c
 *	  Lets our SQL read users' tables without planning a query on them.
 *
 * The planner simplifies a table's index expressions and statistics, which would run its owner's
 * code with our rights.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "executor/spi.h"
#include "funcapi.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "api/api.h"

PG_FUNCTION_INFO_V1(replicate_scan_table);

/* The table's columns that have the names and types of the wanted ones. */
static int *
find_columns(Relation relation, TupleDesc wanted)
{
	int *numbers = palloc(wanted->natts * sizeof(int));

	for (int i = 0; i < wanted->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(wanted, i);

		numbers[i] = SPI_fnumber(RelationGetDescr(relation), NameStr(column->attname));
		if (numbers[i] <= 0 ||
			SPI_gettypeid(RelationGetDescr(relation), numbers[i]) != column->atttypid)
			elog(ERROR, "column \"%s\" of table \"%s\" has changed", NameStr(column->attname),
				 RelationGetRelationName(relation));
	}
	return numbers;
}

static void
store_rows(Relation relation, ReturnSetInfo *result)
{
	int count = result->setDesc->natts;
	int *numbers = find_columns(relation, result->setDesc);
	Datum *values = palloc(count * sizeof(Datum));
	bool *nulls = palloc(count * sizeof(bool));
	TupleTableSlot *slot = table_slot_create(relation, NULL);
	TableScanDesc scan = table_beginscan(relation, GetActiveSnapshot(), 0, NULL);

	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		CHECK_FOR_INTERRUPTS();
		for (int i = 0; i < count; i++)
			values[i] = slot_getattr(slot, numbers[i], &nulls[i]);
		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
}

/* Returns the columns that the call's definition list names.  Only a plain table has rows. */
Datum
replicate_scan_table(PG_FUNCTION_ARGS)
{
	Relation relation;

	api_require_internal_call();
	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	relation = table_open(PG_GETARG_OID(0), AccessShareLock);
	if (relation->rd_rel->relkind == RELKIND_RELATION)
		store_rows(relation, (ReturnSetInfo *) fcinfo->resultinfo);
	table_close(relation, NoLock);
	return (Datum) 0;
}
