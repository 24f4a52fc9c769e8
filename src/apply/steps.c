/*
 * steps.c
 *	  Runs the statements that sql/script and sql/ddl write.
 *
 * A step has a statement, the object that it is about, the role that must run it with the schemas
 * that this needs, and a guard.  It is needed if its guard holds before any step has run.
 */
#include "postgres.h"

#include "apply/owner.h"
#include "apply/steps.h"

#define GUARDS_PER_QUERY 200

/* Returns a verdict for each step.  Column guard_number counts the distinct guards from zero. */
bool *
steps_evaluate_guards(Remote *remote, const Rows *steps)
{
	char **guards = palloc0((steps->count + 1) * sizeof(char *));
	bool *is_needed = palloc(steps->count * sizeof(bool));
	StringInfo verdicts = makeStringInfo();
	StringInfo list = makeStringInfo();

	for (int row = 0; row < steps->count; row++)
		guards[rows_integer(steps, row, "guard_number")] = rows_text(steps, row, "guard");
	while (guards[verdicts->len] != NULL)
	{
		int count = 0;
		const char *answer;

		resetStringInfo(list);
		for (; count < GUARDS_PER_QUERY && guards[verdicts->len + count] != NULL; count++)
			append_item(list, ", ", psprintf("(%s) IS TRUE", guards[verdicts->len + count]));
		answer = remote_string(
			pipeline_query(
				remote, psprintf("SELECT array_to_string(ARRAY[%s], '') AS verdicts", list->data),
				(Arguments){0}),
			0, "verdicts");
		if (strlen(answer) != count)
			remote_report_nonsense();
		appendStringInfoString(verdicts, answer);
	}
	for (int row = 0; row < steps->count; row++)
		is_needed[row] = verdicts->data[rows_integer(steps, row, "guard_number")] == 't';
	return is_needed;
}

/* Needs a transaction block. */
void
steps_send(Destination *destination, const Rows *steps, int row)
{
	destination_use_planner(destination, PLANNER_ORDINARY);
	owner_run(destination, rows_text(steps, row, "role"), rows_text(steps, row, "schemas"),
			  rows_text(steps, row, "statement"), rows_text(steps, row, "object"));
}

/* Waits for the steps that were sent.  An error says "could not", the verb and the object. */
void
steps_finish(Destination *destination, const char *verb)
{
	RemoteFailure *failure = pipeline_finish(destination->remote);

	if (failure != NULL)
		remote_raise(failure,
					 failure->tag ? psprintf("%s %s", verb, (const char *) failure->tag) : NULL);
}
