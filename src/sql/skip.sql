-- Skipping a transaction for one subscriber, and making it good later.

CREATE FUNCTION replicate.describe_transaction(subscription int, lsn pg_lsn)
RETURNS TABLE (relid oid, name text, commands bigint)
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_describe_transaction';

CREATE FUNCTION replicate.halt_delivery(subscription int) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_halt_delivery';

CREATE FUNCTION replicate.ask_position(subscription int) RETURNS pg_lsn
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_ask_position';

CREATE FUNCTION replicate.mend_skipped(
    subscription int, tables oid[], condition text, search_path text, batch_size int, lsn pg_lsn)
RETURNS SETOF replicate.table_counts
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_mend_skipped';

CREATE FUNCTION replicate.read_ddl(publication int, lsn pg_lsn, publisher int) RETURNS SETOF text
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_read_ddl';

-- DDL can be left out if the subscriber has its effect anyway, or no pending row relies on that.
CREATE FUNCTION replicate.require_needless_ddl(subscription int, lsn pg_lsn, skipped text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    s replicate.subscription_settings :=
        (SELECT s FROM replicate.subscription_settings s WHERE s.id = subscription);
    r record;
BEGIN
    FOR r IN
        WITH later AS MATERIALIZED (
            SELECT name, min(t.lsn) AS first_lsn
              FROM replicate.pending_transactions(s.name) t, jsonb_object_keys(t.tables) name
             WHERE t.lsn > lsn OR t.lsn = lsn AND name <> ALL (skipped) GROUP BY name)
        SELECT DISTINCT q.what, q.lacks, later.*
          FROM replicate.offered_publications p, replicate.read_ddl(p.source_id, lsn, p.publisher) record,
               jsonb_populate_recordset(NULL::replicate.ddl_requirement, record::jsonb -> 'requirements') q
          JOIN later ON later.name = ANY (q.names)
         WHERE p.id = s.publication_id
    LOOP
        IF replicate.ask_subscriber(s.dsn, s.needs_password, format('SELECT %s AS lacks', r.lacks))::jsonb
           -> 'lacks'
        THEN
            PERFORM replicate.fail('dependent_objects_still_exist',
                format('cannot skip the DDL of transaction %s, which later rows need', lsn),
                'Make that change on the subscriber by hand first, or skip only some tables'' rows.',
                format('Transaction %s has rows of table %s, and the subscriber lacks %s.',
                       r.first_lsn, r.name, r.what));
        END IF;
    END LOOP;
END
$$;

CREATE FUNCTION replicate.require_undelivered(lsn pg_lsn, applied_lsn pg_lsn) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('object_not_in_prerequisite_state',
                          format('transaction %s has already been delivered', lsn),
                          'Only those that replicate.pending_transactions() lists can be skipped.')
     WHERE lsn <= applied_lsn
$$;

-- Ends the agent's work, and keeps the next one waiting until this transaction is over.  Only then
-- does the subscriber's answer hold.  If it cannot be asked, a needless skip does no harm.
CREATE FUNCTION replicate.stop_before(subscription int, lsn pg_lsn) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.halt_delivery(subscription);
    BEGIN
        PERFORM replicate.require_undelivered(lsn, replicate.ask_position(subscription));
    EXCEPTION WHEN connection_exception THEN
        RAISE NOTICE 'the subscriber cannot be asked whether it already has the transaction'
            USING DETAIL = SQLERRM;
    END;
END
$$;

CREATE FUNCTION replicate.skip_transaction(
    subscription text, lsn pg_lsn, tables text[] DEFAULT NULL, search_path name[] DEFAULT current_schemas(true))
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    target int;
    touched oid[];
    chosen oid[];
    skip replicate.skip_log;
BEGIN
    IF replicate.is_pulled(subscription) THEN
        PERFORM replicate.forward_at_commit(subscription, 'skip_transaction', jsonb_build_object(
            'lsn', lsn, 'tables', tables, 'search_path', search_path));
        RETURN;
    END IF;
    target := replicate.claim_subscription(subscription);
    touched := ARRAY(SELECT relid FROM replicate.describe_transaction(target, lsn));
    PERFORM replicate.require_original();
    IF touched = '{}' THEN
        PERFORM replicate.fail('undefined_object',
            format('%s is no pending transaction of subscription "%s"',
                   coalesce(lsn::text, 'NULL'), subscription),
            format('Take the LSN from: SELECT * FROM replicate.pending_transactions(%L);', subscription),
            (SELECT 'It has been skipped already.' FROM replicate.skip_log k
              WHERE k.subscription_id = target AND k.lsn = lsn LIMIT 1));
    END IF;
    PERFORM replicate.require_undelivered(lsn, applied_lsn) FROM replicate.delivery_state WHERE id = target;
    chosen := replicate.choose_touched(replicate.publisher_of(publication_id), touched, tables, search_path)
                FROM replicate.subscription_settings WHERE id = target;
    IF chosen = '{}' THEN
        PERFORM replicate.fail('invalid_parameter_value', 'no table is named',
                               'Leave tables out to skip them all.');
    END IF;
    IF replicate.record_relid('DDL') = ANY (chosen) THEN
        PERFORM replicate.require_needless_ddl(target, lsn, ARRAY(
            SELECT name FROM replicate.describe_transaction(target, lsn) WHERE relid = ANY (chosen)));
    END IF;
    PERFORM replicate.stop_before(target, lsn);

    INSERT INTO replicate.skip_log (subscription_id, lsn, relids, tables, commands, is_last_part)
    SELECT target, lsn, array_agg(relid), array_agg(name ORDER BY name), sum(commands), chosen @> touched
      FROM replicate.describe_transaction(target, lsn) WHERE relid = ANY (chosen)
    RETURNING * INTO skip;
    PERFORM replicate.clear_error(target) FROM replicate.subscription_state
      WHERE id = target AND error_lsn = lsn;
    PERFORM replicate.log_event(subscription, 'skipped',
        format('%s commands of transaction %s in %s', skip.commands, lsn, array_to_string(skip.tables, ', ')));
END
$$;
COMMENT ON FUNCTION replicate.skip_transaction IS
    'Keeps a pending transaction, or some tables'' part of it, from one subscriber.';

/*
 * A subscriber keeps a note of its open skips, since a restore can take them from this server.  Records
 * those again that delivery has passed and that are not known here, and returns the new note.
 */
CREATE FUNCTION replicate.recall_skips(subscription int, note jsonb, delivered pg_lsn) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = UTC AS $$
DECLARE
    noted CONSTANT replicate.skip_log[] :=
        ARRAY(SELECT n FROM jsonb_populate_recordset(NULL::replicate.skip_log, note) n);
    skip replicate.skip_log;
    open_skips replicate.skip_log[];
    times timestamptz[];
BEGIN
    FOR skip IN
        INSERT INTO replicate.skip_log (subscription_id, lsn, relids, tables, commands, is_last_part, skipped_at)
        SELECT subscription, lsn, relids, tables, commands, is_last_part, skipped_at FROM unnest(noted)
         WHERE lsn <= delivered AND skipped_at NOT IN (
                   SELECT skipped_at FROM replicate.skip_log WHERE subscription_id = subscription
                   UNION SELECT unnest(noted_skips) FROM replicate.subscription_state WHERE id = subscription)
        RETURNING *
    LOOP
        PERFORM replicate.log_event(name, 'skipped', format(
                    '%s commands of transaction %s in %s, as the subscriber recalls after a restore',
                    skip.commands, skip.lsn, array_to_string(skip.tables, ', ')))
           FROM replicate.subscription_settings WHERE id = subscription;
    END LOOP;

    open_skips := ARRAY(SELECT k FROM replicate.skip_log k
                         WHERE subscription_id = subscription AND applied_at IS NULL ORDER BY id);
    -- The log drops old skips that have been made good, which the note may still have.
    times := ARRAY(SELECT DISTINCT skipped_at FROM unnest(noted || open_skips) ORDER BY 1);
    UPDATE replicate.subscription_state SET noted_skips = times WHERE id = subscription AND noted_skips <> times;
    RETURN to_jsonb(open_skips);
END
$$;

-- Closes those of the skips that delivery has passed and of whose tables none is left to mend.
CREATE FUNCTION replicate.close_skips(subscription int, skips bigint[], mended oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH closed AS (
        UPDATE replicate.skip_log k SET applied_at = clock_timestamp()
          FROM replicate.delivery_state d
         WHERE k.id = ANY (skips) AND d.id = subscription AND k.applied_at IS NULL AND k.lsn <= d.applied_lsn
           AND NOT EXISTS (SELECT FROM replicate.offered_tables
                            WHERE publication_id = d.publication_id AND relid::oid = ANY (k.relids)
                              AND relid::oid <> ALL (mended))
        RETURNING d.name, k.lsn)
    SELECT count(replicate.log_event(name, 'made good', format('transaction %s', lsn))::text) FROM closed
$$;

CREATE FUNCTION replicate.apply_skipped(subscription text, lsn pg_lsn DEFAULT NULL, batch_size int DEFAULT 5000)
RETURNS TABLE (table_name text, inserted bigint, updated bigint, deleted bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    s replicate.subscription_settings;
    skips replicate.skip_log[];
    skip replicate.skip_log;
    tables oid[];
    results replicate.table_counts[] := '{}';
BEGIN
    IF replicate.is_pulled(subscription) THEN
        RETURN QUERY SELECT * FROM jsonb_to_recordset(replicate.forward(
            subscription, 'apply_skipped', jsonb_build_object('lsn', lsn, 'batch_size', batch_size))
        ) r(table_name text, inserted bigint, updated bigint, deleted bigint);
        RETURN;
    END IF;
    s := replicate.find_subscription(subscription);
    skips := ARRAY(
        SELECT k FROM replicate.skip_log k
         WHERE k.subscription_id = s.id AND k.applied_at IS NULL AND (k.lsn = lsn OR lsn IS NULL) ORDER BY k.lsn);
    PERFORM replicate.require_resync_options(subscription, batch_size, 'to_subscriber', false, false, false);
    IF cardinality(skips) = 0 AND lsn IS NOT NULL THEN
        PERFORM replicate.fail('undefined_object',
            format('subscription "%s" has no open skip of transaction %s', subscription, lsn),
            'The skips are listed in replicate.skipped_transactions.');
    END IF;
    PERFORM replicate.require_publisher_rights(replicate.publisher_of(s.publication_id));
    PERFORM replicate.lock_direction(s.id, backwards => false);
    FOREACH skip IN ARRAY skips LOOP
        tables := replicate.ask_publication(
            s.publication_id, $q$SELECT replicate.choose_tables($1::int, $2::oid[], '{}')$q$, ARRAY[skip.relids::text]);
        results := results || ARRAY(
            SELECT r FROM replicate.mend_skipped(s.id, tables, NULL, NULL, batch_size, skip.lsn) r);

        -- Children may have come or gone with the skipped rows.
        tables := replicate.ask_publication(s.publication_id, $q$SELECT replicate.choose_tables(
            $1::int, ARRAY(SELECT replicate.join_family($1::int, $2::oid[])), '{}')$q$, ARRAY[tables::text]);
        results := results || ARRAY(
            SELECT r FROM replicate.mend_tables(s.id, tables, NULL, NULL, batch_size, false) r
             WHERE tables <> '{}');
    END LOOP;
    PERFORM replicate.close_skips(s.id, ARRAY(SELECT id FROM unnest(skips)),
                                  ARRAY(SELECT relid FROM unnest(results)));
    PERFORM replicate.reduce_drift(s.id, results, false);
    RETURN QUERY
        SELECT replicate.table_name(s.publication_id, relid), sum(missing)::bigint,
               sum(different)::bigint, sum(extra)::bigint
          FROM unnest(results) GROUP BY 1 ORDER BY 1;
END
$$;
COMMENT ON FUNCTION replicate.apply_skipped IS
    'Gives the rows that skipped transactions touched their current values on the subscriber.';

CREATE VIEW replicate.skipped_transactions AS
SELECT s.name AS subscription, k.lsn, k.tables, k.commands, k.skipped_at, k.applied_at
  FROM replicate.skip_log k JOIN replicate.subscription_settings s ON s.id = k.subscription_id;
COMMENT ON VIEW replicate.skipped_transactions IS 'What has been skipped, and when it was made good.';
