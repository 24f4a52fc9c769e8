/*
 * Several writers: what linked nodes tell each other every few seconds, and the cleanup that follows.
 *
 * An agent takes a stamp, waits until the transactions that were running have ended and all up to
 * then is delivered, and promises that nothing earlier is to come.  The receiver has then "heard"
 * that stamp.  The promise also returns what the sender had heard when it was made, which is thus
 * "echoed".  A version below both, for all links, can no longer meet a change that is concurrent.
 */

CREATE FUNCTION replicate.progress_of(node int) RETURNS replicate.link_progress
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO replicate.link_progress SELECT node
     WHERE NOT EXISTS (SELECT FROM replicate.link_progress p WHERE p.node = progress_of.node) ON CONFLICT DO NOTHING;
    SELECT * FROM replicate.link_progress p WHERE p.node = progress_of.node;
$$;

-- Returns the promise that can be given now, if any, and begins the next.  An idle link writes nothing.
CREATE FUNCTION replicate.keep_promise(link replicate.linked_nodes, shown pg_lsn, is_busy boolean) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Before this transaction has an ID, which is thus later than those of all who have earlier stamps
    stamp bigint := replicate.next_stamp();
    p replicate.link_progress := replicate.progress_of(link.node);
    promise jsonb := CASE WHEN p.promised_lsn <= shown
                          THEN jsonb_build_object('heard', p.promised, 'echoed', p.promised_heard) END;
BEGIN
    IF link.kind = 'snapshot' THEN
        RETURN '{}';
    ELSIF p.promised_lsn IS NULL AND p.promised_xid < pg_snapshot_xmin(pg_current_snapshot()) THEN
        UPDATE replicate.link_progress SET promised_lsn = pg_current_wal_insert_lsn() WHERE node = link.node;
    ELSIF (promise IS NOT NULL OR p.promised_xid IS NULL) AND (keep_promise.is_busy OR p.is_busy) THEN
        UPDATE replicate.link_progress
           SET promised = stamp, promised_heard = p.heard, promised_xid = pg_current_xact_id(), promised_lsn = NULL
         WHERE node = link.node;
    END IF;
    RETURN coalesce(promise, '{}');
END
$$;

CREATE FUNCTION replicate.has_fresh_versions(link replicate.linked_nodes) RETURNS boolean LANGUAGE sql
    RETURN replicate.last_version() > (link).horizon;

CREATE FUNCTION replicate.make_report(subscription int, shown jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.keep_promise(l, (shown #>> '{}')::pg_lsn, replicate.has_fresh_versions(l)) || jsonb_build_object(
               'sequences', replicate.shared_sequences(l),
               'tables', (SELECT coalesce(jsonb_object_agg(relid, target), '{}') FROM replicate.published
                           WHERE publication_id = l.publication_id AND l.role = 'hub'))
      FROM replicate.link_of(subscription) l
$$;

-- Returns the hub's OIDs of the tables in which a change has had no verdict, as after a skip.
CREATE FUNCTION replicate.clean_up_versions(link replicate.linked_nodes, until bigint) RETURNS oid[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[] := ARRAY(SELECT relid FROM replicate.writable_tables WHERE publication_id = link.publication_id);
    unanswered oid[];
BEGIN
    PERFORM replicate.hold_receivers(link.publication_id);
    IF link.role = 'site' THEN
        unanswered := ARRAY(
            SELECT source FROM replicate.site_tables t
             WHERE publication_id = link.publication_id AND EXISTS (
                 SELECT FROM replicate.row_versions v
                  WHERE v.relid = t.relid AND stamp <= until AND state <> 'j' AND NOT EXISTS (
                      SELECT FROM replicate.row_versions
                       WHERE (relid, key) = (v.relid, v.key) AND (stamp, state) > (v.stamp, v.state))));
        UPDATE replicate.skip_log SET applied_at = now()
         WHERE subscription_id = link.subscription_id AND applied_at IS NULL
           AND lsn <= (SELECT applied_lsn FROM replicate.delivery_state WHERE id = link.subscription_id);
    END IF;

    -- A merge publication keeps the last version of each row that exists, as its lineage.
    DELETE FROM replicate.row_versions v
     WHERE relid = ANY (tables) AND stamp <= until AND (link.kind <> 'merge' OR state IN ('d', 'p') OR EXISTS (
         SELECT FROM replicate.row_versions
          WHERE (relid, key) = (v.relid, v.key) AND (stamp, state) > (v.stamp, v.state) AND stamp <= until));
    DELETE FROM replicate.row_versions WHERE relid IN (
        SELECT relid FROM replicate.writer_names EXCEPT SELECT relid FROM replicate.writable_tables);
    DELETE FROM replicate.site_commits WHERE node = link.own_node AND stamp <= until;
    UPDATE replicate.writer_publications SET horizon = until WHERE publication_id = link.publication_id;
    RETURN unanswered;
END
$$;

CREATE FUNCTION replicate.take_promise(link replicate.linked_nodes, promise jsonb) RETURNS oid[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET synchronous_commit = local AS $$
DECLARE
    until bigint;
BEGIN
    PERFORM replicate.progress_of(link.node), replicate.advance_clock((promise ->> 'heard')::bigint, false);
    UPDATE replicate.link_progress
       SET heard = (promise ->> 'heard')::bigint, echoed = (promise ->> 'echoed')::bigint
     WHERE node = link.node AND (heard, echoed) < ((promise ->> 'heard')::bigint, (promise ->> 'echoed')::bigint);
    SELECT min(coalesce(least(heard, echoed), 0)) INTO until
      FROM replicate.writer_links LEFT JOIN replicate.link_progress USING (node)
     WHERE publication_id = link.publication_id;
    RETURN CASE WHEN until > link.horizon AND link.is_open THEN replicate.clean_up_versions(link, until) END;
END
$$;

-- Runs on the other node.
CREATE FUNCTION replicate.take_report(report jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes := replicate.find_link(replicate.sender());
    ranges replicate.range_report[] := replicate.report_ranges(link, replicate.texts_of(report -> 'sequences'));
    unanswered oid[] := CASE WHEN report ? 'heard' THEN replicate.take_promise(link, report) END;
BEGIN
    PERFORM replicate.follow_hub(link, report -> 'tables') WHERE link.role = 'site';
    RETURN jsonb_build_object(
        'ranges', ranges, 'unanswered', coalesce(unanswered, '{}'),
        'is_busy', replicate.has_fresh_versions(replicate.find_link(link.node)),
        'upload', (SELECT to_jsonb(d) FROM (
                       SELECT state, last_error, error_lsn, name, advice, command FROM replicate.delivery_state
                        WHERE id = link.subscription_id AND link.role = 'site') d));
END
$$;

-- Returns the ranges that the other node is to get, or NULL.  A site that cannot send stops its subscription.
CREATE FUNCTION replicate.take_answer(subscription int, answer jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes := replicate.link_of(subscription);
    upload jsonb := answer -> 'upload';
    trouble text := CASE upload ->> 'state' WHEN 'paused' THEN 'it is paused there' ELSE upload ->> 'last_error' END;
BEGIN
    IF upload ->> 'state' = 'stopped' THEN
        PERFORM replicate.fail('data_exception', 'the subscriber''s changes cannot be taken: ' || trouble,
            CASE WHEN upload ->> 'command' IS NULL THEN upload ->> 'advice'
            ELSE 'They are kept there. Remove the cause' || coalesce(
                ', or leave them out with SELECT replicate.skip_transaction(' || quote_literal(upload ->> 'name')
                || ', ' || quote_literal(upload ->> 'error_lsn') || '); on the subscriber.', '.') END);
    END IF;
    UPDATE replicate.link_progress SET is_busy = (answer -> 'is_busy')::boolean, upload_error = trouble
     WHERE node = link.node AND (is_busy, upload_error) IS DISTINCT FROM ((answer -> 'is_busy')::boolean, trouble);
    INSERT INTO replicate.requested_checks (subscription_id, relid, mends)
    SELECT subscription, jsonb_array_elements_text(answer -> 'unanswered')::oid, true WHERE link.kind <> 'snapshot';
    PERFORM replicate.announce_ddl(to_agents => false) WHERE FOUND;
    PERFORM replicate.widen_sequences();
    RETURN replicate.give_ranges(
        link, ARRAY(SELECT jsonb_populate_recordset(NULL::replicate.range_report, answer -> 'ranges')));
END
$$;

-- Runs on the hub.
CREATE FUNCTION replicate.accepts_uploads() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes := replicate.find_link(replicate.sender());
BEGIN
    PERFORM replicate.require_original();
    RETURN (SELECT NOT paused FROM replicate.subscription_settings WHERE id = link.subscription_id)
       AND NOT EXISTS (SELECT FROM replicate.due_runs
                        WHERE subscription = link.subscription_id AND due_at > clock_timestamp());
END
$$;

/*
 * Runs on another node, and returns when the nodes that it is linked with have all that it has written.
 * With "settles", a site then takes the hub's rows again without waiting for verdicts.
 */
CREATE FUNCTION replicate.flush_node(argument jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes := (SELECT l FROM replicate.linked_nodes l WHERE node = (argument ->> 'sender')::int);
    deadline timestamptz := replicate.deadline((argument ->> 'timeout')::interval);
    stamp bigint := replicate.await_earlier_stamps();
BEGIN
    PERFORM replicate.await_sync(subscription_id, deadline) FROM replicate.writer_links
      WHERE publication_id = link.publication_id AND subscription_id IS NOT NULL;
    IF (argument -> 'settles')::boolean AND link.role = 'site' THEN
        PERFORM replicate.fail('object_in_use', 'a transaction is still prepared on the publisher', 'Try again.')
           FROM replicate.subscription_settings
          WHERE id = link.subscription_id AND replicate.ask_subscriber(dsn, false, format(
              'SELECT EXISTS (SELECT FROM replicate.doubts_of(%s) g'
              ' WHERE split_part(g, '':'', 4)::bigint <= %s) AS any',
              link.own_node, stamp))::jsonb -> 'any' = 'true';
        PERFORM replicate.clean_up_versions(link, stamp);
    END IF;
    RETURN NULL;
END
$$;

-- Says how to flush a site before its agent delivers, or returns NULL.  A run begins with the site's
-- changes.  Tables that are loaded at a cut must not lose them, and get no verdicts from before it.
CREATE FUNCTION replicate.uploads_to_await(subscription int, unused jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object('sender', own_node, 'timeout', '1 min', 'settles', mends)
      FROM replicate.link_of(subscription) l JOIN replicate.subscription_settings s ON s.id = subscription
      JOIN replicate.subscription_state st USING (id),
           LATERAL (SELECT l.kind = 'snapshot'
                        OR (ready_stamp >= replicate.articles_stamp(s.publication_id)) IS NOT TRUE) m(mends)
     WHERE role = 'hub' AND (mends OR s.schedule IS NOT NULL OR l.state = 'leaving')
$$;

CREATE FUNCTION replicate.await_uploads(link replicate.linked_nodes, deadline timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    LOOP
        BEGIN
            PERFORM replicate.call_linked(link, 'flush_node', jsonb_build_object(
                'timeout', extract(epoch FROM greatest(deadline - clock_timestamp(), '0'))));
            RETURN;
        EXCEPTION WHEN connection_exception OR admin_shutdown OR crash_shutdown OR cannot_connect_now THEN
            PERFORM replicate.pause_until(deadline, 'the subscriber to be reachable');
        END;
    END LOOP;
END
$$;

-- The subscriber must take writes before it can be asked for them, and then gets the verdicts.
CREATE FUNCTION replicate.await_both_ways(subscription int, deadline timestamptz) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.await_sync(subscription, deadline);
    SELECT replicate.await_uploads(replicate.link_of(subscription), deadline);
    SELECT replicate.await_sync(subscription, deadline);
$$;

CREATE FUNCTION replicate.exchange_now(subscription int, deadline text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_exchange_now';

CREATE FUNCTION replicate.is_site(subscription int) RETURNS boolean LANGUAGE sql STABLE
    RETURN EXISTS (SELECT FROM replicate.linked_nodes WHERE subscription_id = subscription AND role = 'hub');

-- For wait_for_sync() and synchronize()
CREATE FUNCTION replicate.await_site(subscription int, deadline timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
DECLARE
    link replicate.linked_nodes := replicate.link_of(subscription);
BEGIN
    IF link.kind = 'snapshot' THEN
        PERFORM replicate.await_refresh(subscription, deadline);
        PERFORM replicate.await_uploads(link, deadline);
    ELSE
        PERFORM replicate.exchange_now(subscription, deadline::text);
    END IF;
END
$$;
