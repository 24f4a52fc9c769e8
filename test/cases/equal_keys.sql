-- Keys that are equal but differ in their bytes are one row, and must not be folded as two
-- @setup
CREATE EXTENSION citext;
CREATE TABLE prices (k numeric PRIMARY KEY, n int);
CREATE TABLE logins (k citext PRIMARY KEY, n int);
CREATE TABLE waits (k interval PRIMARY KEY, n int);
CREATE TABLE levels (k float8 PRIMARY KEY, n int);
CREATE TABLE codes (k bpchar PRIMARY KEY, n int);
INSERT INTO prices VALUES (1.0, 0), (2.0, 0);
INSERT INTO logins VALUES ('ann', 0), ('bob', 0);
INSERT INTO waits VALUES ('1 day', 0);
INSERT INTO levels VALUES (0, 0);
INSERT INTO codes VALUES ('a', 0);
-- @changes
UPDATE prices SET n = 1;
UPDATE prices SET k = 1.00 WHERE k = 1;
UPDATE prices SET n = 2;
DELETE FROM prices WHERE k = 2;
INSERT INTO prices VALUES (2.000, 3), (3.0, 3);
UPDATE prices SET k = 3.00 WHERE k = 3;
DELETE FROM prices WHERE k = 3;
INSERT INTO prices VALUES (3, 4);
UPDATE logins SET k = 'Ann' WHERE k = 'ann';
UPDATE logins SET n = 1;
DELETE FROM logins WHERE k = 'bob';
INSERT INTO logins VALUES ('BOB', 2);
UPDATE waits SET k = '24 hours';
UPDATE waits SET n = 1;
UPDATE levels SET k = '-0';
UPDATE levels SET n = 1;
UPDATE codes SET k = 'a  ';
UPDATE codes SET n = 1;
