-- Nobody but superusers and pg_monitor may call or read anything, whatever the default privileges say.

DO $$
DECLARE
    grantee text;
    relid regclass;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC'
        UNION
        SELECT a.grantee::regrole::text FROM pg_catalog.pg_default_acl, pg_catalog.aclexplode(defaclacl) a
         WHERE a.grantee NOT IN (0, defaclrole)
    LOOP
        EXECUTE pg_catalog.format('REVOKE ALL ON ALL FUNCTIONS IN SCHEMA replicate FROM %s', grantee);
        EXECUTE pg_catalog.format('REVOKE ALL ON ALL PROCEDURES IN SCHEMA replicate FROM %s', grantee);
        FOR relid IN
            SELECT oid FROM pg_catalog.pg_class
             WHERE relnamespace = 'replicate'::regnamespace AND relkind IN ('r', 'v', 'S')
               AND relname NOT LIKE 'subscriber\_%'
        LOOP
            EXECUTE pg_catalog.format('REVOKE ALL ON %s FROM %s', relid, grantee);
        END LOOP;
    END LOOP;

    -- Without policies, this keeps passwords and rows from pg_read_all_data and from sweeping grants.
    FOR relid IN
        SELECT oid FROM pg_catalog.pg_class
         WHERE relnamespace = 'replicate'::regnamespace AND relkind = 'r'
           AND relname ~ '^(queue_\d|subscription_settings|dropped_subscriptions|conflict_log|marks)$'
    LOOP
        EXECUTE pg_catalog.format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', relid);
    END LOOP;
END
$$;

GRANT USAGE ON SCHEMA replicate TO PUBLIC;

-- A view's functions are called with the reader's rights.
GRANT SELECT ON replicate.status, replicate.capture_status, replicate.progress, replicate.history,
    replicate.skipped_transactions, replicate.publications, replicate.articles, replicate.subscriptions,
    replicate.retention
    TO pg_monitor;
GRANT EXECUTE ON FUNCTION replicate.is_preloaded, replicate.server_identity, replicate.worker_report,
    replicate.progress_report, replicate.backlog_report, replicate.articles_stamp, replicate.segment_size,
    replicate.slot_name, replicate.redact, replicate.may_see_error, replicate.visible_error, replicate.join_hint,
    replicate.describe_articles, replicate.next_commit_time, replicate.origin, replicate.table_name
    TO pg_monitor;
GRANT SELECT ON replicate.switchovers, replicate.publishers, replicate.grants TO pg_monitor;
GRANT EXECUTE ON FUNCTION replicate.is_connected, replicate.link_is_up, replicate.needs_delivery TO pg_monitor;
GRANT SELECT ON replicate.nodes, replicate.ranges TO pg_monitor;
GRANT EXECUTE ON FUNCTION replicate.resolver_text, replicate.qualified_name TO pg_monitor;

-- These check who asks: the procedures for a grant, and the listing for the subscription's owner.
GRANT EXECUTE ON PROCEDURE replicate.relay_pull, replicate.serve_pull TO PUBLIC;
GRANT EXECUTE ON FUNCTION replicate.is_pulled, replicate.read_pulled_pending TO PUBLIC;

-- A pull subscriber asks its publisher for this, which pg_control_system() and pg_database tell anybody.
GRANT EXECUTE ON FUNCTION replicate.origin TO PUBLIC;

-- pg_dump reads these for any role.  The table is empty, and the function checks who asks.
GRANT SELECT ON replicate.dumped_definitions TO PUBLIC;
GRANT EXECUTE ON FUNCTION replicate.definitions_to_dump TO PUBLIC;

GRANT EXECUTE ON FUNCTION replicate.topology, replicate.survey TO pg_monitor;

-- For the role by which another publisher delivers here: see cascades.sql.
GRANT EXECUTE ON FUNCTION replicate.is_sender, replicate.announce_sources TO PUBLIC;
