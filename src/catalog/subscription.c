/*
 * subscription.c
 *	  Subscriptions, their articles and their durable state.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"

#include "catalog/publisher.h"
#include "catalog/subscription.h"
#include "task.h"

#define LOCK_POLL_MS 50

/* Whoever changes the articles invalidates their table's cache entry. */
static Oid articles_relid = InvalidOid;
static uint64 invalidations = 0;
static uint64 loaded_after = 0;

static void
note_invalidation(Datum argument, Oid relid)
{
	if (relid == articles_relid || !OidIsValid(relid))
		invalidations++;
}

/* Makes subscription_is_stale() work in this process. */
void
subscription_watch(void)
{
	static bool is_registered = false;
	bool began = catalog_begin();

	articles_relid = catalog_relid("publication_tables");
	if (!is_registered)
		CacheRegisterRelcacheCallback(note_invalidation, (Datum) 0);
	is_registered = true;
	catalog_end(began);
}

/* May the articles have changed between the last load and the last transaction's start? */
bool
subscription_is_stale(void)
{
	return loaded_after != invalidations;
}

/* The rows are those of replicate.articles_under(), in the order of their ids. */
void
subscription_take_articles(Subscription *subscription, const Rows *rows)
{
	subscription->articles = NIL;
	subscription->articles_stamp = subscription->names_stamp = 0;
	for (int i = 0; i < rows->count; i++)
	{
		Article *article = palloc0(sizeof(Article));
		const char *init = rows_text(rows, i, "init");

		article->id = rows_integer(rows, i, "id");
		article->relid = (Oid) rows_integer(rows, i, "relid");
		article->target = rows_text(rows, i, "target");
		article->is_streamed = strcmp(init, "stream") == 0;
		article->has_parameters = rows_boolean(rows, i, "has_parameters");
		article->may_create = strcmp(init, "nosync") != 0 && strcmp(init, "trust") != 0;
		article->may_have_rows = strcmp(init, "snapshot") != 0 || subscription->seed != NULL;
		article->is_trusted = strcmp(init, "trust") == 0;
		subscription->articles = lappend(subscription->articles, article);
		if (!article->is_streamed)
			subscription->articles_stamp = article->id;
		if (!subscription->replicates_ddl)
			subscription->names_stamp ^= rows_integer(rows, i, "name_stamp");
	}
}

/* Returns the OIDs of the Articles' tables. */
List *
articles_tables(const List *articles)
{
	List *relids = NIL;
	ListCell *cell;

	foreach(cell, articles)
		relids = lappend_oid(relids, ((Article *) lfirst(cell))->relid);
	return relids;
}

static void
load_skips(Subscription *subscription)
{
	Rows *rows =
		catalog_query("SELECT lsn, unnest(relids) AS relid FROM replicate.skip_log"
					  " WHERE subscription_id = $1::int AND applied_at IS NULL ORDER BY 1, 2",
					  PARAMETERS(integer_to_text(subscription->id)));

	subscription->nskips = rows->count;
	subscription->skips = palloc(rows->count * sizeof(Skip));
	for (int i = 0; i < rows->count; i++)
		subscription->skips[i] =
			(Skip){rows_lsn(rows, i, "lsn"), (Oid) rows_integer(rows, i, "relid")};
}

static int
compare_skips(const void *a, const void *b)
{
	const Skip *first = a;
	const Skip *second = b;

	if (first->lsn != second->lsn)
		return first->lsn > second->lsn ? 1 : -1;
	return (first->relid > second->relid) - (first->relid < second->relid);
}

bool
subscription_skips(const Subscription *subscription, XLogRecPtr lsn, Oid relid)
{
	Skip wanted = {lsn, relid};

	return subscription->nskips > 0 && bsearch(&wanted, subscription->skips, subscription->nskips,
											   sizeof(Skip), compare_skips) != NULL;
}

/* Is any table's part of the transaction skipped? */
bool
subscription_skips_part(const Subscription *subscription, XLogRecPtr lsn)
{
	for (int i = 0; i < subscription->nskips; i++)
		if (subscription->skips[i].lsn == lsn)
			return true;
	return false;
}

static bool
take_lock(int32 id, LOCKMODE mode, bool waits)
{
	bool began = catalog_begin();
	LOCKTAG tag;
	bool is_taken;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, catalog_relid("subscription_settings"), id, 0);
	is_taken = LockAcquire(&tag, mode, false, !waits) != LOCKACQUIRE_NOT_AVAIL;
	AcceptInvalidationMessages();
	catalog_end(began);
	return is_taken;
}

/* An exclusive lock, held to the end of the transaction, keeps agents from starting. */
void
subscription_lock(int32 id, bool exclusively)
{
	while (!take_lock(id, exclusively ? ExclusiveLock : ShareLock, !task_can_yield()))
		task_sleep(LOCK_POLL_MS, WAIT_FOR_WORKERS);
}

/* Makes its publisher the current one.  Returns NULL if the subscription is gone. */
Subscription *
subscription_load(int32 id)
{
	Subscription *subscription = palloc0(sizeof(Subscription));
	Rows *rows;

	TASK_LOCAL(loaded_after);
	loaded_after = invalidations;
	rows = catalog_query(
		"SELECT *, replicate.lineage(publisher) FROM replicate.agent_settings WHERE id = $1::int",
		PARAMETERS(integer_to_text(id)));
	if (rows->count == 0)
		return NULL;
	subscription->id = id;
	subscription->name = rows_text(rows, 0, "name");
	subscription->token = rows_text(rows, 0, "token");
	current_publisher = subscription->publisher = (int32) rows_integer(rows, 0, "publisher");
	subscription->publication = (int32) rows_integer(rows, 0, "source_id");
	subscription->terms = rows_text(rows, 0, "terms");
	subscription->dsn = rows_text(rows, 0, "dsn");
	subscription->needs_password = rows_boolean(rows, 0, "needs_password");
	subscription->repairs_conflicts = rows_boolean(rows, 0, "repairs_conflicts");
	subscription->is_snapshot = rows_boolean(rows, 0, "is_snapshot");
	subscription->replicates_ddl = rows_boolean(rows, 0, "replicate_ddl");
	subscription->has_joins = rows_boolean(rows, 0, "has_joins");
	subscription->parameters = rows_text(rows, 0, "parameters");
	subscription->is_runnable = rows_boolean(rows, 0, "is_runnable");
	subscription->has_error = rows_boolean(rows, 0, "has_error");
	subscription->has_connection_error = rows_boolean(rows, 0, "has_connection_error");
	subscription->has_position = rows_boolean(rows, 0, "has_position");
	subscription->epoch = rows_integer(rows, 0, "epoch");
	subscription->incarnation = rows_text(rows, 0, "incarnation");
	subscription->lineage = rows_text(rows, 0, "lineage");
	subscription->seed = rows_text(rows, 0, "seed");
	subscription->is_nosync = rows_boolean(rows, 0, "is_nosync");
	subscription->has_started_over = rows_boolean(rows, 0, "has_started_over");
	subscription->syncs_with_backup = rows_boolean(rows, 0, "sync_with_backup");
	subscription->is_expired = rows_boolean(rows, 0, "is_expired");
	subscription->is_rewound = rows_boolean(rows, 0, "is_rewound");
	subscription->loader_token = rows_text(rows, 0, "loader_token");
	subscription->trusted_head = rows_lsn(rows, 0, "trusted_head");
	subscription->trusted_lsn = rows_lsn(rows, 0, "trusted_lsn");
	subscription->trusted_snapshot = rows_text(rows, 0, "trusted_snapshot");
	subscription->streams = (int) rows_integer(rows, 0, "streams");
	subscription->apply_delay = rows_integer(rows, 0, "apply_delay");
	subscription_take_articles(
		subscription,
		catalog_query(
			"SELECT * FROM replicate.agent_articles WHERE subscription = $1::int ORDER BY id",
			PARAMETERS(integer_to_text(id))));
	load_skips(subscription);
	return subscription;
}

/* Records what the subscriber would still have after a crash; the queue keeps all that follows. */
void
subscription_store_position(int32 id, XLogRecPtr durable_lsn)
{
	catalog_query(
		"UPDATE replicate.subscription_state SET durable_lsn = $2::pg_lsn, applied_lsn = NULL,"
		" started_at = CASE WHEN durable_lsn IS NULL THEN now() ELSE started_at END,"
		" advanced_at = CASE WHEN durable_lsn = $2::pg_lsn THEN advanced_at ELSE now() END,"
		" expired_at = CASE WHEN durable_lsn = $2::pg_lsn THEN expired_at END"
		" WHERE id = $1::int AND (durable_lsn IS DISTINCT FROM $2::pg_lsn OR applied_lsn IS NOT NULL)",
		PARAMETERS(integer_to_text(id), lsn_to_text(durable_lsn)));
}

/* DDL is written for the versions that subscribers are known to have. */
void
subscription_store_version(int32 id, int server_version)
{
	catalog_query(
		"UPDATE replicate.subscription_state SET server_version = $2::int WHERE id = $1::int AND server_version IS DISTINCT FROM $2::int",
		PARAMETERS(integer_to_text(id), integer_to_text((int64) server_version / 10000 * 10000)));
}

/* Records whether the subscriber is initialized for all the articles that were loaded. */
void
subscription_store_ready(const Subscription *subscription, bool ready)
{
	catalog_query("UPDATE replicate.subscription_state SET ready_stamp = $2::bigint,"
				  " mend_cause = CASE WHEN $2 IS NULL THEN mend_cause END"
				  " WHERE id = $1::int AND ready_stamp IS DISTINCT FROM $2::bigint",
				  PARAMETERS(integer_to_text(subscription->id),
							 ready ? integer_to_text(subscription->articles_stamp) : NULL));
}

char *
error_summary(const ErrorData *error)
{
	return error->detail ? psprintf("%s\n%s", error->message, error->detail) : error->message;
}

/*
 * A command, which is what makes delivery go on, stops the subscription.  An error that only
 * repeats writes nothing, so an outage causes no steady WAL.
 */
void
subscription_store_error(int32 id, const ErrorData *error, const char *command,
						 const FaultPlace *place)
{
	catalog_query(
		"UPDATE replicate.subscription_state SET last_error = $2, hint = $3, error_code = $4,"
		" command = $5, stopped = $5 IS NOT NULL, error_lsn = nullif($6::pg_lsn, '0/0'),"
		" error_table = $7, error_key = $8::json, error_at = now() WHERE id = $1::int"
		" AND (last_error, command) IS DISTINCT FROM ($2, $5)",
		PARAMETERS(integer_to_text(id), error_summary(error), error->hint,
				   unpack_sql_state(error->sqlerrcode), command, lsn_to_text(place->lsn),
				   place->table_name, place->key));
}

/* Has the subscription start over, unless that is for a person to decide. */
bool
subscription_mend_gap(int32 id, const ErrorData *gap)
{
	return rows_boolean(catalog_query("SELECT replicate.mend_gap($1::int, $2) AS mends",
									  PARAMETERS(integer_to_text(id), error_summary(gap))),
						0, "mends");
}

void
subscription_clear_error(int32 id)
{
	catalog_query("SELECT replicate.clear_error($1::int)", PARAMETERS(integer_to_text(id)));
}

/* For the status, when the agent leaves.  It must not wait then, as nothing could interrupt it. */
void
subscription_store_applied(int32 id, XLogRecPtr lsn)
{
	bool began = catalog_begin();
	Oid relid = catalog_relid("subscription_state");

	if (OidIsValid(relid) && ConditionalLockRelationOid(relid, RowExclusiveLock))
		catalog_query("UPDATE replicate.subscription_state SET applied_lsn = $2::pg_lsn WHERE id ="
					  " (SELECT id FROM replicate.subscription_state"
					  " WHERE id = $1::int AND durable_lsn < $2::pg_lsn FOR UPDATE SKIP LOCKED)",
					  PARAMETERS(integer_to_text(id), lsn_to_text(lsn)));
	catalog_end(began);
}

/*
 * Has a loader run beside the agent, and the queue kept for it from lsn; or, if that is zero, not.
 */
void
subscription_store_loader(int32 id, XLogRecPtr lsn)
{
	catalog_query(
		"UPDATE replicate.subscription_state SET loader_lsn = $2::pg_lsn"
		" WHERE id = $1::int AND (loader_lsn IS NULL) <> ($2 IS NULL)",
		PARAMETERS(integer_to_text(id), XLogRecPtrIsInvalid(lsn) ? NULL : lsn_to_text(lsn)));
}

/* Has a table compared and mended in the background. */
void
subscription_request_resync(int32 id, Oid relid)
{
	catalog_query("INSERT INTO replicate.requested_checks (subscription_id, relid, mends)"
				  " VALUES ($1::int, $2::oid, true)",
				  PARAMETERS(integer_to_text(id), integer_to_text(relid)));
	XLogFlush(GetXLogInsertEndRecPtr());
}
