/*
 * Following the publisher's schema from one refresh of a snapshot publication to the next.
 *
 * No DDL is captured, so the script is compared with the last one.  What has changed or gone is dropped
 * before the rows are mended, and created again after them, when they meet its constraints.  The last
 * refresh may have committed only on the subscriber, so every step here can be repeated.
 */

CREATE TABLE replicate.refreshed_objects (
    subscription_id int REFERENCES replicate.subscription_settings ON DELETE CASCADE,
    object text,
    ordinal int NOT NULL,
    digest text NOT NULL,
    PRIMARY KEY (subscription_id, object)
);

CREATE TABLE replicate.refreshed_tables (
    subscription_id int REFERENCES replicate.subscription_settings ON DELETE CASCADE,
    relid oid,
    layout jsonb NOT NULL,
    PRIMARY KEY (subscription_id, relid)
);

-- Takes the label of a step's object.  Returns NULL for kinds that are not dropped to be changed.
CREATE FUNCTION replicate.drop_by_label(label text) RETURNS text
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT regexp_replace(label, pattern, statement)
      FROM (SELECT '(?:"(?:[^"]|"")+"|[^" .]+)') i(name), LATERAL (VALUES
               ('^table constraint (' || name || ') on (.*)', 'ALTER TABLE \2 DROP CONSTRAINT \1'),
               ('^default value for (.*)\.(' || name || ')$', 'ALTER TABLE ONLY \1 ALTER \2 DROP DEFAULT'),
               ('^statistics object (.*)', 'DROP STATISTICS \1'),
               ('^((?:index|trigger|policy|view|materialized view|rule(?! "_RETURN")) .*)', 'DROP \1')
           ) kinds(pattern, statement)
     WHERE label ~ pattern
$$;

-- A partition's or child's parts come and go with those of its parent.
CREATE FUNCTION replicate.repeatable(statement text, is_part boolean DEFAULT false) RETURNS text LANGUAGE sql STABLE
    RETURN replicate.script_block(format(
        'EXECUTE %L; EXCEPTION WHEN %s OR undefined_column OR duplicate_column OR duplicate_table OR duplicate_object'
        ' OR invalid_table_definition OR wrong_object_type%s THEN NULL;',
        statement, replicate.absence_errors(), CASE WHEN is_part THEN ' OR dependent_objects_still_exist' END));

-- What has become of a table that the last refresh saw.  Alignment adds and retypes columns.
CREATE FUNCTION replicate.table_changes(old jsonb, new jsonb) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY[CASE WHEN was[1] <> will[1] THEN format('CREATE SCHEMA IF NOT EXISTS %I', will[1]) END,
                 CASE WHEN was[1] <> will[1] THEN format('ALTER TABLE %s SET SCHEMA %I', old ->> 'name', will[1]) END,
                 CASE WHEN was[2] <> will[2] THEN format('ALTER TABLE %I.%I RENAME TO %I', will[1], was[2], will[2]) END]
           || ARRAY(SELECT format('ALTER TABLE %s %s', new ->> 'name', CASE
                                  WHEN n.name IS NULL THEN format('DROP COLUMN %I', o.name)
                                  ELSE format('RENAME %I TO %I', o.name, n.name) END)
                      FROM replicate.layout_columns(old) o LEFT JOIN replicate.layout_columns(new) n USING (attnum)
                     WHERE o.name IS DISTINCT FROM n.name ORDER BY n.name IS NOT NULL, attnum)
      FROM parse_ident(old ->> 'name') was, parse_ident(new ->> 'name') will
$$;

-- Stores the tables' layouts, and returns the statements that lead to them from the stored ones.
CREATE FUNCTION replicate.refresh_table_changes(
    subscription int, OUT statements text[], OUT has_changes boolean, OUT some_have_left boolean)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH new AS (
        SELECT relid, layout - 'indexes' AS layout, height FROM replicate.subscriber_layouts(subscription)
    ), old AS (
        DELETE FROM replicate.refreshed_tables WHERE subscription_id = subscription RETURNING relid, layout
    ), stored AS (
        INSERT INTO replicate.refreshed_tables
        SELECT subscription, relid, layout FROM new WHERE (SELECT count(*) FROM old) >= 0
    ), changes AS (
        SELECT relid, height, CASE WHEN new.layout IS NOT NULL THEN replicate.table_changes(old.layout, new.layout)
                                   ELSE ARRAY[format('DROP TABLE %s CASCADE', old.layout ->> 'name')] END AS steps
          FROM old LEFT JOIN new USING (relid)
         WHERE old.layout IS DISTINCT FROM new.layout
           -- A table that has only left the publication stays.
           AND (new.layout IS NOT NULL OR NOT EXISTS (SELECT FROM pg_class WHERE oid = relid)))
    SELECT ARRAY(SELECT s FROM changes, unnest(steps) WITH ORDINALITY u(s, n) WHERE s IS NOT NULL
                  ORDER BY height DESC NULLS FIRST, relid, n),
           EXISTS (SELECT FROM changes),
           EXISTS (SELECT FROM old JOIN pg_class ON oid = relid WHERE relid NOT IN (SELECT relid FROM new))
$$;

/*
 * The subscription's script, preceded by a phase 'before' that needs no guards.  Views are made anew
 * whenever a table or a view has changed, as they would be in the way.  The parts of a table that has
 * left the publication are no longer in the script, but stay.
 */
CREATE FUNCTION replicate.refresh_steps(subscription int, server_version int, follows boolean)
RETURNS TABLE (ordinal bigint, phase text, object text, guard text, statement text, role text, schemas text[],
               is_refresh boolean)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET lock_timeout = '500ms' AS $$
    WITH script AS (
        SELECT s.*, s.object LIKE 'materialized view %' AND statement ~ '^(DO .*)?REFRESH MATERIALIZED' AS is_refresh
          FROM replicate.subscription_settings, replicate.script_articles(publication_id, server_version) s
         WHERE id = subscription AND init <> 'nosync'
    ), new AS (
        SELECT object, min(ordinal) AS ordinal, md5(string_agg(statement, ';' ORDER BY ordinal)) AS digest
          FROM script WHERE NOT is_refresh GROUP BY object
    ), old AS (
        DELETE FROM replicate.refreshed_objects WHERE subscription_id = subscription RETURNING object, ordinal, digest
    ), stored AS (
        INSERT INTO replicate.refreshed_objects SELECT subscription, * FROM new WHERE (SELECT count(*) FROM old) >= 0
    ), tables AS MATERIALIZED (
        SELECT * FROM replicate.refresh_table_changes(subscription)
    ), compared AS (
        SELECT object, coalesce(old.ordinal, new.ordinal) AS ordinal, old.digest IS DISTINCT FROM new.digest AS differs,
               old.digest IS NOT NULL AS was_there, new.digest IS NOT NULL AS is_there,
               object ~ '^(materialized )?view ' AS is_view
          FROM old FULL JOIN new USING (object) WHERE follows AND EXISTS (SELECT FROM old)
    ), redone AS (
        SELECT *, replicate.drop_by_label(object) AS dropping FROM compared
         WHERE differs OR is_view AND (SELECT has_changes OR EXISTS (SELECT FROM compared WHERE is_view AND differs) FROM tables))
    SELECT row_number() OVER (ORDER BY section, ordinal), phase, object, guard, statement, role, schemas, is_refresh
      FROM (SELECT 1, -ordinal, 'before', object, 'false', replicate.repeatable(dropping, object LIKE 'index %'),
                   NULL, NULL::text[], false
              FROM redone, tables WHERE dropping IS NOT NULL AND was_there AND (is_there OR NOT some_have_left)
            UNION ALL
            SELECT 2, n, 'before', 'a table', 'false', replicate.repeatable(s), NULL, NULL, false
              FROM tables, unnest(statements) WITH ORDINALITY u(s, n) WHERE follows
            UNION ALL
            SELECT 3, s.ordinal, CASE WHEN r.dropping IS NOT NULL THEN 'finish' ELSE phase END, object,
                   CASE WHEN r.object IS NOT NULL THEN 'true' ELSE guard END,
                   CASE WHEN r.dropping IS NULL OR r.is_view THEN statement
                        ELSE replicate.repeatable(regexp_replace(statement, '^(CREATE (UNIQUE )?INDEX .*?) ON ONLY ', '\1 ON ')) END,
                   role, schemas, is_refresh
              FROM script s LEFT JOIN (SELECT * FROM redone WHERE dropping IS NOT NULL
                                           OR was_there AND object ~ '^(function|procedure) ') r USING (object)
           ) steps(section, ordinal, phase, object, guard, statement, role, schemas, is_refresh)
$$;
