/*
 * Telling a subscriber that has gone back in time from a publisher that has.
 *
 * A restored server writes other transactions at the same LSNs, and only recovery from an archive
 * changes its timeline.  But no restore gets by without a start of the server.  So each run of it is
 * recorded with the LSN at which it began, and subscribers keep the last few.  Two such lineages
 * share their WAL up to the first run that only one of them has.
 */

CREATE FUNCTION replicate.checkpoint_at_start() RETURNS pg_lsn
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'replicate_checkpoint_at_start';

CREATE FUNCTION replicate.started_from_backup() RETURNS boolean
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'replicate_started_from_backup';

-- How far capture had got is a bound on where a backup ends.
CREATE FUNCTION replicate.captured_lsn() RETURNS pg_lsn
LANGUAGE sql
RETURN (SELECT greatest(watermark, replicate.queue_head()) FROM replicate.capture_state WHERE publisher = 0);

/*
 * Unless this run began from a backup, one without the library may have come between it and the last
 * that is recorded.  While the slot is there, the queue tells such a run's transactions from others.
 */
CREATE VIEW replicate.this_run AS
SELECT pg_postmaster_start_time() AS started_at,
       CASE WHEN replicate.slot_name() IN (SELECT slot_name FROM pg_replication_slots) THEN latest_lsn
            ELSE earliest_lsn END AS start_lsn,
       earliest_lsn, latest_lsn,
       ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint AS timeline
  FROM coalesce(pg_last_wal_replay_lsn(), replicate.checkpoint_at_start()) latest_lsn,
       least(latest_lsn,
             CASE WHEN NOT replicate.started_from_backup() THEN replicate.captured_lsn() END) earliest_lsn
 WHERE replicate.is_preloaded();

-- This comes before the run's first worker.
CREATE FUNCTION replicate.note_run() RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO replicate.server_runs (started_at, start_lsn, earliest_lsn, latest_lsn, timeline)
    SELECT * FROM replicate.this_run
     WHERE NOT EXISTS (SELECT FROM replicate.server_runs WHERE started_at = pg_postmaster_start_time());
END;

-- Of a remote publisher, those that its queue is known to fit.
CREATE FUNCTION replicate.runs_of(publisher int) RETURNS SETOF replicate.server_runs
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM replicate.server_runs WHERE publisher = 0
    UNION ALL
    SELECT r.* FROM replicate.publisher_state s, jsonb_populate_recordset(NULL::replicate.server_runs, s.lineage) r
     WHERE s.id = publisher;
END;

CREATE FUNCTION replicate.lineage(publisher int DEFAULT 0) RETURNS jsonb
LANGUAGE sql STABLE SET timezone = 'UTC'
RETURN (SELECT coalesce(jsonb_agg(r ORDER BY id), '[]')
          FROM (SELECT * FROM replicate.runs_of(publisher) ORDER BY id DESC LIMIT 10) r);

-- The last run that we share with a lineage, and the next on either side.  No row if none is shared.
CREATE FUNCTION replicate.find_fork(
    lineage jsonb, publisher int DEFAULT 0, OUT shared replicate.server_runs, OUT ours replicate.server_runs,
    OUT theirs replicate.server_runs)
RETURNS SETOF record
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT r, (SELECT n FROM replicate.runs_of(publisher) n WHERE n.id > r.id ORDER BY n.id LIMIT 1),
           (SELECT jsonb_populate_record(NULL::replicate.server_runs, lineage -> ordinal::int))
      FROM jsonb_array_elements(lineage) WITH ORDINALITY t(run, ordinal)
      JOIN replicate.runs_of(publisher) r ON r.started_at = (run ->> 'started_at')::timestamptz
     ORDER BY r.id DESC LIMIT 1
$$;

-- Up to where a lineage's WAL is ours, or that of a remote publisher's queue.
CREATE FUNCTION replicate.shared_until(lineage jsonb, publisher int DEFAULT 0) RETURNS pg_lsn
LANGUAGE sql
RETURN (SELECT least((ours).start_lsn, (theirs).start_lsn,
                     CASE publisher WHEN 0 THEN pg_current_wal_insert_lsn() ELSE 'FFFFFFFF/FFFFFFFF' END)
          FROM replicate.find_fork(lineage, publisher));

-- The next agent takes a new position, and mends the subscriber by difference.
CREATE FUNCTION replicate.start_over(subscription int, cause text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE replicate.subscription_settings
       SET init = 'again', last_initial_article = replicate.last_article(publication_id),
           incarnation = DEFAULT, seed = NULL, dumped_at = NULL,
           trusted_head = NULL, trusted_lsn = NULL, trusted_snapshot = NULL
     WHERE id = subscription;
    UPDATE replicate.subscription_state
       SET durable_lsn = NULL, applied_lsn = NULL, loader_lsn = NULL, ready_stamp = NULL, advanced_at = now(),
           warned_at = NULL, expired_at = NULL, mend_cause = cause
     WHERE id = subscription;
    SELECT replicate.clear_error(subscription);
    SELECT replicate.forget_findings(subscription);
    DELETE FROM replicate.mend_log WHERE subscription_id = subscription;
    UPDATE replicate.skip_log SET applied_at = now() WHERE subscription_id = subscription AND applied_at IS NULL;
    SELECT replicate.log_event(name, CASE WHEN cause IS NULL THEN 'reinitialized' ELSE 'mending' END, cause)
      FROM replicate.subscription_settings WHERE id = subscription;
$$;

-- Says if it has started over.  That would deliver what a skip or a delay is meant to keep away.
CREATE FUNCTION replicate.mend_gap(subscription int, cause text) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.start_over(id, cause) FROM replicate.subscription_settings
      WHERE id = subscription AND apply_delay IS NULL
        AND id NOT IN (SELECT e.id FROM replicate.subscriptions_among_equals e)
        AND NOT EXISTS (SELECT FROM replicate.skip_log
                         WHERE subscription_id = subscription AND applied_at IS NULL);
    RETURN FOUND;
END
$$;

-- A resync is in no queue, so a subscriber that is restored to before it needs it again.
CREATE FUNCTION replicate.note_mend(subscription int, table_id oid) RETURNS timestamptz
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM replicate.mend_log WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM replicate.mend_log WHERE (subscription_id, relid) = (subscription, table_id)
           FOR UPDATE SKIP LOCKED));
    INSERT INTO replicate.mend_log VALUES (subscription, table_id, clock_timestamp()) RETURNING mended_at
$$;
