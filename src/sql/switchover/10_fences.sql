-- Fences, which keep applications from writing to a publication's tables.  See capture/fence.c.

/*
 * awaiting      this subscriber is ready to take over
 * draining      this publisher delivers what it has left; the subscriber has not been asked yet
 * handing over  it delivers no more, and only the subscriber knows if that has taken over
 * replaced      another server is the publisher
 */
CREATE TABLE replicate.fences (
    publication    text PRIMARY KEY,
    state          text NOT NULL CHECK (state IN ('awaiting', 'draining', 'handing over', 'replaced')),
    publication_id int REFERENCES replicate.publication_settings ON DELETE CASCADE,
    -- In place of a publication that is dormant
    tables         regclass[],
    -- Of the attempt that may make this subscriber the publisher
    attempt        uuid,
    -- On a publisher: the subscription that is being reversed, and those that were paused for that
    subscription   text,
    paused         int[]
);

ANALYZE replicate.fences;

CREATE FUNCTION replicate.announce_fence() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_announce_fence';

CREATE TRIGGER announce AFTER INSERT OR UPDATE OR DELETE ON replicate.fences
    FOR EACH ROW EXECUTE FUNCTION replicate.announce_fence();
ALTER TABLE replicate.fences ENABLE ALWAYS TRIGGER announce;

CREATE FUNCTION replicate.switchover_hint(subscription text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN format('If it was interrupted, call replicate.switchover() again, or undo it: '
              'SELECT replicate.cancel_switchover(%L);', subscription);

-- The tables of the subscriptions that deliver to one of these.  A new publisher may have added some.
CREATE FUNCTION replicate.delivered_with(tables regclass[]) RETURNS regclass[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class c JOIN pg_roles r ON r.oid = relowner
                    WHERE c.oid = to_regclass('replicate.subscriber_tables') AND rolsuper) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT to_regclass(target) FROM replicate.subscriber_tables WHERE token IN (
        SELECT token FROM replicate.subscriber_tables WHERE to_regclass(target) IN (SELECT unnest(tables))));
END
$$;

-- Rows reach a partition through its parents too.  A fence without tables has a row for its DDL.
CREATE FUNCTION replicate.fenced_tables() RETURNS TABLE (publication int, relid oid, detail text, hint text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT f.publication_id, t.relid,
           format(CASE WHEN state = 'replaced' THEN 'This server is no longer the publisher of "%s".'
                       ELSE 'A switchover of publication "%s" is under way.' END, f.publication),
           coalesce(replicate.switchover_hint(subscription), 'Write to the publisher.')
      FROM replicate.fences f
     CROSS JOIN LATERAL (SELECT f.tables || ARRAY(SELECT relid FROM replicate.publication_tables
                                                   WHERE publication_id = f.publication_id)) m(members)
      LEFT JOIN LATERAL (
               SELECT DISTINCT r::oid FROM unnest(members || replicate.delivered_with(members)) leaf,
                      LATERAL (SELECT leaf UNION ALL SELECT pg_partition_ancestors(leaf)) a(r)) t(relid) ON true
$$;

-- A step of a wait that polls.
CREATE FUNCTION replicate.pause_until(deadline timestamptz, what text, hint text DEFAULT 'Allow more time.')
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('lock_not_available', 'timed out waiting for ' || what, hint)
     WHERE clock_timestamp() > deadline;
    SELECT pg_sleep(0.002);
$$;

-- The transactions that may write a publication's tables or hold the DDL gate.  VACUUM is not one.
CREATE FUNCTION replicate.writers_of(publication int) RETURNS TABLE (transaction text, pid int)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT DISTINCT virtualtransaction, pid FROM pg_locks
     WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
       AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock') AND pid IS DISTINCT FROM pg_backend_pid()
       AND (classid = 'replicate.publication_settings'::regclass OR relation IN (
                SELECT r::oid FROM replicate.publication_tables,
                       LATERAL (SELECT relid UNION ALL SELECT pg_partition_ancestors(relid)) a(r)
                 WHERE publication_id = publication))
$$;

-- Waits for those that there are now.  One that is prepared meanwhile has another name, and no process.
CREATE FUNCTION replicate.await_writers(publication int, deadline timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    awaited CONSTANT text[] := ARRAY(SELECT transaction FROM replicate.writers_of(publication));
    writer record;
BEGIN
    WHILE awaited <> '{}' LOOP
        SELECT * INTO writer FROM replicate.writers_of(publication)
         WHERE transaction = ANY (awaited) OR pid IS NULL LIMIT 1;
        EXIT WHEN NOT FOUND;
        PERFORM replicate.pause_until(deadline, 'a transaction that writes the published tables', coalesce(
            'End the transaction of process ' || writer.pid || ', or allow more time.',
            'Finish the transactions in pg_prepared_xacts.'));
    END LOOP;
END
$$;

CREATE FUNCTION replicate.require_no_switchover(publication int DEFAULT NULL) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('object_in_use', format('a switchover of subscription "%s" is under way', subscription),
                          replicate.switchover_hint(subscription))
      FROM replicate.fences
     WHERE subscription IS NOT NULL AND (publication_id = require_no_switchover.publication) IS NOT FALSE
$$;

-- An agent that ran after the handover would send the new publisher its own changes.
CREATE FUNCTION replicate.guard_subscriptions() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.require_no_switchover(coalesce(NEW.publication_id, OLD.publication_id))
      WHERE TG_OP <> 'UPDATE' OR OLD.paused AND NOT NEW.paused;
    RETURN NULL;
END
$$;

CREATE TRIGGER guard AFTER INSERT OR UPDATE OF paused OR DELETE ON replicate.subscription_settings
    FOR EACH ROW EXECUTE FUNCTION replicate.guard_subscriptions();
ALTER TABLE replicate.subscription_settings ENABLE ALWAYS TRIGGER guard;

CREATE VIEW replicate.switchovers AS SELECT publication, state, subscription FROM replicate.fences;

COMMENT ON VIEW replicate.switchovers IS
    'The publications whose tables take no writes here, because another server is or will be the publisher.';
