/*
 * savepoints.c
 *	  Keeps DDL that a savepoint has rolled back from misleading the decoder.
 *
 * The reorder buffer notes by its address which command has written each catalog row, and keeps
 * that when the subtransaction aborts.  If the page is pruned and the same transaction uses the
 * address again, the new row is taken for the old one.  Decoding then fails at that commit, for
 * ever.  Only the newest minor releases of the server clean up by themselves.
 */
#include "postgres.h"

#include "access/xact.h"

#include "capture/savepoints.h"

static bool
is_aborted(TransactionId xid, TransactionId aborted, const xl_xact_parsed_abort *record)
{
	for (int i = 0; i < record->nsubxacts; i++)
		if (record->subxacts[i] == xid)
			return true;
	return xid == aborted;
}

/* Returns where the aborted work begins, or an invalid LSN if it is not this transaction's. */
static XLogRecPtr
start_of_aborted(ReorderBufferTXN *txn, TransactionId aborted, const xl_xact_parsed_abort *record)
{
	XLogRecPtr start = InvalidXLogRecPtr;
	dlist_iter iter;

	/* They are listed in the order of their first records, so the aborted ones come last. */
	dlist_reverse_foreach(iter, &txn->subtxns)
	{
		const ReorderBufferTXN *subtxn = dlist_container(ReorderBufferTXN, node, iter.cur);

		if (!is_aborted(subtxn->xid, aborted, record))
			break;
		start = subtxn->first_lsn;
	}
	return start;
}

static void
forget_command_ids(ReorderBufferTXN *txn, XLogRecPtr start)
{
	while (txn->ntuplecids > 0)
	{
		ReorderBufferChange *change =
			dlist_tail_element(ReorderBufferChange, node, &txn->tuplecids);

		if (change->lsn < start)
			return;
		dlist_delete(&change->node);
		txn->ntuplecids--;
		pfree(change);
	}
}

/* Call this for each record that has been read, before it is decoded. */
void
savepoints_forget_rolled_back(const LogicalDecodingContext *decoding)
{
	XLogReaderState *reader = decoding->reader;
	xl_xact_parsed_abort record;
	dlist_iter iter;

	if (XLogRecGetRmid(reader) != RM_XACT_ID ||
		(XLogRecGetInfo(reader) & XLOG_XACT_OPMASK) != XLOG_XACT_ABORT)
		return;
	ParseAbortRecord(XLogRecGetInfo(reader), (xl_xact_abort *) XLogRecGetData(reader), &record);
	dlist_foreach(iter, &decoding->reorder->toplevel_by_lsn)
	{
		ReorderBufferTXN *txn = dlist_container(ReorderBufferTXN, node, iter.cur);
		XLogRecPtr start = txn->ntuplecids > 0
							   ? start_of_aborted(txn, XLogRecGetXid(reader), &record)
							   : InvalidXLogRecPtr;

		if (!XLogRecPtrIsInvalid(start))
			forget_command_ids(txn, start);
	}
}
