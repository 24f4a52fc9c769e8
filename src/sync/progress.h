/*
 * progress.h
 *	  How far a long job has got, for other sessions to see.
 */
#ifndef REPLICATE_PROGRESS_H
#define REPLICATE_PROGRESS_H

#include "datatype/timestamp.h"
#include "storage/spin.h"

typedef struct ProgressReport
{
	char operation[32]; /* empty if there is no job */
	char phase[64];
	char object[3 * NAMEDATALEN];
	TimestampTz started_at;
	int64 tables_done;
	int64 tables_total;
	int64 rows_done;
	int64 rows_total; /* an estimate */
} ProgressReport;

/* Lives in shared memory. */
typedef struct Progress
{
	slock_t mutex;
	ProgressReport report;
} Progress;

extern void progress_attach(Progress *progress);
extern void progress_clear(Progress *progress);
extern void progress_begin(const char *operation);
extern void progress_set_phase(const char *phase, const char *object);
extern void progress_set_totals(int64 tables, int64 rows);
extern void progress_advance(int64 tables, int64 rows);
extern void progress_end(void);
extern ProgressReport progress_read(Progress *progress);

#endif
