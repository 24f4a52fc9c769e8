-- Publications: what they hold, and bad arguments.
\set SHOW_CONTEXT never

CREATE SCHEMA sales;
CREATE TABLE sales.keyed (id int PRIMARY KEY);
CREATE TABLE sales.keyless (n int);
CREATE TABLE sales.parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE sales.parted_low PARTITION OF sales.parted FOR VALUES FROM (0) TO (10);
CREATE UNLOGGED TABLE sales.unlogged (id int PRIMARY KEY);
CREATE VIEW sales.summary AS SELECT count(*) FROM sales.keyed;
CREATE TABLE outside (id int PRIMARY KEY);
CREATE TEMPORARY TABLE temporary (id int PRIMARY KEY);

SELECT replicate.create_publication('empty', tables => '{}');
SELECT replicate.create_publication('listed', tables => '{outside, sales.parted, public.outside}');
SELECT replicate.create_publication('sales', schemas => '{sales}');
SELECT replicate.create_publication('whole');
SELECT * FROM replicate.publications ORDER BY 1;
SELECT publication, table_name FROM replicate.articles ORDER BY 1, 2;

-- Publishing must not make this fail.
INSERT INTO sales.keyless VALUES (1);
UPDATE sales.keyless SET n = 2;
SELECT relreplident FROM pg_class WHERE oid = 'sales.keyless'::regclass;

SELECT replicate.create_publication('sales');
SELECT replicate.create_publication(NULL);
SELECT replicate.create_publication('');
SELECT replicate.create_publication('bad', tables => '{outside, absent}');
SELECT replicate.create_publication('bad', tables => '{NULL}');
SELECT replicate.create_publication('bad', tables => '{sales.unlogged}');
SELECT replicate.create_publication('bad', tables => '{temporary}');
SELECT replicate.create_publication('bad', tables => '{sales.keyed_pkey}');
SELECT replicate.create_publication('bad', tables => '{pg_class}');
SELECT replicate.create_publication('bad', tables => '{replicate.queue_0}');
SELECT replicate.create_publication('bad', schemas => '{absent}');
SELECT replicate.create_publication('bad', schemas => '{pg_catalog}');
SELECT replicate.create_publication('bad', schemas => '{replicate}');
SELECT replicate.drop_publication('bad');

-- Articles follow their tables.
CREATE TABLE sales.later (id int PRIMARY KEY);
ALTER TABLE sales.keyed RENAME TO renamed;
DROP TABLE outside, sales.parted;
SELECT publication, table_name FROM replicate.articles ORDER BY 1, 2;

SELECT count(replicate.drop_publication(name)) FROM unnest('{empty,listed,sales,whole}'::text[]) name;
SELECT count(*) FROM replicate.articles;

SET client_min_messages = warning;
DROP SCHEMA sales CASCADE;
