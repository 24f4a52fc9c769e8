/*
 * contest.h
 *	  The state of the rows for which a batch of changes competes with this node.
 */
#ifndef REPLICATE_CONTEST_H
#define REPLICATE_CONTEST_H

#include "conflict/link.h"
#include "conflict/local.h"
#include "conflict/version.h"

/* All that a batch says of one key, and what becomes of that. */
typedef struct Claim
{
	Bytes key;
	Row key_row;

	/* What the sender had before and has now; NULL for no row */
	Row base;
	Row row;
	Version version; /* of no state if the row is only in the way of another */
	bool is_verdict;

	/* What this node has */
	ItemPointerData tid;
	Version known;
	Row current; /* see contest_current() */
	bool has_read;

	/* The outcome */
	bool writes;
	Row result;
	Version stored; /* to be added to the versions, if it has a state */
	bool announces; /* as a verdict for the other nodes */
	bool is_done;
} Claim;

typedef enum Outcome
{
	OUTCOME_LOCAL,
	OUTCOME_REMOTE,
	OUTCOME_MERGED
} Outcome;

typedef enum Authority
{
	AUTHORITY_RULES,
	AUTHORITY_STRICT,	/* any conflict is an error */
	AUTHORITY_OVERRULE, /* the change wins, and is this node's own */
	AUTHORITY_REVERT	/* the change takes back one that was received */
} Authority;

typedef struct Contest
{
	const Link *link;
	const Rule *rule;
	Authority authority;
	LocalTable *table;
	Versions *versions; /* NULL if the link keeps none */
	MemoryContext context;
	struct claims_hash *by_key;
	List *claims;
	List *conflicts; /* that are yet to be recorded */
} Contest;

/* One side of a conflict */
typedef struct Party
{
	Row row;
	int32 node;
} Party;

extern Contest *contest_begin(const Link *link, const Rule *rule, Oid relid, LOCKMODE mode,
							  int size);
extern Claim *contest_claim(Contest *contest, Row key_row);
extern Claim *contest_claim_of_row(Contest *contest, ItemPointerData tid);
extern void contest_look(Contest *contest, Claim *claim);
extern Row contest_current(Contest *contest, Claim *claim);
extern void contest_note_conflict(Contest *contest, const char *kind, Row key_row, Party local,
								  Party remote, Outcome outcome);
extern void contest_clear(Contest *contest);
extern void contest_end(Contest *contest);

#endif
