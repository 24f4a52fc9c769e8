/*
 * agent.c
 *	  The worker on a subscriber that keeps a pull subscription's link up.
 *
 * It applies nothing itself: the distributor's agent does, through the link.  When the distributor
 * reports that nothing is due for a while, this one hangs up and sleeps until then.  A session that
 * needs the link sooner restarts it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "pgstat.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "catalog/subscription.h"
#include "pull/uplink.h"
#include "worker/process.h"

#define LONGEST_SLEEP_MS (60 * 60 * 1000)

static bool is_dialing = false;
static bool is_up = false;

static int32
my_subscription(void)
{
	return my_worker->key.subscription;
}

static void
set_up(bool up)
{
	if (up && !is_up)
		uplink_raise_flag(my_subscription(), UPLINK_IS_UP);
	else if (is_up && !up)
		uplink_lower_flag(my_subscription(), UPLINK_IS_UP);
	is_up = up;

	/* Sessions look at the two in the opposite order. */
	if (is_dialing)
		uplink_lower_flag(my_subscription(), UPLINK_IS_DIALING);
	is_dialing = false;
}

/* Returns the milliseconds for which the distributor has nothing to do. */
static int64
store_report(const Uplink *uplink, const char *report)
{
	bool is_wanted = uplink_has_flag(my_subscription(), UPLINK_REPORT_IS_WANTED);
	Rows *rows = catalog_query(
		"SELECT replicate.note_pull_report($1::int, $2::jsonb, $3::timestamptz, $4::bool) AS rest",
		PARAMETERS(integer_to_text(my_subscription()), report, timestamptz_to_str(uplink->asked_at),
				   is_wanted ? "t" : "f"));

	registry_note_health();
	pgstat_report_stat(false);
	ConditionVariableBroadcast(&registry->changed);
	return rows_integer(rows, 0, "rest");
}

/* A session raises its flag before it looks at ours, so one of us sees the other's. */
static bool
try_hanging_up(void)
{
	if (uplink_has_flag(my_subscription(), UPLINK_IS_NEEDED))
		return false;
	set_up(false);
	set_up(uplink_has_flag(my_subscription(), UPLINK_IS_NEEDED));
	return !is_up;
}

/* Returns when the next run is due. */
static TimestampTz
keep_link_up(Dial dial)
{
	Uplink *uplink = uplink_open(dial, true);
	int64 rest_ms = 0;

	MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "turn", ALLOCSET_DEFAULT_SIZES));
	while (rest_ms <= 0 || !try_hanging_up())
	{
		bool asks_now = !uplink->awaits_report && registry_take_news(false);
		char *report;

		MemoryContextReset(CurrentMemoryContext);
		process_check_interrupts();
		report = uplink_take_turn(uplink, asks_now, PGINVALID_SOCKET);
		rest_ms = report != NULL ? store_report(uplink, report) : 0;
		if (report != NULL)
			set_up(true);
	}
	return TimestampTzPlusMilliseconds(GetCurrentTimestamp(), rest_ms);
}

static void
sleep_until(TimestampTz time)
{
	while (GetCurrentTimestamp() < time)
	{
		process_sleep(
			Min(TimestampDifferenceMilliseconds(GetCurrentTimestamp(), time), LONGEST_SLEEP_MS),
			WAIT_FOR_WORK);
		process_check_interrupts();
	}
}

/* Each connection gets a process of its own. */
static void
run_pull_agent(void)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext context = AllocSetContextCreate(caller, "link", ALLOCSET_DEFAULT_SIZES);
	TimestampTz due_at;
	Rows *rows;

	if (!catalog_is_installed())
		return;
	rows = catalog_query("SELECT * FROM replicate.begin_pulling($1::int)",
						 PARAMETERS(integer_to_text(my_subscription())));
	if (rows->count == 0)
		return;
	pgstat_report_activity(STATE_RUNNING, psprintf("subscription %s", rows_text(rows, 0, "name")));

	uplink_raise_flag(my_subscription(), UPLINK_IS_DIALING);
	is_dialing = true;
	MemoryContextSwitchTo(context);
	due_at = keep_link_up(uplink_read_dial(rows));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	sleep_until(due_at);
}

/* Whatever it is may be mended on the distributor, so we never stop trying. */
static void
record_error(ErrorData *error)
{
	bool is_awaited = uplink_has_flag(my_subscription(), UPLINK_IS_NEEDED);

	set_up(false);
	if (catalog_is_installed())
		catalog_query("SELECT replicate.note_pull_error($1::int, $2, $3, $4, $5::bool, $6::bool)",
					  PARAMETERS(integer_to_text(my_subscription()), error_summary(error),
								 error->hint, unpack_sql_state(error->sqlerrcode),
								 error_may_pass(error->sqlerrcode) ? "t" : "f",
								 is_awaited ? "t" : "f"));
}

void
pull_agent_main(Datum argument)
{
	process_run(argument, run_pull_agent, record_error);
}
