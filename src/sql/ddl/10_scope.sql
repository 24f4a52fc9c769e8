/*
 * Replicating DDL: which objects concern a publication.
 *
 * The files of this folder turn each statement into one record for each publication.  What is
 * created or dropped is scripted from the catalogs, which gives exact names and leaves out what is
 * not published.  What is altered is replayed as text, under the session's settings.
 *
 * What ddl_record() calls runs under its settings, and writes nothing.
 */

CREATE FUNCTION replicate.is_recorded(publication int, key bigint) RETURNS boolean LANGUAGE sql STABLE
    RETURN EXISTS (SELECT FROM replicate.publication_objects
                    WHERE (objid, classid, publication_id)
                        = (replicate.script_oid(key), replicate.script_class(key), publication));

-- Is the object in a wholly published schema, or one that subscribers are known to have?
CREATE FUNCTION replicate.is_in_scope(publication int, key bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    class regclass := replicate.script_class(key);
    schema oid := replicate.script_oid(key);
BEGIN
    IF class = 'pg_cast'::regclass AND EXISTS (
        SELECT FROM pg_cast, unnest(ARRAY[castsource, casttarget]) type
         WHERE oid = replicate.script_oid(key)
           AND replicate.is_in_scope(publication, replicate.script_key('pg_type', type)))
    THEN
        RETURN true;
    ELSIF class <> 'pg_namespace'::regclass THEN
        schema := (SELECT min(refobjid) FROM pg_depend
                    WHERE (classid, objid, objsubid) = (class, replicate.script_oid(key), 0)
                      AND refclassid = 'pg_namespace'::regclass);
    END IF;

    -- Nothing records a dependency on a system schema.
    IF schema IS NULL AND class NOT IN ('pg_cast'::regclass, 'pg_extension'::regclass)
        OR (SELECT NOT replicate.is_user_schema(nspname) FROM pg_namespace WHERE oid = schema)
    THEN
        RETURN false;
    END IF;
    RETURN (SELECT whole_database OR schema = ANY (schemas) FROM replicate.publication_settings
             WHERE id = publication) IS TRUE
        OR replicate.is_recorded(publication, key);
END
$$;

-- Do subscribers have the table under its own name and with all its columns?
CREATE FUNCTION replicate.has_as_is(publication int, table_id oid) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key bigint := replicate.script_key('pg_class', table_id);
BEGIN
    RETURN (SELECT CASE WHEN relkind = 'r' THEN replicate.is_recorded(publication, key) OR EXISTS (
                            SELECT FROM replicate.publication_tables t
                             WHERE t.relid = table_id::regclass AND publication_id = publication)
                        WHEN relkind = 'p' AND relpersistence = 'p' THEN
                            replicate.is_in_scope(publication, key) END
              FROM pg_class WHERE oid = table_id) IS TRUE
       AND NOT replicate.is_reshaping((replicate.settings_of(publication, table_id)).options);
END
$$;

CREATE FUNCTION replicate.is_table(key bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN replicate.script_class(key) = 'pg_catalog.pg_class'::regclass AND EXISTS (
        SELECT FROM pg_catalog.pg_class
         WHERE oid = replicate.script_oid(key) AND relkind IN ('r', 'p', 'f'));
END
$$;

-- The relation or domain to which an index, constraint, trigger or the like belongs, or the object.
CREATE FUNCTION replicate.whole_of(key bigint) RETURNS bigint
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    id oid := replicate.script_oid(key);
    relid oid;
BEGIN
    CASE replicate.script_class(key)
    WHEN 'pg_class'::regclass THEN
        relid := coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = id),
                          (SELECT relation FROM pg_sequence, replicate.script_sequence_column(id)
                            WHERE seqrelid = id));
    WHEN 'pg_constraint'::regclass THEN
        RETURN (SELECT CASE conrelid WHEN 0 THEN replicate.script_key('pg_type', contypid)
                       ELSE replicate.script_key('pg_class', conrelid) END FROM pg_constraint WHERE oid = id);
    WHEN 'pg_trigger'::regclass THEN
        relid := (SELECT tgrelid FROM pg_trigger WHERE oid = id);
    WHEN 'pg_rewrite'::regclass THEN
        relid := (SELECT ev_class FROM pg_rewrite WHERE oid = id);
    WHEN 'pg_policy'::regclass THEN
        relid := (SELECT polrelid FROM pg_policy WHERE oid = id);
    WHEN 'pg_statistic_ext'::regclass THEN
        relid := (SELECT stxrelid FROM pg_statistic_ext WHERE oid = id);
    ELSE
        NULL;
    END CASE;
    RETURN coalesce(replicate.script_key('pg_class', relid), key);
END
$$;

CREATE FUNCTION replicate.concerns(publication int, key bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    whole bigint := replicate.whole_of(key);
BEGIN
    IF replicate.is_table(whole) THEN
        RETURN replicate.has_as_is(publication, replicate.script_oid(whole))
            OR whole <> key AND replicate.is_recorded(publication, key);
    END IF;
    RETURN replicate.is_in_scope(publication, whole);
END
$$;

CREATE FUNCTION replicate.is_published_key(publication int, key pg_catalog.pg_constraint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN replicate.has_as_is(publication, key.conrelid) AND replicate.has_as_is(publication, key.confrelid)
       AND NOT replicate.options_break_key(publication, key) AND NOT EXISTS (
           SELECT FROM pg_class c
            WHERE oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree(key.confrelid)) || key.confrelid)
              AND relkind <> 'p'
              AND NOT EXISTS (SELECT FROM replicate.publication_tables
                               WHERE relid = c.oid::regclass AND publication_id = publication));
END
$$;

/*
 * The articles that a subscriber must have before a step about these tables makes sense; a table that
 * is still to be loaded gets its schema then.  The oldest partition stands for a partitioned table.
 */
CREATE FUNCTION replicate.anchors(publication int, keys bigint[], joined oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT a.relid FROM unnest(keys) key, LATERAL (
            SELECT t.relid::oid FROM replicate.descendants(ARRAY[replicate.script_oid(key)]) leaf
              JOIN replicate.publication_tables t ON t.relid = leaf::regclass AND publication_id = publication
             WHERE leaf <> ALL (joined) ORDER BY leaf <> replicate.script_oid(key), t.id LIMIT 1) a
         WHERE replicate.is_table(key));
END
$$;

-- tolerated lists the errors that mean only that the subscriber does not have the object.
CREATE TYPE replicate.ddl_step AS (
    object text, guard text, statement text, role text, schemas text[], tables oid[], settings jsonb,
    tolerated text);

CREATE FUNCTION replicate.ddl_step(
    object text, statement text, role text DEFAULT NULL, loans text[] DEFAULT NULL, tables oid[] DEFAULT NULL,
    guard text DEFAULT 'true', settings jsonb DEFAULT NULL, tolerated text DEFAULT NULL)
RETURNS replicate.ddl_step LANGUAGE sql IMMUTABLE
    RETURN (object, guard, statement, role, loans, tables, settings, tolerated)::replicate.ddl_step;

CREATE FUNCTION replicate.absence_errors() RETURNS text LANGUAGE sql IMMUTABLE
    RETURN 'undefined_table OR undefined_object OR undefined_function OR invalid_schema_name';

-- What one statement has done, as far as one publication is concerned.
CREATE TYPE replicate.ddl_event AS (
    publication int,
    tag text,
    text text,
    settings jsonb,
    path oid[],                 -- the schemas of the search path
    issuer oid,
    by_superuser boolean,
    objects bigint[],           -- created or altered
    tables oid[],               -- touched, with their descendants
    rewritten oid[],
    dropped jsonb,
    joined oid[],               -- tables that have become articles
    departed jsonb,             -- partitions whose rows leave a merged copy
    layouts jsonb,              -- of the copies that have changed
    listed bigint[],            -- objects that have been added as articles
    changes_owner boolean,
    moves boolean,              -- to another schema
    replaces boolean,
    cascades boolean,
    relation oid,               -- of an ALTER TABLE, as are the next two
    is_only boolean,
    fragments jsonb,
    privileges text,            -- of a GRANT or REVOKE, as are the next two
    grant_option boolean,
    grantees oid[],
    renamed_role oid,           -- of an ALTER ROLE
    former_name name);          -- of a role or a policy
