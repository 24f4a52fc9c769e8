/*
 * audit.h
 *	  Lets a session compare and mend a subscriber beside its agent.
 */
#ifndef REPLICATE_AUDIT_H
#define REPLICATE_AUDIT_H

#include "apply/applier.h"
#include "sync/mend.h"

typedef struct AuditRequest
{
	int32 subscription;
	const char *operation; /* for the progress view */
	List *relids;
	const char *condition; /* or NULL */
	const char *search_path;
	bool writes; /* on the subscriber */
	bool writes_here;
	bool delivers; /* in place of the agent, which has stopped */
} AuditRequest;

typedef struct Audit
{
	AuditRequest request;
	Subscription *subscription;
	Destination *reader;
	Destination *writer;
	Applier *applier;
	bool is_unaligned; /* no position says what the subscriber should hold, so it is compared with
						  the present */
	List *mended;	   /* tables */
} Audit;

typedef void (*AuditVisitor)(Audit *audit, Comparison *comparison, void *argument);

extern void audit_run(AuditRequest request, AuditVisitor visit, void *argument);
extern void audit_refresh(int32 subscription);
extern Cut audit_hold_delivery(void *argument, Oid relid);

extern void audit_serve_check(Bytes *tables, StringInfo reply);

#endif
