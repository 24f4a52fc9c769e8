/*
 * Several writers: disjoint ranges of each sequence.
 *
 * A node's range is the sequence's own bounds there.  The node that has created a sequence has all
 * of it, and gives slices off the far end to those that have none or little left.  It commits before
 * it tells them, so a crash can only lose a slice.
 */

-- last is the value before the next, and remaining the number of those that follow.
CREATE FUNCTION replicate.sequence_state(
    sequence regclass, OUT step numeric, OUT last numeric, OUT far numeric, OUT remaining numeric)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    SELECT seqincrement, CASE WHEN seqincrement > 0 THEN seqmax ELSE seqmin END INTO step, far
      FROM pg_sequence WHERE seqrelid = sequence;
    EXECUTE format('SELECT last_value - CASE WHEN is_called THEN 0 ELSE $1 END FROM %s', sequence)
       INTO last USING step;
    remaining := div(far - last, step);
END
$$;

CREATE FUNCTION replicate.type_limit(type oid, step bigint) RETURNS numeric
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT round(CASE WHEN step > 0 THEN size - 1 ELSE -size END)
      FROM pg_type, power(2::numeric, 8 * typlen - 1) size
     WHERE oid = type AND type = ANY ('{int2, int4, int8}'::regtype[])
$$;

-- The furthest value that fits the sequence and each column that it feeds
CREATE FUNCTION replicate.usable_limit(sequence regclass) RETURNS numeric
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT bound FROM pg_sequence, LATERAL (
        SELECT seqtypid
        UNION ALL
        SELECT CASE typtype WHEN 'd' THEN typbasetype ELSE atttypid END
          FROM pg_depend JOIN pg_attrdef d ON d.oid = objid
          JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) JOIN pg_type t ON t.oid = atttypid
         WHERE (classid, refclassid, refobjid) = ('pg_attrdef'::regclass, 'pg_class'::regclass, sequence)) types(type),
           replicate.type_limit(type, seqincrement) bound
     WHERE seqrelid = sequence ORDER BY abs(bound) LIMIT 1
$$;

CREATE FUNCTION replicate.set_bounds(sequence regclass, options text, size numeric) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE replicate.sequence_ranges r SET ceiling = replicate.usable_limit(sequence) FROM pg_sequence
     WHERE relid = sequence AND seqrelid = sequence AND r.size > 0 AND low IS NULL
       AND replicate.type_limit(seqtypid, seqincrement) IN (seqmin, seqmax);
    SELECT replicate.alter_sequence_unseen(format('ALTER SEQUENCE %s %s', sequence, options));
    UPDATE replicate.sequence_ranges r SET size = coalesce(set_bounds.size, r.size), low = seqmin, high = seqmax
      FROM pg_sequence WHERE relid = sequence AND seqrelid = sequence;
$$;

CREATE FUNCTION replicate.move_range(sequence regclass, first numeric, last numeric, size numeric) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.set_bounds(sequence, format('MINVALUE %s MAXVALUE %s START %3$s RESTART %3$s',
                                                 least(first, last), greatest(first, last), first), size)
$$;

CREATE FUNCTION replicate.await_range(publication int, sequence oid) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO replicate.sequence_ranges VALUES (sequence, publication, 0);
    SELECT replicate.set_bounds(sequence, 'NO CYCLE', 0);
$$;

-- Until their ranges come, they give no values.  The steps that create one set it to the sender's value.
CREATE FUNCTION replicate.exhaust_sequences() RETURNS bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(setval(relid, far::bigint))
      FROM (SELECT relid FROM replicate.sequence_ranges JOIN pg_sequence ON seqrelid = relid
             WHERE size = 0 OFFSET 0) r, replicate.sequence_state(relid)
     WHERE remaining > 0
$$;

-- link is that of the node whose DDL this session runs, if it does.
CREATE FUNCTION replicate.follow_sequences(link replicate.linked_nodes) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM replicate.sequence_ranges WHERE NOT EXISTS (SELECT FROM pg_sequence WHERE seqrelid = relid);
    PERFORM replicate.fail('feature_not_supported',
                format('cannot restart sequence %s or change its bounds', relid::regclass),
                'They are this node''s range, which keeps its values apart from those of the other writers.')
       FROM replicate.sequence_ranges JOIN pg_sequence s ON seqrelid = relid
      WHERE size > 0 AND low IS NOT NULL AND age(s.xmin) <= 0
        AND ((seqmin, seqmax) <> (low, high) OR replicate.describe_ddl()::jsonb ->> 'text' ~* '\mrestart\M');

    IF link.node IS NOT NULL THEN
        PERFORM replicate.await_range(link.publication_id, seqrelid) FROM pg_sequence s
          WHERE age(s.xmin) <= 0 AND seqrelid NOT IN (SELECT relid FROM replicate.sequence_ranges);
    ELSE
        INSERT INTO replicate.sequence_ranges
        SELECT DISTINCT ON (s.relid) s.relid, publication_id, 1
          FROM replicate.writer_publications, replicate.published_sequences(publication_id) s
         WHERE role <> 'site' AND is_open AND s.relid NOT IN (SELECT relid FROM replicate.sequence_ranges)
            ON CONFLICT DO NOTHING;
    END IF;
END
$$;

-- A sequence that has got a wider type moves past all slices when a sixteenth is left.
CREATE FUNCTION replicate.widen_sequences() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    s record;
BEGIN
    FOR s IN
        SELECT relid, ceiling + sign(step) AS first, top, remaining * abs(step) < abs(ceiling::numeric) / 16 AS is_low
          FROM (SELECT *, replicate.usable_limit(relid) AS top FROM replicate.sequence_ranges
                 WHERE ceiling <> replicate.usable_limit(relid) OFFSET 0) r, replicate.sequence_state(relid)
    LOOP
        CONTINUE WHEN NOT s.is_low OR abs(s.top) < abs(s.first);
        PERFORM replicate.move_range(s.relid, s.first, s.top, NULL);
        UPDATE replicate.sequence_ranges SET ceiling = s.top WHERE relid = s.relid;
    END LOOP;
EXCEPTION WHEN lock_not_available THEN
    NULL;
END
$$;

CREATE FUNCTION replicate.shared_sequences(link replicate.linked_nodes) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT DISTINCT replicate.qualified_name(relid)
                   FROM replicate.published_sequences(link.publication_id) WHERE link.role <> 'site')
$$;

CREATE TYPE replicate.range_report AS (name text, low bigint, high bigint, remaining numeric, is_wanted boolean);

-- The last steps of a load set the sequences that it has made.
CREATE FUNCTION replicate.is_being_loaded() RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM replicate.subscriber_steps WHERE starts_with(statement, 'SELECT setval('));
END
$$;

-- A range is renewed when a fifth of it is left.
CREATE FUNCTION replicate.report_ranges(link replicate.linked_nodes, names text[]) RETURNS replicate.range_report[]
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(replicate.await_range(link.publication_id, seqrelid)::text)
      FROM unnest(names) name JOIN pg_sequence ON seqrelid = to_regclass(name)
     WHERE seqrelid NOT IN (SELECT relid FROM replicate.sequence_ranges);
    SELECT replicate.exhaust_sequences();
    SELECT ARRAY(
        SELECT CASE WHEN size > 0 THEN (name, low, high, remaining, remaining <= size / 5)::replicate.range_report
                    ELSE (name, NULL, NULL, 0, true)::replicate.range_report END
          FROM unnest(names) name JOIN replicate.sequence_ranges ON relid = to_regclass(name),
               replicate.sequence_state(relid)
         WHERE size > 0 OR NOT replicate.is_being_loaded())
$$;

-- A hub that has been restored may have given away more than it knows.
CREATE FUNCTION replicate.keep_clear_of(sequence regclass, theirs replicate.range_report) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.set_bounds(sequence, CASE WHEN step > 0 THEN 'MAXVALUE ' || theirs.low - 1
                                               ELSE 'MINVALUE ' || theirs.high + 1 END, NULL)
      FROM replicate.sequence_state(sequence)
     WHERE CASE WHEN step > 0 THEN theirs.low BETWEEN last + 2 AND far
                ELSE theirs.high BETWEEN far AND last - 2 END
$$;

-- It may also have given a slice twice.  The site that is the second to tell gets another.
CREATE FUNCTION replicate.shares_range(site int, sequence oid, theirs replicate.range_report) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reported CONSTANT numrange := numrange(theirs.low, theirs.high, '[]');
BEGIN
    IF theirs.low IS NULL OR EXISTS (
           SELECT FROM replicate.site_ranges WHERE (relid, node, span) = (sequence, site, reported)) THEN
        RETURN false;
    END IF;
    DELETE FROM replicate.site_ranges WHERE (relid, node) = (sequence, site);
    INSERT INTO replicate.site_ranges SELECT sequence, site, reported
     WHERE NOT EXISTS (SELECT FROM replicate.site_ranges WHERE relid = sequence AND span && reported);
    RETURN NOT FOUND;
END
$$;

/*
 * Returns the slice's first and last value, or NULL.  A hub may have many sites, while a peer gives
 * enough to be passed on.  Values stay exact in a float8 where they can, and short of the type's
 * limit, which would move if the type were changed.
 */
CREATE FUNCTION replicate.give_range(sequence regclass, theirs replicate.range_report, role text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    exact CONSTANT numeric := 2::numeric ^ 53;
    s record := replicate.sequence_state(sequence);
    top numeric := sign(s.step) * least(sign(s.step) * s.far, abs(replicate.usable_limit(sequence)),
                                        CASE WHEN abs(s.last) < exact / 2 THEN round(exact) END);
    available numeric := div(top - s.last, s.step) - 1;
    count numeric := CASE role WHEN 'peer' THEN div(available, 4)
                     ELSE least(div(available, 16), CASE WHEN available > 1e13 THEN 1e12 ELSE 1e7 END) END;
    kept numeric := s.last + s.step * (available - count);
BEGIN
    IF count < 2 OR count <= theirs.remaining THEN
        RETURN NULL;
    END IF;
    PERFORM replicate.set_bounds(sequence, CASE WHEN s.step > 0 THEN 'MAXVALUE ' ELSE 'MINVALUE ' END || kept, NULL);
    RETURN jsonb_build_object('name', theirs.name, 'first', kept + s.step, 'last', kept + s.step * count,
                              'size', count);
END
$$;

-- A sequence that a long transaction is using is left for the next time.
CREATE FUNCTION replicate.give_ranges(link replicate.linked_nodes, reports replicate.range_report[]) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    theirs replicate.range_report;
    sequence regclass;
    slice jsonb;
    slices jsonb;
BEGIN
    FOREACH theirs IN ARRAY reports LOOP
        sequence := (SELECT relid FROM replicate.sequence_ranges WHERE relid = to_regclass(theirs.name) AND size > 0);
        CONTINUE WHEN sequence IS NULL;
        BEGIN
            PERFORM replicate.keep_clear_of(sequence, theirs) WHERE link.role = 'hub';
            IF link.role = 'hub' AND replicate.shares_range(link.node, sequence, theirs) THEN
                theirs.is_wanted := true;
                theirs.remaining := 0;
            END IF;
            CONTINUE WHEN NOT theirs.is_wanted;
            slice := replicate.give_range(sequence, theirs, link.role);
        EXCEPTION WHEN lock_not_available THEN
            CONTINUE;
        END;
        IF slice IS NOT NULL THEN
            slices := coalesce(slices, '[]') || slice;
        ELSIF theirs.low IS NULL AND link.state <> 'open' THEN
            PERFORM replicate.fail('sequence_generator_limit_exceeded',
                format('sequence %s has no values to spare for another node', sequence),
                'Give it a wider type or a higher limit.');
        END IF;
    END LOOP;
    RETURN slices;
END
$$;

CREATE FUNCTION replicate.take_ranges(slices jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET synchronous_commit = local AS $$
BEGIN
    PERFORM replicate.move_range(relid, first, last, s.size)
       FROM jsonb_to_recordset(slices) s(name text, first numeric, last numeric, size numeric)
       JOIN replicate.sequence_ranges ON relid = to_regclass(name);
    RETURN NULL;
END
$$;

CREATE VIEW replicate.ranges AS
SELECT p.name AS publication, replicate.qualified_name(relid) AS sequence,
       CASE WHEN size > 0 THEN seqmin END AS low, CASE WHEN size > 0 THEN seqmax END AS high
  FROM replicate.sequence_ranges JOIN pg_catalog.pg_sequence ON seqrelid = relid
  JOIN replicate.publication_settings p ON p.id = publication_id;
COMMENT ON VIEW replicate.ranges IS 'This node''s share of each sequence that several nodes use.';
