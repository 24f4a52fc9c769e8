/*
 * Scripting the subscriber's schema: the entry point.
 */

-- A newer subscriber may have keywords that this server would not quote.  The caller has a SET clause.
CREATE FUNCTION replicate.script_quote_for(server_version int) RETURNS void LANGUAGE sql AS $$
    SELECT pg_catalog.set_config('quote_all_identifiers', 'on', true)
     WHERE server_version / 10000 > pg_catalog.current_setting('server_version_num')::int / 10000
$$;

-- The steps for the objects, and further ones that need those.
CREATE FUNCTION replicate.script_in_order(
    objects replicate.script_object[], further replicate.script_step[], server_version int)
RETURNS TABLE (ordinal int, phase text, object text, guard text, statement text, role text, schemas text[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
        SELECT row_number() OVER (ORDER BY array_position('{define,index,finish}', s.phase), s.section,
                                           s.ordinality)::int,
               s.phase, s.object, s.guard, s.statement, s.role, s.schemas
          FROM (SELECT 1 AS section, *
                  FROM replicate.script_role_steps(objects, server_version) WITH ORDINALITY
                UNION ALL
                SELECT 2, * FROM replicate.script_table_steps(objects) WITH ORDINALITY
                UNION ALL
                SELECT 3, * FROM replicate.script_creation_steps(objects, server_version) WITH ORDINALITY
                 WHERE cardinality(objects) > 0
                UNION ALL
                SELECT 4, * FROM replicate.script_owned_by_steps(objects) WITH ORDINALITY
                UNION ALL
                SELECT 5, * FROM replicate.script_closing_steps(objects, server_version) WITH ORDINALITY
                UNION ALL
                SELECT 6, * FROM replicate.script_refresh_steps(objects, server_version) WITH ORDINALITY
                UNION ALL
                SELECT 7, * FROM replicate.script_undo_steps(objects) WITH ORDINALITY
                UNION ALL
                SELECT 8, * FROM unnest(further) WITH ORDINALITY) s
         ORDER BY 1;
END
$$;

/*
 * The steps that give a subscriber the schema of the published tables.
 *
 * "tables" are the published plain tables and leaf partitions, which the caller
 * has locked, and "whole_schemas" the wholly published schemas.  "server_version" is
 * the subscriber's server_version_num.  A publication adds what its options ask for.
 *
 * Phase 'define' runs before the rows are loaded, 'index' after them, and
 * 'finish' once the subscriber is consistent.  A step is needed if its guard
 * holds on the subscriber before any step has run.  Guards and statements
 * expect the search path and the value formats pinned here, and
 * check_function_bodies off.
 *
 * The planner settings keep look-ups on the catalogs' indexes, and large arrays
 * out of the plans.
 */
CREATE FUNCTION replicate.script_schema(tables oid[], whole_schemas oid[], server_version int,
                                        publication int DEFAULT NULL)
RETURNS TABLE (ordinal int, phase text, object text, guard text, statement text, role text, schemas text[])
LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp
SET standard_conforming_strings = on
SET quote_all_identifiers = off
SET DateStyle = ISO
SET IntervalStyle = postgres
SET TimeZone = UTC
SET extra_float_digits = 3
SET bytea_output = hex
SET lc_monetary = 'C'
SET jit = off
SET enable_seqscan = off
SET plan_cache_mode = force_generic_plan
AS $$
BEGIN
    PERFORM replicate.script_quote_for(server_version);
    RETURN QUERY SELECT * FROM replicate.script_in_order(
        replicate.script_select(tables, whole_schemas, server_version, publication),
        ARRAY(SELECT s FROM replicate.article_layouts l,
                            replicate.copy_steps(l.relid, NULL, l.layout, server_version) s
               WHERE l.publication_id = publication),
        server_version);
END
$$;
