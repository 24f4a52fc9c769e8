-- Which tables each publication holds, also after DDL.

CREATE TRIGGER announce AFTER INSERT OR UPDATE OR DELETE ON replicate.publication_tables
    FOR EACH ROW EXECUTE FUNCTION replicate.announce_article();
ALTER TABLE replicate.publication_tables ENABLE ALWAYS TRIGGER announce;

-- Takes all the locks or none, and never waits long, lest a user's DML die in a deadlock with us.
CREATE FUNCTION replicate.lock_tables(tables regclass[], mode text, patience interval DEFAULT '1 min') RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    deadline CONSTANT timestamptz := clock_timestamp() + patience;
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

-- Users' event triggers do not expect our search path and rights, so they are not fired.
CREATE FUNCTION replicate.set_full_identity(relid regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET session_replication_role = replica AS $$
BEGIN
    EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', relid);
END
$$;

-- WAL must identify each changed row, and give options and writers what they need.  NULL stands for all tables.
CREATE FUNCTION replicate.ensure_identity(tables oid[], patience interval DEFAULT '1 min') RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    has_options boolean := EXISTS (SELECT FROM replicate.article_settings);
    lacking regclass[];
    reasons text[];
BEGIN
    IF EXISTS (SELECT FROM replicate.writer_publications) THEN
        PERFORM replicate.follow_writers(tables);
    END IF;
    SELECT array_agg(relid), array_agg(reason) INTO lacking, reasons FROM (
        SELECT DISTINCT ON (c.oid) c.oid::regclass AS relid,
               CASE WHEN key IS NULL THEN 'has no usable key' WHEN w.node IS NOT NULL THEN 'has several writers'
                    ELSE 'has options that need its old rows' END AS reason
          FROM replicate.publication_tables t JOIN pg_class c ON c.oid = t.relid
          LEFT JOIN replicate.writer_publications w USING (publication_id)
          LEFT JOIN LATERAL (
              SELECT (indkey::int2[])[:indnkeyatts - 1] FROM pg_index
               WHERE indrelid = c.oid AND indisvalid AND indimmediate AND NOT indisexclusion
                 AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END) k(key) ON true
         WHERE (tables IS NULL OR t.relid = ANY (tables)) AND t.is_captured AND c.relreplident <> 'f'
           AND (key IS NULL OR w.node IS NOT NULL OR has_options AND (
                SELECT replicate.needs_old_rows(p, key) FROM replicate.published p WHERE p.id = t.id))
         ORDER BY c.oid) l;
    IF lacking IS NULL THEN
        RETURN;
    END IF;
    PERFORM replicate.lock_tables(lacking, 'ACCESS EXCLUSIVE', patience);
    FOR i IN 1 .. cardinality(lacking) LOOP
        PERFORM replicate.set_full_identity(lacking[i]);
        RAISE NOTICE 'table % %, so it now has REPLICA IDENTITY FULL', lacking[i], reasons[i];
    END LOOP;
END
$$;

/*
 * Makes articles of those tables that belong in a publication, and returns them.  NULL stands for all
 * tables.  streams says that a DDL record is to follow for the publications that take one.
 */
CREATE FUNCTION replicate.follow_tables(tables oid[], init text DEFAULT 'snapshot', streams boolean DEFAULT false)
RETURNS SETOF replicate.publication_tables
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan
SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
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
         WHERE tables IS NULL OR relid = ANY (tables)
    ), joined AS (
        INSERT INTO replicate.publication_tables AS t (relid, publication_id, init, is_captured, version)
        SELECT c.oid, p.id, CASE WHEN streams AND p.replicate_ddl THEN 'stream' ELSE init END,
               p.kind <> 'snapshot',
               CASE WHEN p.id IN (SELECT publication_id FROM replicate.article_settings)
                    THEN replicate.current_version(p.id, c.oid) ELSE 0 END
          FROM belonging JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = c.relnamespace
          JOIN replicate.publication_settings p ON p.id = publication
         -- On c.oid, this would be evaluated for every relation.
         WHERE replicate.is_user_schema(n.nspname) AND NOT replicate.is_extension_member(belonging.relid)
         ORDER BY c.oid
        RETURNING t.*
    ), unsettled AS (
        INSERT INTO replicate.unsettled_tables
        SELECT j.relid FROM joined j WHERE j.is_captured AND j.init <> 'stream')
    TABLE joined;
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
    DELETE FROM replicate.writer_rules WHERE relid <> 0 AND NOT EXISTS (SELECT FROM pg_class WHERE oid = relid);
    DELETE FROM replicate.table_drift d WHERE NOT EXISTS (
        SELECT FROM replicate.subscription_settings s JOIN replicate.offered_tables t USING (publication_id)
         WHERE (s.id, t.relid) = (d.subscription_id, d.relid));
    UPDATE replicate.publication_settings
       SET tables = ARRAY(SELECT t FROM unnest(tables) t JOIN pg_class c ON c.oid = t),
           schemas = ARRAY(SELECT s FROM unnest(schemas) s JOIN pg_namespace n ON n.oid = s)
     WHERE EXISTS (SELECT FROM unnest(tables) t WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = t))
        OR EXISTS (SELECT FROM unnest(schemas) s WHERE NOT EXISTS (SELECT FROM pg_namespace WHERE oid = s));
    SELECT replicate.refresh_layouts(publication_id, array_agg(relid::oid))
      FROM replicate.follow_tables(NULL) GROUP BY publication_id;

    -- DDL that holds a table may be waiting for the article that was just made of it.
    SELECT replicate.ensure_identity(NULL, patience => '1 s');
$$;

CREATE FUNCTION replicate.published_schemas(p replicate.publication_settings) RETURNS oid[] LANGUAGE sql STABLE
    RETURN ARRAY(SELECT oid FROM pg_catalog.pg_namespace
                  WHERE replicate.is_user_schema(nspname) AND ((p).whole_database OR oid = ANY ((p).schemas)));

CREATE FUNCTION replicate.script_articles(publication int, server_version int)
RETURNS TABLE (ordinal int, phase text, object text, guard text, statement text, role text, schemas text[])
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.* FROM replicate.publication_settings p, replicate.script_schema(
        ARRAY(SELECT relid FROM replicate.published WHERE publication_id = p.id AND copy_of IS NULL),
        replicate.published_schemas(p), server_version, p.id) s
     WHERE p.id = publication
$$;
