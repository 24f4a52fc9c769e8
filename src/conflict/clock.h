/*
 * clock.h
 *	  The hybrid clock that stamps versions.
 */
#ifndef REPLICATE_CLOCK_H
#define REPLICATE_CLOCK_H

extern void clock_request_memory(void);

/* These need a transaction. */
extern int64 clock_next(void);
extern void clock_advance(int64 stamp);
extern int64 clock_read(void);

extern void clock_note_version(int64 stamp);
extern int64 clock_last_version(void);

#endif
