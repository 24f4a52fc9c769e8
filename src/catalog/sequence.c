/*
 * sequence.c
 *	  Reads this database's sequences without waiting.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relation.h"
#include "commands/sequence.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "utils/rel.h"

#include "catalog/sequence.h"

/* Returns false if it is gone, or is being dropped or renamed.  Needs a transaction. */
bool
sequence_read(Oid relid, SequenceState *state)
{
	Relation relation = ConditionalLockRelationOid(relid, AccessShareLock)
							? try_relation_open(relid, NoLock)
							: NULL;
	HeapTupleData tuple;
	Form_pg_sequence_data stored;
	Buffer buffer;
	Page page;

	if (relation == NULL || relation->rd_rel->relkind != RELKIND_SEQUENCE)
	{
		if (relation != NULL)
			relation_close(relation, AccessShareLock);
		return false;
	}

	buffer = ReadBuffer(relation, 0);
	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	page = BufferGetPage(buffer);
	tuple.t_data = (HeapTupleHeader) PageGetItem(page, PageGetItemId(page, FirstOffsetNumber));
	stored = (Form_pg_sequence_data) GETSTRUCT(&tuple);
	*state = (SequenceState){stored->last_value, stored->is_called, PageGetLSN(page)};
	UnlockReleaseBuffer(buffer);
	relation_close(relation, AccessShareLock);
	return true;
}
