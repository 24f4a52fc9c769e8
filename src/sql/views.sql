-- What users read.

-- Has a row if no worker of this server may deliver anything.
CREATE VIEW replicate.server_fault AS
SELECT 'replicate is not in shared_preload_libraries' AS problem,
       'Add replicate to shared_preload_libraries and restart the server.' AS hint
 WHERE NOT replicate.is_preloaded()
UNION ALL
SELECT 'this server is a copy of the publisher, or the publisher has moved',
       'If this server is to be the publisher from now on, run: SELECT replicate.adopt();'
  FROM replicate.capture_settings WHERE identity <> replicate.server_identity()
LIMIT 1;

CREATE VIEW replicate.worker_troubles (trouble, problem, hint) AS
VALUES ('starved', 'no background worker is free', 'Raise max_worker_processes and restart the server.'),
       ('failing', 'a background worker keeps exiting', 'The server log has the cause.');

CREATE VIEW replicate.capture_health AS
SELECT CASE WHEN paused THEN 'paused'
            WHEN NOT EXISTS (SELECT FROM replicate.publication_settings) THEN 'idle'
            WHEN NOT replicate.is_preloaded() THEN 'stopped'
            WHEN coalesce(s.last_error, t.problem) IS NOT NULL THEN 'retrying'
            WHEN w.pid IS NULL OR w.caught_up_at IS NULL THEN 'starting'
            ELSE 'capturing' END AS state,
       greatest(w.lsn, s.watermark) AS captured_lsn,
       CASE WHEN w.is_behind THEN w.caught_up_at END AS behind_since,
       coalesce(s.last_error, t.problem) AS last_error, coalesce(s.hint, t.hint) AS hint
  FROM replicate.capture_settings, replicate.capture_state s,
       replicate.worker_report(0) w LEFT JOIN replicate.worker_troubles t USING (trouble);

CREATE VIEW replicate.capture_status AS
SELECT h.state, slot.slot_name, h.captured_lsn,
       CASE WHEN NOT pg_is_in_recovery() THEN (pg_current_wal_lsn() - slot.restart_lsn)::bigint END
           AS retained_wal,
       (SELECT sum(replicate.segment_size(number))::bigint FROM replicate.queue_segments) AS queue_size,
       h.last_error,
       CASE WHEN h.state = 'paused' THEN 'SELECT replicate.resume_capture();' ELSE h.hint END AS hint
  FROM replicate.capture_health h
  LEFT JOIN pg_catalog.pg_replication_slots slot ON slot.slot_name = replicate.slot_name();
COMMENT ON VIEW replicate.capture_status IS 'The state of this database''s log reader and queue.';

-- The first fault in the order of what must be mended first.
CREATE VIEW replicate.delivery_state AS
SELECT id, s.name, s.publication_id, r.is_ready,
       coalesce(fault.state, CASE WHEN r.is_ready THEN 'replicating' ELSE 'initializing' END) AS state,
       coalesce(w.lsn, st.applied_lsn, st.durable_lsn) AS applied_lsn,
       c.state AS capture_state, c.behind_since,
       CASE WHEN fault.state IN ('stopped', 'paused') THEN NULL
            WHEN c.state = 'paused' THEN 'capture, which is paused'
            WHEN c.state = 'starting' AND c.captured_lsn IS NULL
                THEN 'the transactions that were running when capture began'
            WHEN c.state <> 'capturing' THEN 'capture'
            WHEN fault.state = 'retrying' THEN 'the next attempt'
            WHEN w.pid IS NULL THEN 'its agent to start' END AS waiting_for,
       fault.problem AS last_error, st.error_code,
       coalesce(fault.hint, CASE WHEN c.state = 'paused' THEN 'SELECT replicate.resume_capture();' END) AS hint
  FROM replicate.subscription_settings s JOIN replicate.subscription_state st USING (id)
 CROSS JOIN replicate.capture_health c
 CROSS JOIN LATERAL replicate.worker_report(id) w
 CROSS JOIN LATERAL (SELECT st.ready_stamp IS NOT DISTINCT FROM replicate.articles_stamp(s.publication_id)
                     OFFSET 0) r(is_ready)
  LEFT JOIN LATERAL (
       SELECT 1, 'stopped', problem, hint FROM replicate.server_fault
       UNION ALL
       SELECT 2, 'stopped', st.last_error, st.hint WHERE st.stopped
       UNION ALL
       SELECT 3, 'paused', st.last_error, format('SELECT replicate.resume_subscription(%L);', s.name)
        WHERE s.paused
       UNION ALL
       SELECT 4, 'retrying', st.last_error, st.hint WHERE st.last_error IS NOT NULL
       UNION ALL
       SELECT 5, 'retrying', problem, hint FROM replicate.worker_troubles WHERE trouble = w.trouble
       UNION ALL
       SELECT 6, 'retrying', 'capture fails: ' || c.last_error, c.hint WHERE c.state = 'retrying'
       ORDER BY 1 LIMIT 1) fault(rank, state, problem, hint) ON true;

-- What is known to be wrong with a subscriber's rows, although delivery goes on.
CREATE VIEW replicate.findings AS
SELECT s.id, d.rows AS drift, coalesce(d.problem, c.problem) AS problem,
       CASE WHEN d.problem IS NOT NULL THEN d.hint ELSE c.hint END AS hint
  FROM replicate.subscription_settings s
 CROSS JOIN LATERAL (
       SELECT coalesce(sum(rows), 0)::bigint AS rows,
              'validation found ' || sum(rows) || ' differing rows in ' || string_agg(name, ', ' ORDER BY name)
                  AS problem,
              format('SELECT * FROM replicate.resync(%L, tables => %L);', s.name, array_agg(name ORDER BY name))
                  AS hint
         FROM replicate.table_drift, LATERAL (SELECT identity FROM pg_identify_object('pg_class'::regclass, relid, 0)) i(name)
        WHERE subscription_id = s.id) d
  LEFT JOIN LATERAL (SELECT 'validation fails: ' || problem, hint FROM replicate.requested_checks
                      WHERE subscription_id = s.id AND problem IS NOT NULL LIMIT 1) c(problem, hint) ON true;

-- While capture is not running nobody knows what is waiting in WAL, so no lag is not zero lag.
CREATE VIEW replicate.status AS
SELECT d.name AS subscription, p.name AS publication,
       CASE WHEN d.state = 'replicating' AND EXISTS (SELECT FROM replicate.progress_report()
                                                      WHERE subscription = d.id AND operation = 'resync')
            THEN 'resyncing' ELSE d.state END AS state,
       CASE WHEN least(b.oldest_commit, d.behind_since) IS NOT NULL
                THEN greatest(clock_timestamp() - least(b.oldest_commit, d.behind_since), interval '0')
            WHEN b.transactions = 0 AND d.capture_state = 'capturing'
                 AND d.state NOT IN ('stopped', 'initializing') THEN interval '0' END AS lag,
       b.transactions AS pending_transactions, b.commands AS pending_commands, d.applied_lsn,
       d.waiting_for, coalesce(d.last_error, f.problem) AS last_error, coalesce(d.hint, f.hint) AS hint, f.drift
  FROM replicate.delivery_state d JOIN replicate.findings f USING (id)
  JOIN replicate.publication_settings p ON p.id = d.publication_id,
       replicate.backlog_report(p.id, d.applied_lsn) b;
COMMENT ON VIEW replicate.status IS 'One row for each subscription: its state, backlog and last error.';

CREATE VIEW replicate.progress AS
SELECT s.name AS subscription, p.operation, p.phase, p.object, p.tables_done, p.tables_total,
       p.rows_done, p.rows_total, p.started_at
  FROM replicate.progress_report() p JOIN replicate.subscription_settings s ON s.id = p.subscription;
COMMENT ON VIEW replicate.progress IS 'The long jobs that are running.';

CREATE VIEW replicate.publications AS
SELECT name AS publication, 'transactional' AS kind, whole_database,
       ARRAY(SELECT nspname::text FROM pg_catalog.pg_namespace WHERE oid = ANY (schemas) ORDER BY 1) AS schemas,
       tables
  FROM replicate.publication_settings;
COMMENT ON VIEW replicate.publications IS 'The publications, as they were defined.';

CREATE VIEW replicate.articles AS
SELECT p.name AS publication, format('%I.%I', n.nspname, c.relname) AS table_name
  FROM replicate.publication_tables t JOIN replicate.publication_settings p ON p.id = t.publication_id
  JOIN pg_catalog.pg_class c ON c.oid = t.relid JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace;
COMMENT ON VIEW replicate.articles IS 'The tables whose rows each publication carries.';

CREATE VIEW replicate.subscriptions AS
SELECT s.name AS subscription, p.name AS publication, replicate.redact(s.dsn) AS dsn, s.on_conflict, s.paused,
       s.validate_every, s.auto_resync
  FROM replicate.subscription_settings s JOIN replicate.publication_settings p ON p.id = s.publication_id;
COMMENT ON VIEW replicate.subscriptions IS 'The subscriptions and their options, without passwords.';

CREATE VIEW replicate.conflicts AS
SELECT id, subscription, at, table_name, key::jsonb, kind, resolution, local_row::jsonb,
       remote_row::jsonb, lsn
  FROM replicate.conflict_log;
COMMENT ON VIEW replicate.conflicts IS
    'Where a subscriber differed from the publisher, with the subscriber''s row and the publisher''s.';
