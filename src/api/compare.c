/*
 * compare.c
 *	  What validate(), diff(), resync() and apply_skipped() do for one subscription.
 *
 * The first four arguments of each are the subscription, the tables, the condition and the caller's
 * search path.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "funcapi.h"
#include "utils/array.h"
#include "utils/pg_lsn.h"
#include "utils/rel.h"

#include "api/api.h"
#include "sync/retrieve.h"
#include "sync/skipped.h"
#include "worker/audit.h"

PG_FUNCTION_INFO_V1(replicate_check_tables);
PG_FUNCTION_INFO_V1(replicate_compare_tables);
PG_FUNCTION_INFO_V1(replicate_list_differences);
PG_FUNCTION_INFO_V1(replicate_mend_tables);
PG_FUNCTION_INFO_V1(replicate_mend_skipped);
PG_FUNCTION_INFO_V1(replicate_retrieve_tables);

static AuditRequest
begin_call(FunctionCallInfo fcinfo, const char *operation)
{
	AuditRequest request = {PG_GETARG_INT32(0), operation};

	api_require_internal_call();
	InitMaterializedSRF(fcinfo, 0);
	request.relids = api_oid_list(PG_GETARG_ARRAYTYPE_P(1));
	request.condition = PG_ARGISNULL(2) ? NULL : PG_GETARG_STRING(2);
	request.search_path = PG_ARGISNULL(3) ? "" : PG_GETARG_STRING(3);
	return request;
}

Datum
replicate_check_tables(PG_FUNCTION_ARGS)
{
	audit_run(begin_call(fcinfo, "validation"), NULL, NULL);
	return (Datum) 0;
}

/* counts is by MismatchKind, or NULL. */
static void
put_counts(FunctionCallInfo fcinfo, const Comparison *comparison, const int64 *counts)
{
	Report report = {0};

	report_add(&report, ObjectIdGetDatum(comparison->digest.target->shape->relid), true);
	report_add_integer(&report, comparison->rows[SIDE_PUBLISHER]);
	report_add_integer(&report, comparison->rows[SIDE_SUBSCRIBER]);
	for (int kind = 0; kind < MISMATCH_KINDS; kind++)
		report_add(&report, Int64GetDatum(counts ? counts[kind] : 0), counts != NULL);
	report_put(&report, fcinfo);
}

static void
compare_table(Audit *audit, Comparison *comparison, void *argument)
{
	FunctionCallInfo fcinfo = argument;
	bool only_counts = PG_GETARG_BOOL(4);
	int64 counts[MISMATCH_KINDS] = {0};

	if (only_counts)
		compare_counts(comparison);
	else
	{
		compare_digests(comparison);
		mismatch_count_all(comparison, counts);
	}
	put_counts(fcinfo, comparison, only_counts ? NULL : counts);
}

Datum
replicate_compare_tables(PG_FUNCTION_ARGS)
{
	audit_run(begin_call(fcinfo, "validation"), compare_table, fcinfo);
	return (Datum) 0;
}

static void
put_mismatches(const Comparison *comparison, const List *mismatches, void *fcinfo)
{
	ListCell *cell;

	foreach(cell, mismatches)
	{
		Conflict conflict = mismatch_describe(comparison, lfirst(cell));
		Report report = {0};

		report_add_text(&report, conflict.key);
		report_add_text(&report, conflict.kind);
		report_add_text(&report, conflict.remote_row);
		report_add_text(&report, conflict.local_row);
		report_put(&report, fcinfo);
	}
}

static void
list_table(Audit *audit, Comparison *comparison, void *fcinfo)
{
	compare_digests(comparison);
	mismatch_visit_all(comparison, put_mismatches, fcinfo);
}

Datum
replicate_list_differences(PG_FUNCTION_ARGS)
{
	audit_run(begin_call(fcinfo, "validation"), list_table, fcinfo);
	return (Datum) 0;
}

static void
mend_one_table(Audit *audit, Comparison *comparison, void *argument)
{
	FunctionCallInfo fcinfo = argument;
	Mend mend = {comparison, audit->writer, PG_GETARG_INT32(4), audit_hold_delivery, audit};
	const Route *route = destination_route(audit->writer, comparison->digest.target->shape->relid);

	compare_digests(comparison);
	mend_table(&mend);

	/* What the delivery of a stopped subscription's backlog has repaired */
	mend.counts[MISMATCH_MISSING] += route->rows_restored;
	mend.counts[MISMATCH_DIFFERENT] += route->rows_replaced;
	mend.counts[MISMATCH_EXTRA] += route->rows_removed;
	put_counts(fcinfo, comparison, mend.counts);
}

Datum
replicate_mend_tables(PG_FUNCTION_ARGS)
{
	AuditRequest request = begin_call(fcinfo, "resync");

	request.writes = true;
	request.delivers = PG_GETARG_BOOL(5);
	audit_run(request, mend_one_table, fcinfo);
	return (Datum) 0;
}

typedef struct SkippedCall
{
	FunctionCallInfo fcinfo;
	MemoryContext context;
	List *left_over; /* tables that could not be mended by the transaction's keys */
} SkippedCall;

static void
mend_skipped_table(Audit *audit, Comparison *comparison, void *argument)
{
	SkippedCall *call = argument;
	FunctionCallInfo fcinfo = call->fcinfo;
	Mend mend = {comparison, audit->writer, PG_GETARG_INT32(4), audit_hold_delivery, audit};
	XLogRecPtr lsn = PG_GETARG_LSN(5);

	if (audit->reader->position.lsn < lsn)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("delivery has not got past transaction %X/%X yet", LSN_FORMAT_ARGS(lsn)),
			errhint(
				"The subscription may be paused or delayed; replicate.status says what it waits for."));
	compare_end_reading(audit->reader);
	if (!skipped_mend_keys(&mend, lsn))
	{
		MemoryContext caller = MemoryContextSwitchTo(call->context);

		call->left_over = lappend_oid(call->left_over, comparison->digest.target->shape->relid);
		MemoryContextSwitchTo(caller);
	}
	put_counts(fcinfo, comparison, mend.counts);
}

/* A table may be reported twice. */
Datum
replicate_mend_skipped(PG_FUNCTION_ARGS)
{
	AuditRequest request = begin_call(fcinfo, "resync");
	SkippedCall call = {fcinfo, CurrentMemoryContext};

	request.writes = true;
	audit_run(request, mend_skipped_table, &call);
	request.relids = call.left_over;
	if (request.relids != NIL)
		audit_run(request, mend_one_table, fcinfo);
	return (Datum) 0;
}

static void
retrieve_one_table(Audit *audit, Comparison *comparison, void *argument)
{
	FunctionCallInfo fcinfo = argument;
	bool wanted[] = {[MISMATCH_EXTRA] = true,
					 [MISMATCH_DIFFERENT] = PG_GETARG_BOOL(4),
					 [MISMATCH_MISSING] = PG_GETARG_BOOL(5)};
	int64 counts[MISMATCH_KINDS] = {0};

	compare_digests(comparison);
	retrieve_table(comparison, wanted, counts);
	put_counts(fcinfo, comparison, counts);
}

Datum
replicate_retrieve_tables(PG_FUNCTION_ARGS)
{
	AuditRequest request = begin_call(fcinfo, "resync");

	request.writes_here = true;
	audit_run(request, retrieve_one_table, fcinfo);
	return (Datum) 0;
}
