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
        SELECT x.key FROM unnest(explored) x WHERE x.refusal IS NOT NULL OR x.kind = 'table' AND NOT chosen ? x.key::text), '{}');
    reached := replicate.script_reach(required || ARRAY(SELECT k FROM unnest(optional) k WHERE NOT unfit ? k::text), links);
    chosen := replicate.script_set(reached);
    objects := '{}';
    FOREACH o IN ARRAY explored LOOP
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
    RETURN CASE WHEN index.indrelid IS NULL THEN statement
                ELSE replace(statement, ' ON ONLY ' || index.indrelid::regclass, ' ON ' || index.indrelid::regclass) END;
END
$$;

-- Unless is_made, the roots too are created only where they are missing.
CREATE FUNCTION replicate.ddl_creation(
    e replicate.ddl_event, required bigint[], optional bigint[], present bigint[], is_made boolean,
    server_version int, OUT steps replicate.ddl_step[], OUT tables oid[], OUT recorded bigint[])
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

    made := ARRAY(SELECT replicate.ddl_as_made(o) FROM unnest(selection.objects) o
                   WHERE is_made AND o.key = ANY (required || optional));
    objects := made || ARRAY(SELECT o FROM unnest(selection.objects) o
                              WHERE o.key NOT IN (SELECT m.key FROM unnest(made) m));
    recorded := ARRAY(SELECT o.key FROM unnest(objects) o WHERE o.parent IS NULL);
    steps := ARRAY(
        SELECT (s.object, s.guard, replicate.ddl_adapt(e, s.statement, made), s.role, s.schemas, tables,
                NULL, NULL)::replicate.ddl_step
          FROM replicate.script_in_order(objects, '{}', server_version) s WHERE s.phase <> 'undo' ORDER BY s.ordinal);

    -- The script ties a sequence only to a table that it creates.
    steps := steps || ARRAY(
        SELECT replicate.ddl_step(o.label, format('ALTER SEQUENCE %s OWNED BY %s.%I', o.identity, c.relation::regclass,
                                                  c.column_name), tolerated => replicate.absence_errors())
          FROM unnest(made) o, replicate.script_sequence_column(o.id) c
         WHERE o.kind = 'sequence' AND e.tag = 'CREATE SEQUENCE');
END
$$;

/*
 * What the statement has brought into the publication: the tables that have joined it, by whatever
 * means, and the objects that it has created.
 */
CREATE FUNCTION replicate.ddl_roots(e replicate.ddl_event, OUT required bigint[], OUT optional bigint[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    made bigint[] := ARRAY(
        SELECT key FROM (SELECT replicate.script_key('pg_class', unnest(e.joined))
                         UNION
                         SELECT replicate.script_creator(replicate.script_class(key), replicate.script_oid(key))
                           FROM unnest(e.objects) key WHERE e.tag LIKE 'CREATE %' OR e.tag = 'SELECT INTO') m(key)
         WHERE replicate.concerns(e.publication, key));
BEGIN
    required := ARRAY(SELECT key FROM unnest(made) key WHERE replicate.is_table(replicate.whole_of(key)));
    optional := ARRAY(
        SELECT unnest(made) EXCEPT SELECT unnest(required)
        UNION
        SELECT replicate.script_key('pg_constraint', k.oid)
          FROM unnest(required) key,
               LATERAL (SELECT * FROM pg_constraint WHERE conrelid = replicate.script_oid(key) OFFSET 0) k
         WHERE replicate.is_table(key) AND k.contype = 'f' AND k.conparentid = 0
           AND replicate.is_published_key(e.publication, k));
END
$$;
