-- Reading and checking the options that users give an article.

CREATE FUNCTION replicate.refuse_option(message text, hint text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('invalid_parameter_value', message, hint)
$$;

-- A name without a schema stays in the table's.
CREATE FUNCTION replicate.parse_target(relid regclass, target text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts name[] := replicate.name_parts(target);
BEGIN
    IF cardinality(parts) = 1 THEN
        parts := (SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = relid) || parts;
    END IF;
    IF cardinality(parts) > 2 OR NOT replicate.is_user_schema(parts[1]) THEN
        PERFORM replicate.refuse_option(format('invalid target "%s"', target),
                                        'Write it as table or schema.table, outside the system schemas.');
    END IF;
    RETURN format('%I.%I', parts[1], parts[2]);
END
$$;

CREATE FUNCTION replicate.parse_routine(option text, routine text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts name[] := replicate.name_parts(routine);
BEGIN
    IF cardinality(parts) > 2 THEN
        PERFORM replicate.refuse_option(format('invalid value for %s: %L', option, routine),
                                        'Pass ''ignore'', or the name of a routine on the subscriber.');
    END IF;
    RETURN (SELECT string_agg(quote_ident(part), '.') FROM unnest(parts) part);
END
$$;

CREATE FUNCTION replicate.join_by_foreign_key(child regclass, parent regclass, OUT columns int2[], OUT parent_columns int2[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    SELECT conkey, confkey INTO STRICT columns, parent_columns FROM pg_constraint
     WHERE (conrelid, confrelid) = (child, parent) AND contype = 'f';
EXCEPTION WHEN no_data_found OR too_many_rows THEN
    PERFORM replicate.refuse_option(format('table %s does not have exactly one foreign key to table %s', child, parent),
                                    'Write the join_filter as in ''child.parent_id = parent.id''.');
END
$$;

-- Takes a parent's name, or equalities between the child's columns and one other table's.
CREATE FUNCTION replicate.parse_join(
    child regclass, join_filter text, search_path name[], OUT parent oid, OUT columns int2[], OUT parent_columns int2[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    part CONSTANT text := '(?:"(?:[^"]|"")+"|[^\s."=()]+)';
    equality CONSTANT text := format('(%1$s(?:\.%1$s)*)\s*=\s*(%1$s(?:\.%1$s)*)', part);
    operand record;
    parents oid[];
BEGIN
    IF join_filter !~ equality THEN
        parent := replicate.find_relation(join_filter, search_path);
        SELECT k.* INTO columns, parent_columns FROM replicate.join_by_foreign_key(child, parent) k;
        RETURN;
    END IF;
    FOR operand IN
        SELECT m.n, parts[cardinality(parts)] AS name, CASE cardinality(parts) WHEN 1 THEN child ELSE replicate.find_relation(
                   (SELECT string_agg(quote_ident(p), '.') FROM unnest(trim_array(parts, 1)) p), search_path) END AS relid
          FROM regexp_matches(join_filter, equality, 'g') WITH ORDINALITY m(sides, n), unnest(sides) side,
               replicate.name_parts(side) parts
    LOOP
        IF operand.relid = child THEN
            columns[operand.n] := replicate.find_column(child, operand.name);
        ELSE
            parent_columns[operand.n] := replicate.find_column(operand.relid, operand.name);
            parents := parents || operand.relid::oid;
        END IF;
    END LOOP;
    parent := parents[1];
    IF (regexp_replace(join_filter, equality, '', 'g') ~* '^([\s()]|and)*$' AND parent = ALL (parents)
        AND num_nonnulls(VARIADIC columns) = operand.n AND num_nonnulls(VARIADIC parent_columns) = operand.n) IS NOT TRUE
    THEN
        PERFORM replicate.refuse_option(format('invalid join_filter: %s', join_filter),
            'Name the parent table, or write equalities as in ''child.parent_id = parent.id'', joined by AND.');
    END IF;
END
$$;

-- NULL leaves an option as it is, and an empty value removes it.
CREATE FUNCTION replicate.parse_options(
    INOUT o replicate.article_options, relid regclass, columns text[], row_filter text, target text, join_filter text,
    on_insert text, on_update text, on_delete text, search_path name[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF columns IS NOT NULL THEN
        o.columns := (SELECT array_agg(DISTINCT replicate.find_column(relid, c)) FROM unnest(columns) c);
    END IF;
    IF row_filter IS NOT NULL THEN
        o.filter := replicate.parse_filter(nullif(row_filter, ''), relid, replicate.path_text(search_path), replicate.caller());
    END IF;
    IF target IS NOT NULL THEN
        o.target := CASE WHEN target <> '' THEN replicate.parse_target(relid, target) END;
    END IF;
    IF join_filter IS NOT NULL THEN
        SELECT j.* INTO o.join_parent, o.join_columns, o.parent_columns
          FROM replicate.parse_join(relid, join_filter, search_path) j WHERE join_filter <> '';
    END IF;
    o.on_insert := CASE WHEN on_insert IS NULL THEN o.on_insert WHEN on_insert <> '' THEN replicate.parse_routine('on_insert', on_insert) END;
    o.on_update := CASE WHEN on_update IS NULL THEN o.on_update WHEN on_update <> '' THEN replicate.parse_routine('on_update', on_update) END;
    o.on_delete := CASE WHEN on_delete IS NULL THEN o.on_delete WHEN on_delete <> '' THEN replicate.parse_routine('on_delete', on_delete) END;
END
$$;

-- The columns that a list must have: those that identify a row, place it in a partition or join it.
CREATE FUNCTION replicate.require_listed_columns(s replicate.article_settings) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('invalid_column_reference',
               format('the column list of table %s lacks %s column "%s"', s.relid::regclass, what, name),
               'Add it to columns.')
      FROM (SELECT 'key', unnest(replicate.column_names(indrelid, (indkey::int2[])[:indnkeyatts - 1]))
              FROM replicate.descendants(ARRAY[s.relid]) leaf JOIN pg_class c ON c.oid = leaf JOIN pg_index ON indrelid = leaf
             WHERE CASE c.relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
            UNION ALL
            SELECT 'partition key', attname FROM replicate.descendants(ARRAY[s.relid]) leaf
              JOIN pg_depend ON (classid, objid, refobjid, deptype) = ('pg_class'::regclass, leaf, leaf, 'i')
              JOIN pg_attribute ON (attrelid, attnum) = (leaf, objsubid)
            UNION ALL
            SELECT 'join', unnest(CASE s.relid WHEN child THEN child_columns ELSE parent_columns END)
              FROM replicate.join_links WHERE publication_id = s.publication_id AND s.relid IN (child, parent)) n(what, name)
     WHERE name <> ALL (replicate.column_names(s.relid, (s.options).columns)) AND (s.options).columns IS NOT NULL
$$;

CREATE FUNCTION replicate.require_sound_joins(publication int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE line(child, parent) AS (
        SELECT child, parent FROM replicate.join_links WHERE publication_id = publication
        UNION
        SELECT line.child, l.parent FROM line JOIN replicate.join_links l ON (publication_id, l.child) = (publication, line.parent))
    SELECT replicate.refuse_option(format('table %s would follow itself', child::regclass),
                                   'A chain of join filters must end at a table without one.')
      FROM line WHERE child = parent;

    SELECT replicate.refuse_option(format(problem, child::regclass, parent::regclass), hint)
      FROM replicate.join_links l JOIN replicate.article_settings s ON (s.publication_id, s.relid) = (l.publication_id, child),
           LATERAL (VALUES
               (NOT EXISTS (SELECT FROM replicate.publication_tables WHERE publication_id = publication
                               AND relid::oid IN (SELECT replicate.descendants(ARRAY[parent]))),
                'table %s follows table %s, which is not in the publication', 'Add the parent first, and drop it last.'),
               (num_nonnulls((options).on_insert, (options).on_update, (options).on_delete) > 0,
                'table %s cannot have both a join filter and apply routines', 'Filter it by its own columns.'),
               (EXISTS (SELECT FROM replicate.article_settings a WHERE a.publication_id = publication AND a.relid <> parent
                           AND a.relid IN (SELECT replicate.descendants(ARRAY[parent]))),
                'table %s follows table %s, whose partitions have options of their own', 'Give the options to the parent.')
           ) v(applies, problem, hint)
     WHERE l.publication_id = publication AND applies;
$$;

-- Raises an error unless all of a publication's options fit together, and suit its subscriptions.
CREATE FUNCTION replicate.require_sound_articles(publication int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.require_listed_columns(s)::text) FROM replicate.article_settings s WHERE publication_id = publication;
    SELECT replicate.require_sound_joins(publication);
    SELECT replicate.fail('duplicate_object',
               format('tables %s would have the same target %s', string_agg(DISTINCT coalesce(copy_of, relid)::regclass::text, ' and '), target),
               'Give each its own.')
      FROM replicate.published WHERE publication_id = publication AND EXISTS (SELECT FROM replicate.article_settings)
     GROUP BY target HAVING count(DISTINCT coalesce(copy_of, relid)) > 1;
    SELECT replicate.refuse_option(
               format('the calls of procedure %s cannot be replicated in a publication whose tables have options', objid::regprocedure),
               'A call could not respect them.  Use a publication of its own.')
      FROM replicate.publication_objects
     WHERE publication_id = publication AND replicates_execution
       AND publication IN (SELECT publication_id FROM replicate.article_settings);
    SELECT count(replicate.require_suitable(id)::text) FROM replicate.subscription_settings WHERE publication_id = publication;
$$;
