/*
 * resolver.h
 *	  What a hub's rule makes of two versions of a row.
 */
#ifndef REPLICATE_RESOLVER_H
#define REPLICATE_RESOLVER_H

#include "conflict/contest.h"

extern bool resolver_prefers_remote(const Contest *contest, Version local, Version remote);
extern void resolver_settle(Contest *contest, Claim *claim, const char *kind);

#endif
