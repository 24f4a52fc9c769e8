/*
 * subcommands.h
 *	  Takes the text of an ALTER TABLE apart.
 */
#ifndef REPLICATE_SUBCOMMANDS_H
#define REPLICATE_SUBCOMMANDS_H

#include "lib/stringinfo.h"
#include "nodes/parsenodes.h"

extern void subcommands_describe(StringInfo json, const AlterTableStmt *statement,
								 const char *query, int start, int end);

#endif
