/*
 * repair.h
 *	  What happens to a change that the subscriber does not accept.
 */
#ifndef REPLICATE_REPAIR_H
#define REPLICATE_REPAIR_H

#include "apply/conflict.h"
#include "apply/fold.h"

/* More than any table's unique indexes can ask for; past it, something undoes our repairs. */
#define MOST_REPAIRS 100

extern FaultPlace repair_fault_place;
extern Conflict repair_stopping_conflict;

extern void repair_note_place(XLogRecPtr lsn, const Change *change);
extern void repair_change(Destination *destination, Change change, const Position *transaction,
						  RemoteFailure *failure);
extern bool repair_ahead(Destination *destination, Change *change, const Position *transaction);
extern void repair_duplicates(Destination *destination, const Position *transaction,
							  RemoteFailure *failure);

#endif
