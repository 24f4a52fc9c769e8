-- A table that takes another's name, sequence and place in one transaction must get the later rows
-- @setup
CREATE TABLE live (id serial PRIMARY KEY, v text);
INSERT INTO live (v) VALUES ('a'), ('b');
-- @changes
BEGIN;
CREATE TABLE fresh (LIKE live INCLUDING ALL);
INSERT INTO fresh SELECT id, upper(v) FROM live;
ALTER TABLE live RENAME TO stale;
ALTER TABLE fresh RENAME TO live;
UPDATE stale SET v = 'old';
ALTER SEQUENCE live_id_seq OWNED BY live.id;
DROP TABLE stale;
INSERT INTO live (v) VALUES ('c');
COMMIT;
