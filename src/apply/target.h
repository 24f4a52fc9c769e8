/*
 * target.h
 *	  How one shape of a published table fits its table on the subscriber.
 */
#ifndef REPLICATE_TARGET_H
#define REPLICATE_TARGET_H

#include "catalog/pg_type.h"

#include "apply/filter.h"
#include "catalog/subscription.h"
#include "format/row.h"
#include "remote/connection.h"

/* Parallel to the shape's columns */
typedef struct TargetColumn
{
	const char *name; /* quoted */
	char *base_type;  /* without domains and without a type modifier */
	char *declared_type;
	char *exact_type; /* with the modifier */
	Oid type;		  /* the base type's OID there */
	int32 typmod;
	Oid wire_type; /* in which the values are sent: their own, or text */
	bool is_converted;
	bool is_array;
	bool is_nullable;
	bool is_generated;
	bool is_always_identity;
	bool leads_index;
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
	int first_column; /* in the shape if pg_catalog can compare it, else -1 */
} DeferrableKey;

/* What is called there in place of an operation. */
typedef struct Routine
{
	char *invocation; /* "CALL name" or "SELECT name"; NULL if there is none */
	char *search_path;
} Routine;

/* Where a table's changes go in a division among streams */
typedef struct Allotment
{
	uint64 division; /* its serial */
	int stream;
	bool may_split;
	int64 changes;
} Allotment;

/* How updates get past unique values that change hands: see retry.c */
typedef enum Detour
{
	DETOUR_NONE,
	DETOUR_REPLACE, /* as deletes and inserts */
	DETOUR_IN_ORDER /* one by one */
} Detour;

typedef struct Target
{
	MemoryContext context;
	char *name; /* qualified and quoted */
	Bytes encoded_shape;
	int64 article; /* the id that the shape names */
	ArticleOptions options;
	Shape *source; /* as the rows were captured */
	Shape *shape;  /* the columns of those that are published */
	Filter *filter;
	bool is_selective; /* not every change goes there as it is */
	TargetColumn *columns;
	char *relation;		 /* as in a FROM clause */
	List *extra_columns; /* quoted names of those that only the subscriber has and can write */
	List *row_type;		 /* for each column there, its index in the shape or -1 */
	Routine on_insert;
	Routine on_update;
	Routine on_delete;
	char *owner;	   /* quoted; NULL if that role can do all that we can */
	char *owner_needs; /* see owner_run() */
	bool forces_row_security;
	bool runs_as_owner; /* writing may reach code that the owner controls */
	List *deferrable_keys;
	Oid remote_relid;
	int64 signature;
	char *type_differences;

	int nkeys;
	int *keys;			  /* indexes of the key columns; those of the unique index, in its order */
	bool keys_adjoin;	  /* they are a run of columns, in order */
	bool has_unique_key;  /* else rows are matched by their text, and may have duplicates */
	bool can_scan_keys;	  /* the index can look for an array of them as it is sent */
	bool has_rival_index; /* which has that key behind another column */
	bool keeps_order;	  /* triggers or rules see every change */
	bool is_exchanged; /* its changes go to the other node's engine, and all of this is unknown */
	bool can_split;	   /* rows whose keys have different bytes can never collide */
	bool can_copy;
	bool can_freeze;
	int64 smallest_copy; /* in rows */

	List *statements;
	struct Target *other_shape; /* links the table's targets in a ring */
	uint64 run_serial;			/* of the last run of changes that it was part of */
	int commands_in_run;
	Detour detour;
	Allotment allotment;
	uint64 send_serial; /* of the last commands that were sent */
} Target;

/*
 * An expression that changes with whatever a Target records of the table c.oid.  It needs has_code
 * only for a table with a lesser owner.
 */
#define TARGET_SIGNATURE(has_code) \
	"((SELECT coalesce(bit_xor(hashnameextended(attname, (atttypid::bigint << 32) + atttypmod::bigint * 512" \
	" + attgenerated::int * 2 + attidentity::int + attnotnull::int)), 0)" \
	" FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0)" \
	" # (SELECT coalesce(bit_xor(indexrelid::bigint << 1), 0) FROM pg_index" \
	" WHERE indrelid = c.oid AND indisunique AND indisvalid) # " TARGET_KEEPS_ORDER "::int" \
	" # (SELECT CASE WHEN " TARGET_HAS_LESSER_OWNER " THEN relowner::bigint << 31 | " has_code \
	"::int << 1 ELSE 0 END" \
	" FROM pg_class r WHERE r.oid = c.oid))"
#define TARGET_KEEPS_ORDER \
	"(EXISTS (SELECT FROM pg_trigger WHERE tgenabled IN ('A', 'R')" \
	"  AND tgrelid = ANY (c.oid || ARRAY(SELECT (pg_partition_tree(c.oid)).relid::oid))" \
	" AND NOT (tgisinternal AND starts_with(tgname, 'replicate_')) OFFSET 0) OR" \
	" EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('A', 'R') OFFSET 0))"

/* These two are about its row r of pg_class.  Even an enum can have a cast with a function. */
#define TARGET_HAS_LESSER_OWNER "NOT pg_has_role(r.relowner, current_user, 'MEMBER')"
#define TARGET_HAS_CODE \
	"(r.relkind <> 'r' OR r.relchecks > 0 OR " TARGET_KEEPS_ORDER \
	" OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = r.oid" \
	" AND (atttypid >= 16384 OR attgenerated <> '') OFFSET 0)" \
	" OR EXISTS (SELECT FROM pg_index WHERE indrelid = r.oid" \
	" AND num_nonnulls(indexprs, indpred) > 0 OFFSET 0)" \
	" OR EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = r.oid AND stxexprs IS NOT NULL OFFSET 0)" \
	" OR r.relispartition AND EXISTS (SELECT FROM pg_partitioned_table WHERE partexprs IS NOT NULL" \
	" AND partrelid IN (SELECT pg_partition_ancestors(r.oid)) OFFSET 0))"

static inline const Routine *
target_routine(const Target *target, Operation operation)
{
	if (operation == OPERATION_INSERT)
		return &target->on_insert;
	return operation == OPERATION_UPDATE ? &target->on_update : &target->on_delete;
}

/* SQL for the rows there that are this table's. */
static inline const char *
target_scope(const Target *target)
{
	return target->options.scope ? target->options.scope : "true";
}

static inline bool
is_integer_type(Oid type)
{
	return type == INT2OID || type == INT4OID || type == INT8OID;
}

/* What the subscriber says of a table. */
typedef struct Description
{
	RemoteRows *table;
	RemoteRows *columns;
	RemoteRows *keys;
	RemoteRows *needs;
} Description;

extern void target_ask(Remote *remote, const Target *target, Description *description);
extern void target_complete(Remote *remote, Target *target, const Description *description);
extern Target *target_create(const Subscription *subscription, const Article *article,
							 Bytes encoded_shape);
extern Target *target_resolve(Remote *remote, const Subscription *subscription,
							  const Article *article, Bytes encoded_shape);
extern Row target_read_row(const Target *target, const RemoteRows *rows, int row, bool key_only);
pg_noreturn extern void target_raise(const Target *target, RemoteFailure *failure,
									 const char *doing);

#endif
