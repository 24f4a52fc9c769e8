/*
 * Scripting the subscriber's schema: pieces of statements.
 *
 * Here and in the files that follow, a clause or statement that does not apply
 * is NULL, which format(), concat_ws() and script_schema() leave out.
 */

CREATE FUNCTION replicate.script_name(class regclass, id oid) RETURNS text
LANGUAGE sql STABLE
RETURN (pg_identify_object(class, nullif(id, 0), 0)).identity;

-- A function's name without its arguments.
CREATE FUNCTION replicate.script_function_name(id oid) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT format('%s.%I', pronamespace::regnamespace, proname)
        FROM pg_catalog.pg_proc WHERE oid = id);

CREATE FUNCTION replicate.script_operator_name(id oid) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
        FROM pg_catalog.pg_operator WHERE oid = id);

-- A type as a column or domain declares it.
CREATE FUNCTION replicate.script_declared_type(type oid, typmod int, collation_id oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF collation_id <> 0 THEN
        IF collation_id <> (SELECT typcollation FROM pg_type WHERE oid = type) THEN
            RETURN format('%s COLLATE %s', format_type(type, typmod),
                          replicate.script_name('pg_collation', collation_id));
        END IF;
    END IF;
    RETURN format_type(type, typmod);
END
$$;

-- Storage parameters, without the tuning that the subscriber does not know.
CREATE FUNCTION replicate.script_options(options text[], server_version int, prefix text = '')
RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (SELECT string_agg(format('%s%I = %L', prefix, option_name, option_value), ', ')
            FROM pg_options_to_table(options)
            WHERE server_version >= 180000 OR option_name NOT IN
                ('autovacuum_vacuum_max_threshold', 'vacuum_max_eager_freeze_failure_rate'));
END
$$;

-- The word by which ALTER and COMMENT know a kind of object.
CREATE FUNCTION replicate.script_keyword(kind text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN kind IN ('function', 'procedure', 'aggregate') THEN 'ROUTINE'
    WHEN kind IN ('check', 'domain check', 'unvalidated check', 'key', 'foreign key')
        THEN 'CONSTRAINT'
    WHEN kind = 'identity sequence' THEN 'SEQUENCE'
    WHEN kind = 'statistics object' THEN 'STATISTICS'
    ELSE upper(kind COLLATE "C")
END;

CREATE FUNCTION replicate.script_comment(key bigint, kind text, identity text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT format('COMMENT ON %s %s IS %L', replicate.script_keyword(kind), identity,
                          description)
            FROM pg_description
            WHERE objoid = replicate.script_oid(key) AND classoid = replicate.script_class(key)
              AND objsubid = 0);
END
$$;

-- A DO block.  Its body is a plain literal, which no name can break out of.
CREATE FUNCTION replicate.script_block(body text) RETURNS text
LANGUAGE sql STABLE
RETURN 'DO ' || quote_literal('BEGIN ' || body || ' END');

-- PL/pgSQL that runs the statements.
CREATE FUNCTION replicate.script_execute(statements text[]) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT string_agg('EXECUTE ' || quote_literal(s) || ';', ' ') FROM unnest(statements) s);
