-- What has been defined and recorded.

CREATE VIEW replicate.active_publications AS
SELECT name AS publication, kind, whole_database,
       ARRAY(SELECT nspname::text FROM pg_catalog.pg_namespace WHERE oid = ANY (schemas) ORDER BY 1) AS schemas,
       tables, replicate_ddl, min_retention, max_retention, sync_with_backup, NULL::text AS publisher,
       replicate.resolver_text(r) AS resolver, tracking
  FROM replicate.publication_settings LEFT JOIN replicate.writer_rules r ON (publication_id, relid) = (id, 0)
UNION ALL
SELECT name, kind, NULL, NULL, NULL, replicate_ddl, min_retention, max_retention, sync_with_backup, publisher_name,
       NULL, NULL
  FROM replicate.offered_publications WHERE publisher <> 0 AND NOT is_dropped;

CREATE FUNCTION replicate.describe_articles()
RETURNS TABLE (publication text, table_name text, kind text, target text, columns name[], row_filter text,
               join_filter text, on_insert text, on_update text, on_delete text, replicate_execution boolean,
               resolver text, tracking text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT p.name, replicate.qualified_name(t.relid), 'table', t.target,
           replicate.column_names(t.relid, (options).columns),
           CASE WHEN (options).filter IS NOT NULL THEN replicate.filter_to_sql((options).filter, t.relid, NULL, NULL) END,
           (SELECT replicate.join_clause(l, child::regclass::text, parent::regclass::text) FROM replicate.join_links l
             WHERE (l.publication_id, child) = (p.id, t.origin)),
           (options).on_insert, (options).on_update, (options).on_delete, false,
           replicate.resolver_text(r), (r).tracking
      FROM replicate.published t JOIN replicate.publication_settings p ON p.id = t.publication_id
      LEFT JOIN LATERAL (SELECT replicate.rule_of(p.id, t.relid)
                          WHERE replicate.has_several_writers(p.id) AND p.kind <> 'upload') w(r) ON true
     WHERE replicate.qualified_name(t.relid) IS NOT NULL
    UNION ALL
    SELECT p.name, identity, type, identity, NULL, NULL, NULL, NULL, NULL, NULL, replicates_execution, NULL, NULL
      FROM replicate.publication_objects o JOIN replicate.publication_settings p ON p.id = o.publication_id,
           pg_identify_object(classid, objid, 0)
     WHERE is_listed
$$;

-- A remote publisher's own view has their options.
CREATE VIEW replicate.active_articles AS
SELECT *, NULL::text AS publisher FROM replicate.describe_articles()
UNION ALL
SELECT p.name, a.name, 'table', target, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, publisher_name
  FROM replicate.remote_articles a JOIN replicate.offered_publications p ON p.id = publication_id
 WHERE NOT is_dropped;

CREATE VIEW replicate.active_subscriptions AS
SELECT s.name AS subscription, p.name AS publication, replicate.redact(s.dsn) AS dsn, s.on_conflict, s.paused,
       s.validate_every, s.auto_resync, s.apply_delay, s.parameters, s.schedule, p.publisher_name AS publisher,
       s.pulled_by, CASE WHEN l.role = 'hub' THEN l.updates WHEN l.role IS NULL THEN 'none' END AS updates,
       CASE WHEN l.kind = 'merge' THEN l.priority END AS priority, s.streams
  FROM replicate.subscription_settings s JOIN replicate.offered_publications p ON p.id = s.publication_id
  LEFT JOIN replicate.linked_nodes l ON l.subscription_id = s.id;

-- These rows may be of any table, also one with row security, so pg_read_all_data is not enough.
CREATE VIEW replicate.conflicts AS
SELECT id, subscription, at, table_name, key::jsonb, kind, resolution, local_row::jsonb,
       remote_row::jsonb, lsn, local_node, remote_node, rule
  FROM replicate.conflict_log
 WHERE NOT pg_has_role('pg_read_all_data', 'USAGE') OR EXISTS (
    SELECT FROM pg_catalog.pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
     WHERE (relnamespace, relname) = ('replicate'::regnamespace, 'conflicts') AND privilege_type = 'SELECT'
       AND CASE grantee WHEN 0 THEN true ELSE pg_has_role(grantee, 'USAGE') END);
COMMENT ON VIEW replicate.conflicts IS
    'Where a subscriber differed from the publisher, or two writers from each other, with both rows.';
