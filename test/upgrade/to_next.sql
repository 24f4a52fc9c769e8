-- The step to a made-up next version. It needs every table to itself, as the worst step would.
DO $$
DECLARE
    member regclass;
BEGIN
    FOR member IN SELECT oid FROM pg_catalog.pg_class
                   WHERE relnamespace = 'replicate'::pg_catalog.regnamespace AND relkind = 'r' ORDER BY relname DESC
    LOOP
        EXECUTE pg_catalog.format('LOCK %s', member);
    END LOOP;
END
$$;

ALTER TABLE replicate.subscription_state ADD COLUMN novelty float8 DEFAULT pg_catalog.random();
ALTER VIEW replicate.wanted_workers RENAME TO renamed_workers;
CREATE TABLE replicate.novelties (id int PRIMARY KEY);
