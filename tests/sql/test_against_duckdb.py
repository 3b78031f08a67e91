"""Random queries give the same rows through rtd as in a plain DuckDB that holds the same tables.

rtd prunes by filters, narrows scans by joins, looks up keys and renames tables, and none of that may show.
`RTD_FUZZ_ROUNDS=10` runs ten times as many.
"""

import math
import os
import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

import rtd
from rtd.sql import Caller, Statement, narrowing, query, sources
from tests.sql.conftest import collect

pytestmark = pytest.mark.sql

ROUNDS = 6 * int(os.environ.get("RTD_FUZZ_ROUNDS", "1"))
IDS = 120
ZONE = "Asia/Kolkata"
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "p": pa.int32(),
        "k": pa.int16(),
        "s": pa.string(),
        "f": pa.float64(),
        "m": pa.decimal128(9, 1),
        "d": pa.date32(),
        "t": pa.timestamp("us"),
        "z": pa.timestamp("ms", "UTC"),
        "r": pa.struct({"k": pa.int64(), "n": pa.int64()}),
    }
)
TABLES = {
    "keyed": {"primary_key": ["id"], "options": {"bucket": 3, "deletion-vectors.enabled": "true"}},
    "overlapping": {"primary_key": ["id"], "options": {"bucket": 1, "deletion-vectors.enabled": "false"}},
    "shop.keyed": {"primary_key": ["id", "p"], "partition_by": ["p"], "options": {"bucket": 1}},
    "merging": {"primary_key": ["id"], "options": {"bucket": 2, "merge-engine": "partial-update"}},
    "appended": {"partition_by": ["p"]},
}
CONSTANTS = {
    "id": ["3", "40", "41.5", "'7'", "99999999999"],
    "p": ["0", "1", "2"],
    "k": ["0", "5", "17", "70000", "5.0", "null"],
    "s": ["'a5'", "'A5'", "''", "'é7'", "'a5 '"],
    "f": ["'nan'::double", "0.0", "'-0.0'::double", "5", "'inf'::double"],
    "m": ["5", "5.05", "17.0"],
    "d": ["'2024-01-02'", "timestamp '2024-01-02 01:00'", "timestamptz '2024-01-01 18:30Z'", "'infinity'"],
    "t": ["'2024-01-02'", "timestamptz '2024-01-02 00:00Z'", "date '2024-01-03'", "'-infinity'"],
    "z": ["'2024-01-02 05:30'", "'2024-01-02 00:00:00.0005Z'", "date '2024-01-03'", "timestamp '2024-01-02 05:30'"],
    "r.k": ["5", "17"],
}
COMPARABLE = [["id", "id", "k", "k", "p"], ["id", "k", "m", "f", "r.k"], ["s"], ["d", "t", "z"], ["z"], ["f"]]

# In these, {a} and {b} are tables, {on} joins x to y, and {x} and {y} are conditions on one of them.
SHAPES = [
    "select id, s, f from {a} x where {x}",
    "select x.id, y.id from {a} x {join} {b} y on {on} where {x}",
    "select x.id, y.id from {a} x {join} {b} y on {on} and {x} where {y}",
    "select x.id, y.id from {a} x {join} {b} y on {on} and {y}",
    "select x.id, y.id from {a} x, {b} y where {on} and ({x} or {y})",
    "select x.id from {a} x {filtering} {b} y on {on} and {y} where {x}",
    "select x.id, y.id, w.id from {a} x {join} {b} y on {on} and {y} {join} {c} w on w.id = y.k where {x}",
    "select x.id, y.id, w.id from {c} w {join} ({a} x {join} {b} y on {on}) on w.k = y.id and w.p = 1 where {x}",
    "select x.id, y.id, w.id from {a} x {join} {b} y on {on} and {x}, {c} w where w.k = y.id and w.id < 9",
    "select k, x.id, y.id from {a} x {join} {b} y using (k) where {x}",
    "select id, x.k, y.k, w.k from {a} x {join} {b} y using (id) {join} {c} w using (id) where {y}",
    "select id, p from {a} x natural {join} (select id, p from {b} y where {y})",
    "select x.id, y.id from {a} x asof {sided} {b} y on x.p = y.p and x.k >= y.id where {y}",
    "select id from {a} x where {x} and k {negation} in (select id from {b} y where {y})",
    "select id from {a} x where id in (select k from {b} y where {y} order by all limit 5) or {x}",
    "select id from {a} x where id in (select k from {b} y where {y} and x.p = y.p group by rollup (k))",
    "select id from {a} x where {negation} exists (from {b} y where {on} and {y})",
    "select id, (select count(*) from {b} y, {c} w where {on} and y.k = w.id and {y}) from {a} x where {x}",
    "select x.id, n from {a} x, lateral (select max(y.id) n from {b} y where {on}) where {x}",
    "with w as {materialized} (from {a}) select x.id, y.id from w x {join} w y on {on} and {y} where {x}",
    "with w as {materialized} (select x.* from {a} x join {b} y on {on}) "
    "select id from w x where {x} union all select -id from w y where {y}",
    "with keyed as (from keyed x where {x}) select x.id, y.id from keyed x join {b} y on {on}",
    "with recursive r (n) as (select id from {a} x where {x} union "
    "select y.k::bigint from r, {a} x, {b} y where x.id = n and x.k = y.id and {y}) from r",
    "select k from {a} x where {x} {combination} select k from {a} y where {y}",
    "select x.id, y.id from {a} x {join} {b} y on {on} where {y} order by all limit 7 offset 2",
    "select count(*) from (select 1 from {a} x join {b} y on {on} where {x} limit 20)",
    "select id from (from {a} order by id, k, s, f, m, d, t, z, r limit 30) x where {x}",
    "select id, n from (select *, count(*) over (partition by p) n from {a}) x where {x}",
    "select id from {a} x qualify count(*) over (partition by k) > 1 and {x}",
    "select x.id, y.id from {a} x join {b} y on {on} qualify rank() over (partition by x.p order by y.id) = 1",
    "select count(*) from (from {a} using sample 10 rows) x left join (select distinct id from {b}) using (id)",
    "select x.id, y.id from {a} x tablesample bernoulli (100 percent) join {b} y on {on} where {y}",
    "select keyed.id, appended.id from appended keyed join keyed appended on keyed.k = appended.id and keyed.p = 1",
    "select shop.keyed.id, y.id from shop.keyed join {b} y on shop.keyed.id = y.k where {y}",
    "with keyed as (from {a} x where {x}) select id from shop.keyed "
    "where exists (from keyed where keyed.k = shop.keyed.id)",
    "select x.i, y.id from {a} x (i, k, id) join {b} y on x.id = y.id and x.k = y.p where {y}",
    "select r.n, y.id from {a} x join (select id, k, p from {b}) y on r.k = y.id where {x}",
    "select r.id, y.id from {a} r join {b} y on r.k = y.id and r.p = 1 where {y}",
    "select id, (select count(*) from {b} y, keys where r.k = n and {y}) from {a} r",
    "select x.id, n from {a} x, keys, (select 5 k) u {merging} (select 5 k) v using (k) where k = n and {x}",
    "select k + 1 as id, y.n from {a} x, (select id as n from {b} y where {y}) y where id = n",
    "select p, count(*), count(distinct k) from {a} x where {x} group by cube (p) having p is distinct from 1",
    "select nullif((select count(*) from {a} x where {x}), (select count(*) from {a} y where {y}))",
]
WORDS = {
    "a": list(TABLES),
    "b": list(TABLES),
    "c": list(TABLES),
    "join": ["join", "join", "left join", "right join", "full join"],
    "sided": ["join", "left join"],
    "merging": ["join", "asof join", "semi join"],
    "filtering": ["semi join", "anti join"],
    "negation": ["", "not"],
    "materialized": ["", "materialized", "not materialized"],
    "combination": ["union", "union all", "except", "intersect all"],
}


def random_row(generator, key):
    def some(convert):
        return None if generator.random() < 0.15 else convert(generator.randrange(30))

    return {
        "id": key,
        "p": key % 3,
        "k": some(int),
        "s": some(lambda n: generator.choice("aAé") + str(n)),
        "f": some(lambda n: generator.choice([float(n), float(n), math.nan, -0.0, math.inf])),
        "m": some(Decimal),
        "d": some(lambda n: date(2024, 1, 1) + timedelta(n // 4)),
        "t": some(lambda n: datetime(2024, 1, 1) + timedelta(hours=6 * n)),
        "z": some(lambda n: datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=6 * n, minutes=30 * (n % 2))),
        "r": some(lambda n: {"k": n, "n": -n}),
    }


async def fill(db, generator, name):
    """Write a table in rounds that overwrite each other, the last into memory, and return the rows that it holds."""
    table = await db.create_table(name, SCHEMA, **TABLES[name])
    held = {}
    for turn, count in enumerate([90, 30, 30, 20]):
        rows = [random_row(generator, key) for key in generator.sample(range(IDS), count)]
        if name == "appended":  # ASOF would be free to choose among rows with one id.
            rows = [row for row in rows if row["id"] not in held]
        await table.write(pa.Table.from_pylist(rows, SCHEMA), **({"ack": "committed"} if turn < 3 else {}))
        for row in rows:
            earlier = held.get(row["id"], {}) if name == "merging" else {}
            held[row["id"]] = {column: earlier.get(column) if value is None else value for column, value in row.items()}
        if turn and name not in ("appended", "merging"):
            gone = [held.pop(key) for key in generator.sample(sorted(held), 5)]
            await table.delete([{column: row[column] for column in TABLES[name]["primary_key"]} for row in gone])
    return pa.Table.from_pylist(list(held.values()), SCHEMA)


def random_condition(generator, alias, depth=2):
    if depth and generator.random() < 0.4:
        one, other = (random_condition(generator, alias, depth - 1) for _ in range(2))
        return generator.choice([f"({one} and {other})", f"({one} or {other})", f"(not {one})"])
    name = generator.choice([*CONSTANTS, "id", "k"])
    one, other = generator.choices(CONSTANTS[name], k=2)
    column = f"{alias}.{name}" + generator.choice(["", " collate nocase", " collate noaccent"] if name == "s" else [""])
    tests = [f"{operator} {one}" for operator in ("=", "<>", "<", "<=", ">", ">=", "is not distinct from")]
    tests += [f"in ({one}, {other})", f"not in ({one}, {other})", f"between {one} and {other}", "is null"]
    return f"({column} {generator.choice(tests)})"


def random_equality(generator):
    one, other = generator.choices(generator.choice([*COMPARABLE, COMPARABLE[0], COMPARABLE[0]]), k=2)
    collation = generator.choice(["", " collate nocase"]) if one == "s" else ""
    equality = f"x.{one}{collation} {generator.choice(['=', '=', '=', 'is not distinct from'])} y.{other}"
    return generator.choice([equality] * 4 + [f"({equality} or x.id = y.k)", f"{equality} and x.p = y.p"])


def random_query(generator, shape):
    words = {name: generator.choice(choices) for name, choices in WORDS.items()}
    conditions = {alias: random_condition(generator, alias) for alias in "xy"}
    return shape.format(on=random_equality(generator), **words, **conditions)


def as_bag(table):
    return Counter(map(repr, zip(*(column.to_pylist() for column in table.columns), strict=True)))


@pytest.mark.parametrize("is_large", [False, True])
async def test_random_queries_give_what_duckdb_gives_on_its_own_tables(db, sql, monkeypatch, is_large):
    # Small tables are taken the ways of large ones, which keeps the test quick.
    monkeypatch.setattr(narrowing, "_NARROWED_ROWS_MIN", 1)
    if is_large:
        monkeypatch.setattr(narrowing, "_LISTED_KEYS_MAX", 4)
        monkeypatch.setattr(sources, "_TESTED_ROWS_MAX", 0)
        monkeypatch.setattr(query, "_SMALL_ROWS_MAX", 150)
    generator = random.Random(is_large)
    reference = duckdb.connect(config={"threads": 1})
    reference.execute(f"create schema shop; set TimeZone = '{ZONE}'")
    for name in TABLES:
        reference.register("given", await fill(db, generator, name)).execute(f"create table {name} as from given")
    keys = pa.table({"n": [5, 7, None, 17]})
    await (await db.create_table("keys", keys.schema)).write(keys)
    reference.register("keys", keys)

    answered = Counter()
    wrong = []
    for shape in SHAPES * ROUNDS:
        text = random_query(generator, shape)
        try:
            expected = as_bag(reference.sql(text).to_arrow_table())
        except duckdb.Error:  # Such as a constant that its column's type cannot hold.
            continue
        try:
            if as_bag(await collect(sql, Statement(text), Caller(time_zone=ZONE))) != expected:
                wrong.append(text)
        except rtd.RtdError as error:
            wrong.append(f"{text}: {error}")
        answered[shape] += bool(expected)
    assert not wrong, "\n".join(wrong)
    assert [shape for shape in SHAPES if not answered[shape]] == []
