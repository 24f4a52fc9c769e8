/*
 * position.c
 *	  What a subscriber itself records about a subscription.
 *
 * These are plain tables, so the subscriber needs no extension, and they are written in the same
 * transactions as the rows that they speak of, so a backup of the subscriber is always consistent
 * with them.  They are the only truth: the publisher's copy serves the status and the cleanup.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "apply/position.h"
#include "apply/share.h"
#include "apply/sources.h"
#include "publisher/wal.h"

#define SUBSCRIBER_FORMAT "1"

static const char create_tables[] =
	"DO $$ DECLARE revocation text; BEGIN"
	" PERFORM pg_advisory_xact_lock(" POSITION_LOCK_CLASS ", 0);"
	" IF to_regnamespace('replicate') IS NULL THEN CREATE SCHEMA replicate; END IF;"
	" CREATE TABLE IF NOT EXISTS replicate.subscriber_positions (token uuid PRIMARY KEY,"
	"  subscription text NOT NULL, format int NOT NULL, epoch bigint NOT NULL,"
	"  lsn pg_lsn NOT NULL, xid bigint NOT NULL, committed_at timestamptz NOT NULL,"
	" revision bigint NOT NULL DEFAULT 0, schema_lsn pg_lsn,"
	"  incarnation uuid NOT NULL, lineage jsonb NOT NULL, mended_at timestamptz NOT NULL,"
	"  skips jsonb NOT NULL DEFAULT '[]');"
	" CREATE TABLE IF NOT EXISTS replicate.subscriber_tables (token uuid, relid oid,"
	" article bigint, target text NOT NULL, parameters text, cut_lsn pg_lsn, cut_snapshot pg_snapshot,"
	" has_loan boolean NOT NULL DEFAULT false, has_left boolean NOT NULL DEFAULT false,"
	"  may_be_partly_filled boolean NOT NULL DEFAULT false, PRIMARY KEY (token, relid));"
	" CREATE TABLE IF NOT EXISTS replicate.subscriber_shares (token uuid, lsn pg_lsn NOT NULL,"
	"  stream int, streams int NOT NULL, split_tables oid[] NOT NULL, whole_tables oid[] NOT NULL,"
	"  PRIMARY KEY (token, stream));"
	" CREATE TABLE IF NOT EXISTS replicate.subscriber_sources (token uuid PRIMARY KEY,"
	"  subscription text NOT NULL, node text NOT NULL, label text NOT NULL, upstream jsonb);"
	" CREATE TABLE IF NOT EXISTS replicate.subscriber_commands (id uuid PRIMARY KEY,"
	" token uuid NOT NULL, at timestamptz NOT NULL DEFAULT now());"
	" CREATE INDEX IF NOT EXISTS subscriber_commands_at_idx ON replicate.subscriber_commands (at);"
	" CREATE TABLE IF NOT EXISTS replicate.subscriber_steps (token uuid,"
	"  id bigint GENERATED ALWAYS AS IDENTITY, phase text NOT NULL, object text NOT NULL,"
	" statement text NOT NULL, role text, schemas text[], PRIMARY KEY (token, id));"
	" CREATE TABLE IF NOT EXISTS replicate.subscriber_conflicts (token uuid,"
	"  id bigint GENERATED ALWAYS AS IDENTITY, uid uuid NOT NULL DEFAULT gen_random_uuid(),"
	"  at timestamptz NOT NULL DEFAULT clock_timestamp(), lsn pg_lsn, table_name text NOT NULL,"
	"  key text, kind text NOT NULL, resolution text NOT NULL, local_row text, remote_row text,"
	"  PRIMARY KEY (token, id));"

	/* A built-in subscriber of this database would stop for want of them: see catalog/hiding.c. */
	" IF current_setting('is_superuser')::bool AND EXISTS (SELECT FROM pg_publication WHERE puballtables) THEN"
	"  UPDATE pg_class SET relrewrite = oid WHERE relnamespace = 'replicate'::regnamespace"
	"   AND relkind = 'r' AND starts_with(relname, 'subscriber_') AND relrewrite = 0; END IF;"

	/* Default privileges would show others the conflicts, and let them write steps for us. */
	" FOR revocation IN SELECT DISTINCT format('REVOKE ALL ON %s FROM %s', oid::regclass,"
	"   coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')) FROM pg_class, aclexplode(relacl)"
	"  WHERE relnamespace = 'replicate'::regnamespace AND starts_with(relname, 'subscriber_')"
	"   AND age(pg_class.xmin) <= 0 AND grantee <> relowner"
	" LOOP EXECUTE revocation; END LOOP;"
	" END $$";

/* We run the statements that are stored there, so their owner must be able to do what we can. */
static const char inspect_tables[] =
	"SELECT count(c.oid) = 7 AS complete, min(o::regrole::text) AS stranger,"
	" bool_or(relname = 'subscriber_positions') AS has_positions"
	" FROM pg_namespace n LEFT JOIN pg_class c ON relnamespace = n.oid AND relname IN"
	" ('subscriber_positions', 'subscriber_tables', 'subscriber_steps', 'subscriber_conflicts',"
	" 'subscriber_commands', 'subscriber_sources', 'subscriber_shares')"
	" LEFT JOIN LATERAL (SELECT o FROM unnest(ARRAY[nspowner, relowner]) o"
	"  WHERE NOT pg_has_role(o, current_user, 'MEMBER') LIMIT 1) s ON true"
	" WHERE nspname = 'replicate'";

/*
 * A dump brings its keys after all its rows.  A restore that has not disturbed us is of other data.
 */
static const char inspect_restore[] =
	"SELECT WHERE (SELECT count(*) FROM pg_constraint WHERE connamespace = to_regnamespace('replicate')"
	"  AND contype = 'p' AND starts_with(conname, 'subscriber_')) < 7"
	" OR $1 AND EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database()"
	"  AND application_name = 'pg_restore')";

/* A session whose agent has gone can linger until the network tells it. */
static const char evict_other_agent[] =
	"SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND granted"
	" AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
	" AND (classid, objid, objsubid) = (" POSITION_LOCK_CLASS ", hashtext($1)::oid, 2)"
	" AND pid <> pg_backend_pid()";

static void
require_known_format(const RemoteRows *positions)
{
	for (int row = 0; row < remote_count(positions); row++)
		if (strcmp(remote_string(positions, row, "format"), SUBSCRIBER_FORMAT) != 0)
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("the subscriber's records have format %s, but this library reads format %s",
					   remote_string(positions, row, "format"), SUBSCRIBER_FORMAT),
				errhint("Install the release of replicate that wrote them."));
}

/* Raises an error if they cannot be trusted, or if another release has laid them out. */
bool
position_tables_exist(Remote *remote)
{
	RemoteRows *rows = remote_query(remote, inspect_tables, NO_PARAMETERS);
	const char *stranger = remote_text(rows, 0, "stranger");

	if (stranger != NULL)
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("schema replicate on the subscriber is controlled by role %s", stranger),
				errhint("Connect as that role, or make the connecting role the owner of the schema "
						"and its tables."));
	if (remote_boolean(rows, 0, "has_positions"))
		require_known_format(remote_query(
			remote, "SELECT DISTINCT format FROM replicate.subscriber_positions", NO_PARAMETERS));
	return remote_boolean(rows, 0, "complete");
}

const char *
position_tables_script(void)
{
	return create_tables;
}

static const char *
token_of(const Destination *destination)
{
	return destination->subscription->token;
}

/*
 * Sets the destination's position from the subscriber's, if that has one.  A lock holds delivery.
 */
bool
position_load(Destination *destination, bool locks)
{
	const Subscription *subscription = destination->subscription;
	RemoteRows *rows =
		remote_query(destination->remote,
					 psprintf("SELECT * FROM replicate.subscriber_positions WHERE token = $1%s",
							  locks ? " FOR UPDATE" : ""),
					 PARAMETERS(subscription->token));

	if (remote_count(rows) == 0)
		return false;
	require_known_format(rows);
	if (remote_integer(rows, 0, "epoch") == PG_INT64_MAX)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("a subscriber has been promoted in the place of this publisher"),
			errhint(
				"Stop writing here, and make this server its subscriber with replicate.rejoin(), or by hand if it pulls."));
	if (remote_integer(rows, 0, "epoch") > subscription->epoch)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("the subscriber has been adopted by another copy of this publisher"),
			errhint(
				"If that one is the publisher now, run: "
				"SELECT replicate.drop_subscription(%s); If this one is, run: SELECT replicate.adopt();",
				quote_literal_cstr(subscription->name)));
	destination->position.lsn = lsn_from_text(remote_string(rows, 0, "lsn"));
	destination->revision = remote_integer(rows, 0, "revision");
	destination->schema_lsn = rows_lsn(remote_as_rows(rows), 0, "schema_lsn");
	destination->position.xid = remote_integer(rows, 0, "xid");
	destination->position.committed_at = DatumGetTimestampTz(
		DirectFunctionCall3(timestamptz_in, CStringGetDatum(remote_string(rows, 0, "committed_at")),
							ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1)));
	return true;
}

/*
 * Is the position as this session left it?  A dump can be restored under a session that has nothing
 * to send.  *table is the OID of the positions' table, which the first call sets.
 */
bool
position_is_intact(Destination *destination, Oid *table)
{
	RemoteRows *rows = remote_query(
		destination->remote,
		"SELECT tableoid FROM replicate.subscriber_positions"
		" WHERE token = $1 AND epoch = $2 AND lsn = $3 AND revision = $4 AND format = " SUBSCRIBER_FORMAT,
		PARAMETERS(token_of(destination), integer_to_text(destination->subscription->epoch),
				   lsn_to_text(destination->position.lsn), integer_to_text(destination->revision)));

	if (remote_count(rows) == 0)
		return false;
	if (!OidIsValid(*table))
		*table = (Oid) remote_integer(rows, 0, "tableoid");
	return *table == remote_integer(rows, 0, "tableoid");
}

/* Anything that we created or wrote now would get in the way of a dump that is being restored. */
static void
require_restored(Destination *destination)
{
	if (remote_count(remote_query(destination->remote, inspect_restore,
								  PARAMETERS(destination->subscription->has_error ? "t" : "f"))) >
		0)
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("the subscriber is being restored, or has no record of any subscription"),
				errhint("If no restore is under way, run: SELECT replicate.reinitialize(%s);",
						quote_literal_cstr(destination->subscription->name)));
}

/* Makes this session the only one that delivers the subscription. */
void
position_claim(Destination *destination)
{
	Remote *remote = destination->remote;
	const char *token = token_of(destination);
	bool has_tables = position_tables_exist(remote);
	RemoteRows *attempt;

	if (destination->subscription->has_position)
		require_restored(destination);
	if (!has_tables)
	{
		remote_run(remote, create_tables);
		position_tables_exist(remote);
	}

	/* A publisher that has been replaced fails here, before it can disturb its successor. */
	position_load(destination, false);
	attempt = remote_query(
		remote, "SELECT pg_try_advisory_lock(" POSITION_LOCK_CLASS ", hashtext($1)) AS got",
		PARAMETERS(token));
	if (!remote_boolean(attempt, 0, "got"))
	{
		remote_query(remote, evict_other_agent, PARAMETERS(token));
		remote_query(remote, "SELECT pg_advisory_lock(" POSITION_LOCK_CLASS ", hashtext($1))",
					 PARAMETERS(token));
	}
	remote_query(
		remote,
		"UPDATE replicate.subscriber_positions SET epoch = $2 WHERE token = $1 AND epoch < $2",
		PARAMETERS(token, integer_to_text(destination->subscription->epoch)));
	share_fence(destination);
	sources_attach(destination);
}

static char *
time_to_text(TimestampTz time)
{
	return DatumGetCString(DirectFunctionCall1(timestamptz_out, TimestampTzGetDatum(time)));
}

/* Starts over: no table counts as loaded.  Steps that are left to do stay. */
void
position_reset(Destination *destination, const Position *start)
{
	const Subscription *subscription = destination->subscription;

	destination_begin(destination);
	share_forget_all(destination);
	pipeline_run(destination->remote,
				 "WITH t AS (DELETE FROM replicate.subscriber_tables WHERE token IN ($1, $2))"
				 " DELETE FROM replicate.subscriber_positions WHERE token IN ($1, $2)",
				 PARAMETERS(subscription->token, subscription->loader_token), NULL);
	pipeline_run(destination->remote,
				 "UPDATE replicate.subscriber_steps SET token = $1 WHERE token = $2",
				 PARAMETERS(subscription->token, subscription->loader_token), NULL);
	pipeline_run(destination->remote,
				 "INSERT INTO replicate.subscriber_positions VALUES ($1, $2, " SUBSCRIBER_FORMAT
				 ", $3, $4, $5, $6, 0, NULL, $7, $8, $9)",
				 PARAMETERS(subscription->token, subscription->name,
							integer_to_text(subscription->epoch), lsn_to_text(start->lsn),
							integer_to_text((int64) start->xid), time_to_text(start->committed_at),
							subscription->incarnation, subscription->lineage,
							time_to_text(GetCurrentTimestamp())),
				 NULL);
	destination_commit(destination);
	destination->position = *start;
	destination->revision = 0;
	destination->schema_lsn = InvalidXLogRecPtr;
	destination_reset_routes(destination);
}

/* Fails, tagged with the statement, unless the position is still at start. */
void
position_move(Destination *destination, const Position *start, const Position *end)
{
	const char *values[] = {
		token_of(destination),
		integer_to_text(destination->subscription->epoch),
		lsn_to_text(start->lsn),
		lsn_to_text(end->lsn),
		integer_to_text((int64) end->xid),
		time_to_text(end->committed_at),
		integer_to_text(destination->revision),
	};

	destination->move_position.sql =
		"UPDATE replicate.subscriber_positions SET lsn = $4, xid = $5, committed_at = $6"
		" WHERE token = $1 AND epoch = $2 AND lsn = $3 AND revision = $7 AND format = " SUBSCRIBER_FORMAT;
	pipeline_execute(destination->remote, &destination->move_position,
					 (Arguments){lengthof(values), values}, 1, &destination->move_position);
}

/* Our commits there are asynchronous; one that is not makes all before it durable. */
void
position_make_durable(Destination *destination)
{
	destination_finish_or_raise(destination);
	sources_follow(destination);
	remote_query(destination->remote,
				 "UPDATE replicate.subscriber_positions SET lsn = lsn"
				 " WHERE token = $1 RETURNING set_config('synchronous_commit', 'local', true)",
				 PARAMETERS(token_of(destination)));
}

/* Says up to where DDL is in the schema that is being copied; if invalid, that none is. */
void
position_store_schema_lsn(Destination *destination, XLogRecPtr lsn)
{
	pipeline_run(
		destination->remote,
		"UPDATE replicate.subscriber_positions SET schema_lsn = nullif($2::pg_lsn, '0/0') WHERE token = $1",
		PARAMETERS(token_of(destination), lsn_to_text(lsn)), NULL);
	destination->schema_lsn = lsn;
}

/* Is a loader at work with a schema that lacks the DDL at lsn? */
bool
position_loader_precedes(Destination *destination, XLogRecPtr lsn)
{
	return remote_count(pipeline_query(
			   destination->remote,
			   "SELECT FROM replicate.subscriber_positions WHERE token = $1 AND schema_lsn < $2",
			   (Arguments){
				   PARAMETERS(destination->subscription->loader_token, lsn_to_text(lsn))})) > 0;
}

/*
 * Gives the loader's tables to the agent, unless that is ahead.  Their new cut contains all up to
 * the loader's position, and the new revision fails whatever the agent has read without them.
 */
bool
position_hand_over(Destination *destination, const char *agent_token)
{
	uint64 next_xid = publisher_next_xid();
	Cut all = {destination->position.lsn, next_xid, next_xid};
	RemoteRows *moved = remote_query(
		destination->remote,
		"WITH agent AS (UPDATE replicate.subscriber_positions SET revision = revision + 1"
		"  WHERE token = $2 AND lsn <= $3 RETURNING token),"
		" loaded AS (DELETE FROM replicate.subscriber_tables t USING agent WHERE t.token = $1 RETURNING t.*),"
		" t AS (INSERT INTO replicate.subscriber_tables SELECT $2, relid, article, target, parameters, $3, $4,"
		" has_loan FROM loaded WHERE cut_lsn IS NOT NULL ON CONFLICT (token, relid) DO UPDATE"
		" SET (article, target, parameters, cut_lsn, cut_snapshot, has_loan, has_left) = (excluded.article,"
		" excluded.target, excluded.parameters, $3, $4, excluded.has_loan, false)),"
		" told AS (UPDATE replicate.subscriber_sources a SET upstream = l.upstream"
		"  FROM agent, replicate.subscriber_sources l WHERE a.token = $2 AND l.token = $1),"
		" s AS (UPDATE replicate.subscriber_steps s SET token = agent.token FROM agent"
		"  WHERE s.token = $1)"
		" DELETE FROM replicate.subscriber_positions p USING agent WHERE p.token = $1 RETURNING 1",
		PARAMETERS(token_of(destination), agent_token, lsn_to_text(all.lsn),
				   cut_snapshot_to_text(&all)));

	return remote_count(moved) > 0;
}

/*
 * Gives up a load.  The tables that are still there take DDL from the agent, and are mended later.
 */
void
position_give_up(Destination *destination, const char *agent_token)
{
	const char *token = token_of(destination);

	pipeline_run(
		destination->remote,
		"INSERT INTO replicate.subscriber_tables (token, relid, target) SELECT $2, relid, target"
		" FROM replicate.subscriber_tables WHERE token = $1 ON CONFLICT (token, relid)"
		" DO UPDATE SET article = NULL, cut_lsn = NULL",
		PARAMETERS(token, agent_token), NULL);
	pipeline_run(
		destination->remote,
		"WITH s AS (DELETE FROM replicate.subscriber_steps WHERE token = $1),"
		" p AS (DELETE FROM replicate.subscriber_positions WHERE token = $1 AND token <> $2)"
		" DELETE FROM replicate.subscriber_tables WHERE token IN ($1, $2)"
		" AND (token <> $2 OR article IS NULL AND to_regclass(target) IS NULL)",
		PARAMETERS(token, agent_token), NULL);
}

/* Has another publisher taken this one's place on the subscriber? */
bool
position_is_taken_over(Remote *remote, const char *token)
{
	Rows *ours = catalog_query("SELECT epoch FROM replicate.capture_settings", NO_PARAMETERS);

	return remote_count(remote_query(
			   remote, "SELECT FROM replicate.subscriber_positions WHERE token = $1 AND epoch > $2",
			   PARAMETERS(token, rows_text(ours, 0, "epoch")))) > 0;
}

/* A publisher that has been replaced leaves the position to its successor. */
void
position_forget(Remote *remote, const char *token)
{
	if (position_is_taken_over(remote, token))
		return;
	remote_query(remote,
				 "WITH t AS (DELETE FROM replicate.subscriber_tables WHERE token = $1),"
				 " s AS (DELETE FROM replicate.subscriber_steps WHERE token = $1),"
				 " h AS (DELETE FROM replicate.subscriber_shares WHERE token = $1),"
				 " u AS (DELETE FROM replicate.subscriber_sources WHERE token = $1)"
				 " DELETE FROM replicate.subscriber_positions WHERE token = $1",
				 PARAMETERS(token));
}
