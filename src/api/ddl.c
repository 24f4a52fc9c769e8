/*
 * ddl.c
 *	  SQL's access to the DDL that is running, and to the stream.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/pg_lsn.h"

#include "api/api.h"
#include "capture/ddl.h"
#include "capture/fence.h"
#include "capture/inject.h"
#include "catalog/publisher.h"
#include "catalog/query.h"
#include "format/shape.h"
#include "queue/changes.h"

PG_FUNCTION_INFO_V1(replicate_describe_ddl);
PG_FUNCTION_INFO_V1(replicate_describe_grant);
PG_FUNCTION_INFO_V1(replicate_note_on_ddl);
PG_FUNCTION_INFO_V1(replicate_enter_ddl_gate);
PG_FUNCTION_INFO_V1(replicate_query_latest);
PG_FUNCTION_INFO_V1(replicate_inject_ddl);
PG_FUNCTION_INFO_V1(replicate_inject_rows);
PG_FUNCTION_INFO_V1(replicate_read_ddl);

static Datum
text_or_null(FunctionCallInfo fcinfo, const char *text)
{
	if (text == NULL)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(text));
}

Datum
replicate_describe_ddl(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	return text_or_null(fcinfo, ddl_describe());
}

Datum
replicate_describe_grant(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	return text_or_null(fcinfo, ddl_describe_grant((CollectedCommand *) PG_GETARG_POINTER(0)));
}

Datum
replicate_note_on_ddl(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	ddl_add_note(PG_GETARG_STRING(0));
	PG_RETURN_VOID();
}

Datum
replicate_enter_ddl_gate(PG_FUNCTION_ARGS)
{
	LOCKTAG gate = ddl_gate();

	api_require_internal_call();
	(void) LockAcquire(&gate, RowExclusiveLock, false, false);
	PG_RETURN_VOID();
}

/* Returns the one value of a query with one parameter, as of now under any isolation level. */
Datum
replicate_query_latest(PG_FUNCTION_ARGS)
{
	Rows *rows;

	api_require_internal_call();
	CommandCounterIncrement();
	rows = catalog_query(PG_GETARG_STRING(0), PARAMETERS(PG_GETARG_STRING(1)));
	return text_or_null(fcinfo, rows->count > 0 ? rows->values[0] : NULL);
}

Datum
replicate_inject_ddl(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	fence_check_ddl(PG_GETARG_INT32(0));
	inject_record(DDL_RELID, PG_GETARG_INT32(0), PG_GETARG_STRING(1));
	PG_RETURN_VOID();
}

Datum
replicate_inject_rows(PG_FUNCTION_ARGS)
{
	List *publications = NIL;
	ListCell *cell;

	api_require_internal_call();
	foreach(cell, api_oid_list(PG_GETARG_ARRAYTYPE_P(1)))
		publications = lappend_int(publications, (int) lfirst_oid(cell));
	inject_rows(PG_GETARG_OID(0), publications, PG_GETARG_BOOL(2));
	PG_RETURN_VOID();
}

/* Returns a publication's DDL records in a queued transaction. */
Datum
replicate_read_ddl(PG_FUNCTION_ARGS)
{
	ChangeCursor *cursor;

	api_require_internal_call();
	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	current_publisher = PG_GETARG_INT32(2);
	cursor = changes_open(PG_GETARG_LSN(1));
	while (cursor != NULL && changes_next(cursor))
	{
		Report report = {0};

		if (cursor->shape->relid != DDL_RELID ||
			shape_find_article(cursor->shape->articles, PG_GETARG_INT32(0)) == NULL)
			continue;
		report_add_text(&report, value_to_text(TEXTOID, row_value_at(cursor->change.new_row, 0)));
		report_put(&report, fcinfo);
	}
	return (Datum) 0;
}
