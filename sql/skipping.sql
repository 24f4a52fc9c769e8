-- Browsing, skipping and tracing: bad arguments and privileges.
\set SHOW_CONTEXT never
SET client_min_messages = warning;

CREATE DATABASE regression_subscriber;
SELECT format('host=%s port=%s dbname=regression_subscriber',
              current_setting('unix_socket_directories'), current_setting('port')) AS dsn \gset

CREATE TABLE item (id int PRIMARY KEY);
CREATE TABLE secret (id int PRIMARY KEY);
CREATE TABLE untouched (id int PRIMARY KEY);
CREATE TABLE elsewhere (id int PRIMARY KEY);
SELECT replicate.create_publication('p', tables => '{item, secret, untouched}');
SELECT replicate.create_publication('other', tables => '{elsewhere}');

SELECT replicate.create_subscription('s', 'p', :'dsn', apply_delay => '-1 s');
SELECT replicate.create_subscription('s', 'p', :'dsn');
SELECT replicate.wait_for_sync('s');
SELECT replicate.alter_subscription('s', apply_delay => '-1 s');

INSERT INTO item VALUES (1);
SELECT replicate.wait_for_sync('s');
SELECT applied_lsn AS delivered FROM replicate.status \gset
SELECT replicate.pause_subscription('s');
WITH both_tables AS (INSERT INTO item VALUES (2)) INSERT INTO secret VALUES (2);
-- Once the token is in the queue, so is all before it.
SELECT capture_latency IS NOT NULL AS is_queued FROM replicate.trace('p', '1 min');
SELECT lsn FROM replicate.pending_transactions('s') \gset

-- Runs a call, and shows its error without the LSN, which varies.
CREATE FUNCTION refusal(call text, lsn pg_lsn) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    detail text;
    hint text;
BEGIN
    EXECUTE format('SELECT * FROM replicate.' || call, lsn);
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
    RETURN QUERY SELECT replace(line, lsn::text, 'LSN')
                   FROM unnest(ARRAY[SQLSTATE || ': ' || SQLERRM, detail, hint]) line WHERE line <> '';
END
$$;
\pset format unaligned
\pset tuples_only on

SELECT * FROM replicate.pending_transactions('absent');
SELECT * FROM replicate.pending_transactions(NULL);
SELECT * FROM replicate.browse_commands('0/1');
SELECT * FROM replicate.browse_commands(NULL);
SELECT refusal('browse_commands(%L)', :'lsn'::pg_lsn - 1);
SELECT * FROM replicate.browse_commands(:'lsn', '{absent}');
SELECT * FROM replicate.browse_commands(:'lsn', '{untouched}');

SELECT replicate.skip_transaction('absent', :'lsn');
SELECT replicate.skip_transaction('s', NULL);
SELECT replicate.skip_transaction('s', '0/0');
SELECT replicate.skip_transaction('s', 'FFFFFFFF/FFFFFFFF');
SELECT refusal($$skip_transaction('s', %L)$$, :'lsn'::pg_lsn - 1);
SELECT refusal($$skip_transaction('s', %L)$$, :'delivered');
SELECT replicate.skip_transaction('s', :'lsn', '{absent}');
SELECT replicate.skip_transaction('s', :'lsn', '{item, untouched}');
SELECT replicate.skip_transaction('s', :'lsn', '{elsewhere}');
SELECT replicate.skip_transaction('s', :'lsn', '{NULL}');
SELECT replicate.skip_transaction('s', :'lsn', '{}');

SELECT * FROM replicate.apply_skipped('absent');
SELECT * FROM replicate.apply_skipped(NULL);
SELECT * FROM replicate.apply_skipped('s', batch_size => 0);
SELECT refusal($$apply_skipped('s', %L)$$, :'lsn');

SELECT * FROM replicate.trace('absent');
SELECT * FROM replicate.trace(NULL);
SELECT * FROM replicate.trace('p', '-1 s');
SELECT * FROM replicate.trace('p', NULL);

-- The calls must be granted, and then reach only the tables that the role can read.
CREATE ROLE regress_operator;
GRANT SELECT ON item TO regress_operator;
SET ROLE regress_operator;
SELECT * FROM replicate.pending_transactions('s');
SELECT * FROM replicate.browse_commands(:'lsn', '{item}');
SELECT replicate.skip_transaction('s', :'lsn', '{item}');
RESET ROLE;

GRANT EXECUTE ON FUNCTION replicate.pending_transactions, replicate.read_pending,
    replicate.is_pulled, replicate.read_pulled_pending,
    replicate.browse_commands, replicate.read_commands, replicate.skip_transaction TO regress_operator;
SET ROLE regress_operator;
SELECT tables FROM replicate.pending_transactions('s') WHERE NOT tables ? 'DDL';
SELECT statement FROM replicate.browse_commands(:'lsn', '{item}');
SELECT statement FROM replicate.browse_commands(:'lsn');
SELECT replicate.skip_transaction('s', :'lsn');
RESET ROLE;

-- None of the above has skipped anything, and nothing is skipped twice.
SELECT count(*) FROM replicate.skipped_transactions;
SELECT replicate.skip_transaction('s', :'lsn', '{item}');
SELECT replicate.skip_transaction('s', :'lsn', '{item}');
SELECT replicate.skip_transaction('s', :'lsn');
SELECT refusal($$skip_transaction('s', %L)$$, :'lsn');
SELECT tables, commands FROM replicate.skipped_transactions ORDER BY skipped_at;

SELECT replicate.drop_subscription('s');
SELECT count(*) FROM replicate.skipped_transactions;
SELECT replicate.drop_publication('p');
SELECT replicate.drop_publication('other');
DROP TABLE item, secret, untouched, elsewhere;
DROP FUNCTION refusal;
DROP OWNED BY regress_operator;
DROP ROLE regress_operator;
DROP DATABASE regression_subscriber WITH (FORCE);
