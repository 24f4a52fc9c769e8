-- A publisher's side of remote distribution.

CREATE FUNCTION replicate.serve(request bytea, service text, time_zone text, date_style text, interval_style text)
RETURNS bytea LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_serve';

CREATE FUNCTION replicate.mark_wal() RETURNS pg_lsn LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_mark_wal';

-- The distributor's queue writer is sent a description that is made after the LSN that this returns.
CREATE FUNCTION replicate.request_description() RETURNS pg_lsn
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_request_description';

CREATE FUNCTION replicate.protocol(OUT protocol bigint, OUT format bigint)
LANGUAGE c IMMUTABLE AS 'MODULE_PATHNAME', 'replicate_protocol';

-- Every release must answer this with the first two columns.
CREATE FUNCTION replicate.greet_distributor(OUT protocol bigint, OUT format bigint, OUT origin text, OUT run timestamptz)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT p.*, replicate.origin(), pg_postmaster_start_time() FROM replicate.protocol() p
$$;

-- Raises an error unless the distributor with that token can have this database.  NULL is a new one.
CREATE FUNCTION replicate.require_claimable(token uuid) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_publisher(more => 0, captures => true);
    SELECT replicate.fail('object_in_use', format('the publisher has a distributor already: %s', distributor),
        'Drop the publisher there. If that is gone for good, run on the publisher: SELECT replicate.drop_distributor();')
      FROM replicate.capture_settings WHERE distributor IS NOT NULL AND distributor_token IS DISTINCT FROM token;
    SELECT replicate.fail('object_in_use', format('the publisher delivers subscription "%s" itself', s.name),
        'Drop its subscriptions, and make them on the distributor with init => ''nosync''.')
      FROM replicate.subscription_settings s JOIN replicate.publication_settings p ON p.id = publication_id;
$$;

-- Takes what write_claim() returns.  is_rewound says that the queue has what this database has lost.
CREATE FUNCTION replicate.accept_claim(claim jsonb, OUT lineage jsonb, OUT is_rewound boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = UTC AS $$
DECLARE
    token CONSTANT uuid := claim ->> 'token';
    claimed_epoch CONSTANT bigint := claim ->> 'epoch';
    name CONSTANT text := claim ->> 'distributor';
BEGIN
    IF NOT EXISTS (SELECT FROM replicate.capture_settings
                    WHERE (distributor, distributor_token, distributor_epoch) = (name, token, claimed_epoch)) THEN
        PERFORM replicate.begin_administration();
        PERFORM replicate.require_claimable(token);
        PERFORM replicate.fail('object_not_in_prerequisite_state',
                               format('another copy of this distributor has been adopted: %s', distributor),
                               'If this one is to be the distributor, run here: SELECT replicate.adopt();')
           FROM replicate.capture_settings WHERE distributor_epoch > claimed_epoch;
        PERFORM replicate.take_identity();
        UPDATE replicate.capture_settings
           SET distributor = name, distributor_token = token, distributor_epoch = claimed_epoch;
        PERFORM replicate.log_event(NULL, 'distributed', name);
    END IF;
    PERFORM replicate.require_original();
    PERFORM replicate.fail('object_not_in_prerequisite_state', 'capture is paused',
                           'On the publisher, run: SELECT replicate.resume_capture();')
       FROM replicate.capture_settings WHERE paused;
    PERFORM replicate.note_versions(ARRAY(SELECT jsonb_array_elements_text(claim -> 'versions')::int));

    PERFORM replicate.note_run();
    lineage := (SELECT jsonb_agg(r ORDER BY id) FROM replicate.server_runs r);
    is_rewound := claim ->> 'watermark' IS NOT NULL
        AND ((claim ->> 'watermark')::pg_lsn <= replicate.shared_until(claim -> 'lineage')) IS NOT TRUE;
END
$$;

CREATE FUNCTION replicate.note_versions(versions int[]) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    UPDATE replicate.capture_settings
       SET distributed_versions = ARRAY(SELECT DISTINCT unnest(distributed_versions || versions))
     WHERE NOT versions <@ distributed_versions;
END;

-- Once this database's queue writer has gone.
CREATE FUNCTION replicate.begin_distribution() RETURNS void LANGUAGE sql
BEGIN ATOMIC
    SELECT replicate.reset_queue(0)
     WHERE EXISTS (SELECT FROM replicate.queue_segments WHERE publisher = 0 AND state <> 'empty')
        OR EXISTS (SELECT FROM replicate.capture_state WHERE publisher = 0 AND last_error IS NOT NULL);
END;

/*
 * Objects from OID 10000 on are made by initdb or by users, and differ between servers.  A value of
 * a type such as regconfig may be any of those.
 */
CREATE FUNCTION replicate.is_portable_filter(filter text) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT NOT EXISTS (
        SELECT FROM regexp_matches(filter, ':(\w*(?:id|oid|Oid|type|typeid|opno|opnos|opfamilies|collids))\M'
                                           ' ((?:\(o)?[\d ]+)', 'g') m,
                    regexp_matches(m[2], '\d+', 'g') n
         WHERE n[1]::bigint >= 10000 AND n[1]::oid <> 'replicate.parameter(text)'::regprocedure
            OR m[1] ~ 'type' AND n[1]::oid IN (SELECT oid FROM pg_type WHERE typname ~ '^_?(reg|aclitem)'))
$$;

-- All that a distributor keeps of the publications: see mirror.sql.
CREATE FUNCTION replicate.describe_offers() RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres SET TimeZone = UTC
SET jit = off AS $$
DECLARE
    start CONSTANT pg_lsn := pg_current_wal_insert_lsn();
    offers jsonb;
BEGIN
    SELECT jsonb_build_object(
        'publications', ARRAY(
            SELECT to_jsonb(p) || jsonb_build_object(
                'articles_stamp', replicate.articles_stamp(p.id),
                'sequences', ARRAY(SELECT s FROM replicate.published_sequences(p.id) s ORDER BY relid, feeds),
                'articles', ARRAY(SELECT to_jsonb(a) || jsonb_build_object('rewritten_at', rewritten_at)
                                    FROM replicate.offered_articles(p.id) a
                                    LEFT JOIN replicate.table_rewrites USING (relid) ORDER BY a.id))
              FROM replicate.offered_publications p WHERE publisher = 0 ORDER BY id),
        'versions', ARRAY(
            SELECT jsonb_build_object('id', id, 'options', options,
                                      'is_portable', replicate.is_portable_filter((options).filter))
              FROM replicate.article_versions ORDER BY id),
        'dialect', replicate.filter_dialect(), 'parameter', 'replicate.parameter(text)'::regprocedure::oid,
        'administered', xmin::text, 'upstream', replicate.own_upstream())
      INTO offers FROM replicate.capture_settings;
    RETURN offers || jsonb_build_object('after', start, 'lsn', replicate.mark_wal());
END
$$;

CREATE FUNCTION replicate.drop_distributor() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.begin_administration();
    SELECT replicate.fail('undefined_object', 'this database has no remote distributor',
                          'On a distributor, use replicate.drop_publisher().')
     WHERE NOT replicate.is_distributed();
    SELECT replicate.log_event(NULL, 'no longer distributed', distributor) FROM replicate.capture_settings;
    UPDATE replicate.capture_settings
       SET distributor = NULL, distributor_token = NULL, distributor_epoch = NULL, distributed_versions = '{}';
    DELETE FROM replicate.table_rewrites;
    SELECT replicate.restart_capture();
$$;
COMMENT ON FUNCTION replicate.drop_distributor IS
    'On a publisher whose remote distributor is gone for good, stops keeping WAL for it.';
