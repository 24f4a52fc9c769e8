/*
 * snapshot.c
 *	  SQL's access to the refreshes of snapshot publications.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "worker/audit.h"
#include "worker/await.h"

PG_FUNCTION_INFO_V1(replicate_refresh_now);
PG_FUNCTION_INFO_V1(replicate_await_refresh);

Datum
replicate_refresh_now(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	PreventCommandIfReadOnly("synchronize()");
	audit_refresh(PG_GETARG_INT32(0));
	PG_RETURN_VOID();
}

Datum
replicate_await_refresh(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	await_refresh(PG_GETARG_INT32(0), GetCurrentTimestamp(), PG_GETARG_TIMESTAMPTZ(1));
	PG_RETURN_VOID();
}
