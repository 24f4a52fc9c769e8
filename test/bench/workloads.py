"""What the race replicates: a schema, its first rows, and a backlog of changes."""

from __future__ import annotations

from typing import NamedTuple


class Workload(NamedTuple):
    schema: str
    rows: str
    changes: str
    roles: str = ""  # on both servers
    on_subscriber: str = ""  # after the first copy


def transactions(count: int, body: str, counter: str = "i") -> str:
    return f"DO $$ DECLARE k int; BEGIN FOR {counter} IN 1..{count} LOOP {body}; COMMIT; END LOOP; END $$;"


def pick(limit: int) -> str:
    return f"k := 1 + floor(random() * {limit})"


ORDERS = """CREATE TABLE orders (id bigint PRIMARY KEY, customer int NOT NULL, total numeric(12,2),
                                 placed timestamptz, status text, note text);"""
ORDER = """i, i::bigint * 7919 % 100003, i % 99991 / 100.0, '2026-01-01'::timestamptz + i * interval '1 s',
           'open', md5(i::text)"""


def orders(count: int) -> str:
    return f"INSERT INTO orders SELECT {ORDER} FROM generate_series(1, {count}) i;"


def workloads(scale: float) -> dict[str, Workload]:
    def n(count: int) -> int:
        return int(count * scale)

    tables = range(160)
    return {
        # pgbench's TPC-B transaction: hot rows beside cold ones.
        "oltp": Workload(
            """CREATE TABLE account (id int PRIMARY KEY, branch int, balance int, filler char(84));
               CREATE TABLE teller (id int PRIMARY KEY, balance int);
               CREATE TABLE branch (id int PRIMARY KEY, balance int);
               CREATE TABLE history (id int PRIMARY KEY, account int, delta int, at timestamp);""",
            f"""INSERT INTO account SELECT i, i % 10, 0, '' FROM generate_series(1, {n(1_000_000)}) i;
                INSERT INTO teller SELECT i, 0 FROM generate_series(0, 99) i;
                INSERT INTO branch SELECT i, 0 FROM generate_series(0, 9) i;""",
            transactions(n(200_000), f"""{pick(n(1_000_000))};
                UPDATE account SET balance = balance + i % 100 WHERE id = k;
                UPDATE teller SET balance = balance + i % 100 WHERE id = k % 100;
                UPDATE branch SET balance = balance + i % 100 WHERE id = k % 10;
                INSERT INTO history VALUES (i, k, i % 100, now())"""),
        ),
        "single_inserts": Workload(ORDERS, "", transactions(n(500_000), f"INSERT INTO orders VALUES ({ORDER})")),
        # No hot rows, and a secondary index: compaction has little to win.
        "scattered": Workload(
            ORDERS + "CREATE INDEX ON orders (customer);",
            orders(n(1_000_000)),
            transactions(n(150_000), f"""
                {pick(n(1_000_000))}; UPDATE orders SET customer = customer + 1 WHERE id = k;
                {pick(n(1_000_000))}; UPDATE orders SET note = md5(note) WHERE id = k;
                {pick(n(1_000_000))}; DELETE FROM orders WHERE id = k;
                INSERT INTO orders (id, customer) VALUES ({n(1_000_000)} + i, k)"""),
        ),
        "many_tables": Workload(
            "".join(f"CREATE TABLE t{t} (id int PRIMARY KEY, hits int, note text);" for t in tables),
            "".join(f"INSERT INTO t{t} SELECT i, 0, md5(i::text) FROM generate_series(1, 5000) i;" for t in tables),
            transactions(n(2000), "; COMMIT; ".join(
                f"{pick(5000)}; UPDATE t{t} SET hits = hits + 1 WHERE id = k" for t in tables)),
        ),
        "bulk_insert": Workload(ORDERS, "", orders(n(2_000_000))),
        "bulk_update": Workload(ORDERS, orders(n(1_000_000)), "UPDATE orders SET status = 'paid';"),
        "bulk_delete": Workload(ORDERS, orders(n(2_000_000)), "DELETE FROM orders WHERE id % 4 > 0;"),
        # Out-of-line values: written once, then left alone by an update.
        "documents": Workload(
            "CREATE TABLE document (id int PRIMARY KEY, revision int, body jsonb);",
            "",
            transactions(n(20_000), """
                INSERT INTO document SELECT i, 1, jsonb_object_agg('field' || f, md5((i * f)::text))
                  FROM generate_series(1, 120) f;
                UPDATE document SET revision = revision + 1 WHERE id = i / 2"""),
        ),
        # No changes: the first copy is what is timed.
        "snapshot": Workload(
            ORDERS + "CREATE INDEX ON orders (customer); CREATE INDEX ON orders (note);", orders(n(3_000_000)), ""
        ),
    }
