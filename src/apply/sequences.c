/*
 * sequences.c
 *	  Keeps the subscriber's sequences ahead of its rows.
 *
 * Sequences are not in the stream.  Their current values are at least those that any queued row has
 * used, so they are read and sent before each batch.  If there are many, that is done for those of
 * its tables and those that belong to no table; the others follow every few seconds, and for
 * wait_for_sync().
 *
 * One that has been set back is set back there only after all that came before, such as the
 * TRUNCATE that restarted it.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "utils/json.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "apply/sequences.h"
#include "catalog/publisher.h"
#include "catalog/sequence.h"
#include "queue/reader.h"

/* Any row may have used any sequence, and so many are quickly read. */
#define FEW_SEQUENCES 200

typedef struct Sequence
{
	Oid relid;
	char *address; /* JSON fields by which the subscriber finds it */
	bool ascends;
	SequenceState told; /* by a remote publisher; its LSN is invalid until then */
	bool was_read;
	int64 value;
	bool is_called;
	XLogRecPtr went_back_at; /* invalid unless the subscriber's is still to be set back */
	uint64 sent_in;			 /* the era; zero if this value has not been sent */
} Sequence;

typedef struct Sequences
{
	MemoryContext context;
	List *all;
	List *unattached;
	XLogRecPtr loaded_at;  /* invalid if they must be loaded */
	XLogRecPtr told_until; /* the values that were stored by then have been read */
	XLogRecPtr shown;
	uint64 changes_of_schema;
	Prepared set_values;
} Sequences;

/* A sequence that is ahead there stays so, unless the publisher's has been set back. */
static const char set_values[] =
	"SELECT setval(seqrelid, value, is_called) FROM json_to_recordset($1) s(name text, owning_column text,"
	" value bigint, is_called boolean, went_back boolean), LATERAL (SELECT * FROM pg_sequence"
	" WHERE seqrelid = CASE WHEN owning_column IS NULL THEN to_regclass(name) ELSE"
	" (SELECT min(objid) FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)"
	" WHERE refclassid = 'pg_class'::regclass AND refobjid = to_regclass(name) AND attname = owning_column"
	" AND classid = refclassid AND objid IN (SELECT seqrelid FROM pg_sequence)) END OFFSET 0) q"
	" WHERE value BETWEEN seqmin AND seqmax AND (went_back"
	" OR (sign(value::numeric - pg_sequence_last_value(seqrelid)) * seqincrement > 0) IS NOT FALSE)";

/* Has this session follow them. */
void
sequences_attach(Destination *destination)
{
	/* A subscriber that takes writes has ranges of its own. */
	if (destination->exchange != NULL)
		return;
	destination->sequences = MemoryContextAllocZero(destination->context, sizeof(Sequences));
	destination->sequences->set_values.sql = set_values;
}

/* DDL that committed at lsn, or before, may have made or renamed sequences on either side. */
void
sequences_note_ddl(Destination *destination, XLogRecPtr lsn)
{
	Sequences *sequences = destination->sequences;

	if (sequences == NULL)
		return;
	sequences->changes_of_schema++;
	if (lsn > sequences->loaded_at)
		sequences->loaded_at = InvalidXLogRecPtr;
}

/* The subscriber has committed all up to lsn. */
void
sequences_note_shown(Destination *destination, XLogRecPtr lsn)
{
	if (destination->sequences != NULL)
		destination->sequences->shown = lsn;
}

/* What was sent in an earlier era may not have arrived. */
static uint64
current_era(const Destination *destination)
{
	return 1 + destination->rollbacks + destination->sequences->changes_of_schema;
}

static int
compare_sequences(const void *relid, const void *cell)
{
	Oid other = ((Sequence *) lfirst((const ListCell *) cell))->relid;

	return (*(const Oid *) relid > other) - (*(const Oid *) relid < other);
}

static Sequence *
find_sequence(const List *sequences, Oid relid)
{
	const ListCell *cell = sequences == NIL
							   ? NULL
							   : bsearch(&relid, sequences->elements, list_length(sequences),
										 sizeof(ListCell), compare_sequences);

	return cell != NULL ? lfirst(cell) : NULL;
}

static Sequence *
create_sequence(const Rows *rows, int row, const List *earlier)
{
	Sequence *sequence = palloc0(sizeof(Sequence));
	Oid relid = (Oid) rows_integer(rows, row, "relid");
	const Sequence *known = find_sequence(earlier, relid);

	if (known != NULL)
		*sequence = *known;
	sequence->relid = relid;
	sequence->address = rows_text(rows, row, "address");
	sequence->ascends = rows_boolean(rows, row, "ascends");
	return sequence;
}

static void
load(Destination *destination)
{
	Sequences *sequences = destination->sequences;
	MemoryContext outdated = sequences->context;
	List *earlier = sequences->all;
	MemoryContext caller;
	HASH_SEQ_STATUS scan;
	Route *route;
	QueueRow head;
	Rows *rows;

	hash_seq_init(&scan, destination->routes);
	while ((route = hash_seq_search(&scan)) != NULL)
		route->sequences = NIL;
	sequences->context =
		AllocSetContextCreate(destination->context, "sequences", ALLOCSET_DEFAULT_SIZES);
	sequences->all = sequences->unattached = NIL;

	/* All that is queued is visible, which is not so for all that is in WAL. */
	sequences->loaded_at = queue_read_head(&head) ? head.last.lsn : 1;
	caller = MemoryContextSwitchTo(sequences->context);
	sequences->told_until = InvalidXLogRecPtr;
	rows = catalog_query("SELECT * FROM replicate.offered_sequences($1::int) ORDER BY relid",
						 PARAMETERS(integer_to_text(destination->subscription->id)));
	for (int row = 0; row < rows->count; row++)
	{
		Oid table = (Oid) rows_integer(rows, row, "feeds");

		if (row == 0 || rows_integer(rows, row, "relid") != rows_integer(rows, row - 1, "relid"))
			sequences->all = lappend(sequences->all, create_sequence(rows, row, earlier));
		route = OidIsValid(table) ? destination_add_route(destination, table) : NULL;
		if (route != NULL)
			route->sequences = lappend(route->sequences, llast(sequences->all));
		else
			sequences->unattached = lappend(sequences->unattached, llast(sequences->all));
	}
	MemoryContextSwitchTo(caller);
	if (outdated != NULL)
		MemoryContextDelete(outdated);
}

static void
read_remote_values(const Destination *destination)
{
	Sequences *sequences = destination->sequences;
	Rows *rows = catalog_query("SELECT * FROM replicate.remote_values($1::int, $2::pg_lsn)",
							   PARAMETERS(integer_to_text(destination->subscription->id),
										  lsn_to_text(sequences->told_until)));

	for (int row = 0; row < rows->count; row++)
	{
		Sequence *sequence = find_sequence(sequences->all, (Oid) rows_integer(rows, row, "relid"));

		if (sequence != NULL)
			sequence->told = (SequenceState){rows_integer(rows, row, "value"),
											 rows_boolean(rows, row, "is_called"),
											 Max(rows_lsn(rows, row, "logged_at"), 1)};
		sequences->told_until = Max(sequences->told_until, rows_lsn(rows, row, "stored_at"));
	}
}

/* Returns false if it cannot be read now. */
static bool
refresh(Sequence *sequence)
{
	SequenceState state = sequence->told;
	QueueRow head;

	if (publisher_is_remote() ? XLogRecPtrIsInvalid(state.logged_at)
							  : !sequence_read(sequence->relid, &state))
		return false;
	if (sequence->was_read && state.value == sequence->value &&
		state.is_called == sequence->is_called)
		return true;
	if (sequence->was_read &&
		(state.value == sequence->value ? !state.is_called
										: (state.value < sequence->value) == sequence->ascends))
		sequence->went_back_at = Max(state.logged_at, queue_read_head(&head) ? head.last.lsn : 1);
	sequence->value = state.value;
	sequence->is_called = state.is_called;
	sequence->was_read = true;
	sequence->sent_in = 0;
	return true;
}

/* Adds those that the subscriber may not have the value of to a JSON array's elements. */
static void
collect(const Destination *destination, const List *sequences, StringInfo news)
{
	uint64 era = current_era(destination);
	ListCell *cell;

	foreach(cell, sequences)
	{
		Sequence *sequence = lfirst(cell);
		bool goes_back;

		if (!refresh(sequence))
			continue;
		goes_back = !XLogRecPtrIsInvalid(sequence->went_back_at) &&
					sequence->went_back_at <= destination->sequences->shown;
		if (sequence->sent_in == era && !goes_back)
			continue;
		append_item(news, ",",
					psprintf("{%s, \"value\": " INT64_FORMAT
							 ", \"is_called\": %s, \"went_back\": %s}",
							 sequence->address, sequence->value,
							 sequence->is_called ? "true" : "false", goes_back ? "true" : "false"));
		sequence->sent_in = era;
		if (goes_back)
			sequence->went_back_at = InvalidXLogRecPtr;
	}
}

static void
follow(Destination *destination, const List *targets, bool takes_all)
{
	Sequences *sequences = destination->sequences;
	StringInfo news;
	ListCell *cell;
	bool began;

	if (XLogRecPtrIsInvalid(sequences->loaded_at))
		load(destination);
	if (sequences->all == NIL)
		return;
	takes_all |= list_length(sequences->all) <= FEW_SEQUENCES;
	news = makeStringInfo();
	began = catalog_begin();
	if (publisher_is_remote())
		read_remote_values(destination);
	collect(destination, takes_all ? sequences->all : sequences->unattached, news);
	foreach(cell, targets)
		collect(destination,
				destination_route(destination, ((Target *) lfirst(cell))->shape->relid)->sequences,
				news);
	catalog_end(began);
	if (news->len == 0)
		return;
	destination_use_planner(destination, PLANNER_PROBING);
	pipeline_execute(destination->remote, &sequences->set_values,
					 (Arguments){PARAMETERS(psprintf("[%s]", news->data))}, ANY_ROW_COUNT, NULL);
}

/* Sends what must precede rows of these targets. */
void
sequences_follow(Destination *destination, const List *targets)
{
	if (destination->sequences != NULL && targets != NIL)
		follow(destination, targets, false);
}

/* Needs an empty pipeline, and leaves one. */
void
sequences_follow_all(Destination *destination)
{
	if (destination->sequences == NULL)
		return;
	follow(destination, NIL, true);
	pipeline_finish_or_raise(destination->remote, "set a sequence");
}
