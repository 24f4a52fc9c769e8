-- Several writers: resolvers and tracking, and what a publication must be like to be written everywhere.

-- In the order of Resolver in conflict/link.h
CREATE FUNCTION replicate.resolver_names() RETURNS text[] LANGUAGE sql IMMUTABLE
    RETURN '{publisher, subscriber, priority, first, last, additive, function}'::text[];

-- The nearest setting counts, for the resolver and for tracking.
CREATE FUNCTION replicate.rule_of(publication int, table_id oid) RETURNS replicate.writer_rules
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH rules AS (
        SELECT r.*, coalesce(depth, 1000) AS depth
          FROM replicate.writer_rules r LEFT JOIN replicate.ancestors(table_id) ON ancestor = relid
         WHERE publication_id = publication AND (relid = 0 OR depth IS NOT NULL)
        UNION ALL
        SELECT id, 0, CASE kind WHEN 'peer' THEN 'last' ELSE 'publisher' END, NULL, NULL, 'row', 1001
          FROM replicate.publication_settings WHERE id = publication)
    SELECT publication_id, relid, resolver, function, columns,
           (SELECT tracking FROM rules WHERE tracking IS NOT NULL ORDER BY depth LIMIT 1)
      FROM rules WHERE resolver IS NOT NULL ORDER BY depth LIMIT 1
$$;

CREATE FUNCTION replicate.is_number(type oid) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN typtype = 'd' THEN replicate.is_number(typbasetype)
                ELSE oid = ANY ('{int2, int4, int8, numeric, float4, float8}'::regtype[]) END
      FROM pg_type WHERE oid = type
$$;

-- Numbers that identify or refer to a row are no amounts.
CREATE FUNCTION replicate.summable_columns(table_id oid) RETURNS int2[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(
        SELECT attnum FROM pg_attribute
         WHERE attrelid = table_id AND attnum > 0 AND NOT attisdropped AND attgenerated = '' AND attidentity = ''
           AND replicate.is_number(atttypid)
           AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = table_id AND indisunique AND attnum = ANY (indkey))
           AND NOT EXISTS (SELECT FROM pg_constraint
                            WHERE conrelid = table_id AND contype = 'f' AND attnum = ANY (conkey)))
$$;

CREATE FUNCTION replicate.additive_columns(r replicate.writer_rules, table_id oid) RETURNS int2[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(
        SELECT c FROM unnest(replicate.summable_columns(table_id)) c
         WHERE r.resolver = 'additive'
           AND (c = ANY (replicate.column_numbers(table_id, replicate.column_names(r.relid, r.columns))))
               IS NOT FALSE)
$$;

CREATE FUNCTION replicate.parse_additive(table_id oid, list text) RETURNS int2[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    columns int2[];
BEGIN
    PERFORM replicate.refuse_option('a publication''s resolver cannot name columns',
                                    'Give it to each table with replicate.alter_article().')
      WHERE table_id = 0;
    columns := ARRAY(SELECT replicate.find_column(table_id, btrim(m[1]))
                       FROM regexp_matches(list, '((?:"[^"]*"|[^,"])+)', 'g') m);
    PERFORM replicate.refuse_option(
                format('column %I of table %s cannot be added up', attname, table_id::regclass),
                'It must be a number, not generated, and no part of a unique or foreign key.')
       FROM pg_attribute
      WHERE attrelid = table_id AND attnum = ANY (columns) AND attnum <> ALL (replicate.summable_columns(table_id));
    RETURN nullif(columns, '{}');
END
$$;

CREATE FUNCTION replicate.find_resolver(name text, search_path name[]) RETURNS oid
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    routine oid := replicate.find_routine(
        CASE WHEN name ~ '\)\s*$' THEN name ELSE name || '(jsonb, jsonb, jsonb)' END, search_path);
BEGIN
    IF NOT EXISTS (SELECT FROM pg_proc
                    WHERE oid = routine AND prokind = 'f' AND NOT proretset AND NOT proisstrict
                      AND prorettype = 'jsonb'::regtype AND oidvectortypes(proargtypes) = 'jsonb, jsonb, jsonb')
    THEN
        PERFORM replicate.refuse_option(format('invalid value for resolver: %L', name),
            'Use ''publisher'', ''subscriber'', ''priority'', ''first'', ''last'', ''additive'', or a function'
            ' (publisher_row jsonb, subscriber_row jsonb, old_row jsonb) that returns jsonb and is not strict.');
    END IF;
    RETURN routine;
END
$$;

-- For a table or, with 0, the publication.  NULL leaves an option as it is, and an empty value removes it.
CREATE FUNCTION replicate.set_rule(publication int, table_id oid, resolver text, tracking text, search_path name[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    kind text := (SELECT p.kind FROM replicate.publication_settings p WHERE p.id = publication);
    additive text[] := regexp_match(resolver, '^additive\s*\((.*)\)$');
    r replicate.writer_rules;
BEGIN
    IF num_nonnulls(resolver, tracking) = 0 THEN
        RETURN;
    END IF;
    PERFORM replicate.require_trust('choose how conflicts are resolved');
    PERFORM replicate.require_choice('tracking', tracking, 'row', 'column') WHERE tracking <> '';
    DELETE FROM replicate.writer_rules o WHERE (o.publication_id, o.relid) = (publication, table_id)
    RETURNING * INTO r;
    r.tracking := nullif(coalesce(tracking, r.tracking), '');
    IF resolver IS NOT NULL THEN
        r.resolver := CASE WHEN additive IS NOT NULL THEN 'additive'
                           WHEN resolver = ANY (trim_array(replicate.resolver_names(), 1)) THEN resolver
                           WHEN resolver <> '' THEN 'function' END;
        r.columns := CASE WHEN additive IS NOT NULL THEN replicate.parse_additive(table_id, additive[1]) END;
        r.function := CASE WHEN r.resolver = 'function' THEN replicate.find_resolver(resolver, search_path) END;
    END IF;

    PERFORM replicate.refuse_option(problem, hint) FROM (VALUES
        (kind = 'peer' AND r.resolver <> 'last',
         format('resolver %s does not fit a peer publication', replicate.resolver_text(r)),
         'Among peers the last change wins. For other rules, publish with kind => ''merge''.'),
        (kind NOT IN ('peer', 'merge') AND r.resolver IN ('priority', 'first', 'last'),
         format('resolver %s does not fit a %s publication', r.resolver, kind),
         'It needs the versions that only kind => ''merge'' keeps.'),
        (kind <> 'merge' AND r.tracking = 'column', format('column tracking does not fit a %s publication', kind),
         'Publish with kind => ''merge''.'),
        (r.resolver = 'additive' AND table_id <> 0 AND replicate.summable_columns(table_id) = '{}',
         format('table %s has no column that can be added up', table_id::regclass),
         'It needs a number that is not generated, and no part of a unique or foreign key.')
        ) v(applies, problem, hint) WHERE applies;
    INSERT INTO replicate.writer_rules
    SELECT publication, table_id, r.resolver, r.function, r.columns, r.tracking
     WHERE num_nonnulls(r.resolver, r.tracking) > 0;
    PERFORM replicate.follow_writers(NULL) FROM replicate.writer_publications w
      WHERE w.publication_id = publication AND tracking IS NOT NULL;
END
$$;

CREATE FUNCTION replicate.require_trust(what text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('insufficient_privilege', format('permission denied to %s', what),
                          'Nodes that write each other''s tables trust each other fully. Ask a superuser.')
     WHERE NOT replicate.caller_is_superuser()
$$;

CREATE FUNCTION replicate.has_several_writers(publication int) RETURNS boolean LANGUAGE sql STABLE
    RETURN EXISTS (SELECT FROM replicate.publication_settings WHERE id = publication AND kind IN ('merge', 'peer'))
        OR EXISTS (SELECT FROM replicate.writer_publications WHERE publication_id = publication);

CREATE FUNCTION replicate.require_writable_tables(publication int, tables oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('object_not_in_prerequisite_state',
               format('table %s cannot have several writers, as it has %s', relid, problem), hint)
      FROM replicate.publication_tables, LATERAL (VALUES
          (replicate.key_signature(relid) IS NULL, 'no primary key', 'Give it one, or leave it out.'),
          (EXISTS (SELECT FROM pg_index WHERE indrelid = relid AND (indisexclusion OR NOT indimmediate)),
           'an exclusion constraint or a deferrable key', 'Replace that with an ordinary unique key, or leave it out.')
          ) v(applies, problem, hint)
     WHERE publication_id = publication AND (tables IS NULL OR relid::oid = ANY (tables)) AND applies
       AND replicate.has_several_writers(publication)
$$;

-- Raises an error if the options of a publication or its subscriptions do not suit several writers.
CREATE FUNCTION replicate.require_writable_options(publication int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('feature_not_supported', format('%s does not go with several writers', what),
                          'Leave it out, or use a publication of its own for read-only subscribers.')
      FROM replicate.publication_settings p, LATERAL (
          SELECT 'replicate_ddl => false' WHERE NOT p.replicate_ddl
          UNION ALL
          SELECT 'replicate_execution' FROM replicate.publication_objects
           WHERE publication_id = p.id AND replicates_execution
          UNION ALL
          SELECT format('%s of table %s', what, relid::regclass) FROM replicate.article_settings, LATERAL (VALUES
              (replicate.is_reshaping(options), 'a column list or target'),
              ((options).join_parent IS NOT NULL, 'the join filter'),
              ((options).filter IS NOT NULL AND p.kind = 'peer', 'among peers, the row filter'),
              (num_nonnulls((options).on_insert, (options).on_update, (options).on_delete) > 0, 'an apply routine')
              ) v(applies, what)
           WHERE publication_id = p.id AND applies
          UNION ALL
          SELECT what FROM replicate.subscription_settings s JOIN replicate.writer_links ON subscription_id = s.id,
                 LATERAL (VALUES (on_conflict <> 'repair', 'on_conflict => ''stop'''),
                                 (apply_delay IS NOT NULL, 'apply_delay'), (streams > 1, 'more than one stream'),
                                 ((validate_every IS NOT NULL OR auto_resync) AND p.kind = 'upload',
                                  'on the subscriber, validation'),
                                 (schedule IS NOT NULL AND p.kind IN ('peer', 'upload'), 'here, a schedule')
                         ) v(applies, what)
           WHERE s.publication_id = p.id AND applies) o(what)
     WHERE p.id = publication AND replicate.has_several_writers(publication)
$$;

-- A table's rows and versions could not be copied to peers that are already writing.
CREATE FUNCTION replicate.require_changeable_articles(p replicate.publication_settings) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('feature_not_supported',
               format('cannot change the articles of publication "%s", which %s', p.name,
                      CASE role WHEN 'site' THEN 'follows those of its publisher' ELSE 'has peers' END),
               CASE role WHEN 'site' THEN 'Change them there.'
                    ELSE 'Create the table in a published schema, or drop the peers first.' END)
      FROM replicate.writer_publications WHERE publication_id = p.id AND role <> 'hub'
$$;
