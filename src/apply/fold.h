/*
 * fold.h
 *	  Turns a run of changes into a few set-based commands.
 */
#ifndef REPLICATE_FOLD_H
#define REPLICATE_FOLD_H

#include "apply/command.h"

/* What a node that takes writes must know of a change besides its rows */
typedef struct ChangeVersion
{
	int64 stamp;
	int32 node; /* of a verdict */
	bool is_verdict;
} ChangeVersion;

typedef struct Change
{
	Target *target;
	Row old_row; /* may be NULL in an update that keeps the key */
	Row new_row;
	Operation operation;
	bool is_whole;				  /* new_row has no absent value */
	bool bypasses_routine;		  /* it is a repair, not the publisher's change */
	const ChangeVersion *version; /* if the target is exchanged */
} Change;

extern List *fold_changes(const Change *changes, int count);
extern List *fold_duplicate_checks(const List *commands);
extern List *fold_table_checks(const List *targets);

/* The row that holds the key by which the subscriber knows the changed row. */
static inline Row
change_key_row(const Change *change)
{
	return change->old_row != NULL ? change->old_row : change->new_row;
}

#endif
