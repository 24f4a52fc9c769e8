/*
 * pipeline.h
 *	  Statements and COPY, sent without waiting for their results.
 */
#ifndef REPLICATE_PIPELINE_H
#define REPLICATE_PIPELINE_H

#include "format/bytes.h"
#include "remote/connection.h"

#define ANY_ROW_COUNT (-1)
#define LONG_ROUND_TRIP_US 2000

/* A statement that is prepared on first use, and so belongs to one connection for each stream. */
typedef struct Prepared
{
	const char *sql;
	char name[24];	/* empty until it has been sent */
	uint32 streams; /* a bit for each in which it is prepared */
} Prepared;

typedef struct Arguments
{
	int count;
	const char *const *values;
	const int *sizes; /* NULL if the values are text, else they are all binary */
} Arguments;

extern void pipeline_set_stream(Remote *remote, int stream);
extern void pipeline_run(Remote *remote, const char *sql, int nparameters,
						 const char *const *parameters, const void *tag);
extern void pipeline_execute(Remote *remote, Prepared *statement, Arguments arguments,
							 int64 expected_rows, const void *tag);
extern void pipeline_deallocate(Remote *remote, const char *name);
extern void pipeline_keep_rows(Remote *remote, RemoteRows **rows);
extern void pipeline_fetch(Remote *remote, const char *sql, Arguments arguments, RemoteRows **rows);
extern bool pipeline_begin_copy(Remote *remote, const char *sql, const void *tag);
extern void pipeline_put_copy(Remote *remote, Bytes tuples);
extern void pipeline_end_copy(Remote *remote);
extern void pipeline_dispatch(Remote *remote);
extern void pipeline_flush(Remote *remote);
extern void pipeline_hurry(Remote *remote);
extern RemoteFailure *pipeline_await_first(Remote *remote, const void *tag);
extern RemoteFailure *pipeline_finish(Remote *remote);
extern void pipeline_finish_or_raise(Remote *remote, const char *doing);
extern RemoteRows *pipeline_query(Remote *remote, const char *sql, Arguments arguments);

/* Does a round trip take long enough to be worth avoiding at a price? */
static inline bool
pipeline_is_long(const Remote *remote)
{
	return remote_round_trip(remote) >= LONG_ROUND_TRIP_US;
}

#endif
