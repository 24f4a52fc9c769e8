/*
 * cursor.h
 *	  Queries on the publisher's tables as of a cut.
 */
#ifndef REPLICATE_CURSOR_H
#define REPLICATE_CURSOR_H

#include "catalog/query.h"
#include "format/cut.h"

typedef struct CutCursor
{
	char *name;
	Oid owned; /* the table whose owner runs the query; invalid for the caller */
} CutCursor;

extern CutCursor *cursor_open(const Cut *cut, Oid owned, const char *sql);
extern Rows *cursor_fetch(const CutCursor *cursor, long count);
extern void cursor_close(const CutCursor *cursor);
extern Rows *cursor_query(const Cut *cut, Oid owned, const char *sql);

extern void cursor_serve_open(Bytes *request, StringInfo reply);
extern void cursor_serve_fetch(Bytes *request, StringInfo reply);
extern void cursor_serve_close(Bytes *request, StringInfo reply);

#endif
