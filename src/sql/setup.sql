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
               current_setting('server_version_num')::int AS version,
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

-- SQL for the rights that the subscriber's role needs for a publication's schemas and tables, as they are there.
CREATE FUNCTION replicate.table_rights_query(p replicate.publication_settings) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format($query$
        WITH tables AS (
            SELECT t.*, n.oid AS schema_id, c.oid AS relid, c.oid IS NULL OR takes_ddl AS creates
              FROM jsonb_to_recordset(%L) t(schema name, name name, owner text, takes_ddl boolean, forces boolean)
              LEFT JOIN pg_namespace n ON nspname = schema
              LEFT JOIN pg_class c ON (relnamespace, relname) = (n.oid, name))
        SELECT 'subscriber role may use schema ' || quote_ident(schema),
               -- An owner that lacks the right is lent it while its DDL runs.
               has_schema_privilege(schema_id, right_name || ' WITH GRANT OPTION')
               OR has_schema_privilege(schema_id, right_name) AND (owner IS NULL OR has_schema_privilege(
                   coalesce(pg_get_userbyid(to_regrole(owner)), 'public'), schema_id, right_name)),
               format('GRANT %%s ON SCHEMA %%I TO %%I WITH GRANT OPTION;', right_name, schema, current_user)
          FROM tables, unnest('{USAGE, CREATE}'::text[]) right_name
         WHERE schema_id IS NOT NULL AND (creates OR right_name = 'USAGE')
        UNION ALL
        SELECT 'subscriber role may write the existing tables', has_table_privilege(relid, right_name),
               format('GRANT %%s ON %%I.%%I TO %%I;', right_name, schema, name, current_user)
          FROM tables, unnest('{SELECT, INSERT, UPDATE, DELETE, TRUNCATE}'::text[]) right_name
         WHERE relid IS NOT NULL
        UNION ALL
        SELECT 'subscriber role is not held back by row security',
               rolsuper OR rolbypassrls OR NOT coalesce(row_security_active(relid), forces),
               format('ALTER ROLE %%I BYPASSRLS;', current_user)
          FROM tables, pg_roles WHERE rolname = current_user
        $query$, coalesce(jsonb_agg(jsonb_build_object(
               'schema', parts[1], 'name', parts[2], 'owner', replicate.script_lesser_role(relowner),
               'takes_ddl', p.replicate_ddl AND relnamespace = ANY (replicate.published_schemas(p)),
               'forces', relrowsecurity AND relforcerowsecurity AND copy_of IS NULL)), '[]'))
      FROM replicate.published JOIN pg_class c ON c.oid = relid, parse_ident(target) parts
     WHERE publication_id = p.id
$$;

-- The same for the owners that the first copy would need.  Their code runs by way of a temporary table.
CREATE FUNCTION replicate.owner_rights_query(p replicate.publication_settings, version int) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT string_agg(format($query$
        SELECT 'subscriber role may act as role ' || %1$L,
               NOT (%2$s) OR to_regrole(%1$L) IS NULL AND rolcreaterole OR rolsuper,
               CASE WHEN to_regrole(%1$L) IS NULL THEN 'CREATE ROLE ' || %1$L || ' NOLOGIN; ' ELSE '' END
               || format('GRANT %%s TO %%I;', %1$L, current_user)
          FROM pg_roles WHERE rolname = current_user
        UNION ALL
        SELECT 'subscriber role and owners may use temporary tables',
               has_database_privilege(coalesce(rolname, 'public'), current_database(), 'TEMP'),
               format('GRANT TEMPORARY ON DATABASE %%I TO %%s;', current_database(),
                      coalesce(quote_ident(rolname), 'PUBLIC'))
          FROM unnest(ARRAY[quote_ident(current_user), %1$L]) name LEFT JOIN pg_roles ON oid = to_regrole(name)
        $query$, substr(object, length('role ') + 1), guard), 'UNION ALL')
      FROM replicate.script_articles(p.id, version) WHERE starts_with(object, 'role ')
$$;

-- A remote publisher's tables are not known here.
CREATE FUNCTION replicate.rights_findings(dsn text, publication int) RETURNS SETOF replicate.finding
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH query(text) AS (
        SELECT string_agg(concat('(', replicate.table_rights_query(p), ')', ' UNION ALL '
                   || replicate.owner_rights_query(p, (replicate.describe_subscriber(dsn) -> 'version')::int)),
                   ' UNION ALL ')
          FROM replicate.publication_settings p WHERE id = publication OR publication IS NULL)
    SELECT item, bool_and(ok), '42501', NULL,
           'On the subscriber, run: ' || string_agg(DISTINCT fix, ' ') FILTER (WHERE NOT ok)
      FROM query, jsonb_to_recordset((replicate.ask_subscriber(dsn, NOT replicate.caller_is_superuser(),
               'SELECT jsonb_agg(r)::text AS rights FROM (' || text || ') r(item, ok, fix)')::jsonb
               ->> 'rights')::jsonb) r(item text, ok boolean, fix text)
     GROUP BY item ORDER BY item
$$;

CREATE FUNCTION replicate.check_setup(dsn text DEFAULT NULL, publication text DEFAULT NULL)
RETURNS TABLE (item text, ok boolean, fix text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source int := CASE WHEN publication IS NOT NULL THEN (replicate.find_publication(publication)).id END;
    findings replicate.finding[];
    hint text;
BEGIN
    PERFORM replicate.refuse_option('publication applies only to a subscriber', 'Pass its dsn too.')
      WHERE publication IS NOT NULL AND dsn IS NULL;
    findings := ARRAY(SELECT f FROM replicate.publisher_findings(
        (dsn IS NOT NULL OR NOT EXISTS (SELECT FROM replicate.subscription_settings))::int) f);

    BEGIN
        IF dsn IS NOT NULL THEN
            item := 'connection to the subscriber';
            findings := findings || (item, true, NULL, NULL, NULL)::replicate.finding
                        || ARRAY(SELECT f FROM replicate.subscriber_findings(dsn) f);
            item := 'subscriber can have the published objects';
            findings := findings || ARRAY(SELECT f FROM replicate.rights_findings(dsn, source) f);
        END IF;
    EXCEPTION WHEN OTHERS THEN
        GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
        findings := findings || (item, false, NULL, NULL, concat_ws(E'\n', SQLERRM, hint))::replicate.finding;
    END;
    RETURN QUERY SELECT f.item, f.ok, CASE WHEN NOT f.ok THEN f.fix END FROM unnest(findings) f;
END
$$;
COMMENT ON FUNCTION replicate.check_setup IS
    'Checks the settings of this server and, given a connection string, a subscriber and its role''s rights.';
