/*
 * Finding where a restored backup stands in the queue, for init => 'backup'.
 *
 * The result is a seed, which sync/seed.c turns into the subscriber's position: an LSN, the LSN of
 * the schema, and rows for subscriber_tables.  A table without an article is mended.
 */

CREATE FUNCTION replicate.refuse_backup(reason text) RETURNS void
LANGUAGE sql
RETURN replicate.fail('object_not_in_prerequisite_state', 'cannot subscribe from this backup: ' || reason,
    'Restore a newer backup of this publisher or of a subscriber, or compare its rows with init => ''nosync''.');

CREATE FUNCTION replicate.ask(s replicate.subscription_settings, query text) RETURNS jsonb
LANGUAGE sql
RETURN (replicate.ask_subscriber(s.dsn, s.needs_password, format('SELECT (%s)::text AS answer', query))::jsonb
        ->> 'answer')::jsonb;

-- For the manager, whose transaction ID is later than those of all who wrote before it saw the rows.
CREATE FUNCTION replicate.set_horizons() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE replicate.unsettled_tables SET horizon = pg_current_xact_id() WHERE horizon IS NULL
$$;

-- A copy keeps the rows, as its writers have not ended on the publisher.
CREATE FUNCTION replicate.settle_tables() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM replicate.unsettled_tables USING replicate.capture_settings
     WHERE horizon < pg_snapshot_xmin(pg_current_snapshot()) AND identity = replicate.server_identity()
$$;

-- Runs in the restored copy of a publisher.
CREATE FUNCTION replicate.describe_copy(publication int) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'is_publisher', identity = replicate.server_identity(),
        'origin', replicate.origin(),
        'lineage', (SELECT coalesce(jsonb_agg(r ORDER BY id), '[]') FROM replicate.server_runs r)
                   || (SELECT coalesce(jsonb_agg(r), '[]') FROM replicate.this_run r),
        'timelines', pg_read_file(format('pg_wal/%s.history', left(pg_walfile_name(pg_current_wal_lsn()), 8)),
                                  0, 1000000, true),
        'captured_lsn', replicate.captured_lsn(),
        'latest_lsn', coalesce(pg_last_wal_replay_lsn(), pg_current_wal_lsn()),
        'tables', (SELECT jsonb_agg(jsonb_build_object('relid', relid, 'target', target, 'cut_lsn', '0/0',
                                    'cut_snapshot', '3:3:', 'article',
                                    CASE WHEN version = 0 AND relid::oid NOT IN (
                                        SELECT u.relid FROM replicate.unsettled_tables u) THEN id END))
                     FROM replicate.published
                    WHERE publication_id = publication AND to_regclass(target) IS NOT NULL))
      FROM replicate.capture_settings
$$;

-- NULL unless that describes a physical copy of this database.  Where the copy cannot tell exactly
-- where it ends, the tables that were written between two bounds are mended.
CREATE FUNCTION replicate.seed_of_copy(copy jsonb, given_lsn pg_lsn) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fork record;
    earliest pg_lsn;
    latest pg_lsn;
    found_lsn pg_lsn;
    lsn pg_lsn;
BEGIN
    SELECT * INTO fork FROM replicate.find_fork(copy -> 'lineage');
    IF NOT FOUND OR copy ->> 'origin' <> replicate.origin() THEN
        RETURN NULL;
    END IF;

    earliest := coalesce((fork.theirs).earliest_lsn, (copy ->> 'captured_lsn')::pg_lsn);
    latest := coalesce((fork.theirs).latest_lsn, (copy ->> 'latest_lsn')::pg_lsn);
    found_lsn := least(CASE WHEN earliest = latest THEN latest END,
                       substring(copy ->> 'timelines'
                                 FROM format('(?n)^%s\s+(\S+)', (fork.shared).timeline))::pg_lsn);
    IF found_lsn <> given_lsn THEN
        RAISE NOTICE 'the backup ends at %, which is taken instead of %', found_lsn, given_lsn;
    END IF;
    lsn := coalesce(found_lsn, given_lsn, earliest);
    IF given_lsn NOT BETWEEN earliest AND latest AND found_lsn IS NULL THEN
        PERFORM replicate.fail('invalid_parameter_value', format('the backup cannot end at %s', given_lsn),
                               'Leave lsn out, or pass the LSN at which its recovery ended.');
    END IF;

    PERFORM replicate.refuse_backup(reason) FROM (VALUES
        ((copy -> 'is_publisher')::boolean, 'it has been made a publisher'),
        (lsn IS NULL OR copy -> 'tables' = 'null', 'it is older than the publication'),
        (lsn > least((fork.ours).start_lsn, pg_current_wal_insert_lsn()),
         'it has transactions that this publisher has lost')) v(applies, reason) WHERE applies;
    IF coalesce(found_lsn, given_lsn) IS NULL THEN
        RAISE NOTICE 'where the backup ends is not known exactly, so any tables written at that time are compared'
            USING HINT = 'To avoid that, pass lsn, or restore it with recovery.signal or standby.signal.';
    END IF;
    RETURN jsonb_build_object('is_publisher', true, 'lsn', lsn, 'schema_lsn', lsn, 'tables', copy -> 'tables',
                              'unsure_until', CASE WHEN coalesce(found_lsn, given_lsn) IS NULL THEN
                                  least(latest, pg_current_wal_lsn()) END);
END
$$;

CREATE FUNCTION replicate.seed_of_publisher(s replicate.subscription_settings, given_lsn pg_lsn) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.ask_publisher(publisher, 'SELECT replicate.seed_of_copy($1::jsonb, $2::pg_lsn)', ARRAY[
               replicate.ask(s, format('replicate.describe_copy(%s)', source_id))::text, given_lsn::text])::jsonb
      FROM replicate.offered_publications
     WHERE id = s.publication_id
       AND replicate.ask(s, 'EXISTS (SELECT FROM pg_extension WHERE extname = ''replicate'')')::boolean
$$;

-- The positions that the subscriber holds, with their tables, but for those that a switchover has closed.
CREATE FUNCTION replicate.positions_of(s replicate.subscription_settings)
RETURNS TABLE (token uuid, incarnation uuid, lsn pg_lsn, schema_lsn pg_lsn, lineage jsonb, mended_at timestamptz,
               has_steps boolean, tables jsonb, partly_applied oid[])
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM jsonb_to_recordset(
        CASE WHEN replicate.ask(s, 'to_regclass(''replicate.subscriber_positions'') IS NOT NULL')::boolean
        THEN replicate.ask(s, $query$
            SELECT jsonb_agg(to_jsonb(p) || jsonb_build_object(
                       'has_steps', token IN (SELECT token FROM replicate.subscriber_steps),
                       'tables', (SELECT jsonb_agg(t) FROM replicate.subscriber_tables t WHERE t.token = p.token),
                       'partly_applied', ARRAY(SELECT unnest(split_tables || whole_tables)
                                                 FROM replicate.subscriber_shares h WHERE h.token = p.token)))
              FROM replicate.subscriber_positions p WHERE epoch < 9223372036854775807
            $query$) END
    ) p(token uuid, incarnation uuid, lsn pg_lsn, schema_lsn pg_lsn, lineage jsonb, mended_at timestamptz,
        has_steps boolean, tables jsonb, partly_applied oid[])
$$;

-- NULL unless the subscriber is a backup of one that has the same publication.
CREATE FUNCTION replicate.seed_of_subscriber(s replicate.subscription_settings) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p record;
    stale oid[];
BEGIN
    SELECT b.*, source.id AS source, b.incarnation <> source.incarnation AS is_superseded INTO p
      FROM replicate.positions_of(s) b JOIN replicate.subscription_settings source USING (token)
     WHERE source.publication_id = s.publication_id ORDER BY b.lsn DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    PERFORM replicate.refuse_backup(reason) FROM (VALUES
        (p.schema_lsn IS NULL OR p.has_steps, 'it was taken during a first copy'),
        ((greatest(p.lsn, p.schema_lsn) <= replicate.ask_publisher(
              replicate.publisher_of(s.publication_id), 'SELECT replicate.shared_until($1::jsonb)',
              ARRAY[p.lineage::text])::pg_lsn) IS NOT TRUE,
         'it has transactions that this publisher has lost'),
        (p.is_superseded, 'its subscription has had to start over since')) v(applies, reason) WHERE applies;

    stale := ARRAY(SELECT relid FROM replicate.mend_log
                    WHERE subscription_id = p.source AND mended_at > p.mended_at
                   UNION SELECT unnest(p.partly_applied)
                   UNION SELECT relid FROM replicate.table_drift WHERE subscription_id = p.source
                   UNION SELECT relid FROM replicate.requested_checks WHERE subscription_id = p.source AND mends
                   UNION SELECT unnest(relids) FROM replicate.skip_log
                          WHERE subscription_id = p.source AND applied_at IS NULL AND lsn <= p.lsn);
    RETURN jsonb_build_object('lsn', p.lsn, 'schema_lsn', p.schema_lsn, 'tables', (
        SELECT jsonb_agg(CASE WHEN (t ->> 'relid')::oid = ANY (stale) OR t -> 'cut_lsn' = 'null'
                              THEN t - 'article' ELSE t END)
          FROM jsonb_array_elements(p.tables) t));
END
$$;

CREATE FUNCTION replicate.locate_backup(subscription int, lsn pg_lsn) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.subscription_settings := (SELECT s FROM replicate.subscription_settings s WHERE id = subscription);
    found_seed jsonb := replicate.seed_of_subscriber(s);
BEGIN
    IF found_seed IS NOT NULL AND lsn IS NOT NULL THEN
        PERFORM replicate.fail('invalid_parameter_value', 'a backup of a subscriber holds its own position',
                               'Leave lsn out.');
    END IF;
    found_seed := coalesce(found_seed, replicate.seed_of_publisher(s, lsn));
    IF found_seed IS NULL THEN
        PERFORM replicate.refuse_backup('it is of another system, or has no record of the publication');
    ELSIF NOT replicate.queue_continues((found_seed ->> 'lsn')::pg_lsn, replicate.publisher_of(s.publication_id)) THEN
        PERFORM replicate.refuse_backup('it is too old for the history that the queue keeps');
    END IF;
    UPDATE replicate.subscription_settings SET seed = found_seed, last_initial_article = 0 WHERE id = subscription;
END
$$;
