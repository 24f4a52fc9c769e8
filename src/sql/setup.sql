-- What a publisher and a subscriber must offer.

CREATE TYPE replicate.finding AS (item text, ok boolean, code text, problem text, fix text);

-- A queue writer for each remote publisher, and a log reader and a queue writer for the database itself.
CREATE FUNCTION replicate.capture_workers_needed() RETURNS bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) + CASE
               WHEN EXISTS (SELECT FROM replicate.capture_settings WHERE distributor IS NOT NULL) THEN 1
               WHEN count(*) = 0 OR EXISTS (SELECT FROM replicate.publication_settings) THEN 2
               ELSE 0 END
      FROM replicate.publisher_settings
$$;

-- Another database's agents can be made to share one.  A manager with nothing to manage is about to leave.
CREATE FUNCTION replicate.workers_elsewhere() RETURNS bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT (SELECT count(DISTINCT datid) + count(DISTINCT datid) FILTER (WHERE backend_type = 'replicate agent')
                   + count(*) FILTER (WHERE backend_type <> 'replicate agent')
              FROM pg_stat_activity
             WHERE backend_type IN ('replicate queue writer', 'replicate log reader', 'replicate agent')
               AND datname <> current_database())
           + count(*)
      FROM pg_stat_activity
     WHERE backend_type !~ ('^(replicate (?!pull)|archiver|autovacuum|background writer|checkpointer'
                            '|client backend|io worker|parallel worker|slotsync worker|standalone|startup|wal)')
$$;

-- The first two are the launcher and the manager.  Any number of subscriptions get by with two more: one
-- that they share, and one that is lent to them in turn.
CREATE FUNCTION replicate.workers_needed(more int) RETURNS bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT 2 + replicate.capture_workers_needed() + least(more + count(*), 2) + replicate.workers_elsewhere()
      FROM replicate.subscription_settings
$$;

CREATE FUNCTION replicate.agents_elsewhere() RETURNS int
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_agents_elsewhere';

CREATE FUNCTION replicate.require_subscription_room() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    most int := current_setting('replicate.max_subscriptions', true);
BEGIN
    PERFORM replicate.fail('configuration_limit_exceeded',
                           format('the server has room for only %s subscriptions', most),
                           format('Run ALTER SYSTEM SET replicate.max_subscriptions = %s; and restart the server.',
                                  2 * most))
       FROM replicate.subscription_settings HAVING count(*) + replicate.agents_elsewhere() >= most;
    RETURN NEW;
END
$$;
CREATE TRIGGER require_room BEFORE INSERT ON replicate.subscription_settings
FOR EACH ROW EXECUTE FUNCTION replicate.require_subscription_room();

CREATE FUNCTION replicate.slot_name() RETURNS name
LANGUAGE sql STABLE
RETURN (SELECT 'replicate_' || oid FROM pg_catalog.pg_database WHERE datname = current_database());

CREATE FUNCTION replicate.publisher_findings(more int) RETURNS SETOF replicate.finding
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT item, ok, code, problem,
           format('Run ALTER SYSTEM SET %s = %s; and restart the server.', item, value)
      FROM replicate.workers_needed(more) workers,
           (SELECT count(*) + 1 FROM pg_replication_slots
             WHERE slot_name <> replicate.slot_name()) s(slots),
           LATERAL (VALUES
               ('shared_preload_libraries', replicate.is_preloaded(), '55000',
                'replicate is not in shared_preload_libraries',
                concat_ws(', ', nullif(current_setting('shared_preload_libraries'), ''), 'replicate')),
               ('wal_level', current_setting('wal_level') = 'logical', '55000',
                format('wal_level is %s, but replicate needs logical', current_setting('wal_level')),
                'logical'),
               ('max_worker_processes', current_setting('max_worker_processes')::int >= workers, '53400',
                format('max_worker_processes is %s, but %s workers are needed',
                       current_setting('max_worker_processes'), workers),
                (workers + 4)::text),
               ('max_replication_slots', current_setting('max_replication_slots')::int >= slots, '53400',
                format('max_replication_slots is %s, which leaves no slot for this database',
                       current_setting('max_replication_slots')),
                greatest(slots, 10)::text)
           ) v(item, ok, code, problem, value)
$$;

-- Advisory locks are per database, so only this very database finds ours taken.
CREATE FUNCTION replicate.describe_subscriber(dsn text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    nonce bigint := hashtextextended(gen_random_uuid()::text, 0);
BEGIN
    PERFORM pg_advisory_xact_lock(nonce);
    RETURN replicate.ask_subscriber(dsn, NOT replicate.caller_is_superuser(), format($query$
        SELECT NOT pg_try_advisory_xact_lock((%s)::bigint) AS is_self,
               pg_is_in_recovery() AS is_standby,
               quote_ident(current_user) AS role, quote_ident(current_database()) AS database,
               has_database_privilege(current_database(), 'CREATE') AS may_create,
               has_parameter_privilege('session_replication_role', 'SET') AS may_replicate
        $query$, nonce));
END
$$;

CREATE FUNCTION replicate.subscriber_findings(dsn text) RETURNS SETOF replicate.finding
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT v.* FROM jsonb_to_record(replicate.describe_subscriber(dsn)) s(is_self boolean,
               is_standby boolean, role text, database text, may_create boolean, may_replicate boolean),
           LATERAL (VALUES
               ('subscriber is another database', NOT is_self, '22023',
                'the subscriber is the publisher itself',
                'Name another database or server in the connection string.'),
               ('subscriber is writable', NOT is_standby, '25006',
                'the subscriber is a physical standby',
                'Promote it, or name another server in the connection string.'),
               ('subscriber role may set session_replication_role', may_replicate, '42501',
                format('role %s may not set session_replication_role on the subscriber', role),
                format('On the subscriber, run: GRANT SET ON PARAMETER session_replication_role TO %s;',
                       role)),
               ('subscriber role may create schemas', may_create, '42501',
                format('role %s may not create schemas on the subscriber', role),
                format('On the subscriber, run: GRANT CREATE ON DATABASE %s TO %s;', database, role))
           ) v
$$;

CREATE FUNCTION replicate.require_publisher(more int, captures boolean DEFAULT false) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail(code, problem, fix) FROM replicate.publisher_findings(more)
     WHERE NOT ok AND (item NOT IN ('wal_level', 'max_replication_slots') OR captures
                       OR EXISTS (SELECT FROM replicate.publication_settings WHERE kind <> 'snapshot'))
$$;

CREATE FUNCTION replicate.require_subscriber(dsn text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('null_value_not_allowed', 'the connection string is null',
                          'Write it as "host=... dbname=... user=...".')
     WHERE dsn IS NULL;
    SELECT replicate.fail(code, problem, fix) FROM replicate.subscriber_findings(dsn) WHERE NOT ok
$$;

CREATE FUNCTION replicate.check_setup(dsn text DEFAULT NULL)
RETURNS TABLE (item text, ok boolean, fix text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    findings replicate.finding[];
    hint text;
BEGIN
    RETURN QUERY
        SELECT f.item, f.ok, CASE WHEN NOT f.ok THEN f.fix END
          FROM replicate.publisher_findings(
                   (dsn IS NOT NULL OR NOT EXISTS (SELECT FROM replicate.subscription_settings))::int) f;
    IF dsn IS NULL THEN
        RETURN;
    END IF;
    BEGIN
        findings := ARRAY(SELECT f FROM replicate.subscriber_findings(dsn) f);
    EXCEPTION WHEN OTHERS THEN
        GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
        RETURN QUERY VALUES ('connection to the subscriber', false, concat_ws(E'\n', SQLERRM, hint));
        RETURN;
    END;
    RETURN QUERY
        VALUES ('connection to the subscriber', true, NULL)
        UNION ALL
        SELECT f.item, f.ok, CASE WHEN NOT f.ok THEN f.fix END FROM unnest(findings) f;
END
$$;
COMMENT ON FUNCTION replicate.check_setup IS
    'Checks the settings of this server and, given a connection string, of a subscriber.';
