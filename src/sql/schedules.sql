-- Delivery on a schedule, or when it is asked for.  See worker/schedule.c.

CREATE FUNCTION replicate.run_now(subscription int) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_run_now';

CREATE FUNCTION replicate.await_run(subscription int, deadline timestamptz) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_await_run';

-- Where a run that begins now ends.  While a remote publisher is down, that is with what is queued.
CREATE FUNCTION replicate.remote_goal(source int) RETURNS pg_lsn
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE WHEN (SELECT state = 'retrying' FROM replicate.capture_health WHERE publisher = source)
                THEN replicate.queue_head(source)
                ELSE replicate.ask_publisher(source, 'SELECT replicate.mark_wal()')::pg_lsn END;
EXCEPTION WHEN connection_exception OR admin_shutdown OR crash_shutdown OR cannot_connect_now THEN
    RETURN replicate.queue_head(source);
END
$$;

-- Is anything up to an LSN still to be delivered?  A gap counts until a run has mended it.
CREATE FUNCTION replicate.has_pending(name text, goal pg_lsn) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (goal >= (SELECT lsn FROM replicate.pending_transactions(name) LIMIT 1)) IS TRUE;
EXCEPTION WHEN SQLSTATE '72001' THEN
    RETURN true;
END
$$;

-- Has the subscriber all up to an LSN, which is NULL until that is queued?  Raises what ends the wait.
CREATE FUNCTION replicate.has_run_past(subscription int, goal pg_lsn, timed_out boolean) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s CONSTANT replicate.delivery_state := (SELECT d FROM replicate.delivery_state d WHERE id = subscription);
BEGIN
    IF s.is_ready AND s.state NOT IN ('stopped', 'expired') AND goal IS NOT NULL THEN
        IF NOT replicate.has_pending(s.name, goal) THEN
            RETURN true;
        END IF;
    END IF;
    PERFORM replicate.check_wait(subscription, timed_out, false);
    RETURN false;
END
$$;

CREATE FUNCTION replicate.require_unwritten() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('active_sql_transaction',
                          'cannot wait for replication in a transaction that has written', 'Commit first.',
                          'The workers cannot see what it has done, and may be waiting for it.')
     WHERE pg_current_xact_id_if_assigned() IS NOT NULL
$$;

CREATE FUNCTION replicate.refuse_paused(name text) RETURNS void LANGUAGE sql
RETURN replicate.fail('object_not_in_prerequisite_state', format('subscription "%s" is paused', name),
                      format('Run: SELECT replicate.resume_subscription(%L);', name));

CREATE FUNCTION replicate.synchronize_queue(s replicate.subscription_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF s.schedule IS NULL AND (s.pulled_by IS NULL OR s.apply_delay IS NOT NULL) AND NOT replicate.is_site(s.id) THEN
        PERFORM replicate.fail('wrong_object_type', format('subscription "%s" is delivered continuously', s.name),
                               format('To wait for it, run: SELECT replicate.wait_for_sync(%L);', s.name));
    END IF;
    PERFORM replicate.require_unwritten();

    -- The agent would try again for as long as the subscriber is down.
    PERFORM replicate.ask_subscriber(s.dsn, s.needs_password, 'SELECT true');
    IF replicate.is_site(s.id) THEN
        PERFORM replicate.await_site(s.id, replicate.deadline('100 years'));
    ELSIF NOT replicate.run_now(s.id) THEN
        PERFORM replicate.query_latest('SELECT replicate.check_wait($1::int, false, false)', s.id::text);
        PERFORM replicate.refuse_paused(s.name);
    END IF;
END
$$;

CREATE FUNCTION replicate.synchronize(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.subscription_settings;
BEGIN
    IF replicate.is_pulled(name) THEN
        PERFORM replicate.forward(name, 'synchronize');
        RETURN;
    END IF;
    s := replicate.find_subscription(name);
    PERFORM replicate.refuse_paused(name) WHERE s.paused;
    PERFORM replicate.require_original();
    IF s.id IN (SELECT subscription FROM replicate.due_refreshes) THEN
        PERFORM replicate.synchronize_snapshot(s);
    ELSE
        PERFORM replicate.synchronize_queue(s);
    END IF;
END
$$;
COMMENT ON FUNCTION replicate.synchronize IS
    'Delivers all that has committed now, whatever the schedule says, or refreshes a snapshot''s subscriber.';
