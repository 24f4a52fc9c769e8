/*
 * sources.c
 *	  Tells a subscriber where its rows come from, and refuses to send any back there.
 *
 * A subscriber that publishes on adds what it has been told to what it tells, so each node knows
 *all the tables that its rows have been in; sql/cascades.sql has the details.  A link closes a loop
 *if it leads to one of those.
 *
 * That is looked at again before each commit on the subscriber, if the publisher's knowledge has
 * changed.  News thus reaches each node no later than the rows that it is about, and however the
 * links of a loop race, no row gets past the last one.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/relation.h"
#include "common/hashfn.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "apply/sources.h"

typedef struct Sources
{
	bool is_current; /* the subscriber has been told, as of the stamp */
	uint64 stamp;
	bool is_fed;		 /* the publisher itself takes replicated rows */
	bool has_new_tables; /* on the subscriber, whose own agents are yet to hear of them */
	bool has_extension;
} Sources;

/* %s lists further tables there that the rows of t.relid go to. */
static const char find_loop[] =
	"WITH own AS MATERIALIZED (SELECT token, subscription FROM jsonb_to_recordset($1::jsonb -> 'links')"
	"  l(token uuid, subscription text, node text) WHERE replicate.is_sender(node, token))"
	" SELECT coalesce(name, source::regclass::text) AS here, source::regclass AS there, subscription"
	" FROM jsonb_to_recordset($1::jsonb -> 'tables') t(relid oid, name text, target text, token uuid,"
	"  source oid) JOIN own USING (token)"
	" WHERE ARRAY[to_regclass(target)%s] && (ARRAY(SELECT pg_partition_ancestors(source)) || source::regclass)"
	" ORDER BY 1 LIMIT 1";

static const char delivered_table[] =
	", (SELECT to_regclass(d.target) FROM replicate.subscriber_tables d"
	" WHERE d.token = %s AND d.relid = t.relid AND NOT has_left)";

static const char store_sources[] =
	"INSERT INTO replicate.subscriber_sources AS s VALUES ($1, $2, $3, $4, $5)"
	" ON CONFLICT (token) DO UPDATE SET (node, label, upstream) = ($3, $4, $5)"
	" WHERE (s.node, s.label, s.upstream) IS DISTINCT FROM ($3, $4, $5) RETURNING token";

static uint64
hash_row_versions(Relation relation)
{
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TableScanDesc scan = table_beginscan(relation, snapshot, 0, NULL);
	uint64 hash = 0;
	HeapTuple tuple;

	while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
		hash = hash_combine64(
			hash, hash_bytes_uint32_extended(HeapTupleHeaderGetRawXmin(tuple->t_data), 0));
	table_endscan(scan);
	UnregisterSnapshot(snapshot);
	return hash;
}

/*
 * Changes whenever a publisher's upstream may have.  It is cheap, and runs no code of the table's.
 */
uint64
sources_stamp(int32 publisher)
{
	bool began = catalog_begin();
	Relation relation = NULL;
	uint64 stamp = 0;
	Oid relid;

	AcceptInvalidationMessages();
	relid = catalog_relid(publisher == 0 ? "subscriber_sources" : "remote_upstreams");
	if (OidIsValid(relid))
		relation = try_relation_open(relid, AccessShareLock);
	if (relation != NULL)
	{
		if (relation->rd_rel->relkind == RELKIND_RELATION)
			stamp = hash_row_versions(relation);
		relation_close(relation, AccessShareLock);
	}
	catalog_end(began);
	return stamp;
}

static Rows *
sources_of(const Subscription *subscription)
{
	return catalog_query("SELECT * FROM replicate.sources_of($1::int)",
						 PARAMETERS(integer_to_text(subscription->id)));
}

static char *
suspects_in(const Rows *sources)
{
	return sources->count > 0 ? rows_text(sources, 0, "suspects") : NULL;
}

/* Without it, a subscriber is upstream of nothing. */
static bool
has_extension(Remote *remote)
{
	return remote_count(remote_query(remote, "SELECT FROM pg_extension WHERE extname = 'replicate'",
									 NO_PARAMETERS)) > 0;
}

static void
refuse_loop(Remote *remote, const Subscription *subscription, const char *suspects,
			bool has_records)
{
	const char *further =
		has_records ? psprintf(delivered_table, quote_literal_cstr(subscription->token)) : "";
	RemoteRows *loop = remote_query(remote, psprintf(find_loop, further), PARAMETERS(suspects));

	if (remote_count(loop) > 0)
		ereport(
			ERROR, errcode(ERRCODE_INVALID_RECURSION),
			errmsg("subscription \"%s\" would replicate table %s in a loop", subscription->name,
				   remote_string(loop, 0, "here")),
			errdetail("Its rows come from table %s of that subscriber, which sends them through "
					  "subscription \"%s\".",
					  remote_string(loop, 0, "there"), remote_string(loop, 0, "subscription")),
			errhint(
				"Take the table out of one publication on the way, or give it another target."));
}

/* Raises an error if the subscription closes a loop, and changes nothing. */
void
sources_check(const Subscription *subscription)
{
	char *suspects = suspects_in(sources_of(subscription));
	Remote *remote;

	if (suspects == NULL)
		return;
	remote = remote_connect(subscription->dsn, subscription->needs_password);
	if (has_extension(remote))
		refuse_loop(remote, subscription, suspects, false);
}

/* Makes this the session that keeps the subscriber informed. */
void
sources_attach(Destination *destination)
{
	destination->sources = MemoryContextAllocZero(destination->context, sizeof(Sources));
}

/*
 * The open transaction changes which tables take rows.  by_ddl: the publisher's own may be new too.
 */
void
sources_note_tables(Destination *destination, bool by_ddl)
{
	Sources *sources = destination->sources;

	if (sources == NULL)
		return;
	sources->has_new_tables = true;
	sources->is_current &= !(by_ddl && sources->is_fed);
}

/* Says whether that was news to the subscriber. */
static bool
pass_on(Destination *destination)
{
	const Subscription *subscription = destination->subscription;
	Sources *sources = destination->sources;
	Rows *rows = sources_of(subscription);

	if (rows->count == 0)
		return false;
	sources->is_fed = suspects_in(rows) != NULL;
	sources->has_extension = has_extension(destination->remote);
	if (sources->is_fed && sources->has_extension)
		refuse_loop(destination->remote, subscription, suspects_in(rows), true);
	return remote_count(remote_query(
			   destination->remote, store_sources,
			   PARAMETERS(subscription->token, subscription->name, rows_text(rows, 0, "node"),
						  rows_text(rows, 0, "label"), rows_text(rows, 0, "upstream")))) > 0;
}

static void
update_subscriber(Destination *destination)
{
	Sources *sources = destination->sources;
	bool has_news = !sources->is_current && pass_on(destination);

	/* A new version of the row changes the subscriber's own stamp. */
	if (sources->has_new_tables && !has_news)
		pipeline_run(destination->remote,
					 "UPDATE replicate.subscriber_sources SET token = token WHERE token = $1",
					 PARAMETERS(destination->subscription->token), NULL);
	if (sources->has_extension && (sources->has_new_tables || has_news))
		pipeline_run(destination->remote, "SELECT replicate.announce_sources()", NO_PARAMETERS,
					 NULL);
	destination_finish_or_raise(destination);
	sources->is_current = true;
	sources->has_new_tables = false;
}

/* Needs an empty pipeline, and leaves one.  An open transaction must be about to commit. */
void
sources_follow(Destination *destination)
{
	Sources *sources = destination->sources;
	MemoryContext caller;
	uint64 stamp;

	if (sources == NULL)
		return;
	stamp = sources_stamp(destination->subscription->publisher);
	sources->is_current &= stamp == sources->stamp;
	sources->stamp = stamp;
	if (sources->is_current && !sources->has_new_tables)
		return;

	caller = MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "sources", ALLOCSET_DEFAULT_SIZES));
	update_subscriber(destination);
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}
