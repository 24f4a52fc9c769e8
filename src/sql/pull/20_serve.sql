/*
 * What a distributor does for its pull subscribers.
 *
 * A request has the "protocol", the subscription's "name", "secret" and "publication", the subscriber's identity as
 * "database", and for serve_pull() its "calls", each a "function" with "arguments".  None of that is trusted, and
 * these run as a superuser.
 */

CREATE PROCEDURE replicate.relay_pull(request text, is_lasting boolean)
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_relay_pull';
CREATE PROCEDURE replicate.serve_pull(request text, OUT answer text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_serve_pull';

CREATE FUNCTION replicate.is_superuser(role oid) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_catalog.pg_roles WHERE oid = role AND rolsuper);

CREATE FUNCTION replicate.require_grant(publication int, role oid) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('insufficient_privilege', format('permission denied to pull publication "%s"', name),
                          format('On the distributor, run: SELECT replicate.grant_publication(%L, %L%s);', name,
                                 pg_get_userbyid(role), ', publisher => ' || quote_literal(publisher_name)))
      FROM replicate.offered_publications
     WHERE id = publication AND replicate.granted_parameters(publication, role) IS NULL;
    SELECT replicate.granted_parameters(publication, role);
$$;

CREATE FUNCTION replicate.require_protocol(request jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('feature_not_supported',
               format('the subscriber speaks pull protocol %s, but the distributor speaks %s',
                      request -> 'protocol', replicate.pull_protocol()),
               'Install the same release of replicate on both servers.')
     WHERE request -> 'protocol' IS DISTINCT FROM to_jsonb(replicate.pull_protocol());
    SELECT replicate.fail('protocol_violation', 'the request of a pull subscriber has no secret',
                          'Call replicate.create_pull_subscription() on the subscriber.')
     WHERE request ->> 'secret' IS NULL;
$$;

CREATE FUNCTION replicate.address_in(request jsonb) RETURNS text LANGUAGE sql STABLE
RETURN replicate.pull_address((request ->> 'secret')::uuid, coalesce(request ->> 'database', ''));

CREATE FUNCTION replicate.has_secret(request jsonb, s replicate.subscription_settings) RETURNS boolean
LANGUAGE sql STABLE
RETURN (s).pulled_by IS NOT NULL AND right((s).dsn, 32) = replicate.pull_proof((request ->> 'secret')::uuid);

-- Takes the secret, the subscription's role unless that is gone, and a grant that fits its parameters.
CREATE FUNCTION replicate.find_own_subscription(role oid, request jsonb, accepts_copy boolean DEFAULT false)
RETURNS replicate.subscription_settings LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.subscription_settings;
    granted jsonb;
BEGIN
    SELECT * INTO s FROM replicate.subscription_settings o WHERE replicate.has_secret(request, o);
    IF NOT FOUND THEN
        PERFORM replicate.refuse_dormant('subscription', request ->> 'name');
        PERFORM replicate.fail('undefined_object',
            format('subscription "%s" has been dropped on the distributor, or is another subscriber''s',
                   request ->> 'name'),
            format('On the subscriber, run SELECT replicate.drop_subscription(%L); and create it again with '
                   'init => ''nosync''.', request ->> 'name'));
    END IF;
    granted := replicate.require_grant(s.publication_id, role);
    IF s.parameters || granted <> s.parameters OR EXISTS (
           SELECT FROM pg_roles r WHERE rolname = s.pulled_by AND NOT pg_has_role(role, r.oid, 'USAGE')) THEN
        PERFORM replicate.fail('insufficient_privilege',
            format('permission denied for subscription "%s"', s.name),
            format('Connect as role "%s", and have the publication granted to it again.', s.pulled_by));
    ELSIF s.dsn <> replicate.address_in(request) AND NOT accepts_copy THEN
        PERFORM replicate.fail('undefined_object',
            format('subscription "%s" has been taken over by a copy of this subscriber', s.name),
            format('To take it back, run SELECT replicate.resume_subscription(%L); or else drop it here.', s.name));
    END IF;
    RETURN s;
END
$$;

-- A subscription whose role has been renamed or dropped passes to the granted role that has its secret.
CREATE FUNCTION replicate.follow_role(role oid, request jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH heir AS (
        UPDATE replicate.subscription_settings s SET pulled_by = pg_get_userbyid(role)
         WHERE replicate.has_secret(request, s) AND pulled_by NOT IN (SELECT rolname FROM pg_roles)
           AND replicate.granted_parameters(publication_id, role) IS NOT NULL
        RETURNING publication_id)
    SELECT replicate.follow_grants(publication_id) FROM heir
$$;

-- The publication that a new subscription means.  An origin says of which publisher.
CREATE FUNCTION replicate.find_pulled_offer(request jsonb) RETURNS replicate.offered_publications
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted CONSTANT text := request ->> 'origin';
    publisher text := (SELECT name FROM replicate.publisher_settings WHERE origin = wanted);
    offer replicate.offered_publications;
BEGIN
    IF request ->> 'database' = replicate.server_identity() THEN
        PERFORM replicate.fail('invalid_parameter_value', 'the distributor is the subscriber itself',
                               'Name another database or server in the connection string.');
    ELSIF publisher IS NULL AND wanted <> replicate.origin() THEN
        PERFORM replicate.fail('undefined_object',
            'the distributor does not serve the publisher of publisher_dsn',
            'Check both connection strings, or run replicate.add_publisher() on the distributor.');
    END IF;
    offer := replicate.find_offer(request ->> 'publication', publisher);
    IF offer.origin <> wanted THEN
        PERFORM replicate.fail('undefined_object',
                               format('publication "%s" is not on the publisher of publisher_dsn', offer.name),
                               'Check the name and publisher_dsn.');
    END IF;
    RETURN offer;
EXCEPTION WHEN ambiguous_parameter THEN
    PERFORM replicate.fail(SQLSTATE, SQLERRM, 'Say which one is meant, with publisher_dsn.');
END
$$;

-- A link that is for creating a subscription comes before that.
CREATE FUNCTION replicate.admit_pull(role oid, request jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.require_protocol(request);
    IF request -> 'is_new' = 'true' AND NOT EXISTS (
           SELECT FROM replicate.subscription_settings WHERE dsn = replicate.address_in(request)) THEN
        PERFORM replicate.require_grant((replicate.find_pulled_offer(request)).id, role);
    ELSIF NOT EXISTS (SELECT FROM replicate.dropped_subscriptions WHERE dsn = replicate.address_in(request)) THEN
        PERFORM replicate.follow_role(role, request);
        PERFORM replicate.find_own_subscription(role, request);
    END IF;
END
$$;

-- Returns the address to listen at.  Between runs, no agent would notice that the subscriber has been restored.
CREATE FUNCTION replicate.open_pull(role oid, request jsonb) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.admit_pull(role, request);
    UPDATE replicate.subscription_state st SET ready_stamp = NULL
      FROM replicate.subscription_settings s JOIN replicate.due_runs ON subscription = s.id
     WHERE st.id = s.id AND dsn = replicate.address_in(request)
       AND durable_lsn > coalesce((request -> 'positions' ->> token::text)::pg_lsn, '0/0');
    SELECT replicate.address_in(request);
$$;

-- An error of the publisher's can quote a row that a filter withholds.  One of the subscriber's cannot.
CREATE FUNCTION replicate.may_tell(role oid, code text, message text) RETURNS boolean LANGUAGE sql STABLE
RETURN replicate.is_superuser(role)
    OR message !~ 'the row filter of table|^(validation|capture) fails'
       AND (left(coalesce(code, '55'), 2) IN ('08', '0A', '25', '28', '2F', '42', '53', '55', '57', '72')
            OR message ~ E'^(error|conflict|could not)\\M.* on the subscriber: ');

CREATE FUNCTION replicate.withheld_error(code text) RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN jsonb_build_object(
    'message', concat('error', ' ' || code, ', whose text is withheld because it may quote rows'),
    'hint', 'The distributor has it in replicate.status or in its log.');

CREATE FUNCTION replicate.status_for(role oid, s replicate.subscription_settings) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    code text;
    status replicate.active_status;
BEGIN
    SELECT * INTO status FROM replicate.active_status WHERE subscription = s.name;
    SELECT error_code INTO code FROM replicate.subscription_state WHERE id = s.id;
    IF NOT replicate.may_tell(role, code, status.last_error) THEN
        SELECT e ->> 'message', e ->> 'hint', NULL INTO status.last_error, status.hint, status.error_key
          FROM replicate.withheld_error(code) e;
    END IF;
    status.last_error := left(status.last_error, 2000);
    status.hint := left(status.hint, 2000);
    status.error_key := CASE WHEN length(status.error_key::text) < 2000 THEN status.error_key END;

    -- The code says who may read the text there.  A finding has none, but can quote an error.
    RETURN to_jsonb(status) || jsonb_build_object('error_code', coalesce(
        code, CASE WHEN status.last_error ~ '^validation fails|changes do not arrive' THEN '' END));
END
$$;

-- Marks a session on a remote publisher as that of a process on the distributor.
CREATE FUNCTION replicate.act_for(process int) RETURNS boolean LANGUAGE sql
RETURN pg_try_advisory_lock_shared(hashtext('replicate.act_for'), process);

-- Has a session waited for longer than that for one of the processes, or for one that acts for them?
CREATE FUNCTION replicate.holds_up(processes int[], are_remote boolean, patience interval) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH locks AS MATERIALIZED (
        SELECT * FROM pg_locks
         WHERE EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE wait_event_type = 'Lock'))
    SELECT EXISTS (
        SELECT FROM (SELECT pid FROM locks WHERE NOT granted AND waitstart < clock_timestamp() - patience
                     OFFSET 0) waiter
         WHERE pg_blocking_pids(pid) && CASE WHEN NOT are_remote THEN processes ELSE ARRAY(
                   SELECT pid FROM locks WHERE locktype = 'advisory' AND objid = ANY (processes::oid[])
                                           AND classid = hashtext('replicate.act_for')::oid) END)
$$;

/*
 * A subscriber that does not answer keeps our processes waiting, with their locks and snapshots.  So the link
 * of a role that could not take those itself ends once another session has waited too long for one of them.
 */
CREATE FUNCTION replicate.require_no_waiters(publisher int, clients int[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    patience CONSTANT interval := current_setting('replicate.link_timeout');
    slow CONSTANT int[] := ARRAY(SELECT pid FROM unnest(clients) client, pg_stat_get_activity(client)
                                  WHERE xact_start < now() - patience OR state = 'disabled');
    is_in_the_way boolean := slow <> '{}' AND replicate.holds_up(slow, false, patience);
BEGIN
    IF slow <> '{}' AND publisher <> 0 AND NOT is_in_the_way THEN
        is_in_the_way := replicate.ask_publisher(
            publisher, 'SELECT replicate.holds_up($1::int[], true, $2::interval)', ARRAY[slow::text, patience::text]);
    END IF;
    PERFORM replicate.fail('lock_not_available',
                           'the subscriber has held up a statement on the publisher for too long',
                           'It goes on when that statement is done. replicate.link_timeout is the limit.')
      WHERE is_in_the_way;
END
$$;

-- When something is next to be done for a subscription.  NULL if that is now.
CREATE FUNCTION replicate.next_run(subscription int) RETURNS timestamptz LANGUAGE sql
RETURN (SELECT least(coalesce(d.due_at, now() + interval '100 years'),
                     (SELECT min(c.due_at) FROM replicate.due_checks c WHERE c.subscription = d.subscription))
          FROM replicate.due_deliveries d
         WHERE d.subscription = next_run.subscription AND (d.due_at > clock_timestamp() OR d.due_at IS NULL));

-- One character that the subscriber's encoding lacks must not end its link.
CREATE FUNCTION replicate.fit_for_client(report jsonb) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM convert_to(report::text, pg_client_encoding());
    RETURN report;
EXCEPTION WHEN untranslatable_character THEN
    RETURN regexp_replace(report::text, '[^[:ascii:]]', '?', 'g');
END
$$;

-- Raises what ends a link, or returns the report.  The clients are the processes that use the link.
CREATE FUNCTION replicate.review_pull(role oid, request jsonb, clients int[]) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.subscription_settings;
BEGIN
    PERFORM replicate.admit_pull(role, request);
    SELECT * INTO s FROM replicate.subscription_settings WHERE dsn = replicate.address_in(request);
    PERFORM replicate.require_no_waiters(p.publisher, clients)
       FROM (SELECT CASE WHEN request -> 'is_new' = 'true' THEN (replicate.find_pulled_offer(request)).publisher
                         ELSE replicate.publisher_of(s.publication_id) END) p(publisher)
      WHERE NOT replicate.is_superuser(role);
    IF s.id IS NULL THEN
        RETURN '{}';
    END IF;
    RETURN replicate.fit_for_client(jsonb_build_object(
        'status', replicate.status_for(role, s),
        'options', (SELECT to_jsonb(v) - 'dsn' FROM replicate.active_subscriptions v
                     WHERE subscription = s.name),
        'rest', CASE WHEN clients = '{}' THEN replicate.next_run(s.id) - clock_timestamp() END));
END
$$;

CREATE TYPE replicate.pull_arguments AS (
    init text, verify boolean, on_conflict text, validate_every interval, auto_resync boolean,
    apply_delay interval, parameters jsonb, schedule interval, lsn pg_lsn, timeout interval,
    tables text[], exclude text[], table_name text, condition text, method text, search_path name[],
    batch_size int, direction text, dry_run boolean, overwrite boolean, remove boolean,
    updates text, priority numeric, streams int);

-- A condition runs beside the filter, and its errors could give away what that withholds.
CREATE FUNCTION replicate.require_modest(role oid, publication int, a replicate.pull_arguments) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    -- By itself, since the planner drops a call whose result cannot matter.
    SELECT replicate.require_grant(publication, role);
    SELECT replicate.fail('insufficient_privilege', 'permission denied ' || what, hint)
      FROM replicate.offered_publications p, LATERAL (VALUES
               (a.condition IS NOT NULL, 'for a condition', 'Leave it out, or make the call on the distributor.'),
               (a.direction = 'to_publisher', 'to bring rows back', 'Make the call on the distributor.'),
               (a.updates <> 'none' OR a.priority IS NOT NULL, 'to write to the publication',
                'Pass updates => ''none'', or connect as a superuser.'),
               (a.apply_delay > max_retention, 'to delay changes for longer than the publication keeps them',
                'Pass a shorter apply_delay, or set it on the distributor.')) v(applies, what, hint)
     WHERE p.id = publication AND applies AND NOT replicate.is_superuser(role);
    SELECT replicate.fail('insufficient_privilege', format('permission denied to set parameter "%s"', key),
                          format('The grant fixes it at %s. Leave it out.', value))
      FROM jsonb_each(replicate.granted_parameters(publication, role))
     WHERE a.parameters -> key <> value;
$$;

-- NULL stays so, and anything but an object is left to be refused.
CREATE FUNCTION replicate.with_granted(parameters jsonb, publication int, role oid) RETURNS jsonb
LANGUAGE sql STABLE STRICT RETURN parameters || replicate.granted_parameters(publication, role);

CREATE FUNCTION replicate.alter_for(role oid, s replicate.subscription_settings, a replicate.pull_arguments)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.alter_subscription(
        s.name, on_conflict => a.on_conflict, validate_every => a.validate_every, auto_resync => a.auto_resync,
        apply_delay => a.apply_delay, schedule => a.schedule, updates => a.updates, priority => a.priority,
        streams => a.streams, parameters => replicate.with_granted(a.parameters, s.publication_id, role))
$$;

-- Has a subscriber that has lost the secret, as a restored dump has, the subscription's position?
CREATE FUNCTION replicate.holds_position(s replicate.subscription_settings, link text) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    s.dsn := link;
    RETURN s.token IN (SELECT token FROM replicate.positions_of(s));
END
$$;

-- Says if a subscription that the same subscriber has left behind can go on.  If not, that one is dropped.
CREATE FUNCTION replicate.take_up(role oid, request jsonb, publication int, a replicate.pull_arguments)
RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.subscription_settings;
    has_position boolean;
BEGIN
    SELECT * INTO s FROM replicate.subscription_settings
     WHERE (name, publication_id, pulled_by) = (request ->> 'name', publication, pg_get_userbyid(role)::text)
       AND NOT replicate.is_connected(dsn);
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    has_position := replicate.holds_position(s, replicate.address_in(request));
    IF has_position AND a.init = 'backup' AND a.verify AND a.lsn IS NULL THEN
        PERFORM replicate.alter_for(role, s, a);
        RETURN true;
    END IF;
    PERFORM replicate.drop_subscription(s.name)
      WHERE has_position OR s.address = replicate.subscriber_address(role, request);
    RETURN false;
END
$$;

-- A role can claim to be any database, but must not thereby get in the way of other roles.
CREATE FUNCTION replicate.subscriber_address(role oid, request jsonb) RETURNS text LANGUAGE sql STABLE
RETURN format('%s, role %s', request ->> 'database', role);

-- The copy of the subscriber that resumes a subscription has it from then on, wherever that one stands.
CREATE FUNCTION replicate.follow_subscriber(role oid, request jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s CONSTANT replicate.subscription_settings := replicate.find_own_subscription(role, request, true);
BEGIN
    IF s.dsn <> replicate.address_in(request) THEN
        PERFORM replicate.claim_subscription(s.name);
        UPDATE replicate.subscription_settings
           SET dsn = replicate.address_in(request), address = replicate.subscriber_address(role, request)
         WHERE id = s.id;
        UPDATE replicate.subscription_state SET ready_stamp = NULL WHERE id = s.id;
    END IF;
END
$$;

CREATE FUNCTION replicate.register_pull(role oid, request jsonb, a replicate.pull_arguments) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    offer CONSTANT replicate.offered_publications := replicate.find_pulled_offer(request);
    link CONSTANT text := replicate.address_in(request);
    subscription int;
BEGIN
    a.updates := coalesce(a.updates, CASE offer.kind WHEN 'merge' THEN 'queued' END);
    PERFORM replicate.require_modest(role, offer.id, a);
    PERFORM replicate.fail('duplicate_object', 'another subscription has that secret', 'Try again.')
       FROM replicate.subscription_settings s WHERE replicate.has_secret(request, s);
    IF NOT replicate.take_up(role, request, offer.id, a) THEN
        PERFORM replicate.create_subscription(
            request ->> 'name', offer.name, link, init => a.init, verify => a.verify, lsn => a.lsn,
            on_conflict => a.on_conflict, validate_every => a.validate_every, auto_resync => a.auto_resync,
            apply_delay => a.apply_delay, schedule => a.schedule, publisher => offer.publisher_name,
            updates => a.updates, priority => a.priority, streams => a.streams,
            parameters => replicate.with_granted(coalesce(a.parameters, '{}'), offer.id, role));
    END IF;
    UPDATE replicate.subscription_settings
       SET dsn = link, pulled_by = pg_get_userbyid(role), address = replicate.subscriber_address(role, request)
     WHERE name = request ->> 'name' RETURNING id INTO subscription;
    PERFORM replicate.require_distinct_targets(subscription);

    -- Its grant may have changed while the call waited for the subscriber.
    PERFORM replicate.find_own_subscription(role, request);
END
$$;

-- The calls that return rows.
CREATE FUNCTION replicate.report_for(name text, function text, a replicate.pull_arguments) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    most_pending CONSTANT int := 10000;
    path CONSTANT name[] := ARRAY(SELECT s FROM unnest(a.search_path) s WHERE s !~ '^pg_temp');
BEGIN
    CASE function
    WHEN 'validate' THEN
        RETURN (SELECT jsonb_agg(r) FROM replicate.validate(name, a.tables, a.exclude, a.condition, a.method,
                                                            search_path => path) r);
    WHEN 'diff' THEN
        RETURN (SELECT jsonb_agg(r) FROM replicate.diff(name, a.table_name, a.condition, search_path => path) r);
    WHEN 'resync' THEN
        RETURN (SELECT jsonb_agg(r) FROM replicate.resync(
                    name, a.tables, a.exclude, a.condition, a.batch_size, a.direction, a.dry_run, a.overwrite,
                    a.remove, search_path => path) r);
    WHEN 'apply_skipped' THEN
        RETURN (SELECT jsonb_agg(r) FROM replicate.apply_skipped(name, a.lsn, a.batch_size) r);
    WHEN 'pending_transactions' THEN
        RETURN (SELECT jsonb_agg(r)
                  FROM (SELECT * FROM replicate.pending_transactions(name) LIMIT most_pending) r);
    ELSE
        PERFORM replicate.fail('feature_not_supported', format('a subscriber cannot call %s()', function),
                               'Install the same release of replicate on both servers.');
    END CASE;
END
$$;

-- The subscriber stays on the line until its position has been removed.
CREATE FUNCTION replicate.await_farewell(address text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline CONSTANT timestamptz := replicate.deadline('10 s');
BEGIN
    WHILE clock_timestamp() < deadline AND replicate.is_connected(address)
          AND EXISTS (SELECT FROM replicate.dropped_subscriptions WHERE dsn = address) LOOP
        PERFORM pg_sleep(0.01);
    END LOOP;
END
$$;

CREATE FUNCTION replicate.call_for(role oid, request jsonb, function text, a replicate.pull_arguments)
RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.subscription_settings;
BEGIN
    PERFORM replicate.follow_role(role, request) WHERE function = 'alter_subscription';
    IF function NOT IN ('create_subscription', 'await_farewell') THEN
        s := replicate.find_own_subscription(role, request);
        PERFORM replicate.require_modest(role, s.publication_id, a);
    END IF;
    CASE function
    WHEN 'create_subscription' THEN PERFORM replicate.register_pull(role, request, a);
    WHEN 'await_farewell' THEN PERFORM replicate.await_farewell(replicate.address_in(request));
    WHEN 'alter_subscription' THEN PERFORM replicate.alter_for(role, s, a);
    WHEN 'pause_subscription' THEN PERFORM replicate.pause_subscription(s.name);
    WHEN 'resume_subscription' THEN PERFORM replicate.resume_subscription(s.name);
    WHEN 'drop_subscription' THEN PERFORM replicate.drop_subscription(s.name);
    WHEN 'reinitialize' THEN PERFORM replicate.reinitialize(s.name);
    WHEN 'synchronize' THEN PERFORM replicate.synchronize(s.name);
    WHEN 'wait_for_sync' THEN PERFORM replicate.wait_for_sync(s.name, a.timeout);
    WHEN 'skip_transaction' THEN PERFORM replicate.skip_transaction(s.name, a.lsn, a.tables, a.search_path);
    ELSE RETURN replicate.report_for(s.name, function, a);
    END CASE;
    RETURN NULL;
END
$$;

CREATE FUNCTION replicate.error_for(role oid, name text, error jsonb, context text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    code CONSTANT text := error ->> 'code';
    stopped CONSTANT text := format('subscription "%s" has stopped: ', name);
    cause text := error ->> 'message';
BEGIN
    cause := CASE WHEN starts_with(cause, stopped) THEN substr(cause, length(stopped) + 1) ELSE cause END;
    IF context !~ '^PL/pgSQL function replicate\.fail\(' AND NOT replicate.may_tell(role, code, cause) THEN
        RAISE LOG 'error withheld from the subscriber of subscription "%": %', name, error ->> 'message';
        RETURN jsonb_build_object('code', code) || replicate.withheld_error(code);
    END IF;
    -- A timeout's detail has the last error.
    RETURN CASE WHEN code = '55P03' THEN error - 'detail' ELSE error END;
END
$$;

-- A change takes the lock of all administration, so nothing that waits may follow it.
CREATE FUNCTION replicate.require_brief(calls jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('program_limit_exceeded', 'too many calls on one pull subscription in a transaction',
                          'Commit after at most 100 changes, and make other calls by themselves.')
      FROM jsonb_array_elements(calls) call
    HAVING count(*) > 100
        OR count(*) > 1 AND bool_or(call ->> 'function' !~ '_subscription$|^(reinitialize|skip_transaction)$')
$$;

-- Returns the "rows" of the last call, or the "error".  A rehearsal is rolled back.
CREATE FUNCTION replicate.answer_pull(role oid, request jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    call jsonb;
    rows jsonb;
    detail text;
    hint text;
    context text;
BEGIN
    PERFORM replicate.require_protocol(request);
    PERFORM replicate.require_brief(request -> 'calls');

    -- A client that does not read a notice would stop us, with our locks.
    PERFORM set_config('client_min_messages', 'error', true)
      WHERE request -> 'rehearses' = 'true' OR NOT replicate.is_superuser(role);
    PERFORM replicate.follow_subscriber(role, request)
      WHERE request -> 'calls' @> '[{"function": "resume_subscription"}]'
        AND NOT request -> 'calls' @> '[{"function": "create_subscription"}]';
    FOR call IN SELECT jsonb_array_elements(request -> 'calls') LOOP
        rows := replicate.call_for(role, request, coalesce(call ->> 'function', ''),
                                   jsonb_populate_record(NULL::replicate.pull_arguments, call -> 'arguments'));
    END LOOP;
    IF request -> 'rehearses' = 'true' THEN
        RAISE SQLSTATE 'RP002';
    END IF;
    RETURN jsonb_build_object('rows', coalesce(rows, '[]'));
EXCEPTION
    WHEN SQLSTATE 'RP002' THEN
        RETURN '{"rows": []}';
    WHEN OTHERS THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT,
                                context = PG_EXCEPTION_CONTEXT;
        RETURN jsonb_build_object('error', replicate.error_for(role, request ->> 'name', jsonb_build_object(
            'code', SQLSTATE, 'message', SQLERRM, 'detail', nullif(detail, ''), 'hint', nullif(hint, '')),
            context));
END
$$;
