/*
 * Scripting the subscriber's schema: what an object needs, and what it has.
 *
 * An object "needs" those that must exist before it.  Its "parts" come along
 * with it but are created by statements of their own: defaults, constraints,
 * indexes, triggers, a view's query.  Keeping these apart is what breaks the
 * cycles, such as a default that calls a function that reads the table.
 */

-- Every database has what initdb made, except that schema public can be dropped.
CREATE FUNCTION replicate.script_is_builtin(class regclass, id oid) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN id < 16384 AND NOT (class = 'pg_catalog.pg_namespace'::regclass AND id = 2200);

/*
 * The object whose statement creates the given one: the extension of a member,
 * the table of a row type, the constraint of an index, or the object itself.
 */
CREATE FUNCTION replicate.script_creator(class regclass, id oid) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    link record;
BEGIN
    FOR link IN
        SELECT d.refclassid, d.refobjid, d.deptype
        FROM pg_depend d
        WHERE d.classid = class AND d.objid = id AND d.objsubid = 0 AND d.deptype IN ('e', 'i')
    LOOP
        -- Identity sequences and the queries of plain views are parts.
        IF link.deptype = 'i' AND class = 'pg_class'::regclass THEN
            CONTINUE WHEN EXISTS (SELECT FROM pg_sequence WHERE seqrelid = id);
        ELSIF link.deptype = 'i' AND class = 'pg_rewrite'::regclass THEN
            CONTINUE WHEN (SELECT relkind = 'v' FROM pg_class WHERE oid = link.refobjid);
        END IF;
        RETURN replicate.script_creator(link.refclassid, link.refobjid);
    END LOOP;
    RETURN replicate.script_key(class, id);
END
$$;

-- What pg_depend records for one catalog row, in terms of scripted objects.
CREATE FUNCTION replicate.script_references(class regclass, id oid, kind text) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT replicate.script_creator(d.refclassid, d.refobjid)
        FROM pg_depend d
        WHERE d.classid = class AND d.objid = id
          AND NOT replicate.script_is_builtin(d.refclassid, d.refobjid)
          AND CASE d.deptype
                  -- A sequence can do without the column that owns it.
                  WHEN 'a' THEN kind <> 'sequence'
                  -- Of a partition's parts, only triggers are made by the parent's.
                  WHEN 'P' THEN kind = 'trigger'
                  ELSE true
              END);
END
$$;

-- Includes the needs of what the same statement creates, like generated columns.
CREATE FUNCTION replicate.script_needs(class regclass, id oid, kind text) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    needs bigint[] := replicate.script_references(class, id, kind);
    member record;
BEGIN
    IF kind IN ('table', 'type', 'materialized view', 'key') THEN
        FOR member IN
            SELECT d.classid, d.objid
            FROM pg_depend d
            WHERE d.refclassid = class AND d.refobjid = id AND d.deptype = 'i'
              AND (kind <> 'table' OR d.classid = 'pg_attrdef'::regclass)
        LOOP
            needs := needs || replicate.script_references(member.classid, member.objid, kind);
        END LOOP;
    END IF;
    RETURN array_remove(needs, replicate.script_key(class, id));
END
$$;

/*
 * Whether a constraint takes statements of its own whenever its table or domain
 * is scripted.  Foreign keys do not, as they also depend on their other end.
 */
CREATE FUNCTION replicate.script_constraint_is_part(id oid, server_version int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    con pg_constraint;
BEGIN
    SELECT * INTO con FROM pg_constraint WHERE oid = id;
    IF con.contype = 'n' AND con.convalidated THEN
        RETURN server_version >= 180000 AND con.conislocal
            AND obj_description(id, 'pg_constraint') IS NOT NULL;
    ELSIF con.contype NOT IN ('c', 'n') THEN
        RETURN con.contype IN ('p', 'u', 'x');
    ELSIF server_version < 180000 AND to_jsonb(con) @> '{"conenforced": false}' THEN
        RETURN false;
    END IF;
    -- An inheritance child gets its parent's, but a partition starts out alone.
    RETURN con.conislocal OR (SELECT relispartition FROM pg_class WHERE oid = con.conrelid);
END
$$;

CREATE FUNCTION replicate.script_parts(class regclass, id oid, server_version int) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts bigint[] := '{}';
    part record;
    wanted boolean;
BEGIN
    FOR part IN
        SELECT DISTINCT d.classid, d.objid
        FROM pg_depend d
        WHERE d.refclassid = class AND d.refobjid = id AND d.deptype IN ('a', 'i')
    LOOP
        CASE part.classid::regclass
            WHEN 'pg_class'::regclass THEN
                wanted := EXISTS (SELECT FROM pg_sequence WHERE seqrelid = part.objid)
                    OR EXISTS (SELECT FROM pg_index WHERE indexrelid = part.objid AND indisvalid);
            WHEN 'pg_constraint'::regclass THEN
                wanted := replicate.script_constraint_is_part(part.objid, server_version);
            WHEN 'pg_trigger'::regclass THEN
                wanted := (SELECT tgrelid = id AND NOT tgisinternal
                           FROM pg_trigger WHERE oid = part.objid);
            WHEN 'pg_attrdef'::regclass, 'pg_rewrite'::regclass, 'pg_policy'::regclass,
                 'pg_statistic_ext'::regclass THEN
                wanted := true;
            ELSE
                CONTINUE;
        END CASE;
        IF wanted AND replicate.script_creator(part.classid, part.objid)
                      = replicate.script_key(part.classid, part.objid) THEN
            parts := parts || replicate.script_key(part.classid, part.objid);
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

-- The column that owns a serial or identity sequence.
CREATE FUNCTION replicate.script_sequence_column(id oid)
RETURNS TABLE (relation oid, column_name name, identity "char")
LANGUAGE sql STABLE AS $$
    SELECT a.attrelid, a.attname, CASE WHEN d.deptype = 'i' THEN a.attidentity END
    FROM pg_catalog.pg_depend d
    JOIN pg_catalog.pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
    WHERE d.classid = 'pg_catalog.pg_class'::regclass AND d.objid = id
      AND d.refclassid = 'pg_catalog.pg_class'::regclass AND d.deptype IN ('a', 'i')
$$;
