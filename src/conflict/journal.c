/*
 * journal.c
 *	  What a transaction has to come back to before it ends.
 *
 * Entries spill to a file, and those of a rolled-back savepoint are passed over.  A journal is NULL
 * until it has an entry.  An abort frees it, and the caller must then forget the pointer.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/buffile.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "conflict/journal.h"

#define CHUNK_SIZE (1024 * 1024)

struct Journal
{
	StringInfoData chunk;
	BufFile *file; /* the earlier chunks, each after its size */
	int spilled;
};

static void
spill(Journal *journal)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	ResourceOwner owner = CurrentResourceOwner;

	CurrentResourceOwner = TopTransactionResourceOwner;
	if (journal->file == NULL)
		journal->file = BufFileCreateTemp(false);
	CurrentResourceOwner = owner;
	BufFileWrite(journal->file, &journal->chunk.len, sizeof(int));
	BufFileWrite(journal->file, journal->chunk.data, journal->chunk.len);
	journal->spilled++;
	resetStringInfo(&journal->chunk);
	MemoryContextSwitchTo(caller);
}

/* Nothing may be added once the journal has been visited. */
void
journal_add(Journal **journal, Bytes entry)
{
	if (*journal == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
		Journal *fresh = palloc0(sizeof(Journal));

		initStringInfo(&fresh->chunk);
		*journal = fresh;
		MemoryContextSwitchTo(caller);
	}
	if ((*journal)->chunk.len >= CHUNK_SIZE)
		spill(*journal);
	enlargeStringInfo(&(*journal)->chunk, entry.size + (int) (2 * sizeof(uint32)));
	bytes_put32(&(*journal)->chunk, GetCurrentTransactionId());
	bytes_put_sized(&(*journal)->chunk, entry.data, entry.size);
}

static void
visit_chunk(Bytes chunk, JournalVisitor visit, void *argument)
{
	while (chunk.size > 0)
	{
		TransactionId xid = bytes_take32(&chunk);
		Bytes entry = bytes_take_sized(&chunk);

		CHECK_FOR_INTERRUPTS();
		if (TransactionIdIsCurrentTransactionId(xid))
			visit(entry, argument);
	}
}

static void
read_exactly(BufFile *file, void *data, size_t size)
{
	if (BufFileRead(file, data, size) != size)
		ereport(ERROR, errcode_for_file_access(), errmsg("could not read from temporary file"));
}

/* An entry lasts only for its call. */
void
journal_visit(Journal *journal, JournalVisitor visit, void *argument)
{
	if (journal == NULL)
		return;
	if (journal->file != NULL && BufFileSeek(journal->file, 0, 0, SEEK_SET) != 0)
		ereport(ERROR, errcode_for_file_access(), errmsg("could not rewind temporary file"));
	for (int i = 0; i < journal->spilled; i++)
	{
		char *data;
		int size;

		read_exactly(journal->file, &size, sizeof(size));
		data = palloc(size);
		read_exactly(journal->file, data, size);
		visit_chunk((Bytes){data, size}, visit, argument);
		pfree(data);
	}
	visit_chunk(bytes_of(&journal->chunk), visit, argument);
}

void
journal_close(Journal **journal)
{
	if (*journal != NULL && (*journal)->file != NULL)
		BufFileClose((*journal)->file);
	*journal = NULL;
}
