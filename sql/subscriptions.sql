-- Subscriptions: their life, and bad arguments. The subscriber is another database of this server.
\set SHOW_CONTEXT never

CREATE DATABASE regression_subscriber;
SELECT format('host=%s port=%s dbname=regression_subscriber',
              current_setting('unix_socket_directories'), current_setting('port')) AS dsn \gset

CREATE TABLE item (id int PRIMARY KEY);
SELECT replicate.create_publication('p', tables => '{item}');

SELECT replicate.create_subscription(NULL, 'p', :'dsn');
SELECT replicate.create_subscription('', 'p', :'dsn');
SELECT replicate.create_subscription('s', 'absent', :'dsn');
SELECT replicate.create_subscription('s', 'p', NULL);
SELECT replicate.create_subscription('s', 'p', :'dsn' || ' colour=red');
SELECT replicate.create_subscription('s', 'p', :'dsn', init => 'guess');
SELECT replicate.create_subscription('s', 'p', :'dsn', on_conflict => 'guess');

SELECT replicate.alter_subscription('s', on_conflict => 'stop');
SELECT replicate.pause_subscription('s');
SELECT replicate.resume_subscription('s');
SELECT replicate.wait_for_sync('s');
SELECT replicate.drop_subscription('s');

SELECT item FROM replicate.check_setup(:'dsn') WHERE NOT ok;

-- Notices of progress depend on timing.
SET client_min_messages = warning;
SELECT replicate.create_subscription('s', 'p', :'dsn');
SELECT replicate.wait_for_sync('s');
SELECT subscription, publication, state, pending_transactions, pending_commands, last_error, hint
  FROM replicate.status;
SELECT state, last_error, hint FROM replicate.capture_status;

SELECT replicate.create_subscription('s', 'p', :'dsn');
SELECT replicate.drop_publication('p');
SELECT replicate.alter_subscription('s', on_conflict => 'guess');
SELECT replicate.alter_subscription('s', dsn => :'dsn' || ' colour=red');
SELECT replicate.wait_for_sync('s', '-1 s');

SELECT on_conflict FROM replicate.subscriptions;
SELECT replicate.alter_subscription('s', on_conflict => 'stop');
SELECT on_conflict FROM replicate.subscriptions;

-- Pausing and resuming twice does no harm.
SELECT replicate.pause_subscription('s'), replicate.pause_subscription('s');
SELECT state FROM replicate.status;
SELECT replicate.resume_subscription('s'), replicate.resume_subscription('s');
SELECT replicate.pause_capture(), replicate.pause_capture();
SELECT state FROM replicate.capture_status;
SELECT replicate.resume_capture(), replicate.resume_capture();
SELECT replicate.wait_for_sync('s');

SELECT replicate.drop_subscription('s');
SELECT replicate.drop_publication('p');
SELECT count(*) FROM replicate.status;

DROP TABLE item;
DROP DATABASE regression_subscriber WITH (FORCE);
