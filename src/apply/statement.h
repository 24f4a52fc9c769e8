/*
 * statement.h
 *	  The SQL that applies many rows to one table.
 */
#ifndef REPLICATE_STATEMENT_H
#define REPLICATE_STATEMENT_H

#include "nodes/bitmapset.h"

#include "apply/target.h"
#include "remote/pipeline.h"

/* Statements of the first five kinds run in this order. */
typedef enum StatementKind
{
	STATEMENT_DELETE,
	STATEMENT_UPDATE,
	STATEMENT_FIND, /* counts the rows */
	STATEMENT_INSERT,
	STATEMENT_COPY,
	STATEMENT_ROUTINE,		  /* calls the apply routine for one row */
	STATEMENT_FETCH,		  /* returns and locks the rows */
	STATEMENT_PROBE,		  /* returns a "t" or an "f" for each key */
	STATEMENT_REPLACE,		  /* an update by delete and insert */
	STATEMENT_FIND_DUPLICATES /* under a deferrable key */
} StatementKind;

/* The planner settings that a statement needs, whatever the subscriber's statistics say. */
typedef enum Planner
{
	PLANNER_UNKNOWN,
	PLANNER_ORDINARY,
	PLANNER_PROBING,
	PLANNER_MERGING,
	PLANNER_HASHING
} Planner;

typedef struct StatementForm
{
	StatementKind kind;
	Bitmapset *absent;	 /* columns that the new rows lack */
	Operation operation; /* of a routine */
	bool changes_key;
	bool only_reads; /* a fetch that does not lock */
	bool is_scoped;	 /* a fetch that leaves out other partitions' rows in a shared table */
	bool is_small;	 /* for rows without a unique key: few enough to look for one by one */
	bool is_single;	 /* it takes the values of one row, and no arrays */
	bool is_merged;	 /* with one index scan over all the keys */
	const DeferrableKey *key;
} StatementForm;

/* An array with one column of the rows as they are found, or as they become. */
typedef struct Parameter
{
	int column;
	bool is_origin;
} Parameter;

typedef struct Statement
{
	StatementForm form;
	Target *target;
	Planner planner;
	int nparameters;
	Parameter *parameters;
	Prepared prepared;
	Prepared handover; /* passes its arguments to the table's owner */

	/* For the fold that is running */
	uint64 fold_serial;
	struct Command *command;
} Statement;

extern Statement *statement_for(Target *target, StatementForm form);
extern List *statement_parameters(const Statement *statement);
extern Statement *statement_find_blockers(Target *target, Bitmapset *absent, const char *values,
										  const char *condition);

#endif
