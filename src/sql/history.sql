-- What has happened to capture and to each subscription.

CREATE TABLE replicate.event_log (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at           timestamptz NOT NULL DEFAULT clock_timestamp(),
    subscription text,
    event        text NOT NULL,
    detail       text,
    error_code   text
);

CREATE FUNCTION replicate.log_event(
    subscription text, event text, detail text DEFAULT NULL, error_code text DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    kept_events CONSTANT int := 10000;
    longest_detail CONSTANT int := 2000;
    newest bigint;
BEGIN
    INSERT INTO replicate.event_log (subscription, event, detail, error_code)
    VALUES (subscription, event, left(detail, longest_detail), error_code) RETURNING id INTO newest;
    DELETE FROM replicate.event_log WHERE id = ANY (ARRAY(
        SELECT id FROM replicate.event_log WHERE id <= newest - kept_events FOR UPDATE SKIP LOCKED));
END
$$;

CREATE FUNCTION replicate.log_state_change() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.log_event(s.name, e.event, e.detail, e.code)
       FROM replicate.subscription_settings s, (VALUES
            (NEW.last_error IS NOT NULL AND (NEW.last_error, NEW.stopped) IS DISTINCT FROM (OLD.last_error, OLD.stopped),
             CASE WHEN NEW.stopped THEN 'stopped' ELSE 'retrying' END, NEW.last_error, NEW.error_code),
            (NEW.last_error IS NULL AND OLD.last_error IS NOT NULL AND NOT OLD.stopped, 'recovered', NULL, NULL),
            (NEW.ready_stamp IS NOT NULL AND OLD.ready_stamp IS NULL, 'initialized', NULL, NULL)
       ) e(has_happened, event, detail, code)
      WHERE s.id = NEW.id AND e.has_happened;
    RETURN NULL;
END
$$;
CREATE TRIGGER log AFTER UPDATE OF last_error, ready_stamp ON replicate.subscription_state
    FOR EACH ROW EXECUTE FUNCTION replicate.log_state_change();
ALTER TABLE replicate.subscription_state ENABLE ALWAYS TRIGGER log;

-- Errors can quote rows, but not those of connections, resources, definitions or lost history.
CREATE FUNCTION replicate.may_see_error(code text, reader name DEFAULT current_user) RETURNS boolean
LANGUAGE sql STABLE
RETURN left(code, 2) IN ('08', '25', '28', '2F', '42', '53', '55', '57', '72')
       OR has_table_privilege(reader, 'replicate.conflicts'::text, 'SELECT');

CREATE FUNCTION replicate.visible_error(message text, code text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN code IS NULL OR message IS NULL OR replicate.may_see_error(code) THEN message
            ELSE format('error %s, whose text is withheld because it may quote rows', code) END;

CREATE VIEW replicate.history AS
SELECT id, at, subscription, event, replicate.visible_error(detail, error_code) AS detail
  FROM replicate.event_log;
COMMENT ON VIEW replicate.history IS 'The last 10,000 events of capture and of the subscriptions.';
