-- Row filters, their parameters and join filters, as SQL for either side.

CREATE FUNCTION replicate.parse_filter(filter text, relid oid, search_path text, author oid) RETURNS text
    LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'replicate_parse_filter';
CREATE FUNCTION replicate.filter_to_sql(tree text, relid oid, alias text, parameters text) RETURNS text
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'replicate_filter_to_sql';
CREATE FUNCTION replicate.check_parameters(relid oid, version bigint, parameters text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_check_parameters';

CREATE FUNCTION replicate.parameter(name text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = 'replicate.parameter() has a value only in a row filter',
        HINT = 'Use it in the row_filter of replicate.add_article().';
END
$$;
COMMENT ON FUNCTION replicate.parameter IS 'In a row filter, stands for one of the subscription''s parameters.';

-- A JSON array becomes the text of an SQL array.
CREATE FUNCTION replicate.parameter_value(parameters jsonb, name text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT parameters ? name THEN
        PERFORM replicate.fail('undefined_parameter',
            format('a row filter needs parameter "%s", which the subscription does not have', name),
            format('Give the subscription parameters => %L.', parameters || jsonb_build_object(name, '...')));
    END IF;
    RETURN CASE jsonb_typeof(parameters -> name)
        WHEN 'array' THEN ARRAY(SELECT jsonb_array_elements_text(parameters -> name))::text
        ELSE parameters ->> name END;
END
$$;

CREATE FUNCTION replicate.check_all_parameters(publication int, parameters text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.check_parameters(relid, version, parameters)::text) FROM replicate.published
     WHERE publication_id = publication AND replicate.has_parameters((options).filter)
$$;

-- A remote publisher is asked only if it has to be.
CREATE FUNCTION replicate.require_parameters(subscription int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.ask_publication(publication_id, 'SELECT replicate.check_all_parameters($1::int, $2)',
                                     ARRAY[parameters::text])
      FROM replicate.subscription_settings s
     WHERE id = subscription AND (replicate.publisher_of(publication_id) = 0 OR EXISTS (
               SELECT FROM replicate.remote_articles WHERE publication_id = s.publication_id AND has_parameters))
$$;

CREATE FUNCTION replicate.has_parameters(filter text) RETURNS boolean LANGUAGE sql STABLE
    RETURN filter LIKE '%:funcid ' || 'replicate.parameter(text)'::regprocedure::oid || ' %';

-- The "=" of a column's type, which is beyond the pinned search path if an extension defines it.
CREATE FUNCTION replicate.equality_of(relid oid, number int2) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce((
        SELECT format('OPERATOR(%s.=)', oprnamespace::regnamespace)
          FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
          JOIN pg_type base ON base.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
          JOIN pg_operator ON (oprname, oprleft, oprright, oprnamespace)
                            = ('=', base.oid, base.oid, base.typnamespace)
         WHERE (attrelid, attnum) = (relid, number) AND base.typtype = 'b' AND base.oid >= 16384), '=')
$$;

CREATE VIEW replicate.join_links AS
SELECT publication_id, relid AS child, (options).join_parent AS parent,
       replicate.column_names(relid, (options).join_columns) AS child_columns,
       replicate.column_names((options).join_parent, (options).parent_columns) AS parent_columns,
       ARRAY(SELECT replicate.equality_of((options).join_parent, attnum)
               FROM unnest((options).parent_columns) attnum) AS operators
  FROM replicate.article_settings WHERE (options).join_parent IS NOT NULL;

CREATE FUNCTION replicate.joined_tables(publication int) RETURNS SETOF oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.descendants(array_agg(relid))
      FROM replicate.join_links, unnest(ARRAY[child, parent]) relid WHERE publication_id = publication
$$;

-- The tables that join filters connect to the given ones, in either direction.
CREATE FUNCTION replicate.join_family(publication int, tables oid[]) RETURNS SETOF oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE links AS (
        SELECT ARRAY(SELECT replicate.descendants(ARRAY[child, parent])) AS members
          FROM replicate.join_links WHERE publication_id = publication
    ), family(members) AS (
        SELECT members FROM links WHERE members && tables
        UNION
        SELECT l.members FROM family f JOIN links l ON l.members && f.members)
    SELECT DISTINCT unnest(members) FROM family
$$;

CREATE FUNCTION replicate.join_clause(link replicate.join_links, child_alias text, parent_alias text)
RETURNS text LANGUAGE sql IMMUTABLE
    RETURN (SELECT string_agg(format('%s.%I %s %s.%I', parent_alias, p, operator, child_alias, c), ' AND ')
              FROM unnest((link).child_columns, (link).parent_columns, (link).operators) u(c, p, operator));

-- Preparing a statement runs none of its tables' code.
CREATE FUNCTION replicate.is_comparable(link replicate.join_links) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('PREPARE replicate_join AS SELECT FROM ONLY %s c, ONLY %s p WHERE %s',
                   link.child::regclass, link.parent::regclass, replicate.join_clause(link, 'c', 'p'));
    DEALLOCATE replicate_join;
    RETURN true;
EXCEPTION WHEN undefined_function OR ambiguous_function THEN
    RETURN false;
END
$$;

-- The child's parent, that one's parent and so on.  A cycle ends with the child.
CREATE FUNCTION replicate.join_ancestors(link replicate.join_links) RETURNS SETOF oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE line(member) AS (
        SELECT link.parent
        UNION
        SELECT parent FROM line
          JOIN replicate.join_links ON (publication_id, child) = (link.publication_id, member))
    SELECT member FROM line
$$;

-- A child is read as its owner, and even planning that runs the code of the parent's indexes.
CREATE FUNCTION replicate.runs_foreign_code(link replicate.join_links) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH owners AS (
        SELECT DISTINCT root, relowner
          FROM unnest(ARRAY[link.child, link.parent]) root, replicate.descendants(ARRAY[root]) relid
          JOIN pg_class c ON c.oid = relid)
    SELECT EXISTS (SELECT FROM owners c, owners p
                    WHERE (c.root, p.root) = (link.child, link.parent)
                      AND NOT pg_has_role(p.relowner, c.relowner, 'USAGE'))
$$;

-- SQL for the published rows of a table, which is "t" followed by the depth unless that is 0.
CREATE FUNCTION replicate.row_condition(
    publication int, table_id oid, parameters jsonb, depth int DEFAULT 0, only_join boolean DEFAULT false)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s replicate.article_settings := replicate.settings_of(publication, table_id);
    alias text := concat('t', nullif(depth, 0));
    terms text[];
BEGIN
    IF (s.options).filter IS NOT NULL AND NOT only_join THEN
        -- A partition has a filter of its own, which spares us a lock on its parent.
        terms := ARRAY[coalesce(
            (SELECT replicate.filter_to_sql((options).filter, table_id, alias, parameters::text)
               FROM replicate.published
              WHERE (publication_id, relid) = (publication, table_id) AND (options).filter IS NOT NULL),
            replicate.filter_to_sql((s.options).filter, s.relid, alias, parameters::text))];
    END IF;
    terms := terms || ARRAY(
        SELECT format('EXISTS (SELECT FROM %s t%s WHERE %s AND %s)', parent::regclass, depth + 1,
                      replicate.join_clause(l, alias, 't' || depth + 1),
                      replicate.row_condition(publication, parent, parameters, depth + 1))
          FROM replicate.join_links l WHERE (publication_id, child) = (publication, s.relid));
    RETURN CASE WHEN terms = '{}' THEN 'true' ELSE '(' || array_to_string(terms, ') AND (') || ')' END;
END
$$;

-- SQL for a row at one end of a link to match a key from the other end, a JSON array of texts.
CREATE FUNCTION replicate.key_clause(link replicate.join_links, relid oid, alias text, key text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT string_agg(format('%s.%I %s (%s ->> %s)::%s', alias, CASE relid WHEN link.child THEN c ELSE p END,
                             operator, key, n - 1, format_type(atttypid, -1)), ' AND ')
      FROM unnest(link.child_columns, link.parent_columns, link.operators) WITH ORDINALITY u(c, p, operator, n)
      JOIN pg_attribute ON (attrelid, attname) IN ((link.child, c), (link.parent, p)) AND attrelid <> relid
$$;

-- For apply/join.c: each link's ends in the tables that have rows.  The child's have a probe.
CREATE FUNCTION replicate.join_ends(publication int, parameters jsonb)
RETURNS TABLE (child oid, has_foreign_key boolean, relid oid, attnums int2[], probe text, role oid)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT l.child,
           EXISTS (SELECT FROM pg_constraint
                    WHERE (conrelid, confrelid) = (l.child, l.parent) AND convalidated
                      AND replicate.column_names(conrelid, conkey) = l.child_columns
                      AND replicate.column_names(confrelid, confkey) = l.parent_columns),
           leaf, replicate.column_numbers(leaf, e.names), e.probe,
           (SELECT relowner FROM pg_class WHERE oid = l.parent)
      FROM replicate.join_links l,
           LATERAL (VALUES
               (l.child, l.child_columns, format(
                    'SELECT FROM %s t WHERE %s AND %s', l.parent::regclass,
                    replicate.key_clause(l, l.parent, 't', '$1::jsonb'),
                    replicate.row_condition(publication, l.parent, parameters))),
               (l.parent, l.parent_columns, NULL)) e(root, names, probe),
           replicate.descendants(ARRAY[e.root]) leaf
     WHERE l.publication_id = publication
$$;

-- SQL for the rows of a table that descend from the rows of top that have one of the keys.
CREATE FUNCTION replicate.descent_condition(
    publication int, table_id oid, top oid, keys jsonb, on_subscriber boolean, depth int DEFAULT 0)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    alias text := concat('t', nullif(depth, 0));
    link replicate.join_links;
    target text;
BEGIN
    SELECT * INTO link FROM replicate.join_links WHERE (publication_id, child) = (publication, table_id);
    IF keys IS NULL THEN
        RETURN 'true';
    ELSIF table_id = top THEN
        RETURN format('EXISTS (SELECT FROM jsonb_array_elements(%L) key WHERE %s)',
                      keys, replicate.key_clause(link, table_id, alias, 'key'));
    ELSIF on_subscriber THEN
        target := ((replicate.settings_of(publication, link.parent)).options).target;
    END IF;
    RETURN format('EXISTS (SELECT FROM %s t%s WHERE %s AND %s)', coalesce(target, link.parent::regclass::text),
                  depth + 1, replicate.join_clause(link, alias, 't' || depth + 1),
                  replicate.descent_condition(publication, link.parent, top, keys, on_subscriber, depth + 1));
END
$$;

-- For worker/lockstep.c: the rows that move with some keys of a link, or for NULL with any.
CREATE FUNCTION replicate.join_moves(publication int, top oid, keys jsonb, parameters jsonb)
RETURNS TABLE (relid oid, depth int, here text, there text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE line(member, depth) AS (
        SELECT top, 0
        UNION ALL
        SELECT child, depth + 1 FROM line
          JOIN replicate.join_links ON (publication_id, parent) = (publication, member))
    SELECT leaf, depth,
           replicate.descent_condition(publication, member, top, keys, false) || ' AND '
               || replicate.row_condition(publication, member, parameters, only_join => true),
           replicate.descent_condition(publication, member, top, keys, true)
      FROM line, replicate.descendants(ARRAY[member]) leaf
$$;

/*
 * Would a foreign key hold on a subscriber?  Not if that lacks rows of the referenced table, or keeps
 * rows of the referencing one, unless a join filter along the key sees to it.
 */
CREATE FUNCTION replicate.options_break_key(publication int, key pg_catalog.pg_constraint) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM replicate.article_settings WHERE publication_id = publication) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (
        SELECT FROM (VALUES (key.conrelid, false), (key.confrelid, true)) e(root, is_referenced),
                    replicate.descendants(ARRAY[root]) leaf, replicate.settings_of(publication, leaf) s
         WHERE replicate.is_reshaping(s.options)
            OR num_nonnulls((s.options).on_update, CASE WHEN is_referenced THEN (s.options).on_insert
                                                        ELSE (s.options).on_delete END) > 0
            OR is_referenced AND num_nonnulls((s.options).filter, (s.options).join_parent) > 0 AND NOT EXISTS (
                SELECT FROM replicate.join_links
                 WHERE (publication_id, child, parent) = (publication, key.conrelid, key.confrelid)
                   AND child_columns = replicate.column_names(key.conrelid, key.conkey)
                   AND parent_columns = replicate.column_names(key.confrelid, key.confkey)));
END
$$;
