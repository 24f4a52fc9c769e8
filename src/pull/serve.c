/*
 * serve.c
 *	  Runs a pull subscriber's requests on the distributor.
 *
 * Any role may call our two procedures.  The functions behind them decide what it may have, and
 * then act with a superuser's rights, as the agents do.  Each commits before the client hears
 * anything, so that no client can sit on their locks.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "tcop/tcopprot.h"

#include "api/api.h"
#include "catalog/query.h"
#include "catalog/role.h"
#include "format/value.h"
#include "pull/serve.h"
#include "worker/registry.h"

PG_FUNCTION_INFO_V1(replicate_serve_pull);

/* Nothing that the client has set may change what runs, or show it. */
static const Setting serving_settings[] = {
	{"client_min_messages", "notice"}, {"jit", "off"}, {"max_parallel_workers_per_gather", "0"},
	{"transform_null_equals", "off"},  {NULL, NULL},
};

/*
 * Returns the procedure's first argument.  What the client has begun commits with its own rights.
 */
char *
serve_begin(FunctionCallInfo fcinfo)
{
	char *request;

	if (fcinfo->context == NULL || !IsA(fcinfo->context, CallContext) ||
		((CallContext *) fcinfo->context)->atomic || IsSubTransaction() || PG_ARGISNULL(0) ||
		whereToSendOutput != DestRemote)
		ereport(ERROR, errcode(ERRCODE_INVALID_TRANSACTION_STATE),
				errmsg("this procedure is only for the agent of a pull subscription"),
				errhint("Call replicate.create_pull_subscription() on the subscriber."));
	PreventCommandDuringRecovery("a pull subscription's request");
	registry_require();

	request = PG_GETARG_STRING(0);
	SPI_connect_ext(SPI_OPT_NONATOMIC);
	SPI_commit();
	return request;
}

static char *
run_for_role(Oid role, const char *function, const char *request, const char *clients)
{
	int level = settings_push(value_settings);
	Rows *rows;

	settings_push(serving_settings);
	rows = catalog_query(psprintf("SELECT replicate.%s($1::oid, $2::jsonb%s) AS answer", function,
								  clients ? ", $3::int[]" : ""),
						 PARAMETERS(integer_to_text(role), request, clients));
	AtEOXact_GUC(false, level);
	return rows_text(rows, 0, "answer");
}

/* Calls one of the functions of sql/pull/20_serve.sql in a transaction of its own. */
char *
serve_run(const char *function, const char *request, const char *clients)
{
	Oid role = GetUserId();
	Oid chosen_role = GetCurrentRoleId();
	bool is_superuser = superuser();
	char *volatile answer = NULL;

	SetCurrentRoleId(BOOTSTRAP_SUPERUSERID, true);
	PG_TRY();
	{
		answer = run_for_role(role, function, request, clients);
	}
	PG_FINALLY();
	{
		SetUserIdAndSecContext(role, 0);
		SetCurrentRoleId(chosen_role, is_superuser);
	}
	PG_END_TRY();
	ForceSyncCommit();
	SPI_commit();
	return answer;
}

Datum
replicate_serve_pull(PG_FUNCTION_ARGS)
{
	MemoryContext caller = CurrentMemoryContext;
	char *answer = serve_run("answer_pull", serve_begin(fcinfo), NULL);
	Report report = {0};

	answer = MemoryContextStrdup(caller, answer);
	SPI_finish();
	report_add_text(&report, answer);
	PG_RETURN_DATUM(report_to_datum(&report, fcinfo));
}
