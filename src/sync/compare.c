/*
 * compare.c
 *	  Finds the rows in which a table differs between two snapshots that should agree.
 *
 * Both sides sum up their buckets at the same time.  Then both list the buckets that differ, in the
 * same order, and the lists are merged, so memory does not grow with the table or the damage.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "optimizer/plancat.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "apply/owner.h"
#include "catalog/role.h"
#include "publisher/cursor.h"
#include "sync/compare.h"
#include "sync/progress.h"

/* The rows of a table without a key are listed whole. */
#define KEYS_PER_FETCH 10000
#define ROWS_PER_FETCH 500

enum
{
	LISTED_IDENTITY,
	LISTED_HASH,
	LISTED_CTID,
	LISTED_KEY
};

typedef struct Cursor
{
	MemoryContext context; /* of the rows */
	CutCursor *here;	   /* NULL for the subscriber's */
	const Rows *rows;
	int row;
	bool is_last_fetch;
	int64 identity;
	int64 hash;
} Cursor;

struct Listing
{
	const Comparison *comparison;
	Remote *remote;
	char *name;		   /* of the subscriber's cursor */
	Cursor cursors[2]; /* by Side */
};

/*
 * Begins the transaction for a comparison.  The lock must come before the snapshot.  Running a
 * query as the table's owner takes writing, but that role can do no harm.
 */
void
compare_begin_reading(Destination *destination, const Target *target)
{
	destination->is_reading = true;
	destination_use_planner(destination, PLANNER_ORDINARY);
	destination_finish_or_raise(destination);
	remote_run(destination->remote,
			   psprintf("BEGIN ISOLATION LEVEL REPEATABLE READ%s; SET LOCAL work_mem = '32MB';"
						" SET LOCAL enable_sort = off; SET LOCAL cursor_tuple_fraction = 1;"
						" LOCK TABLE %s IN ACCESS SHARE MODE",
						target->owner != NULL ? "" : ", READ ONLY", target->relation));
}

/* May be called again.  A listing that is open stays so. */
void
compare_end_reading(Destination *destination)
{
	if (destination->is_reading)
		destination_commit(destination);
	destination_finish_or_raise(destination);
	destination->is_reading = false;
}

/* The caller has locked the table.  condition is SQL on "t". */
Comparison *
compare_begin(Oid relid, Views views, const char *condition)
{
	Comparison *comparison = palloc0(sizeof(Comparison));
	Digest *digest = &comparison->digest;

	comparison->shape = source_shape(relid);
	comparison->views = views;
	comparison->lists_keys = true;
	digest->target = destination_target(views.destination, comparison->shape);

	digest->published = source_condition(views.destination->subscription, digest->target, false);
	digest->condition = condition;
	digest->converts_text =
		strcmp(remote_encoding(views.destination->remote), GetDatabaseEncodingName()) != 0;
	return comparison;
}

/* A filter may call code of the table's owner, which must not get the caller's rights. */
static Oid
owned_table(const Comparison *comparison)
{
	return comparison->digest.published ? comparison->digest.target->shape->relid : InvalidOid;
}

static Rows *
query_here(const Comparison *comparison, const char *sql)
{
	return cursor_query(&comparison->views.cut, owned_table(comparison), sql);
}

static void
query_both(const Comparison *comparison, char *(*build)(const Digest *, Side), const Rows **results)
{
	Destination *destination = comparison->views.destination;

	owner_start_query(destination, comparison->digest.target,
					  build(&comparison->digest, SIDE_SUBSCRIBER));
	results[SIDE_PUBLISHER] = query_here(comparison, build(&comparison->digest, SIDE_PUBLISHER));
	results[SIDE_SUBSCRIBER] =
		remote_as_rows(owner_end_query(destination, comparison->digest.target));
}

void
compare_counts(Comparison *comparison)
{
	const Rows *results[2];

	progress_set_phase("counting rows", comparison->digest.target->shape->name);
	query_both(comparison, digest_count_query, results);
	for (Side side = SIDE_PUBLISHER; side <= SIDE_SUBSCRIBER; side++)
		comparison->rows[side] = rows_integer(results[side], 0, "count");
	progress_advance(0, comparison->rows[SIDE_PUBLISHER]);
}

static void
choose_buckets(Comparison *comparison)
{
	char *bounds_query = digest_bounds_query(&comparison->digest);

	digest_choose_buckets(&comparison->digest,
						  source_estimate_rows(comparison->digest.target->shape->relid),
						  bounds_query ? query_here(comparison, bounds_query) : NULL);
}

/* Counts the rows, and finds the buckets that differ. */
void
compare_digests(Comparison *comparison)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "digests", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	const Rows *results[2];
	const char **digests[2];

	progress_set_phase("comparing checksums", comparison->digest.target->shape->name);
	choose_buckets(comparison);
	query_both(comparison, digest_sums_query, results);
	for (Side side = SIDE_PUBLISHER; side <= SIDE_SUBSCRIBER; side++)
	{
		const Rows *rows = results[side];

		digests[side] = palloc0(comparison->digest.nbuckets * sizeof(char *));
		for (int row = 0; row < rows->count; row++)
		{
			int64 bucket = rows_integer(rows, row, "bucket");

			if (bucket < 0 || bucket >= comparison->digest.nbuckets)
				elog(ERROR, "bucket " INT64_FORMAT " is out of range", bucket);
			comparison->rows[side] += rows_integer(rows, row, "count");
			digests[side][bucket] =
				psprintf("%s %s", rows_text(rows, row, "count"), rows_text(rows, row, "sum"));
		}
	}
	MemoryContextSwitchTo(caller);
	for (int bucket = comparison->digest.nbuckets - 1; bucket >= 0; bucket--)
	{
		const char *here = digests[SIDE_PUBLISHER][bucket];
		const char *there = digests[SIDE_SUBSCRIBER][bucket];

		if (strcmp(here ? here : "", there ? there : "") != 0)
			comparison->differing_buckets = bms_add_member(comparison->differing_buckets, bucket);
	}
	MemoryContextDelete(context);
	progress_advance(0, comparison->rows[SIDE_PUBLISHER]);
}

static bool
is_exhausted(const Cursor *cursor)
{
	return cursor->rows == NULL || cursor->row >= cursor->rows->count;
}

static const char *
listed_value(const Cursor *cursor, int column)
{
	if (column >= cursor->rows->ncolumns)
		remote_report_nonsense();
	return cursor->rows->values[cursor->row * cursor->rows->ncolumns + column];
}

static void
advance(const Listing *listing, Cursor *cursor)
{
	cursor->row++;
	if (is_exhausted(cursor) && !cursor->is_last_fetch)
	{
		bool has_key = listing->comparison->digest.target->shape->identity == IDENTITY_KEY;
		int count = has_key ? KEYS_PER_FETCH : ROWS_PER_FETCH;
		MemoryContext caller = MemoryContextSwitchTo(cursor->context);

		MemoryContextReset(cursor->context);
		cursor->rows =
			cursor->here
				? cursor_fetch(cursor->here, count)
				: remote_as_rows(pipeline_query(listing->remote,
												psprintf("FETCH %d FROM %s", count, listing->name),
												(Arguments){0}));
		cursor->row = 0;
		cursor->is_last_fetch = cursor->rows->count < count;
		MemoryContextSwitchTo(caller);
	}
	if (is_exhausted(cursor))
		return;
	if (listed_value(cursor, LISTED_IDENTITY) == NULL || listed_value(cursor, LISTED_HASH) == NULL)
		remote_report_nonsense();
	cursor->identity = pg_strtoint64(listed_value(cursor, LISTED_IDENTITY));
	cursor->hash = pg_strtoint64(listed_value(cursor, LISTED_HASH));
}

static Listing *
open_listing(const Comparison *comparison, Views views, const char *name, const char *here,
			 const char *there)
{
	Listing *listing = palloc0(sizeof(Listing));

	listing->comparison = comparison;
	listing->remote = views.destination->remote;
	listing->name = pstrdup(name);
	destination_use_planner(views.destination, PLANNER_ORDINARY);
	there = owner_materialize(views.destination, comparison->digest.target, there,
							  digest_listed_types(&comparison->digest));
	pipeline_run(listing->remote,
				 psprintf("DECLARE %s NO SCROLL CURSOR WITH HOLD FOR %s", name, there),
				 NO_PARAMETERS, NULL);
	listing->cursors[SIDE_PUBLISHER].here = cursor_open(&views.cut, owned_table(comparison), here);
	for (Side side = SIDE_PUBLISHER; side <= SIDE_SUBSCRIBER; side++)
	{
		listing->cursors[side].context =
			AllocSetContextCreate(CurrentMemoryContext, "listing", ALLOCSET_DEFAULT_SIZES);
		advance(listing, &listing->cursors[side]);
	}
	return listing;
}

/* Lists the buckets that differ. */
Listing *
compare_list(const Comparison *comparison)
{
	const Bitmapset *buckets = comparison->differing_buckets;

	if (bms_is_empty(buckets))
		return palloc0(sizeof(Listing));
	return open_listing(comparison, comparison->views, "buckets",
						digest_list_query(&comparison->digest, SIDE_PUBLISHER, buckets),
						digest_list_query(&comparison->digest, SIDE_SUBSCRIBER, buckets));
}

/*
 * Rows without a key cannot be looked up.  This counts the suspects' copies again instead, in views
 * that may be later, and without the condition, which the two sides need not read alike.
 */
List *
compare_list_again(const Comparison *comparison, Views views, const List *suspects)
{
	StringInfo identities = makeStringInfo();
	Listing *listing;
	List *current;
	ListCell *cell;

	foreach(cell, suspects)
		appendStringInfo(identities, "%s" INT64_FORMAT, identities->len > 0 ? "," : "",
						 ((Suspect *) lfirst(cell))->identity);
	listing =
		open_listing(comparison, views, "suspects",
					 digest_lookup_query(&comparison->digest, SIDE_PUBLISHER, identities->data),
					 digest_lookup_query(&comparison->digest, SIDE_SUBSCRIBER, identities->data));
	current = compare_next_suspects(listing, list_length(suspects));
	compare_end_listing(listing);
	return current;
}

void
compare_end_listing(Listing *listing)
{
	if (listing->comparison == NULL)
		return;
	pipeline_run(listing->remote, psprintf("CLOSE %s", listing->name), NO_PARAMETERS, NULL);
	cursor_close(listing->cursors[SIDE_PUBLISHER].here);
	for (Side side = SIDE_PUBLISHER; side <= SIDE_SUBSCRIBER; side++)
		MemoryContextDelete(listing->cursors[side].context);
}

static Row
listed_key(const Shape *shape, const Cursor *cursor)
{
	StringInfoData out = {.data = palloc(64), .maxlen = 64};
	int start = bytes_begin_sized(&out);
	int column = LISTED_KEY;

	for (int i = 0; i < shape->ncolumns; i++)
	{
		if (shape->columns[i].is_key)
			value_encode_text(shape->columns[i].binary_type, listed_value(cursor, column++), &out);
		else
			bytes_put32(&out, VALUE_ABSENT);
	}
	bytes_end_sized(&out, start);
	return out.data;
}

/* Notes a row that has no equal on the other side. */
static void
note_unmatched(Suspect *suspect, const Listing *listing, Side side)
{
	const Comparison *comparison = listing->comparison;
	const Cursor *cursor = &listing->cursors[side];

	if (suspect->key_row == NULL)
		suspect->key_row =
			comparison->lists_keys ? listed_key(comparison->digest.target->shape, cursor) : "";
	if (side == SIDE_PUBLISHER && comparison->lists_surplus)
		suspect->surplus = lappend(suspect->surplus,
								   DatumGetPointer(DirectFunctionCall1(
									   tidin, CStringGetDatum(listed_value(cursor, LISTED_CTID)))));
}

/* Reads the rows with the next identity.  The result has a key row if they differ. */
static Suspect
merge_identity(Listing *listing)
{
	Cursor *here = &listing->cursors[SIDE_PUBLISHER];
	Cursor *there = &listing->cursors[SIDE_SUBSCRIBER];
	bool starts_here =
		is_exhausted(there) || (!is_exhausted(here) && here->identity < there->identity);
	int64 identity = starts_here ? here->identity : there->identity;
	Suspect suspect = {.identity = identity};

	for (;;)
	{
		bool takes_here = !is_exhausted(here) && here->identity == identity;
		bool takes_there = !is_exhausted(there) && there->identity == identity;

		if (!takes_here && !takes_there)
			return suspect;
		if (takes_here && takes_there && here->hash != there->hash)
		{
			takes_here = here->hash < there->hash;
			takes_there = !takes_here;
		}
		if (takes_here && takes_there)
			suspect.has_equal_copy = true;
		else
			note_unmatched(&suspect, listing, takes_here ? SIDE_PUBLISHER : SIDE_SUBSCRIBER);
		suspect.copies[SIDE_PUBLISHER] += takes_here;
		suspect.copies[SIDE_SUBSCRIBER] += takes_there;
		if (takes_here)
			advance(listing, here);
		if (takes_there)
			advance(listing, there);
	}
}

/* Returns up to limit suspects, and NIL at the end. */
List *
compare_next_suspects(Listing *listing, int limit)
{
	List *suspects = NIL;

	while (list_length(suspects) < limit && !(is_exhausted(&listing->cursors[SIDE_PUBLISHER]) &&
											  is_exhausted(&listing->cursors[SIDE_SUBSCRIBER])))
	{
		Suspect suspect = merge_identity(listing);

		CHECK_FOR_INTERRUPTS();
		if (suspect.key_row != NULL)
			suspects =
				lappend(suspects, memcpy(palloc(sizeof(Suspect)), &suspect, sizeof(Suspect)));
	}
	return suspects;
}
