-- Tells from a subscriber's rows alone whether it has whole transactions, once each and in order.

CREATE SCHEMA auditor;

-- One query, and so one snapshot.  Returns 'balanced', what is wrong, or why it cannot tell.
CREATE FUNCTION auditor.verdict() RETURNS text
LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN EXISTS (SELECT FROM replicate.subscriber_shares) THEN 'between streams'
                    ELSE coalesce('wrong: ' || string_agg(name || ' at tick ' || c.tick, ', '), 'balanced') END
          FROM clock c, LATERAL (VALUES
               ('ledger', (SELECT count(*) = c.tick - c.closed_at AND count(*) = count(DISTINCT tick)
                                  FILTER (WHERE tick BETWEEN c.closed_at + 1 AND c.tick) FROM ledger)),
               ('account', (SELECT count(*) = 50 AND bool_and(total = 0) FROM (
                                SELECT sum(amount) FROM (SELECT id, balance FROM account
                                                         UNION ALL SELECT payer, amount FROM ledger
                                                         UNION ALL SELECT payee, -amount FROM ledger
                                                        ) entries(id, amount)
                                 WHERE id IS NOT NULL GROUP BY id) totals(total))),
               ('cheque', (SELECT count(*) = least(c.tick, 20) AND count(*) = count(*)
                                  FILTER (WHERE tick BETWEEN c.tick - 19 AND c.tick) FROM cheque)),
               ('document', (SELECT count(*) = 150 AND bool_and(revision = c.revision) FROM document)),
               ('archive', (SELECT count(*) = c.archived FROM archive))) checks(name, holds)
         WHERE holds IS NOT TRUE);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RETURN 'locked';
END
$$;

-- The server's log outlasts crashes and restores.
CREATE FUNCTION auditor.look() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE LOG 'the books of % are %', current_database(), auditor.verdict();
END
$$;
