/*
 * commit.h
 *	  Begins and commits an applier's transactions on the subscriber.
 */
#ifndef REPLICATE_COMMIT_H
#define REPLICATE_COMMIT_H

#include "apply/applier.h"

extern bool commit_is_pending(const Applier *applier);
extern void commit_begin(Applier *applier, const Position *end);
extern void commit_note_unchecked(Applier *applier, const Change *changes, int count);
extern void commit_check_keys(Applier *applier, const Position *transaction);
extern void commit_end_division(Applier *applier);
extern void commit_send(Applier *applier, const Position *end);
extern void commit_confirm(Applier *applier);
extern void commit_await_all(Applier *applier);
extern void commit_now(Applier *applier, const Position *end);

#endif
