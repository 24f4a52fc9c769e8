-- Only superusers can do anything, until they grant otherwise.
\set SHOW_CONTEXT never

SELECT oid::regprocedure AS executable_by_all
  FROM pg_proc
 WHERE pronamespace = 'replicate'::regnamespace AND has_function_privilege('public', oid, 'EXECUTE')
 ORDER BY proname;

SELECT oid::regclass AS open_to_all
  FROM pg_class
 WHERE relnamespace = 'replicate'::regnamespace AND relkind IN ('r', 'p', 'v')
   AND has_table_privilege('public', oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE');

-- Row security keeps out pg_read_all_data, also from pg_stats.
SELECT oid::regclass AS without_row_security
  FROM pg_class
 WHERE relnamespace = 'replicate'::regnamespace AND relkind IN ('r', 'p') AND NOT relrowsecurity;

SELECT oid::regprocedure AS definer_without_search_path
  FROM pg_proc
 WHERE pronamespace = 'replicate'::regnamespace AND prosecdef
   AND coalesce(proconfig::text, '') !~ 'search_path';

-- GRANT ON ALL FUNCTIONS opens these too, so each must check its caller or be harmless.
SELECT proname AS internal_definer
  FROM pg_proc
 WHERE pronamespace = 'replicate'::regnamespace AND prosecdef AND obj_description(oid, 'pg_proc') IS NULL
   AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
 ORDER BY proname;

CREATE ROLE regress_operator;
CREATE TABLE readable (id int PRIMARY KEY);
CREATE TABLE secret (id int PRIMARY KEY);
GRANT SELECT ON readable TO regress_operator;
GRANT USAGE ON SCHEMA replicate TO regress_operator;

SET ROLE regress_operator;
SELECT replicate.create_publication('p', tables => '{readable}');
RESET ROLE;

GRANT EXECUTE ON FUNCTION replicate.create_publication, replicate.drop_publication
   TO regress_operator;

-- Publishing does not widen what a role can read.
SET ROLE regress_operator;
SELECT replicate.create_publication('p', tables => '{readable, secret}');
SELECT replicate.create_publication('p', schemas => '{public}');
SELECT replicate.create_publication('p');
SELECT replicate.create_publication('p', tables => '{readable}');
SELECT replicate.drop_publication('p');
RESET ROLE;

GRANT pg_read_all_data TO regress_operator;
SET ROLE regress_operator;
SELECT replicate.create_publication('p');
SELECT replicate.drop_publication('p');
RESET ROLE;

DROP TABLE readable, secret;
DROP OWNED BY regress_operator;
DROP ROLE regress_operator;
