-- The built-in types that no other case has, with and without a key; some hold OIDs that differ between servers
-- @setup
CREATE TABLE keyed (id int PRIMARY KEY, a "char", b name, c char(4), d bit(3), e varbit, f int2, g oid,
  h tid, i xid, j xid8, k cid, l uuid, m macaddr, n macaddr8, o cidr, p line, q lseg, r path, s circle,
  t pg_lsn, u pg_snapshot, v jsonpath, w tstzrange, x datemultirange, y int2vector, z oidvector,
  rc regclass, rcs regclass[], rt regtype, rp regprocedure, rn regnamespace, cf regconfig, rf refcursor);
INSERT INTO keyed VALUES (1, 'x', 'name', 'ab', '101', '1', -32768, 4294967295,
  '(1,2)', '7', '8', '9', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '08:00:2b:01:02:03',
  '08:00:2b:01:02:03:04:05', '192.0.2.0/24', '{1,2,3}', '[(0,0),(1,1)]', '[(0,0),(1,1),(2,0)]', '<(0,0),1>',
  '1/2', '10:20:10,14', '$.a[*] ? (@ > 1)', '[2020-01-01,)', '{[2020-01-01,2020-02-01)}', '1 2', '3 4',
  'keyed', '{keyed}', 'keyed', 'abs(int)', 'public', 'english', 'cursor');
CREATE TABLE keyless AS TABLE keyed;
-- @changes
UPDATE keyless SET id = 2;
INSERT INTO keyed TABLE keyless;
UPDATE keyed SET f = 1;
INSERT INTO keyless TABLE keyed;
DELETE FROM keyless WHERE f < 0;
