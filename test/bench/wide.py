"""Further workloads for the race: keys, types and tables of other kinds."""

from __future__ import annotations

from workloads import ORDER, ORDERS, Workload, orders, pick, transactions


def churn(rows: int, columns: str, values: str, match: str, change: str, more: str = "") -> Workload:
    """Updates, deletes and inserts in small transactions. values is a row for i; match finds that for k."""
    return Workload(
        f"CREATE TABLE t ({columns});{more}",
        f"INSERT INTO t SELECT {values} FROM generate_series(1, {rows}) i;",
        transactions(rows // 4, f"""
            {pick(rows)}; UPDATE t SET {change} WHERE {match};
            {pick(rows)}; DELETE FROM t WHERE {match};
            INSERT INTO t SELECT {values} FROM (SELECT {rows} + turn AS i) s""", counter="turn"),
    )


def wide_workloads(scale: float) -> dict[str, Workload]:
    rows = int(400_000 * scale)
    plain = ("id int PRIMARY KEY, n int, note text", "i, 0, md5(i::text)", "id = k", "n = n + 1")
    types = churn(
        rows, "id int PRIMARY KEY, mood mood, tags text[], marks int[], span int4range, spot spot",
        "i, 'calm', ARRAY['a' || i, 'b'], ARRAY[i, i + 1, i + 2], int4range(i, i + 9), ROW(i, 'here')::spot",
        "id = k", "mood = 'glad', marks = marks || k")
    swaps = Workload(
        "CREATE TABLE t (id int PRIMARY KEY, seat int UNIQUE);",
        f"INSERT INTO t SELECT i, i FROM generate_series(1, {rows}) i;",
        transactions(rows // 8, """
            UPDATE t SET seat = NULL WHERE id = 2 * i; UPDATE t SET seat = 2 * i WHERE id = 2 * i - 1;
            UPDATE t SET seat = 2 * i - 1 WHERE id = 2 * i"""))
    return {
        "uuid_keys": churn(rows, "id uuid PRIMARY KEY, n int, note text", "md5(i::text)::uuid, 0, md5(i::text)",
                           "id = md5(k::text)::uuid", "n = n + 1"),
        "text_keys": churn(rows, "id text PRIMARY KEY, n int, note text", "'customer/' || i, 0, md5(i::text)",
                           "id = 'customer/' || k", "n = n + 1"),
        "composite_keys": churn(rows, "tenant bigint, id int, n int, note text, PRIMARY KEY (tenant, id)",
                                "i % 7, i, 0, md5(i::text)", "(tenant, id) = (k % 7, k)", "n = n + 1"),
        "text_types": types._replace(
            schema="CREATE TYPE mood AS ENUM ('calm', 'glad'); CREATE TYPE spot AS (x int, name text);" + types.schema),
        "200_columns": churn(rows // 4, "id int PRIMARY KEY" + "".join(f", c{c} int" for c in range(200)),
                             "i" + "".join(f", i + {c}" for c in range(200)), "id = k", "c7 = c7 + 1"),
        "partitions": churn(rows, *plain)._replace(
            schema=f"CREATE TABLE t ({plain[0]}) PARTITION BY HASH (id);" + "".join(
                f"CREATE TABLE t{p} PARTITION OF t FOR VALUES WITH (MODULUS 256, REMAINDER {p});"
                for p in range(256))),
        "keyless": churn(rows, "id int, n int, note text", *plain[1:],
                         "CREATE INDEX ON t (id); ALTER TABLE t REPLICA IDENTITY FULL;"),
        "swapped_values": swaps,
        "swapped_parents": swaps._replace(schema=swaps.schema + "CREATE TABLE child (id int REFERENCES t);"),
        "restricted": churn(rows, *plain, "ALTER TABLE t ADD CHECK (n >= 0), OWNER TO owner;")._replace(
            roles="CREATE ROLE owner;"),
        "triggers": churn(rows, *plain)._replace(on_subscriber="""
            CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
            CREATE TRIGGER pass AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION pass();
            ALTER TABLE t ENABLE REPLICA TRIGGER pass;"""),
        # Rows that are gone already are the conflict that every system gets past.
        "conflicts": Workload(
            ORDERS, orders(rows),
            transactions(rows // 4, f"""DELETE FROM orders WHERE id = i;
                UPDATE orders SET status = 'paid' WHERE id = {rows // 2} + i"""),
            on_subscriber=f"DELETE FROM orders WHERE id % 100 = 0 AND id <= {rows // 4};"),
        # The peers do not replicate it.
        "frequent_ddl": Workload(ORDERS, "", transactions(rows // 2, f"""
            INSERT INTO orders VALUES ({ORDER});
            IF i % 1000 = 0 THEN EXECUTE format('ALTER TABLE orders ALTER note SET DEFAULT %L', i); END IF""")),
    }
