-- Bringing a subscriber's rows back to the publisher.

CREATE FUNCTION replicate.retrieve_tables(
    subscription int, tables oid[], condition text, search_path text, overwrite boolean, remove boolean)
RETURNS SETOF replicate.table_counts
LANGUAGE c AS 'MODULE_PATHNAME', 'replicate_retrieve_tables';

-- A row that is on its way back must not be removed from the subscriber as extra meanwhile.
CREATE FUNCTION replicate.lock_direction(subscription int, backwards boolean) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN backwards THEN pg_advisory_xact_lock(class, subscription)
                ELSE pg_advisory_xact_lock_shared(class, subscription) END
      FROM (SELECT 'replicate.subscription_settings'::regclass::oid::int) c(class)
$$;

-- The checks that follow are queries, so writers must stay away from both ends until the commit.
CREATE FUNCTION replicate.lock_constrained(tables oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.lock_tables(ARRAY(SELECT relid::regclass FROM replicate.descendants(ARRAY(
        SELECT unnest(ARRAY[conrelid, nullif(confrelid, 0)]) FROM pg_constraint
         WHERE (contype = 'f' OR condeferrable) AND (conrelid = ANY (tables) OR confrelid = ANY (tables)))) relid
         WHERE relid IS NOT NULL ORDER BY 1), 'SHARE')
$$;

CREATE FUNCTION replicate.scan_table(relid oid) RETURNS SETOF record
LANGUAGE c STRICT STABLE ROWS 100000 AS 'MODULE_PATHNAME', 'replicate_scan_table';

-- SQL for some columns of a table and its partitions that runs none of its owner's code: see api/scan.c.
CREATE FUNCTION replicate.scan_query(relid oid, columns name[]) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT '(' || string_agg(format('SELECT * FROM replicate.scan_table(%L) s(%s)', part, list), ' UNION ALL ') || ')'
      FROM (SELECT relid UNION SELECT t.relid FROM pg_partition_tree(relid) t) p(part),
           (SELECT string_agg(format('%I %s%s', attname, format_type(atttypid, atttypmod),
                                     ' COLLATE ' || nullif(attcollation, 0)::regcollation), ', ')
              FROM pg_attribute WHERE attrelid = relid AND attname = ANY (columns)) c(list)
$$;

-- Without the cast, an owner's operator of the same name could fit better.
CREATE FUNCTION replicate.operand_text(alias text, name name, type oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%s.%I%s', alias, name, CASE WHEN typtype <> 'p' THEN '::' || format_type(type, -1) END)
      FROM pg_type WHERE oid = type
$$;

-- A foreign key's rows that have no parent
CREATE FUNCTION replicate.count_dangling(key pg_constraint) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_nestloop = off SET jit = off AS $$
DECLARE
    children CONSTANT name[] := replicate.column_names(key.conrelid, key.conkey);
    parents CONSTANT name[] := replicate.column_names(key.confrelid, key.confkey);
    dangling bigint;
BEGIN
    PERFORM replicate.fail('feature_not_supported',
                format('cannot check foreign key %I of table %s', key.conname, key.conrelid::regclass),
                format('Give its columns like types, or make a superuser the owner of %s.', f.oid::regprocedure))
       FROM pg_operator o JOIN pg_cast ON casttarget IN (oprleft, oprright) JOIN pg_proc f ON f.oid = castfunc
      WHERE o.oid = ANY (key.conpfeqop) AND castcontext = 'i' AND NOT replicate.is_superuser(proowner)
        AND castsource IN (SELECT replicate.column_types(ARRAY[key.conrelid, key.confrelid]));
    EXECUTE (
        SELECT format('SELECT count(*) FROM %s c WHERE num_nulls(%s) = 0 AND NOT EXISTS (SELECT FROM %s p WHERE %s)',
                      replicate.scan_query(key.conrelid, children), string_agg(format('c.%I', child), ', '),
                      replicate.scan_query(key.confrelid, parents),
                      string_agg(format('%s OPERATOR(%s.%s) %s', replicate.operand_text('p', parent, oprleft),
                                        oprnamespace::regnamespace, oprname,
                                        replicate.operand_text('c', child, oprright)), ' AND '))
          FROM unnest(children, parents, key.conpfeqop) k(child, parent, equality)
          JOIN pg_operator o ON o.oid = equality) INTO dangling;
    RETURN dangling;
END
$$;

-- With triggers off, these are not checked either.
CREATE FUNCTION replicate.require_deferrable_keys(tables oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key record;
    is_broken boolean;
BEGIN
    FOR key IN
        SELECT conname, conrelid::regclass AS relid, contype, indnullsnotdistinct,
               replicate.scan_query(conrelid, replicate.column_names(conrelid, conkey)) AS scan,
               (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
                 WHERE attrelid = conrelid AND attnum = ANY (conkey)) AS columns
          FROM pg_constraint JOIN pg_index ON indexrelid = conindid
         WHERE conrelid = ANY (tables) AND condeferrable AND contype IN ('p', 'u', 'x')
    LOOP
        IF key.contype = 'x' THEN
            PERFORM replicate.fail('feature_not_supported',
                format('cannot check deferrable exclusion constraint %I of table %s', key.conname, key.relid),
                'Take the rows from replicate.diff() and insert them yourself.');
        END IF;
        EXECUTE format('SELECT EXISTS (SELECT FROM %1$s t WHERE %3$L OR num_nulls(%2$s) = 0'
                       ' GROUP BY %2$s HAVING count(*) > 1)', key.scan, key.columns, key.indnullsnotdistinct)
           INTO is_broken;
        IF is_broken THEN
            PERFORM replicate.fail('unique_violation',
                format('the subscriber''s rows would break key %I of table %s', key.conname, key.relid),
                'Leave the rows that collide out with a condition.');
        END IF;
    END LOOP;
END
$$;

-- Rows come back with triggers off, and in no order, so foreign keys are checked afterwards.
CREATE FUNCTION replicate.require_foreign_keys(tables oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('foreign_key_violation',
               format('the subscriber''s rows would break foreign key %I of table %s', conname, conrelid::regclass),
               'Resync the tables at both ends of the key together.')
      FROM (SELECT k, conname, conrelid FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid
             WHERE contype = 'f' AND convalidated AND c.relkind = 'r'
               AND (conrelid = ANY (tables) OR tables && ARRAY(SELECT replicate.descendants(ARRAY[confrelid])))
               -- Not the parts of a key that refers to a partitioned table
               AND NOT EXISTS (SELECT FROM pg_constraint whole
                                WHERE whole.oid = k.conparentid AND whole.confrelid <> k.confrelid)
            OFFSET 0) keys
     WHERE replicate.count_dangling(k) > 0
$$;

-- Or the publisher would hand out the numbers of the rows that have come back.
CREATE FUNCTION replicate.advance_sequences(tables oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT DISTINCT format(
                   'SELECT setval(%1$s, reached) FROM (SELECT %2$s(%3$I) FROM %4$s r) t(reached), %5$s'
                   ' WHERE reached BETWEEN %6$s AND %7$s AND sign(reached::numeric - last_value) * %8$s >= 0',
                   seqrelid, CASE WHEN seqincrement > 0 THEN 'max' ELSE 'min' END, attname,
                   replicate.scan_query(relid, ARRAY[attname]),
                   seqrelid::regclass, seqmin, seqmax, seqincrement)
          FROM unnest(tables) relid
          JOIN pg_attribute a ON attrelid = relid OR attrelid IN (SELECT pg_partition_ancestors(relid))
          JOIN pg_sequence ON seqrelid IN (
               SELECT objid FROM pg_depend
                WHERE classid = 'pg_class'::regclass AND (refobjid, refobjsubid) = (attrelid, attnum)
               UNION ALL
               SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
                WHERE (adrelid, adnum) = (attrelid, attnum))
         WHERE atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype)
           AND (has_sequence_privilege(replicate.caller(), seqrelid, 'UPDATE') OR has_sequence_privilege(
                    (SELECT relowner FROM pg_class WHERE oid = relid), seqrelid, 'UPDATE'))
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;

CREATE FUNCTION replicate.finish_retrieval(written oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.lock_constrained(written);
    SELECT replicate.require_deferrable_keys(written);
    SELECT replicate.require_foreign_keys(written);
    SELECT replicate.advance_sequences(written);
$$;

CREATE FUNCTION replicate.resync_publisher(
    subscription int, tables oid[], condition text, search_path text, overwrite boolean, remove boolean)
RETURNS SETOF replicate.table_counts
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publisher int := (SELECT replicate.publisher_of(publication_id) FROM replicate.subscription_settings
                       WHERE id = subscription);
    results replicate.table_counts[];
BEGIN
    PERFORM replicate.fail('feature_not_supported', 'rows can be brought back only under READ COMMITTED',
                           'Their constraints are checked against all that has committed.')
      WHERE current_setting('transaction_isolation') NOT LIKE 'read %committed';
    PERFORM replicate.require_rights(tables, privilege)
       FROM (VALUES ('INSERT', true), ('UPDATE', overwrite), ('DELETE', remove)) v(privilege, is_needed)
      WHERE is_needed AND publisher = 0;
    results := ARRAY(SELECT r FROM replicate.retrieve_tables(subscription, tables, condition, search_path,
                                                             overwrite, remove) r);
    PERFORM replicate.ask_publisher(publisher, 'SELECT replicate.finish_retrieval($1::oid[])', ARRAY[ARRAY(
        SELECT relid FROM unnest(results) WHERE missing + extra + different > 0)::text], writes => true);
    RETURN QUERY SELECT * FROM unnest(results);
END
$$;
