/*
 * stamp.h
 *	  Gives versions to the rows that this node's users write.
 */
#ifndef REPLICATE_STAMP_H
#define REPLICATE_STAMP_H

#include "commands/trigger.h"

/* The node whose changes this session applies, or zero */
extern int receiving_from;

extern void stamp_install(void);
extern void stamp_note_event(const TriggerData *event, FmgrInfo *function);
extern void stamp_note_ddl(void);
extern int64 stamp_await_earlier(void);

#endif
