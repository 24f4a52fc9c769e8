-- Finds what users name.

CREATE FUNCTION replicate.is_user_schema(name name) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN name !~ '^pg_' AND name NOT IN ('information_schema', 'replicate');

-- Takes a name as SQL would.  Failing that, takes it as spelled, since an array literal has
-- already lost its quotes.
CREATE FUNCTION replicate.find_relation(name text, search_path name[]) RETURNS regclass
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts name[];
    relid regclass;
BEGIN
    BEGIN
        parts := parse_ident(name);
    EXCEPTION WHEN invalid_parameter_value THEN
        parts := '{}';
    END;
    SELECT c.oid INTO relid
      FROM (SELECT 1, rank, schema, parts[1] FROM unnest(search_path) WITH ORDINALITY s(schema, rank)
             WHERE cardinality(parts) = 1
            UNION ALL
            SELECT 1, 0, parts[1], parts[2] WHERE cardinality(parts) = 2
            UNION ALL
            SELECT 2, rank, schema, name::name FROM unnest(search_path) WITH ORDINALITY s(schema, rank)
            UNION ALL
            SELECT 3, dot, left(name, dot - 1)::name, substr(name, dot + 1)::name
              FROM generate_series(1, length(name)) dot WHERE substr(name, dot, 1) = '.'
           ) candidate(reading, rank, schema, relation)
      JOIN pg_namespace n ON n.nspname = schema
      JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = relation
     ORDER BY reading, rank LIMIT 1;
    IF relid IS NULL THEN
        PERFORM replicate.fail('undefined_table', format('table "%s" does not exist', name),
                               'Check its spelling, and give its schema if that is not in search_path.');
    END IF;
    RETURN relid;
END
$$;

CREATE FUNCTION replicate.find_table(name text, search_path name[]) RETURNS regclass
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relid regclass := replicate.find_relation(name, search_path);
BEGIN
    PERFORM replicate.fail('wrong_object_type', format('cannot publish %s', relid), hint)
       FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
            LATERAL (SELECT CASE
                WHEN relkind NOT IN ('r', 'p')
                    THEN 'Only tables can be listed; replicate.add_article() takes other objects.'
                WHEN relpersistence <> 'p' THEN 'Changes of temporary and unlogged tables are not in WAL.'
                WHEN NOT replicate.is_user_schema(nspname) THEN 'System tables cannot be published.'
                WHEN replicate.is_extension_member(c.oid) THEN 'The table belongs to an extension.'
            END) r(hint)
      WHERE c.oid = relid AND hint IS NOT NULL;
    RETURN relid;
END
$$;

CREATE FUNCTION replicate.is_extension_member(relid oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_catalog.pg_depend
                WHERE classid = 'pg_catalog.pg_class'::regclass AND objid = relid AND deptype = 'e');

CREATE FUNCTION replicate.find_schema(name text) RETURNS oid
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    schema pg_namespace;
BEGIN
    SELECT * INTO schema FROM pg_namespace
     WHERE nspname IN (name, lower(name)) OR name IN (quote_ident(nspname), '"' || nspname || '"')
     ORDER BY nspname = name DESC LIMIT 1;
    IF schema.oid IS NULL THEN
        PERFORM replicate.fail('invalid_schema_name', format('schema "%s" does not exist', name),
                               'Check its spelling.');
    ELSIF NOT replicate.is_user_schema(schema.nspname) THEN
        PERFORM replicate.fail('wrong_object_type', format('cannot publish schema %I', schema.nspname),
                               'System schemas cannot be published.');
    END IF;
    RETURN schema.oid;
END
$$;

-- The tables that hold the rows of the given ones.
CREATE FUNCTION replicate.descendants(tables oid[]) RETURNS SETOF oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE tree(relid) AS (
        SELECT unnest(tables)
        UNION
        SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = relid)
    SELECT relid FROM tree
$$;

-- A routine with or without its arguments' types.  Returns NULL if there is none.
CREATE FUNCTION replicate.find_routine(name text, search_path name[]) RETURNS oid
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('search_path', replicate.path_text(search_path), true);
    RETURN CASE WHEN pg_catalog.right(name, 1) OPERATOR(pg_catalog.=) ')'
                THEN name::pg_catalog.regprocedure::pg_catalog.oid
                ELSE name::pg_catalog.regproc::pg_catalog.oid END;
EXCEPTION
    WHEN ambiguous_function THEN
        RAISE ambiguous_function USING MESSAGE = SQLERRM, HINT = 'Give the types of its arguments too.';
    WHEN syntax_error_or_access_rule_violation OR data_exception OR invalid_schema_name
         OR feature_not_supported THEN
        RETURN NULL;
END
$$;

-- A relation or, failing that, a routine, as a script_key().
CREATE FUNCTION replicate.find_object(name text, search_path name[]) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    routine oid;
BEGIN
    RETURN replicate.script_key('pg_class', replicate.find_relation(name, search_path));
EXCEPTION WHEN undefined_table THEN
    routine := replicate.find_routine(name, search_path);
    IF routine IS NULL THEN
        RAISE;
    END IF;
    RETURN replicate.script_key('pg_proc', routine);
END
$$;

-- The parts of a name as SQL would take it or, failing that, as it is spelled.
CREATE FUNCTION replicate.name_parts(name text) RETURNS name[] LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN parse_ident(name);
EXCEPTION WHEN invalid_parameter_value THEN
    RETURN ARRAY[name];
END
$$;

CREATE FUNCTION replicate.find_column(relid regclass, name text) RETURNS int2
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    number int2 := (SELECT attnum FROM pg_attribute
                     WHERE attrelid = relid AND attnum > 0 AND NOT attisdropped
                       AND (attname = name OR ARRAY[attname] = replicate.name_parts(name))
                     ORDER BY attname = name DESC LIMIT 1);
BEGIN
    IF number IS NULL THEN
        PERFORM replicate.fail('undefined_column', format('table %s has no column "%s"', relid, name),
                               'Check its spelling.');
    END IF;
    RETURN number;
END
$$;
