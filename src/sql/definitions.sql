/*
 * The definitions by name, which survive pg_dump and pg_upgrade and can be sent to another server.
 *
 * Our tables hold OIDs, attribute numbers and expression trees.  A definition is derived from them
 * when it is needed, so it is never out of date.  It is a JSON object, whose "publication", "articles"
 * and "subscriptions" are the rows of the views of those names, with what it takes to make them again.
 */

CREATE TABLE replicate.dormant_definitions (definition jsonb NOT NULL);

-- Row security does not hold for views, so these leave the passwords out.
CREATE VIEW replicate.dormant_publications AS
SELECT definition #>> '{publication, publication}' AS publication FROM replicate.dormant_definitions;
COMMENT ON VIEW replicate.dormant_publications IS
    'The publications that await adopt() after a dump or an upgrade. Deleting one discards it.';

CREATE VIEW replicate.dormant_subscriptions AS
SELECT s - 'dsn' AS fields, replicate.redact(s ->> 'dsn') AS dsn
  FROM replicate.dormant_definitions, jsonb_array_elements(definition -> 'subscriptions') s;

-- The views for users show what is dormant too.
CREATE VIEW replicate.publications AS
SELECT * FROM replicate.active_publications
UNION ALL
SELECT p.* FROM replicate.dormant_definitions,
       jsonb_populate_record(NULL::replicate.active_publications,
           definition -> 'publication' || jsonb_build_object('tables', ARRAY(
               SELECT c.oid
                 FROM jsonb_array_elements_text(definition #> '{publication, tables}') t, parse_ident(t) parts
                 JOIN pg_catalog.pg_namespace n ON nspname = parts[1]
                 JOIN pg_catalog.pg_class c ON relnamespace = n.oid AND relname = parts[2]))) p;
COMMENT ON VIEW replicate.publications IS 'The publications, as they were defined.';

CREATE VIEW replicate.articles AS
SELECT * FROM replicate.active_articles
UNION ALL
SELECT a.* FROM replicate.dormant_definitions,
       jsonb_populate_recordset(NULL::replicate.active_articles, definition -> 'articles') a;
COMMENT ON VIEW replicate.articles IS
    'The tables whose rows each publication carries, with their options, and its other listed objects.';

CREATE VIEW replicate.subscriptions AS
SELECT * FROM replicate.active_subscriptions
UNION ALL
SELECT * FROM replicate.pulled_subscriptions
UNION ALL
SELECT s.* FROM replicate.dormant_subscriptions, jsonb_populate_record(NULL::replicate.active_subscriptions,
           fields || jsonb_build_object('dsn', dormant_subscriptions.dsn)) s;
COMMENT ON VIEW replicate.subscriptions IS 'The subscriptions and their options, without passwords.';

CREATE VIEW replicate.status AS
SELECT * FROM replicate.active_status
UNION ALL
SELECT * FROM replicate.pulled_status
UNION ALL
SELECT s.* FROM replicate.dormant_subscriptions, jsonb_populate_record(NULL::replicate.active_status,
           fields || jsonb_build_object(
               'state', 'stopped',
               'last_error', 'the subscription is dormant since a restore from a dump, or for an upgrade',
               'hint', replicate.join_hint('Is this server to be the publisher from now on?',
                                           'SELECT replicate.adopt();'))) s;
COMMENT ON VIEW replicate.status IS 'One row for each subscription: its state, backlog and last error.';

-- Otherwise the planner takes this for a large table, and compiles every query on the views.
ANALYZE replicate.dormant_definitions;

-- kind is 'publication' or 'subscription'.
CREATE FUNCTION replicate.refuse_dormant(kind text, name text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('object_not_in_prerequisite_state', format('%s "%s" is dormant', kind, name), format(
               'To make this server the publisher, run: SELECT replicate.adopt(); To discard it, run: '
               'DELETE FROM replicate.dormant_publications WHERE publication = %L;', publication))
      FROM (SELECT 'publication', publication, publication FROM replicate.dormant_publications
            UNION ALL
            SELECT 'subscription', fields ->> 'name', fields ->> 'publication' FROM replicate.dormant_subscriptions
           ) d(dormant_kind, dormant_name, publication)
     WHERE (dormant_kind, dormant_name) = (kind, name)
$$;

CREATE FUNCTION replicate.guard_dormant_name() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.refuse_dormant(TG_ARGV[0], NEW.name);
    RETURN NEW;
END
$$;

CREATE TRIGGER guard_name BEFORE INSERT ON replicate.publication_settings
    FOR EACH ROW EXECUTE FUNCTION replicate.guard_dormant_name('publication');
CREATE TRIGGER guard_name BEFORE INSERT ON replicate.subscription_settings
    FOR EACH ROW EXECUTE FUNCTION replicate.guard_dormant_name('subscription');
ALTER TABLE replicate.publication_settings ENABLE ALWAYS TRIGGER guard_name;
ALTER TABLE replicate.subscription_settings ENABLE ALWAYS TRIGGER guard_name;

-- Would mending deliver what was skipped, or remove what only the subscriber has?
CREATE FUNCTION replicate.is_held_back(subscription int) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM replicate.skip_log WHERE subscription_id = subscription AND applied_at IS NULL)
    OR EXISTS (SELECT FROM replicate.subscription_state WHERE id = subscription AND error_code = '72002');

CREATE FUNCTION replicate.describe_subscriptions(publication int) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
    SELECT coalesce(jsonb_agg(to_jsonb(v) || jsonb_build_object(
               'name', name, 'dsn', s.dsn, 'needs_password', needs_password, 'address', address,
               'token', token, 'loader_token', loader_token,
               'paused', s.paused OR replicate.is_held_back(id)) ORDER BY id), '[]')
      FROM replicate.subscription_settings s JOIN replicate.active_subscriptions v ON v.subscription = name
     WHERE publication_id = describe_subscriptions.publication
$$;

CREATE FUNCTION replicate.describe_options(s replicate.article_settings) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(o) || jsonb_build_object(
               'table', replicate.qualified_name(s.relid), 'owner', NULL,
               'columns', replicate.column_names(s.relid, o.columns),
               'filter', CASE WHEN o.filter IS NOT NULL
                              THEN replicate.filter_to_sql(o.filter, s.relid, NULL, NULL) END,
               'join_parent', replicate.qualified_name(o.join_parent),
               'join_columns', replicate.column_names(s.relid, o.join_columns),
               'parent_columns', replicate.column_names(o.join_parent, o.parent_columns))
      FROM unnest(ARRAY[s.options]) o
$$;

CREATE FUNCTION replicate.member_names(publication int) RETURNS text[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT name FROM replicate.publication_tables, replicate.qualified_name(relid) name
              WHERE publication_id = publication AND name IS NOT NULL ORDER BY name COLLATE "C");

CREATE FUNCTION replicate.describe_publication(p replicate.publication_settings) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
    SELECT jsonb_build_object(
        'publication', to_jsonb(v) || jsonb_build_object('tables', array_remove(
            ARRAY(SELECT replicate.qualified_name(t) FROM unnest(p.tables) t), NULL)),
        'articles', ARRAY(SELECT a FROM replicate.active_articles a
                           WHERE a.publication = p.name AND a.publisher IS NULL),
        'subscriptions', replicate.describe_subscriptions(p.id),
        'members', replicate.member_names(p.id), 'grants', replicate.describe_grants(p.id),
        'options', ARRAY(SELECT replicate.describe_options(s) FROM replicate.article_settings s
                          WHERE publication_id = p.id AND replicate.qualified_name(relid) IS NOT NULL),
        'is_replaced', EXISTS (SELECT FROM replicate.fences WHERE publication_id = p.id AND state = 'replaced'),
        'epoch', epoch) || replicate.describe_writers(p.id)
      FROM replicate.active_publications v, replicate.capture_settings WHERE v.publication = p.name AND v.publisher IS NULL
$$;

-- Inserts those fields that the table has columns for, and returns the row's id.
CREATE FUNCTION replicate.insert_fields(target regclass, fields jsonb) RETURNS int
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
DECLARE
    id int;
BEGIN
    EXECUTE format('INSERT INTO %1$s (%2$s) SELECT %2$s FROM jsonb_populate_record(NULL::%1$s, $1) RETURNING id',
                   target, (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
                             WHERE attrelid = target AND fields ? attname))
       INTO id USING fields;
    RETURN id;
END
$$;

CREATE FUNCTION replicate.texts_of(list jsonb) RETURNS text[] LANGUAGE sql IMMUTABLE STRICT
RETURN CASE jsonb_typeof(list) WHEN 'array' THEN ARRAY(SELECT jsonb_array_elements_text(list)) END;

CREATE FUNCTION replicate.find_columns(relid regclass, names jsonb) RETURNS int2[] LANGUAGE sql STABLE
RETURN (SELECT array_agg(replicate.find_column(relid, name) ORDER BY n)
          FROM unnest(replicate.texts_of(names)) WITH ORDINALITY u(name, n));

-- All must be found, since a table that has lost its options would be published whole.
CREATE FUNCTION replicate.restore_options(publication int, described jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relid regclass := replicate.find_table(described ->> 'table', '{}');
    parent regclass := CASE WHEN described ->> 'join_parent' IS NOT NULL
                            THEN replicate.find_table(described ->> 'join_parent', '{}') END;
BEGIN
    PERFORM replicate.store_options(publication, relid, jsonb_populate_record(
                NULL::replicate.article_options, described || jsonb_build_object(
                    'columns', replicate.find_columns(relid, described -> 'columns'),
                    'filter', replicate.parse_filter(described ->> 'filter', relid,
                                                     'pg_catalog, pg_temp', relowner),
                    'join_parent', parent::oid,
                    'join_columns', replicate.find_columns(relid, described -> 'join_columns'),
                    'parent_columns', replicate.find_columns(parent, described -> 'parent_columns'))))
       FROM pg_class WHERE oid = relid;
END
$$;

-- Returns NULL, with a warning, for what is not here.
CREATE FUNCTION replicate.find_defined(kind text, name text) RETURNS oid
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    id oid := CASE WHEN kind = 'schema' THEN to_regnamespace(quote_ident(name))::oid
                   WHEN kind IN ('function', 'procedure', 'aggregate') THEN to_regprocedure(name)::oid
                   ELSE to_regclass(name)::oid END;
BEGIN
    IF id IS NULL THEN
        RAISE WARNING '% % does not exist, so it is no longer published', kind, name;
    END IF;
    RETURN id;
END
$$;

CREATE FUNCTION replicate.find_all_defined(kind text, names jsonb) RETURNS oid[] LANGUAGE sql
RETURN array_remove(ARRAY(SELECT replicate.find_defined(kind, n) FROM jsonb_array_elements_text(names) n), NULL);

-- A table can be a member without being listed any more, as a partition that was detached is.
CREATE FUNCTION replicate.restore_tables(publication int, definition jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p replicate.publication_settings := (SELECT s FROM replicate.publication_settings s WHERE id = publication);
BEGIN
    PERFORM replicate.restore_options(p.id, o) FROM jsonb_array_elements(definition -> 'options') o;
    UPDATE replicate.publication_settings
       SET tables = tables || ARRAY(
               SELECT relid FROM jsonb_array_elements_text(definition -> 'members') name, to_regclass(name) relid
                WHERE relid IS NOT NULL
                  AND replicate.membership(p, replicate.script_key('pg_class', relid)) IS NULL)
     WHERE id = p.id RETURNING * INTO p;
    PERFORM replicate.admit_tables(p, p.tables, 'snapshot');
    PERFORM replicate.require_sound_articles(p.id);
    PERFORM replicate.record_objects(p.id, replicate.copy_needs(relid, new))
       FROM replicate.refresh_layouts(p.id, ARRAY(
                SELECT relid::oid FROM replicate.publication_tables WHERE publication_id = p.id));
    PERFORM replicate.list_object(p, replicate.script_key(
                CASE WHEN kind IN ('function', 'procedure', 'aggregate') THEN 'pg_proc'
                     ELSE 'pg_class' END::regclass,
                object), replicate_execution)
       FROM jsonb_populate_recordset(NULL::replicate.active_articles, definition -> 'articles'),
            LATERAL (SELECT replicate.find_defined(kind, table_name) WHERE kind <> 'table' OFFSET 0) f(object)
      WHERE object IS NOT NULL;
END
$$;

-- Makes a publication and its articles, and returns its id.
CREATE FUNCTION replicate.restore_publication(definition jsonb) RETURNS int
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fields jsonb := definition -> 'publication';
    publication int;
BEGIN
    PERFORM replicate.require_publisher(more => 0, captures => fields ->> 'kind' <> 'snapshot');
    PERFORM replicate.begin_administration();
    DELETE FROM replicate.dormant_publications d WHERE d.publication = fields ->> 'publication';
    publication := replicate.insert_fields('replicate.publication_settings', fields || jsonb_build_object(
        'name', fields -> 'publication', 'schemas', replicate.find_all_defined('schema', fields -> 'schemas'),
        'tables', replicate.find_all_defined('table', fields -> 'tables')));
    PERFORM replicate.restore_tables(publication, definition);
    PERFORM replicate.restore_grants(publication, definition -> 'grants');
    PERFORM replicate.restore_writers(publication, definition);
    RETURN publication;
END
$$;

-- Makes a subscription without asking its subscriber, which is mended unless the fields say otherwise.
CREATE FUNCTION replicate.restore_subscription(publication int, fields jsonb) RETURNS int
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscription int;
BEGIN
    PERFORM replicate.fail('duplicate_object', format('subscription "%s" already exists', name),
                           'Drop one of the two.')
       FROM replicate.subscription_settings WHERE name = fields ->> 'name';
    subscription := replicate.insert_fields('replicate.subscription_settings',
        '{"init": "again"}' || fields || jsonb_build_object(
            'publication_id', publication,
            'last_initial_article', (SELECT coalesce(max(id), 0) FROM replicate.publication_tables)));
    INSERT INTO replicate.subscription_state (id) VALUES (subscription);
    RETURN subscription;
END
$$;

CREATE FUNCTION replicate.wake_definition(definition jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name CONSTANT text := definition #>> '{publication, publication}';
    restored int;
BEGIN
    DELETE FROM replicate.fences WHERE publication = name;
    restored := replicate.restore_publication(definition);
    PERFORM replicate.restore_subscription(restored, s)
       FROM jsonb_array_elements(definition -> 'subscriptions') s;
    INSERT INTO replicate.fences (publication, publication_id, state)
    SELECT name, restored, 'replaced' WHERE (definition -> 'is_replaced')::boolean;
    UPDATE replicate.capture_settings SET epoch = greatest(epoch, (definition -> 'epoch')::bigint);
EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
    RAISE USING ERRCODE = SQLSTATE, MESSAGE = format('cannot restore publication "%s": %s', name, SQLERRM),
        HINT = format('Mend that, or give the publication up: '
                      'DELETE FROM replicate.dormant_publications WHERE publication = %L;', name);
END
$$;

-- For adopt(), which raises the epoch afterwards.
CREATE FUNCTION replicate.wake_definitions() RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.wake_definition(d)::text)
      FROM unnest(ARRAY(SELECT definition FROM replicate.dormant_definitions)) d
$$;

/*
 * pg_dump appends an extension's condition to its query of a table, which lets this one show rows
 * that it does not hold.  Whoever may dump the database can read it, so restored rows go to its parent.
 */
CREATE TABLE replicate.dumped_definitions () INHERITS (replicate.dormant_definitions);
ANALYZE replicate.dumped_definitions;
SELECT pg_catalog.pg_extension_config_dump('replicate.dumped_definitions',
                                           'WHERE false UNION ALL SELECT replicate.definitions_to_dump()');

-- Without passwords, and with the time, by which a subscriber is known to have what the dump lacks.
CREATE FUNCTION replicate.as_dumped(definition jsonb) RETURNS jsonb LANGUAGE sql STABLE
RETURN definition || jsonb_build_object('subscriptions', ARRAY(
           SELECT jsonb_build_object('dumped_at', now()) || s
                  || jsonb_build_object('dsn', replicate.redact(s ->> 'dsn'))
             FROM jsonb_array_elements(definition -> 'subscriptions') s));

CREATE FUNCTION replicate.warn_of_undumped() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM replicate.publisher_settings) THEN
        RAISE WARNING 'the remote publishers of replicate and their subscriptions are left out of the dump'
            USING HINT = 'Take a physical backup of a distributor.';
    END IF;
    IF EXISTS (SELECT FROM replicate.pull_settings) THEN
        RAISE WARNING 'the pull subscriptions of replicate are left out of the dump'
            USING HINT = 'After a restore, create them again under their names, with init => ''backup''.';
    END IF;
END
$$;

CREATE FUNCTION replicate.definitions_to_dump() RETURNS SETOF jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    -- pg_dump forbids views, where the server has this setting.  Ours are safe.
    restriction CONSTANT text := current_setting('restrict_nonsystem_relation_kind', true);
BEGIN
    PERFORM replicate.warn_of_undumped();
    IF NOT has_table_privilege(replicate.caller(), 'replicate.subscriptions', 'SELECT') THEN
        IF EXISTS (SELECT FROM replicate.publication_settings
                   UNION ALL SELECT FROM replicate.dormant_definitions) THEN
            RAISE WARNING 'the publications and subscriptions of replicate are left out of the dump'
                USING HINT = 'Dump as a member of pg_read_all_data or pg_monitor.';
        END IF;
        RETURN;
    END IF;
    PERFORM set_config('restrict_nonsystem_relation_kind', '', true) WHERE restriction IS NOT NULL;
    RETURN QUERY
    SELECT replicate.as_dumped(d)
      FROM (SELECT replicate.describe_publication(p) FROM replicate.publication_settings p
            UNION ALL SELECT definition FROM replicate.dormant_definitions) s(d)
     ORDER BY d #>> '{publication, publication}';
    PERFORM set_config('restrict_nonsystem_relation_kind', restriction, true) WHERE restriction IS NOT NULL;
END
$$;

CREATE FUNCTION replicate.keep_dormant() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO replicate.dormant_definitions SELECT NEW.definition
     WHERE NOT EXISTS (SELECT FROM replicate.publications
                        WHERE publication = NEW.definition #>> '{publication, publication}');
    RETURN NULL;
END
$$;

CREATE TRIGGER keep_dormant BEFORE INSERT ON replicate.dumped_definitions
    FOR EACH ROW EXECUTE FUNCTION replicate.keep_dormant();
ALTER TABLE replicate.dumped_definitions ENABLE ALWAYS TRIGGER keep_dormant;

-- Subscribers keep their positions, and a fence its tables, whose OIDs pg_upgrade preserves.  What is
-- kept for remote publishers names no object of this database, and stays as it is.
CREATE FUNCTION replicate.make_dormant(unused jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.begin_administration();
    SELECT replicate.require_no_switchover();
    INSERT INTO replicate.dormant_definitions
    SELECT replicate.describe_publication(p) FROM replicate.publication_settings p;
    UPDATE replicate.fences f
       SET publication_id = NULL, tables = ARRAY(
               SELECT relid FROM replicate.publication_tables t WHERE t.publication_id = f.publication_id)
     WHERE publication_id IS NOT NULL;
    SELECT count(replicate.drop_subscription(n)::text)
      FROM unnest(ARRAY(SELECT name FROM replicate.subscription_settings
                         WHERE replicate.publisher_of(publication_id) = 0)) n;
    DELETE FROM replicate.dropped_subscriptions
     WHERE token IN (SELECT (fields ->> 'token')::uuid FROM replicate.dormant_subscriptions);
    SELECT count(replicate.drop_publication(n)::text)
      FROM unnest(ARRAY(SELECT name FROM replicate.publication_settings)) n;
    SELECT replicate.log_event(NULL, 'prepared for an upgrade');
$$;

CREATE FUNCTION replicate.prepare_upgrade(timeout interval DEFAULT '1 min') RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline CONSTANT timestamptz := replicate.deadline(timeout);
    s record;
BEGIN
    PERFORM replicate.require_lone_call('prepare_upgrade');
    PERFORM replicate.require_no_distribution('prepare_upgrade()') WHERE replicate.is_distributed();
    PERFORM replicate.require_no_switchover();
    PERFORM replicate.require_one_way(replicate.describe_publication(p)) FROM replicate.publication_settings p;
    FOR s IN SELECT * FROM replicate.delivery_state
              WHERE publisher = 0 AND id NOT IN (SELECT subscription FROM replicate.due_refreshes) ORDER BY name
    LOOP
        IF replicate.is_held_back(s.id) THEN
            RAISE WARNING 'subscription "%" has an open skip or rows of its own, so it will be paused', s.name
                USING HINT = 'Resuming it will make the subscriber equal to the publisher.';
        ELSIF s.state = 'replicating' AND s.apply_delay IS NULL
              AND s.id NOT IN (SELECT subscription FROM replicate.due_runs) THEN
            PERFORM replicate.drain(s.id, deadline);
        ELSE
            RAISE NOTICE 'subscription "%" is not drained, so it will be mended by difference', s.name;
        END IF;
    END LOOP;
    PERFORM replicate.commit_call('make_dormant', '{}');
    WHILE EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = replicate.slot_name()) LOOP
        PERFORM replicate.pause_until(deadline, 'the slot to be dropped');
    END LOOP;
END
$$;

COMMENT ON FUNCTION replicate.prepare_upgrade IS
    'Drains the subscriptions and drops the slot, for pg_upgrade. All is dormant until adopt().';
