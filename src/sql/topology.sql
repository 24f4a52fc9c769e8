-- The nodes and links around this database, as a diagram.

/*
 * A node is named by its node_id(), or else by how its publisher reaches it.  Several nodes may tell of
 * one link, and the one with the least distance knows best.
 */
CREATE TYPE replicate.topology_link AS (
    id text, distance int, source text, source_label text, target text, target_label text, name text,
    state text);

-- Tokens are not for all who may see the status.
CREATE FUNCTION replicate.link_id(token uuid) RETURNS text LANGUAGE sql IMMUTABLE
RETURN encode(sha256(uuid_send(token)), 'hex');

-- Calls survey() on a subscriber.  Returns NULL if that has no such function for us.
CREATE FUNCTION replicate.ask_survey(dsn text, needs_password boolean, visited text[], deadline timestamptz)
RETURNS text LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_ask_survey';

CREATE FUNCTION replicate.try_survey(s replicate.subscription_settings, visited text[], deadline timestamptz)
RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    answer jsonb;
BEGIN
    answer := replicate.ask_survey(s.dsn, s.needs_password, visited, deadline);
    RETURN jsonb_build_object('node', answer ->> 'node', 'label', answer ->> 'label', 'links', ARRAY(
        SELECT l FROM jsonb_populate_recordset(NULL::replicate.topology_link, answer -> 'links') l));
EXCEPTION WHEN OTHERS THEN
    RETURN NULL;
END
$$;

-- A pull subscriber has given its server_identity() for an address.
CREATE FUNCTION replicate.outgoing_link(s replicate.subscription_settings, state text, answer jsonb)
RETURNS replicate.topology_link LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.link_id(s.token), 0, replicate.node_id(), replicate.node_label(),
           coalesce(answer ->> 'node', replicate.node_id(puller), replicate.node_id() || address, s.name),
           CASE WHEN s.pulled_by IS NULL THEN address
                ELSE coalesce(answer ->> 'label',
                              regexp_replace(puller, '.*?, host (.*?), port (\d+),.*$', '\1:\2'), s.name) END,
           format('%s (%s%s)', s.name, p.name, CASE WHEN s.pulled_by IS NOT NULL THEN ', pulled' END), state
      FROM replicate.offered_publications p, LATERAL (
           SELECT CASE WHEN s.pulled_by IS NULL THEN coalesce(s.address, replicate.redact(s.dsn)) END,
                  CASE WHEN s.pulled_by IS NOT NULL THEN substring(s.address FROM '^(.*), role \d+$') END
           ) a(address, puller)
     WHERE p.id = s.publication_id
$$;

-- The subscriptions of this database, and what their subscribers tell by the deadline.
CREATE FUNCTION replicate.downstream_links(visited text[], deadline timestamptz)
RETURNS SETOF replicate.topology_link LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    may_ask CONSTANT boolean := NOT EXISTS (SELECT FROM replicate.server_fault);
    answers jsonb := '{}';
    link record;
BEGIN
    FOR link IN
        SELECT s AS settings, coalesce(s.address, s.dsn) AS address, state,
               state = 'expired' OR NOT replicate.is_connected(s.dsn)
                   OR coalesce(waiting_for, '') ~ '^the network' AS is_away
          FROM replicate.subscription_settings s JOIN replicate.active_status ON subscription = s.name
         ORDER BY s.name
    LOOP
        IF may_ask AND NOT link.is_away AND NOT answers ? link.address AND clock_timestamp() < deadline THEN
            answers := answers || jsonb_build_object(link.address,
                                                     replicate.try_survey(link.settings, visited, deadline));
            RETURN QUERY SELECT * FROM jsonb_populate_recordset(
                NULL::replicate.topology_link, answers -> link.address -> 'links');
        END IF;
        RETURN NEXT replicate.outgoing_link(link.settings, link.state, answers -> link.address);
    END LOOP;
END
$$;

-- Those between a publisher and its remote distributor, of which this database may be either.
CREATE FUNCTION replicate.distribution_links() RETURNS SETOF replicate.topology_link
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.link_id(token), 0, coalesce(upstream ->> 'node', origin),
           coalesce(upstream ->> 'label', replicate.redact(dsn)), replicate.node_id(), replicate.node_label(),
           format('publisher %s', name), h.state
      FROM replicate.publisher_settings p JOIN replicate.capture_health h ON h.publisher = p.id
      LEFT JOIN replicate.remote_upstreams u ON u.publisher = p.id
    UNION ALL
    SELECT replicate.link_id(distributor_token), 1, replicate.node_id(), replicate.node_label(),
           replicate.link_id(distributor_token), distributor, 'distributor', h.state
      FROM replicate.capture_settings, replicate.capture_health h
     WHERE distributor IS NOT NULL AND h.publisher = 0
$$;

-- A subscriber cannot ask its publishers.  It sees if an agent holds the lock of apply/position.c.
CREATE FUNCTION replicate.upstream_links() RETURNS SETOF replicate.topology_link
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT DISTINCT ON (node, subscription)
           replicate.link_id(token), 1, node, label, replicate.node_id(), replicate.node_label(), subscription,
           CASE WHEN EXISTS (
               SELECT FROM pg_locks JOIN pg_database d ON d.oid = database
                WHERE datname = current_database() AND locktype = 'advisory'
                  AND (classid, objid) = (1919250540, hashtext(token::text)::oid))
           THEN 'connected' ELSE 'not connected' END
      FROM replicate.incoming_links() WITH ORDINALITY
      JOIN jsonb_to_recordset(replicate.read_records('subscriber_positions')::jsonb) p(token uuid, epoch bigint)
           USING (token)
     WHERE epoch < 9223372036854775807
     ORDER BY node, subscription, ordinality
$$;

CREATE FUNCTION replicate.earlier_links() RETURNS SETOF replicate.topology_link
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.link_id(token), 2, node, label, subscriber, NULL, subscription, NULL
      FROM replicate.links_of(replicate.own_upstream())
$$;

-- What this database knows and can find out in time.  The nodes that have asked on the way are not asked back.
CREATE FUNCTION replicate.survey(visited text[], timeout interval) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT jsonb_build_object('node', own, 'label', replicate.node_label(), 'links', ARRAY(
               SELECT l FROM (
                   SELECT * FROM replicate.downstream_links(visited || own, replicate.deadline(timeout))
                   UNION ALL SELECT * FROM replicate.distribution_links()
                   UNION ALL SELECT * FROM replicate.upstream_links()
                   UNION ALL SELECT * FROM replicate.earlier_links()) l
                WHERE own <> ALL (visited)))
      FROM replicate.node_id() own
$$;

-- Within quotes, Mermaid still reads HTML, Markdown, icons and some of its keywords.
CREATE FUNCTION replicate.mermaid_string(text) RETURNS text LANGUAGE sql IMMUTABLE
SET search_path = pg_catalog, pg_temp AS $$
    SELECT '"' || coalesce(string_agg(coalesce('#' || ascii(m[1]) || ';', m[2]), '' ORDER BY n), ' ') || '"'
      FROM regexp_matches($1 COLLATE "C", '([\u0001-\u001f!-''*+;-@[-^`{-\u009f\u00b0\u00b6\u2028\u2029]'
               '|(?=direction\s|style|classDef|fa[a-z]?:fa|://|www\.).|^[ -]|(?<=^\d+)[.)](?= )'
               '|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9]))|(.)', 'g') WITH ORDINALITY r(m, n)
$$;

CREATE FUNCTION replicate.topology(timeout interval DEFAULT '3 s') RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH here AS MATERIALIZED (SELECT replicate.survey('{}', timeout) AS survey),
         told AS (SELECT l.*
                    FROM here, jsonb_populate_recordset(NULL::replicate.topology_link, survey -> 'links') l),
         links AS (SELECT DISTINCT ON (id) * FROM told ORDER BY id, distance),
         labels(node, rank, label) AS (
             SELECT survey ->> 'node', 0, survey ->> 'label' FROM here
             UNION ALL SELECT target, 1 + distance, target_label FROM links
             UNION ALL SELECT source, 4, source_label FROM links),
         nodes AS (
             SELECT node, label, row_number() OVER (ORDER BY rank > 0, label COLLATE "C", node) AS number
               FROM (SELECT DISTINCT ON (node) * FROM labels ORDER BY node, label IS NULL, rank, label) l)
    SELECT concat_ws(E'\n    ', 'flowchart LR',
        (SELECT string_agg(format('n%s[(%s)]', number, replicate.mermaid_string(label)),
                           E'\n    ' ORDER BY number) FROM nodes),
        (SELECT string_agg(format('n%s %s|%s| n%s', s.number,
                                  CASE WHEN state IN ('paused', 'retrying', 'stopped', 'expired',
                                                      'not connected') THEN '-.->' ELSE '-->' END,
                                  replicate.mermaid_string(concat_ws(': ', name, state)), t.number),
                           E'\n    ' ORDER BY s.number, t.number, name COLLATE "C")
           FROM links JOIN nodes s ON s.node = source JOIN nodes t ON t.node = target),
        'style n1 stroke-width:3px')
$$;
COMMENT ON FUNCTION replicate.topology IS
    'The nodes and links around this database, with their states, as a Mermaid diagram.';
