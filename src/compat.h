/*
 * compat.h
 *	  Gives older servers the newest server's API.  Every version test is here.
 */
#ifndef REPLICATE_COMPAT_H
#define REPLICATE_COMPAT_H

#include "access/genam.h"
#include "access/transam.h"
#include "replication/message.h"
#include "replication/slot.h"

#if PG_VERSION_NUM < 150000
#error "replicate needs PostgreSQL 15 or later"
#endif

#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#define owns_database(oid) object_ownercheck(DatabaseRelationId, oid, GetUserId())
#define slot_is_invalidated(slot) ((slot)->data.invalidated != RS_INVAL_NONE)
#else
#define ExecuteTruncateGuts(relations, relids, logged, behavior, restarts, as_owner) \
	ExecuteTruncateGuts(relations, relids, logged, behavior, restarts)
#define owns_database(oid) pg_database_ownercheck(oid, GetUserId())
#define slot_is_invalidated(slot) XLogRecPtrIsInvalid((slot)->data.restart_lsn)
#endif

#if PG_VERSION_NUM >= 170000
#define decoded_tuple(tuple) (tuple)
#define create_wait_event_set(size) CreateWaitEventSet(NULL, size)
#else
#define create_wait_event_set(size) CreateWaitEventSet(CurrentMemoryContext, size)
#define CreateWaitEventSet(owner, count) CreateWaitEventSet(CurrentMemoryContext, count)
#define WaitEventExtensionNew(name) ((void) (name), PG_WAIT_EXTENSION)
#define LockHeldByMe(tag, mode, or_stronger) (LockOrStrongerHeldByMe(tag, mode))
#define LogLogicalMessage(prefix, message, size, transactional, flush) \
	LogLogicalMessage(prefix, message, size, transactional)
#define decoded_tuple(buffer) ((buffer) ? &(buffer)->tuple : NULL)
#define ReplicationSlotCreate(name, db_specific, persistency, two_phase, failover, synced) \
	ReplicationSlotCreate(name, db_specific, persistency, two_phase)
#define StandbySlotsHaveCaughtup(lsn, elevel) ((void) (lsn), true)
#define WaitForStandbyConfirmation(lsn) ((void) (lsn))

static inline FullTransactionId
FullTransactionIdFromAllowableAt(FullTransactionId next, TransactionId xid)
{
	uint32 age = XidFromFullTransactionId(next) - xid;

	return FullTransactionIdFromU64(U64FromFullTransactionId(next) - age);
}
#endif

#if PG_VERSION_NUM < 180000
#define pg_noreturn _Noreturn
#define index_beginscan(heap, index, snapshot, instrument, nkeys, norderbys) \
	index_beginscan(heap, index, snapshot, nkeys, norderbys)
#define ReplicationSlotAcquire(name, nowait, error_if_invalid) ReplicationSlotAcquire(name, nowait)
#endif

#endif
