/*
 * link.h
 *	  What this node knows of the one whose changes it receives.
 */
#ifndef REPLICATE_LINK_H
#define REPLICATE_LINK_H

#include "format/writers.h"
#include "nodes/bitmapset.h"

#include "format/shape.h"

typedef struct Link
{
	int32 publication;
	NodeRole role; /* this node's */
	int32 own_node;
	int32 node;
	bool keeps_versions;
	bool sends_verdicts;
	bool meets_doubts; /* a lock may be a prepared transaction's, which the sender has to end */
	int64 horizon;	   /* no change up to this stamp is still to come */
	struct Rows *priorities;
} Link;

/* In the order of replicate.resolver_names() */
typedef enum Resolver
{
	RESOLVER_PUBLISHER,
	RESOLVER_SUBSCRIBER,
	RESOLVER_PRIORITY,
	RESOLVER_FIRST,
	RESOLVER_LAST,
	RESOLVER_ADDITIVE,
	RESOLVER_FUNCTION
} Resolver;

typedef struct Rule
{
	Resolver resolver;
	const char *name;	 /* for a function, qualified and quoted */
	Bitmapset *additive; /* attribute numbers */
	bool tracks_columns;
} Rule;

/* Where the rows of one of the other node's shapes go. */
typedef struct Inbound
{
	Shape *shape;
	Oid relid;			 /* invalid if the table has been dropped here */
	AttrNumber *attnums; /* for each column of the shape; zero if it has no place here */
	struct Rows *fills;	 /* at a peer: see replicate.inbound_fills() */
	Rule rule;
} Inbound;

extern const Link *link_load(int32 node);
extern const Inbound *link_find_table(const Link *link, Bytes shape);
extern double link_priority(const Link *link, int32 node);
extern void link_take_turn(int32 publication);

#endif
