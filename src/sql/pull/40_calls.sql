/*
 * The calls on a pull subscriber.
 *
 * One that compares or waits runs on the distributor at once.  One that changes the subscription is only
 * rehearsed there, so that it fails in the call if it must, and is sent when the transaction commits.
 */

CREATE FUNCTION replicate.subscriber_tables_script() RETURNS text
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'replicate_subscriber_tables_script';

-- The distributor acts here with the owner's rights, so nobody else may direct it.
CREATE FUNCTION replicate.find_pulled(name text, accepts_copy boolean DEFAULT false)
RETURNS replicate.pull_settings LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p replicate.pull_settings;
BEGIN
    SELECT * INTO p FROM replicate.pull_settings s WHERE s.name = find_pulled.name;
    IF NOT FOUND THEN
        PERFORM replicate.fail('undefined_object', format('pull subscription "%s" does not exist', name),
                               'The subscriptions are listed in replicate.subscriptions.');
    ELSIF NOT pg_has_role(replicate.caller(), p.owner, 'USAGE') THEN
        PERFORM replicate.fail('insufficient_privilege', format('must be owner of subscription "%s"', name),
                               format('Make the call as role %s.', p.owner));
    ELSIF NOT accepts_copy AND (p.identity <> replicate.server_identity() OR NOT replicate.is_preloaded()) THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state',
                               format('subscription "%s" has stopped: %s', name, last_error), hint)
           FROM replicate.pulled_status WHERE subscription = name;
    END IF;
    RETURN p;
END
$$;

CREATE FUNCTION replicate.one_call(function text, arguments jsonb DEFAULT '{}') RETURNS jsonb
LANGUAGE sql IMMUTABLE RETURN jsonb_build_object('function', function, 'arguments', arguments);

CREATE FUNCTION replicate.link_deadline() RETURNS timestamptz LANGUAGE sql
RETURN clock_timestamp() + current_setting('replicate.link_timeout')::interval + interval '10 s';

-- Has the agent connect and stay, or raises why it cannot.
CREATE FUNCTION replicate.require_link(p replicate.pull_settings, deadline timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    st replicate.pull_state;
BEGIN
    IF replicate.hold_link(p.id, deadline) THEN
        RETURN;
    END IF;
    st := replicate.query_latest('SELECT s FROM replicate.pull_state s WHERE id = $1::int', p.id::text);
    IF st.last_error IS NULL THEN
        PERFORM replicate.fail('connection_exception',
                               format('the pull agent of subscription "%s" has not connected', p.name),
                               'Look at replicate.status.');
    END IF;
    PERFORM replicate.fail(st.error_code, st.last_error, coalesce(st.hint, 'Look at replicate.status.'));
END
$$;

CREATE FUNCTION replicate.forward_now(
    p replicate.pull_settings, function text, arguments jsonb,
    deadline timestamptz DEFAULT replicate.link_deadline())
RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rows jsonb;
BEGIN
    PERFORM replicate.require_unwritten();
    PERFORM replicate.require_link(p, deadline);
    rows := replicate.send_calls(p, jsonb_build_array(replicate.one_call(function, arguments)), needs_link => true);
    PERFORM replicate.release_link(p.id);
    RETURN rows;
END
$$;

-- Returns the rows of the result.
CREATE FUNCTION replicate.forward(name text, function text, arguments jsonb DEFAULT '{}') RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.forward_now(replicate.find_pulled(name), function, arguments)
$$;

-- Waits out an outage, like wait_for_sync() on the distributor.
CREATE FUNCTION replicate.await_pulled(name text, deadline timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
DECLARE
    p CONSTANT replicate.pull_settings := replicate.find_pulled(name);
BEGIN
    LOOP
        BEGIN
            PERFORM replicate.forward_now(p, 'wait_for_sync', jsonb_build_object(
                'timeout', greatest(deadline - clock_timestamp(), '0')), deadline);
            RETURN;
        EXCEPTION WHEN connection_exception OR lock_not_available OR admin_shutdown OR crash_shutdown THEN
            EXIT WHEN clock_timestamp() >= deadline;
            PERFORM pg_sleep(0.2);
        END;
    END LOOP;
    PERFORM replicate.fail('lock_not_available', format('timed out waiting for subscription "%s"', name),
                           coalesce(hint, 'Look at replicate.status, or allow more time.'),
                           format('It is %s%s.%s', state, ' and waits for ' || waiting_for,
                                  ' Its last error: ' || last_error))
       FROM replicate.pulled_status WHERE subscription = name;
END
$$;

-- A pause or a resume can wait for an unreachable distributor, and a drop must not depend on it.
CREATE FUNCTION replicate.request_at_commit(
    p replicate.pull_settings, function text, arguments jsonb DEFAULT '{}')
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO replicate.pull_requests (subscription, call, settings)
    VALUES (p.id, replicate.one_call(function, arguments),
            CASE WHEN function = 'drop_subscription' THEN to_jsonb(p) END);
    PERFORM replicate.send_at_commit();
    IF function NOT IN ('pause_subscription', 'resume_subscription', 'drop_subscription') THEN
        PERFORM replicate.hold_link(p.id, replicate.link_deadline()) WHERE function = 'skip_transaction';
        PERFORM replicate.send_calls(p, rehearses => true, calls => (
            SELECT jsonb_agg(call ORDER BY id) FROM replicate.pull_requests WHERE subscription = p.id));
    END IF;
END
$$;

CREATE FUNCTION replicate.forward_at_commit(name text, function text, arguments jsonb DEFAULT '{}')
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.request_at_commit(replicate.find_pulled(name), function, arguments)
$$;

CREATE FUNCTION replicate.send_drop(p replicate.pull_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.send_calls(p, jsonb_build_array(replicate.one_call(f)))
       FROM unnest('{drop_subscription, await_farewell}'::text[]) f;
EXCEPTION
    WHEN undefined_object THEN
        NULL;
    WHEN OTHERS THEN
        RAISE WARNING 'subscription "%" is left on the distributor', p.name USING DETAIL = SQLERRM,
            HINT = format('Run there: SELECT replicate.drop_subscription(%L);', p.name);
END
$$;

CREATE FUNCTION replicate.send_changes(p replicate.pull_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    functions CONSTANT text[] := ARRAY(SELECT call ->> 'function' FROM replicate.pull_requests
                                        WHERE subscription = p.id);
    -- An agent is not worth waiting for if it is about to be replaced, or waits for the requests that we take.
    has_agent CONSTANT boolean := replicate.link_is_up(p.id)
        OR (SELECT age(xmin) > 0 FROM replicate.pull_settings WHERE id = p.id) AND NOT EXISTS (
            SELECT FROM replicate.pull_requests WHERE subscription = p.id AND transaction <> pg_current_xact_id());
BEGIN
    PERFORM replicate.send_calls(p, replicate.take_pull_requests(p.id));
    IF has_agent THEN
        PERFORM replicate.hold_link(p.id, replicate.link_deadline());
        PERFORM replicate.release_link(p.id);
    ELSE
        PERFORM replicate.restart_pull_agent(p.id);
    END IF;
EXCEPTION WHEN connection_exception THEN
    IF NOT functions <@ '{pause_subscription, resume_subscription}' THEN
        RAISE;
    END IF;
    RAISE NOTICE 'the distributor cannot be reached, and will be told when it can' USING DETAIL = SQLERRM;

    -- However long that takes, the last pause and the last resume say it all.
    DELETE FROM replicate.pull_requests WHERE subscription = p.id AND id NOT IN (
        SELECT max(id) FROM replicate.pull_requests WHERE subscription = p.id GROUP BY call);
    PERFORM replicate.restart_pull_agent(p.id);
END
$$;

-- All that can fail here comes first.  The agent may have written since the transaction's snapshot.
CREATE FUNCTION replicate.complete_drop(p replicate.pull_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    is_registered CONSTANT boolean := p.identity = replicate.server_identity() AND NOT EXISTS (
        SELECT FROM replicate.pull_requests
         WHERE subscription = p.id AND call ->> 'function' = 'create_subscription');
BEGIN
    PERFORM replicate.hold_link(p.id, replicate.link_deadline())
      WHERE is_registered AND replicate.is_preloaded();
    PERFORM replicate.query_latest('DELETE FROM replicate.pull_requests WHERE subscription = $1::int RETURNING id',
                                   p.id::text);
    PERFORM replicate.query_latest('DELETE FROM replicate.pull_state WHERE id = $1::int RETURNING id',
                                   p.id::text);
    PERFORM replicate.send_drop(p) WHERE is_registered;
END
$$;

-- Runs just before the commit, which its error prevents.
CREATE FUNCTION replicate.send_pull_requests() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r record;
BEGIN
    FOR r IN SELECT subscription, (array_agg(settings) FILTER (WHERE settings IS NOT NULL))[1] AS dropped
               FROM replicate.pull_requests WHERE transaction = pg_current_xact_id() GROUP BY 1 ORDER BY min(id)
    LOOP
        IF r.dropped IS NULL THEN
            PERFORM replicate.send_changes(p) FROM replicate.pull_settings p WHERE id = r.subscription;
        ELSE
            PERFORM replicate.complete_drop(jsonb_populate_record(NULL::replicate.pull_settings, r.dropped));
        END IF;
    END LOOP;
END
$$;

-- Only superusers may create anything in our schema, so a lesser role is given its tables.
CREATE FUNCTION replicate.provide_subscriber_tables(role regrole) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    relid regclass;
BEGIN
    IF to_regclass('replicate.subscriber_positions') IS NULL THEN
        EXECUTE replicate.subscriber_tables_script();
        FOR relid IN SELECT oid FROM pg_class WHERE relnamespace = 'replicate'::regnamespace AND relkind = 'r'
                                                AND relname LIKE 'subscriber\_%'
        LOOP
            EXECUTE format('ALTER TABLE %s OWNER TO %s', relid, role);
        END LOOP;
    ELSIF NOT has_table_privilege(role, 'replicate.subscriber_positions', 'UPDATE') THEN
        PERFORM replicate.fail('insufficient_privilege',
                               format('role %s may not write the positions of this subscriber', role),
                               'Connect as the owner of table replicate.subscriber_positions.');
    END IF;
END
$$;

-- Checks that the agent can log in to this database, and work there.
CREATE FUNCTION replicate.prepare_local_role(p replicate.pull_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    facts jsonb;
BEGIN
    PERFORM replicate.redact(p.local_dsn);
    BEGIN
        facts := replicate.describe_subscriber(replicate.local_dsn_of(p));
    EXCEPTION WHEN connection_exception OR prohibited_sql_statement_attempted THEN
        PERFORM replicate.fail(SQLSTATE, 'the pull agent cannot log in to this database',
            'Pass what it takes in local_dsn, such as ''password=...''. Only a superuser can do without one.',
            SQLERRM);
    END;
    PERFORM replicate.fail('invalid_parameter_value', 'local_dsn does not lead to this database',
                           'Leave its host, port and dbname out.')
      WHERE facts -> 'is_self' <> 'true';
    PERFORM replicate.provide_subscriber_tables(role) FROM to_regrole(facts ->> 'role') role
      WHERE NOT replicate.is_superuser(role);
END
$$;

CREATE FUNCTION replicate.origin_at(dsn text) RETURNS text
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN replicate.ask_subscriber(dsn, NOT replicate.caller_is_superuser(),
                                    'SELECT replicate.origin()')::jsonb ->> 'origin';
EXCEPTION WHEN OTHERS THEN
    PERFORM replicate.fail(SQLSTATE, 'publisher_dsn does not lead to a publisher',
                           'Check it, or leave it out if only one publisher has a publication of that name.',
                           replace(SQLERRM, 'the subscriber', 'the publisher'));
END
$$;

CREATE FUNCTION replicate.create_pull_subscription(
    name text, publication text, dsn text, init text DEFAULT 'snapshot', verify boolean DEFAULT true,
    on_conflict text DEFAULT NULL, validate_every interval DEFAULT NULL, auto_resync boolean DEFAULT NULL,
    apply_delay interval DEFAULT NULL, parameters jsonb DEFAULT NULL, schedule interval DEFAULT NULL,
    lsn pg_lsn DEFAULT NULL, publisher_dsn text DEFAULT NULL, local_dsn text DEFAULT NULL,
    updates text DEFAULT NULL, priority numeric DEFAULT NULL, streams int DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
#variable_conflict use_variable
DECLARE
    p replicate.pull_settings;
BEGIN
    PERFORM replicate.require_name('subscription', name), replicate.require_name('publication', publication);
    PERFORM replicate.fail('null_value_not_allowed', 'the connection string is null',
                           'Write it as "host=... dbname=... user=...".')
      WHERE replicate.redact(dsn) IS NULL;
    PERFORM replicate.fail(code, problem, fix) FROM replicate.publisher_findings(0)
      WHERE item = 'shared_preload_libraries' AND NOT ok;
    PERFORM replicate.begin_administration();
    PERFORM replicate.fail('duplicate_object', format('subscription "%s" already exists', name),
                           'Choose another name, or drop it first.')
       FROM replicate.subscriptions WHERE subscription = name;

    INSERT INTO replicate.pull_settings (name, publication, dsn, local_dsn, owner, needs_password, identity)
    VALUES (name, publication, dsn, local_dsn, replicate.caller(), NOT replicate.caller_is_superuser(),
            replicate.server_identity())
    RETURNING * INTO p;
    INSERT INTO replicate.pull_state (id) VALUES (p.id);
    PERFORM replicate.prepare_local_role(p);
    PERFORM replicate.request_at_commit(p, 'create_subscription', jsonb_build_object(
        'init', init, 'verify', verify, 'lsn', lsn, 'on_conflict', on_conflict, 'validate_every', validate_every,
        'auto_resync', auto_resync, 'apply_delay', apply_delay, 'parameters', parameters, 'schedule', schedule,
        'updates', updates, 'priority', priority, 'streams', streams,
        'origin', replicate.origin_at(nullif(publisher_dsn, dsn))));
END
$$;
COMMENT ON FUNCTION replicate.create_pull_subscription IS
    'Starts to replicate a publication to this database, over a connection that it opens to the distributor.';

CREATE FUNCTION replicate.alter_pulled(name text, new_dsn text, new_local_dsn text, options jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p replicate.pull_settings := replicate.find_pulled(name);
BEGIN
    IF coalesce(new_dsn, new_local_dsn) IS NOT NULL THEN
        UPDATE replicate.pull_settings
           SET dsn = coalesce(new_dsn, dsn), local_dsn = coalesce(new_local_dsn, local_dsn),
               needs_password = needs_password OR NOT replicate.caller_is_superuser()
         WHERE id = p.id RETURNING * INTO p;
        PERFORM replicate.prepare_local_role(p) WHERE new_local_dsn IS NOT NULL;
        PERFORM replicate.restart_pull_agent(p.id);
    END IF;
    PERFORM replicate.request_at_commit(p, 'alter_subscription', options)
      WHERE new_local_dsn IS NULL OR new_dsn IS NOT NULL OR jsonb_strip_nulls(options) <> '{}';
END
$$;

-- For a subscription that is delivered from here.
CREATE FUNCTION replicate.refuse_dial_options(subscription int, new_dsn text, local_dsn text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('invalid_parameter_value',
               CASE WHEN pulled_by IS NULL THEN 'local_dsn applies only to a pull subscription'
                    ELSE format('the subscriber of subscription "%s" opens the connection', name) END,
               CASE WHEN pulled_by IS NULL THEN 'Leave it out.' ELSE 'Make this call on the subscriber.' END)
      FROM replicate.subscription_settings
     WHERE id = subscription AND (local_dsn IS NOT NULL OR new_dsn IS NOT NULL AND pulled_by IS NOT NULL)
$$;

CREATE FUNCTION replicate.resume_pulled(name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p CONSTANT replicate.pull_settings := replicate.find_pulled(name, accepts_copy => true);
BEGIN
    UPDATE replicate.pull_settings SET identity = replicate.server_identity()
     WHERE id = p.id AND identity <> replicate.server_identity();
    PERFORM replicate.forward_at_commit(name, 'resume_subscription');
END
$$;

-- A copy of the subscriber leaves the subscription to the original.
CREATE FUNCTION replicate.drop_pulled(name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p CONSTANT replicate.pull_settings := replicate.find_pulled(name, accepts_copy => true);
BEGIN
    DELETE FROM replicate.pull_settings WHERE id = p.id;
    PERFORM replicate.request_at_commit(p, 'drop_subscription');
END
$$;

CREATE FUNCTION replicate.guard_pulled_name() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.fail('duplicate_object', format('subscription "%s" already exists', NEW.name),
                           'Choose another name, or drop it first.')
      WHERE replicate.is_pulled(NEW.name);
    RETURN NEW;
END
$$;
CREATE TRIGGER guard_pulled_name BEFORE INSERT ON replicate.subscription_settings
    FOR EACH ROW EXECUTE FUNCTION replicate.guard_pulled_name();
