/*
 * forward.c
 *	  How a subscriber's sessions reach the distributor and their pull agent.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "apply/position.h"
#include "catalog/role.h"
#include "pull/uplink.h"
#include "remote/duplex.h"
#include "remote/rendezvous.h"
#include "remote/silence.h"
#include "wait_event.h"
#include "worker/hooks.h"

#define RECHECK_MS 20
#define DEADLOCK_CHECK_MS 1000

PG_FUNCTION_INFO_V1(replicate_is_connected);
PG_FUNCTION_INFO_V1(replicate_require_connected);
PG_FUNCTION_INFO_V1(replicate_link_is_up);
PG_FUNCTION_INFO_V1(replicate_call_distributor);
PG_FUNCTION_INFO_V1(replicate_hold_link);
PG_FUNCTION_INFO_V1(replicate_release_link);
PG_FUNCTION_INFO_V1(replicate_restart_pull_agent);
PG_FUNCTION_INFO_V1(replicate_send_at_commit);
PG_FUNCTION_INFO_V1(replicate_subscriber_tables_script);

static const char serve_call[] = "CALL replicate.serve_pull($1, NULL)";

static bool has_requests = false;

Datum
replicate_is_connected(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(rendezvous_is_lasting(PG_GETARG_STRING(0)));
}

Datum
replicate_require_connected(PG_FUNCTION_ARGS)
{
	(void) rendezvous_resolve(PG_GETARG_STRING(0));
	PG_RETURN_VOID();
}

Datum
replicate_link_is_up(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(uplink_has_flag(PG_GETARG_INT32(0), UPLINK_IS_UP));
}

/* No agent can see a subscription that is being created, so its session brings an uplink. */
static void
await_answer(Remote *remote, const Dial *dial, Uplink *uplink)
{
	Silence silence = silence_begin(remote);

	while (!duplex_has_answer(remote))
	{
		CHECK_FOR_INTERRUPTS();
		if (GetCurrentTimestamp() >= silence.look_at)
			silence_look(&silence);
		else if (uplink != NULL ? uplink_take_turn(uplink, false, duplex_socket(remote)) != NULL
								: !remote_idle(remote, DEADLOCK_CHECK_MS))
			catalog_query("SELECT replicate.require_no_deadlock($1)", PARAMETERS(dial->name));
	}
	silence_end(&silence);
}

/* Takes the fields of a Dial, a request, and whether that brings a link and needs one. */
Datum
replicate_call_distributor(PG_FUNCTION_ARGS)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "call", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Dial dial = {PG_GETARG_STRING(0), PG_GETARG_STRING(1), PG_GETARG_STRING(2), PG_GETARG_BOOL(3),
				 PG_GETARG_STRING(4)};
	Uplink *uplink;
	Remote *remote;
	char *answer;
	Datum result;

	api_require_internal_call();
	uplink = PG_GETARG_BOOL(6) ? uplink_open(dial, false) : NULL;
	remote = uplink_connect(&dial);
	remote_relay_notices(remote);
	duplex_start_query(remote, serve_call, PG_GETARG_STRING(5));
	if (PG_GETARG_BOOL(7))
		await_answer(remote, &dial, uplink);
	answer = remote_text(remote_receive_rows(remote), 0, "answer");

	MemoryContextSwitchTo(caller);
	result = CStringGetTextDatum(answer != NULL ? answer : "{}");
	MemoryContextDelete(context);
	return result;
}

/* Has the agent recorded the time of an error, or of its last report, since the start? */
static bool
has_recorded(int32 subscription, const char *column, TimestampTz start)
{
	const char *sql = psprintf(
		"SELECT FROM replicate.pull_state WHERE id = $1::int AND %s >= $2::timestamptz", column);

	return catalog_query(sql, PARAMETERS(integer_to_text(subscription), timestamptz_to_str(start)))
			   ->count > 0;
}

static void
pause_briefly(void)
{
	ConditionVariableTimedSleep(&registry->changed, RECHECK_MS, wait_event_for(WAIT_FOR_WORKERS));
}

/*
 * Keeps the agent from hanging up, and says if the link is up by the deadline and the first error.
 */
Datum
replicate_hold_link(PG_FUNCTION_ARGS)
{
	int32 subscription = PG_GETARG_INT32(0);
	TimestampTz start = GetCurrentTimestamp();

	api_require_internal_call();
	registry_require();
	uplink_raise_flag(subscription, UPLINK_IS_NEEDED);
	if (!uplink_has_flag(subscription, UPLINK_IS_DIALING) &&
		!uplink_has_flag(subscription, UPLINK_IS_UP))
		registry_restart((WorkerKey){MyDatabaseId, WORKER_PULL_AGENT, subscription});
	while (!uplink_has_flag(subscription, UPLINK_IS_UP) &&
		   GetCurrentTimestamp() < PG_GETARG_TIMESTAMPTZ(1) &&
		   !has_recorded(subscription, "error_at", start))
		pause_briefly();
	ConditionVariableCancelSleep();
	PG_RETURN_BOOL(uplink_has_flag(subscription, UPLINK_IS_UP));
}

/* First waits for a fresh report, so that the status here shows what the call has done. */
Datum
replicate_release_link(PG_FUNCTION_ARGS)
{
	int32 subscription = PG_GETARG_INT32(0);
	TimestampTz start = GetCurrentTimestamp();

	api_require_internal_call();
	uplink_raise_flag(subscription, UPLINK_REPORT_IS_WANTED);
	registry_wake(WORKER_PULL_AGENT);
	while (uplink_has_flag(subscription, UPLINK_IS_UP) &&
		   !TimestampDifferenceExceeds(start, GetCurrentTimestamp(), link_timeout_ms) &&
		   !has_recorded(subscription, "asked_at", start))
		pause_briefly();
	ConditionVariableCancelSleep();
	uplink_lower_flag(subscription, UPLINK_REPORT_IS_WANTED);
	uplink_lower_flag(subscription, UPLINK_IS_NEEDED);
	PG_RETURN_VOID();
}

Datum
replicate_restart_pull_agent(PG_FUNCTION_ARGS)
{
	api_require_internal_call();
	hooks_restart_at_commit(WORKER_PULL_AGENT, PG_GETARG_INT32(0));
	PG_RETURN_VOID();
}

/* Unlike a deferred trigger, this cannot be made to run early. */
static void
on_transaction_event(XactEvent event, void *argument)
{
	bool sends = has_requests && event == XACT_EVENT_PRE_COMMIT;

	has_requests = false;
	if (sends)
	{
		SavedRole saved = role_assume(BOOTSTRAP_SUPERUSERID);

		catalog_query("SELECT replicate.send_pull_requests()", NO_PARAMETERS);
		role_restore(saved);
	}
}

Datum
replicate_send_at_commit(PG_FUNCTION_ARGS)
{
	static bool is_registered = false;

	api_require_internal_call();
	if (!is_registered)
		RegisterXactCallback(on_transaction_event, NULL);
	is_registered = has_requests = true;

	/* This also keeps the transaction from being prepared. */
	hooks_restart_at_commit(WORKER_PULL_AGENT, 0);
	PG_RETURN_VOID();
}

Datum
replicate_subscriber_tables_script(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(cstring_to_text(position_tables_script()));
}
