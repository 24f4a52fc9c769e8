/*
 * query.h
 *	  Statements on the extension's own tables.
 */
#ifndef REPLICATE_QUERY_H
#define REPLICATE_QUERY_H

#include "access/xlogdefs.h"
#include "utils/portal.h"

#define EXTENSION_NAME "replicate"

/* A result as text, in the memory context of whoever asked. */
typedef struct Rows
{
	int count;
	int ncolumns;
	char **names;
	char **values;
} Rows;

/* Builds the last two arguments of a function that takes text parameters. */
#define PARAMETERS(...) \
	(int) lengthof(((const char *[]){__VA_ARGS__})), ((const char *[]){__VA_ARGS__})
#define NO_PARAMETERS 0, NULL

extern bool catalog_begin(void);
extern void catalog_end(bool began);
extern void catalog_in_subtransaction(void (*work)(void *), void *argument, bool keep);
extern bool catalog_is_installed(void);
extern Oid catalog_relid(const char *table);
extern Rows *catalog_query(const char *sql, int nparameters, const char *const *parameters);
extern Portal catalog_open_named_cursor(const char *name, const char *sql, Snapshot snapshot,
										int options);
extern Rows *catalog_fetch(Portal portal, long count);

extern char *rows_text(const Rows *rows, int row, const char *column);
extern int64 rows_integer(const Rows *rows, int row, const char *column);
extern bool rows_boolean(const Rows *rows, int row, const char *column);
extern XLogRecPtr rows_lsn(const Rows *rows, int row, const char *column);

extern char *integer_to_text(int64 value);
extern char *oids_to_text(const List *relids);
extern char *lsn_to_text(XLogRecPtr lsn);
extern XLogRecPtr lsn_from_text(const char *text);

static inline Portal
catalog_open_cursor(const char *sql, Snapshot snapshot)
{
	return catalog_open_named_cursor(NULL, sql, snapshot, 0);
}

#endif
