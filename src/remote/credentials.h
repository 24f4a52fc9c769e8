/*
 * credentials.h
 *	  Keeps those who are no superusers from connecting with the server's own credentials.
 */
#ifndef REPLICATE_CREDENTIALS_H
#define REPLICATE_CREDENTIALS_H

#include "libpq-fe.h"

#include "format/value.h"

#define CREDENTIAL_OVERRIDES 2

extern const Setting credentials_overrides[CREDENTIAL_OVERRIDES];

extern void credentials_check_options(const PQconninfoOption *options);
extern void credentials_check_login(const PGconn *connection);

#endif
