/*
 * slot.c
 *	  The database's replication slot.
 *
 * The slot is confirmed only up to a watermark that the queue holds durably.  A slot that is
 * missing, invalidated or beyond that watermark has therefore lost changes.  It is replaced, and
 * the queue records the gap, which a subscriber can pass only by being mended.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xlogutils.h"
#include "miscadmin.h"
#include "storage/standby.h"

#include "capture/channel.h"
#include "capture/slot.h"
#include "catalog/query.h"

/* Less WAL than this is not worth a write of our own to get rid of. */
#define NEGLIGIBLE_WAL (1024 * 1024)

static char *
slot_name(void)
{
	return psprintf("replicate_%u", MyDatabaseId);
}

static bool
slot_exists(void)
{
	ReplicationSlot *slot = SearchNamedReplicationSlot(slot_name(), true);

	return slot != NULL && slot->data.database == MyDatabaseId;
}

/* Waits if a log reader that is on its way out still holds the slot. */
void
slot_drop(void)
{
	if (slot_exists())
		ReplicationSlotDrop(slot_name(), false);
}

/* Acquires the slot if decoding can go on from the watermark, and otherwise says why not. */
static const char *
acquire_intact_slot(XLogRecPtr watermark)
{
	const char *fault = NULL;

	if (!slot_exists())
		return "The replication slot was dropped, or lost in a restore or failover.";
	ReplicationSlotAcquire(slot_name(), false, false);
	if (slot_is_invalidated(MyReplicationSlot))
		fault = "The replication slot was invalidated, as by max_slot_wal_keep_size.";
	else if (MyReplicationSlot->data.confirmed_flush > watermark)
		fault = "The replication slot was advanced past changes that had not been queued.";
	if (fault != NULL)
		ReplicationSlotRelease();
	return fault;
}

/* Waits for the transactions that are running.  Returns where the slot starts.  It fails over. */
static XLogRecPtr
create_slot(void)
{
	LogicalDecodingContext *context;

	slot_drop();
	ReplicationSlotCreate(slot_name(), true, RS_EPHEMERAL, false, true, false);
	context = CreateInitDecodingContext(EXTENSION_NAME, NIL, false, InvalidXLogRecPtr,
										XL_ROUTINE(.page_read = read_local_xlog_page,
												   .segment_open = wal_segment_open,
												   .segment_close = wal_segment_close),
										NULL, NULL, NULL);
	DecodingContextFindStartpoint(context);
	FreeDecodingContext(context);
	ReplicationSlotPersist();
	return MyReplicationSlot->data.confirmed_flush;
}

/* Prepares to decode the commits that follow the watermark, which is invalid the first time. */
LogicalDecodingContext *
slot_start_decoding(XLogRecPtr watermark, XLogPageReadCB read_page)
{
	LogicalDecodingContext *context;
	const char *fault;

	CheckLogicalDecodingRequirements();
	fault = XLogRecPtrIsInvalid(watermark) ? NULL : acquire_intact_slot(watermark);
	if (fault != NULL)
	{
		ereport(WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("changes after %X/%X were not captured", LSN_FORMAT_ARGS(watermark)),
				errdetail_internal("%s", fault));
		channel_send((Message){.kind = MESSAGE_SLOT_LOST}, (Bytes){fault, (int) strlen(fault)},
					 (Bytes){0}, true);
	}
	if (fault != NULL || XLogRecPtrIsInvalid(watermark))
	{
		watermark = create_slot();
		channel_send((Message){.kind = MESSAGE_NEW_SLOT, .lsn = watermark}, (Bytes){0}, (Bytes){0},
					 true);
	}
	context =
		CreateDecodingContext(watermark, NIL, false,
							  XL_ROUTINE(.page_read = read_page, .segment_open = wal_segment_open,
										 .segment_close = wal_segment_close),
							  NULL, NULL, NULL);
	XLogBeginRead(context->reader, MyReplicationSlot->data.restart_lsn);
	return context;
}

void
slot_confirm(XLogRecPtr durable_watermark)
{
	if (durable_watermark <= MyReplicationSlot->data.confirmed_flush)
		return;
	LogicalConfirmReceivedLocation(durable_watermark);
	ReplicationSlotMarkDirty();
}

/* Would a watermark later than this one let the slot release a fair amount of WAL? */
bool
slot_would_release_wal(XLogRecPtr watermark)
{
	const ReplicationSlot *slot = MyReplicationSlot;

	return slot->candidate_restart_valid > watermark &&
		   slot->candidate_restart_lsn > slot->data.restart_lsn + NEGLIGIBLE_WAL;
}

/*
 * A slot releases WAL only up to a record of the running transactions, and an idle server may not
 * log another for a long time.  Logs one if that would help, and says whether it did.
 */
bool
slot_request_restart_point(LogicalDecodingContext *context)
{
	static XLogRecPtr last_request = InvalidXLogRecPtr;
	const ReplicationSlot *slot = MyReplicationSlot;

	if (slot->data.confirmed_flush <= Max(slot->data.restart_lsn, last_request) + NEGLIGIBLE_WAL ||
		ReorderBufferGetOldestTXN(context->reorder) != NULL)
		return false;
	last_request = LogStandbySnapshot();
	XLogFlush(last_request);
	return true;
}
