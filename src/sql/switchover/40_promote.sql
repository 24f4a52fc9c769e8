-- Taking over from a publisher that is gone, and bringing that back as a subscriber.

-- SQL for what a subscriber knows of the subscriptions of one name: its own, and a loader's.
CREATE FUNCTION replicate.position_query(subscription text) RETURNS text LANGUAGE sql STABLE
RETURN format($$
    SELECT array_agg(DISTINCT token)::text AS tokens, max(lsn)::text AS lsn, array_agg(target)::text AS tables,
           bool_and(cut_lsn IS NOT NULL AND token NOT IN (SELECT token FROM replicate.subscriber_steps))
               AND count(DISTINCT token) = 1 AS is_complete
      FROM replicate.subscriber_positions JOIN replicate.subscriber_tables USING (token)
     WHERE subscription = %L$$, subscription);

CREATE TYPE replicate.known_position AS (tokens uuid[], lsn pg_lsn, tables text[], is_complete boolean);

CREATE FUNCTION replicate.own_position(subscription text) RETURNS replicate.known_position
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known replicate.known_position;
BEGIN
    IF to_regclass('replicate.subscriber_positions') IS NOT NULL THEN
        EXECUTE replicate.position_query(subscription) INTO known;
    END IF;
    IF known.tokens IS NULL THEN
        PERFORM replicate.fail('undefined_object',
                               format('this database is not the subscriber of "%s"', subscription),
                               'Its subscriptions are listed in replicate.subscriber_positions.');
    ELSIF NOT known.is_complete THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state',
            format('subscription "%s" had not loaded all its tables, or there are two of that name', subscription),
            'Promote another subscriber, or check the tables and use replicate.create_publication().');
    END IF;
    RETURN known;
END
$$;

-- A subscriber is not told how its publication was defined, unless it was the publisher once.
CREATE FUNCTION replicate.promoted_definition(name text, schemas text[], members text[]) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(former, '{}') || jsonb_build_object('members', members, 'publication',
               coalesce(former -> 'publication', jsonb_build_object(
                   'publication', name, 'kind', 'transactional', 'whole_database', false,
                   'schemas', ARRAY(SELECT nspname FROM unnest(schemas) s, replicate.find_schema(s) id
                                      JOIN pg_namespace n ON n.oid = id),
                   'tables', ARRAY(SELECT DISTINCT replicate.qualified_name(c.oid)
                                     FROM unnest(members) m, to_regclass(m) leaf
                                     JOIN pg_class c ON c.oid = coalesce(pg_partition_root(leaf), leaf)
                                    WHERE relnamespace <> ALL (
                                              SELECT replicate.find_schema(s) FROM unnest(schemas) s)))))
      FROM (VALUES ((SELECT replicate.describe_publication(p) FROM replicate.former_publications(members) p
                      WHERE promoted_definition.schemas IS NULL LIMIT 1))) f(former)
$$;

-- Subscribes another subscriber of the lost publisher, and returns the tokens that it had from that.
CREATE FUNCTION replicate.inherit_subscriber(name text, publication text, dsn text, own replicate.known_position)
RETURNS uuid[] LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known replicate.known_position;
BEGIN
    PERFORM replicate.create_subscription(name, publication, dsn, init => 'nosync');
    known := jsonb_populate_record(known,
                                   replicate.ask_subscriber(dsn, false, replicate.position_query(name))::jsonb);
    IF (known.tables && own.tables) IS NOT TRUE THEN
        PERFORM replicate.fail('undefined_object', format('that database is not the subscriber of "%s"', name),
                               'Name each subscriber as the lost publisher named its subscription.');
    ELSIF known.lsn > own.lsn THEN
        RAISE WARNING 'the subscriber of "%" is ahead of this one, and will be set back', name
            USING DETAIL = 'The rows that this replaces are kept in replicate.conflicts.';
    END IF;
    RETURN known.tokens;
END
$$;

CREATE FUNCTION replicate.promote(
    subscription text, publication text DEFAULT NULL, schemas text[] DEFAULT NULL, subscribers jsonb DEFAULT '{}')
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    own replicate.known_position;
    definition jsonb;
    others jsonb;
BEGIN
    PERFORM replicate.require_superuser('promote');
    PERFORM replicate.fail('invalid_parameter_value', 'subscribers must be a JSON object',
                           'Write it as in ''{"texas": "host=tx1 dbname=bank"}''.')
      WHERE jsonb_typeof(subscribers) IS DISTINCT FROM 'object';
    PERFORM replicate.require_name('publication', publication) WHERE publication IS NOT NULL;
    own := replicate.own_position(subscription);
    EXECUTE replicate.shut_out_query(own.tokens) INTO own.lsn;
    definition := replicate.promoted_definition(subscription, schemas, own.tables);
    publication := coalesce(publication, definition #>> '{publication, publication}');
    PERFORM replicate.succeed_publication(
        jsonb_set(definition, '{publication, publication}', to_jsonb(publication)));
    INSERT INTO replicate.takeovers VALUES (own.tokens[1], publication, own.lsn);
    PERFORM replicate.log_event(subscription, 'promoted', format('at position %s', own.lsn));

    -- What is done to the others cannot be rolled back, so it comes when all have been checked.
    others := (SELECT jsonb_agg(jsonb_build_object(
                          'dsn', dsn, 'tokens', replicate.inherit_subscriber(name, publication, dsn, own)))
                 FROM jsonb_each_text(subscribers) o(name, dsn));
    PERFORM replicate.ask_subscriber(dsn, false, replicate.shut_out_query(tokens))
       FROM jsonb_to_recordset(others) o(dsn text, tokens uuid[]);
END
$$;

COMMENT ON FUNCTION replicate.promote IS
    'Makes this subscriber the publisher in place of one that is gone, and shuts that one out.';

-- The rows are json, because jsonb cannot hold the largest values.
CREATE TABLE replicate.unsent_changes (
    subscription text NOT NULL,
    lsn          pg_lsn NOT NULL,
    committed_at timestamptz NOT NULL,
    ordinal      bigint NOT NULL,
    table_name   text,
    operation    text,
    key          json,
    new_row      json,
    statement    text
);

ALTER TABLE replicate.unsent_changes ENABLE ROW LEVEL SECURITY;

COMMENT ON TABLE replicate.unsent_changes IS
    'What this former publisher had committed and its promoted subscriber never got, until it is deleted.';

-- A step that takes the subscription's "name" and the "lsn" at which its subscriber was promoted.
CREATE FUNCTION replicate.keep_unsent(step jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s CONSTANT replicate.subscription_settings := replicate.find_subscription(step ->> 'name');
    promoted_at CONSTANT pg_lsn := step ->> 'lsn';
BEGIN
    UPDATE replicate.subscription_state SET durable_lsn = promoted_at, applied_lsn = NULL WHERE id = s.id;
    INSERT INTO replicate.unsent_changes
    SELECT s.name, t.lsn, t.committed_at, c.ordinal, c.table_name, c.operation, c.key::json, c.new_row::json,
           c.statement
      FROM replicate.read_pending(s.name) t, replicate.read_commands(t.lsn, NULL, '{}') c
     WHERE t.lsn > promoted_at
       AND t.lsn NOT IN (SELECT lsn FROM replicate.unsent_changes WHERE subscription = s.name);
END
$$;

CREATE FUNCTION replicate.save_unsent(s replicate.subscription_settings, promoted_at pg_lsn) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.commit_call('keep_unsent', jsonb_build_object('name', s.name, 'lsn', promoted_at)::text);
EXCEPTION WHEN SQLSTATE '72000' THEN
    RAISE WARNING 'the unsent transactions cannot be listed: %', SQLERRM
        USING HINT = 'The rows that are replaced here are kept in replicate.conflicts on the new publisher.';
END
$$;

CREATE FUNCTION replicate.await_queue(deadline timestamptz) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_await_queue';

-- On the successor.  Subscriptions that it has already stay as they are, so this can be repeated.
CREATE FUNCTION replicate.take_back(request jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
DECLARE
    source int;
BEGIN
    PERFORM replicate.begin_administration();
    source := (SELECT (replicate.find_publication(publication)).id FROM replicate.takeovers
                WHERE token = (request ->> 'token')::uuid);
    PERFORM replicate.require_way_back(request);
    PERFORM replicate.fail('duplicate_object', format('subscription "%s" already exists', name), 'Drop it first.')
       FROM replicate.subscription_settings WHERE name = request ->> 'name' AND dsn <> request ->> 'reverse_dsn';
    PERFORM replicate.restore_subscription(source, s) FROM jsonb_array_elements(request -> 'subscriptions') s
      WHERE s ->> 'name' NOT IN (SELECT name FROM replicate.subscription_settings);
    PERFORM replicate.require_publisher(more => 0);
END
$$;

CREATE FUNCTION replicate.rejoin(subscription text, reverse_dsn text, timeout interval DEFAULT '1 min')
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    s replicate.subscription_settings;
    request jsonb;
    takeover replicate.takeovers;
BEGIN
    PERFORM replicate.require_lone_call('rejoin');
    s := replicate.find_subscription(subscription);
    request := replicate.new_request(s, reverse_dsn, timeout);
    PERFORM replicate.require_whole_copy(s);
    IF replicate.inspect_successor(s) THEN
        takeover := replicate.ask_takeover(s);
    END IF;
    IF takeover.token IS NULL THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state',
                               format('the subscriber of "%s" has not been promoted', s.name),
                               'To change roles while both servers run, call replicate.switchover().');
    END IF;
    PERFORM replicate.run_step('begin_draining', s) WHERE replicate.fence_state(s) IS NULL;
    PERFORM replicate.run_step('begin_handover', s);
    PERFORM replicate.await_writers(s.publication_id, replicate.deadline(timeout));
    IF NOT replicate.await_queue(replicate.deadline(timeout)) THEN
        PERFORM replicate.fail('lock_not_available', 'timed out waiting for capture',
                               'Look at replicate.capture_status, and call this again.');
    END IF;
    PERFORM replicate.save_unsent(s, takeover.promoted_at) WHERE takeover.promoted_at IS NOT NULL;
    PERFORM replicate.call_subscriber(s.dsn, 'take_back', (request || jsonb_build_object('subscriptions', ARRAY(
                SELECT o || jsonb_build_object('paused', id <> ALL (coalesce(f.paused, '{}')) AND id <> s.id)
                  FROM jsonb_array_elements(replicate.moved_subscriptions(s, reverse_dsn, '{}')) o
                  JOIN replicate.subscription_settings ON name = o ->> 'name'
                  JOIN replicate.fences f ON f.subscription = s.name)))::text);
    PERFORM replicate.retire(s);
    RETURN (SELECT count(DISTINCT lsn) FROM replicate.unsent_changes u
             WHERE u.subscription = s.name AND lsn > takeover.promoted_at);
END
$$;

COMMENT ON FUNCTION replicate.rejoin IS
    'Makes this former publisher a subscriber of the one that was promoted. Returns its unsent transactions.';
