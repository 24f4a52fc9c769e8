/*
 * Several writers: peers, which form a full mesh.
 *
 * The node on which add_peer() is called sponsors the new one, through these states of their link:
 *
 *   copying     The new node is an ordinary subscriber, and gets all peers' changes from its sponsor.
 *   announcing  Each peer makes a subscription to it, paused, which holds that peer's queue.
 *   joining     The sponsor has noted exactly how far it had each peer's changes, and forwards no
 *               later ones.  Once the new node has got that far, it is given the versions and is
 *               opened, and the peers' subscriptions start from what was noted.
 */

CREATE FUNCTION replicate.other_peers(link replicate.linked_nodes) RETURNS SETOF replicate.linked_nodes
LANGUAGE sql STABLE AS $$
    SELECT * FROM replicate.linked_nodes
     WHERE publication_id = link.publication_id AND node <> link.node AND state = 'open' ORDER BY node
$$;

-- Runs on another peer.  Two sponsors would not know of each other's newcomers.
CREATE FUNCTION replicate.check_no_join(argument jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('object_in_use', format('peer "%s" is still joining through peer "%s"', name, own_name),
                          'Add further peers there, or wait until it has joined.')
      FROM replicate.linked_nodes
     WHERE publication_id = (replicate.find_link((argument ->> 'sender')::int)).publication_id AND state <> 'open';
    SELECT NULL::jsonb
$$;

-- Runs on the new node, whose other tables in the published schemas would be sent to peers that lack them.
CREATE FUNCTION replicate.require_no_own_tables(scope jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('duplicate_object', format('publication "%s" already exists there', name),
                          'Drop it there first.')
      FROM replicate.publication_settings WHERE name = scope #>> '{publication, publication}';
    SELECT replicate.fail('object_not_in_prerequisite_state',
               format('the new peer has table %s, which the publication lacks', c.oid::regclass),
               'Create it here too, or move it out of the published schemas there.')
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
     WHERE relkind = 'r' AND relpersistence = 'p' AND replicate.is_user_schema(nspname)
       AND ((scope #> '{publication, whole_database}')::boolean OR scope #> '{publication, schemas}' ? nspname)
       AND NOT replicate.is_extension_member(c.oid) AND NOT scope -> 'members' ? replicate.qualified_name(c.oid);
$$;

CREATE FUNCTION replicate.add_peer(
    publication text, name text, dsn text, init text DEFAULT 'snapshot', local_name text DEFAULT NULL,
    local_dsn text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    p replicate.publication_settings := replicate.find_publication(publication);
    own replicate.writer_publications;
    subscription int;
BEGIN
    PERFORM replicate.require_trust('add a peer');
    PERFORM replicate.require_choice('init', init, 'snapshot', 'nosync');
    PERFORM replicate.fail('wrong_object_type', format('publication "%s" is not for peers', p.name),
                           'Publish with kind => ''peer''.')
      WHERE p.kind <> 'peer';
    PERFORM replicate.create_subscription(name, publication, dsn, init);
    SELECT * INTO own FROM replicate.writer_publications w WHERE w.publication_id = p.id;
    local_name := coalesce(local_name, own.node_name, nullif(current_setting('cluster_name'), ''), current_database());
    PERFORM replicate.refuse_option(problem, hint) FROM (VALUES
        (local_name IN (name, ''), format('this node cannot be called "%s"', local_name),
         'Give the new peer another name, or this node with local_name.'),
        (local_name <> own.node_name, format('this node is called "%s" already', own.node_name),
         'Leave local_name out.'),
        (NOT own.is_open, 'this node is itself joining or leaving', 'Add the peer on another node.')
        ) v(applies, problem, hint) WHERE applies;

    subscription := (replicate.find_subscription(name)).id;
    PERFORM replicate.sponsor_node(subscription, 'peer', local_name, coalesce(local_dsn, own.dsn), 'local_dsn');
    PERFORM replicate.call_linked(other, 'check_no_join', '{}')
       FROM replicate.other_peers(replicate.link_of(subscription)) other;
END
$$;
COMMENT ON FUNCTION replicate.add_peer IS
    'Joins a node to a peer publication, in all directions, while the others are being written.';

-- The token of one node's subscription to another, which both can tell.
CREATE FUNCTION replicate.peer_token(sender int, receiver int) RETURNS uuid LANGUAGE sql IMMUTABLE
    RETURN md5(sender::text || ' ' || receiver::text)::uuid;

CREATE FUNCTION replicate.link_peer(own replicate.linked_nodes, peer jsonb, seed jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO replicate.writer_links (node, publication_id, name, token, state)
    SELECT id, own.publication_id, peer ->> 'name', replicate.peer_token(id, own.own_node), 'open'
      FROM CAST(peer ->> 'node' AS int) id ON CONFLICT (node) DO NOTHING;
    SELECT replicate.create_return(id, peer ->> 'name', peer ->> 'dsn', replicate.peer_token(own.own_node, id), seed)
      FROM CAST(peer ->> 'node' AS int) id;
$$;

-- These two run on each of the other peers.
CREATE FUNCTION replicate.expect_peer(peer jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.check_no_join(peer);
    SELECT replicate.link_peer(replicate.find_link((peer ->> 'sender')::int), peer, NULL);
    SELECT NULL::jsonb;
$$;

CREATE FUNCTION replicate.start_peer(peer jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.begin_administration();
    UPDATE replicate.subscription_settings SET seed = peer -> 'seed', paused = false
     WHERE id = (replicate.find_link((peer ->> 'node')::int)).subscription_id AND seed IS NULL;
    SELECT NULL::jsonb;
$$;

-- Returns NULL unless every other peer has begun to deliver here.
CREATE FUNCTION replicate.seeds_of_peers(link replicate.linked_nodes) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM replicate.other_peers(link)) THEN
        RETURN '{}';
    ELSIF to_regclass('replicate.subscriber_positions') IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT jsonb_object_agg(o.node, jsonb_build_object('lsn', p.lsn, 'schema_lsn', p.schema_lsn, 'tables',
                       ARRAY(SELECT t FROM replicate.subscriber_tables t WHERE t.token = o.token)))
              FROM replicate.other_peers(link) o LEFT JOIN replicate.subscriber_positions p USING (token)
            HAVING bool_and(p.schema_lsn IS NOT NULL));
END
$$;

-- These two run on the new node.
CREATE FUNCTION replicate.take_versions(page jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH added AS (
        INSERT INTO replicate.row_versions
        SELECT to_regclass(name), key, stamp, node, state, stamp
          FROM jsonb_to_recordset(page -> 'versions') v(name text, key bytea, stamp bigint, node int, state "char")
         WHERE to_regclass(name) IS NOT NULL
        RETURNING stamp)
    SELECT replicate.advance_clock(max(stamp), true) FROM added;
    SELECT NULL::jsonb;
$$;

CREATE FUNCTION replicate.open_peer(description jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes := replicate.find_link((description ->> 'sender')::int);
    scope jsonb := description -> 'publication';
    seed jsonb;
BEGIN
    IF link.is_open OR NOT replicate.can_open(link) THEN
        RETURN to_jsonb(link.is_open);
    END IF;
    PERFORM set_config('replicate.receiving_from', link.node::text, true);
    PERFORM replicate.begin_administration(), replicate.advance_clock((description ->> 'stamp')::bigint, false);
    UPDATE replicate.writer_publications SET is_open = true, horizon = (description ->> 'horizon')::bigint
     WHERE publication_id = link.publication_id;
    UPDATE replicate.publication_settings
       SET whole_database = (scope #> '{publication, whole_database}')::boolean,
           schemas = replicate.find_all_defined('schema', scope #> '{publication, schemas}'),
           tables = replicate.find_all_defined('table', scope #> '{publication, tables}')
     WHERE id = link.publication_id;
    PERFORM replicate.restore_tables(link.publication_id, scope);

    seed := replicate.present_seed(link) || jsonb_build_object('schema_lsn', pg_current_wal_insert_lsn());
    PERFORM replicate.create_return(link.node, link.name, description ->> 'return_dsn',
                                    (description ->> 'return_token')::uuid, seed);
    PERFORM replicate.link_peer(link, peer, seed) FROM jsonb_array_elements(description -> 'peers') peer;
    RETURN 'true';
END
$$;

CREATE FUNCTION replicate.send_versions(link replicate.linked_nodes) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET bytea_output = hex AS $$
    SELECT count(replicate.call_linked(link, 'take_versions', jsonb_build_object('versions', page))) FROM (
        SELECT jsonb_agg(v) FROM (
            SELECT replicate.qualified_name(relid) AS name, key, stamp, node, state,
                   row_number() OVER () / 20000 AS number
              FROM replicate.row_versions
             WHERE relid IN (SELECT relid FROM replicate.writable_tables WHERE publication_id = link.publication_id)) v
         GROUP BY number) p(page)
$$;

CREATE FUNCTION replicate.describe_peer(link replicate.linked_nodes) RETURNS jsonb LANGUAGE sql STABLE
    RETURN (SELECT jsonb_build_object('node', (link).node, 'name', (link).name, 'dsn', dsn)
              FROM replicate.subscription_settings WHERE id = (link).subscription_id);

CREATE FUNCTION replicate.is_openable(argument jsonb) RETURNS jsonb LANGUAGE sql
    RETURN (SELECT CASE WHEN is_open THEN '"open"' ELSE to_jsonb(replicate.can_open(l)) END
              FROM replicate.find_link((argument ->> 'sender')::int) l);

CREATE FUNCTION replicate.complete_join(link replicate.linked_nodes) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    readiness jsonb := replicate.call_linked(link, 'is_openable', '{}');
    seeds jsonb := (SELECT l.seeds FROM replicate.writer_links l WHERE node = link.node);
BEGIN
    IF readiness = 'false' THEN
        RETURN false;
    ELSIF readiness = 'true' THEN
        PERFORM replicate.send_versions(link);
        IF NOT replicate.call_linked(link, 'open_peer', replicate.describe_node(link.subscription_id, NULL)
               || jsonb_build_object('stamp', replicate.next_stamp(), 'horizon', link.horizon, 'peers',
                      ARRAY(SELECT replicate.describe_peer(o) FROM replicate.other_peers(link) o)))::boolean THEN
            RETURN false;
        END IF;
    END IF;
    PERFORM replicate.call_linked(o, 'start_peer',
                                  jsonb_build_object('node', link.node, 'seed', seeds -> o.node::text))
       FROM replicate.other_peers(link) o;
    RETURN true;
END
$$;

-- Takes one step, and returns whether it was the last.  Peers that have one sponsor join one by one.
CREATE FUNCTION replicate.advance_peer(link replicate.linked_nodes, shown pg_lsn) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    positions jsonb;
BEGIN
    IF link.state = 'copying' THEN
        PERFORM replicate.hold_receivers(link.publication_id);
        UPDATE replicate.writer_links SET state = 'announcing' WHERE node = link.node AND NOT EXISTS (
            SELECT FROM replicate.writer_links
             WHERE publication_id = link.publication_id AND state IN ('announcing', 'joining'));
    ELSIF link.state = 'announcing' THEN
        PERFORM replicate.call_linked(o, 'expect_peer', replicate.describe_peer(link))
           FROM replicate.other_peers(link) o;
        PERFORM replicate.hold_receivers(link.publication_id);
        positions := replicate.seeds_of_peers(link);
        UPDATE replicate.writer_links
           SET state = 'joining', seeds = positions, forwards_until = pg_current_wal_insert_lsn()
         WHERE node = link.node AND positions IS NOT NULL;
    ELSIF link.state = 'open' THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state',
            format('peer "%s" has left, or has been restored to before it joined', link.name),
            'Drop it, and add it again with init => ''nosync''.');
    END IF;
    RETURN link.state = 'joining' AND shown >= link.forwards_until AND replicate.complete_join(link);
END
$$;

-- Runs on each of the peers that stay.  One that has itself been dropped has no say.
CREATE FUNCTION replicate.forget_peer(peer jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.drop_link(l) FROM replicate.linked_nodes l
     WHERE node = (peer ->> 'node')::int AND (peer ->> 'sender')::int IN (SELECT node FROM replicate.writer_links);
    SELECT NULL::jsonb;
$$;

CREATE FUNCTION replicate.abandon_peer(link replicate.linked_nodes) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE WARNING 'the last changes of peer "%" may have reached only some of the others', link.name
        USING HINT = 'Validate the subscriptions to those that stay, and resync what differs.';
    PERFORM replicate.dismiss_linked(link);
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'could not tell peer "%": %', link.name, SQLERRM
        USING HINT = 'If it comes back, drop its peers and its publication there.';
END
$$;

CREATE FUNCTION replicate.reopen_peer(link replicate.linked_nodes) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.call_linked(link, 'close_node', '{"reopens": true}');
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'peer "%" may refuse writes until it has been dropped: %', link.name, SQLERRM;
END
$$;

-- What it has written so far is taken first.
CREATE FUNCTION replicate.release_peer(link replicate.linked_nodes, force boolean, timeout interval) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.call_linked(link, 'close_node', '{}');
    PERFORM replicate.call_linked(link, 'flush_node',
                                  jsonb_build_object('timeout', CASE WHEN force THEN '0' ELSE timeout END));
    PERFORM replicate.dismiss_linked(link);
EXCEPTION WHEN OTHERS OR query_canceled THEN
    IF force AND SQLSTATE <> '57014' THEN
        PERFORM replicate.abandon_peer(link);
        RETURN;
    END IF;
    PERFORM replicate.reopen_peer(link);
    PERFORM replicate.fail(SQLSTATE, format('could not take the last changes of peer "%s"', link.name),
                           'Try again, or pass force => true if it is gone for good.', SQLERRM);
END
$$;

CREATE FUNCTION replicate.drop_peer(
    publication text, name text, force boolean DEFAULT false, timeout interval DEFAULT '1 min')
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes := (
        SELECT l FROM replicate.linked_nodes l
         WHERE l.publication_id = (replicate.find_publication(publication)).id AND l.name = drop_peer.name
           AND role = 'peer');
BEGIN
    PERFORM replicate.require_trust('drop a peer'), replicate.require_lone_call('drop_peer'),
            replicate.deadline(timeout);
    PERFORM replicate.fail('undefined_object', format('publication "%s" has no peer "%s"', publication, name),
                           'The peers are listed in replicate.nodes. A node is dropped from one of the others.')
      WHERE link.node IS NULL;
    PERFORM replicate.release_peer(link, force IS TRUE, timeout);
    PERFORM replicate.call_linked(o, 'forget_peer', replicate.describe_peer(link)) FROM replicate.other_peers(link) o;
    PERFORM replicate.drop_link(link);
END
$$;
COMMENT ON FUNCTION replicate.drop_peer IS
    'Takes a peer''s last changes, and removes it from all the others. It keeps its rows.';
