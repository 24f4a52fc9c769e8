-- A small tool hire shop, with the features of a typical application's schema.

CREATE TYPE tool_grade AS ENUM ('hobby', 'trade', 'heavy-duty');
CREATE DOMAIN model_year AS integer CHECK (VALUE BETWEEN 1950 AND 2100);
CREATE DOMAIN "größe" AS bigint;

CREATE FUNCTION last_updated() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.last_update := clock_timestamp();
    RETURN NEW;
END
$$;

CREATE FUNCTION append_item(list text, item text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT concat_ws(', ', list, item) $$;

CREATE AGGREGATE comma_list(text) (SFUNC = append_item, STYPE = text);

-- A store has a manager, who works at a store.
CREATE TABLE store (
    store_id serial PRIMARY KEY,
    town text NOT NULL,
    manager_id integer NOT NULL UNIQUE,
    last_update timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE staff (
    staff_id serial PRIMARY KEY,
    store_id integer NOT NULL REFERENCES store,
    name text NOT NULL,
    photo bytea,
    last_update timestamptz NOT NULL DEFAULT now()
);

ALTER TABLE store ADD FOREIGN KEY (manager_id) REFERENCES staff DEFERRABLE INITIALLY DEFERRED;

CREATE SEQUENCE customer_number START 1001;

CREATE TABLE customer (
    customer_id integer PRIMARY KEY DEFAULT nextval('customer_number'),
    store_id integer NOT NULL REFERENCES store ON UPDATE CASCADE,
    name text NOT NULL,
    email varchar(80),
    active boolean NOT NULL DEFAULT true,
    last_update timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX customer_email ON customer (lower(email)) WHERE active;

CREATE TABLE tool (
    tool_id serial PRIMARY KEY,
    title text NOT NULL,
    description text,
    grade tool_grade NOT NULL DEFAULT 'hobby',
    built model_year,
    weight "größe",
    daily_rate numeric(6, 2) NOT NULL CHECK (daily_rate > 0),
    extras text[],
    fulltext tsvector NOT NULL,
    last_update timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX tool_fulltext ON tool USING gist (fulltext);
CREATE TRIGGER index_words BEFORE INSERT OR UPDATE ON tool FOR EACH ROW
    EXECUTE FUNCTION tsvector_update_trigger('fulltext', 'pg_catalog.english', 'title', 'description');

CREATE TABLE rental (
    rental_id serial PRIMARY KEY,
    tool_id integer NOT NULL REFERENCES tool,
    customer_id integer NOT NULL REFERENCES customer ON UPDATE CASCADE ON DELETE RESTRICT,
    taken timestamptz NOT NULL,
    returned timestamptz,
    last_update timestamptz NOT NULL DEFAULT now(),
    UNIQUE (tool_id, taken)
);
CREATE INDEX rental_customer ON rental (customer_id);

CREATE TABLE payment (
    payment_id serial,
    rental_id integer NOT NULL REFERENCES rental,
    staff_id integer NOT NULL REFERENCES staff,
    amount numeric(7, 2) NOT NULL,
    payment_date date NOT NULL,
    PRIMARY KEY (payment_date, payment_id)
) PARTITION BY RANGE (payment_date);
CREATE TABLE payment_2024_01 PARTITION OF payment FOR VALUES FROM ('2024-01-01') TO ('2024-02-01');
CREATE TABLE payment_2024_02 PARTITION OF payment FOR VALUES FROM ('2024-02-01') TO ('2024-03-01');
CREATE TABLE payment_2024_03 PARTITION OF payment FOR VALUES FROM ('2024-03-01') TO ('2024-04-01');
CREATE INDEX payment_rental ON payment (rental_id);

CREATE TRIGGER last_updated BEFORE UPDATE ON store FOR EACH ROW EXECUTE FUNCTION last_updated();
CREATE TRIGGER last_updated BEFORE UPDATE ON staff FOR EACH ROW EXECUTE FUNCTION last_updated();
CREATE TRIGGER last_updated BEFORE UPDATE ON customer FOR EACH ROW EXECUTE FUNCTION last_updated();
CREATE TRIGGER last_updated BEFORE UPDATE ON tool FOR EACH ROW EXECUTE FUNCTION last_updated();
CREATE TRIGGER last_updated BEFORE UPDATE ON rental FOR EACH ROW EXECUTE FUNCTION last_updated();

CREATE FUNCTION open_rentals(who integer) RETURNS SETOF rental
LANGUAGE sql STABLE AS $$
    SELECT * FROM public.rental WHERE customer_id = who AND returned IS NULL
$$;

CREATE FUNCTION best_customers(at_least numeric) RETURNS SETOF customer
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = public, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT c.* FROM customer c JOIN rental USING (customer_id) JOIN payment USING (rental_id)
    GROUP BY c.customer_id HAVING sum(amount) >= at_least;
END
$$;
REVOKE EXECUTE ON FUNCTION best_customers FROM PUBLIC;

CREATE VIEW customer_tools AS
SELECT c.customer_id, c.name, comma_list(t.title ORDER BY t.title) AS tools
FROM customer c JOIN rental r USING (customer_id) JOIN tool t USING (tool_id)
GROUP BY c.customer_id;

CREATE VIEW sales AS
SELECT s.town, t.grade, p.amount
FROM payment p JOIN rental r USING (rental_id) JOIN tool t USING (tool_id)
JOIN staff f USING (staff_id) JOIN store s USING (store_id);

BEGIN;
INSERT INTO store (town, manager_id) VALUES ('Ashby', 1), ('Zürich', 2);
INSERT INTO staff (store_id, name, photo) VALUES (1, 'Ines', '\x89504e47'), (2, 'Jörg', NULL);
COMMIT;

INSERT INTO customer (store_id, name, email)
SELECT 1 + n % 2, 'Customer ' || n, 'c' || n || '@example.com' FROM generate_series(1, 20) n;

INSERT INTO tool (title, description, grade, built, weight, daily_rate, extras) VALUES
    ('Drill', 'Bores holes in bricks', 'hobby', 2019, 1800, 6.50, '{case,"spare bits"}'),
    ('Sander', 'Smooths wooden floors', 'trade', 2021, 32000, 28.00, '{}'),
    ('Digger', 'Digs narrow trenches', 'heavy-duty', 2016, 950000, 120.00, NULL),
    ('Ladder', NULL, 'hobby', NULL, 9000, 4.25, '{feet}');

INSERT INTO rental (tool_id, customer_id, taken, returned)
SELECT 1 + n % 4, 1001 + n % 20, timestamptz '2024-01-01 09:00+00' + n * interval '24 hours',
       CASE WHEN n <= 80 THEN timestamptz '2024-01-02 08:00+00' + n * interval '24 hours' END
FROM generate_series(1, 85) n;

INSERT INTO payment (rental_id, staff_id, amount, payment_date)
SELECT rental_id, 1 + rental_id % 2, daily_rate, date '2024-01-01' + rental_id
FROM rental JOIN tool USING (tool_id) ORDER BY rental_id;

CREATE MATERIALIZED VIEW sales_by_grade AS SELECT grade, sum(amount) AS total FROM sales GROUP BY grade;
CREATE UNIQUE INDEX sales_by_grade_key ON sales_by_grade (grade);
