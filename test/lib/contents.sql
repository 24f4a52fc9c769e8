-- The row count and an order-free digest of every user table, taken without the extension's help.
SET DateStyle = 'ISO, MDY';
SET IntervalStyle = postgres;
SET TimeZone = 'UTC';
SET extra_float_digits = 3;
SET bytea_output = hex;
SET lc_monetary = 'C';

-- query_to_xml() is the one way to run a computed query that also works read-only.
SELECT name, substring(query_to_xml(format(
           $$SELECT format('%%s rows, digest %%s', count(*),
                           coalesce(sum(hashtextextended(ROW(%s)::text, 0)), 0)) AS digest
               FROM ONLY %s$$, columns, name), false, false, '')::text, '<digest>(.*)</digest>')
  FROM (SELECT format('%I.%I', nspname, relname) AS name,
               (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attname)
                  FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns
          FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE relkind = 'r' AND relpersistence = 'p' AND nspname !~ '^pg_'
           AND nspname NOT IN ('information_schema', 'replicate', 'pglogical')) AS tables
 ORDER BY name;
