/*
 * rows.h
 *	  Reading what a subscriber has answered.
 */
#ifndef REPLICATE_ROWS_H
#define REPLICATE_ROWS_H

#include "libpq-fe.h"

#include "catalog/query.h"
#include "compat.h"

typedef PGresult RemoteRows;

extern char *remote_text(const RemoteRows *rows, int row, const char *column);
extern char *remote_string(const RemoteRows *rows, int row, const char *column);
pg_noreturn extern void remote_report_nonsense(void);
extern int64 remote_integer(const RemoteRows *rows, int row, const char *column);
extern bool remote_boolean(const RemoteRows *rows, int row, const char *column);
extern Rows *remote_as_rows(const RemoteRows *rows);
extern char *remote_row_to_json(const RemoteRows *rows, int row);

static inline int
remote_size(const RemoteRows *rows, int row, const char *column)
{
	return PQgetlength(rows, row, PQfnumber(rows, column));
}

static inline int
remote_count(const RemoteRows *rows)
{
	return PQntuples(rows);
}

#endif
