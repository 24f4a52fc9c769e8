/*
 * link.h
 *	  Access to the current publisher, which is this database or one that it distributes for.
 */
#ifndef REPLICATE_LINK_H
#define REPLICATE_LINK_H

#include "catalog/query.h"
#include "format/bytes.h"

/* Runs in the publisher's database.  Those that api/distributor.c lists can be called from afar. */
typedef void (*Service)(Bytes *request, StringInfo reply);

#define SERVICE(function) #function, function

extern void publisher_join_transaction(void);
extern bool publisher_has_joined(void);
extern Rows *publisher_query(const char *sql, int nparameters, const char *const *parameters);
extern Bytes publisher_call(const char *name, Service service, const StringInfoData *request);
extern void publisher_call_ahead(const char *name, Service service, const StringInfoData *request);

#endif
