/*
 * owner.h
 *	  Runs statements on the subscriber with no more than an owner's rights.
 */
#ifndef REPLICATE_OWNER_H
#define REPLICATE_OWNER_H

#include "apply/destination.h"

extern void owner_run(Destination *destination, const char *owner, const char *needs,
					  const char *sql, const void *tag);
extern void owner_run_on(Destination *destination, const Target *target, const char *sql,
						 const void *tag);
extern void owner_execute(Destination *destination, Statement *statement, Arguments arguments,
						  int64 expected_rows, const void *tag);
extern RemoteRows *owner_query(Destination *destination, const Target *target, const char *sql);
extern void owner_start_query(Destination *destination, const Target *target, const char *sql);
extern RemoteRows *owner_end_query(Destination *destination, const Target *target);
extern bool owner_finds_empty(Destination *destination, const Target *target);
extern RemoteRows *owner_query_statement(Destination *destination, Statement *statement,
										 Arguments arguments);
extern char *owner_materialize(Destination *destination, const Target *target, const char *sql,
							   const char *column_types);

#endif
