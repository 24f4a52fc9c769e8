/*
 * server.c
 *	  SQL's access to this server and its workers.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/htup_details.h"
#include "access/xlog.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "postmaster/postmaster.h"
#include "utils/inval.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "api/api.h"
#include "catalog/query.h"
#include "worker/hooks.h"

PG_FUNCTION_INFO_V1(replicate_is_preloaded);
PG_FUNCTION_INFO_V1(replicate_caller);
PG_FUNCTION_INFO_V1(replicate_server_identity);
PG_FUNCTION_INFO_V1(replicate_restart_capture);
PG_FUNCTION_INFO_V1(replicate_restart_agent);
PG_FUNCTION_INFO_V1(replicate_announce_ddl);
PG_FUNCTION_INFO_V1(replicate_announce_article);

Datum
replicate_is_preloaded(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(registry != NULL);
}

/*
 * The role outside any SECURITY DEFINER function.  Where an owner's code runs for somebody else, as
 * in autovacuum and in our workers, that is not the role that has asked.
 */
Datum
replicate_caller(PG_FUNCTION_ARGS)
{
	if (InSecurityRestrictedOperation())
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("cannot administer replication within a security-restricted operation"),
				errhint("Make the call directly, not from a filter, an index expression or a "
						"materialized view."));
	PG_RETURN_OID(GetOuterUserId());
}

/* Differs between a database and any copy of it that runs at the same time. */
Datum
replicate_server_identity(PG_FUNCTION_ARGS)
{
	char host[256] = {0};

	if (gethostname(host, sizeof(host) - 1) != 0)
		ereport(ERROR, errcode(ERRCODE_SYSTEM_ERROR), errmsg("could not get the host name: %m"));
	PG_RETURN_TEXT_P(cstring_to_text(psprintf(
		"system " UINT64_FORMAT ", timeline %u, database %u, host %s, port %d, directory %s",
		GetSystemIdentifier(), RecoveryInProgress() ? 0 : GetWALInsertionTimeLine(), MyDatabaseId,
		host, PostPortNumber, DataDir)));
}

Datum
replicate_restart_capture(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	hooks_restart_at_commit(WORKER_CAPTURE, PG_GETARG_INT32(0));
	PG_RETURN_VOID();
}

/* An id that no subscription has only makes the manager look. */
Datum
replicate_restart_agent(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	hooks_restart_at_commit(WORKER_AGENT, PG_GETARG_INT32(0));
	PG_RETURN_VOID();
}

/* The argument says if agents must look at the tables' names again. */
Datum
replicate_announce_ddl(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	if (PG_GETARG_BOOL(0))
		CacheInvalidateRelcacheByRelid(catalog_relid("publication_tables"));
	hooks_wake_workers_at_commit();
	PG_RETURN_VOID();
}

/* A row trigger.  The invalidations reach the agents at commit, and the plugin through WAL. */
Datum
replicate_announce_article(PG_FUNCTION_ARGS)
{
	TriggerData *trigger = (TriggerData *) fcinfo->context;
	TupleDesc descriptor;
	Datum relid;
	bool is_null;
	bool is_streamed;

	api_require_internal_call();
	if (!CALLED_AS_TRIGGER(fcinfo))
		elog(ERROR, "announce_article() must be called as a trigger");
	descriptor = RelationGetDescr(trigger->tg_relation);
	relid =
		heap_getattr(trigger->tg_trigtuple, SPI_fnumber(descriptor, "relid"), descriptor, &is_null);
	if (SearchSysCacheExists1(RELOID, relid))
		CacheInvalidateRelcacheByRelid(DatumGetObjectId(relid));

	/* Agents learn from the stream what DDL creates and drops. */
	is_streamed =
		strcmp(SPI_getvalue(trigger->tg_trigtuple, descriptor, SPI_fnumber(descriptor, "init")),
			   "stream") == 0;
	if (TRIGGER_FIRED_BY_UPDATE(trigger->tg_event) ||
		(TRIGGER_FIRED_BY_INSERT(trigger->tg_event) && !is_streamed))
	{
		CacheInvalidateRelcache(trigger->tg_relation);
		hooks_wake_workers_at_commit();
	}
	return PointerGetDatum(NULL);
}
