-- Looking into the queue.  The two listings must stay inlinable, or LIMIT would not end them early.

CREATE FUNCTION replicate.read_pending(
    subscription text, OUT lsn pg_lsn, OUT xid xid8, OUT committed_at timestamptz, OUT commands bigint,
    OUT bytes bigint, OUT tables text, OUT delivering boolean, OUT commands_done bigint)
RETURNS SETOF record
LANGUAGE c STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'MODULE_PATHNAME', 'replicate_read_pending';

CREATE FUNCTION replicate.pending_transactions(subscription text)
RETURNS TABLE (lsn pg_lsn, xid xid8, committed_at timestamptz, commands bigint, bytes bigint, tables jsonb,
               delivering boolean, commands_done bigint)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT (t).lsn, (t).xid, (t).committed_at, (t).commands, (t).bytes, (t).tables::jsonb, (t).delivering,
           (t).commands_done
      FROM (SELECT replicate.read_pending(subscription) WHERE NOT replicate.is_pulled(subscription)) s(t)
    UNION ALL
    SELECT * FROM jsonb_to_recordset(replicate.read_pulled_pending(subscription))
                  t(lsn pg_lsn, xid xid8, committed_at timestamptz, commands bigint, bytes bigint, tables jsonb,
                    delivering boolean, commands_done bigint)
     WHERE replicate.is_pulled(subscription);
END;
COMMENT ON FUNCTION replicate.pending_transactions IS
    'Lists the transactions that a subscriber is still to get, the oldest first.';

-- DDL and calls are listed like tables: see format/shape.h.
CREATE FUNCTION replicate.record_relid(name text) RETURNS oid LANGUAGE sql IMMUTABLE
    RETURN CASE name WHEN 'DDL' THEN 1 WHEN 'CALL' THEN 2 END;

-- Those of a transaction's tables that the names stand for; NULL stands for all.
CREATE FUNCTION replicate.find_touched(touched oid[], names text[], search_path name[]) RETURNS oid[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    named regclass;
    family oid[];
    chosen oid[] := CASE WHEN names IS NULL THEN touched ELSE '{}' END;
BEGIN
    FOR named IN
        SELECT coalesce(CASE WHEN r = ANY (touched) THEN r END, replicate.find_relation(n, search_path))
          FROM unnest(names) n, replicate.record_relid(n) r
    LOOP
        family := ARRAY(SELECT replicate.descendants(ARRAY[named::oid]) INTERSECT SELECT unnest(touched));
        IF family = '{}' THEN
            PERFORM replicate.fail('undefined_object',
                format('the transaction does not touch table %s, or that part is skipped', named),
                'Its tables are listed by replicate.pending_transactions().');
        END IF;
        chosen := chosen || family;
    END LOOP;
    PERFORM replicate.require_rights(chosen, 'SELECT');
    RETURN chosen;
END
$$;

-- A remote publisher is asked only for names.
CREATE FUNCTION replicate.choose_touched(publisher int, touched oid[], names text[], search_path name[])
RETURNS oid[] LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.require_publisher_rights(publisher);
    SELECT CASE WHEN publisher <> 0 AND names IS NULL THEN touched ELSE replicate.ask_publisher(
               publisher, 'SELECT replicate.find_touched($1::oid[], $2::text[], $3::name[])',
               ARRAY[touched::text, names::text, search_path::text])::oid[] END
$$;

CREATE FUNCTION replicate.read_commands(
    lsn pg_lsn, tables text, search_path text, publisher text, OUT ordinal bigint, OUT table_name text,
    OUT operation text, OUT key text, OUT new_row text, OUT statement text)
RETURNS SETOF record
LANGUAGE c STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'MODULE_PATHNAME', 'replicate_read_commands';

CREATE FUNCTION replicate.browse_commands(lsn pg_lsn, tables text[] DEFAULT NULL, publisher text DEFAULT NULL)
RETURNS TABLE (ordinal bigint, table_name text, operation text, key jsonb, new_row jsonb, statement text)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT (c).ordinal, (c).table_name, (c).operation, (c).key::jsonb, (c).new_row::jsonb, (c).statement
      FROM (SELECT replicate.read_commands(lsn, tables::text, current_schemas(true)::text, publisher)) s(c);
END;
COMMENT ON FUNCTION replicate.browse_commands IS
    'Lists the commands of a pending or retained transaction, as rows and as SQL.';

CREATE FUNCTION replicate.follow_token(subscriptions oid[], deadline timestamptz, publisher int)
RETURNS TABLE (subscription int, committed_at timestamptz, queued_at timestamptz, delivered_at timestamptz)
LANGUAGE c STRICT ROWS 2 AS 'MODULE_PATHNAME', 'replicate_follow_token';

CREATE FUNCTION replicate.trace(publication text, timeout interval DEFAULT '10 s', publisher text DEFAULT NULL)
RETURNS TABLE (subscription text, capture_latency interval, delivery_latency interval)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p replicate.offered_publications := replicate.find_offer(publication, publisher);
BEGIN
    IF p.kind = 'snapshot' THEN
        PERFORM replicate.fail('wrong_object_type', format('snapshot publication "%s" has no stream to trace', p.name),
                               'See replicate.history for how long its refreshes take.');
    END IF;
    RETURN QUERY
        WITH subscriptions AS (
            SELECT d.* FROM replicate.delivery_state d WHERE publication_id = p.id
        ), times AS (
            SELECT * FROM replicate.follow_token(
                ARRAY(SELECT id::oid FROM subscriptions WHERE state NOT IN ('paused', 'stopped')
                         AND (waiting_for ~ '^its (schedule|subscriber)') IS NOT TRUE),
                replicate.deadline(timeout), p.publisher))
        SELECT s.name, capture.queued_at - capture.committed_at, delivery.delivered_at - delivery.queued_at
          FROM times capture LEFT JOIN subscriptions s ON true
          LEFT JOIN times delivery ON delivery.subscription = s.id
         WHERE capture.subscription IS NULL ORDER BY s.name;
END
$$;
COMMENT ON FUNCTION replicate.trace IS
    'Sends a token to a publication''s subscribers, and times its way into the queue and out of it.';
