/*
 * target.h
 *	  How one shape of a published table fits its table on the subscriber.
 */
#ifndef REPLICATE_TARGET_H
#define REPLICATE_TARGET_H

#include "catalog/subscription.h"
#include "format/shape.h"
#include "remote/connection.h"

/* Parallel to the shape's columns */
typedef struct TargetColumn
{
	const char *name; /* quoted */
	char *base_type;  /* without domains and without a type modifier */
	char *exact_type; /* with the modifier */
	Oid wire_type;	  /* in which the values are sent: their own, or text */
	bool is_converted;
	bool is_array;
	bool is_nullable;
	bool is_generated;
	bool is_always_identity;
	bool is_plain; /* a built-in type whose "=" is hashable and cheap */

	/* Those of the unique index, for a key column */
	char *equality;
	char *collation;
} TargetColumn;

/* A unique constraint that the subscriber does not check under session_replication_role. */
typedef struct DeferrableKey
{
	char *name;
	char *columns;
	char *comparable; /* condition for a row to count as a duplicate */
	int first_column; /* in the shape if it is plain, else -1 */
} DeferrableKey;

typedef struct Target
{
	MemoryContext context;
	const Article *article;
	Bytes encoded_shape;
	Shape *shape;
	TargetColumn *columns;
	char *relation;		 /* as in a FROM clause */
	List *extra_columns; /* quoted names of those that only the subscriber has and can write */
	List *deferrable_keys;
	char *column_types; /* as TARGET_COLUMN_TYPES gave them */
	char *type_differences;

	int nkeys;
	int *keys;			 /* indexes of the key columns; those of the unique index, in its order */
	bool keys_adjoin;	 /* they are a run of columns, in order */
	bool has_unique_key; /* else rows are matched by their text, and may have duplicates */
	bool keeps_order;	 /* triggers or rules see every change */
	bool can_copy;
	bool can_freeze;

	List *statements;
	struct Target *other_shape; /* links the table's targets in a ring */
	uint64 run_serial;			/* of the last run of changes that it was part of */
} Target;

/* An expression on pg_class c that changes when binary COPY may mean something else. */
#define TARGET_COLUMN_TYPES \
	"ARRAY(SELECT attname || atttypid FROM pg_attribute" \
	" WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum)::text"

extern Target *target_resolve(Remote *remote, const Article *article, Bytes encoded_shape);
pg_noreturn extern void target_raise(const Target *target, RemoteFailure *failure,
									 const char *doing);

#endif
