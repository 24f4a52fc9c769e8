/*
 * meter.c
 *	  What delivery is doing, for other sessions to see.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/timestamp.h"

#include "apply/meter.h"
#include "task.h"

/* The rate is taken over one to two of these. */
#define SAMPLE_INTERVAL_MS 5000

static Meter *shared = NULL;
static MeterReading current;
static TimestampTz counted_at = 0;

static void
store(Meter *meter, const MeterReading *reading)
{
	SpinLockAcquire(&meter->mutex);
	meter->reading = *reading;
	SpinLockRelease(&meter->mutex);
}

static void
publish(void)
{
	if (shared != NULL)
		store(shared, &current);
}

void
meter_clear(Meter *meter)
{
	store(meter, &(MeterReading){0});
}

/* Names the place where this worker reports, and clears it. */
void
meter_attach(Meter *meter)
{
	TASK_LOCAL(shared);
	TASK_LOCAL(current);
	TASK_LOCAL(counted_at);
	shared = meter;
	current = (MeterReading){0};
	publish();
}

/* A transaction on the subscriber begins. */
void
meter_begin(XLogRecPtr until, int64 stream)
{
	TimestampTz now = GetCurrentTimestamp();

	/* Time without work says nothing of how fast a backlog goes. */
	if (TimestampDifferenceExceeds(counted_at, now, SAMPLE_INTERVAL_MS))
		current.samples[0] = current.samples[1] = (MeterSample){now, current.commands};
	current.delivering_until = until;
	current.stream = stream;
	current.commands_done = 0;
	publish();
}

/* The subscriber has applied these, though perhaps not committed them. */
void
meter_count(int64 commands)
{
	counted_at = GetCurrentTimestamp();
	current.commands += commands;
	current.commands_done += current.stream != 0 ? commands : 0;
	if (TimestampDifferenceExceeds(current.samples[1].at, counted_at, SAMPLE_INTERVAL_MS))
	{
		current.samples[0] = current.samples[1];
		current.samples[1] = (MeterSample){counted_at, current.commands};
	}
	publish();
}

/* An empty reason ends the wait. */
void
meter_set_wait(const char *reason)
{
	if (strcmp(current.waiting_for, reason) == 0)
		return;
	strlcpy(current.waiting_for, reason,
			pg_mbcliplen(reason, (int) strlen(reason), sizeof(current.waiting_for) - 1) + 1);
	publish();
}

MeterReading
meter_read(Meter *meter)
{
	MeterReading copy;

	SpinLockAcquire(&meter->mutex);
	copy = meter->reading;
	SpinLockRelease(&meter->mutex);
	return copy;
}

/* Commands a second, lately. */
double
meter_rate(const MeterReading *reading)
{
	TimestampTz now = GetCurrentTimestamp();

	if (TimestampDifferenceExceeds(reading->samples[1].at, now, 2 * SAMPLE_INTERVAL_MS))
		return 0;
	return (double) (reading->commands - reading->samples[0].commands) * USECS_PER_SEC /
		   (double) Max(now - reading->samples[0].at, 1);
}
