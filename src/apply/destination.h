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
	bool is_retired; /* its article is gone, but changes from before that may be queued */
	bool repairs_conflicts;
	int64 rows_restored; /* by repairs in this session */
	int64 rows_replaced;
	int64 rows_removed;
	Cut cut;

	/*
	 * A repair may borrow values from the publisher's current row.  If that key has changed hands
	 * since, they are another row's, and an update that moves the row would carry them along.
	 */
	XLogRecPtr loan_from;
	XLogRecPtr loan_until; /* invalid if there is no loan */
	XLogRecPtr last_partial_move;
	Target *target; /* leads to one for each shape that has been met */
} Route;

typedef struct Destination
{
	MemoryContext context;
	Remote *remote;
	Subscription *subscription;
	struct Destination *companion; /* a second session, while existing rows are compared */
	HTAB *routes;
	Position position; /* as committed there */
	Planner planner;
	bool is_reading;	/* in the transaction of a comparison */
	bool is_worn;		/* it has prepared so much that a fresh session is better */
	List *lent_routes;	/* those with a loan */
	int64 revision;		/* of the position row */
	bool has_conflicts; /* that have not been fetched yet */

	Prepared begin;
	Prepared commit;
	Prepared move_position;
	Prepared set_planner;
	Prepared check_targets;
	Prepared record_conflict;
} Destination;

extern Destination *destination_connect(Subscription *subscription);
extern Route *destination_add_route(Destination *destination, const Article *article);
extern Route *destination_route(const Destination *destination, Oid relid);
extern Target *destination_known_target(const Route *route, Bytes encoded_shape);
extern Target *destination_target(Destination *destination, Bytes encoded_shape);

extern void destination_refresh_targets(Destination *destination);

extern void destination_use_planner(Destination *destination, Planner planner);
extern void destination_check_targets(Destination *destination, const List *targets);
extern void destination_raise_unless_in_data(const Destination *destination,
											 const RemoteFailure *failure);
extern void destination_finish_or_raise(Destination *destination);
extern void destination_begin(Destination *destination);
extern void destination_commit(Destination *destination);
extern void destination_roll_back(Destination *destination, const char *command);

#endif
