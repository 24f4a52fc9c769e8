/*
 * commit.c
 *	  Begins and commits an applier's transactions on the subscriber.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/backup.h"
#include "apply/commit.h"
#include "apply/exchange.h"
#include "apply/position.h"
#include "apply/repair.h"
#include "apply/share.h"
#include "apply/sources.h"
#include "apply/streams.h"

bool
commit_is_pending(const Applier *applier)
{
	return !XLogRecPtrIsInvalid(applier->committing.lsn);
}

void
commit_begin(Applier *applier, const Position *end)
{
	Destination *destination = applier->destination;

	destination_begin(destination);
	position_move(destination,
				  commit_is_pending(applier) ? &applier->committing : &destination->position, end);
}

void
commit_note_unchecked(Applier *applier, const Change *changes, int count)
{
	MemoryContext caller = MemoryContextSwitchTo(applier->destination->context);

	for (int i = 0; i < count; i++)
		if (changes[i].target->deferrable_keys != NIL && changes[i].new_row != NULL)
			applier->unchecked = list_append_unique_ptr(applier->unchecked, changes[i].target);
	MemoryContextSwitchTo(caller);
}

/* Deferrable keys hold again at the end of a transaction. */
void
commit_check_keys(Applier *applier, const Position *transaction)
{
	Destination *destination = applier->destination;

	for (int repairs = 0; applier->unchecked != NIL; repairs++)
	{
		RemoteFailure *failure =
			command_try_all(destination, fold_table_checks(applier->unchecked));

		if (failure == NULL)
			break;
		if (repairs == MOST_REPAIRS)
			remote_raise(failure, "remove duplicates under a deferrable key");
		repair_duplicates(destination, transaction, failure);
	}
	list_free(applier->unchecked);
	applier->unchecked = NIL;
}

/* A repair may have borrowed values that are newer than the transaction. */
static void
await_backup_of_loans(const Destination *destination)
{
	ListCell *cell;

	foreach(cell, destination->lent_routes)
		backup_await(destination->subscription, ((Route *) lfirst(cell))->loan_until);
}

void
commit_end_division(Applier *applier)
{
	MemoryContextDelete(applier->division->context);
	applier->division = NULL;
}

static void
commit_shares(Applier *applier, const Position *end)
{
	Destination *destination = applier->destination;

	if (applier->division != NULL)
	{
		destination_finish_or_raise(destination);
		sources_follow(destination);
		streams_commit(destination, applier->division, end->lsn);
		commit_end_division(applier);
	}
	else if (!XLogRecPtrIsInvalid(destination->shares_end) && end->lsn >= destination->shares_end)
	{
		share_forget_all(destination);
		destination->shares_end = InvalidXLogRecPtr;
	}
}

void
commit_send(Applier *applier, const Position *end)
{
	commit_check_keys(applier, end);
	exchange_finish(applier->destination);
	await_backup_of_loans(applier->destination);
	commit_shares(applier, end);
	destination_send_commit(applier->destination);
	applier->committing = *end;
}

/*
 * Reads the answer to a commit, if one is due.  What was sent after it must have been dispatched.
 */
void
commit_confirm(Applier *applier)
{
	Destination *destination = applier->destination;
	RemoteFailure *failure;

	if (!commit_is_pending(applier))
		return;
	failure = pipeline_await_first(destination->remote, &destination->commit);
	if (failure != NULL)
		remote_raise(failure, "commit");
	destination->position = applier->committing;
	applier->committing = (Position){0};
}

void
commit_await_all(Applier *applier)
{
	pipeline_dispatch(applier->destination->remote);
	commit_confirm(applier);
	pipeline_finish_or_raise(applier->destination->remote, NULL);
}

void
commit_now(Applier *applier, const Position *end)
{
	commit_send(applier, end);
	commit_await_all(applier);
}
