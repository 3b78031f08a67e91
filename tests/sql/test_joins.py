"""A join narrows the scan of its large side, and never changes its answer by that."""

import random
from datetime import date, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from rtd.sql import Statement
from tests.sql.conftest import collect

ROWS = 400_000


@pytest.fixture
async def events(db):
    """Four buckets of four row groups each, and a small table that names some of their rows."""
    rows = pa.table({"id": pa.array(range(ROWS)), "part": pa.array(range(ROWS), pa.int32())})
    table = await db.create_table("events", rows.schema, primary_key=["id"])
    await table.write(rows, ack="committed")
    picks = await db.create_table("picks", {"event": "INT", "kind": "STRING"})
    kinds = {"few": [5, 70, None], "many": range(1000, 4000), "far": [ROWS - 1]}
    await picks.write([{"event": event, "kind": kind} for kind, ids in kinds.items() for event in ids])


async def test_a_join_to_few_keys_reads_few_rows(events, ask, sql, scans):
    def rows_read():
        read = sum(scan.report.rows_read for _, columns, scan in scans if {"id", "part"} & {*columns})
        scans.clear()
        return read

    assert await ask("select sum(part) from events join picks on id = event where kind = ?", ["few"]) == [(75,)]
    assert rows_read() == 0, "whole keys are looked up"
    assert await ask("select sum(part) from events where id in (select event from picks where kind = 'few')") == [(75,)]
    assert rows_read() == 0
    given = Statement("select part from s left join events using (id)", given={"s": pa.table({"id": [9, -1]})})
    assert (await collect(sql, given))["part"].to_pylist() == [9, None]
    assert rows_read() == 0
    assert await ask("select sum(id) from events e, picks p where e.part = p.event and p.kind = 'few'") == [(75,)]
    assert 0 < rows_read() < ROWS / 3, "a list of keys leads to its row groups"
    assert await ask("select count(*) from events join picks on id = event where kind = 'many'") == [(3000,)]
    assert 0 < rows_read() < ROWS / 3, "so does a range of keys"
    assert await ask("select count(*) from events join picks on id = event where kind = 'none'") == [(0,)]
    assert rows_read() == 0
    assert await ask("select count(*) from events where part < 10") == [(10,)]
    assert 0 < rows_read() < ROWS / 3, "so does a filter that is left to DuckDB"
    assert await ask("select count(*) from events left join picks on id = event and kind = 'few'") == [(ROWS,)]
    assert rows_read() == ROWS


def random_table(generator, size, keys):
    values = [None if generator.random() < 0.1 else generator.randrange(keys) for _ in range(size)]

    def column(convert, kind):
        return pa.array([None if value is None else convert(value) for value in values], kind)

    return pa.table(
        {
            "id": range(size),
            "k": column(int, generator.choice([pa.int16(), pa.int64()])),
            "s": column(str, pa.string()),
            "d": column(lambda value: date(2020, 1, 1) + timedelta(value), pa.date32()),
            "m": column(lambda value: Decimal(value) / 10, pa.decimal128(9, generator.choice([1, 2]))),
            "v": [generator.randrange(8) for _ in range(size)],
        }
    )


def random_join(generator):
    def equality(one, other):
        left, right = generator.choice(["k k", "k id", "id k", "id id", "s s", "d d", "m m"]).split()
        return f"{one}.{left} = {other}.{right}"

    def test(alias):
        return generator.choice([f"{alias}.v = 1", f"{alias}.id < 20", f"{alias}.k is null", "true", "true"])

    x, y, z = (generator.choice(["small", "large", "large"]) for _ in range(3))
    first = generator.choice(["inner", "left", "right", "full"])
    second = generator.choice(["inner", "left", "right", "full", "semi", "anti"])
    on = generator.choice([f"on {equality('x', 'y')} and {test(generator.choice('xy'))}", "using (k)"])
    conditions = [
        test("x"),
        test("y"),
        equality("x", "y"),
        f"({equality('x', 'y')} or x.v = 2)",
        f"x.k in (select k from small w where {test('w')})",
        f"x.k not in (select id from small w where {test('w')})",
        "x.k >= any (select k from small w where v = 1)",
    ]
    return (
        f"select count(*), sum(hash(x.id, y.id)) from {x} x {first} join {y} y {on} "
        f"{second} join {z} z on {equality(generator.choice('xy'), 'z')} and {test('z')} "
        f"where {' and '.join(generator.sample(conditions, generator.randint(1, 2)))}"
    )


@pytest.mark.parametrize(("seed", "count"), [(0, 40), pytest.param(1, 250, marks=pytest.mark.sql)])
async def test_random_joins_give_what_duckdb_gives_on_its_own_tables(db, ask, seed, count):
    generator = random.Random(seed)
    reference = duckdb.connect()
    for name, size, keys in (("small", 30, 60), ("large", 1500, 2500)):
        rows = random_table(generator, size, keys)
        table = await db.create_table(name, rows.schema, primary_key=["id"])
        await table.write(rows[: size // 2], ack="committed")
        await table.write(rows[size // 2 :])
        reference.from_arrow(rows).create(name)
    for query in (random_join(generator) for _ in range(count)):
        assert await ask(query) == reference.sql(query).fetchall(), query


async def test_a_table_that_is_scanned_twice_is_filtered_for_each_scan(events, ask):
    assert await ask("select count(*) from events where part < 3 union all select count(*) from events") == [
        (3,),
        (ROWS,),
    ]
    shared = (
        "with j as not materialized (from events join picks on id = event) "
        "select (select count(*) from j where kind = 'few'), (select count(*) from j where kind = 'far')"
    )
    assert await ask(shared) == [(2, 1)]


@pytest.mark.parametrize("join", ["join", "semi join", "asof join"])
async def test_a_merged_column_is_not_taken_for_a_tables_column_of_that_name(db, orders, ask, join):
    await (await db.create_table("picks", {"n": "INT"})).write([{"n": 5}, {"n": 7}])
    merged = f"(select 5 id, 9 m) u {join} (select 5 id) v using (id)"
    assert await ask(f"select count(*) from orders, picks, {merged} where id = n") == [(1000,)]
    merged = f"(select 9 n) u {join} (select 9 n) v using (n)"
    assert await ask(f"select id from orders where id in (select n from {merged}, picks)") == [(9,)]


@pytest.mark.parametrize("inner", ["orders", "(select 7 id) orders", "range(7, 8) orders (id)"])
async def test_a_column_with_its_database_is_not_taken_for_that_of_a_namesake(orders, ask, inner):
    matching = f"from {inner} where orders.id = default.orders.id"
    assert await ask(f"with orders as (select 7 id) select id from default.orders where exists ({matching})") == [(7,)]
