-- How capture and delivery are doing.

-- Has a row while the workers wait for an update to be finished: see worker/upgrade.c.
CREATE VIEW replicate.version_fault AS
SELECT format('the extension has version %s, but its library has version %s', extversion, library) AS problem,
       'After installing a new version, restart the server and run ALTER EXTENSION replicate UPDATE.' AS advice
  FROM pg_catalog.pg_extension, pg_catalog.current_setting('replicate.library_version', true) library
 WHERE extname = 'replicate' AND extversion <> library LIMIT 1;

-- Has a row if no worker of this server may deliver anything.
CREATE VIEW replicate.server_fault AS
SELECT 'replicate is not in shared_preload_libraries' AS problem,
       'Add replicate to shared_preload_libraries and restart the server.' AS advice, NULL AS command
 WHERE NOT replicate.is_preloaded()
UNION ALL
SELECT problem, advice, NULL FROM replicate.version_fault
UNION ALL
SELECT 'this server is a copy of the publisher, or the publisher has moved',
       'Only one of them can be the publisher. Is it to be this one from now on?', 'SELECT replicate.adopt();'
  FROM replicate.capture_settings WHERE identity <> replicate.server_identity()
LIMIT 1;

CREATE VIEW replicate.worker_troubles (trouble, problem, hint) AS
VALUES ('starved', 'no background worker is free', 'Raise max_worker_processes and restart the server.'),
       ('over limit', 'the server has more subscriptions than it has room for',
        'Raise replicate.max_subscriptions and restart the server.'),
       ('failing', 'a background worker keeps exiting', 'The server log has the cause.');

-- The planner must know that these are few rows, or its estimates make it compile the views below.
CREATE VIEW replicate.capture_health AS
SELECT s.publisher,
       CASE WHEN paused THEN 'paused'
            WHEN s.publisher = 0 AND NOT needs_slot THEN 'idle'
            WHEN NOT replicate.is_preloaded() OR v.problem IS NOT NULL THEN 'stopped'
            WHEN coalesce(s.last_error, t.problem, absence) IS NOT NULL THEN 'retrying'
            WHEN w.pid IS NULL OR w.caught_up_at IS NULL THEN 'starting'
            ELSE 'capturing' END AS state,
       greatest(w.lsn, s.watermark) AS captured_lsn,
       CASE WHEN w.is_behind THEN w.caught_up_at END AS behind_since,
       coalesce(v.problem, absence, s.last_error, t.problem) AS last_error,
       CASE WHEN absence IS NULL OR v.problem IS NOT NULL THEN coalesce(v.advice, s.hint, t.hint)
            ELSE 'WAL is kept for it. If it is gone for good, run: SELECT replicate.drop_distributor();' END AS hint
  FROM (SELECT * FROM replicate.capture_settings, replicate.duties LIMIT 1) c
  LEFT JOIN replicate.version_fault v ON true, replicate.capture_state s,
       replicate.worker_report(0, s.publisher) w LEFT JOIN replicate.worker_troubles t USING (trouble),
       LATERAL (SELECT CASE WHEN s.publisher = 0 AND w.pid IS NULL AND NOT paused
                            THEN 'the distributor is not connected: ' || distributor END) a(absence);

CREATE VIEW replicate.capture_status AS
SELECT h.state, slot.slot_name, h.captured_lsn,
       CASE WHEN NOT pg_is_in_recovery() THEN (pg_current_wal_lsn() - slot.restart_lsn)::bigint END
           AS retained_wal,
       (SELECT sum(replicate.segment_size(number))::bigint FROM replicate.queue_segments q
         WHERE q.publisher = h.publisher) AS queue_size,
       h.last_error,
       CASE WHEN h.state = 'paused' THEN 'SELECT replicate.resume_capture();' ELSE h.hint END AS hint,
       p.name AS publisher
  FROM replicate.capture_health h LEFT JOIN replicate.publisher_settings p ON p.id = h.publisher
  LEFT JOIN LATERAL (SELECT * FROM pg_catalog.pg_replication_slots
                      WHERE h.publisher = 0 AND slot_name = replicate.slot_name() LIMIT 1) slot ON true
 WHERE h.publisher <> 0 OR NOT EXISTS (SELECT FROM replicate.publisher_settings)
    OR EXISTS (SELECT FROM replicate.publication_settings);
COMMENT ON VIEW replicate.capture_status IS 'The state of the log reader and the queue, for each publisher.';

CREATE VIEW replicate.expiry_notices AS
SELECT id, name, expired_at IS NOT NULL AS is_expired,
       format(CASE WHEN expired_at IS NULL THEN 'its undelivered changes are past half of %s, at which it expires'
                   ELSE 'the queue is no longer kept for it, as its undelivered changes are past %s' END,
              expiry_limit) AS notice
  FROM replicate.subscription_settings JOIN replicate.subscription_state USING (id)
 WHERE coalesce(warned_at, expired_at) IS NOT NULL;

-- The first fault in the order of what must be mended first.
CREATE VIEW replicate.delivery_state AS
SELECT id, s.name, s.publication_id, p.publisher, p.source_id, s.apply_delay, s.streams, r.is_ready, st.refreshed_at,
       s.paused AND fault.state <> 'stopped' AS is_paused,
       coalesce(fault.state, CASE WHEN r.is_ready THEN 'replicating' WHEN st.mend_cause IS NULL THEN 'initializing'
                                  ELSE 'resyncing' END) AS state,
       CASE WHEN NOT expiry.is_expired THEN expiry.notice END AS warning,
       coalesce(w.lsn, st.applied_lsn, st.durable_lsn) AS applied_lsn,
       w.delivering_until, CASE WHEN w.delivering_until > w.lsn THEN w.commands_done END AS commands_done, w.rate,
       c.state AS capture_state, c.behind_since,
       CASE WHEN fault.state = 'stopped' OR s.paused THEN NULL
            WHEN due.due_at > clock_timestamp() THEN format('its schedule, until %s', date_trunc('second', due.due_at))
            WHEN refresh.subscription IS NOT NULL AND refresh.due_at IS NULL THEN 'synchronize()'
            WHEN NOT replicate.is_connected(s.dsn) THEN 'its subscriber to connect'
            WHEN w.waiting_for IS NOT NULL THEN w.waiting_for
            WHEN w.delivering_until > w.lsn AND w.commands_done IS NOT NULL
                THEN format('large transaction %s, of which %s commands are applied', w.delivering_until,
                            w.commands_done)
            WHEN c.state = 'paused' THEN 'capture, which is paused'
            WHEN c.state = 'starting' AND c.captured_lsn IS NULL
                THEN 'the transactions that were running when capture began'
            WHEN c.state <> 'capturing' THEN 'capture'
            WHEN left(st.error_code, 2) IN ('08', '57') THEN 'the network, or a subscriber that is down'
            WHEN fault.state = 'retrying' THEN 'the next attempt'
            WHEN w.pid IS NULL THEN 'its agent to start'
            WHEN c.behind_since < clock_timestamp() - interval '2 s' THEN CASE
                WHEN EXISTS (SELECT FROM pg_catalog.pg_stat_activity
                              WHERE backend_type = 'replicate log reader' AND datname = current_database()
                                AND wait_event = 'WaitForStandbyConfirmation')
                THEN 'the standbys of synchronized_standby_slots: '
                     || current_setting('synchronized_standby_slots', true)
                ELSE 'capture, which is reading WAL' END
       END AS waiting_for,
       fault.problem AS last_error, st.error_code, st.error_lsn, st.error_table, st.error_key, fault.advice,
       coalesce(fault.command, CASE WHEN c.state = 'paused' THEN 'SELECT replicate.resume_capture();' END) AS command
  FROM replicate.subscription_settings s JOIN replicate.subscription_state st USING (id)
 CROSS JOIN LATERAL (SELECT publisher, source_id, o.name AS publication, is_dropped
                       FROM replicate.offered_publications o WHERE o.id = s.publication_id LIMIT 1) p
  LEFT JOIN replicate.due_refreshes refresh ON refresh.subscription = id
  LEFT JOIN replicate.due_deliveries due ON due.subscription = id
  LEFT JOIN replicate.capture_health c ON refresh.subscription IS NULL AND c.publisher = p.publisher
  LEFT JOIN replicate.expiry_notices expiry USING (id)
 CROSS JOIN LATERAL replicate.worker_report(id, p.publisher) w
 CROSS JOIN LATERAL (SELECT (st.ready_stamp >= replicate.articles_stamp(s.publication_id)) IS TRUE
                     OFFSET 0) r(is_ready)
  LEFT JOIN LATERAL (
       SELECT 1, 'stopped', problem, advice, command FROM replicate.server_fault
        UNION ALL
        SELECT 1, 'stopped', format('publication "%s" has been dropped on its publisher', p.publication), NULL,
               format('SELECT replicate.drop_subscription(%L);', s.name)
         WHERE p.is_dropped
        UNION ALL
        SELECT 2, 'stopped', st.last_error, coalesce(st.hint, CASE WHEN st.command LIKE '%replicate.resume%'
                  THEN 'Remove the cause first.' ELSE 'This makes the subscriber equal to the publisher again.' END),
              st.command
        WHERE st.stopped
       UNION ALL
       SELECT 3, 'expired', concat_ws(E'\n', expiry.notice, st.last_error),
              'When the subscriber is reached again, it is mended by difference.',
              CASE WHEN s.paused THEN format('SELECT replicate.resume_subscription(%L);', s.name) END
        WHERE expiry.is_expired
       UNION ALL
       SELECT 4, 'paused', st.last_error, NULL, format('SELECT replicate.resume_subscription(%L);', s.name)
        WHERE s.paused
       UNION ALL
       SELECT 5, 'retrying', coalesce(st.last_error, 'the subscriber is not connected'),
              coalesce(st.hint, CASE WHEN st.last_error IS NULL THEN 'Look at replicate.status there.' END), NULL
        WHERE st.last_error IS NOT NULL
           OR r.is_ready AND NOT replicate.is_connected(s.dsn)
              AND (due.subscription IS NULL OR due.due_at < now() - interval '10 s')
       UNION ALL
       SELECT 6, 'retrying', problem, hint, NULL FROM replicate.worker_troubles WHERE trouble = w.trouble
       UNION ALL
       SELECT 7, 'retrying', 'capture fails: ' || c.last_error, c.hint, NULL WHERE c.state = 'retrying'
       ORDER BY 1 LIMIT 1) fault(rank, state, problem, advice, command) ON true;

-- What is known to be wrong with a subscriber's rows, although delivery goes on.
CREATE VIEW replicate.findings AS
SELECT s.id, d.rows AS drift, k.count AS skipped, first.problem, first.advice, first.command
  FROM replicate.subscription_settings s
 CROSS JOIN LATERAL (
       SELECT coalesce(sum(rows), 0)::bigint AS rows, array_agg(t.name ORDER BY t.name) AS tables
          FROM replicate.table_drift, replicate.table_name(s.publication_id, relid) t(name)
        WHERE subscription_id = s.id) d
 CROSS JOIN LATERAL (
       SELECT count(DISTINCT lsn), sum(commands) FROM replicate.skip_log
        WHERE subscription_id = s.id AND applied_at IS NULL) k
  LEFT JOIN LATERAL (
       SELECT 1, format('the subscriber is incomplete; skipped commands that are not made good: %s', k.sum), NULL,
              format('SELECT * FROM replicate.apply_skipped(%L);', s.name)
        WHERE k.count > 0
       UNION ALL
       SELECT 2, format('validation found drift in %s; rows that differ: %s', array_to_string(d.tables, ', '), d.rows), NULL,
              format('SELECT * FROM replicate.resync(%L, tables => %L);', s.name, d.tables)
        WHERE d.rows > 0
       UNION ALL
       SELECT 3, 'validation fails: ' || replicate.visible_error(problem, error_code), hint, NULL
         FROM replicate.requested_checks WHERE subscription_id = s.id AND problem IS NOT NULL
       UNION ALL
       SELECT 4, 'the subscriber''s changes do not arrive: ' || replicate.visible_error(upload_error, ''),
              'See replicate.status on the subscriber.', NULL
         FROM replicate.linked_nodes JOIN replicate.link_progress USING (node)
        WHERE subscription_id = s.id AND upload_error IS NOT NULL
       ORDER BY 1 LIMIT 1) first(rank, problem, advice, command) ON true;

-- A hint with a command can be pasted whole.
CREATE FUNCTION replicate.join_hint(advice text, command text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN command IS NULL THEN advice
            ELSE coalesce('-- ' || regexp_replace(advice, E'[\n\r]+', E'\n-- ', 'g') || E'\n', '') || command END;

-- While capture is not running nobody knows what is waiting in WAL, so no lag is not zero lag.
CREATE VIEW replicate.active_status AS
SELECT d.name AS subscription, p.name AS publication,
       CASE WHEN d.state = 'replicating' AND EXISTS (SELECT FROM replicate.progress_report()
                                                      WHERE subscription = d.id AND operation = 'resync')
            THEN 'resyncing' ELSE d.state END AS state,
       CASE WHEN least(pending.since, d.behind_since, d.refreshed_at) IS NOT NULL
                THEN round(greatest(extract(epoch FROM clock_timestamp()
                                   - least(pending.since, d.behind_since, d.refreshed_at)), 0), 3)
            WHEN pending.transactions = 0 AND d.capture_state = 'capturing'
                 AND d.state NOT IN ('stopped', 'initializing', 'resyncing', 'expired') THEN 0 END AS lag,
       pending.transactions AS pending_transactions, pending.commands AS pending_commands, d.applied_lsn,
       d.waiting_for, coalesce(replicate.visible_error(d.last_error, d.error_code), f.problem) AS last_error,
       CASE WHEN num_nonnulls(d.advice, d.command) = 0 THEN replicate.join_hint(f.advice, f.command)
            WHEN d.error_code IS NULL OR replicate.may_see_error(d.error_code) THEN replicate.join_hint(
                nullif(concat_ws(E'\n', d.advice, CASE WHEN d.state = 'stopped' AND d.error_lsn IS NOT NULL THEN format(
                    'To leave the transaction out instead: SELECT replicate.skip_transaction(%L, %L);',
                    d.name, d.error_lsn) END), ''), d.command)
            ELSE d.command END AS hint,
       round(d.rate)::bigint AS rate,
       CASE WHEN pending.commands = 0 THEN interval '0'
            WHEN d.rate >= 1 THEN make_interval(secs => round(
                (greatest(pending.commands - coalesce(d.commands_done, 0), 0) / d.rate)::numeric, 1)) END AS catch_up_in,
       f.drift, f.skipped, d.error_table,
       CASE WHEN replicate.may_see_error('') THEN d.error_key::jsonb END AS error_key, d.error_lsn, d.warning,
       d.streams
  FROM replicate.delivery_state d JOIN replicate.findings f USING (id)
  CROSS JOIN LATERAL (SELECT name FROM replicate.offered_publications WHERE id = d.publication_id LIMIT 1) p,
       replicate.backlog_report(d.publisher, d.source_id, d.applied_lsn) b,
       LATERAL (SELECT b.transactions - count(*) FILTER (WHERE is_last_part),
                       b.commands - coalesce(sum(commands), 0)::bigint,
                       CASE WHEN b.transactions > count(*) FILTER (WHERE is_last_part) THEN b.oldest_commit END
                  FROM replicate.skip_log
                 WHERE subscription_id = d.id AND lsn > d.applied_lsn AND applied_at IS NULL
       ) pending(transactions, commands, since);

CREATE VIEW replicate.progress AS
SELECT s.name AS subscription, p.operation, p.phase, p.object,
       format('[%s] %s%%', rpad(repeat('#', percent / 5), 20, '.'), lpad(percent::text, 3)) AS bar,
       p.tables_done, p.tables_total, p.rows_done, p.rows_total, p.started_at
  FROM (SELECT * FROM replicate.progress_report()
        UNION ALL
        SELECT id, 'delivery', 'applying a large transaction', delivering_until::text, NULL, NULL, commands_done,
               (SELECT t.commands FROM replicate.backlog_report(publisher, source_id, applied_lsn) t)
                - (SELECT t.commands FROM replicate.backlog_report(publisher, source_id, delivering_until) t), NULL
          FROM replicate.delivery_state WHERE commands_done IS NOT NULL) p
  JOIN replicate.subscription_settings s ON s.id = p.subscription,
       LATERAL (SELECT least(coalesce(100 * rows_done / nullif(rows_total, 0),
                                      100 * tables_done / nullif(tables_total, 0), 0), 100)::int) c(percent);
COMMENT ON VIEW replicate.progress IS 'The long jobs that are running.';
