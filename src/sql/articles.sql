-- Which tables each publication holds, also after DDL.

CREATE TRIGGER announce AFTER INSERT OR UPDATE OR DELETE ON replicate.publication_tables
    FOR EACH ROW EXECUTE FUNCTION replicate.announce_article();
ALTER TABLE replicate.publication_tables ENABLE ALWAYS TRIGGER announce;

-- Takes all the locks or none, and never waits long, lest a user's DML die in a deadlock with us.
CREATE FUNCTION replicate.lock_tables(tables regclass[], mode text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    deadline CONSTANT timestamptz := clock_timestamp() + interval '1 min';
    relid regclass;
BEGIN
    LOOP
        BEGIN
            FOREACH relid IN ARRAY tables LOOP
                EXECUTE format('LOCK TABLE ONLY %s IN %s MODE', relid, mode);
            END LOOP;
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            IF clock_timestamp() > deadline THEN
                PERFORM replicate.fail('lock_not_available',
                    format('could not lock table %s in %s mode', relid, mode),
                    'Try again when no long transaction uses the table.');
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
    PERFORM replicate.lock_tables(keyless, 'ACCESS EXCLUSIVE');
    FOREACH relid IN ARRAY keyless LOOP
        EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', relid);
        RAISE NOTICE 'table % has no usable key, so it now has REPLICA IDENTITY FULL', relid;
    END LOOP;
END
$$;

-- Makes articles of those tables that belong in a publication.  NULL stands for all tables.
CREATE FUNCTION replicate.follow_tables(tables oid[], init text DEFAULT 'snapshot') RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan
SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO replicate.publication_tables (relid, publication_id, init)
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
    SELECT c.oid, publication, init
      FROM belonging JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = c.relnamespace
     WHERE replicate.is_user_schema(n.nspname) AND NOT replicate.is_extension_member(c.oid)
     ORDER BY c.oid;
END
$$;

-- Partitions whose rows are not in WAL, although their parents are published.
CREATE FUNCTION replicate.unpublishable_partitions(tables oid[]) RETURNS SETOF regclass
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT c.oid FROM pg_class c
     WHERE (tables IS NULL OR c.oid = ANY (tables)) AND c.relispartition
       AND (c.relkind = 'f' OR c.relkind = 'r' AND c.relpersistence = 'u')
       AND EXISTS (SELECT FROM pg_partition_ancestors(c.oid) ancestor JOIN pg_class a ON a.oid = ancestor,
                               replicate.publication_settings p
                    WHERE p.whole_database OR a.relnamespace = ANY (p.schemas) OR ancestor = ANY (p.tables))
$$;

CREATE FUNCTION replicate.warn_of_partitions(tables oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relid regclass;
BEGIN
    FOR relid IN SELECT replicate.unpublishable_partitions(tables) LOOP
        RAISE WARNING 'partition % is unlogged or foreign, so its rows are not replicated', relid;
    END LOOP;
END
$$;

-- For the manager: what DDL could not see, because it ran beside the publication's creation or under
-- an old snapshot.  The OIDs of dropped objects may come up again, so they must not stay.
CREATE FUNCTION replicate.review_tables() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM replicate.publication_tables WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = relid);
    DELETE FROM replicate.table_drift d WHERE NOT EXISTS (
        SELECT FROM replicate.agent_articles a WHERE (a.subscription, a.relid) = (d.subscription_id, d.relid));
    UPDATE replicate.publication_settings
       SET tables = ARRAY(SELECT t FROM unnest(tables) t JOIN pg_class c ON c.oid = t),
           schemas = ARRAY(SELECT s FROM unnest(schemas) s JOIN pg_namespace n ON n.oid = s)
     WHERE EXISTS (SELECT FROM unnest(tables) t WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = t))
        OR EXISTS (SELECT FROM unnest(schemas) s WHERE NOT EXISTS (SELECT FROM pg_namespace WHERE oid = s));
    SELECT replicate.follow_tables(NULL);
    SELECT replicate.ensure_identity(NULL);
$$;

-- DDL is not replicated, so what changes values without changing rows is checked for afterwards.
CREATE FUNCTION replicate.request_checks(tables oid[]) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO replicate.requested_checks (subscription_id, relid, mends)
    SELECT subscription, relid, false FROM replicate.agent_articles WHERE relid = ANY (tables);
END;

CREATE FUNCTION replicate.follow_rewrite() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.request_checks(ARRAY[pg_event_trigger_table_rewrite_oid()]);
END
$$;

CREATE FUNCTION replicate.follow_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[];
    has_changed boolean;
BEGIN
    SELECT array_agg(objid) FILTER (WHERE object_type <> 'schema'), count(*) > 0 INTO tables, has_changed
      FROM pg_event_trigger_ddl_commands()
     WHERE object_type = 'schema' OR object_type IN ('table', 'table column', 'foreign table')
           AND NOT in_extension AND replicate.is_user_schema(schema_name::name);
    IF has_changed THEN
        PERFORM replicate.announce_ddl();
    END IF;
    IF tables IS NULL OR NOT EXISTS (SELECT FROM replicate.publication_settings) THEN
        RETURN;
    END IF;
    tables := ARRAY(SELECT replicate.descendants(tables));
    PERFORM replicate.fail('object_not_in_prerequisite_state',
                           format('cannot make published table %s unlogged', t.relid),
                           'Its changes would not be replicated. Take it out of its publications first.')
       FROM replicate.publication_tables t JOIN pg_class c ON c.oid = t.relid
      WHERE t.relid = ANY (tables) AND c.relpersistence <> 'p';
    PERFORM replicate.request_checks(ARRAY(
        SELECT attrelid FROM pg_attribute WHERE attrelid = ANY (tables) AND atthasmissing AND age(xmin) <= 0));
    PERFORM replicate.warn_of_partitions(tables);
    BEGIN
        PERFORM replicate.follow_tables(tables);
    EXCEPTION WHEN unique_violation THEN
        -- They have joined since this transaction's snapshot.
    END;
    PERFORM replicate.ensure_identity(tables);
END
$$;

CREATE FUNCTION replicate.follow_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[];
    may_have_lost_key boolean;
BEGIN
    SELECT array_agg(objid) FILTER (WHERE object_type IN ('table', 'schema')),
           bool_or(object_type = 'index') AND NOT bool_and(object_type = 'table') FILTER (WHERE original)
      INTO tables, may_have_lost_key
      FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary;
    IF tables IS NOT NULL THEN
        DELETE FROM replicate.publication_tables WHERE relid = ANY (tables);
        PERFORM replicate.announce_ddl();
    END IF;
    IF may_have_lost_key THEN
        PERFORM replicate.ensure_identity(NULL);
    END IF;
END
$$;

CREATE EVENT TRIGGER replicate_follow_rewrite ON table_rewrite EXECUTE FUNCTION replicate.follow_rewrite();
CREATE EVENT TRIGGER replicate_follow_ddl ON ddl_command_end EXECUTE FUNCTION replicate.follow_ddl();
CREATE EVENT TRIGGER replicate_follow_drop ON sql_drop EXECUTE FUNCTION replicate.follow_drop();
ALTER EVENT TRIGGER replicate_follow_rewrite ENABLE ALWAYS;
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
