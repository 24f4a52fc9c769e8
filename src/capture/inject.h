/*
 * inject.h
 *	  Puts changes into the stream that WAL does not have.
 */
#ifndef REPLICATE_INJECT_H
#define REPLICATE_INJECT_H

#include "nodes/pg_list.h"

extern void inject_record(Oid relid, int32 publication, const char *record);
extern void inject_rows(Oid relid, const List *publications, bool is_reload);

#endif
