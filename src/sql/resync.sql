-- Mending a subscriber from the publisher, and the other way round.

CREATE FUNCTION replicate.mend_tables(
    subscription int, tables oid[], condition text, search_path text, batch_size int, delivers boolean)
RETURNS SETOF replicate.table_counts
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_mend_tables';

CREATE FUNCTION replicate.retrieve_tables(
    subscription int, tables oid[], condition text, search_path text, overwrite boolean, remove boolean)
RETURNS SETOF replicate.table_counts
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_retrieve_tables';

-- Only the insert matters, and only to the output plugin.
CREATE FUNCTION replicate.mark_origin(subscription int) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO replicate.origin_marks VALUES (subscription);
    DELETE FROM replicate.origin_marks;
END;

-- Rows come back with triggers off, and in no order, so foreign keys are checked afterwards.
CREATE FUNCTION replicate.require_foreign_keys(tables oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    key record;
    is_broken boolean;
BEGIN
    FOR key IN
        SELECT conname, conrelid::regclass AS child, format(
                   'SELECT EXISTS (SELECT FROM ONLY %s c WHERE num_nulls(%s) = 0 AND NOT EXISTS'
                   ' (SELECT FROM %s%s p WHERE %s))',
                   conrelid::regclass, string_agg(format('c.%I', ca.attname), ', '),
                   CASE WHEN p.relkind = 'r' THEN 'ONLY ' END, confrelid::regclass,
                   string_agg(format('p.%I OPERATOR(%s.%s) c.%I', pa.attname, oprnamespace::regnamespace,
                                     oprname, ca.attname), ' AND ')) AS query
          FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid JOIN pg_class p ON p.oid = confrelid,
               unnest(conkey, confkey, conpfeqop) u(child_column, parent_column, operator),
               pg_attribute ca, pg_attribute pa, pg_operator o
         WHERE contype = 'f' AND convalidated AND c.relkind = 'r'
           AND (conrelid = ANY (tables) OR tables && ARRAY(SELECT replicate.descendants(ARRAY[confrelid])))
           -- Not the parts of a key that refers to a partitioned table
           AND NOT EXISTS (SELECT FROM pg_constraint whole
                            WHERE whole.oid = k.conparentid AND whole.confrelid <> k.confrelid)
           AND (ca.attrelid, ca.attnum) = (conrelid, child_column)
           AND (pa.attrelid, pa.attnum) = (confrelid, parent_column) AND o.oid = operator
         GROUP BY k.oid, conname, conrelid, confrelid, p.relkind
    LOOP
        EXECUTE key.query INTO is_broken;
        IF is_broken THEN
            PERFORM replicate.fail('foreign_key_violation',
                format('the subscriber''s rows would break foreign key %I of table %s', key.conname, key.child),
                'Resync the tables at both ends of the key together.');
        END IF;
    END LOOP;
END
$$;

-- Or the publisher would hand out the numbers of the rows that have come back.
CREATE FUNCTION replicate.advance_sequences(tables oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT DISTINCT format(
                   'SELECT setval(%1$s, reached) FROM (SELECT %2$s(%3$I) FROM ONLY %4$s) t(reached), %5$s'
                   ' WHERE reached BETWEEN %6$s AND %7$s AND sign(reached::numeric - last_value) * %8$s >= 0',
                   seqrelid, CASE WHEN seqincrement > 0 THEN 'max' ELSE 'min' END, attname, relid::regclass,
                   seqrelid::regclass, seqmin, seqmax, seqincrement)
          FROM unnest(tables) relid
          JOIN pg_attribute a ON attrelid = relid OR attrelid IN (SELECT pg_partition_ancestors(relid))
          JOIN pg_sequence ON seqrelid IN (
               SELECT objid FROM pg_depend
                WHERE classid = 'pg_class'::regclass AND (refobjid, refobjsubid) = (attrelid, attnum)
               UNION ALL
               SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
                WHERE (adrelid, adnum) = (attrelid, attnum))
         WHERE atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype)
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;

CREATE FUNCTION replicate.resync_publisher(
    subscription int, tables oid[], condition text, search_path text, overwrite boolean, remove boolean)
RETURNS SETOF replicate.table_counts
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    results replicate.table_counts[];
    written oid[];
BEGIN
    PERFORM replicate.require_rights(tables, privilege)
       FROM (VALUES ('INSERT', true), ('UPDATE', overwrite), ('DELETE', remove)) v(privilege, is_needed)
      WHERE is_needed;
    results := ARRAY(SELECT r FROM replicate.retrieve_tables(subscription, tables, condition, search_path,
                                                             overwrite, remove) r);
    written := ARRAY(SELECT relid FROM unnest(results) WHERE missing + extra + different > 0);
    PERFORM replicate.require_foreign_keys(written);
    PERFORM replicate.advance_sequences(written);
    RETURN QUERY SELECT * FROM unnest(results);
END
$$;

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
    PERFORM replicate.find_subscription(subscription) WHERE subscription IS NOT NULL;
    FOR s IN
        SELECT id, name, stopped AND NOT paused AS is_stopped,
               ARRAY(SELECT k.id FROM replicate.skip_log k WHERE k.subscription_id = st.id) AS skips,
               replicate.tables_to_check(publication_id, tables, exclude, search_path,
                                         array_agg(publication_id) OVER ()) AS chosen
          FROM replicate.subscription_settings JOIN replicate.subscription_state st USING (id)
         WHERE name = subscription OR subscription IS NULL ORDER BY name
    LOOP
        IF dry_run THEN
            results := ARRAY(SELECT r FROM replicate.compare_tables(s.id, s.chosen, condition, path, false) r);
        ELSIF backwards THEN
            results := ARRAY(SELECT r FROM replicate.resync_publisher(s.id, s.chosen, condition, path,
                                                                      overwrite, remove) r);
        ELSE
            results := ARRAY(SELECT r FROM replicate.mend_tables(s.id, s.chosen, condition, path, batch_size,
                                                                 s.is_stopped) r);
            restarted := restarted || ARRAY(SELECT s.id WHERE s.is_stopped);
        END IF;
        IF NOT dry_run THEN
            PERFORM replicate.note_resync(s.id, results, s.skips,
                                          condition IS NULL AND (NOT backwards OR overwrite AND remove));
        END IF;
        RETURN QUERY
            SELECT relid::regclass::text, CASE WHEN backwards THEN extra ELSE missing END,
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
    subscription int := replicate.claim_subscription(name);
BEGIN
    PERFORM replicate.require_original();
    UPDATE replicate.subscription_settings
       SET init = 'again', last_initial_article = (SELECT coalesce(max(id), 0) FROM replicate.publication_tables),
           trusted_head = NULL, trusted_lsn = NULL, trusted_snapshot = NULL
     WHERE id = subscription;
    UPDATE replicate.subscription_state
       SET durable_lsn = NULL, applied_lsn = NULL, loader_lsn = NULL, ready_stamp = NULL
     WHERE id = subscription;
    PERFORM replicate.clear_error(subscription);
    PERFORM replicate.forget_findings(subscription);
    UPDATE replicate.skip_log SET applied_at = now() WHERE subscription_id = subscription AND applied_at IS NULL;
    PERFORM replicate.log_event(name, 'reinitialized');
END
$$;
COMMENT ON FUNCTION replicate.reinitialize IS
    'Starts a subscription over: creates what the subscriber lacks, and mends its rows by difference.';
