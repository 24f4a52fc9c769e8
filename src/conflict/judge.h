/*
 * judge.h
 *	  Decides between a received change and what this node has.
 */
#ifndef REPLICATE_JUDGE_H
#define REPLICATE_JUDGE_H

#include "conflict/contest.h"

extern void judge_claims(Contest *contest);

#endif
