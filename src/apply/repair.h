/*
 * repair.h
 *	  What happens to a change that the subscriber does not accept.
 */
#ifndef REPLICATE_REPAIR_H
#define REPLICATE_REPAIR_H

#include "apply/fold.h"

extern void repair_change(Destination *destination, Change change, const Position *transaction,
						  RemoteFailure *failure);
pg_noreturn extern void repair_report_duplicates(const RemoteFailure *failure);

#endif
