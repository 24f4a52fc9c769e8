/*
 * wait.c
 *	  The parts of administrative calls that wait for the workers.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "tcop/utility.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "queue/reader.h"
#include "sync/cut.h"
#include "worker/await.h"

#define SLOT_PATIENCE_MS 10000

PG_FUNCTION_INFO_V1(replicate_await_sync);
PG_FUNCTION_INFO_V1(replicate_take_trusted_cut);

Datum
replicate_await_sync(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
		ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				errmsg("cannot wait for replication in a transaction that has written"),
				errdetail("The workers cannot see what it has done, and may be waiting for it."),
				errhint("Commit first."));
	PreventCommandDuringRecovery("wait_for_sync()");
	await_sync(PG_GETARG_INT32(0), GetXLogInsertEndRecPtr(), PG_GETARG_TIMESTAMPTZ(1));
	PG_RETURN_VOID();
}

/*
 * Returns the queue's head and a cut of the tables as they are now, or NULL if it is not certain
 * that all their later changes will be captured.  The second argument says if capture may still be
 * starting, and is worth waiting for.
 */
Datum
replicate_take_trusted_cut(PG_FUNCTION_ARGS)
{
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), SLOT_PATIENCE_MS);
	Report report = {0};
	QueueRow head;
	Cut cut;

	api_require_internal_call();
	if (!queue_read_head(&head) && PG_GETARG_BOOL(1) &&
		!TransactionIdIsValid(GetTopTransactionIdIfAny()))
		await_capture(InvalidXLogRecPtr + 1, deadline);
	if (!queue_read_head(&head))
		PG_RETURN_NULL();
	cut_await_writers(api_oid_list(PG_GETARG_ARRAYTYPE_P(0)));
	UnregisterSnapshot(cut_take(&cut));
	report_add_unless_zero(&report, head.last.lsn);
	report_add_unless_zero(&report, cut.lsn);
	report_add_text(&report, cut_snapshot_to_text(&cut));
	PG_RETURN_DATUM(report_to_datum(&report, fcinfo));
}
