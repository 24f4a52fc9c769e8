-- A deferrable key is no replica identity, and holds duplicates in the middle of a transaction
-- @setup
CREATE TABLE ranks (place int PRIMARY KEY DEFERRABLE, name text);
CREATE TABLE seats (id int PRIMARY KEY, seat int UNIQUE DEFERRABLE INITIALLY DEFERRED);
INSERT INTO ranks SELECT g, 'name' || g FROM generate_series(1, 5) g;
INSERT INTO seats SELECT g, g FROM generate_series(1, 5) g;
-- @changes
UPDATE ranks SET place = place + 1;
UPDATE ranks SET place = 8 - place;
DELETE FROM ranks WHERE place = 3;
BEGIN;
UPDATE seats SET seat = 2 WHERE id = 1;
INSERT INTO seats VALUES (6, 3);
UPDATE seats SET seat = 1 WHERE id = 2;
DELETE FROM seats WHERE id = 3;
COMMIT;
