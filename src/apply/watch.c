/*
 * watch.c
 *	  Finds out why the subscriber takes long to answer.
 *
 * The session that waits cannot be asked, so a second one is opened for as long as the wait lasts.
 * The holder's query is left out, since those who read the status may not see rows.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/meter.h"
#include "apply/watch.h"

static const char describe_wait[] =
	"SELECT coalesce((SELECT format('a lock%s on the subscriber, held by %s',"
	"  (SELECT ' on ' || relation::regclass FROM pg_locks WHERE pid = $1"
	"   AND (NOT granted OR locktype = 'tuple') AND relation IS NOT NULL LIMIT 1),"
	"  CASE holder WHEN 0 THEN 'a prepared transaction' ELSE format('process %s (%s)', holder,"
	"   concat_ws(', ', 'user ' || usename, nullif(application_name, ''), state)) END)"
	"  FROM unnest(pg_blocking_pids($1)) holder LEFT JOIN pg_stat_activity ON pid = holder"
	"  ORDER BY wait_event_type = 'Lock' NULLS FIRST LIMIT 1),"
	" (SELECT '' FROM pg_stat_activity WHERE pid = $1 AND wait_event_type IS DISTINCT FROM 'Client'),"
	" 'the network') AS reason";

static MemoryContext context = NULL;
static Remote *observer = NULL;

static void
ask(const Destination *destination)
{
	const Subscription *subscription = destination->subscription;

	if (observer == NULL)
	{
		meter_set_wait("the network, or a subscriber that does not answer");
		observer = remote_connect(subscription->dsn, subscription->needs_password);
	}
	MemoryContextDeleteChildren(context);
	MemoryContextSwitchTo(AllocSetContextCreate(context, "answer", ALLOCSET_SMALL_SIZES));
	meter_set_wait(
		remote_text(remote_query(observer, describe_wait,
								 PARAMETERS(integer_to_text(remote_pid(destination->remote)))),
					0, "reason"));
}

static void
close_observer(void)
{
	MemoryContextReset(context);
	observer = NULL;
}

/* A subscriber that has no room for the observer must not fail the delivery. */
static void
on_slow_wait(void *destination, bool is_waiting)
{
	MemoryContext caller = MemoryContextSwitchTo(context);

	if (!is_waiting)
	{
		close_observer();
		meter_set_wait("");
	}
	else
	{
		PG_TRY();
		{
			ask(destination);
		}
		PG_CATCH();
		{
			if (geterrcode() == ERRCODE_QUERY_CANCELED)
				PG_RE_THROW();
			FlushErrorState();
			close_observer();
		}
		PG_END_TRY();
	}
	MemoryContextSwitchTo(caller);
}

/* One destination of a process can be watched. */
void
watch_destination(Destination *destination)
{
	context = AllocSetContextCreate(destination->context, "observer", ALLOCSET_SMALL_SIZES);
	remote_watch(destination->remote, on_slow_wait, destination);
}
