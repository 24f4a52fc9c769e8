/*
 * call.h
 *	  Records the calls of procedures whose execution is replicated.
 */
#ifndef REPLICATE_CALL_H
#define REPLICATE_CALL_H

#include "nodes/params.h"
#include "nodes/plannodes.h"

extern List *call_begin(PlannedStmt **plan, ParamListInfo parameters);
extern void call_end(const List *publications, bool succeeded);

#endif
