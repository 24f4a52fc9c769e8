/*
 * Replicating DDL: statements that are replayed as text, and the values that replaying would not give.
 */

-- See capture/subcommands.c.
CREATE TYPE replicate.ddl_fragment AS (subcommand int, kind text, text text, column_name name, partition oid);

CREATE FUNCTION replicate.ddl_fragments(e replicate.ddl_event) RETURNS SETOF replicate.ddl_fragment
LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM pg_catalog.jsonb_populate_recordset(NULL::replicate.ddl_fragment, e.fragments)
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
        SELECT FROM replicate.ddl_fragments(e) f JOIN pg_attribute ON (attrelid, attname) = (e.relation, f.column_name)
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
CREATE FUNCTION replicate.ddl_emptying_guard(e replicate.ddl_event, reloaded replicate.published[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF reloaded = '{}' OR EXISTS (
        SELECT FROM unnest(reloaded) r
         WHERE num_nonnulls((r.options).on_insert, (r.options).on_update, (r.options).on_delete) > 0) OR EXISTS (
        SELECT FROM pg_constraint, replicate.ddl_fragments(e) f
         WHERE confrelid = ANY (e.tables) AND f.kind IN ('type', 'computed type')
           AND f.column_name = ANY (replicate.column_names(confrelid, confkey)))
    THEN
        RETURN 'false';
    END IF;
    RETURN format(
        'NOT EXISTS (SELECT FROM unnest(%L::text[]) name WHERE EXISTS (SELECT FROM pg_attribute'
        ' WHERE attrelid = to_regclass(name) AND attnum > 0 AND NOT attisdropped AND attname <> ALL (%L))'
        ' OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = to_regclass(name) AND tgenabled IN (''A'', ''R'')))',
        ARRAY(SELECT DISTINCT target FROM unnest(reloaded)),
        ARRAY(SELECT attname FROM unnest(reloaded) r JOIN pg_attribute ON attrelid = r.relid
               WHERE attnum > 0 AND (attnum = ANY ((r.options).columns)) IS NOT FALSE
              UNION
              SELECT name FROM jsonb_array_elements(e.dropped) d, LATERAL (SELECT (d #>> '{address_names,2}')::name) n(name)
               WHERE d ->> 'object_type' = 'table column'));
END
$$;

CREATE FUNCTION replicate.ddl_removal(article replicate.published) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN ((article).options).scope IS NOT NULL
                THEN format('DELETE FROM %s WHERE %s', (article).target, ((article).options).scope)
                ELSE format('DELETE FROM %s%s', CASE WHEN (article).copy_of IS NULL THEN 'ONLY ' END, (article).target) END;

CREATE FUNCTION replicate.ddl_emptying(reloaded replicate.published[], guard text) RETURNS SETOF replicate.ddl_step
LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_step('table ' || min(target),
                              replicate.script_block(replicate.script_execute(array_agg(replicate.ddl_removal(r)))),
                              replicate.script_lesser_role(relowner), tables => ARRAY[min(r.relid)], guard => guard)
      FROM unnest(reloaded) r JOIN pg_class c ON c.oid = r.relid GROUP BY relowner
$$;

CREATE FUNCTION replicate.ddl_fragment_text(
    e replicate.ddl_event, f replicate.ddl_fragment, is_emptied boolean, server_version int)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    a pg_attribute := (SELECT a FROM pg_attribute a WHERE (attrelid, attname) = (e.relation, f.column_name));
BEGIN
    IF f.kind IN ('head', 'foreign key', 'optional', 'owner', 'tablespace')
        OR f.kind = 'default' AND replicate.missing_value(e.relation, f.column_name) IS NOT NULL
        -- A partition that joins the publication is attached by its own script.
        OR f.kind IN ('attach', 'detach') AND replicate.is_table(replicate.script_key('pg_class', f.partition))
           AND (NOT replicate.has_as_is(e.publication, f.partition)
                OR e.joined && ARRAY(SELECT replicate.descendants(ARRAY[f.partition])))
    THEN
        RETURN NULL;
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
    RETURN (SELECT format('ALTER %s %s%s ', CASE WHEN relkind = 'c' THEN 'TYPE' WHEN relkind IN ('i', 'I') THEN 'INDEX' ELSE 'TABLE' END,
                          CASE WHEN (e).is_only AND relkind IN ('r', 'p') THEN 'ONLY ' END, oid::regclass)
              FROM pg_catalog.pg_class WHERE oid = (e).relation);

-- A default such as now() is given the value that it had here.  Returns NULL if nothing is left.
CREATE FUNCTION replicate.ddl_alter_text(e replicate.ddl_event, is_emptied boolean, server_version int) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_head(e) || string_agg(text, E'\n, ' ORDER BY subcommand)
      FROM (SELECT subcommand,
                   string_agg(replicate.ddl_fragment_text(e, (subcommand, kind, text, column_name, partition),
                                                          is_emptied, server_version), E'\n' ORDER BY ordinality)
                   || coalesce(E'\nDEFAULT ' || min(replicate.missing_value(e.relation, column_name))
                                                FILTER (WHERE kind = 'column'), '') AS text
              FROM replicate.ddl_fragments(e) WITH ORDINALITY GROUP BY subcommand) s
$$;

-- A foreign key is added only if both its tables are published, and then with the publisher's name.
CREATE FUNCTION replicate.ddl_foreign_keys(e replicate.ddl_event, server_version int)
RETURNS SETOF replicate.ddl_step LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_step(o.label, replicate.script_block(format(
               'IF NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = %L::regclass AND conname = %L) THEN %s END IF;',
               conrelid::regclass, conname, replicate.script_execute(replicate.script_constraint(k.oid, server_version)))),
           o.runs_as, tables => replicate.anchors(e.publication, ARRAY[
               replicate.script_key('pg_class', conrelid), replicate.script_key('pg_class', confrelid)], e.joined))
      FROM pg_constraint k, replicate.script_describe(replicate.script_key('pg_constraint', k.oid), server_version) o
     WHERE replicate.ddl_has(e, 'foreign key') AND conrelid = e.relation AND contype = 'f' AND conparentid = 0
       AND age(k.xmin) <= 0 AND replicate.is_published_key(e.publication, k)
       AND (server_version >= 180000 OR NOT to_jsonb(k) @> '{"conenforced": false}')
$$;

-- What a superuser does to another's object runs as that owner if it may evaluate the owner's code.
CREATE FUNCTION replicate.ddl_role(e replicate.ddl_event, o replicate.script_object) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    owner oid := replicate.script_owner_of(o);
BEGIN
    IF o.kind IN ('schema', 'extension') OR e.by_superuser AND NOT (
        e.tag = 'ALTER DOMAIN' OR e.rewritten IS NOT NULL
        OR replicate.ddl_has(e, 'column', 'type', 'computed type', 'constraint', 'optional')
        OR EXISTS (SELECT FROM replicate.ddl_fragments(e) JOIN pg_class ON oid = partition
                    WHERE kind = 'attach' AND relowner = owner))
    THEN
        RETURN NULL;
    END IF;
    RETURN replicate.script_lesser_role(owner);
END
$$;

-- The template has all that the statements of an ALTER TABLE share.
CREATE FUNCTION replicate.ddl_alter_table(
    e replicate.ddl_event, template replicate.ddl_step, emptying_guard text, server_version int)
RETURNS SETOF replicate.ddl_step LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
        SELECT template.object, s.guard, s.statement, template.role, template.schemas, template.tables,
               CASE WHEN s.is_replayed THEN e.settings END, coalesce(s.tolerated, template.tolerated)
          FROM (SELECT 1, emptying_guard, replicate.ddl_alter_text(e, true, server_version), true, NULL
                 WHERE emptying_guard <> 'false'
                UNION ALL
                SELECT 1, format('NOT (%s)', emptying_guard), replicate.ddl_alter_text(e, false, server_version), true, NULL
                UNION ALL
                SELECT 2, 'true', replicate.ddl_head(e) || format('ALTER %I %s', attname, coalesce(
                           'SET DEFAULT ' || replicate.script_default(attrelid, attnum), 'DROP DEFAULT')), false, NULL
                  FROM replicate.ddl_fragments(e) JOIN pg_attribute ON (attrelid, attname) = (e.relation, column_name)
                 WHERE kind = 'column' AND replicate.missing_value(e.relation, column_name) IS NOT NULL
                UNION ALL
                SELECT 3, 'true', replicate.ddl_head(e) || text, true, 'undefined_object'
                  FROM replicate.ddl_fragments(e) WHERE kind = 'optional') s(rank, guard, statement, is_replayed, tolerated)
         WHERE s.statement IS NOT NULL ORDER BY rank;
    RETURN QUERY SELECT * FROM replicate.ddl_foreign_keys(e, server_version);
END
$$;

-- The object that a statement which creates nothing is about, or NULL if it is not published.
CREATE FUNCTION replicate.ddl_subject(e replicate.ddl_event, server_version int) RETURNS replicate.script_object
LANGUAGE plpgsql STABLE AS $$
DECLARE
    key bigint := coalesce(replicate.script_key('pg_class', e.relation), e.objects[1]);
    o replicate.script_object;
BEGIN
    IF e.tag !~ '^(ALTER|COMMENT|REFRESH)' OR e.objects IS NULL THEN
        RETURN NULL;
    END IF;
    IF replicate.whole_of(key) = key THEN
        key := replicate.script_creator(replicate.script_class(key), replicate.script_oid(key));
    END IF;
    IF replicate.is_table(key) AND replicate.script_oid(key) = ANY (e.joined) OR NOT replicate.concerns(e.publication, key)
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

-- What an altered object and its parts use now, which the subscriber may not have yet.
CREATE FUNCTION replicate.ddl_preparation(
    e replicate.ddl_event, o replicate.script_object, server_version int,
    OUT steps replicate.ddl_step[], OUT recorded bigint[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    own bigint[] := o.key || o.parts;
    needs bigint[] := ARRAY(
        SELECT need FROM (SELECT unnest(o.needs)
                          UNION SELECT unnest((replicate.script_describe(part, server_version)).needs) FROM unnest(o.parts) part
                          EXCEPT SELECT unnest(own)) n(need)
         WHERE NOT (replicate.is_table(need) AND replicate.has_as_is(e.publication, replicate.script_oid(need))));
BEGIN
    IF NOT replicate.concerns(e.publication, o.key) THEN
        needs := ARRAY[o.key];
        own := '{}';
    END IF;
    SELECT c.steps, c.recorded INTO steps, recorded
      FROM replicate.ddl_creation(e, CASE WHEN o.kind = 'table' THEN needs ELSE '{}' END,
                                  CASE WHEN o.kind = 'table' THEN '{}' ELSE needs END, own, false, server_version) c;
END
$$;

CREATE FUNCTION replicate.ddl_alteration(
    e replicate.ddl_event, o replicate.script_object, emptying_guard text, server_version int)
RETURNS SETOF replicate.ddl_step LANGUAGE plpgsql STABLE AS $$
DECLARE
    whole bigint := replicate.whole_of(o.key);
    step replicate.ddl_step := replicate.ddl_step(
        o.label, e.text, replicate.ddl_role(e, o), replicate.script_schema_of(o),
        replicate.anchors(e.publication, ARRAY[whole], e.joined), settings => e.settings,
        tolerated => CASE WHEN o.kind <> 'table' THEN replicate.absence_errors() END);
BEGIN
    o.guard := 'true';
    o.owner := replicate.script_owner_of(o);
    RETURN QUERY SELECT (replicate.ddl_step(s.object, s.statement, guard => s.guard)).*
                   FROM replicate.script_role_steps(ARRAY[o], server_version) s
                  WHERE step.role IS NOT NULL OR e.changes_owner OR replicate.ddl_has(e, 'owner');

    -- An ALTER TABLE may give the table away first, after which only the new owner can go on.
    IF (e.changes_owner OR replicate.ddl_has(e, 'owner')) AND o.kind <> 'index' THEN
        RETURN NEXT replicate.ddl_step(o.label, replicate.script_owner(o, server_version), tables => step.tables,
                                       tolerated => step.tolerated);
    END IF;
    IF e.tag LIKE 'REFRESH %' THEN
        RETURN NEXT replicate.ddl_step(o.label, CASE WHEN (SELECT relispopulated FROM pg_class WHERE oid = o.id)
            THEN replicate.script_refresh(o.identity, server_version)
            ELSE format('REFRESH MATERIALIZED VIEW %s WITH NO DATA', o.identity) END, tolerated => step.tolerated);
    ELSIF e.fragments <> '[]' THEN
        RETURN QUERY SELECT * FROM replicate.ddl_alter_table(e, step, emptying_guard, server_version);
    ELSIF e.changes_owner IS NOT TRUE THEN
        RETURN NEXT step;
    END IF;
END
$$;

-- Without the owner's rights a statement may have granted nothing, so it runs as its issuer there too.
CREATE FUNCTION replicate.ddl_privileges(e replicate.ddl_event, server_version int)
RETURNS SETOF replicate.ddl_step LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_step(o.label, format(
               CASE e.tag WHEN 'GRANT' THEN 'GRANT %1$s ON %2$s %3$s TO %4$s' || CASE WHEN e.grant_option THEN ' WITH GRANT OPTION' ELSE '' END
                          ELSE 'REVOKE ' || CASE WHEN e.grant_option THEN 'GRANT OPTION FOR ' ELSE '' END
                               || '%1$s ON %2$s %3$s FROM %4$s' || CASE WHEN e.cascades THEN ' CASCADE' ELSE '' END END,
               e.privileges, replicate.script_privilege_keyword(o.kind), o.identity,
               coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')),
           issuer, guard => format('%L IS NULL OR to_regrole(%1$L) IS NOT NULL', issuer),
           tolerated => replicate.absence_errors())
      FROM unnest(e.objects) object, replicate.script_describe(object, server_version) o, unnest(e.grantees) grantee,
           LATERAL (SELECT CASE WHEN NOT pg_has_role(e.issuer, o.owner, 'USAGE') THEN e.issuer::regrole::text END) i(issuer)
     WHERE e.tag IN ('GRANT', 'REVOKE') AND o.refusal IS NULL AND replicate.concerns(e.publication, o.key)
$$;
