/*
 * Replicating DDL: what a statement has dropped, by name or by cascade.
 */

CREATE TYPE replicate.ddl_dropped AS (
    classid oid, objid oid, objsubid int, original boolean, normal boolean, object_type text,
    schema_name text, object_identity text, address_names text[], owner oid, indexed oid, is_member boolean);

CREATE FUNCTION replicate.ddl_dropped(dropped jsonb) RETURNS SETOF replicate.ddl_dropped
LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM pg_catalog.jsonb_populate_recordset(NULL::replicate.ddl_dropped, dropped)
$$;

-- The relation that has lost the object, unless that is gone too.
CREATE FUNCTION replicate.dropped_from(d replicate.ddl_dropped) RETURNS oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT oid FROM pg_class WHERE oid = CASE
        WHEN d.object_type = 'index' THEN d.indexed
        WHEN d.object_type IN ('table column', 'table constraint', 'default value', 'trigger', 'rule',
                               'policy')
            THEN to_regclass(format('%I.%I', d.address_names[1], d.address_names[2])) END
$$;

CREATE FUNCTION replicate.ddl_part_drop(d replicate.ddl_dropped, relation regclass) RETURNS text
LANGUAGE sql STABLE RETURN format(CASE (d).object_type
        WHEN 'table column' THEN 'ALTER TABLE %s DROP COLUMN IF EXISTS %I'
        WHEN 'table constraint' THEN 'ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I'
        WHEN 'default value' THEN 'ALTER TABLE ONLY %s ALTER %I DROP DEFAULT'
        ELSE 'DROP %3$s IF EXISTS %4$s' END,
    relation, (d).address_names[3], upper((d).object_type), (d).object_identity);

/*
 * Returns 'published' for an object that is the publication's own, 'needed' for one that subscribers
 * have only because something else needed it, and else NULL.  An archive outlives its table.
 */
CREATE FUNCTION replicate.ddl_drop_scope(e replicate.ddl_event, d replicate.ddl_dropped) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    p replicate.publication_settings :=
        (SELECT p FROM replicate.publication_settings p WHERE id = e.publication);
    article replicate.published;
    s replicate.article_settings;
BEGIN
    IF d.object_type = 'table' THEN
        SELECT * INTO article FROM replicate.published WHERE (publication_id, relid) = (p.id, d.objid);
        SELECT * INTO s FROM replicate.article_settings WHERE (publication_id, relid) = (p.id, d.objid);
        IF replicate.is_reshaping(coalesce(article.options, s.options))
            OR 'ignore' IN ((article.options).on_delete, (s.options).on_delete) THEN
            RETURN NULL;
        ELSIF article.id IS NOT NULL THEN
            RETURN 'published';
        END IF;
    END IF;
    IF d.object_type = 'extension' AND d.object_identity = 'replicate'
        OR NOT replicate.is_user_schema(d.schema_name::name)
    THEN
        RETURN NULL;
    ELSIF d.object_type = 'schema' AND (p.whole_database OR d.objid = ANY (p.schemas)) THEN
        RETURN 'needed';
    ELSIF p.whole_database OR to_regnamespace(quote_ident(d.schema_name)) = ANY (p.schemas) OR EXISTS (
        SELECT FROM replicate.ddl_dropped(e.dropped) n
         WHERE n.object_type = 'schema' AND n.address_names[1] = d.schema_name AND n.objid = ANY (p.schemas))
    THEN
        RETURN 'published';
    END IF;
    RETURN (SELECT CASE WHEN is_listed THEN 'published' ELSE 'needed' END FROM replicate.publication_objects
             WHERE (objid, classid, publication_id) = (d.objid, d.classid, p.id));
END
$$;

/*
 * Objects of one kind go together, as they may depend on each other.  Needed ones stay if others still
 * use them, so they go in the order in which they went here, the reverse of the list's.
 */
CREATE FUNCTION replicate.ddl_whole_drops(e replicate.ddl_event) RETURNS SETOF replicate.ddl_step
LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_step(
               label,
               format('DROP %s IF EXISTS %s%s', replicate.script_keyword(object_type), identities,
                      CASE WHEN scope = 'published' AND e.cascades IS NOT FALSE THEN ' CASCADE' END),
               role, loans, guard => format('%L IS NULL OR to_regrole(%1$L) IS NOT NULL', role),
               tolerated => CASE scope WHEN 'needed' THEN 'dependent_objects_still_exist' END)
      FROM (SELECT object_type, scope, min(object_type || ' ' || object_identity) AS label,
                   string_agg(object_identity, ', ') AS identities, max(place) AS place,
                   CASE WHEN NOT e.by_superuser AND count(DISTINCT owner) = 1 AND object_type <> 'extension'
                        THEN replicate.script_lesser_role(min(owner)) END AS role,
                   array_agg(DISTINCT 'USAGE ON SCHEMA ' || quote_ident(schema_name)) AS loans
              FROM (SELECT d, row_number() OVER () FROM replicate.ddl_dropped(e.dropped) d) listed(item, place),
                   LATERAL (SELECT (item).*) d, replicate.ddl_drop_scope(e, item) scope
             WHERE objsubid = 0 AND scope IS NOT NULL AND is_member IS NOT TRUE
               AND (original AND e.tag LIKE 'DROP %' OR normal OR object_type = 'table')
               AND replicate.script_rank(object_type) IS NOT NULL
               AND object_type NOT IN ('index', 'default value', 'trigger', 'rule', 'policy')
             GROUP BY object_type, scope, CASE WHEN scope = 'needed' OR object_type = 'cast' THEN objid END) g
     ORDER BY scope DESC, CASE scope WHEN 'needed' THEN place END DESC, replicate.script_rank(object_type) DESC
$$;

-- An ALTER TABLE drops its own table's parts by its text, and a parent's drop those of its children.
CREATE FUNCTION replicate.ddl_part_drops(e replicate.ddl_event) RETURNS SETOF replicate.ddl_step
LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_step(
               object_type || ' ' || object_identity,
               concat(replicate.ddl_part_drop(d, relation),
                      CASE WHEN e.cascades IS NOT FALSE AND object_type <> 'default value' THEN ' CASCADE' END),
               tolerated => concat_ws(' OR ', replicate.absence_errors(), CASE WHEN NOT original THEN
                   'invalid_table_definition OR dependent_objects_still_exist OR undefined_column' END))
      FROM replicate.ddl_dropped(e.dropped) d, replicate.dropped_from(d) relation
     WHERE relation IS NOT NULL AND (original AND e.tag LIKE 'DROP %' OR normal)
       AND relation NOT IN (SELECT replicate.descendants(array_remove(ARRAY[e.relation], NULL)))
       AND replicate.concerns(e.publication, replicate.script_key('pg_class', relation))
$$;

-- Copies go with their tables, and a partition's rows leave the copy into which they were merged.
CREATE FUNCTION replicate.ddl_copy_drops(e replicate.ddl_event) RETURNS SETOF replicate.ddl_step
LANGUAGE sql STABLE AS $$
    WITH gone AS (
        SELECT p.* FROM replicate.ddl_dropped(e.dropped) d
          JOIN replicate.published p ON (p.publication_id, p.relid) = (e.publication, d.objid)
         WHERE d.object_type = 'table' AND p.copy_of IS NOT NULL
        UNION ALL
        SELECT * FROM jsonb_populate_recordset(NULL::replicate.published, e.departed))
    SELECT DISTINCT CASE WHEN c.oid IS NULL THEN replicate.ddl_step('table ' || target, format(
               'DROP TABLE IF EXISTS %s%s', target, CASE WHEN e.cascades THEN ' CASCADE' END))
           ELSE replicate.ddl_step('table ' || target, replicate.ddl_removal(gone),
                                   replicate.script_lesser_role(c.relowner), tables => ARRAY[gone.relid]) END
      FROM gone LEFT JOIN pg_class c ON c.oid = copy_of
     WHERE (options).on_delete IS DISTINCT FROM 'ignore'
$$;

-- The foreign keys that no longer hold on a subscriber after the tables' options have changed.
CREATE FUNCTION replicate.ddl_broken_keys(e replicate.ddl_event) RETURNS SETOF replicate.ddl_step
LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_step(
               format('constraint %I on %s', conname, conrelid::regclass),
               format('ALTER TABLE IF EXISTS %s DROP CONSTRAINT IF EXISTS %I', conrelid::regclass, conname))
      FROM pg_constraint k
     WHERE contype = 'f' AND conparentid = 0 AND (conrelid = ANY (e.tables) OR confrelid = ANY (e.tables))
       AND EXISTS (SELECT FROM replicate.publication_tables
                    WHERE publication_id = e.publication
                      AND relid::oid IN (SELECT replicate.descendants(ARRAY[conrelid])))
       AND replicate.options_break_key(e.publication, k)
$$;
