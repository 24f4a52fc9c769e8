-- Comparing a subscriber with the publisher.

CREATE TYPE replicate.table_counts AS (
    relid oid, publisher_rows bigint, subscriber_rows bigint, missing bigint, extra bigint, different bigint);

-- Returns nothing, but raises what a comparison would before it begins.
CREATE FUNCTION replicate.check_tables(subscription int, tables oid[], condition text, search_path text)
RETURNS SETOF replicate.table_counts
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_check_tables';

CREATE FUNCTION replicate.compare_tables(
    subscription int, tables oid[], condition text, search_path text, only_counts boolean)
RETURNS SETOF replicate.table_counts
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_compare_tables';

CREATE FUNCTION replicate.list_differences(subscription int, tables oid[], condition text, search_path text)
RETURNS TABLE (key text, kind text, publisher_row text, subscriber_row text)
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_list_differences';

CREATE FUNCTION replicate.path_text(search_path name[]) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN (SELECT string_agg(quote_ident(schema), ', ') FROM unnest(search_path) schema);

-- The tables with the rows of the named ones.  Each name must stand for some in these publications.
CREATE FUNCTION replicate.published_tables(publications int[], names text[], search_path name[])
RETURNS oid[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    named regclass;
    found_tables oid[];
    tables oid[] := '{}';
BEGIN
    FOR named IN SELECT replicate.find_relation(n, search_path) FROM unnest(names) n LOOP
        found_tables := ARRAY(
            SELECT relid::oid FROM replicate.publication_tables
             WHERE publication_id = ANY (publications)
               AND relid = ANY (ARRAY(SELECT replicate.descendants(ARRAY[named::oid]))));
        IF found_tables = '{}' THEN
            PERFORM replicate.fail('undefined_object', format('table %s is not published to that subscriber', named),
                                   'The published tables are listed in replicate.articles.');
        END IF;
        tables := tables || found_tables;
    END LOOP;
    RETURN tables;
END
$$;

-- NULL chooses all the publication's tables.
CREATE FUNCTION replicate.choose_tables(publication int, chosen oid[], excluded oid[]) RETURNS oid[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[] := ARRAY(
        SELECT relid::oid FROM replicate.publication_tables
         WHERE publication_id = publication AND (chosen IS NULL OR relid::oid = ANY (chosen))
           AND relid::oid <> ALL (excluded)
         ORDER BY relid::text COLLATE "C");
BEGIN
    PERFORM replicate.require_rights(tables, 'SELECT');
    RETURN tables;
END
$$;

CREATE FUNCTION replicate.find_tables_to_check(
    publication int, tables text[], exclude text[], search_path name[], among int[])
RETURNS oid[]
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.choose_tables(
        publication,
        CASE WHEN tables IS NOT NULL THEN replicate.published_tables(among, tables, search_path) END,
        replicate.published_tables(among, exclude, search_path))
$$;

CREATE FUNCTION replicate.tables_to_check(publication int, tables text[], exclude text[], search_path name[],
                                          among int[] DEFAULT NULL)
RETURNS oid[]
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_publisher_rights(replicate.publisher_of(publication));
    SELECT replicate.ask_publication(publication,
        'SELECT replicate.find_tables_to_check($1::int, $2::text[], $3::text[], $4::name[], $5::int[])',
        ARRAY[tables::text, exclude::text, search_path::text,
              ARRAY(SELECT source_id FROM replicate.offered_publications
                     WHERE id = ANY (among || publication) AND publisher = replicate.publisher_of(publication)
              )::text])::oid[]
$$;

-- Only a look at all of a table can say that less of it differs than was known.
CREATE FUNCTION replicate.note_drift(subscription int, table_id oid, differing bigint, is_complete boolean)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM replicate.table_drift
     WHERE subscription_id = subscription AND relid = table_id AND differing = 0 AND is_complete;
    DELETE FROM replicate.requested_checks
     WHERE subscription_id = subscription AND relid = table_id AND problem IS NOT NULL
       AND differing = 0 AND is_complete;
    INSERT INTO replicate.table_drift AS known SELECT subscription, table_id, differing WHERE differing > 0
        ON CONFLICT (subscription_id, relid)
        DO UPDATE SET rows = CASE WHEN is_complete THEN differing ELSE greatest(differing, known.rows) END;
$$;

CREATE FUNCTION replicate.validate(
    subscription text, tables text[] DEFAULT NULL, exclude text[] DEFAULT NULL, condition text DEFAULT NULL,
    method text DEFAULT 'checksum', search_path name[] DEFAULT current_schemas(true))
RETURNS TABLE (table_name text, publisher_rows bigint, subscriber_rows bigint, missing bigint, extra bigint,
               different bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    s replicate.subscription_settings;
    counts replicate.table_counts;
BEGIN
    IF replicate.is_pulled(subscription) THEN
        RETURN QUERY SELECT * FROM jsonb_to_recordset(replicate.forward(subscription, 'validate', jsonb_build_object(
            'tables', tables, 'exclude', exclude, 'condition', condition, 'method', method,
            'search_path', search_path))
        ) r(table_name text, publisher_rows bigint, subscriber_rows bigint, missing bigint, extra bigint,
            different bigint);
        RETURN;
    END IF;
    s := replicate.find_subscription(subscription);
    PERFORM replicate.require_choice('method', method, 'checksum', 'count');
    FOR counts IN
        SELECT * FROM replicate.compare_tables(
            s.id, replicate.tables_to_check(s.publication_id, tables, exclude, search_path), condition,
            replicate.path_text(search_path), method = 'count')
    LOOP
        SELECT replicate.table_name(s.publication_id, counts.relid), counts.publisher_rows,
               counts.subscriber_rows, counts.missing, counts.extra, counts.different
          INTO table_name, publisher_rows, subscriber_rows, missing, extra, different;
        RETURN NEXT;
        PERFORM replicate.report_orphans(s.id, counts.relid);
        CONTINUE WHEN current_setting('transaction_read_only')::boolean;
        INSERT INTO replicate.validation_log (subscription, table_name, method, condition, publisher_rows,
                                              subscriber_rows, missing, extra, different)
        VALUES (subscription, table_name, method, condition, publisher_rows, subscriber_rows, missing, extra,
                different);

        -- Between refreshes, a snapshot publication's subscriber is meant to differ.
        CONTINUE WHEN EXISTS (SELECT FROM replicate.due_refreshes d WHERE d.subscription = s.id);
        PERFORM replicate.note_drift(s.id, counts.relid,
                                     coalesce(missing + extra + different, (
                SELECT abs(publisher_rows - subscriber_rows) * (NOT ignores_rows)::int
                  FROM replicate.offered_articles(s.publication_id) WHERE relid = counts.relid)),
                                     condition IS NULL AND method = 'checksum');
    END LOOP;
END
$$;
COMMENT ON FUNCTION replicate.validate IS
    'Counts the rows that a subscriber lacks, has too many of, or has with other values.';

CREATE FUNCTION replicate.diff(
    subscription text, table_name text, condition text DEFAULT NULL,
    search_path name[] DEFAULT current_schemas(true))
RETURNS TABLE (key jsonb, kind text, publisher_row jsonb, subscriber_row jsonb)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT d.key::jsonb, d.kind, d.publisher_row::jsonb, d.subscriber_row::jsonb
      FROM replicate.find_subscription(subscription) s,
           replicate.list_differences(
               s.id, replicate.tables_to_check(s.publication_id, ARRAY[table_name], NULL, search_path),
               condition, replicate.path_text(search_path)) d
     WHERE NOT replicate.is_pulled(subscription)
    UNION ALL
    SELECT * FROM jsonb_to_recordset(replicate.forward(subscription, 'diff', jsonb_build_object(
                      'table_name', table_name, 'condition', condition, 'search_path', search_path))
                  ) r(key jsonb, kind text, publisher_row jsonb, subscriber_row jsonb)
     WHERE replicate.is_pulled(subscription)
     ORDER BY 1, 2
$$;
COMMENT ON FUNCTION replicate.diff IS 'Lists the rows in which a table differs on a subscriber.';

CREATE VIEW replicate.validations AS
SELECT id, subscription, at, table_name, method, condition, publisher_rows, subscriber_rows, missing, extra,
       different
  FROM replicate.validation_log;
COMMENT ON VIEW replicate.validations IS 'The results of past validations, one row for each table.';

-- The validator's two steps.

CREATE FUNCTION replicate.plan_checks(subscription int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH due AS (
        UPDATE replicate.subscription_state st SET validated_at = now()
          FROM replicate.subscription_settings s
         WHERE s.id = subscription AND st.id = s.id AND st.validated_at + s.validate_every <= now()
        RETURNING s.publication_id)
    INSERT INTO replicate.requested_checks (subscription_id, relid, mends)
    SELECT subscription, relid, false FROM due JOIN replicate.offered_tables USING (publication_id)
$$;

-- Returns whether there was a check to run.  One that fails shows in the status, and is tried again.
CREATE FUNCTION replicate.run_next_check(subscription int) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.subscription_settings;
    table_id oid;
    requests bigint[];
    must_mend boolean;
    advice text;
BEGIN
    SELECT * INTO s FROM replicate.subscription_settings WHERE id = subscription;
    SELECT relid, array_agg(id), bool_or(mends) OR s.auto_resync INTO table_id, requests, must_mend
      FROM replicate.requested_checks
     WHERE subscription_id = subscription
       AND relid = (SELECT relid FROM replicate.requested_checks
                     WHERE subscription_id = subscription AND not_before <= now() ORDER BY id LIMIT 1)
     GROUP BY relid;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    BEGIN
        IF EXISTS (SELECT FROM replicate.offered_tables WHERE (publication_id, relid) = (s.publication_id, table_id))
           AND subscription NOT IN (SELECT d.subscription FROM replicate.due_refreshes d) THEN
            PERFORM FROM replicate.validate(s.name, ARRAY[replicate.table_name(s.publication_id, table_id)])
              WHERE missing + extra + different > 0;
            -- What was skipped on purpose must not come back by itself.
            IF FOUND AND must_mend AND NOT EXISTS (
                   SELECT FROM replicate.skip_log
                    WHERE subscription_id = s.id AND applied_at IS NULL AND table_id = ANY (relids)) THEN
                PERFORM replicate.resync(s.name, ARRAY[replicate.table_name(s.publication_id, table_id)]);
            END IF;
        END IF;
        DELETE FROM replicate.requested_checks WHERE id = ANY (requests);
    EXCEPTION WHEN OTHERS THEN
        GET STACKED DIAGNOSTICS advice = PG_EXCEPTION_HINT;
        DELETE FROM replicate.requested_checks WHERE id = ANY (requests[2:]);
        UPDATE replicate.requested_checks
           SET not_before = now() + interval '1 min', problem = SQLERRM, error_code = SQLSTATE,
               hint = nullif(advice, ''),
               mends = must_mend
         WHERE id = requests[1];
    END;
    RETURN true;
END
$$;
