/*
 * receive.c
 *	  Applies another node's changes to this one.
 *
 * The changes come as a frame, each with its stamp.  Table by table, they are put into this node's
 * shape, folded into one claim for each key, and judged.  A change of key is a delete and an
 *insert.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/guc.h"
#include "utils/rel.h"

#include "catalog/query.h"
#include "conflict/clock.h"
#include "conflict/judge.h"
#include "conflict/receive.h"
#include "conflict/references.h"
#include "conflict/stamp.h"
#include "format/frame.h"

/* Far below deadlock_timeout, so that in a deadlock it is not the user's transaction that fails */
#define YIELDING_TIMEOUT "100ms"
#define FINISHING_TIMEOUT "700ms"

/* No server can see a deadlock that includes a site's transaction. */
#define IMMEDIATE_TIMEOUT "5s"

/* The changes of one of this node's tables. */
typedef struct Share
{
	const Inbound *first;
	StringInfoData changes; /* of FrameChange */
} Share;

/* How rows of one of the sender's shapes become this node's. */
typedef struct Translation
{
	const Shape *shape;
	int *sources; /* for each column here, the sender's or -1; NULL if the rows are alike */
	Bytes *fills; /* for each column here, the value of a row that lacks it */
} Translation;

typedef struct Reception
{
	const Link *link;
	Manner manner;
	Frame frame;
	const Inbound **inbounds; /* by shape */
	List *shares;
} Reception;

/* Of the session's last frame */
static Manner last_manner = MANNER_PATIENT;

static bool
has_same_form(const ShapeColumn *a, const ShapeColumn *b)
{
	return a->binary_type == b->binary_type && a->typmod == b->typmod &&
		   (OidIsValid(a->binary_type) || strcmp(a->declared_type, b->declared_type) == 0);
}

static Bytes
fill_for(LocalTable *table, const Rows *fills, int column)
{
	for (int row = 0; fills != NULL && row < fills->count; row++)
		if (rows_integer(fills, row, "attnum") == table->shape->columns[column].attnum)
			return local_convert(table, column, rows_text(fills, row, "value"));
	return (Bytes){NULL, VALUE_ABSENT};
}

/* Peers that went by different keys would keep different rows. */
static void
require_same_key(const LocalTable *table, const Inbound *inbound, int column, int source)
{
	if (inbound->fills != NULL && table->key != NULL && inbound->shape->identity == IDENTITY_KEY &&
		table->shape->columns[column].is_key !=
			(source >= 0 && inbound->shape->columns[source].is_key))
		ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
				errmsg("table %s has different primary keys on two peers", table->shape->name),
				errhint("Drop one of them, give the table the other's key, and add it again."));
}

static Translation
plan_translation(LocalTable *table, const Inbound *inbound)
{
	const Shape *theirs = inbound->shape;
	int *sources = palloc(table->shape->ncolumns * sizeof(int));
	Bytes *fills = palloc(table->shape->ncolumns * sizeof(Bytes));
	bool is_alike = theirs->ncolumns == table->shape->ncolumns;

	for (int i = 0; i < table->shape->ncolumns; i++)
	{
		sources[i] = theirs->ncolumns - 1;
		while (sources[i] >= 0 && inbound->attnums[sources[i]] != table->shape->columns[i].attnum)
			sources[i]--;
		require_same_key(table, inbound, i, sources[i]);
		if (sources[i] < 0)
			fills[i] = fill_for(table, inbound->fills, i);
		is_alike &=
			sources[i] == i && has_same_form(&theirs->columns[i], &table->shape->columns[i]);
	}
	return (Translation){theirs, is_alike ? NULL : sources, fills};
}

static Row
translate_row(LocalTable *table, const Translation *translation, Row row)
{
	StringInfoData out;
	int start;

	if (row == NULL || translation->sources == NULL)
		return row;
	out = (StringInfoData){.data = palloc(row_size(row)), .maxlen = row_size(row)};
	start = bytes_begin_sized(&out);
	for (int i = 0; i < table->shape->ncolumns; i++)
	{
		int source = translation->sources[i];
		Bytes value = source >= 0 ? row_value_at(row, source) : translation->fills[i];
		const ShapeColumn *theirs = &translation->shape->columns[Max(source, 0)];

		if (value.size < 0)
			bytes_put32(&out, value.size);
		else if (source < 0 || has_same_form(theirs, &table->shape->columns[i]))
			value_copy(&out, value);
		else
			value_copy(&out, local_convert(table, i, value_to_text(theirs->binary_type, value)));
	}
	bytes_end_sized(&out, start);
	return out.data;
}

/* An update leaves its unchanged large values to the old row. */
static void
translate_change(LocalTable *table, const Translation *translation, FrameChange *change)
{
	int ncolumns = translation->shape->ncolumns;

	if (change->old_row != NULL)
		row_check(change->old_row, ncolumns);
	if (change->new_row != NULL && !row_check(change->new_row, ncolumns) && change->old_row != NULL)
		change->new_row = row_complete(change->new_row, change->old_row, ncolumns);
	change->old_row = translate_row(table, translation, change->old_row);
	change->new_row = translate_row(table, translation, change->new_row);
}

/* At a site, what follows a verdict is applied with it.  That may be one on an earlier change. */
static void
add_to_claim(const Contest *contest, Claim *claim, Row base, Row row, const FrameChange *change)
{
	if (claim->version.state == VERSION_NONE)
		claim->base = base;
	claim->row = row;
	if (claim->is_verdict && (!change->is_verdict || change->stamp < claim->version.stamp))
		return;
	claim->is_verdict = change->is_verdict;
	claim->version =
		(Version){change->stamp, change->origin != 0 ? change->origin : contest->link->node,
				  row != NULL ? VERSION_CHANGED : VERSION_DELETED, change->stamp};
}

/* Has something other than the site's own last change come between, as a verdict or a collision? */
static bool
breaks_chain(const Contest *contest, const Claim *claim, Row base)
{
	return claim != NULL && claim->version.state != VERSION_NONE &&
		   !local_is_same(contest->table, claim->row, base);
}

/* Returns false if a hub has to judge the earlier changes first. */
static bool
fold(Contest *contest, const FrameChange *change)
{
	Claim *left = change->old_row ? contest_claim(contest, change->old_row) : NULL;
	Claim *entered = change->new_row ? contest_claim(contest, change->new_row) : NULL;

	if (contest->link->role == NODE_HUB &&
		(breaks_chain(contest, left, change->old_row) ||
		 (left != entered && breaks_chain(contest, entered, NULL))))
		return false;
	if (left != NULL && left != entered)
		add_to_claim(contest, left, change->old_row, NULL, change);
	if (entered != NULL)
		add_to_claim(contest, entered, left == entered ? change->old_row : NULL, change->new_row,
					 change);
	return true;
}

/* Only a hub's users can write such a table, but DDL can give one rows. */
static void
apply_without_key(Contest *contest, const FrameChange *change)
{
	LocalTable *table = contest->table;
	ItemPointerData tid = {0};

	if (contest->link->role == NODE_HUB ||
		(contest->link->role == NODE_PEER && change->old_row != NULL))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("table %s has no key", table->shape->name),
				errhint("Give it a primary key."));
	if (change->old_row != NULL)
		tid = local_lock(table, change->old_row);
	local_write(table, tid,
				change->new_row ? local_complete(table, change->new_row, local_read(table, tid))
								: NULL);
	CommandCounterIncrement();
}

static void
take_change(Contest *contest, const FrameChange *change)
{
	bool stands_alone = change->operation == OPERATION_TRUNCATE ||
						(change->is_verdict && contest->link->role == NODE_PEER);

	if (stands_alone)
		judge_claims(contest);
	if (change->operation == OPERATION_TRUNCATE)
		local_empty(contest->table);
	else if (contest->table->key == NULL)
		apply_without_key(contest, change);
	else
		while (!fold(contest, change))
			judge_claims(contest);
	if (stands_alone)
		judge_claims(contest);
}

static void
receive_share(const Reception *reception, const Share *share)
{
	FrameChange *changes = (FrameChange *) share->changes.data;
	int count = share->changes.len / (int) sizeof(FrameChange);
	Contest *contest =
		contest_begin(reception->link, &share->first->rule, share->first->relid, NoLock, count);
	Translation translation = plan_translation(contest->table, share->first);

	contest->authority = reception->manner == MANNER_IMMEDIATE ? AUTHORITY_STRICT : AUTHORITY_RULES;
	for (int i = 0; i < count; i++)
	{
		const Inbound *inbound = reception->inbounds[changes[i].shape];

		CHECK_FOR_INTERRUPTS();
		if (translation.shape != inbound->shape)
			translation = plan_translation(contest->table, inbound);
		translate_change(contest->table, &translation, &changes[i]);
		take_change(contest, &changes[i]);
	}
	judge_claims(contest);
	contest_end(contest);
}

/* Returns NULL for a table that has been dropped here. */
static Share *
share_for(Reception *reception, const Inbound *inbound)
{
	Share *share;
	ListCell *cell;

	if (!OidIsValid(inbound->relid))
		return NULL;
	foreach(cell, reception->shares)
		if (((Share *) lfirst(cell))->first->relid == inbound->relid)
			return lfirst(cell);
	LockRelationOid(inbound->relid,
					reception->manner == MANNER_EXCLUSIVE ? ExclusiveLock : RowExclusiveLock);
	share = palloc(sizeof(Share));
	share->first = inbound;
	initStringInfo(&share->changes);
	reception->shares = lappend(reception->shares, share);
	return share;
}

static void
receive_frame(Reception *reception)
{
	Frame *frame = &reception->frame;
	Share **shares = palloc(frame->nshapes * sizeof(Share *));
	int64 latest = 0;
	FrameChange change;
	ListCell *cell;

	reception->inbounds = palloc(frame->nshapes * sizeof(Inbound *));
	for (int i = 0; i < frame->nshapes; i++)
	{
		reception->inbounds[i] = link_find_table(reception->link, frame->shapes[i]);
		shares[i] = share_for(reception, reception->inbounds[i]);
	}
	while (frame_next_change(frame, &frame->records, &change))
	{
		latest = Max(latest, change.stamp);
		if (shares[change.shape] != NULL)
			bytes_put(&shares[change.shape]->changes, &change, sizeof(change));
	}
	clock_advance(latest);
	foreach(cell, reception->shares)
		receive_share(reception, lfirst(cell));
}

/* The sender takes such errors to be about the connection or itself, and would start afresh. */
static void
receive_yielding(Reception *reception)
{
	MemoryContext context = CurrentMemoryContext;

	PG_TRY();
	{
		receive_frame(reception);
	}
	PG_CATCH();
	{
		ErrorData *error;

		if (geterrcode() != ERRCODE_LOCK_NOT_AVAILABLE &&
			ERRCODE_TO_CATEGORY(geterrcode()) != ERRCODE_TRANSACTION_ROLLBACK)
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
		error->sqlerrcode = ERRCODE_CONTENTION;
		error->output_to_server = false;
		ReThrowError(error);
	}
	PG_END_TRY();
}

/* The frame has bare changes.  The session must have named their node. */
void
receive_changes(Bytes frame, Manner manner)
{
	Reception reception = {link_load(receiving_from), manner};
	const char *timeout = manner == MANNER_YIELDING		 ? YIELDING_TIMEOUT
						  : reception.link->meets_doubts ? IMMEDIATE_TIMEOUT
														 : "0";
	int level;

	/* A prepared transaction would keep its turn, and a strict one needs only the rows' locks. */
	if (manner != MANNER_IMMEDIATE)
	{
		link_take_turn(reception.link->publication);
		reception.link = link_load(receiving_from);
	}
	last_manner = manner;
	frame_open(&reception.frame, frame);
	level = settings_push((Setting[]){{"lock_timeout", timeout}, {NULL}});
	if (manner == MANNER_YIELDING)
		receive_yielding(&reception);
	else
		receive_frame(&reception);
	AtEOXact_GUC(false, level);
}

/* Call this before the commit.  Giving way now costs the sender a restart, so it waits longer. */
void
receive_finish(bool is_strict)
{
	const char *timeout = last_manner == MANNER_YIELDING ? FINISHING_TIMEOUT : IMMEDIATE_TIMEOUT;
	int level =
		settings_push((Setting[]){{"lock_timeout", timeout}, {"deadlock_timeout", "10ms"}, {NULL}});

	references_check(is_strict);
	AtEOXact_GUC(false, level);
}

/*
 * Writes a row that a node once had, as a change of this node.  It comes as JSON, with the result
 * of local_list_json_nulls().  If that is NULL, the row is only a key, which is deleted.
 */
void
receive_own_row(int32 node, Oid relid, const char *row, const char *json_nulls)
{
	int level = settings_push(value_settings);
	Contest *contest = contest_begin(link_load(node), &(Rule){.name = "resolve_conflict"}, relid,
									 RowExclusiveLock, 1);
	Claim *claim;

	if (contest->table->key == NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("table %s has no key", contest->table->shape->name),
				errhint("Give it a primary key."));
	contest->authority = AUTHORITY_OVERRULE;
	claim = contest_claim(contest, local_from_json(contest->table, row));
	if (json_nulls != NULL)
		claim->row = local_set_json_nulls(contest->table, claim->key_row, json_nulls);
	claim->version = (Version){.node = contest->link->own_node, .state = VERSION_CHANGED};
	judge_claims(contest);
	contest_end(contest);
	AtEOXact_GUC(false, level);
}
