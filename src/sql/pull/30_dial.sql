-- How a pull subscriber reaches its distributor and itself, and what its agent records.

CREATE FUNCTION replicate.call_distributor(
    name text, dsn text, local_dsn text, needs_password boolean, greeting text, request text, brings_link boolean,
    needs_link boolean)
RETURNS text LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_call_distributor';

CREATE FUNCTION replicate.link_is_up(subscription int) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_link_is_up';

CREATE FUNCTION replicate.hold_link(subscription int, deadline timestamptz) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_hold_link';

CREATE FUNCTION replicate.release_link(subscription int) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_release_link';

CREATE FUNCTION replicate.restart_pull_agent(subscription int) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_restart_pull_agent';

CREATE FUNCTION replicate.send_at_commit() RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_send_at_commit';

-- The options of local_dsn override the defaults.  A URI or a service is taken as it is.
CREATE FUNCTION replicate.local_dsn_of(p replicate.pull_settings) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN p.local_dsn ~ '^postgres(ql)?://|(^|\s)service\s*=' THEN p.local_dsn ELSE concat_ws(' ',
               string_agg(format('%s=''%s''', keyword, regexp_replace(value, E'([\\\\''])', E'\\\\\\1', 'g')),
                          ' '), p.local_dsn) END
      FROM (VALUES ('host', coalesce(nullif(btrim(split_part(current_setting('unix_socket_directories'), ',', 1),
                                                  ' "'), ''), 'localhost')),
                   ('port', current_setting('port')), ('dbname', current_database()::text),
                   ('user', pg_get_userbyid(p.owner)::text), ('sslmode', 'disable'), ('gssencmode', 'disable')
           ) v(keyword, value)
$$;

CREATE FUNCTION replicate.greeting_of(p replicate.pull_settings) RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object('protocol', replicate.pull_protocol(), 'name', (p).name, 'secret', (p).secret,
                          'publication', (p).publication, 'database', (p).identity);

-- The server cannot see that this session waits for the distributor's in turn.  pull/uplink.c marks those.
CREATE FUNCTION replicate.require_no_deadlock(name text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE awaited(pid) AS (
        SELECT pid FROM pg_locks JOIN pg_database d ON d.oid = database
         WHERE datname = current_database() AND locktype = 'advisory'
           AND (classid, objid) = (hashtext('replicate.pull')::oid, hashtext(name)::oid)
        UNION
        SELECT unnest(pg_blocking_pids(pid)) FROM awaited)
    SELECT replicate.fail('deadlock_detected',
                          format('subscription "%s" waits for what this transaction has locked', name),
                          'Commit first.')
      FROM awaited WHERE pid = pg_backend_pid()
$$;

/*
 * Runs calls on the distributor in one transaction, and returns the rows of the last or raises its error.
 * needs_link says that they wait for work in this database.
 */
CREATE FUNCTION replicate.send_calls(
    p replicate.pull_settings, calls jsonb, rehearses boolean DEFAULT false, needs_link boolean DEFAULT false)
RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    is_new CONSTANT boolean := calls #>> '{0, function}' = 'create_subscription';
    greeting CONSTANT jsonb := replicate.greeting_of(p)
        || jsonb_build_object('is_new', is_new, 'origin', calls #> '{0, arguments, origin}');
    answer jsonb;
BEGIN
    answer := replicate.call_distributor(
        p.name, p.dsn, replicate.local_dsn_of(p), p.needs_password, greeting::text,
        (greeting || jsonb_build_object('calls', calls, 'rehearses', rehearses))::text, is_new,
        is_new OR needs_link);
    PERFORM replicate.fail(code, message, coalesce(hint, 'The distributor''s log may have more.'), detail)
       FROM jsonb_to_record(answer -> 'error') e(code text, message text, hint text, detail text)
      WHERE answer ? 'error';
    RETURN answer -> 'rows';
EXCEPTION WHEN undefined_function OR invalid_schema_name THEN
    IF answer IS NOT NULL THEN
        RAISE;
    END IF;
    PERFORM replicate.fail('undefined_object', 'the database that dsn names is not a distributor',
                           'Name the database that has the publication, or its remote distributor.', SQLERRM);
END
$$;

-- Removes a subscription's requests, and returns their calls in order.
CREATE FUNCTION replicate.take_pull_requests(subscription int) RETURNS jsonb LANGUAGE sql
BEGIN ATOMIC
    WITH taken AS (DELETE FROM replicate.pull_requests r WHERE r.subscription = take_pull_requests.subscription
                   RETURNING id, call)
    SELECT jsonb_agg(call ORDER BY id) FROM taken;
END;

-- Tells the distributor what it has missed, and returns the agent's Dial.
CREATE FUNCTION replicate.begin_pulling(subscription int)
RETURNS TABLE (name text, dsn text, local_dsn text, needs_password boolean, greeting text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.send_calls(p, calls)
      FROM replicate.pull_settings p, replicate.take_pull_requests(subscription) calls
     WHERE id = subscription AND identity = replicate.server_identity() AND calls IS NOT NULL;
    SELECT name, dsn, replicate.local_dsn_of(p), needs_password,
           (replicate.greeting_of(p) || jsonb_build_object('positions', (
               SELECT jsonb_object_agg(token, lsn)
                 FROM jsonb_to_recordset(replicate.read_records('subscriber_positions')::jsonb)
                      r(token uuid, subscription text, lsn pg_lsn)
                WHERE r.subscription = p.name)))::text
      FROM replicate.pull_settings p WHERE id = subscription AND identity = replicate.server_identity();
$$;

-- This and the next write only what is news or awaited, so that an idle link or an outage causes no steady WAL.
CREATE FUNCTION replicate.note_pull_report(subscription int, news jsonb, asked timestamptz, is_awaited boolean)
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rest CONSTANT interval := news ->> 'rest';
BEGIN
    UPDATE replicate.pull_state
       SET report = news - 'rest', asked_at = asked, rests_until = now() + rest, last_error = NULL, hint = NULL
     WHERE id = (SELECT id FROM replicate.pull_state
                  WHERE id = subscription
                    AND (is_awaited OR report <> news - 'rest' OR last_error IS NOT NULL
                         OR (rests_until IS NULL) <> (rest IS NULL) OR rests_until < now())
                    FOR UPDATE SKIP LOCKED);
    RETURN ceil(extract(epoch FROM rest) * 1000);
END
$$;

CREATE FUNCTION replicate.note_pull_error(
    subscription int, message text, advice text, code text, passes boolean, is_awaited boolean)
RETURNS void LANGUAGE sql
BEGIN ATOMIC
    UPDATE replicate.pull_state
       SET last_error = message, hint = advice, error_code = code, may_pass = passes,
           error_at = clock_timestamp()
     WHERE id = (SELECT id FROM replicate.pull_state
                  WHERE id = subscription AND (is_awaited OR last_error IS DISTINCT FROM message)
                    FOR UPDATE SKIP LOCKED);
END;

-- What the distributor has last said holds only while the link is up, or is not due.
CREATE VIEW replicate.pulled_status AS
SELECT s.*
  FROM replicate.pull_settings p JOIN replicate.pull_state st USING (id)
 CROSS JOIN LATERAL (SELECT replicate.link_is_up(id), coalesce(nullif(report -> 'status', 'null'), '{}')
                     OFFSET 0) k(is_up, known)
  LEFT JOIN LATERAL (
       SELECT 1, 'stopped', problem, advice, NULL FROM replicate.server_fault WHERE command IS NULL
       UNION ALL
       SELECT 2, 'stopped', 'this server is a copy of the subscriber, or the subscriber has moved',
              replicate.join_hint('Only one of them can be the subscriber. Is it to be this one from now on?',
                                  format('SELECT replicate.resume_subscription(%L);', name)), NULL
        WHERE identity <> replicate.server_identity()
       UNION ALL
       SELECT 3, 'paused', last_error, format('SELECT replicate.resume_subscription(%L);', name), NULL
        WHERE NOT is_up AND coalesce((SELECT call ->> 'function' = 'pause_subscription'
                                        FROM replicate.pull_requests WHERE subscription = p.id
                                       ORDER BY id DESC LIMIT 1), known ->> 'state' = 'paused')
       UNION ALL
       SELECT 4, CASE WHEN may_pass THEN 'retrying' ELSE 'stopped' END, last_error, hint,
              CASE WHEN may_pass THEN 'the network, or a distributor that is down' END
        WHERE last_error IS NOT NULL
       UNION ALL
       SELECT 5, CASE WHEN known = '{}' THEN 'initializing' ELSE 'retrying' END, NULL,
              'If this lasts, raise max_worker_processes and restart the server.', 'its pull agent to connect'
        WHERE known = '{}' OR NOT is_up AND (rests_until > now() - interval '10 s') IS NOT TRUE
       ORDER BY 1 LIMIT 1) fault(rank, state, problem, advice, wait) ON true,
       jsonb_populate_record(NULL::replicate.active_status,
           known - CASE WHEN is_up THEN '{}'::text[]
                        ELSE '{lag, pending_transactions, pending_commands, rate, catch_up_in}' END
           || jsonb_build_object('subscription', name, 'publication', publication)
           -- As on the distributor, pg_monitor sees nothing that may quote rows.
           || CASE WHEN replicate.may_see_error('') THEN '{}' ELSE jsonb_build_object(
                  'last_error', replicate.visible_error(known ->> 'last_error', known ->> 'error_code'),
                  'hint', CASE WHEN replicate.may_see_error(known ->> 'error_code') IS NOT FALSE
                               THEN known -> 'hint' END,
                  'error_key', NULL) END
           || CASE WHEN rank IS NULL THEN '{}' ELSE jsonb_build_object(
                  'state', fault.state, 'last_error', problem, 'hint', advice, 'waiting_for', wait) END) s;

CREATE VIEW replicate.pulled_subscriptions AS
SELECT s.* FROM replicate.pull_settings JOIN replicate.pull_state USING (id),
       jsonb_populate_record(NULL::replicate.active_subscriptions, coalesce(report -> 'options', '{}')
           || jsonb_build_object('subscription', name, 'publication', publication,
                                 'dsn', replicate.redact(dsn))) s;
