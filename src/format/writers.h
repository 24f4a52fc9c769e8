/*
 * writers.h
 *	  What the two ends of a link between writers agree on, besides frames.
 */
#ifndef REPLICATE_WRITERS_H
#define REPLICATE_WRITERS_H

#include "utils/builtins.h"

typedef enum NodeRole
{
	NODE_HUB,  /* the publisher of updating or merge subscribers */
	NODE_SITE, /* such a subscriber */
	NODE_PEER
} NodeRole;

/* How a frame is to be received */
typedef enum Manner
{
	MANNER_YIELDING = 'y', /* gives way to this node's transactions */
	MANNER_PATIENT = 'p',
	MANNER_EXCLUSIVE = 'x', /* keeps other writers out of the tables */
	MANNER_IMMEDIATE = 'i'	/* for a transaction that has not committed at its site */
} Manner;

static inline NodeRole
writers_parse_role(const char *role)
{
	if (strcmp(role, "hub") == 0)
		return NODE_HUB;
	return strcmp(role, "site") == 0 ? NODE_SITE : NODE_PEER;
}

/* Ends the hub's half of an immediate transaction. */
static inline char *
writers_ending_statement(const char *name, bool commits)
{
	return psprintf("%s PREPARED %s", commits ? "COMMIT" : "ROLLBACK", quote_literal_cstr(name));
}

#endif
