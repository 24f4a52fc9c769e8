/*
 * locks.c
 *	  The locks on the publisher that a cut needs.
 *
 * Nothing here waits while it holds a lock, or a user's statement could die in a deadlock.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/inval.h"

#include "capture/ddl.h"
#include "publisher/link.h"
#include "sync/locks.h"

typedef enum LockAction
{
	AWAIT_WRITERS,
	FIND_WRITERS,
	TRY_LOCKING,
	AWAIT_TABLE,
	UNLOCK,
	HOLD_OFF_DDL,
	ALLOW_DDL
} LockAction;

static LOCKTAG *
tag_of(Oid relid)
{
	LOCKTAG *tag = palloc(sizeof(LOCKTAG));

	SET_LOCKTAG_RELATION(*tag, MyDatabaseId, relid);
	return tag;
}

/* Each action takes tables, and returns one that is busy or InvalidOid. */
static Oid
await_writers(const List *relids)
{
	List *tags = NIL;
	ListCell *cell;

	foreach(cell, relids)
		tags = lappend(tags, tag_of(lfirst_oid(cell)));
	WaitForLockersMultiple(tags, ShareLock, false);
	return InvalidOid;
}

static Oid
find_writers(const List *relids)
{
	ListCell *cell;

	foreach(cell, relids)
	{
		int writers;

		GetLockConflicts(tag_of(lfirst_oid(cell)), ShareLock, &writers);
		if (writers > 0)
			return lfirst_oid(cell);
	}
	return InvalidOid;
}

/* Takes all the locks or none. */
static Oid
try_locking(const List *relids)
{
	for (int locked = 0; locked < list_length(relids); locked++)
	{
		Oid relid = list_nth_oid(relids, locked);

		if (ConditionalLockRelationOid(relid, AccessShareLock))
			continue;
		while (locked > 0)
			UnlockRelationOid(list_nth_oid(relids, --locked), AccessShareLock);
		return relid;
	}
	return InvalidOid;
}

static Oid
unlock(const List *relids)
{
	ListCell *cell;

	foreach(cell, relids)
		UnlockRelationOid(lfirst_oid(cell), AccessShareLock);
	return InvalidOid;
}

static Oid
await_table(const List *relids)
{
	LockRelationOid(linitial_oid(relids), AccessShareLock);
	return unlock(relids);
}

/* It does not queue up, since new DDL would then wait for the old. */
static Oid
hold_off_ddl(const List *relids)
{
	LOCKTAG gate = ddl_gate();

	while (LockAcquire(&gate, ShareLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		WaitForLockers(gate, ShareLock, false);
	AcceptInvalidationMessages();
	return InvalidOid;
}

static Oid
allow_ddl(const List *relids)
{
	LOCKTAG gate = ddl_gate();

	LockRelease(&gate, ShareLock, false);
	return InvalidOid;
}

void
locks_serve(Bytes *request, StringInfo reply)
{
	static Oid (*const actions[])(const List *) = {
		[AWAIT_WRITERS] = await_writers,
		[FIND_WRITERS] = find_writers,
		[TRY_LOCKING] = try_locking,
		[AWAIT_TABLE] = await_table,
		[UNLOCK] = unlock,
		[HOLD_OFF_DDL] = hold_off_ddl,
		[ALLOW_DDL] = allow_ddl,
	};
	LockAction action = bytes_take8(request);
	List *relids = NIL;

	if (action >= lengthof(actions))
		bytes_report_damage();
	while (request->size > 0)
		relids = lappend_oid(relids, bytes_take32(request));
	bytes_put32(reply, actions[action](relids));
}

static Oid
perform(LockAction action, const List *relids)
{
	StringInfo request = makeStringInfo();
	ListCell *cell;
	Bytes reply;

	bytes_put8(request, action);
	foreach(cell, relids)
		bytes_put32(request, lfirst_oid(cell));
	publisher_join_transaction();
	reply = publisher_call(SERVICE(locks_serve), request);
	return bytes_take32(&reply);
}

/* What a transaction wrote before its table was published is in no queue, so a cut must see it. */
void
locks_await_writers(const List *relids)
{
	perform(AWAIT_WRITERS, relids);
}

bool
locks_find_writers(const List *relids)
{
	return OidIsValid(perform(FIND_WRITERS, relids));
}

void
locks_take(const List *relids)
{
	Oid busy;

	while (OidIsValid(busy = perform(TRY_LOCKING, relids)))
		perform(AWAIT_TABLE, list_make1_oid(busy));
}

/* Only in the subtransaction that has taken them. */
void
locks_release(const List *relids)
{
	perform(UNLOCK, relids);
}

/*
 * Reading a table's definition locks its ancestors, and a TRUNCATE of one holds that while it waits
 * for the table.  They are not kept for longer, as that would hold up new partitions.
 */
static List *
ancestors_of(const List *relids)
{
	Rows *rows = publisher_query("SELECT DISTINCT ancestor FROM pg_inherits,"
								 " replicate.ancestors(inhparent) WHERE inhrelid = ANY ($1::oid[])",
								 PARAMETERS(oids_to_text(relids)));
	List *ancestors = NIL;

	for (int row = 0; row < rows->count; row++)
		ancestors = lappend_oid(ancestors, (Oid) rows_integer(rows, row, "ancestor"));
	return ancestors;
}

/* Like locks_take(), for reading the tables' definitions. */
void
locks_take_with_ancestors(const List *relids)
{
	locks_take(list_concat(ancestors_of(relids), relids));
}

/*
 * Waits until no transaction has DDL to commit, and keeps it so until locks_thaw_schema(), which
 * takes the result.  Reads the articles anew and locks their tables.
 */
List *
locks_freeze_schema(Subscription *subscription)
{
	for (;;)
	{
		List *tables;
		List *ancestors;
		Oid busy;

		perform(HOLD_OFF_DDL, NIL);
		subscription_take_articles(
			subscription,
			publisher_query(
				"SELECT * FROM replicate.articles_under($1::replicate.terms) ORDER BY id",
				PARAMETERS(subscription->terms)));
		tables = articles_tables(subscription->articles);
		ancestors = ancestors_of(tables);
		busy = perform(TRY_LOCKING, list_concat(tables, ancestors));
		if (!OidIsValid(busy))
			return ancestors;
		perform(ALLOW_DDL, NIL);
		perform(AWAIT_TABLE, list_make1_oid(busy));
	}
}

/* The articles' tables stay locked. */
void
locks_thaw_schema(const List *ancestors)
{
	locks_release(ancestors);
	perform(ALLOW_DDL, NIL);
}
