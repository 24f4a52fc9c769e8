/*
 * link.c
 *	  Access to the current publisher, which is this database or one that it distributes for.
 *
 * A remote publisher is reached over one connection for each process.  Once locks or a snapshot are
 * taken there, its transaction follows ours, savepoints included, until ours ends.  An abort must
 * not wait, so it only closes the connection.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/memutils.h"

#include "catalog/publisher.h"
#include "publisher/link.h"
#include "publisher/session.h"
#include "wait_event.h"

/* Longer than the queue writer's back-off */
#define RESTART_PATIENCE_MS 10000
#define RESTART_POLL_MS 50

typedef struct Link
{
	int32 publisher;
	MemoryContext context;
	char *dsn; /* these three are set while it is open */
	char *origin;
	char *run;
	Remote *remote;	 /* NULL while it is closed */
	int depth;		 /* the nesting level of its transaction, or zero */
	int valid_depth; /* the levels beyond have been rolled back here, and are yet to be there */
	Service ahead;	 /* whose reply to publisher_call_ahead() is outstanding */
} Link;

static List *links = NIL;

static void
close_link(Link *link)
{
	MemoryContextReset(link->context);
	link->remote = NULL;
}

static void
skip_answer(Link *link)
{
	if (link->ahead != NULL)
		remote_receive_rows(link->remote);
	link->ahead = NULL;
}

/* Level 1 is the transaction, and each further level a savepoint. */
static void
follow_levels(Link *link, int level)
{
	StringInfo sql = makeStringInfo();

	if (link->remote == NULL)
		ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("lost the connection to the publisher in a transaction"),
				errhint("Try again."));
	if (link->valid_depth < link->depth)
		appendStringInfo(sql, "ROLLBACK TO level_%1$d; RELEASE level_%1$d;", link->valid_depth + 1);
	if (link->valid_depth > level)
		appendStringInfo(sql, "RELEASE level_%d;", level + 1);
	for (int next = link->valid_depth + 1; next <= level; next++)
		appendStringInfo(sql, next == 1 ? "BEGIN;" : "SAVEPOINT level_%d;", next);

	link->depth = link->valid_depth = level;
	if (sql->len > 0)
		remote_run(link->remote, sql->data);
}

static void
on_transaction_event(XactEvent event, void *argument)
{
	ListCell *cell;

	foreach(cell, links)
	{
		Link *link = lfirst(cell);

		if (event == XACT_EVENT_PRE_PREPARE && link->depth > 0)
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot prepare a transaction that has worked on a remote publisher"),
					errhint("Commit it in one phase."));
		if (event == XACT_EVENT_PRE_COMMIT && link->depth > 0)
		{
			follow_levels(link, 1);
			remote_run(link->remote, "COMMIT");
			link->depth = link->valid_depth = 0;
		}
		else if (event == XACT_EVENT_ABORT && link->depth > 0)
		{
			close_link(link);
			link->depth = link->valid_depth = 0;
			link->ahead = NULL;
		}
	}
}

static void
on_subtransaction_event(SubXactEvent event, SubTransactionId own, SubTransactionId parent,
						void *argument)
{
	int level = GetCurrentTransactionNestLevel();
	ListCell *cell;

	foreach(cell, links)
	{
		Link *link = lfirst(cell);

		if (event == SUBXACT_EVENT_PRE_COMMIT_SUB && link->valid_depth >= level)
			follow_levels(link, level - 1);
		else if (event == SUBXACT_EVENT_ABORT_SUB && link->valid_depth >= level)
		{
			link->valid_depth = level - 1;
			if (link->remote != NULL && !remote_is_ready(link->remote))
				close_link(link);
			link->ahead = NULL;
		}
	}
}

/*
 * What a restored publisher says must not meet the queue of its former self.  No restore gets by
 * without a restart, after which the queue writer looks into that.
 */
static void
await_known_run(const char *run)
{
	TimestampTz start = GetCurrentTimestamp();

	while (!publisher_knows_run(run))
	{
		if (TimestampDifferenceExceeds(start, GetCurrentTimestamp(), RESTART_PATIENCE_MS))
			ereport(ERROR, errcode(ERRCODE_CANNOT_CONNECT_NOW),
					errmsg("the publisher has been restarted, and capture has not resumed since"),
					errhint("See replicate.capture_status."));
		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, RESTART_POLL_MS,
						 wait_event_for(WAIT_FOR_WORKERS));
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
}

/* The publisher has yet to commit its release, and would refuse to be claimed. */
static void
require_not_just_dropped(const Publisher *publisher)
{
	ListCell *cell;

	foreach(cell, links)
	{
		const Link *other = lfirst(cell);

		if (other->depth > 0 && other->remote != NULL &&
			strcmp(other->origin, publisher->origin) == 0)
			ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
					errmsg("cannot add a publisher in the transaction that has dropped it"),
					errhint("Commit first."));
	}
}

static void
open_link(Link *link, const Publisher *publisher)
{
	MemoryContext caller;
	Remote *remote;

	close_link(link);
	require_not_just_dropped(publisher);
	caller = MemoryContextSwitchTo(link->context);
	link->dsn = pstrdup(publisher->dsn);
	link->origin = pstrdup(publisher->origin);
	remote = session_open(publisher->dsn, publisher->origin, &link->run);
	MemoryContextSwitchTo(caller);

	await_known_run(link->run);
	link->remote = remote;
	link->ahead = NULL;
}

static Link *
find_link(void)
{
	MemoryContext caller;
	ListCell *cell;
	Link *link;

	foreach(cell, links)
		if (((Link *) lfirst(cell))->publisher == current_publisher)
			return lfirst(cell);

	if (links == NIL)
	{
		RegisterXactCallback(on_transaction_event, NULL);
		RegisterSubXactCallback(on_subtransaction_event, NULL);
	}
	caller = MemoryContextSwitchTo(TopMemoryContext);
	link = palloc0(sizeof(Link));
	link->publisher = current_publisher;
	link->context = AllocSetContextCreate(TopMemoryContext, "link", ALLOCSET_SMALL_SIZES);
	links = lappend(links, link);
	MemoryContextSwitchTo(caller);
	return link;
}

/* Returns the link, ready for a statement.  The server that it leads to may have been replaced. */
static Link *
use_link(void)
{
	Link *link = find_link();

	if (link->depth > 0)
	{
		if (link->remote != NULL && !publisher_knows_run(link->run))
			close_link(link);
		if (link->remote != NULL)
			skip_answer(link);
		follow_levels(link, GetCurrentTransactionNestLevel());
	}
	else
	{
		Publisher publisher = publisher_load();

		if (link->remote == NULL || !remote_is_ready(link->remote) ||
			strcmp(link->dsn, publisher.dsn) != 0 || !publisher_knows_run(link->run))
			open_link(link, &publisher);
	}
	return link;
}

/* From here on, what is done on the publisher is part of our transaction. */
void
publisher_join_transaction(void)
{
	Assert(IsTransactionState());
	if (publisher_is_remote() && find_link()->depth == 0)
		follow_levels(use_link(), GetCurrentTransactionNestLevel());
}

/* Has anything been done on a remote publisher that commits with our transaction? */
bool
publisher_has_joined(void)
{
	return publisher_is_remote() && find_link()->depth > 0;
}

/* Like catalog_query().  Each parameter needs a cast, unless its type follows from its place. */
Rows *
publisher_query(const char *sql, int nparameters, const char *const *parameters)
{
	if (!publisher_is_remote())
		return catalog_query(sql, nparameters, parameters);
	return remote_as_rows(remote_query(use_link()->remote, sql, nparameters, parameters));
}

/* Pass SERVICE(function) for the first two arguments. */
Bytes
publisher_call(const char *name, Service service, const StringInfoData *request)
{
	Link *link;

	if (!publisher_is_remote())
	{
		bool began = catalog_begin();
		StringInfo reply = makeStringInfo();
		Bytes rest = bytes_of(request);

		service(&rest, reply);
		catalog_end(began);
		return bytes_of(reply);
	}

	link = find_link();
	if (link->ahead != service)
		session_send(use_link()->remote, name, bytes_of(request));
	link->ahead = NULL;
	return session_receive(link->remote);
}

/*
 * Lets a remote publisher begin a call early, in a joined transaction.  Any other drops the reply.
 */
void
publisher_call_ahead(const char *name, Service service, const StringInfoData *request)
{
	if (!publisher_is_remote())
		return;
	session_send(use_link()->remote, name, bytes_of(request));
	find_link()->ahead = service;
}
