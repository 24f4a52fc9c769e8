/*
 * Replicating DDL: emitting the records of statements about roles.  See 45_roles.sql.
 */

-- "named" are roles that the statement may just have taken their last privileges from.
CREATE FUNCTION replicate.follow_renamed_roles(by_superuser boolean, named jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    renamed record;
BEGIN
    FOR renamed IN
        WITH outdated AS (
            DELETE FROM replicate.role_names n USING pg_authid a WHERE a.oid = role AND rolname <> name
            RETURNING role, name, rolname, rolsuper)
        SELECT DISTINCT * FROM outdated WHERE NOT rolsuper ORDER BY role
    LOOP
        PERFORM replicate.publish_ddl(jsonb_build_object(
            'id', gen_random_uuid(), 'tag', 'ALTER ROLE', 'by_superuser', by_superuser,
            'text', format('ALTER ROLE %I RENAME TO %I', renamed.name, renamed.rolname),
            'renamed_role', renamed.role, 'former_name', renamed.name, 'grantees', named), '{}');
    END LOOP;
    INSERT INTO replicate.role_names
    SELECT oid, rolname FROM pg_authid WHERE oid NOT IN (SELECT role FROM replicate.role_names);

    -- Tidying up must neither wait nor cause a serialization failure.
    DELETE FROM replicate.role_names
     WHERE current_setting('transaction_isolation') = 'read committed' AND ctid = ANY (ARRAY(
         SELECT ctid FROM replicate.role_names WHERE role NOT IN (SELECT oid FROM pg_authid)
            FOR UPDATE SKIP LOCKED));
END
$$;

-- What a statement has done to one object of a role, as an event; NULL if nothing or if it is gone.
CREATE FUNCTION replicate.dependent_event(tag text, d replicate.role_dependent) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    class regclass := replicate.script_class(d.key);
    object record := pg_identify_object(class, replicate.script_oid(d.key), 0);
    event jsonb := jsonb_build_object('id', gen_random_uuid(), 'objects', ARRAY[d.key], 'by_superuser', true,
                                      'text', format('-- %s BY %s: %s %s', tag, d.role::regrole, object.type,
                                                     to_json(object.identity)));
BEGIN
    IF object.identity IS NULL THEN
        RETURN NULL;
    ELSIF tag = 'DROP OWNED' THEN
        RETURN event || CASE d.deptype
            WHEN 'r' THEN '{"tag": "ALTER POLICY", "replaces": true}'
            WHEN 'a' THEN jsonb_build_object('tag', 'REVOKE', 'privileges', 'ALL', 'cascades', true,
                                             'grantees', ARRAY[d.role]) END;
    END IF;

    -- An extension's members and a column's sequence have no owner of their own.
    RETURN (SELECT event || '{"tag": "ALTER OWNER", "changes_owner": true}'
             WHERE d.deptype = 'o' AND d.key = replicate.script_creator(class, replicate.script_oid(d.key))
               AND (class <> 'pg_class'::regclass OR d.key = replicate.whole_of(d.key)));
END
$$;

CREATE FUNCTION replicate.follow_roles(tag text, dependents jsonb, by_superuser boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    dependent replicate.role_dependent;
    event jsonb;
    tables oid[];
BEGIN
    PERFORM replicate.enter_ddl_gate();
    PERFORM replicate.announce_ddl(true);
    PERFORM replicate.follow_renamed_roles(by_superuser AND tag = 'ALTER ROLE',
                                           jsonb_path_query_array(dependents, '$.role'));
    FOR dependent IN SELECT * FROM jsonb_populate_recordset(NULL::replicate.role_dependent, dependents) LOOP
        event := replicate.dependent_event(tag, dependent);
        CONTINUE WHEN event IS NULL;
        tables := replicate.touched_tables(event, ARRAY[dependent.key]);
        PERFORM replicate.publish_ddl(event || jsonb_build_object('tables', tables), tables);
    END LOOP;
END
$$;
