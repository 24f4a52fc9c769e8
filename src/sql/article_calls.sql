-- Adding, altering and dropping articles.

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

-- Sends subscribers what a change of articles means for their schema, whatever replicate_ddl says.
CREATE FUNCTION replicate.announce_change(publication int, what text, event jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.enter_ddl_gate();
    SELECT count(*) FROM replicate.emit_record(publication, event || jsonb_build_object(
               'id', gen_random_uuid(), 'tag', 'ARTICLE', 'text', '-- ' || what, 'by_superuser', true))
     WHERE EXISTS (SELECT FROM replicate.subscription_settings WHERE publication_id = publication);
$$;

CREATE FUNCTION replicate.store_options(publication int, table_id regclass, o replicate.article_options) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.refuse_option(
                format('table %s shares its rows with table %s, which has options already', table_id, relid::regclass),
                'Options hold for a table and all its partitions and children.  Change them there.')
       FROM replicate.article_settings
      WHERE publication_id = publication AND relid <> table_id AND NOT o IS NULL
        AND relid IN (SELECT ancestor FROM replicate.ancestors(table_id) UNION SELECT replicate.descendants(ARRAY[table_id::oid]));
    DELETE FROM replicate.article_settings WHERE (publication_id, relid) = (publication, table_id);
    INSERT INTO replicate.article_settings SELECT publication, table_id, o WHERE NOT o IS NULL;
END
$$;

-- The layouts that bring the columns of subscribers' tables from one set of options to another.
CREATE FUNCTION replicate.reshape(publication int, table_id regclass, old replicate.article_options, new replicate.article_options)
RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[] := ARRAY(SELECT replicate.descendants(ARRAY[table_id::oid]));
    is_moved boolean := coalesce(old.target, '') <> coalesce(new.target, '');
    before jsonb := (SELECT jsonb_object_agg(relid, layout) FROM replicate.article_layouts
                      WHERE publication_id = publication AND relid = ANY (tables));
BEGIN
    IF replicate.is_reshaping(old) <> replicate.is_reshaping(new) AND NOT is_moved AND cardinality(tables) > 1
        AND EXISTS (SELECT FROM replicate.subscription_settings WHERE publication_id = publication)
    THEN
        PERFORM replicate.fail('feature_not_supported',
            format('cannot give or take the column list of table %s, which has partitions or children on subscribers', table_id),
            'Give it another target in the same call.');
    END IF;
    DELETE FROM replicate.article_layouts WHERE publication_id = publication AND relid = ANY (tables);
    PERFORM replicate.refresh_layouts(publication, tables);

    -- Under another name it is another table, which the loader creates.
    RETURN (SELECT jsonb_agg(jsonb_build_object('relid', t.relid, 'old', coalesce(before -> t.relid::text, whole),
                                                'new', coalesce(l.layout, whole)))
              FROM unnest(tables) t(relid)
              LEFT JOIN replicate.article_layouts l ON (l.publication_id, l.relid) = (publication, t.relid),
                   replicate.copy_layout(t.relid, NULL, NULL) whole
             WHERE NOT (is_moved AND t.relid = table_id) AND old.columns IS DISTINCT FROM new.columns
               AND num_nonnulls(before -> t.relid::text, l.layout) > 0);
END
$$;

CREATE FUNCTION replicate.alter_table_article(publication int, table_id regclass, old replicate.article_options, new replicate.article_options)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[] := ARRAY(SELECT replicate.descendants(ARRAY[table_id::oid]));
    family oid[] := ARRAY(SELECT replicate.join_family(publication, tables));
BEGIN
    PERFORM replicate.require_rights(tables, 'SELECT');

    -- Changes are judged by the options of their time, so no transaction may have some of each.
    PERFORM replicate.lock_tables(tables::regclass[], 'SHARE');
    PERFORM replicate.store_options(publication, table_id, new);
    PERFORM replicate.refresh_versions(tables, mends => false);
    PERFORM replicate.require_sound_articles(publication);
    PERFORM replicate.announce_change(publication, format('the options of table %s change', table_id), jsonb_strip_nulls(
        jsonb_build_object('tables', tables, 'layouts', replicate.reshape(publication, table_id, old, new))));
    PERFORM replicate.record_needs(p, ARRAY[table_id::oid]) FROM replicate.publication_settings p WHERE id = publication;
    IF (old.target, old.columns, old.filter, old.join_parent, old.join_columns, old.parent_columns)
        IS DISTINCT FROM (new.target, new.columns, new.filter, new.join_parent, new.join_columns, new.parent_columns)
        OR EXISTS (SELECT FROM (VALUES (old.on_insert, new.on_insert), (old.on_update, new.on_update), (old.on_delete, new.on_delete)) v(was, will)
                    WHERE was = 'ignore' AND will IS NULL)
    THEN
        PERFORM replicate.mend_articles(publication, tables || family);
    END IF;
    PERFORM replicate.ensure_identity(tables || ARRAY(SELECT replicate.join_family(publication, tables)));
    PERFORM replicate.require_distinct_targets(id), replicate.restart_agent(id)
       FROM replicate.subscription_settings WHERE publication_id = publication;
END
$$;

CREATE FUNCTION replicate.add_table_article(p replicate.publication_settings, table_id regclass, o replicate.article_options, init text)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    last_article bigint := (SELECT coalesce(max(id), 0) FROM replicate.publication_tables);
    tables oid[] := ARRAY(SELECT replicate.descendants(ARRAY[table_id::oid]));
BEGIN
    PERFORM replicate.store_options(p.id, table_id, o);
    UPDATE replicate.publication_settings SET tables = publication_settings.tables || table_id WHERE id = p.id RETURNING * INTO p;
    PERFORM replicate.admit_tables(p, ARRAY[table_id], init);
    PERFORM replicate.require_sound_articles(p.id);
    PERFORM replicate.record_objects(p.id, replicate.copy_needs(relid, new)) FROM replicate.refresh_layouts(p.id, tables);
    PERFORM replicate.check_new_articles(id, last_article) FROM replicate.subscription_settings WHERE publication_id = p.id;

    -- The loader follows a child only together with its parents.
    PERFORM replicate.mend_articles(p.id, tables) WHERE o.join_parent IS NOT NULL;
END
$$;

-- A view, a materialized view, a sequence or a routine.
CREATE FUNCTION replicate.list_object(p replicate.publication_settings, key bigint, replicate_execution boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    version int := current_setting('server_version_num');
    o replicate.script_object := replicate.script_describe(key, version);
    needed replicate.script_object[];
BEGIN
    IF o.kind NOT IN ('view', 'materialized view', 'sequence', 'function', 'procedure', 'aggregate')
        OR NOT replicate.is_user_schema((parse_ident(o.schema))[1]::name) OR replicate.script_creator(replicate.script_class(key), o.id) <> key
    THEN
        PERFORM replicate.fail('wrong_object_type', format('cannot publish %s', o.label),
            'An article is a table, view, materialized view, sequence or routine that is not the system''s or an extension''s.');
    ELSIF NOT pg_has_role(replicate.caller(), o.owner, 'USAGE') THEN
        PERFORM replicate.fail('insufficient_privilege', format('must be owner of %s', o.label), 'Ask its owner to publish it.');
    END IF;
    PERFORM replicate.refuse_option(format('%s is no procedure', o.label), 'Only the calls of procedures can be replicated.')
      WHERE replicate_execution AND o.kind <> 'procedure';
    needed := replicate.script_refuse_copies(replicate.script_explore(ARRAY[key], version, p.id), p.id);
    PERFORM replicate.fail('object_not_in_prerequisite_state', format('%s needs %s, which is not published as it is', o.label, n.label),
                           coalesce(n.refusal, 'Add that first.'))
       FROM unnest(needed) n WHERE n.refusal IS NOT NULL OR n.kind = 'table';

    PERFORM replicate.record_objects(p.id, ARRAY(SELECT n.key FROM unnest(needed) n WHERE n.parent IS NULL));
    INSERT INTO replicate.publication_objects AS known
    VALUES (o.id, replicate.script_class(key), p.id, true, coalesce(replicate_execution, false))
        ON CONFLICT (objid, classid, publication_id) DO UPDATE
       SET is_listed = true, replicates_execution = coalesce(replicate_execution, known.replicates_execution);
    PERFORM replicate.require_sound_articles(p.id);
    PERFORM replicate.announce_change(p.id, format('%s is published', o.label), jsonb_build_object('listed', ARRAY[key]));
END
$$;

-- Is it listed, or does it come with its schema or parent?  Else NULL.
CREATE FUNCTION replicate.membership(p replicate.publication_settings, key bigint) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        WHEN NOT replicate.is_table(key) THEN CASE
            WHEN EXISTS (SELECT FROM replicate.publication_objects WHERE is_listed
                            AND (objid, classid, publication_id) = (id, replicate.script_class(key), p.id)) THEN 'listed'
            WHEN replicate.is_in_scope(p.id, key) THEN 'included' END
        WHEN id::regclass = ANY (p.tables) THEN 'listed'
        WHEN EXISTS (SELECT FROM replicate.ancestors(id) JOIN pg_class c ON c.oid = ancestor
                      WHERE p.whole_database OR relnamespace = ANY (p.schemas) OR ancestor::regclass = ANY (p.tables))
          OR EXISTS (SELECT FROM replicate.publication_tables WHERE (relid, publication_id) = (id::regclass, p.id))
            THEN 'included' END
      FROM replicate.script_oid(key) id
$$;

CREATE FUNCTION replicate.define_article(
    publication text, object text, is_new boolean, columns text[], row_filter text, target text, init text,
    on_insert text, on_update text, on_delete text, replicate_execution boolean, join_filter text, search_path name[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key bigint := replicate.find_object(object, search_path);
    label text := (SELECT type || ' ' || identity FROM pg_identify_object(replicate.script_class(key), replicate.script_oid(key), 0));
    has_options boolean := num_nonnulls(columns, row_filter, target, on_insert, on_update, on_delete, join_filter) > 0;
    p replicate.publication_settings;
    membership text;
    table_id regclass;
    old replicate.article_options;
    new replicate.article_options;
BEGIN
    PERFORM replicate.require_choice('init', init, 'snapshot', 'nosync');
    PERFORM replicate.begin_administration();
    p := replicate.find_publication(publication);
    membership := replicate.membership(p, key);
    IF is_new AND (membership = 'listed' OR membership = 'included' AND replicate.is_table(key) AND NOT has_options) THEN
        PERFORM replicate.fail('duplicate_object', format('%s is already in publication "%s"', label, p.name),
            'The articles are listed in replicate.articles, and replicate.alter_article() changes their options.');
    ELSIF NOT is_new AND membership IS NULL THEN
        PERFORM replicate.fail('undefined_object', format('%s is not in publication "%s"', label, p.name),
                               'Add it with replicate.add_article().');
    END IF;

    IF NOT replicate.is_table(key) THEN
        PERFORM replicate.refuse_option(format('%s has no rows to filter, rename or load', label), 'Leave the options for tables out.')
          WHERE has_options OR init <> 'snapshot';
        PERFORM replicate.list_object(p, key, replicate_execution);
        RETURN;
    END IF;
    PERFORM replicate.refuse_option(format('%s is no procedure', label), 'Leave replicate_execution out.') WHERE replicate_execution;
    table_id := replicate.find_table(object, search_path);
    old := (SELECT options FROM replicate.article_settings WHERE (publication_id, relid) = (p.id, table_id));
    new := replicate.parse_options(old, table_id, columns, row_filter, target, join_filter, on_insert, on_update, on_delete, search_path);
    IF membership IS NULL THEN
        PERFORM replicate.add_table_article(p, table_id, new, init);
    ELSE
        PERFORM replicate.alter_table_article(p.id, table_id, old, new);
    END IF;
END
$$;

CREATE FUNCTION replicate.add_article(
    publication text, object text, columns text[] DEFAULT NULL, row_filter text DEFAULT NULL, target text DEFAULT NULL,
    init text DEFAULT 'snapshot', on_insert text DEFAULT NULL, on_update text DEFAULT NULL, on_delete text DEFAULT NULL,
    replicate_execution boolean DEFAULT NULL, join_filter text DEFAULT NULL, search_path name[] DEFAULT current_schemas(true))
RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.define_article(publication, object, true, columns, row_filter, target, init,
                                    on_insert, on_update, on_delete, replicate_execution, join_filter, search_path)
$$;
COMMENT ON FUNCTION replicate.add_article IS
    'Adds a table, view, sequence or routine to a publication. Subscribers load it while the rest keeps flowing.';

CREATE FUNCTION replicate.alter_article(
    publication text, object text, columns text[] DEFAULT NULL, row_filter text DEFAULT NULL, target text DEFAULT NULL,
    on_insert text DEFAULT NULL, on_update text DEFAULT NULL, on_delete text DEFAULT NULL,
    replicate_execution boolean DEFAULT NULL, join_filter text DEFAULT NULL, search_path name[] DEFAULT current_schemas(true))
RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.define_article(publication, object, false, columns, row_filter, target, 'snapshot',
                                    on_insert, on_update, on_delete, replicate_execution, join_filter, search_path)
$$;
COMMENT ON FUNCTION replicate.alter_article IS
    'Changes the options that are given; an empty value removes one. Subscribers get only the difference.';

CREATE FUNCTION replicate.drop_table_article(p replicate.publication_settings, table_id regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    leaving oid[];
BEGIN
    UPDATE replicate.publication_settings SET tables = array_remove(tables, table_id) WHERE id = p.id RETURNING * INTO p;
    leaving := ARRAY(SELECT replicate.descendants(ARRAY[table_id::oid])
                     EXCEPT SELECT replicate.descendants(p.tables::oid[])
                     EXCEPT SELECT oid FROM pg_class WHERE relnamespace = ANY (p.schemas));
    PERFORM replicate.fail('dependent_objects_still_exist',
                format('table %s has options that hold for table %s, which stays published', table_id, relid::regclass),
                'Drop that article first, or remove the options with replicate.alter_article().')
       FROM replicate.published WHERE (publication_id, origin) = (p.id, table_id) AND relid <> ALL (leaving);
    DELETE FROM replicate.publication_tables WHERE publication_id = p.id AND relid::oid = ANY (leaving);
    DELETE FROM replicate.article_settings WHERE publication_id = p.id AND relid = ANY (leaving);
    DELETE FROM replicate.article_layouts WHERE publication_id = p.id AND relid = ANY (leaving);
    DELETE FROM replicate.publication_objects
     WHERE (publication_id, classid) = (p.id, 'pg_class'::regclass) AND objid = ANY (leaving);
    PERFORM replicate.require_sound_joins(p.id);
END
$$;

CREATE FUNCTION replicate.drop_article(publication text, object text, search_path name[] DEFAULT current_schemas(true))
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key bigint := replicate.find_object(object, search_path);
    id oid := replicate.script_oid(key);
    p replicate.publication_settings;
BEGIN
    PERFORM replicate.begin_administration();
    p := replicate.find_publication(publication);
    IF replicate.membership(p, key) IS DISTINCT FROM 'listed' OR replicate.is_table(key)
        AND (SELECT p.whole_database OR relnamespace = ANY (p.schemas) FROM pg_class WHERE oid = id)
    THEN
        PERFORM replicate.fail('undefined_object', format('%s %s is not in publication "%s" by name alone', type, identity, p.name),
                               'Only a listed article can be dropped, not one that comes with its schema or parent.')
           FROM pg_identify_object(replicate.script_class(key), id, 0);
    ELSIF replicate.is_table(key) THEN
        PERFORM replicate.drop_table_article(p, id);
    ELSE
        DELETE FROM replicate.publication_objects WHERE (objid, classid, publication_id) = (id, replicate.script_class(key), p.id);
    END IF;
    PERFORM replicate.restart_agent(s.id) FROM replicate.subscription_settings s WHERE s.publication_id = p.id;
END
$$;
COMMENT ON FUNCTION replicate.drop_article IS
    'Takes a listed article out of a publication. Subscribers keep their copy as it is.';
