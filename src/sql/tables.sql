\echo Use "CREATE EXTENSION replicate" to load this file. \quit

-- The configuration, and what the workers record.  Users see these through the views.

CREATE TABLE replicate.capture_state (
    only_row   boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- Every commit up to here, or up to the queue's head if that is later, has been queued.
    watermark  pg_lsn,
    last_gap   text,
    last_error text,
    hint       text
);
INSERT INTO replicate.capture_state DEFAULT VALUES;

-- Apart from the state, so that an open administrative transaction never blocks a worker.
CREATE TABLE replicate.capture_settings (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    paused   boolean NOT NULL DEFAULT false,
    -- The server that may act on the subscribers, and how often that has changed.
    identity text,
    epoch    bigint NOT NULL DEFAULT 1
);
INSERT INTO replicate.capture_settings DEFAULT VALUES;

CREATE TABLE replicate.publication_settings (
    id             int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name           text NOT NULL UNIQUE,
    whole_database boolean NOT NULL,
    schemas        oid[] NOT NULL,
    -- As they were listed; partitions and children follow their parents.
    tables         regclass[] NOT NULL
);

-- One row for each table that holds published rows.  The output plugin reads this as of each change.
CREATE TABLE replicate.publication_tables (
    relid          regclass,
    publication_id int,
    id             bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    target_schema  name NOT NULL,
    target_name    name NOT NULL,
    PRIMARY KEY (relid, publication_id)
) WITH (user_catalog_table = true);

CREATE TABLE replicate.subscription_settings (
    id             int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name           text NOT NULL UNIQUE,
    token          uuid NOT NULL DEFAULT gen_random_uuid(),
    publication_id int NOT NULL REFERENCES replicate.publication_settings,
    dsn            text NOT NULL,
    needs_password boolean NOT NULL,
    address        text,
    on_conflict    text NOT NULL,
    paused         boolean NOT NULL DEFAULT false
);

CREATE TABLE replicate.subscription_state (
    id          int PRIMARY KEY,
    -- What the subscriber would still have after a crash.
    durable_lsn pg_lsn,
    -- The articles_stamp() for which it is initialized.
    ready_stamp bigint,
    stopped     boolean NOT NULL DEFAULT false,
    last_error  text,
    hint        text,
    error_code  text,
    error_at    timestamptz
);

-- Until their positions have been removed from the subscribers.
CREATE TABLE replicate.dropped_subscriptions (
    id             int PRIMARY KEY,
    token          uuid NOT NULL,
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
