/*
 * foresight.c
 *	  Asks the subscriber about many tables in one round trip.
 *
 * A batch ends at each table that is new to the session, so the others of its frame are resolved
 * along with it.  That is only a guess.  What fails is left for its turn, when all that comes
 *before it has been delivered and the error can name its transaction.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/admit.h"
#include "apply/foresight.h"
#include "queue/reader.h"

/* Each holds four results until all have come. */
#define MOST_TABLES 500

typedef struct Guess
{
	Destination *destination;
	Route *route;
	Bytes shape;
	MemoryContext context;
	Target *target;
	Description description;
} Guess;

/* After DDL the tables would be others, so a frame with records yields none. */
static List *
list_guesses(Destination *destination, const Frame *frame)
{
	List *guesses = NIL;

	for (int i = 0; i < frame->nshapes; i++)
	{
		Target *target = NULL;
		Route *route = admit_shape(destination, frame->shapes[i], &target);
		Guess *guess;

		if (shape_is_record(shape_decode_relid(frame->shapes[i])))
			return NIL;
		if (route == NULL || target != NULL || list_length(guesses) == MOST_TABLES)
			continue;
		guess = palloc(sizeof(Guess));
		*guess = (Guess){destination, route, frame->shapes[i]};
		guesses = lappend(guesses, guess);
	}
	return guesses;
}

/* Runs a step in the target's memory context, and says whether it has succeeded. */
static bool
attempt(void (*step)(void *), Guess *guess)
{
	MemoryContext caller = MemoryContextSwitchTo(guess->context);
	bool began = catalog_begin();
	volatile bool succeeded = true;

	PG_TRY();
	{
		catalog_in_subtransaction(step, guess, true);
	}
	PG_CATCH();
	{
		if (geterrcode() == ERRCODE_QUERY_CANCELED)
			PG_RE_THROW();
		FlushErrorState();
		succeeded = false;
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	catalog_end(began);
	return succeeded;
}

static void
create_target(void *argument)
{
	Guess *guess = argument;

	guess->target =
		target_create(guess->destination->subscription, guess->route->article, guess->shape);
}

static void
complete_target(void *argument)
{
	Guess *guess = argument;

	target_complete(guess->destination->remote, guess->target, &guess->description);
}

/* Returns false if a query has failed, which leaves an open transaction as it was. */
static bool
describe(Remote *remote, const List *guesses)
{
	bool in_transaction = remote_in_transaction(remote);
	bool succeeded;
	ListCell *cell;

	if (in_transaction)
		pipeline_run(remote, "SAVEPOINT foresight", NO_PARAMETERS, NULL);
	foreach(cell, guesses)
		target_ask(remote, ((Guess *) lfirst(cell))->target,
				   &((Guess *) lfirst(cell))->description);
	if (in_transaction)
		pipeline_run(remote, "RELEASE foresight", NO_PARAMETERS, NULL);
	succeeded = pipeline_finish(remote) == NULL;
	if (!succeeded && in_transaction)
		remote_run(remote, "ROLLBACK TO foresight; RELEASE foresight");
	return succeeded;
}

/* Apply routines take further queries, which must not fail here. */
static void
resolve(Destination *destination, List *guesses)
{
	ListCell *cell;

	foreach(cell, guesses)
	{
		Guess *guess = lfirst(cell);

		guess->context =
			AllocSetContextCreate(CurrentMemoryContext, "target", ALLOCSET_SMALL_SIZES);
		if (!attempt(create_target, guess) || article_has_routines(&guess->target->options))
			guesses = foreach_delete_current(guesses, cell);
	}
	if (!describe(destination->remote, guesses))
		return;
	foreach(cell, guesses)
	{
		Guess *guess = lfirst(cell);

		if (destination_known_target(guess->route, guess->shape) != NULL ||
			!attempt(complete_target, guess))
			continue;
		MemoryContextSetParent(guess->context, destination->context);
		destination_add_target(guess->route, guess->target);
	}
}

/* Takes the frame with the transaction after an LSN.  Needs an empty pipeline, and leaves one. */
void
foresight_resolve(Destination *destination, XLogRecPtr after)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "foresight", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Frame frame;
	List *guesses = queue_read_after(after, &frame) ? list_guesses(destination, &frame) : NIL;

	if (list_length(guesses) > 1)
		resolve(destination, guesses);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}
