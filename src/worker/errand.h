/*
 * errand.h
 *	  Runs one of our functions in a transaction of its own.
 */
#ifndef REPLICATE_ERRAND_H
#define REPLICATE_ERRAND_H

extern void errand_run(const char *sql, const char *argument);

extern PGDLLEXPORT void errand_main(Datum argument);

#endif
