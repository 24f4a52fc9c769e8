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
        parts := (parse_ident(replicate.qualified_name(relid)))[1]::name || parts;
    END IF;
    IF cardinality(parts) > 2 OR NOT replicate.is_user_schema(parts[1]) THEN
        PERFORM replicate.refuse_option(format('invalid target "%s"', target),
                                        'Write it as table or schema.table, outside the system schemas.');
    END IF;
    RETURN format('%I.%I', parts[1], parts[2]);
END
$$;

CREATE FUNCTION replicate.parse_routine(option text, routine text, old text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts name[] := replicate.name_parts(routine);
BEGIN
    IF cardinality(parts) > 2 OR routine ~ '\)\s*$' THEN
        PERFORM replicate.refuse_option(format('invalid value for %s: %L', option, routine),
            'Pass ''ignore'', or the name of a routine on the subscriber, without its arguments.');
    END IF;
    RETURN CASE WHEN routine IS NULL THEN old
                WHEN routine <> '' THEN (SELECT string_agg(quote_ident(p), '.') FROM unnest(parts) p) END;
END
$$;

CREATE FUNCTION replicate.join_by_foreign_key(
    child regclass, parent regclass, OUT columns int2[], OUT parent_columns int2[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    SELECT conkey, confkey INTO STRICT columns, parent_columns FROM pg_constraint
     WHERE (conrelid, confrelid) = (child, parent) AND contype = 'f';
EXCEPTION WHEN no_data_found OR too_many_rows THEN
    PERFORM replicate.refuse_option(
        format('table %s does not have exactly one foreign key to table %s', child, parent),
        'Write the join_filter as in ''child.parent_id = parent.id''.');
END
$$;

-- In a join filter, a column without a table is the child's.
CREATE FUNCTION replicate.parse_operand(
    child regclass, operand text, search_path name[], OUT relid oid, OUT attnum int2)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT owner, replicate.find_column(owner, parts[cardinality(parts)])
      FROM replicate.name_parts(operand) parts,
           LATERAL (SELECT string_agg(quote_ident(p), '.') FROM unnest(trim_array(parts, 1)) p) q(qualifier),
           LATERAL (SELECT CASE WHEN qualifier IS NULL THEN child
                                ELSE replicate.find_relation(qualifier, search_path) END) r(owner)
$$;

-- Takes a parent's name, or equalities between the child's columns and one other table's.
CREATE FUNCTION replicate.parse_join(
    child regclass, join_filter text, search_path name[],
    OUT parent oid, OUT columns int2[], OUT parent_columns int2[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name CONSTANT text := format('%1$s(?:\.%1$s)*', '(?:"(?:[^"]|"")+"|[^\s."=<>!()]+)');
    equality CONSTANT text := format('(%1$s)\s*=\s*(%1$s)', name);
    is_sound boolean;
BEGIN
    IF join_filter ~ format('^\s*%s\s*$', name) THEN
        parent := replicate.find_relation(join_filter, search_path);
        SELECT k.* INTO columns, parent_columns FROM replicate.join_by_foreign_key(child, parent) k;
        RETURN;
    END IF;
    SELECT min(other), array_agg(own ORDER BY n), array_agg(theirs ORDER BY n),
           bool_and(num_nulls(own, theirs) = 0) AND min(other) = max(other)
      INTO parent, columns, parent_columns, is_sound
      FROM regexp_matches(join_filter, equality, 'g') WITH ORDINALITY m(sides, n), LATERAL (
          SELECT min(attnum) FILTER (WHERE relid = child), min(attnum) FILTER (WHERE relid <> child),
                 min(relid) FILTER (WHERE relid <> child)
            FROM unnest(sides) side, replicate.parse_operand(child, side, search_path)) e(own, theirs, other)
     WHERE regexp_replace(join_filter, equality, '', 'g') ~* '^([\s()]|and)*$';
    IF is_sound IS NOT TRUE THEN
        PERFORM replicate.refuse_option(format('invalid join_filter: %s', join_filter),
            'Name the parent table, or write equalities as in ''child.parent_id = parent.id'', joined by AND.');
    END IF;
END
$$;

-- NULL leaves an option as it is, and an empty value removes it.
CREATE FUNCTION replicate.parse_options(
    INOUT o replicate.article_options, relid regclass, columns text[], row_filter text, target text,
    join_filter text, on_insert text, on_update text, on_delete text, search_path name[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF columns IS NOT NULL THEN
        o.columns := (SELECT array_agg(DISTINCT replicate.find_column(relid, c)) FROM unnest(columns) c);
    END IF;
    IF row_filter IS NOT NULL THEN
        o.filter := replicate.parse_filter(nullif(row_filter, ''), relid, replicate.path_text(search_path),
                                           replicate.caller());
    END IF;
    IF target IS NOT NULL THEN
        o.target := CASE WHEN target <> '' THEN replicate.parse_target(relid, target) END;
    END IF;
    IF join_filter IS NOT NULL THEN
        SELECT j.* INTO o.join_parent, o.join_columns, o.parent_columns
          FROM replicate.parse_join(relid, join_filter, search_path) j WHERE join_filter <> '';
    END IF;
    o.on_insert := replicate.parse_routine('on_insert', on_insert, o.on_insert);
    o.on_update := replicate.parse_routine('on_update', on_update, o.on_update);
    o.on_delete := replicate.parse_routine('on_delete', on_delete, o.on_delete);
END
$$;

-- The columns that a list must have: those that identify a row, place it in a partition or join it.
CREATE FUNCTION replicate.require_listed_columns(s replicate.article_settings) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH needed(what, name) AS (
        SELECT 'key', unnest(replicate.column_names(indrelid, (indkey::int2[])[:indnkeyatts - 1]))
          FROM replicate.descendants(ARRAY[s.relid]) leaf
          JOIN pg_class c ON c.oid = leaf JOIN pg_index ON indrelid = leaf
         WHERE CASE c.relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
        UNION ALL
        SELECT 'partition key', attname FROM replicate.descendants(ARRAY[s.relid]) leaf
          JOIN pg_depend ON (classid, objid, refobjid, deptype) = ('pg_class'::regclass, leaf, leaf, 'i')
          JOIN pg_attribute ON (attrelid, attnum) = (leaf, objsubid)
        UNION ALL
        SELECT 'join', unnest(CASE s.relid WHEN child THEN child_columns ELSE parent_columns END)
          FROM replicate.join_links WHERE publication_id = s.publication_id AND s.relid IN (child, parent))
    SELECT replicate.fail('invalid_column_reference',
               format('the column list of table %s lacks %s column "%s"', s.relid::regclass, what, name),
               'Add it to columns.')
      FROM needed
     WHERE (s.options).columns IS NOT NULL
       AND name <> ALL (replicate.column_names(s.relid, (s.options).columns))
$$;

CREATE FUNCTION replicate.require_sound_joins(publication int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.refuse_option(format(problem, child::regclass, parent::regclass), hint)
      FROM replicate.join_links l JOIN pg_class c ON c.oid = child
      JOIN replicate.article_settings s ON (s.publication_id, s.relid) = (l.publication_id, child),
           LATERAL (SELECT ARRAY(SELECT replicate.descendants(ARRAY[parent]))) d(parts),
           LATERAL (VALUES
               (child IN (SELECT replicate.join_ancestors(l)),
                'table %s would follow itself', 'A chain of join filters must end at a table without one.'),
               (NOT EXISTS (SELECT FROM replicate.publication_tables
                             WHERE publication_id = publication AND relid::oid = ANY (parts)),
                'table %s follows table %s, which is not in the publication',
                'Add the parent first, and drop it last.'),
               (num_nonnulls((options).on_insert, (options).on_update, (options).on_delete) > 0,
                'table %s cannot have both a join filter and apply routines', 'Filter it by its own columns.'),
               (EXISTS (SELECT FROM replicate.article_settings a
                         WHERE a.publication_id = publication AND a.relid <> parent AND a.relid = ANY (parts)),
                'table %s follows table %s, whose partitions have options of their own',
                'Give the options to the parent.'),
               (NOT replicate.is_comparable(l),
                'the join columns of tables %s and %s cannot be compared', 'Join columns of like types.'),
               (EXISTS (SELECT FROM replicate.join_ancestors(l) ancestor
                         WHERE NOT has_table_privilege(c.relowner, ancestor, 'SELECT')),
                'the owner of table %s cannot read the tables that it follows',
                'Grant that role SELECT on them.'),
               (replicate.runs_foreign_code(l),
                'table %s follows a table of another owner, whose code would gain the rights of its own',
                'Give the tables one owner.')) v(applies, problem, hint)
     WHERE l.publication_id = publication AND applies
$$;

-- The tables whose partitions are merged and chosen by text, with the strategy of that choice.
CREATE FUNCTION replicate.merged_by_text(publication int) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_agg(DISTINCT jsonb_build_object('name', copy_of::regclass, 'strategy', strategy))
      FROM replicate.published, replicate.partition_keys(relid)
     WHERE publication_id = publication AND (options).scope IS NOT NULL
       AND (strategy = 'h' AND collation_id <> 0 OR strategy = 'r' AND collation_id = '"default"'::regcollation)
$$;

-- The subscriber finds a partition's rows in a merged copy by the partition's bounds.
CREATE FUNCTION replicate.require_same_bounds(subscription int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    query CONSTANT text := 'SELECT encoding AS h, concat_ws('' '', encoding, datcollate,'
        ' to_jsonb(d) ->> ''daticulocale'', to_jsonb(d) ->> ''datlocale'') AS r'
        ' FROM pg_database d WHERE datname = current_database()';
    s replicate.subscription_settings;
    merged record;
    here jsonb;
    there jsonb;
BEGIN
    SELECT * INTO s FROM replicate.subscription_settings WHERE id = subscription;
    FOR merged IN SELECT * FROM jsonb_to_recordset(replicate.ask_publication(
                      s.publication_id, 'SELECT replicate.merged_by_text($1::int)')::jsonb) m(name text, strategy text)
    LOOP
        here := coalesce(here, replicate.ask_publisher(replicate.publisher_of(s.publication_id),
                                                       format('SELECT to_jsonb(q) FROM (%s) q', query))::jsonb);
        there := coalesce(there, replicate.ask_subscriber(s.dsn, s.needs_password, query)::jsonb);
        PERFORM replicate.fail('feature_not_supported',
            format('cannot merge the partitions of table %s for subscription "%s"', merged.name, s.name),
            'Publish the table without target and columns, or give each partition its own.',
            'They are chosen by text, and the subscriber has another encoding or collation.')
          WHERE here ->> merged.strategy <> there ->> merged.strategy;
    END LOOP;
END
$$;

-- Raises an error unless all of a publication's options fit together, and suit its subscriptions.
CREATE FUNCTION replicate.require_sound_articles(publication int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.require_writable_options(publication);
    IF NOT EXISTS (SELECT FROM replicate.article_settings WHERE publication_id = publication) THEN
        RETURN;
    END IF;
    PERFORM replicate.require_listed_columns(s) FROM replicate.article_settings s
      WHERE publication_id = publication AND (options).columns IS NOT NULL;
    PERFORM replicate.require_sound_joins(publication), replicate.require_own_targets(publication);
    PERFORM replicate.refuse_option(
                format('the calls of procedure %s cannot be replicated where tables have options',
                       objid::regprocedure),
                'A call could not respect them.  Use a publication of its own.')
       FROM replicate.publication_objects WHERE publication_id = publication AND replicates_execution;
    PERFORM replicate.require_suitable(id), replicate.require_same_bounds(id)
       FROM replicate.subscription_settings WHERE publication_id = publication;
END
$$;
