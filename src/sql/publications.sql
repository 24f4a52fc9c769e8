-- Publications.

-- Administration takes turns, so that its checks hold until it commits.  Workers do not wait.
CREATE FUNCTION replicate.begin_administration() RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    UPDATE replicate.capture_settings SET epoch = epoch;
    SELECT replicate.restart_agent(0);
END;

CREATE FUNCTION replicate.find_publication(name text) RETURNS replicate.publication_settings
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication replicate.publication_settings;
BEGIN
    SELECT * INTO publication FROM replicate.publication_settings p WHERE p.name = find_publication.name;
    IF NOT FOUND THEN
        PERFORM replicate.fail('undefined_object', format('publication "%s" does not exist', name),
                               'The publications are listed in replicate.publications.');
    END IF;
    RETURN publication;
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

-- Makes articles of what a publication's lists have gained, of which listed was named just now.
CREATE FUNCTION replicate.admit_tables(publication replicate.publication_settings, listed regclass[], init text)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('wrong_object_type', format('cannot publish partition %s', relid),
                          'Changes of unlogged and foreign tables are not in WAL. List the other partitions.')
      FROM replicate.unpublishable_partitions(ARRAY(SELECT replicate.descendants(listed::oid[]))) relid;
    SELECT replicate.follow_tables(NULL, init);
    SELECT replicate.require_readable(publication);
    SELECT replicate.ensure_identity(NULL);
$$;

-- The default of search_path is evaluated where the function is called.
CREATE FUNCTION replicate.create_publication(
    name text, tables text[] DEFAULT NULL, schemas text[] DEFAULT NULL,
    kind text DEFAULT 'transactional', search_path name[] DEFAULT current_schemas(true))
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    publication replicate.publication_settings;
BEGIN
    PERFORM replicate.require_name('publication', name);
    PERFORM replicate.require_choice('kind', kind, 'transactional');
    PERFORM replicate.require_publisher(more => 0);
    PERFORM replicate.begin_administration();
    IF EXISTS (SELECT FROM replicate.publication_settings p WHERE p.name = name) THEN
        PERFORM replicate.fail('duplicate_object', format('publication "%s" already exists', name),
                               'Choose another name, or drop it first.');
    END IF;
    UPDATE replicate.capture_settings SET identity = replicate.server_identity()
     WHERE NOT EXISTS (SELECT FROM replicate.subscription_settings)
       AND NOT EXISTS (SELECT FROM replicate.dropped_subscriptions);

    INSERT INTO replicate.publication_settings (name, whole_database, schemas, tables)
    VALUES (name, tables IS NULL AND schemas IS NULL,
            ARRAY(SELECT DISTINCT replicate.find_schema(s) FROM unnest(schemas) s),
            ARRAY(SELECT DISTINCT replicate.find_table(t, search_path) FROM unnest(tables) t))
    RETURNING * INTO publication;
    PERFORM replicate.admit_tables(publication, publication.tables, 'snapshot');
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

CREATE FUNCTION replicate.add_article(
    publication text, object text, init text DEFAULT 'snapshot', search_path name[] DEFAULT current_schemas(true))
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    listed regclass := replicate.find_table(object, search_path);
    p replicate.publication_settings;
    last_article bigint;
BEGIN
    PERFORM replicate.require_choice('init', init, 'snapshot', 'nosync');
    PERFORM replicate.begin_administration();
    p := replicate.find_publication(publication);
    IF listed = ANY (p.tables)
       OR EXISTS (SELECT FROM replicate.publication_tables WHERE relid = listed AND publication_id = p.id) THEN
        PERFORM replicate.fail('duplicate_object', format('table %s is already in publication "%s"', listed, p.name),
                               'The published tables are listed in replicate.articles.');
    END IF;
    last_article := (SELECT coalesce(max(id), 0) FROM replicate.publication_tables);
    UPDATE replicate.publication_settings SET tables = tables || listed WHERE id = p.id RETURNING * INTO p;
    PERFORM replicate.admit_tables(p, ARRAY[listed], init);
    PERFORM replicate.check_new_articles(id, last_article)
       FROM replicate.subscription_settings WHERE publication_id = p.id;
END
$$;
COMMENT ON FUNCTION replicate.add_article IS
    'Adds a table to a publication. Subscribers load it while their other tables keep flowing.';

-- A subscriber that cannot be asked now says what is wrong in its status later.
CREATE FUNCTION replicate.check_new_articles(subscription int, after_article bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.require_publisher(more => 1);
    PERFORM replicate.require_distinct_targets(subscription);
    PERFORM replicate.check_subscription(subscription, after_article)
      WHERE NOT EXISTS (SELECT FROM replicate.server_fault);
EXCEPTION WHEN connection_exception THEN
    RAISE NOTICE USING MESSAGE = SQLERRM;
END
$$;

CREATE FUNCTION replicate.drop_article(
    publication text, object text, search_path name[] DEFAULT current_schemas(true))
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    listed regclass := replicate.find_relation(object, search_path);
    p replicate.publication_settings;
BEGIN
    PERFORM replicate.begin_administration();
    p := replicate.find_publication(publication);
    IF listed <> ALL (p.tables)
       OR (SELECT p.whole_database OR relnamespace = ANY (p.schemas) FROM pg_class WHERE oid = listed) THEN
        PERFORM replicate.fail('undefined_object',
            format('table %s is not in publication "%s" by name alone', listed, p.name),
            'Only a listed table can be dropped, not one that comes with its schema or parent.');
    END IF;
    UPDATE replicate.publication_settings SET tables = array_remove(tables, listed) WHERE id = p.id
    RETURNING * INTO p;
    DELETE FROM replicate.publication_tables
     WHERE publication_id = p.id
       AND relid::oid IN (SELECT replicate.descendants(ARRAY[listed::oid])
                          EXCEPT SELECT replicate.descendants(p.tables::oid[])
                          EXCEPT SELECT oid FROM pg_class WHERE relnamespace = ANY (p.schemas));
END
$$;
COMMENT ON FUNCTION replicate.drop_article IS
    'Takes a listed table out of a publication. Subscribers keep their copy as it is.';
