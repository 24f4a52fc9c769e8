/*
 * The sequences that a publication's subscribers have, once for each table that they feed.  The
 * address says how apply/sequences.c finds one there: by name, or in a copy by the column.
 */
CREATE FUNCTION replicate.published_sequences(publication int)
RETURNS TABLE (relid oid, feeds oid, address text, ascends boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET enable_nestloop = off AS $$
    WITH RECURSIVE lineage(leaf, ancestor) AS (
        SELECT t.relid::oid, t.relid::oid FROM replicate.publication_tables t WHERE publication_id = publication
        UNION
        SELECT leaf, inhparent FROM lineage JOIN pg_inherits ON inhrelid = ancestor
    ), uses(sequence, user_id, column_number, owns) AS (
        SELECT objid, refobjid, refobjsubid, true FROM pg_depend JOIN pg_sequence ON seqrelid = objid
         WHERE classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i')
        UNION ALL
        SELECT refobjid, adrelid, adnum, false
          FROM pg_attrdef d JOIN pg_depend ON objid = d.oid JOIN pg_sequence ON seqrelid = refobjid
         WHERE classid = 'pg_attrdef'::regclass AND refclassid = 'pg_class'::regclass
    ), feeding AS (
        SELECT DISTINCT sequence, leaf, CASE WHEN copy_of IS NOT NULL THEN
                   format('"name": %s, "owning_column": %s', to_json(target), to_json(names[1])) END AS address
          FROM (SELECT *, replicate.column_names(user_id, ARRAY[column_number::int2]) AS names FROM uses) u
          JOIN lineage ON ancestor = user_id
          JOIN replicate.published p ON (p.publication_id, p.relid) = (publication, leaf)
         WHERE copy_of IS NULL
            OR owns AND (names <@ replicate.column_names(leaf, (options).columns)) IS NOT FALSE)
    SELECT seqrelid, leaf, coalesce(address, format('"name": %s', to_json(replicate.qualified_name(seqrelid)))),
           seqincrement > 0
      FROM pg_sequence LEFT JOIN feeding ON sequence = seqrelid
     WHERE leaf IS NOT NULL OR replicate.concerns(publication, replicate.script_key('pg_class', seqrelid))
$$;
