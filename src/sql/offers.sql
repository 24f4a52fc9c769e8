-- What subscriptions see of a publication, whether it is this database's or a remote publisher's.

-- ignores_rows says that the subscriber is not meant to have as many rows as the publisher.
CREATE FUNCTION replicate.offered_articles(publication int) RETURNS SETOF replicate.offered_article
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT t.id, t.relid, replicate.qualified_name(t.relid), t.target, t.version, t.init,
           replicate.has_parameters((t.options).filter) OR t.relid = ANY (f.family),
           ('ignore' IN ((t.options).on_insert, (t.options).on_delete)) IS TRUE
      FROM (SELECT ARRAY(SELECT replicate.join_family(publication, ARRAY(
                SELECT relid FROM replicate.article_settings
                 WHERE publication_id = publication AND replicate.has_parameters((options).filter))))
            OFFSET 0) f(family), replicate.published t
     WHERE t.publication_id = publication AND t.target IS NOT NULL
    UNION ALL
    SELECT id, relid, name, target, version, init, has_parameters, ignores_rows
      FROM replicate.remote_articles WHERE publication_id = publication;
END;

CREATE FUNCTION replicate.articles_under(terms replicate.terms)
RETURNS TABLE (id bigint, relid oid, target text, name_stamp bigint, init text, has_parameters boolean)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT a.id, a.relid, a.target, hashtextextended(a.target COLLATE "C", a.id),
           CASE WHEN a.id <= (terms).last_initial_article THEN (terms).init ELSE a.init END, a.has_parameters
      FROM replicate.offered_articles((terms).publication) a;
END;

CREATE VIEW replicate.agent_articles WITH (security_invoker) AS
SELECT s.id AS subscription, a.*
  FROM replicate.subscription_settings s,
       replicate.articles_under(ROW(s.publication_id, s.init, s.last_initial_article)) a;

-- Cheaper than offered_articles().
CREATE VIEW replicate.offered_tables AS
SELECT publication_id, relid::oid, id, replicate.qualified_name(relid) AS name FROM replicate.publication_tables
UNION ALL
SELECT publication_id, relid, id, name FROM replicate.remote_articles;

CREATE FUNCTION replicate.last_article(publication int) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT coalesce(max(id), 0) FROM replicate.offered_tables WHERE publication_id = publication);

CREATE FUNCTION replicate.table_name(publication int, table_id oid) RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN CASE replicate.publisher_of(publication) WHEN 0 THEN table_id::regclass::text
       ELSE (SELECT name FROM replicate.remote_articles WHERE (publication_id, relid) = (publication, table_id)) END;

-- The link to a remote publisher has a superuser's rights there.
CREATE FUNCTION replicate.require_publisher_rights(publisher int) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('insufficient_privilege', 'permission denied for the tables of a remote publisher',
                          'Ask a superuser.')
     WHERE publisher <> 0 AND NOT replicate.caller_is_superuser()
$$;

-- Servers that agree in this read and evaluate a filter of built-in parts alike.
CREATE FUNCTION replicate.filter_dialect() RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws(' ', current_setting('server_version_num')::int / 10000, datcollate, datctype,
                     pg_database_collation_actual_version(oid), datlocprovider,
                     to_jsonb(d) ->> 'daticulocale', to_jsonb(d) ->> 'datlocale', to_jsonb(d) ->> 'daticurules')
      FROM pg_database d WHERE datname = current_database()
$$;

/*
 * asked_columns are those that a filter reads, if only the remote publisher can evaluate it.  One of
 * theirs that is evaluated here reaches only built-in code, and gets a role without rights.
 */
CREATE FUNCTION replicate.options_of_version(source int, version bigint)
RETURNS TABLE (target text, scope text, columns int2[], filter text, owner oid, join_parent oid,
               on_insert text, on_update text, on_delete text, asked_columns int2[])
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT (o).target, (o).scope, (o).columns, filter, owner, (o).join_parent, (o).on_insert, (o).on_update,
           (o).on_delete, asked
      FROM (SELECT options, (options).filter, (options).owner, NULL
              FROM replicate.article_versions WHERE source = 0 AND id = version
            UNION ALL
            SELECT options,
                   replace((options).filter, format(':funcid %s ', parameter),
                           format(':funcid %s ', 'replicate.parameter(text)'::regprocedure::oid)),
                   'pg_database_owner'::regrole,
                   CASE WHEN dialect IS DISTINCT FROM replicate.filter_dialect()
                        THEN replicate.filtered_columns((options).filter) END
              FROM replicate.remote_versions WHERE (publisher, id) = (source, version)) v(o, filter, owner, asked)
$$;
