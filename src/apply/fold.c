/*
 * fold.c
 *	  Turns a run of changes into a few set-based commands.
 *
 * Each of the publisher's rows is followed through the run by the bytes of its key.  WAL reports
 * any change to those bytes as a change of key, so this is exact even where the key's equality is
 * not bytewise (1.0 and 1.00).  What is left is each row's first and last state, applied as
 * deletes, then updates, then inserts, each sorted by key.
 *
 * That order can trip a unique index where the original order would not, as when two rows swap a
 * value.  The caller then tries shorter runs; a run of one is the original order.
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "apply/exchange.h"
#include "apply/fold.h"

#define LARGEST_SMALL_SEARCH 8
#define LARGEST_INDEXED_SEARCH 256
#define SMALLEST_MERGE 100

typedef struct TrackedRow
{
	NetRow net;
	Target *target;
	Row last_seen;			 /* for a row that came and went */
	Bytes *merged;			 /* by column, once a change has left values to an earlier one */
	struct TrackedRow *twin; /* another live row with the same identity */
	bool is_whole;
	bool changes_key;
} TrackedRow;

typedef struct RowKey
{
	const Target *target;
	Bytes bytes;
} RowKey;

typedef struct LiveRows
{
	RowKey key;
	TrackedRow *row;
	uint32 hash;
	char status;
} LiveRows;

#define SH_PREFIX live
#define SH_ELEMENT_TYPE LiveRows
#define SH_KEY_TYPE RowKey
#define SH_KEY key
#define SH_HASH_KEY(table, k) \
	(hash_bytes((const unsigned char *) (k).bytes.data, (k).bytes.size) ^ \
	 murmurhash32((k).target->shape->relid))
#define SH_EQUAL(table, a, b) ((a).target == (b).target && bytes_equal((a).bytes, (b).bytes))
#define SH_STORE_HASH
#define SH_GET_HASH(table, entry) ((entry)->hash)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

static inline int
compare_rows(const NetRow *a, const NetRow *b)
{
	return (a->sort_key > b->sort_key) - (a->sort_key < b->sort_key);
}

#define ST_SORT sort_rows
#define ST_ELEMENT_TYPE NetRow
#define ST_COMPARE(a, b) compare_rows(a, b)
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

/* A run of changes that may be reordered. */
typedef struct Fold
{
	uint64 serial;
	live_hash *live; /* NULL if no change can concern the row of another */
	TrackedRow *rows;
	int nrows;
	List *commands;
} Fold;

/* The key's values with their sizes, in one piece. */
static Bytes
key_bytes(const Target *target, Row row)
{
	const char *cursor = row_values(row).data;
	const char *start;
	StringInfoData gathered;

	if (target->keys_adjoin)
	{
		for (int i = 0; i < target->keys[0]; i++)
			value_next(&cursor);
		start = cursor;
		for (int i = 0; i < target->nkeys; i++)
			value_next(&cursor);
		return (Bytes){start, (int) (cursor - start)};
	}

	gathered = (StringInfoData){.data = palloc(32), .maxlen = 32};
	for (int i = 0; i < target->nkeys; i++)
		value_copy(&gathered, row_value_at(row, target->keys[i]));
	return bytes_of(&gathered);
}

/* The first bytes of the key, which order most key types much as their index does. */
static uint64
sort_key(Bytes key)
{
	const char *cursor = key.data;
	unsigned char prefix[sizeof(uint64)] = {0};
	int filled = 0;
	uint64 result;

	while (filled < (int) sizeof(prefix) && cursor < key.data + key.size)
	{
		Bytes value = value_next(&cursor);

		for (int i = 0; i < value.size && filled < (int) sizeof(prefix); i++)
			prefix[filled++] = value.data[i];
	}
	memcpy(&result, prefix, sizeof(result));
	return pg_ntoh64(result);
}

static LiveRows *
live_rows(Fold *fold, const Target *target, Bytes key)
{
	bool found;
	LiveRows *entry = live_insert(fold->live, (RowKey){target, key}, &found);

	if (!found)
		entry->row = NULL;
	return entry;
}

/* Copies no value: a large one may be left unchanged by thousands of updates. */
static void
merge(TrackedRow *row, Row newer)
{
	int ncolumns = row->target->shape->ncolumns;

	if (row->merged == NULL)
	{
		row->merged = palloc(ncolumns * sizeof(Bytes));
		row_split(row->net.latest, ncolumns, row->merged);
	}
	row_overlay(newer, ncolumns, row->merged);
}

static void
track(Fold *fold, const Change *change)
{
	Target *target = change->target;
	Row key_row = change_key_row(change);
	Bytes key = key_bytes(target, key_row);
	LiveRows *entry = fold->live != NULL ? live_rows(fold, target, key) : NULL;
	TrackedRow *row;

	if (entry != NULL && entry->row != NULL && change->operation != OPERATION_INSERT)
	{
		row = entry->row;
		entry->row = row->twin;
	}
	else
	{
		row = &fold->rows[fold->nrows++];
		*row = (TrackedRow){.target = target, .net.sort_key = sort_key(key)};
		row->net.origin = change->operation == OPERATION_INSERT ? NULL : key_row;
	}

	row->last_seen = key_row;
	if (change->is_whole || change->new_row == NULL || row->net.latest == NULL)
	{
		row->net.latest = change->new_row;
		row->is_whole = change->is_whole;
		row->merged = NULL;
	}
	else
		merge(row, change->new_row);
	if (change->new_row == NULL)
		return;

	if (change->old_row != NULL)
	{
		Bytes new_key = key_bytes(target, change->new_row);

		if (!bytes_equal(key, new_key))
		{
			row->changes_key = true;
			entry = entry != NULL ? live_rows(fold, target, new_key) : NULL;
		}
	}
	if (entry != NULL)
	{
		row->twin = entry->row;
		entry->row = row;
	}
}

static void
assign(Fold *fold, TrackedRow *row)
{
	StatementForm form = {STATEMENT_INSERT};
	Statement *statement;

	if (row->merged != NULL)
		row->net.latest = row_join(row->merged, row->target->shape->ncolumns);
	if (row->net.origin == NULL && row->net.latest == NULL)
	{
		/* It came and went; but a row with its key on the subscriber is still a conflict. */
		if (!row->target->has_unique_key)
			return;
		form.kind = STATEMENT_FIND;
		row->net.origin = row->last_seen;
	}
	else if (row->net.latest == NULL)
		form.kind = STATEMENT_DELETE;
	else if (row->net.origin != NULL)
	{
		form.kind = STATEMENT_UPDATE;
		form.changes_key = row->changes_key;
		if (!row->is_whole)
			form.absent = command_absent_columns(row->target, row->net.latest);
	}

	statement = statement_for(row->target, form);
	if (statement->fold_serial != fold->serial)
	{
		statement->fold_serial = fold->serial;
		statement->command = command_create(statement);
		fold->commands = lappend(fold->commands, statement->command);
		row->target->commands_in_run++;
	}
	command_add_row(statement->command, row->net);
}

/* Past this, a table without a key is scanned, which is the quicker way without an index. */
static int
largest_search(const Target *target)
{
	for (int i = 0; i < target->nkeys; i++)
		if (target->columns[target->keys[i]].is_plain &&
			target->columns[target->keys[i]].leads_index)
			return LARGEST_INDEXED_SEARCH;
	return LARGEST_SMALL_SEARCH;
}

/*
 * A merge sorts the keys twice, which is quick only if they come in order, as sort_key() has it.
 * It also needs the key's own index, where stale statistics could have a rival read whole.
 */
static bool
is_best_merged(const Target *target, StatementKind kind, int count)
{
	const TargetColumn *key = &target->columns[target->keys[0]];

	if (!target->can_scan_keys || target->keeps_order)
		return false;
	return target->has_rival_index || (kind == STATEMENT_UPDATE && count >= SMALLEST_MERGE &&
									   key->is_plain && key->collation[0] == '\0');
}

/* Chooses what suits the number of rows. */
static void
finish_command(Command *command)
{
	Target *target = command->statement->target;
	StatementForm form = command->statement->form;
	int count = command_count(command);

	if (form.kind == STATEMENT_INSERT && target->can_copy && count >= target->smallest_copy)
		form.kind = STATEMENT_COPY;
	else if (form.kind != STATEMENT_INSERT && !target->has_unique_key)
		form.is_small = count <= largest_search(target);
	else if (form.kind == STATEMENT_UPDATE && count > 1 && target->detour == DETOUR_REPLACE)
		form.kind = STATEMENT_REPLACE;
	else if (form.kind != STATEMENT_INSERT && is_best_merged(target, form.kind, count))
		form.is_merged = true;
	else if (count == 1)
		form.is_single = !target->runs_as_owner && command->statement->nparameters > 0;
	command->statement = statement_for(target, form);
	if (target->has_unique_key)
		sort_rows((NetRow *) command->rows.data, count);
	command_encode(command);
}

/*
 * A COPY waits for all before it, and the next batch cannot be folded meanwhile, so it goes first
 * if its table has no other command.  Rows that keep their key are updated before those that do
 * not: a key that another row moves to must not find that row.
 */
static int
rank_of(const Command *command)
{
	const Statement *statement = command->statement;
	StatementKind kind = statement->form.kind;

	if (kind == STATEMENT_COPY && statement->target->commands_in_run == 1)
		return -1;
	return 2 * (int) (kind == STATEMENT_REPLACE ? STATEMENT_UPDATE : kind) +
		   statement->form.changes_key;
}

static int
compare_commands(const ListCell *a, const ListCell *b)
{
	return rank_of(lfirst(a)) - rank_of(lfirst(b));
}

static bool
needs_tracking(const Change *changes, int count)
{
	for (int i = 1; i < count; i++)
		if (changes[i].operation != changes[0].operation ||
			changes[i].operation == OPERATION_UPDATE)
			return true;
	return false;
}

static List *
fold_run(const Change *changes, int count)
{
	static uint64 last_serial = 0;
	Fold fold = {.serial = ++last_serial, .rows = palloc(count * sizeof(TrackedRow))};
	ListCell *cell;

	if (needs_tracking(changes, count))
		fold.live = live_create(CurrentMemoryContext, count, NULL);
	for (int i = 0; i < count; i++)
		track(&fold, &changes[i]);
	for (int i = 0; i < fold.nrows; i++)
		assign(&fold, &fold.rows[i]);
	if (fold.live != NULL)
		live_destroy(fold.live);
	pfree(fold.rows);

	foreach(cell, fold.commands)
		finish_command(lfirst(cell));
	list_sort(fold.commands, compare_commands);
	foreach(cell, fold.commands)
		((Command *) lfirst(cell))->statement->target->commands_in_run = 0;
	return fold.commands;
}

/* Returns NULL if the change is applied as it is. */
static Command *
routine_command(const Change *change)
{
	StatementForm form = {.kind = STATEMENT_ROUTINE, .operation = change->operation};

	if (change->bypasses_routine ||
		target_routine(change->target, change->operation)->invocation == NULL)
		return NULL;
	return command_for_row(statement_for(change->target, form), change_key_row(change),
						   change->new_row);
}

static bool
is_barrier(const Change *change)
{
	return change->operation == OPERATION_TRUNCATE || change->target->keeps_order ||
		   change->target->detour == DETOUR_IN_ORDER;
}

/* Returns how many of the changes make a run.  One table has one shape throughout a run. */
static int
measure_run(const Change *changes, int count)
{
	static uint64 last_serial = 0;
	uint64 serial = ++last_serial;
	int length;

	for (length = 0; length < count && !is_barrier(&changes[length]); length++)
	{
		Target *target = changes[length].target;

		if (target->run_serial == serial)
			continue;
		for (Target *other = target->other_shape; other != target; other = other->other_shape)
			if (other->run_serial == serial)
				return length;
		target->run_serial = serial;
	}
	return Max(length, 1);
}

/* Returns encoded commands that together have the effect of the changes. */
List *
fold_changes(const Change *changes, int count)
{
	List *commands = NIL;

	if (count > 0 && changes[0].target->is_exchanged)
		return list_make1(exchange_encode(changes, count));
	for (int done = 0; done < count;)
	{
		if (changes[done].operation == OPERATION_TRUNCATE)
		{
			Command *command = command_create(NULL);

			for (; done < count && changes[done].operation == OPERATION_TRUNCATE; done++)
				command->truncated = lappend(command->truncated, changes[done].target);
			commands = lappend(commands, command);
		}
		else
		{
			int length = measure_run(changes + done, count - done);
			Command *call =
				changes[done].target->keeps_order ? routine_command(&changes[done]) : NULL;

			commands = call != NULL ? lappend(commands, call)
									: list_concat(commands, fold_run(changes + done, length));
			done += length;
		}
	}
	return commands;
}

/* A check of the whole table is added only once. */
static List *
add_duplicate_check(List *checks, Target *target, const DeferrableKey *key, const Command *writer)
{
	StatementForm form = {.kind = STATEMENT_FIND_DUPLICATES, .key = key};
	Statement *statement;
	Command *check;

	form.is_small = writer != NULL && key->first_column >= 0 &&
					!bms_is_member(key->first_column, writer->statement->form.absent);
	statement = statement_for(target, form);
	for (int i = 0; !form.is_small && i < list_length(checks); i++)
		if (((Command *) list_nth(checks, i))->statement == statement)
			return checks;
	check = command_create(statement);
	if (form.is_small)
		check->rows = writer->rows;
	command_encode(check);
	return lappend(checks, check);
}

/*
 * Returns commands that fail if the given ones, which must end with a transaction, have left
 * duplicates under a deferrable key.
 */
List *
fold_duplicate_checks(const List *commands)
{
	List *checks = NIL;
	ListCell *cell;
	ListCell *key;

	foreach(cell, commands)
	{
		const Command *command = lfirst(cell);
		const Statement *statement = command->statement;

		if (statement == NULL || statement->form.kind == STATEMENT_DELETE ||
			statement->form.kind == STATEMENT_ROUTINE || statement->form.kind == STATEMENT_FIND)
			continue;
		foreach(key, statement->target->deferrable_keys)
			checks = add_duplicate_check(checks, statement->target, lfirst(key), command);
	}
	return checks;
}

/* The same for whole tables, when the rows that were written are no longer at hand. */
List *
fold_table_checks(const List *targets)
{
	List *checks = NIL;
	ListCell *cell;
	ListCell *key;

	foreach(cell, targets)
		foreach(key, ((Target *) lfirst(cell))->deferrable_keys)
			checks = add_duplicate_check(checks, lfirst(cell), lfirst(key), NULL);
	return checks;
}
