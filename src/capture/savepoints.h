/*
 * savepoints.h
 *	  Keeps DDL that a savepoint has rolled back from misleading the decoder.
 */
#ifndef REPLICATE_SAVEPOINTS_H
#define REPLICATE_SAVEPOINTS_H

#include "replication/logical.h"

extern void savepoints_forget_rolled_back(const LogicalDecodingContext *decoding);

#endif
