-- Composites must not be expanded into columns, nor a NULL composite confused with one of NULLs
-- @setup
CREATE TYPE mood AS ENUM ('low', 'high');
CREATE DOMAIN positive AS int NOT NULL CHECK (VALUE > 0);
CREATE DOMAIN triple AS int[] CHECK (cardinality(VALUE) = 3);
CREATE TYPE pair AS (mood mood, label text);
CREATE TYPE float_range AS RANGE (subtype = float8);
CREATE TABLE things (id positive PRIMARY KEY, one pair, many pair[], moods mood[], t triple,
  span float_range, spans float_multirange);
CREATE TABLE by_pair (k pair PRIMARY KEY, n int);
CREATE TABLE by_array (k int[] PRIMARY KEY, n int);
CREATE TABLE by_mood (k mood PRIMARY KEY, n int);
INSERT INTO things VALUES (1, '(low,"a,b")', '{"(high,)",NULL}', '{low}', '{1,2,3}', '[0.1,2)', '{}');
INSERT INTO by_pair VALUES ('(low,a)', 0), ('(low,)', 0), ('(,)', 0);
INSERT INTO by_array VALUES ('{1,2}', 0), ('{{1},{2}}', 0), ('{}', 0);
INSERT INTO by_mood VALUES ('low', 0), ('high', 0);
-- @changes
INSERT INTO things (id, one) VALUES (2, NULL), (3, '(,)'), (4, '(high,"")');
UPDATE things SET many = ARRAY[one, one], t = '{4,5,6}', spans = '{[1,2),[3,4)}' WHERE id > 1;
UPDATE by_pair SET n = 1;
DELETE FROM by_pair WHERE (k).mood IS NULL;
UPDATE by_array SET n = cardinality(k);
DELETE FROM by_array WHERE k = '{1,2}';
UPDATE by_mood SET n = 1 WHERE k = 'high';
DELETE FROM by_mood WHERE k = 'low';
