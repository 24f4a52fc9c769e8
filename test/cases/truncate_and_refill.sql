-- TRUNCATE must keep its place among row changes, and be seen under session_replication_role = replica
-- @setup
CREATE TABLE backlog (id int PRIMARY KEY, fresh bool);
INSERT INTO backlog SELECT g, g % 3 = 0 FROM generate_series(1, 30) g;
CREATE TABLE imports (id int PRIMARY KEY);
INSERT INTO imports VALUES (1), (2), (3);
-- @changes
BEGIN;
INSERT INTO backlog VALUES (31, false), (32, true);
CREATE TEMP TABLE survivors ON COMMIT DROP AS SELECT * FROM backlog WHERE fresh;
TRUNCATE backlog;
INSERT INTO backlog SELECT * FROM survivors;
SAVEPOINT s;
TRUNCATE backlog;
ROLLBACK TO s;
COMMIT;
SET session_replication_role = replica;
TRUNCATE imports;
INSERT INTO imports VALUES (2);
RESET session_replication_role;
