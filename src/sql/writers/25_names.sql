/*
 * Several writers: changes that have crossed DDL.
 *
 * They name tables and columns as their node knew them, so former names are kept.  DDL after which
 * they would be misread is refused.  Peers decide alone, so among them the same goes for DDL that
 * they could take in different ways.
 */

-- Those of all tables, as a schema may have been renamed, and of the columns of the given ones.
CREATE FUNCTION replicate.present_names(tables oid[])
RETURNS TABLE (publication_id int, parent oid, name text, relid oid, attnum int2)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT t.publication_id, n.parent, n.name, t.relid, n.attnum
      FROM replicate.writable_tables t, LATERAL (
        SELECT 0::oid, replicate.qualified_name(t.relid), 0::int2
        UNION ALL
        SELECT t.relid, attname::text COLLATE "default", a.attnum FROM pg_attribute a
         WHERE (tables IS NULL OR t.relid = ANY (tables)) AND attrelid = t.relid AND a.attnum > 0
           AND NOT attisdropped) n(parent, name, attnum);
END
$$;

CREATE FUNCTION replicate.fill_of(table_id oid, column_number int2) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
SET extra_float_digits = 3 SET DateStyle = ISO SET IntervalStyle = postgres AS $$
    SELECT fill FROM (
        SELECT 1, fill FROM replicate.writer_names WHERE (relid, attnum) = (table_id, column_number)
        UNION ALL
        SELECT 2, CASE WHEN atthasmissing THEN ARRAY[array_to_string(attmissingval, '')]
                       WHEN NOT atthasdef AND attidentity = '' AND typdefault IS NULL THEN '{NULL}' END
          FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
         WHERE (attrelid, attnum) = (table_id, column_number)) f(rank, fill)
     ORDER BY rank LIMIT 1
$$;

-- Runs on any peer.  It is false once all that this one has written under the name has reached the others.
CREATE FUNCTION replicate.uses_name(question jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(EXISTS (
        SELECT FROM replicate.writer_names JOIN replicate.writer_publications USING (publication_id)
         WHERE (parent, name) = (coalesce(to_regclass(question ->> 'parent'), 0), question ->> 'name')
           AND (until <= horizon) IS NOT TRUE))
$$;

CREATE FUNCTION replicate.is_hub(publication int) RETURNS boolean LANGUAGE sql STABLE
    RETURN EXISTS (SELECT FROM replicate.writer_publications WHERE publication_id = publication AND role = 'hub');

CREATE FUNCTION replicate.require_free_name(n replicate.writer_names) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    question CONSTANT jsonb :=
        jsonb_build_object('parent', replicate.qualified_name(nullif(n.parent, 0)), 'name', n.name);
BEGIN
    IF replicate.is_hub(n.publication_id) THEN
        PERFORM replicate.fail('object_in_use',
            format('cannot reuse the name %s while subscribers'' changes under it may be on their way', n.name),
            'Commit the rename or drop first, and try again when all subscribers have confirmed it.'
            ' Or set updates => ''none'' for them meanwhile.')
          WHERE replicate.uses_name(question)::boolean;
    ELSIF replicate.uses_name(question)::boolean OR EXISTS (
           SELECT FROM replicate.linked_nodes l
            WHERE CASE WHEN publication_id = n.publication_id AND state = 'open'
                       THEN replicate.call_linked(l, 'uses_name', question)::boolean END) THEN
        PERFORM replicate.fail('object_in_use',
            format('cannot reuse the name %s while changes under it may be on their way among peers', n.name),
            'Commit the rename or drop first, and try again in a minute. All peers must be connected.');
    END IF;
END
$$;

-- Is it this node's own DDL that is running, in a publication with peers?
CREATE FUNCTION replicate.speaks_for_peers(publication int) RETURNS boolean LANGUAGE sql STABLE
    RETURN replicate.sender() IS NULL AND EXISTS (
        SELECT FROM replicate.writer_publications WHERE publication_id = publication AND role = 'peer');

CREATE FUNCTION replicate.note_names(tables oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET enable_nestloop = off SET jit = off AS $$
    SELECT count(replicate.require_free_name(n)::text)
      FROM replicate.present_names(tables) p JOIN replicate.writer_names n USING (publication_id, parent, name)
     WHERE (n.relid, n.attnum) <> (p.relid, p.attnum) AND noted_in <> pg_current_xact_id()
       AND (replicate.speaks_for_peers(publication_id) OR replicate.is_hub(publication_id));

    INSERT INTO replicate.writer_names (publication_id, parent, name, relid, attnum, fill)
    SELECT *, replicate.fill_of(relid, attnum)
      FROM (SELECT * FROM replicate.present_names(tables)
            EXCEPT
            SELECT publication_id, parent, name, relid, attnum FROM replicate.writer_names WHERE until IS NULL) fresh
        ON CONFLICT (publication_id, parent, name)
        DO UPDATE SET (relid, attnum, fill, until) = (excluded.relid, excluded.attnum, excluded.fill, NULL);

    -- Like a version, this keeps the links busy until the horizon has passed it.
    WITH former AS (
        UPDATE replicate.writer_names n SET until = replicate.next_stamp()
         WHERE until IS NULL AND (parent = 0 OR tables IS NULL OR parent = ANY (tables))
           AND NOT EXISTS (SELECT FROM replicate.present_names(tables) p
                            WHERE (p.publication_id, p.parent, p.name) = (n.publication_id, n.parent, n.name))
        RETURNING until)
    SELECT replicate.advance_clock(max(until), true) FROM former;
$$;

CREATE FUNCTION replicate.is_new_table(table_id oid) RETURNS boolean LANGUAGE sql
    RETURN NOT EXISTS (SELECT FROM replicate.writer_names WHERE relid = table_id AND noted_in <> pg_current_xact_id());

-- Changes when the bytes of conflict/key.c would.
CREATE FUNCTION replicate.key_signature(table_id oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT string_agg(concat_ws(':', attnum, CASE WHEN atttypid = ANY ('{int2, int4, int8}'::regtype[]) THEN 0
                                                  WHEN atttypid = ANY ('{text, varchar}'::regtype[]) THEN 1
                                                  ELSE atttypid END,
                                NOT collisdeterministic OR NULL), ' ' ORDER BY place)
      FROM pg_constraint, unnest(conkey) WITH ORDINALITY k(number, place)
      JOIN pg_attribute ON (attrelid, attnum) = (table_id, number) LEFT JOIN pg_collation c ON c.oid = attcollation
     WHERE conrelid = table_id AND contype = 'p'
$$;

CREATE FUNCTION replicate.note_keys(tables oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM replicate.writer_keys k WHERE NOT EXISTS (SELECT FROM replicate.writable_tables WHERE relid = k.relid);
    SELECT replicate.fail('feature_not_supported',
               format('cannot change the primary key of table %s, which peers write', relid::regclass),
               'Copy its rows to a new table, or drop the peers first.')
      FROM replicate.writer_keys JOIN replicate.writable_tables USING (relid)
     WHERE relid = ANY (tables) AND signature IS DISTINCT FROM replicate.key_signature(relid)
       AND replicate.speaks_for_peers(publication_id) AND NOT replicate.is_new_table(relid);
    INSERT INTO replicate.writer_keys
    SELECT DISTINCT relid, signature FROM replicate.writable_tables, replicate.key_signature(relid) signature
     WHERE (tables IS NULL OR relid = ANY (tables)) AND signature IS NOT NULL
    EXCEPT TABLE replicate.writer_keys
        ON CONFLICT (relid) DO UPDATE SET signature = excluded.signature;
$$;

-- The tables whose values the running DDL converts with USING
CREATE FUNCTION replicate.converted_tables() RETURNS SETOF oid
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT (note ->> 'relid')::oid
      FROM CAST(replicate.describe_ddl() AS jsonb) event, jsonb_array_elements(event -> 'notes') note
     WHERE note ->> 'note' = 'rewritten' AND event ->> 'text' ~* '\mtype\M.*\musing\M'
$$;

-- The tables to whose rows the running DDL gives values that a change on its way would not get
CREATE FUNCTION replicate.recomputed_tables(plan jsonb) RETURNS SETOF oid
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_array_elements_text(plan -> 'reloaded')::oid UNION SELECT replicate.converted_tables()
$$;

-- A hub would store a site's change that is on its way as it is.
CREATE FUNCTION replicate.refuse_conversions() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('feature_not_supported',
               format('cannot convert the values of table %s with USING while subscribers write it', relid::regclass),
               'Add a new column and fill it with UPDATE, or set updates => ''none'' for them meanwhile.')
      FROM replicate.converted_tables() relid JOIN replicate.writable_tables USING (relid)
     WHERE replicate.is_hub(publication_id) AND NOT replicate.is_new_table(relid)
$$;
