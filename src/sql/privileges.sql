-- Who may call and read what.

-- Nobody but superusers, whatever the default privileges say, except as is granted below.
DO $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT 'PUBLIC'
        UNION
        SELECT a.grantee::regrole::text FROM pg_catalog.pg_default_acl, pg_catalog.aclexplode(defaclacl) a
         WHERE a.grantee NOT IN (0, defaclrole)
    LOOP
        EXECUTE pg_catalog.format('REVOKE ALL ON ALL ROUTINES IN SCHEMA replicate FROM %s', grantee);
    END LOOP;

    PERFORM replicate.close_relation(oid) FROM pg_catalog.pg_class
      WHERE relnamespace = 'replicate'::regnamespace AND relkind IN ('r', 'v', 'S')
        AND relname NOT LIKE 'subscriber\_%';
END
$$;

GRANT USAGE ON SCHEMA replicate TO PUBLIC;

-- These check for a grant: see pull/20_serve.sql.
GRANT EXECUTE ON PROCEDURE replicate.relay_pull, replicate.serve_pull TO PUBLIC;
GRANT EXECUTE ON FUNCTION replicate.is_pulled, replicate.read_pulled_pending TO PUBLIC;

-- A pull subscriber asks its publisher for this, which pg_control_system() and pg_database tell anybody.
GRANT EXECUTE ON FUNCTION replicate.origin TO PUBLIC;

-- For the role by which another publisher delivers here: see cascades.sql.
GRANT EXECUTE ON FUNCTION replicate.is_sender, replicate.announce_sources TO PUBLIC;

-- pg_dump reads these for any role.  The table is empty, and the function checks who asks.
ALTER TABLE replicate.dumped_definitions DISABLE ROW LEVEL SECURITY;
GRANT SELECT ON replicate.dumped_definitions TO PUBLIC;
GRANT EXECUTE ON FUNCTION replicate.definitions_to_dump TO PUBLIC;

GRANT SELECT ON replicate.status, replicate.capture_status, replicate.progress, replicate.history,
    replicate.skipped_transactions, replicate.publications, replicate.articles, replicate.subscriptions,
    replicate.retention, replicate.switchovers, replicate.publishers, replicate.grants, replicate.nodes,
    replicate.ranges
    TO pg_monitor;
GRANT EXECUTE ON FUNCTION replicate.topology, replicate.survey TO pg_monitor;

-- A view's functions are called with the reader's rights.
GRANT EXECUTE ON FUNCTION replicate.is_preloaded, replicate.server_identity, replicate.worker_report,
    replicate.progress_report, replicate.backlog_report, replicate.articles_stamp, replicate.segment_size,
    replicate.slot_name, replicate.redact, replicate.may_see_error, replicate.visible_error,
    replicate.join_hint, replicate.describe_articles, replicate.next_commit_time, replicate.origin,
    replicate.table_name, replicate.is_connected, replicate.link_is_up, replicate.needs_delivery,
    replicate.resolver_text, replicate.qualified_name
    TO pg_monitor;
