/*
 * Scripting the subscriber's schema: choosing the objects.
 */

/*
 * The keys of the given tables, and of those partitioned tables, above them or
 * in the schemas, that have no other leaves.
 */
CREATE FUNCTION replicate.script_whole_tables(tables oid[], schemas oid[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    published bigint[] := ARRAY(SELECT replicate.script_key('pg_class', unnest(tables)));
    parents jsonb;
    withheld bigint[];
BEGIN
    published := published || ARRAY(
        SELECT replicate.script_key('pg_class', p.partrelid)
        FROM pg_partitioned_table p
        WHERE (SELECT relnamespace FROM pg_class WHERE oid = p.partrelid) = ANY (schemas));

    SELECT jsonb_object_agg(p.key, ARRAY[p.parent]), array_agg(p.key) FILTER (WHERE p.is_leaf)
    INTO parents, withheld
    FROM (SELECT replicate.script_key('pg_class', i.inhrelid),
                 replicate.script_key('pg_class', i.inhparent),
                 (SELECT relkind <> 'p' FROM pg_class WHERE oid = i.inhrelid)
          FROM pg_inherits i
          WHERE (SELECT relkind = 'p' FROM pg_class WHERE oid = i.inhparent)
         ) p (key, parent, is_leaf);
    IF parents IS NULL THEN
        RETURN published;
    END IF;

    withheld := ARRAY(SELECT unnest(withheld) EXCEPT SELECT unnest(published));
    RETURN ARRAY(SELECT unnest(replicate.script_reach(published, parents))
                 EXCEPT
                 SELECT unnest(replicate.script_reach(withheld, parents)));
END
$$;

-- A set of tables with the foreign keys among them.  Partitions inherit their parents'.
CREATE FUNCTION replicate.script_with_foreign_keys(whole jsonb, server_version int, publication int)
RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT replicate.script_creator('pg_class', replicate.script_oid(t::bigint))
        FROM jsonb_object_keys(whole) t
        UNION ALL
        SELECT replicate.script_key('pg_constraint', k.oid)
        FROM pg_constraint k
        WHERE k.contype = 'f' AND k.conparentid = 0
          AND whole ? replicate.script_key('pg_class', k.conrelid)::text
          AND whole ? replicate.script_key('pg_class', k.confrelid)::text
          AND (server_version >= 180000 OR NOT to_jsonb(k) @> '{"conenforced": false}')
          AND (publication IS NULL OR NOT replicate.options_break_key(publication, k)));
END
$$;

-- The schemas and what they hold, apart from tables and their parts.
CREATE FUNCTION replicate.script_schema_contents(schemas oid[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT replicate.script_creator('pg_namespace', s) FROM unnest(schemas) s
        WHERE NOT replicate.script_is_builtin('pg_namespace', s)
        UNION
        SELECT replicate.script_creator(d.classid, d.objid)
        FROM pg_depend d
        WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = ANY (schemas)
          AND d.deptype = 'n' AND d.classid <> 'pg_statistic_ext'::regclass
          AND NOT replicate.script_is_builtin(d.classid, d.objid)
          AND (d.classid <> 'pg_class'::regclass
               OR (SELECT relkind IN ('v', 'm', 'S') FROM pg_class WHERE oid = d.objid)
                  AND NOT EXISTS (SELECT FROM replicate.script_sequence_column(d.objid) OFFSET 0)));
END
$$;

-- Describes the roots, and their needs and parts at any depth, except for what a subscriber has:
-- the keys in "present" and, given a publication, its tables.
CREATE FUNCTION replicate.script_explore(
    roots bigint[], server_version int, publication int DEFAULT NULL, present bigint[] DEFAULT '{}')
RETURNS replicate.script_object[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    objects replicate.script_object[] := '{}';
    seen bigint[] := present;
    frontier bigint[] := roots;
    key bigint;
    o replicate.script_object;
    linked bigint[];
    link bigint;
BEGIN
    LOOP
        frontier := ARRAY(SELECT unnest(frontier) EXCEPT SELECT unnest(seen));
        EXIT WHEN frontier = '{}';
        seen := seen || frontier;
        linked := '{}';
        FOREACH key IN ARRAY frontier LOOP
            IF publication IS NOT NULL THEN
                CONTINUE WHEN key <> ALL (roots) AND replicate.is_table(key)
                              AND replicate.has_as_is(publication, replicate.script_oid(key));
            END IF;
            o := replicate.script_describe(key, server_version);
            objects := array_append(objects, o);
            FOREACH link IN ARRAY o.needs || o.parts LOOP
                linked := array_append(linked, link);
            END LOOP;
        END LOOP;
        frontier := linked;
    END LOOP;
    RETURN objects;
END
$$;

-- Their definitions would give away what a column list withholds, under a name that is not theirs.
CREATE FUNCTION replicate.script_refuse_copies(objects replicate.script_object[], publication int)
RETURNS replicate.script_object[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    marked replicate.script_object[] := '{}';
    o replicate.script_object;
BEGIN
    IF NOT EXISTS (SELECT FROM replicate.article_settings WHERE publication_id = publication) THEN
        RETURN objects;
    END IF;
    FOREACH o IN ARRAY objects LOOP
        IF o.kind = 'table' AND replicate.is_reshaping((replicate.settings_of(publication, o.id)).options)
        THEN
            o.refusal := 'It is published with a target or a column list.';
        END IF;
        marked := array_append(marked, o);
    END LOOP;
    RETURN marked;
END
$$;

-- Fills in "unpublished".  "tables" count as published, beside those of the publication.
CREATE FUNCTION replicate.script_mark_policies(
    objects replicate.script_object[], tables oid[], publication int)
RETURNS replicate.script_object[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    marked replicate.script_object[] := '{}';
    o replicate.script_object;
BEGIN
    FOREACH o IN ARRAY objects LOOP
        IF o.kind = 'policy' THEN
            o.unpublished := ARRAY(
                SELECT DISTINCT id FROM unnest(o.needs) need, replicate.script_oid(need) id
                 WHERE need <> o.parent AND replicate.is_table(need) AND NOT EXISTS (
                     SELECT FROM replicate.descendants(ARRAY[id]) leaf
                      WHERE leaf = ANY (tables) OR EXISTS (
                          SELECT FROM replicate.publication_tables
                           WHERE relid = leaf::regclass AND publication_id = publication)));
        END IF;
        marked := array_append(marked, o);
    END LOOP;
    RETURN marked;
END
$$;

-- What a publication's copies need, and its articles that have no rows.
CREATE FUNCTION replicate.script_further_roots(publication int, OUT required bigint[],
                                               OUT optional bigint[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
    required := ARRAY(SELECT unnest(replicate.copy_needs(relid, layout)) FROM replicate.article_layouts
                       WHERE publication_id = publication);
    optional := ARRAY(SELECT replicate.script_key(classid, objid) FROM replicate.publication_objects
                       WHERE publication_id = publication AND is_listed);
END
$$;

-- The graph that leads from each object to its needs and parts.
CREATE FUNCTION replicate.script_links(objects replicate.script_object[]) RETURNS jsonb
LANGUAGE sql STABLE
RETURN (SELECT jsonb_object_agg(o.key, o.needs || o.parts) FROM unnest(objects) o);

/*
 * The culprits and all that relies on them, as a set.  A sound object is not
 * affected, and so does not affect others.
 */
CREATE FUNCTION replicate.script_affected(objects replicate.script_object[], culprits bigint[],
                                          sound jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF culprits = '{}' THEN
        RETURN '{}';
    END IF;
    RETURN replicate.script_set(replicate.script_reach(culprits, (
        SELECT jsonb_object_agg(e.link, e.users)
        FROM (SELECT link, array_agg(o.key) AS users
              FROM unnest(objects) o, unnest(o.needs || o.parts) link
              WHERE NOT sound ? o.key::text
              GROUP BY link) e)));
END
$$;

CREATE FUNCTION replicate.script_refuse(objects replicate.script_object[], required jsonb)
RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    refused replicate.script_object;
    needed_by text;
BEGIN
    SELECT * INTO refused FROM unnest(objects) o
    WHERE o.refusal IS NOT NULL AND required ? o.key::text LIMIT 1;
    IF FOUND THEN
        SELECT format('It is needed by %s.', o.label) INTO needed_by FROM unnest(objects) o
        WHERE refused.key = ANY (o.needs || o.parts) AND required ? o.key::text LIMIT 1;
        RAISE feature_not_supported USING
            MESSAGE = format('cannot create %s on the subscriber', refused.label),
            DETAIL = concat_ws(' ', refused.refusal, needed_by),
            HINT = 'Change the definition, or leave the tables concerned out of the publication.';
    END IF;
END
$$;

/*
 * Nothing records that it uses a cast, so one is taken if it concerns a chosen
 * object and brings in nothing but its function.
 */
CREATE FUNCTION replicate.script_relevant_casts(objects replicate.script_object[], chosen jsonb)
RETURNS bigint[]
LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT o.key FROM unnest(objects) o
    WHERE o.kind = 'cast'
      AND (SELECT bool_or(chosen ? need::text)
                  AND bool_and(chosen ? need::text
                               OR replicate.script_class(need) = 'pg_catalog.pg_proc'::regclass)
           FROM unnest(o.needs) need));

/*
 * The objects to script: all that the tables require, and whatever else in the
 * schemas relies on nothing refused or unpublished.
 */
CREATE FUNCTION replicate.script_select(tables oid[], schemas oid[], server_version int, publication int)
RETURNS replicate.script_object[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    published jsonb := replicate.script_set(replicate.script_whole_tables(tables, '{}'));
    whole jsonb := replicate.script_set(replicate.script_whole_tables(tables, schemas));
    further record := replicate.script_further_roots(publication);
    roots bigint[] := replicate.script_with_foreign_keys(published, server_version, publication)
        || further.required;
    optional bigint[] := replicate.script_with_foreign_keys(whole, server_version, publication)
        || further.optional || replicate.script_schema_contents(schemas);
    casts bigint[] := ARRAY(
        SELECT replicate.script_key('pg_cast', c.oid) FROM pg_cast c
        WHERE CASE WHEN NOT replicate.script_is_builtin('pg_cast', c.oid) THEN
            replicate.script_creator('pg_cast', c.oid) = replicate.script_key('pg_cast', c.oid)
        END);
    objects replicate.script_object[] := replicate.script_refuse_copies(
        replicate.script_explore(roots || optional || casts, server_version), publication);
    links jsonb := replicate.script_links(objects);
    chosen jsonb := replicate.script_set(replicate.script_reach(roots, links));
    unfit jsonb;
BEGIN
    PERFORM replicate.script_refuse(objects, chosen);

    unfit := replicate.script_affected(objects, ARRAY(
        SELECT o.key FROM unnest(objects) o
        WHERE o.refusal IS NOT NULL OR o.kind = 'table' AND NOT whole ? o.key::text), published);
    roots := roots || ARRAY(SELECT k FROM unnest(optional) k WHERE NOT unfit ? k::text);
    chosen := replicate.script_set(replicate.script_reach(roots, links));

    IF casts <> '{}' THEN
        casts := replicate.script_relevant_casts(objects, chosen);
        roots := roots || ARRAY(SELECT k FROM unnest(casts) k WHERE NOT unfit ? k::text);
        chosen := replicate.script_set(replicate.script_reach(roots, links));
    END IF;
    RETURN replicate.script_mark_policies(
        ARRAY(SELECT o FROM unnest(objects) o WHERE chosen ? o.key::text), tables, publication);
END
$$;
