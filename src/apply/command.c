/*
 * command.c
 *	  A statement together with its rows.
 *
 * Encoding is apart from sending, so that one batch is encoded while the subscriber works on the
 * one before.  An INSERT can be split anywhere, so it is encoded in slices as it is sent.  That
 * spares the kernel providing fresh memory for a second and a third copy of the batch.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "apply/command.h"
#include "apply/exchange.h"
#include "apply/owner.h"
#include "apply/sequences.h"

/* Each set of unchanged large columns needs a statement of its own, and there can be very many. */
#define MOST_STATEMENTS 500

#define SLICE_SIZE (256 * 1024)

/* A partitioned table with a foreign key must be truncated along with its partitions. */
static const char truncate_block[] =
	"DECLARE leaves regclass[] := ARRAY[%s]; BEGIN EXECUTE 'TRUNCATE ' || ("
	"SELECT string_agg(CASE relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || oid::regclass, ', ')"
	" FROM pg_class c WHERE oid = ANY (leaves) OR relkind = 'p'"
	" AND oid IN (SELECT conrelid FROM pg_constraint WHERE confrelid = ANY (leaves))"
	" AND NOT EXISTS (SELECT FROM pg_partition_tree(c.oid) WHERE isleaf AND relid <> ALL (leaves))"
	"); END";

/* To an apply routine, TRUNCATE is a delete of each row. */
static const char routine_block[] =
	"DECLARE old %s; BEGIN FOR old IN SELECT * FROM %s WHERE %s LOOP"
	" PERFORM pg_catalog.set_config('search_path', %s, true); EXECUTE %s USING old; END LOOP;"
	" PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true); END";

Command *
command_create(Statement *statement)
{
	Command *command = palloc0(sizeof(Command));

	command->statement = statement;
	command->rows.maxlen = 4 * sizeof(NetRow);
	command->rows.data = palloc(command->rows.maxlen);
	return command;
}

Command *
command_for_row(Statement *statement, Row origin, Row latest)
{
	Command *command = command_create(statement);

	command_add_row(command, (NetRow){.origin = origin, .latest = latest});
	command_encode(command);
	return command;
}

Bitmapset *
command_absent_columns(const Target *target, Row row)
{
	const char *cursor = row_values(row).data;
	Bitmapset *absent = NULL;

	for (int i = 0; i < target->shape->ncolumns; i++)
		if (value_next(&cursor).size == VALUE_ABSENT)
			absent = bms_add_member(absent, i);
	return absent;
}

/* The binary form of a one-dimensional array is this header and then the values as we have them. */
static void
begin_array(StringInfo array, Oid element_type, int length)
{
	initStringInfo(array);
	bytes_put32(array, 1);
	bytes_put32(array, true);
	bytes_put32(array, element_type);
	bytes_put32(array, length);
	bytes_put32(array, 1);
}

/* Like any value, the result is preceded by its size. */
static Bytes
convert_to_text(Oid binary_type, Bytes value)
{
	bool began = catalog_begin();
	char *text = value_to_text(binary_type, value);
	int room = (int) (sizeof(int32) + strlen(text) + 1);
	StringInfoData sized = {.data = palloc(room), .maxlen = room};
	const char *cursor;

	bytes_put_string(&sized, text);
	pfree(text);
	catalog_end(began);
	cursor = sized.data;
	return value_next(&cursor);
}

/* Returns one of the row's values as the subscriber takes it. */
static inline Bytes
wire_value(const Target *target, int column, Bytes value)
{
	if (unlikely(value.size == VALUE_ABSENT))
		bytes_report_damage();
	if (unlikely(target->columns[column].is_converted) && value.size >= 0)
		return convert_to_text(target->shape->columns[column].binary_type, value);
	return value;
}

/* Sets a value for each parameter.  scratch has room for two rows' values. */
static inline void
pick_values(const Statement *statement, const NetRow *row, Bytes *scratch, Bytes *values)
{
	const Target *target = statement->target;
	const Parameter *parameters = statement->parameters;
	Bytes *origin = scratch;
	Bytes *latest = scratch + target->shape->ncolumns;

	/* Those of the origin come first. */
	if (parameters[0].is_origin)
		row_split(row->origin, target->shape->ncolumns, origin);
	if (!parameters[statement->nparameters - 1].is_origin)
		row_split(row->latest, target->shape->ncolumns, latest);
	for (int i = 0; i < statement->nparameters; i++)
		values[i] = wire_value(target, parameters[i].column,
							   (parameters[i].is_origin ? origin : latest)[parameters[i].column]);
}

static Arguments
encode_single(const Statement *statement, const NetRow *row)
{
	int count = statement->nparameters;
	Bytes *picked = palloc(sizeof(Bytes) * (count + 2 * statement->target->shape->ncolumns));
	const char **values = palloc(count * sizeof(char *));
	int *sizes = palloc(count * sizeof(int));

	pick_values(statement, row, picked + count, picked);
	for (int i = 0; i < count; i++)
	{
		values[i] = picked[i].size < 0 ? NULL : picked[i].data;
		sizes[i] = picked[i].size;
	}
	pfree(picked);
	return (Arguments){count, values, sizes};
}

static Arguments
encode_arrays(const Statement *statement, const NetRow *rows, int count)
{
	const Target *target = statement->target;
	int narrays = Max(statement->nparameters, 1);
	StringInfo arrays = palloc(narrays * sizeof(StringInfoData));
	Bytes *picked = palloc(sizeof(Bytes) * (narrays + 2 * target->shape->ncolumns));
	const char **values = palloc(narrays * sizeof(char *));
	int *sizes = palloc(narrays * sizeof(int));

	for (int i = 0; i < statement->nparameters; i++)
		begin_array(&arrays[i], target->columns[statement->parameters[i].column].wire_type, count);

	/* A statement without columns still needs to know the number of rows. */
	if (statement->nparameters == 0)
		begin_array(&arrays[0], BOOLOID, count);
	for (int row = 0; row < count; row++)
	{
		if (statement->nparameters == 0)
			bytes_put32(&arrays[0], VALUE_NULL);
		else
			pick_values(statement, &rows[row], picked + narrays, picked);
		for (int i = 0; i < statement->nparameters; i++)
			value_copy(&arrays[i], picked[i]);
	}
	for (int i = 0; i < narrays; i++)
	{
		values[i] = arrays[i].data;
		sizes[i] = arrays[i].len;
	}
	return (Arguments){narrays, values, sizes};
}

/* Appends a row as binary COPY wants it. */
static void
append_copy_tuple(const Statement *statement, Row row, StringInfo out)
{
	const Target *target = statement->target;
	Bytes values = row_values(row);

	bytes_put16(out, statement->nparameters);
	if (statement->nparameters == target->shape->ncolumns)
	{
		bytes_put(out, values.data, values.size);
		return;
	}
	for (int i = 0; i < target->shape->ncolumns; i++)
	{
		Bytes value = value_next(&values.data);

		if (!target->columns[i].is_generated)
			value_copy(out, value);
	}
}

static void
encode_copy_data(Command *command)
{
	const NetRow *rows = (NetRow *) command->rows.data;
	StringInfoData data;

	initStringInfo(&data);
	for (int row = 0; row < command_count(command); row++)
		append_copy_tuple(command->statement, rows[row].latest, &data);
	command->copy_data = bytes_of(&data);
}

void
command_encode(Command *command)
{
	StatementKind kind = command->statement->form.kind;

	if (kind == STATEMENT_COPY)
		encode_copy_data(command);
	else if (command->statement->form.is_single)
		command->arguments = encode_single(command->statement, (NetRow *) command->rows.data);
	else if (kind != STATEMENT_INSERT)
		command->arguments = encode_arrays(command->statement, (NetRow *) command->rows.data,
										   command_count(command));

	/* An insert fails with an error, and what a trigger makes of the row is its own affair. */
	if (kind == STATEMENT_INSERT || kind == STATEMENT_COPY || kind == STATEMENT_ROUTINE ||
		kind == STATEMENT_PROBE)
		command->expected_rows = ANY_ROW_COUNT;
	else if (kind == STATEMENT_FIND || kind == STATEMENT_FIND_DUPLICATES)
		command->expected_rows = 0;
	else
		command->expected_rows = command_count(command);
}

/* Returns NULL if TRUNCATE is the right statement. */
static char *
emptying_statement(const Target *target)
{
	const char *invocation = target->on_delete.invocation;

	if (invocation != NULL)
		return psprintf("DO %s",
						quote_literal_cstr(psprintf(
							routine_block, target->name, target->relation, target_scope(target),
							quote_literal_cstr(target->on_delete.search_path),
							quote_literal_cstr(psprintf("%s($1)", invocation)))));
	if (target->options.scope != NULL)
		return psprintf("DELETE FROM %s WHERE %s", target->relation, target->options.scope);
	return NULL;
}

/*
 * Of a table's code, TRUNCATE runs only triggers with the caller's rights.  Foreign keys may tie
 * the table to others, so all of such an owner's go together.
 */
static const char *
truncating_role(const List *targets, const Target *target)
{
	ListCell *cell;

	foreach(cell, targets)
	{
		const Target *other = lfirst(cell);

		if (other->keeps_order && other->runs_as_owner && target->owner != NULL &&
			strcmp(other->owner, target->owner) == 0)
			return target->owner;
	}
	return NULL;
}

/* Truncates those of the targets that the first one's role does, and returns the others. */
static List *
truncate_as_one_role(Destination *destination, const Command *command, const List *targets)
{
	const char *role = truncating_role(targets, linitial(targets));
	StringInfo names = makeStringInfo();
	List *others = NIL;
	ListCell *cell;

	foreach(cell, targets)
	{
		Target *target = lfirst(cell);

		if (role != NULL ? target->owner != NULL && strcmp(target->owner, role) == 0
						 : truncating_role(targets, target) == NULL)
			append_item(names, ", ", quote_literal_cstr(target->name));
		else
			others = lappend(others, target);
	}
	owner_run(destination, role, ((Target *) linitial(targets))->owner_needs,
			  psprintf("DO %s", quote_literal_cstr(psprintf(truncate_block, names->data))),
			  command);
	return others;
}

static void
send_truncate(Destination *destination, const Command *command)
{
	List *left = NIL;
	ListCell *cell;

	destination_use_planner(destination, PLANNER_ORDINARY);
	foreach(cell, command->truncated)
	{
		char *statement = emptying_statement(lfirst(cell));

		if (statement != NULL)
			owner_run_on(destination, lfirst(cell), statement, command);
		else
			left = lappend(left, lfirst(cell));
	}
	while (left != NIL)
		left = truncate_as_one_role(destination, command, left);
}

bool
command_begin_copy(Destination *destination, const Statement *statement, bool freezes,
				   const void *tag)
{
	char *sql =
		psprintf("%s (FORMAT binary%s)", statement->prepared.sql, freezes ? ", FREEZE" : "");

	return pipeline_begin_copy(destination->remote, sql, tag);
}

static bool
send_copy_slice(Destination *destination, Command *command)
{
	int size = Min(command->copy_data.size - command->sent, SLICE_SIZE);

	if (command->sent == 0)
		destination_use_planner(destination, command->statement->planner);
	if (command->sent == 0 && !command_begin_copy(destination, command->statement, false, command))
		return false;
	pipeline_put_copy(destination->remote, (Bytes){command->copy_data.data + command->sent, size});
	command->sent += size;
	if (command->sent < command->copy_data.size)
		return true;
	pipeline_end_copy(destination->remote);
	return false;
}

static void
set_search_path(Destination *destination, const char *path)
{
	destination->set_search_path.sql = "SELECT pg_catalog.set_config('search_path', $1, true)";
	pipeline_execute(destination->remote, &destination->set_search_path,
					 (Arguments){PARAMETERS(path)}, ANY_ROW_COUNT, NULL);
}

static void
send_statement(Destination *destination, const Command *command, Arguments arguments)
{
	Statement *statement = command->statement;
	bool is_routine = statement->form.kind == STATEMENT_ROUTINE;

	destination_use_planner(destination, statement->planner);
	if (statement->target->runs_as_owner)
	{
		owner_execute(destination, statement, arguments, command->expected_rows, command);
		return;
	}
	if (is_routine)
		set_search_path(destination,
						target_routine(statement->target, statement->form.operation)->search_path);
	pipeline_execute(destination->remote, &statement->prepared, arguments, command->expected_rows,
					 command);
	if (is_routine)
		set_search_path(destination, "pg_catalog, pg_temp");
}

static bool
send_insert_slice(Destination *destination, Command *command)
{
	const NetRow *rows = (NetRow *) command->rows.data;
	int first = command->sent;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "slice", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Arguments arguments;

	for (int64 size = 0; command->sent < command_count(command) && size < (int64) SLICE_SIZE;)
		size += row_size(rows[command->sent++].latest);
	arguments = encode_arrays(command->statement, rows + first, command->sent - first);
	MemoryContextSwitchTo(caller);
	send_statement(destination, command, arguments);
	MemoryContextDelete(context);
	return command->sent < command_count(command);
}

/* Says whether more slices follow.  The caller has checked the target. */
bool
command_send_slice(Destination *destination, Command *command)
{
	bool has_more = false;

	if (command->statement == NULL)
		send_truncate(destination, command);
	else if (command->statement->form.kind == STATEMENT_COPY)
		has_more = send_copy_slice(destination, command);
	else if (command->statement->form.kind == STATEMENT_INSERT &&
			 !command->statement->form.is_single)
		has_more = send_insert_slice(destination, command);
	else
		send_statement(destination, command, command->arguments);
	if (!has_more)
		command->sent = 0;
	return has_more;
}

void
command_send(Destination *destination, Command *command)
{
	while (command_send_slice(destination, command))
		pipeline_flush(destination->remote);
}

static List *
add_target(List *targets, Target *target, uint64 serial)
{
	if (target->send_serial == serial)
		return targets;
	target->send_serial = serial;
	return lappend(targets, target);
}

List *
command_targets(const List *commands)
{
	static uint64 serial = 0;
	List *targets = NIL;
	ListCell *cell;
	ListCell *truncated;

	serial++;
	foreach(cell, commands)
	{
		const Command *command = lfirst(cell);

		if (command->statement != NULL)
			targets = add_target(targets, command->statement->target, serial);
		foreach(truncated, command->truncated)
			targets = add_target(targets, lfirst(truncated), serial);
	}
	return targets;
}

/* Sends what must precede their commands in a transaction. */
void
command_check_targets(Destination *destination, const List *targets)
{
	ListCell *cell;

	foreach(cell, targets)
		destination->is_worn |=
			list_length(((Target *) lfirst(cell))->statements) > MOST_STATEMENTS;
	destination_check_targets(destination, targets);
}

/* Needs a transaction block. */
void
command_send_all(Destination *destination, const List *commands)
{
	List *targets;
	ListCell *cell;

	if (exchange_delivers(destination))
	{
		exchange_send(destination, commands);
		return;
	}
	targets = command_targets(commands);
	command_check_targets(destination, targets);
	sequences_follow(destination, targets);
	foreach(cell, commands)
		command_send(destination, lfirst(cell));
}

/* Runs a command that selects rows, and returns them. */
RemoteRows *
command_query(Destination *destination, Command *command)
{
	destination_use_planner(destination, command->statement->planner);
	return owner_query_statement(destination, command->statement, command->arguments);
}

/* Runs commands in a savepoint of the open transaction, which is rolled back if one fails. */
RemoteFailure *
command_try_all(Destination *destination, const List *commands)
{
	Remote *remote = destination->remote;
	RemoteFailure *failure;

	pipeline_run(remote, "SAVEPOINT attempt", NO_PARAMETERS, NULL);
	command_send_all(destination, commands);
	failure = pipeline_finish(remote);

	if (failure != NULL)
	{
		destination_raise_unless_in_data(destination, failure);
		destination_roll_back(destination, "attempt");
	}
	pipeline_run(remote, "RELEASE attempt", NO_PARAMETERS, NULL);
	return failure;
}
