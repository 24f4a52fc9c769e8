/*
 * Replicating DDL: statements that are replayed as text, and the values that replaying would not give.
 */

-- See capture/subcommands.c.
CREATE TYPE replicate.ddl_fragment AS (
    subcommand int, kind text, text text, column_name name, partition oid, is_concurrent boolean);

CREATE FUNCTION replicate.ddl_fragments(e replicate.ddl_event) RETURNS SETOF replicate.ddl_fragment
LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM pg_catalog.jsonb_populate_recordset(NULL::replicate.ddl_fragment, e.fragments)
$$;

-- Returns the fragments.  A conversion to some types is computed too, from a clock, locale or catalog.
CREATE FUNCTION replicate.ddl_mark_computed(e replicate.ddl_event) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_agg(CASE WHEN f ->> 'kind' = 'type' AND EXISTS (
                   SELECT FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
                    WHERE (attrelid, attname) = (e.relation, (f ->> 'column_name')::name)
                      AND (typcategory = 'D' OR typname ~ '^(oid|money|reg[a-z]+)$' OR EXISTS (
                           SELECT FROM pg_cast c
                            WHERE casttarget = t.oid AND NOT replicate.script_is_builtin('pg_cast', c.oid)
                              AND replicate.script_class(replicate.script_creator('pg_cast', c.oid))
                                  = 'pg_cast'::regclass)))
               THEN f || '{"kind": "computed type"}' ELSE f END ORDER BY ordinality)
          FROM jsonb_array_elements(e.fragments) WITH ORDINALITY x(f));
END
$$;

CREATE FUNCTION replicate.ddl_has(e replicate.ddl_event, VARIADIC kinds text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN EXISTS (SELECT FROM replicate.ddl_fragments(e) WHERE kind = ANY (kinds));

/*
 * The articles whose rows are sent again after a rewrite.  A default or a USING may give other values
 * each time, a copy is altered without either, and a filter may judge converted values differently.
 */
CREATE FUNCTION replicate.ddl_reloaded(e replicate.ddl_event) RETURNS SETOF replicate.published
LANGUAGE plpgsql STABLE AS $$
DECLARE
    may_differ boolean;
BEGIN
    IF e.rewritten IS NULL THEN
        RETURN;
    END IF;
    may_differ := replicate.ddl_has(e, 'computed type') OR EXISTS (
        SELECT FROM replicate.ddl_fragments(e) f
          JOIN pg_attribute ON (attrelid, attname) = (e.relation, f.column_name)
         WHERE f.kind = 'column' AND attgenerated = '');
    RETURN QUERY
        SELECT * FROM replicate.published p
         WHERE publication_id = e.publication AND relid = ANY (e.rewritten) AND relid <> ALL (e.joined)
           AND ((options).filter IS NOT NULL AND replicate.ddl_has(e, 'type', 'computed type') OR CASE
                WHEN copy_of IS NULL THEN may_differ
                ELSE (options).columns IS NULL OR EXISTS (
                    SELECT FROM replicate.ddl_fragments(e)
                     WHERE column_name = ANY (replicate.column_names(relid, (options).columns))) END);
END
$$;

/*
 * Holds on a subscriber whose tables can be emptied for the new rows: they have nothing of their own,
 * and no foreign key is checked against them meanwhile.  Otherwise the new values come as updates.
 */
CREATE FUNCTION replicate.ddl_emptying_guard(e replicate.ddl_event, reloaded replicate.published[])
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF reloaded = '{}' OR EXISTS (
        SELECT FROM unnest(reloaded) r
         WHERE num_nonnulls((r.options).on_insert, (r.options).on_update, (r.options).on_delete) > 0
    ) OR EXISTS (
        SELECT FROM pg_constraint, replicate.ddl_fragments(e) f
         WHERE confrelid = ANY (e.tables) AND f.kind IN ('type', 'computed type')
           AND f.column_name = ANY (replicate.column_names(confrelid, confkey)))
    THEN
        RETURN 'false';
    END IF;
    RETURN format(
        'NOT EXISTS (SELECT FROM unnest(%L::text[]) name WHERE EXISTS (SELECT FROM pg_attribute'
        ' WHERE attrelid = to_regclass(name) AND attnum > 0 AND NOT attisdropped AND attname <> ALL (%L))'
        ' OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = to_regclass(name)'
        ' AND tgenabled IN (''A'', ''R'')))',
        ARRAY(SELECT DISTINCT target FROM unnest(reloaded)),
        ARRAY(SELECT attname FROM unnest(reloaded) r JOIN pg_attribute ON attrelid = r.relid
               WHERE attnum > 0 AND (attnum = ANY ((r.options).columns)) IS NOT FALSE
              UNION
              SELECT (d #>> '{address_names,2}')::name FROM jsonb_array_elements(e.dropped) d
               WHERE d ->> 'object_type' = 'table column'));
END
$$;

CREATE FUNCTION replicate.ddl_removal(article replicate.published) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN concat_ws(' ', 'DELETE FROM',
                     CASE WHEN (article).copy_of IS NULL AND ((article).options).scope IS NULL THEN 'ONLY' END,
                     (article).target, 'WHERE ' || ((article).options).scope);

CREATE FUNCTION replicate.ddl_emptying(reloaded replicate.published[], guard text)
RETURNS SETOF replicate.ddl_step LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_step(
               'table ' || min(target),
               replicate.script_block(replicate.script_execute(array_agg(replicate.ddl_removal(r)))),
               replicate.script_lesser_role(relowner),
               array_agg(format('USAGE ON SCHEMA %I', (parse_ident(target))[1]))
                   || array_agg('ROWS ON TABLE ' || target) || array_agg('DELETE ON TABLE ' || target),
               ARRAY[min(r.relid)], guard)
      FROM unnest(reloaded) r JOIN pg_class c ON c.oid = r.relid GROUP BY relowner
$$;

-- The value, as SQL, that a default such as now() has given the rows of a new column without a rewrite.
CREATE FUNCTION replicate.ddl_fill_value(e replicate.ddl_event, name name) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(replicate.missing_value(attrelid, attname), CASE
                       WHEN e.rewritten IS NULL AND EXISTS (
                           SELECT FROM replicate.ddl_fragments(e) WHERE kind = 'default' AND column_name = name)
                       THEN 'NULL' END)
              FROM pg_attribute
             WHERE (attrelid, attname) = (e.relation, name) AND attidentity = '' AND attgenerated = '');
END
$$;

CREATE FUNCTION replicate.ddl_partition_text(e replicate.ddl_event, f replicate.ddl_fragment) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- A partition that joins the publication is attached by its own script.
    IF replicate.is_table(replicate.script_key('pg_class', f.partition))
        AND (NOT replicate.has_as_is(e.publication, f.partition)
             OR e.joined && ARRAY(SELECT replicate.descendants(ARRAY[f.partition])))
    THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT concat_ws(' ', upper(f.kind), 'PARTITION', oid::regclass, pg_get_expr(relpartbound, oid))
              FROM pg_class WHERE oid = f.partition);
END
$$;

CREATE FUNCTION replicate.ddl_fragment_text(
    e replicate.ddl_event, f replicate.ddl_fragment, is_emptied boolean, server_version int)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    a pg_attribute := (SELECT a FROM pg_attribute a WHERE (attrelid, attname) = (e.relation, f.column_name));
BEGIN
    IF f.kind IN ('head', 'foreign key', 'optional', 'owner', 'tablespace')
        OR f.kind = 'default' AND replicate.ddl_fill_value(e, f.column_name) IS NOT NULL
    THEN
        RETURN NULL;
    ELSIF f.kind IN ('attach', 'detach') THEN
        RETURN replicate.ddl_partition_text(e, f);
    ELSIF f.kind = 'generated' AND a.attgenerated <> '' THEN
        RETURN replicate.script_generation(a, replicate.script_default(a.attrelid, a.attnum), server_version);
    ELSIF f.kind = 'computed type' AND is_emptied THEN
        RETURN format('ALTER %I TYPE %s USING NULL', a.attname,
                      replicate.script_declared_type(a.atttypid, a.atttypmod, a.attcollation));
    END IF;
    RETURN f.text;
END
$$;

CREATE FUNCTION replicate.ddl_head(e replicate.ddl_event) RETURNS text LANGUAGE sql STABLE
    RETURN (SELECT format('ALTER %s %s%s ',
                          CASE WHEN relkind = 'c' THEN 'TYPE' WHEN relkind IN ('i', 'I') THEN 'INDEX'
                               ELSE 'TABLE' END,
                          CASE WHEN (e).is_only AND relkind IN ('r', 'p') THEN 'ONLY ' END, oid::regclass)
              FROM pg_catalog.pg_class WHERE oid = (e).relation);

-- Returns NULL if nothing is left.
CREATE FUNCTION replicate.ddl_alter_text(e replicate.ddl_event, is_emptied boolean, server_version int)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT replicate.ddl_head(e) || string_agg(text, E'\n, ' ORDER BY subcommand)
          FROM (SELECT (f).subcommand,
                       string_agg(replicate.ddl_fragment_text(e, f, is_emptied, server_version), E'\n' ORDER BY n)
                       || coalesce(E'\nDEFAULT ' || min(replicate.ddl_fill_value(e, (f).column_name))
                                                    FILTER (WHERE (f).kind = 'column'), '') AS text
                  FROM (SELECT f, row_number() OVER () AS n FROM replicate.ddl_fragments(e) f) numbered
                 GROUP BY 1) s);
END
$$;

/*
 * The constraints that are not in the text, with the publisher's names: a foreign key if both its
 * tables are published, and the check that a concurrent detach leaves on the partition.
 */
CREATE FUNCTION replicate.ddl_further_constraints(e replicate.ddl_event, server_version int)
RETURNS SETOF replicate.ddl_step LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
        SELECT (replicate.ddl_step(
                   o.label, replicate.script_block(format(
                       'IF NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = %L::regclass'
                       ' AND conname = %L) THEN %s END IF;', conrelid::regclass, conname,
                       replicate.script_execute(replicate.script_constraint(k.oid, server_version)))),
                   o.runs_as, replicate.script_loans(o, o.needs),
                   replicate.anchors(e.publication, o.needs, e.joined))).*
          FROM (SELECT * FROM pg_constraint k
                 WHERE replicate.ddl_has(e, 'foreign key') AND conrelid = e.relation AND contype = 'f'
                   AND conparentid = 0 AND age(k.xmin) <= 0 AND replicate.is_published_key(e.publication, k)
                UNION ALL
                SELECT k.* FROM replicate.ddl_fragments(e) JOIN pg_constraint k ON conrelid = partition
                 WHERE is_concurrent AND contype = 'c' AND replicate.has_as_is(e.publication, partition)) k,
               replicate.script_describe(replicate.script_key('pg_constraint', k.oid), server_version) o
         WHERE server_version >= 180000 OR NOT to_jsonb(k) @> '{"conenforced": false}';
END
$$;

-- The server numbers a name of its choice if that is taken, perhaps by what subscribers do not have.
CREATE FUNCTION replicate.ddl_chosen_names(e replicate.ddl_event) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
        SELECT replicate.script_block(format('EXECUTE coalesce((%s LIMIT 1), ''SELECT'');', renaming))
          FROM (SELECT conrelid, format(
                           'SELECT %L || quote_ident(conname) || %L FROM pg_constraint'
                           ' WHERE conrelid = to_regclass(%L) AND age(xmin) <= 0 AND conname <> ALL (%L)'
                           ' AND pg_get_constraintdef(oid) = %L',
                           format('ALTER TABLE %s RENAME CONSTRAINT ', conrelid::regclass),
                           format(' TO %I', conname), conrelid::regclass,
                           ARRAY(SELECT conname FROM pg_constraint WHERE conrelid = k.conrelid),
                           pg_get_constraintdef(oid))
                  FROM pg_constraint k
                 WHERE conrelid = ANY (e.tables) AND age(xmin) <= 0 AND contype <> 'f'
                   AND (conislocal OR conindid <> 0) AND conname ~ '(key|excl|check|not_null)[0-9]+$'
                UNION ALL
                SELECT c.relation, format(
                           'SELECT %L || name || %L FROM pg_get_serial_sequence(%L, %L) name'
                           ' WHERE to_regclass(%L) IS NULL', 'ALTER SEQUENCE ', format(' RENAME TO %I', relname),
                           c.relation::regclass, c.column_name, s.oid::regclass)
                  FROM pg_depend JOIN pg_class s ON s.oid = objid, replicate.script_sequence_column(s.oid) c
                 WHERE (refclassid, refobjid, classid) = ('pg_class'::regclass, e.relation, refclassid)
                   AND relkind = 'S' AND age(s.xmin) <= 0 AND relname ~ 'seq[0-9]+$') n(relid, renaming)
         WHERE replicate.has_as_is(e.publication, relid);
END
$$;

-- The template has all that the statements of an ALTER TABLE share.
CREATE FUNCTION replicate.ddl_alter_table(
    e replicate.ddl_event, template replicate.ddl_step, emptying_guard text, server_version int)
RETURNS SETOF replicate.ddl_step LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- Nothing is left of the text of these.
    is_scripted boolean := replicate.ddl_has(e, 'attach', 'detach');
BEGIN
    RETURN QUERY
        SELECT template.object, s.guard, s.statement, template.role, template.schemas, template.tables,
               CASE WHEN s.is_replayed THEN e.settings END, coalesce(s.tolerated, template.tolerated)
          FROM (SELECT 1, emptying_guard, replicate.ddl_alter_text(e, true, server_version), true, NULL
                 WHERE emptying_guard <> 'false'
                UNION ALL
                SELECT 1, format('NOT (%s)', emptying_guard),
                       replicate.ddl_alter_text(e, false, server_version), NOT is_scripted, NULL
                UNION ALL
                SELECT 2, 'true', replicate.ddl_head(e) || format('ALTER %I %s', attname, coalesce(
                           'SET DEFAULT ' || replicate.script_default(attrelid, attnum), 'DROP DEFAULT')),
                       false, NULL
                  FROM replicate.ddl_fragments(e)
                  JOIN pg_attribute ON (attrelid, attname) = (e.relation, column_name)
                 WHERE kind = 'column' AND replicate.ddl_fill_value(e, column_name) IS NOT NULL
                UNION ALL
                SELECT 3, 'true', replicate.ddl_head(e) || text, true, 'undefined_object'
                  FROM replicate.ddl_fragments(e) WHERE kind = 'optional'
               ) s(rank, guard, statement, is_replayed, tolerated)
         WHERE s.statement IS NOT NULL ORDER BY rank;
    RETURN QUERY
        SELECT (replicate.ddl_step(template.object, s, tables => template.tables,
                                   tolerated => 'duplicate_table OR duplicate_object')).*
          FROM replicate.ddl_chosen_names(e) s;
    RETURN QUERY SELECT * FROM replicate.ddl_further_constraints(e, server_version);
END
$$;

-- The object that a statement which creates nothing is about, or NULL if it is not published.
CREATE FUNCTION replicate.ddl_subject(e replicate.ddl_event, server_version int)
RETURNS replicate.script_object LANGUAGE plpgsql STABLE AS $$
DECLARE
    key bigint := coalesce(replicate.script_key('pg_class', e.relation), e.objects[1]);
    o replicate.script_object;
BEGIN
    IF e.tag !~ '^(ALTER|COMMENT|REFRESH)' OR e.objects IS NULL OR e.replaces OR replicate.ddl_moves_in(e) THEN
        RETURN NULL;
    END IF;
    IF replicate.whole_of(key) = key THEN
        key := replicate.script_creator(replicate.script_class(key), replicate.script_oid(key));
    END IF;
    IF replicate.is_table(key) AND replicate.script_oid(key) = ANY (e.joined)
        OR NOT replicate.concerns(e.publication, key)
        -- A published partition takes the definition of its new parent along.
        AND NOT EXISTS (SELECT FROM replicate.ddl_fragments(e)
                         WHERE kind = 'attach' AND replicate.has_as_is(e.publication, partition))
    THEN
        RETURN NULL;
    END IF;
    o := replicate.script_describe(key, server_version);
    RETURN CASE WHEN replicate.script_rank(o.kind) IS NOT NULL AND o.identity <> 'replicate' THEN o END;
END
$$;

-- What an altered object and its parts use now.
CREATE FUNCTION replicate.ddl_needs(o replicate.script_object, server_version int) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT unnest(o.needs)
        UNION SELECT unnest((replicate.script_describe(part, server_version)).needs) FROM unnest(o.parts) part
        EXCEPT SELECT unnest(o.key || o.parts));
END
$$;

-- Creates those of the needs that the subscriber does not have yet.
CREATE FUNCTION replicate.ddl_preparation(
    e replicate.ddl_event, o replicate.script_object, needs bigint[], server_version int,
    OUT steps replicate.ddl_step[], OUT recorded bigint[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    present bigint[] := '{}';
    roots bigint[] := ARRAY[o.key];
BEGIN
    IF replicate.concerns(e.publication, o.key) THEN
        present := o.key || o.parts;
        roots := ARRAY(
            SELECT need FROM unnest(needs) need
             WHERE NOT (replicate.is_table(need)
                        AND replicate.has_as_is(e.publication, replicate.script_oid(need))));
    END IF;
    SELECT c.steps, c.recorded INTO steps, recorded
      FROM replicate.ddl_creation(e, CASE WHEN o.kind = 'table' THEN roots ELSE '{}' END,
                                  CASE WHEN o.kind = 'table' THEN '{}' ELSE roots END, server_version,
                                  present) c;
END
$$;

-- Does the statement reach tables of other roles, or types and functions that the owner may not use?
CREATE FUNCTION replicate.ddl_exceeds(e replicate.ddl_event, owner oid, needs bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tables oid[] := e.tables || e.rewritten;
BEGIN
    IF replicate.ddl_has(e, 'type', 'computed type') THEN
        tables := tables || ARRAY(
            SELECT unnest(ARRAY[conrelid, confrelid]) FROM pg_constraint
             WHERE contype = 'f' AND age(xmin) <= 0 AND (conrelid = ANY (tables) OR confrelid = ANY (tables)));
    END IF;
    RETURN EXISTS (SELECT FROM pg_class WHERE oid = ANY (tables) AND relowner <> owner) OR EXISTS (
        SELECT FROM unnest(needs) need WHERE NOT CASE replicate.script_class(need)
            WHEN 'pg_proc'::regclass THEN has_function_privilege(owner, replicate.script_oid(need), 'EXECUTE')
            WHEN 'pg_type'::regclass THEN has_type_privilege(owner, replicate.script_oid(need), 'USAGE') END);
END
$$;

/*
 * A statement runs as the object's owner, and so does a superuser's if it may evaluate the owner's
 * code.  What the owner could not have done runs as the role that did it.
 */
CREATE FUNCTION replicate.ddl_role(e replicate.ddl_event, o replicate.script_object, needs bigint[])
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF o.kind IN ('schema', 'extension') OR e.by_superuser AND NOT (
        e.tag = 'ALTER DOMAIN' OR e.rewritten IS NOT NULL
        OR replicate.ddl_has(e, 'column', 'type', 'computed type', 'constraint', 'optional', 'attach'))
    THEN
        RETURN NULL;
    END IF;
    RETURN replicate.script_lesser_role(
        CASE WHEN replicate.ddl_exceeds(e, o.owner, needs) THEN e.issuer ELSE o.owner END);
END
$$;

-- The text may name what is in any schema of its search path.
CREATE FUNCTION replicate.ddl_loans(e replicate.ddl_event, o replicate.script_object, needs bigint[])
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN replicate.script_loans(o, needs || ARRAY(SELECT replicate.script_key('pg_class', unnest(e.tables))))
        || ARRAY(SELECT 'USAGE ON SCHEMA ' || s::regnamespace FROM unnest(e.path) s)
        || CASE WHEN replicate.ddl_has(e, 'type', 'computed type', 'attach', 'optional') THEN
               replicate.script_row_loans(e.tables || ARRAY(
                   SELECT conrelid FROM pg_constraint WHERE confrelid = ANY (e.tables))) END;
END
$$;

CREATE FUNCTION replicate.ddl_alteration(
    e replicate.ddl_event, o replicate.script_object, needs bigint[], emptying_guard text, server_version int)
RETURNS SETOF replicate.ddl_step LANGUAGE plpgsql STABLE AS $$
DECLARE
    gives_away boolean := e.changes_owner IS TRUE OR replicate.ddl_has(e, 'owner');
    step replicate.ddl_step := replicate.ddl_step(
        o.label, e.text, tables => replicate.anchors(e.publication, ARRAY[replicate.whole_of(o.key)], e.joined),
        settings => e.settings, tolerated => CASE WHEN o.kind <> 'table' THEN replicate.absence_errors() END);
BEGIN
    o.guard := 'true';
    o.owner := replicate.script_owner_of(o);
    step.role := replicate.ddl_role(e, o, needs);
    IF step.role IS NOT NULL THEN
        step.schemas := replicate.ddl_loans(e, o, needs);
    END IF;
    RETURN QUERY SELECT (replicate.ddl_step(s.object, s.statement, guard => s.guard)).*
                   FROM replicate.script_role_steps(ARRAY[o], server_version) s
                  WHERE step.role IS NOT NULL OR gives_away;

    -- An ALTER TABLE may give the table away first, after which only the new owner can go on.
    IF gives_away AND o.kind <> 'index' THEN
        RETURN NEXT replicate.ddl_step(o.label, replicate.script_owner(o, server_version),
                                       tables => step.tables, tolerated => step.tolerated);
    END IF;
    IF e.tag LIKE 'REFRESH %' THEN
        RETURN NEXT replicate.ddl_step(o.label, CASE
            WHEN (SELECT relispopulated FROM pg_class WHERE oid = o.id)
            THEN replicate.script_refresh(o.identity, server_version)
            ELSE format('REFRESH MATERIALIZED VIEW %s WITH NO DATA', o.identity) END,
            tolerated => step.tolerated);
    ELSIF e.fragments IS NOT NULL THEN
        RETURN QUERY SELECT * FROM replicate.ddl_alter_table(e, step, emptying_guard, server_version);
    ELSIF NOT gives_away THEN
        RETURN NEXT step;
    END IF;
END
$$;

-- Without the owner's rights a statement may have granted nothing, so it runs as its issuer there too.
CREATE FUNCTION replicate.ddl_privileges(e replicate.ddl_event, server_version int)
RETURNS SETOF replicate.ddl_step LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_step(
               o.label,
               format(CASE e.tag WHEN 'GRANT' THEN 'GRANT %1$s ON %2$s %3$s TO %4$s%5$s'
                                 ELSE 'REVOKE %6$s%1$s ON %2$s %3$s FROM %4$s%7$s' END,
                      e.privileges, replicate.script_privilege_keyword(o.kind), o.identity,
                      replicate.script_grantee(grantee),
                      CASE WHEN e.grant_option THEN ' WITH GRANT OPTION' END,
                      CASE WHEN e.grant_option THEN 'GRANT OPTION FOR ' END,
                      CASE WHEN e.cascades THEN ' CASCADE' END),
               issuer, guard => format('%L IS NULL OR to_regrole(%1$L) IS NOT NULL', issuer),
               tolerated => replicate.absence_errors())
      FROM unnest(e.objects) object, replicate.script_describe(object, server_version) o,
           unnest(e.grantees) grantee,
           LATERAL (SELECT CASE WHEN NOT pg_has_role(e.issuer, o.owner, 'USAGE')
                                THEN e.issuer::regrole::text END) i(issuer)
     WHERE e.tag IN ('GRANT', 'REVOKE') AND o.refusal IS NULL AND replicate.concerns(e.publication, o.key)
$$;
