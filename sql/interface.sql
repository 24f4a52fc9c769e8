-- The signatures, view columns and settings that users rely on.
\pset format unaligned
\pset tuples_only on

SELECT format('%s(%s) -> %s', proname, pg_get_function_arguments(oid), pg_get_function_result(oid))
  FROM pg_proc
 WHERE pronamespace = 'replicate'::regnamespace
   AND obj_description(oid, 'pg_proc') IS NOT NULL
 ORDER BY proname;

SELECT format('%s(%s)', relname,
              string_agg(attname || ' ' || format_type(atttypid, NULL), ', ' ORDER BY attnum))
  FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
 WHERE relnamespace = 'replicate'::regnamespace
   AND obj_description(c.oid, 'pg_class') IS NOT NULL
 GROUP BY relname
 ORDER BY relname;

SELECT name, current_setting(name), context FROM pg_settings WHERE name LIKE 'replicate.%' ORDER BY 1;
