-- Keeps what a distributor knows of a publisher up to date.  Once the publisher is added, only its
-- queue writer stores any of that, so it waits for no session, and descriptions arrive in order.

CREATE FUNCTION replicate.write_claim(source int) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'token', token, 'epoch', epoch, 'lineage', lineage,
        'distributor', format('database %I at %s', current_database(),
                              substring(replicate.server_identity() FROM 'host .*?, port \d+(?=,)')),
        'watermark', greatest(watermark, replicate.queue_head(source)),
        'versions', ARRAY(SELECT DISTINCT server_version
                            FROM replicate.subscription_settings JOIN replicate.subscription_state USING (id)
                           WHERE replicate.publisher_of(publication_id) = source AND server_version IS NOT NULL))
      FROM replicate.publisher_settings JOIN replicate.publisher_state USING (id)
      JOIN replicate.capture_state ON publisher = id, replicate.capture_settings
     WHERE id = source
$$;

CREATE VIEW replicate.remote_subscriptions AS
SELECT s.id, s.name, publication_id, publisher
  FROM replicate.subscription_settings s JOIN replicate.remote_publications p ON p.id = publication_id;

-- Agents store the lineage on their subscribers before they send anything of a new run.
CREATE FUNCTION replicate.follow_run(source int, new_run timestamptz, new_lineage jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE replicate.publisher_state
       SET run = new_run, lineage = new_lineage, rewound_in = NULL,
           described_after = NULL, described_lsn = NULL, digest = NULL
     WHERE id = source AND (run, lineage) IS DISTINCT FROM (new_run, new_lineage);
    IF FOUND THEN
        PERFORM replicate.restart_agent(id) FROM replicate.remote_subscriptions WHERE publisher = source;
    END IF;
END
$$;

/*
 * Empties the queue of a publisher that has been restored, and so uses its LSNs again.  Returns false
 * while that would destroy the last copy of a transaction, unless adopt() has been called since.
 */
CREATE FUNCTION replicate.discard_queue(source int) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE replicate.publisher_state SET rewound_in = epoch FROM replicate.capture_settings
     WHERE id = source AND rewound_in IS NULL;
    IF EXISTS (SELECT FROM replicate.publisher_state, replicate.capture_settings
                WHERE id = source AND rewound_in >= epoch)
       AND EXISTS (SELECT FROM replicate.delivery_state d, replicate.backlog_report(publisher, source_id, applied_lsn)
                    WHERE publisher = source GROUP BY publication_id HAVING min(transactions) > 0) THEN
        RETURN false;
    END IF;
    PERFORM replicate.reset_queue(source);
    UPDATE replicate.capture_state SET last_gap = 'The publisher has been restored.', gap_at = clock_timestamp()
     WHERE publisher = source;
    PERFORM replicate.log_event(NULL, 'gap', format('Publisher "%s" has been restored.', name))
       FROM replicate.publisher_settings WHERE id = source;
    RETURN true;
END
$$;

CREATE FUNCTION replicate.store_versions(source int, offers jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM replicate.remote_versions WHERE publisher = source;
    INSERT INTO replicate.remote_versions
    SELECT source, id, options, CASE WHEN is_portable THEN offers ->> 'dialect' END, (offers ->> 'parameter')::oid
      FROM jsonb_to_recordset(offers -> 'versions')
           v(id bigint, options replicate.article_options, is_portable boolean)
$$;

-- Returns whether any have changed.
CREATE FUNCTION replicate.store_articles(publication int, articles jsonb) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    listed replicate.remote_articles[] := ARRAY(
        SELECT jsonb_populate_record(NULL::replicate.remote_articles, a || jsonb_build_object('publication_id', publication))
          FROM jsonb_array_elements(articles) a);
    changed replicate.remote_articles[] := ARRAY(
        SELECT l FROM unnest(listed) l EXCEPT SELECT a FROM replicate.remote_articles a WHERE publication_id = publication);
BEGIN
    INSERT INTO replicate.requested_checks (subscription_id, relid, mends)
    SELECT s.id, relid, false
      FROM unnest(changed) c JOIN replicate.remote_articles known USING (publication_id, relid)
      JOIN replicate.subscription_settings s USING (publication_id)
     WHERE c.rewritten_at > coalesce(known.rewritten_at, '-infinity');

    DELETE FROM replicate.remote_articles
     WHERE publication_id = publication
       AND (relid IN (SELECT relid FROM unnest(changed)) OR relid NOT IN (SELECT relid FROM unnest(listed)));
    IF NOT FOUND AND cardinality(changed) = 0 THEN
        RETURN false;
    END IF;
    INSERT INTO replicate.remote_articles SELECT * FROM unnest(changed);
    RETURN true;
END
$$;

-- The publisher could not check a change of its articles against the subscriptions, which are here.
CREATE FUNCTION replicate.stop_if_unsuitable(subscription int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    advice text;
BEGIN
    PERFORM replicate.require_distinct_targets(subscription), replicate.require_fitting_options(subscription);
EXCEPTION WHEN duplicate_object OR feature_not_supported THEN
    GET STACKED DIAGNOSTICS advice = PG_EXCEPTION_HINT;
    UPDATE replicate.subscription_state st
       SET stopped = true, last_error = SQLERRM, hint = advice, error_code = SQLSTATE, error_at = now(),
           command = format('SELECT replicate.resume_subscription(%L);', s.name)
      FROM replicate.subscription_settings s WHERE s.id = subscription AND st.id = s.id;
END
$$;

-- Returns its id here, and whether its options or articles have changed.
CREATE FUNCTION replicate.store_offer(source int, offer jsonb, OUT publication int, OUT has_changed boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
DECLARE
    new replicate.remote_publications := jsonb_populate_record(NULL::replicate.remote_publications, offer);
    old replicate.remote_publications;
BEGIN
    SELECT * INTO old FROM replicate.remote_publications
     WHERE (publisher, source_id, name) = (source, new.source_id, new.name);
    new.id := coalesce(old.id, nextval('replicate.publication_settings_id_seq'));
    new.publisher := source;
    has_changed := new IS DISTINCT FROM old;
    INSERT INTO replicate.remote_publications SELECT new.* WHERE has_changed
        ON CONFLICT (id) DO UPDATE
       SET (kind, replicate_ddl, min_retention, max_retention, sync_with_backup, has_joins, articles_stamp, sequences,
            is_dropped) = (new.kind, new.replicate_ddl, new.min_retention, new.max_retention, new.sync_with_backup,
                           new.has_joins, new.articles_stamp, new.sequences, false);
    publication := new.id;
    has_changed := replicate.store_articles(publication, offer -> 'articles') OR has_changed;
END
$$;

CREATE FUNCTION replicate.digest_of_offers(offers jsonb) RETURNS text LANGUAGE sql IMMUTABLE
RETURN md5((offers - '{after, lsn, administered}'::text[])::text);

-- While an administrator's transaction is open, it may hold a new subscription to one of them.
CREATE FUNCTION replicate.forget_dropped_offers(source int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM replicate.capture_settings
      WHERE EXISTS (SELECT FROM replicate.remote_publications WHERE publisher = source AND is_dropped)
        FOR SHARE SKIP LOCKED;
    IF FOUND THEN
        DELETE FROM replicate.remote_publications p
         WHERE publisher = source AND is_dropped
           AND NOT EXISTS (SELECT FROM replicate.subscription_settings WHERE publication_id = p.id);
    END IF;
END
$$;

-- Takes what describe_offers() returns, and tells the agents what the same change would on the publisher.
CREATE FUNCTION replicate.store_offers(source int, offers jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    new_digest CONSTANT text := replicate.digest_of_offers(offers);
    known replicate.publisher_state := (SELECT s FROM replicate.publisher_state s WHERE id = source);
    stored int[];
    changed int[];
BEGIN
    UPDATE replicate.publisher_state
       SET described_after = (offers ->> 'after')::pg_lsn, described_lsn = (offers ->> 'lsn')::pg_lsn,
           digest = new_digest, administered = offers ->> 'administered'
     WHERE id = source;
    IF known.digest = new_digest THEN
        RETURN;
    END IF;

    INSERT INTO replicate.remote_upstreams AS r VALUES (source, offers -> 'upstream')
        ON CONFLICT (publisher) DO UPDATE SET upstream = excluded.upstream WHERE r.upstream <> excluded.upstream;
    PERFORM replicate.store_versions(source, offers);
    SELECT coalesce(array_agg(publication), '{}'), array_agg(publication) FILTER (WHERE has_changed) INTO stored, changed
      FROM jsonb_array_elements(offers -> 'publications') offer, replicate.store_offer(source, offer);
    UPDATE replicate.remote_publications SET is_dropped = true WHERE publisher = source AND id <> ALL (stored);
    PERFORM replicate.forget_dropped_offers(source);
    DELETE FROM replicate.remote_sequences s
     WHERE publisher = source AND relid NOT IN (
         SELECT (q ->> 'relid')::oid FROM replicate.remote_publications, jsonb_array_elements(sequences) q
          WHERE publisher = source);

    PERFORM replicate.announce_ddl(to_agents => true), replicate.restart_agent(0);
    PERFORM replicate.stop_if_unsuitable(id), replicate.restart_agent(id) FROM replicate.subscription_settings
      WHERE publication_id = ANY (changed) AND known.administered <> offers ->> 'administered';
END
$$;

CREATE FUNCTION replicate.store_sequences(source int, moved jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO replicate.remote_sequences
    SELECT source, relid, value, is_called, logged_at, pg_current_wal_insert_lsn()
      FROM jsonb_populate_recordset(NULL::replicate.remote_sequences, moved)
        ON CONFLICT (publisher, relid) DO UPDATE
       SET (value, is_called, logged_at, stored_at)
           = (excluded.value, excluded.is_called, excluded.logged_at, excluded.stored_at);
END
$$;

CREATE FUNCTION replicate.await_offers(source int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    start CONSTANT timestamptz := clock_timestamp();
    lsn CONSTANT pg_lsn := replicate.ask_publisher(source, 'SELECT replicate.request_description()');
BEGIN
    PERFORM replicate.require_original();
    PERFORM replicate.fail('serialization_failure',
                           'the publications have changed since this transaction took its snapshot',
                           'Try again in a new transaction.')
      WHERE current_setting('transaction_isolation') IN ('repeatable read', 'serializable');
    WHILE EXISTS (SELECT FROM replicate.publisher_state
                   WHERE id = source AND (described_after >= lsn) IS NOT TRUE) LOOP
        -- A queue writer that has failed comes back within five seconds.
        PERFORM replicate.fail('cannot_connect_now',
                               format('capture has not brought the latest publications of publisher "%s"', name),
                               CASE state WHEN 'paused' THEN 'Run: SELECT replicate.resume_capture();'
                                          ELSE coalesce(hint, 'See replicate.capture_status.') END, last_error)
           FROM replicate.capture_health JOIN replicate.publisher_settings ON id = publisher
          WHERE publisher = source AND clock_timestamp() - start >
                    CASE state WHEN 'paused' THEN '0' WHEN 'retrying' THEN '10 s' ELSE interval '1 min' END;
        PERFORM pg_sleep(0.02);
    END LOOP;
END
$$;

-- For calls that must see what has just been done on the publisher.
CREATE FUNCTION replicate.refresh_offers(source int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    offers CONSTANT jsonb := replicate.ask_publisher(source, 'SELECT replicate.describe_offers()');
    known replicate.publisher_state := (SELECT s FROM replicate.publisher_state s WHERE id = source);
BEGIN
    IF known.added_in = pg_current_xact_id_if_assigned() THEN
        PERFORM replicate.store_offers(source, offers);
    ELSIF known.digest IS DISTINCT FROM replicate.digest_of_offers(offers) THEN
        PERFORM replicate.await_offers(source);
    END IF;
END
$$;

CREATE FUNCTION replicate.try_refresh_offers(source int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.refresh_offers(source);
EXCEPTION WHEN connection_exception OR admin_shutdown OR crash_shutdown OR cannot_connect_now THEN
    RAISE NOTICE USING MESSAGE = SQLERRM;
END
$$;

-- The publisher writes DDL for the versions that subscribers are known to have.
CREATE FUNCTION replicate.report_version() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.ask_publisher(publisher, 'SELECT replicate.note_versions(ARRAY[$1::int])',
                                    ARRAY[NEW.server_version::text])
       FROM replicate.remote_subscriptions WHERE id = NEW.id;
    RETURN NULL;
END
$$;
CREATE TRIGGER report_version AFTER UPDATE OF server_version ON replicate.subscription_state
    FOR EACH ROW EXECUTE FUNCTION replicate.report_version();
ALTER TABLE replicate.subscription_state ENABLE ALWAYS TRIGGER report_version;
