/*
 * mismatch.c
 *	  Fetches both sides' versions of suspect rows.
 *
 * Rows with a key are looked up by it, without the comparison's condition.  A row that meets the
 * condition on one side only is therefore different, and not missing or extra.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/memutils.h"

#include "apply/command.h"
#include "apply/source.h"
#include "sync/copy.h"
#include "sync/mismatch.h"
#include "sync/progress.h"
#include "sync/transit.h"

#define SUSPECTS_PER_VISIT 5000
#define MOST_FETCHED_BYTES (16 * 1024 * 1024)

typedef struct KeyEntry
{
	uint64 hash;
	Mismatch *mismatch; /* the publisher's row, until a subscriber's row is paired with it */
	bool seen_there;
} KeyEntry;

typedef struct Fetch
{
	const Comparison *comparison;
	Views views;
	Target *target;
	HTAB *keys;
	Command *command; /* for the subscriber's rows */
	List *mismatches;
	int64 bytes;
} Fetch;

/* What an ignored operation leaves behind is meant to be there. */
static bool
is_intended(const Target *target, MismatchKind kind)
{
	static const Operation causes[] = {[MISMATCH_MISSING] = OPERATION_INSERT,
									   [MISMATCH_EXTRA] = OPERATION_DELETE,
									   [MISMATCH_DIFFERENT] = OPERATION_UPDATE};

	return article_ignores(&target->options, causes[kind]);
}

static Mismatch *
add_mismatch(Fetch *fetch, MismatchKind kind, Row key_row)
{
	Mismatch *mismatch = palloc0(sizeof(Mismatch));

	mismatch->kind = kind;
	mismatch->key_row = key_row;
	if (kind == MISMATCH_MISSING)
		mismatch->publisher_row = key_row;
	fetch->mismatches = lappend(fetch->mismatches, mismatch);
	return mismatch;
}

static KeyEntry *
key_entry(const Fetch *fetch, Row row)
{
	uint64 hash = row_hash_key(fetch->target->shape, row);
	bool found;
	KeyEntry *entry = hash_search(fetch->keys, &hash, HASH_ENTER, &found);

	if (!found)
		*entry = (KeyEntry){hash};
	return entry;
}

static void
ask_for_copies(Fetch *fetch, Row key_row, int64 copies)
{
	for (int64 i = 0; i < copies; i++)
		command_add_row(fetch->command, (NetRow){.origin = key_row});
}

/* Keys that are spelled differently, like 1.0 and 1.00, find the same row. */
static void
take_row(Fetch *fetch, const Suspect *suspect, SourceRow found)
{
	Row row = found.row;
	KeyEntry *entry = row != NULL ? key_entry(fetch, row) : NULL;

	if (entry != NULL && entry->mismatch == NULL)
	{
		entry->mismatch = add_mismatch(fetch, MISMATCH_MISSING, row);
		entry->mismatch->publisher_tid = found.tid;
	}
	ask_for_copies(fetch, suspect->key_row,
				   fetch->target->has_unique_key ? 1 : suspect->copies[SIDE_SUBSCRIBER] + 1);
}

/* Takes up to limit suspects off the end of the list. */
static List *
fetch_by_keys(Fetch *fetch, List *suspects, int limit)
{
	int length = list_length(suspects);
	int count = Min(length, limit);
	Row *keys = palloc(count * sizeof(Row));
	SourceRow *rows = palloc(count * sizeof(SourceRow));

	for (int i = 0; i < count; i++)
		keys[i] = ((Suspect *) list_nth(suspects, length - 1 - i))->key_row;
	count = source_fetch(fetch->views.destination->subscription, fetch->target, &fetch->views.cut,
						 keys, count, rows);
	for (int i = 0; i < count; i++)
		take_row(fetch, list_nth(suspects, length - 1 - i), rows[i]);
	return list_truncate(suspects, length - count);
}

/* Takes up to limit of the copies that one side has too many of, and says if any are left. */
static bool
fetch_surplus(Fetch *fetch, Suspect *suspect, int limit)
{
	int64 surplus = suspect->copies[SIDE_PUBLISHER] - suspect->copies[SIDE_SUBSCRIBER];
	int64 taken = Min(surplus < 0 ? -surplus : surplus, limit);

	if (surplus < 0)
		ask_for_copies(fetch, suspect->key_row, taken);
	for (int i = 0; surplus > 0 && i < taken; i++)
	{
		Mismatch *mismatch = add_mismatch(fetch, MISMATCH_MISSING, suspect->key_row);

		if (suspect->surplus != NIL)
		{
			mismatch->publisher_tid = *(ItemPointer) llast(suspect->surplus);
			suspect->surplus = list_delete_last(suspect->surplus);
		}
	}
	suspect->copies[surplus > 0 ? SIDE_PUBLISHER : SIDE_SUBSCRIBER] -= taken;
	fetch->bytes += taken * row_values(suspect->key_row).size;
	return suspect->copies[SIDE_PUBLISHER] != suspect->copies[SIDE_SUBSCRIBER];
}

static List *
fetch_surpluses(Fetch *fetch, List *suspects, int limit)
{
	while (suspects != NIL && fetch->bytes < MOST_FETCHED_BYTES &&
		   Max(list_length(fetch->mismatches), command_count(fetch->command)) < limit &&
		   !fetch_surplus(fetch, llast(suspects), limit))
		suspects = list_delete_last(suspects);
	return suspects;
}

static bool
has_same_values(const Target *target, const Mismatch *mismatch)
{
	const char *cursor = row_values(mismatch->publisher_row).data;

	for (int i = 0; i < target->shape->ncolumns; i++)
	{
		const char *here =
			value_to_text(target->shape->columns[i].binary_type, value_next(&cursor));
		const char *there = remote_text(mismatch->subscriber_rows, mismatch->subscriber_row,
										target->columns[i].name);

		if (here == NULL || there == NULL ? here != there : strcmp(here, there) != 0)
			return false;
	}
	return true;
}

static void
pair_subscriber_rows(Fetch *fetch, const RemoteRows *rows)
{
	for (int row = 0; row < remote_count(rows); row++)
	{
		Row key_row = target_read_row(fetch->target, rows, row, true);
		KeyEntry *entry = key_entry(fetch, key_row);
		Mismatch *mismatch = entry->mismatch;

		if (entry->seen_there && fetch->target->has_unique_key)
			continue;
		if (mismatch == NULL || entry->seen_there)
			mismatch = add_mismatch(fetch, MISMATCH_EXTRA, key_row);
		else
			mismatch->kind = MISMATCH_DIFFERENT;
		mismatch->subscriber_rows = rows;
		mismatch->subscriber_row = row;

		/* Which of several copies a delete takes is not defined, so the last must be rewritten. */
		if (entry->mismatch != NULL)
			entry->mismatch->is_duplicated = entry->seen_there;
		entry->seen_there = true;
	}
}

/*
 * Takes suspects off the list, as many as make about limit rows and fit into memory, and returns
 * those that differ in the given views.  Suspects without a key must have been listed in them.
 * Unless they are the comparison's own views, the subscriber's rows are locked.
 */
List *
mismatch_fetch(const Comparison *comparison, Views views, List **suspects, int limit)
{
	HASHCTL options = {
		.keysize = sizeof(uint64), .entrysize = sizeof(KeyEntry), .hcxt = CurrentMemoryContext};
	Fetch fetch = {comparison, views, destination_target(views.destination, comparison->shape)};
	StatementForm form = {.kind = STATEMENT_FETCH,
						  .is_scoped = true,
						  .only_reads = views.destination == comparison->views.destination};
	List *differing = NIL;
	ListCell *cell;

	fetch.keys = hash_create("keys", 256, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	fetch.command = command_create(statement_for(fetch.target, form));
	*suspects = (fetch.target->shape->identity == IDENTITY_KEY ? fetch_by_keys : fetch_surpluses)(
		&fetch, *suspects, limit);
	if (!form.only_reads && comparison->digest.converts_text)
		foreach(cell, fetch.mismatches)
			copy_require_translatable(views.destination, fetch.target,
									  ((Mismatch *) lfirst(cell))->publisher_row);
	if (command_count(fetch.command) > 0)
	{
		command_encode(fetch.command);
		pair_subscriber_rows(&fetch, command_query(views.destination, fetch.command));
	}
	foreach(cell, fetch.mismatches)
	{
		Mismatch *mismatch = lfirst(cell);

		if (is_intended(fetch.target, mismatch->kind))
			continue;
		if (mismatch->kind != MISMATCH_DIFFERENT || mismatch->is_duplicated ||
			!has_same_values(fetch.target, mismatch))
			differing = lappend(differing, mismatch);
	}
	return transit_leave_out(views, fetch.target->shape, differing);
}

/* Calls visit with one batch of suspects after the other, and ends the listing. */
void
mismatch_visit_suspects(Listing *listing, int batch_size, SuspectVisitor visit, void *argument)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "suspects", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	List *suspects;

	while ((suspects = compare_next_suspects(listing, batch_size)) != NIL)
	{
		visit(suspects, argument);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	compare_end_listing(listing);
}

static bool
has_condition(const Comparison *comparison)
{
	return strcmp(comparison->digest.condition, "true") != 0;
}

typedef struct Visit
{
	const Comparison *comparison;
	MismatchVisitor visit;
	void *argument;
} Visit;

static void
fetch_and_visit(List *suspects, void *argument)
{
	const Visit *visit = argument;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "mismatches", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = CurrentMemoryContext;

	if (visit->comparison->digest.target->shape->identity != IDENTITY_KEY &&
		has_condition(visit->comparison))
		suspects = compare_list_again(visit->comparison, visit->comparison->views, suspects);
	MemoryContextSwitchTo(context);
	while (suspects != NIL)
	{
		visit->visit(visit->comparison,
					 mismatch_fetch(visit->comparison, visit->comparison->views, &suspects,
									SUSPECTS_PER_VISIT),
					 visit->argument);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* Calls visit with all that differs in the comparison's own views, in batches. */
void
mismatch_visit_all(const Comparison *comparison, MismatchVisitor visit, void *argument)
{
	progress_set_phase("fetching rows that differ", comparison->digest.target->shape->name);
	mismatch_visit_suspects(compare_list(comparison), SUSPECTS_PER_VISIT, fetch_and_visit,
							&(Visit){comparison, visit, argument});
}

static void
count_mismatches(const Comparison *comparison, const List *mismatches, void *counts)
{
	ListCell *cell;

	foreach(cell, mismatches)
		((int64 *) counts)[((Mismatch *) lfirst(cell))->kind]++;
}

static void
count_suspects(List *suspects, void *argument)
{
	int64 *counts = argument;
	ListCell *cell;

	foreach(cell, suspects)
	{
		const Suspect *suspect = lfirst(cell);
		int64 here = suspect->copies[SIDE_PUBLISHER];
		int64 there = suspect->copies[SIDE_SUBSCRIBER];

		counts[MISMATCH_MISSING] += Max(here - there, 0);
		counts[MISMATCH_EXTRA] += Max(there - here, 0);
		counts[MISMATCH_DIFFERENT] += here > 0 && there > 0 && !suspect->has_equal_copy;
	}
}

/* Adds to the counts, by MismatchKind.  Without a condition or writers, no row is fetched. */
void
mismatch_count_all(Comparison *comparison, int64 *counts)
{
	progress_set_phase("listing rows that differ", comparison->digest.target->shape->name);
	comparison->lists_keys =
		has_condition(comparison) || comparison->views.destination->exchange != NULL;
	if (!comparison->lists_keys)
		mismatch_visit_suspects(compare_list(comparison), SUSPECTS_PER_VISIT, count_suspects,
								counts);
	else
		mismatch_visit_all(comparison, count_mismatches, counts);
	for (MismatchKind kind = 0; kind < MISMATCH_KINDS; kind++)
		if (is_intended(comparison->digest.target, kind))
			counts[kind] = 0;
}

Conflict
mismatch_describe(const Comparison *comparison, const Mismatch *mismatch)
{
	static const char *const kinds[] = {[MISMATCH_MISSING] = "missing",
										[MISMATCH_EXTRA] = "extra",
										[MISMATCH_DIFFERENT] = "different"};
	const Shape *shape = comparison->digest.target->shape;
	Conflict conflict = {
		.table_name = shape->name, .kind = kinds[mismatch->kind], .resolution = "resynced"};

	conflict.key = row_as_json(shape, mismatch->key_row, true);
	if (mismatch->subscriber_rows != NULL)
		conflict.local_row =
			remote_row_to_json(mismatch->subscriber_rows, mismatch->subscriber_row);
	if (mismatch->publisher_row != NULL)
		conflict.remote_row = row_as_json(shape, mismatch->publisher_row, false);
	return conflict;
}
