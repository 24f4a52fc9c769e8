/*
 * Scripting the subscriber's schema: the parts of tables, views and domains.
 */

CREATE FUNCTION replicate.script_column_default(id oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT %s', d.adrelid::regclass,
                          a.attname, pg_get_expr(d.adbin, d.adrelid))
            FROM pg_attrdef d
            JOIN pg_attribute a ON a.attrelid = d.adrelid AND a.attnum = d.adnum
            WHERE d.oid = id);
END
$$;

-- What neither CREATE INDEX nor ADD CONSTRAINT can say about an index.
CREATE FUNCTION replicate.script_index_settings(id oid) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT format('ALTER TABLE ONLY %s %s %I', i.indrelid::regclass, action, c.relname)
        FROM pg_index i, pg_class c,
             unnest(ARRAY[CASE WHEN i.indisclustered THEN 'CLUSTER ON' END,
                          CASE WHEN i.indisreplident THEN 'REPLICA IDENTITY USING INDEX' END
                    ]) action
        WHERE i.indexrelid = id AND c.oid = id AND action IS NOT NULL
        UNION ALL
        SELECT format('ALTER INDEX %s ALTER %s SET STATISTICS %s', id::regclass, attnum,
                      attstattarget)
        FROM pg_attribute WHERE attrelid = id AND attstattarget >= 0);
END
$$;

CREATE FUNCTION replicate.script_constraint(id oid, server_version int) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    con pg_constraint;
    definition text := pg_get_constraintdef(id);
    options text;
    statement text;
BEGIN
    SELECT * INTO con FROM pg_constraint WHERE oid = id;
    IF con.contype = 'n' AND con.convalidated THEN
        -- It was created with its table or domain.
        RETURN '{}';
    ELSIF con.contype = 'n' AND server_version < 180000 THEN
        definition := (SELECT format('CHECK (%I IS NOT NULL)%s NOT VALID', attname,
                                     CASE WHEN con.connoinherit THEN ' NO INHERIT' END)
                       FROM pg_attribute WHERE attrelid = con.conrelid AND attnum = con.conkey[1]);
    ELSIF con.contype IN ('p', 'u') THEN
        -- The definition lacks the index's parameters, which follow the last column list.
        options := (SELECT replicate.script_options(reloptions, server_version)
                    FROM pg_class WHERE oid = con.conindid);
        IF options IS NOT NULL THEN
            definition := format('%s WITH (%s)%s', substring(definition FROM '^.*\)'), options,
                                 substring(definition FROM '[^)]*$'));
        END IF;
    END IF;

    statement := format('ALTER %s ADD CONSTRAINT %I %s',
                        CASE WHEN con.contypid <> 0 THEN 'DOMAIN ' || con.contypid::regtype
                             ELSE 'TABLE ' || con.conrelid::regclass END,
                        con.conname, definition);
    IF con.contype NOT IN ('p', 'u', 'x') THEN
        RETURN ARRAY[statement];
    END IF;
    RETURN statement
        || replicate.script_index_settings(con.conindid)
        || replicate.script_comment(replicate.script_key('pg_class', con.conindid), 'index',
                                    con.conindid::regclass::text);
END
$$;

CREATE FUNCTION replicate.script_statistics(id oid, identity text) RETURNS text[]
LANGUAGE sql STABLE
RETURN (SELECT ARRAY[pg_get_statisticsobjdef(id),
                     'ALTER STATISTICS ' || identity || ' SET STATISTICS '
                         || nullif(stxstattarget, -1)]
        FROM pg_catalog.pg_statistic_ext WHERE oid = id);

CREATE FUNCTION replicate.script_firing_mode(code "char") RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE code WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA'
                 WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE' END;

-- A partition gets its parent's triggers by itself, but may fire them otherwise.
CREATE FUNCTION replicate.script_trigger(id oid) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT ARRAY[
                CASE WHEN t.tgparentid = 0 THEN pg_get_triggerdef(id) END,
                CASE WHEN t.tgenabled <> 'O' OR parent.tgenabled <> 'O' THEN
                    format('ALTER TABLE ONLY %s %s TRIGGER %I', t.tgrelid::regclass,
                           replicate.script_firing_mode(t.tgenabled), t.tgname) END]
            FROM pg_trigger t LEFT JOIN pg_trigger parent ON parent.oid = t.tgparentid
            WHERE t.oid = id);
END
$$;

CREATE FUNCTION replicate.script_rule(id oid) RETURNS text[]
LANGUAGE sql STABLE
RETURN (SELECT ARRAY[rtrim(pg_get_ruledef(id), ';'),
                     CASE WHEN ev_enabled <> 'O' THEN
                         format('ALTER TABLE %s %s RULE %I', ev_class::regclass,
                                replicate.script_firing_mode(ev_enabled), rulename) END]
        FROM pg_catalog.pg_rewrite WHERE oid = id);

-- An unpublished table is empty there, which could let every row pass, so none does until it is filled.
CREATE FUNCTION replicate.script_policy_condition(condition pg_node_tree, relation oid, unpublished oid[])
RETURNS text LANGUAGE sql STABLE
RETURN '(' || pg_get_expr(condition, relation) || ')' || concat((
    SELECT string_agg(format(' AND EXISTS (SELECT FROM %s)', t::regclass), '' ORDER BY t)
    FROM unnest(unpublished) t));

/*
 * A missing role must open nothing, although its members may be there, or it may be created later.  So
 * a permissive policy applies to those of its roles that the subscriber has, and is left out if it has
 * none.  A restrictive one applies to everybody unless it has them all.
 */
CREATE FUNCTION replicate.script_policy(id oid, unpublished oid[], comment text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    pol pg_policy;
    head text;
    tail text;
    roles text;
BEGIN
    SELECT * INTO pol FROM pg_policy WHERE oid = id;
    head := format('CREATE POLICY %I ON %s AS %s FOR %s TO ', pol.polname, pol.polrelid::regclass,
                   CASE WHEN pol.polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
                   CASE pol.polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT'
                                   WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END);
    tail := concat(
        ' USING (' || replicate.script_policy_condition(pol.polqual, pol.polrelid, unpublished) || ')',
        ' WITH CHECK (' || replicate.script_policy_condition(pol.polwithcheck, pol.polrelid, unpublished) || ')');
    IF pol.polroles = '{0}' THEN
        RETURN ARRAY[head || 'PUBLIC' || tail, comment];
    END IF;

    roles := format('(SELECT CASE WHEN %L OR count(r) = count(*) THEN string_agg(r::text, '', '') '
                    'ELSE ''PUBLIC'' END FROM unnest(%L::text[]) name, to_regrole(name) r)',
                    pol.polpermissive, pol.polroles::regrole[]);
    RETURN ARRAY[replicate.script_block(format(
        'IF %1$s IS NOT NULL THEN EXECUTE %2$L || %1$s || %3$L; %4$s END IF;',
        roles, head, tail, replicate.script_execute(ARRAY[comment])))];
END
$$;
