/*
 * Where the rows of this database's tables come from, so that none is sent back there.
 *
 * Each agent tells its subscriber which node it speaks for, and what lies upstream of the tables
 * that it sends: see apply/sources.c.  An upstream is a JSON object of two lists:
 *
 *   links   the "token" and "subscription" of each link on the way, the "node" and "label" of its
 *           publisher, and the node of its "subscriber"
 *   tables  that the rows of table "relid" have been in table "source" of the publisher of "token"
 */

-- Unlike origin(), this differs between a database and its physical copy.
CREATE FUNCTION replicate.node_id(identity text DEFAULT replicate.server_identity()) RETURNS text
LANGUAGE sql STABLE
RETURN encode(substr(sha256(convert_to(identity, getdatabaseencoding())), 1, 16), 'hex');

CREATE FUNCTION replicate.node_label() RETURNS text LANGUAGE sql STABLE
RETURN format('%s:%s/%s', substring(replicate.server_identity() FROM 'host (.*?), port'),
              current_setting('port'), current_database());

-- The rows of a table that this database has as a subscriber, as JSON, read with its owner's rights.
CREATE FUNCTION replicate.read_records(table_name text) RETURNS text
LANGUAGE c STRICT STABLE AS 'MODULE_PATHNAME', 'replicate_read_records';

CREATE TYPE replicate.upstream_link AS (token uuid, subscription text, node text, label text, subscriber text);
CREATE TYPE replicate.upstream_table AS (relid oid, token uuid, source oid);

CREATE FUNCTION replicate.links_of(upstream jsonb) RETURNS SETOF replicate.upstream_link
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM jsonb_populate_recordset(NULL::replicate.upstream_link, upstream -> 'links');
END;

CREATE FUNCTION replicate.tables_of(upstream jsonb) RETURNS SETOF replicate.upstream_table
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM jsonb_populate_recordset(NULL::replicate.upstream_table, upstream -> 'tables');
END;

-- The links that lead straight here.  One that goes both ways has no upstream.
CREATE FUNCTION replicate.incoming_links()
RETURNS TABLE (token uuid, subscription text, node text, label text, upstream jsonb)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM jsonb_to_recordset(replicate.read_records('subscriber_sources')::jsonb)
                  s(token uuid, subscription text, node text, label text, upstream jsonb)
$$;

-- For each table that takes replicated rows: the link that brings them, and from which table.
CREATE FUNCTION replicate.fed_tables() RETURNS SETOF replicate.upstream_table
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT unnest(CASE relkind WHEN 'p' THEN ARRAY(SELECT replicate.descendants(ARRAY[c.oid]))
                               ELSE ARRAY[c.oid] END), token, relid
      FROM jsonb_to_recordset(replicate.read_records('subscriber_tables')::jsonb)
           t(token uuid, relid oid, target text, has_left boolean)
      JOIN pg_class c ON c.oid = to_regclass(target) AND NOT has_left
$$;

-- The upstream of all of this database's tables, with its own "node" and "label".
CREATE FUNCTION replicate.own_upstream() RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET enable_nestloop = off AS $$
    WITH incoming AS (SELECT * FROM replicate.incoming_links() WHERE upstream IS NOT NULL),
         fed AS (SELECT * FROM replicate.fed_tables() WHERE token IN (SELECT token FROM incoming)),
         earlier AS MATERIALIZED (SELECT i.token AS via, t.* FROM incoming i, replicate.tables_of(upstream) t),
         tables AS (TABLE fed
                    UNION
                    SELECT fed.relid, e.token, e.source
                      FROM fed JOIN earlier e ON (e.via, e.relid) = (fed.token, fed.source)),
         links AS (SELECT token, subscription, node, label, replicate.node_id() AS subscriber FROM incoming
                   UNION
                   SELECT l.* FROM incoming, replicate.links_of(upstream) l)
    SELECT jsonb_build_object(
               'node', replicate.node_id(), 'label', replicate.node_label(),
               'links', ARRAY(SELECT l FROM links l WHERE token IN (SELECT token FROM tables) ORDER BY l),
               'tables', ARRAY(SELECT t FROM tables t ORDER BY t))
$$;

-- What each remote publisher's own_upstream() was when its last changes were read
CREATE TABLE replicate.remote_upstreams (
    publisher int PRIMARY KEY REFERENCES replicate.publisher_settings ON DELETE CASCADE,
    upstream jsonb NOT NULL
);

-- Those whose subscribers write too are meant to go round, and see to it that no change comes back.
CREATE VIEW replicate.two_way_subscriptions AS
SELECT subscription_id AS id FROM replicate.writer_links WHERE subscription_id IS NOT NULL;

/*
 * What a subscription's subscriber is to be told.  The suspects are NULL unless some table here is fed.
 * They include the tables that are not published, since those may have left while changes are queued.
 */
CREATE FUNCTION replicate.sources_of(subscription int)
RETURNS TABLE (node text, label text, upstream jsonb, suspects jsonb)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET enable_nestloop = off AS $$
DECLARE
    publication CONSTANT int := (SELECT publication_id FROM replicate.subscription_settings
                                  WHERE id = subscription);
    sender CONSTANT int := replicate.publisher_of(publication);
    whole CONSTANT jsonb := CASE sender WHEN 0 THEN replicate.own_upstream() ELSE (
        SELECT r.upstream FROM replicate.remote_upstreams r WHERE publisher = sender) END;
BEGIN
    node := whole ->> 'node';
    label := whole ->> 'label';
    IF subscription IN (TABLE replicate.two_way_subscriptions) THEN
        upstream := NULL;
    ELSIF whole -> 'tables' = '[]' THEN
        upstream := '{}';
    ELSE
        WITH tables AS (SELECT t.*, name, target FROM replicate.tables_of(whole) t
                          LEFT JOIN replicate.offered_articles(publication) USING (relid)),
             sent AS (SELECT relid, token, source FROM tables WHERE target IS NOT NULL)
        SELECT jsonb_build_object('tables', ARRAY(SELECT t FROM sent t ORDER BY t), 'links', ARRAY(
                   SELECT l FROM replicate.links_of(whole) l WHERE token IN (SELECT token FROM sent))),
               jsonb_build_object('tables', ARRAY(SELECT t FROM tables t), 'links', ARRAY(
                   SELECT to_jsonb(l) - 'label' FROM replicate.links_of(whole) l))
          INTO upstream, suspects;
    END IF;
    RETURN QUERY SELECT node, label, upstream, suspects WHERE whole IS NOT NULL;
END
$$;

CREATE FUNCTION replicate.check_for_loop(subscription int) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_check_for_loop';

-- If the subscriber cannot be asked now, the agent finds the loop before it commits anything there.
CREATE FUNCTION replicate.require_no_loop(subscription int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.check_for_loop(subscription) WHERE NOT EXISTS (SELECT FROM replicate.server_fault);
EXCEPTION WHEN connection_exception THEN
    NULL;
END
$$;

-- This and the next are called by the agents that deliver to this database, whatever their role.
CREATE FUNCTION replicate.is_sender(node text, link uuid) RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN node = replicate.node_id()
   AND (EXISTS (SELECT FROM replicate.subscription_settings WHERE link IN (token, loader_token))
        OR (SELECT distributor IS NOT NULL FROM replicate.capture_settings));

-- Has this database's own agents pass the news on without waiting for a change.
CREATE FUNCTION replicate.announce_sources() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN replicate.announce_ddl(false);
