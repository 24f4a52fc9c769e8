/*
 * Scripting the subscriber's schema: owners and privileges.
 *
 * The subscriber's roles are not known here, and some are created on the way,
 * so these statements look for them when they run.
 */

-- A condition that holds if the connected role can give objects to the owner and still use them.
CREATE FUNCTION replicate.script_can_act_as(owner oid, server_version int) RETURNS text
LANGUAGE sql STABLE
RETURN format('coalesce(pg_has_role(to_regrole(%1$L), ''USAGE'') '
              'AND pg_has_role(to_regrole(%1$L), %2$L), false)', owner::regrole,
              CASE WHEN server_version >= 160000 THEN 'SET' ELSE 'MEMBER' END);

/*
 * Whether the connected role may keep an object that it cannot give away.  That
 * adds to nobody's rights if a superuser owned it.
 */
CREATE FUNCTION replicate.script_owner_is_optional(owner oid, kind text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT rolsuper OR kind = 'schema' AND rolname = 'pg_database_owner'
            FROM pg_authid WHERE oid = owner);
END
$$;

-- Creates an owner, unless another session just did, and checks that it can be used.
CREATE FUNCTION replicate.script_role(owner oid, server_version int) RETURNS text
LANGUAGE sql STABLE
RETURN replicate.script_block(format($block$
    IF to_regrole(%1$L) IS NULL THEN
        BEGIN
            CREATE ROLE %1$s NOLOGIN;
            IF NOT (%2$s) THEN
                GRANT %1$s TO CURRENT_USER;
            END IF;
        EXCEPTION
            WHEN duplicate_object OR unique_violation THEN
                NULL;
            WHEN insufficient_privilege THEN
                RAISE insufficient_privilege USING
                    MESSAGE = format('role "%%s" does not exist on the subscriber', %3$L),
                    DETAIL = format('It owns published objects, and role "%%s" may not create it.',
                                    current_user),
                    HINT = format('On the subscriber, run: '
                                  'CREATE ROLE %%1$s; GRANT %%1$s TO %%2$I;',
                                  %1$L, current_user);
        END;
    END IF;
    IF NOT (%2$s) THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('role "%%s" cannot act as role "%%s" on the subscriber',
                             current_user, %3$L),
            DETAIL = 'It must be an inheriting member of the owners of published objects.',
            HINT = format('On the subscriber, run: GRANT %%s TO %%I;', %1$L, current_user);
    END IF;
$block$, owner::regrole, replicate.script_can_act_as(owner, server_version),
         pg_get_userbyid(owner)));

/*
 * Only a superuser can give an object to a role that may not create in its
 * schema, which is the usual state of schema public.  Rather than grant that
 * right, other roles hand the object over in a schema made for the moment.
 */
CREATE FUNCTION replicate.script_owner(o replicate.script_object, server_version int) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    command text := 'ALTER ' || replicate.script_keyword(o.kind);
    body text;
BEGIN
    IF o.owner IS NULL OR o.kind = 'identity sequence' THEN
        RETURN NULL;
    END IF;

    body := format('%s %s OWNER TO %s;', command, o.identity, o.owner::regrole);
    IF o.kind <> 'schema' THEN
        body := format(
            'IF current_setting(''is_superuser'')::boolean '
            'OR has_schema_privilege(to_regrole(%2$L), to_regnamespace(%3$L), ''CREATE'') '
            'THEN %1$s ELSE CREATE SCHEMA replicate_handover AUTHORIZATION %2$s; '
            '%4$s %5$s SET SCHEMA replicate_handover; '
            '%4$s replicate_handover%6$s OWNER TO %2$s; '
            '%4$s replicate_handover%6$s SET SCHEMA %3$s; '
            'DROP SCHEMA replicate_handover; END IF;',
            body, o.owner::regrole, o.schema, command, o.identity,
            substr(o.identity, length(o.schema) + 1));
    END IF;
    IF replicate.script_owner_is_optional(o.owner, o.kind) THEN
        body := format('IF %s THEN %s END IF;',
                       replicate.script_can_act_as(o.owner, server_version), body);
    END IF;
    RETURN replicate.script_block(body);
END
$$;

CREATE FUNCTION replicate.script_grantee(grantee oid) RETURNS text
LANGUAGE sql STABLE
RETURN coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC');

/*
 * A privilege that a role has passed on is granted by that role, or a later REVOKE would miss it.  It
 * is left out if that cannot be done.
 */
CREATE FUNCTION replicate.script_grant(statement text, grantee oid, passed_on_by oid) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN passed_on_by IS NOT NULL THEN replicate.script_block(format(
        'DECLARE saved text := current_setting(''role''); BEGIN IF to_regrole(%1$L) IS NOT NULL THEN '
        'SET LOCAL ROLE %1$s; EXECUTE %2$L; PERFORM set_config(''role'', saved, true); END IF; '
        'EXCEPTION WHEN insufficient_privilege OR undefined_object THEN NULL; END;',
        passed_on_by::regrole, statement))
    WHEN grantee = 0 THEN statement
    ELSE replicate.script_block(format('IF to_regrole(%L) IS NOT NULL THEN %s; END IF;',
                                       grantee::regrole, statement))
END;

-- Turns the default privileges into the actual ones.
CREATE FUNCTION replicate.script_acl(target text, column_name name, owner oid, defaults aclitem[],
                                     actual aclitem[], server_version int) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH entry AS (
            SELECT e.grantor, e.grantee, e.privilege_type, bool_or(e.is_grantable) AS grantable,
                   bool_or(a.is_default) AS by_default, bool_or(NOT a.is_default) AS held,
                   min(e.ordinality) AS n
            FROM (VALUES (true, defaults), (false, nullif(actual, '{}'))) a (is_default, acl),
                 aclexplode(a.acl) WITH ORDINALITY e
            WHERE e.privilege_type <> 'MAINTAIN' OR server_version >= 170000
            GROUP BY e.grantor, e.grantee, e.privilege_type),
        change AS (
            SELECT grantor, grantee, held, min(n) AS n,
                   format(CASE WHEN held THEN 'GRANT %s ON %s TO %s%s'
                               ELSE 'REVOKE %s ON %s FROM %s%s' END,
                          string_agg(concat(privilege_type,
                                            ' (' || quote_ident(column_name) || ')'),
                                     ', ' ORDER BY n),
                          target, replicate.script_grantee(grantee),
                          CASE WHEN grantable THEN ' WITH GRANT OPTION' END) AS statement
            FROM entry
            WHERE held <> by_default OR grantable
            GROUP BY grantor, grantee, held, grantable)
        SELECT replicate.script_grant(statement, grantee, nullif(grantor, owner))
        FROM change ORDER BY held, grantor <> owner, n);
END
$$;

CREATE FUNCTION replicate.script_privilege_keyword(kind text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN kind IN ('view', 'materialized view') THEN 'TABLE' ELSE replicate.script_keyword(kind) END;

-- As acldefault() takes it.
CREATE FUNCTION replicate.script_acl_code(kind text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE replicate.script_privilege_keyword(kind)
    WHEN 'TABLE' THEN 'r' WHEN 'SEQUENCE' THEN 's' WHEN 'TYPE' THEN 'T'
    WHEN 'ROUTINE' THEN 'f' WHEN 'SCHEMA' THEN 'n' END;

CREATE FUNCTION replicate.script_privileges(o replicate.script_object, server_version int)
RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    keyword text := replicate.script_privilege_keyword(o.kind);
    target text := keyword || ' ' || o.identity;
    code "char" := replicate.script_acl_code(o.kind);
    statements text[];
    col record;
BEGIN
    IF o.acl IS NOT NULL THEN
        statements := replicate.script_acl(target, NULL, o.owner, acldefault(code, o.owner), o.acl,
                                           server_version);
    END IF;
    IF keyword = 'TABLE' THEN
        FOR col IN
            SELECT attname, attacl FROM pg_attribute
            WHERE attrelid = o.id AND attacl IS NOT NULL AND NOT attisdropped ORDER BY attnum
        LOOP
            statements := statements
                || replicate.script_acl(target, col.attname, o.owner, NULL, col.attacl, server_version);
        END LOOP;
    END IF;
    RETURN statements;
END
$$;
