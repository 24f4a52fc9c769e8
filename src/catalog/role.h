/*
 * role.h
 *	  Runs code that a less trusted role controls with that role's rights.
 */
#ifndef REPLICATE_ROLE_H
#define REPLICATE_ROLE_H

#include "format/value.h"

typedef struct SavedRole
{
	Oid user;
	int security_context;
	int guc_level;
	bool was_read_only;
	int32 publisher; /* which functions that the role may call can change */
} SavedRole;

extern Oid role_owning(Oid relid);
extern SavedRole role_assume(Oid role);
extern SavedRole role_assume_reader(Oid role, const Setting *settings);
extern void role_restore(SavedRole saved);
extern int settings_push(const Setting *settings);

#endif
