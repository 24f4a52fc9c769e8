/*
 * Scripting the subscriber's schema: keys, sets and graphs.
 *
 * The files of this folder turn the publisher's catalogs into statements for a
 * subscriber.  script_schema(), in the last file, is the only entry point, and
 * pins the settings on which all the others rely.
 *
 * Scripting may not write, not even to a temporary table, and must take linear
 * time however stale the catalogs' statistics are.  Sets and graphs are
 * therefore jsonb objects, whose look-ups do not depend on the planner.  A
 * graph maps a key to the array of the keys that it leads to.
 */

-- A key is an object's catalog and OID in one number.
CREATE FUNCTION replicate.script_key(class regclass, id oid) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN class::oid::bigint << 32 | id::bigint;

CREATE FUNCTION replicate.script_class(key bigint) RETURNS regclass
LANGUAGE sql IMMUTABLE
RETURN (key >> 32)::oid::regclass;

CREATE FUNCTION replicate.script_oid(key bigint) RETURNS oid
LANGUAGE sql IMMUTABLE
RETURN (key & 4294967295)::oid;

-- Maps each key to its position in the array.
CREATE FUNCTION replicate.script_set(keys bigint[]) RETURNS jsonb
LANGUAGE sql STABLE
RETURN (SELECT coalesce(jsonb_object_agg(k.key, k.n), '{}')
        FROM unnest(keys) WITH ORDINALITY k (key, n));

-- The roots and all that they lead to.
CREATE FUNCTION replicate.script_reach(roots bigint[], graph jsonb) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE reached (key) AS (
            SELECT unnest(roots)
            UNION
            SELECT jsonb_array_elements(graph -> key::text)::bigint FROM reached)
        SELECT key FROM reached);
END
$$;

/*
 * Lists the positions of the keys so that each follows those that it leads to,
 * and otherwise keeps their order.  "root" is the position of the key for whose
 * sake the item comes this early.  An item that closes a cycle is listed an
 * extra time, as "cyclic".  The graph must not lead outside the keys.
 */
CREATE FUNCTION replicate.script_sort(keys bigint[], graph jsonb)
RETURNS TABLE (item int, root int, cyclic boolean)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    positions jsonb := replicate.script_set(keys);
    listed boolean[] := array_fill(NULL::boolean, ARRAY[cardinality(keys)]);
    stack int[];
    depth int;
    targets jsonb;
BEGIN
    FOR start IN 1 .. cardinality(keys) LOOP
        root := start;
        depth := 1;
        stack[1] := start;
        WHILE depth > 0 LOOP
            item := stack[depth];
            IF item < 0 THEN
                -- A negated item has had all its targets listed.
                item := -item;
                listed[item] := true;
                cyclic := false;
                RETURN NEXT;
                depth := depth - 1;
            ELSIF listed[item] IS NULL THEN
                listed[item] := false;
                stack[depth] := -item;
                targets := coalesce(graph -> keys[item]::text, '[]');
                FOR i IN 0 .. jsonb_array_length(targets) - 1 LOOP
                    depth := depth + 1;
                    stack[depth] := positions -> (targets ->> i);
                END LOOP;
            ELSE
                cyclic := NOT listed[item];
                IF cyclic THEN
                    RETURN NEXT;
                END IF;
                depth := depth - 1;
            END IF;
        END LOOP;
    END LOOP;
END
$$;
