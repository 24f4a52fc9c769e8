/*
 * local.h
 *	  Reads and writes single rows of a table of this node.
 */
#ifndef REPLICATE_LOCAL_H
#define REPLICATE_LOCAL_H

#include "access/genam.h"
#include "nodes/execnodes.h"

#include "catalog/role.h"
#include "conflict/key.h"
#include "format/row.h"

typedef struct UniqueIndex UniqueIndex;

typedef struct LocalTable
{
	Relation relation;
	Shape *shape; /* of all the rows that these functions take and return */
	RowEncoder *encoder;
	KeyEncoder *key; /* NULL if it has none */
	UniqueIndex *key_index;
	List *other_indexes; /* of UniqueIndex */

	SavedRole saved_role;
	Oid *base_types;
	EState *executor;
	ResultRelInfo *result;
	TupleTableSlot *stored;
	TupleTableSlot *given;
} LocalTable;

extern LocalTable *local_open(Oid relid, LOCKMODE mode);
extern void local_close(LocalTable *table);

extern Bytes local_key(LocalTable *table, Row row);
extern Row local_from_json(LocalTable *table, const char *json);
extern char *local_list_json_nulls(const LocalTable *table, Row row);
extern Row local_set_json_nulls(LocalTable *table, Row row, const char *json_nulls);
extern Row local_keep_json_nulls(const LocalTable *table, Row row, Row other);
extern Bytes local_convert(LocalTable *table, int column, const char *text);
extern Row local_complete(LocalTable *table, Row row, Row current);
extern bool local_is_same(const LocalTable *table, Row a, Row b);

/* An invalid ItemPointer stands for no row. */
extern ItemPointerData local_lock(LocalTable *table, Row row);
extern Row local_read(LocalTable *table, ItemPointerData tid);
extern List *local_find_blockers(LocalTable *table, ItemPointerData tid, Row row);
extern ItemPointerData local_write(LocalTable *table, ItemPointerData tid, Row row);
extern void local_empty(LocalTable *table);
extern TupleTableSlot *local_slot(LocalTable *table, Row row);

#endif
