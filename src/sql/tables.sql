\echo Use "CREATE EXTENSION replicate" to load this file. \quit

-- Whoever can put objects into the schema could have our SECURITY DEFINER functions call them.
DO $$
BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_namespace n
                WHERE nspname = 'replicate'
                  AND EXISTS (SELECT FROM pg_catalog.aclexplode(coalesce(nspacl, pg_catalog.acldefault('n', nspowner)))
                               WHERE privilege_type = 'CREATE'
                                 AND grantee NOT IN (SELECT oid FROM pg_catalog.pg_roles WHERE rolsuper)))
       OR EXISTS (SELECT FROM pg_catalog.pg_proc WHERE pronamespace = 'replicate'::pg_catalog.regnamespace) THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'schema replicate is open to roles that are not superusers, or has functions in it',
            HINT = 'Make a superuser its owner, revoke CREATE on it from all others, and drop its functions.';
    END IF;
END
$$;

/*
 * Takes back what default privileges have granted.  Row security without policies keeps out sweeping grants
 * and pg_read_all_data too.  That role can read pg_statistic, so no secret is sampled.
 */
CREATE FUNCTION replicate.close_relation(relid regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    FOREACH statement IN ARRAY ARRAY(
        SELECT format('REVOKE ALL ON %s FROM %s', relid, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
          FROM pg_class, aclexplode(relacl) WHERE oid = relid AND grantee <> relowner
        UNION
        SELECT format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', relid)
               || coalesce(string_agg(', ALTER ' || quote_ident(attname) || ' SET STATISTICS 0', ''), '')
          FROM pg_class c LEFT JOIN pg_attribute
            ON attrelid = c.oid AND attname ~ 'dsn$|^(secret|settings|definition|payload|statement)$'
         WHERE c.oid = relid AND relkind = 'r' GROUP BY c.oid)
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;

/*
 * Must precede the first row of a new table: see catalog/hiding.c.  A table that is hidden still needs a
 * replica identity, or a publication FOR ALL TABLES would forbid updates and deletes.
 */
CREATE FUNCTION replicate.hide_tables() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t record;
BEGIN
    FOR t IN
        SELECT c.oid, reltoastrelid, relreplident
          FROM pg_extension e JOIN pg_depend ON (refclassid, refobjid, deptype) = (e.tableoid, e.oid, 'e')
          JOIN pg_class c ON (classid, objid) = (c.tableoid, c.oid)
         WHERE extname = 'replicate' AND relkind = 'r' AND relrewrite = 0
    LOOP
        IF t.relreplident = 'd' AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = t.oid AND indisprimary) THEN
            EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', t.oid::regclass);
        END IF;
        UPDATE pg_class SET relrewrite = oid WHERE oid IN (t.oid, t.reltoastrelid);
    END LOOP;
END
$$;

-- The configuration, and what the workers record.  Users see these through the views.

CREATE TABLE replicate.capture_state (
    -- Here and elsewhere, 0 is this database.
    publisher int PRIMARY KEY DEFAULT 0,
    -- Every commit up to here, or up to the queue's head if that is later, has been queued.
    watermark  pg_lsn,
    -- The queue's head at that time.  A queue that ends before it has lost rows.
    watermark_head pg_lsn,
    last_gap   text,
    gap_lsn    pg_lsn,
    gap_at     timestamptz,
    -- A backup of a subscriber from before this may need what has been trimmed.
    trimmed_until timestamptz,
    last_error text,
    hint       text
);

-- Apart from the state, so that an open administrative transaction never blocks a worker.
CREATE TABLE replicate.capture_settings (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    paused   boolean NOT NULL DEFAULT false,
    -- The server that may act on the subscribers, and a number that each adoption raises.
    identity text,
    epoch    bigint NOT NULL DEFAULT 1,
    -- From backup_completed()
    backup_lsn pg_lsn,
    -- The remote distributor that has this database's queue, the epoch that it was last seen with,
    -- and the major versions of its subscribers
    distributor text,
    distributor_token uuid,
    distributor_epoch bigint,
    distributed_versions int[] NOT NULL DEFAULT '{}'
);

-- See recovery/30_lineage.sql.
CREATE TABLE replicate.server_runs (
    id         int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    started_at timestamptz NOT NULL UNIQUE,
    start_lsn  pg_lsn NOT NULL,
    -- Bounds on where the WAL of the run before ends
    earliest_lsn pg_lsn NOT NULL,
    latest_lsn pg_lsn NOT NULL,
    timeline   bigint NOT NULL
);

CREATE TABLE replicate.publication_settings (
    id             int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name           text NOT NULL UNIQUE,
    kind text NOT NULL,
    whole_database boolean NOT NULL,
    schemas        oid[] NOT NULL,
    -- As they were listed; partitions and children follow their parents.
    tables regclass[] NOT NULL,
    replicate_ddl boolean NOT NULL DEFAULT true,
    min_retention interval NOT NULL DEFAULT '0',
    max_retention interval NOT NULL DEFAULT '72 hours',
    sync_with_backup boolean NOT NULL DEFAULT false
);

-- One row for each table that holds published rows.  The output plugin reads this as of each change.
CREATE TABLE replicate.publication_tables (
    relid          regclass,
    publication_id int,
    id             bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    -- For the subscriptions that were there when the table joined; 'stream' if DDL creates it there
    init text NOT NULL,
    version bigint NOT NULL DEFAULT 0,
    is_captured boolean NOT NULL DEFAULT true,
    PRIMARY KEY (relid, publication_id)
) WITH (user_catalog_table = true);

/*
 * What a transaction wrote to a table before that was published is in no queue.  These tables may
 * still have such a writer, which a backup would miss too.  All have ended once the horizon has.
 */
CREATE TABLE replicate.unsettled_tables (relid oid NOT NULL, horizon xid8);

-- Columns are attribute numbers, which renames leave alone.  See catalog/article.h.
CREATE TYPE replicate.article_options AS (
    target text, scope text, columns int2[], filter text, owner oid,
    join_parent oid, join_columns int2[], parent_columns int2[], on_insert text, on_update text, on_delete text);

-- The options as they were given, for a table and all that descends from it.
CREATE TABLE replicate.article_settings (
    publication_id int REFERENCES replicate.publication_settings ON DELETE CASCADE,
    relid oid,
    options replicate.article_options NOT NULL,
    PRIMARY KEY (publication_id, relid)
);

-- The options of one table at some time, which queued changes refer to.
CREATE TABLE replicate.article_versions (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    publication_id int NOT NULL REFERENCES replicate.publication_settings ON DELETE CASCADE,
    origin oid NOT NULL,
    -- The table of which subscribers have a plain copy with these rows, if they are reshaped
    copy_of oid,
    options replicate.article_options NOT NULL
);

-- What subscribers' copies look like after all DDL so far.
CREATE TABLE replicate.article_layouts (
    publication_id int REFERENCES replicate.publication_settings ON DELETE CASCADE,
    relid oid,
    layout jsonb NOT NULL,
    PRIMARY KEY (publication_id, relid)
);

-- Articles without rows, and what subscribers have because an article needs it.
CREATE TABLE replicate.publication_objects (
    objid oid,
    classid oid,
    publication_id int REFERENCES replicate.publication_settings ON DELETE CASCADE,
    is_listed boolean NOT NULL DEFAULT false,
    replicates_execution boolean NOT NULL DEFAULT false,
    PRIMARY KEY (objid, classid, publication_id)
);

CREATE TABLE replicate.subscription_settings (
    id             int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name           text NOT NULL UNIQUE,
    token          uuid NOT NULL DEFAULT gen_random_uuid(),
    -- In offered_publications
    publication_id int NOT NULL,
    dsn text NOT NULL,
    needs_password boolean NOT NULL,
    address        text,
    -- If the subscriber opens the connection: as which role
    pulled_by      text,
    loader_token   uuid NOT NULL DEFAULT gen_random_uuid(),
    -- Renewed whenever the subscription starts over
    incarnation    uuid NOT NULL DEFAULT gen_random_uuid(),
    -- If it comes from a dump: a subscriber with later commits has what the dump lacks.
    dumped_at      timestamptz,
    -- Under init => 'backup': see recovery/40_seeds.sql
    seed           jsonb,
    -- For the articles up to last_initial_article: 'snapshot', 'nosync', 'trust' or 'again'
    init           text NOT NULL,
    last_initial_article bigint NOT NULL,
    -- Under 'trust': the queue's head and the cut at which the subscriber was declared equal
    trusted_head     pg_lsn,
    trusted_lsn      pg_lsn,
    trusted_snapshot pg_snapshot,
    on_conflict    text NOT NULL DEFAULT 'repair',
    validate_every interval,
    streams        int NOT NULL DEFAULT 1,
    apply_delay interval,
    schedule interval,
    parameters jsonb NOT NULL DEFAULT '{}',
    auto_resync    boolean NOT NULL DEFAULT false,
    paused         boolean NOT NULL DEFAULT false
);

CREATE TABLE replicate.subscription_state (
    id          int PRIMARY KEY,
    -- What the subscriber would still have after a crash.
    durable_lsn pg_lsn,
    -- How much further it was when its agent left
    applied_lsn pg_lsn,
    -- While tables are being added: from where the loader needs the queue
    loader_lsn  pg_lsn,
    -- When durable_lsn was first set, and when it last moved on
    started_at  timestamptz,
    advanced_at timestamptz NOT NULL DEFAULT now(),
    -- The setting of which it has been warned, or by which it has expired
    expiry_limit text,
    warned_at   timestamptz,
    expired_at  timestamptz,
    -- Why it has started over by itself, until it is ready again
    mend_cause  text,
    -- The skipped_at of the skips that the subscriber may have a note of
    noted_skips timestamptz[] NOT NULL DEFAULT '{}',
    -- The subscriber's major version when it was last reached, as in 150000
    server_version int,
    validated_at timestamptz NOT NULL DEFAULT now(),
    -- Of a snapshot publication: the moment that the subscriber shows
    refreshed_at timestamptz,
    -- On a schedule: when the last run began; NULL until it has ended
    ran_at      timestamptz,
    -- The articles_stamp() up to which it is initialized
    ready_stamp bigint,
    stopped     boolean NOT NULL DEFAULT false,
    last_error  text,
    hint        text,
    error_code  text,
    error_at    timestamptz,
    error_lsn   pg_lsn,
    error_table text,
    error_key   json,
    -- What lets a stopped subscription go on
    command     text
);

-- Until their positions have been removed from the subscribers.
CREATE TABLE replicate.dropped_subscriptions (
    id             int PRIMARY KEY,
    name           text NOT NULL,
    token          uuid NOT NULL,
    loader_token   uuid NOT NULL,
    dsn            text NOT NULL,
    needs_password boolean NOT NULL
);

-- The rows are json, because jsonb cannot hold the largest values.
CREATE TABLE replicate.conflict_log (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    uid          uuid NOT NULL UNIQUE DEFAULT gen_random_uuid(),
    subscription text NOT NULL,
    at           timestamptz NOT NULL DEFAULT clock_timestamp(),
    lsn          pg_lsn,
    table_name   text NOT NULL,
    key          json,
    kind         text NOT NULL,
    resolution   text NOT NULL,
    local_row    json,
    remote_row   json
);
CREATE INDEX ON replicate.conflict_log (at);

CREATE TABLE replicate.validation_log (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription    text NOT NULL,
    at              timestamptz NOT NULL DEFAULT clock_timestamp(),
    table_name      text NOT NULL,
    method          text NOT NULL,
    condition       text,
    publisher_rows  bigint NOT NULL,
    subscriber_rows bigint NOT NULL,
    missing         bigint,
    extra           bigint,
    different       bigint
);
CREATE INDEX ON replicate.validation_log (at);

-- Rows that are known to differ, until they are mended.
CREATE TABLE replicate.table_drift (
    subscription_id int,
    relid           oid,
    rows            bigint NOT NULL,
    PRIMARY KEY (subscription_id, relid)
);

-- The last resync that changed each table.
CREATE TABLE replicate.mend_log (
    subscription_id int NOT NULL,
    relid           oid NOT NULL,
    mended_at       timestamptz NOT NULL
);
CREATE INDEX ON replicate.mend_log (subscription_id, relid);

-- Tables that the validator is to compare.
CREATE TABLE replicate.requested_checks (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription_id int NOT NULL,
    relid           oid NOT NULL,
    mends           boolean NOT NULL,
    not_before      timestamptz NOT NULL DEFAULT now(),
    problem         text,
    error_code      text,
    hint            text
);
CREATE INDEX ON replicate.requested_checks (subscription_id, relid);

-- Always empty: see capture/marks.c.
CREATE TABLE replicate.marks (kind "char" NOT NULL, value bigint NOT NULL);

CREATE TABLE replicate.skip_log (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription_id int NOT NULL,
    lsn             pg_lsn NOT NULL,
    relids          oid[] NOT NULL,
    tables          text[] NOT NULL,
    commands        bigint NOT NULL,
    -- With this, nothing of the transaction is left for the subscriber.
    is_last_part    boolean NOT NULL,
    skipped_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    applied_at      timestamptz
);
CREATE INDEX ON replicate.skip_log (subscription_id, lsn);

SELECT replicate.hide_tables();
INSERT INTO replicate.capture_state DEFAULT VALUES;
INSERT INTO replicate.capture_settings DEFAULT VALUES;

-- These stay too small for autovacuum to look at, and the planner would take them for ten pages each.
ANALYZE replicate.capture_state, replicate.capture_settings, replicate.publication_settings,
    replicate.publication_tables, replicate.subscription_settings, replicate.subscription_state,
    replicate.dropped_subscriptions, replicate.table_drift, replicate.requested_checks, replicate.skip_log,
        replicate.article_settings, replicate.article_versions, replicate.article_layouts,
    replicate.server_runs, replicate.mend_log;
