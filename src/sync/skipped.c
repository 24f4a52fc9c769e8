/*
 * skipped.c
 *	  Makes good what a skipped transaction did to one table.
 *
 * Its rows are not replayed, as that would undo newer changes.  Its keys become the suspects of a
 * resync, which gives them their current values.
 */
#include "postgres.h"

#include "access/table.h"
#include "storage/bufmgr.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "publisher/link.h"
#include "queue/changes.h"
#include "queue/reader.h"
#include "sync/progress.h"
#include "sync/skipped.h"

/*
 * A later change of key can carry a stale out-of-line value to a key that the queue does not name.
 */
static bool
has_out_of_line_values(Oid relid)
{
	return publisher_query(
			   "SELECT FROM pg_class WHERE oid = $1::oid AND pg_relation_size(nullif(reltoastrelid, 0)) > 0",
			   PARAMETERS(integer_to_text(relid)))
			   ->count > 0;
}

static List *
add_suspect(List *suspects, Row row)
{
	Suspect *suspect = palloc0(sizeof(Suspect));

	suspect->key_row = row_copy(row);
	return lappend(suspects, suspect);
}

/* Returns false on meeting a change that does not name its key. */
static bool
read_suspects(ChangeCursor *cursor, const Mend *mend, List **suspects)
{
	const Shape *shape = mend->comparison->digest.target->shape;
	const FrameChange *change = &cursor->change;

	while (list_length(*suspects) < mend->batch_size && changes_next(cursor))
	{
		if (cursor->shape->relid != shape->relid)
			continue;
		if ((change->old_row == NULL && change->new_row == NULL) ||
			!shape_has_same_columns(shape, cursor->shape))
			return false;
		if (change->old_row != NULL)
			*suspects = add_suspect(*suspects, change->old_row);
		if (change->new_row != NULL)
			*suspects = add_suspect(*suspects, change->new_row);
	}
	return true;
}

/* Returns false, perhaps having done a part, if the table must be compared as a whole instead. */
bool
skipped_mend_keys(Mend *mend, XLogRecPtr lsn)
{
	const Comparison *comparison = mend->comparison;
	ChangeCursor *cursor = queue_holds_intact(lsn) ? changes_open(lsn) : NULL;
	MemoryContext context;
	MemoryContext caller;
	bool has_keys = true;
	int count = 1;

	/* The keys of withheld rows must not be looked up on the subscriber. */
	if (cursor == NULL || comparison->digest.published != NULL ||
		!comparison->digest.target->has_unique_key ||
		has_out_of_line_values(comparison->digest.target->shape->relid))
		return false;
	context = AllocSetContextCreate(CurrentMemoryContext, "skipped keys", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(context);
	while (has_keys && count > 0)
	{
		List *suspects = NIL;

		has_keys = read_suspects(cursor, mend, &suspects);
		count = list_length(suspects);
		mend_suspects(suspects, mend);
		progress_advance(0, count);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	if (has_keys)
		mend_check_deferrable_keys(mend);
	return has_keys;
}
