/*
 * Scripting the subscriber's schema: types, collations and text search.
 */

CREATE FUNCTION replicate.script_domain(t pg_catalog.pg_type) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(' ',
    'CREATE DOMAIN', t.oid::regtype,
    'AS', replicate.script_declared_type(t.typbasetype, t.typtypmod, t.typcollation),
    'DEFAULT ' || pg_get_expr(t.typdefaultbin, 0),
    (SELECT format('CONSTRAINT %I', conname) FROM pg_catalog.pg_constraint
     WHERE contypid = t.oid AND contype = 'n' LIMIT 1),
    CASE WHEN t.typnotnull THEN 'NOT NULL' END);

CREATE FUNCTION replicate.script_range(id oid) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT format('CREATE TYPE %s AS RANGE (%s)', id::regtype, concat_ws(', ',
               'SUBTYPE = ' || format_type(r.rngsubtype, -1),
               'MULTIRANGE_TYPE_NAME = ' || format_type(r.rngmultitypid, -1),
               (SELECT format('SUBTYPE_OPCLASS = %s.%I', opcnamespace::regnamespace, opcname)
                FROM pg_catalog.pg_opclass WHERE oid = r.rngsubopc AND NOT opcdefault),
               'COLLATION = ' || replicate.script_name('pg_catalog.pg_collation', r.rngcollation),
               'SUBTYPE_DIFF = ' || replicate.script_function_name(r.rngsubdiff)))
    FROM pg_catalog.pg_range r WHERE r.rngtypid = id);

CREATE FUNCTION replicate.script_column_comments(relation oid) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT format('COMMENT ON COLUMN %s IS %L',
                      (pg_identify_object(classoid, objoid, objsubid)).identity, description)
        FROM pg_description
        WHERE objoid = relation AND classoid = 'pg_class'::regclass AND objsubid > 0);
END
$$;

CREATE FUNCTION replicate.script_type(id oid) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t pg_type;
BEGIN
    SELECT * INTO t FROM pg_type WHERE oid = id;
    CASE t.typtype
        WHEN 'd' THEN
            RETURN ARRAY[replicate.script_domain(t)];
        WHEN 'r' THEN
            RETURN ARRAY[replicate.script_range(id)];
        WHEN 'e' THEN
            RETURN ARRAY[format('CREATE TYPE %s AS ENUM (%s)', id::regtype, (
                SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder)
                FROM pg_enum WHERE enumtypid = id))];
        WHEN 'c' THEN
            RETURN format('CREATE TYPE %s AS (%s)', id::regtype, (
                SELECT string_agg(format('%I %s', attname, replicate.script_declared_type(
                                             atttypid, atttypmod, attcollation)),
                                  ', ' ORDER BY attnum)
                FROM pg_attribute WHERE attrelid = t.typrelid AND NOT attisdropped))
                || replicate.script_column_comments(t.typrelid);
    END CASE;
END
$$;

-- The columns that hold the locale differ between versions, hence the jsonb.
CREATE FUNCTION replicate.script_collation(id oid, identity text) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT format('CREATE COLLATION %s (%s)', identity, concat_ws(', ',
               'PROVIDER = ' || CASE c.collprovider WHEN 'i' THEN 'icu' WHEN 'b' THEN 'builtin'
                                                    ELSE 'libc' END,
               'LOCALE = ' || quote_literal(coalesce(j ->> 'colllocale', j ->> 'colliculocale')),
               'LC_COLLATE = ' || quote_literal(c.collcollate),
               'LC_CTYPE = ' || quote_literal(c.collctype),
               'RULES = ' || quote_literal(j ->> 'collicurules'),
               CASE WHEN NOT c.collisdeterministic THEN 'DETERMINISTIC = false' END))
    FROM pg_catalog.pg_collation c, to_jsonb(c) j WHERE c.oid = id);

CREATE FUNCTION replicate.script_search_dictionary(id oid, identity text) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT format('CREATE TEXT SEARCH DICTIONARY %s (TEMPLATE = %s%s)', identity,
                  replicate.script_name('pg_catalog.pg_ts_template', dicttemplate),
                  ', ' || dictinitoption)
    FROM pg_catalog.pg_ts_dict WHERE oid = id);

CREATE FUNCTION replicate.script_search_configuration(id oid, identity text) RETURNS text[]
LANGUAGE sql STABLE
RETURN (
    SELECT format('CREATE TEXT SEARCH CONFIGURATION %s (PARSER = %s)', identity,
                  replicate.script_name('pg_catalog.pg_ts_parser', c.cfgparser))
        || ARRAY(SELECT format('ALTER TEXT SEARCH CONFIGURATION %s ADD MAPPING FOR %I WITH %s',
                               identity, t.alias,
                               string_agg(m.mapdict::regdictionary::text, ', ' ORDER BY m.mapseqno))
                 FROM pg_catalog.pg_ts_config_map m
                 JOIN ts_token_type(c.cfgparser) t ON t.tokid = m.maptokentype
                 WHERE m.mapcfg = id
                 GROUP BY t.alias ORDER BY t.alias)
    FROM pg_catalog.pg_ts_config c WHERE c.oid = id);
