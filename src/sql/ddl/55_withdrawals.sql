/*
 * Replicating DDL: access that has been withdrawn, for subscribers that have not had the statements.
 *
 * After a gap, and for a snapshot publication, only the catalogs can be compared.  They do not tell a
 * privilege that the publisher has revoked from one that the subscriber's DBA has granted.  So it is
 * noted whose privileges and which policies have changed, and only those are brought into line.
 */

-- Has either a quoted grantee or a policy.  A key would make concurrent DDL wait.
CREATE TABLE replicate.withdrawals (
    publication_id int NOT NULL REFERENCES replicate.publication_settings ON DELETE CASCADE,
    key bigint NOT NULL,
    grantee text,
    policy name
);
CREATE INDEX ON replicate.withdrawals (key);

CREATE FUNCTION replicate.note_withdrawals(publication int, event jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    e replicate.ddl_event := jsonb_populate_record(NULL::replicate.ddl_event, event);
BEGIN
    INSERT INTO replicate.withdrawals
    SELECT p.id, n.* FROM replicate.publication_settings p, (
        SELECT key, replicate.script_grantee(grantee), NULL::name
          FROM unnest(e.objects) key, unnest(e.grantees) grantee WHERE e.tag = 'REVOKE'
        UNION
        SELECT replicate.script_key('pg_class', polrelid), NULL, name
          FROM pg_policy, unnest(ARRAY[polname, e.former_name]) name
         WHERE e.tag LIKE '% POLICY' AND oid = replicate.script_oid(e.objects[1]) AND name IS NOT NULL
        UNION
        SELECT replicate.script_key('pg_class', relation), NULL, address_names[3]::name
          FROM replicate.ddl_dropped(e.dropped) d, replicate.dropped_from(d) relation
         WHERE object_type = 'policy' AND relation IS NOT NULL) n(key, grantee, policy)
     WHERE p.id = publication AND replicate.concerns(publication, n.key) AND NOT EXISTS (
         SELECT FROM replicate.withdrawals w
          WHERE (w.key, w.publication_id) = (n.key, publication)
            AND (w.grantee = n.grantee OR w.policy = n.policy));
END
$$;

-- A query, for either side, of the privileges that a grantee has been given on an object and its columns.
CREATE FUNCTION replicate.privileges_query(o replicate.script_object, grantee text) RETURNS text
LANGUAGE sql STABLE RETURN format(
    'WITH o AS (SELECT oid, tableoid AS class, %1$sowner AS owner, %1$sacl AS acl FROM %2$s)'
    ' SELECT nullif(grantor, owner) AS grantor, concat(part, privilege_type, columns) AS privilege'
    ' FROM o, LATERAL (SELECT NULL, coalesce(acl, acldefault(%3$L, owner)) UNION ALL'
    '  SELECT '' ('' || quote_ident(attname) || '')'', attacl FROM pg_attribute'
    '  WHERE attrelid = o.oid AND class = ''pg_class''::regclass AND NOT attisdropped) a(columns, acl),'
    ' aclexplode(nullif(a.acl, ''{}'')), unnest(ARRAY['''', ''GRANT OPTION FOR '']) part'
    ' WHERE (part = '''' OR is_grantable) AND grantee <> owner AND grantee = %4$s',
    replicate.script_column_prefix(replicate.script_class((o).key)), replicate.script_lookup((o).key),
    replicate.script_acl_code((o).kind),
    CASE grantee WHEN 'PUBLIC' THEN '0' ELSE format('to_regrole(%L)', grantee) END);

-- Revokes what the grantee has there and not here.
CREATE FUNCTION replicate.revoking_step(o replicate.script_object, grantee text) RETURNS replicate.ddl_step
LANGUAGE plpgsql STABLE AS $$
DECLARE
    query text := replicate.privileges_query(o, grantee);
    held text[];
BEGIN
    EXECUTE format('SELECT ARRAY(SELECT privilege FROM (%s) p)', query) INTO held;
    query := format('SELECT * FROM (%s) p WHERE privilege <> ALL (%L)', query, held);
    RETURN replicate.ddl_step(o.label, replicate.script_block(format(
        'DECLARE saved text := current_setting(''role''); r record; BEGIN FOR r IN %s LOOP'
        ' PERFORM set_config(''role'', pg_get_userbyid(r.grantor), true) WHERE r.grantor IS NOT NULL;'
        ' EXECUTE ''REVOKE '' || r.privilege || %L; PERFORM set_config(''role'', saved, true); END LOOP; END;',
        query, format(' ON %s %s FROM %s CASCADE', replicate.script_privilege_keyword(o.kind), o.identity, grantee))),
        guard => format('EXISTS (%s)', query));
END
$$;

-- Holds unless the subscriber lacks the table, or is only now being given it with all its parts.
CREATE FUNCTION replicate.had_table(relation regclass) RETURNS text LANGUAGE sql STABLE
    RETURN format('to_regclass(%1$L) IS NOT NULL AND NOT EXISTS (SELECT FROM replicate.subscriber_steps'
                  ' WHERE CASE phase WHEN ''undo'' THEN to_regclass(substr(object, 7)) = to_regclass(%1$L) END)',
                  relation);

-- Makes a policy what it is here, or drops it.
CREATE FUNCTION replicate.policy_step(publication int, relation regclass, name name) RETURNS replicate.ddl_step
LANGUAGE plpgsql STABLE AS $$
DECLARE
    o replicate.script_object := (
        SELECT (replicate.script_mark_policies(ARRAY[replicate.script_describe(
                    replicate.script_key('pg_policy', oid), current_setting('server_version_num')::int)],
                    '{}', publication))[1]
          FROM pg_policy WHERE (polrelid, polname) = (relation, name));
    statements text[] := ARRAY[format('DROP POLICY IF EXISTS %I ON %s', name, relation)];
BEGIN
    IF o.key IS NOT NULL THEN
        statements := statements || replicate.script_policy(
            o.id, o.unpublished, replicate.script_comment(o.key, o.kind, o.identity));
    END IF;
    RETURN replicate.ddl_step(
        format('policy %I on %s', name, relation), replicate.script_block(replicate.script_execute(statements)),
        o.runs_as, CASE WHEN o.runs_as IS NOT NULL THEN replicate.script_loans(o, o.needs) END,
        guard => replicate.had_table(relation));
END
$$;

CREATE FUNCTION replicate.row_security_steps(tables oid[]) RETURNS SETOF replicate.ddl_step
LANGUAGE sql STABLE AS $$
    SELECT replicate.ddl_step(
               'table ' || oid::regclass, format('ALTER TABLE %s %s ROW LEVEL SECURITY', oid::regclass, action),
               guard => format('%s AND (SELECT NOT %s FROM pg_class WHERE oid = to_regclass(%L))',
                               replicate.had_table(oid), flag, oid::regclass))
      FROM pg_class, LATERAL (VALUES (relrowsecurity, 'relrowsecurity', 'ENABLE'),
                                     (relforcerowsecurity, 'relforcerowsecurity', 'FORCE')) v(is_on, flag, action)
     WHERE oid = ANY (tables) AND is_on
$$;

/*
 * For alignment_steps().  "tables" are those that replication has created as they are here.  A refresh
 * follows policies and row security by its baseline.  The settings are those of script_schema().
 */
CREATE FUNCTION replicate.withdrawal_steps(publication int, tables oid[]) RETURNS SETOF replicate.ddl_step
LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on SET quote_all_identifiers = on
SET DateStyle = ISO SET IntervalStyle = postgres SET TimeZone = UTC SET extra_float_digits = 3
SET bytea_output = hex SET lc_monetary = 'C' SET jit = off AS $$
DECLARE
    is_stream boolean := (SELECT kind <> 'snapshot' FROM replicate.publication_settings WHERE id = publication);
    w replicate.withdrawals;
BEGIN
    FOR w IN
        SELECT DISTINCT * FROM replicate.withdrawals
         WHERE publication_id = publication AND replicate.concerns(publication, key)
    LOOP
        IF w.grantee IS NOT NULL THEN
            RETURN NEXT replicate.revoking_step(
                replicate.script_describe(w.key, current_setting('server_version_num')::int), w.grantee);
        ELSIF is_stream THEN
            RETURN NEXT replicate.policy_step(publication, replicate.script_oid(w.key), w.policy);
        END IF;
    END LOOP;
    RETURN QUERY SELECT * FROM replicate.row_security_steps(tables) WHERE is_stream;
END
$$;
