/*
 * contest.c
 *	  The state of the rows for which a batch of changes competes with this node.
 *
 * A contest is about one table, and runs as its owner.  What needs more rights waits for its end.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "catalog/query.h"
#include "conflict/contest.h"

typedef struct ClaimEntry
{
	Bytes key;
	Claim *claim;
	uint32 hash;
	char status;
} ClaimEntry;

#define SH_PREFIX claims
#define SH_ELEMENT_TYPE ClaimEntry
#define SH_KEY_TYPE Bytes
#define SH_KEY key
#define SH_HASH_KEY(table, k) hash_bytes((const unsigned char *) (k).data, (k).size)
#define SH_EQUAL(table, a, b) bytes_equal(a, b)
#define SH_STORE_HASH
#define SH_GET_HASH(table, entry) ((entry)->hash)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

/* The arguments of replicate.record_conflict() */
typedef struct NotedConflict
{
	const char *values[12];
} NotedConflict;

/* Switches to the contest's memory context.  size is about the number of claims. */
Contest *
contest_begin(const Link *link, const Rule *rule, Oid relid, LOCKMODE mode, int size)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "contest", ALLOCSET_DEFAULT_SIZES);
	Contest *contest = MemoryContextAllocZero(context, sizeof(Contest));

	MemoryContextSwitchTo(contest->context = context);
	contest->link = link;
	contest->rule = rule;
	contest->versions = link->keeps_versions ? versions_open() : NULL;
	contest->table = local_open(relid, mode);
	contest->by_key = claims_create(context, size, NULL);
	return contest;
}

/* Returns the claim with the row's key, which is blank if it is new. */
Claim *
contest_claim(Contest *contest, Row key_row)
{
	Bytes key = local_key(contest->table, key_row);
	bool found;
	ClaimEntry *entry = claims_insert(contest->by_key, key, &found);

	if (!found)
	{
		entry->claim = palloc(sizeof(Claim));
		*entry->claim = (Claim){key, key_row};
		contest->claims = lappend(contest->claims, entry->claim);
	}
	return entry->claim;
}

static void
find_version(Contest *contest, Claim *claim)
{
	if (contest->versions != NULL)
		claim->known = versions_find(contest->versions, contest->table->shape->relid, claim->key);
}

/* The same for a row of this node that is locked. */
Claim *
contest_claim_of_row(Contest *contest, ItemPointerData tid)
{
	Claim *claim = contest_claim(contest, local_read(contest->table, tid));

	if (!ItemPointerIsValid(&claim->tid))
	{
		claim->tid = tid;
		claim->has_read = false;
		find_version(contest, claim);
	}
	return claim;
}

/* Locks the claim's row, after which its version cannot change. */
void
contest_look(Contest *contest, Claim *claim)
{
	claim->tid = local_lock(contest->table, claim->key_row);
	find_version(contest, claim);
}

/* The row as it was before the contest, if this is first called before it is written. */
Row
contest_current(Contest *contest, Claim *claim)
{
	if (!claim->has_read)
		claim->current = local_read(contest->table, claim->tid);
	claim->has_read = true;
	return claim->current;
}

static const char *
json_of(const Contest *contest, Row row)
{
	return row != NULL ? row_as_json(contest->table->shape, row, false) : NULL;
}

static const char *
json_nulls_of(const Contest *contest, Row row)
{
	return row != NULL ? local_list_json_nulls(contest->table, row) : NULL;
}

void
contest_note_conflict(Contest *contest, const char *kind, Row key_row, Party local, Party remote,
					  Outcome outcome)
{
	static const char *const resolutions[] = {[OUTCOME_LOCAL] = "local won",
											  [OUTCOME_REMOTE] = "remote won",
											  [OUTCOME_MERGED] = "merged"};
	const Shape *shape = contest->table->shape;
	char *key = row_as_json(shape, key_row, true);
	NotedConflict *conflict = palloc(sizeof(NotedConflict));

	if (contest->authority == AUTHORITY_STRICT && strcmp(kind, "unique_violation") == 0)
		ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
				errmsg("row %s of table %s has a unique value of another row", key, shape->name));
	if (contest->authority == AUTHORITY_STRICT)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("row %s of table %s is stale", key, shape->name),
				errhint("Try again when the publisher's change has arrived."));

	*conflict = (NotedConflict){
		{integer_to_text(contest->link->node), integer_to_text(shape->relid), key, kind,
		 resolutions[outcome], contest->rule->name, integer_to_text(local.node),
		 json_of(contest, local.row), integer_to_text(remote.node), json_of(contest, remote.row),
		 json_nulls_of(contest, local.row), json_nulls_of(contest, remote.row)}};
	contest->conflicts = lappend(contest->conflicts, conflict);
}

/* Forgets the claims, which have been judged. */
void
contest_clear(Contest *contest)
{
	if (contest->claims != NIL)
		claims_reset(contest->by_key);
	contest->claims = NIL;
}

void
contest_end(Contest *contest)
{
	MemoryContext context = contest->context;
	ListCell *cell;

	local_close(contest->table);
	if (contest->versions != NULL)
		versions_close(contest->versions);
	foreach(cell, contest->conflicts)
	{
		const NotedConflict *conflict = lfirst(cell);

		catalog_query("SELECT replicate.record_conflict($1::int, $2::oid, $3::json, $4, $5, $6,"
					  " $7::int, $8::json, $9::int, $10::json, $11::json, $12::json)",
					  lengthof(conflict->values), conflict->values);
	}
	MemoryContextSwitchTo(MemoryContextGetParent(context));
	MemoryContextDelete(context);
}
