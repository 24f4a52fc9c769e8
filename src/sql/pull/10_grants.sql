-- Who may pull a publication.

CREATE FUNCTION replicate.find_role(name text) RETURNS oid
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('undefined_object', format('role "%s" does not exist', name),
                          'Pass the role''s name without quotes.')
     WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname = name);
    SELECT oid FROM pg_roles WHERE rolname = name;
$$;

-- Returns the parameters that are fixed for a role, or NULL if it may not pull.  Its own grant comes first.
CREATE FUNCTION replicate.granted_parameters(publication int, role oid) RETURNS jsonb LANGUAGE sql STABLE
RETURN CASE WHEN (SELECT rolsuper FROM pg_catalog.pg_roles WHERE oid = role) THEN '{}' ELSE (
           SELECT parameters FROM replicate.pull_grants
            WHERE publication_id = publication AND pg_has_role(role, grantee, 'USAGE')
            ORDER BY grantee::oid <> role, grantee::text COLLATE "C" LIMIT 1) END;

-- A subscription's rows follow its grant from the commit on, and not only once its link is next reviewed.
CREATE FUNCTION replicate.follow_grants(publication int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.alter_subscription(name, parameters => parameters || granted)::text)
      FROM (SELECT name, parameters, replicate.granted_parameters(publication, r.oid)
              FROM replicate.subscription_settings JOIN pg_roles r ON rolname = pulled_by
             WHERE publication_id = publication OFFSET 0) s(name, parameters, granted)
     WHERE parameters || granted <> parameters
$$;

CREATE FUNCTION replicate.grant_publication(
    publication text, role text, parameters jsonb DEFAULT '{}', publisher text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source int;
BEGIN
    PERFORM replicate.begin_administration();
    source := (replicate.find_offer(publication, publisher)).id;
    PERFORM replicate.require_subscribable(source);
    PERFORM replicate.fail('invalid_parameter_value', 'parameters must be a JSON object',
                           'Write them as in ''{"region": "north"}''.')
      WHERE jsonb_typeof(parameters) IS DISTINCT FROM 'object';
    INSERT INTO replicate.pull_grants VALUES (source, replicate.find_role(role), grant_publication.parameters)
        ON CONFLICT (publication_id, grantee) DO UPDATE SET parameters = excluded.parameters;
    PERFORM replicate.follow_grants(source);
END
$$;
COMMENT ON FUNCTION replicate.grant_publication IS
    'Lets a role pull a publication, with parameters that it cannot change.';

CREATE FUNCTION replicate.revoke_publication(publication text, role text, publisher text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source int;
BEGIN
    PERFORM replicate.begin_administration();
    source := (replicate.find_offer(publication, publisher)).id;
    DELETE FROM replicate.pull_grants WHERE (publication_id, grantee) = (source, replicate.find_role(role));
    IF NOT FOUND THEN
        PERFORM replicate.fail('undefined_object',
                               format('publication "%s" is not granted to role "%s"', publication, role),
                               'The grants are listed in replicate.grants.');
    END IF;
    PERFORM replicate.follow_grants(source);
END
$$;
COMMENT ON FUNCTION replicate.revoke_publication IS
    'Takes a grant back. The role''s subscriptions are disconnected, but not dropped.';

CREATE VIEW replicate.grants AS
SELECT p.name AS publication, rolname::text AS role, g.parameters, p.publisher_name AS publisher
  FROM replicate.pull_grants g JOIN replicate.offered_publications p ON p.id = g.publication_id
  JOIN pg_catalog.pg_roles r ON r.oid = grantee;
COMMENT ON VIEW replicate.grants IS 'The roles that may pull each publication.';

CREATE FUNCTION replicate.forget_grants() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM replicate.pull_grants WHERE publication_id = OLD.id;
    RETURN NULL;
END
$$;
CREATE TRIGGER forget_grants AFTER DELETE ON replicate.publication_settings
    FOR EACH ROW EXECUTE FUNCTION replicate.forget_grants();
CREATE TRIGGER forget_grants AFTER DELETE ON replicate.remote_publications
    FOR EACH ROW EXECUTE FUNCTION replicate.forget_grants();

-- For definitions.sql

CREATE FUNCTION replicate.describe_grants(publication int) RETURNS jsonb LANGUAGE sql STABLE
RETURN (SELECT coalesce(jsonb_object_agg(rolname, parameters), '{}')
          FROM replicate.pull_grants JOIN pg_catalog.pg_roles r ON r.oid = grantee
         WHERE publication_id = publication);

CREATE FUNCTION replicate.restore_grants(publication int, grants jsonb) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO replicate.pull_grants
    SELECT publication, r.oid, value FROM jsonb_each(grants) JOIN pg_catalog.pg_roles r ON rolname = key;
END;
