/*
 * condition.h
 *	  A user's condition on the rows of a table, made safe to run on both sides.
 */
#ifndef REPLICATE_CONDITION_H
#define REPLICATE_CONDITION_H

#include "nodes/nodes.h"

#include "format/bytes.h"

extern Node *condition_parse_filter(const char *filter, Oid relid, const char *search_path,
									Oid role);
extern char *condition_to_sql(const char *condition, Oid relid, const char *search_path,
							  bool *is_mutable);
extern void condition_serve(Bytes *request, StringInfo reply);

#endif
