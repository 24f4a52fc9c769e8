-- Taking over from a publisher that is gone, and bringing that back as a subscriber.

-- SQL for a row of subscriber_tables.  Subscribers that share one get the same rows from one publication.
CREATE FUNCTION replicate.article_key() RETURNS text LANGUAGE sql IMMUTABLE
RETURN $$concat_ws(' ', relid, article, target, parameters)$$;

-- SQL for what a subscriber knows of the subscriptions of one name: its own, and a loader's.
CREATE FUNCTION replicate.position_query(subscription text) RETURNS text LANGUAGE sql STABLE
RETURN format($$
    SELECT array_agg(DISTINCT token)::text AS tokens, max(lsn)::text AS lsn, array_agg(target)::text AS tables,
           array_agg(%s)::text AS articles,
           count(DISTINCT token) = 1 AND bool_and(cut_lsn IS NOT NULL AND token NOT IN (
               SELECT token FROM replicate.subscriber_steps WHERE phase <> 'baseline'
               UNION ALL SELECT token FROM replicate.subscriber_shares)) AS is_complete
      FROM replicate.subscriber_positions JOIN replicate.subscriber_tables USING (token)
     WHERE subscription = %L AND NOT has_left$$, replicate.article_key(), subscription);

CREATE TYPE replicate.known_position AS (
    tokens uuid[], lsn pg_lsn, tables text[], articles text[], is_complete boolean);

CREATE FUNCTION replicate.own_position(subscription text) RETURNS replicate.known_position
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known replicate.known_position;
BEGIN
    IF to_regclass('replicate.subscriber_positions') IS NOT NULL THEN
        PERFORM replicate.require_own_records();
        EXECUTE replicate.position_query(subscription) INTO known;
    END IF;
    IF known.tokens IS NULL THEN
        PERFORM replicate.fail('undefined_object',
                               format('this database is not the subscriber of "%s"', subscription),
                               'Its subscriptions are listed in replicate.subscriber_positions.');
    ELSIF NOT known.is_complete THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state',
            format('subscription "%s" had not loaded all its tables or committed all its streams, '
                   'or there are two of that name', subscription),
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

CREATE FUNCTION replicate.inherited_articles(publication int) RETURNS text[] LANGUAGE sql STABLE
RETURN (SELECT array_agg(a) FROM replicate.takeovers t JOIN replicate.publication_settings p ON p.name = t.publication,
               unnest(articles) a WHERE p.id = inherited_articles.publication);

-- Shuts the lost publisher out of a new subscriber.  That cannot be rolled back, so it waits for the commit.
CREATE FUNCTION replicate.shut_out_predecessor() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tokens uuid[];
BEGIN
    tokens := replicate.ask_subscriber(NEW.dsn, NEW.needs_password, format(
        'SELECT array_agg(DISTINCT token)::text AS tokens FROM replicate.subscriber_tables'
        ' WHERE %s = ANY (%L) AND token <> ALL (%L)', replicate.article_key(),
        replicate.inherited_articles(NEW.publication_id), ARRAY(SELECT token FROM replicate.subscription_settings))
    )::jsonb ->> 'tokens';
    PERFORM replicate.ask_subscriber(NEW.dsn, NEW.needs_password, replicate.shut_out_query(tokens))
      WHERE tokens IS NOT NULL;
    RETURN NULL;
EXCEPTION
    WHEN undefined_table THEN
        RETURN NULL;
    WHEN OTHERS THEN
        RAISE WARNING 'the former publisher can still deliver to the subscriber of "%": %', NEW.name, SQLERRM
            USING HINT = 'It is mended when that rejoins.';
        RETURN NULL;
END
$$;

-- create_subscription() sets the address.
CREATE CONSTRAINT TRIGGER shut_out AFTER UPDATE OF address ON replicate.subscription_settings
    INITIALLY DEFERRED FOR EACH ROW
    WHEN (NEW.address IS NOT NULL AND replicate.inherited_articles(NEW.publication_id) IS NOT NULL)
    EXECUTE FUNCTION replicate.shut_out_predecessor();
ALTER TABLE replicate.subscription_settings ENABLE ALWAYS TRIGGER shut_out;

CREATE FUNCTION replicate.inherit_subscriber(name text, publication text, dsn text, own replicate.known_position)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known replicate.known_position;
BEGIN
    PERFORM replicate.create_subscription(name, publication, dsn, init => 'nosync');
    known := jsonb_populate_record(known,
                                   replicate.ask_subscriber(dsn, false, replicate.position_query(name))::jsonb);
    IF known.tokens IS NULL THEN
        PERFORM replicate.fail('undefined_object', format('that database is not the subscriber of "%s"', name),
                               'Name each subscriber as the lost publisher named its subscription.');
    ELSIF NOT known.articles && own.articles THEN
        PERFORM replicate.fail('invalid_parameter_value',
                               format('subscription "%s" had another publication, or other parameters', name),
                               'Leave it out, and give it a publication of its own afterwards.');
    ELSIF known.lsn > own.lsn THEN
        RAISE WARNING 'the subscriber of "%" is ahead of this one, and will be set back', name
            USING DETAIL = 'The rows that this replaces are kept in replicate.conflicts.';
    END IF;
END
$$;

CREATE FUNCTION replicate.promote(
    subscription text, publication text DEFAULT NULL, schemas text[] DEFAULT NULL, subscribers jsonb DEFAULT '{}')
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    own replicate.known_position;
    definition jsonb;
    reached record;
BEGIN
    PERFORM replicate.require_superuser('promote');
    PERFORM replicate.fail('invalid_parameter_value', 'subscribers must be a JSON object',
                           'Write it as in ''{"texas": "host=tx1 dbname=bank"}''.')
      WHERE jsonb_typeof(subscribers) IS DISTINCT FROM 'object';
    PERFORM replicate.require_name('publication', publication) WHERE publication IS NOT NULL;
    own := replicate.own_position(subscription);
    EXECUTE replicate.shut_out_query(own.tokens) INTO reached;
    definition := replicate.promoted_definition(subscription, schemas, own.tables);
    publication := coalesce(publication, definition #>> '{publication, publication}');
    PERFORM replicate.succeed_publication(
        jsonb_set(definition, '{publication, publication}', to_jsonb(publication)));
    INSERT INTO replicate.takeovers
    VALUES (own.tokens[1], publication, reached.lsn, reached.lineage::jsonb, own.articles);
    PERFORM replicate.log_event(subscription, 'promoted', format('at position %s', reached.lsn));
    PERFORM replicate.inherit_subscriber(name, publication, dsn, own) FROM jsonb_each_text(subscribers) o(name, dsn);
END
$$;

COMMENT ON FUNCTION replicate.promote IS
    'Makes this subscriber the publisher in place of one that is gone, and shuts that one out.';

-- The rows are json, because jsonb cannot hold the largest values.
CREATE TABLE replicate.unsent_changes (
    subscription text NOT NULL,
    token        uuid NOT NULL,
    lsn          pg_lsn NOT NULL,
    -- NULL for a transaction that was skipped
    committed_at timestamptz,
    ordinal      bigint NOT NULL,
    table_name   text,
    operation    text,
    key          json,
    new_row      json,
    statement    text,
    PRIMARY KEY (token, lsn, ordinal)
);

COMMENT ON TABLE replicate.unsent_changes IS
    'What this former publisher had committed and its promoted subscriber never got, until it is deleted.';

-- Keeps a transaction's commands on some tables, or on all for NULL.
CREATE FUNCTION replicate.keep_commands(
    s replicate.subscription_settings, commit_lsn pg_lsn, commit_time timestamptz, tables text[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO replicate.unsent_changes
    SELECT s.name, s.token, commit_lsn, commit_time, ordinal, table_name, operation, key::json, new_row::json,
           statement
      FROM replicate.read_commands(commit_lsn, NULL, '{}', NULL) WHERE (table_name = ANY (tables)) IS NOT FALSE
    ON CONFLICT DO NOTHING
$$;

-- This and the next are steps that take the subscription's "name", and the "lsn" up to which it has all.
CREATE FUNCTION replicate.keep_pending(step jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s CONSTANT replicate.subscription_settings := replicate.find_subscription(step ->> 'name');
BEGIN
    UPDATE replicate.subscription_state SET durable_lsn = (step ->> 'lsn')::pg_lsn, applied_lsn = NULL
     WHERE id = s.id;
    PERFORM replicate.keep_commands(s, lsn, committed_at, NULL) FROM replicate.read_pending(s.name)
      WHERE lsn > (step ->> 'lsn')::pg_lsn;
END
$$;

CREATE FUNCTION replicate.keep_skipped(step jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.keep_commands(s, lsn, NULL, tables)::text)
      FROM replicate.subscription_settings s JOIN replicate.skip_log ON subscription_id = s.id
     WHERE name = step ->> 'name' AND applied_at IS NULL
$$;

-- Says if the step has kept all.  This server may have been restored to before the subscriber's position.
CREATE FUNCTION replicate.save_unsent(step text, s replicate.subscription_settings, takeover replicate.takeovers)
RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.commit_call(step, jsonb_build_object('name', s.name, 'lsn', least(
                takeover.lsn, coalesce(replicate.shared_until(takeover.lineage), durable_lsn, '0/0')))::text)
       FROM replicate.subscription_state WHERE id = s.id;
    RETURN true;
EXCEPTION WHEN SQLSTATE '72000' OR undefined_object THEN
    RAISE WARNING 'some unsent transactions cannot be listed: %', SQLERRM
        USING HINT = 'The rows that are replaced here are kept in replicate.conflicts on the new publisher.';
    RETURN false;
END
$$;

CREATE FUNCTION replicate.await_queue(deadline timestamptz) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_await_queue';

-- On the successor.  The subscribers that it has already may have had rows from the former publisher since.
CREATE FUNCTION replicate.take_back(request jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
DECLARE
    source int;
    fields jsonb;
    known int;
BEGIN
    PERFORM replicate.begin_administration();
    source := (SELECT (replicate.find_publication(publication)).id FROM replicate.takeovers
                WHERE token = (request ->> 'token')::uuid);
    PERFORM replicate.require_way_back(request);
    PERFORM replicate.fail('duplicate_object', format('subscription "%s" already exists', name), 'Drop it first.')
       FROM replicate.subscription_settings WHERE name = request ->> 'name' AND dsn <> request ->> 'reverse_dsn';
    FOR fields IN SELECT jsonb_array_elements(request -> 'subscriptions') LOOP
        known := (SELECT min(id) FROM replicate.subscription_settings
                   WHERE publication_id = source AND (name = fields ->> 'name' OR address = fields ->> 'address'));
        IF known IS NULL THEN
            PERFORM replicate.restore_subscription(source, fields);
        ELSIF NOT replicate.mend_gap(known, 'The former publisher has rejoined.') THEN
            INSERT INTO replicate.requested_checks (subscription_id, relid, mends)
            SELECT known, relid, false FROM replicate.publication_tables WHERE publication_id = source;
        END IF;
        PERFORM replicate.restart_agent(known);
    END LOOP;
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
    is_complete boolean;
BEGIN
    PERFORM replicate.require_lone_call('rejoin');
    s := replicate.find_subscription(subscription);
    PERFORM replicate.require_no_distribution('rejoin()') WHERE replicate.publisher_of(s.publication_id) <> 0;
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
    is_complete := replicate.save_unsent('keep_pending', s, takeover);
    is_complete := replicate.save_unsent('keep_skipped', s, takeover) AND is_complete;
    PERFORM replicate.call_subscriber(s.dsn, 'take_back', (request || jsonb_build_object(
                'subscriptions', replicate.moved_subscriptions(s, reverse_dsn, '{}')))::text);
    PERFORM replicate.retire(s);
    RETURN (SELECT count(DISTINCT lsn) FROM replicate.unsent_changes WHERE token = s.token HAVING is_complete);
END
$$;

COMMENT ON FUNCTION replicate.rejoin IS
    'Makes this former publisher a subscriber of the one that was promoted. Returns its unsent transactions.';
