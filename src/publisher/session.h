/*
 * session.h
 *	  A distributor's connection to a publisher.
 */
#ifndef REPLICATE_SESSION_H
#define REPLICATE_SESSION_H

#include "format/bytes.h"
#include "remote/connection.h"

/* Any change to a service's request or reply, or to the SQL that is called, needs a new one. */
#define DISTRIBUTION_PROTOCOL 1

extern Remote *session_open(const char *dsn, const char *origin, char **run);
extern void session_send(Remote *remote, const char *service, Bytes request);
extern Bytes session_receive(Remote *remote);

#endif
