/*
 * Scripting the subscriber's schema: tables with a target or a column list.
 *
 * Such a copy is a plain table with the published columns, and the indexes that use no others.  DDL
 * cannot be replayed on it, so its layout is stored, and the steps are the difference between two
 * layouts.  They never tighten what the subscriber's rows might not meet yet.
 */

-- type_id tells a type that has been renamed from another.
CREATE TYPE replicate.layout_column AS (
    attnum int2, name name, type text, type_id text, not_null boolean, is_generated boolean);
CREATE TYPE replicate.layout_index AS (
    id oid, name name, is_primary boolean, is_unique boolean, definition text);

-- What follows the table's name in CREATE INDEX, or PRIMARY KEY.  A subscriber may have more keywords.
CREATE FUNCTION replicate.copy_index_definition(i pg_catalog.pg_index) RETURNS text
LANGUAGE sql STABLE SET quote_all_identifiers = on AS $$
    SELECT CASE WHEN i.indisprimary AND i.indimmediate
        THEN (SELECT format('(%s)', string_agg(quote_ident(c), ', '))
                FROM unnest(replicate.column_names(i.indrelid, (i.indkey::int2[])[:i.indnkeyatts - 1])) c)
        ELSE substr(whole, strpos(whole, relation || ' USING ') + length(relation) + 1) END
      FROM pg_get_indexdef(i.indexrelid) whole, replicate.qualified_name(i.indrelid) relation
$$;

-- Their own names may be taken there, or tell of withheld columns.  A NULL prefix keeps them.
CREATE FUNCTION replicate.copy_indexes(table_id oid, attnums int2[], name_prefix text)
RETURNS SETOF replicate.layout_index LANGUAGE sql STABLE AS $$
    SELECT indexrelid,
           coalesce(left(name_prefix, 12) || '_'
                        || left(md5(concat(name_prefix, is_primary, is_unique, definition)), 12), relname)::name,
           is_primary, is_unique, definition
      FROM pg_index i JOIN pg_class c ON c.oid = indexrelid, replicate.copy_index_definition(i) definition,
           LATERAL (SELECT indisprimary AND indimmediate, indisunique AND indimmediate) k(is_primary, is_unique)
     WHERE indrelid = table_id AND indisvalid AND NOT indisexclusion
       AND array_remove(indkey::int2[], 0::int2) <@ attnums
       AND NOT EXISTS (SELECT FROM pg_depend
                        WHERE (classid, objid, refobjid) = ('pg_class'::regclass, indexrelid, table_id)
                          AND refobjsubid > 0 AND refobjsubid <> ALL (attnums))
$$;

-- Without a target, this is the table as it is, with the "constraints" that a copy does not have.
CREATE FUNCTION replicate.copy_layout(table_id oid, target text, listed int2[]) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT jsonb_build_object(
        'name', n.name, 'schema', (SELECT oid FROM pg_namespace WHERE nspname = (parse_ident(n.name))[1]),
        'owner', (SELECT relowner FROM pg_class WHERE oid = table_id), 'columns', c.columns,
        'indexes', ARRAY(SELECT DISTINCT ON (i.name) i
                           FROM replicate.copy_indexes(table_id, c.attnums, (parse_ident(target))[2]) i
                          ORDER BY i.name, i.id),
        'constraints', ARRAY(SELECT conname FROM pg_constraint
                              WHERE conrelid = table_id AND target IS NULL
                                AND (contype IN ('c', 'x') OR contype IN ('p', 'u') AND condeferrable)))
      FROM (SELECT coalesce(target, replicate.qualified_name(table_id))) n(name),
           (SELECT coalesce(jsonb_agg((attnum, attname,
                                       replicate.script_declared_type(atttypid, atttypmod, attcollation),
                                       concat_ws(' ', atttypid, atttypmod, attcollation),
                                       replicate.script_is_not_null(a), attgenerated <> '' AND target IS NULL
                                      )::replicate.layout_column ORDER BY attnum), '[]'),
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

-- The types, collations and functions that a copy uses, in those parts that an old layout lacks.
CREATE FUNCTION replicate.copy_needs(table_id oid, layout jsonb, old jsonb DEFAULT NULL) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT replicate.script_creator(refclassid, refobjid)
          FROM (SELECT table_id, attnum, type_id FROM replicate.layout_columns(layout)
                UNION SELECT id, 0, NULL FROM replicate.layout_indexes(layout)
                EXCEPT SELECT table_id, attnum, type_id FROM replicate.layout_columns(old)
                EXCEPT SELECT id, 0, NULL FROM replicate.layout_indexes(old)) part(id, subid)
          JOIN pg_depend ON (classid, objid, objsubid) = ('pg_class'::regclass, id, subid)
         WHERE deptype = 'n' AND refclassid <> classid AND NOT replicate.script_is_builtin(refclassid, refobjid));
END
$$;

-- The value that a new column has in the rows from before it, as SQL; NULL if it has none.
CREATE FUNCTION replicate.missing_value(table_id oid, column_name name) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT format('%L::%s', array_to_string(attmissingval, ''), format_type(atttypid, atttypmod))
      FROM replicate.descendants(ARRAY[table_id]) leaf
      JOIN pg_attribute ON (attrelid, attname) = (leaf, column_name)
     WHERE atthasmissing LIMIT 1
$$;

CREATE FUNCTION replicate.copy_column_changes(table_id oid, old jsonb, new jsonb) RETURNS text[]
LANGUAGE sql STABLE AS $$
    SELECT array_agg(format('ALTER TABLE %s %s', new ->> 'name', action) ORDER BY rank, attnum)
      FROM replicate.layout_columns(old) o FULL JOIN replicate.layout_columns(new) n USING (attnum),
           quote_ident(o.name) old_name, quote_ident(n.name) new_name,
           LATERAL (SELECT CASE WHEN o.name IS NULL THEN replicate.missing_value(table_id, n.name) END) m(missing),
           LATERAL (VALUES
               (0, o.is_generated AND NOT n.is_generated,
                   format('ALTER %s DROP EXPRESSION IF EXISTS', old_name)),
               (1, n.name IS NULL, format('DROP COLUMN IF EXISTS %s CASCADE', old_name)),
               (2, o.name <> n.name, format('RENAME %s TO %s', old_name, new_name)),
               (3, o.type_id <> n.type_id,
                   format('ALTER %1$s TYPE %2$s USING %1$s::text::%2$s', new_name, n.type)),
               (4, o.not_null AND NOT n.not_null, format('ALTER %s DROP NOT NULL', new_name)),
               (5, o.name IS NULL,
                   format('ADD COLUMN IF NOT EXISTS %s %s%s', new_name, n.type, ' DEFAULT ' || missing)),
               (6, missing IS NOT NULL, format('ALTER %s DROP DEFAULT', new_name))) c(rank, applies, action)
     WHERE applies
$$;

-- An index keeps its OID when it or its columns are renamed, and its name when it is rebuilt.
CREATE FUNCTION replicate.is_same_index(a replicate.layout_index, b replicate.layout_index) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN (a).name = (b).name OR ((a).id, (a).is_primary) = ((b).id, (b).is_primary);

-- Drops and renames the indexes and constraints of the old layout, once the table has its new name.
CREATE FUNCTION replicate.copy_index_changes(old jsonb, new jsonb) RETURNS text[] LANGUAGE sql STABLE AS $$
    WITH pairs AS (
        SELECT DISTINCT ON (o.name) o.name, n.name AS new_name, (parse_ident(new ->> 'name'))[1] AS schema
          FROM replicate.layout_indexes(old) o
          LEFT JOIN replicate.layout_indexes(new) n ON replicate.is_same_index(o, n)
         ORDER BY o.name, n.name <> o.name)
    SELECT ARRAY(SELECT format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I', new ->> 'name', name)
                   FROM (SELECT name::text FROM pairs WHERE new_name IS NULL
                         UNION SELECT jsonb_array_elements_text(old -> 'constraints')) c(name))
        || ARRAY(SELECT format('DROP INDEX IF EXISTS %I.%I', schema, name) FROM pairs WHERE new_name IS NULL)
        || ARRAY(SELECT DISTINCT ON (new_name)
                        format('ALTER INDEX IF EXISTS %I.%I RENAME TO %I', schema, name, new_name)
                   FROM pairs WHERE new_name <> name)
$$;

-- The statements that lead from one layout to another, except those that build indexes.
CREATE FUNCTION replicate.copy_changes(table_id oid, old jsonb, new jsonb) RETURNS text[]
LANGUAGE sql STABLE AS $$
    SELECT array_remove(ARRAY[
               CASE WHEN was[1] <> will[1]
                    THEN format('ALTER TABLE IF EXISTS %s SET SCHEMA %I', old ->> 'name', will[1]) END,
               CASE WHEN was[2] <> will[2]
                    THEN format('ALTER TABLE %I.%I RENAME TO %I', will[1], was[2], will[2]) END], NULL)
        || replicate.copy_index_changes(old, new) || replicate.copy_column_changes(table_id, old, new)
      FROM parse_ident(old ->> 'name') was, parse_ident(new ->> 'name') will
$$;

CREATE FUNCTION replicate.copy_creation(layout jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('CREATE TABLE %s (%s)', layout ->> 'name',
                  string_agg(format('%I %s%s', name, type, CASE WHEN not_null THEN ' NOT NULL' END), ', '))
      FROM replicate.layout_columns(layout)
$$;

-- A table that the DBA has made may have a primary key already.
CREATE FUNCTION replicate.copy_index_statement(target text, i replicate.layout_index) RETURNS text
LANGUAGE sql STABLE RETURN CASE
    WHEN (i).is_primary THEN replicate.script_block(format(
        'IF NOT EXISTS (SELECT FROM pg_index WHERE indrelid = %L::regclass AND indisprimary) THEN %s END IF;',
        target, replicate.script_execute(ARRAY[
            format('ALTER TABLE %s ADD CONSTRAINT %I PRIMARY KEY %s', target, (i).name, (i).definition)])))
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
          FROM unnest(CASE WHEN old IS NULL THEN ARRAY[replicate.copy_creation(new)]
                           ELSE replicate.copy_changes(table_id, old, new) END) s;
    IF old -> 'owner' IS DISTINCT FROM new -> 'owner' THEN
        RETURN QUERY SELECT * FROM replicate.script_steps('define', o.label, o.guard,
                                                          ARRAY[replicate.script_owner(o, server_version)]);
    END IF;
    RETURN QUERY
        SELECT 'index', o.label, o.guard, replicate.copy_index_statement(target, i),
               CASE WHEN role IS NOT NULL THEN replicate.script_lesser_role(o.owner) END, ARRAY[o.schema]
          FROM replicate.layout_indexes(new) i
         WHERE NOT EXISTS (SELECT FROM replicate.layout_indexes(old) was WHERE replicate.is_same_index(was, i));
    IF old IS NULL THEN
        RETURN QUERY SELECT * FROM replicate.script_undo_steps(ARRAY[o]);
    END IF;
END
$$;
