/*
 * Bringing a subscriber's columns and enum labels into line where no DDL tells what has happened.
 *
 * Only names can be compared, so nothing is dropped: a column that the publisher lacks may be the
 * subscriber's own.  It only must not keep new rows out.
 */

-- A type is changed only in a table that replication has created, as the DBA may have chosen it.
CREATE FUNCTION replicate.column_alignment(target text, layout jsonb, retypes boolean, OUT guard text, OUT statement text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('EXISTS (%s)', actions),
           'DO ' || quote_literal(format(
               'DECLARE action text; BEGIN FOREACH action IN ARRAY ARRAY(%s) LOOP EXECUTE %L || action; END LOOP; END',
               actions, format('ALTER TABLE %s ', target)))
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

-- The tables that a subscriber should have.  is_ours unless the DBA has made them.
CREATE FUNCTION replicate.subscriber_layouts(subscription int)
RETURNS TABLE (relid oid, layout jsonb, is_ours boolean, height int)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH articles AS (
        SELECT p.*, a.init NOT IN ('nosync', 'trust') AS is_ours
          FROM replicate.agent_articles a JOIN replicate.published p USING (id)
         WHERE a.subscription = subscriber_layouts.subscription)
    SELECT ancestor, replicate.copy_layout(ancestor, NULL, NULL), bool_and(is_ours), max(depth)
      FROM articles, replicate.ancestors(relid) WHERE copy_of IS NULL GROUP BY ancestor
    UNION ALL
    SELECT l.relid, l.layout, bool_and(is_ours), 0
      FROM articles a JOIN replicate.article_layouts l ON (l.publication_id, l.relid) = (a.publication_id, copy_of)
     GROUP BY l.relid, l.layout
$$;

-- Steps as in script/80_steps.sql.  A parent comes first, since its partitions and children follow it.
CREATE FUNCTION replicate.alignment_steps(subscription int)
RETURNS TABLE (ordinal bigint, phase text, object text, guard text, statement text, role text, schemas text[])
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH tables AS (SELECT * FROM replicate.subscriber_layouts(subscription))
    SELECT row_number() OVER (ORDER BY e.enumtypid, e.enumsortorder), 'types', 'type ' || e.enumtypid::regtype,
           format('to_regtype(%1$L) IS NOT NULL AND NOT EXISTS (SELECT FROM pg_enum'
                  ' WHERE enumtypid = to_regtype(%1$L) AND enumlabel = %2$L)', e.enumtypid::regtype, e.enumlabel),
           format('ALTER TYPE %s ADD VALUE IF NOT EXISTS %L%s', e.enumtypid::regtype, e.enumlabel, ' AFTER ' || quote_literal(
               lag(e.enumlabel) OVER (PARTITION BY e.enumtypid ORDER BY e.enumsortorder))), NULL, NULL::text[]
      FROM pg_enum e
     WHERE e.enumtypid IN (SELECT unnest(ARRAY[t.oid, t.typelem, t.typbasetype])
                             FROM tables JOIN pg_attribute ON attrelid = relid JOIN pg_type t ON t.oid = atttypid)
    UNION ALL
    SELECT row_number() OVER (ORDER BY height DESC, relid), 'tables', 'table ' || (layout ->> 'name'), a.guard, a.statement,
           replicate.script_lesser_role((layout ->> 'owner')::oid), NULL
      FROM tables, replicate.column_alignment(layout ->> 'name', layout, is_ours) a
$$;
