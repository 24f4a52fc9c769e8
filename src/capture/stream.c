/*
 * stream.c
 *	  Bookkeeping for a transaction that is staged in pieces.
 *
 * Pieces are stored before it is known which savepoints will be rolled back.  The stream remembers
 * which subtransaction made each run of changes, and at commit asks the commit log about them.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xlog.h"
#include "common/hashfn.h"
#include "storage/procarray.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "capture/channel.h"
#include "capture/stream.h"

typedef struct StreamTable
{
	uint64 hash; /* of the shape, of which a table can have several */
	Bytes shape;
	int64 last_share; /* index into the stream's shares, or -1 */
	uint64 committed;
} StreamTable;

/* One table's part in a run of changes by one subtransaction. */
typedef struct Share
{
	TransactionId subxid; /* invalid for changes that cannot be rolled back alone */
	StreamTable *table;
	uint64 commands;
} Share;

struct Stream
{
	MemoryContext context;
	int64 id;
	TransactionId xid;
	int pieces;
	uint64 bytes;
	HTAB *tables;
	Share *shares;
	int64 nshares;
	int64 capacity;
	int64 run_start; /* the first share of the current run */
};

Stream *
stream_create(TransactionId xid)
{
	/* Storing a piece advances the WAL, so no stored id can come up again after a restart. */
	static int64 last_id = 0;
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "stream", ALLOCSET_SMALL_SIZES);
	Stream *stream = MemoryContextAllocZero(context, sizeof(Stream));
	HASHCTL options = {
		.keysize = sizeof(uint64), .entrysize = sizeof(StreamTable), .hcxt = context};
	int64 wal_position = (int64) GetXLogInsertRecPtr();

	last_id = Max(Max(last_id, channel_start().last_stream) + 1, wal_position);
	stream->context = context;
	stream->id = last_id;
	stream->xid = xid;
	stream->tables =
		hash_create("stream tables", 8, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	stream->capacity = 8;
	stream->shares = MemoryContextAlloc(context, stream->capacity * sizeof(Share));
	return stream;
}

static StreamTable *
find_table(Stream *stream, Bytes shape)
{
	uint64 hash;
	StreamTable *table;
	bool found;

	if (stream->nshares > 0 && bytes_equal(stream->shares[stream->nshares - 1].table->shape, shape))
		return stream->shares[stream->nshares - 1].table;
	hash = hash_bytes_extended((const unsigned char *) shape.data, shape.size, 0);
	table = hash_search(stream->tables, &hash, HASH_ENTER, &found);
	if (!found)
	{
		table->shape.data =
			memcpy(MemoryContextAlloc(stream->context, shape.size), shape.data, shape.size);
		table->shape.size = shape.size;
		table->last_share = -1;
		table->committed = 0;
	}
	return table;
}

/* Must be called for every change, in the order of the pieces. */
void
stream_count_change(Stream *stream, TransactionId subxid, Bytes shape)
{
	StreamTable *table = find_table(stream, shape);

	if (stream->nshares > 0 && stream->shares[stream->run_start].subxid != subxid)
		stream->run_start = stream->nshares;
	if (table->last_share < stream->run_start)
	{
		if (stream->nshares == stream->capacity)
		{
			stream->capacity *= 2;
			stream->shares = repalloc_huge(stream->shares, stream->capacity * sizeof(Share));
		}
		table->last_share = stream->nshares++;
		stream->shares[table->last_share] = (Share){subxid, table, 0};
	}
	stream->shares[table->last_share].commands++;
}

void
stream_send_piece(Stream *stream, Bytes head, Bytes changes)
{
	Message message = {.kind = MESSAGE_PIECE, .stream = stream->id, .piece = stream->pieces};

	message.is_committed =
		!TransactionIdIsInProgress(stream->xid) && TransactionIdDidCommit(stream->xid);
	channel_send(message, head, changes, false);
	stream->pieces++;
	stream->bytes += changes.size;
}

/* Sorts the shares into the manifest's undone ranges and the tables' committed counts. */
static void
settle_shares(Stream *stream, Manifest *manifest)
{
	StringInfoData ranges;
	UndoneRange *last = NULL;
	uint64 ordinal = 0;

	initStringInfo(&ranges);
	for (int64 i = 0; i < stream->nshares; i++)
	{
		const Share *share = &stream->shares[i];
		UndoneRange range = {ordinal, ordinal + share->commands};

		if (!TransactionIdIsValid(share->subxid) || TransactionIdDidCommit(share->subxid))
			share->table->committed += share->commands;
		else if (last != NULL && last->end == range.first)
			last->end = range.end;
		else
		{
			bytes_put(&ranges, &range, sizeof(range));
			last = (UndoneRange *) ranges.data + manifest->nundone++;
		}
		ordinal = range.end;
	}
	manifest->undone = (UndoneRange *) ranges.data;
}

/*
 * Adds the commit of a transaction that has left the procarray to a frame, unless none of its
 * changes survived.  Returns whether it did.
 */
bool
stream_add_commit(Stream *stream, const Position *position, FrameBuilder *builder)
{
	MemoryContext caller = MemoryContextSwitchTo(stream->context);
	Manifest manifest = {.stream = stream->id, .pieces = stream->pieces, .bytes = stream->bytes};
	HASH_SEQ_STATUS scan;
	StreamTable *table;

	settle_shares(stream, &manifest);
	manifest.counts = palloc(hash_get_num_entries(stream->tables) * sizeof(ShapeCount));
	hash_seq_init(&scan, stream->tables);
	while ((table = hash_seq_search(&scan)) != NULL)
		if (table->committed > 0)
			manifest.counts[manifest.ncounts++] =
				(ShapeCount){frame_add_shape(builder, table->shape), table->committed};
	if (manifest.ncounts > 0)
	{
		int body = frame_begin_transaction(builder, position, true);

		frame_put_manifest(builder, &manifest);
		bytes_end_sized(&builder->records, body);
	}
	MemoryContextSwitchTo(caller);
	return manifest.ncounts > 0;
}

/* Call this after an abort, or once the frame with the commit has been sent. */
void
stream_end(Stream *stream)
{
	if (stream->pieces > 0)
		channel_send((Message){.kind = MESSAGE_STREAM_END, .stream = stream->id}, (Bytes){0},
					 (Bytes){0}, true);
	MemoryContextDelete(stream->context);
}
