/*
 * conflict.h
 *	  Records of conflicts, with the rows that were replaced.
 */
#ifndef REPLICATE_CONFLICT_H
#define REPLICATE_CONFLICT_H

#include "apply/destination.h"

/* The rows are JSON text, or NULL. */
typedef struct Conflict
{
	XLogRecPtr lsn;
	const char *table_name;
	const char *kind;
	const char *key;
	const char *local_row;
	const char *remote_row;
	const char *resolution;
} Conflict;

extern void conflict_record_repair(Destination *destination, const Conflict *conflict);
extern void conflict_record_here(const char *subscription, const Conflict *conflict);
extern void conflict_fetch_all(Remote *remote, const char *token, const char *subscription);

#endif
