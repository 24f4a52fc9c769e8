/*
 * Several writers: the triggers and sequence ranges that follow a node's tables, also through DDL.
 *
 * A table's mode says what its triggers do: see conflict/stamp.c.
 *
 *   closed     refuse writes, since they could not be sent yet
 *   versions   stamp the rows
 *   immediate  the same, and commit together with the publisher
 *   hub        stamp the rows, and refuse nothing
 *   hubcolumns the same, and stamp the columns that an update changes
 */

CREATE VIEW replicate.writer_triggers AS
SELECT t.oid AS id, tgrelid AS relid, m[1] AS mode, m[2]::int AS node, tgenabled = 'A' AS is_enabled
  FROM pg_catalog.pg_trigger t, regexp_match(tgname, E'^replicate_([a-z]+)_(\\d+)_') m
 WHERE tgfoid = 'replicate.stamp_row'::regproc AND tgisinternal;

-- NULL removes them.
CREATE FUNCTION replicate.set_triggers(table_id regclass, node int, mode text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.lock_tables(ARRAY[table_id], 'ACCESS EXCLUSIVE');
    SELECT replicate.drop_hidden_trigger(id)
      FROM unnest(ARRAY(SELECT id FROM replicate.writer_triggers WHERE relid = table_id)) id;
    SELECT replicate.create_hidden_trigger(format(
               'CREATE TRIGGER replicate_%1$s_%2$s %3$s ON %4$s FOR EACH %5$s'
               ' EXECUTE FUNCTION replicate.stamp_row(%2$s, %1$s)', mode, node, events, table_id, level))
      FROM (VALUES (CASE mode WHEN 'closed' THEN 'BEFORE' ELSE 'AFTER' END || ' INSERT OR UPDATE OR DELETE', 'ROW'),
                   ('BEFORE TRUNCATE', 'STATEMENT')) v(events, level)
     WHERE mode IS NOT NULL AND (mode NOT LIKE 'hub%' OR level = 'ROW')
$$;

CREATE FUNCTION replicate.has_triggers(table_id oid, node int, mode text) RETURNS boolean LANGUAGE sql STABLE
    RETURN (SELECT bool_and(is_enabled AND (t.node, t.mode) = (has_triggers.node, has_triggers.mode))
              FROM replicate.writer_triggers t WHERE relid = table_id) IS TRUE;

-- The tables that take writes.  A hub without versions needs no triggers.
CREATE VIEW replicate.writable_tables AS
SELECT t.relid::oid, publication_id, node,
       CASE WHEN role = 'hub' AND kind <> 'merge' THEN NULL
            WHEN role = 'hub' THEN CASE (replicate.rule_of(p.id, t.relid)).tracking WHEN 'column' THEN 'hubcolumns'
                                   ELSE 'hub' END
            WHEN NOT is_open THEN 'closed'
            WHEN EXISTS (SELECT FROM replicate.writer_links l
                          WHERE l.publication_id = w.publication_id AND updates <> 'queued') THEN 'immediate'
            ELSE 'versions' END AS mode
  FROM replicate.writer_publications w JOIN replicate.publication_tables t USING (publication_id)
  JOIN replicate.publication_settings p ON p.id = publication_id
 WHERE EXISTS (SELECT FROM pg_catalog.pg_class c WHERE c.oid = t.relid);

CREATE FUNCTION replicate.close_tables(node int, tables oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.set_triggers(c.oid, node, 'closed')::text) FROM pg_class c
     WHERE c.oid = ANY (tables) AND relkind = 'r' AND relpersistence = 'p'
       AND replicate.is_user_schema((SELECT nspname FROM pg_namespace n WHERE n.oid = relnamespace))
       AND NOT EXISTS (SELECT FROM replicate.writer_triggers WHERE relid = c.oid)
$$;

-- Call this when tables have been altered, or have joined or left.  NULL stands for all.
CREATE FUNCTION replicate.follow_writers(tables oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan SET jit = off AS $$
DECLARE
    link replicate.linked_nodes := (SELECT l FROM replicate.linked_nodes l WHERE node = replicate.sender());
BEGIN
    PERFORM replicate.fail('feature_not_supported',
                format('table %s would have several writers under more than one publication', relid::regclass),
                'Publish it so only once on each node; a row filter can take a parameter for each site.')
       FROM replicate.writable_tables WHERE tables IS NULL OR relid = ANY (tables)
      GROUP BY relid HAVING count(*) > 1 AND count(mode) > 0;
    PERFORM replicate.set_triggers(relid, NULL, NULL) FROM (
        SELECT DISTINCT relid FROM replicate.writer_triggers t
         WHERE tables IS NULL AND CASE mode
             WHEN 'closed' THEN node NOT IN (SELECT node FROM replicate.writer_publications)
             ELSE (relid, node) NOT IN (SELECT relid, node FROM replicate.writable_tables) END OFFSET 0) t;
    PERFORM replicate.set_triggers(relid, node, mode) FROM (
        SELECT * FROM replicate.writable_tables
         WHERE (tables IS NULL OR relid = ANY (tables)) AND mode IS NOT NULL
           AND NOT replicate.has_triggers(relid, node, mode) OFFSET 0) t;
    IF link.role = 'site' OR NOT link.is_open THEN
        PERFORM replicate.close_tables(link.own_node, tables);
    END IF;
    PERFORM replicate.refuse_conversions() WHERE tables <> '{}';
    PERFORM replicate.note_names(tables), replicate.note_keys(tables);
    PERFORM replicate.follow_sequences(link);
END
$$;

-- Returns a DDL record as it is to be sent.  One that only repeats another node's names its cause.
CREATE FUNCTION replicate.record_for_writers(publication int, plan jsonb) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM replicate.writer_publications WHERE publication_id = publication AND role = 'peer')
    THEN
        RETURN plan ->> 'record';
    ELSIF replicate.sender() IS NOT NULL THEN
        RETURN plan -> 'record' || jsonb_build_object('cause', jsonb_build_object(
            'node', replicate.sender(), 'lsn', (replicate.received_position(replicate.sender())).lsn));
    END IF;
    PERFORM replicate.fail('feature_not_supported',
                format('cannot compute new values for the rows of table %s, which peers write', relid::regclass),
                'Add the column without a volatile default or a USING clause, and fill it with UPDATE.')
       FROM replicate.recomputed_tables(plan) relid WHERE NOT replicate.is_new_table(relid);
    PERFORM replicate.stamp_ddl();
    RETURN plan ->> 'record';
END
$$;

CREATE FUNCTION replicate.has_received(cause jsonb) RETURNS boolean LANGUAGE sql
    RETURN NOT EXISTS (
        SELECT FROM replicate.writer_links l
         WHERE l.node = (cause ->> 'node')::int
           AND ((replicate.received_position(l.node)).lsn >= (cause ->> 'lsn')::pg_lsn) IS NOT TRUE);
