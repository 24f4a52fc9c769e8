/*
 * Several writers: bringing another node in, and letting it go.
 *
 * The call only makes a subscription and a link.  Its agent prepares the other node, whose tables
 * then refuse writes, and makes the first copy as ever.  Then it opens the node, which starts the
 * subscription in the other direction.  Each step can be repeated.
 */

CREATE FUNCTION replicate.call_node(dsn text, function text, argument jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT nullif(replicate.call_subscriber(dsn, function, argument::text), '')::jsonb
$$;

CREATE FUNCTION replicate.call_linked(link replicate.linked_nodes, function text, argument jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.call_node(dsn, function, argument || jsonb_build_object('sender', link.own_node))
      FROM replicate.subscription_settings WHERE id = link.subscription_id
$$;

CREATE FUNCTION replicate.quote_option(value text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN '''' || regexp_replace(value, E'([''\\\\])', E'\\\\\\1', 'g') || '''';

-- The address from which the other node has seen this one come, with our own port, database and user.
CREATE FUNCTION replicate.guess_own_dsn(address text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('host=%s port=%s dbname=%s user=%s', replicate.quote_option(coalesce(
               address, btrim(split_part(current_setting('unix_socket_directories'), ',', 1), ' "'))),
           current_setting('port'), replicate.quote_option(current_database()), replicate.quote_option(session_user))
$$;

-- Runs on the other node.  Advisory locks are per database, so only the caller's has the nonce taken.
CREATE FUNCTION replicate.check_node(offer jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    hint CONSTANT text := format('Pass %s, by which that node can connect to this one as a superuser.',
                                 offer ->> 'option');
    answer jsonb;
BEGIN
    PERFORM replicate.fail('feature_not_supported', 'the other node has a remote distributor',
                           'A node that takes writes needs a queue of its own.')
       FROM replicate.capture_settings WHERE distributor IS NOT NULL;
    PERFORM replicate.require_publisher(more => (offer ->> 'links')::int, captures => true);
    IF offer ->> 'return_dsn' IS NULL THEN
        RETURN NULL;
    END IF;
    BEGIN
        answer := replicate.ask_subscriber(offer ->> 'return_dsn', false, format(
            'SELECT NOT pg_try_advisory_xact_lock((%s)::bigint) AND current_setting(''is_superuser'')::bool AS ok',
            (offer ->> 'nonce')::bigint));
    EXCEPTION WHEN connection_exception THEN
        PERFORM replicate.fail('invalid_parameter_value', 'the other node cannot connect back', hint, SQLERRM);
    END;
    PERFORM replicate.fail('invalid_parameter_value',
                'the way back leads to another database, or is not a superuser''s', hint)
      WHERE NOT (answer -> 'ok')::boolean;
    PERFORM replicate.require_no_own_tables(offer -> 'publication') WHERE offer ->> 'role' = 'peer';
    RETURN NULL;
END
$$;

-- Returns the connection string by which the node reaches this one, or NULL if it pulls and so has one.
-- option is the one that can give it.
CREATE FUNCTION replicate.require_node(publication int, dsn text, return_dsn text, option text, role text)
RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    nonce bigint := hashtextextended(gen_random_uuid()::text, 0);
    node jsonb := replicate.ask_subscriber(dsn, false, $query$
        SELECT current_setting('is_superuser')::boolean AS is_superuser, host(inet_client_addr()) AS address,
               getdatabaseencoding() AS encoding,
               EXISTS (SELECT FROM pg_extension WHERE extname = 'replicate') AS has_extension$query$);
BEGIN
    PERFORM replicate.fail(code, problem, hint) FROM (VALUES
        (NOT (node -> 'has_extension')::boolean, '55000', 'the other node does not have the extension replicate',
         'Every node that takes writes needs it. Set it up like a publisher, and run there:'
         ' CREATE EXTENSION replicate;'),
        (NOT (node -> 'is_superuser')::boolean, '42501', 'the connection to the other node is not a superuser''s',
         'Name a superuser in the connection string.'),
        (node ->> 'encoding' <> getdatabaseencoding(), '0A000', 'the other node''s database has another encoding',
         format('Create it with encoding %s.', getdatabaseencoding()))) v(applies, code, problem, hint)
     WHERE applies;
    IF dsn !~ '^service=replicate_pull_' THEN
        return_dsn := coalesce(return_dsn, replicate.guess_own_dsn(node ->> 'address'));
    END IF;
    PERFORM pg_advisory_xact_lock(nonce);
    PERFORM replicate.call_node(dsn, 'check_node', jsonb_build_object(
        'return_dsn', return_dsn, 'option', option, 'nonce', nonce, 'role', role,
        'links', 1 + (SELECT count(*) FROM replicate.writer_links
                       WHERE publication_id = publication AND role = 'peer'),
        'publication', replicate.describe_scope(publication)));
    RETURN return_dsn;
END
$$;

-- Makes a subscription of this database a link, whose agent will bring the other node in.
CREATE FUNCTION replicate.sponsor_node(subscription int, role text, own_name text, return_dsn text, option text)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    s replicate.subscription_settings := (SELECT o FROM replicate.subscription_settings o WHERE o.id = subscription);
BEGIN
    PERFORM replicate.require_trust('let another node write'), replicate.require_trusted_address(s);
    PERFORM replicate.fail('feature_not_supported', problem, hint) FROM (VALUES
        (NOT EXISTS (SELECT FROM replicate.publication_settings p WHERE p.id = s.publication_id),
         'a remote distributor''s subscribers cannot write', 'Subscribe on a publisher that has its own queue.'),
        (NOT replicate.is_superuser(to_regrole(quote_ident(s.pulled_by))) AND s.pulled_by IS NOT NULL,
         'a subscriber that writes must pull as a superuser', 'Subscribe again as one, with init => ''nosync''.'),
        (s.seed IS NOT NULL, 'a node that takes writes cannot start from a backup', 'Use init => ''nosync''.'),
        (EXISTS (SELECT FROM replicate.fences f WHERE f.publication_id = s.publication_id),
         'the publication has been handed over to another server', 'Subscribe there.')) v(applies, problem, hint)
     WHERE applies;
    return_dsn := replicate.require_node(s.publication_id, s.dsn, return_dsn, option, role);

    INSERT INTO replicate.writer_publications (publication_id, role, node_name, dsn, is_open)
    VALUES (s.publication_id, role, own_name, return_dsn, true) ON CONFLICT DO NOTHING;
    INSERT INTO replicate.writer_links (publication_id, name, subscription_id, is_sponsor, return_dsn, state)
    VALUES (s.publication_id, s.name, s.id, true, return_dsn, 'copying');
    PERFORM replicate.require_writable_options(s.publication_id);
    PERFORM replicate.require_writable_tables(s.publication_id, NULL);
    PERFORM replicate.ensure_identity(NULL);
    UPDATE replicate.subscription_state st SET ready_stamp = NULL WHERE st.id = subscription;
END
$$;

-- For create_subscription() and alter_subscription().  NULL leaves an option as it is.
CREATE FUNCTION replicate.set_updates(
    subscription int, updates text, priority numeric, publisher_dsn text, is_new boolean, schedule interval)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    link replicate.linked_nodes := replicate.link_of(subscription);
    s replicate.subscription_settings := (SELECT o FROM replicate.subscription_settings o WHERE o.id = subscription);
    kind text := (SELECT p.kind FROM replicate.offered_publications p WHERE p.id = s.publication_id);
BEGIN
    updates := coalesce(updates, CASE WHEN is_new AND kind = 'merge' THEN 'queued' END);
    PERFORM replicate.refuse_option(format('publication "%s" is for a subscriber''s own changes', p.name),
                                    'Make another one for further subscribers.')
       FROM replicate.publication_settings p WHERE p.id = s.publication_id AND p.kind = 'upload' AND is_new;
    IF num_nonnulls(updates, priority, publisher_dsn) = 0 THEN
        RETURN;
    END IF;
    updates := coalesce(updates, link.updates, 'none');
    PERFORM replicate.require_choice('updates', updates, 'none', 'queued', 'immediate', 'immediate_or_queued');
    PERFORM replicate.refuse_option(problem, hint) FROM (VALUES
        (kind = 'upload' OR kind = 'peer' AND (updates <> 'none' OR link.node IS NOT NULL),
         'updates does not apply to this subscription',
         'Peers join with replicate.add_peer(), and a subscriber''s options are set on its publisher.'),
        (link.updates = 'none' AND updates <> 'none', 'the subscriber has not yet stopped writing',
         'Call replicate.wait_for_sync() first.'),
        (kind = 'merge' AND updates LIKE 'immediate%', 'the sites of a merge publication work apart',
         'Leave updates out, or publish with kind => ''transactional''.'),
        (priority IS NOT NULL AND (kind <> 'merge' OR updates = 'none'),
         'priority applies only to the sites of a merge publication', 'Leave it out.'),
        (priority NOT BETWEEN 0 AND 1000000, 'priority must be between 0 and 1000000', 'The publisher''s is 100.'),
        (publisher_dsn IS NOT NULL AND updates = 'none', 'publisher_dsn applies only to a subscriber that writes',
         'Leave it out, or pass updates.')) v(applies, problem, hint) WHERE applies;
    PERFORM replicate.fail('configuration_limit_exceeded', 'immediate updating needs prepared transactions',
                'Run ALTER SYSTEM SET max_prepared_transactions = 100; and restart the server.')
      WHERE updates LIKE 'immediate%' AND current_setting('max_prepared_transactions') = '0';

    IF updates = 'none' THEN
        PERFORM replicate.release_site(link) WHERE link.node IS NOT NULL;
        RETURN;
    ELSIF link.node IS NULL THEN
        PERFORM replicate.sponsor_node(subscription, 'hub', 'publisher', publisher_dsn, 'publisher_dsn');
    ELSE
        PERFORM replicate.require_trust('change how another node writes');
        PERFORM replicate.require_node(s.publication_id, s.dsn, publisher_dsn, 'publisher_dsn', 'hub')
          WHERE publisher_dsn IS NOT NULL;
    END IF;
    UPDATE replicate.writer_links l
       SET updates = updates, priority = coalesce(priority, l.priority),
           return_dsn = coalesce(publisher_dsn, l.return_dsn)
     WHERE l.subscription_id = subscription;
    -- Sites work apart unless they are told otherwise.
    UPDATE replicate.subscription_settings o SET schedule = '100 years'
     WHERE o.id = subscription AND kind = 'merge' AND is_new AND schedule IS NULL;
    -- No agent is there to tell a snapshot's subscriber.
    UPDATE replicate.subscription_state st SET ready_stamp = NULL WHERE st.id = subscription AND kind = 'snapshot';
END
$$;

CREATE FUNCTION replicate.describe_scope(publication int) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
    SELECT replicate.describe_publication(p) - '{subscriptions, articles}'::text[]
      FROM replicate.publication_settings p WHERE id = publication
$$;

CREATE FUNCTION replicate.describe_node(subscription int, unused jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'role', CASE l.role WHEN 'hub' THEN 'site' ELSE 'peer' END, 'node', l.node, 'name', l.name, 'dsn', s.dsn,
        'sponsor', l.own_node, 'sponsor_name', l.own_name, 'token', s.token, 'updates', l.updates,
        'return_dsn', return_dsn, 'return_token', l.token, 'publication', replicate.describe_scope(l.publication_id),
        -- One that has lost its link may have lost changes too, and must be compared.
        'may_be_new', l.state <> 'open' OR l.role = 'hub' AND s.init = 'again' AND ready_stamp IS NULL)
      FROM replicate.linked_nodes l JOIN replicate.writer_links USING (node)
      JOIN replicate.subscription_settings s ON s.id = l.subscription_id JOIN replicate.subscription_state USING (id)
     WHERE s.id = subscription
$$;

-- It has no tables yet.  A site's has the name of its subscription, and keeps what it has sent as long
-- as the publisher would wait for it.
CREATE FUNCTION replicate.create_mirror(description jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    original replicate.active_publications := jsonb_populate_record(
        NULL::replicate.active_publications, (description #> '{publication, publication}') - 'tables');
    is_site boolean := description ->> 'role' = 'site';
    mirror text := CASE WHEN is_site THEN description ->> 'name' || '_upload' ELSE original.publication END;
    tables oid[] := ARRAY(SELECT to_regclass(jsonb_array_elements_text(description #> '{publication, members}')));
    publication int;
BEGIN
    PERFORM replicate.fail('object_in_use', format('table %s is written under another link already', relid::regclass),
                'If that has been dropped at its other end, drop its subscription on this node too.')
       FROM replicate.writer_triggers
      WHERE relid = ANY (tables);
    IF is_site AND EXISTS (SELECT FROM replicate.publications p WHERE p.publication = mirror
                           UNION ALL SELECT FROM replicate.subscriptions WHERE subscription = mirror) THEN
        mirror := mirror || '_' || (description ->> 'node');
    END IF;
    PERFORM replicate.create_publication(mirror, tables => '{}', max_retention => original.max_retention,
        min_retention => CASE WHEN is_site THEN original.max_retention ELSE original.min_retention END);
    UPDATE replicate.publication_settings SET kind = CASE WHEN is_site THEN 'upload' ELSE 'peer' END
     WHERE name = mirror RETURNING id INTO publication;
    INSERT INTO replicate.writer_publications (publication_id, role, node, node_name, dsn, is_open)
    VALUES (publication, description ->> 'role', (description ->> 'node')::int, description ->> 'name',
            CASE WHEN NOT is_site THEN description ->> 'dsn' END, false);
    INSERT INTO replicate.writer_links (node, publication_id, name, token, state)
    VALUES ((description ->> 'sponsor')::int, publication, description ->> 'sponsor_name',
            (description ->> 'token')::uuid, 'open');
    PERFORM replicate.close_tables((description ->> 'node')::int, tables);
END
$$;

CREATE FUNCTION replicate.way_back(description jsonb) RETURNS text LANGUAGE sql STABLE
    RETURN coalesce(description ->> 'return_dsn', (
        SELECT dsn FROM replicate.pull_settings
         WHERE replicate.pull_address(secret, identity) = description ->> 'dsn'));

-- Runs on the other node whenever its sponsor's agent starts.  Returns whether it takes writes.
CREATE FUNCTION replicate.prepare_node(description jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes;
BEGIN
    IF NOT EXISTS (SELECT FROM replicate.writer_links WHERE node = replicate.sender())
       AND (description -> 'may_be_new')::boolean THEN
        PERFORM replicate.create_mirror(description);
    END IF;
    link := replicate.find_link(replicate.sender());
    IF link.role = 'site' THEN
        UPDATE replicate.writer_links SET updates = description ->> 'updates'
         WHERE node = link.node AND description ->> 'updates' NOT IN (updates, 'none');
        PERFORM replicate.follow_writers(NULL) WHERE FOUND;
        UPDATE replicate.subscription_settings SET dsn = replicate.way_back(description)
         WHERE id = link.subscription_id AND dsn <> replicate.way_back(description);
        PERFORM replicate.restart_agent(link.subscription_id) WHERE FOUND;
        -- It has stopped the hub's subscription too, which has now been resumed.
        PERFORM replicate.resume_subscription(name)
           FROM replicate.subscription_settings JOIN replicate.subscription_state USING (id)
          WHERE id = link.subscription_id AND stopped AND NOT paused;
    END IF;
    RETURN to_jsonb(link.is_open);
END
$$;

-- Makes a subscription that starts from a seed, as the other node has the rows: see sync/seed.c.
CREATE FUNCTION replicate.create_return(node int, name text, dsn text, token uuid, seed jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.begin_administration();
    UPDATE replicate.writer_links l
       SET subscription_id = replicate.restore_subscription(l.publication_id, jsonb_strip_nulls(jsonb_build_object(
               'name', create_return.name, 'dsn', dsn, 'needs_password', false, 'token', create_return.token,
               'init', 'backup', 'seed', seed, 'paused', seed IS NULL)))
     WHERE l.node = create_return.node AND subscription_id IS NULL;
$$;

-- The other nodes have all that this one has now.
CREATE FUNCTION replicate.present_seed(link replicate.linked_nodes) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object('lsn', lsn, 'schema_lsn', lsn, 'tables', ARRAY(
               SELECT jsonb_build_object('relid', relid, 'article', id, 'target', target, 'cut_lsn', '0/0',
                                         'cut_snapshot', '3:3:')
                 FROM replicate.published WHERE publication_id = link.publication_id AND link.role = 'peer'))
      FROM replicate.queue_head() lsn
$$;

-- Capture must have begun, and each sequence have its range.
CREATE FUNCTION replicate.can_open(link replicate.linked_nodes) RETURNS boolean LANGUAGE sql
    RETURN replicate.queue_head() IS NOT NULL AND NOT EXISTS (
        SELECT FROM replicate.sequence_ranges WHERE publication_id = (link).publication_id AND size = 0);

CREATE FUNCTION replicate.open_site(description jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes := replicate.find_link((description ->> 'sender')::int);
BEGIN
    IF link.is_open OR NOT replicate.can_open(link) OR replicate.way_back(description) IS NULL THEN
        RETURN to_jsonb(link.is_open);
    END IF;
    PERFORM replicate.create_return(link.node, name, replicate.way_back(description),
                                    (description ->> 'return_token')::uuid, replicate.present_seed(link))
       FROM replicate.publication_settings WHERE id = link.publication_id;
    UPDATE replicate.writer_publications SET is_open = true WHERE publication_id = link.publication_id;
    PERFORM replicate.follow_writers(NULL);
    RETURN 'true';
END
$$;

-- On a site: the tables that its hub has loaded take writes, and those that it no longer publishes are left.
CREATE FUNCTION replicate.follow_hub(link replicate.linked_nodes, tables jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    gone oid[];
    joined oid[];
BEGIN
    WITH removed AS (
        DELETE FROM replicate.site_tables WHERE publication_id = link.publication_id
           AND NOT (tables ? source::text AND EXISTS (SELECT FROM pg_class WHERE oid = relid)) RETURNING relid)
    SELECT array_agg(relid) INTO gone FROM removed;
    WITH added AS (
        INSERT INTO replicate.site_tables
        SELECT link.publication_id, t.relid, c.oid FROM replicate.subscriber_tables t
          JOIN pg_class c ON c.oid = coalesce(to_regclass(t.target), to_regclass(tables ->> t.relid::text))
         WHERE t.token = link.token AND cut_lsn IS NOT NULL AND tables ? t.relid::text AND t.relid NOT IN (
             SELECT source FROM replicate.site_tables WHERE publication_id = link.publication_id)
           AND NOT replicate.is_being_loaded()
        RETURNING relid)
    SELECT array_agg(relid) INTO joined FROM added;
    IF num_nonnulls(gone, joined) = 0 THEN
        RETURN;
    END IF;

    DELETE FROM replicate.row_versions WHERE relid = ANY (gone);
    DELETE FROM replicate.publication_tables WHERE publication_id = link.publication_id AND relid::oid = ANY (gone);
    INSERT INTO replicate.publication_tables (relid, publication_id, init)
    SELECT id, link.publication_id, 'stream' FROM unnest(joined) id
     WHERE id NOT IN (SELECT relid FROM replicate.publication_tables WHERE publication_id = link.publication_id);
    PERFORM replicate.ensure_identity(NULL);
END
$$;

-- For the agent, once the first copy is complete.  Returns whether the node takes writes.
CREATE FUNCTION replicate.advance_join(subscription int, shown jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes := replicate.link_of(subscription);
    is_done boolean;
BEGIN
    IF link.state = 'leaving' THEN
        UPDATE replicate.writer_links SET state = 'left' WHERE node = link.node;
        RETURN 'false';
    END IF;
    is_done := CASE link.role
        WHEN 'hub' THEN replicate.call_linked(link, 'open_site', replicate.describe_node(subscription, NULL))::boolean
        ELSE replicate.advance_peer(link, (shown #>> '{}')::pg_lsn) END;
    IF is_done THEN
        UPDATE replicate.writer_links SET state = 'open', seeds = NULL WHERE node = link.node AND updates <> 'none';
        PERFORM replicate.log_event(link.name, 'opened for writes');
    END IF;
    RETURN to_jsonb(is_done);
END
$$;

-- With the last link go the versions, the triggers, and a publication that was only a mirror.
CREATE FUNCTION replicate.forget_link(link replicate.linked_nodes) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.fail('object_in_use', format('node "%s" has prepared transaction "%s" here', link.name, gid),
                'Wait until the subscriber has settled it. If that is gone for good, end it with ROLLBACK PREPARED.')
       FROM replicate.doubts_of(link.node) gid;
    DELETE FROM replicate.writer_links WHERE node = link.node;
    DELETE FROM replicate.link_progress WHERE node = link.node;
    DELETE FROM replicate.site_ranges WHERE node = link.node;
    IF EXISTS (SELECT FROM replicate.writer_links WHERE publication_id = link.publication_id) THEN
        RETURN;
    END IF;
    DELETE FROM replicate.writer_publications WHERE publication_id = link.publication_id;
    PERFORM replicate.follow_writers(NULL);
    DELETE FROM replicate.row_versions WHERE relid NOT IN (SELECT relid FROM replicate.writable_tables);
    DELETE FROM replicate.site_commits WHERE node = link.own_node;
    DELETE FROM replicate.site_tables WHERE publication_id = link.publication_id;
    DELETE FROM replicate.writer_names WHERE publication_id = link.publication_id;
    DELETE FROM replicate.sequence_ranges WHERE publication_id = link.publication_id;
    PERFORM replicate.follow_writers(NULL);
END
$$;

CREATE FUNCTION replicate.unlink_subscription() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link replicate.linked_nodes := replicate.link_of(OLD.id);
BEGIN
    IF link.role = 'peer' THEN
        PERFORM replicate.fail('dependent_objects_still_exist', format('subscription "%s" is a peer''s', OLD.name),
                               format('Run: SELECT replicate.drop_peer(%L, %L);', name, OLD.name))
           FROM replicate.publication_settings WHERE id = link.publication_id;
    ELSIF link.role = 'site' THEN
        RAISE WARNING 'changes that have not been sent, and those from now on, stay on this node'
            USING HINT = 'Drop or reinitialize the subscription on the publisher.';
    END IF;
    PERFORM replicate.forget_link(link) WHERE link.node IS NOT NULL;
    PERFORM replicate.drop_publication(name) FROM replicate.publication_settings
      WHERE id = link.publication_id AND kind = 'upload';
    RETURN NULL;
END
$$;
CREATE TRIGGER unlink AFTER DELETE ON replicate.subscription_settings
    FOR EACH ROW EXECUTE FUNCTION replicate.unlink_subscription();
ALTER TABLE replicate.subscription_settings ENABLE ALWAYS TRIGGER unlink;

CREATE FUNCTION replicate.drop_link(link replicate.linked_nodes) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.begin_administration();
    SELECT replicate.forget_link(link);
    SELECT replicate.drop_subscription(name) FROM replicate.subscription_settings WHERE id = link.subscription_id;
$$;

-- Runs on a node that is no longer wanted, given the token of a subscription to it.  It keeps its rows.
CREATE FUNCTION replicate.dismiss_node(argument jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication int := (SELECT publication_id FROM replicate.linked_nodes
                         WHERE token = (argument ->> 'token')::uuid AND (role = 'site' OR argument ? 'sender'));
BEGIN
    PERFORM replicate.drop_link(l)
       FROM unnest(ARRAY(SELECT l FROM replicate.linked_nodes l WHERE publication_id = publication)) l;
    PERFORM replicate.drop_publication(name) FROM replicate.publication_settings
      WHERE id = publication AND id NOT IN (SELECT publication_id FROM replicate.subscription_settings);
    RETURN NULL;
END
$$;

-- Has this node's tables refuse writes, or with "reopens" take them again.
CREATE FUNCTION replicate.close_node(argument jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE replicate.writer_publications SET is_open = argument ? 'reopens'
     WHERE publication_id = (SELECT publication_id FROM replicate.writer_links
                              WHERE node = (argument ->> 'sender')::int AND subscription_id IS NOT NULL);
    SELECT replicate.follow_writers(NULL);
    SELECT NULL::jsonb;
$$;

CREATE FUNCTION replicate.dismiss_linked(link replicate.linked_nodes) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.call_linked(link, 'dismiss_node', jsonb_build_object('token', token))
      FROM replicate.subscription_settings WHERE id = link.subscription_id
$$;

/*
 * The agent closes the site and waits for its last changes.  Once it has delivered the verdicts on
 * those, the site has "left", and the next agent removes the link at both ends.
 */
CREATE FUNCTION replicate.release_site(link replicate.linked_nodes) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_trust('change how another node writes');
    UPDATE replicate.writer_links SET updates = 'none', state = CASE state WHEN 'open' THEN 'leaving' ELSE 'left' END
     WHERE node = link.node AND updates <> 'none';
    UPDATE replicate.subscription_state SET ready_stamp = NULL WHERE id = link.subscription_id;
$$;

CREATE FUNCTION replicate.remove_site(subscription int, unused jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.dismiss_linked(l), replicate.forget_link(l) FROM replicate.link_of(subscription) l;
    SELECT NULL::jsonb;
$$;

CREATE FUNCTION replicate.rejoin_advice(role text) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE role WHEN 'peer' THEN 'On another peer, drop this one with force => true and add it again'
                     ELSE 'On the publisher, drop the subscription and create it again' END
        || ' with init => ''nosync''. The rows that this replaces are kept in replicate.conflicts.';

-- Starting over would give the other node this one's rows in place of its own.
CREATE FUNCTION replicate.guard_equals() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.fail('feature_not_supported',
                format('subscription "%s" cannot start over, as the other node takes writes too', OLD.name),
                replicate.rejoin_advice((replicate.link_of(id)).role))
       FROM replicate.subscriptions_among_equals WHERE id = OLD.id;
    RETURN NEW;
END
$$;
CREATE TRIGGER guard_equals BEFORE UPDATE OF incarnation ON replicate.subscription_settings
    FOR EACH ROW EXECUTE FUNCTION replicate.guard_equals();
ALTER TABLE replicate.subscription_settings ENABLE ALWAYS TRIGGER guard_equals;

-- Whoever is at the other end is told how to connect as a superuser, and may write.
CREATE FUNCTION replicate.guard_link_address() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.require_trust('change the address of a node that writes')
       FROM replicate.writer_links WHERE subscription_id = OLD.id;
    RETURN NEW;
END
$$;
CREATE TRIGGER guard_link_address BEFORE UPDATE OF dsn ON replicate.subscription_settings
    FOR EACH ROW EXECUTE FUNCTION replicate.guard_link_address();
ALTER TABLE replicate.subscription_settings ENABLE ALWAYS TRIGGER guard_link_address;

CREATE FUNCTION replicate.advise_equals() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NEW.id IN (TABLE replicate.subscriptions_among_equals) THEN
        NEW.hint := replicate.rejoin_advice((replicate.link_of(NEW.id)).role);
        NEW.command := NULL;
    END IF;
    RETURN NEW;
END
$$;
CREATE TRIGGER advise_equals BEFORE UPDATE OF command ON replicate.subscription_state
    FOR EACH ROW WHEN (NEW.command LIKE '%replicate.reinitialize(%') EXECUTE FUNCTION replicate.advise_equals();
ALTER TABLE replicate.subscription_state ENABLE ALWAYS TRIGGER advise_equals;

-- Any of an agent's calls may be the first to find that the extension is gone from the other node.
CREATE FUNCTION replicate.explain_missing_extension() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    link CONSTANT replicate.linked_nodes := replicate.link_of(NEW.id);
BEGIN
    IF link.node IS NOT NULL THEN
        NEW.last_error := concat('the other node no longer has the extension replicate', chr(10), NEW.last_error);
        NEW.hint := 'Run CREATE EXTENSION replicate there. ' || CASE link.role
            WHEN 'peer' THEN 'Drop that peer with force => true, and add it again with init => ''nosync''.'
            WHEN 'hub' THEN replicate.rejoin_advice(link.role)
            ELSE 'Drop this subscription, and publish and subscribe there again with init => ''nosync''.' END;
        NEW.command := NULL;
    END IF;
    RETURN NEW;
END
$$;
CREATE TRIGGER explain_missing_extension BEFORE UPDATE OF last_error ON replicate.subscription_state FOR EACH ROW
    WHEN (NEW.error_code IN ('42883', '3F000') AND NEW.last_error IS DISTINCT FROM OLD.last_error
          AND NEW.last_error ~ E'\\mreplicate\\.\\w+\\(|"replicate"')
    EXECUTE FUNCTION replicate.explain_missing_extension();
ALTER TABLE replicate.subscription_state ENABLE ALWAYS TRIGGER explain_missing_extension;

-- Versions and links are in no definition, so it cannot be made again elsewhere.
CREATE FUNCTION replicate.require_one_way(definition jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('feature_not_supported',
               format('publication "%s" has several writers, and cannot be moved', name),
               format('First drop the peers, or set updates => ''none''. If it is dormant, make it anew after:'
                      ' DELETE FROM replicate.dormant_publications WHERE publication = %L;', name))
      FROM jsonb_extract_path_text(definition, 'publication', 'publication') name
     WHERE (definition -> 'has_links')::boolean
$$;

-- What a definition says of several writers.
CREATE FUNCTION replicate.describe_writers(publication int) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'has_links', EXISTS (SELECT FROM replicate.writer_links WHERE publication_id = publication),
        'rules', ARRAY(SELECT jsonb_build_object('table', replicate.qualified_name(nullif(relid, 0)),
                                                 'resolver', replicate.resolver_text(r), 'tracking', tracking)
                         FROM replicate.writer_rules r
                        WHERE publication_id = publication AND (relid = 0 OR relid IN (SELECT oid FROM pg_class))))
$$;

CREATE FUNCTION replicate.restore_writers(publication int, definition jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_one_way(definition);
    SELECT count(replicate.set_rule(publication, coalesce(to_regclass("table"), 0), resolver, tracking, '{}')::text)
      FROM jsonb_to_recordset(definition -> 'rules') r("table" text, resolver text, tracking text)
     WHERE "table" IS NULL OR to_regclass("table") IS NOT NULL;
$$;
