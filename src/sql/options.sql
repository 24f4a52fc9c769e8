-- The options of articles, and how a table's partitions and children inherit them.

CREATE FUNCTION replicate.qualified_name(relid oid) RETURNS text LANGUAGE sql STABLE
    RETURN (pg_identify_object('pg_catalog.pg_class'::regclass, relid, 0)).identity;

-- The table itself has depth 0.
CREATE FUNCTION replicate.ancestors(relid oid) RETURNS TABLE (ancestor oid, depth int)
LANGUAGE sql STABLE ROWS 2 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE lineage(ancestor, depth) AS (
        SELECT relid, 0
        UNION
        SELECT i.inhparent, depth + 1 FROM lineage,
               LATERAL (SELECT inhparent FROM pg_inherits WHERE inhrelid = ancestor OFFSET 0) i)
    SELECT * FROM lineage
$$;

-- The settings that hold for a table: the topmost, so that attaching it never lifts a filter.
CREATE FUNCTION replicate.settings_of(publication int, table_id oid) RETURNS replicate.article_settings
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM replicate.article_settings WHERE publication_id = publication) THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT s FROM replicate.ancestors(table_id)
              JOIN replicate.article_settings s ON (s.publication_id, s.relid) = (publication, ancestor)
             ORDER BY depth DESC LIMIT 1);
END
$$;

-- Such a table is not built like the publisher's, but as a plain copy: see script/85_copies.sql.
CREATE FUNCTION replicate.is_reshaping(options replicate.article_options) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN num_nonnulls((options).target, (options).columns) > 0;

CREATE FUNCTION replicate.column_names(relid oid, attnums int2[]) RETURNS name[] LANGUAGE sql STABLE STRICT
    RETURN ARRAY(SELECT a.attname FROM unnest(attnums) WITH ORDINALITY u(attnum, n)
                   JOIN pg_catalog.pg_attribute a ON (a.attrelid, a.attnum) = (relid, u.attnum)
                  WHERE NOT a.attisdropped ORDER BY n);

CREATE FUNCTION replicate.column_numbers(relid oid, names name[]) RETURNS int2[] LANGUAGE sql STABLE STRICT
    RETURN ARRAY(SELECT a.attnum FROM unnest(names) WITH ORDINALITY u(name, n)
                   JOIN pg_catalog.pg_attribute a ON (a.attrelid, a.attname) = (relid, u.name) ORDER BY n);

/*
 * SQL for what the server computes from the columns of a hash partition's key, as a number that is
 * not negative.  The hash of an array is that of its only element plus 31.
 */
CREATE FUNCTION replicate.partition_hash(columns text[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    modulus CONSTANT numeric := 2::numeric ^ 64;
    hash text := '0';
    name text;
BEGIN
    FOREACH name IN ARRAY columns LOOP
        hash := format(
            '(SELECT CASE WHEN b IS NULL THEN a'
            ' ELSE a # ((b + 5305509591434766563 + (a << 54) + (a::bit(64) >> 7)::bigint + 5 * %1$s / 2)'
            ' %% %1$s - %1$s / 2)::bigint END FROM (SELECT %2$s::bigint, CASE WHEN %3$s IS NOT NULL'
            ' THEN hash_array_extended(ARRAY[%3$s], 8816678312871386365) - 31.0 END) h(a, b))',
            round(modulus), hash, name);
    END LOOP;
    RETURN format('(%1$s + %2$s) %% %2$s', hash, round(modulus));
END
$$;

-- The columns by which a partition's rows are chosen, with the strategy of each level.
CREATE FUNCTION replicate.partition_keys(leaf oid) RETURNS TABLE (strategy "char", type oid, collation_id oid)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT partstrat, atttypid, k.collation_id
      FROM replicate.ancestors(leaf) JOIN pg_partitioned_table ON partrelid = ancestor,
           unnest(partattrs::int2[], partcollation::oid[]) k(attnum, collation_id)
      LEFT JOIN LATERAL (SELECT atttypid FROM pg_attribute a
                          WHERE (attrelid, a.attnum) = (partrelid, k.attnum)) a ON true
$$;

-- SQL for a partition's rows that needs no partitioned table, and suits a server with more keywords.
CREATE FUNCTION replicate.partition_scope(leaf oid) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres
SET TimeZone = UTC SET extra_float_digits = 3 SET standard_conforming_strings = on
SET quote_all_identifiers = on AS $$
DECLARE
    name CONSTANT text := '"(?:[^"]|"")+"';
    scope text := coalesce(pg_get_partition_constraintdef(leaf), 'true');
    test text[];
BEGIN
    -- An enum's hash, for one, is that of an OID.
    PERFORM replicate.fail('feature_not_supported',
                format('cannot merge partition %s into one table on the subscriber', leaf::regclass),
                'Publish the table without target and columns, or give each partition its own.',
                'A hash partition''s key must consist of columns of built-in types.')
       FROM replicate.partition_keys(leaf) WHERE strategy = 'h' AND (type < 16384) IS NOT TRUE;
    FOR test IN SELECT regexp_matches(
        scope, format('("?satisfies_hash_partition"?\(''\d+''::"?oid"?, (\d+), (\d+)((?:, %s)+)\))', name), 'g')
    LOOP
        scope := replace(scope, test[1], format('(%s %% %s = %s)', replicate.partition_hash(
            ARRAY(SELECT (regexp_matches(test[4], name, 'g'))[1])), test[2], test[3]));
    END LOOP;
    RETURN scope;
END
$$;

-- Analyzes a filter anew, for a table with the same column names.
CREATE FUNCTION replicate.filter_for(filter text, source oid, target oid) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.parse_filter(replicate.filter_to_sql(filter, source, NULL, NULL), target,
                                  'pg_catalog, pg_temp', relowner)
      FROM pg_class WHERE oid = target
$$;

CREATE FUNCTION replicate.filtered_columns(filter text) RETURNS int2[] LANGUAGE sql IMMUTABLE STRICT
    RETURN ARRAY(SELECT DISTINCT m[1]::int2 FROM regexp_matches(filter, E':varattno (\\d+)', 'g') m);

-- What a filter uses that is not built in.  The server knows of no dependency on these.
CREATE FUNCTION replicate.filter_objects(filter text) RETURNS TABLE (class regclass, id oid)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT class, m[1]::oid
      FROM (VALUES ('pg_proc'::regclass, 'funcid'), ('pg_operator', 'opno'), ('pg_collation', 'collOid'),
                   ('pg_type', 'consttype|resulttype')) k(class, fields),
           regexp_matches(filter, format(':(?:%s) (\d+)', fields), 'g') m
     WHERE m[1]::oid >= 16384 AND m[1]::oid <> 'replicate.parameter(text)'::regprocedure
$$;

-- The options in the terms of a table that is the settings' own, or descends from it.
CREATE FUNCTION replicate.options_for(s replicate.article_settings, table_id oid)
RETURNS replicate.article_options LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    o replicate.article_options := s.options;
    rel pg_class;
BEGIN
    SELECT * INTO rel FROM pg_class WHERE oid = table_id;
    o.owner := rel.relowner;
    IF table_id = s.relid THEN
        RETURN o;
    END IF;
    o.columns := replicate.column_numbers(table_id, replicate.column_names(s.relid, o.columns));
    o.join_columns := replicate.column_numbers(table_id, replicate.column_names(s.relid, o.join_columns));
    o.filter := replicate.filter_for(o.filter, s.relid, table_id);
    IF NOT rel.relispartition THEN
        o.target := NULL;
    ELSIF replicate.is_reshaping(o) THEN
        o.target := coalesce(o.target, replicate.qualified_name(s.relid));
        o.scope := replicate.partition_scope(table_id);
    END IF;
    RETURN o;
END
$$;

-- Returns the id of the version that holds for a table now, which may be the given one.
CREATE FUNCTION replicate.current_version(publication int, table_id oid, known bigint DEFAULT 0)
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.article_settings := replicate.settings_of(publication, table_id);
    o replicate.article_options;
    version bigint;
BEGIN
    IF s.relid IS NULL THEN
        RETURN 0;
    END IF;
    o := replicate.options_for(s, table_id);
    IF EXISTS (SELECT FROM replicate.article_versions
                WHERE id = known AND origin = s.relid AND options::text = o::text) THEN
        RETURN known;
    END IF;
    INSERT INTO replicate.article_versions (publication_id, origin, copy_of, options)
    VALUES (publication, s.relid,
            CASE WHEN o.scope IS NOT NULL THEN s.relid WHEN replicate.is_reshaping(o) THEN table_id END, o)
    RETURNING id INTO version;
    RETURN version;
END
$$;

CREATE VIEW replicate.published AS
SELECT t.publication_id, t.relid::oid, t.id, t.init, t.version, v.origin, v.copy_of, v.options,
       coalesce((v.options).target, replicate.qualified_name(t.relid)) AS target
  FROM replicate.publication_tables t
  LEFT JOIN replicate.article_versions v ON v.id = t.version;

-- Has subscribers mend tables by difference, along with all that a join filter ties them to.
CREATE FUNCTION replicate.mend_articles(publication int, tables oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE replicate.publication_tables SET id = DEFAULT, init = 'again'
     WHERE publication_id = publication AND relid::oid IN (
        SELECT unnest(tables) UNION SELECT replicate.join_family(publication, tables))
$$;

CREATE FUNCTION replicate.refuse_for_article(s replicate.article_settings, what text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('dependent_objects_still_exist',
               format('the %s of table %s in publication "%s" would no longer be valid',
                      what, s.relid::regclass, name),
               'Change that first, with replicate.alter_article().')
      FROM replicate.publication_settings WHERE id = s.publication_id
$$;

-- A target stays in its schema when that is renamed, since subscribers rename it too.
CREATE FUNCTION replicate.current_target(s replicate.article_settings) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce((
        SELECT format('%I.%I', nspname, (parse_ident((s.options).target))[2])
          FROM replicate.article_layouts l JOIN pg_namespace n ON n.oid = (layout ->> 'schema')::oid
          JOIN replicate.publication_settings p ON p.id = l.publication_id
         WHERE (l.publication_id, l.relid) = (s.publication_id, s.relid) AND p.replicate_ddl
           AND layout ->> 'name' = (s.options).target), (s.options).target)
$$;

-- Returns the options as they are after DDL.  A filter that cannot follow must not turn into none.
CREATE FUNCTION replicate.follow_options(s replicate.article_settings) RETURNS replicate.article_options
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    o replicate.article_options := s.options;
BEGIN
    o.target := replicate.current_target(s);
    o.columns := replicate.column_numbers(s.relid, replicate.column_names(s.relid, o.columns));
    PERFORM replicate.refuse_for_article(s, 'column list') WHERE o.columns = '{}';
    PERFORM replicate.refuse_for_article(s, what)
       FROM (VALUES ('row filter', s.relid, replicate.filtered_columns(o.filter)),
                    ('join filter', s.relid, o.join_columns),
                    ('join filter', o.join_parent, o.parent_columns)) v(what, relid, attnums)
      WHERE cardinality(replicate.column_names(relid, attnums)) < cardinality(attnums);
    PERFORM replicate.refuse_for_article(s, 'join filter') FROM replicate.join_links l
      WHERE (publication_id, child) = (s.publication_id, s.relid)
        AND (NOT replicate.is_comparable(l) OR replicate.runs_foreign_code(l));
    BEGIN
        o.filter := replicate.filter_for(o.filter, s.relid, s.relid);
    EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception THEN
        PERFORM replicate.refuse_for_article(s, 'row filter');
    END;
    RETURN o;
END
$$;

-- Queued rows have an enum's labels as text, which a filter cannot read once one has been renamed.
CREATE FUNCTION replicate.follow_labels() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF replicate.describe_ddl()::jsonb ->> 'text' ~* '\mrename\s+value\M' THEN
        PERFORM replicate.mend_articles(publication_id, array_agg(relid)) FROM replicate.published
          WHERE EXISTS (SELECT FROM regexp_matches((options).filter, ':vartype (\d+)', 'g') m
                          JOIN pg_type t ON t.oid = m[1]::oid
                          JOIN pg_enum e ON enumtypid IN (t.oid, t.typelem, t.typbasetype)
                         WHERE age(e.xmin) <= 0)
          GROUP BY publication_id;
    END IF;
END
$$;

-- After any DDL, which has touched the given tables.
CREATE FUNCTION replicate.refresh_settings(tables oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.refuse_for_article(s, 'row filter')::text)
      FROM replicate.article_settings s, replicate.filter_objects((options).filter)
     WHERE (options).filter IS NOT NULL AND (pg_identify_object(class, id, 0)).identity IS NULL
       AND EXISTS (SELECT FROM pg_class WHERE oid = s.relid);
    SELECT replicate.follow_labels();

    WITH followed AS MATERIALIZED (
        SELECT publication_id, relid, replicate.follow_options(s) AS options FROM replicate.article_settings s
         WHERE (relid = ANY (tables) OR (options).join_parent = ANY (tables))
           AND EXISTS (SELECT FROM pg_class WHERE oid = s.relid))
    UPDATE replicate.article_settings s SET options = f.options FROM followed f
     WHERE (s.publication_id, s.relid) = (f.publication_id, f.relid) AND s.options::text <> f.options::text;
$$;

/*
 * A table that has left its parent keeps the filter and the column list that it had from there.
 * Returns those whose rows were merged with their siblings', which are no longer articles.
 */
CREATE FUNCTION replicate.release_from_parents(tables oid[]) RETURNS SETOF replicate.published
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    article replicate.published;
    o replicate.article_options;
BEGIN
    FOR article IN SELECT * FROM replicate.published
                    WHERE relid = ANY (tables) AND origin <> relid
                      AND origin NOT IN (SELECT ancestor FROM replicate.ancestors(relid))
                      AND EXISTS (SELECT FROM pg_class WHERE oid = relid)
    LOOP
        o := article.options;
        IF o.scope IS NOT NULL THEN
            DELETE FROM replicate.publication_tables
             WHERE (publication_id, relid) = (article.publication_id, article.relid);
            RETURN NEXT article;
        END IF;
        o.target := NULL;
        o.scope := NULL;
        INSERT INTO replicate.article_settings VALUES (article.publication_id, article.relid, o)
            ON CONFLICT DO NOTHING;
    END LOOP;
END
$$;

CREATE FUNCTION replicate.require_own_targets(publication int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('duplicate_object',
               format('tables %s would have the same target %s',
                      string_agg(DISTINCT coalesce(copy_of, relid)::regclass::text, ' and '), target),
               'Give each its own.')
      FROM replicate.published
     WHERE publication_id = publication AND EXISTS (SELECT FROM pg_class WHERE oid = relid)
     GROUP BY target HAVING count(DISTINCT coalesce(copy_of, relid)) > 1
$$;

-- With mends, a table that has come under a parent's options is mended to fit them.
CREATE FUNCTION replicate.refresh_versions(tables oid[], mends boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    article replicate.published;
    fresh bigint;
BEGIN
    -- A default partition's rows depend on its siblings.
    tables := tables || ARRAY(
        SELECT replicate.descendants(array_agg(DISTINCT copy_of)) FROM replicate.published
         WHERE relid = ANY (tables) AND (options).scope IS NOT NULL);
    FOR article IN SELECT * FROM replicate.published p
                    WHERE relid = ANY (tables) AND EXISTS (SELECT FROM pg_class WHERE oid = relid)
                      AND (version <> 0 OR p.publication_id IN (
                               SELECT publication_id FROM replicate.article_settings))
    LOOP
        fresh := replicate.current_version(article.publication_id, article.relid, article.version);
        CONTINUE WHEN fresh = article.version;
        UPDATE replicate.publication_tables SET version = fresh
         WHERE (publication_id, relid) = (article.publication_id, article.relid);
        PERFORM replicate.mend_articles(article.publication_id, ARRAY[article.relid])
           FROM replicate.article_versions
          WHERE mends AND id = fresh AND origin <> article.relid AND origin IS DISTINCT FROM article.origin;
    END LOOP;
    PERFORM replicate.require_own_targets(publication_id) FROM replicate.article_settings
      WHERE (options).target IS NOT NULL AND to_regclass((options).target) = ANY (tables);
END
$$;

-- Must WAL have the whole old row, even if the table has a key?
CREATE FUNCTION replicate.needs_old_rows(article replicate.published, key int2[]) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    o replicate.article_options := article.options;
BEGIN
    RETURN (NOT key <@ o.columns OR NOT replicate.filtered_columns(o.filter) <@ key
            OR o.join_parent IS NOT NULL OR o.on_update <> 'ignore' OR o.on_delete <> 'ignore'
            -- A row that enters the filter needs its unchanged large values.
            OR o.filter IS NOT NULL AND (SELECT reltoastrelid <> 0 FROM pg_class WHERE oid = article.relid)
           ) IS TRUE
        OR EXISTS (SELECT FROM replicate.article_settings
                    WHERE publication_id = article.publication_id AND (options).join_parent IS NOT NULL
                      AND (options).join_parent IN (SELECT ancestor FROM replicate.ancestors(article.relid)));
END
$$;

-- Stores the layouts of the copies among some tables, and returns those that have changed.
CREATE FUNCTION replicate.refresh_layouts(publication int, tables oid[])
RETURNS TABLE (relid oid, old jsonb, new jsonb) LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH copies AS (
        SELECT DISTINCT ON (copy_of) copy_of, target,
               replicate.column_numbers(copy_of, replicate.column_names(p.relid, (options).columns)) AS listed
          FROM replicate.published p
         WHERE publication_id = publication AND copy_of IS NOT NULL AND p.relid = ANY (tables)
           AND EXISTS (SELECT FROM pg_class WHERE oid = p.relid)
    ), changed AS (
        SELECT copy_of, l.layout AS old, n.layout AS new
          FROM copies CROSS JOIN LATERAL replicate.copy_layout(copy_of, target, listed) n(layout)
          LEFT JOIN replicate.article_layouts l ON (l.publication_id, l.relid) = (publication, copy_of)
         WHERE l.layout IS DISTINCT FROM n.layout
    ), stored AS (
        INSERT INTO replicate.article_layouts SELECT publication, copy_of, new FROM changed
            ON CONFLICT (publication_id, relid) DO UPDATE SET layout = excluded.layout)
    SELECT * FROM changed
$$;
