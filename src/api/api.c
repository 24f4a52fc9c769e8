/*
 * api.c
 *	  What the SQL-callable functions share.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "funcapi.h"
#include "utils/tuplestore.h"

#include "api/api.h"

List *
api_oid_list(ArrayType *array)
{
	ArrayIterator iterator = array_create_iterator(array, 0, NULL);
	List *oids = NIL;
	Datum value;
	bool is_null;

	while (array_iterate(iterator, &value, &is_null))
		if (!is_null)
			oids = lappend_oid(oids, DatumGetObjectId(value));
	return oids;
}

void
report_add(Report *report, Datum value, bool is_known)
{
	report->values[report->count] = value;
	report->nulls[report->count++] = !is_known;
}

void
report_add_integer(Report *report, int64 value)
{
	report_add(report, Int64GetDatum(value), true);
}

/* An empty string is reported as NULL too. */
void
report_add_text(Report *report, const char *text)
{
	bool is_known = text != NULL && text[0] != '\0';

	report_add(report, is_known ? CStringGetTextDatum(text) : (Datum) 0, is_known);
}

/* For LSNs and times, where zero means unknown. */
void
report_add_unless_zero(Report *report, uint64 value)
{
	report_add(report, UInt64GetDatum(value), value != 0);
}

/* Adds the row to the result of a materialized set-returning function. */
void
report_put(Report *report, FunctionCallInfo fcinfo)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	tuplestore_putvalues(result->setResult, result->setDesc, report->values, report->nulls);
}

Datum
report_to_datum(Report *report, FunctionCallInfo fcinfo)
{
	TupleDesc descriptor;

	if (get_call_result_type(fcinfo, NULL, &descriptor) != TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	return HeapTupleGetDatum(heap_form_tuple(descriptor, report->values, report->nulls));
}
