/*
 * mend.h
 *	  Makes the subscriber's table equal to the publisher's, moving only what differs.
 */
#ifndef REPLICATE_MEND_H
#define REPLICATE_MEND_H

#include "sync/mismatch.h"

#define DEFAULT_MEND_BATCH 5000

typedef struct Mend
{
	const Comparison *comparison;
	Destination *writer; /* another session than the comparison's */
	int batch_size;

	/*
	 * Begins a transaction of the writer that holds delivery, and returns a cut of what the
	 * subscriber should then have.  NULL if nothing is being delivered to the table.
	 */
	Cut (*hold)(void *argument, Oid relid);
	void *argument;

	bool
		is_delivery; /* differences are the publisher's changes, and no drift to keep a record of */
	int64 counts[MISMATCH_KINDS];
} Mend;

extern void mend_table(Mend *mend);
extern void mend_suspects(List *suspects, void *argument);
extern void mend_check_deferrable_keys(const Mend *mend);

#endif
