-- Snapshot publications, whose subscribers are refreshed as a whole.

CREATE FUNCTION replicate.refresh_now(subscription int) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_refresh_now';

CREATE FUNCTION replicate.synchronize_snapshot(s replicate.subscription_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        -- An old snapshot of the catalogs would take back what a later refresh has done to the schema.
        PERFORM replicate.fail('invalid_transaction_state', 'a refresh cannot run under a transaction''s snapshot',
                               'Call it after BEGIN ISOLATION LEVEL READ COMMITTED.');
    END IF;
    PERFORM replicate.require_subscribable(s.publication_id);
    PERFORM replicate.refresh_now(s.id);

    -- The schedule counts from now.
    PERFORM replicate.announce_ddl(to_agents => false);
END
$$;

-- Two refreshes of one subscriber take turns.
CREATE FUNCTION replicate.begin_refresh(subscription int) RETURNS void LANGUAGE sql
    RETURN replicate.lock_direction(subscription, backwards => true);

-- A refresh that began under other parameters, or before reinitialize(), leaves the next one due.
CREATE FUNCTION replicate.note_refresh(
    subscription int, incarnation uuid, parameters jsonb, stamp bigint, as_of timestamptz, rows bigint)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT FROM replicate.subscription_state WHERE id = subscription FOR NO KEY UPDATE;
    SELECT replicate.clear_error(subscription);
    UPDATE replicate.subscription_state st SET ready_stamp = stamp, refreshed_at = as_of, mend_cause = NULL
      FROM replicate.subscription_settings s
     WHERE st.id = subscription AND s.id = subscription AND s.incarnation = note_refresh.incarnation
       AND s.parameters IS NOT DISTINCT FROM note_refresh.parameters;
    SELECT replicate.log_event(name, 'refreshed', format('%s rows', rows))
      FROM replicate.subscription_settings WHERE id = subscription AND rows > 0;
$$;

/*
 * For wait_for_sync(): has the subscriber had every refresh that it can expect between two times?
 * Raises what ends the wait.
 */
CREATE FUNCTION replicate.is_refreshed(subscription int, since timestamptz, deadline timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM replicate.due_refreshes d JOIN replicate.delivery_state s ON s.id = d.subscription
                WHERE s.id = is_refreshed.subscription AND s.is_ready AND s.state <> 'stopped'
                  AND (s.refreshed_at >= since OR (d.due_at <= deadline) IS NOT TRUE)) THEN
        RETURN true;
    END IF;
    PERFORM replicate.check_wait(subscription, clock_timestamp() >= deadline, false);
    RETURN false;
END
$$;

CREATE FUNCTION replicate.await_refresh(subscription int, deadline timestamptz) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_await_refresh';
