/*
 * store.c
 *	  Rows of the queue's segment tables.
 *
 * These run once per delivered batch, and the tables are never analyzed, so they use the index
 * directly and not the planner.
 *
 * A row has two checksums, so that its place in the stream can be verified without reading its
 * payload.  Every format must compute them alike, or one that is unknown would pass for damage.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/indexing.h"
#include "miscadmin.h"
#include "port/pg_crc32c.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/pg_lsn.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "catalog/publisher.h"
#include "catalog/query.h"
#include "format/packing.h"
#include "queue/store.h"

/* In the order of sql/queue.sql */
enum
{
	COLUMN_STREAM,
	COLUMN_ORDINAL,
	COLUMN_AFTER_LSN,
	COLUMN_LAST_XID,
	COLUMN_LAST_COMMIT,
	COLUMN_FORMAT,
	COLUMN_RAW_SIZE,
	COLUMN_PAYLOAD_CHECKSUM,
	COLUMN_CHECKSUM,
	COLUMN_TOTALS,
	COLUMN_PAYLOAD,
	QUEUE_COLUMNS
};

static Relation
open_segment(int segment, LOCKMODE mode)
{
	char name[NAMEDATALEN];
	Relation relation;
	Oid relid;

	snprintf(name, sizeof(name), "queue_%d", current_publisher * QUEUE_SEGMENTS + segment);
	relid = catalog_relid(name);
	relation = OidIsValid(relid) ? try_table_open(relid, mode) : NULL;
	if (relation == NULL || RelationGetNumberOfAttributes(relation) != QUEUE_COLUMNS)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("queue table \"%s\" is missing or has been altered", name));
	return relation;
}

static bytea *
pack(Bytes frame)
{
	StringInfo packed = makeStringInfo();

	appendStringInfoSpaces(packed, VARHDRSZ);
	packing_append(packed, frame);
	SET_VARSIZE(packed->data, packed->len);
	return (bytea *) packed->data;
}

static Bytes
content_of(Datum value)
{
	bytea *content = DatumGetByteaPP(value);

	return (Bytes){VARDATA_ANY(content), (int) VARSIZE_ANY_EXHDR(content)};
}

static int32
checksum(Bytes content)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, content.data, content.size);
	FIN_CRC32C(crc);
	return (int32) crc;
}

/* Covers all columns but the payload. */
static int32
checksum_of_columns(const Datum *values)
{
	Bytes totals = content_of(values[COLUMN_TOTALS]);
	StringInfoData columns;
	int32 result;

	initStringInfo(&columns);
	for (int column = COLUMN_STREAM; column <= COLUMN_LAST_COMMIT; column++)
		bytes_put64(&columns, DatumGetUInt64(values[column]));
	bytes_put16(&columns, DatumGetInt16(values[COLUMN_FORMAT]));
	bytes_put32(&columns, DatumGetInt32(values[COLUMN_RAW_SIZE]));
	bytes_put32(&columns, DatumGetInt32(values[COLUMN_PAYLOAD_CHECKSUM]));
	bytes_put(&columns, totals.data, totals.size);
	result = checksum(bytes_of(&columns));
	pfree(columns.data);
	return result;
}

/* Returns false if the payload is damaged. */
static bool
unpack(const Datum *values, Bytes *frame)
{
	bytea *payload = DatumGetByteaPP(values[COLUMN_PAYLOAD]);
	Bytes packed = content_of(PointerGetDatum(payload));
	bool is_sound = checksum(packed) == DatumGetInt32(values[COLUMN_PAYLOAD_CHECKSUM]);

	if (is_sound)
		*frame = packing_expand(packed, DatumGetInt32(values[COLUMN_RAW_SIZE]));
	if ((Pointer) payload != DatumGetPointer(values[COLUMN_PAYLOAD]))
		pfree(payload);
	return is_sound;
}

static bytea *
to_bytea(Bytes bytes)
{
	bytea *result = palloc(VARHDRSZ + bytes.size);

	SET_VARSIZE(result, VARHDRSZ + bytes.size);
	if (bytes.size > 0)
		memcpy(VARDATA(result), bytes.data, bytes.size);
	return result;
}

/* Leaks into the current memory context. */
void
store_insert(int segment, const QueueRow *row)
{
	Relation relation = open_segment(segment, RowExclusiveLock);
	bool nulls[QUEUE_COLUMNS] = {0};
	Datum values[QUEUE_COLUMNS] = {
		[COLUMN_STREAM] = Int64GetDatum(row->stream),
		[COLUMN_ORDINAL] = Int64GetDatum(row->ordinal),
		[COLUMN_AFTER_LSN] = LSNGetDatum(row->after),
		[COLUMN_LAST_XID] = UInt64GetDatum(row->last.xid),
		[COLUMN_LAST_COMMIT] = TimestampTzGetDatum(row->last.committed_at),
		[COLUMN_FORMAT] = Int16GetDatum(FRAME_FORMAT),
		[COLUMN_RAW_SIZE] = Int32GetDatum(row->frame.size),
		[COLUMN_TOTALS] = PointerGetDatum(to_bytea(row->totals)),
		[COLUMN_PAYLOAD] = PointerGetDatum(pack(row->frame)),
	};

	values[COLUMN_PAYLOAD_CHECKSUM] = Int32GetDatum(checksum(content_of(values[COLUMN_PAYLOAD])));
	values[COLUMN_CHECKSUM] = Int32GetDatum(checksum_of_columns(values));
	PushActiveSnapshot(GetTransactionSnapshot());
	CatalogTupleInsert(relation, heap_form_tuple(RelationGetDescr(relation), values, nulls));
	PopActiveSnapshot();
	table_close(relation, NoLock);
}

/* Returns false if the row is damaged. */
static bool
read_tuple(Relation relation, HeapTuple tuple, bool with_frame, QueueRow *row)
{
	Datum values[QUEUE_COLUMNS];
	bool nulls[QUEUE_COLUMNS];
	bytea *totals;

	heap_deform_tuple(tuple, RelationGetDescr(relation), values, nulls);
	if (HeapTupleHasNulls(tuple) || HeapTupleHeaderGetNatts(tuple->t_data) != QUEUE_COLUMNS ||
		checksum_of_columns(values) != DatumGetInt32(values[COLUMN_CHECKSUM]))
		return false;
	if (DatumGetInt16(values[COLUMN_FORMAT]) != FRAME_FORMAT)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("the distribution queue holds format %d, but this library reads format %d",
					   DatumGetInt16(values[COLUMN_FORMAT]), FRAME_FORMAT),
				errhint("Install the release of replicate that wrote the queue."));
	row->stream = DatumGetInt64(values[COLUMN_STREAM]);
	row->ordinal = DatumGetInt64(values[COLUMN_ORDINAL]);
	row->after = DatumGetLSN(values[COLUMN_AFTER_LSN]);
	row->last.lsn = row->ordinal;
	row->last.xid = DatumGetUInt64(values[COLUMN_LAST_XID]);
	row->last.committed_at = DatumGetTimestampTz(values[COLUMN_LAST_COMMIT]);
	totals = DatumGetByteaPCopy(values[COLUMN_TOTALS]);
	row->totals = (Bytes){VARDATA(totals), (int) VARSIZE(totals) - VARHDRSZ};
	row->frame = (Bytes){0};
	return !with_frame || unpack(values, &row->frame);
}

/*
 * Finds the nearest sound row whose ordinal compares so with the given one, in the active snapshot.
 * Sets *met_damage if it passes over others.  A payload is verified only if it is asked for.
 */
bool
store_fetch(int segment, int64 stream, StrategyNumber strategy, int64 ordinal, bool with_frame,
			QueueRow *row, bool *met_damage)
{
	static const RegProcedure comparisons[] = {
		[BTLessEqualStrategyNumber] = F_INT8LE,
		[BTEqualStrategyNumber] = F_INT8EQ,
		[BTGreaterEqualStrategyNumber] = F_INT8GE,
	};
	Relation relation = open_segment(segment, AccessShareLock);
	Relation index = index_open(linitial_oid(RelationGetIndexList(relation)), AccessShareLock);
	ScanDirection direction =
		strategy == BTLessEqualStrategyNumber ? BackwardScanDirection : ForwardScanDirection;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], COLUMN_STREAM + 1, BTEqualStrategyNumber, F_INT8EQ,
				Int64GetDatum(stream));
	ScanKeyInit(&keys[1], COLUMN_ORDINAL + 1, strategy, comparisons[strategy],
				Int64GetDatum(ordinal));
	scan = systable_beginscan_ordered(relation, index, GetActiveSnapshot(), lengthof(keys), keys);
	while ((tuple = systable_getnext_ordered(scan, direction)) != NULL &&
		   !read_tuple(relation, tuple, with_frame, row))
	{
		*met_damage = true;
		CHECK_FOR_INTERRUPTS();
	}
	systable_endscan_ordered(scan);

	/* Not kept to the end of the transaction, which may be a user's and hold up the cleanup. */
	index_close(index, AccessShareLock);
	table_close(relation, AccessShareLock);
	return tuple != NULL;
}
