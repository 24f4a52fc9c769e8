/*
 * references.h
 *	  Keeps uploaded changes from breaking a hub's foreign keys.
 */
#ifndef REPLICATE_REFERENCES_H
#define REPLICATE_REFERENCES_H

#include "conflict/contest.h"

extern void references_note(Contest *contest, Claim *claim);
extern void references_check(bool is_strict);
extern void references_forget(void);

#endif
