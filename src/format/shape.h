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

/* Records that are not rows travel as inserts into tables that no database has. */
#define DDL_RELID ((Oid) 1)
#define CALL_RELID ((Oid) 2)

/* A publication that held the table at the time, and how. */
typedef struct ShapeArticle
{
	int32 publication;
	int64 id;
	int64 version; /* of its options; zero if it has none */
} ShapeArticle;

typedef struct ShapeColumn
{
	char *name;
	AttrNumber attnum;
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
	List *articles; /* of ShapeArticle */
	char *name;		/* qualified and quoted */
	RowIdentity identity;
	int ncolumns;
	ShapeColumn *columns;
} Shape;

extern Shape *shape_of_relation(Relation relation, List *articles);
extern Shape *shape_of_record(Oid relid, int32 publication);
extern Shape *shape_narrow(const Shape *shape, const Bitmapset *attnums);
extern int shape_find_column(const Shape *shape, AttrNumber attnum);
extern Oid shape_key_index(Relation relation);
extern bool shape_has_same_columns(const Shape *a, const Shape *b);
extern Bytes shape_encode(const Shape *shape);
extern Shape *shape_decode(Bytes encoded);
extern List *shape_decode_articles(Bytes encoded);
extern const ShapeArticle *shape_find_article(const List *articles, int32 publication);

static inline bool
shape_is_record(Oid relid)
{
	return relid == DDL_RELID || relid == CALL_RELID;
}

static inline Oid
shape_decode_relid(Bytes encoded)
{
	return bytes_take32(&encoded);
}

#endif
