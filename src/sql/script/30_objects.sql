/*
 * Scripting the subscriber's schema: describing objects.
 */

CREATE TYPE replicate.script_object AS (
    key bigint,
    id oid,
    kind text,          -- one of script_kinds(), unless it is refused
    label text,         -- for people
    identity text,      -- as ALTER and COMMENT name it
    schema text,        -- quoted
    parent bigint,      -- the relation or domain of which it is a part
    owner oid,
    acl aclitem[],
    guard text,
    refusal text,       -- why it cannot be scripted, as a sentence
    runs_as text,       -- the quoted role that must create it, as that may run its code
    needs bigint[],
    parts bigint[],
    unpublished oid[]   -- the tables that a policy reads, and whose rows subscribers do not get
);

/*
 * The kinds that can be scripted, in the order in which they are created unless
 * an earlier object needs them.  A domain's checks come early because they
 * cannot be added once a column holds an array of the domain.  Routines precede
 * tables because what a quoted body calls is not recorded.
 */
CREATE FUNCTION replicate.script_kinds() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY[
    -- define
    'schema', 'extension', 'collation', 'domain check', 'type', 'cast', 'function', 'procedure',
    'aggregate', 'operator', 'text search dictionary', 'text search configuration', 'sequence',
    'table', 'identity sequence', 'default value', 'check',
    -- index
    'key', 'index', 'unvalidated check', 'statistics object',
    -- finish
    'foreign key', 'view query', 'view', 'materialized view', 'trigger', 'rule', 'policy'];

CREATE FUNCTION replicate.script_rank(kind text) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN array_position(replicate.script_kinds(), kind);

CREATE FUNCTION replicate.script_column_prefix(class regclass) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE class
    WHEN 'pg_class'::regclass THEN 'rel' WHEN 'pg_type'::regclass THEN 'typ'
    WHEN 'pg_proc'::regclass THEN 'pro' WHEN 'pg_namespace'::regclass THEN 'nsp'
    WHEN 'pg_extension'::regclass THEN 'ext' WHEN 'pg_operator'::regclass THEN 'opr'
    WHEN 'pg_collation'::regclass THEN 'coll' WHEN 'pg_ts_dict'::regclass THEN 'dict'
    WHEN 'pg_ts_config'::regclass THEN 'cfg' END;

/*
 * The catalog and WHERE clause that find the object on a subscriber.  to_regclass()
 * and its kin can raise errors, as for a schema that the role may not use.
 */
CREATE FUNCTION replicate.script_lookup(key bigint) RETURNS text
LANGUAGE plpgsql STABLE SET quote_all_identifiers = off AS $$
DECLARE
    class regclass := replicate.script_class(key);
    id oid := replicate.script_oid(key);
    address record := pg_identify_object_as_address(class, id, 0);
    names text[] := address.object_names;
    prefix text := replicate.script_column_prefix(class);
    tests text[];
BEGIN
    IF prefix = 'typ' THEN
        names := parse_ident(names[1]);
    END IF;
    IF prefix IS NULL THEN
        tests := ARRAY[format(
            '(pg_identify_object_as_address(tableoid, oid, 0)).object_names = %L', names)];
    ELSIF cardinality(names) = 1 THEN
        tests := ARRAY[format('%sname = %L', prefix, names[1])];
    ELSE
        tests := ARRAY[format('%1$sname = %2$L AND %1$snamespace = to_regnamespace(%3$L)',
                              prefix, names[2], quote_ident(names[1]))];
    END IF;
    IF prefix IS NULL OR prefix IN ('pro', 'opr') THEN
        tests := tests || format(
            '(pg_identify_object_as_address(tableoid, oid, 0)).object_args = %L',
            address.object_args);
    END IF;
    RETURN format('%s WHERE %s', class, array_to_string(tests, ' AND '));
END
$$;

-- A condition that holds on a subscriber that lacks the object.
CREATE FUNCTION replicate.script_missing(key bigint) RETURNS text
LANGUAGE sql STABLE
RETURN format('NOT EXISTS (SELECT FROM %s)', replicate.script_lookup(key));

-- A key on a partitioned table may exist already although a partition is new.
CREATE FUNCTION replicate.script_foreign_key_guard(id oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT format('(%s) AND NOT EXISTS (SELECT FROM pg_constraint k '
                      'JOIN pg_class c ON c.oid = k.conrelid WHERE k.conname = %L '
                      'AND c.relname = %L AND c.relnamespace = to_regnamespace(%L))',
                      (SELECT string_agg(replicate.script_missing(
                                             replicate.script_key('pg_class', e.relid)), ' OR ')
                       FROM (VALUES (k.conrelid), (k.confrelid)
                             UNION SELECT relid::oid FROM pg_partition_tree(k.conrelid)
                             UNION SELECT relid::oid FROM pg_partition_tree(k.confrelid)
                            ) e (relid)),
                      k.conname, c.relname, c.relnamespace::regnamespace)
        FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid
        WHERE k.oid = id);
END
$$;

-- What this server allows in a table's children but a newer subscriber does not.
CREATE FUNCTION replicate.script_child_refusal(id oid, server_version int) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT CASE
        WHEN server_version >= 180000 AND p.attnotnull AND NOT a.attnotnull THEN
            format('In PostgreSQL 18, column "%s" must be NOT NULL like its parent''s.', a.attname)
        WHEN server_version >= 170000 AND c.relispartition AND a.attidentity <> ''
             AND current_setting('server_version_num')::int < 170000 THEN
            'Since PostgreSQL 17, a partition cannot have an identity column of its own.'
        END AS refusal
    FROM pg_catalog.pg_inherits i
    JOIN pg_catalog.pg_class c ON c.oid = i.inhrelid
    JOIN pg_catalog.pg_attribute a ON a.attrelid = i.inhrelid
    JOIN pg_catalog.pg_attribute p ON p.attrelid = i.inhparent AND p.attname = a.attname
    WHERE i.inhrelid = id
    ORDER BY refusal LIMIT 1);

CREATE FUNCTION replicate.script_describe_relation(INOUT o replicate.script_object,
                                                   server_version int)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rel record;
BEGIN
    SELECT relowner, relacl, relpersistence INTO rel FROM pg_class WHERE oid = o.id;
    IF o.kind = 'index' THEN
        o.parent := (SELECT replicate.script_key('pg_class', indrelid)
                     FROM pg_index WHERE indexrelid = o.id);
        RETURN;
    END IF;

    o.owner := rel.relowner;
    o.acl := rel.relacl;
    IF o.kind = 'sequence' THEN
        o.parent := (SELECT replicate.script_key('pg_class', c.relation)
                     FROM replicate.script_sequence_column(o.id) c WHERE c.identity IS NOT NULL);
        IF o.parent IS NOT NULL THEN
            o.kind := 'identity sequence';
        END IF;
    ELSIF rel.relpersistence <> 'p' THEN
        o.refusal := 'Temporary and unlogged tables are not replicated.';
    ELSIF server_version / 10000 > current_setting('server_version_num')::int / 10000
          AND EXISTS (SELECT FROM pg_inherits WHERE inhrelid = o.id) THEN
        o.refusal := replicate.script_child_refusal(o.id, server_version);
    END IF;
END
$$;

CREATE FUNCTION replicate.script_describe_constraint(INOUT o replicate.script_object,
                                                     server_version int)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    con pg_constraint;
    partitioned boolean;
BEGIN
    SELECT * INTO con FROM pg_constraint WHERE oid = o.id;
    o.kind := CASE WHEN con.contype = 'f' THEN 'foreign key'
                   WHEN con.contype IN ('p', 'u', 'x') THEN 'key'
                   WHEN NOT con.convalidated THEN 'unvalidated check'
                   WHEN con.contypid <> 0 THEN 'domain check'
                   ELSE 'check' END;
    IF con.contypid <> 0 THEN
        o.parent := replicate.script_key('pg_type', con.contypid);
        o.identity := format('%I ON DOMAIN %s', con.conname, con.contypid::regtype);
        RETURN;
    END IF;

    o.parent := replicate.script_key('pg_class', con.conrelid);
    IF server_version < 180000 THEN
        partitioned := (SELECT relkind = 'p' FROM pg_class WHERE oid = con.conrelid);
        o.refusal := CASE
            WHEN to_jsonb(con) @> '{"conperiod": true}' THEN
                'Temporal keys need PostgreSQL 18 on the subscriber.'
            WHEN partitioned AND con.contype = 'f' AND NOT con.convalidated THEN
                'A partitioned table''s NOT VALID key needs PostgreSQL 18 on the subscriber.'
            WHEN partitioned AND con.contype = 'x' AND server_version < 170000 THEN
                'A partitioned table''s exclusion constraint needs PostgreSQL 17 on the subscriber.'
        END;
    END IF;
END
$$;

CREATE FUNCTION replicate.script_describe_type(INOUT o replicate.script_object)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT t.typowner, t.typacl,
           CASE WHEN t.typtype IN ('b', 'p') OR r.rngcanonical <> 0 THEN
               'Types written in C are created only as members of an extension.' END
    INTO o.owner, o.acl, o.refusal
    FROM pg_type t LEFT JOIN pg_range r ON r.rngtypid = t.oid
    WHERE t.oid = o.id;
END
$$;

CREATE FUNCTION replicate.script_describe_collation(INOUT o replicate.script_object,
                                                    server_version int)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT c.collowner,
           CASE WHEN c.collprovider = 'b' AND server_version < 170000 THEN
                    'The builtin collation provider needs PostgreSQL 17 on the subscriber.'
                WHEN to_jsonb(c) ->> 'collicurules' IS NOT NULL AND server_version < 160000 THEN
                    'Collation rules need PostgreSQL 16 on the subscriber.' END
    INTO o.owner, o.refusal
    FROM pg_collation c WHERE c.oid = o.id;
END
$$;

-- Fills in what each catalog keeps in its own way.
CREATE FUNCTION replicate.script_describe_details(INOUT o replicate.script_object,
                                                  server_version int)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    relation oid;
BEGIN
    CASE replicate.script_class(o.key)
        WHEN 'pg_class'::regclass THEN
            o := replicate.script_describe_relation(o, server_version);
        WHEN 'pg_constraint'::regclass THEN
            o := replicate.script_describe_constraint(o, server_version);
        WHEN 'pg_attrdef'::regclass THEN
            SELECT adrelid INTO relation FROM pg_attrdef WHERE oid = o.id;
        WHEN 'pg_trigger'::regclass THEN
            SELECT tgrelid INTO relation FROM pg_trigger WHERE oid = o.id;
        WHEN 'pg_policy'::regclass THEN
            SELECT polrelid INTO relation FROM pg_policy WHERE oid = o.id;
        WHEN 'pg_rewrite'::regclass THEN
            SELECT ev_class, CASE ev_type WHEN '1' THEN 'view query' ELSE 'rule' END
            INTO relation, o.kind FROM pg_rewrite WHERE oid = o.id;
        WHEN 'pg_statistic_ext'::regclass THEN
            SELECT stxrelid, stxowner INTO relation, o.owner FROM pg_statistic_ext WHERE oid = o.id;
        WHEN 'pg_type'::regclass THEN
            o := replicate.script_describe_type(o);
        WHEN 'pg_proc'::regclass THEN
            SELECT proowner, proacl INTO o.owner, o.acl FROM pg_proc WHERE oid = o.id;
        WHEN 'pg_namespace'::regclass THEN
            SELECT nspowner, nspacl,
                   CASE WHEN starts_with(nspname, 'pg_') THEN
                       'Temporary objects are not replicated.' END
            INTO o.owner, o.acl, o.refusal FROM pg_namespace WHERE oid = o.id;
        WHEN 'pg_extension'::regclass THEN
            SELECT 'The objects of this extension exist only on the publisher.'
            INTO o.refusal FROM pg_extension WHERE oid = o.id AND extname = 'replicate';
        WHEN 'pg_collation'::regclass THEN
            o := replicate.script_describe_collation(o, server_version);
        WHEN 'pg_operator'::regclass THEN
            SELECT oprowner, CASE WHEN oprcode = 0 THEN 'The operator is only a shell.' END
            INTO o.owner, o.refusal FROM pg_operator WHERE oid = o.id;
        WHEN 'pg_ts_dict'::regclass THEN
            SELECT dictowner INTO o.owner FROM pg_ts_dict WHERE oid = o.id;
        WHEN 'pg_ts_config'::regclass THEN
            SELECT cfgowner INTO o.owner FROM pg_ts_config WHERE oid = o.id;
        ELSE
            NULL;
    END CASE;
    o.parent := coalesce(o.parent, replicate.script_key('pg_class', relation));
END
$$;

-- The quoted name of a role whose code must not run with the rights of the one that we connect as.
CREATE FUNCTION replicate.script_lesser_role(role oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT quote_ident(rolname) FROM pg_authid
            WHERE oid = role AND NOT rolsuper AND rolname <> 'pg_database_owner');
END
$$;

-- The parser runs a domain's checks on literals, and the planner calls immutable functions.
CREATE FUNCTION replicate.script_has_code(needs bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM unnest(needs) need, replicate.script_class(need) class
        WHERE CASE class WHEN 'pg_type'::regclass
              THEN (SELECT typtype <> 'e' FROM pg_type WHERE oid = replicate.script_oid(need))
              ELSE class IN ('pg_proc'::regclass, 'pg_operator'::regclass) END);
END
$$;

CREATE FUNCTION replicate.script_owner_of(o replicate.script_object) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parent oid := replicate.script_oid(o.parent);
BEGIN
    RETURN coalesce(o.owner, CASE replicate.script_class(o.parent)
        WHEN 'pg_class'::regclass THEN (SELECT relowner FROM pg_class WHERE oid = parent)
        WHEN 'pg_type'::regclass THEN (SELECT typowner FROM pg_type WHERE oid = parent) END);
END
$$;

-- Quoted.  An extension is in the schema of its members.
CREATE FUNCTION replicate.script_schema_of(key bigint) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    IF replicate.script_class(key) = 'pg_extension'::regclass THEN
        RETURN (SELECT extnamespace::regnamespace FROM pg_extension WHERE oid = replicate.script_oid(key));
    END IF;
    RETURN (pg_identify_object(replicate.script_class(key), replicate.script_oid(key), 0)).schema;
END
$$;

-- Forced row security would keep an owner from checking the tables' foreign keys, or emptying them.
CREATE FUNCTION replicate.script_row_loans(tables oid[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT 'ROWS ON TABLE ' || oid::regclass FROM pg_class
        WHERE relforcerowsecurity AND oid = ANY (tables || ARRAY(
            SELECT confrelid FROM pg_constraint WHERE conrelid = ANY (tables))));
END
$$;

/*
 * What an owner is lent while it creates or alters the object, since another role may have done that
 * here.  A schema's name stands for USAGE and CREATE.  See apply/owner.c.
 */
CREATE FUNCTION replicate.script_loans(o replicate.script_object, needs bigint[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    relation oid := replicate.script_oid(coalesce(o.parent, o.key));
BEGIN
    RETURN array_remove(ARRAY(
        SELECT coalesce(o.schema, replicate.script_schema_of(o.parent))
        UNION
        SELECT replicate.script_schema_of(replicate.script_key('pg_class', relid))
        FROM pg_partition_tree(relation) WHERE o.kind IN ('table', 'index', 'key')
        UNION
        SELECT 'USAGE ON SCHEMA ' || replicate.script_schema_of(need) FROM unnest(needs) need
        UNION
        SELECT 'REFERENCES ON TABLE ' || confrelid::regclass FROM pg_constraint
        WHERE o.kind = 'foreign key' AND oid = o.id
        UNION
        SELECT unnest(replicate.script_row_loans(ARRAY(
            SELECT relid::oid FROM pg_partition_tree(relation)) || relation))
        WHERE o.kind = 'foreign key'), NULL);
END
$$;

/*
 * Checking a foreign key plans a query on its table.  A trigger's function is not called.  A child of
 * another role's table is not its owner's to create.
 */
CREATE FUNCTION replicate.script_runs_as(o replicate.script_object) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    role text := replicate.script_lesser_role(replicate.script_owner_of(o));
BEGIN
    IF role IS NULL OR o.kind IN ('operator', 'aggregate')
        OR o.kind <> 'foreign key' AND NOT replicate.script_has_code(o.needs)
        OR o.kind = 'trigger' AND (SELECT tgqual IS NULL FROM pg_trigger WHERE oid = o.id)
        OR o.kind = 'table' AND EXISTS (
            SELECT FROM pg_inherits JOIN pg_class parent ON parent.oid = inhparent
            WHERE inhrelid = o.id AND parent.relkind = 'r' AND NOT pg_has_role(o.owner, relowner, 'USAGE'))
    THEN
        RETURN NULL;
    END IF;
    RETURN role;
END
$$;

CREATE FUNCTION replicate.script_describe(key bigint, server_version int,
                                          OUT o replicate.script_object)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    class regclass := replicate.script_class(key);
    names record := pg_identify_object(class, replicate.script_oid(key), 0);
BEGIN
    o.key := key;
    o.id := replicate.script_oid(key);
    o.kind := names.type;
    o.label := names.type || ' ' || names.identity;
    o.identity := names.identity;
    o.schema := names.schema;
    o.needs := '{}';
    o.parts := '{}';
    o := replicate.script_describe_details(o, server_version);
    IF replicate.script_rank(o.kind) IS NULL THEN
        o.refusal := 'Objects of this kind are created only as members of an extension.';
    END IF;
    IF o.refusal IS NOT NULL THEN
        RETURN;
    END IF;

    -- The parent leads, so that script_sort() lists it directly before its part.
    o.needs := replicate.script_needs(class, o.id, o.kind);
    IF o.parent IS NOT NULL THEN
        o.needs := replicate.script_creator(replicate.script_class(o.parent),
                                            replicate.script_oid(o.parent))
            || array_remove(o.needs, o.parent);
    END IF;
    o.runs_as := replicate.script_runs_as(o);
    IF o.kind IN ('table', 'view', 'materialized view', 'type') THEN
        o.parts := replicate.script_parts(class, o.id, server_version);
    END IF;

    IF o.kind = 'foreign key' THEN
        o.guard := replicate.script_foreign_key_guard(o.id);
    ELSIF o.parent <> o.needs[1] THEN
        -- A part of an extension's table comes with the extension.
        o.guard := 'false';
    ELSE
        o.guard := replicate.script_missing(coalesce(o.parent, key));
    END IF;
END
$$;
