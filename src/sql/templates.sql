-- A publication's schema and apply routines as a script, for DBAs who set subscribers up by hand.

-- The published columns of a table.  A copy has no generated ones.
CREATE FUNCTION replicate.template_columns(article replicate.published)
RETURNS TABLE (attnum int2, name text, is_key boolean, is_written boolean, is_settable boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT attnum, quote_ident(attname), attnum = ANY (key) AND (key <@ (article.options).columns) IS NOT FALSE,
           attgenerated = '' OR article.copy_of IS NOT NULL, attidentity <> 'a' OR article.copy_of IS NOT NULL
      FROM pg_attribute LEFT JOIN (
          SELECT (indkey::int2[])[:indnkeyatts - 1] FROM pg_index
           WHERE indrelid = article.relid AND (indisprimary OR indisreplident)
           ORDER BY indisprimary DESC LIMIT 1) k(key) ON true
     WHERE attrelid = article.relid AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'
       AND (attnum = ANY ((article.options).columns)) IS NOT FALSE
     ORDER BY attnum
$$;

-- Finds old_row as "t".  Without a key, any one of its copies.
CREATE FUNCTION replicate.template_condition(article replicate.published) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(
        string_agg(format('t.%1$s = old_row.%1$s', name), ' AND ') FILTER (WHERE is_key),
        format(E'(t.tableoid, t.ctid) = (SELECT tableoid, ctid FROM %s s\n'
               '            WHERE ROW(%s)::text = ROW(%s)::text LIMIT 1)',
               article.target, string_agg('s.' || name, ', '), string_agg('old_row.' || name, ', ')))
      FROM replicate.template_columns(article)
$$;

-- What the agent would do by itself.  UPDATE cannot set an identity that is generated always.
CREATE FUNCTION replicate.routine_body(article replicate.published, operation text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN operation = 'insert' THEN inserting WHEN operation = 'delete' THEN deleting
                WHEN can_update THEN updating ELSE deleting || E'\n    ' || inserting END
      FROM replicate.template_condition(article) condition, LATERAL (
          SELECT format(E'INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE\n    VALUES (%s);', article.target,
                        string_agg(name, ', '), string_agg('new_row.' || name, ', ')),
                 format(E'UPDATE %s t SET %s\n     WHERE %s;', article.target,
                        string_agg(format('%1$s = new_row.%1$s', name), ', '), condition),
                 format('DELETE FROM %s t WHERE %s;', article.target, condition), bool_and(is_settable)
            FROM replicate.template_columns(article) WHERE is_written
      ) s(inserting, updating, deleting, can_update)
$$;

-- A routine that an article names keeps that name.  The others are named after table and operation.
CREATE FUNCTION replicate.routine_template(article replicate.published, operation text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format(E'CREATE OR REPLACE PROCEDURE %s%s(%s)\nLANGUAGE plpgsql AS %4$s\nBEGIN\n    %5$s\nEND %4$s',
                  CASE WHEN routine IS NULL OR cardinality(parse_ident(routine)) = 1
                       THEN quote_ident(table_name[1]) || '.' END,
                  coalesce(routine, quote_ident(left(table_name[2], 56) || '_' || operation)),
                  concat_ws(', ', CASE WHEN operation <> 'insert' THEN 'old_row ' || article.target END,
                            CASE WHEN operation <> 'delete' THEN 'new_row ' || article.target END),
                  format('$%s$', CASE WHEN body LIKE '%$%' THEN 'body_' || md5(body) END), body)
      FROM parse_ident(article.target) table_name, replicate.routine_body(article, operation) body,
           nullif(to_jsonb(article.options) ->> ('on_' || operation), 'ignore') routine
$$;

CREATE FUNCTION replicate.script_publication(name text, server_version int DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p replicate.publication_settings := replicate.find_publication(name);
    version int := coalesce(server_version * 10000, current_setting('server_version_num')::int);
BEGIN
    PERFORM replicate.refuse_option('server_version must be between 15 and 18',
                                    'Pass the subscriber''s major version.')
      WHERE server_version NOT BETWEEN 15 AND 18;
    PERFORM replicate.require_readable(p);
    RETURN (SELECT string_agg(statement || E';\n', E'\n' ORDER BY section, ordinal) FROM (
        SELECT 1, ordinality, format('SET %s', setting)
          FROM unnest(ARRAY['search_path = pg_catalog, pg_temp', 'check_function_bodies = off',
                            'standard_conforming_strings = on', 'lc_monetary = ''C'''])
               WITH ORDINALITY s(setting)
        UNION ALL
        SELECT 2, s.ordinal,
               regexp_replace(s.statement, '^CREATE SCHEMA (?!IF NOT EXISTS )', 'CREATE SCHEMA IF NOT EXISTS ')
          FROM replicate.script_articles(p.id, version) s WHERE s.phase <> 'undo'
        UNION ALL
        SELECT 3, row_number() OVER (ORDER BY (article).target, rank),
               replicate.routine_template(article, operation)
          FROM (SELECT DISTINCT ON (target) t FROM replicate.published t WHERE publication_id = p.id) a(article),
               unnest('{insert,update,delete}'::text[]) WITH ORDINALITY o(operation, rank)
        UNION ALL
        SELECT 4, 1, 'RESET search_path') parts(section, ordinal, statement));
END
$$;
COMMENT ON FUNCTION replicate.script_publication IS
    'Returns the subscriber''s schema, and templates of apply routines for each table, as SQL.';
