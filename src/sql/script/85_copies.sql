/*
 * Scripting the subscriber's schema: tables with a target or a column list.
 *
 * Such a copy is a plain table with the published columns, and the indexes that use no others.  DDL
 * cannot be replayed on it, so its layout is stored, and the steps are the difference between two
 * layouts.  They never tighten what the subscriber's rows might not meet yet.
 */

CREATE TYPE replicate.layout_column AS (attnum int2, name name, type text, not_null boolean);
CREATE TYPE replicate.layout_index AS (id oid, name name, is_primary boolean, is_unique boolean, definition text);

CREATE FUNCTION replicate.copy_indexes(table_id oid, attnums int2[], name_prefix text)
RETURNS SETOF replicate.layout_index LANGUAGE sql STABLE AS $$
    SELECT indexrelid, format('%s_%s', left(name_prefix, 12), left(md5(concat(name_prefix, is_primary, is_unique, definition)), 12))::name,
           is_primary, is_unique, definition
      FROM pg_index, pg_get_indexdef(indexrelid) whole,
           LATERAL (SELECT indisprimary AND indimmediate, indisunique AND indimmediate) k(is_primary, is_unique),
           LATERAL (SELECT CASE WHEN is_primary THEN
               format('(%s)', (SELECT string_agg(quote_ident(c), ', ')
                                 FROM unnest(replicate.column_names(table_id, (indkey::int2[])[:indnkeyatts - 1])) c))
               ELSE substr(whole, strpos(whole, table_id::regclass || ' USING ') + length(table_id::regclass::text) + 1)
               END) d(definition)
     WHERE indrelid = table_id AND indisvalid AND NOT indisexclusion
       AND array_remove(indkey::int2[], 0::int2) <@ attnums
       AND NOT EXISTS (SELECT FROM pg_depend
                        WHERE (classid, objid, refobjid) = ('pg_class'::regclass, indexrelid, table_id)
                          AND refobjsubid > 0 AND refobjsubid <> ALL (attnums))
$$;

-- NULL stands for the table's own name, and for all its columns.
CREATE FUNCTION replicate.copy_layout(table_id oid, target text, listed int2[]) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT jsonb_build_object(
        'name', n.name, 'owner', (SELECT relowner FROM pg_class WHERE oid = table_id), 'columns', c.columns,
        'indexes', (SELECT coalesce(jsonb_agg(i ORDER BY i.name), '[]') FROM (
                        SELECT DISTINCT ON (name) * FROM replicate.copy_indexes(table_id, c.attnums, (parse_ident(n.name))[2])) i))
      FROM (SELECT coalesce(target, replicate.qualified_name(table_id))) n(name),
           (SELECT coalesce(jsonb_agg((attnum, attname, replicate.script_declared_type(atttypid, atttypmod, attcollation),
                                       replicate.script_is_not_null(a))::replicate.layout_column ORDER BY attnum), '[]'),
                   coalesce(array_agg(attnum), '{}')
              FROM pg_attribute a
             WHERE attrelid = table_id AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'
               AND (listed IS NULL OR attnum = ANY (listed))) c(columns, attnums)
$$;

CREATE FUNCTION replicate.layout_columns(layout jsonb) RETURNS SETOF replicate.layout_column
LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM pg_catalog.jsonb_populate_recordset(NULL::replicate.layout_column, layout -> 'columns')
$$;

CREATE FUNCTION replicate.layout_indexes(layout jsonb) RETURNS SETOF replicate.layout_index
LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM pg_catalog.jsonb_populate_recordset(NULL::replicate.layout_index, layout -> 'indexes')
$$;

-- The types, collations and functions that a copy uses.
CREATE FUNCTION replicate.copy_needs(table_id oid, layout jsonb) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT replicate.script_creator(refclassid, refobjid)
          FROM (SELECT table_id, attnum FROM replicate.layout_columns(layout)
                UNION ALL SELECT id, 0 FROM replicate.layout_indexes(layout)) part(id, subid)
          JOIN pg_depend ON (classid, objid, objsubid) = ('pg_class'::regclass, id, subid)
         WHERE deptype = 'n' AND refclassid <> classid AND NOT replicate.script_is_builtin(refclassid, refobjid));
END
$$;

-- The value that a new column has in the rows from before it, as SQL; NULL if it has none.
CREATE FUNCTION replicate.missing_value(table_id oid, column_name name) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT format('%L::%s', array_to_string(attmissingval, ''), format_type(atttypid, atttypmod))
      FROM replicate.descendants(ARRAY[table_id]) leaf JOIN pg_attribute ON (attrelid, attname) = (leaf, column_name)
     WHERE atthasmissing LIMIT 1
$$;

CREATE FUNCTION replicate.copy_column_changes(table_id oid, old jsonb, new jsonb) RETURNS text[]
LANGUAGE sql STABLE AS $$
    SELECT array_agg(format('ALTER TABLE %s %s', new ->> 'name', action) ORDER BY rank, attnum)
      FROM replicate.layout_columns(old) o FULL JOIN replicate.layout_columns(new) n USING (attnum),
           quote_ident(o.name) old_name, quote_ident(n.name) new_name,
           LATERAL (SELECT CASE WHEN o.name IS NULL THEN replicate.missing_value(table_id, n.name) END) m(missing),
           LATERAL (VALUES
               (1, n.name IS NULL, format('DROP COLUMN IF EXISTS %s CASCADE', old_name)),
               (2, o.name <> n.name, format('RENAME %s TO %s', old_name, new_name)),
               (3, o.type <> n.type, format('ALTER %1$s TYPE %2$s USING %1$s::text::%2$s', new_name, n.type)),
               (4, o.not_null AND NOT n.not_null, format('ALTER %s DROP NOT NULL', new_name)),
               (5, o.name IS NULL, format('ADD COLUMN IF NOT EXISTS %s %s%s', new_name, n.type, ' DEFAULT ' || missing)),
               (6, missing IS NOT NULL, format('ALTER %s DROP DEFAULT', new_name))) c(rank, applies, action)
     WHERE applies
$$;

-- A table that the DBA has made may have a primary key already.
CREATE FUNCTION replicate.copy_index_statement(target text, i replicate.layout_index) RETURNS text
LANGUAGE sql STABLE RETURN CASE
    WHEN (i).is_primary THEN replicate.script_block(format(
        'IF NOT EXISTS (SELECT FROM pg_index WHERE indrelid = %L::regclass AND indisprimary) THEN %s END IF;', target,
        replicate.script_execute(ARRAY[format('ALTER TABLE %s ADD CONSTRAINT %I PRIMARY KEY %s', target, (i).name, (i).definition)])))
    ELSE format('CREATE %sINDEX IF NOT EXISTS %I ON %s %s', CASE WHEN (i).is_unique THEN 'UNIQUE ' END,
                (i).name, target, (i).definition) END;

-- Enough of an object for the steps that give it to its owner.
CREATE FUNCTION replicate.copy_object(layout jsonb, guard text, OUT o replicate.script_object)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    o.kind := 'table';
    o.identity := layout ->> 'name';
    o.label := 'table ' || o.identity;
    o.schema := quote_ident((parse_ident(o.identity))[1]);
    o.owner := layout ->> 'owner';
    o.guard := guard;
END
$$;

-- Creates a copy if old is NULL and the subscriber lacks it, and otherwise alters it.
CREATE FUNCTION replicate.copy_steps(table_id oid, old jsonb, new jsonb, server_version int)
RETURNS SETOF replicate.script_step LANGUAGE plpgsql STABLE AS $$
DECLARE
    target text := new ->> 'name';
    parts text[] := parse_ident(target);
    old_parts text[] := parse_ident(old ->> 'name');
    o replicate.script_object := replicate.copy_object(new, CASE WHEN old IS NULL THEN format(
        'NOT EXISTS (SELECT FROM pg_class WHERE relname = %L AND relnamespace = to_regnamespace(%L))',
        parts[2], quote_ident(parts[1])) ELSE 'true' END);
    role text := CASE WHEN old IS NOT NULL OR replicate.script_has_code(replicate.copy_needs(table_id, new))
                      THEN replicate.script_lesser_role(coalesce((old ->> 'owner')::oid, o.owner)) END;
BEGIN
    RETURN QUERY SELECT * FROM replicate.script_role_steps(ARRAY[o], server_version);
    RETURN QUERY SELECT * FROM replicate.script_steps('define', 'schema ' || o.schema,
        format('to_regnamespace(%L) IS NULL', o.schema), ARRAY['CREATE SCHEMA IF NOT EXISTS ' || o.schema]);
    RETURN QUERY
        SELECT 'define', o.label, o.guard, s, role, ARRAY[o.schema]
          FROM unnest(ARRAY(
              SELECT CASE WHEN is_primary THEN format('ALTER TABLE IF EXISTS %s DROP CONSTRAINT IF EXISTS %I', old ->> 'name', i.name)
                          ELSE format('DROP INDEX IF EXISTS %I.%I', old_parts[1], i.name) END
                FROM replicate.layout_indexes(old) i WHERE i.name NOT IN (SELECT n.name FROM replicate.layout_indexes(new) n))
              || CASE WHEN old_parts[1] <> parts[1] THEN format('ALTER TABLE IF EXISTS %s SET SCHEMA %s', old ->> 'name', o.schema) END
              || CASE WHEN old_parts[2] <> parts[2] THEN format('ALTER TABLE %s.%I RENAME TO %I', o.schema, old_parts[2], parts[2]) END
              || CASE WHEN old IS NOT NULL THEN replicate.copy_column_changes(table_id, old, new) ELSE
                 ARRAY(SELECT format('CREATE TABLE %s (%s)', target, string_agg(
                                  format('%I %s%s', c.name, type, CASE WHEN not_null THEN ' NOT NULL' END), ', '))
                         FROM replicate.layout_columns(new) c) END) s
         WHERE s IS NOT NULL;
    IF old -> 'owner' IS DISTINCT FROM new -> 'owner' THEN
        RETURN QUERY SELECT * FROM replicate.script_steps('define', o.label, o.guard,
                                                          ARRAY[replicate.script_owner(o, server_version)]);
    END IF;
    RETURN QUERY
        SELECT 'index', o.label, o.guard, replicate.copy_index_statement(target, i),
               CASE WHEN role IS NOT NULL THEN replicate.script_lesser_role(o.owner) END, ARRAY[o.schema]
          FROM replicate.layout_indexes(new) i WHERE i.name NOT IN (SELECT n.name FROM replicate.layout_indexes(old) n);
    IF old IS NULL THEN
        RETURN QUERY SELECT * FROM replicate.script_undo_steps(ARRAY[o]);
    END IF;
END
$$;
