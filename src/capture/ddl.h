/*
 * ddl.h
 *	  What the event triggers need to know of the DDL statement that is running.
 */
#ifndef REPLICATE_DDL_H
#define REPLICATE_DDL_H

#include "nodes/plannodes.h"
#include "storage/lock.h"
#include "tcop/deparse_utility.h"

typedef struct DdlStatement DdlStatement;

extern DdlStatement *ddl_begin(const PlannedStmt *plan, const char *query);
extern void ddl_end(DdlStatement *statement);
extern void ddl_note_drop(Oid class_id, Oid object);
extern void ddl_add_note(const char *note);
extern RangeVar *ddl_unannounced(const Node *statement);
extern void ddl_announce(const RangeVar *name);
extern char *ddl_describe(void);
extern char *ddl_describe_grant(const CollectedCommand *command);
extern void ddl_append_settings(StringInfo json);
extern LOCKTAG ddl_gate(void);

#endif
