/*
 * version.h
 *	  Who has last written a row, and when.
 */
#ifndef REPLICATE_VERSION_H
#define REPLICATE_VERSION_H

#include "format/bytes.h"

/* Among rows of replicate.row_versions with one stamp and node, the last of these counts. */
typedef enum VersionState
{
	VERSION_NONE = 0,
	VERSION_CHANGED = 'c',
	VERSION_DELETED = 'd',
	VERSION_PART = 'p',	 /* of one column: see version_column_key() */
	VERSION_JUDGED = 'j' /* a verdict has replaced it */
} VersionState;

typedef struct Version
{
	int64 stamp;
	int32 node;
	VersionState state;
	int64 changed_at; /* the stamp that it had at its node, where a hub has given it another */
} Version;

typedef struct Versions Versions;

extern Bytes version_column_key(Bytes key, int attnum);
extern Versions *versions_open(void);
extern Version versions_find(Versions *versions, Oid relid, Bytes key);
extern void versions_add(Versions *versions, Oid relid, Bytes key, Version version);
extern void versions_close(Versions *versions);

static inline int
version_compare(Version a, Version b)
{
	if (a.stamp != b.stamp)
		return a.stamp > b.stamp ? 1 : -1;
	return (a.node > b.node) - (a.node < b.node);
}

#endif
