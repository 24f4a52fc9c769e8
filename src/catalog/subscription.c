/*
 * subscription.c
 *	  Subscriptions, their articles and their durable state.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/inval.h"

#include "catalog/subscription.h"

/* Whoever changes the articles invalidates their table's cache entry. */
static Oid articles_relid = InvalidOid;
static bool is_stale = false;

static void
note_invalidation(Datum argument, Oid relid)
{
	if (relid == articles_relid || !OidIsValid(relid))
		is_stale = true;
}

/* Makes subscription_is_stale() work in this process. */
void
subscription_watch(void)
{
	bool began = catalog_begin();

	articles_relid = catalog_relid("publication_tables");
	CacheRegisterRelcacheCallback(note_invalidation, (Datum) 0);
	catalog_end(began);
}

/* May the articles have changed between the last load and the last transaction's start? */
bool
subscription_is_stale(void)
{
	return is_stale;
}

static List *
load_articles(int32 publication)
{
	Rows *rows = catalog_query("SELECT id, relid::oid, format('%I.%I', target_schema, target_name)"
							   " AS target FROM replicate.publication_tables"
							   " WHERE publication_id = $1::int ORDER BY id",
							   PARAMETERS(integer_to_text(publication)));
	List *articles = NIL;

	for (int i = 0; i < rows->count; i++)
	{
		Article *article = palloc0(sizeof(Article));

		article->id = rows_integer(rows, i, "id");
		article->relid = (Oid) rows_integer(rows, i, "relid");
		article->target = rows_text(rows, i, "target");
		articles = lappend(articles, article);
	}
	return articles;
}

/* Returns NULL if the subscription is gone. */
Subscription *
subscription_load(int32 id)
{
	Subscription *subscription = palloc0(sizeof(Subscription));
	ListCell *cell;
	Rows *rows;

	is_stale = false;
	rows = catalog_query("SELECT * FROM replicate.agent_settings WHERE id = $1::int",
						 PARAMETERS(integer_to_text(id)));
	if (rows->count == 0)
		return NULL;
	subscription->id = id;
	subscription->name = rows_text(rows, 0, "name");
	subscription->token = rows_text(rows, 0, "token");
	subscription->publication = (int32) rows_integer(rows, 0, "publication_id");
	subscription->dsn = rows_text(rows, 0, "dsn");
	subscription->needs_password = rows_boolean(rows, 0, "needs_password");
	subscription->repairs_conflicts = rows_boolean(rows, 0, "repairs_conflicts");
	subscription->is_runnable = rows_boolean(rows, 0, "is_runnable");
	subscription->has_error = rows_boolean(rows, 0, "has_error");
	subscription->has_connection_error = rows_boolean(rows, 0, "has_connection_error");
	subscription->has_position = rows_boolean(rows, 0, "has_position");
	subscription->epoch = rows_integer(rows, 0, "epoch");
	subscription->articles = load_articles(subscription->publication);
	foreach(cell, subscription->articles)
		subscription->articles_stamp += ((Article *) lfirst(cell))->id;
	return subscription;
}

/* Records what the subscriber would still have after a crash; the queue keeps all that follows. */
void
subscription_store_position(int32 id, XLogRecPtr durable_lsn)
{
	catalog_query("UPDATE replicate.subscription_state SET durable_lsn = $2::pg_lsn"
				  " WHERE id = $1::int AND durable_lsn IS DISTINCT FROM $2::pg_lsn",
				  PARAMETERS(integer_to_text(id), lsn_to_text(durable_lsn)));
}

/* Records whether the subscriber is initialized for all the articles that were loaded. */
void
subscription_store_ready(const Subscription *subscription, bool ready)
{
	catalog_query("UPDATE replicate.subscription_state SET ready_stamp = $2::bigint"
				  " WHERE id = $1::int AND ready_stamp IS DISTINCT FROM $2::bigint",
				  PARAMETERS(integer_to_text(subscription->id),
							 ready ? integer_to_text(subscription->articles_stamp) : NULL));
}

char *
error_summary(const ErrorData *error)
{
	return error->detail ? psprintf("%s\n%s", error->message, error->detail) : error->message;
}

/* An error that only repeats writes nothing, so an outage causes no steady WAL. */
void
subscription_store_error(int32 id, const ErrorData *error, bool stop)
{
	catalog_query("UPDATE replicate.subscription_state SET last_error = $2, hint = $3,"
				  " error_code = $4, stopped = $5::bool, error_at = now() WHERE id = $1::int"
				  " AND (last_error, stopped) IS DISTINCT FROM ($2, $5::bool)",
				  PARAMETERS(integer_to_text(id), error_summary(error), error->hint,
							 unpack_sql_state(error->sqlerrcode), stop ? "true" : "false"));
}

void
subscription_clear_error(int32 id)
{
	catalog_query("SELECT replicate.clear_error($1::int)", PARAMETERS(integer_to_text(id)));
}
