/*
 * pool.c
 *	  The process that runs several agents of one database, each as a task.
 *
 * The launcher hands it registry entries.  To the registry a task's end is the same as a process's
 * exit, so an agent that fails or is restarted leaves the others running.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "utils/memutils.h"

#include "task.h"
#include "worker/process.h"

typedef struct Member
{
	Worker *worker;
	Task *task;
} Member;

static List *members = NIL;

static void
run_job(void)
{
	const Job *job = my_worker->key.kind == WORKER_AGENT ? &agent_job : &farewell_job;

	process_guard(job->work, job->on_error);
}

/* Recording an error can fail too. */
static void
run_member(void *worker)
{
	registry_assume(worker);
	process_guard(run_job, NULL);
}

static void
admit_newcomers(void)
{
	Worker *worker;

	while ((worker = registry_take_newcomer()) != NULL)
	{
		Member *member = palloc(sizeof(Member));

		*member = (Member){worker, task_create(run_member, worker, &worker->has_news)};
		members = lappend(members, member);
	}
}

/* Whoever waits for the member to be gone must find its connection closed. */
static void
release(Member *member)
{
	ProcessNeed need = task_need(member->task);

	task_wind_up(member->task);
	task_free(member->task);
	registry_release(member->worker, need);
	pfree(member);
}

static void
release_leavers(void)
{
	ListCell *cell;

	foreach(cell, members)
	{
		Member *member = lfirst(cell);

		if (!task_is_finished(member->task) && !member->worker->must_exit)
			continue;
		members = foreach_delete_current(members, cell);
		release(member);
	}
}

static void
wind_up_members(int code, Datum argument)
{
	ListCell *cell;

	AbortOutOfAnyTransaction();
	foreach(cell, members)
		task_wind_up(((Member *) lfirst(cell))->task);
}

static void
report_activity(void)
{
	static int reported = -1;
	char activity[64];

	if (reported == list_length(members))
		return;
	reported = list_length(members);
	snprintf(activity, sizeof(activity), "subscriptions sharing this process: %d", reported);
	pgstat_report_activity(STATE_RUNNING, activity);
}

static void
run_pool(void)
{
	before_shmem_exit(wind_up_members, (Datum) 0);
	registry_note_health();
	for (;;)
	{
		process_check_interrupts();
		if (my_worker->has_news && registry_take_news(false))
			admit_newcomers();
		release_leavers();
		report_activity();
		task_run_all(&my_worker->has_news);
	}
}

void
pool_main(Datum argument)
{
	process_run(argument, run_pool, NULL);
}
