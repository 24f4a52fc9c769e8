/*
 * inject.h
 *	  Puts changes into the stream that WAL does not have.
 */
#ifndef REPLICATE_INJECT_H
#define REPLICATE_INJECT_H

#include "nodes/pg_list.h"

#include "format/frame.h"

typedef struct Injection Injection;

extern void inject_record(Oid relid, int32 publication, const char *record);
extern void inject_rows(Oid relid, const List *publications, bool is_reload);

/* Only one can be open at a time. */
extern Injection *inject_begin(Relation relation, int32 publication);
extern void inject_change(Injection *injection, FrameChange change);
extern void inject_end(Injection *injection);

#endif
