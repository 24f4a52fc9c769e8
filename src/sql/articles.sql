-- Which tables each publication holds, also after DDL.

CREATE TRIGGER announce AFTER INSERT OR UPDATE OR DELETE ON replicate.publication_tables
    FOR EACH ROW EXECUTE FUNCTION replicate.announce_article();
ALTER TABLE replicate.publication_tables ENABLE ALWAYS TRIGGER announce;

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
                WHEN relkind NOT IN ('r', 'p') THEN 'Only tables can be listed.'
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

-- Takes all the locks or none, and never waits long, lest a user's DML die in a deadlock with us.
CREATE FUNCTION replicate.lock_exclusively(tables regclass[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    deadline CONSTANT timestamptz := clock_timestamp() + interval '1 min';
    relid regclass;
BEGIN
    LOOP
        BEGIN
            FOREACH relid IN ARRAY tables LOOP
                EXECUTE format('LOCK TABLE ONLY %s', relid);
            END LOOP;
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            IF clock_timestamp() > deadline THEN
                PERFORM replicate.fail('lock_not_available',
                    format('could not lock table %s to set its replica identity', relid),
                    'Try again when no long transaction uses the table, or give it a primary key.');
            END IF;
            PERFORM pg_sleep(0.1);
        END;
    END LOOP;
END
$$;

-- WAL must identify each changed row.  NULL stands for all published tables.
CREATE FUNCTION replicate.ensure_identity(tables oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    keyless regclass[] := ARRAY(
        SELECT DISTINCT c.oid FROM replicate.publication_tables t JOIN pg_class c ON c.oid = t.relid
         WHERE (tables IS NULL OR t.relid = ANY (tables)) AND c.relreplident <> 'f'
           AND NOT EXISTS (
               SELECT FROM pg_index
                WHERE indrelid = c.oid AND indisvalid AND indimmediate AND NOT indisexclusion
                  AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
         ORDER BY 1);
    relid regclass;
BEGIN
    PERFORM replicate.lock_exclusively(keyless);
    FOREACH relid IN ARRAY keyless LOOP
        EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', relid);
        RAISE NOTICE 'table % has no usable key, so it now has REPLICA IDENTITY FULL', relid;
    END LOOP;
END
$$;

-- Makes articles of those tables that belong in a publication.  NULL stands for all tables.
CREATE FUNCTION replicate.follow_tables(tables oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan
SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO replicate.publication_tables (relid, publication_id, target_schema, target_name)
    WITH RECURSIVE lineage(relid, ancestor) AS (
        SELECT oid, oid FROM pg_class
         WHERE relkind = 'r' AND relpersistence = 'p' AND (tables IS NULL OR oid = ANY (tables))
        UNION
        SELECT relid, inhparent FROM lineage JOIN pg_inherits ON inhrelid = ancestor
    ), belonging(relid, publication) AS (
        SELECT relid, p.id FROM lineage JOIN pg_class a ON a.oid = ancestor, replicate.publication_settings p
         WHERE p.whole_database OR a.relnamespace = ANY (p.schemas)
        UNION
        SELECT relid, p.id FROM replicate.publication_settings p, unnest(p.tables) listed, lineage
         WHERE ancestor = listed::oid
        EXCEPT
        SELECT relid::oid, publication_id FROM replicate.publication_tables
         WHERE tables IS NULL OR relid = ANY (tables))
    SELECT c.oid, publication, n.nspname, c.relname
      FROM belonging JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = c.relnamespace
     WHERE replicate.is_user_schema(n.nspname) AND NOT replicate.is_extension_member(c.oid)
     ORDER BY c.oid;
    PERFORM replicate.ensure_identity(tables);
END
$$;

CREATE FUNCTION replicate.follow_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[] := ARRAY(
        SELECT objid FROM pg_event_trigger_ddl_commands()
         WHERE object_type IN ('table', 'table column') AND NOT in_extension
           AND replicate.is_user_schema(schema_name::name));
BEGIN
    IF cardinality(tables) = 0 THEN
        RETURN;
    END IF;
    PERFORM replicate.announce_ddl();
    IF NOT EXISTS (SELECT FROM replicate.publication_settings) THEN
        RETURN;
    END IF;
    tables := ARRAY(SELECT replicate.descendants(tables));
    PERFORM replicate.fail('object_not_in_prerequisite_state',
                           format('cannot make published table %s unlogged', t.relid),
                           'Its changes would not be replicated. Take it out of its publications first.')
       FROM replicate.publication_tables t JOIN pg_class c ON c.oid = t.relid
      WHERE t.relid = ANY (tables) AND c.relpersistence <> 'p';
    PERFORM replicate.follow_tables(tables);
END
$$;

CREATE FUNCTION replicate.follow_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[];
    schemas oid[];
    may_have_lost_key boolean;
BEGIN
    SELECT array_agg(objid) FILTER (WHERE object_type = 'table'),
           array_agg(objid) FILTER (WHERE object_type = 'schema'),
           bool_or(object_type = 'index') AND NOT bool_and(object_type = 'table') FILTER (WHERE original)
      INTO tables, schemas, may_have_lost_key
      FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary;
    IF tables IS NOT NULL OR schemas IS NOT NULL THEN
        PERFORM replicate.forget_objects(coalesce(tables, '{}'), coalesce(schemas, '{}'));
    END IF;
    IF may_have_lost_key THEN
        PERFORM replicate.ensure_identity(NULL);
    END IF;
END
$$;

-- Their OIDs may come up again for other objects.
CREATE FUNCTION replicate.forget_objects(gone_tables oid[], gone_schemas oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM replicate.publication_tables WHERE relid = ANY (gone_tables);
    UPDATE replicate.publication_settings
       SET tables = ARRAY(SELECT t FROM unnest(tables) t WHERE t <> ALL (gone_tables)),
           schemas = ARRAY(SELECT s FROM unnest(schemas) s WHERE s <> ALL (gone_schemas))
     WHERE tables::oid[] && gone_tables OR schemas && gone_schemas;
$$;

CREATE EVENT TRIGGER replicate_follow_ddl ON ddl_command_end EXECUTE FUNCTION replicate.follow_ddl();
CREATE EVENT TRIGGER replicate_follow_drop ON sql_drop EXECUTE FUNCTION replicate.follow_drop();
ALTER EVENT TRIGGER replicate_follow_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER replicate_follow_drop ENABLE ALWAYS;

CREATE FUNCTION replicate.script_articles(publication int, server_version int)
RETURNS TABLE (ordinal int, phase text, object text, guard text, statement text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.* FROM replicate.publication_settings p, replicate.script_schema(
        ARRAY(SELECT relid::oid FROM replicate.publication_tables WHERE publication_id = p.id),
        ARRAY(SELECT oid FROM pg_namespace
               WHERE replicate.is_user_schema(nspname) AND (p.whole_database OR oid = ANY (p.schemas))),
        server_version) s
     WHERE p.id = publication
$$;
