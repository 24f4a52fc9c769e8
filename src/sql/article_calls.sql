-- Adding, altering and dropping articles.

-- A subscriber that cannot be asked now says what is wrong in its status later.
CREATE FUNCTION replicate.check_new_articles(subscription int, after_article bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.require_publisher(more => 1);
    PERFORM replicate.require_distinct_targets(subscription);
    PERFORM replicate.require_no_loop(subscription);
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
     WHERE replicate.may_have_subscribers(publication);
$$;

CREATE FUNCTION replicate.store_options(publication int, table_id regclass, o replicate.article_options)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.refuse_option(
                format('table %s shares its rows with table %s, which has options already',
                       table_id, relid::regclass),
                'Options hold for a table and all its partitions and children.  Change them there.')
       FROM replicate.article_settings
      WHERE publication_id = publication AND relid <> table_id AND NOT o IS NULL
        AND relid IN (SELECT ancestor FROM replicate.ancestors(table_id)
                      UNION SELECT replicate.descendants(ARRAY[table_id::oid]));
    DELETE FROM replicate.article_settings WHERE (publication_id, relid) = (publication, table_id);
    INSERT INTO replicate.article_settings SELECT publication, table_id, o WHERE NOT o IS NULL;
END
$$;

-- The layouts that bring subscribers' tables from one set of options to another.
CREATE FUNCTION replicate.reshape(
    publication int, table_id regclass, old replicate.article_options, new replicate.article_options)
RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[] := ARRAY(SELECT replicate.descendants(ARRAY[table_id::oid]));
    own_name text := replicate.qualified_name(table_id);
    is_moved boolean := coalesce(old.target, own_name) <> coalesce(new.target, own_name);
    before jsonb := (SELECT jsonb_object_agg(relid, layout) FROM replicate.article_layouts
                      WHERE publication_id = publication AND relid = ANY (tables));
BEGIN
    IF replicate.is_reshaping(old) <> replicate.is_reshaping(new) AND NOT is_moved AND cardinality(tables) > 1
        AND replicate.may_have_subscribers(publication)
    THEN
        PERFORM replicate.fail('feature_not_supported',
            format('cannot give or take the column list of table %s, which has partitions or children',
                   table_id),
            'Give it another target in the same call.');
    END IF;
    DELETE FROM replicate.article_layouts WHERE publication_id = publication AND relid = ANY (tables);
    PERFORM replicate.refresh_layouts(publication, tables);

    -- Under another name it is another table, which the loader creates.
    RETURN (SELECT jsonb_agg(jsonb_build_object('relid', t.relid, 'old', coalesce(was, whole),
                                                'new', coalesce(l.layout, whole)))
              FROM unnest(tables) t(relid)
              LEFT JOIN replicate.article_layouts l ON (l.publication_id, l.relid) = (publication, t.relid),
                   replicate.copy_layout(t.relid, NULL, NULL) whole,
                   LATERAL (SELECT before -> t.relid::text) b(was)
             WHERE NOT (is_moved AND t.relid = table_id) AND was IS DISTINCT FROM l.layout);
END
$$;

-- Do subscribers' rows have to be compared after this change of options?
CREATE FUNCTION replicate.changes_rows(old replicate.article_options, new replicate.article_options)
RETURNS boolean LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(old) - routines IS DISTINCT FROM to_jsonb(new) - routines
        OR EXISTS (SELECT FROM unnest(routines) r
                    WHERE to_jsonb(old) ->> r = 'ignore' AND to_jsonb(new) ->> r IS NULL)
      FROM (VALUES (ARRAY['on_insert', 'on_update', 'on_delete'])) v(routines)
$$;

CREATE FUNCTION replicate.alter_table_article(
    publication int, table_id regclass, old replicate.article_options, new replicate.article_options)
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
    PERFORM replicate.announce_change(publication, format('the options of table %s change', table_id),
        jsonb_strip_nulls(jsonb_build_object(
            'tables', tables, 'layouts', replicate.reshape(publication, table_id, old, new))));
    PERFORM replicate.record_needs(p, ARRAY[table_id::oid])
       FROM replicate.publication_settings p WHERE id = publication;
    PERFORM replicate.record_objects(publication, replicate.copy_needs(relid, layout))
       FROM replicate.article_layouts WHERE publication_id = publication AND relid = ANY (tables);
    PERFORM replicate.mend_articles(publication, tables || family) WHERE replicate.changes_rows(old, new);
    PERFORM replicate.ensure_identity(tables || ARRAY(SELECT replicate.join_family(publication, tables)));
    PERFORM replicate.require_distinct_targets(id), replicate.require_no_loop(id), replicate.restart_agent(id)
       FROM replicate.subscription_settings WHERE publication_id = publication;
END
$$;

CREATE FUNCTION replicate.add_table_article(
    p replicate.publication_settings, table_id regclass, o replicate.article_options, init text)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    last_article bigint := (SELECT coalesce(max(id), 0) FROM replicate.publication_tables);
    tables oid[] := ARRAY(SELECT replicate.descendants(ARRAY[table_id::oid]));
BEGIN
    PERFORM replicate.store_options(p.id, table_id, o);
    PERFORM replicate.require_sound_joins(p.id);
    UPDATE replicate.publication_settings s SET tables = s.tables || table_id WHERE id = p.id
    RETURNING * INTO p;
    PERFORM replicate.admit_tables(p, ARRAY[table_id], init);
    PERFORM replicate.require_sound_articles(p.id);
    PERFORM replicate.record_objects(p.id, replicate.copy_needs(relid, new))
       FROM replicate.refresh_layouts(p.id, tables);
    PERFORM replicate.check_new_articles(id, last_article)
       FROM replicate.subscription_settings WHERE publication_id = p.id;

    -- The loader follows a child only together with its parents.
    PERFORM replicate.mend_articles(p.id, tables) WHERE o.join_parent IS NOT NULL;
END
$$;

CREATE FUNCTION replicate.words_of(code text) RETURNS SETOF name LANGUAGE sql IMMUTABLE ROWS 20
SET search_path = pg_catalog, pg_temp AS $$
    SELECT DISTINCT coalesce(replace(m[1], '""', '"'), lower(m[2]))::name
      FROM regexp_matches(code, '"((?:[^"]|"")+)"|(\w+)', 'g') m
$$;

/*
 * Says why a call might do something else on a subscriber, or returns NULL.  This goes by the words
 * of its body, and of the functions and triggers that those name, so it may see too much.
 */
CREATE FUNCTION replicate.replay_obstacle(procedure oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    WITH RECURSIVE code(routine, body) AS (
        SELECT oid, coalesce(pg_get_function_sqlbody(oid), prosrc) FROM pg_proc WHERE oid = procedure
        UNION
        SELECT p.oid, coalesce(pg_get_function_sqlbody(p.oid), prosrc)
          FROM code, replicate.words_of(body) word, LATERAL (
              SELECT oid FROM pg_proc WHERE proname = word AND oid >= 16384
              UNION ALL
              SELECT tgfoid FROM pg_class c JOIN pg_trigger ON tgrelid = c.oid
               WHERE relname = word AND tgfoid >= 16384) used(id)
          JOIN pg_proc p ON p.oid = used.id AND provolatile <> 'i'
    ), texts(body) AS (
        SELECT body FROM code
        UNION
        SELECT coalesce(pg_get_expr(adbin, adrelid), 'nextval()')
          FROM code, replicate.words_of(body) word JOIN pg_class c ON relname = word
          JOIN pg_attribute ON attrelid = c.oid AND (atthasdef OR attidentity <> '')
          LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
         WHERE body ~* '\m(insert|default)\M' AND EXISTS (
             SELECT FROM replicate.descendants(ARRAY[c.oid]) leaf
               JOIN replicate.publication_tables ON relid = leaf::regclass))
    SELECT format('It may use %s.', upper(m[1])) FROM texts, regexp_match(body,
               '\m(commit|rollback|call|do(?!\s+(?:nothing|update))|create|alter|drop|localtime(?:stamp)?'
               '|current_(?:date|time|timestamp|user|role)|session_user'
               '|(?:now|(?:transaction|statement)_timestamp|current_setting)(?=\s*\())\M', 'i') m
     WHERE m IS NOT NULL
    UNION ALL
    SELECT format('It may call %s(), which is volatile.', proname)
      FROM texts, regexp_matches(lower(body), '(\w+)\s*\(', 'g') m JOIN pg_proc ON proname = m[1]::name
      JOIN pg_language l ON l.oid = prolang
     WHERE provolatile = 'v' AND lanname NOT IN ('sql', 'plpgsql')
    UNION ALL
    SELECT format('It may use temporary table %I.', relname)
      FROM code, replicate.words_of(body) word
      JOIN pg_class ON (relname, relnamespace) = (word, pg_my_temp_schema())
    UNION ALL
    SELECT format('It runs code in language %s.', lanname)
      FROM code JOIN pg_proc p ON p.oid = routine JOIN pg_language l ON l.oid = prolang
     WHERE lanname NOT IN ('sql', 'plpgsql')
     LIMIT 1
$$;

-- Returns what subscribers must be given for an object without rows, or raises why they cannot.
CREATE FUNCTION replicate.object_needs(publication int, o replicate.script_object) RETURNS bigint[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    needed replicate.script_object[];
BEGIN
    IF o.kind NOT IN ('view', 'materialized view', 'sequence', 'function', 'procedure', 'aggregate')
        OR NOT replicate.is_user_schema((parse_ident(o.schema))[1]::name)
        OR replicate.script_creator(replicate.script_class(o.key), o.id) <> o.key
    THEN
        PERFORM replicate.fail('wrong_object_type', format('cannot publish %s', o.label),
            'An article is a table, view, materialized view, sequence or routine'
            ' that is not the system''s or an extension''s.');
    ELSIF NOT pg_has_role(replicate.caller(), o.owner, 'USAGE') THEN
        PERFORM replicate.fail('insufficient_privilege', format('must be owner of %s', o.label),
                               'Ask its owner to publish it.');
    END IF;
    needed := replicate.script_refuse_copies(
        replicate.script_explore(ARRAY[o.key], current_setting('server_version_num')::int, publication),
        publication);
    PERFORM replicate.fail('object_not_in_prerequisite_state',
                           format('%s needs %s, which is not published as it is', o.label, n.label),
                           coalesce(n.refusal, 'Add that first.'))
       FROM unnest(needed) n WHERE n.refusal IS NOT NULL OR n.kind = 'table';
    RETURN ARRAY(SELECT n.key FROM unnest(needed) n WHERE n.parent IS NULL);
END
$$;

-- A view, a materialized view, a sequence or a routine.
CREATE FUNCTION replicate.list_object(p replicate.publication_settings, key bigint, replicate_execution boolean)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    o replicate.script_object := replicate.script_describe(key, current_setting('server_version_num')::int);
    obstacle text := CASE WHEN replicate_execution THEN replicate.replay_obstacle(o.id) END;
BEGIN
    PERFORM replicate.record_objects(p.id, replicate.object_needs(p.id, o));
    IF replicate_execution AND o.kind <> 'procedure' THEN
        PERFORM replicate.refuse_option(format('%s is no procedure', o.label),
                                        'Only the calls of procedures can be replicated.');
    ELSIF obstacle IS NOT NULL THEN
        RAISE WARNING 'the rows of % will be replicated in place of its calls', o.label
            USING DETAIL = obstacle, HINT = 'Pass such values as arguments, and commit outside the procedure.';
    END IF;
    INSERT INTO replicate.publication_objects AS known
    VALUES (o.id, replicate.script_class(key), p.id, true, coalesce(replicate_execution, false))
        ON CONFLICT (objid, classid, publication_id) DO UPDATE
       SET is_listed = true, replicates_execution = coalesce(replicate_execution, known.replicates_execution);
    PERFORM replicate.require_sound_articles(p.id);
    PERFORM replicate.announce_change(p.id, format('%s is published', o.label),
                                      jsonb_build_object('listed', ARRAY[key]));
END
$$;

-- Is it listed, or does it come with its schema or parent?  Else NULL.
CREATE FUNCTION replicate.membership(p replicate.publication_settings, key bigint) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        WHEN NOT replicate.is_table(key) THEN CASE
            WHEN (SELECT is_listed FROM replicate.publication_objects
                   WHERE (objid, classid, publication_id) = (id, replicate.script_class(key), p.id))
                THEN 'listed'
            WHEN replicate.is_in_scope(p.id, key) THEN 'included' END
        WHEN id::regclass = ANY (p.tables) THEN 'listed'
        WHEN EXISTS (SELECT FROM replicate.ancestors(id) JOIN pg_class c ON c.oid = ancestor
                      WHERE p.whole_database OR relnamespace = ANY (p.schemas)
                         OR ancestor::regclass = ANY (p.tables))
          OR EXISTS (SELECT FROM replicate.publication_tables
                      WHERE (relid, publication_id) = (id::regclass, p.id)) THEN 'included' END
      FROM replicate.script_oid(key) id
$$;

CREATE FUNCTION replicate.object_label(key bigint) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT type || ' ' || identity
      FROM pg_identify_object(replicate.script_class(key), replicate.script_oid(key), 0)
$$;

/*
 * Subscribers do these with the rights of the role that delivers to them.  A routine is any code there,
 * and a target or a comparison reaches tables that were there before.
 */
CREATE FUNCTION replicate.require_modest_options(
    publication int, old replicate.article_options, new replicate.article_options, init text)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('insufficient_privilege', 'permission denied to choose ' || what, hint)
      FROM (SELECT 'an apply routine', 'It runs with the rights of the subscriber''s role. Ask a superuser.'
              FROM (VALUES (old.on_insert, new.on_insert), (old.on_update, new.on_update),
                           (old.on_delete, new.on_delete)) r(before, after)
             WHERE after <> 'ignore' AND after IS DISTINCT FROM before
            UNION ALL
            SELECT CASE init WHEN 'nosync' THEN 'init => ''nosync''' ELSE 'a target' END,
                   'The publication has subscribers that a superuser has connected, or that pull. Ask a superuser.'
             WHERE (init = 'nosync' OR new.target IS DISTINCT FROM old.target)
               AND (replicate.is_distributed() OR EXISTS (
                   SELECT FROM replicate.subscription_settings
                    WHERE publication_id = publication AND NOT needs_password))) v(what, hint)
     WHERE NOT replicate.caller_is_superuser()
$$;

CREATE FUNCTION replicate.define_article(
    publication text, object text, is_new boolean, columns text[], row_filter text, target text, init text,
    on_insert text, on_update text, on_delete text, replicate_execution boolean, join_filter text,
    resolver text, tracking text, search_path name[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key bigint := replicate.find_object(object, search_path);
    label text := replicate.object_label(key);
    has_options boolean :=
        num_nonnulls(columns, row_filter, target, on_insert, on_update, on_delete, join_filter) > 0;
    p replicate.publication_settings;
    has_rule boolean := num_nonnulls(resolver, tracking) > 0;
    membership text;
    table_id regclass;
    old replicate.article_options;
    new replicate.article_options;
BEGIN
    PERFORM replicate.require_choice('init', init, 'snapshot', 'nosync');
    PERFORM replicate.begin_administration();
    p := replicate.find_publication(publication);
    PERFORM replicate.require_changeable_articles(p);
    membership := replicate.membership(p, key);
    IF is_new AND (membership = 'listed'
                   OR membership = 'included' AND replicate.is_table(key) AND NOT has_options AND NOT has_rule)
    THEN
        PERFORM replicate.fail('duplicate_object', format('%s is already in publication "%s"', label, p.name),
            'The articles are listed in replicate.articles, and replicate.alter_article() changes their options.');
    ELSIF NOT is_new AND membership IS NULL THEN
        PERFORM replicate.fail('undefined_object', format('%s is not in publication "%s"', label, p.name),
                               'Add it with replicate.add_article().');
    END IF;

    IF NOT replicate.is_table(key) THEN
        PERFORM replicate.refuse_option(format('%s has no rows to filter, rename or load', label),
                                        'Leave the options for tables out.')
          WHERE has_options OR has_rule OR init <> 'snapshot';
        PERFORM replicate.list_object(p, key, replicate_execution);
        RETURN;
    END IF;
    PERFORM replicate.refuse_option(format('%s is no procedure', label), 'Leave replicate_execution out.')
      WHERE replicate_execution;
    table_id := replicate.find_table(object, search_path);
    SELECT (options).* INTO old FROM replicate.article_settings
     WHERE (publication_id, relid) = (p.id, table_id);
    new := replicate.parse_options(old, table_id, columns, row_filter, target, join_filter,
                                   on_insert, on_update, on_delete, search_path);
    PERFORM replicate.require_modest_options(p.id, old, new, init);
    IF membership IS NULL THEN
        PERFORM replicate.add_table_article(p, table_id, new, init);
        PERFORM replicate.require_writable_tables(p.id, ARRAY(SELECT replicate.descendants(ARRAY[table_id::oid])));
    ELSIF has_options OR NOT has_rule THEN
        PERFORM replicate.alter_table_article(p.id, table_id, old, new);
    END IF;
    PERFORM replicate.set_rule(p.id, table_id, resolver, tracking, search_path);
END
$$;

CREATE FUNCTION replicate.add_article(
    publication text, object text, columns text[] DEFAULT NULL, row_filter text DEFAULT NULL,
    target text DEFAULT NULL, init text DEFAULT 'snapshot', on_insert text DEFAULT NULL,
    on_update text DEFAULT NULL, on_delete text DEFAULT NULL, replicate_execution boolean DEFAULT NULL,
    join_filter text DEFAULT NULL, resolver text DEFAULT NULL, tracking text DEFAULT NULL,
    search_path name[] DEFAULT current_schemas(true))
RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.define_article(publication, object, true, columns, row_filter, target, init, on_insert,
                                    on_update, on_delete, replicate_execution, join_filter, resolver, tracking,
                                    search_path)
$$;
COMMENT ON FUNCTION replicate.add_article IS
    'Adds a table, view, sequence or routine to a publication. Subscribers load it while the rest keeps flowing.';

CREATE FUNCTION replicate.alter_article(
    publication text, object text, columns text[] DEFAULT NULL, row_filter text DEFAULT NULL,
    target text DEFAULT NULL, on_insert text DEFAULT NULL, on_update text DEFAULT NULL,
    on_delete text DEFAULT NULL, replicate_execution boolean DEFAULT NULL, join_filter text DEFAULT NULL,
    resolver text DEFAULT NULL, tracking text DEFAULT NULL, search_path name[] DEFAULT current_schemas(true))
RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.define_article(publication, object, false, columns, row_filter, target, 'snapshot',
                                    on_insert, on_update, on_delete, replicate_execution, join_filter,
                                    resolver, tracking, search_path)
$$;
COMMENT ON FUNCTION replicate.alter_article IS
    'Changes the options that are given; an empty value removes one. Subscribers get only the difference.';

CREATE FUNCTION replicate.drop_table_article(p replicate.publication_settings, table_id regclass)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    leaving oid[];
BEGIN
    UPDATE replicate.publication_settings SET tables = array_remove(tables, table_id)
     WHERE id = p.id RETURNING * INTO p;
    leaving := ARRAY(SELECT replicate.descendants(ARRAY[table_id::oid])
                     EXCEPT SELECT replicate.descendants(p.tables::oid[])
                     EXCEPT SELECT oid FROM pg_class WHERE relnamespace = ANY (p.schemas));
    PERFORM replicate.fail('dependent_objects_still_exist',
                format('table %s has options that hold for table %s, which stays published',
                       table_id, relid::regclass),
                'Drop that article first, or remove the options with replicate.alter_article().')
       FROM replicate.published WHERE (publication_id, origin) = (p.id, table_id) AND relid <> ALL (leaving);
    DELETE FROM replicate.publication_tables WHERE publication_id = p.id AND relid::oid = ANY (leaving);
    DELETE FROM replicate.article_settings WHERE publication_id = p.id AND relid = ANY (leaving);
    DELETE FROM replicate.article_layouts WHERE publication_id = p.id AND relid = ANY (leaving);
    DELETE FROM replicate.writer_rules WHERE publication_id = p.id AND relid = ANY (leaving);
    DELETE FROM replicate.publication_objects
     WHERE (publication_id, classid) = (p.id, 'pg_class'::regclass) AND objid = ANY (leaving);
    PERFORM replicate.require_sound_joins(p.id);
END
$$;

CREATE FUNCTION replicate.drop_article(
    publication text, object text, search_path name[] DEFAULT current_schemas(true))
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key bigint := replicate.find_object(object, search_path);
    id oid := replicate.script_oid(key);
    p replicate.publication_settings;
BEGIN
    PERFORM replicate.begin_administration();
    p := replicate.find_publication(publication);
    PERFORM replicate.require_changeable_articles(p);
    IF replicate.membership(p, key) IS DISTINCT FROM 'listed' OR replicate.is_table(key)
        AND (SELECT p.whole_database OR relnamespace = ANY (p.schemas) FROM pg_class WHERE oid = id)
    THEN
        PERFORM replicate.fail('undefined_object',
            format('%s is not in publication "%s" by name alone', replicate.object_label(key), p.name),
            'Only a listed article can be dropped, not one that comes with its schema or parent.');
    ELSIF replicate.is_table(key) THEN
        PERFORM replicate.drop_table_article(p, id);
    ELSE
        DELETE FROM replicate.publication_objects
         WHERE (objid, classid, publication_id) = (id, replicate.script_class(key), p.id);
    END IF;
    PERFORM replicate.restart_agent(s.id) FROM replicate.subscription_settings s WHERE s.publication_id = p.id;
END
$$;
COMMENT ON FUNCTION replicate.drop_article IS
    'Takes a listed article out of a publication. Subscribers keep their copy as it is.';
