-- Control of capture, and of which server is the publisher.

CREATE FUNCTION replicate.set_capture_paused(pause boolean) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    SELECT replicate.restart_capture(publisher) FROM replicate.capture_settings, replicate.capture_state
     WHERE paused <> pause;
    SELECT replicate.log_event(NULL, CASE WHEN pause THEN 'capture paused' ELSE 'capture resumed' END)
      FROM replicate.capture_settings WHERE paused <> pause;
    UPDATE replicate.capture_settings SET paused = pause;
END;

CREATE FUNCTION replicate.pause_capture() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'SELECT replicate.set_capture_paused(true)';
COMMENT ON FUNCTION replicate.pause_capture IS
    'Stops the log reader and releases its slot, which keeps WAL until capture is resumed.';

CREATE FUNCTION replicate.resume_capture() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'SELECT replicate.set_capture_paused(false)';
COMMENT ON FUNCTION replicate.resume_capture IS 'Starts the log reader where it stopped.';

CREATE FUNCTION replicate.adopt() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.begin_administration();
    -- pg_upgrade does not keep them hidden.
    SELECT replicate.hide_tables();
    SELECT replicate.wake_definitions();
    -- Two copies would count to the same number, and a restored one to a lower.
    UPDATE replicate.capture_settings
       SET identity = replicate.server_identity(),
           epoch = greatest(epoch + 1, extract(epoch FROM clock_timestamp()) * 1000000);
    SELECT replicate.log_event(NULL, 'adopted', replicate.server_identity());
    -- A subscriber learns the epoch from its agent, so that must not wait for a schedule.
    UPDATE replicate.subscription_state SET ran_at = NULL WHERE ran_at IS NOT NULL;
    SELECT replicate.restart_agent(id) FROM replicate.subscription_settings;
    SELECT replicate.restart_capture(id) FROM replicate.publisher_settings;
$$;
COMMENT ON FUNCTION replicate.adopt IS
    'Declares this server the publisher after a restore, move or failover, and fences off the last.';
