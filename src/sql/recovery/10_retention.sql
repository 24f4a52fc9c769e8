-- How long the queue keeps changes, and the subscriptions that expire because it cannot.

-- The subscriptions for which the queue is kept, and from where.
CREATE VIEW replicate.queue_holders AS
SELECT st.id, p.publisher, least(coalesce(durable_lsn, '0/0'), loader_lsn) AS needs_from,
       greatest(since + coalesce(apply_delay, '0'), CASE WHEN since IS NOT NULL THEN advanced_at END)
           + max_retention AS expires_at
  FROM replicate.subscription_state st JOIN replicate.subscription_settings s USING (id)
  JOIN replicate.offered_publications p ON p.id = s.publication_id,
       replicate.worker_report(st.id, p.publisher) w,
       replicate.next_commit_time(coalesce(w.lsn, applied_lsn, durable_lsn, '0/0'), p.publisher) since
 WHERE p.kind <> 'snapshot' AND expired_at IS NULL;

-- The limit that each subscription is nearest to, its share of that, and how long a warning must stand.
CREATE VIEW replicate.expiry_risks AS
SELECT h.id, r.*
  FROM replicate.queue_holders h JOIN replicate.subscription_settings s USING (id)
  JOIN replicate.offered_publications p ON p.id = s.publication_id,
       LATERAL (SELECT 'max_retention',
                       1 - extract(epoch FROM expires_at - now()) / extract(epoch FROM max_retention), interval '0'
                UNION ALL
                -- One that keeps up needs a segment that has just been sealed for a moment longer.
                SELECT 'replicate.max_queue_size',
                       sum(replicate.segment_size(number)) / replicate.max_queue_size(), interval '5 s'
                  FROM replicate.queue_segments q
                 WHERE q.publisher = h.publisher AND state <> 'empty' AND (needed_until <= needs_from) IS NOT TRUE
                HAVING bool_or(needed_until IS NOT NULL)
                ORDER BY 2 DESC NULLS LAST LIMIT 1) r(expiry_limit, share, notice)
 WHERE h.id NOT IN (SELECT id FROM replicate.subscriptions_among_equals);

CREATE FUNCTION replicate.announce_expiry(subscription text, event text, detail text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.log_event(subscription, event, detail);
    RAISE WARNING 'subscription "%": %', subscription, detail
        USING HINT = 'See replicate.status for what it waits for.';
END
$$;

-- Warns at half a limit, and expires the subscriptions that have been warned and are past it.
CREATE FUNCTION replicate.expire_subscriptions() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s record;
BEGIN
    FOR s IN
        SELECT id, name, r.expiry_limit, (share >= 0.5) IS TRUE AS is_at_risk, warned_at IS NOT NULL AS is_warned,
               share >= 1 AND warned_at + notice < now() AS is_due
          FROM replicate.expiry_risks r JOIN replicate.subscription_state USING (id)
          JOIN replicate.subscription_settings USING (id)
    LOOP
        CONTINUE WHEN s.is_at_risk = s.is_warned AND s.is_due IS NOT TRUE;
        PERFORM FROM replicate.subscription_state WHERE id = s.id FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        UPDATE replicate.subscription_state
           SET expiry_limit = s.expiry_limit, expired_at = CASE WHEN s.is_due THEN now() END,
               warned_at = CASE WHEN s.is_at_risk AND s.is_due IS NOT TRUE THEN now() END
         WHERE id = s.id;
        PERFORM replicate.announce_expiry(name, CASE WHEN s.is_due THEN 'expired' ELSE 'expiring' END, notice)
           FROM replicate.expiry_notices WHERE id = s.id;
    END LOOP;
END
$$;

CREATE FUNCTION replicate.release_segments() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE replicate.queue_segments q SET released_at = CASE WHEN released_at IS NULL THEN now() END
     WHERE needed_until IS NOT NULL
       AND (released_at IS NOT NULL) <> (needed_until <= ALL (
               SELECT needs_from FROM replicate.queue_holders h WHERE h.publisher = q.publisher))
$$;

CREATE FUNCTION replicate.history_is_over_budget(source int) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(sum(replicate.segment_size(number)) FILTER (WHERE state = 'sealed'), 0)
           > replicate.history_size() OR bool_and(state <> 'empty')
      FROM replicate.queue_segments WHERE publisher = source
$$;

-- Frees the oldest segment, if every subscriber is past it and the history is over its budget.
-- Readers queue up behind the lock, hence the short timeout.
CREATE FUNCTION replicate.trim_queue() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '50ms' AS $$
DECLARE
    oldest replicate.queue_segments;
BEGIN
    PERFORM replicate.release_segments();
    SELECT * INTO oldest FROM replicate.queue_segments q
     WHERE released_at IS NOT NULL
       AND ((SELECT sum(replicate.segment_size(number)) FROM replicate.queue_segments
              WHERE publisher = q.publisher) > replicate.max_queue_size()
            OR replicate.history_is_over_budget(publisher)
               AND released_at <= now() - (SELECT coalesce(max(min_retention), '0')
                                             FROM replicate.offered_publications WHERE publisher = q.publisher))
     ORDER BY needed_until LIMIT 1;
    IF NOT FOUND THEN
        RETURN false;
    END IF;

    PERFORM replicate.empty_segment(oldest.number);
    UPDATE replicate.capture_state
       SET trimmed_until = greatest(trimmed_until, oldest.released_at),
           last_gap = CASE WHEN gap_lsn >= oldest.needed_until THEN last_gap END
     WHERE publisher = oldest.publisher;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END
$$;

-- How soon the manager must look at the queue again, unless it is woken.
CREATE FUNCTION replicate.retention_interval() RETURNS interval
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN replicate.max_queue_size() IS NOT NULL
                     OR EXISTS (SELECT FROM replicate.subscription_state WHERE warned_at IS NOT NULL)
                     OR EXISTS (SELECT FROM replicate.unsettled_tables)
                     OR EXISTS (SELECT FROM replicate.queue_segments
                                 WHERE state = 'sealed' AND released_at IS NULL)
                     OR EXISTS (SELECT FROM replicate.offered_publications GROUP BY publisher
                                HAVING max(min_retention) = '0' AND replicate.history_is_over_budget(publisher))
                THEN interval '0' ELSE min(least(max_retention, nullif(min_retention, '0'))) / 10 END
      FROM replicate.offered_publications
$$;

CREATE VIEW replicate.retention AS
SELECT s.name AS subscription, p.min_retention, p.max_retention, b.oldest_backup,
       date_trunc('second', now() - b.oldest_backup) AS oldest_backup_age,
       CASE WHEN s.id NOT IN (SELECT id FROM replicate.subscriptions_among_equals) THEN h.expires_at END AS expires_at,
       st.expired_at
  FROM replicate.subscription_settings s JOIN replicate.subscription_state st USING (id)
  JOIN replicate.offered_publications p ON p.id = s.publication_id
  LEFT JOIN replicate.queue_holders h ON h.id = s.id,
       LATERAL (SELECT CASE WHEN st.durable_lsn IS NOT NULL AND st.expired_at IS NULL
                            THEN greatest(st.started_at, trimmed_until) END
                  FROM replicate.capture_state c WHERE c.publisher = p.publisher) b(oldest_backup)
 WHERE p.kind <> 'snapshot';
COMMENT ON VIEW replicate.retention IS
    'How old a backup of each subscriber can still catch up from the queue, and when it would expire.';
