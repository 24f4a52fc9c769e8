/*
 * inventory.h
 *	  Which tables a subscriber has from a subscription, and as of which cuts.
 */
#ifndef REPLICATE_INVENTORY_H
#define REPLICATE_INVENTORY_H

#include "apply/destination.h"

extern char *inventory_load_routes(Destination *destination);
extern void inventory_store_outdated(Destination *destination, const char *token,
									 const char *relids);
extern void inventory_follow_renames(Destination *destination);
extern void inventory_store_planned(Destination *destination, Route *route, int64 article,
									const char *target);
extern void inventory_store_tables(Destination *destination, const char *tables,
								   const char *outdated);
extern void inventory_store_filling(Destination *destination, Oid relid);
extern void inventory_store_loaded(Destination *destination, Route *route, const Cut *cut);
extern void inventory_store_joined(Destination *destination, Route *route, int64 article,
								   const char *target);
extern void inventory_store_departures(Destination *destination);
extern char *inventory_locate_tables(Destination *destination);
extern void inventory_store_names(Destination *destination, const char *places);
extern void inventory_store_name(Destination *destination, const Route *route, const char *target);
extern void inventory_store_left(Destination *destination, Route *route);
extern void inventory_store_loan(Destination *destination, Route *route, XLogRecPtr lsn);
extern void inventory_settle_loans(Destination *destination, XLogRecPtr lsn);

#endif
