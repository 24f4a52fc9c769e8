-- A publication's schema and apply routines as a script, for DBAs who set subscribers up by hand.

-- What the agent would do by itself, as a starting point.
CREATE FUNCTION replicate.routine_body(article replicate.published, operation text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH published AS (
        SELECT attnum, quote_ident(attname) AS name, attnum = ANY (key) AS is_key,
               attgenerated = '' OR article.copy_of IS NOT NULL AS is_written,
               attidentity <> 'a' OR article.copy_of IS NOT NULL AS is_settable
          FROM pg_attribute LEFT JOIN (
              SELECT (indkey::int2[])[:indnkeyatts - 1] FROM pg_index
               WHERE indrelid = article.relid AND (indisprimary OR indisreplident) ORDER BY indisprimary DESC LIMIT 1) k(key) ON true
         WHERE attrelid = article.relid AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'
           AND (attnum = ANY ((article.options).columns)) IS NOT FALSE
    ), matching(condition) AS (
        SELECT coalesce(string_agg(format('t.%1$s = old_row.%1$s', name), ' AND ' ORDER BY attnum) FILTER (WHERE is_key),
                        format('t.ctid = (SELECT ctid FROM %s s WHERE ROW(%s)::text = ROW(%s)::text LIMIT 1)', article.target,
                               string_agg('s.' || name, ', ' ORDER BY attnum), string_agg('old_row.' || name, ', ' ORDER BY attnum)))
          FROM published)
    SELECT CASE operation
        WHEN 'insert' THEN format(E'INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE\n    VALUES (%s);', article.target,
                                  string_agg(name, ', ' ORDER BY attnum), string_agg('new_row.' || name, ', ' ORDER BY attnum))
        WHEN 'update' THEN format(E'UPDATE %s t SET %s\n     WHERE %s;', article.target,
                                  string_agg(format('%1$s = new_row.%1$s', name), ', ' ORDER BY attnum) FILTER (WHERE is_settable),
                                  min(condition))
        ELSE format('DELETE FROM %s t WHERE %s;', article.target, min(condition)) END
      FROM published, matching WHERE is_written
$$;

-- A routine that an article names keeps that name.  The others are named after table and operation.
CREATE FUNCTION replicate.routine_template(article replicate.published, operation text, routine text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format(E'CREATE OR REPLACE PROCEDURE %s(%s)\nLANGUAGE plpgsql AS %3$s\nBEGIN\n    %4$s\nEND %3$s',
                  CASE cardinality(parse_ident(routine)) WHEN 2 THEN routine
                       ELSE format('%I.%s', table_name[1], coalesce(routine, quote_ident(left(table_name[2], 56) || '_' || operation))) END,
                  concat_ws(', ', CASE WHEN operation <> 'insert' THEN 'old_row ' || article.target END,
                            CASE WHEN operation <> 'delete' THEN 'new_row ' || article.target END),
                  format('$%s$', CASE WHEN body LIKE '%$%' THEN 'body_' || md5(body) END), body)
      FROM parse_ident(article.target) table_name, replicate.routine_body(article, operation) body
$$;

CREATE FUNCTION replicate.script_publication(name text, server_version int DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p replicate.publication_settings := replicate.find_publication(name);
    version int := coalesce(server_version * 10000, current_setting('server_version_num')::int);
BEGIN
    PERFORM replicate.refuse_option('server_version must be between 15 and 18', 'Pass the subscriber''s major version.')
      WHERE server_version NOT BETWEEN 15 AND 18;
    PERFORM replicate.require_readable(p);
    RETURN (SELECT string_agg(statement || E';\n', E'\n' ORDER BY section, ordinal) FROM (
        SELECT 1, ordinality, format('SET %s', setting)
          FROM unnest(ARRAY['search_path = pg_catalog, pg_temp', 'check_function_bodies = off',
                            'standard_conforming_strings = on', 'lc_monetary = ''C''']) WITH ORDINALITY s(setting)
        UNION ALL
        SELECT 2, s.ordinal, regexp_replace(s.statement, '^CREATE SCHEMA (?!IF NOT EXISTS )', 'CREATE SCHEMA IF NOT EXISTS ')
          FROM replicate.script_articles(p.id, version) s WHERE s.phase <> 'undo'
        UNION ALL
        SELECT 3, row_number() OVER (ORDER BY (a.article).target, r.rank),
               replicate.routine_template(a.article, r.operation, nullif(r.routine, 'ignore'))
          FROM (SELECT DISTINCT ON (target) t FROM replicate.published t WHERE publication_id = p.id) a(article),
               LATERAL (VALUES (1, 'insert', ((a.article).options).on_insert), (2, 'update', ((a.article).options).on_update),
                               (3, 'delete', ((a.article).options).on_delete)) r(rank, operation, routine)
        UNION ALL
        SELECT 4, 1, 'RESET search_path') parts(section, ordinal, statement));
END
$$;
COMMENT ON FUNCTION replicate.script_publication IS
    'Returns the subscriber''s schema, and templates of apply routines for each table, as SQL.';
