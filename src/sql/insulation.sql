-- Keeps the server's publications and the caller's settings from changing what the extension does.

SELECT replicate.hide_tables();

/*
 * A function's body is parsed, and its values are written as text, under the settings of the session.
 * So they are pinned wherever a session enters the extension, and for any body with a backslash.
 * DateStyle keeps the order of fields in which the caller writes a condition.
 */
DO $$
DECLARE
    f record;
BEGIN
    FOR f IN
        SELECT p.oid::regprocedure AS signature, string_agg(format('SET %s = %s', name, value), ' ') AS clauses
          FROM pg_proc p JOIN pg_language l ON l.oid = prolang,
               LATERAL (SELECT prosecdef OR prorettype = 'event_trigger'::regtype) e(is_entry),
               LATERAL (VALUES ('standard_conforming_strings', 'on', is_entry OR strpos(prosrc, chr(92)) > 0),
                               ('array_nulls', 'on', is_entry),
                               ('transform_null_equals', 'off', is_entry),
                               ('quote_all_identifiers', 'off', is_entry),
                               ('DateStyle', 'ISO', is_entry)) s(name, value, applies)
         WHERE pronamespace = 'replicate'::regnamespace AND lanname <> 'c' AND applies
           AND NOT EXISTS (SELECT FROM unnest(proconfig) c WHERE starts_with(c, name || '='))
         GROUP BY p.oid
    LOOP
        EXECUTE format('ALTER FUNCTION %s %s', f.signature, f.clauses);
    END LOOP;
END
$$;
