/*
 * manager.c
 *	  The worker that looks after one database.
 *
 * It turns the configuration into the set of wanted workers, and it is the cleanup agent: it
 * expires subscriptions, trims the queue and the conflicts, and drops the slot once nothing is
 * published.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "pgstat.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "capture/slot.h"
#include "catalog/publisher.h"
#include "catalog/query.h"
#include "worker/process.h"
#include "worker/trace.h"

#define BUSY_INTERVAL_MS 1000
#define IDLE_INTERVAL_MS (10 * 60 * 1000)
#define REVIEW_PAUSE_FACTOR 9
#define LONGEST_REVIEW_PAUSE_MS 5000
#define EXIT_POLL_MS 10

static List *
load_wanted_workers(void)
{
	static const char *const kinds[] = {
		[WORKER_CAPTURE] = "capture",	[WORKER_AGENT] = "agent",
		[WORKER_LOADER] = "loader",		[WORKER_VALIDATOR] = "validator",
		[WORKER_FAREWELL] = "farewell", [WORKER_PULL_AGENT] = "pull agent"};
	Rows *rows = catalog_query("SELECT * FROM replicate.wanted_workers", NO_PARAMETERS);
	List *wanted = NIL;

	for (int i = 0; i < rows->count; i++)
	{
		const char *kind = rows_text(rows, i, "kind");
		WorkerKey *key = palloc(sizeof(WorkerKey));

		key->database = MyDatabaseId;
		key->subscription = (int32) rows_integer(rows, i, "subscription");
		key->kind = WORKER_CAPTURE;
		while (kinds[key->kind] == NULL || strcmp(kinds[key->kind], kind) != 0)
			key->kind++;
		wanted = lappend(wanted, key);
	}
	return wanted;
}

static bool
has_duty(const char *duty)
{
	return catalog_is_installed() &&
		   rows_boolean(catalog_query("TABLE replicate.duties", NO_PARAMETERS), 0, duty);
}

/* Returns false if that has to wait for capture to end. */
static bool
remove_slot(bool is_installed)
{
	bool is_capturing;

	LWLockAcquire(registry->lock, LW_SHARED);
	is_capturing = registry_find((WorkerKey){MyDatabaseId, WORKER_CAPTURE, THIS_DATABASE}) != NULL;
	LWLockRelease(registry->lock);
	if (is_capturing)
		return false;

	/* In this order, a crash in between leaves a slot that the next manager drops. */
	if (is_installed)
		catalog_query("SELECT replicate.reset_queue(0)", NO_PARAMETERS);
	slot_drop();
	return true;
}

/*
 * A table and its publication that were created side by side have not seen each other.  A review
 * reads all tables, so pauses keep a long migration from asking for one after each statement.
 * Returns the milliseconds after which one is due.
 */
static long
review_tables(bool was_woken)
{
	static bool is_owed;
	static TimestampTz not_before;
	TimestampTz start = GetCurrentTimestamp();
	long pause_ms = TimestampDifferenceMilliseconds(start, not_before);
	TimestampTz end;

	is_owed |= was_woken;
	if (!is_owed)
		return IDLE_INTERVAL_MS;
	if (pause_ms > 0)
		return pause_ms;

	catalog_query("SELECT replicate.review_tables()", NO_PARAMETERS);
	end = GetCurrentTimestamp();
	pause_ms = REVIEW_PAUSE_FACTOR * TimestampDifferenceMilliseconds(start, end);
	not_before = TimestampTzPlusMilliseconds(end, Min(pause_ms, LONGEST_REVIEW_PAUSE_MS));
	is_owed = false;
	return IDLE_INTERVAL_MS;
}

/* Returns the milliseconds after which it is due again. */
static long
clean_up(void)
{
	Rows *next;

	catalog_query("SELECT replicate.set_horizons()", NO_PARAMETERS);
	catalog_query("SELECT replicate.settle_tables()", NO_PARAMETERS);
	catalog_query("SELECT replicate.trim_logs()", NO_PARAMETERS);
	catalog_query("SELECT replicate.expire_subscriptions()", NO_PARAMETERS);
	while (catalog_query("SELECT WHERE replicate.trim_queue()", NO_PARAMETERS)->count > 0)
		CHECK_FOR_INTERRUPTS();
	next = catalog_query(
		"SELECT ceil(extract(epoch FROM replicate.retention_interval()) * 1000) AS ms",
		NO_PARAMETERS);
	return (long) Min(Max(rows_integer(next, 0, "ms"), BUSY_INTERVAL_MS), IDLE_INTERVAL_MS);
}

/* What was due by the given time has a worker, which wakes us when it is done. */
static long
until_next_check(TimestampTz since, long limit_ms)
{
	Rows *rows = catalog_query(
		"SELECT least(ceil(extract(epoch FROM min(due_at) - now()) * 1000), $2::int) AS ms"
		" FROM (TABLE replicate.due_checks UNION ALL TABLE replicate.due_deliveries) d WHERE due_at > $1::timestamptz",
		PARAMETERS(timestamptz_to_str(since), integer_to_text(limit_ms)));

	return (long) Max(rows_integer(rows, 0, "ms"), 0);
}

/* Returns the milliseconds until the next look, or -1 if there is nothing left to manage. */
static long
manage(bool was_woken)
{
	TimestampTz since = GetCurrentTimestamp();
	bool is_installed = catalog_is_installed();
	List *wanted = is_installed ? load_wanted_workers() : NIL;
	bool all_fit;
	long review_ms;
	long limit_ms;

	if (has_duty("has_publications"))
		catalog_query("SELECT replicate.note_run()", NO_PARAMETERS);
	all_fit = registry_reconcile(wanted);

	if (!has_duty("needs_slot") && !remove_slot(is_installed))
		return EXIT_POLL_MS;
	if (!has_duty("has_publications"))
		return wanted != NIL ? BUSY_INTERVAL_MS : -1;

	trace_commit_token();

	review_ms = review_tables(was_woken);
	limit_ms = clean_up();
	limit_ms = Min(limit_ms, review_ms);
	return until_next_check(since, all_fit ? limit_ms : Min(limit_ms, BUSY_INTERVAL_MS));
}

static void
run_manager(void)
{
	bool was_woken = true;

	for (;;)
	{
		long timeout_ms;

		process_check_interrupts();
		was_woken |= registry_take_news(false);
		timeout_ms = manage(was_woken);
		MemoryContextReset(CurrentMemoryContext);
		registry_note_health();
		pgstat_report_stat(false);
		if (registry_take_news(timeout_ms < 0))
			was_woken = true;
		else if (timeout_ms >= 0)
			was_woken = process_sleep(timeout_ms, WAIT_FOR_WORK) || timeout_ms == IDLE_INTERVAL_MS;
		else
			return;
	}
}

void
manager_main(Datum argument)
{
	process_run(argument, run_manager, NULL);
}
