/*
 * recovery.c
 *	  What SQL needs to know of the server's and the queue's past.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xlog.h"
#include "common/controldata_utils.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"

#include "api/api.h"
#include "api/recovery.h"
#include "catalog/publisher.h"
#include "queue/reader.h"

PG_FUNCTION_INFO_V1(replicate_checkpoint_at_start);
PG_FUNCTION_INFO_V1(replicate_started_from_backup);
PG_FUNCTION_INFO_V1(replicate_queue_head);
PG_FUNCTION_INFO_V1(replicate_queue_continues);
PG_FUNCTION_INFO_V1(replicate_next_commit_time);

static XLogRecPtr checkpoint_at_start = InvalidXLogRecPtr;
static bool started_from_backup = false;

static bool
has_file(const char *name)
{
	return access(psprintf("%s/%s", DataDir, name), F_OK) == 0;
}

/* Call this in the postmaster, before any WAL is written. */
void
api_note_server_start(void)
{
	bool is_intact;
	ControlFileData *control = get_controlfile(DataDir, &is_intact);

	checkpoint_at_start = control->checkPoint;
	pfree(control);
	started_from_backup = has_file(BACKUP_LABEL_FILE) || has_file(RECOVERY_SIGNAL_FILE) ||
						  has_file(STANDBY_SIGNAL_FILE);
}

Datum
replicate_checkpoint_at_start(PG_FUNCTION_ARGS)
{
	PG_RETURN_LSN(checkpoint_at_start);
}

Datum
replicate_started_from_backup(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(started_from_backup);
}

Datum
replicate_queue_head(PG_FUNCTION_ARGS)
{
	QueueRow head;

	current_publisher = PG_GETARG_INT32(0);
	if (!queue_read_head(&head))
		PG_RETURN_NULL();
	PG_RETURN_LSN(head.last.lsn);
}

/* Does the queue know what follows an LSN, or is it yet to learn that? */
Datum
replicate_queue_continues(PG_FUNCTION_ARGS)
{
	Position position;

	current_publisher = PG_GETARG_INT32(1);
	PG_RETURN_BOOL(queue_find_position(PG_GETARG_LSN(0), &position));
}

/* About when the first transaction after an LSN committed; NULL if none is queued. */
Datum
replicate_next_commit_time(PG_FUNCTION_ARGS)
{
	QueueRow row;

	current_publisher = PG_GETARG_INT32(1);
	if (!queue_read_next_row(PG_GETARG_LSN(0), &row))
		PG_RETURN_NULL();
	PG_RETURN_TIMESTAMPTZ(row.last.committed_at);
}
