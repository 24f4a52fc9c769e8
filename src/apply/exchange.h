/*
 * exchange.h
 *	  An agent's side of a link between two nodes that both take writes.
 */
#ifndef REPLICATE_EXCHANGE_H
#define REPLICATE_EXCHANGE_H

#include "apply/applier.h"

typedef struct Exchange Exchange;

extern void exchange_dismiss(Remote *remote, const char *token);

/* Any session on the other node.  If the subscription is one-way, these do nothing. */
extern void exchange_attach(Destination *destination);
extern void exchange_prepare_node(Destination *destination);
extern bool exchange_is_open(const Destination *destination);
extern void exchange_require_comparable(const Destination *destination);
extern bool exchange_is_with_peer(const Destination *destination);
extern bool exchange_join(Destination *destination, XLogRecPtr shown);
extern void exchange_confer(Destination *destination, XLogRecPtr shown);

extern void exchange_end_refresh(Destination *destination);
extern void exchange_begin_delivery(Destination *destination);

/* Delivery.  All but the first two need exchange_delivers(). */
extern bool exchange_delivers(const Destination *destination);
extern bool exchange_is_upload(const Destination *destination);
extern bool exchange_is_held(Applier *applier, const QueueExtent *extent);
extern Target *exchange_target(Destination *destination, Route *route, Bytes shape);
extern bool exchange_takes_steps(Destination *destination, const char *record, XLogRecPtr lsn);
extern bool exchange_admit(Destination *destination, Target *target, FrameChange *change,
						   XLogRecPtr lsn);
extern Command *exchange_encode(const Change *changes, int count);
extern void exchange_send(Destination *destination, const List *commands);
extern void exchange_insist(Destination *destination, const Change *changes, int count,
							const Position *transaction);
extern void exchange_finish(Destination *destination);

#endif
