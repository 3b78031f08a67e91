"""What a caller and a statement bring to a query, and that none of it is left for the next."""

import gc
import weakref

import duckdb
import pyarrow as pa
import pytest

import rtd
from rtd.sql import Caller, Statement
from rtd.sql.sandbox import Sandbox
from rtd.sql.statement import Dialect, StatementError
from tests.sql.conftest import collect

OTHER = Dialect({"integer_division": True}, ["CREATE MACRO pg_twice(x) AS 2 * x"], marks_types=True)


async def test_a_dialect_and_a_zone_hold_only_for_their_caller(sql, ask):
    query = "select 7 / 2, hour('2024-01-01 00:00Z'::timestamptz)"
    rows = await collect(sql, Statement(f"{query}, pg_twice(4)"), Caller(dialect=OTHER, time_zone="Asia/Tokyo"))
    assert [*rows.to_pylist()[0].values()] == [3, 9, 8]
    assert await ask(query) == [(3.5, 0)]
    with pytest.raises(rtd.UnsupportedError, match="pg_twice"):
        await ask("select pg_twice(4)")


async def test_a_query_leaves_nothing_behind(sql, ask):
    rows = pa.table({"secret": [1]})
    assert await collect(sql, Statement("from given", given={"given": rows})) == rows
    reference = weakref.ref(rows)
    del rows
    gc.collect()
    assert reference() is None
    with pytest.raises(rtd.NotFoundError):
        await ask("from given")
    numbers = set()
    for _ in range(2):
        await ask("select setseed(0.5)")
        numbers.update(await ask("select random()"))
    assert len(numbers) == 2


async def test_system_tables_hide_duckdbs_own(sql):
    async def system_tables(reference):
        return pa.table({"name": [".".join(reference)]}) if reference[-1] in ("pg_class", "tables") else None

    caller = Caller(system_tables=system_tables)
    query = (
        "select c.name, pg_catalog.pg_class.name, tables.name from pg_class c, pg_catalog.pg_class, "
        "information_schema.tables"
    )
    rows = await collect(sql, Statement(query), caller)
    assert [*rows.to_pylist()[0].values()] == ["pg_class", "pg_catalog.pg_class", "information_schema.tables"]
    with pytest.raises(rtd.NotFoundError):
        await collect(sql, Statement("from pg_catalog.pg_type"), caller)


async def test_any_database_can_be_named(db, sql, ask):
    for number, name in enumerate(["temp.t", "system.t", "memory.t"]):
        await (await db.create_table(name, {"n": "INT"})).write([{"n": number}])
    assert await ask("select temp.t.n, system.t.n, m.n from temp.t, system /* c */ . t, m: memory.t") == [(0, 1, 2)]
    assert await ask("table system.t union all table memory.t") == [(1,), (2,)]
    assert await ask('with "system.t" as (select 7) from system.t, "system.t"') == [(1, 7)]
    found = await collect(sql, Statement("from t"), Caller(search_path=["none", "memory", "temp"]))
    assert found["n"].to_pylist() == [2]


async def test_queries_of_one_shape_keep_their_own_constants(orders, ask):
    for n in (1, 22, 333):
        query = f"select '= 1', id, {n} = 22 from default.orders where id = {n} and note ='note {n}' -- = {n}"
        assert await ask(query.partition("--")[0]) == await ask(query) == [("= 1", n, n == 22)]
        assert await ask(f"select customer from orders where id = {n}") == [(n % 3,)]


async def test_describing_runs_nothing_and_gives_the_columns_of_a_run(sql, orders, scans):
    caller = Caller(dialect=OTHER)
    statement = Statement("select sum(id) a, ? a, uuid() u, '1'::json j from orders;", ["x"])
    described = await sql.describe(statement, caller)
    assert await sql.describe(Statement("select error('ran') from range(1000000000000000) order by 1"), caller)
    assert not scans
    assert described.equals((await collect(sql, statement, caller)).schema, check_metadata=True)
    assert [field.metadata[b"duckdb"] for field in described] == [b"HUGEINT", b"VARCHAR", b"UUID", b"JSON"]


async def test_parameters_must_be_those_of_the_query(ask):
    assert await ask("select $2, $1", ["'; --", None]) == [(None, "'; --")]
    assert await ask("select $Name", {"name": 1}) == [(1,)]
    for query, parameters, cause in [
        ("select ?, ?", [1], "takes 2 parameters, and was given 1"),
        ("select 1", [1], "takes 0 parameters"),
        ("select $a", [1], r"\$a needs a value by name"),
        ("select $a", {"b": 1}, r"no value is given for the parameter \$a"),
        ("select $a", {"a": 1, "b": 1}, r"no parameter \$b"),
    ]:
        with pytest.raises(StatementError, match=cause):
            await ask(query, parameters)


async def test_errors_have_the_sqlstate_that_postgresql_gives(orders, ask):
    for query, sqlstate in {
        "select 1 +": "42601",
        "select colour from orders": "42703",
        "select o.colour from orders o": "42703",
        "select x.id from orders": "42P01",
        "select nothing()": "42883",
        "select abs(note) from orders": "42883",
        "select 1::nothing": "42704",
        "select id from orders a, orders b": "42702",
        "select id, count(*) from orders": "42803",
        "select 1 // id from orders": "22012",
        "select note::int from orders": "22P02",
        "select note::date from orders": "22007",
        "select '2020-13-45'::date": "22008",
        "select 300::tinyint": "22003",
        "select 2147483647 + customer from orders": "22003",
        "select (select id from orders)": "21000",
    }.items():
        with pytest.raises(StatementError) as raised:
            await ask(query)
        assert raised.value.sqlstate == sqlstate, query


async def test_a_query_may_raise_a_sqlstate_of_its_own_even_after_its_first_rows(sql):
    for last in (0, 3_000_000):
        query = f"select if(range = {last}, error('22012: it is zero'), range) from range(4000000)"
        with pytest.raises(StatementError) as raised:
            await collect(sql, Statement(query))
        assert (raised.value.sqlstate, str(raised.value)) == ("22012", "it is zero")


async def test_a_duckdb_that_has_broken_down_is_replaced(ask, monkeypatch):
    original = Sandbox._connect
    used = []

    def breaking(sandbox, query):
        used.append(sandbox)
        if sandbox is used[0]:
            raise duckdb.FatalException("FATAL Error: database has been invalidated\nStack Trace:")
        return original(sandbox, query)

    monkeypatch.setattr(Sandbox, "_connect", breaking)
    with pytest.raises(StatementError, match=r"invalidated$"):
        await ask("select 1")
    assert await ask("select 1") == await ask("select 1") == [(1,)]
    assert used[1] is used[2]
