/*
 * Replicating DDL: statements about roles, which capture/roles.c reports.
 *
 * REASSIGN OWNED and DROP OWNED travel as one statement for each published object, so what the role
 * has only on a subscriber is left alone.
 */

/*
 * The names by which subscribers know the roles.  A role can be renamed from any database, so these
 * are compared before each DDL statement.  A key would make concurrent ones wait for each other.
 */
CREATE TABLE replicate.role_names (role oid NOT NULL, name name NOT NULL);
SELECT replicate.hide_tables();
INSERT INTO replicate.role_names SELECT oid, rolname FROM pg_catalog.pg_authid;

CREATE TYPE replicate.role_dependent AS (role oid, key bigint, deptype "char");

-- The objects that the roles own ('o'), have privileges on ('a') or are named by ('r').
CREATE FUNCTION replicate.role_dependents(roles oid[]) RETURNS SETOF replicate.role_dependent
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT refobjid, replicate.script_key(classid, objid), deptype FROM pg_catalog.pg_shdepend
     WHERE refclassid = 'pg_catalog.pg_authid'::regclass AND refobjid = ANY (roles)
       AND dbid = (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database())
       AND classid <> ALL ('{pg_largeobject, pg_default_acl, pg_extension}'::regclass[])
$$;

CREATE FUNCTION replicate.describe_dependents(roles oid[]) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(jsonb_agg(d ORDER BY key), '[]') FROM replicate.role_dependents(roles) d
$$;

CREATE FUNCTION replicate.role_concerns(publication int, role oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM replicate.role_dependents(ARRAY[role]) d
         WHERE replicate.concerns(publication, key)
            OR key IN (SELECT replicate.script_key('pg_class', relid) FROM replicate.article_layouts
                        WHERE publication_id = publication));
END
$$;

/*
 * A name decides who may log in, so only a superuser's rename is repeated.  Otherwise the subscription
 * stops until the DBA has made it, as later statements would miss the role.
 */
CREATE FUNCTION replicate.ddl_role_rename(e replicate.ddl_event) RETURNS SETOF replicate.ddl_step
LANGUAGE plpgsql STABLE AS $$
DECLARE
    name name := pg_get_userbyid(e.renamed_role);
BEGIN
    IF e.renamed_role = ANY (e.grantees) OR replicate.role_concerns(e.publication, e.renamed_role) THEN
        RETURN NEXT replicate.ddl_step(format('role %I', name), replicate.script_block(format($block$
            IF %1$L THEN
                BEGIN
                    EXECUTE %2$L;
                    RETURN;
                EXCEPTION WHEN insufficient_privilege OR duplicate_object THEN
                    NULL;
                END;
            END IF;
            RAISE object_not_in_prerequisite_state USING MESSAGE = %3$L, HINT = %4$L;
            $block$, e.by_superuser, e.text,
            format('role "%s" has been renamed to "%s" on the publisher', e.former_name, name),
            format('Pass its objects and privileges on, or on the subscriber run: %s;', e.text))),
            guard => format(
                'EXISTS (SELECT FROM pg_roles r JOIN pg_shdepend ON refobjid = r.oid'
                ' JOIN pg_database d ON d.oid = dbid WHERE rolname = %L AND NOT rolsuper'
                ' AND rolname <> session_user AND datname = current_database())', e.former_name));
    END IF;
END
$$;
