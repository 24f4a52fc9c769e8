/*
 * Replicating DDL: creating objects, and what they need.
 */

/*
 * The objects to script.  The search ends at what subscribers have: published tables, and the keys in
 * "present".  Optional roots are left out if they rely on something that cannot be published.
 */
CREATE FUNCTION replicate.ddl_select(
    publication int, required bigint[], optional bigint[], present bigint[], server_version int,
    OUT objects replicate.script_object[], OUT refusal text, OUT reached bigint[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    explored replicate.script_object[] := replicate.script_refuse_copies(
        replicate.script_explore(required || optional, server_version, publication, present), publication);
    known jsonb := replicate.script_set(ARRAY(SELECT key FROM unnest(explored)));
    links jsonb := replicate.script_links(explored);
    chosen jsonb := replicate.script_set(replicate.script_reach(required, links));
    unfit jsonb;
    o replicate.script_object;
BEGIN
    SELECT format('cannot create %s on the subscriber. %s', x.label, x.refusal) INTO refusal
      FROM unnest(explored) x WHERE x.refusal IS NOT NULL AND chosen ? x.key::text LIMIT 1;
    unfit := replicate.script_affected(explored, ARRAY(
        SELECT x.key FROM unnest(explored) x
         WHERE x.refusal IS NOT NULL OR x.kind = 'table' AND NOT chosen ? x.key::text), '{}');
    reached := replicate.script_reach(
        required || ARRAY(SELECT k FROM unnest(optional) k WHERE NOT unfit ? k::text), links);
    chosen := replicate.script_set(reached);
    objects := '{}';
    FOREACH o IN ARRAY replicate.script_mark_policies(explored, '{}', publication) LOOP
        CONTINUE WHEN NOT chosen ? o.key::text OR o.refusal IS NOT NULL;
        o.needs := ARRAY(SELECT need FROM unnest(o.needs) need WHERE known ? need::text);
        o.parts := ARRAY(SELECT part FROM unnest(o.parts) part WHERE known ? part::text);
        objects := objects || o;
    END LOOP;
END
$$;

/*
 * What the statement itself has made is created whatever the subscriber has, so that a clash is
 * reported.  What can replace an object does so with its owner's rights.
 */
CREATE FUNCTION replicate.ddl_as_made(INOUT o replicate.script_object) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF o.kind NOT IN ('schema', 'extension') THEN
        o.guard := 'true';
    END IF;
    IF o.kind IN ('function', 'procedure', 'aggregate', 'view') THEN
        o.runs_as := replicate.script_lesser_role(o.owner);
    END IF;
END
$$;

-- The script builds a partitioned table's indexes apart, but its partitions are attached by now.
CREATE FUNCTION replicate.ddl_adapt(e replicate.ddl_event, statement text, made replicate.script_object[])
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    index pg_index;
BEGIN
    IF e.replaces THEN
        RETURN regexp_replace(statement, '^CREATE (TRIGGER|RULE|AGGREGATE) ', 'CREATE OR REPLACE \1 ');
    END IF;
    SELECT i.* INTO index FROM unnest(made) o JOIN pg_index i ON i.indexrelid = o.id
     WHERE e.tag = 'CREATE INDEX' AND o.kind = 'index' AND i.indisvalid AND statement = pg_get_indexdef(o.id);
    RETURN coalesce(replace(statement, ' ON ONLY ' || index.indrelid::regclass,
                            ' ON ' || index.indrelid::regclass), statement);
END
$$;

-- All but the keys in "fresh" are created only where they are missing.
CREATE FUNCTION replicate.ddl_creation(
    e replicate.ddl_event, required bigint[], optional bigint[], server_version int,
    present bigint[] DEFAULT '{}', fresh bigint[] DEFAULT '{}',
    OUT steps replicate.ddl_step[], OUT tables oid[], OUT recorded bigint[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    selection record;
    made replicate.script_object[];
    objects replicate.script_object[];
BEGIN
    IF required || optional = '{}' THEN
        RETURN;
    END IF;
    selection := replicate.ddl_select(e.publication, required, optional, present, server_version);
    tables := replicate.anchors(e.publication, selection.reached, e.joined);
    IF selection.refusal IS NOT NULL THEN
        steps := ARRAY[replicate.ddl_step(e.tag, replicate.script_block(format(
            'RAISE feature_not_supported USING MESSAGE = %L;', selection.refusal)), tables => tables)];
        RETURN;
    END IF;

    made := ARRAY(SELECT replicate.ddl_as_made(o) FROM unnest(selection.objects) o WHERE o.key = ANY (fresh));
    objects := made || ARRAY(SELECT o FROM unnest(selection.objects) o WHERE o.key <> ALL (fresh));
    recorded := ARRAY(SELECT o.key FROM unnest(objects) o WHERE o.parent IS NULL);
    steps := ARRAY(
        SELECT replicate.ddl_step(o.label, 'DROP POLICY IF EXISTS ' || o.identity, tables => tables)
          FROM unnest(made) o WHERE o.kind = 'policy' AND e.replaces);
    steps := steps || ARRAY(
        SELECT replicate.ddl_step(s.object, replicate.ddl_adapt(e, s.statement, made), s.role, s.schemas,
                                  tables, s.guard)
          FROM replicate.script_in_order(objects, '{}', server_version) s
         WHERE s.phase <> 'undo' ORDER BY s.ordinal);

    -- The script ties a sequence only to a table that it creates.
    steps := steps || ARRAY(
        SELECT replicate.ddl_step(
                   o.label, format('ALTER SEQUENCE %s OWNED BY %s.%I', o.identity, c.relation::regclass,
                                   c.column_name), tolerated => replicate.absence_errors())
          FROM unnest(made) o, replicate.script_sequence_column(o.id) c
         WHERE o.kind = 'sequence' AND e.tag = 'CREATE SEQUENCE');
END
$$;

-- Has the statement moved an object that subscribers do not have into a published schema?
CREATE FUNCTION replicate.ddl_moves_in(e replicate.ddl_event) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN e.moves IS TRUE AND NOT replicate.is_recorded(e.publication, e.objects[1])
       AND (SELECT NOT whole_database FROM replicate.publication_settings WHERE id = e.publication)
       AND NOT EXISTS (SELECT FROM replicate.publication_tables
                        WHERE publication_id = e.publication AND relid::oid <> ALL (e.joined)
                          AND relid = replicate.script_oid(e.objects[1])::regclass);
END
$$;

-- The views, routines and foreign keys that subscribers could not have without these tables.
CREATE FUNCTION replicate.ddl_dependents(publication int, tables bigint[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE used(key) AS (
            SELECT unnest(tables)
            UNION
            SELECT replicate.whole_of(replicate.script_key(classid, objid))
              FROM used JOIN pg_depend
                ON (refclassid, refobjid) = (replicate.script_class(key), replicate.script_oid(key))
             WHERE classid = ANY ('{pg_rewrite, pg_proc, pg_type}'::regclass[]))
        SELECT key FROM used
         WHERE NOT replicate.is_table(key) AND replicate.concerns(publication, key)
           AND key = replicate.script_creator(replicate.script_class(key), replicate.script_oid(key))
        UNION ALL
        SELECT replicate.script_key('pg_constraint', k.oid) FROM pg_constraint k
         WHERE replicate.script_key('pg_class', confrelid) = ANY (tables) AND conparentid = 0
           AND replicate.is_published_key(publication, k));
END
$$;

/*
 * Creates what the statement has brought into the publication: the tables that have joined it, by
 * whatever means, and the objects that it has created or moved there.
 */
CREATE FUNCTION replicate.ddl_arrivals(
    e replicate.ddl_event, server_version int,
    OUT steps replicate.ddl_step[], OUT tables oid[], OUT recorded bigint[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    creates boolean := e.tag LIKE 'CREATE %' OR e.tag = 'SELECT INTO';
    fresh bigint[] := ARRAY(
        SELECT key FROM (SELECT replicate.script_key('pg_class', unnest(e.joined))
                         UNION
                         SELECT replicate.script_creator(replicate.script_class(key), replicate.script_oid(key))
                           FROM unnest(e.objects) key
                          WHERE creates OR e.replaces OR replicate.ddl_moves_in(e)) m(key)
         WHERE replicate.concerns(e.publication, key));
    required bigint[];
    optional bigint[];
BEGIN
    IF fresh = '{}' THEN
        RETURN;
    END IF;
    required := ARRAY(SELECT key FROM unnest(fresh) key WHERE replicate.is_table(replicate.whole_of(key)));
    fresh := fresh || ARRAY(
        SELECT replicate.script_key('pg_constraint', k.oid)
          FROM unnest(required) key,
               LATERAL (SELECT * FROM pg_constraint WHERE conrelid = replicate.script_oid(key) OFFSET 0) k
         WHERE replicate.is_table(key) AND k.contype = 'f' AND k.conparentid = 0
           AND replicate.is_published_key(e.publication, k));
    optional := ARRAY(SELECT unnest(fresh) EXCEPT SELECT unnest(required));
    IF NOT creates THEN
        optional := optional || replicate.ddl_dependents(e.publication, required);
    END IF;
    SELECT * INTO steps, tables, recorded
      FROM replicate.ddl_creation(e, required, optional, server_version, fresh => fresh);
END
$$;
