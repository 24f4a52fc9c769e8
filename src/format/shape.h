/*
 * shape.h
 *	  The description of a published table that travels with its rows.
 */
#ifndef REPLICATE_SHAPE_H
#define REPLICATE_SHAPE_H

#include "nodes/pg_list.h"
#include "utils/relcache.h"

#include "format/bytes.h"

/* How a changed row is found again. */
typedef enum RowIdentity
{
	IDENTITY_KEY = 'k',		  /* by a unique key */
	IDENTITY_WHOLE_ROW = 'w', /* by all its columns; there may be duplicates */
	IDENTITY_NONE = 'n'		  /* not at all */
} RowIdentity;

typedef struct ShapeColumn
{
	char *name;
	char *declared_type; /* as in CREATE TABLE */
	Oid binary_type;	 /* InvalidOid if the values travel as text */
	int32 typmod;		 /* of the base type */
	bool is_key;
	bool is_generated;
	bool is_always_identity;
} ShapeColumn;

typedef struct Shape
{
	Oid relid;
	List *publications; /* ids of those that held the table at the time */
	char *name;			/* qualified and quoted */
	RowIdentity identity;
	int ncolumns;
	ShapeColumn *columns;
} Shape;

extern Shape *shape_of_relation(Relation relation, List *publications, AttrNumber *attnums);
extern Oid shape_key_index(Relation relation);
extern bool shape_has_same_columns(const Shape *a, const Shape *b);
extern Bytes shape_encode(const Shape *shape);
extern Shape *shape_decode(Bytes encoded);
extern List *shape_decode_publications(Bytes encoded);

static inline Oid
shape_decode_relid(Bytes encoded)
{
	return bytes_take32(&encoded);
}

#endif
