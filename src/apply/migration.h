/*
 * migration.h
 *	  Applies a transaction that has DDL or calls among its changes.
 */
#ifndef REPLICATE_MIGRATION_H
#define REPLICATE_MIGRATION_H

#include "apply/applier.h"

extern void migration_apply(Applier *applier, XLogRecPtr lsn);

#endif
