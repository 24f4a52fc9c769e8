/*
 * command.h
 *	  A statement together with its rows.
 */
#ifndef REPLICATE_COMMAND_H
#define REPLICATE_COMMAND_H

#include "apply/destination.h"
#include "format/row.h"

/* The net effect of any number of changes on one row. */
typedef struct NetRow
{
	uint64 sort_key;
	Row origin; /* holds the key by which the subscriber knows the row; NULL if it is new */
	Row latest; /* NULL if it is gone */
} NetRow;

typedef struct Command
{
	Statement *statement; /* NULL for a TRUNCATE */
	List *truncated;	  /* of Target */
	StringInfoData rows;  /* of NetRow */

	/* Set by command_encode() */
	int64 expected_rows;
	Arguments arguments;
	Bytes copy_data;

	int sent; /* rows of an INSERT or bytes of a COPY, while it is sent in slices */
} Command;

extern Command *command_create(Statement *statement);
extern Command *command_for_row(Statement *statement, Row origin, Row latest);
extern void command_encode(Command *command);
extern List *command_targets(const List *commands);
extern void command_check_targets(Destination *destination, const List *targets);
extern bool command_send_slice(Destination *destination, Command *command);
extern void command_send(Destination *destination, Command *command);
extern void command_send_all(Destination *destination, const List *commands);
extern RemoteRows *command_query(Destination *destination, Command *command);
extern RemoteFailure *command_try_all(Destination *destination, const List *commands);
extern bool command_begin_copy(Destination *destination, const Statement *statement, bool freezes,
							   const void *tag);
extern Bitmapset *command_absent_columns(const Target *target, Row row);

static inline void
command_add_row(Command *command, NetRow row)
{
	bytes_put(&command->rows, &row, sizeof(row));
}

static inline int
command_count(const Command *command)
{
	return command->rows.len / (int) sizeof(NetRow);
}

#endif
