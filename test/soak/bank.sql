-- The publisher's tables, and the transactions that write them.  books.sql has what they keep true.

-- Each transaction ends by advancing the clock, so ticks are in commit order.  Each begins with a
-- lock on table account, so none deadlocks with DDL.
CREATE TABLE clock (id int PRIMARY KEY, tick bigint, closed_at bigint, revision int, archived int);
INSERT INTO clock VALUES (1, 0, 0, 0, 0);

-- With no key and no updates, nothing that comes later can cover up a wrong delivery.
CREATE TABLE ledger (tick bigint, payer int, payee int, amount int);

CREATE TABLE account (id int PRIMARY KEY, balance bigint NOT NULL, rating int, photo text);
ALTER TABLE account ALTER photo SET STORAGE EXTERNAL;
INSERT INTO account SELECT n, 0, n, CASE WHEN n <= 5 THEN repeat(n::text, 3000) END
  FROM generate_series(1, 50) n;

CREATE TABLE cheque (tick bigint PRIMARY KEY, number int UNIQUE, payer int REFERENCES account);

-- A revision is large enough, and the keys are far enough apart, to be divided among streams.
CREATE TABLE document (id int PRIMARY KEY, revision int, body text);
INSERT INTO document SELECT n * 1000, 0, repeat('text ', 200) FROM generate_series(1, 150) n;

CREATE TABLE archive (id serial PRIMARY KEY, body text);

-- The load leaves this one alone.
CREATE TABLE branch (id int PRIMARY KEY, name text);
INSERT INTO branch SELECT n, 'branch ' || n FROM generate_series(1, 50) n;

-- These schemas are not published.
CREATE SCHEMA annex;
CREATE SCHEMA teller;

CREATE FUNCTION teller.post(payer int, payee int, amount int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    this_tick bigint;
BEGIN
    UPDATE clock SET tick = tick + 1 RETURNING tick INTO this_tick;
    INSERT INTO ledger VALUES (this_tick, payer, payee, amount);
    DELETE FROM cheque WHERE tick = this_tick - 20;
    INSERT INTO cheque VALUES (this_tick, this_tick % 20, payer);
END
$$;

-- A crash can take back a transaction that was not flushed, although others have seen it.
CREATE FUNCTION teller.transfer(payer int, payee int, amount int) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', (amount % 2 = 0)::text, true);
    PERFORM FROM account WHERE id IN (payer, payee) ORDER BY id FOR NO KEY UPDATE;
    UPDATE account SET balance = balance - amount WHERE id = payer;
    BEGIN
        UPDATE account SET balance = 0 WHERE id = payee AND amount % 10 = 0;
        RAISE no_data_found;
    EXCEPTION WHEN no_data_found THEN
        UPDATE account SET balance = balance + amount WHERE id = payee;
    END;
    PERFORM teller.post(payer, payee, amount);
END
$$;

CREATE FUNCTION teller.revise() RETURNS void
LANGUAGE sql AS $$
    LOCK account IN ROW SHARE MODE;
    SELECT FROM document WHERE id = 1000 FOR UPDATE;
    UPDATE document SET revision = revision + 1;
    UPDATE clock SET revision = revision + 1;
    SELECT teller.post(NULL, NULL, 0);
$$;

-- Of each kilobyte, about a quarter does not compress.
CREATE FUNCTION teller.file_away(kilobytes int) RETURNS void
LANGUAGE sql AS $$
    LOCK account IN ROW SHARE MODE;
    INSERT INTO archive (body)
    SELECT rpad(encode(sha512(uuid_send(gen_random_uuid())) || sha512(int4send(n)), 'hex'), 1000)
      FROM generate_series(1, kilobytes) n;
    UPDATE clock SET archived = archived + kilobytes;
    SELECT teller.post(NULL, NULL, 0);
$$;

-- Keeps the tables small.  It destroys the evidence, so the subscribers must have been checked.
CREATE FUNCTION teller.close_books() RETURNS void
LANGUAGE sql AS $$
    LOCK account IN EXCLUSIVE MODE;
    UPDATE account SET balance = 0;
    UPDATE clock SET closed_at = tick, archived = 0;
    TRUNCATE ledger, archive;
$$;
