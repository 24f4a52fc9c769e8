/*
 * immediate.h
 *	  Commits a site's transaction together with the publisher.
 */
#ifndef REPLICATE_IMMEDIATE_H
#define REPLICATE_IMMEDIATE_H

#include "commands/trigger.h"

#include "conflict/version.h"
#include "remote/connection.h"

extern void immediate_note_event(const TriggerData *data, int32 node);
extern bool immediate_has_rows(void);
extern bool immediate_prepare(Versions *versions, int64 stamp);
extern void immediate_end(bool has_committed);

#endif
