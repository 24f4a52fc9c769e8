/*
 * validator.c
 *	  The worker that runs a subscription's scheduled and requested validations.
 */
#include "postgres.h"

#include "catalog/query.h"
#include "worker/process.h"

/* Each table gets a transaction of its own, so that no snapshot lasts longer than it must. */
static void
run_validator(void)
{
	char *subscription = integer_to_text(my_worker->key.subscription);

	if (!catalog_is_installed())
		return;
	catalog_query("SELECT replicate.plan_checks($1::int)", PARAMETERS(subscription));
	while (rows_boolean(catalog_query("SELECT replicate.run_next_check($1::int) AS found",
									  PARAMETERS(subscription)),
						0, "found"))
		process_check_interrupts();
	registry_note_health();
	registry_wake(WORKER_MANAGER);
}

void
validator_main(Datum argument)
{
	process_run(argument, run_validator, NULL);
}
