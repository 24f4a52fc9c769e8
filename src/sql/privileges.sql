-- Who may call and read what.

-- What users call, what the views and listings need for that, and the views that show no rows.
CREATE FUNCTION replicate.administration_privileges() RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'EXECUTE ON FUNCTION ' || oid::regprocedure FROM pg_proc
     WHERE pronamespace = 'replicate'::regnamespace
       AND (obj_description(oid, 'pg_proc') IS NOT NULL
            OR proname IN ('read_pending', 'read_commands', 'is_pulled', 'read_pulled_pending')
            OR 'pg_monitor'::regrole IN (SELECT grantee FROM aclexplode(proacl)))
    UNION ALL
    SELECT 'SELECT ON ' || oid::regclass FROM pg_class
     WHERE relnamespace = 'replicate'::regnamespace
       AND (relname = 'validations' OR 'pg_monitor'::regrole IN (SELECT grantee FROM aclexplode(relacl)))
$$;

CREATE FUNCTION replicate.change_administration(call text, command text, role text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.require_superuser(call, 'Only a superuser chooses the administrators.');
    PERFORM replicate.find_role(role);
    EXECUTE (SELECT string_agg(format(command, privilege, role), '; ')
               FROM replicate.administration_privileges() privilege);
END
$$;

CREATE FUNCTION replicate.grant_administration(role text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.change_administration('grant_administration', 'GRANT %s TO %I', role)
$$;
COMMENT ON FUNCTION replicate.grant_administration IS
    'Lets a role administer replication in this database, for the tables that it can read.';

CREATE FUNCTION replicate.revoke_administration(role text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.change_administration('revoke_administration', 'REVOKE %s FROM %I', role)
$$;
COMMENT ON FUNCTION replicate.revoke_administration IS
    'Takes that back. The publications and subscriptions that the role has made go on.';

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
