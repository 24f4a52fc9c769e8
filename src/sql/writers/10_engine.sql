-- Several writers: the C functions, and what the engine in conflict/ asks and records.

CREATE FUNCTION replicate.stamp_row() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_stamp_row';
CREATE FUNCTION replicate.stamp_ddl() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_stamp_ddl';
CREATE FUNCTION replicate.next_stamp() RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_next_stamp';
CREATE FUNCTION replicate.await_earlier_stamps() RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_await_earlier_stamps';
CREATE FUNCTION replicate.advance_clock(stamp bigint, is_version boolean) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_advance_clock';
CREATE FUNCTION replicate.last_version() RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_last_version';
CREATE FUNCTION replicate.receive(frame bytea, manner "char") RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_receive';
CREATE FUNCTION replicate.finish_receiving(is_strict boolean) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_finish_receiving';
CREATE FUNCTION replicate.hold_receivers(publication int) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_hold_receivers';
CREATE FUNCTION replicate.write_own_row(node int, relid oid, content text, json_nulls text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_write_own_row';
CREATE FUNCTION replicate.version_key(relid oid, key text) RETURNS bytea
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'replicate_version_key';
CREATE FUNCTION replicate.create_hidden_trigger(statement text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_create_hidden_trigger';
CREATE FUNCTION replicate.drop_hidden_trigger(id oid) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_drop_hidden_trigger';
CREATE FUNCTION replicate.alter_sequence_unseen(statement text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_alter_sequence_unseen';

-- Has receiving sessions read these tables again: see conflict/link.c.
CREATE FUNCTION replicate.announce_to_receivers() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_announce_fence';
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY '{writer_rules, writer_publications, writer_links}'::text[] LOOP
        EXECUTE pg_catalog.format(
            'CREATE TRIGGER announce AFTER INSERT OR UPDATE OR DELETE ON replicate.%1$s FOR EACH ROW'
            ' EXECUTE FUNCTION replicate.announce_to_receivers();'
            'ALTER TABLE replicate.%1$s ENABLE ALWAYS TRIGGER announce', name);
    END LOOP;
END
$$;

-- The node whose changes this session applies, or NULL.
CREATE FUNCTION replicate.sender() RETURNS int LANGUAGE sql STABLE
    RETURN nullif(current_setting('replicate.receiving_from', true), '0')::int;

CREATE FUNCTION replicate.find_link(node int) RETURNS replicate.linked_nodes
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes;
BEGIN
    SELECT * INTO link FROM replicate.linked_nodes l WHERE l.node = find_link.node;
    IF NOT FOUND THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state',
            'this node does not take changes from that one',
            'It has been dropped here, or this node has been restored to before it joined.'
            ' Drop the subscription there too, and let the node join again with init => ''nosync''.');
    END IF;
    RETURN link;
END
$$;

CREATE FUNCTION replicate.link_of(subscription int) RETURNS replicate.linked_nodes LANGUAGE sql STABLE
    RETURN (SELECT l FROM replicate.linked_nodes l WHERE subscription_id = subscription);

CREATE FUNCTION replicate.take_turn() RETURNS void LANGUAGE sql
    RETURN replicate.hold_receivers((replicate.find_link(replicate.sender())).publication_id);

CREATE FUNCTION replicate.stored_stamps(OUT clock bigint, OUT last_version bigint)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT greatest(last, (SELECT max(greatest(heard, promised)) FROM replicate.link_progress)), last
      FROM (SELECT greatest(max(stamp), (SELECT max(until) FROM replicate.writer_names))
              FROM replicate.row_versions) v(last)
$$;

-- One row for each node's priority.  The publisher's is fixed.
CREATE FUNCTION replicate.describe_link(sender int)
RETURNS TABLE (publication int, role text, own_node int, keeps_versions boolean, sends_verdicts boolean,
               meets_doubts boolean, horizon bigint, node int, priority numeric)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT l.publication_id, l.role, l.own_node, l.role <> 'hub' OR l.kind = 'merge',
           l.role <> 'site' AND l.kind <> 'snapshot',
           l.role = 'hub' AND current_setting('max_prepared_transactions') <> '0', l.horizon, n.*
      FROM replicate.find_link(sender) l, LATERAL (
          SELECT l.own_node, 100
          UNION ALL
          SELECT o.node, o.priority FROM replicate.writer_links o WHERE o.publication_id = l.publication_id) n
$$;

-- Returns NULL for a table that has been dropped.  On a hub, an unpublished one may have taken the name.
CREATE FUNCTION replicate.inbound_table(publication int, table_name text) RETURNS oid
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    noted oid := (SELECT relid FROM replicate.writer_names
                   WHERE (publication_id, parent, name) = (publication, 0, table_name));
    table_id oid := coalesce(CASE WHEN replicate.is_hub(publication) THEN noted END,
                             to_regclass(table_name)::oid, noted);
    kind "char" := (SELECT relkind FROM pg_class WHERE oid = table_id);
BEGIN
    IF table_id IS NULL OR kind <> 'r' THEN
        PERFORM replicate.fail('undefined_table', format('table %s does not exist', table_name),
                               'Create it as on the other node, with the same partitions.');
    END IF;
    RETURN CASE WHEN kind = 'r' THEN table_id END;
END
$$;

/*
 * Where the columns of another node's table go, with the table's rule.  Only a site may have columns
 * that the receiver has never had.
 */
CREATE FUNCTION replicate.inbound_columns(publication int, table_name text, columns jsonb)
RETURNS TABLE (ordinal bigint, relid oid, attnum int2, is_additive boolean, resolver int, rule text,
               tracks_columns boolean)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    node_role text := (SELECT role FROM replicate.writer_publications WHERE publication_id = publication);
    r replicate.writer_rules;
    additive int2[];
    column_name text;
BEGIN
    relid := replicate.inbound_table(publication, table_name);
    IF relid IS NULL THEN
        RETURN;
    END IF;
    r := replicate.rule_of(publication, relid);
    additive := replicate.additive_columns(r, relid);
    resolver := array_position(replicate.resolver_names(), r.resolver) - 1;
    rule := CASE WHEN node_role = 'site' THEN 'publisher' ELSE replicate.resolver_text(r) END;
    tracks_columns := r.tracking = 'column';

    FOR column_name, ordinal IN SELECT * FROM jsonb_array_elements_text(columns) WITH ORDINALITY LOOP
        attnum := coalesce(
            (SELECT a.attnum FROM pg_attribute a WHERE (attrelid, attname) = (relid, column_name)),
            (SELECT n.attnum FROM replicate.writer_names n
              WHERE (publication_id, parent, name) = (publication, inbound_columns.relid, column_name)));
        IF attnum IS NULL AND node_role <> 'hub' THEN
            PERFORM replicate.fail('undefined_column', format('table %s has no column %I', table_name, column_name),
                                   'Add it as on the other node.');
        END IF;
        is_additive := attnum = ANY (additive);
        RETURN NEXT;
    END LOOP;
END
$$;

-- What a peer's row gets for a column that it did not have yet
CREATE FUNCTION replicate.inbound_fills(table_id oid) RETURNS TABLE (attnum int2, value text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT DISTINCT attnum, fill[1] FROM replicate.writer_names
     WHERE relid = table_id AND attnum > 0 AND fill IS NOT NULL
$$;

CREATE FUNCTION replicate.node_name(node int) RETURNS text LANGUAGE sql STABLE
    RETURN coalesce((SELECT name FROM replicate.writer_links l WHERE l.node = node_name.node),
                    (SELECT w.node_name FROM replicate.writer_publications w WHERE w.node = node_name.node),
                    'a node that has left');

CREATE FUNCTION replicate.record_conflict(
    sender int, table_id oid, key json, kind text, resolution text, rule text,
    local_node int, local_row json, remote_node int, remote_row json, local_nulls json, remote_nulls json)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO replicate.conflict_log (subscription, table_name, relid, node, key, kind, resolution, rule,
                                        local_node, local_row, remote_node, remote_row, local_nulls, remote_nulls)
    SELECT coalesce(s.name, l.name), replicate.qualified_name(table_id), table_id, sender, key, kind, resolution,
           rule, replicate.node_name(local_node), local_row, replicate.node_name(remote_node), remote_row,
           local_nulls, remote_nulls
      FROM replicate.writer_links l LEFT JOIN replicate.subscription_settings s ON s.id = l.subscription_id
     WHERE l.node = sender;
END
$$;

-- These three are for conflict/references.c.  A hash stands for a parent's key, on both sides.
CREATE FUNCTION replicate.hash_reference(key pg_constraint, table_id oid, columns int2[], content jsonb)
RETURNS bigint LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT hashtextextended(ROW(key.confrelid, key.confkey, array_agg(content ->> attname ORDER BY place))::text, 0)
      FROM unnest(columns) WITH ORDINALITY c(number, place)
      JOIN pg_attribute ON (attrelid, attnum) = (table_id, number)
$$;

-- The keys of a row whose delete changes its children
CREATE FUNCTION replicate.cascading_keys(table_id oid, content jsonb) RETURNS SETOF bigint
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.hash_reference(k, confrelid, confkey, content)
      FROM replicate.ancestors(table_id) JOIN pg_constraint k ON confrelid = ancestor
     WHERE contype = 'f' AND confdeltype IN ('c', 'n', 'd')
$$;

-- The keys of the parents whose delete would have made this change
CREATE FUNCTION replicate.cascaded_from(table_id oid, old_row jsonb, new_row jsonb) RETURNS SETOF bigint
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.hash_reference(k, conrelid, conkey, old_row) FROM pg_constraint k
     WHERE conrelid = table_id AND contype = 'f' AND CASE WHEN new_row IS NULL THEN confdeltype = 'c' ELSE EXISTS (
         SELECT FROM pg_attribute
          WHERE attrelid = table_id AND attnum = ANY (conkey) AND new_row -> attname <> old_row -> attname
            AND (confdeltype = 'd' OR confdeltype = 'n' AND new_row ->> attname IS NULL)) END
$$;

-- The position of a node's subscription to this one.
CREATE FUNCTION replicate.received_position(node int, OUT lsn pg_lsn, OUT committed_at timestamptz)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF to_regclass('replicate.subscriber_positions') IS NOT NULL THEN
        SELECT p.lsn, p.committed_at INTO lsn, committed_at
          FROM replicate.subscriber_positions p JOIN replicate.writer_links l USING (token)
         WHERE l.node = received_position.node;
    END IF;
END
$$;

-- The rest is for conflict/immediate.c.  These two run on the site.
CREATE FUNCTION replicate.immediate_settings(own_node int)
RETURNS TABLE (dsn text, identity text, falls_back boolean, queued_at timestamptz)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_original();
    SELECT s.dsn, concat(l.own_node, ' ', s.dsn), l.updates <> 'immediate',
           (SELECT max(c.queued_at) FROM replicate.site_commits c
             WHERE c.node = l.own_node AND c.queued_at IS NOT NULL)
      FROM replicate.linked_nodes l JOIN replicate.subscription_settings s ON s.id = l.subscription_id
     WHERE l.own_node = immediate_settings.own_node
$$;

-- NULL while the transaction is running.  Its name has the node, the transaction ID and the stamp.
CREATE FUNCTION replicate.has_committed(gid text) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts text[] := string_to_array(gid, ':');
BEGIN
    IF EXISTS (SELECT FROM pg_locks WHERE transactionid::text = parts[3]) THEN
        RETURN NULL;
    END IF;
    RETURN EXISTS (SELECT FROM replicate.site_commits WHERE (node, stamp) = (parts[2]::int, parts[4]::bigint));
END
$$;

CREATE FUNCTION replicate.doubts_of(node int) RETURNS SETOF text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT gid FROM pg_prepared_xacts p JOIN pg_roles r ON r.rolname = p.owner AND r.rolsuper
     WHERE database = current_database() AND gid ~ format('^replicate:%s:\d+:\d+$', node) ORDER BY prepared
$$;

CREATE FUNCTION replicate.has_uploads_until(queued_at timestamptz) RETURNS boolean LANGUAGE sql
    RETURN (replicate.received_position(replicate.sender())).committed_at >= queued_at;
