-- Validation, resync and articles: bad arguments and privileges.
\set SHOW_CONTEXT never
SET client_min_messages = warning;

CREATE DATABASE regression_subscriber;
SELECT format('host=%s port=%s dbname=regression_subscriber',
              current_setting('unix_socket_directories'), current_setting('port')) AS dsn \gset

CREATE TABLE item (id int PRIMARY KEY, note text);
CREATE TABLE secret (id int PRIMARY KEY);
CREATE TABLE unpublished (id int PRIMARY KEY);
CREATE SEQUENCE counter;
INSERT INTO item VALUES (1, 'one'), (2, 'two');
SELECT replicate.create_publication('p', tables => '{item, secret}');

SELECT replicate.create_subscription('s', 'p', :'dsn', validate_every => '-1 s');
SELECT replicate.create_subscription('s', 'p', :'dsn', init => 'nosync');
SELECT replicate.create_subscription('s', 'p', :'dsn');
SELECT replicate.wait_for_sync('s');
SELECT replicate.alter_subscription('s', validate_every => '-1 s');

SELECT current_database() AS publisher \gset
\c regression_subscriber
DELETE FROM item WHERE id = 2;
\c :publisher
SET client_min_messages = warning;

SELECT * FROM replicate.validate('absent');
SELECT * FROM replicate.validate('s', method => 'guess');
SELECT * FROM replicate.validate('s', tables => '{absent}');
SELECT * FROM replicate.validate('s', tables => '{item, unpublished}');
SELECT * FROM replicate.validate('s', tables => '{NULL}');
SELECT * FROM replicate.validate('s', exclude => '{absent}');
SELECT * FROM replicate.diff('absent', 'item');
SELECT * FROM replicate.diff('s', NULL);
SELECT * FROM replicate.diff('s', 'unpublished');
SELECT * FROM replicate.resync('absent');
SELECT * FROM replicate.resync('s', tables => '{item, unpublished}');
SELECT * FROM replicate.resync('s', batch_size => 0);
SELECT * FROM replicate.resync('s', batch_size => NULL);
SELECT * FROM replicate.resync('s', dry_run => NULL);
SELECT * FROM replicate.resync('s', direction => 'sideways');
SELECT replicate.reinitialize('absent');
SELECT * FROM replicate.resync(NULL, direction => 'to_publisher');
SELECT * FROM replicate.resync('s', overwrite => true);

-- Conditions that are invalid,
SELECT * FROM replicate.resync('s', '{item}', condition => '');
SELECT * FROM replicate.resync('s', '{item}', condition => 'id >');
SELECT * FROM replicate.resync('s', '{item}', condition => 'id');
SELECT * FROM replicate.resync('s', '{item}', condition => 'colour = 1');
SELECT * FROM replicate.resync('s', '{item}', condition => 'count(*) > 0');
SELECT * FROM replicate.resync('s', '{item}', condition => 'id IN (SELECT id FROM secret)');
SELECT * FROM replicate.resync('s', condition => 'note IS NOT NULL');
-- have side effects,
SELECT * FROM replicate.resync('s', '{item}', condition => $$nextval('counter') > 0$$);
SELECT * FROM replicate.validate('s', '{item}', condition => 'random() < 2');
-- or are more than an expression.
SELECT * FROM replicate.resync('s', '{item}', condition => 'true; DELETE FROM item');
SELECT * FROM replicate.resync('s', '{item}', condition => 'true) OR (true');
SELECT * FROM replicate.validate('s', '{item}', condition => 'true ORDER BY 1');
SELECT * FROM replicate.diff('s', 'item', 'true UNION SELECT true');

SELECT replicate.add_article('absent', 'unpublished');
SELECT replicate.add_article('p', 'absent');
SELECT replicate.add_article('p', 'item');
SELECT replicate.add_article('p', 'unpublished', init => 'guess');
SELECT replicate.drop_article('absent', 'item');
SELECT replicate.drop_article('p', 'unpublished');

-- The calls must be granted, and then show and change no more than the role could by itself.
CREATE ROLE regress_auditor;
GRANT SELECT ON item TO regress_auditor;
SET ROLE regress_auditor;
SELECT * FROM replicate.validate('s', '{item}');
SELECT * FROM replicate.validations;
RESET ROLE;

GRANT EXECUTE ON FUNCTION replicate.validate, replicate.diff, replicate.resync, replicate.add_article
   TO regress_auditor;
CREATE FUNCTION is_auditor(int) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF current_user <> 'regress_auditor' THEN
        RAISE 'the condition runs with the rights of another role';
    END IF;
    RETURN true;
END
$$;

SET ROLE regress_auditor;
SELECT * FROM replicate.validate('s', '{item}', condition => 'is_auditor(0)');
SELECT * FROM replicate.diff('s', 'item');
SELECT * FROM replicate.validate('s');
SELECT * FROM replicate.diff('s', 'secret');
SELECT * FROM replicate.resync('s', '{secret}');
SELECT * FROM replicate.resync('s', '{item}', direction => 'to_publisher', remove => true);
\set VERBOSITY sqlstate
SELECT * FROM replicate.diff('s', 'item', $$note = current_setting('data_directory')$$);
\set VERBOSITY default
SELECT replicate.add_article('p', 'unpublished');
RESET ROLE;

ALTER TABLE item ENABLE ROW LEVEL SECURITY;
SET ROLE regress_auditor;
SELECT * FROM replicate.diff('s', 'item');
RESET ROLE;

-- Nothing has changed.
SELECT is_called FROM counter;
SELECT * FROM replicate.validate('s') ORDER BY table_name;

SELECT replicate.drop_subscription('s');
SELECT replicate.drop_publication('p');
DROP TABLE item, secret, unpublished;
DROP SEQUENCE counter;
DROP FUNCTION is_auditor;
DROP DATABASE regression_subscriber WITH (FORCE);
DROP OWNED BY regress_auditor;
DROP ROLE regress_auditor;
