-- Publications.

-- Administration takes turns, so that its checks hold until it commits.  Workers do not wait.
CREATE FUNCTION replicate.begin_administration() RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    UPDATE replicate.capture_settings SET epoch = epoch;
    SELECT replicate.restart_agent(0);
END;

-- A copy that has nobody to act on needs no adopt().
CREATE FUNCTION replicate.take_identity() RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    UPDATE replicate.capture_settings SET identity = replicate.server_identity()
     WHERE NOT EXISTS (SELECT FROM replicate.subscription_settings)
       AND NOT EXISTS (SELECT FROM replicate.dropped_subscriptions)
       AND NOT EXISTS (SELECT FROM replicate.publisher_settings) AND distributor IS NULL;
END;

CREATE FUNCTION replicate.find_publication(name text) RETURNS replicate.publication_settings
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication replicate.publication_settings;
BEGIN
    SELECT * INTO publication FROM replicate.publication_settings p WHERE p.name = find_publication.name;
    IF NOT FOUND THEN
        PERFORM replicate.refuse_dormant('publication', name);
        PERFORM replicate.fail('undefined_object', format('publication "%s" does not exist', name),
                               'The publications are listed in replicate.publications.');
    END IF;
    RETURN publication;
END
$$;

-- The same among those of remote publishers too.  Without a publisher's name, this database's come first.
CREATE FUNCTION replicate.find_offer(name text, publisher text) RETURNS replicate.offered_publications
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    source int := CASE WHEN publisher IS NOT NULL THEN (replicate.find_publisher(publisher)).id END;
    offers replicate.offered_publications[];
BEGIN
    FOR attempt IN 1..2 LOOP
        offers := ARRAY(SELECT p FROM replicate.offered_publications p
                         WHERE p.name = name AND NOT is_dropped AND (p.publisher = source OR source IS NULL)
                         ORDER BY p.publisher);
        EXIT WHEN cardinality(offers) > 0 OR attempt = 2;
        PERFORM replicate.try_refresh_offers(id) FROM replicate.publisher_settings
          WHERE id = source OR source IS NULL;
    END LOOP;

    IF cardinality(offers) = 0 THEN
        PERFORM replicate.refuse_dormant('publication', name);
        PERFORM replicate.fail('undefined_object', format('publication "%s" does not exist', name),
                               'The publications are listed in replicate.publications.');
    ELSIF cardinality(offers) > 1 AND offers[1].publisher <> 0 THEN
        PERFORM replicate.fail('ambiguous_parameter', format('several publishers have a publication "%s"', name),
                               format('Name one, as in publisher => %L.', offers[1].publisher_name));
    ELSIF offers[1].publisher = 0 AND replicate.is_distributed() THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state',
                               format('publication "%s" has a remote distributor', name),
                               format('Call this there: %s.', distributor))
           FROM replicate.capture_settings;
    END IF;
    RETURN offers[1];
END
$$;

CREATE FUNCTION replicate.require_readable(publication replicate.publication_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller pg_roles := (SELECT r FROM pg_roles r WHERE oid = replicate.caller());
BEGIN
    IF (publication.whole_database OR publication.schemas <> '{}')
       AND NOT pg_has_role(caller.oid, 'pg_read_all_data', 'USAGE') THEN
        PERFORM replicate.fail('insufficient_privilege',
            'permission denied to replicate whole schemas',
            format('List the tables, or run: GRANT pg_read_all_data TO %I;', caller.rolname));
    END IF;
    PERFORM replicate.require_rights(
        ARRAY(SELECT relid::oid FROM replicate.publication_tables WHERE publication_id = publication.id), 'SELECT');
END
$$;

-- May the caller have all of a publication sent elsewhere?
CREATE FUNCTION replicate.require_subscribable(publication int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_publisher_rights(replicate.publisher_of(publication));
    SELECT replicate.require_readable(p) FROM replicate.publication_settings p WHERE id = publication;
$$;

-- Notes what the first copy creates for the sake of the listed tables and the schemas.
CREATE FUNCTION replicate.record_needs(p replicate.publication_settings, listed oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    roots bigint[];
BEGIN
    IF p.whole_database THEN
        RETURN;
    END IF;
    roots := replicate.script_schema_contents(p.schemas) || ARRAY(
        SELECT replicate.script_key('pg_class', relid) FROM replicate.published
         WHERE publication_id = p.id AND copy_of IS NULL
           AND (p.schemas <> '{}' OR relid = ANY (ARRAY(SELECT replicate.descendants(listed)))));
    PERFORM replicate.record_objects(p.id, ARRAY(
        SELECT key FROM unnest(replicate.script_explore(roots, current_setting('server_version_num')::int, p.id))
         WHERE parent IS NULL AND refusal IS NULL AND (kind <> 'table' OR EXISTS (
             SELECT FROM replicate.descendants(ARRAY[id]) leaf
               JOIN replicate.publication_tables ON relid = leaf::regclass AND publication_id = p.id))));
END
$$;

-- Makes articles of what a publication's lists have gained, of which listed was named just now.
CREATE FUNCTION replicate.admit_tables(publication replicate.publication_settings, listed regclass[], init text)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('wrong_object_type', format('cannot publish partition %s', relid),
                          'Changes of unlogged and foreign tables are not in WAL. List the other partitions.')
      FROM replicate.unpublishable_partitions(ARRAY(SELECT replicate.descendants(listed::oid[]))) relid;
    SELECT count(*) FROM replicate.follow_tables(NULL, init);
    SELECT replicate.require_readable(publication);
    SELECT replicate.record_needs(publication, listed::oid[]);
    SELECT replicate.ensure_identity(NULL);
$$;

-- The default of search_path is evaluated where the function is called.
CREATE FUNCTION replicate.create_publication(
    name text, tables text[] DEFAULT NULL, schemas text[] DEFAULT NULL,
    kind text DEFAULT 'transactional',
    replicate_ddl boolean DEFAULT NULL, min_retention interval DEFAULT NULL,
    max_retention interval DEFAULT NULL, sync_with_backup boolean DEFAULT NULL,
    resolver text DEFAULT NULL, tracking text DEFAULT NULL, search_path name[] DEFAULT current_schemas(true))
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    publication replicate.publication_settings;
BEGIN
    PERFORM replicate.require_name('publication', name);
    PERFORM replicate.require_choice('kind', kind, 'transactional', 'snapshot', 'merge', 'peer');
    PERFORM replicate.require_publisher(more => 0, captures => kind <> 'snapshot');
    PERFORM replicate.begin_administration();
    IF EXISTS (SELECT FROM replicate.publication_settings p WHERE p.name = name) THEN
        PERFORM replicate.fail('duplicate_object', format('publication "%s" already exists', name),
                               'Choose another name, or drop it first.');
    END IF;
    PERFORM replicate.take_identity();

    INSERT INTO replicate.publication_settings (name, kind, whole_database, schemas, tables)
    VALUES (name, kind, tables IS NULL AND schemas IS NULL,
            ARRAY(SELECT DISTINCT replicate.find_schema(s) FROM unnest(schemas) s),
            ARRAY(SELECT DISTINCT replicate.find_table(t, search_path) FROM unnest(tables) t))
    RETURNING * INTO publication;
    PERFORM replicate.alter_publication(name, replicate_ddl, min_retention, max_retention, sync_with_backup,
                                        resolver => resolver, tracking => tracking, search_path => search_path);
    PERFORM replicate.admit_tables(publication, publication.tables, 'snapshot');
    PERFORM replicate.require_writable_tables(publication.id, NULL);
    PERFORM replicate.warn_of_partitions(NULL);
END
$$;
COMMENT ON FUNCTION replicate.create_publication IS
    'Publishes the listed tables and schemas or, with neither list, the whole database.';

CREATE FUNCTION replicate.drop_publication(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication int;
BEGIN
    PERFORM replicate.begin_administration();
    publication := (replicate.find_publication(name)).id;
    PERFORM replicate.fail('dependent_objects_still_exist',
                           format('publication "%s" has subscriptions', drop_publication.name),
                           'Drop them first: ' || string_agg(
                               format('SELECT replicate.drop_subscription(%L);', s.name), ' ' ORDER BY s.name))
       FROM replicate.subscription_settings s WHERE s.publication_id = publication HAVING count(*) > 0;
    DELETE FROM replicate.publication_tables WHERE publication_id = publication;
    DELETE FROM replicate.publication_settings WHERE id = publication;
END
$$;
COMMENT ON FUNCTION replicate.drop_publication IS
    'Drops a publication that has no subscriptions. The slot and the queue go with the last one.';

CREATE FUNCTION replicate.alter_publication(
    name text, replicate_ddl boolean DEFAULT NULL, min_retention interval DEFAULT NULL,
    max_retention interval DEFAULT NULL, sync_with_backup boolean DEFAULT NULL, publisher text DEFAULT NULL,
    resolver text DEFAULT NULL, tracking text DEFAULT NULL, search_path name[] DEFAULT current_schemas(true))
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    publication int;
BEGIN
    IF publisher IS NOT NULL OR NOT EXISTS (SELECT FROM replicate.publication_settings p WHERE p.name = name) THEN
        PERFORM replicate.alter_offer(replicate.find_offer(name, publisher), replicate_ddl, min_retention,
                                      max_retention, sync_with_backup);
        PERFORM replicate.refuse_option('a remote distributor''s subscribers cannot write',
                                        'Leave resolver and tracking out.')
          WHERE num_nonnulls(resolver, tracking) > 0;
        RETURN;
    END IF;
    PERFORM replicate.begin_administration();
    publication := (replicate.find_publication(name)).id;
    PERFORM replicate.fail('invalid_parameter_value',
                           format('%s must be between %s and 100 years', option, least_value),
                           'Pass an interval such as ''72 hours''.')
       FROM (VALUES ('min_retention', min_retention, '0'), ('max_retention', max_retention, '1 second')
            ) v(option, value, least_value)
      WHERE value NOT BETWEEN least_value::interval AND interval '100 years';
    PERFORM replicate.fail('feature_not_supported',
                           'retention and sync_with_backup do not apply to a snapshot publication',
                           'Leave them out.')
       FROM replicate.publication_settings p
      WHERE p.id = publication AND p.kind = 'snapshot'
        AND (coalesce(min_retention, max_retention) IS NOT NULL OR sync_with_backup);
    UPDATE replicate.publication_settings p
       SET replicate_ddl = coalesce(replicate_ddl, p.replicate_ddl),
           min_retention = coalesce(min_retention, p.min_retention),
           max_retention = coalesce(max_retention, p.max_retention),
           sync_with_backup = coalesce(sync_with_backup, p.sync_with_backup)
     WHERE p.id = publication;
    PERFORM replicate.set_rule(publication, 0, resolver, tracking, search_path);
    PERFORM replicate.require_writable_options(publication);
    PERFORM replicate.restart_agent(s.id) FROM replicate.subscription_settings s WHERE s.publication_id = publication;
END
$$;
COMMENT ON FUNCTION replicate.alter_publication IS 'Changes the options that are given.';
