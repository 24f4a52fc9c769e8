/*
 * silence.h
 *	  Tells a server that takes long to answer from a link that is lost.
 */
#ifndef REPLICATE_SILENCE_H
#define REPLICATE_SILENCE_H

#include "remote/connection.h"

/* One wait, which ends as soon as a byte can be sent or received. */
typedef struct Silence
{
	Remote *remote;
	TimestampTz since; /* the last sign of life */
	TimestampTz look_at;
	bool is_lost;
	uint32 activity;	   /* a hash of what the session was last seen to do */
	MemoryContext context; /* of the observer; NULL until the first look */
	Remote *observer;
} Silence;

extern Silence silence_begin(Remote *remote);
extern void silence_look(Silence *silence);
extern void silence_end(Silence *silence);

#endif
