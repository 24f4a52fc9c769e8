/*
 * schema.h
 *	  Creating on the subscriber what the published tables need.
 */
#ifndef REPLICATE_SCHEMA_H
#define REPLICATE_SCHEMA_H

#include "apply/destination.h"

typedef enum SchemaPhase
{
	SCHEMA_DEFINE, /* before the rows */
	SCHEMA_INDEX,  /* after them */
	SCHEMA_FINISH, /* once all tables are at one position */
	SCHEMA_UNDO	   /* in place of the last two, if the load is given up */
} SchemaPhase;

extern Rows *schema_script(const Subscription *subscription, int server_version);
extern void schema_plan(Destination *destination, const Rows *script);
extern void schema_forget_undo(Destination *destination);
extern char *schema_baseline(Destination *destination);
extern void schema_forget_old_baseline(Destination *destination);
extern bool schema_has_steps(Destination *destination);
extern void schema_run(Destination *destination, SchemaPhase phase);

#endif
