/*
 * segments.c
 *	  What SQL cannot do to the queue's tables.
 */
#include "postgres.h"

#include "access/table.h"
#include "commands/tablecmds.h"
#include "tcop/utility.h"

#include "api/api.h"
#include "catalog/query.h"
#include "compat.h"

PG_FUNCTION_INFO_V1(replicate_truncate_segment);

/* TRUNCATE without the WAL record for logical decoding: see catalog/hiding.c. */
Datum
replicate_truncate_segment(PG_FUNCTION_ARGS)
{
	Relation relation;
	Oid relid;

	api_require_internal_call();
	PreventCommandIfReadOnly("TRUNCATE");
	relid = catalog_relid(psprintf("queue_%d", PG_GETARG_INT32(0)));
	relation = table_open(relid, AccessExclusiveLock);
	CheckTableNotInUse(relation, "TRUNCATE");
	ExecuteTruncateGuts(list_make1(relation), list_make1_oid(relid), NIL, DROP_RESTRICT, false,
						false);
	table_close(relation, NoLock);
	PG_RETURN_VOID();
}
