/*
 * api.h
 *	  What the SQL-callable functions share.
 */
#ifndef REPLICATE_API_H
#define REPLICATE_API_H

#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/pg_list.h"
#include "utils/array.h"
#include "utils/builtins.h"

#define PG_GETARG_STRING(n) text_to_cstring(PG_GETARG_TEXT_PP(n))

/* The values of a result row, in the order of the function's OUT parameters. */
typedef struct Report
{
	int count;
	Datum values[16];
	bool nulls[16];
} Report;

extern List *api_oid_list(ArrayType *array);
extern void report_add(Report *report, Datum value, bool is_known);
extern void report_add_integer(Report *report, int64 value);
extern void report_add_text(Report *report, const char *text);
extern void report_add_unless_zero(Report *report, uint64 value);
extern void report_put(Report *report, FunctionCallInfo fcinfo);
extern Datum report_to_datum(Report *report, FunctionCallInfo fcinfo);

/* Guards what only our SECURITY DEFINER functions may call, also after GRANT ON ALL FUNCTIONS. */
static inline void
api_require_internal_call(void)
{
	if (!superuser())
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied for an internal function of replicate"),
				errhint("Use the functions that the manual describes."));
}

#endif
