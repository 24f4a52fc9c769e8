/*
 * The subscriber's side of a change of roles.
 *
 * The functions that take one jsonb are called by the publisher, each in a transaction of its own.
 * A request has the "attempt", the "token" of the subscription that is reversed, its "reverse_dsn",
 * and the "subscriptions" that are to be made here.
 */

-- The subscriptions whose publishers this database has replaced.
CREATE TABLE replicate.takeovers (
    token       uuid PRIMARY KEY,
    publication text NOT NULL,
    -- The last transaction that arrived, and the runs of the server that sent it
    lsn         pg_lsn NOT NULL,
    lineage     jsonb NOT NULL,
    -- After promote(): the article_key()s that this database had
    articles    text[]
);

-- SQL for the statements that give a subscriber's records to a superuser, or NULL if they are one's.
CREATE FUNCTION replicate.ownership_query() RETURNS text LANGUAGE sql IMMUTABLE
RETURN $$
    SELECT string_agg(format('ALTER %s OWNER TO CURRENT_USER;', object), ' ' ORDER BY object) AS statements
      FROM (SELECT 'SCHEMA replicate', nspowner FROM pg_namespace WHERE nspname = 'replicate'
            UNION ALL
            SELECT 'TABLE ' || oid::regclass, relowner FROM pg_class
             WHERE relnamespace = to_regnamespace('replicate') AND relkind NOT IN ('i', 'S')) o(object, owner)
      JOIN pg_roles r ON r.oid = owner WHERE NOT rolsuper$$;

-- Their owner could have us run its code.
CREATE FUNCTION replicate.require_own_records() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statements text;
BEGIN
    EXECUTE replicate.ownership_query() INTO statements;
    PERFORM replicate.fail('insufficient_privilege', 'schema replicate has tables that no superuser owns',
                           'If you trust their owner, run: ' || statements)
      WHERE statements IS NOT NULL;
END
$$;

CREATE FUNCTION replicate.require_superuser(
    call text, reason text DEFAULT 'It acts for the whole database, on two servers.') RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('insufficient_privilege', format('must be superuser to call %s()', call), reason)
     WHERE NOT replicate.caller_is_superuser()
$$;

/*
 * SQL that sets the epoch which no publisher reaches, so that the one of these tokens stays out for good.
 * The session of a lost agent can hold the row for hours; apply/position.c has its advisory lock.
 */
CREATE FUNCTION replicate.shut_out_query(tokens uuid[]) RETURNS text LANGUAGE sql STABLE
RETURN format($$
    WITH evicted AS (SELECT count(pg_terminate_backend(pid)) FROM pg_locks, unnest(%1$L::text[]) token
                      WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
                        AND locktype = 'advisory' AND (classid, objid) = (1919250540, hashtext(token)::oid)),
         shut AS (UPDATE replicate.subscriber_positions SET epoch = 9223372036854775807 FROM evicted
                   WHERE token = ANY (%1$L) RETURNING token, lsn, lineage),
         t AS (DELETE FROM replicate.subscriber_tables WHERE token IN (SELECT token FROM shut)),
         h AS (DELETE FROM replicate.subscriber_shares WHERE token IN (SELECT token FROM shut))
    SELECT max(lsn) AS lsn, max(lineage::text) AS lineage, set_config('synchronous_commit', 'on', true) FROM shut$$, tokens);

-- The publication that this database had for these tables before it was replaced.
CREATE FUNCTION replicate.former_publications(members text[]) RETURNS SETOF replicate.publication_settings
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT p.* FROM replicate.publication_settings p JOIN replicate.fences ON publication_id = p.id
     WHERE state IN ('awaiting', 'replaced') AND replicate.member_names(p.id) && members
$$;

-- Makes the publication in place of those, and returns its id.
CREATE FUNCTION replicate.succeed_publication(definition jsonb) RETURNS int
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted CONSTANT text := definition #>> '{publication, publication}';
BEGIN
    PERFORM replicate.begin_administration();
    PERFORM replicate.require_no_switchover();
    PERFORM replicate.fail('object_not_in_prerequisite_state', 'the former publication is dormant',
                           'Run: SELECT replicate.adopt();')
       FROM replicate.fences WHERE publication_id IS NULL;
    UPDATE replicate.capture_settings SET identity = replicate.server_identity()
     WHERE NOT EXISTS (SELECT FROM replicate.subscription_settings);
    PERFORM replicate.require_original();
    PERFORM replicate.drop_publication(n) FROM unnest(ARRAY(
        SELECT name FROM replicate.former_publications(replicate.texts_of(definition -> 'members'))
        UNION SELECT publication FROM replicate.fences WHERE publication = wanted)) n;
    PERFORM replicate.fail('duplicate_object', format('publication "%s" already exists', name), 'Drop it first.')
       FROM replicate.publication_settings WHERE name = wanted;
    RETURN replicate.restore_publication(definition);
END
$$;

CREATE FUNCTION replicate.require_same_members(publication int, request jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('object_not_in_prerequisite_state',
               format('table %s is only on the %s', coalesce(here, there),
                      CASE WHEN here IS NULL THEN 'publisher' ELSE 'subscriber' END),
               'Both sides must have the same published tables.  Create, drop or move it.')
      FROM unnest(replicate.member_names(publication)) here
      FULL JOIN jsonb_array_elements_text(request -> 'members') there ON here = there
     WHERE here IS NULL OR there IS NULL
$$;

-- Only the database that has sent the request holds its lock.
CREATE FUNCTION replicate.require_way_back(request jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.require_subscriber(request ->> 'reverse_dsn');
    IF replicate.ask_subscriber(request ->> 'reverse_dsn', false, format(
           'SELECT pg_try_advisory_xact_lock(hashtextextended(%L, 0)) AS is_other', request ->> 'attempt')
       )::jsonb -> 'is_other' THEN
        PERFORM replicate.fail('invalid_parameter_value', 'reverse_dsn does not lead to the publisher',
                               'Name the database in which the call is made, as the subscriber reaches it.');
    END IF;
EXCEPTION WHEN connection_exception THEN
    RAISE USING ERRCODE = SQLSTATE, MESSAGE = 'reverse_dsn cannot be reached from there', DETAIL = SQLERRM,
        HINT = 'Name the database in which the call is made, as the subscriber reaches it.';
END
$$;

-- Raises what would keep the subscriptions from starting, and keeps none of them.
CREATE FUNCTION replicate.try_subscriptions(publication int, subscriptions jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fields jsonb;
    subscription int;
BEGIN
    PERFORM replicate.require_publisher(more => jsonb_array_length(subscriptions));
    FOR fields IN SELECT jsonb_array_elements(subscriptions) LOOP
        subscription := replicate.restore_subscription(publication, fields);
        PERFORM replicate.check_subscription(subscription, 0) WHERE fields ->> 'init' = 'trust';
    END LOOP;
    RAISE no_data_found;
EXCEPTION
    WHEN no_data_found THEN
        NULL;
    WHEN connection_exception THEN
        RAISE USING ERRCODE = SQLSTATE, DETAIL = SQLERRM,
            MESSAGE = format('the subscriber of "%s" cannot be reached from there', fields ->> 'name'),
            HINT = 'Give that subscription a connection string that works from both servers, or pause it.';
END
$$;

CREATE FUNCTION replicate.prepare_takeover(request jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
DECLARE
    was_replaced CONSTANT boolean := EXISTS (
        SELECT FROM replicate.former_publications(replicate.texts_of(request -> 'members')) p
          JOIN replicate.fences ON publication_id = p.id WHERE state = 'replaced');
    restored int;
BEGIN
    PERFORM replicate.require_own_records();
    PERFORM replicate.require_way_back(request);
    restored := replicate.succeed_publication(request);
    PERFORM replicate.require_same_members(restored, request);
    PERFORM replicate.try_subscriptions(restored, request -> 'subscriptions');
    INSERT INTO replicate.fences (publication, publication_id, state, attempt)
    VALUES (request #>> '{publication, publication}', restored,
            CASE WHEN was_replaced THEN 'replaced' ELSE 'awaiting' END, (request ->> 'attempt')::uuid);
END
$$;

CREATE FUNCTION replicate.awaited_publication(request jsonb) RETURNS replicate.fences
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fence replicate.fences := (SELECT f FROM replicate.fences f WHERE attempt = (request ->> 'attempt')::uuid);
BEGIN
    IF fence.publication_id IS NULL THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state', 'the switchover has been called off',
                               'Begin it again.');
    END IF;
    RETURN fence;
END
$$;

-- Returns once all that is written here from now on is captured.
CREATE FUNCTION replicate.await_readiness(request jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline CONSTANT timestamptz := replicate.deadline((request ->> 'timeout')::interval);
BEGIN
    PERFORM replicate.await_writers((replicate.awaited_publication(request)).publication_id, deadline);
    WHILE (SELECT state <> 'capturing' FROM replicate.capture_health WHERE publisher = 0)
          OR (replicate.take_trusted_cut('{}', false, 0)).head IS NULL LOOP
        PERFORM replicate.pause_until(deadline, 'capture to start',
                                      'Look at replicate.capture_status there, and end long transactions.');
    END LOOP;
END
$$;

-- The moment at which the roles change is this one's commit.
CREATE FUNCTION replicate.take_over(request jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
DECLARE
    fence replicate.fences;
    reached record;
    cut record;
BEGIN
    PERFORM replicate.begin_administration();
    fence := replicate.awaited_publication(request);
    EXECUTE replicate.shut_out_query(ARRAY[(request ->> 'token')::uuid]) INTO reached;
    cut := replicate.take_trusted_cut('{}', false, 0);
    IF (reached.lsn >= (request ->> 'lsn')::pg_lsn AND cut.head IS NOT NULL) IS NOT TRUE THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state', 'the latest transactions were lost in a crash',
                               'Begin the switchover again.');
    END IF;
    PERFORM replicate.require_same_members(fence.publication_id, request);
    PERFORM setval(to_regclass(name), value, is_called)
       FROM jsonb_to_recordset(request -> 'sequences') s(name text, value bigint, is_called boolean);
    PERFORM replicate.restore_subscription(fence.publication_id, s || CASE s ->> 'init' WHEN 'trust'
                THEN jsonb_build_object('trusted_head', cut.head, 'trusted_lsn', cut.lsn,
                                        'trusted_snapshot', cut.snapshot) ELSE '{}' END)
       FROM jsonb_array_elements(request -> 'subscriptions') s;
    DELETE FROM replicate.fences WHERE publication = fence.publication;
    INSERT INTO replicate.takeovers
    VALUES ((request ->> 'token')::uuid, fence.publication, reached.lsn, reached.lineage::jsonb);
    PERFORM replicate.log_event(request ->> 'name', 'took over', format('publication "%s"', fence.publication));
END
$$;

-- Returns the row of takeovers if there is one.  If not, no attempt so far can succeed any more.
CREATE FUNCTION replicate.settle_takeover(request jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
DECLARE
    takeover jsonb;
BEGIN
    PERFORM replicate.begin_administration();
    takeover := (SELECT to_jsonb(t) FROM replicate.takeovers t WHERE token = (request ->> 'token')::uuid);
    IF takeover IS NULL THEN
        PERFORM replicate.drop_publication(publication) FROM replicate.fences
          WHERE publication = request ->> 'publication' AND state = 'awaiting';
        UPDATE replicate.fences SET attempt = NULL WHERE publication = request ->> 'publication';
    END IF;
    RETURN coalesce(takeover, 'null');
END
$$;

-- Backups may be a long time coming, so they are not waited for.
CREATE FUNCTION replicate.await_reversal(request jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.wait_for_sync(s ->> 'name', (request ->> 'timeout')::interval)::text)
      FROM jsonb_array_elements(request -> 'subscriptions') s, replicate.takeovers t
      JOIN replicate.publication_settings p ON p.name = t.publication
     WHERE s ->> 'init' = 'trust' AND token = (request ->> 'token')::uuid AND NOT sync_with_backup
$$;
