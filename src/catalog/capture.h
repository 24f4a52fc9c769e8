/*
 * capture.h
 *	  The durable state of capture and of the queue's segments.
 */
#ifndef REPLICATE_CATALOG_CAPTURE_H
#define REPLICATE_CATALOG_CAPTURE_H

#include "access/xlogdefs.h"
#include "nodes/pg_list.h"

extern bool capture_is_wanted(void);
extern List *capture_load_publications(void);
extern List *capture_articles_of(Oid relid, bool only_captured);
extern List *capture_executing_publications(Oid procedure);
extern XLogRecPtr capture_load_watermark(void);
extern void capture_store_extent(XLogRecPtr watermark, XLogRecPtr head);
extern void capture_store_watermark(XLogRecPtr lsn);
extern char *capture_load_gap(void);
extern void capture_store_gap(const char *cause);
extern void capture_store_error(const ErrorData *error);

extern int capture_load_open_segment(void);
extern int capture_rotate_segments(bool *is_full);
extern void capture_settle_segments(int pinned_mask, XLogRecPtr head);

#endif
