/*
 * destination.h
 *	  A session on a subscriber, and where each published table goes there.
 */
#ifndef REPLICATE_DESTINATION_H
#define REPLICATE_DESTINATION_H

#include "utils/hsearch.h"

#include "apply/statement.h"
#include "format/cut.h"

typedef struct Route
{
	Oid relid;
	const Article *article;
	bool is_planned; /* the subscriber knows of the article */
	bool is_loaded;	 /* it has the rows, as of the cut */
	Cut cut;
	Target *target; /* leads to one for each shape that has been met */
} Route;

typedef struct Destination
{
	MemoryContext context;
	Remote *remote;
	Subscription *subscription;
	HTAB *routes;
	Position position; /* as committed there */
	Planner planner;
	bool has_conflicts; /* that have not been fetched yet */

	Prepared begin;
	Prepared commit;
	Prepared move_position;
	Prepared set_planner;
	Prepared check_column_types;
	Prepared record_conflict;
} Destination;

extern Destination *destination_connect(Subscription *subscription);
extern Route *destination_route(const Destination *destination, Oid relid);
extern Target *destination_known_target(const Route *route, Bytes encoded_shape);
extern Target *destination_target(Destination *destination, Bytes encoded_shape);

extern void destination_refresh_targets(Destination *destination);

extern void destination_use_planner(Destination *destination, Planner planner);
extern void destination_begin(Destination *destination);
extern void destination_commit(Destination *destination);
extern void destination_roll_back(Destination *destination, const char *command);

#endif
