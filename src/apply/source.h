/*
 * source.h
 *	  The publisher's tables, and their rows by key.
 */
#ifndef REPLICATE_SOURCE_H
#define REPLICATE_SOURCE_H

#include "storage/itemptr.h"

#include "apply/destination.h"

typedef struct SourceRow
{
	Row row; /* NULL if no published row has the key */
	ItemPointerData tid;
} SourceRow;

/* For services: a table as one subscriber is to have it. */
typedef struct Source
{
	Subscription *subscription; /* only its publication and parameters */
	Target *target;				/* only what the publisher knows */
	Relation relation;			/* NULL if the table is gone */
	RowEncoder *encoder;
} Source;

extern Bytes source_shape(Oid relid);
extern char *source_table_name(Oid relid);
extern double source_estimate_rows(Oid relid);
extern char *source_condition(const Subscription *subscription, const Target *target,
							  bool only_join);
extern int source_fetch(const Subscription *subscription, const Target *target, const Cut *cut,
						const Row *keys, int count, SourceRow *rows);
extern Row source_fetch_row(const Destination *destination, const Target *target, Row key_row);

extern StringInfo source_begin_request(const Subscription *subscription, const Target *target);
extern Source source_open(Bytes *request);
extern void source_put_tid(StringInfo out, ItemPointerData tid);
extern ItemPointerData source_take_tid(Bytes *in);
extern void source_serve_shape(Bytes *request, StringInfo reply);
extern void source_serve_estimate(Bytes *request, StringInfo reply);
extern void source_serve_fetch(Bytes *request, StringInfo reply);

#endif
