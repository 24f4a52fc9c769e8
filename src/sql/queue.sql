-- The distribution queue: a ring of segment tables, of which one is written at a time.

CREATE TABLE replicate.queue_segments (
    number       int PRIMARY KEY,
    state        text NOT NULL DEFAULT 'empty' CHECK (state IN ('empty', 'open', 'sealed')),
    -- A subscriber at this position needs nothing in the segment.  NULL while the segment is
    -- open, or holds pieces of a transaction that is still running.
    needed_until pg_lsn
);

-- The ring's size and the order of the columns are known to queue/store.c.
DO $$
BEGIN
    FOR segment IN 0..7 LOOP
        EXECUTE format('CREATE TABLE replicate.queue_%s (
            stream      bigint,
            ordinal     bigint,
            after_lsn   pg_lsn NOT NULL,
            last_xid    xid8 NOT NULL,
            last_commit timestamptz NOT NULL,
            format      smallint NOT NULL,
            raw_size    int NOT NULL,
            totals      bytea NOT NULL,
            payload     bytea NOT NULL,
            PRIMARY KEY (stream, ordinal)
        ) WITH (autovacuum_vacuum_insert_threshold = -1, toast_tuple_target = 8160,
                toast.autovacuum_vacuum_insert_threshold = -1,
                autovacuum_analyze_threshold = 2147483647)', segment);
        -- The payload is compressed already.
        EXECUTE format('ALTER TABLE replicate.queue_%s ALTER payload SET STORAGE EXTERNAL', segment);
        INSERT INTO replicate.queue_segments (number) VALUES (segment);
    END LOOP;
END
$$;
ANALYZE replicate.queue_segments;

CREATE FUNCTION replicate.segment_size(number int) RETURNS bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp
RETURN pg_total_relation_size(format('replicate.queue_%s', number)::regclass);

CREATE FUNCTION replicate.history_size() RETURNS bigint
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN pg_size_bytes(current_setting('replicate.queue_history_size'));

-- Returns the segment to write: the open one, or a fresh one if that is full.  is_full says that
-- the ring has no fresh one yet.
CREATE FUNCTION replicate.rotate_queue(OUT segment int, OUT is_full boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    smallest_limit CONSTANT bigint := 1024 * 1024;
    size bigint;
    size_limit bigint := greatest(replicate.history_size() / 4, smallest_limit);
    fresh int;
BEGIN
    SELECT number, replicate.segment_size(number) INTO segment, size
      FROM replicate.queue_segments WHERE state = 'open';
    is_full := segment IS NULL OR size >= size_limit;
    IF NOT is_full THEN
        RETURN;
    END IF;

    SELECT min(number) INTO fresh FROM replicate.queue_segments WHERE state = 'empty';
    -- Segments grow with a backlog, so that the ring lasts.
    IF fresh IS NULL OR size < (SELECT sum(replicate.segment_size(number))
                                  FROM replicate.queue_segments
                                 WHERE state = 'sealed') - replicate.history_size() THEN
        RETURN;
    END IF;
    UPDATE replicate.queue_segments SET state = 'sealed' WHERE number = segment;
    UPDATE replicate.queue_segments SET state = 'open' WHERE number = fresh;
    segment := fresh;
    is_full := false;
END
$$;

CREATE FUNCTION replicate.empty_segment(segment int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('TRUNCATE replicate.queue_%s', segment);
    UPDATE replicate.queue_segments SET state = 'empty', needed_until = NULL WHERE number = segment;
END
$$;

-- Frees the oldest segment, if every subscriber is past it and the history is over its budget.
-- Returns 'freed', 'held' (try again later) or 'within budget'.  Readers queue up behind the lock,
-- hence the short timeout.
CREATE FUNCTION replicate.trim_queue() RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '50ms' AS $$
DECLARE
    oldest int;
BEGIN
    IF (SELECT coalesce(sum(replicate.segment_size(number)), 0) <= replicate.history_size()
               AND count(*) < (SELECT count(*) - 1 FROM replicate.queue_segments)
          FROM replicate.queue_segments WHERE state = 'sealed') THEN
        RETURN 'within budget';
    END IF;
    SELECT number INTO oldest FROM replicate.queue_segments
     WHERE needed_until IS NOT NULL
       AND needed_until <= ALL (SELECT least(coalesce(durable_lsn, '0/0'), loader_lsn)
                                  FROM replicate.subscription_state)
     ORDER BY needed_until LIMIT 1;
    IF oldest IS NULL THEN
        RETURN 'held';
    END IF;
    PERFORM replicate.empty_segment(oldest);
    RETURN 'freed';
EXCEPTION WHEN lock_not_available THEN
    RETURN 'held';
END
$$;

-- Forgets all that was captured, once nothing is published.
CREATE FUNCTION replicate.reset_queue() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM replicate.empty_segment(number) FROM replicate.queue_segments WHERE state <> 'empty';
    UPDATE replicate.capture_state SET watermark = NULL, last_gap = NULL, last_error = NULL, hint = NULL
     WHERE num_nonnulls(watermark, last_error) > 0;
END
$$;
