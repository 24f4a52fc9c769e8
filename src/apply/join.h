/*
 * join.h
 *	  Decides by a parent table which rows are published.
 */
#ifndef REPLICATE_JOIN_H
#define REPLICATE_JOIN_H

#include "utils/snapshot.h"

#include "apply/fold.h"
#include "format/cut.h"

/* A child table that follows its parent. */
typedef struct JoinLink
{
	Oid child;
	bool may_have_orphans; /* else a new parent has no children yet */

	/* The parent's keys under which children may have come or gone, as JSON arrays */
	StringInfo keys;
	bool has_all_keys;
} JoinLink;

typedef struct JudgedRow
{
	Row row;
	bool is_published;
} JudgedRow;

typedef struct Joins Joins;

extern Joins *join_begin(const Subscription *subscription, const Cut *cut);
extern List *join_tables(const Subscription *subscription);
extern bool join_has_parent(Joins *joins, const Shape *shape, Row row);
extern void join_note_change(Joins *joins, const Shape *shape, JudgedRow before, JudgedRow after);
extern void join_note_row(Joins *joins, const Shape *shape, Row row);
extern void join_note_all(Joins *joins, Oid relid);
extern List *join_moved_links(const Joins *joins);
extern void join_end(Joins *joins);
extern void join_serve_probe(Bytes *request, StringInfo reply);

#endif
