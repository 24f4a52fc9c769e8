/*
 * duplex.h
 *	  Connections that carry something other than our own statements.
 */
#ifndef REPLICATE_DUPLEX_H
#define REPLICATE_DUPLEX_H

#include "format/bytes.h"
#include "remote/connection.h"

#define PEER_DISTRIBUTOR "distributor"

extern pgsocket duplex_socket(const Remote *remote);
extern void duplex_start_query(Remote *remote, const char *sql, const char *parameter);
extern bool duplex_has_answer(Remote *remote);

extern void duplex_begin(Remote *remote);
extern void duplex_send(Remote *remote, Bytes message);
extern bool duplex_flush(Remote *remote);
extern bool duplex_receive(Remote *remote, StringInfo message);

extern void duplex_greet(const Remote *remote, StringInfo out);
extern void duplex_put_parameter(StringInfo out, const char *name, const char *value);

#endif
