/*
 * Replicating DDL: the event triggers, which keep the articles up to date and emit the records.
 */

CREATE FUNCTION replicate.describe_ddl() RETURNS text
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_describe_ddl';
CREATE FUNCTION replicate.describe_grant(pg_ddl_command) RETURNS text
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_describe_grant';
CREATE FUNCTION replicate.note_on_ddl(note text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_note_on_ddl';
CREATE FUNCTION replicate.enter_ddl_gate() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_enter_ddl_gate';
CREATE FUNCTION replicate.query_latest(query text, argument text) RETURNS text
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_query_latest';
CREATE FUNCTION replicate.inject_ddl(publication int, record text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_inject_ddl';
CREATE FUNCTION replicate.inject_rows(relid oid, publications oid[], is_reload boolean) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_inject_rows';

-- Subscribers have these for the sake of what is published, and follow their DDL.
CREATE FUNCTION replicate.record_objects(publication int, keys bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO replicate.publication_objects (objid, classid, publication_id)
    SELECT replicate.script_oid(key), replicate.script_class(key), publication
      FROM replicate.publication_settings p, unnest(keys) key
     WHERE p.id = publication AND NOT p.whole_database AND NOT EXISTS (
        SELECT FROM replicate.publication_tables
         WHERE replicate.script_class(key) = 'pg_class'::regclass
           AND relid = replicate.script_oid(key)::regclass AND publication_id = publication)
        ON CONFLICT DO NOTHING;
END
$$;

-- Returns the tables whose rows must follow the record.
CREATE FUNCTION replicate.emit_record(publication int, event jsonb)
RETURNS TABLE (relid oid, is_reload boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    plan jsonb := replicate.query_latest('SELECT replicate.ddl_record($1::jsonb)',
        ('{"joined": []}' || event || jsonb_build_object('publication', publication))::text);
BEGIN
    IF plan IS NULL THEN
        RETURN;
    END IF;
    PERFORM replicate.record_objects(
        publication, ARRAY(SELECT jsonb_array_elements_text(plan -> 'recorded')::bigint));
    PERFORM replicate.note_withdrawals(publication, event)
      WHERE event ->> 'tag' ~ '^REVOKE| POLICY$' OR event -> 'dropped' @> '[{"object_type": "policy"}]';
    IF (SELECT kind = 'snapshot' FROM replicate.publication_settings WHERE id = publication) THEN
        RETURN;
    END IF;
    PERFORM replicate.inject_ddl(publication, replicate.record_for_writers(publication, plan));
    RETURN QUERY SELECT jsonb_array_elements_text(plan -> 'reloaded')::oid, true
                 UNION ALL SELECT jsonb_array_elements_text(event -> 'joined')::oid, false;
END
$$;

-- Brings the articles up to date, and tells each publication's subscribers.
CREATE FUNCTION replicate.publish_ddl(event jsonb, tables oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    has_options boolean := EXISTS (SELECT FROM replicate.article_settings);
    departed replicate.published[];
    joined replicate.publication_tables[];
BEGIN
    IF has_options THEN
        PERFORM replicate.refresh_settings(tables);
        departed := ARRAY(SELECT d FROM replicate.release_from_parents(tables) d);
    END IF;
    IF tables <> '{}' THEN
        BEGIN
            joined := ARRAY(SELECT t FROM replicate.follow_tables(tables, streams => event ? 'text') t);
        EXCEPTION WHEN unique_violation THEN
            -- They have joined since this transaction's snapshot.
        END;
    END IF;
    IF has_options THEN
        PERFORM replicate.refresh_versions(tables, mends => true);
    END IF;

    PERFORM replicate.inject_rows(sent.relid, array_agg(p.id::oid), sent.is_reload)
       FROM unnest(replicate.query_latest(
                'SELECT array_agg(id) FROM replicate.publication_settings WHERE replicate_ddl AND $1::boolean',
                (event ? 'text')::text)::int[]) p(id),
            replicate.emit_record(p.id, event || jsonb_strip_nulls(jsonb_build_object(
                'joined', (SELECT jsonb_agg(relid::oid) FROM unnest(joined) WHERE publication_id = p.id),
                'departed', (SELECT jsonb_agg(d) FROM unnest(departed) d WHERE d.publication_id = p.id),
                'layouts', CASE WHEN has_options THEN (
                    SELECT jsonb_agg(l) FROM replicate.refresh_layouts(p.id, tables) l) END))) sent
      WHERE pg_relation_size(sent.relid) > 0 GROUP BY sent.relid, sent.is_reload;
END
$$;

-- Where DDL is left to the DBA, what changes values without changing rows is checked for afterwards.
CREATE FUNCTION replicate.follow_without_ddl(touched oid[], rewritten oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.refresh_layouts(id, touched) FROM replicate.publication_settings
      WHERE NOT replicate_ddl;
    WITH doubted AS (
        SELECT publication_id, t.relid::oid
          FROM replicate.publication_settings p JOIN replicate.publication_tables t ON t.publication_id = p.id
         WHERE NOT p.replicate_ddl AND p.kind <> 'snapshot' AND t.relid::oid = ANY (rewritten || ARRAY(
             SELECT attrelid FROM pg_attribute
              WHERE attrelid = ANY (touched) AND atthasmissing AND age(xmin) <= 0))
    ), told AS (
        INSERT INTO replicate.table_rewrites
        SELECT DISTINCT relid, now() FROM doubted WHERE replicate.is_distributed()
            ON CONFLICT (relid) DO UPDATE SET rewritten_at = excluded.rewritten_at)
    INSERT INTO replicate.requested_checks (subscription_id, relid, mends)
    SELECT s.id, relid, false FROM doubted JOIN replicate.subscription_settings s USING (publication_id);
END
$$;

CREATE FUNCTION replicate.forget_dropped(dropped jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[] := ARRAY(SELECT objid FROM replicate.ddl_dropped(dropped) WHERE object_type = 'table');
BEGIN
    DELETE FROM replicate.publication_tables WHERE relid = ANY (tables::regclass[]);
    DELETE FROM replicate.article_settings WHERE relid = ANY (tables);
    DELETE FROM replicate.article_layouts WHERE relid = ANY (tables);
    DELETE FROM replicate.publication_objects o USING replicate.ddl_dropped(dropped) d
     WHERE (o.objid, o.classid, 0) = (d.objid, d.classid, d.objsubid);
    DELETE FROM replicate.withdrawals WHERE key = ANY (ARRAY(
        SELECT replicate.script_key(classid, objid) FROM replicate.ddl_dropped(dropped) WHERE objsubid = 0));
END
$$;

-- The objects that the statement has created, altered or granted on, in order.
CREATE FUNCTION replicate.ddl_commands(OUT objects bigint[], OUT grantees jsonb)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(key ORDER BY c.ordinality), (array_agg(granted -> 'grantees'))[1]
      FROM pg_event_trigger_ddl_commands() WITH ORDINALITY c,
           LATERAL (SELECT replicate.describe_grant(command)::jsonb) g(granted),
           LATERAL (SELECT replicate.script_key(classid, objid) WHERE objid IS NOT NULL
                    UNION ALL
                    SELECT replicate.script_key(CASE
                               WHEN object_type IN ('TABLE', 'SEQUENCE') THEN 'pg_class'
                               WHEN object_type IN ('FUNCTION', 'PROCEDURE', 'ROUTINE') THEN 'pg_proc'
                               WHEN object_type IN ('TYPE', 'DOMAIN') THEN 'pg_type'
                               WHEN object_type = 'SCHEMA' THEN 'pg_namespace' END::regclass,
                           jsonb_array_elements_text(granted -> 'objects')::oid)) k(key)
     WHERE key IS NOT NULL AND NOT in_extension AND replicate.is_user_schema(schema_name::name) IS NOT FALSE
       AND command_tag NOT IN ('ALTER DEFAULT PRIVILEGES', 'REINDEX', 'SECURITY LABEL')
$$;

-- Those whose own definition, or that of an ancestor, the statement has changed.
CREATE FUNCTION replicate.touched_tables(event jsonb, objects bigint[]) RETURNS oid[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    roots oid[] := ARRAY(
        SELECT replicate.script_oid(whole) FROM unnest(objects) key, replicate.whole_of(key) whole
         WHERE event ->> 'tag' NOT IN ('GRANT', 'REVOKE', 'COMMENT')
           AND replicate.script_class(whole) = 'pg_class'::regclass
        UNION
        SELECT (f ->> 'partition')::oid FROM jsonb_array_elements(event -> 'fragments') f
        UNION
        SELECT CASE object_type WHEN 'table' THEN objid ELSE replicate.dropped_from(d) END
          FROM replicate.ddl_dropped(event -> 'dropped') d);
BEGIN
    -- The stored names and types of copies may have changed.
    IF event ->> 'tag' IN ('ALTER SCHEMA', 'ALTER TYPE', 'ALTER DOMAIN') THEN
        roots := roots || ARRAY(SELECT relid FROM replicate.article_layouts);
    END IF;
    RETURN ARRAY(SELECT replicate.descendants(array_remove(roots, NULL)));
END
$$;

-- Rows that were written with the old name of a schema or label must not commit after the new one.
CREATE FUNCTION replicate.await_writers_of(key bigint) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE types(type) AS (
        SELECT oid FROM pg_type
         WHERE key IN (replicate.script_key('pg_type', oid), replicate.script_key('pg_class', typrelid))
        UNION
        SELECT coalesce((SELECT reltype FROM pg_class WHERE oid = objid AND classid = tableoid), objid)
          FROM types JOIN pg_depend ON (refclassid, refobjid) = ('pg_type'::regclass, type)
         WHERE classid IN ('pg_type'::regclass, 'pg_class'::regclass))
    SELECT replicate.lock_tables(ARRAY(
        SELECT DISTINCT relid FROM replicate.publication_tables JOIN pg_class c ON c.oid = relid
         WHERE is_captured AND (reltype IN (TABLE types)
                                OR replicate.script_key('pg_namespace', relnamespace) = key)), 'SHARE')
$$;

CREATE FUNCTION replicate.follow_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    commands record := replicate.ddl_commands();
    event jsonb := coalesce(replicate.describe_ddl(), '{}');
    dropped jsonb := (
        SELECT jsonb_agg(coalesce(facts, '{}') || n ORDER BY place)
          FROM jsonb_array_elements(event -> 'notes') WITH ORDINALITY notes(n, place)
          LEFT JOIN jsonb_array_elements(event -> 'notes') facts
            ON facts ->> 'note' = 'dropping'
           AND (facts ->> 'classid', facts ->> 'objid') = (n ->> 'classid', n ->> 'objid')
         WHERE n ->> 'note' = 'dropped');
    rewritten oid[] := (
        SELECT array_agg((n ->> 'relid')::oid) FROM jsonb_array_elements(event -> 'notes') n
         WHERE n ->> 'note' = 'rewritten');
    leaves_ddl boolean;
    tables oid[];
BEGIN
    IF commands.objects IS NULL AND dropped IS NULL THEN
        RETURN;
    END IF;
    PERFORM replicate.enter_ddl_gate();
    leaves_ddl := replicate.query_latest(
        'SELECT bool_or(NOT replicate_ddl) FROM replicate.publication_settings', '');
    PERFORM replicate.announce_ddl(leaves_ddl IS TRUE);
    PERFORM replicate.follow_renamed_roles(false, commands.grantees);
    IF leaves_ddl IS NULL THEN
        RETURN;
    END IF;

    event := event - 'notes' || jsonb_strip_nulls(jsonb_build_object(
        'id', gen_random_uuid(), 'tag', TG_TAG, 'objects', commands.objects, 'grantees', commands.grantees,
        'dropped', dropped, 'rewritten', rewritten));
    tables := replicate.touched_tables(event, commands.objects);
    PERFORM replicate.fail('object_not_in_prerequisite_state',
                format('cannot make published table %s unlogged', t.relid),
                'Its changes would not be replicated.  Take it out of its publications first.')
       FROM replicate.publication_tables t JOIN pg_class c ON c.oid = t.relid
      WHERE t.relid = ANY (tables::regclass[]) AND c.relpersistence <> 'p';
    PERFORM replicate.warn_of_partitions(tables);
    IF event -> 'respells_rows' THEN
        PERFORM replicate.await_writers_of(commands.objects[1]);
    END IF;
    PERFORM replicate.publish_ddl(event || jsonb_build_object('tables', tables), tables);
    IF leaves_ddl THEN
        PERFORM replicate.follow_without_ddl(tables, rewritten);
    END IF;
    IF dropped IS NOT NULL THEN
        PERFORM replicate.forget_dropped(dropped);
    END IF;
    PERFORM replicate.ensure_identity(tables);
END
$$;

-- For a relation that is new to subscribers although no event trigger has said so: see capture/ddl.c.
CREATE FUNCTION replicate.follow_unannounced(relid oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    key bigint := replicate.script_key('pg_class', relid);
    tag text := 'CREATE ' || upper((pg_identify_object('pg_class'::regclass, relid, 0)).type);
    tables oid[] := ARRAY[replicate.script_oid(replicate.whole_of(key))];
BEGIN
    PERFORM replicate.enter_ddl_gate();
    PERFORM replicate.announce_ddl(true);
    PERFORM replicate.publish_ddl(jsonb_build_object(
        'id', gen_random_uuid(), 'tag', tag, 'text', format('-- %s %s', tag, relid::regclass),
        'objects', ARRAY[key], 'tables', tables), tables);
    PERFORM replicate.ensure_identity(tables);
END
$$;

CREATE FUNCTION replicate.follow_rewrite() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.note_on_ddl(
        json_build_object('note', 'rewritten', 'relid', pg_event_trigger_table_rewrite_oid())::text);
END
$$;

CREATE FUNCTION replicate.follow_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.note_on_ddl((to_jsonb(d) || '{"note": "dropped"}')::text)
       FROM pg_event_trigger_dropped_objects() d WHERE NOT is_temporary;
END
$$;

-- Triggers fire in the order of their names, and what others do must follow the statement's record.
CREATE EVENT TRIGGER "0_replicate_follow_ddl" ON ddl_command_end EXECUTE FUNCTION replicate.follow_ddl();
CREATE EVENT TRIGGER replicate_follow_rewrite ON table_rewrite EXECUTE FUNCTION replicate.follow_rewrite();
CREATE EVENT TRIGGER replicate_follow_drop ON sql_drop EXECUTE FUNCTION replicate.follow_drop();
ALTER EVENT TRIGGER "0_replicate_follow_ddl" ENABLE ALWAYS;
ALTER EVENT TRIGGER replicate_follow_rewrite ENABLE ALWAYS;
ALTER EVENT TRIGGER replicate_follow_drop ENABLE ALWAYS;
