/*
 * farewell.c
 *	  The worker that removes a dropped subscription's position from its subscriber.
 *
 * Dropping must work when the subscriber is gone for good, and what stays behind is harmless, so
 * this is tried once.
 */
#include "postgres.h"

#include "apply/conflict.h"
#include "apply/exchange.h"
#include "apply/position.h"
#include "worker/process.h"

static void
run_farewell(void)
{
	Remote *remote;
	Rows *rows;

	if (!catalog_is_installed())
		return;
	rows = catalog_query("SELECT * FROM replicate.dropped_subscriptions WHERE id = $1::int",
						 PARAMETERS(integer_to_text(my_worker->key.subscription)));
	if (rows->count == 0)
		return;
	remote = remote_connect(rows_text(rows, 0, "dsn"), rows_boolean(rows, 0, "needs_password"));

	/* Where another publisher has taken over, the conflict records are that one's. */
	if (!position_tables_exist(remote) ||
		position_is_taken_over(remote, rows_text(rows, 0, "token")))
		return;
	conflict_fetch_all(remote, rows_text(rows, 0, "token"), rows_text(rows, 0, "name"));
	exchange_dismiss(remote, rows_text(rows, 0, "token"));
	position_forget(remote, rows_text(rows, 0, "token"));
	position_forget(remote, rows_text(rows, 0, "loader_token"));
}

static void
finish(ErrorData *error)
{
	if (catalog_is_installed())
		catalog_query("DELETE FROM replicate.dropped_subscriptions WHERE id = $1::int",
					  PARAMETERS(integer_to_text(my_worker->key.subscription)));
	registry_wake(WORKER_MANAGER);
}

static void
run_and_finish(void)
{
	run_farewell();
	finish(NULL);
}

const Job farewell_job = {run_and_finish, finish};

void
farewell_main(Datum argument)
{
	process_run(argument, farewell_job.work, farewell_job.on_error);
}
