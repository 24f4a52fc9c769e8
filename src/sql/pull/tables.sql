/*
 * Pull subscriptions.  The distributor has an ordinary subscription, whose connection string leads
 * through the link that the subscriber opens: see pull/relay.c.  The subscriber has what it takes to dial.
 */

-- Any change to the requests, the reports or the tunnel's messages needs a new one.
CREATE FUNCTION replicate.pull_protocol() RETURNS int LANGUAGE sql STABLE RETURN 1;

-- On the distributor

CREATE TABLE replicate.pull_grants (
    publication_id int,
    grantee regrole,
    parameters jsonb NOT NULL,
    PRIMARY KEY (publication_id, grantee)
);

-- Only the subscriber and its copies have the secret.
CREATE FUNCTION replicate.pull_proof(secret uuid) RETURNS text LANGUAGE sql IMMUTABLE STRICT
RETURN left(encode(sha256(uuid_send(secret)), 'hex'), 32);

-- Each copy has its own, so that none can be taken for another.  See remote/rendezvous.c.
CREATE FUNCTION replicate.pull_address(secret uuid, identity text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN 'service=replicate_pull_'
    || left(encode(sha256(uuid_send(secret) || convert_to(identity, getdatabaseencoding())), 'hex'), 16)
    || replicate.pull_proof(secret);

-- True also for a push subscription's connection string.
CREATE FUNCTION replicate.is_connected(dsn text) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_is_connected';

CREATE FUNCTION replicate.require_connected(dsn text) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_require_connected';

-- On the subscriber

CREATE TABLE replicate.pull_settings (
    -- Workers are known by it.
    id int PRIMARY KEY DEFAULT nextval('replicate.subscription_settings_id_seq'),
    name text NOT NULL UNIQUE,
    publication text NOT NULL,
    secret uuid NOT NULL DEFAULT gen_random_uuid(),
    dsn text NOT NULL,
    local_dsn text,
    owner regrole NOT NULL,
    needs_password boolean NOT NULL,
    -- A copy of the subscriber must not take its place unasked.
    identity text NOT NULL
);

CREATE TABLE replicate.pull_state (
    id int PRIMARY KEY,
    -- The distributor's last word: see review_pull()
    report jsonb NOT NULL DEFAULT '{}',
    asked_at timestamptz,
    rests_until timestamptz,
    last_error text,
    hint text,
    error_code text,
    may_pass boolean,
    error_at timestamptz
);

-- Calls that go to the distributor when their transaction commits.  Only a pause or a resume outlasts that.
CREATE TABLE replicate.pull_requests (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription int NOT NULL,
    call jsonb NOT NULL,
    -- Of a subscription that is being dropped
    settings jsonb,
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id()
);

ANALYZE replicate.pull_grants, replicate.pull_settings, replicate.pull_state, replicate.pull_requests;

CREATE FUNCTION replicate.is_pulled(subscription text) RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN EXISTS (SELECT FROM replicate.pull_settings WHERE name = subscription);

-- For pending_transactions(), which runs with its caller's rights.
CREATE FUNCTION replicate.read_pulled_pending(subscription text) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN replicate.send_calls(replicate.find_pulled(subscription),
                                jsonb_build_array(replicate.one_call('pending_transactions')));
END
$$;
