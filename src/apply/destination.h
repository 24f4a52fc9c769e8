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
	const Article *article; /* NULL if it has joined or left the publication since that was read */
	bool is_present;		/* the subscriber has the table from us, and so takes its DDL */
	int64 planned_article;	/* the id under which it takes rows; zero if under none */
	bool is_loaded;			/* it has the rows, as of the cut */
	bool may_be_partly_filled; /* by streams that committed without the first */
	bool may_have_kept_rows;
	bool kept_rows;	 /* through the last DDL that changed their values, so they are updated */
	List *sequences; /* those that feed the table */
	List *shares;	 /* see share.c */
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
	struct Destination *sessions[MOST_STREAMS]; /* of the further streams */
	HTAB *routes;
	Position position;	   /* as committed there */
	XLogRecPtr schema_lsn; /* its first copy reflects all DDL up to here; invalid before that */
	XLogRecPtr takes_calls_after; /* it gets the rows of earlier ones */
	XLogRecPtr shares_end;		  /* if valid, it has a part of the transactions up to here */
	XLogRecPtr held_from;		  /* the position that has really been committed, while holding */
	struct Sequences *sequences;  /* NULL if this session does not follow them */
	struct Sources *sources;	  /* NULL unless this session has claimed the position */
	struct Exchange *exchange;	  /* NULL unless the subscriber takes writes too */
	struct Joins *joins;		  /* while it is holding */
	List *detoured_targets;		  /* see retry.c */
	List *lent_routes;			  /* those with a loan */
	List *leaving;	/* OIDs of tables that are no articles, and may have changes queued */
	int64 revision; /* of the position row */
	uint64 rollbacks;
	int64 statements_revisited; /* by the subscriber, on account of DDL */
	List *forgotten;			/* names of statements that are still to be deallocated */
	Planner planner;

	bool takes_ddl;	 /* now, as opposed to after the first copy is complete */
	bool is_holding; /* what would be transactions are savepoints in one */
	bool has_owner_functions;
	bool is_reading;		   /* in the transaction of a comparison */
	bool is_worn;			   /* it has prepared so much that a fresh session is better */
	bool has_requested_checks; /* of which the manager has not been told */
	bool has_conflicts;		   /* that have not been fetched yet */

	Prepared begin;
	Prepared commit;
	Prepared move_position;
	Prepared set_planner;
	Prepared check_targets;
	Prepared check_owned_targets;
	Prepared record_conflict;
	Prepared run_as;
	Prepared set_search_path;
} Destination;

extern Destination *destination_connect(Subscription *subscription);
extern void destination_reset_routes(Destination *destination);
extern Route *destination_add_route(Destination *destination, Oid relid);
extern Route *destination_route(const Destination *destination, Oid relid);
extern Target *destination_known_target(const Route *route, Bytes encoded_shape);
extern void destination_add_target(Route *route, Target *target);
extern Target *destination_target(Destination *destination, Bytes encoded_shape);

extern void destination_forget_targets(Destination *destination, Route *route);
extern void destination_forget_all_targets(Destination *destination);
extern void destination_note_ddl(Destination *destination);

extern void destination_use_planner(Destination *destination, Planner planner);
extern void destination_check_targets(Destination *destination, const List *targets);
extern void destination_raise_unless_in_data(const Destination *destination,
											 const RemoteFailure *failure);
extern void destination_finish_or_raise(Destination *destination);
extern void destination_begin(Destination *destination);
extern void destination_send_commit(Destination *destination);
extern void destination_commit(Destination *destination);
extern void destination_roll_back(Destination *destination, const char *savepoint);
extern void destination_hold(Destination *destination);
extern void destination_release(Destination *destination);

/* Does the subscriber take the table's rows under its current article, or is it about to? */
static inline bool
route_is_planned(const Route *route)
{
	return route->article != NULL && route->planned_article == route->article->id;
}

#endif
