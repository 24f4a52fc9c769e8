/*
 * meter.h
 *	  What delivery is doing, for other sessions to see.
 */
#ifndef REPLICATE_METER_H
#define REPLICATE_METER_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"
#include "storage/spin.h"

typedef struct MeterSample
{
	TimestampTz at;
	int64 commands;
} MeterSample;

typedef struct MeterReading
{
	XLogRecPtr delivering_until; /* the last transaction of those being applied */
	int64 stream;			/* if that is one that goes in parts; its LSN may not be known then */
	int64 commands_done;	/* of that one */
	int64 commands;			/* since the agent started */
	MeterSample samples[2]; /* the older first */
	char waiting_for[256];
} MeterReading;

/* Lives in shared memory. */
typedef struct Meter
{
	slock_t mutex;
	MeterReading reading;
} Meter;

extern void meter_attach(Meter *meter);
extern void meter_clear(Meter *meter);
extern void meter_begin(XLogRecPtr until, int64 stream);
extern void meter_count(int64 commands);
extern void meter_set_wait(const char *reason);
extern MeterReading meter_read(Meter *meter);
extern double meter_rate(const MeterReading *reading);

#endif
