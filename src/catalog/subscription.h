/*
 * subscription.h
 *	  Subscriptions, their articles and their durable state.
 */
#ifndef REPLICATE_SUBSCRIPTION_H
#define REPLICATE_SUBSCRIPTION_H

#include "nodes/pg_list.h"

#include "catalog/query.h"

/* As set_options() allows */
#define MOST_STREAMS 16

typedef struct Article
{
	int64 id;
	Oid relid;
	char *target; /* qualified and quoted name on the subscriber */

	/* How it is initialized */
	bool may_create;
	bool may_have_rows;	 /* which are then compared and mended */
	bool is_trusted;	 /* or taken as they are */
	bool is_streamed;	 /* DDL in the stream creates it, unless the subscriber misses that */
	bool has_parameters; /* its rows depend on the subscription's */
} Article;

typedef struct Skip
{
	XLogRecPtr lsn;
	Oid relid;
} Skip;

typedef struct Subscription
{
	int32 id;
	char *name;
	char *token; /* names it on the subscriber, where ids of several publishers meet */
	int32 publisher;
	int32 publication; /* as the publisher numbers it */
	char *terms;	   /* what SQL there needs to know of the subscription */
	char *dsn;
	bool needs_password;
	bool repairs_conflicts;
	bool is_snapshot; /* it is refreshed, and reads no queue */
	bool replicates_ddl;
	bool has_joins;	  /* some of its articles have a join filter */
	char *parameters; /* a JSON object */
	bool is_runnable;
	bool has_error;
	bool has_connection_error; /* which connecting is enough to clear */
	bool has_position;		   /* the subscriber has been known to hold one */
	int64 epoch;
	char *incarnation; /* renewed whenever it starts over */
	char *lineage;	   /* this server's last runs, as JSON */
	char *seed;		   /* where a restored backup stands, as JSON; or NULL */
	bool is_nosync;
	bool has_started_over;
	bool syncs_with_backup;
	XLogRecPtr backed_up_lsn; /* as last seen by apply/backup.c */
	bool is_expired;
	bool is_rewound; /* it has stopped, as the subscriber has what this server has lost */
	int streams;
	int64 apply_delay; /* in microseconds */
	int nskips;
	Skip *skips; /* those that are open, in order */
	List *articles;
	int64 articles_stamp; /* grows with each article that has to be loaded */
	int64 names_stamp;	  /* without DDL in the stream, differs whenever their names do */
	char *loader_token;	  /* names the articles that are being added, until they have caught up */

	/* The queue's head and the cut at the moment when trusted articles were declared equal */
	XLogRecPtr trusted_head;
	XLogRecPtr trusted_lsn;
	char *trusted_snapshot;
} Subscription;

/* The change that an error is about; all zero if there is none. */
typedef struct FaultPlace
{
	XLogRecPtr lsn;
	char *table_name;
	char *key; /* JSON */
} FaultPlace;

extern Subscription *subscription_load(int32 id);
extern List *articles_tables(const List *articles);
extern void subscription_take_articles(Subscription *subscription, const Rows *rows);
extern bool subscription_skips_part(const Subscription *subscription, XLogRecPtr lsn);
extern bool subscription_skips(const Subscription *subscription, XLogRecPtr lsn, Oid relid);
extern void subscription_lock(int32 id, bool exclusively);
extern void subscription_watch(void);
extern bool subscription_is_stale(void);

extern void subscription_store_position(int32 id, XLogRecPtr durable_lsn);
extern void subscription_store_version(int32 id, int server_version);
extern void subscription_store_ready(const Subscription *subscription, bool ready);
extern void subscription_store_error(int32 id, const ErrorData *error, const char *command,
									 const FaultPlace *place);
extern bool subscription_mend_gap(int32 id, const ErrorData *gap);
extern void subscription_clear_error(int32 id);
extern void subscription_store_applied(int32 id, XLogRecPtr lsn);
extern void subscription_store_loader(int32 id, XLogRecPtr lsn);
extern void subscription_request_resync(int32 id, Oid relid);
extern char *error_summary(const ErrorData *error);

#endif
