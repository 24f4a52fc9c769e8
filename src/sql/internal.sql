-- The C functions, and what the workers call.  None of this is for users.

CREATE FUNCTION replicate.is_preloaded() RETURNS boolean
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'replicate_is_preloaded';

CREATE FUNCTION replicate.caller() RETURNS oid
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'replicate_caller';

CREATE FUNCTION replicate.server_identity() RETURNS text
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'replicate_server_identity';

CREATE FUNCTION replicate.restart_capture(publisher int DEFAULT 0) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_restart_capture';

CREATE FUNCTION replicate.restart_agent(subscription int) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_restart_agent';

CREATE FUNCTION replicate.announce_ddl(to_agents boolean) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_announce_ddl';

CREATE FUNCTION replicate.announce_article() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_announce_article';

CREATE FUNCTION replicate.redact(dsn text) RETURNS text
LANGUAGE c STRICT IMMUTABLE AS 'MODULE_PATHNAME', 'replicate_redact';

CREATE FUNCTION replicate.ask_subscriber(dsn text, needs_password boolean, query text) RETURNS text
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_ask_subscriber';

CREATE FUNCTION replicate.check_subscription(subscription int, after_article bigint) RETURNS text
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_check_subscription';

CREATE FUNCTION replicate.await_sync(subscription int, deadline timestamptz) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_await_sync';

CREATE FUNCTION replicate.take_trusted_cut(
    tables oid[], waits boolean, publisher int, OUT head pg_lsn, OUT lsn pg_lsn, OUT snapshot text)
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_take_trusted_cut';

CREATE FUNCTION replicate.worker_report(
    subscription int, publisher int, OUT pid int, OUT trouble text, OUT lsn pg_lsn, OUT caught_up_at timestamptz,
    OUT is_behind boolean, OUT delivering_until pg_lsn, OUT commands_done bigint, OUT rate float8,
    OUT waiting_for text)
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_worker_report';

CREATE FUNCTION replicate.progress_report(
    OUT subscription int, OUT operation text, OUT phase text, OUT object text,
    OUT tables_done bigint, OUT tables_total bigint, OUT rows_done bigint, OUT rows_total bigint,
    OUT started_at timestamptz)
RETURNS SETOF record ROWS 2
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_progress_report';

CREATE FUNCTION replicate.backlog_report(
    publisher int, publication int, after pg_lsn,
    OUT transactions bigint, OUT commands bigint, OUT oldest_commit timestamptz)
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_backlog_report';

CREATE FUNCTION replicate.fail(code text, message text, hint text, detail text DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF detail IS NULL THEN
        RAISE USING ERRCODE = code, MESSAGE = message, HINT = hint;
    END IF;
    RAISE USING ERRCODE = code, MESSAGE = message, HINT = hint, DETAIL = detail;
END
$$;

CREATE FUNCTION replicate.require_name(what text, name text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('invalid_parameter_value', format('a %s needs a name', what),
                          'Pass a string that is not empty.')
     WHERE coalesce(name, '') = ''
$$;

CREATE FUNCTION replicate.require_choice(option text, value text, VARIADIC choices text[])
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('invalid_parameter_value', format('invalid value for %s: %L', option, value),
                          format('Use %s.', (SELECT string_agg(quote_literal(c), ' or ')
                                               FROM unnest(choices) c)))
     WHERE (value = ANY (choices)) IS NOT TRUE
$$;

CREATE FUNCTION replicate.deadline(timeout interval) RETURNS timestamptz
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('invalid_parameter_value', 'timeout must not be null or negative',
                          'Pass an interval such as ''30 s''.')
     WHERE (timeout >= interval '0') IS NOT TRUE;
    SELECT clock_timestamp() + timeout
$$;

CREATE FUNCTION replicate.caller_is_superuser() RETURNS boolean
LANGUAGE sql STABLE
RETURN (SELECT rolsuper FROM pg_catalog.pg_roles WHERE oid = replicate.caller());

-- Grows with each article that has to be loaded.
CREATE FUNCTION replicate.articles_stamp(publication int) RETURNS bigint
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
    RETURN coalesce((SELECT articles_stamp FROM replicate.remote_publications WHERE id = publication),
                (SELECT max(id) FROM replicate.publication_tables
                  WHERE publication_id = publication AND init <> 'stream'), 0);

CREATE VIEW replicate.due_checks WITH (security_invoker) AS
SELECT id AS subscription, validated_at + validate_every AS due_at
  FROM replicate.subscription_settings JOIN replicate.subscription_state USING (id)
UNION ALL
SELECT subscription_id, min(not_before) FROM replicate.requested_checks GROUP BY 1;

-- The subscriptions to snapshot publications.  All others read the queue.
CREATE VIEW replicate.due_refreshes AS
SELECT s.id AS subscription,
       CASE WHEN ready_stamp >= replicate.articles_stamp(p.id) THEN refreshed_at + schedule
            ELSE '-infinity' END AS due_at
  FROM replicate.subscription_settings s JOIN replicate.subscription_state USING (id)
  JOIN replicate.offered_publications p ON p.id = s.publication_id
 WHERE p.kind = 'snapshot';

CREATE FUNCTION replicate.needs_delivery(id int) RETURNS boolean LANGUAGE sql
RETURN EXISTS (SELECT FROM replicate.progress_report()
                WHERE subscription = id AND operation IN ('synchronization', 'validation', 'resync'));

-- The subscriptions that read the queue on a schedule.  Only a run can mend a gap, so that does not wait.
CREATE VIEW replicate.due_runs AS
SELECT s.id AS subscription,
       coalesce(CASE WHEN ready_stamp >= replicate.articles_stamp(publication_id)
                          AND (ran_at <= (SELECT max(gap_at) FROM replicate.capture_state)) IS NOT TRUE
                          AND NOT replicate.needs_delivery(id) THEN ran_at + schedule END, '-infinity') AS due_at
  FROM replicate.subscription_settings s JOIN replicate.subscription_state USING (id)
 WHERE schedule IS NOT NULL AND id NOT IN (SELECT subscription FROM replicate.due_refreshes);

CREATE VIEW replicate.due_deliveries AS TABLE replicate.due_refreshes UNION ALL TABLE replicate.due_runs;

CREATE VIEW replicate.wanted_workers WITH (security_invoker) AS
SELECT 'capture' AS kind, 0 AS subscription FROM replicate.capture_settings
 WHERE NOT paused AND distributor IS NULL
   AND EXISTS (SELECT FROM replicate.publication_settings WHERE kind <> 'snapshot')
UNION ALL
SELECT 'pull agent', id FROM replicate.pull_settings WHERE identity = replicate.server_identity()
UNION ALL
SELECT w.* FROM replicate.capture_settings,
       (SELECT kind, id FROM replicate.subscription_settings JOIN replicate.subscription_state USING (id),
               LATERAL (VALUES ('agent', id NOT IN (SELECT subscription FROM replicate.due_deliveries
                                                     WHERE (due_at <= clock_timestamp()) IS NOT TRUE)),
                               ('loader', loader_lsn IS NOT NULL),
                               ('validator', id IN (SELECT subscription FROM replicate.due_checks
                                                     WHERE due_at <= now()))) k(kind, is_wanted)
         WHERE is_wanted AND NOT paused AND NOT stopped AND replicate.is_connected(dsn)
           AND publication_id NOT IN (SELECT r.id FROM replicate.remote_publications r WHERE is_dropped)
        UNION ALL
        SELECT 'farewell', id FROM replicate.dropped_subscriptions
        UNION ALL
        SELECT 'capture', id FROM replicate.publisher_settings, replicate.capture_settings WHERE NOT paused) w
 WHERE identity = replicate.server_identity();

-- For the manager.  A remote distributor needs the slot, whatever is published.
CREATE VIEW replicate.duties AS
SELECT EXISTS (SELECT FROM replicate.offered_publications) AS has_publications,
       EXISTS (SELECT FROM replicate.capture_settings WHERE distributor IS NOT NULL)
       OR EXISTS (SELECT FROM replicate.publication_settings WHERE kind <> 'snapshot') AS needs_slot;

CREATE VIEW replicate.agent_settings WITH (security_invoker) AS
SELECT s.id, s.name, token, publisher, source_id, dsn, needs_password, epoch, loader_token,
       ROW(source_id, init, last_initial_article)::replicate.terms AS terms,
       trusted_head, trusted_lsn, trusted_snapshot, incarnation, seed, init = 'again' AS has_started_over,
       init = 'nosync' AS is_nosync, sync_with_backup,
       expired_at IS NOT NULL AS is_expired, stopped AND error_code = '72002' AS is_rewound,
       kind = 'snapshot' AS is_snapshot, parameters, replicate_ddl, has_joins, streams,
       (extract(epoch FROM apply_delay) * 1000000)::bigint AS apply_delay,
       on_conflict = 'repair' AS repairs_conflicts,
       s.id IN (SELECT subscription FROM replicate.wanted_workers w WHERE w.kind <> 'capture') AS is_runnable,
       last_error IS NOT NULL AS has_error,
       left(error_code, 2) IN ('08', '57') AS has_connection_error,
       durable_lsn IS NOT NULL AS has_position
  FROM replicate.subscription_settings s JOIN replicate.subscription_state USING (id)
  JOIN replicate.offered_publications p ON p.id = publication_id, replicate.capture_settings;

CREATE FUNCTION replicate.clear_error(subscription int) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    UPDATE replicate.subscription_state
       SET stopped = false, last_error = NULL, hint = NULL, error_code = NULL, error_at = NULL,
           error_lsn = NULL, error_table = NULL, error_key = NULL, command = NULL
     WHERE id = subscription AND last_error IS NOT NULL;
END;

CREATE FUNCTION replicate.store_conflicts(subscription text, records json) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO replicate.conflict_log
           (uid, subscription, at, lsn, table_name, key, kind, resolution, local_row, remote_row)
    SELECT uid, subscription, least(at, clock_timestamp()), lsn, table_name, key::json, kind, resolution, local_row::json,
           remote_row::json
      FROM json_to_recordset(records) r(uid uuid, at timestamptz, lsn pg_lsn, table_name text,
               key text, kind text, resolution text, local_row text, remote_row text)
        ON CONFLICT (uid) DO NOTHING;
END;

CREATE FUNCTION replicate.trim_logs() RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    DELETE FROM replicate.conflict_log
     WHERE at < now() - current_setting('replicate.conflict_retention')::interval;
    DELETE FROM replicate.skip_log
     WHERE applied_at < now() - current_setting('replicate.conflict_retention')::interval;
    DELETE FROM replicate.validation_log
     WHERE at < now() - current_setting('replicate.conflict_retention')::interval;
END;

-- Calls come in numbers, and one comparison covers all that are made before it.
CREATE FUNCTION replicate.request_later_check(subscription int, table_id oid) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO replicate.requested_checks (subscription_id, relid, mends, not_before)
    SELECT subscription, table_id, true, now() + interval '1 min'
     WHERE NOT EXISTS (SELECT FROM replicate.requested_checks
                        WHERE (subscription_id, relid) = (subscription, table_id) AND mends
                          AND not_before > now() + interval '10 s');
END;

CREATE FUNCTION replicate.forget_findings(subscription int) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    DELETE FROM replicate.table_drift WHERE subscription_id = subscription;
    DELETE FROM replicate.requested_checks WHERE subscription_id = subscription;
END;

-- Sending a table elsewhere is reading it, and not only the rows that a policy would show.
CREATE FUNCTION replicate.closed_tables(tables oid[], privilege text) RETURNS SETOF regclass
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT c.oid FROM pg_class c, pg_roles caller
     WHERE c.oid = ANY (tables) AND caller.oid = replicate.caller() AND NOT caller.rolsuper
       AND (NOT has_table_privilege(caller.oid, c.oid, privilege)
            OR NOT has_schema_privilege(caller.oid, c.relnamespace, 'USAGE')
            OR c.relrowsecurity AND NOT caller.rolbypassrls AND NOT pg_has_role(caller.oid, c.relowner, 'USAGE'))
     ORDER BY c.relname, c.oid
$$;

CREATE FUNCTION replicate.require_rights(tables oid[], privilege text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('insufficient_privilege', format('permission denied for table %s', relid),
                          format('This needs the %s privilege on all rows of the table.', privilege))
      FROM replicate.closed_tables(tables, privilege) relid
$$;
