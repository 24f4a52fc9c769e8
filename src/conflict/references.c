/*
 * references.c
 *	  Keeps uploaded changes from breaking a hub's foreign keys.
 *
 * A site has checked its keys, but against rows that the hub may have changed since.  So before the
 * commit the server's own checks run for all that was written, and a change that fails one loses:
 * a child whose parent has gone, or the removal of a parent that has got a child.  What has
 * cascaded from such a removal is taken back with it.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "utils/fmgrprotos.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "catalog/query.h"
#include "conflict/journal.h"
#include "conflict/judge.h"
#include "conflict/references.h"
#include "conflict/stamp.h"

/* Changes that are checked in one subtransaction, so long as none fails */
#define GROUP_SIZE 1000
#define MOST_ROUNDS 1000

typedef struct Written
{
	Oid relid;
	int64 stamp;
	Row before;
	Row after;
} Written;

typedef struct Check
{
	const Link *link;
	bool is_strict;
	MemoryContext context; /* of the group */
	List *group;		   /* of Written */
	int passed;
	bool has_reverted;
	HTAB *restored; /* replicate.cascading_keys() of the rows whose delete was taken back */
} Check;

static Journal *written = NULL;

static bool
has_foreign_keys(Relation relation)
{
	for (int i = 0; relation->trigdesc != NULL && i < relation->trigdesc->numtriggers; i++)
		if (RI_FKey_trigger_type(relation->trigdesc->triggers[i].tgfoid) != RI_TRIGGER_NONE)
			return true;
	return false;
}

static void
put_row(StringInfo entry, Row row)
{
	bytes_put_sized(entry, row != NULL ? row : "", row != NULL ? row_size(row) : 0);
}

static Row
take_row(Bytes *entry)
{
	Bytes row = bytes_take_sized(entry);

	return row.size > 0 ? row_copy(row.data) : NULL;
}

/* Call this before the claim's result is written. */
void
references_note(Contest *contest, Claim *claim)
{
	StringInfoData entry;

	if (!has_foreign_keys(contest->table->relation) ||
		local_is_same(contest->table, contest_current(contest, claim), claim->result))
		return;
	initStringInfo(&entry);
	bytes_put32(&entry, contest->table->shape->relid);
	bytes_put64(&entry, claim->version.stamp);
	put_row(&entry, claim->current);
	put_row(&entry, claim->result);
	journal_add(&written, bytes_of(&entry));
	pfree(entry.data);
}

static void
call_check(PGFunction function, Relation relation, Trigger *trigger, TriggerEvent event,
		   TupleTableSlot *slot)
{
	TriggerData data = {T_TriggerData, event | TRIGGER_EVENT_ROW, relation, .tg_trigger = trigger,
						.tg_trigslot = slot};

	LOCAL_FCINFO(call, 0);
	InitFunctionCallInfoData(*call, NULL, 0, InvalidOid, (Node *) &data, NULL);
	function(call);
}

static Row
key_row_of(const Written *change)
{
	return change->after != NULL ? change->after : change->before;
}

/* Raises an error if it breaks a key.  One that has been overwritten or reverted does not. */
static void
check_change(LocalTable *table, const Written *change)
{
	ItemPointerData tid = local_lock(table, key_row_of(change));
	const TriggerDesc *triggers = table->relation->trigdesc;

	if (!local_is_same(table, local_read(table, tid), change->after))
		return;
	for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
	{
		Trigger *trigger = &triggers->triggers[i];
		int side = RI_FKey_trigger_type(trigger->tgfoid);

		if (side == RI_TRIGGER_FK && TRIGGER_FOR_INSERT(trigger->tgtype) && change->after != NULL)
			call_check(RI_FKey_check_ins, table->relation, trigger, TRIGGER_EVENT_INSERT,
					   table->stored);
		else if (side == RI_TRIGGER_PK && TRIGGER_FOR_DELETE(trigger->tgtype) &&
				 change->before != NULL)
			call_check(RI_FKey_noaction_del, table->relation, trigger, TRIGGER_EVENT_DELETE,
					   local_slot(table, change->before));
	}
}

static void
check_rest_of_group(void *argument)
{
	Check *check = argument;

	while (check->passed < list_length(check->group))
	{
		Oid relid = ((Written *) list_nth(check->group, check->passed))->relid;
		LocalTable *table = local_open(relid, NoLock);

		for (; check->passed < list_length(check->group); check->passed++)
		{
			const Written *change = list_nth(check->group, check->passed);

			if (change->relid != relid)
				break;
			check_change(table, change);
		}
		local_close(table);
	}
}

/* Returns false at the first change that fails.  The locks of those before it are gone then. */
static bool
try_rest_of_group(Check *check)
{
	volatile bool passes = true;

	PG_TRY();
	{
		catalog_in_subtransaction(check_rest_of_group, check, true);
	}
	PG_CATCH();
	{
		if (check->is_strict || geterrcode() != ERRCODE_FOREIGN_KEY_VIOLATION)
			PG_RE_THROW();
		MemoryContextSwitchTo(check->context);
		FlushErrorState();
		passes = false;
	}
	PG_END_TRY();
	return passes;
}

static void
note_restored(Check *check, Oid relid, const char *row)
{
	Rows *keys = catalog_query("SELECT key FROM replicate.cascading_keys($1::oid, $2::jsonb) key",
							   PARAMETERS(integer_to_text(relid), row));

	for (int i = 0; i < keys->count; i++)
		hash_search(check->restored, &(int64){rows_integer(keys, i, "key")}, HASH_ENTER, NULL);
}

static void
revert(Check *check, const Written *change)
{
	const Link *link = check->link;
	Contest *contest =
		contest_begin(link, &(Rule){.name = "foreign key"}, change->relid, NoLock, 1);
	Claim *claim = contest_claim(contest, key_row_of(change));
	char *restored = NULL;

	if (change->after == NULL)
		restored = MemoryContextStrdup(check->context,
									   row_as_json(contest->table->shape, change->before, false));

	contest->authority = AUTHORITY_REVERT;
	claim->row = change->before;
	claim->version = (Version){change->stamp, link->node, VERSION_CHANGED};
	judge_claims(contest);
	contest_end(contest);
	if (restored != NULL)
		note_restored(check, change->relid, restored);
	check->has_reverted = true;
}

static void
check_group(Check *check)
{
	MemoryContext caller = MemoryContextSwitchTo(check->context);

	for (check->passed = 0; !try_rest_of_group(check); check->passed++)
		revert(check, list_nth(check->group, check->passed));
	MemoryContextSwitchTo(caller);
	MemoryContextReset(check->context);
	check->group = NIL;
}

static Written *
read_entry(Bytes entry)
{
	Written *change = palloc(sizeof(Written));

	change->relid = bytes_take32(&entry);
	change->stamp = (int64) bytes_take64(&entry);
	change->before = take_row(&entry);
	change->after = take_row(&entry);
	return change;
}

static void
add_to_group(Bytes entry, void *argument)
{
	Check *check = argument;
	MemoryContext caller = MemoryContextSwitchTo(check->context);

	check->group = lappend(check->group, read_entry(entry));
	MemoryContextSwitchTo(caller);
	if (list_length(check->group) == GROUP_SIZE ||
		MemoryContextMemAllocated(check->context, false) > (Size) work_mem * 1024)
		check_group(check);
}

/* Is the change still in effect, and what the delete of a row that is back would have caused? */
static bool
has_lost_its_cause(const Check *check, const Written *change)
{
	LocalTable *table = local_open(change->relid, NoLock);
	bool stands =
		local_is_same(table, local_read(table, local_lock(table, change->before)), change->after);
	char *before = row_as_json(table->shape, change->before, false);
	char *after = change->after != NULL ? row_as_json(table->shape, change->after, false) : NULL;
	Rows *keys;

	local_close(table);
	if (!stands)
		return false;
	keys =
		catalog_query("SELECT key FROM replicate.cascaded_from($1::oid, $2::jsonb, $3::jsonb) key",
					  PARAMETERS(integer_to_text(change->relid), before, after));
	for (int i = 0; i < keys->count; i++)
		if (hash_search(check->restored, &(int64){rows_integer(keys, i, "key")}, HASH_FIND, NULL))
			return true;
	return false;
}

static void
revert_if_cascaded(Bytes entry, void *argument)
{
	Check *check = argument;
	MemoryContext caller = MemoryContextSwitchTo(check->context);
	const Written *change = read_entry(entry);

	if (change->before != NULL && has_lost_its_cause(check, change))
		revert(check, change);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(check->context);
}

/* Call this once all of a transaction has been received.  A revert can break another key. */
void
references_check(bool is_strict)
{
	Check check = {NULL, is_strict};
	HASHCTL options = {
		.keysize = sizeof(int64), .entrysize = sizeof(int64), .hcxt = CurrentMemoryContext};
	int rounds = 0;

	if (written == NULL)
		return;
	check.link = link_load(receiving_from);
	check.context =
		AllocSetContextCreate(CurrentMemoryContext, "references", ALLOCSET_DEFAULT_SIZES);
	check.restored =
		hash_create("restored keys", 16, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	do
	{
		if (++rounds > MOST_ROUNDS)
			ereport(ERROR, errcode(ERRCODE_FOREIGN_KEY_VIOLATION),
					errmsg("taking changes back does not satisfy the foreign keys"),
					errhint("Mend the rows that break a key which is NOT VALID."));
		check.has_reverted = false;
		journal_visit(written, add_to_group, &check);
		check_group(&check);
		if (check.has_reverted && hash_get_num_entries(check.restored) > 0)
			journal_visit(written, revert_if_cascaded, &check);
	} while (check.has_reverted);
	hash_destroy(check.restored);
	journal_close(&written);
}

/* At the end of a transaction */
void
references_forget(void)
{
	written = NULL;
}
