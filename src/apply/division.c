/*
 * division.c
 *	  Divides changes among streams so that no two touch the same row.
 *
 * After a crash, some streams' changes are applied on top of the others' later ones, so they must
 * not meet in an index either.  A table is therefore split by key only if that is its one unique
 * index, and no row moves to another stream's key.  Any other table goes whole to one stream.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/memutils.h"

#include "apply/division.h"

#define SPLIT (-1)
#define UNASSIGNED (-2)

/* So many bits of a key's end are ignored, which keeps neighbours and their pages together. */
#define RUN_BITS 10

/* The result belongs to a memory context of its own, below the current one. */
Division *
division_create(int nstreams)
{
	static uint64 last_serial = 0;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "division", ALLOCSET_SMALL_SIZES);
	Division *division = MemoryContextAlloc(context, sizeof(Division));

	*division = (Division){context, ++last_serial, nstreams};
	return division;
}

/* Subscribers record their shares by this, so it is part of their format. */
int
division_stream_of_key(const Shape *shape, Row row, int nstreams)
{
	const char *cursor = row_values(row).data;
	uint32 hash = 0;
	uint32 tail = 0;

	for (int i = 0; i < shape->ncolumns; i++)
	{
		Bytes value = value_next(&cursor);
		const unsigned char *bytes = (const unsigned char *) value.data;

		if (!shape->columns[i].is_key || value.size < 2)
			continue;
		hash = hash_combine(hash + tail, hash_bytes(bytes, value.size - 2));
		tail = bytes[value.size - 2] << 8 | bytes[value.size - 1];
	}
	return (int) ((hash + (tail >> RUN_BITS)) % nstreams);
}

static bool
changes_stream(const Division *division, const Change *change)
{
	const Shape *shape = change->target->shape;

	return change->old_row != NULL && change->new_row != NULL &&
		   division_stream_of_key(shape, change->old_row, division->nstreams) !=
			   division_stream_of_key(shape, change->new_row, division->nstreams);
}

static bool
has_met_other_shape(const Division *division, const Target *target)
{
	for (const Target *other = target->other_shape; other != target; other = other->other_shape)
		if (other->allotment.division == division->serial)
			return true;
	return false;
}

/*
 * Lists the tables that are new to the division.  Returns false if a change does not fit into it.
 */
static bool
survey(const Division *division, const Change *changes, int count, List **newcomers)
{
	for (int i = 0; i < count; i++)
	{
		Target *target = changes[i].target;
		Allotment *allotment = &target->allotment;

		if (changes[i].operation == OPERATION_TRUNCATE)
			return false;
		if (allotment->division != division->serial)
		{
			/* A trigger or routine may read any table. */
			if (target->keeps_order || has_met_other_shape(division, target))
				return false;
			*allotment = (Allotment){division->serial, UNASSIGNED, target->can_split};
			*newcomers = lappend(*newcomers, target);
		}
		allotment->changes++;
		if (allotment->may_split && changes_stream(division, &changes[i]))
		{
			if (allotment->stream == SPLIT)
				return false;
			allotment->may_split = false;
		}
	}
	return true;
}

/*
 * Only that one checks deferrable keys and lends rights to owners.  Partitions may share a table.
 */
static bool
needs_first_stream(const Target *target)
{
	return target->deferrable_keys != NIL || target->runs_as_owner || target->options.scope != NULL;
}

static int
compare_by_changes(const ListCell *a, const ListCell *b)
{
	int64 first = ((Target *) lfirst(a))->allotment.changes;
	int64 second = ((Target *) lfirst(b))->allotment.changes;

	return (first < second) - (first > second);
}

static void
assign(Division *division, Target *target)
{
	Allotment *allotment = &target->allotment;
	int stream = 0;

	if (allotment->may_split && !needs_first_stream(target))
	{
		allotment->stream = SPLIT;
		division->split_tables = lappend_oid(division->split_tables, target->shape->relid);
		return;
	}
	for (int other = 1; other < division->nstreams && !needs_first_stream(target); other++)
		if (division->loads[other] < division->loads[stream])
			stream = other;
	allotment->stream = stream;
	allotment->may_split = false;
	division->loads[stream] += allotment->changes;
	division->whole_tables[stream] =
		lappend_oid(division->whole_tables[stream], target->shape->relid);
}

static int
stream_of(const Division *division, const Change *change)
{
	const Target *target = change->target;

	if (target->allotment.stream != SPLIT)
		return target->allotment.stream;
	return division_stream_of_key(target->shape, change_key_row(change), division->nstreams);
}

/* Returns a list of commands for each stream, or NIL if the changes cannot be divided. */
List *
division_fold(Division *division, const Change *changes, int count)
{
	StringInfo shares = palloc0(division->nstreams * sizeof(StringInfoData));
	List *newcomers = NIL;
	List *commands = NIL;
	MemoryContext caller;
	ListCell *cell;

	if (!survey(division, changes, count, &newcomers))
		return NIL;
	list_sort(newcomers, compare_by_changes);
	caller = MemoryContextSwitchTo(division->context);
	foreach(cell, newcomers)
		assign(division, lfirst(cell));
	MemoryContextSwitchTo(caller);

	for (int stream = 0; stream < division->nstreams; stream++)
		initStringInfo(&shares[stream]);
	for (int i = 0; i < count; i++)
		bytes_put(&shares[stream_of(division, &changes[i])], &changes[i], sizeof(Change));
	for (int stream = 0; stream < division->nstreams; stream++)
	{
		commands = lappend(commands, fold_changes((Change *) shares[stream].data,
												  shares[stream].len / (int) sizeof(Change)));
		pfree(shares[stream].data);
	}
	return commands;
}
