-- Subscriptions.

CREATE FUNCTION replicate.find_subscription(name text) RETURNS replicate.subscription_settings
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription replicate.subscription_settings;
BEGIN
    SELECT * INTO subscription FROM replicate.subscription_settings s WHERE s.name = find_subscription.name;
    IF NOT FOUND THEN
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
    SELECT replicate.fail('object_not_in_prerequisite_state', problem, hint) FROM replicate.server_fault
$$;

-- Both would deliver every row.
CREATE FUNCTION replicate.require_distinct_targets(subscription int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('duplicate_object',
               format('subscription "%s" already sends table %s to that subscriber', other.name, mine.relid),
               'Publish each table only once to one database.')
      FROM replicate.subscription_settings s
      JOIN replicate.subscription_settings other ON other.address = s.address AND other.id <> s.id
      JOIN replicate.publication_tables mine ON mine.publication_id = s.publication_id
      JOIN replicate.publication_tables theirs ON theirs.publication_id = other.publication_id
                                              AND theirs.relid = mine.relid
     WHERE s.id = subscription
$$;

CREATE FUNCTION replicate.create_subscription(
    name text, publication text, dsn text, init text DEFAULT 'snapshot',
    on_conflict text DEFAULT 'repair')
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    source replicate.publication_settings;
    subscription int;
    reached text;
BEGIN
    PERFORM replicate.require_name('subscription', name);
    PERFORM replicate.require_choice('init', init, 'snapshot');
    PERFORM replicate.require_choice('on_conflict', on_conflict, 'repair', 'stop');
    PERFORM replicate.begin_administration();
    source := replicate.find_publication(publication);
    IF EXISTS (SELECT FROM replicate.subscription_settings s WHERE s.name = name) THEN
        PERFORM replicate.fail('duplicate_object', format('subscription "%s" already exists', name),
                               'Choose another name, or drop it first.');
    END IF;
    PERFORM replicate.require_publisher(new_agents => 1);
    PERFORM replicate.require_original();
    PERFORM replicate.require_readable(source);
    PERFORM replicate.require_subscriber(dsn);

    INSERT INTO replicate.subscription_settings (name, publication_id, dsn, needs_password, on_conflict)
    VALUES (name, source.id, dsn, NOT replicate.caller_is_superuser(), on_conflict)
    RETURNING id INTO subscription;
    INSERT INTO replicate.subscription_state (id) VALUES (subscription);
    reached := replicate.check_subscription(subscription);
    UPDATE replicate.subscription_settings SET address = reached WHERE id = subscription;
    PERFORM replicate.require_distinct_targets(subscription);
END
$$;
COMMENT ON FUNCTION replicate.create_subscription IS
    'Starts to replicate a publication to the database that the connection string names.';

CREATE FUNCTION replicate.alter_subscription(
    name text, on_conflict text DEFAULT NULL, dsn text DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    subscription int := replicate.claim_subscription(name);
BEGIN
    IF on_conflict IS NOT NULL THEN
        PERFORM replicate.require_choice('on_conflict', on_conflict, 'repair', 'stop');
        UPDATE replicate.subscription_settings SET on_conflict = on_conflict WHERE id = subscription;
    END IF;
    IF dsn IS NOT NULL THEN
        PERFORM replicate.require_readable(p)
           FROM replicate.publication_settings p JOIN replicate.subscription_settings s ON s.publication_id = p.id
          WHERE s.id = subscription;
        PERFORM replicate.require_subscriber(dsn);
        UPDATE replicate.subscription_settings
           SET dsn = dsn, needs_password = NOT replicate.caller_is_superuser(), address = NULL
         WHERE id = subscription;
    END IF;
END
$$;
COMMENT ON FUNCTION replicate.alter_subscription IS 'Changes the options that are given.';

CREATE FUNCTION replicate.pause_subscription(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription int := replicate.claim_subscription(name);
BEGIN
    UPDATE replicate.subscription_settings SET paused = true WHERE id = subscription;
END
$$;
COMMENT ON FUNCTION replicate.pause_subscription IS 'Holds delivery; the queue keeps the changes.';

CREATE FUNCTION replicate.resume_subscription(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription int := replicate.claim_subscription(name);
BEGIN
    PERFORM replicate.require_original();
    UPDATE replicate.subscription_settings SET paused = false WHERE id = subscription;
    PERFORM replicate.clear_error(subscription);
END
$$;
COMMENT ON FUNCTION replicate.resume_subscription IS 'Restarts a paused or stopped subscription.';

CREATE FUNCTION replicate.drop_subscription(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription int := replicate.claim_subscription(name);
BEGIN
    -- A copy of the publisher leaves the subscriber to the original.
    INSERT INTO replicate.dropped_subscriptions
    SELECT id, token, dsn, needs_password FROM replicate.subscription_settings, replicate.capture_settings
     WHERE id = subscription AND identity = replicate.server_identity();
    DELETE FROM replicate.subscription_state WHERE id = subscription;
    DELETE FROM replicate.subscription_settings WHERE id = subscription;
END
$$;
COMMENT ON FUNCTION replicate.drop_subscription IS
    'Ends a subscription. The subscriber keeps its tables and rows.';

-- For those who wait for an agent: raises what ends the wait, or says if it is initialized.
CREATE FUNCTION replicate.check_wait(subscription int, timed_out boolean) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.delivery_state;
BEGIN
    SELECT * INTO s FROM replicate.delivery_state WHERE id = subscription;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = 'the subscription has been dropped',
            HINT = 'The subscriptions are listed in replicate.subscriptions.';
    ELSIF s.state = 'stopped' THEN
        RAISE USING ERRCODE = coalesce(s.error_code, '55000'), HINT = s.hint,
            MESSAGE = format('subscription "%s" has stopped: %s', s.name, s.last_error);
    ELSIF timed_out THEN
        RAISE lock_not_available USING
            MESSAGE = format('timed out waiting for subscription "%s"', s.name),
            DETAIL = format('It is %s%s.%s', s.state, ' and waits for ' || s.waiting_for,
                            ' Its last error: ' || s.last_error),
            HINT = coalesce(s.hint, 'Look at replicate.status, or allow more time.');
    END IF;
    RETURN s.is_ready;
END
$$;

CREATE FUNCTION replicate.wait_for_sync(subscription text, timeout interval DEFAULT '1 min')
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (timeout >= interval '0') IS NOT TRUE THEN
        PERFORM replicate.fail('invalid_parameter_value', 'timeout must not be null or negative',
                               'Pass an interval such as ''30 s''.');
    END IF;
    PERFORM replicate.await_sync((replicate.find_subscription(subscription)).id, clock_timestamp() + timeout);
END
$$;
COMMENT ON FUNCTION replicate.wait_for_sync IS
    'Returns once the subscriber is initialized and shows all that committed before the call.';
