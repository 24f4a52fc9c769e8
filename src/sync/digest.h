/*
 * digest.h
 *	  The SQL by which either side sums up or lists the rows of a table.
 */
#ifndef REPLICATE_DIGEST_H
#define REPLICATE_DIGEST_H

#include "apply/target.h"

typedef enum Side
{
	SIDE_PUBLISHER,
	SIDE_SUBSCRIBER
} Side;

/* How rows are put into buckets: by ranges of an integer key, or else by a hash of the key. */
typedef struct Digest
{
	const Target *target;
	const char *condition;
	const char *published; /* SQL for the publisher's rows that are; NULL stands for all */
	bool converts_text;	   /* the two sides have different encodings */
	bool by_range;
	int64 lowest;
	int64 highest;
	int shift;
	int nbuckets;
} Digest;

extern char *digest_bounds_query(const Digest *digest);
extern void digest_choose_buckets(Digest *digest, double rows, const Rows *bounds);
extern char *digest_count_query(const Digest *digest, Side side);
extern char *digest_sums_query(const Digest *digest, Side side);
extern char *digest_lookup_query(const Digest *digest, Side side, const char *identities);
extern char *digest_listed_types(const Digest *digest);
extern char *digest_list_query(const Digest *digest, Side side, const Bitmapset *buckets);

#endif
