-- Several writers: what users see of conflicts and versions, and how they overrule a verdict.

CREATE VIEW replicate.nodes AS
SELECT p.name AS publication, n.name AS node, n.role, n.is_local, n.is_open AS takes_writes, n.priority
  FROM replicate.writer_publications w JOIN replicate.publication_settings p ON p.id = publication_id, LATERAL (
      SELECT node_name, CASE role WHEN 'hub' THEN 'publisher' WHEN 'site' THEN 'subscriber' ELSE role END, true,
             is_open, CASE WHEN kind = 'merge' THEN 100 END
      UNION ALL
      SELECT l.name, CASE role WHEN 'hub' THEN 'subscriber' WHEN 'site' THEN 'publisher' ELSE role END, false,
             state = 'open', CASE WHEN kind = 'merge' THEN priority END
        FROM replicate.writer_links l WHERE l.publication_id = p.id) n(name, role, is_local, is_open, priority);
COMMENT ON VIEW replicate.nodes IS 'The nodes that write each publication, as far as this one is linked with them.';

CREATE FUNCTION replicate.resolve_conflict(id bigint, winner text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    c replicate.conflict_log;
BEGIN
    PERFORM replicate.require_choice('winner', winner, 'local', 'remote') WHERE winner IS NOT NULL;
    SELECT * INTO c FROM replicate.conflict_log l WHERE l.id = resolve_conflict.id FOR UPDATE;
    winner := coalesce(winner, CASE c.resolution WHEN 'local won' THEN 'remote' WHEN 'remote won' THEN 'local' END);
    PERFORM replicate.fail(code, format(problem, id), hint) FROM (VALUES
        (c.id IS NULL, '42704', 'conflict %s does not exist', 'The conflicts are listed in replicate.conflicts.'),
        (c.relid IS NULL, '42809', 'conflict %s is not between two writers',
         'Write the row that you want on the publisher.'),
        (NOT EXISTS (SELECT FROM replicate.writable_tables WHERE relid = c.relid), '55000',
         'the table of conflict %s no longer has several writers', 'Write the row that you want yourself.'),
        (winner IS NULL, '22023', 'conflict %s has no loser',
         'Pass winner => ''local'' or ''remote''.')) v(applies, code, problem, hint)
     WHERE applies;
    PERFORM replicate.require_rights(ARRAY[c.relid], privilege)
       FROM unnest('{SELECT, INSERT, UPDATE, DELETE}'::text[]) privilege;

    -- The owner's code could not defer anything.
    SET CONSTRAINTS ALL IMMEDIATE;
    PERFORM replicate.write_own_row(
                l.node, c.relid,
                coalesce(CASE winner WHEN 'local' THEN c.local_row ELSE c.remote_row END, c.key)::text,
                (CASE winner WHEN 'local' THEN c.local_nulls ELSE c.remote_nulls END)::text)
       FROM replicate.writer_links l JOIN replicate.writable_tables t USING (publication_id)
      WHERE t.relid = c.relid ORDER BY l.node = c.node DESC LIMIT 1;
    UPDATE replicate.conflict_log l SET resolution = winner || ' chosen' WHERE l.id = c.id;
END
$$;
COMMENT ON FUNCTION replicate.resolve_conflict IS
    'Gives a conflict''s row the loser''s values after all, as a new change that reaches every node.';

CREATE FUNCTION replicate.last_version_of(table_id oid, key text) RETURNS replicate.row_versions
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT v.* FROM replicate.version_key(table_id, key) k
      JOIN replicate.row_versions v ON (v.relid, v.key) = (table_id, k)
     ORDER BY stamp DESC, node DESC, state DESC LIMIT 1
$$;

CREATE FUNCTION replicate.describe_lineage(argument jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET timezone = 'UTC' AS $$
    SELECT jsonb_build_object('site', replicate.node_name(v.node), 'version', v.stamp, 'is_deleted', v.state = 'd',
               'changed_at', timestamptz '2000-01-01 UTC' + make_interval(secs => v.changed_at / 1e6))
      FROM replicate.descendants(ARRAY[to_regclass(argument ->> 'table')::oid]) leaf
      JOIN replicate.writable_tables t ON t.relid = leaf, replicate.last_version_of(leaf, argument ->> 'key') v
     WHERE v.stamp IS NOT NULL AND (v.state <> 'j' OR mode LIKE 'hub%')
     ORDER BY v.stamp DESC, v.state LIMIT 1
$$;

-- A site knows only of its own changes that are on their way, and otherwise asks its hub.
CREATE FUNCTION replicate.row_lineage(table_name text, key jsonb, search_path name[] DEFAULT current_schemas(true))
RETURNS TABLE (site text, version bigint, changed_at timestamptz, is_deleted boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    table_id oid := replicate.find_relation(table_name, search_path);
    tables oid[] := ARRAY(SELECT replicate.descendants(ARRAY[table_id]));
    link replicate.linked_nodes := (
        SELECT l FROM replicate.linked_nodes l JOIN replicate.writable_tables USING (publication_id)
         WHERE relid = ANY (tables) AND mode IS NOT NULL LIMIT 1);
    question jsonb := jsonb_build_object('table', replicate.qualified_name(table_id), 'key', key);
    answer jsonb;
BEGIN
    PERFORM replicate.fail('wrong_object_type', format('table %s has no versions', table_id::regclass),
                           'They are kept for merge and peer publications that have another node.')
      WHERE link.node IS NULL;
    PERFORM replicate.require_rights(tables, 'SELECT');
    answer := replicate.describe_lineage(question);
    IF answer IS NULL AND link.role = 'site' THEN
        answer := replicate.call_linked(link, 'describe_lineage', question);
    END IF;
    RETURN QUERY SELECT * FROM jsonb_to_record(answer) a(site text, version bigint, changed_at timestamptz,
                                                         is_deleted boolean) WHERE answer IS NOT NULL;
END
$$;
COMMENT ON FUNCTION replicate.row_lineage IS 'Tells which node has last changed a row, and when.';

-- For validate().  Peers agree on each row, but one may have deleted the parent of another's child.
CREATE FUNCTION replicate.report_orphans(subscription int, table_id oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link CONSTANT replicate.linked_nodes := replicate.link_of(subscription);
    finding text;
BEGIN
    FOR finding IN
        SELECT format('%s rows of table %s break foreign key %I', orphans, table_id::regclass, conname)
          FROM (SELECT conname, replicate.count_dangling(k) AS orphans FROM pg_constraint k
                 WHERE link.role = 'peer' AND conrelid = table_id AND contype = 'f' AND NOT EXISTS (
                     SELECT FROM pg_constraint WHERE oid = k.conparentid AND conrelid = table_id) OFFSET 0) c
         WHERE orphans > 0
    LOOP
        RAISE WARNING '%', finding USING HINT = 'Delete them, or insert their parents, on any peer.';
        PERFORM replicate.log_event(link.name, 'orphans', finding)
          WHERE NOT current_setting('transaction_read_only')::boolean;
    END LOOP;
END
$$;

/*
 * For a comparison: each key's version in the caller's snapshot.  A row whose versions differ on two
 * peers, or that awaits a verdict on a site, is on its way and no drift.
 */
CREATE FUNCTION replicate.compared_versions(table_name text, keys json)
RETURNS TABLE (ordinal bigint, stamp bigint, node int, is_judged boolean, is_own boolean, horizon bigint)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT k.ordinality, v.stamp, v.node, v.state = 'j',
           v.state <> 'j' AND v.node IN (SELECT w.node FROM replicate.writer_publications w),
           (SELECT min(horizon) FROM replicate.writer_publications JOIN replicate.writable_tables t
             USING (publication_id) WHERE t.relid = to_regclass(table_name))
      FROM json_array_elements(keys) WITH ORDINALITY k,
           replicate.last_version_of(to_regclass(table_name), k.value::text) v
     ORDER BY 1
$$;
