-- What the publisher's backups hold, for sync_with_backup.

-- The archiver takes the oldest file first.  Its statistics, which a crash resets, name only the
-- last file of any kind, and checkpoints remove the status files: hence both.
CREATE FUNCTION replicate.archived_lsn() RETURNS pg_lsn
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH files AS (SELECT name COLLATE "C" FROM pg_ls_archive_statusdir()
                   UNION ALL
                   SELECT last_archived_wal || '.done' FROM pg_stat_archiver)
    SELECT (substr(segment, 9, 8) || '/0')::pg_lsn + pg_size_bytes(current_setting('wal_segment_size'))
                                                     * (('x' || substr(segment, 17, 8))::bit(32)::bigint + 1)
      FROM (SELECT max(name) FROM files
             WHERE name ~ ('^' || left(pg_walfile_name(pg_current_wal_lsn()), 8) || '[0-9A-F]{16}\.done$')
               AND name < (SELECT coalesce(min(name), 'Z') FROM files WHERE name ~ '^[0-9A-F]{24}\.ready$')
           ) last(segment)
     WHERE current_setting('archive_mode') <> 'off'
$$;

CREATE FUNCTION replicate.backed_up_lsn() RETURNS pg_lsn
LANGUAGE sql STABLE
RETURN (SELECT greatest(backup_lsn, replicate.archived_lsn()) FROM replicate.capture_settings);

CREATE FUNCTION replicate.backup_completed(lsn pg_lsn) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT replicate.fail('invalid_parameter_value', format('%L is not a position in this server''s WAL', lsn),
                          'Pass the LSN at which the backup ends, as pg_backup_stop() returns it.')
     WHERE (lsn <= pg_current_wal_insert_lsn()) IS NOT TRUE;
    UPDATE replicate.capture_settings SET backup_lsn = greatest(backup_lsn, lsn);
$$;
COMMENT ON FUNCTION replicate.backup_completed IS
    'Says that the backups hold all up to an LSN, which sync_with_backup then lets through.';
