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

-- Sending a table elsewhere is reading it, and not only the rows that a policy would show.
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
    PERFORM replicate.fail('insufficient_privilege', format('permission denied for table %s', t.relid),
                           'Only a role that can read all rows of a table may replicate it.')
       FROM replicate.publication_tables t JOIN pg_class c ON c.oid = t.relid
      WHERE t.publication_id = publication.id AND NOT caller.rolsuper
        AND (NOT has_table_privilege(caller.oid, c.oid, 'SELECT')
             OR c.relrowsecurity AND NOT caller.rolbypassrls
                AND NOT pg_has_role(caller.oid, c.relowner, 'USAGE'));
END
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
    PERFORM replicate.require_publisher(new_agents => 0);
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
    PERFORM replicate.follow_tables(NULL);
    PERFORM replicate.require_readable(publication);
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
