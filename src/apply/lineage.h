/*
 * lineage.h
 *	  What a subscriber's position says of the publisher's past.
 */
#ifndef REPLICATE_LINEAGE_H
#define REPLICATE_LINEAGE_H

#include "apply/destination.h"

pg_noreturn extern void lineage_report_rewind(const Subscription *subscription);
extern bool lineage_has_lost_positions(Destination *destination);

/* These need a position on the subscriber. */
extern bool lineage_is_current(Destination *destination);
extern bool lineage_is_ours(Destination *destination);
extern bool lineage_is_past_dump(const Destination *destination);
extern void lineage_store(Destination *destination);
extern void lineage_begin_refresh(Destination *destination, XLogRecPtr lsn);
extern void lineage_note_mend(Destination *destination, Oid relid);
extern void lineage_redo_mends(Destination *destination);
extern void lineage_recall_skips(Destination *destination);

#endif
