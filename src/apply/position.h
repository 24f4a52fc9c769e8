/*
 * position.h
 *	  What a subscriber itself records about a subscription.
 */
#ifndef REPLICATE_POSITION_H
#define REPLICATE_POSITION_H

#include "apply/destination.h"

/* The first half of our advisory lock keys; the second is a hash of the token, or zero. */
#define POSITION_LOCK_CLASS "1919250540"

extern const char *position_tables_script(void);
extern bool position_tables_exist(Remote *remote);
extern void position_claim(Destination *destination);
extern bool position_is_intact(Destination *destination, Oid *table);
extern bool position_load(Destination *destination, bool locks);
extern void position_reset(Destination *destination, const Position *start);
extern void position_move(Destination *destination, const Position *start, const Position *end);
extern void position_make_durable(Destination *destination);
extern void position_store_schema_lsn(Destination *destination, XLogRecPtr lsn);
extern bool position_loader_precedes(Destination *destination, XLogRecPtr lsn);
extern void position_give_up(Destination *destination, const char *agent_token);
extern bool position_hand_over(Destination *destination, const char *agent_token);
extern bool position_is_taken_over(Remote *remote, const char *token);
extern void position_forget(Remote *remote, const char *token);

#endif
