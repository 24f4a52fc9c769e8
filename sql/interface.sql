-- The signatures, view columns and settings that users rely on.
\pset format unaligned
\pset tuples_only on

SELECT format('%s(%s) -> %s', proname, pg_get_function_arguments(oid), pg_get_function_result(oid))
  FROM pg_proc
 WHERE pronamespace = 'replicate'::regnamespace
   AND (proname ~ '^(add|create|alter|drop|pause|resume)_(publication|article|subscription|capture)$'
        OR proname IN ('wait_for_sync', 'check_setup', 'adopt', 'validate', 'diff', 'resync',
                       'reinitialize'))
 ORDER BY proname;

SELECT format('%s(%s)', relname,
              string_agg(attname || ' ' || format_type(atttypid, NULL), ', ' ORDER BY attnum))
  FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
 WHERE relnamespace = 'replicate'::regnamespace
   AND relname IN ('articles', 'capture_status', 'conflicts', 'progress', 'publications', 'status',
                   'subscriptions', 'validations')
 GROUP BY relname
 ORDER BY relname;

SELECT name, current_setting(name), context FROM pg_settings WHERE name LIKE 'replicate.%' ORDER BY 1;
