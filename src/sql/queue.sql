-- A publisher's distribution queue: a ring of segment tables, of which one is written at a time.

CREATE TABLE replicate.queue_segments (
    number int PRIMARY KEY,
    publisher int GENERATED ALWAYS AS (number / 8) STORED,
    place int GENERATED ALWAYS AS (number % 8) STORED,
    state        text NOT NULL DEFAULT 'empty' CHECK (state IN ('empty', 'open', 'sealed')),
    -- A subscriber at this position needs nothing in the segment.  NULL while the segment is
    -- open, or holds pieces of a transaction that is still running.
    needed_until pg_lsn,
    -- Since when every subscriber has been past it, and so every backup of one
    released_at  timestamptz
);

-- The ring's size and the order of the columns are known to queue/store.c.
CREATE FUNCTION replicate.create_queue(publisher int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    FOR segment IN 8 * publisher .. 8 * publisher + 7 LOOP
        EXECUTE format('CREATE TABLE replicate.queue_%s (
            stream      bigint,
            ordinal     bigint,
            after_lsn   pg_lsn NOT NULL,
            last_xid    xid8 NOT NULL,
            last_commit timestamptz NOT NULL,
            format      smallint NOT NULL,
            raw_size    int NOT NULL,
            payload_checksum int NOT NULL,
            checksum    int NOT NULL,
            totals      bytea NOT NULL,
            payload     bytea NOT NULL,
            PRIMARY KEY (stream, ordinal)
        ) WITH (autovacuum_vacuum_insert_threshold = -1, toast_tuple_target = 8160,
                toast.autovacuum_vacuum_insert_threshold = -1,
                autovacuum_analyze_threshold = 2147483647)', segment);
        -- The payload is compressed already.
        EXECUTE format('ALTER TABLE replicate.queue_%s ALTER payload SET STORAGE EXTERNAL', segment);
        PERFORM replicate.close_relation(('replicate.queue_' || segment)::regclass);
        IF publisher <> 0 THEN
            EXECUTE format('ALTER EXTENSION replicate ADD TABLE replicate.queue_%s', segment);
        END IF;
    END LOOP;
    PERFORM replicate.hide_tables();
    INSERT INTO replicate.queue_segments (number) SELECT generate_series(8 * publisher, 8 * publisher + 7);
END
$$;
SELECT replicate.create_queue(0);
ANALYZE replicate.queue_segments;

CREATE FUNCTION replicate.segment_size(number int) RETURNS bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp
RETURN pg_total_relation_size(to_regclass('replicate.queue_' || number));

-- NULL if there is no limit.
CREATE FUNCTION replicate.max_queue_size() RETURNS bigint
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN nullif(pg_size_bytes(current_setting('replicate.max_queue_size')), 0);

CREATE FUNCTION replicate.history_size() RETURNS bigint
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN least(pg_size_bytes(current_setting('replicate.queue_history_size')), replicate.max_queue_size() / 2);

CREATE FUNCTION replicate.queue_head(publisher int DEFAULT 0) RETURNS pg_lsn
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_queue_head';

CREATE FUNCTION replicate.queue_continues(after pg_lsn, publisher int DEFAULT 0) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_queue_continues';

CREATE FUNCTION replicate.next_commit_time(after pg_lsn, publisher int) RETURNS timestamptz
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_next_commit_time';

-- Returns the place to write: the open one, or a fresh one if that is full.  is_full says that
-- the ring has no fresh one yet.
CREATE FUNCTION replicate.rotate_queue(source int, OUT segment int, OUT is_full boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    smallest_limit CONSTANT bigint := 1024 * 1024;
    size bigint;
    size_limit bigint := greatest(replicate.history_size() / 4, smallest_limit);
    fresh int;
BEGIN
    SELECT place, replicate.segment_size(number) INTO segment, size
      FROM replicate.queue_segments WHERE (publisher, state) = (source, 'open');
    is_full := segment IS NULL OR size >= size_limit;
    IF NOT is_full THEN
        RETURN;
    END IF;

    SELECT min(place) INTO fresh FROM replicate.queue_segments WHERE (publisher, state) = (source, 'empty');
    -- Segments grow with a backlog, so that the ring lasts.
    IF fresh IS NULL OR size < (SELECT sum(replicate.segment_size(number))
                                  FROM replicate.queue_segments
                                 WHERE (publisher, state) = (source, 'sealed')) - replicate.history_size() THEN
        RETURN;
    END IF;
    UPDATE replicate.queue_segments SET state = 'sealed' WHERE (publisher, place) = (source, segment);
    UPDATE replicate.queue_segments SET state = 'open' WHERE (publisher, place) = (source, fresh);
    segment := fresh;
    is_full := false;
END
$$;

CREATE FUNCTION replicate.truncate_segment(segment int) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'replicate_truncate_segment';

CREATE FUNCTION replicate.empty_segment(segment int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.truncate_segment(segment);
    UPDATE replicate.queue_segments SET state = 'empty', needed_until = NULL, released_at = NULL
     WHERE number = segment;
END
$$;

-- Rows past the last sound one are damaged, and must make room for what is captured again.
CREATE FUNCTION replicate.discard_past_head(source int, head bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    segment int;
BEGIN
    FOR segment IN SELECT number FROM replicate.queue_segments WHERE publisher = source LOOP
        EXECUTE format('DELETE FROM replicate.queue_%s WHERE stream = 0 AND ordinal > $1', segment) USING head;
    END LOOP;
    RAISE WARNING 'damaged rows have been removed from the end of the distribution queue'
        USING HINT = 'Check the storage of this server.';
END
$$;

-- Forgets all that was captured.
CREATE FUNCTION replicate.reset_queue(source int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.empty_segment(number) FROM replicate.queue_segments
      WHERE publisher = source AND state <> 'empty';
    UPDATE replicate.capture_state SET watermark = NULL, last_gap = NULL, last_error = NULL, hint = NULL
     WHERE publisher = source AND num_nonnulls(watermark, last_error) > 0;
END
$$;

CREATE FUNCTION replicate.drop_queue(source int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    segment int;
BEGIN
    FOR segment IN DELETE FROM replicate.queue_segments WHERE publisher = source RETURNING number LOOP
        EXECUTE format('ALTER EXTENSION replicate DROP TABLE replicate.queue_%1$s;'
                       ' DROP TABLE replicate.queue_%1$s', segment);
    END LOOP;
END
$$;

CREATE FUNCTION replicate.last_stream(source int) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    last bigint;
BEGIN
    EXECUTE (SELECT format('SELECT greatest(%s)',
                           string_agg(format('(SELECT max(stream) FROM replicate.queue_%s)', number), ', '))
               FROM replicate.queue_segments WHERE publisher = source) INTO last;
    RETURN last;
END
$$;
