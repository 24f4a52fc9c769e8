-- The publishers that this database distributes for, and what it knows of them while they are down.

CREATE TABLE replicate.publisher_settings (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE,
    dsn text NOT NULL,
    -- Its replicate.origin()
    origin text NOT NULL UNIQUE,
    -- Tells this distributor from others
    token uuid NOT NULL DEFAULT gen_random_uuid(),
    sync_with_backup boolean NOT NULL DEFAULT false
);

CREATE TABLE replicate.publisher_state (
    id int PRIMARY KEY REFERENCES replicate.publisher_settings ON DELETE CASCADE,
    added_in xid8 NOT NULL DEFAULT pg_current_xact_id(),
    -- The start of the run that the queue is known to fit, and all runs so far: see recovery/30_lineage.sql
    run timestamptz,
    lineage jsonb NOT NULL DEFAULT '[]',
    -- The epoch at which it was found to have lost what is queued
    rewound_in bigint,
    -- What is known of its publications was read between these
    described_after pg_lsn,
    described_lsn pg_lsn,
    digest text,
    -- Differs after each administrative call there
    administered text
);

CREATE TABLE replicate.remote_publications (
    id int PRIMARY KEY DEFAULT nextval('replicate.publication_settings_id_seq'),
    publisher int NOT NULL REFERENCES replicate.publisher_settings ON DELETE CASCADE,
    source_id int NOT NULL,
    name text NOT NULL,
    kind text NOT NULL,
    replicate_ddl boolean NOT NULL,
    min_retention interval NOT NULL,
    max_retention interval NOT NULL,
    sync_with_backup boolean NOT NULL,
    has_joins boolean NOT NULL,
    articles_stamp bigint NOT NULL,
    -- The rows of published_sequences()
    sequences jsonb NOT NULL,
    -- It stays for the sake of its subscriptions.
    is_dropped boolean NOT NULL DEFAULT false,
    UNIQUE (publisher, source_id, name)
);

CREATE TYPE replicate.offered_article AS (
    id bigint, relid oid, name text, target text, version bigint, init text, has_parameters boolean,
    ignores_rows boolean);

CREATE TABLE replicate.remote_articles (
    publication_id int REFERENCES replicate.remote_publications ON DELETE CASCADE,
    LIKE replicate.offered_article,
    rewritten_at timestamptz,
    PRIMARY KEY (publication_id, relid)
);

-- A filter is as the publisher has it.  dialect is NULL unless all its parts are built in.
CREATE TABLE replicate.remote_versions (
    publisher int REFERENCES replicate.publisher_settings ON DELETE CASCADE,
    id bigint,
    options replicate.article_options NOT NULL,
    dialect text,
    -- The OID of replicate.parameter() there
    parameter oid NOT NULL,
    PRIMARY KEY (publisher, id)
);

-- No queued row has used a later value.  stored_at is an LSN of this server.
CREATE TABLE replicate.remote_sequences (
    publisher int REFERENCES replicate.publisher_settings ON DELETE CASCADE,
    relid oid,
    value bigint NOT NULL,
    is_called boolean NOT NULL,
    logged_at pg_lsn NOT NULL,
    stored_at pg_lsn NOT NULL,
    PRIMARY KEY (publisher, relid)
) WITH (fillfactor = 50);

-- On a publisher with a distributor: DDL that is left to the DBA may have changed these tables' values.
CREATE TABLE replicate.table_rewrites (relid oid PRIMARY KEY, rewritten_at timestamptz NOT NULL);

ANALYZE replicate.publisher_settings, replicate.publisher_state, replicate.remote_publications,
    replicate.remote_articles, replicate.remote_versions, replicate.remote_sequences, replicate.table_rewrites;

-- Physical copies of a database share this.
CREATE FUNCTION replicate.origin() RETURNS text LANGUAGE sql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (SELECT system_identifier || '/' || oid FROM pg_catalog.pg_control_system(), pg_catalog.pg_database
         WHERE datname = current_database());

-- What can be subscribed to here.  source_id is the publisher's own id.
CREATE VIEW replicate.offered_publications AS
SELECT id, 0 AS publisher, id AS source_id, name, kind, replicate_ddl, min_retention, max_retention,
       sync_with_backup,
       id IN (SELECT publication_id FROM replicate.article_settings WHERE (options).join_parent IS NOT NULL)
           AS has_joins,
       false AS is_dropped, replicate.origin(), NULL::text AS publisher_name
  FROM replicate.publication_settings
UNION ALL
SELECT r.id, publisher, source_id, r.name, kind, replicate_ddl, min_retention, max_retention,
       r.sync_with_backup, has_joins, is_dropped, origin, p.name
  FROM replicate.remote_publications r JOIN replicate.publisher_settings p ON p.id = publisher;

CREATE FUNCTION replicate.find_publisher(name text) RETURNS replicate.publisher_settings
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publisher replicate.publisher_settings;
BEGIN
    SELECT * INTO publisher FROM replicate.publisher_settings p WHERE p.name = find_publisher.name;
    IF NOT FOUND THEN
        PERFORM replicate.fail('undefined_object', format('publisher "%s" does not exist', name),
                               'The publishers are listed in replicate.publishers.');
    END IF;
    RETURN publisher;
END
$$;

CREATE FUNCTION replicate.publisher_of(publication int) RETURNS int LANGUAGE sql STABLE
RETURN coalesce((SELECT publisher FROM replicate.remote_publications WHERE id = publication), 0);

-- Is the queue of this database's publications elsewhere?
CREATE FUNCTION replicate.is_distributed() RETURNS boolean LANGUAGE sql STABLE
RETURN (SELECT distributor IS NOT NULL FROM replicate.capture_settings);

-- Those of a remote distributor are not known.
CREATE FUNCTION replicate.may_have_subscribers(publication int) RETURNS boolean LANGUAGE sql STABLE
RETURN replicate.is_distributed()
    OR EXISTS (SELECT FROM replicate.subscription_settings WHERE publication_id = publication);

-- Returns the first value of a query on a publisher.  One that writes commits with the caller.
CREATE FUNCTION replicate.ask_publisher(
    publisher int, query text, parameters text[] DEFAULT '{}', writes boolean DEFAULT false)
RETURNS text LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_ask_publisher';

-- The same where a publication is.  $1 is its id there, and the parameters follow.
CREATE FUNCTION replicate.ask_publication(publication int, query text, parameters text[] DEFAULT '{}')
RETURNS text LANGUAGE sql
RETURN (SELECT replicate.ask_publisher(publisher, query, source_id::text || parameters)
          FROM replicate.offered_publications WHERE id = publication);

-- What a publisher needs to know of a subscription to list its articles.
CREATE TYPE replicate.terms AS (publication int, init text, last_initial_article bigint);
