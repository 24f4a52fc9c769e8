-- @case columns that trade names, and a name that comes back with another type
CREATE TABLE t (id int PRIMARY KEY, a text, b text);
INSERT INTO t VALUES (1, 'a', 'b');
BEGIN;
ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME x TO b;
UPDATE t SET a = a || '!';
ALTER TABLE t DROP a, ADD a int DEFAULT 4;
INSERT INTO t VALUES (2, 'b', 5);
DROP TABLE t;
CREATE TABLE t (id text PRIMARY KEY);
INSERT INTO t VALUES ('again');
COMMIT;

-- @case defaults that depend on the session
CREATE TABLE t (id int PRIMARY KEY);
INSERT INTO t VALUES (1), (2);
SET app.tenant = 'north'; SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Tokyo';
CREATE DOMAIN stamp AS timestamptz DEFAULT now();
ALTER TABLE t ADD a text DEFAULT current_setting('app.tenant'), ADD b int DEFAULT pg_backend_pid() NOT NULL,
    ADD c date DEFAULT '02/03/2020', ADD d stamp, ADD e text[] DEFAULT ARRAY[now()::text, NULL, 'a,\b'],
    ADD f xid8 DEFAULT pg_current_xact_id(), ADD g float8 DEFAULT pi() / 3, ADD h interval DEFAULT now() - '2000-01-01';
ALTER TABLE t ADD IF NOT EXISTS a text DEFAULT 'other';
ALTER TABLE t ADD i int DEFAULT nullif(inet_server_port(), 1), ADD j text DEFAULT nullif(current_setting('wal_level'), 'logical');
ALTER TABLE t ADD k timestamp DEFAULT now(), ALTER k SET DEFAULT '2001-02-03', ADD l char(3) DEFAULT 'ab', ADD m bit(2) DEFAULT '10';
SET standard_conforming_strings = off; SET escape_string_warning = off;
ALTER TABLE t ADD n text DEFAULT 'back\\slash' CHECK (n <> 'it\'s'), ADD o bytea DEFAULT '\\x00ff';

-- @case a rewrite of tables with foreign keys, children and no key
CREATE TABLE parent (id int PRIMARY KEY, v text);
CREATE TABLE child (id int REFERENCES parent ON DELETE CASCADE, v text);
CREATE TABLE heir (w int) INHERITS (child);
INSERT INTO parent VALUES (1, 'a'), (2, 'b'); INSERT INTO child VALUES (1, 'x'), (1, 'x'); INSERT INTO heir VALUES (9, 'y', 1);
ALTER TABLE parent ADD token uuid UNIQUE DEFAULT gen_random_uuid();
ALTER TABLE child ALTER v TYPE text USING md5(random()::text), ADD r float8 DEFAULT random();
ALTER TABLE parent ALTER id TYPE bigint USING abs(id), ADD r float8 DEFAULT random();
DELETE FROM parent WHERE id = 1;

-- @case partitions
CREATE TABLE p (id int, at timestamptz, v text, PRIMARY KEY (id, at)) PARTITION BY RANGE (at);
CREATE TABLE rest PARTITION OF p DEFAULT;
CREATE TABLE this PARTITION OF p FOR VALUES FROM (now()) TO (now() + '1 day');
CREATE TABLE later (v text, at timestamptz NOT NULL, id int NOT NULL);
INSERT INTO later VALUES ('x', now() + '10 days', 1);
ALTER TABLE p ATTACH PARTITION later FOR VALUES FROM (now() + '9 days') TO (now() + '11 days');
INSERT INTO p VALUES (1, '2000-01-01', 'a'), (2, now() + '1 h', 'b');
CREATE INDEX ON p (v);
CREATE INDEX by_at ON ONLY p (at);
CREATE INDEX CONCURRENTLY rest_at ON rest (at);
ALTER INDEX by_at ATTACH PARTITION rest_at;
CREATE TABLE refers (id int, at timestamptz, FOREIGN KEY (id, at) REFERENCES p);
ALTER TABLE p ADD r float8 DEFAULT random(), ADD s timestamptz DEFAULT now();
CREATE TRIGGER quiet BEFORE UPDATE ON p FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
CREATE TABLE nested PARTITION OF p FOR VALUES FROM ('1990-01-01') TO ('1991-01-01') PARTITION BY HASH (id);
CREATE TABLE nested_0 PARTITION OF nested FOR VALUES WITH (MODULUS 1, REMAINDER 0);
ALTER TABLE p DETACH PARTITION rest;
ALTER TABLE p DETACH PARTITION later CONCURRENTLY;
UPDATE later SET v = 'detached';
DROP TABLE this CASCADE;

-- @case an identity whose sequence has another type than its column
CREATE TABLE model (id int GENERATED ALWAYS AS IDENTITY);
ALTER SEQUENCE model_id_seq AS smallint;
CREATE TABLE t (LIKE model INCLUDING ALL);
ALTER TABLE t ALTER id TYPE bigint;

-- @case tables that become logged
CREATE UNLOGGED TABLE staging (id serial PRIMARY KEY, v text);
CREATE INDEX ON staging (v);
INSERT INTO staging (v) VALUES ('a'), ('b');
ALTER TABLE staging ADD w int DEFAULT 1;
ALTER TABLE staging SET LOGGED;
INSERT INTO staging (v) VALUES ('c');

-- @case a view that waits for its table to become logged
CREATE UNLOGGED TABLE staging (id int);
CREATE VIEW of_staging AS TABLE staging;
ALTER TABLE staging SET LOGGED;

-- @case temporary objects that hide published ones
CREATE TABLE t (id int PRIMARY KEY);
INSERT INTO t VALUES (1);
CREATE TEMP TABLE t (id int, v text);
CREATE TYPE pg_temp.mood AS ENUM ('ok');
CREATE FUNCTION pg_temp.twice(int) RETURNS int RETURN $1 * 2;
CREATE VIEW of_temp AS TABLE t;
INSERT INTO t VALUES (5, 'temp');
ALTER TABLE t ADD w int; CREATE INDEX ON t (v); GRANT SELECT ON t TO bob; COMMENT ON TABLE t IS 'temp';
CREATE TABLE from_temp AS TABLE t;
CREATE TABLE like_temp (LIKE t INCLUDING ALL);
ALTER TABLE from_temp ALTER id TYPE bigint USING pg_temp.twice(id);
DROP TABLE t CASCADE;

-- @case names that the server chooses around what is not replicated
CREATE UNLOGGED TABLE u (id int CONSTRAINT t_pkey PRIMARY KEY, v int CONSTRAINT t_v_key UNIQUE CONSTRAINT t_v_check CHECK (v > 0), w serial);
ALTER SEQUENCE u_w_seq RENAME TO t_w_seq;
CREATE TABLE t (id int, v int);
ALTER TABLE t ADD PRIMARY KEY (id), ADD UNIQUE (v), ADD CHECK (v > 0), ADD w serial;
DROP TABLE u;

-- @case the ways to create a table from a query
CREATE TABLE t AS SELECT g AS id, random() AS r FROM generate_series(1, 5) g;
CREATE TABLE IF NOT EXISTS t AS SELECT 1 AS other;
CREATE TABLE empty AS TABLE t WITH NO DATA;
PREPARE query(int) AS SELECT $1 AS n, clock_timestamp();
CREATE TABLE executed AS EXECUTE query(7);
CREATE TABLE moved AS WITH gone AS (DELETE FROM t WHERE id < 3 RETURNING *) TABLE gone;
CREATE TABLE no_columns AS SELECT FROM t;
DO $$ DECLARE n int := 3; BEGIN CREATE TABLE with_variable AS SELECT n; END $$;
EXPLAIN ANALYZE CREATE TABLE explained AS TABLE t;
ALTER TABLE explained ADD PRIMARY KEY (id);

-- @case indexes and constraints
CREATE TABLE t (id int, v int, w text);
INSERT INTO t VALUES (1, 1, 'a'), (2, 1, 'b');
CREATE UNIQUE INDEX CONCURRENTLY by_id ON t (id);
ALTER TABLE t ADD CONSTRAINT t_pkey PRIMARY KEY USING INDEX by_id;
CREATE INDEX IF NOT EXISTS t_pkey ON t (v);
\set ON_ERROR_STOP off
CREATE UNIQUE INDEX CONCURRENTLY mended ON t (v);
CREATE UNIQUE INDEX CONCURRENTLY abandoned ON t (v);
\set ON_ERROR_STOP on
DROP INDEX CONCURRENTLY abandoned;
UPDATE t SET v = id;
REINDEX INDEX CONCURRENTLY mended;
REINDEX TABLE CONCURRENTLY t;
ALTER INDEX mended SET (fillfactor = 50);
ALTER TABLE t CLUSTER ON t_pkey, ALTER w SET STORAGE MAIN, ALTER w SET STATISTICS 5, SET (fillfactor = 70);
CLUSTER t;
VACUUM FULL t;
ALTER TABLE t ADD EXCLUDE (w WITH =) DEFERRABLE, ADD CONSTRAINT self FOREIGN KEY (v) REFERENCES t NOT VALID;
ALTER TABLE t VALIDATE CONSTRAINT self, ALTER CONSTRAINT self DEFERRABLE;
CREATE STATISTICS both_columns ON id, v FROM t;
CREATE STATISTICS dropped ON id, w FROM t;
ALTER STATISTICS both_columns SET STATISTICS 10;
DROP STATISTICS dropped;

-- @case odd spellings of ALTER TABLE
CREATE TABLE "a, b" (id int PRIMARY KEY);
INSERT INTO "a, b" VALUES (1);
ALTER TABLE IF EXISTS ONLY ("a, b") /* ), */ ADD "x,y" numeric(4, 1) DEFAULT 1.5 -- , DROP id
    , ADD COLUMN z text COLLATE "C" CONSTRAINT named DEFAULT $q$;,$q$ NOT NULL -- end
;
ALTER TABLE U&"a, !0062" UESCAPE '!' * ADD r int CONSTRAINT fk REFERENCES "a, b" DEFERRABLE INITIALLY DEFERRED DEFAULT 1;
ALTER TABLE IF EXISTS missing ADD v int;
SELECT 'é' \; ALTER TABLE "a, b" ADD "é" int[] DEFAULT ARRAY[1, 2] \; COMMENT ON TABLE "a, b" IS 'ü';
ALTER TABLE "a, b" ADD gone int DEFAULT 1, DROP COLUMN IF EXISTS never;
CREATE FUNCTION migrate() RETURNS void LANGUAGE sql AS 'SELECT 1; ALTER TABLE "a, b" DROP gone; ALTER TABLE "a, b" ADD late int';
SELECT migrate();

-- @case a superuser's changes to another role's tables
CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY LIST (id);
ALTER TABLE t OWNER TO alice;
CREATE TABLE of_superuser PARTITION OF t DEFAULT;
CREATE TABLE u (id int PRIMARY KEY REFERENCES t, v text);
ALTER TABLE u OWNER TO bob;
SELECT format('GRANT USAGE ON SCHEMA %I TO alice', current_schema) \gexec
INSERT INTO t VALUES (1); INSERT INTO u VALUES (1);
CREATE DOMAIN private AS int CHECK (VALUE > 0);
CREATE FUNCTION secret(int) RETURNS int IMMUTABLE RETURN $1;
REVOKE ALL ON TYPE private FROM PUBLIC; REVOKE ALL ON FUNCTION secret FROM PUBLIC;
ALTER TABLE t ADD r float8 DEFAULT random();
ALTER TABLE u ALTER id TYPE bigint;
ALTER TABLE u ADD s int DEFAULT secret(1);
ALTER TABLE u ADD CHECK (secret(id::int) > 0);
CREATE TABLE heir () INHERITS (u);
GRANT EXECUTE ON FUNCTION secret TO bob;
ALTER TABLE u ADD p private;
UPDATE u SET v = 'changed', p = 1;

-- @case DDL from triggers, and from a procedure that commits
CREATE TABLE t (id int PRIMARY KEY);
CREATE FUNCTION branch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    EXECUTE format('CREATE TABLE %I AS SELECT random()', 'branch_' || new.id);
    EXECUTE format('INSERT INTO %I VALUES (1)', 'branch_' || new.id);
    RETURN new;
END $$;
CREATE TRIGGER branch BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION branch();
COPY t FROM STDIN;
1
2
\.
CREATE FUNCTION logged() RETURNS int LANGUAGE sql AS 'INSERT INTO branch_1 VALUES (2) RETURNING 1';
CREATE TABLE with_effects AS SELECT logged();
ALTER TABLE t ADD v int DEFAULT logged();
CREATE PROCEDURE migrate() LANGUAGE plpgsql AS $$ BEGIN
    ALTER TABLE t ADD undone int; ROLLBACK;
    ALTER TABLE t ADD kept float8 DEFAULT random(); COMMIT;
    UPDATE t SET kept = 0 WHERE id = 1;
END $$;
CALL migrate();

-- @case rewrites in one statement with changes of the key
CREATE TABLE t (id int PRIMARY KEY, v text, big text);
ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
INSERT INTO t SELECT g, 'same', repeat(g::text, 5000) FROM generate_series(1, 3) g;
ALTER TABLE t DROP id, ADD key uuid PRIMARY KEY DEFAULT gen_random_uuid();
ALTER TABLE t ALTER key DROP DEFAULT, ALTER key TYPE text USING md5(random()::text);
UPDATE t SET v = 'changed';
ALTER TABLE t DROP key;
ALTER TABLE t ADD id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY;
ALTER TABLE t ALTER id DROP IDENTITY, ADD n int NOT NULL DEFAULT 0;
ALTER TABLE t ALTER n DROP DEFAULT, ALTER n ADD GENERATED BY DEFAULT AS IDENTITY;
DELETE FROM t WHERE id = 2;
