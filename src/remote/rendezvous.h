/*
 * rendezvous.h
 *	  Where a distributor's processes meet a subscriber that has dialled in.
 */
#ifndef REPLICATE_RENDEZVOUS_H
#define REPLICATE_RENDEZVOUS_H

extern const char *rendezvous_resolve(const char *dsn);
extern bool rendezvous_is_lasting(const char *dsn);
extern pgsocket rendezvous_open(const char *dsn, bool is_lasting);
extern void rendezvous_close(void);

#endif
