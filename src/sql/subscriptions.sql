-- Subscriptions.

CREATE FUNCTION replicate.find_subscription(name text) RETURNS replicate.subscription_settings
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription replicate.subscription_settings;
BEGIN
    SELECT * INTO subscription FROM replicate.subscription_settings s WHERE s.name = find_subscription.name;
    IF NOT FOUND THEN
        PERFORM replicate.refuse_dormant('subscription', name);
        PERFORM replicate.fail('undefined_object', format('subscription "%s" does not exist', name),
                               'The subscriptions are listed in replicate.subscriptions.');
    END IF;
    RETURN subscription;
END
$$;

-- Returns the id of a subscription that is about to be changed; its agent restarts at commit.
CREATE FUNCTION replicate.claim_subscription(name text) RETURNS int
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription int;
BEGIN
    PERFORM replicate.begin_administration();
    subscription := (replicate.find_subscription(name)).id;
    PERFORM replicate.restart_agent(subscription);
    RETURN subscription;
END
$$;

CREATE FUNCTION replicate.require_original() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('object_not_in_prerequisite_state', problem, concat_ws(' Run: ', advice, command))
      FROM replicate.server_fault
$$;

-- Both would deliver to one table.
CREATE FUNCTION replicate.require_distinct_targets(subscription int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('duplicate_object',
               format('subscription "%s" already sends table %s to that subscriber', other.name, mine.target),
               'Publish each table only once to one database, or give it another target.')
      FROM replicate.subscription_settings s
      JOIN replicate.subscription_settings other ON other.address = s.address AND other.id <> s.id
      CROSS JOIN replicate.offered_articles(s.publication_id) mine
      JOIN replicate.offered_articles(other.publication_id) theirs ON theirs.target = mine.target
     WHERE s.id = subscription
$$;

CREATE FUNCTION replicate.require_fitting_options(subscription int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('feature_not_supported',
               format('subscription "%s" cannot have both %s and a join filter', name, what),
               format('Set %s, or filter the child tables by their own columns.', remedy))
      FROM replicate.subscription_settings,
           LATERAL (VALUES (apply_delay IS NOT NULL, 'an apply_delay', 'apply_delay to 0'),
                           (streams > 1, 'several streams', 'streams to 1')) v(applies, what, remedy)
     WHERE id = subscription AND applies
       AND publication_id IN (SELECT p.id FROM replicate.offered_publications p WHERE has_joins);
    SELECT replicate.fail('feature_not_supported',
               format('subscription "%s" cannot have both an apply_delay and a schedule', name), 'Set one to 0.')
      FROM replicate.subscription_settings
     WHERE id = subscription AND apply_delay IS NOT NULL AND id IN (SELECT d.subscription FROM replicate.due_runs d);
    SELECT replicate.fail('feature_not_supported', format('%s does not apply to a %s publication', option, p.kind),
                          'Leave it out, or publish with kind => ''transactional''.')
      FROM replicate.subscription_settings s JOIN replicate.offered_publications p ON p.id = s.publication_id,
           LATERAL (VALUES ('apply_delay', apply_delay IS NOT NULL), ('validate_every', validate_every IS NOT NULL),
                           ('auto_resync', auto_resync), ('on_conflict', on_conflict <> 'repair'),
                           ('streams', streams > 1)) v(option, is_set)
     WHERE s.id = subscription AND is_set AND p.kind = 'snapshot';
$$;

-- Raises an error unless the subscription's options fit its publication.
CREATE FUNCTION replicate.require_suitable(subscription int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_fitting_options(subscription);
    SELECT replicate.require_parameters(subscription);
    SELECT replicate.require_writable_options(publication_id) FROM replicate.subscription_settings
     WHERE id = subscription;
$$;

-- NULL leaves an option as it is.
CREATE FUNCTION replicate.set_options(
    subscription int, on_conflict text, validate_every interval, auto_resync boolean,
    apply_delay interval, parameters jsonb, schedule interval, streams int)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    PERFORM replicate.require_choice('on_conflict', on_conflict, 'repair', 'stop') WHERE on_conflict IS NOT NULL;
    PERFORM replicate.fail('invalid_parameter_value', format('%s must be between 0 and 100 years', option),
                           'Pass an interval such as ''1 hour'', or ''0'' to turn it off.')
       FROM (VALUES ('validate_every', validate_every), ('apply_delay', apply_delay), ('schedule', schedule)
            ) v(option, value)
      WHERE value NOT BETWEEN interval '0' AND interval '100 years';
    PERFORM replicate.fail('invalid_parameter_value', 'parameters must be a JSON object',
                           'Write them as in ''{"region": "north"}''.')
      WHERE jsonb_typeof(parameters) <> 'object';
    PERFORM replicate.fail('invalid_parameter_value', 'streams must be between 1 and 16',
                           'Pass at most as many as the subscriber has cores to spare.')
      WHERE streams NOT BETWEEN 1 AND 16;
    PERFORM replicate.require_publisher(more => 1) WHERE validate_every > interval '0';
    UPDATE replicate.subscription_settings s
       SET on_conflict = coalesce(on_conflict, s.on_conflict),
           validate_every = nullif(coalesce(validate_every, s.validate_every), interval '0'),
           apply_delay = nullif(coalesce(apply_delay, s.apply_delay), interval '0'),
           auto_resync = coalesce(auto_resync, s.auto_resync),
           streams = coalesce(streams, s.streams),
           schedule = nullif(coalesce(schedule, s.schedule), interval '0'),
           parameters = coalesce(parameters, s.parameters)
     WHERE s.id = subscription;
    PERFORM replicate.require_suitable(subscription);

    -- Until the tables that they filter have been mended
    UPDATE replicate.subscription_state SET ready_stamp = NULL WHERE id = subscription AND parameters IS NOT NULL;
END
$$;

-- Trusting a subscriber needs a moment from which all changes are captured, and it must be now.
CREATE FUNCTION replicate.trusted_cut(source int, OUT head pg_lsn, OUT lsn pg_lsn, OUT snapshot text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_current_xact_id_if_assigned() IS NULL OR NOT EXISTS (
           SELECT FROM replicate.publication_tables WHERE publication_id = source AND age(xmin) <= 0) THEN
        SELECT c.* INTO head, lsn, snapshot FROM replicate.take_trusted_cut(
            ARRAY(SELECT relid FROM replicate.offered_tables WHERE publication_id = source),
            (SELECT NOT paused FROM replicate.capture_settings), replicate.publisher_of(source)) c;
    END IF;
    IF head IS NULL THEN
        RAISE NOTICE 'the tables are being written or not yet captured, so the subscriber will be verified after all'
            USING HINT = 'To avoid that, commit the publication first, and subscribe while nobody writes.';
    END IF;
END
$$;

CREATE FUNCTION replicate.create_subscription(
    name text, publication text, dsn text, init text DEFAULT 'snapshot', verify boolean DEFAULT true,
    on_conflict text DEFAULT NULL, validate_every interval DEFAULT NULL, auto_resync boolean DEFAULT NULL,
    apply_delay interval DEFAULT NULL, parameters jsonb DEFAULT NULL,
    schedule interval DEFAULT NULL, lsn pg_lsn DEFAULT NULL, publisher text DEFAULT NULL,
    updates text DEFAULT NULL, priority numeric DEFAULT NULL, publisher_dsn text DEFAULT NULL,
    streams int DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    source replicate.offered_publications;
    subscription int;
    head pg_lsn;
    cut_lsn pg_lsn;
    snapshot pg_snapshot;
    reached text;
BEGIN
    PERFORM replicate.require_name('subscription', name);
    PERFORM replicate.require_choice('init', init, 'snapshot', 'nosync', 'backup');
    PERFORM replicate.fail('invalid_parameter_value', 'lsn applies only to init => ''backup''', 'Leave it out.')
      WHERE lsn IS NOT NULL AND init <> 'backup';
    source := replicate.find_offer(publication, publisher);
    PERFORM replicate.refresh_offers(source.publisher) WHERE source.publisher <> 0;
    PERFORM replicate.fail('feature_not_supported',
                           'a snapshot publication has no queue for a backup to catch up from',
                           'Use init => ''nosync''.')
      WHERE init = 'backup' AND source.kind = 'snapshot';
    IF NOT verify AND source.kind = 'snapshot' THEN
        PERFORM replicate.fail('invalid_parameter_value', 'a snapshot publication compares its subscribers at every refresh',
                               'Leave verify out.');
    ELSIF NOT verify AND init = 'nosync' THEN
        SELECT * INTO head, cut_lsn, snapshot FROM replicate.trusted_cut(source.id);
    ELSIF verify IS NOT TRUE THEN
        PERFORM replicate.fail('invalid_parameter_value', 'verify can be false only with init => ''nosync''',
                               'Leave it out.');
    END IF;
    PERFORM replicate.begin_administration();
    source := replicate.find_offer(publication, publisher);
    IF EXISTS (SELECT FROM replicate.subscription_settings s WHERE s.name = name) THEN
        PERFORM replicate.fail('duplicate_object', format('subscription "%s" already exists', name),
                               'Choose another name, or drop it first.');
    END IF;
    PERFORM replicate.require_publisher(more => 1);
    PERFORM replicate.require_original();
    PERFORM replicate.require_subscribable(source.id);

    INSERT INTO replicate.subscription_settings (name, publication_id, dsn, needs_password, init,
                last_initial_article, trusted_head, trusted_lsn, trusted_snapshot)
    VALUES (name, source.id, coalesce(dsn, ''), NOT replicate.caller_is_superuser(),
            CASE WHEN head IS NULL THEN init ELSE 'trust' END,
            replicate.last_article(source.id), head, cut_lsn, snapshot)
    RETURNING id INTO subscription;
    INSERT INTO replicate.subscription_state (id) VALUES (subscription);
    PERFORM replicate.set_options(subscription, on_conflict, validate_every, auto_resync, apply_delay,
                                  parameters, schedule, streams);
    PERFORM replicate.require_subscriber(dsn);
    PERFORM replicate.require_no_loop(subscription);
    -- A backup's tables are as they were, and the DDL since is yet to be delivered.
    reached := replicate.check_subscription(
        subscription, CASE WHEN init = 'backup' THEN replicate.last_article(source.id) ELSE 0 END);
    -- This reads schema replicate there, whose owner has only now been checked.
    PERFORM replicate.locate_backup(subscription, lsn) WHERE init = 'backup';
    UPDATE replicate.subscription_settings SET address = reached WHERE id = subscription;
    PERFORM replicate.require_distinct_targets(subscription);
    PERFORM replicate.require_same_bounds(subscription);
    PERFORM replicate.set_updates(subscription, updates, priority, publisher_dsn, true, schedule);
    PERFORM replicate.log_event(name, 'created');
END
$$;
COMMENT ON FUNCTION replicate.create_subscription IS
    'Starts to replicate a publication to the database that the connection string names.';

CREATE FUNCTION replicate.alter_subscription(
    name text, on_conflict text DEFAULT NULL, dsn text DEFAULT NULL, validate_every interval DEFAULT NULL,
    auto_resync boolean DEFAULT NULL,
    apply_delay interval DEFAULT NULL, parameters jsonb DEFAULT NULL,
    schedule interval DEFAULT NULL, local_dsn text DEFAULT NULL,
    updates text DEFAULT NULL, priority numeric DEFAULT NULL, publisher_dsn text DEFAULT NULL,
    streams int DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
#variable_conflict use_variable
DECLARE
    subscription int;
BEGIN
    IF replicate.is_pulled(name) THEN
        PERFORM replicate.refuse_option('a pull subscriber sends its changes by its dsn', 'Leave publisher_dsn out.')
          WHERE publisher_dsn IS NOT NULL;
        PERFORM replicate.alter_pulled(name, dsn, local_dsn, jsonb_build_object(
            'on_conflict', on_conflict, 'validate_every', validate_every, 'auto_resync', auto_resync,
            'apply_delay', apply_delay, 'parameters', parameters, 'schedule', schedule,
            'updates', updates, 'priority', priority, 'streams', streams));
        RETURN;
    END IF;
    subscription := replicate.claim_subscription(name);
    PERFORM replicate.refuse_dial_options(subscription, dsn, local_dsn);
    PERFORM replicate.require_subscribable(publication_id) FROM replicate.subscription_settings
      WHERE id = subscription AND num_nonnulls(dsn, parameters) > 0;
    PERFORM replicate.set_options(subscription, on_conflict, validate_every, auto_resync, apply_delay,
                                  parameters, schedule, streams);
    IF dsn IS NOT NULL THEN
        PERFORM replicate.require_subscriber(dsn);
        UPDATE replicate.subscription_settings
           SET dsn = dsn, needs_password = NOT replicate.caller_is_superuser(), address = NULL
         WHERE id = subscription;
        PERFORM replicate.require_no_loop(subscription);
        -- No agent is there to notice that the subscriber is another.
        UPDATE replicate.subscription_state SET ready_stamp = NULL
         WHERE id = subscription AND id IN (SELECT d.subscription FROM replicate.due_deliveries d);
    END IF;
    PERFORM replicate.set_updates(subscription, updates, priority, publisher_dsn, false, schedule);
END
$$;
COMMENT ON FUNCTION replicate.alter_subscription IS 'Changes the options that are given.';

CREATE FUNCTION replicate.pause_subscription(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription int;
BEGIN
    IF replicate.is_pulled(name) THEN
        PERFORM replicate.forward_at_commit(name, 'pause_subscription');
        RETURN;
    END IF;
    subscription := replicate.claim_subscription(name);
    UPDATE replicate.subscription_settings SET paused = true WHERE id = subscription;
    PERFORM replicate.log_event(name, 'paused');
END
$$;
COMMENT ON FUNCTION replicate.pause_subscription IS 'Holds delivery; the queue keeps the changes.';

CREATE FUNCTION replicate.resume_subscription(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription int;
BEGIN
    IF replicate.is_pulled(name) THEN
        PERFORM replicate.resume_pulled(name);
        RETURN;
    END IF;
    subscription := replicate.claim_subscription(name);
    PERFORM replicate.require_original();
    UPDATE replicate.subscription_settings SET paused = false WHERE id = subscription;
    PERFORM replicate.clear_error(subscription);
    PERFORM replicate.log_event(name, 'resumed');
    UPDATE replicate.requested_checks SET not_before = now(), problem = NULL, hint = NULL
     WHERE subscription_id = subscription AND problem IS NOT NULL;
END
$$;
COMMENT ON FUNCTION replicate.resume_subscription IS 'Restarts a paused or stopped subscription.';

CREATE FUNCTION replicate.drop_subscription(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription int;
BEGIN
    IF replicate.is_pulled(name) THEN
        PERFORM replicate.drop_pulled(name);
        RETURN;
    END IF;
    subscription := replicate.claim_subscription(name);
    -- A copy of the publisher leaves the subscriber to the original.
    INSERT INTO replicate.dropped_subscriptions
    SELECT id, s.name, token, loader_token, dsn, needs_password
      FROM replicate.subscription_settings s, replicate.capture_settings
     WHERE id = subscription AND identity = replicate.server_identity();
    PERFORM replicate.log_event(name, 'dropped');
    PERFORM replicate.forget_findings(subscription);
    DELETE FROM replicate.mend_log WHERE subscription_id = subscription;
    DELETE FROM replicate.skip_log WHERE subscription_id = subscription;
    DELETE FROM replicate.subscription_state WHERE id = subscription;
    DELETE FROM replicate.subscription_settings WHERE id = subscription;
END
$$;
COMMENT ON FUNCTION replicate.drop_subscription IS
    'Ends a subscription. The subscriber keeps its tables and rows.';

-- An error may quote a row of any of the subscription's tables.
CREATE FUNCTION replicate.as_told_to_caller(INOUT s replicate.delivery_state)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT replicate.may_see_error(s.error_code, pg_get_userbyid(replicate.caller()))
       AND (s.publisher <> 0 OR EXISTS (SELECT FROM replicate.closed_tables(ARRAY(
           SELECT relid::oid FROM replicate.publication_tables WHERE publication_id = s.publication_id), 'SELECT')))
    THEN
        s.last_error := replicate.withheld_error(s.error_code) ->> 'message';
        s.advice := 'A role that can read replicate.conflicts sees it in replicate.status.';
    END IF;
END
$$;

-- For those who wait for an agent: raises what ends the wait, or returns 'ready' if it is
-- initialized, 'waiting' if not, or 'halted' if it is paused, stopped or long delayed and the caller
-- accepts that.
CREATE FUNCTION replicate.check_wait(subscription int, timed_out boolean, accepts_halt boolean) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.delivery_state;
BEGIN
    SELECT * INTO s FROM replicate.delivery_state WHERE id = subscription;
    IF s.error_code IS NOT NULL THEN
        s := replicate.as_told_to_caller(s);
    END IF;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = 'the subscription has been dropped',
            HINT = 'The subscriptions are listed in replicate.subscriptions.';
    ELSIF accepts_halt AND (s.capture_state = 'paused' OR s.is_paused AND NOT s.is_ready) THEN
        RAISE object_not_in_prerequisite_state USING HINT = 'Run: ' || s.command,
            MESSAGE = CASE WHEN s.is_paused THEN format('subscription "%s" is paused', s.name)
                           ELSE 'capture is paused' END;
    ELSIF accepts_halt AND (s.is_paused OR s.state = 'stopped' OR s.apply_delay > interval '1 min')
          -- What a rewound publisher has lost may have come with a first copy.
          AND (s.is_ready OR s.error_code = '72002') AND NOT EXISTS (SELECT FROM replicate.server_fault) THEN
        RETURN 'halted';
    ELSIF s.state = 'stopped' THEN
        RAISE USING ERRCODE = coalesce(s.error_code, '55000'), HINT = concat_ws(' Run: ', s.advice, s.command),
            MESSAGE = format('subscription "%s" has stopped: %s', s.name, s.last_error);
    ELSIF timed_out THEN
        RAISE lock_not_available USING
            MESSAGE = format('timed out waiting for subscription "%s"', s.name),
            DETAIL = format('It is %s%s.%s', s.state, ' and waits for ' || s.waiting_for,
                            ' Its last error: ' || s.last_error),
            HINT = coalesce(s.command, s.advice, 'Look at replicate.status, or allow more time.');
    END IF;
    PERFORM replicate.require_connected(dsn) FROM replicate.subscription_settings
      WHERE id = subscription AND accepts_halt;
    RETURN CASE WHEN s.is_ready THEN 'ready' ELSE 'waiting' END;
END
$$;

CREATE FUNCTION replicate.wait_for_sync(subscription text, timeout interval DEFAULT '1 min')
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.subscription_settings;
    deadline timestamptz := replicate.deadline(timeout);
BEGIN
    IF replicate.is_pulled(subscription) THEN
        PERFORM replicate.await_pulled(subscription, deadline);
        RETURN;
    END IF;
    s := replicate.find_subscription(subscription);
    IF replicate.is_site(s.id) THEN
        PERFORM replicate.await_site(s.id, deadline);
    ELSIF EXISTS (SELECT FROM replicate.due_refreshes d WHERE d.subscription = s.id) THEN
        PERFORM replicate.await_refresh(s.id, deadline);
    ELSE
        PERFORM replicate.await_publisher(s, deadline) WHERE replicate.publisher_of(s.publication_id) <> 0;
        PERFORM replicate.await_run(s.id, deadline) WHERE s.schedule IS NOT NULL;
        PERFORM replicate.await_sync(s.id, deadline) WHERE s.schedule IS NULL;
    END IF;
END
$$;
COMMENT ON FUNCTION replicate.wait_for_sync IS
    'Returns once the subscriber is initialized and shows all that committed before the call.';
