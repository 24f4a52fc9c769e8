/*
 * Following the publisher's schema from one refresh of a snapshot publication to the next.
 *
 * No DDL is captured, so the schema is compared with a baseline: what the last refresh saw.  The
 * subscriber keeps that, in the transaction of the refresh, so no crash or rollback can part the two.
 * What has changed or gone is dropped before the rows are mended, and created again after them, when
 * they meet its constraints.
 */

-- is_referable says that a foreign key may be in the way of dropping it.
CREATE TYPE replicate.baseline_object AS (
    object text, ordinal int, digest text, is_referable boolean, role text, schemas text[]);
CREATE TYPE replicate.baseline_table AS (relid oid, layout jsonb, is_ours boolean, is_exact boolean, height int);

-- A baseline's OIDs mean nothing to a publisher that was restored from a dump.
CREATE FUNCTION replicate.baseline_origin() RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws(' ', system_identifier, e.oid) FROM pg_control_system(), pg_extension e WHERE extname = 'replicate'
$$;

-- Takes the label of a step's object.  Returns NULL for kinds that are not dropped to be changed.
CREATE FUNCTION replicate.drop_by_label(label text) RETURNS text
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT regexp_replace(label, pattern, statement)
      FROM (SELECT '(?:"(?:[^"]|"")+"|[^" .]+)') i(name), LATERAL (VALUES
               ('^(table|domain) constraint (' || name || ') on (.*)', 'ALTER \1 \3 DROP CONSTRAINT \2'),
               ('^partition (' || name || '\.' || name || ') of (.*)', 'ALTER TABLE \2 DETACH PARTITION \1'),
               ('^default value for (.*)\.(' || name || ')$', 'ALTER TABLE ONLY \1 ALTER \2 DROP DEFAULT'),
               ('^statistics object (.*)', 'DROP STATISTICS \1'),
               ('^((?:index|trigger|policy|view|materialized view|rule(?! "_RETURN")) .*)', 'DROP \1')
           ) kinds(pattern, statement)
     WHERE label ~ pattern
$$;

-- The labels of all such objects, published or not.
CREATE FUNCTION replicate.existing_labels(server_version int) RETURNS SETOF text
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT replicate.script_quote_for(server_version);
    SELECT type || ' ' || identity
      FROM (SELECT tableoid, oid FROM pg_class UNION ALL SELECT tableoid, oid FROM pg_constraint
            UNION ALL SELECT tableoid, oid FROM pg_attrdef UNION ALL SELECT tableoid, oid FROM pg_trigger
            UNION ALL SELECT tableoid, oid FROM pg_policy UNION ALL SELECT tableoid, oid FROM pg_rewrite
            UNION ALL SELECT tableoid, oid FROM pg_statistic_ext) o(class, id), pg_identify_object(class, id, 0)
    UNION ALL
    SELECT format('partition %s of %s', inhrelid::regclass, inhparent::regclass) FROM pg_inherits
$$;

CREATE FUNCTION replicate.tolerating(statement text, conditions text) RETURNS text LANGUAGE sql STABLE
    RETURN replicate.script_block(format('EXECUTE %L; EXCEPTION WHEN %s THEN NULL;', statement, conditions));

-- The DBA may have been first.  A partition's or child's parts go with those of its parent.
CREATE FUNCTION replicate.unless_gone(statement text) RETURNS text LANGUAGE sql STABLE
    RETURN replicate.tolerating(statement, replicate.absence_errors()
        || ' OR undefined_column OR invalid_table_definition'
        || CASE WHEN statement LIKE 'DROP INDEX %' THEN ' OR dependent_objects_still_exist' ELSE '' END);

-- The same for what is created.  An index of a partitioned table reaches the partitions that are attached.
CREATE FUNCTION replicate.unless_there(object text, statement text) RETURNS text LANGUAGE sql STABLE
    RETURN replicate.tolerating(regexp_replace(statement, '^(CREATE (UNIQUE )?INDEX .*?) ON ONLY ', E'\\1 ON '),
        CASE WHEN object LIKE 'partition %' THEN 'wrong_object_type'
             ELSE 'duplicate_table OR duplicate_object OR invalid_table_definition' END);

-- The subscription's script, in which a partition's place is an object of its own.
CREATE FUNCTION replicate.refresh_script(terms replicate.terms, server_version int)
RETURNS TABLE (ordinal int, phase text, object text, guard text, statement text, role text, schemas text[],
               is_refresh boolean)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT ordinal, phase,
           CASE WHEN parent IS NULL THEN object ELSE format('partition %s of %s', substr(object, 7), parent) END,
           guard, statement, role, s.schemas,
           object LIKE 'materialized view %' AND statement ~ '^(DO .*)?REFRESH MATERIALIZED'
      FROM replicate.script_articles(terms.publication, server_version) s,
           substring(CASE WHEN object LIKE 'table %' THEN statement END
                     FROM '^ALTER TABLE ((?:"[^"]*"|[^" ])+) ATTACH PARTITION ') parent
     WHERE terms.init <> 'nosync' OR EXISTS (SELECT FROM replicate.articles_under(terms) WHERE init <> 'nosync')
$$;

CREATE FUNCTION replicate.baseline_tables(terms replicate.terms) RETURNS SETOF replicate.baseline_table
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT relid, layout - '{indexes,constraints}'::text[] || jsonb_build_object(
               'row_security', relrowsecurity AND NOT is_copy, 'forces_row_security', relforcerowsecurity AND NOT is_copy),
           is_ours, is_exact, height
      FROM replicate.subscriber_layouts(terms) JOIN pg_class ON oid = relid
$$;

/*
 * Drops and renames the columns of a table that has its new name.  Each passes through a name of its
 * own, as another may be about to leave the new one.  Alignment adds and retypes columns.
 */
CREATE FUNCTION replicate.column_changes(old jsonb, new jsonb) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('ALTER TABLE %s %s', new ->> 'name', action)
      FROM replicate.layout_columns(old) o LEFT JOIN replicate.layout_columns(new) n USING (attnum), LATERAL (VALUES
               (1, o.is_generated AND n.is_generated IS NOT TRUE, format('ALTER %I DROP EXPRESSION IF EXISTS', o.name)),
               (2, n.name IS NULL, format('DROP COLUMN %I CASCADE', o.name)),
               (3, n.name <> o.name, format('RENAME %I TO replicate_%s', o.name, attnum)),
               (4, n.name <> o.name, format('RENAME replicate_%s TO %s', attnum, quote_ident(n.name)))
           ) c(rank, applies, action)
     WHERE applies ORDER BY rank, attnum
$$;

-- Drops or renames a table, likewise through a name of its own.  All tables take one rank before the next.
CREATE FUNCTION replicate.name_changes(relid oid, old jsonb, new jsonb) RETURNS TABLE (rank int, statement text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT 1, format('DROP TABLE %s CASCADE', old ->> 'name') WHERE new IS NULL
    UNION ALL
    SELECT rank, statement FROM parse_ident(old ->> 'name') was, parse_ident(new ->> 'name') will, LATERAL (VALUES
               (2, true, format('ALTER TABLE %s RENAME TO replicate_%s', old ->> 'name', relid)),
               (3, was[1] <> will[1], 'CREATE SCHEMA IF NOT EXISTS ' || quote_ident(will[1])),
               (4, was[1] <> will[1],
                format('ALTER TABLE %I.replicate_%s SET SCHEMA %s', was[1], relid, quote_ident(will[1]))),
               (5, true, format('ALTER TABLE %s.replicate_%s RENAME TO %s', quote_ident(will[1]), relid,
                                quote_ident(will[2])))) c(rank, applies, statement)
     WHERE applies AND was <> will
$$;

CREATE FUNCTION replicate.owner_changes(old jsonb, new jsonb, server_version int) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.script_block(format('IF %s THEN EXECUTE %L; END IF;', guard, statement))
      FROM replicate.script_role_steps(ARRAY[replicate.copy_object(new, 'true')], server_version)
     WHERE old -> 'owner' <> new -> 'owner'
    UNION ALL
    SELECT replicate.script_owner(replicate.copy_object(new, 'true'), server_version)
     WHERE old -> 'owner' <> new -> 'owner'
$$;

-- What follows the rows.  Only rows that are all the publisher's are sure to meet a NOT NULL.
CREATE FUNCTION replicate.closing_changes(old jsonb, new jsonb, is_exact boolean) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('ALTER TABLE %s ALTER %I SET NOT NULL', new ->> 'name', n.name)
      FROM replicate.layout_columns(new) n LEFT JOIN replicate.layout_columns(old) o USING (attnum)
     WHERE is_exact AND n.not_null AND o.not_null IS NOT TRUE
    UNION ALL
    SELECT format('ALTER TABLE %s %s ROW LEVEL SECURITY', new ->> 'name',
                  CASE WHEN (new ->> key)::boolean THEN turn_on ELSE turn_off END)
      FROM (VALUES ('row_security', 'ENABLE', 'DISABLE'),
                   ('forces_row_security', 'FORCE', 'NO FORCE')) v(key, turn_on, turn_off)
     WHERE old -> key <> new -> key
$$;

-- The steps for a table that has changed, or is gone if new is NULL.  A parent's precede its children's.
CREATE FUNCTION replicate.table_changes(old replicate.baseline_table, new replicate.baseline_table, server_version int)
RETURNS TABLE (rank int, place bigint, phase text, statement text, role text, schemas text[])
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT rank, 0, 'before', replicate.unless_gone(statement), NULL, NULL::text[]
      FROM replicate.name_changes(old.relid, old.layout, new.layout)
    UNION ALL
    SELECT 6, n, 'before', replicate.unless_gone(s), NULL, NULL
      FROM replicate.column_changes(old.layout, new.layout) WITH ORDINALITY c(s, n) WHERE new.layout IS NOT NULL
    UNION ALL
    SELECT 7, n, 'before', replicate.unless_gone(s), NULL, NULL
      FROM replicate.owner_changes(old.layout, new.layout, server_version) WITH ORDINALITY c(s, n) WHERE new.is_ours
    UNION ALL
    SELECT 8, n, 'index', s, replicate.script_lesser_role((new.layout ->> 'owner')::oid),
           ARRAY[quote_ident((parse_ident(new.layout ->> 'name'))[1])]
      FROM replicate.closing_changes(old.layout, new.layout, new.is_exact) WITH ORDINALITY c(s, n) WHERE new.is_ours
$$;

/*
 * The subscription's script, preceded by a phase 'before' that needs no guards, and followed by the new
 * baseline if that differs.  Views are made anew whenever a table or a view has changed, and foreign
 * keys whenever a key has, as they would be in the way.  A table that has only left the publication
 * stays, with its parts.
 */
CREATE FUNCTION replicate.refresh_steps(terms replicate.terms, server_version int, follows boolean, baseline jsonb)
RETURNS TABLE (ordinal bigint, phase text, object text, guard text, statement text, role text, schemas text[],
               is_refresh boolean)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET lock_timeout = '500ms' SET jit = off AS $$
    WITH script AS MATERIALIZED (
        SELECT * FROM replicate.refresh_script(terms, server_version)
    ), known AS (
        SELECT baseline -> 'tables' AS tables,
               CASE WHEN terms.init <> 'nosync' THEN baseline -> 'objects' END AS objects
         WHERE follows AND baseline ->> 'origin' = replicate.baseline_origin()
    ), new_tables AS MATERIALIZED (
        SELECT t AS new, relid FROM replicate.baseline_tables(terms) t
    ), tables AS MATERIALIZED (
        SELECT relid, old, new, new_tables.relid IS NULL AND EXISTS (SELECT FROM pg_class WHERE oid = old.relid) AS has_left
          FROM jsonb_populate_recordset(NULL::replicate.baseline_table, (SELECT tables FROM known)) old
          LEFT JOIN new_tables USING (relid) WHERE old.layout IS DISTINCT FROM (new).layout
    ), new AS (
        SELECT object, min(ordinal) AS ordinal, md5(string_agg(statement, ';' ORDER BY ordinal)) AS digest,
               bool_or(statement ~ '^CREATE UNIQUE| (PRIMARY KEY|UNIQUE|ATTACH PARTITION) ') AS is_referable,
               min(role) AS role, min(schemas) FILTER (WHERE object LIKE 'partition %') AS schemas
          FROM script WHERE NOT is_refresh GROUP BY object
        HAVING replicate.drop_by_label(object) IS NOT NULL OR object ~ '^(function|procedure) '
    ), compared AS (
        SELECT object, old.ordinal, old.digest IS DISTINCT FROM new.digest AS differs, old.is_referable,
               old.digest IS NOT NULL AS was_there, object ~ '^(materialized )?view ' AS is_view, old.role, old.schemas
          FROM jsonb_populate_recordset(NULL::replicate.baseline_object, (SELECT objects FROM known)) old
          FULL JOIN new USING (object)
         WHERE (SELECT objects IS NOT NULL FROM known) AND CASE
                   WHEN new.digest IS NOT NULL OR NOT EXISTS (SELECT FROM tables WHERE has_left) THEN true
                   ELSE object NOT IN (SELECT replicate.existing_labels(server_version)) END
    ), redone AS MATERIALIZED (
        SELECT *, replicate.drop_by_label(object) AS dropping FROM compared
         WHERE differs
            OR is_view AND (EXISTS (SELECT FROM tables WHERE NOT has_left)
                            OR EXISTS (SELECT FROM compared WHERE is_view AND differs))
            OR EXISTS (SELECT FROM compared WHERE is_referable AND differs) AND object IN (
                   SELECT object FROM script WHERE object LIKE 'table constraint %' AND statement LIKE '% FOREIGN KEY (%')
    ), steps(section, place, phase, object, guard, statement, role, schemas, is_refresh) AS (
        -- Of these, only detaching plans a query on a table.
        SELECT 1, ARRAY[-ordinal]::bigint[], 'before', object, 'false', replicate.unless_gone(dropping),
               CASE WHEN object LIKE 'partition %' THEN role END, schemas, false
          FROM redone WHERE dropping IS NOT NULL AND was_there
        UNION ALL
        SELECT 2, ARRAY[rank, -(new).height, relid::bigint, place], phase, 'table ' || ((old).layout ->> 'name'),
               (phase <> 'before')::text, statement, role, schemas, false
          FROM tables, replicate.table_changes(old, new, server_version) WHERE NOT has_left
        UNION ALL
        SELECT 3, ARRAY[s.ordinal], CASE WHEN dropping IS NOT NULL THEN 'finish' ELSE phase END, object,
               CASE WHEN r.object IS NOT NULL THEN 'true' ELSE guard END,
               CASE WHEN dropping IS NULL OR is_view THEN statement ELSE replicate.unless_there(object, statement) END,
               s.role, s.schemas, is_refresh
          FROM script s LEFT JOIN (SELECT * FROM redone WHERE dropping IS NOT NULL OR was_there) r USING (object)
        UNION ALL
        SELECT 4, NULL, 'baseline', 'the schema', 'true', current::text, NULL, NULL, false
          FROM jsonb_build_object('origin', replicate.baseline_origin(),
                                  'tables', ARRAY(SELECT new FROM new_tables ORDER BY relid),
                                  'objects', ARRAY(SELECT new FROM new ORDER BY ordinal)) current
         WHERE current IS DISTINCT FROM baseline)
    SELECT row_number() OVER (ORDER BY section, place), phase, object, guard, statement, role, schemas, is_refresh
      FROM steps
$$;
