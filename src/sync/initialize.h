/*
 * initialize.h
 *	  Brings the subscriber the tables that it does not have yet.
 */
#ifndef REPLICATE_INITIALIZE_H
#define REPLICATE_INITIALIZE_H

#include "apply/destination.h"

/* What a load needs from the worker that runs it. */
typedef struct LoadDuties
{
	const char *agent_token;
	void (*await_queued)(Destination *destination, XLogRecPtr lsn);

	/* These two are NULL for the agent, which loads all articles at first and none later. */
	List *(*choose)(Destination *destination,
					const List *articles);						   /* those that the agent lacks */
	bool (*await_agent)(Destination *destination, XLogRecPtr lsn); /* until it has the DDL so far */
} LoadDuties;

typedef enum LoadOutcome
{
	LOAD_DONE,
	LOAD_RETRY,	  /* nothing has happened yet */
	LOAD_GIVEN_UP /* DDL has overtaken an interrupted load, whose tables the loader must bring anew
				   */
} LoadOutcome;

extern List *initialize_unplanned_articles(const Destination *destination, const List *articles);
extern Target *initialize_target(Destination *destination, Oid relid);
extern int64 initialize_estimate_rows(const List *relids);
extern void initialize_check(Destination *destination, const List *articles);
extern bool initialize_is_needed(Destination *destination, const LoadDuties *duties);
extern LoadOutcome initialize_load(Destination *destination, const LoadDuties *duties);
extern XLogRecPtr initialize_last_cut(const Destination *destination);
extern void initialize_finish(Destination *destination);

#endif
