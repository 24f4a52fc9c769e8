/*
 * version.c
 *	  Who has last written a row, and when.
 *
 * A row's version is the greatest under its key in replicate.row_versions.  That table is only
 * added to, so nobody waits or deadlocks there; the lock on the row itself orders its writers.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "catalog/query.h"
#include "compat.h"
#include "conflict/clock.h"
#include "conflict/version.h"

/* In the order of sql/writers; the index has all but the last. */
enum
{
	COLUMN_RELID,
	COLUMN_KEY,
	COLUMN_STAMP,
	COLUMN_NODE,
	COLUMN_STATE,
	COLUMN_CHANGED_AT,
	VERSION_COLUMNS
};

struct Versions
{
	Relation table;
	Relation index;
	TupleTableSlot *fresh;
	IndexScanDesc scan;
	ScanKeyData keys[COLUMN_KEY + 1];
	TupleTableSlot *found;
	int64 latest;
};

/* Where a hub tracks columns, it keeps a version for each that an update has changed. */
Bytes
version_column_key(Bytes key, int attnum)
{
	StringInfoData out = {.data = palloc(64), .maxlen = 64};

	bytes_put(&out, key.data, key.size);
	bytes_put32(&out, attnum);
	return bytes_of(&out);
}

/* The lock is kept to the end of the transaction: see stamp_await_earlier(). */
Versions *
versions_open(void)
{
	Versions *versions = palloc0(sizeof(Versions));

	versions->table = table_open(catalog_relid("row_versions"), RowExclusiveLock);
	versions->index =
		index_open(linitial_oid(RelationGetIndexList(versions->table)), RowExclusiveLock);
	versions->fresh = table_slot_create(versions->table, NULL);
	return versions;
}

static void
begin_scan(Versions *versions)
{
	MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(versions));

	versions->found = table_slot_create(versions->table, NULL);
	versions->scan = index_beginscan(versions->table, versions->index, SnapshotSelf, NULL,
									 lengthof(versions->keys), 0);
	ScanKeyInit(&versions->keys[COLUMN_RELID], COLUMN_RELID + 1, BTEqualStrategyNumber, F_OIDEQ, 0);
	ScanKeyInit(&versions->keys[COLUMN_KEY], COLUMN_KEY + 1, BTEqualStrategyNumber, F_BYTEAEQ, 0);
	MemoryContextSwitchTo(caller);
}

static Datum
key_datum(Bytes key)
{
	return PointerGetDatum(cstring_to_text_with_len(key.data, key.size));
}

/* Sees all that has committed.  The scan keeps memory of the current context until it is closed. */
Version
versions_find(Versions *versions, Oid relid, Bytes key)
{
	Version version = {0};

	if (versions->scan == NULL)
		begin_scan(versions);
	versions->keys[COLUMN_RELID].sk_argument = ObjectIdGetDatum(relid);
	versions->keys[COLUMN_KEY].sk_argument = key_datum(key);
	index_rescan(versions->scan, versions->keys, lengthof(versions->keys), NULL, 0);
	if (index_getnext_slot(versions->scan, BackwardScanDirection, versions->found))
	{
		const Datum *values = versions->found->tts_values;

		slot_getallattrs(versions->found);
		version =
			(Version){DatumGetInt64(values[COLUMN_STAMP]), DatumGetInt32(values[COLUMN_NODE]),
					  DatumGetChar(values[COLUMN_STATE]), DatumGetInt64(values[COLUMN_CHANGED_AT])};
	}
	pfree(DatumGetPointer(versions->keys[COLUMN_KEY].sk_argument));
	return version;
}

void
versions_add(Versions *versions, Oid relid, Bytes key, Version version)
{
	TupleTableSlot *slot = versions->fresh;
	Datum stored_key = key_datum(key);
	bool nulls[VERSION_COLUMNS] = {0};
	Datum values[VERSION_COLUMNS] = {
		[COLUMN_RELID] = ObjectIdGetDatum(relid),
		[COLUMN_KEY] = stored_key,
		[COLUMN_STAMP] = Int64GetDatum(version.stamp),
		[COLUMN_NODE] = Int32GetDatum(version.node),
		[COLUMN_STATE] = CharGetDatum((char) version.state),
		[COLUMN_CHANGED_AT] = Int64GetDatum(version.changed_at),
	};

	ExecClearTuple(slot);
	memcpy(slot->tts_values, values, sizeof(values));
	memcpy(slot->tts_isnull, nulls, sizeof(nulls));
	ExecStoreVirtualTuple(slot);
	table_tuple_insert(versions->table, slot, GetCurrentCommandId(true), TABLE_INSERT_NO_LOGICAL,
					   NULL);
	index_insert(versions->index, values, nulls, &slot->tts_tid, versions->table, UNIQUE_CHECK_NO,
				 false, NULL);
	pfree(DatumGetPointer(stored_key));
	versions->latest = Max(versions->latest, version.stamp);
}

void
versions_close(Versions *versions)
{
	if (versions->scan != NULL)
	{
		index_endscan(versions->scan);
		ExecDropSingleTupleTableSlot(versions->found);
	}
	ExecDropSingleTupleTableSlot(versions->fresh);
	index_close(versions->index, NoLock);
	table_close(versions->table, NoLock);
	clock_note_version(versions->latest);
}
