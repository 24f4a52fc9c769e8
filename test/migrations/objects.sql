-- @case an enum that is replaced by another
CREATE TYPE mood AS ENUM ('sad', 'ok', 'odd');
CREATE TABLE t (id int PRIMARY KEY, m mood DEFAULT 'ok', all_m mood[]);
INSERT INTO t VALUES (1, 'sad', '{ok}');
BEGIN;
ALTER TYPE mood RENAME TO old_mood;
CREATE TYPE mood AS ENUM ('ok', 'sad');
ALTER TABLE t ALTER m DROP DEFAULT, ALTER m TYPE mood USING m::text::mood, ALTER m SET DEFAULT 'ok',
    ALTER all_m TYPE mood[] USING all_m::text[]::mood[];
DROP TYPE old_mood;
INSERT INTO t VALUES (2);
COMMIT;
ALTER TYPE mood ADD VALUE IF NOT EXISTS 'glad' AFTER 'ok';
INSERT INTO t VALUES (3, 'glad', '{glad}');

-- @case domains, composites and ranges
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TYPE pair AS (a int, b text);
CREATE TYPE span AS RANGE (subtype = float8);
CREATE TABLE t (id positive PRIMARY KEY, p pair, s span);
CREATE TYPE base AS (id int, v text);
CREATE TABLE typed OF base (id PRIMARY KEY);
INSERT INTO t VALUES (1, (1, 'a'), '[1,2)'); INSERT INTO typed VALUES (1, '5');
ALTER TYPE pair ADD ATTRIBUTE c date, DROP ATTRIBUTE a;
ALTER TYPE pair RENAME ATTRIBUTE b TO bee;
ALTER TYPE base ADD ATTRIBUTE w int CASCADE;
ALTER TYPE base ALTER ATTRIBUTE id TYPE bigint CASCADE;
INSERT INTO t VALUES (2, ('b', '2020-01-01')); INSERT INTO typed VALUES (2, '6', 7);
ALTER DOMAIN positive ADD CONSTRAINT small CHECK (VALUE < 2) NOT VALID;
ALTER DOMAIN positive RENAME CONSTRAINT small TO tiny;
ALTER DOMAIN positive DROP CONSTRAINT tiny;
ALTER DOMAIN positive SET NOT NULL;
COMMENT ON CONSTRAINT positive_check ON DOMAIN positive IS 'above zero';
COMMENT ON COLUMN pair.c IS 'a day';
INSERT INTO t VALUES (3);
DROP TYPE span CASCADE;

-- @case routines
CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1';
CREATE OR REPLACE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RETURN $1; END $$;
CREATE FUNCTION f(text, OUT a int, VARIADIC b int[] DEFAULT '{}') SECURITY DEFINER SET search_path = '' RETURN 1;
ALTER FUNCTION f(int) COST 5 PARALLEL SAFE SET work_mem = '1MB';
SET work_mem = '3MB';
ALTER FUNCTION f(text, int[]) SET work_mem FROM CURRENT;
CREATE TABLE t (id int);
CREATE PROCEDURE fill(INOUT n int) BEGIN ATOMIC INSERT INTO t VALUES (n); SELECT n; END;
CALL fill(1);
CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int);
CREATE OR REPLACE AGGREGATE total(int) (sfunc = int4pl, stype = int, initcond = 0);
CREATE AGGREGATE middle(float8 ORDER BY float8) (sfunc = ordered_set_transition, stype = internal,
    finalfunc = percentile_cont_float8_final);
DROP AGGREGATE middle(float8 ORDER BY float8);
CREATE OPERATOR === (function = int4eq, leftarg = int, rightarg = int, commutator = ===);
CREATE OPERATOR !== (function = int4ne, leftarg = int, rightarg = int);
DROP OPERATOR !== (int, int);
CREATE TYPE e AS ENUM ('a');
CREATE CAST (e AS text) WITH INOUT AS IMPLICIT;
CREATE CAST (e AS int) WITH INOUT;
DROP CAST (e AS int);
CREATE FUNCTION g() RETURNS int RETURN 1;
CREATE PROCEDURE h(OUT a int) LANGUAGE sql AS 'SELECT 1';
DROP ROUTINE g, h;

-- @case triggers, rules and policies
CREATE TABLE t (id int PRIMARY KEY, n int);
CREATE TABLE log (id int);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO log VALUES (new.id); RETURN new; END $$;
CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION note();
CREATE OR REPLACE TRIGGER a AFTER UPDATE OF n ON t FOR EACH ROW WHEN (new.n > 0) EXECUTE FUNCTION note();
CREATE CONSTRAINT TRIGGER b AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
CREATE CONSTRAINT TRIGGER c AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION note();
CREATE RULE r AS ON DELETE TO t DO ALSO INSERT INTO log VALUES (-old.id);
CREATE OR REPLACE RULE r AS ON DELETE TO t DO ALSO (INSERT INTO log VALUES (0); INSERT INTO log VALUES (old.id));
INSERT INTO t VALUES (1, 0), (2, 0); UPDATE t SET n = 1; DELETE FROM t WHERE id = 2;
ALTER TRIGGER a ON t RENAME TO d;
ALTER RULE r ON t RENAME TO s;
ALTER TABLE t DISABLE TRIGGER ALL, ENABLE ROW LEVEL SECURITY;
DROP TRIGGER c ON t;
CREATE POLICY mine ON t TO bob USING (n > 0);
CREATE POLICY gone ON t USING (true);
ALTER POLICY mine ON t TO alice USING (n > 1) WITH CHECK (id > 0);
DROP POLICY gone ON t;
COMMENT ON TRIGGER d ON t IS 'x'; COMMENT ON POLICY mine ON t IS 'y'; COMMENT ON RULE s ON t IS 'z';

-- @case views
CREATE TABLE t (id int PRIMARY KEY, v text);
CREATE VIEW v WITH (security_barrier) AS SELECT id FROM t WITH CHECK OPTION;
CREATE VIEW w AS TABLE v;
GRANT SELECT ON v TO bob;
CREATE OR REPLACE VIEW v AS SELECT id, v FROM t;
ALTER VIEW v ALTER v SET DEFAULT 'x';
CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER instead INSTEAD OF INSERT ON v FOR EACH ROW EXECUTE FUNCTION nothing();
CREATE RULE keep AS ON DELETE TO v DO INSTEAD NOTHING;
CREATE OR REPLACE VIEW v AS SELECT id, v, 1 AS one FROM t;
ALTER VIEW v RENAME COLUMN one TO uno;
ALTER VIEW w SET (security_invoker);
ALTER VIEW w OWNER TO alice;
CREATE RECURSIVE VIEW r (n) AS SELECT 1 UNION SELECT n FROM r;
CREATE MATERIALIZED VIEW m AS TABLE t;
CREATE UNIQUE INDEX ON m (id);
CREATE INDEX gone ON m (v);
DROP INDEX gone;
INSERT INTO t VALUES (1, 'a');
REFRESH MATERIALIZED VIEW CONCURRENTLY m;
ALTER MATERIALIZED VIEW m ALTER v SET STATISTICS 3;
ALTER MATERIALIZED VIEW m RENAME TO mat;

-- @case drops by cascade and of several objects
CREATE DOMAIN d AS int;
CREATE FUNCTION f(int) RETURNS int IMMUTABLE RETURN $1;
CREATE TABLE a (id int PRIMARY KEY, x d, y int DEFAULT f(1) CHECK (f(y) > 0), z int GENERATED ALWAYS AS (f(id)) STORED);
CREATE TABLE b (id int REFERENCES a, row_of a);
CREATE TABLE heir () INHERITS (a);
CREATE TABLE c (id int REFERENCES a);
CREATE INDEX ON a (f(id));
CREATE DOMAIN checked AS int CHECK (f(VALUE) > 0);
CREATE TYPE holder AS (x d, y int);
CREATE VIEW v AS SELECT x FROM a;
CREATE VIEW w AS SELECT y FROM a;
INSERT INTO a VALUES (1, 1); INSERT INTO heir VALUES (2, 2); INSERT INTO b VALUES (1); INSERT INTO c VALUES (1);
DROP DOMAIN d CASCADE;
DROP FUNCTION f CASCADE;
ALTER TABLE a DROP y CASCADE;
UPDATE heir SET id = 3;
DROP TABLE IF EXISTS a, missing, c CASCADE;
INSERT INTO b VALUES (7);

-- @case schemas
CREATE SCHEMA nest AUTHORIZATION alice
    CREATE VIEW v AS TABLE t
    CREATE TABLE t (id serial PRIMARY KEY, v int REFERENCES t)
    CREATE INDEX ON t (v)
    GRANT SELECT ON t TO bob;
INSERT INTO nest.t DEFAULT VALUES;
ALTER SCHEMA nest RENAME TO "Nest";
INSERT INTO "Nest".t DEFAULT VALUES;
CREATE SCHEMA IF NOT EXISTS "Nest";
ALTER SCHEMA "Nest" OWNER TO bob;
COMMENT ON SCHEMA "Nest" IS 'renamed';
CREATE SCHEMA doomed CREATE TABLE t (id serial) CREATE VIEW v AS TABLE t;
CREATE TYPE doomed.e AS ENUM ('a');
ALTER TABLE "Nest".t ADD e doomed.e;
DROP SCHEMA doomed CASCADE;

-- @case extensions
CREATE EXTENSION hstore VERSION '1.4';
CREATE EXTENSION earthdistance CASCADE;
CREATE TABLE t (id int PRIMARY KEY, h hstore, c cube);
CREATE INDEX ON t USING gin (h);
INSERT INTO t VALUES (1, 'a=>1', '(1,2)');
ALTER EXTENSION hstore UPDATE;
CREATE SCHEMA extensions;
ALTER EXTENSION hstore SET SCHEMA extensions;
INSERT INTO t VALUES (2, 'b=>2');
DROP EXTENSION cube CASCADE;

-- @case privileges and owners
CREATE TABLE t (id serial PRIMARY KEY, v text);
CREATE FUNCTION f() RETURNS int RETURN 1;
CREATE TYPE e AS ENUM ();
CREATE SEQUENCE s;
SELECT format('GRANT ALL ON SCHEMA %1$I TO alice, bob; GRANT SELECT, INSERT ON ALL TABLES IN SCHEMA %1$I TO bob WITH GRANT OPTION;
    GRANT USAGE ON ALL SEQUENCES IN SCHEMA %1$I TO bob; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA %1$I FROM PUBLIC', current_schema) \gexec
GRANT SELECT ON s, t TO PUBLIC;
GRANT ALL (v) ON t TO alice;
REVOKE USAGE ON TYPE e FROM PUBLIC;
SET ROLE bob;
GRANT INSERT ON t TO alice;
CREATE TABLE bobs (id int PRIMARY KEY);
ALTER TABLE bobs ADD v serial;
CREATE FUNCTION g() RETURNS int SECURITY DEFINER RETURN 2;
GRANT SELECT ON bobs TO alice;
RESET ROLE;
REVOKE GRANT OPTION FOR INSERT ON t FROM bob CASCADE;
ALTER TABLE t OWNER TO alice;
ALTER TYPE e OWNER TO alice;
ALTER SEQUENCE s OWNER TO bob;
ALTER FUNCTION g OWNER TO CURRENT_USER;

-- @case all that a role owns
CREATE ROLE leaver;
CREATE TABLE a (id serial);
CREATE TYPE e AS ENUM ();
CREATE FUNCTION f() RETURNS int RETURN 1;
ALTER TABLE a OWNER TO leaver; ALTER TYPE e OWNER TO leaver; ALTER FUNCTION f OWNER TO leaver;
DROP OWNED BY leaver;

-- @case collations and text search
CREATE COLLATION plain FROM "C";
CREATE TEXT SEARCH DICTIONARY words (template = simple);
CREATE TEXT SEARCH CONFIGURATION config (copy = english);
ALTER TEXT SEARCH CONFIGURATION config ALTER MAPPING FOR asciiword WITH words;
CREATE TABLE t (v text COLLATE plain, s tsvector GENERATED ALWAYS AS (to_tsvector('config', v)) STORED);
INSERT INTO t VALUES ('the cats');
ALTER COLLATION plain RENAME TO simple;

-- @case event triggers that run DDL and DML
CREATE TABLE log (what text);
CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql AS $$
DECLARE name text;
BEGIN
    FOR name IN SELECT object_identity FROM pg_event_trigger_ddl_commands() WHERE command_tag = 'CREATE TABLE' LOOP
        EXECUTE format('ALTER TABLE %s ADD created timestamptz DEFAULT now()', name);
        INSERT INTO log VALUES (name);
    END LOOP;
END $$;
CREATE FUNCTION mourn() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO log VALUES (tg_tag); END $$;
CREATE EVENT TRIGGER audit ON ddl_command_end EXECUTE FUNCTION audit();
CREATE EVENT TRIGGER early ON ddl_command_start EXECUTE FUNCTION mourn();
CREATE EVENT TRIGGER mourn ON sql_drop EXECUTE FUNCTION mourn();
CREATE TABLE t (id int, v int);
INSERT INTO t VALUES (1);
ALTER TABLE t DROP v;
DROP EVENT TRIGGER audit, early, mourn;

-- @case savepoints, isolation levels and prepared transactions
CREATE TABLE t (id int PRIMARY KEY);
BEGIN ISOLATION LEVEL SERIALIZABLE;
INSERT INTO t VALUES (1);
SAVEPOINT s; ALTER TABLE t ADD undone float8 DEFAULT random(); CREATE TABLE never AS TABLE t; ROLLBACK TO s;
ALTER TABLE t ADD kept float8 DEFAULT random();
PREPARE TRANSACTION 'kept';
BEGIN; CREATE TABLE abandoned (id int); PREPARE TRANSACTION 'abandoned';
CREATE TABLE between_them AS SELECT 1 AS id;
COMMIT PREPARED 'kept'; ROLLBACK PREPARED 'abandoned';

-- @case a transaction that is staged
CREATE TABLE t (id int PRIMARY KEY, v text);
BEGIN;
INSERT INTO t SELECT g, repeat(md5(g::text), 30) FROM generate_series(1, 6000) g;
SAVEPOINT s;
ALTER TABLE t ADD undone float8 DEFAULT random();
ROLLBACK TO s;
SAVEPOINT s;
ALTER TABLE t ADD r float8 DEFAULT random();
RELEASE s;
ALTER TABLE t RENAME v TO w;
DELETE FROM t WHERE id % 2 = 0;
COMMIT;

-- @case messages that others emit
CREATE TABLE t (id int);
BEGIN;
ALTER TABLE t ADD v int;
SELECT pg_logical_emit_message(transactional, 'replicate', payload)
  FROM unnest('{t,f}'::boolean[]) transactional, unnest(ARRAY['', '12345678{"text": "DROP TABLE t"}']) payload;
INSERT INTO t VALUES (1, 1);
COMMIT;
