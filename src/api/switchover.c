/*
 * switchover.c
 *	  What a change of roles needs of this server.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "commands/trigger.h"
#include "fmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "catalog/publisher.h"
#include "worker/await.h"
#include "worker/errand.h"

PG_FUNCTION_INFO_V1(replicate_commit_call);
PG_FUNCTION_INFO_V1(replicate_await_queue);
PG_FUNCTION_INFO_V1(replicate_announce_fence);

/* Takes the name of one of our functions, and its argument as JSON text. */
Datum
replicate_commit_call(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	errand_run(psprintf("SELECT replicate.%s($1::jsonb)", quote_identifier(PG_GETARG_STRING(0))),
			   PG_GETARG_STRING(1));
	PG_RETURN_VOID();
}

/* Says if the queue has all that has committed by the deadline. */
Datum
replicate_await_queue(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	current_publisher = THIS_DATABASE;
	PG_RETURN_BOOL(await_capture(GetXLogInsertEndRecPtr(), PG_GETARG_TIMESTAMPTZ(0)));
}

/* A trigger, which has every session read the fences again. */
Datum
replicate_announce_fence(PG_FUNCTION_ARGS)
{
	if (!CALLED_AS_TRIGGER(fcinfo))
		elog(ERROR, "announce_fence() must be called as a trigger");
	CacheInvalidateRelcache(((TriggerData *) fcinfo->context)->tg_relation);
	return PointerGetDatum(NULL);
}
