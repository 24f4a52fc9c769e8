/*
 * judge.c
 *	  Decides between a received change and what this node has.
 *
 * A hub takes a change whose old row is the one that it has, and leaves any other to its rule.  For
 * every key it then sends the site a verdict: the row as it is now, with the stamp of the change
 * that this answers.
 *
 * A site takes the hub's rows, except where its own last change has had no verdict yet.
 *
 * A peer keeps the greater version.  Of two rows that collide under another unique index the lesser
 * goes.  Not every peer need see that collision, so the one that does tells the others in a
 *verdict, which replaces exactly the version that has lost and so yields to any later one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"

#include "capture/inject.h"
#include "conflict/clock.h"
#include "conflict/judge.h"
#include "conflict/references.h"
#include "conflict/resolver.h"

pg_noreturn static void
report_race(const Contest *contest)
{
	ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("a row of table %s was written meanwhile", contest->table->shape->name),
			errhint("Try again."));
}

static const char *
kind_of(const Claim *claim, Row current)
{
	if (claim->row == NULL || current == NULL)
		return "update_delete";
	return claim->base == NULL ? "insert_insert" : "update_update";
}

/* A row without a version is this node's. */
static Party
local_party(Contest *contest, Claim *claim)
{
	return (Party){contest_current(contest, claim), claim->known.state != VERSION_NONE
														? claim->known.node
														: contest->link->own_node};
}

/* Peers must all end up with the same values for columns that the sender did not have yet. */
static void
take_row(Contest *contest, Claim *claim)
{
	bool keeps_own_values = contest->link->role != NODE_PEER;

	claim->writes = true;
	claim->result = claim->row;
	if (claim->row != NULL && !row_check(claim->row, contest->table->shape->ncolumns))
		claim->result = local_complete(contest->table, claim->row,
									   keeps_own_values ? contest_current(contest, claim) : NULL);
}

static void
judge_at_hub(Contest *contest, Claim *claim)
{
	const LocalTable *table = contest->table;
	Row current = contest_current(contest, claim);

	claim->announces = true;
	if (local_is_same(table, claim->base, current))
		take_row(contest, claim);
	else if (contest->authority == AUTHORITY_STRICT ||
			 ((claim->row != NULL || current != NULL) &&
			  !local_is_same(table, claim->base, claim->row)))
		resolver_settle(contest, claim, kind_of(claim, current));
}

static bool
awaits_verdict(const Claim *claim)
{
	return claim->known.state != VERSION_NONE && claim->known.state != VERSION_JUDGED;
}

static void
judge_at_site(Contest *contest, Claim *claim)
{
	if (awaits_verdict(claim))
	{
		if (!claim->is_verdict || claim->version.stamp < claim->known.stamp)
			return;
		claim->stored = claim->known;
		claim->stored.state = VERSION_JUDGED;
	}
	take_row(contest, claim);

	/* Most verdicts only confirm what the site has. */
	if (claim->is_verdict)
		claim->writes =
			!local_is_same(contest->table, claim->result, contest_current(contest, claim));
}

static bool
is_own_version(const Contest *contest, const Claim *claim)
{
	return claim->known.node == contest->link->own_node && claim->known.state != VERSION_JUDGED;
}

/* Below the horizon, a later version may have been cleaned up. */
static void
judge_verdict_at_peer(Contest *contest, Claim *claim)
{
	Row loser = claim->base;

	if (claim->known.state != VERSION_NONE
			? version_compare(claim->version, claim->known) < 0
			: claim->version.stamp <= contest->link->horizon &&
				  !local_is_same(contest->table, loser, contest_current(contest, claim)))
		return;

	/* It has overtaken the change that it is about, which would have replaced this node's. */
	if (is_own_version(contest, claim) && version_compare(claim->version, claim->known) > 0 &&
		contest_current(contest, claim) != NULL)
		contest_note_conflict(contest, "update_delete", claim->key_row, local_party(contest, claim),
							  (Party){NULL, claim->version.node}, OUTCOME_REMOTE);
	take_row(contest, claim);
	claim->stored = claim->version;
	claim->stored.state = VERSION_JUDGED;
}

/* A conflict is recorded by the nodes whose changes it is between. */
static void
judge_at_peer(Contest *contest, Claim *claim)
{
	int order = version_compare(claim->version, claim->known);
	bool wins = claim->version.stamp == 0 || order > 0 ||
				(order == 0 && claim->known.state != VERSION_JUDGED);

	if (is_own_version(contest, claim))
	{
		Row current = contest_current(contest, claim);

		if ((claim->row != NULL || current != NULL) &&
			!(wins && local_is_same(contest->table, claim->base, current)))
			contest_note_conflict(
				contest, kind_of(claim, current), claim->key_row, local_party(contest, claim),
				(Party){claim->row, claim->version.node}, wins ? OUTCOME_REMOTE : OUTCOME_LOCAL);
	}
	if (!wins)
		return;
	take_row(contest, claim);
	if (claim->version.stamp != 0)
		claim->stored = claim->version;
}

static void
overrule(Contest *contest, Claim *claim)
{
	Row current = contest_current(contest, claim);

	if (local_is_same(contest->table, claim->row, current))
		return;
	contest_note_conflict(contest, "overruled", claim->key_row, local_party(contest, claim),
						  (Party){claim->row, claim->version.node}, OUTCOME_REMOTE);
	claim->writes = true;
	claim->result = claim->row ? local_complete(contest->table, claim->row, current) : NULL;
}

static void
revert(Contest *contest, Claim *claim)
{
	contest_note_conflict(
		contest, "foreign_key", claim->key_row, (Party){claim->row, contest->link->own_node},
		(Party){contest_current(contest, claim), claim->version.node}, OUTCOME_LOCAL);
	claim->writes = claim->announces = true;
	claim->result = claim->row;
}

static void
judge(Contest *contest, Claim *claim)
{
	contest_look(contest, claim);
	if (contest->authority == AUTHORITY_OVERRULE)
		overrule(contest, claim);
	else if (contest->authority == AUTHORITY_REVERT)
		revert(contest, claim);
	else if (contest->link->role == NODE_HUB)
		judge_at_hub(contest, claim);
	else if (contest->link->role == NODE_SITE)
		judge_at_site(contest, claim);
	else if (claim->is_verdict)
		judge_verdict_at_peer(contest, claim);
	else
		judge_at_peer(contest, claim);
}

/* A version that has been cleaned up was no later than the horizon. */
static Version
version_at_peer(const Contest *contest, const Claim *claim)
{
	if (claim->known.state != VERSION_NONE)
		return claim->known;
	return (Version){contest->link->horizon, PG_INT32_MAX};
}

static bool
displaces(const Contest *contest, const Claim *claim, const Claim *blocker)
{
	if (contest->authority == AUTHORITY_OVERRULE || contest->authority == AUTHORITY_REVERT ||
		contest->link->role == NODE_SITE)
		return true;
	if (contest->link->role == NODE_HUB)
		return resolver_prefers_remote(contest, blocker->known, claim->version);
	return claim->version.stamp == 0 ||
		   version_compare(claim->version, version_at_peer(contest, blocker)) > 0;
}

static void
remove_loser(const Contest *contest, Claim *loser, Row row, Version version)
{
	loser->writes = true;
	loser->result = NULL;
	if (contest->link->role != NODE_PEER || contest->authority == AUTHORITY_OVERRULE)
		return;
	loser->key_row = row;
	loser->stored = version;
	loser->stored.state = VERSION_JUDGED;
	loser->announces = true;
}

static void
note_collision(Contest *contest, Claim *claim, Claim *blocker, bool wins)
{
	/* The hub has that row on its way, and will judge it. */
	if (contest->link->role == NODE_SITE && awaits_verdict(blocker))
		return;
	contest_note_conflict(contest, "unique_violation", wins ? blocker->key_row : claim->key_row,
						  local_party(contest, blocker),
						  (Party){claim->result, claim->version.node},
						  wins ? OUTCOME_REMOTE : OUTCOME_LOCAL);
}

/* Returns the Claims of the rows that are in the way and are to stay as they are. */
static List *
lasting_blockers(Contest *contest, const Claim *claim)
{
	List *lasting = NIL;
	ListCell *cell;

	foreach(cell, local_find_blockers(contest->table, claim->tid, claim->result))
	{
		Claim *blocker = contest_claim_of_row(contest, *(ItemPointer) lfirst(cell));

		if (!blocker->writes)
			lasting = list_append_unique_ptr(lasting, blocker);
	}
	return lasting;
}

/* Returns true if the claim's old row stays after all, and so may be in the way of another. */
static bool
judge_collisions(Contest *contest, Claim *claim)
{
	List *blockers = lasting_blockers(contest, claim);
	ListCell *cell;

	foreach(cell, blockers)
	{
		if (displaces(contest, claim, lfirst(cell)))
			continue;
		note_collision(contest, claim, lfirst(cell), false);
		if (contest->link->role == NODE_PEER)
			remove_loser(contest, claim, claim->result, claim->version);
		else
			claim->writes = false;
		return !claim->writes;
	}
	foreach(cell, blockers)
	{
		Claim *blocker = lfirst(cell);

		note_collision(contest, claim, blocker, true);
		remove_loser(contest, blocker, contest_current(contest, blocker),
					 version_at_peer(contest, blocker));
	}
	return false;
}

static void
judge_all_collisions(Contest *contest)
{
	for (bool has_news = true; has_news;)
	{
		has_news = false;
		for (int i = 0; i < list_length(contest->claims); i++)
		{
			Claim *claim = list_nth(contest->claims, i);

			if (claim->writes && claim->result != NULL)
				has_news |= judge_collisions(contest, claim);
		}
	}
}

/* Rows may swap unique values, so one that is about to be rewritten goes for the moment. */
static void
make_room(Contest *contest, const Claim *claim)
{
	List *blockers;

	while ((blockers = local_find_blockers(contest->table, claim->tid, claim->result)) != NIL)
	{
		Claim *blocker = contest_claim_of_row(contest, *(ItemPointer) linitial(blockers));

		if (!blocker->writes || blocker->is_done)
			report_race(contest);
		contest_current(contest, blocker);
		blocker->tid = local_write(contest->table, blocker->tid, NULL);
	}
}

/* A hub's versions are in the order in which it has taken them. */
static void
note_at_hub(Contest *contest, Claim *claim)
{
	bool is_revert = contest->authority == AUTHORITY_REVERT;

	if (!is_revert)
		references_note(contest, claim);
	if (contest->versions != NULL)
		claim->stored = (Version){
			clock_next(), is_revert ? contest->link->own_node : contest->link->node,
			claim->result != NULL ? VERSION_CHANGED : VERSION_DELETED, claim->version.stamp};
}

/* No lock has kept a transaction here from inserting and deleting the key since it was judged. */
static void
confirm_insert(Contest *contest, const Claim *claim)
{
	Version now = versions_find(contest->versions, contest->table->shape->relid, claim->key);

	if (version_compare(now, claim->known) != 0)
		report_race(contest);
}

static void
write_claim(Contest *contest, Claim *claim, int64 judged_at)
{
	bool inserts = claim->result != NULL && !ItemPointerIsValid(&claim->tid);

	CHECK_FOR_INTERRUPTS();
	if (claim->result != NULL && contest->table->other_indexes != NIL)
	{
		CommandCounterIncrement();
		make_room(contest, claim);
	}
	if (contest->link->role == NODE_HUB && contest->authority != AUTHORITY_OVERRULE)
		note_at_hub(contest, claim);
	claim->tid = local_write(contest->table, claim->tid, claim->result);
	claim->is_done = true;
	if (inserts && contest->link->role == NODE_PEER && clock_read() != judged_at)
		confirm_insert(contest, claim);
}

static FrameChange
verdict_on(Contest *contest, const Claim *claim)
{
	bool is_hub = contest->link->role == NODE_HUB;
	Row row = claim->writes ? local_read(contest->table, claim->tid) : claim->current;

	return (FrameChange){
		.operation = row != NULL ? OPERATION_INSERT : OPERATION_DELETE,
		.old_row = row != NULL ? NULL : claim->key_row,
		.new_row = row,
		.origin = is_hub ? contest->link->node : claim->stored.node,
		.is_verdict = true,
		.is_unlocked = is_hub && row == NULL && claim->current == NULL,
		.stamp = is_hub ? claim->version.stamp : claim->stored.stamp,
	};
}

static void
store_versions(Contest *contest, const Claim *claim)
{
	const Shape *shape = contest->table->shape;
	Version part = claim->stored;

	versions_add(contest->versions, shape->relid, claim->key, claim->stored);
	if (!contest->rule->tracks_columns || claim->current == NULL || claim->result == NULL)
		return;
	part.state = VERSION_PART;
	for (int i = 0; i < shape->ncolumns; i++)
		if (value_differs(row_value_at(claim->current, i), row_value_at(claim->result, i)))
			versions_add(contest->versions, shape->relid,
						 version_column_key(claim->key, shape->columns[i].attnum), part);
}

static void
publish_outcomes(Contest *contest)
{
	Injection *verdicts = NULL;
	ListCell *cell;

	foreach(cell, contest->claims)
	{
		const Claim *claim = lfirst(cell);

		if (claim->stored.state != VERSION_NONE)
			store_versions(contest, claim);
		if (!claim->announces || !contest->link->sends_verdicts)
			continue;
		if (verdicts == NULL)
			verdicts = inject_begin(contest->table->relation, contest->link->publication);
		inject_change(verdicts, verdict_on(contest, claim));
	}
	if (verdicts != NULL)
		inject_end(verdicts);
}

static int
compare_claims(const ListCell *a, const ListCell *b)
{
	Bytes first = ((const Claim *) lfirst(a))->key;
	Bytes second = ((const Claim *) lfirst(b))->key;

	return memcmp(first.data, second.data, Min(first.size, second.size));
}

/*
 * Judges and applies the claims, and clears them.  The clock must be past their stamps, so that a
 * row that is inserted here after its key was found to be free has the later version.
 */
void
judge_claims(Contest *contest)
{
	int64 judged_at = clock_read();

	list_sort(contest->claims, compare_claims);
	for (int i = 0; i < list_length(contest->claims); i++)
	{
		Claim *claim = list_nth(contest->claims, i);

		CHECK_FOR_INTERRUPTS();
		if (claim->version.state != VERSION_NONE)
			judge(contest, claim);
	}
	if (contest->table->other_indexes != NIL)
		judge_all_collisions(contest);

	for (int deletes = 1; deletes >= 0; deletes--)
		for (int i = 0; i < list_length(contest->claims); i++)
		{
			Claim *claim = list_nth(contest->claims, i);

			if (claim->writes && (claim->result == NULL) == deletes)
				write_claim(contest, claim, judged_at);
		}
	CommandCounterIncrement();
	publish_outcomes(contest);
	contest_clear(contest);
}
