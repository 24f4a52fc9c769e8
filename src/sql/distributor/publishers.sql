-- Administering a remote distributor.

CREATE FUNCTION replicate.inspect_publisher(dsn text, query text) RETURNS text
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_inspect_publisher';

CREATE FUNCTION replicate.origin_of(dsn text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_publisher_rights(-1);
    SELECT replicate.fail('null_value_not_allowed', 'the connection string is null',
                          'Write it as "host=... dbname=... user=...".')
     WHERE dsn IS NULL;
    SELECT replicate.inspect_publisher(dsn, 'SELECT replicate.origin()');
$$;

CREATE FUNCTION replicate.add_publisher(name text, dsn text, sync_with_backup boolean DEFAULT false) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    origin text;
    source int;
BEGIN
    PERFORM replicate.require_name('publisher', name);
    PERFORM replicate.require_publisher(more => 1);
    origin := replicate.origin_of(dsn);
    PERFORM replicate.fail('invalid_parameter_value', 'the publisher is this database, or a copy of it',
                           'A database distributes its own publications without this call.')
      WHERE origin = replicate.origin();

    PERFORM replicate.begin_administration();
    PERFORM replicate.fail('duplicate_object',
                           format(CASE WHEN p.name = name THEN 'publisher "%s" already exists'
                                       ELSE 'that database is publisher "%s" already' END, p.name),
                           'The publishers are listed in replicate.publishers.')
       FROM replicate.publisher_settings p WHERE p.name = name OR p.origin = origin;
    PERFORM replicate.take_identity();
    PERFORM replicate.require_original();

    INSERT INTO replicate.publisher_settings (name, dsn, origin, sync_with_backup)
    VALUES (name, dsn, origin, sync_with_backup IS TRUE) RETURNING id INTO source;
    PERFORM replicate.require_publisher(more => 1);  -- again, as its queue writer counts now
    INSERT INTO replicate.publisher_state (id) VALUES (source);
    INSERT INTO replicate.capture_state (publisher) VALUES (source);
    PERFORM replicate.create_queue(source);
    PERFORM replicate.ask_publisher(source, 'SELECT replicate.require_claimable(NULL)');
    PERFORM replicate.refresh_offers(source);
    PERFORM replicate.log_event(NULL, 'publisher added', name);
END
$$;
COMMENT ON FUNCTION replicate.add_publisher IS
    'Makes this database the distributor of another: it keeps the queue and the subscriptions.';

CREATE FUNCTION replicate.alter_publisher(name text, dsn text DEFAULT NULL, sync_with_backup boolean DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    publisher replicate.publisher_settings;
BEGIN
    PERFORM replicate.begin_administration();
    publisher := replicate.find_publisher(name);
    IF dsn IS NOT NULL AND replicate.origin_of(dsn) <> publisher.origin THEN
        PERFORM replicate.fail('invalid_parameter_value',
                               format('the connection string leads to another database than publisher "%s"', name),
                               'Name that database, a standby that has taken its place, or a restored copy.');
    END IF;
    UPDATE replicate.publisher_settings p
       SET dsn = coalesce(dsn, p.dsn), sync_with_backup = coalesce(sync_with_backup, p.sync_with_backup)
     WHERE id = publisher.id;
    PERFORM replicate.restart_capture(publisher.id);
END
$$;
COMMENT ON FUNCTION replicate.alter_publisher IS 'Changes the options that are given.';

-- alter_publication() on a distributor, where sync_with_backup speaks of the distributor's backups.
CREATE FUNCTION replicate.alter_offer(p replicate.offered_publications, replicate_ddl boolean, min_retention interval,
                                      max_retention interval, sync_with_backup boolean)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
    SELECT replicate.require_publisher_rights(p.publisher);
    SELECT replicate.alter_publisher(p.publisher_name, sync_with_backup => sync_with_backup)
     WHERE sync_with_backup IS NOT NULL;
    SELECT replicate.ask_publisher(
               p.publisher, 'SELECT replicate.alter_publication($1, $2::boolean, $3::interval, $4::interval)',
               ARRAY[p.name, replicate_ddl::text, min_retention::text, max_retention::text], writes => true)
     WHERE num_nonnulls(replicate_ddl, min_retention, max_retention) > 0;
$$;

CREATE FUNCTION replicate.halt_capture(publisher int) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_halt_capture';

-- The publisher commits its part just before we do.
CREATE FUNCTION replicate.release_publisher(publisher replicate.publisher_settings) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE replicate.publisher_state SET run = NULL WHERE id = publisher.id;
    PERFORM replicate.ask_publisher(publisher.id,
        'SELECT replicate.drop_distributor() FROM replicate.capture_settings'
        ' WHERE distributor_token = $1::uuid AND distributor_epoch <= $2::bigint',
        ARRAY[publisher.token::text, epoch::text], writes => true)
       FROM replicate.capture_settings WHERE identity = replicate.server_identity();
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'publisher "%" may go on keeping WAL for this distributor: %', publisher.name, SQLERRM
        USING HINT = 'Run there: SELECT replicate.drop_distributor();';
END
$$;

CREATE FUNCTION replicate.drop_publisher(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source replicate.publisher_settings;
BEGIN
    PERFORM replicate.begin_administration();
    source := replicate.find_publisher(name);
    PERFORM replicate.fail('dependent_objects_still_exist', format('publisher "%s" has subscriptions', source.name),
                           'Drop them first: ' || string_agg(
                               format('SELECT replicate.drop_subscription(%L);', s.name), ' ' ORDER BY s.name))
       FROM replicate.remote_subscriptions s WHERE publisher = source.id HAVING count(*) > 0;

    PERFORM replicate.halt_capture(source.id);
    PERFORM replicate.release_publisher(source);
    PERFORM replicate.drop_queue(source.id);
    DELETE FROM replicate.capture_state WHERE publisher = source.id;
    DELETE FROM replicate.publisher_settings WHERE id = source.id;
    PERFORM replicate.log_event(NULL, 'publisher dropped', name);
END
$$;
COMMENT ON FUNCTION replicate.drop_publisher IS
    'Drops the queue of a remote publisher that has no subscriptions, and releases its WAL.';

CREATE VIEW replicate.publishers AS
SELECT name AS publisher, replicate.redact(dsn) AS dsn, sync_with_backup FROM replicate.publisher_settings;
COMMENT ON VIEW replicate.publishers IS 'The databases that this one distributes for, without passwords.';

-- Waits until a subscription's remote publisher can be asked what has committed.
CREATE FUNCTION replicate.await_publisher(s replicate.subscription_settings, deadline timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    LOOP
        BEGIN
            PERFORM replicate.ask_publisher(replicate.publisher_of(s.publication_id), 'SELECT');
            RETURN;
        EXCEPTION WHEN connection_exception OR admin_shutdown OR crash_shutdown OR cannot_connect_now THEN
            PERFORM replicate.check_wait(s.id, clock_timestamp() >= deadline, false);
        END;
        PERFORM pg_sleep(0.1);
    END LOOP;
END
$$;

CREATE FUNCTION replicate.require_no_distribution(call text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('feature_not_supported', format('%s does not work with a remote distributor', call),
        'Drop the subscriptions and the publisher on the distributor, and subscribe again with init => ''nosync''.')
     WHERE replicate.is_distributed() OR EXISTS (SELECT FROM replicate.publisher_settings)
$$;
