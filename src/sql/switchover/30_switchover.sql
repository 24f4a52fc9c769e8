/*
 * The publisher's side of a switchover.
 *
 * 1. The subscriber makes the publication, behind a fence of its own, and starts to capture.
 * 2. The publisher commits its fence, waits for those who were writing, and drains.
 * 3. It pauses the subscriptions and commits that it is handing over.
 * 4. The subscriber, in one transaction, sets the sequences, makes the subscriptions and drops its fence.
 * 5. The publisher drops its subscriptions.
 *
 * After step 3 the publisher's fence goes only once the subscriber has made sure that step 4 cannot
 * commit.  So whatever is interrupted, at most one side takes writes.
 */

CREATE FUNCTION replicate.commit_call(function text, argument text) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_commit_call';

CREATE FUNCTION replicate.call_subscriber(dsn text, function text, argument text) RETURNS text
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_call_subscriber';

-- For calls whose steps commit by themselves: they must see those, hold none up, and take turns.
CREATE FUNCTION replicate.require_lone_call(call text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_superuser(call);
    SELECT replicate.fail('active_sql_transaction',
                          format('%s() needs a READ COMMITTED transaction that has not written', call),
                          'Call it by itself.  Its steps commit as they go, and cannot be rolled back.')
     WHERE pg_current_xact_id_if_assigned() IS NOT NULL
        OR current_setting('transaction_isolation') <> 'read committed';
    SELECT replicate.fail('read_only_sql_transaction',
                          format('cannot call %s() in a read-only transaction', call),
                          'Call it on the primary server.')
     WHERE current_setting('transaction_read_only')::boolean;
    SELECT replicate.fail('object_in_use', 'another session is changing the role of this database',
                          'Wait for it to end.')
     WHERE NOT pg_try_advisory_xact_lock(hashtextextended('replicate.fences', 0));
$$;

-- Why a subscriber may differ from the publisher even when it has all of the queue, or NULL.
CREATE FUNCTION replicate.obstacle(subscription int, OUT problem text, OUT hint text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT v.problem, v.hint
      FROM replicate.delivery_state d JOIN replicate.findings f USING (id), LATERAL (VALUES
           (1, d.state <> 'replicating', 'it is ' || d.state, coalesce(d.command, 'Look at replicate.status.')),
           (2, d.apply_delay IS NOT NULL, 'it has an apply_delay', 'Set that to 0 first.'),
           (2, d.id IN (SELECT r.subscription FROM replicate.due_runs r), 'it has a schedule', 'Set that to 0 first.'),
           (2, d.id IN (SELECT s.id FROM replicate.subscription_settings s WHERE pulled_by IS NOT NULL),
            'it is a pull subscription', 'Replace it by a push subscription, with init => ''nosync''.'),
           (3, f.problem IS NOT NULL, f.problem, coalesce(f.command, f.advice, 'Look at replicate.status.')),
           (4, EXISTS (SELECT FROM replicate.requested_checks
                        WHERE subscription_id = d.id AND mends AND not_before <= now()),
            'its tables are being mended', 'Try again when that is done.')) v(rank, applies, problem, hint)
     WHERE id = subscription AND applies ORDER BY rank LIMIT 1
$$;

CREATE FUNCTION replicate.require_whole_copy(s replicate.subscription_settings) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('feature_not_supported',
                          format('cannot reverse subscription "%s": %s', s.name, problem),
                          'Only a push subscriber that has all rows and columns as they are can take over.')
      FROM (SELECT format('it is to a %s publication', kind) FROM replicate.publication_settings
             WHERE id = s.publication_id AND kind <> 'transactional'
            UNION ALL
            SELECT format('table %s is filtered, reshaped or applied by routines', relid::regclass)
              FROM replicate.article_settings WHERE publication_id = s.publication_id
            UNION ALL
            SELECT 'it is a pull subscription' WHERE s.pulled_by IS NOT NULL
            UNION ALL
            SELECT 'this server is not the publisher' FROM replicate.fences
             WHERE publication_id = s.publication_id AND state IN ('awaiting', 'replaced')) v(problem)
$$;

-- What replication writes here passes the fence, and would never reach the new publisher.
CREATE FUNCTION replicate.require_no_upstream(s replicate.subscription_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fed text[] := ARRAY(SELECT replicate.qualified_name(r.relid) FROM pg_subscription_rel,
                               replicate.descendants(ARRAY[srrelid]) r(relid));
BEGIN
    IF to_regclass('replicate.subscriber_tables') IS NOT NULL THEN
        PERFORM replicate.require_own_records();
        fed := fed || ARRAY(SELECT target FROM replicate.subscriber_tables WHERE NOT has_left);
    END IF;
    PERFORM replicate.fail('feature_not_supported',
                format('cannot reverse subscription "%s": table %s is itself replicated to here', s.name, name),
                'Drop that subscription, or if it is gone, delete its rows from replicate.subscriber_tables.')
       FROM unnest(replicate.member_names(s.publication_id)) name WHERE name = ANY (fed);
END
$$;

CREATE FUNCTION replicate.require_reversible(s replicate.subscription_settings) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_whole_copy(s);
    SELECT replicate.require_no_upstream(s);
    SELECT replicate.fail('object_not_in_prerequisite_state',
                          format('cannot reverse subscription "%s": %s', s.name, problem), hint)
      FROM replicate.obstacle(s.id) WHERE problem IS NOT NULL;
$$;

-- The other end is about to be told a superuser's way in, so no lesser role may have chosen it.
CREATE FUNCTION replicate.require_trusted_address(s replicate.subscription_settings) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('insufficient_privilege',
               format('the connection string of subscription "%s" was not given by a superuser', s.name),
               'Give it again, with replicate.alter_subscription().')
     WHERE s.needs_password
$$;

-- Makes sure that the subscriber can publish, and says if it has the extension yet.
CREATE FUNCTION replicate.inspect_successor(s replicate.subscription_settings) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    facts CONSTANT jsonb := replicate.ask_subscriber(s.dsn, false, $query$
        SELECT current_setting('is_superuser')::boolean AS is_superuser,
               EXISTS (SELECT FROM pg_settings WHERE name = 'shared_preload_libraries'
                          AND setting ~ '\mreplicate\M') AS is_preloaded,
               current_setting('wal_level') = 'logical' AS is_logical,
               current_setting('archive_mode') <> 'off' AS archives,
               EXISTS (SELECT FROM pg_extension WHERE extname = 'replicate') AS has_extension,
               ($query$ || replicate.ownership_query() || ') AS statements');
BEGIN
    PERFORM replicate.require_trusted_address(s);
    PERFORM replicate.fail(code, format('the subscriber of "%s" cannot publish: %s', s.name, problem), hint)
       FROM (VALUES
            ('is_superuser', '42501', 'the role that connects to it is no superuser',
             concat('As a superuser there, run: ' || (facts ->> 'statements') || ' ',
                    'Give the subscription that role''s connection string, with replicate.alter_subscription().')),
            ('is_preloaded', '55000', 'replicate is not in its shared_preload_libraries',
             'Install replicate there, add it to shared_preload_libraries and restart that server.'),
            ('is_logical', '55000', 'its wal_level is not logical',
             'Set wal_level = logical there, and restart that server.')) v(fact, code, problem, hint)
      WHERE NOT (facts -> fact)::boolean;
    IF NOT (facts -> 'archives')::boolean
       AND (SELECT sync_with_backup FROM replicate.publication_settings WHERE id = s.publication_id) THEN
        RAISE WARNING 'the subscriber does not archive WAL, so as the publisher it will wait for backup_completed()';
    END IF;
    RETURN facts -> 'has_extension';
END
$$;

-- The subscriptions as the successor is to have them.  Mending one would end its delay, so that waits.
CREATE FUNCTION replicate.moved_subscriptions(s replicate.subscription_settings, reverse_dsn text, level int[])
RETURNS jsonb LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_agg(fields - 'token' - 'loader_token'
               || jsonb_build_object('init', CASE WHEN id = ANY (level) THEN 'trust' ELSE 'again' END)
               || CASE WHEN id = s.id
                       THEN jsonb_build_object('dsn', reverse_dsn, 'needs_password', false, 'address', NULL,
                                               'paused', false)
                       ELSE jsonb_build_object('paused', apply_delay IS NOT NULL OR replicate.is_held_back(id)
                           OR paused AND NOT EXISTS (SELECT FROM replicate.fences f WHERE id = ANY (f.paused)))
                  END ORDER BY id <> s.id)
      FROM jsonb_array_elements(replicate.describe_subscriptions(s.publication_id)) fields
      JOIN replicate.subscription_settings ON name = fields ->> 'name'
$$;

CREATE FUNCTION replicate.sequence_values(publication int)
RETURNS TABLE (name text, value bigint, is_called boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    FOR name IN SELECT DISTINCT replicate.qualified_name(relid)
                  FROM replicate.published_sequences(publication) LOOP
        EXECUTE format('SELECT last_value, is_called FROM %s', name) INTO value, is_called;
        RETURN NEXT;
    END LOOP;
END
$$;

-- This and the next three are steps that commit by themselves.  They take the subscription's "name".
CREATE FUNCTION replicate.begin_draining(step jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
    SELECT replicate.begin_administration();
    INSERT INTO replicate.fences (publication, publication_id, state, subscription)
    SELECT p.name, p.id, 'draining', s.name
      FROM replicate.find_subscription(step ->> 'name') s
      JOIN replicate.publication_settings p ON p.id = s.publication_id;
    SELECT replicate.log_event(step ->> 'name', 'fenced');
$$;

CREATE FUNCTION replicate.begin_handover(step jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
DECLARE
    s CONSTANT replicate.subscription_settings := replicate.find_subscription(step ->> 'name');
    running int[];
BEGIN
    PERFORM replicate.begin_administration();
    running := ARRAY(SELECT id FROM replicate.subscription_settings
                      WHERE publication_id = s.publication_id AND NOT paused);
    PERFORM replicate.halt_delivery(id) FROM unnest(running) id;
    UPDATE replicate.subscription_settings SET paused = true WHERE id = ANY (running);
    UPDATE replicate.fences SET state = 'handing over', paused = paused || running WHERE subscription = s.name;
END
$$;

CREATE FUNCTION replicate.end_handover(step jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
DECLARE
    s CONSTANT replicate.subscription_settings := replicate.find_subscription(step ->> 'name');
BEGIN
    PERFORM replicate.begin_administration();
    UPDATE replicate.fences SET state = 'replaced', subscription = NULL, paused = NULL
     WHERE subscription = s.name;
    PERFORM replicate.log_event(s.name, 'handed over');
    PERFORM replicate.drop_subscription(n) FROM unnest(ARRAY(
        SELECT name FROM replicate.subscription_settings WHERE publication_id = s.publication_id)) n;
END
$$;

CREATE FUNCTION replicate.lift_fence(step jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
DECLARE
    running int[];
BEGIN
    PERFORM replicate.begin_administration();
    DELETE FROM replicate.fences WHERE subscription = step ->> 'name' RETURNING paused INTO running;
    UPDATE replicate.subscription_settings SET paused = false WHERE id = ANY (running);
    PERFORM replicate.log_event(step ->> 'name', 'switchover undone');
END
$$;

CREATE FUNCTION replicate.run_step(step text, s replicate.subscription_settings) RETURNS void LANGUAGE sql
RETURN replicate.commit_call(step, jsonb_build_object('name', (s).name)::text);

CREATE FUNCTION replicate.fence_state(s replicate.subscription_settings) RETURNS text LANGUAGE sql
RETURN (SELECT state FROM replicate.fences WHERE subscription = (s).name);

-- Step 5.  The other subscribers are shut to this server first, lest a backup of it overwrite them.
CREATE FUNCTION replicate.retire(s replicate.subscription_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    other replicate.subscription_settings;
BEGIN
    FOR other IN SELECT * FROM replicate.subscription_settings
                  WHERE publication_id = s.publication_id AND id <> s.id
    LOOP
        BEGIN
            PERFORM replicate.ask_subscriber(other.dsn, other.needs_password,
                                             replicate.shut_out_query(ARRAY[other.token, other.loader_token]));
        EXCEPTION WHEN OTHERS THEN
            RAISE NOTICE 'the subscriber of "%" cannot be told of its new publisher: %', other.name, SQLERRM;
        END;
    END LOOP;
    PERFORM replicate.run_step('end_handover', s);
END
$$;

-- Calls the subscriber's settle_takeover().
CREATE FUNCTION replicate.ask_takeover(s replicate.subscription_settings) RETURNS replicate.takeovers
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_populate_record(NULL::replicate.takeovers,
               nullif(replicate.call_subscriber(s.dsn, 'settle_takeover',
               jsonb_build_object('token', s.token, 'publication', name)::text)::jsonb, 'null'))
      FROM replicate.publication_settings WHERE id = s.publication_id
$$;

-- Ends an attempt one way or the other, and says if the subscriber has taken over.
CREATE FUNCTION replicate.settle_switchover(s replicate.subscription_settings) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    takeover replicate.takeovers;
BEGIN
    PERFORM replicate.run_step('lift_fence', s) WHERE replicate.fence_state(s) = 'draining';
    takeover := replicate.ask_takeover(s);
    IF takeover.token IS NULL THEN
        PERFORM replicate.run_step('lift_fence', s) WHERE replicate.fence_state(s) IS NOT NULL;
    ELSIF takeover.articles IS NULL AND replicate.fence_state(s) IS NOT NULL THEN
        PERFORM replicate.retire(s);
    ELSE
        PERFORM replicate.fail('object_not_in_prerequisite_state',
                               format('the subscriber of "%s" has been promoted', s.name),
                               'Make this server its subscriber with replicate.rejoin().');
    END IF;
    RETURN takeover.token IS NOT NULL;
END
$$;

-- Returns the position of a subscriber that has all that has committed.
CREATE FUNCTION replicate.drain(subscription int, deadline timestamptz) RETURNS pg_lsn
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT pg_switch_wal() FROM replicate.subscription_settings s
      JOIN replicate.publication_settings p ON p.id = publication_id
     WHERE s.id = subscription AND sync_with_backup;
    SELECT replicate.await_sync(subscription, deadline);
    SELECT applied_lsn FROM replicate.delivery_state WHERE id = subscription;
$$;

-- Has another subscriber take all that has committed, durably.  One that fails to is mended later.
CREATE FUNCTION replicate.is_level(other replicate.subscription_settings, deadline timestamptz) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (replicate.obstacle(other.id)).problem IS NULL
       AND (replicate.ask_subscriber(other.dsn, other.needs_password, format($query$
                WITH u AS (UPDATE replicate.subscriber_positions SET lsn = lsn
                            WHERE token = %L AND lsn >= %L RETURNING 1)
                SELECT count(*) = 1 AS is_level, set_config('synchronous_commit', 'local', true) FROM u$query$,
                other.token, replicate.drain(other.id, deadline)))::jsonb -> 'is_level')::boolean;
EXCEPTION WHEN OTHERS THEN
    RETURN false;
END
$$;

-- Returns those of the other subscriptions that are level, and the one that is reversed.
CREATE FUNCTION replicate.level_subscriptions(
    s replicate.subscription_settings, among int[], deadline timestamptz)
RETURNS int[] LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.id || ARRAY(
        SELECT id FROM (SELECT o, id FROM replicate.subscription_settings o
                         WHERE publication_id = s.publication_id AND id <> s.id
                           AND (id = ANY (among)) IS NOT FALSE OFFSET 0) others
         WHERE replicate.is_level(o, deadline))
$$;

-- Step 1, and all that keeps the next ones short.  Returns the subscriptions that keep up.
CREATE FUNCTION replicate.prepare_switchover(s replicate.subscription_settings, request jsonb) RETURNS int[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    timeout CONSTANT interval := request ->> 'timeout';
    level int[];
BEGIN
    PERFORM replicate.drain(s.id, replicate.deadline(timeout));
    level := replicate.level_subscriptions(s, NULL, replicate.deadline(timeout));
    PERFORM replicate.call_subscriber(s.dsn, 'prepare_takeover', (
                replicate.describe_publication(p) || request || jsonb_build_object(
                    'subscriptions', replicate.moved_subscriptions(s, request ->> 'reverse_dsn', level)))::text)
       FROM replicate.publication_settings p WHERE id = s.publication_id;
    PERFORM replicate.call_subscriber(s.dsn, 'await_readiness', request::text);
    PERFORM replicate.await_writers(s.publication_id, replicate.deadline(timeout));
    PERFORM replicate.drain(s.id, replicate.deadline(timeout));
    RETURN level;
END
$$;

-- Steps 2 to 4, during which neither side takes writes.  Returns the last request.
CREATE FUNCTION replicate.hand_over(s replicate.subscription_settings, request jsonb, level int[]) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline CONSTANT timestamptz := replicate.deadline((request ->> 'timeout')::interval);
BEGIN
    PERFORM replicate.run_step('begin_draining', s);
    PERFORM replicate.await_writers(s.publication_id, deadline);
    request := request || jsonb_build_object('lsn', replicate.drain(s.id, deadline));
    PERFORM replicate.require_reversible(s);
    level := replicate.level_subscriptions(s, level, deadline);
    request := request || jsonb_build_object(
        'members', replicate.member_names(s.publication_id),
        'sequences', ARRAY(SELECT v FROM replicate.sequence_values(s.publication_id) v),
        'subscriptions', replicate.moved_subscriptions(s, request ->> 'reverse_dsn', level));
    PERFORM replicate.run_step('begin_handover', s);
    PERFORM replicate.call_subscriber(s.dsn, 'take_over', request::text);
    RETURN request;
END
$$;

-- After an error.  Says if the subscriber has taken over nonetheless.
CREATE FUNCTION replicate.try_to_settle(s replicate.subscription_settings) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN replicate.settle_switchover(s);
EXCEPTION WHEN OTHERS THEN
    IF replicate.fence_state(s) IS NOT NULL THEN
        RAISE WARNING 'the switchover could not be undone, so writes are still refused here'
            USING DETAIL = SQLERRM, HINT = replicate.switchover_hint(s.name);
    END IF;
    RETURN false;
END
$$;

-- The roles have changed by now, so nothing here is an error.
CREATE FUNCTION replicate.report_reversal(s replicate.subscription_settings, request jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    other jsonb;
BEGIN
    FOR other IN SELECT o FROM jsonb_array_elements(request -> 'subscriptions') o WHERE o ->> 'init' <> 'trust'
    LOOP
        RAISE NOTICE 'subscription "%" was not level, so the new publisher mends it by difference%',
            other ->> 'name', CASE WHEN (other -> 'paused')::boolean THEN ' when it is resumed' ELSE '' END;
    END LOOP;
    PERFORM replicate.call_subscriber(s.dsn, 'await_reversal', request::text);
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'the roles have changed, but the new publisher does not deliver to all subscribers yet'
        USING DETAIL = SQLERRM, HINT = 'Look at replicate.status there.';
END
$$;

-- The lock lets the subscriber tell if reverse_dsn leads here.
CREATE FUNCTION replicate.new_request(s replicate.subscription_settings, reverse_dsn text, timeout interval)
RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
DECLARE
    attempt CONSTANT uuid := gen_random_uuid();
BEGIN
    PERFORM replicate.deadline(timeout), replicate.redact(reverse_dsn);
    PERFORM replicate.fail('null_value_not_allowed', 'reverse_dsn is null',
                           'Name this database, as the subscriber reaches it.')
      WHERE reverse_dsn IS NULL;
    PERFORM pg_advisory_xact_lock(hashtextextended(attempt::text, 0));
    RETURN jsonb_build_object('attempt', attempt, 'name', s.name, 'token', s.token, 'reverse_dsn', reverse_dsn,
                              'timeout', timeout);
END
$$;

CREATE FUNCTION replicate.switchover(subscription text, reverse_dsn text, timeout interval DEFAULT '30 s')
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    s replicate.subscription_settings;
    request jsonb;
BEGIN
    PERFORM replicate.require_lone_call('switchover');
    s := replicate.find_subscription(subscription);
    PERFORM replicate.require_no_distribution('switchover()') WHERE replicate.publisher_of(s.publication_id) <> 0;
    request := replicate.new_request(s, reverse_dsn, timeout);
    IF replicate.fence_state(s) IS NOT NULL THEN
        IF replicate.settle_switchover(s) THEN
            RETURN;
        END IF;
    END IF;
    PERFORM replicate.require_no_switchover(s.publication_id);
    PERFORM replicate.require_publisher(more => 1);
    PERFORM replicate.require_reversible(s);
    IF NOT replicate.inspect_successor(s) THEN
        PERFORM replicate.ask_subscriber(s.dsn, false, 'CREATE EXTENSION replicate');
    END IF;
    BEGIN
        request := replicate.hand_over(s, request, replicate.prepare_switchover(s, request));
    EXCEPTION WHEN OTHERS OR query_canceled THEN
        IF replicate.try_to_settle(s) THEN
            RETURN;
        END IF;
        RAISE;
    END;
    PERFORM replicate.retire(s);
    PERFORM replicate.report_reversal(s, request);
END
$$;

COMMENT ON FUNCTION replicate.switchover IS
    'Makes a subscriber the publisher, and this database its subscriber. Also finishes an interrupted call.';

CREATE FUNCTION replicate.cancel_switchover(subscription text, force boolean DEFAULT false) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.subscription_settings;
BEGIN
    PERFORM replicate.require_lone_call('cancel_switchover');
    s := replicate.find_subscription(subscription);
    IF replicate.settle_switchover(s) THEN
        PERFORM replicate.fail('object_not_in_prerequisite_state',
                               'the subscriber had taken over, so the switchover has been finished instead',
                               'To go back, call replicate.switchover() there.');
    END IF;
EXCEPTION
    WHEN undefined_function THEN
        -- Without the extension, the subscriber has nothing to undo.
        PERFORM replicate.run_step('lift_fence', s) WHERE force AND replicate.fence_state(s) IS NOT NULL;
        PERFORM replicate.require_no_switchover(s.publication_id);
    WHEN connection_exception THEN
        IF replicate.fence_state(s) IS NOT NULL AND force IS NOT TRUE THEN
            RAISE USING ERRCODE = SQLSTATE, DETAIL = SQLERRM,
                MESSAGE = 'cannot undo the switchover, because the subscriber may have taken over',
                HINT = 'Try again when it is back.  Pass force => true only if it is gone for good.';
        END IF;
        PERFORM replicate.run_step('lift_fence', s) WHERE replicate.fence_state(s) IS NOT NULL;
        RAISE NOTICE 'the subscriber cannot be told; call this again if it comes back';
END
$$;

COMMENT ON FUNCTION replicate.cancel_switchover IS
    'Undoes an interrupted switchover, unless the subscriber has taken over.';
