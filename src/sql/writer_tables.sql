-- The configuration and state of publications that several nodes write.  See the folder writers.

CREATE FUNCTION replicate.new_node() RETURNS int LANGUAGE sql
    RETURN 1 + abs(hashtext(gen_random_uuid()::text) % 2000000000);

-- The resolver and tracking of a table and all that descends from it, or under relid 0 of the rest.
CREATE TABLE replicate.writer_rules (
    publication_id int REFERENCES replicate.publication_settings ON DELETE CASCADE,
    relid          oid,
    -- One of resolver_names(), with the function or the columns that it has been given
    resolver       text,
    function       oid,
    columns        int2[],
    tracking       text,
    PRIMARY KEY (publication_id, relid)
);

-- This node's part in a publication, for as long as it is linked with another.
CREATE TABLE replicate.writer_publications (
    publication_id int PRIMARY KEY,
    role           text NOT NULL CHECK (role IN ('hub', 'site', 'peer')),
    node           int NOT NULL UNIQUE DEFAULT replicate.new_node(),
    node_name      text NOT NULL,
    -- How the other peers reach this one
    dsn            text,
    -- Until then its tables refuse writes.
    is_open        boolean NOT NULL,
    -- No change up to this stamp is still to come, and the versions up to it have been cleaned up.
    horizon        bigint NOT NULL DEFAULT 0
);

-- The nodes that this one exchanges changes with.
CREATE TABLE replicate.writer_links (
    node            int PRIMARY KEY DEFAULT replicate.new_node(),
    publication_id  int NOT NULL,
    name            text NOT NULL,
    -- Our subscription to that node, and the token of its subscription to us
    subscription_id int UNIQUE,
    token           uuid NOT NULL DEFAULT gen_random_uuid(),
    -- We have brought it in, and it reaches us by return_dsn.
    is_sponsor      boolean NOT NULL DEFAULT false,
    return_dsn      text,
    -- See writers/50_peers.sql, and for a site replicate.release_site().
    state           text NOT NULL CHECK (state IN ('copying', 'announcing', 'joining', 'open', 'leaving', 'left')),
    forwards_until  pg_lsn,
    seeds           jsonb,
    updates         text NOT NULL DEFAULT 'queued',
    priority        numeric NOT NULL DEFAULT 0
);

-- How far each link has got: see writers/60_reports.sql.  Only agents write this.
CREATE TABLE replicate.link_progress (
    node           int PRIMARY KEY,
    heard          bigint NOT NULL DEFAULT 0,
    echoed         bigint NOT NULL DEFAULT 0,
    is_busy        boolean NOT NULL DEFAULT false,
    promised       bigint NOT NULL DEFAULT 0,
    promised_heard bigint NOT NULL DEFAULT 0,
    promised_xid   xid8,
    promised_lsn   pg_lsn,
    -- Why the site's changes do not arrive, if that may pass
    upload_error   text
);

-- See conflict/version.c, which knows the order of the columns.
CREATE TABLE replicate.row_versions (
    relid      oid NOT NULL,
    key        bytea NOT NULL,
    stamp      bigint NOT NULL,
    node       int NOT NULL,
    state      "char" NOT NULL,
    changed_at bigint NOT NULL
);
CREATE INDEX ON replicate.row_versions (relid, key, stamp, node, state) WITH (deduplicate_items = off);

-- All the names that tables (parent 0) and columns have had, under which changes may still arrive.
CREATE TABLE replicate.writer_names (
    publication_id int,
    parent         oid,
    name           text,
    relid          oid NOT NULL,
    attnum         int2 NOT NULL,
    noted_in       xid8 NOT NULL DEFAULT pg_current_xact_id(),
    -- The stamp at which it was given up
    until          bigint,
    -- What the rows got when the column was added: an array of one value, or NULL for its default
    fill           text[],
    PRIMARY KEY (publication_id, parent, name)
);
CREATE INDEX ON replicate.writer_names (relid, attnum);

-- The primary key that each table's versions go by
CREATE TABLE replicate.writer_keys (relid oid PRIMARY KEY, signature text NOT NULL);

-- On a site, the hub's OID of each table that takes writes.
CREATE TABLE replicate.site_tables (
    publication_id int,
    source         oid,
    relid          oid NOT NULL,
    PRIMARY KEY (publication_id, source)
);

-- See conflict/immediate.c.  A transaction with queued_at was not prepared on the hub.
CREATE TABLE replicate.site_commits (
    node      int,
    stamp     bigint,
    queued_at timestamptz,
    PRIMARY KEY (node, stamp)
);
CREATE INDEX ON replicate.site_commits (node, queued_at) WHERE queued_at IS NOT NULL;

-- The sequences whose bounds are this node's share.  One of size 0 waits for its first.
CREATE TABLE replicate.sequence_ranges (
    relid          oid PRIMARY KEY,
    publication_id int NOT NULL,
    size           numeric NOT NULL,
    -- Set once the bounds are no longer the user's
    low            bigint,
    high           bigint,
    -- On the node that has created it, the limit of the type at which slices were given
    ceiling        bigint
);

-- On a hub, the ranges that its sites have last reported
CREATE TABLE replicate.site_ranges (relid oid, node int, span numrange NOT NULL, PRIMARY KEY (relid, node));

ALTER TABLE replicate.conflict_log ADD local_node text, ADD remote_node text, ADD rule text,
    ADD relid oid, ADD node int,
    -- For each row that exists, the part of it whose nulls are JSON values and not NULL
    ADD local_nulls json, ADD remote_nulls json;

CREATE VIEW replicate.linked_nodes AS
SELECT l.node, l.name, publication_id, subscription_id, l.token, is_sponsor, state, updates, priority,
       coalesce(forwards_until, CASE WHEN role = 'peer' AND is_sponsor THEN 'FFFFFFFF/FFFFFFFF'::pg_lsn END)
           AS forwards_until,
       role, w.node AS own_node, w.node_name AS own_name, is_open, horizon, p.kind
  FROM replicate.writer_links l JOIN replicate.writer_publications w USING (publication_id)
  JOIN replicate.publication_settings p ON p.id = publication_id;

-- The subscriptions that take this node's changes back to its publishers
CREATE VIEW replicate.uploads AS
SELECT subscription_id AS id FROM replicate.linked_nodes WHERE subscription_id IS NOT NULL AND role = 'site';

-- Their changes exist nowhere else, and the other node's rows are as good as ours.
CREATE VIEW replicate.subscriptions_among_equals AS
SELECT subscription_id AS id FROM replicate.linked_nodes
 WHERE subscription_id IS NOT NULL AND (role = 'site' OR role = 'peer' AND state IN ('joining', 'open'));

CREATE FUNCTION replicate.resolver_text(r replicate.writer_rules) RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN (r).function IS NOT NULL THEN
                (SELECT format('%s.%I', pronamespace::regnamespace, proname) FROM pg_catalog.pg_proc
                  WHERE oid = (r).function)
            WHEN (r).columns IS NOT NULL THEN
                (SELECT format('%s(%s)', (r).resolver, string_agg(quote_ident(attname), ', ' ORDER BY attnum))
                   FROM pg_catalog.pg_attribute
                  WHERE attrelid = (r).relid AND attnum = ANY ((r).columns) AND NOT attisdropped)
            ELSE (r).resolver END;

ANALYZE replicate.writer_rules, replicate.writer_publications, replicate.writer_links, replicate.link_progress,
    replicate.sequence_ranges;
