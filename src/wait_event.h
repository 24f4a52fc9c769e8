/*
 * wait_event.h
 *	  What pg_stat_activity shows while we wait.
 */
#ifndef REPLICATE_WAIT_EVENT_H
#define REPLICATE_WAIT_EVENT_H

typedef enum WaitReason
{
	WAIT_FOR_WORK,
	WAIT_FOR_WAL,
	WAIT_FOR_SUBSCRIBER,
	WAIT_FOR_WORKERS
} WaitReason;

extern uint32 wait_event_for(WaitReason reason);

#endif
