-- Mending a subscriber from the publisher.

CREATE FUNCTION replicate.mend_tables(
    subscription int, tables oid[], condition text, search_path text, batch_size int, delivers boolean)
RETURNS SETOF replicate.table_counts
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_mend_tables';

-- is_complete says that the tables are equal now, and not only by these rows less different.
CREATE FUNCTION replicate.reduce_drift(subscription int, results replicate.table_counts[], is_complete boolean)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.note_drift(subscription, relid,
                     CASE WHEN is_complete THEN 0 ELSE greatest(d.rows - r.mended, 0) END, true)::text)
      FROM (SELECT relid, sum(missing + extra + different)::bigint FROM unnest(results) GROUP BY 1) r(relid, mended)
      JOIN replicate.table_drift d USING (relid)
     WHERE d.subscription_id = subscription
$$;

CREATE FUNCTION replicate.note_resync(
    subscription int, results replicate.table_counts[], skips bigint[], is_complete boolean)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.reduce_drift(subscription, results, is_complete);
    PERFORM replicate.close_skips(subscription, skips, ARRAY(SELECT relid FROM unnest(results))) WHERE is_complete;
    PERFORM replicate.log_event(s.name, 'resynced',
                                format('%s rows in %s tables', sum(missing + extra + different), count(*)))
       FROM replicate.subscription_settings s, unnest(results) WHERE s.id = subscription GROUP BY s.name;
END
$$;

CREATE FUNCTION replicate.require_resync_options(
    subscription text, batch_size int, direction text, dry_run boolean, overwrite boolean, remove boolean)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_choice('direction', direction, 'to_subscriber', 'to_publisher');
    SELECT replicate.fail('invalid_parameter_value', problem, hint) FROM (VALUES
        ((batch_size BETWEEN 1 AND 1000000) IS NOT TRUE,
         'batch_size must be between 1 and 1000000', 'Leave it out for the default.'),
        (num_nulls(dry_run, overwrite, remove) > 0,
         'dry_run, overwrite and remove must not be null', 'Pass true or false.'),
        (direction = 'to_publisher' AND subscription IS NULL,
         'rows can be brought back from only one subscriber at a time', 'Name the subscription.'),
        (direction = 'to_subscriber' AND (overwrite OR remove),
         'overwrite and remove apply only to direction ''to_publisher''',
         'Leave them out: a subscriber''s rows are always corrected and removed.')
    ) v(applies, problem, hint) WHERE applies;
$$;

CREATE FUNCTION replicate.resync(
    subscription text, tables text[] DEFAULT NULL, exclude text[] DEFAULT NULL, condition text DEFAULT NULL,
    batch_size int DEFAULT 5000, direction text DEFAULT 'to_subscriber', dry_run boolean DEFAULT false,
    overwrite boolean DEFAULT false, remove boolean DEFAULT false,
    search_path name[] DEFAULT current_schemas(true))
RETURNS TABLE (table_name text, inserted bigint, updated bigint, deleted bigint, subscription_name text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    path CONSTANT text := replicate.path_text(search_path);
    backwards CONSTANT boolean := direction = 'to_publisher';
    s record;
    results replicate.table_counts[];
    restarted int[] := '{}';
BEGIN
    PERFORM replicate.require_resync_options(subscription, batch_size, direction, dry_run, overwrite, remove);
    IF replicate.is_pulled(subscription) THEN
        RETURN QUERY SELECT * FROM jsonb_to_recordset(replicate.forward(subscription, 'resync', jsonb_build_object(
            'tables', tables, 'exclude', exclude, 'condition', condition, 'batch_size', batch_size,
            'direction', direction, 'dry_run', dry_run, 'overwrite', overwrite, 'remove', remove,
            'search_path', search_path))
        ) r(table_name text, inserted bigint, updated bigint, deleted bigint, subscription_name text);
        RETURN;
    END IF;
    PERFORM replicate.find_subscription(subscription) WHERE subscription IS NOT NULL;
    PERFORM FROM replicate.subscription_settings, LATERAL replicate.check_tables(
        id, replicate.tables_to_check(publication_id, tables, exclude, search_path,
                                      ARRAY(SELECT publication_id FROM replicate.subscription_settings)),
        condition, path)
      WHERE subscription IS NULL AND id NOT IN (TABLE replicate.uploads);
    FOR s IN
        SELECT id, name, publication_id,
               -- The publisher has been restored, or the queue is damaged.
               stopped AND (error_code = '72002' OR error_code = 'XX001' AND NOT paused) AS is_cut_off,
               -- What only the subscriber has is discarded only for a call that names it.
               stopped AND NOT paused AND (error_code <> '72002' OR subscription IS NOT NULL) AS is_stopped,
               ARRAY(SELECT k.id FROM replicate.skip_log k WHERE k.subscription_id = st.id) AS skips,
               replicate.tables_to_check(publication_id, tables, exclude, search_path,
                                         array_agg(publication_id) OVER ()) AS chosen
          FROM replicate.subscription_settings JOIN replicate.subscription_state st USING (id)
         WHERE name = subscription OR subscription IS NULL AND id NOT IN (TABLE replicate.uploads) ORDER BY name
    LOOP
        PERFORM replicate.lock_direction(s.id, backwards) WHERE NOT dry_run;
        IF dry_run THEN
            results := ARRAY(SELECT r FROM replicate.compare_tables(s.id, s.chosen, condition, path, false) r);
        ELSIF backwards THEN
            results := ARRAY(SELECT r FROM replicate.resync_publisher(s.id, s.chosen, condition, path,
                                                                      overwrite, remove) r);
        ELSE
            results := ARRAY(SELECT r FROM replicate.mend_tables(s.id, s.chosen, condition, path, batch_size,
                                                                 s.is_stopped) r);
            restarted := restarted || ARRAY(SELECT s.id WHERE s.is_stopped AND NOT s.is_cut_off);
            PERFORM replicate.reinitialize(s.name)
              WHERE s.is_cut_off AND num_nonnulls(tables, exclude, condition) = 0;
        END IF;
        IF NOT dry_run THEN
            PERFORM replicate.note_resync(s.id, results, s.skips,
                                          condition IS NULL AND (NOT backwards OR overwrite AND remove));
        END IF;
        RETURN QUERY
            SELECT replicate.table_name(s.publication_id, relid), CASE WHEN backwards THEN extra ELSE missing END,
                   CASE WHEN overwrite OR NOT backwards THEN different ELSE 0 END,
                   CASE WHEN NOT backwards THEN extra WHEN remove THEN missing ELSE 0 END, s.name
              FROM unnest(results);
    END LOOP;
    PERFORM replicate.clear_error(id), replicate.restart_agent(id) FROM unnest(restarted) id;
END
$$;
COMMENT ON FUNCTION replicate.resync IS
    'Makes a subscriber equal to the publisher, or brings its rows back, moving only what differs.';

CREATE FUNCTION replicate.reinitialize(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription int;
BEGIN
    IF replicate.is_pulled(name) THEN
        PERFORM replicate.forward_at_commit(name, 'reinitialize');
        RETURN;
    END IF;
    subscription := replicate.claim_subscription(name);
    PERFORM replicate.require_original();
    PERFORM replicate.start_over(subscription, NULL);
END
$$;
COMMENT ON FUNCTION replicate.reinitialize IS
    'Starts a subscription over: creates what the subscriber lacks, and mends its rows by difference.';
