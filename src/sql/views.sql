-- What has been defined and recorded.

CREATE VIEW replicate.publications AS
SELECT name AS publication, 'transactional' AS kind, whole_database,
       ARRAY(SELECT nspname::text FROM pg_catalog.pg_namespace WHERE oid = ANY (schemas) ORDER BY 1) AS schemas,
       tables
  FROM replicate.publication_settings;
COMMENT ON VIEW replicate.publications IS 'The publications, as they were defined.';

CREATE VIEW replicate.articles AS
SELECT p.name AS publication, format('%I.%I', n.nspname, c.relname) AS table_name
  FROM replicate.publication_tables t JOIN replicate.publication_settings p ON p.id = t.publication_id
  JOIN pg_catalog.pg_class c ON c.oid = t.relid JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace;
COMMENT ON VIEW replicate.articles IS 'The tables whose rows each publication carries.';

CREATE VIEW replicate.subscriptions AS
SELECT s.name AS subscription, p.name AS publication, replicate.redact(s.dsn) AS dsn, s.on_conflict, s.paused,
       s.validate_every, s.auto_resync, s.apply_delay
  FROM replicate.subscription_settings s JOIN replicate.publication_settings p ON p.id = s.publication_id;
COMMENT ON VIEW replicate.subscriptions IS 'The subscriptions and their options, without passwords.';

CREATE VIEW replicate.conflicts AS
SELECT id, subscription, at, table_name, key::jsonb, kind, resolution, local_row::jsonb,
       remote_row::jsonb, lsn
  FROM replicate.conflict_log;
COMMENT ON VIEW replicate.conflicts IS
    'Where a subscriber differed from the publisher, with the subscriber''s row and the publisher''s.';
