-- Type changes that depend on the session, the clock or the server must end with the publisher's values
-- @setup
CREATE TABLE t (id int PRIMARY KEY, a timestamp, b text, c float8, d text, e int, f text, g text);
INSERT INTO t VALUES (1, '2020-01-01', '02/03/2020', 0.1::float8 + 0.2, 'now', 1, 'the cats', 'pg_class'),
    (2, NULL, NULL, NULL, 'today', 2, NULL, 't');
-- @changes
UPDATE t SET e = e WHERE id = 1;
SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Tokyo'; SET extra_float_digits = 0;
SET default_text_search_config = simple;
ALTER TABLE t ALTER a TYPE timestamptz, ALTER b TYPE date USING b::date, ALTER c TYPE text;
ALTER TABLE t ALTER d TYPE timestamptz USING d::timestamptz;
ALTER TABLE t ALTER e TYPE text USING tableoid::text || ctid::text;
ALTER TABLE t ALTER f TYPE tsvector USING to_tsvector(f);
ALTER TABLE t ALTER g TYPE oid USING g::regclass;
