/*
 * wait.c
 *	  The waiting part of wait_for_sync().
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "worker/await.h"

PG_FUNCTION_INFO_V1(replicate_await_sync);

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
