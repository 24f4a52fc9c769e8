/*
 * Scripting the subscriber's schema: tables, views and sequences.
 *
 * A partition is created, loaded and indexed as a table of its own, and attached
 * only in the last phase, when the server matches its indexes and checks with
 * the parent's.  That keeps its column order and index names, and works alike
 * for a new parent and for one that already has indexes and foreign keys.
 */

-- Since version 18, attnotnull is also set by a NOT VALID constraint.
CREATE FUNCTION replicate.script_is_not_null(a pg_catalog.pg_attribute) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT a.attnotnull OR current_setting('server_version_num')::int < 180000 THEN
        RETURN a.attnotnull;
    END IF;
    RETURN NOT EXISTS (SELECT FROM pg_constraint
                       WHERE conrelid = a.attrelid AND contype = 'n' AND conkey[1] = a.attnum
                         AND NOT convalidated);
END
$$;

-- Whether both servers treat NOT NULL as a named constraint.
CREATE FUNCTION replicate.script_names_not_null(server_version int) RETURNS boolean
LANGUAGE sql STABLE
RETURN least(server_version, current_setting('server_version_num')::int) >= 180000;

CREATE FUNCTION replicate.script_default(relation oid, column_number int) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT pg_get_expr(adbin, adrelid) FROM pg_catalog.pg_attrdef
        WHERE adrelid = relation AND adnum = column_number);

CREATE FUNCTION replicate.script_generation(a pg_catalog.pg_attribute, expression text,
                                            server_version int) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'GENERATED ALWAYS AS (' || expression || ') '
    || CASE WHEN (a).attgenerated = 'v' AND server_version >= 180000 THEN 'VIRTUAL' ELSE 'STORED' END;

CREATE FUNCTION replicate.script_column(a pg_catalog.pg_attribute, parents oid[],
                                        server_version int) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    expression text;
BEGIN
    IF a.attgenerated <> '' THEN
        expression := replicate.script_default(a.attrelid, a.attnum);
        -- Version 15 does not let a child repeat its parent's expression.
        IF EXISTS (SELECT FROM pg_attribute p
                   WHERE p.attrelid = ANY (parents) AND p.attname = a.attname
                     AND replicate.script_default(p.attrelid, p.attnum) = expression) THEN
            expression := NULL;
        END IF;
    END IF;
    RETURN concat_ws(' ', quote_ident(a.attname),
        replicate.script_declared_type(a.atttypid, a.atttypmod, a.attcollation),
        replicate.script_generation(a, expression, server_version),
        CASE WHEN NOT replicate.script_names_not_null(server_version)
                  AND replicate.script_is_not_null(a) THEN 'NOT NULL' END);
END
$$;

-- The columns and NOT NULL constraints that CREATE TABLE lists.
CREATE FUNCTION replicate.script_table_elements(rel pg_catalog.pg_class, parents oid[],
                                                server_version int) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    elements text[] := ARRAY(
        SELECT replicate.script_column(a, parents, server_version)
        FROM pg_attribute a
        WHERE a.attrelid = rel.oid AND a.attnum > 0 AND NOT a.attisdropped
          AND (a.attislocal OR rel.relispartition) AND rel.reloftype = 0
        ORDER BY a.attnum);
BEGIN
    IF replicate.script_names_not_null(server_version) THEN
        elements := elements || ARRAY(
            SELECT format('CONSTRAINT %I %s', conname, pg_get_constraintdef(oid))
            FROM pg_constraint
            WHERE conrelid = rel.oid AND contype = 'n' AND convalidated
              AND (conislocal OR rel.relispartition)
            ORDER BY conkey);
    END IF;
    RETURN nullif(array_to_string(elements, ', '), '');
END
$$;

CREATE FUNCTION replicate.script_storage_name(code "char") RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE code WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN'
                 ELSE 'EXTENDED' END;

/*
 * Undoes what columns took from a parent or a type but do not have on the
 * publisher.  Their own defaults follow as parts.
 */
CREATE FUNCTION replicate.script_inherited_columns(relation oid, parents oid[], server_version int)
RETURNS text[]
LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT format('ALTER TABLE ONLY %s ALTER %I %s', relation::regclass, a.attname, action)
    FROM pg_catalog.pg_attribute a,
         LATERAL (SELECT bool_or(p.atthasdef),
                         coalesce(bool_or(replicate.script_is_not_null(p)), false),
                         bool_or(p.attstorage <> a.attstorage),
                         bool_or(p.attcompression <> a.attcompression)
                  FROM pg_catalog.pg_attribute p
                  WHERE p.attrelid = ANY (parents) AND p.attname = a.attname)
             p (has_default, not_null, other_storage, other_compression),
         unnest(ARRAY[
             CASE WHEN p.has_default AND NOT a.atthasdef THEN 'DROP DEFAULT' END,
             CASE WHEN NOT replicate.script_names_not_null(server_version)
                       AND p.not_null <> replicate.script_is_not_null(a) THEN
                 CASE WHEN p.not_null THEN 'DROP NOT NULL' ELSE 'SET NOT NULL' END END,
             CASE WHEN p.other_storage THEN
                 'SET STORAGE ' || replicate.script_storage_name(a.attstorage) END,
             CASE WHEN p.other_compression THEN 'SET COMPRESSION DEFAULT' END]) action
    WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped AND action IS NOT NULL);

-- Some releases keep private entries, like pg_attver, among a column's options.
CREATE FUNCTION replicate.script_column_settings(relation oid) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT format('ALTER TABLE ONLY %s ALTER %I SET %s', relation::regclass, a.attname, setting)
        FROM pg_attribute a,
             unnest(ARRAY[
                 'STATISTICS ' || nullif(a.attstattarget, -1),
                 CASE WHEN a.attstorage <> (SELECT typstorage FROM pg_type WHERE oid = a.atttypid)
                     THEN 'STORAGE ' || replicate.script_storage_name(a.attstorage) END,
                 CASE a.attcompression WHEN 'p' THEN 'COMPRESSION pglz'
                                       WHEN 'l' THEN 'COMPRESSION lz4' END,
                 '(' || (SELECT string_agg(option, ', ') FROM unnest(a.attoptions) option
                         WHERE starts_with(option, 'n_distinct')) || ')']) setting
        WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped
          AND setting IS NOT NULL);
END
$$;

-- The USING and WITH clauses of a table or a view of either kind.
CREATE FUNCTION replicate.script_relation_options(rel pg_catalog.pg_class, server_version int)
RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    options text := concat_ws(', ',
        replicate.script_options(rel.reloptions, server_version),
        replicate.script_options((SELECT reloptions FROM pg_class WHERE oid = rel.reltoastrelid),
                                 server_version, 'toast.'));
BEGIN
    RETURN nullif(concat_ws(' ',
        (SELECT format('USING %I', amname) FROM pg_am
         WHERE oid = rel.relam AND CASE rel.relkind WHEN 'p' THEN server_version >= 170000
                                                    ELSE amname <> 'heap' END),
        'WITH (' || nullif(options, '') || ')'), '');
END
$$;

CREATE FUNCTION replicate.script_table(id oid, server_version int) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rel pg_class;
    parents oid[];
    elements text;
    statements text[];
BEGIN
    SELECT * INTO rel FROM pg_class WHERE oid = id;
    SELECT array_agg(inhparent ORDER BY inhseqno) INTO parents
    FROM pg_inherits WHERE inhrelid = id AND NOT rel.relispartition;
    elements := replicate.script_table_elements(rel, parents, server_version);

    statements := ARRAY[concat_ws(' ', 'CREATE TABLE', id::regclass,
        CASE WHEN rel.reloftype = 0 THEN format('(%s)', elements)
             ELSE format('OF %s%s', rel.reloftype::regtype, ' (' || elements || ')') END,
        'INHERITS (' || array_to_string(parents::regclass[], ', ') || ')',
        'PARTITION BY ' || pg_get_partkeydef(id),
        replicate.script_relation_options(rel, server_version))];
    IF parents IS NOT NULL OR rel.reloftype <> 0 THEN
        statements := statements || replicate.script_inherited_columns(id, parents, server_version);
    END IF;
    RETURN statements
        || replicate.script_column_settings(id)
        || replicate.script_column_comments(id);
END
$$;

CREATE FUNCTION replicate.script_view(id oid, server_version int) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT concat_ws(' ',
               CASE c.relkind WHEN 'm' THEN 'CREATE MATERIALIZED VIEW'
                              ELSE 'CREATE OR REPLACE VIEW' END,
               id::regclass, replicate.script_relation_options(c, server_version),
               'AS', rtrim(pg_get_viewdef(id), ';'),
               CASE c.relkind WHEN 'm' THEN 'WITH NO DATA' END)
    FROM pg_catalog.pg_class c WHERE c.oid = id);

-- An empty view with the right columns, for those that need it before its query.
CREATE FUNCTION replicate.script_placeholder_view(id oid) RETURNS text
LANGUAGE sql STABLE
RETURN format('CREATE VIEW %s AS SELECT %s WHERE false', id::regclass, (
    SELECT string_agg(format('NULL::%s AS %I',
                             replicate.script_declared_type(atttypid, atttypmod, attcollation),
                             attname), ', ' ORDER BY attnum)
    FROM pg_catalog.pg_attribute WHERE attrelid = id AND attnum > 0));

CREATE FUNCTION replicate.script_sequence(id oid, kind text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    seq pg_sequence;
    options text;
BEGIN
    SELECT * INTO seq FROM pg_sequence WHERE seqrelid = id;
    options := format('START %s INCREMENT %s MINVALUE %s MAXVALUE %s CACHE %s%s', seq.seqstart,
                      seq.seqincrement, seq.seqmin, seq.seqmax, seq.seqcache,
                      CASE WHEN seq.seqcycle THEN ' CYCLE' END);
    IF kind = 'identity sequence' THEN
        -- It starts out with its column's type, but may have been given another.
        RETURN (SELECT ARRAY[
                    format('ALTER TABLE %s ALTER %I ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)',
                           attrelid::regclass, attname,
                           CASE c.identity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END, id::regclass,
                           CASE WHEN atttypid = seq.seqtypid THEN options END),
                    CASE WHEN atttypid <> seq.seqtypid THEN
                        format('ALTER SEQUENCE %s AS %s %s RESTART', id::regclass, seq.seqtypid::regtype, options)
                    END]
                FROM replicate.script_sequence_column(id) c
                JOIN pg_attribute ON (attrelid, attname) = (c.relation, c.column_name));
    END IF;
    RETURN ARRAY[format('CREATE %sSEQUENCE %s AS %s %s',
                        (SELECT 'UNLOGGED ' FROM pg_class WHERE oid = id AND relpersistence = 'u'),
                        id::regclass, seq.seqtypid::regtype, options)];
END
$$;

CREATE FUNCTION replicate.script_sequence_value(id oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    state record;
BEGIN
    -- Rolling back frees the lock: thousands of them would fill the lock table.
    BEGIN
        EXECUTE format('SELECT last_value, is_called FROM %s', id::regclass) INTO state;
        RAISE no_data_found;
    EXCEPTION WHEN no_data_found THEN
        RETURN format('SELECT setval(%L, %s, %L)', id::regclass, state.last_value, state.is_called);
    END;
END
$$;

/*
 * Before version 17, the functions that a materialized view calls may rely on
 * the usual search path.  They run as the view's owner.
 */
CREATE FUNCTION replicate.script_refresh(identity text, server_version int) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN server_version >= 170000 THEN 'REFRESH MATERIALIZED VIEW ' || identity
            ELSE replicate.script_block(format(
                'SET LOCAL search_path = "$user", public; REFRESH MATERIALIZED VIEW %s; '
                'SET LOCAL search_path = pg_catalog, pg_temp;', identity)) END;
