/*
 * Scripting the subscriber's schema: the steps and their order.
 */

CREATE TYPE replicate.script_step AS (
    phase text, object text, guard text, statement text,
    role text,                  -- quoted; NULL for the connected one
    schemas text[]);            -- what that role is lent: see script_loans()

CREATE FUNCTION replicate.script_steps(phase text, object text, guard text, statements text[])
RETURNS SETOF replicate.script_step
LANGUAGE sql IMMUTABLE AS $$
    SELECT phase, object, guard, s, NULL, NULL::text[]
    FROM pg_catalog.unnest(statements) s WHERE s IS NOT NULL
$$;

-- Creates an object.  "placeholder" says that a view and its query are apart in the script.
CREATE FUNCTION replicate.script_create(o replicate.script_object, placeholder boolean,
                                        server_version int) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    CASE o.kind
        WHEN 'table' THEN
            RETURN replicate.script_table(o.id, server_version);
        WHEN 'key', 'check', 'domain check', 'unvalidated check', 'foreign key' THEN
            RETURN replicate.script_constraint(o.id, server_version);
        WHEN 'index' THEN
            RETURN pg_get_indexdef(o.id) || replicate.script_index_settings(o.id);
        WHEN 'default value' THEN
            RETURN ARRAY[replicate.script_column_default(o.id)];
        WHEN 'sequence', 'identity sequence' THEN
            RETURN replicate.script_sequence(o.id, o.kind);
        WHEN 'schema' THEN
            RETURN ARRAY['CREATE SCHEMA ' || o.identity];
        WHEN 'extension' THEN
            RETURN ARRAY(SELECT format('CREATE EXTENSION IF NOT EXISTS %I SCHEMA %s', extname,
                                       extnamespace::regnamespace)
                         FROM pg_extension WHERE oid = o.id);
        WHEN 'function', 'procedure' THEN
            RETURN ARRAY[pg_get_functiondef(o.id)];
        WHEN 'view' THEN
            RETURN CASE WHEN placeholder THEN replicate.script_placeholder_view(o.id)
                        ELSE replicate.script_view(o.id, server_version) END
                || replicate.script_column_comments(o.id);
        WHEN 'view query' THEN
            RETURN ARRAY[CASE WHEN placeholder THEN
                replicate.script_view(replicate.script_oid(o.parent), server_version) END];
        WHEN 'materialized view' THEN
            RETURN replicate.script_view(o.id, server_version)
                || replicate.script_column_settings(o.id)
                || replicate.script_column_comments(o.id);
        WHEN 'type' THEN RETURN replicate.script_type(o.id);
        WHEN 'trigger' THEN RETURN replicate.script_trigger(o.id);
        WHEN 'rule' THEN RETURN replicate.script_rule(o.id);
        WHEN 'statistics object' THEN RETURN replicate.script_statistics(o.id, o.identity);
        WHEN 'aggregate' THEN RETURN ARRAY[replicate.script_aggregate(o.id)];
        WHEN 'operator' THEN RETURN ARRAY[replicate.script_operator(o.id)];
        WHEN 'cast' THEN RETURN ARRAY[replicate.script_cast(o.id, o.identity)];
        WHEN 'collation' THEN RETURN ARRAY[replicate.script_collation(o.id, o.identity)];
        WHEN 'text search dictionary' THEN
            RETURN ARRAY[replicate.script_search_dictionary(o.id, o.identity)];
        WHEN 'text search configuration' THEN
            RETURN replicate.script_search_configuration(o.id, o.identity);
    END CASE;
END
$$;

-- Creates an object with its comment, its owner and, unless it is a relation, its privileges.
CREATE FUNCTION replicate.script_statements(o replicate.script_object, placeholder boolean,
                                            server_version int, OUT creating text[], OUT following text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    comment text := replicate.script_comment(o.key, o.kind, o.identity);
BEGIN
    IF o.kind = 'policy' THEN
        creating := replicate.script_policy(o.id, o.unpublished, comment);
        RETURN;
    END IF;

    -- An extension brings its own comment.
    creating := replicate.script_create(o, placeholder, server_version);
    following := ARRAY[CASE WHEN o.kind NOT IN ('extension', 'view query') THEN comment END,
                       replicate.script_owner(o, server_version)];
    IF o.acl IS NOT NULL AND replicate.script_class(o.key) <> 'pg_class'::regclass THEN
        following := following || replicate.script_privileges(o, server_version);
    END IF;

    -- Steps commit apart, and nobody may call this while the connected role owns it.
    IF o.kind IN ('function', 'procedure') THEN
        IF (SELECT prosecdef FROM pg_proc WHERE oid = o.id) THEN
            creating := ARRAY[replicate.script_block(replicate.script_execute(creating || following))];
            following := NULL;
        END IF;
    END IF;
END
$$;

/*
 * The steps that create the objects, in the order of their kinds.  What an
 * object needs moves up before it, into an earlier phase if necessary.
 */
CREATE FUNCTION replicate.script_creation_steps(objects replicate.script_object[],
                                                server_version int)
RETURNS SETOF replicate.script_step
LANGUAGE plpgsql STABLE AS $$
DECLARE
    views jsonb := replicate.script_set(ARRAY(
        SELECT x.key FROM unnest(objects) x WHERE x.kind IN ('view', 'materialized view')));
    keys bigint[];
    phases text[];
    needs jsonb;
    place record;
    o replicate.script_object;
    previous bigint;
    phase text;
    statements record;
    statement text;
BEGIN
    SELECT array_agg(r.x), array_agg((r.x).key), jsonb_object_agg((r.x).key, (r.x).needs),
           array_agg(CASE WHEN r.rank < replicate.script_rank('key') THEN 'define'
                          WHEN r.rank < replicate.script_rank('foreign key') THEN 'index'
                          ELSE 'finish' END)
    INTO objects, keys, needs, phases
    FROM (SELECT x, CASE WHEN views ? x.parent::text AND x.kind <> 'view query'
                         THEN replicate.script_rank('trigger')
                         ELSE replicate.script_rank(x.kind) END AS rank
          FROM unnest(objects) x ORDER BY rank, x.id) r;

    FOR place IN
        SELECT s.*, lead(s.item) OVER () AS next FROM replicate.script_sort(keys, needs) s
    LOOP
        o := objects[place.item];
        phase := phases[place.root];
        IF place.cyclic THEN
            RAISE feature_not_supported USING
                MESSAGE = format('cannot create %s on the subscriber', o.label),
                DETAIL = 'It depends on itself through other objects.',
                HINT = 'Break the cycle, or leave the objects out of the publication.';
        END IF;
        statements := replicate.script_statements(o, CASE o.kind
            WHEN 'view' THEN (objects[place.next]).kind <> 'view query'
                             OR (objects[place.next]).parent <> o.key
            WHEN 'view query' THEN previous <> o.parent END, server_version);
        FOREACH statement IN ARRAY array_remove(statements.creating, NULL) LOOP
            RETURN NEXT (phase, o.label, o.guard, statement, o.runs_as,
                         CASE WHEN o.runs_as IS NOT NULL THEN replicate.script_loans(o, o.needs) END);
        END LOOP;
        FOREACH statement IN ARRAY coalesce(array_remove(statements.following, NULL), '{}') LOOP
            RETURN NEXT (phase, o.label, o.guard, statement, NULL::text, NULL::text[]);
        END LOOP;
        previous := o.key;
    END LOOP;
END
$$;

/*
 * An owner is needed only if one of its objects is.  The objects' guards are
 * joined a hundred at a time, to keep each condition cheap to plan.
 */
CREATE FUNCTION replicate.script_role_steps(objects replicate.script_object[], server_version int)
RETURNS SETOF replicate.script_step
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT 'define', 'role ' || g.owner::regrole,
           format('NOT %s AND (%s)', replicate.script_can_act_as(g.owner, server_version),
                  string_agg(g.guard, ' OR ')),
           replicate.script_role(g.owner, server_version), NULL, NULL::text[]
    FROM (SELECT o.owner, o.guard, row_number() OVER (ORDER BY o.owner, o.key) / 100 AS batch
          FROM unnest(objects) o
          WHERE NOT replicate.script_owner_is_optional(o.owner, o.kind)) g
    GROUP BY g.owner, g.batch
    ORDER BY g.owner, g.batch;
END
$$;

-- Ties serial sequences to their columns.
CREATE FUNCTION replicate.script_owned_by_steps(objects replicate.script_object[])
RETURNS SETOF replicate.script_step
LANGUAGE plpgsql STABLE AS $$
DECLARE
    guards jsonb := (SELECT jsonb_object_agg(o.id, o.guard) FROM unnest(objects) o
                     WHERE o.kind IN ('table', 'view'));
BEGIN
    RETURN QUERY
    SELECT 'define', o.label, o.guard || ' AND ' || (guards ->> c.relation::text),
           format('ALTER SEQUENCE %s OWNED BY %s.%I', o.identity, c.relation::regclass, c.column_name),
           NULL, NULL::text[]
    FROM unnest(objects) o,
         LATERAL (SELECT * FROM replicate.script_sequence_column(o.id) OFFSET 0) c
    WHERE o.kind = 'sequence' AND guards ? c.relation::text
      AND (SELECT relkind <> 'v' FROM pg_class WHERE oid = c.relation);
END
$$;

/*
 * Replica identities other than an index, and the attaching of partitions: from
 * the top down and default partitions last, so that each is scanned only once.
 */
CREATE FUNCTION replicate.script_table_steps(objects replicate.script_object[])
RETURNS SETOF replicate.script_step
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT s.phase, o.label, o.guard, s.statement,
           -- Attaching evaluates the table's checks, and the keys of the partitioned tables above.
           CASE WHEN s.phase = 'finish' AND o.owner = (
               SELECT relowner FROM pg_inherits JOIN pg_class ON oid = inhparent WHERE inhrelid = o.id)
           THEN replicate.script_lesser_role(o.owner) END,
           CASE WHEN s.phase = 'finish' THEN replicate.script_loans(o, o.needs)
               || replicate.script_row_loans(ARRAY[o.id]) END
    FROM unnest(objects) o,
         LATERAL (SELECT relreplident, pg_get_expr(relpartbound, oid) AS bound
                  FROM pg_class WHERE oid = o.id OFFSET 0) c,
         LATERAL (VALUES
             ('index', 'ALTER TABLE ONLY ' || o.identity || ' REPLICA IDENTITY '
                 || CASE c.relreplident WHEN 'f' THEN 'FULL' WHEN 'n' THEN 'NOTHING' END),
             ('finish', (SELECT format('ALTER TABLE %s ATTACH PARTITION %s %s', inhparent::regclass,
                                       o.identity, c.bound)
                         FROM pg_inherits WHERE inhrelid = o.id AND c.bound IS NOT NULL)))
             s (phase, statement)
    WHERE o.kind = 'table' AND s.statement IS NOT NULL
    ORDER BY (SELECT count(*) FROM pg_partition_ancestors(o.id)), c.bound = 'DEFAULT', o.id;
END
$$;

/*
 * Relations get their privileges last: nobody reads a table before its row
 * security is on, and what an owner has renounced does not hinder the copy.
 */
CREATE FUNCTION replicate.script_closing_steps(objects replicate.script_object[],
                                               server_version int)
RETURNS SETOF replicate.script_step
LANGUAGE plpgsql STABLE AS $$
DECLARE
    o replicate.script_object;
    statements text[];
BEGIN
    FOREACH o IN ARRAY objects LOOP
        IF o.kind IN ('sequence', 'identity sequence') THEN
            statements := ARRAY[replicate.script_sequence_value(o.id)];
        ELSIF o.kind IN ('table', 'view', 'materialized view') THEN
            SELECT ARRAY[
                CASE WHEN relrowsecurity THEN
                    format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', o.identity) END,
                CASE WHEN relforcerowsecurity THEN
                    format('ALTER TABLE %s FORCE ROW LEVEL SECURITY', o.identity) END]
            INTO statements FROM pg_class WHERE oid = o.id;
        ELSE
            CONTINUE;
        END IF;
        statements := statements || replicate.script_privileges(o, server_version);
        RETURN QUERY SELECT * FROM replicate.script_steps('finish', o.label, o.guard, statements);
    END LOOP;
END
$$;

/*
 * Refreshes each materialized view after those that it reads, also through
 * views.  One that reads an unpopulated view has to stay unpopulated too.
 */
CREATE FUNCTION replicate.script_refresh_steps(objects replicate.script_object[],
                                               server_version int)
RETURNS SETOF replicate.script_step
LANGUAGE plpgsql STABLE AS $$
DECLARE
    unpopulated jsonb;
    keys bigint[];
    reads jsonb;
    item int;
    o replicate.script_object;
BEGIN
    IF NOT EXISTS (SELECT FROM unnest(objects) x WHERE x.kind = 'materialized view') THEN
        RETURN;
    END IF;

    unpopulated := replicate.script_affected(objects,
        ARRAY(SELECT x.key FROM unnest(objects) x
              WHERE x.kind = 'materialized view'
                AND NOT (SELECT relispopulated FROM pg_class WHERE oid = x.id)),
        replicate.script_set(ARRAY(SELECT x.key FROM unnest(objects) x WHERE x.kind = 'table')));
    SELECT array_agg(x.key),
           jsonb_object_agg(x.key, x.needs || CASE WHEN x.kind = 'view' THEN x.parts END)
    INTO keys, reads FROM unnest(objects) x;

    FOR item IN SELECT s.item FROM replicate.script_sort(keys, reads) s WHERE NOT s.cyclic LOOP
        o := objects[item];
        IF o.kind = 'materialized view' AND NOT unpopulated ? o.key::text THEN
            RETURN NEXT ('finish'::text, o.label, o.guard,
                         replicate.script_refresh(o.identity, server_version),
                         NULL::text, NULL::text[]);
        END IF;
    END LOOP;
END
$$;

-- These run only if a load has to be given up: see sync/initialize.c.
CREATE FUNCTION replicate.script_undo_steps(objects replicate.script_object[])
RETURNS SETOF replicate.script_step LANGUAGE sql STABLE AS $$
    SELECT 'undo', o.label, o.guard, pg_catalog.format('DROP TABLE IF EXISTS %s CASCADE', o.identity),
           NULL, NULL::text[]
    FROM pg_catalog.unnest(objects) o WHERE o.kind = 'table'
$$;
