/*
 * compare.h
 *	  Finds the rows in which a table differs between two snapshots that should agree.
 */
#ifndef REPLICATE_COMPARE_H
#define REPLICATE_COMPARE_H

#include "storage/itemptr.h"
#include "utils/portal.h"

#include "apply/destination.h"
#include "apply/source.h"
#include "sync/digest.h"

/* One view of each side. */
typedef struct Views
{
	Cut cut;
	Destination *destination; /* in an open transaction */
} Views;

typedef struct Comparison
{
	Bytes shape;
	Views views; /* the subscriber's is a repeatable read */
	Digest digest;
	int64 rows[2]; /* by Side */
	Bitmapset *differing_buckets;
	bool lists_keys; /* else the suspects' key rows are empty */
	bool lists_surplus;
} Comparison;

/* A key under which the sides differ; without a key, a row of which they have different numbers. */
typedef struct Suspect
{
	Row key_row;
	int64 identity;
	int64 copies[2]; /* by Side */
	bool has_equal_copy;
	List *surplus; /* ItemPointers to the publisher's copies that the subscriber lacks */
} Suspect;

typedef struct Listing Listing;

extern Comparison *compare_begin(Oid relid, Views views, const char *condition);
extern void compare_counts(Comparison *comparison);
extern void compare_digests(Comparison *comparison);
extern Listing *compare_list(const Comparison *comparison);
extern List *compare_list_again(const Comparison *comparison, Views views, const List *suspects);
extern List *compare_next_suspects(Listing *listing, int limit);
extern void compare_end_listing(Listing *listing);
extern void compare_begin_reading(Destination *destination, const Target *target);
extern void compare_end_reading(Destination *destination);

#endif
