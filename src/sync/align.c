/*
 * align.c
 *	  Brings a subscriber's columns and enum labels into line with the publisher's.
 *
 * This is for subscribers that have not had the DDL.  sql/alignment.sql writes the steps.
 */
#include "postgres.h"

#include "apply/steps.h"
#include "publisher/link.h"
#include "sync/align.h"

static Rows *
read_steps(const Subscription *subscription, const char *phase)
{
	return publisher_query(
		"SELECT *, dense_rank() OVER (ORDER BY guard COLLATE \"C\") - 1 AS guard_number"
		" FROM replicate.alignment_steps($1::replicate.terms) WHERE phase = $2 ORDER BY ordinal",
		PARAMETERS(subscription->terms, phase));
}

/* The schema must be frozen. */
Alignment
align_read(const Subscription *subscription)
{
	return (Alignment){read_steps(subscription, "types"), read_steps(subscription, "tables")};
}

/* Runs one part of an alignment. */
void
align_run(Destination *destination, const Rows *steps)
{
	bool *is_needed = steps_evaluate_guards(destination->remote, steps);

	for (int row = 0; row < steps->count; row++)
	{
		if (!is_needed[row])
			continue;
		destination_begin(destination);
		steps_send(destination, steps, row);
		steps_finish(destination, "alter");
		destination_commit(destination);
	}
	destination_forget_all_targets(destination);
}
