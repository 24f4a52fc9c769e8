/*
 * Bringing a subscriber's columns and enum labels into line where no DDL tells what has happened.
 *
 * Only names can be compared, so nothing is dropped: a column that the publisher lacks may be the
 * subscriber's own.  It only must not keep new rows out.
 */

/*
 * A type is changed only in a table that replication has created, as the DBA may have chosen it.  If the
 * old values do not fit the new type, a table that may be emptied gets all its rows again.
 */
CREATE FUNCTION replicate.column_alignment(
    target text, layout jsonb, retypes boolean, may_empty boolean, OUT guard text, OUT statement text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('EXISTS (%s)', actions),
           'DO ' || quote_literal(format(
               'DECLARE action text; BEGIN FOREACH action IN ARRAY ARRAY(%1$s) LOOP BEGIN EXECUTE %2$L || action;'
               ' EXCEPTION WHEN data_exception OR integrity_constraint_violation THEN'
               '  IF NOT %3$L::boolean THEN RAISE; END IF; EXECUTE %4$L; EXECUTE %2$L || action; END; END LOOP; END',
               actions, format('ALTER TABLE %s ', target), may_empty, 'DELETE FROM ' || target))
      FROM format(
          'SELECT a FROM jsonb_to_recordset(%1$L) c(name name, type text, bare_type text, not_null boolean)'
          ' FULL JOIN (SELECT * FROM pg_attribute WHERE attrelid = to_regclass(%2$L) AND attnum > 0 AND NOT attisdropped) s'
          ' ON attname = name, LATERAL (VALUES'
          ' (attname IS NULL, ''ADD '' || quote_ident(name) || '' '' || type),'
          ' (%3$L AND attinhcount = 0 AND attgenerated = '''' AND bare_type <> format_type(atttypid, atttypmod),'
          '  ''ALTER '' || quote_ident(name) || '' TYPE '' || type || '' USING '' || quote_ident(name) || ''::text::'' || bare_type),'
          ' (attnotnull AND attinhcount = 0 AND attidentity = '''' AND coalesce(%3$L AND NOT not_null, NOT atthasdef),'
          '  ''ALTER '' || quote_ident(attname) || '' DROP NOT NULL'')) v(applies, a)'
          ' WHERE applies AND to_regclass(%2$L) IS NOT NULL',
          (SELECT jsonb_agg(to_jsonb(c) || jsonb_build_object('bare_type', regexp_replace(type, ' COLLATE .*', '')))
             FROM replicate.layout_columns(layout) c), target, retypes) actions
$$;

/*
 * The tables that a subscriber should have.  is_ours unless the DBA has made them.  is_exact says that
 * they hold nothing but the publisher's rows.
 */
CREATE FUNCTION replicate.subscriber_layouts(terms replicate.terms)
RETURNS TABLE (relid oid, layout jsonb, is_ours boolean, is_exact boolean, is_copy boolean, height int)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH articles AS (
        SELECT p.*, a.init NOT IN ('nosync', 'trust') AS is_ours,
               num_nonnulls((options).on_insert, (options).on_update, (options).on_delete) = 0 AS has_no_routine
          FROM replicate.articles_under(terms) a JOIN replicate.published p USING (id))
    SELECT ancestor, replicate.copy_layout(ancestor, NULL, NULL), bool_and(is_ours),
           bool_and(is_ours AND has_no_routine), false, max(depth)
      FROM articles, replicate.ancestors(relid) WHERE copy_of IS NULL GROUP BY ancestor
    UNION ALL
    SELECT l.relid, l.layout, bool_and(is_ours), bool_and(is_ours AND has_no_routine), true, 0
      FROM articles a JOIN replicate.article_layouts l ON (l.publication_id, l.relid) = (a.publication_id, copy_of)
     GROUP BY l.relid, l.layout
$$;

-- The types of the tables' columns, and those that they are made of.
CREATE FUNCTION replicate.column_types(tables oid[]) RETURNS SETOF oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE types(id) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = ANY (tables)
        UNION
        SELECT part FROM types JOIN pg_type t ON t.oid = id, unnest(ARRAY[typelem, typbasetype]
                   || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)
                   || ARRAY(SELECT rngsubtype FROM pg_range WHERE id IN (rngtypid, rngmultitypid))) part)
    SELECT id FROM types
$$;

-- The first label has no previous one, and goes before whichever is first on the subscriber.
CREATE FUNCTION replicate.label_addition(type regtype, label name, previous name) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(adding || ' AFTER ' || quote_literal(previous), replicate.script_block(format(
               'EXECUTE concat(%L, (SELECT '' BEFORE '' || quote_literal(enumlabel) FROM pg_enum'
               ' WHERE enumtypid = %L::regtype ORDER BY enumsortorder LIMIT 1));', adding, type)))
      FROM format('ALTER TYPE %s ADD VALUE IF NOT EXISTS %L', type, label) adding
$$;

-- Steps as in script/80_steps.sql.  A parent comes first, since its partitions and children follow it.
CREATE FUNCTION replicate.alignment_steps(terms replicate.terms)
RETURNS TABLE (ordinal bigint, phase text, object text, guard text, statement text, role text, schemas text[])
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH tables AS (SELECT * FROM replicate.subscriber_layouts(terms))
    SELECT row_number() OVER (ORDER BY e.enumtypid, e.enumsortorder), 'types', 'type ' || e.enumtypid::regtype,
           format('to_regtype(%1$L) IS NOT NULL AND NOT EXISTS (SELECT FROM pg_enum'
                  ' WHERE enumtypid = to_regtype(%1$L) AND enumlabel = %2$L)', e.enumtypid::regtype, e.enumlabel),
           replicate.label_addition(e.enumtypid, e.enumlabel,
               lag(e.enumlabel) OVER (PARTITION BY e.enumtypid ORDER BY e.enumsortorder)), NULL, NULL::text[]
      FROM pg_enum e
     WHERE e.enumtypid IN (SELECT replicate.column_types(ARRAY(SELECT relid FROM tables)))
    UNION ALL
    SELECT row_number() OVER (ORDER BY height DESC, relid), 'tables', 'table ' || (layout ->> 'name'), a.guard, a.statement,
           replicate.script_lesser_role((layout ->> 'owner')::oid),
           ARRAY[quote_ident((parse_ident(layout ->> 'name'))[1])]
      FROM tables, replicate.column_alignment(layout ->> 'name', layout, is_ours, is_exact AND EXISTS (
               SELECT FROM replicate.publication_settings WHERE (id, kind) = (terms.publication, 'snapshot'))) a
    UNION ALL
    SELECT (SELECT count(*) FROM tables) + ordinality, 'tables', object, guard, statement, role, schemas
      FROM replicate.withdrawal_steps(
               terms.publication, ARRAY(SELECT relid FROM tables WHERE is_ours AND NOT is_copy)) WITH ORDINALITY
$$;
