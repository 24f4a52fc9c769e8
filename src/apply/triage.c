/*
 * triage.c
 *	  Repairs all the simple conflicts of a batch at once.
 *
 * Where rows are independent of each other, only the first change of a key can find that it is
 *missing or taken.  One query for each table finds those, and the batch is applied with them
 *repaired.  This is only a shortcut: if anything else is wrong, it is undone and the batch is taken
 *apart.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/repair.h"
#include "apply/triage.h"

/* The keys of one table that the subscriber is asked about */
typedef struct Probe
{
	Target *target; /* hash key */
	Command *command;
	RemoteRows *answer;
	const char *verdicts; /* those that have not been read */
} Probe;

static HTAB *
create_hash(const char *name, long count, Size key_size, Size entry_size)
{
	HASHCTL options = {.keysize = key_size, .entrysize = entry_size, .hcxt = CurrentMemoryContext};

	return hash_create(name, count, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

/* Where an operation is ignored, a missing row may be no conflict. */
static bool
is_eligible(const Destination *destination, const Target *target)
{
	return target->can_split && target->other_shape == target && target->options.scope == NULL &&
		   !target->runs_as_owner && !article_has_routines(&target->options) &&
		   destination_route(destination, target->shape->relid)->repairs_conflicts;
}

bool
triage_is_possible(const Destination *destination, const Batch *batch)
{
	bool has_candidate = false;

	for (int i = 0; i < batch->nchanges; i++)
	{
		const Change *change = &batch->changes[i];

		if (change->operation == OPERATION_TRUNCATE || change->target->keeps_order)
			return false;
		has_candidate = has_candidate || is_eligible(destination, change->target);
	}
	return has_candidate && batch->nchanges > 1 && destination->joins == NULL;
}

/* A collision of hashes only leaves a conflict unrepaired. */
static bool
is_new_key(HTAB *seen, const Shape *shape, Row row)
{
	uint64 key[] = {shape->relid, row_hash_key(shape, row)};
	bool found;

	hash_search(seen, key, HASH_ENTER, &found);
	return !found;
}

static bool
is_simple_first_change(HTAB *seen, const Change *change)
{
	const Shape *shape = change->target->shape;
	bool is_first = is_new_key(seen, shape, change_key_row(change));

	if (change->old_row != NULL && change->new_row != NULL &&
		row_hash_key(shape, change->old_row) != row_hash_key(shape, change->new_row))
	{
		is_new_key(seen, shape, change->new_row);
		return false;
	}
	return is_first && !change->bypasses_routine && (change->new_row == NULL || change->is_whole);
}

/* Returns for each change the probe that has its key, or NULL. */
static Probe **
plan_probes(const Destination *destination, const Batch *batch, List **probes)
{
	HTAB *seen = create_hash("keys", batch->nchanges, 2 * sizeof(uint64), 2 * sizeof(uint64));
	HTAB *by_target = create_hash("probes", 16, sizeof(Target *), sizeof(Probe));
	Probe **probe_of = palloc0(batch->nchanges * sizeof(Probe *));

	for (int i = 0; i < batch->nchanges; i++)
	{
		const Change *change = &batch->changes[i];
		bool found;

		if (!is_eligible(destination, change->target) || !is_simple_first_change(seen, change))
			continue;
		probe_of[i] = hash_search(by_target, &change->target, HASH_ENTER, &found);
		if (!found)
		{
			probe_of[i]->command =
				command_create(statement_for(change->target, (StatementForm){STATEMENT_PROBE}));
			*probes = lappend(*probes, probe_of[i]);
		}
		command_add_row(probe_of[i]->command, (NetRow){.origin = change_key_row(change)});
	}
	return probe_of;
}

static bool
run_probes(Destination *destination, const List *probes)
{
	List *targets = NIL;
	ListCell *cell;

	foreach(cell, probes)
		targets = lappend(targets, ((Probe *) lfirst(cell))->target);
	destination_check_targets(destination, targets);
	foreach(cell, probes)
	{
		Probe *probe = lfirst(cell);

		command_encode(probe->command);
		command_send(destination, probe->command);
		pipeline_keep_rows(destination->remote, &probe->answer);
	}
	if (pipeline_finish(destination->remote) != NULL)
		return false;
	foreach(cell, probes)
	{
		Probe *probe = lfirst(cell);

		probe->verdicts = remote_string(probe->answer, 0, "found");
		if (strlen(probe->verdicts) != command_count(probe->command))
			remote_report_nonsense();
	}
	return true;
}

/* Sends the records of the conflicts, which it lists, and returns the commands that are left. */
static List *
repair_all(Destination *destination, const Batch *batch, Probe **probe_of, List **conflicts)
{
	Change *changes = palloc(batch->nchanges * sizeof(Change));
	bool began = catalog_begin();
	List *commands = NIL;
	int transaction = 0;
	int count = 0;

	for (int i = 0; i < batch->nchanges; i++)
	{
		Change change = batch->changes[i];

		while (batch_end_of(batch, transaction) <= i)
			transaction++;
		if (probe_of[i] != NULL &&
			(*probe_of[i]->verdicts++ == 't') == (change.operation == OPERATION_INSERT))
		{
			*conflicts = lappend(*conflicts, &batch->changes[i]);
			if (!repair_ahead(destination, &change, &batch->transactions[transaction].position))
				continue;
		}
		changes[count++] = change;
	}
	if (*conflicts != NIL)
		commands = fold_changes(changes, count);
	if (!batch->is_part)
		commands = list_concat(commands, fold_duplicate_checks(commands));
	catalog_end(began);
	return commands;
}

static bool
attempt(Destination *destination, const Batch *batch)
{
	List *probes = NIL;
	List *conflicts = NIL;
	Probe **probe_of = plan_probes(destination, batch, &probes);
	ListCell *cell;

	if (!run_probes(destination, probes))
		return false;
	command_send_all(destination, repair_all(destination, batch, probe_of, &conflicts));
	if (pipeline_finish(destination->remote) != NULL)
		return false;
	foreach(cell, conflicts)
	{
		const Change *change = lfirst(cell);
		Route *route = destination_route(destination, change->target->shape->relid);

		route->rows_restored += change->operation == OPERATION_UPDATE;
		route->rows_replaced += change->operation == OPERATION_INSERT;
	}
	return conflicts != NIL;
}

/*
 * Applies a batch that has failed, in the open transaction.  Returns false if it has done nothing.
 */
bool
triage_apply(Destination *destination, const Batch *batch)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "triage", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	bool succeeded;

	pipeline_run(destination->remote, "SAVEPOINT triage", NO_PARAMETERS, NULL);
	destination_finish_or_raise(destination);
	succeeded = attempt(destination, batch);
	if (!succeeded)
		destination_roll_back(destination, "triage");
	pipeline_run(destination->remote, "RELEASE triage", NO_PARAMETERS, NULL);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return succeeded;
}
