/*
 * tally.c
 *	  Counts of transactions and commands, by publication.
 *
 * Each queue row carries the running totals, so a backlog of any size is one subtraction.
 */
#include "postgres.h"

#include "format/tally.h"

/* Finds or adds a publication's entry. */
TallyEntry *
tally_entry(List **tally, int32 publication)
{
	TallyEntry *entry;
	ListCell *cell;

	foreach(cell, *tally)
	{
		entry = lfirst(cell);
		if (entry->publication == publication)
			return entry;
	}
	entry = palloc0(sizeof(TallyEntry));
	entry->publication = publication;
	*tally = lappend(*tally, entry);
	return entry;
}

static inline void
count(const List *entries, XLogRecPtr transaction, uint64 commands)
{
	ListCell *cell;

	foreach(cell, entries)
	{
		TallyEntry *entry = lfirst(cell);

		entry->transactions += entry->last_counted != transaction;
		entry->last_counted = transaction;
		entry->commands += (int64) commands;
	}
}

/* Adds the frame's transactions that follow the given LSN.  Leaks into the current context. */
void
tally_add_frame(List **tally, Frame frame, XLogRecPtr after)
{
	List **entries = palloc0(frame.nshapes * sizeof(List *));
	FrameTransaction transaction;
	FrameChange change;
	Manifest manifest;
	ListCell *cell;

	for (int i = 0; i < frame.nshapes; i++)
		foreach(cell, shape_decode_articles(frame.shapes[i]))
			entries[i] = lappend(entries[i],
								 tally_entry(tally, ((ShapeArticle *) lfirst(cell))->publication));

	while (frame_next_transaction(&frame, &transaction))
	{
		XLogRecPtr lsn = transaction.position.lsn;

		if (lsn <= after)
			continue;
		if (transaction.staged)
		{
			frame_read_manifest(&frame, transaction.body, &manifest);
			for (int i = 0; i < manifest.ncounts; i++)
				count(entries[manifest.counts[i].shape], lsn, manifest.counts[i].commands);
		}
		else
			while (frame_next_change(&frame, &transaction.body, &change))
				count(entries[change.shape], lsn, 1);
	}
}

void
tally_encode(const List *tally, StringInfo out)
{
	ListCell *cell;

	foreach(cell, tally)
	{
		const TallyEntry *entry = lfirst(cell);

		bytes_put32(out, entry->publication);
		bytes_put64(out, entry->transactions);
		bytes_put64(out, entry->commands);
	}
}

List *
tally_decode(Bytes encoded)
{
	List *tally = NIL;

	while (encoded.size > 0)
	{
		TallyEntry *entry = tally_entry(&tally, (int32) bytes_take32(&encoded));

		entry->transactions = (int64) bytes_take64(&encoded);
		entry->commands = (int64) bytes_take64(&encoded);
	}
	return tally;
}
