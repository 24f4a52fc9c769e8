/*
 * wait_event.c
 *	  What pg_stat_activity shows while we wait.
 */
#include "postgres.h"

#include "utils/wait_event.h"

#include "compat.h"
#include "wait_event.h"

uint32
wait_event_for(WaitReason reason)
{
	static const char *const names[] = {
		[WAIT_FOR_WORK] = "ReplicateIdle",
		[WAIT_FOR_WAL] = "ReplicateWal",
		[WAIT_FOR_SUBSCRIBER] = "ReplicateSubscriber",
		[WAIT_FOR_WORKERS] = "ReplicateWorkers",
	};
	static uint32 events[lengthof(names)];

	if (events[reason] == 0)
		events[reason] = WaitEventExtensionNew(names[reason]);
	return events[reason];
}
