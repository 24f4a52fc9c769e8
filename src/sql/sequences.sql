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

CREATE FUNCTION replicate.read_sequence(relid oid, OUT value bigint, OUT is_called boolean, OUT logged_at pg_lsn)
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_read_sequence';

-- A refresh does not wait for the queue, so it asks a remote publisher itself.
CREATE FUNCTION replicate.live_sequences(publication int) RETURNS jsonb LANGUAGE sql
RETURN replicate.ask_publication(publication,
    'SELECT jsonb_agg(s) FROM (SELECT * FROM replicate.published_sequences($1::int),'
    ' replicate.read_sequence(relid)) s')::jsonb;

-- The rows of published_sequences(), wherever the publisher is.
CREATE FUNCTION replicate.offered_sequences(subscription int)
RETURNS TABLE (relid oid, feeds oid, address text, ascends boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    publication int := (SELECT publication_id FROM replicate.subscription_settings WHERE id = subscription);
BEGIN
    IF replicate.publisher_of(publication) = 0 THEN
        RETURN QUERY SELECT * FROM replicate.published_sequences(publication);
    END IF;
    RETURN QUERY
        SELECT s.* FROM replicate.remote_publications p,
               jsonb_to_recordset(CASE kind WHEN 'snapshot' THEN replicate.live_sequences(p.id) ELSE sequences END)
                   s(relid oid, feeds oid, address text, ascends boolean)
         WHERE p.id = publication;
END
$$;

-- The values of a remote publisher's sequences that have come after an LSN of this server.
CREATE FUNCTION replicate.remote_values(subscription int, after pg_lsn) RETURNS SETOF replicate.remote_sequences
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p record;
BEGIN
    SELECT r.id, publisher, kind INTO p
      FROM replicate.subscription_settings s JOIN replicate.remote_publications r ON r.id = publication_id
     WHERE s.id = subscription;
    IF p.kind = 'snapshot' THEN
        RETURN QUERY SELECT * FROM jsonb_populate_recordset(NULL::replicate.remote_sequences,
                                                            replicate.live_sequences(p.id))
                      WHERE value IS NOT NULL;
    ELSE
        RETURN QUERY SELECT * FROM replicate.remote_sequences WHERE publisher = p.publisher AND stored_at > after;
    END IF;
END
$$;
