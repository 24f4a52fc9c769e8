/*
 * Replicating DDL: writing the record of a statement, and reading it again.
 *
 * A record is a JSON object.  "steps" has an array of ddl_step for each subscriber version that was
 * known, "effects" says what the agent must note about tables, and "requirements" what later rows
 * rely on.
 */

CREATE TYPE replicate.ddl_effect AS (effect text, relid oid, article bigint, target text, tables oid[]);

-- lacks holds on a subscriber that cannot take the rows of the named tables.
CREATE TYPE replicate.ddl_requirement AS (what text, names text[], lacks text);

-- A table that becomes a copy follows neither policies nor privileges from now on, so it keeps none.
CREATE FUNCTION replicate.ddl_closing(e replicate.ddl_event, table_id oid, old jsonb)
RETURNS SETOF replicate.ddl_step LANGUAGE sql STABLE AS $$
    SELECT DISTINCT replicate.ddl_step(
               'table ' || c.oid::regclass,
               format('REVOKE ALL ON TABLE %s FROM %s CASCADE', c.oid::regclass, replicate.script_grantee(grantee)),
               tolerated => replicate.absence_errors())
      FROM pg_class c, LATERAL (SELECT relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) a,
           aclexplode(nullif(a.relacl, '{}'))
     WHERE c.oid = table_id AND grantee <> relowner
       AND e.tag = 'ARTICLE' AND old = replicate.copy_layout(table_id, NULL, NULL)
$$;

CREATE FUNCTION replicate.ddl_copies(e replicate.ddl_event, server_version int,
    OUT steps replicate.ddl_step[], OUT recorded bigint[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    copy record;
    creation record;
BEGIN
    FOR copy IN SELECT * FROM jsonb_to_recordset(e.layouts) l(relid oid, old jsonb, new jsonb) LOOP
        creation := replicate.ddl_creation(
            e, replicate.copy_needs(copy.relid, copy.new, copy.old), '{}', server_version);
        recorded := recorded || creation.recorded;
        steps := steps || creation.steps
            || ARRAY(SELECT s FROM replicate.ddl_closing(e, copy.relid, copy.old) s) || ARRAY(
            SELECT replicate.ddl_step(s.object, s.statement, s.role, s.schemas, replicate.anchors(
                       e.publication, ARRAY[replicate.script_key('pg_class', copy.relid)], e.joined), s.guard)
              FROM replicate.copy_steps(copy.relid, copy.old, copy.new, server_version) s
             WHERE s.phase <> 'undo');
    END LOOP;
END
$$;

-- join_needs are the anchors of the steps that create the tables which have joined.
CREATE FUNCTION replicate.ddl_steps(
    e replicate.ddl_event, reloaded replicate.published[], server_version int,
    OUT steps replicate.ddl_step[], OUT join_needs oid[], OUT recorded bigint[])
LANGUAGE plpgsql STABLE SET quote_all_identifiers = off AS $$
DECLARE
    subject replicate.script_object;
    needs bigint[];
    guard text;
    part record;
BEGIN
    PERFORM replicate.script_quote_for(server_version);
    subject := replicate.ddl_subject(e, server_version);
    guard := replicate.ddl_emptying_guard(e, reloaded);
    IF guard <> 'false' THEN
        steps := ARRAY(SELECT s FROM replicate.ddl_emptying(reloaded, guard) s);
    END IF;
    IF subject.key IS NOT NULL THEN
        needs := replicate.ddl_needs(subject, server_version);
        part := replicate.ddl_preparation(e, subject, needs, server_version);
        recorded := part.recorded;
        steps := steps || part.steps
            || ARRAY(SELECT s FROM replicate.ddl_alteration(e, subject, needs, guard, server_version) s);
    END IF;
    IF e.dropped IS NOT NULL OR e.departed IS NOT NULL THEN
        steps := steps || ARRAY(SELECT s FROM replicate.ddl_copy_drops(e) s)
                       || ARRAY(SELECT s FROM replicate.ddl_part_drops(e) s)
                       || ARRAY(SELECT s FROM replicate.ddl_whole_drops(e) s);
    END IF;
    IF e.renamed_role IS NOT NULL THEN
        steps := steps || ARRAY(SELECT s FROM replicate.ddl_role_rename(e) s);
    ELSIF e.grantees IS NOT NULL THEN
        steps := steps || ARRAY(SELECT s FROM replicate.ddl_privileges(e, server_version) s);
    END IF;
    IF e.layouts IS NOT NULL THEN
        part := replicate.ddl_copies(e, server_version);
        recorded := recorded || part.recorded;
        steps := steps || part.steps;
    END IF;

    IF e.tag = 'ARTICLE' THEN
        steps := steps || ARRAY(SELECT s FROM replicate.ddl_broken_keys(e) s)
                       || (replicate.ddl_creation(e, '{}', coalesce(e.listed, '{}'), server_version)).steps;
    END IF;

    part := replicate.ddl_arrivals(e, server_version);
    steps := steps || part.steps;
    recorded := recorded || part.recorded;
    join_needs := part.tables || replicate.anchors(e.publication, ARRAY(
        SELECT DISTINCT replicate.script_key('pg_class', copy_of) FROM replicate.published
         WHERE publication_id = e.publication AND relid = ANY (e.joined) AND copy_of IS NOT NULL), e.joined);
END
$$;

-- An effect on no table is one on all: a type or a schema may have another name now, or an owner
-- fewer rights.
CREATE FUNCTION replicate.ddl_effects(
    e replicate.ddl_event, reloaded replicate.published[], join_needs oid[])
RETURNS SETOF replicate.ddl_effect LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
        SELECT 'leaves', (d ->> 'relid')::oid, NULL::bigint, NULL::text, NULL::oid[]
          FROM jsonb_array_elements(e.departed) d;
    RETURN QUERY
        SELECT CASE WHEN relid = ANY (e.joined) THEN 'joins'
                    WHEN NOT EXISTS (SELECT FROM pg_class WHERE oid = relid) THEN 'leaves'
                    WHEN relid IN (SELECT r.relid FROM unnest(reloaded) r) THEN 'reloads' ELSE 'alters' END,
               relid, id, target, join_needs
          FROM replicate.published WHERE publication_id = e.publication AND relid = ANY (e.tables);
    IF e.tag IN ('ALTER TYPE', 'ALTER DOMAIN', 'ALTER SCHEMA', 'ALTER EXTENSION', 'ALTER OWNER',
                 'ALTER ROLE', 'REVOKE')
    THEN
        RETURN NEXT ('alters'::text, NULL::oid, NULL::bigint, NULL::text, NULL::oid[]);
    END IF;
END
$$;

CREATE FUNCTION replicate.ddl_requirements(e replicate.ddl_event) RETURNS SETOF replicate.ddl_requirement
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
        SELECT format('the %s of table %s',
                      CASE WHEN relid = ANY (e.joined) THEN 'creation' ELSE 'new definition' END, target),
               ARRAY[replicate.qualified_name(relid)],
               format('EXISTS (SELECT FROM unnest(%L::name[], %L::text[]) c(name, type) WHERE NOT EXISTS ('
                      'SELECT FROM pg_attribute WHERE attrelid = to_regclass(%L) AND attname = name'
                      ' AND (type IS NULL OR type = format_type(atttypid, atttypmod))))', names, types, target)
          FROM replicate.published p, LATERAL (
              SELECT array_agg(attname), array_agg(CASE WHEN attname IN (
                         SELECT column_name FROM replicate.ddl_fragments(e)
                          WHERE kind IN ('type', 'computed type')) THEN format_type(atttypid, atttypmod) END)
                FROM pg_attribute
               WHERE attrelid = relid AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'
                 AND (attnum = ANY ((options).columns)) IS NOT FALSE) c(names, types)
         WHERE publication_id = e.publication AND relid = ANY (e.tables) AND names IS NOT NULL
           AND (relid = ANY (e.joined) OR e.tag = 'ALTER TABLE' AND (
                e.fragments IS NULL OR replicate.ddl_has(e, 'column', 'type', 'computed type')));
    RETURN QUERY
        SELECT format('the values of type %s', t.oid::regtype),
               ARRAY(SELECT replicate.qualified_name(objid) FROM pg_depend
                      WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_type'::regclass
                        AND refobjid IN (t.oid, t.typarray)),
               format('NOT %L <@ ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = to_regtype(%L))',
                      ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid), t.oid::regtype)
          FROM pg_type t
         WHERE e.tag = 'ALTER TYPE' AND t.oid = replicate.script_oid(e.objects[1]) AND t.typtype = 'e'
           AND replicate.script_class(e.objects[1]) = 'pg_type'::regclass;
    RETURN QUERY
        SELECT format('schema %s', schema),
               ARRAY(SELECT replicate.qualified_name(oid) FROM pg_class
                      WHERE relnamespace = schema AND relkind = 'r'),
               format('to_regnamespace(%L) IS NULL', schema)
          FROM CAST(replicate.script_oid(e.objects[1]) AS regnamespace) schema WHERE e.tag = 'ALTER SCHEMA';
END
$$;

-- The major versions to write steps for.  A later subscription may start from a backup, and need them too.
CREATE FUNCTION replicate.subscriber_versions(publication int) RETURNS int[] LANGUAGE sql STABLE
    RETURN coalesce((SELECT array_agg(DISTINCT server_version)
                       FROM (SELECT server_version FROM replicate.subscription_settings
                               JOIN replicate.subscription_state USING (id) WHERE publication_id = publication
                             UNION ALL
                             SELECT unnest(distributed_versions) FROM replicate.capture_settings) v
                      WHERE server_version IS NOT NULL),
                    ARRAY[current_setting('server_version_num')::int / 10000 * 10000]);

/*
 * Returns the "record", unless the publication is not concerned, the tables to send as "reloaded",
 * and the objects to be "recorded" as the subscribers'.  The settings are those of script_schema().
 */
CREATE FUNCTION replicate.ddl_record(event jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on SET quote_all_identifiers = off
SET DateStyle = ISO SET IntervalStyle = postgres SET TimeZone = UTC SET extra_float_digits = 3
SET bytea_output = hex SET lc_monetary = 'C' SET jit = off SET enable_seqscan = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    e replicate.ddl_event := jsonb_populate_record(NULL::replicate.ddl_event, event);
    reloaded replicate.published[];
    steps jsonb := '{}';
    has_steps boolean := false;
    version int;
    plan record;
    effects replicate.ddl_effect[];
BEGIN
    e.fragments := replicate.ddl_mark_computed(e);
    reloaded := ARRAY(SELECT r FROM replicate.ddl_reloaded(e) r);
    FOREACH version IN ARRAY replicate.subscriber_versions(e.publication) LOOP
        plan := replicate.ddl_steps(e, reloaded, version);
        steps := steps || jsonb_build_object(version, jsonb_strip_nulls(to_jsonb(coalesce(plan.steps, '{}'))));
        has_steps := has_steps OR cardinality(plan.steps) > 0;
    END LOOP;
    effects := ARRAY(SELECT x FROM replicate.ddl_effects(e, reloaded, plan.join_needs) x);
    IF has_steps IS NOT TRUE AND NOT EXISTS (SELECT FROM unnest(effects) WHERE effect <> 'alters') THEN
        RETURN NULL;
    END IF;
    RETURN jsonb_build_object(
        'record', jsonb_build_object(
            'id', event -> 'id', 'text', e.text, 'steps', steps, 'effects', effects,
            'requirements', ARRAY(SELECT r FROM replicate.ddl_requirements(e) r)),
        'reloaded', ARRAY(SELECT relid FROM unnest(reloaded)), 'recorded', coalesce(plan.recorded, '{}'));
END
$$;

-- The block names all that it calls with its schema, since it runs under the statement's search path.
CREATE FUNCTION replicate.under_settings(statement text, settings jsonb) RETURNS text LANGUAGE sql STABLE
    RETURN 'DO ' || quote_literal(
        (SELECT format(
                    'DECLARE saved pg_catalog.text[] := ARRAY[%s]; BEGIN PERFORM %s; EXECUTE %L; PERFORM %s; END',
                    string_agg(format('pg_catalog.current_setting(%L)', key), ', ' ORDER BY ordinality),
                    string_agg(format('pg_catalog.set_config(%L, %L, true)', key, value), ', '), statement,
                    string_agg(format('pg_catalog.set_config(%L, saved[%s], true)', key, ordinality), ', '))
           FROM jsonb_each_text(settings) WITH ORDINALITY));

-- For apply/migration.c: the steps for the nearest version that is not newer, if there is one.
CREATE FUNCTION replicate.record_steps(record jsonb, server_version int)
RETURNS TABLE (ordinal bigint, id uuid, object text, guard text, guard_number bigint, statement text,
               role text, schemas text[], tables oid[])
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.ordinality, md5(concat(record ->> 'id', s.statement, s.guard))::uuid,
           coalesce(s.object, s.statement), coalesce(s.guard, 'true'),
           dense_rank() OVER (ORDER BY coalesce(s.guard, 'true') COLLATE "C") - 1,
           coalesce(replicate.script_block(
               format('EXECUTE %L;', replayed) || ' EXCEPTION WHEN ' || s.tolerated || ' THEN NULL;'), replayed),
           s.role, s.schemas, s.tables
      FROM jsonb_populate_recordset(NULL::replicate.ddl_step, (
               SELECT value FROM jsonb_each(record -> 'steps')
                ORDER BY key::int > server_version, abs(key::int - server_version) LIMIT 1)) WITH ORDINALITY s,
           LATERAL (SELECT CASE WHEN s.settings IS NULL THEN s.statement
                                ELSE replicate.under_settings(s.statement, s.settings) END) r(replayed)
$$;

-- The statement as browse_commands() shows it.  Its last line may end in a comment.
CREATE FUNCTION replicate.record_text(record jsonb) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN (SELECT text || CASE WHEN text ~ E'--[^\n]*$' THEN E'\n;' ELSE ';' END
              FROM btrim(record ->> 'text', E' \t\r\n;') text);

CREATE FUNCTION replicate.record_effects(record jsonb) RETURNS SETOF replicate.ddl_effect
LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM pg_catalog.jsonb_populate_recordset(NULL::replicate.ddl_effect, record -> 'effects')
$$;
