from datetime import UTC, datetime, timedelta

import pytest

import rtd
from rtd.sql import Caller, Statement
from tests.sql.conftest import collect


@pytest.fixture
async def first(db):
    """The snapshot, tagged `before`, at which `shop.stock` held 1. It has since got a new column, and holds 3."""
    table = await db.create_table("shop.stock", {"id": "INT", "n": "INT"}, primary_key=["id"])
    await table.write([{"id": 1, "n": 1}])
    snapshot = await table.commit()
    await table.tag("before")
    await table.write([{"id": 1, "n": 2}], ack="committed")
    await table.alter([{"add": {"name": "note", "type": "STRING"}}])
    await table.write([{"id": 1, "n": 3}])
    return snapshot


async def test_one_query_reads_a_table_at_several_moments(first, ask):
    query = f"""
        select stock.n, old.n, tagged.n, committed.n
        from shop.stock
        join shop.stock old at (version => {first + 1} - 1) using (id)
        join shop.stock as tagged AT (VERSION => 'before') using (id)
        join shop.stock committed at (timestamp => now()) using (id)
    """
    assert await ask(query) == [(3, 1, 1, 2)]
    assert await ask("from shop.stock at (version => 'before')") == [(1, 1)]


async def test_a_moment_may_be_a_parameter_among_others(first, ask):
    query = "select ?, n, ? from shop.stock at (version => ?) where id = ?"
    assert await ask(query, ["a", "b", first, 1]) == [("a", 1, "b")]
    assert await ask(query, ["a", "b", str(first), 1]) == [("a", 1, "b")]
    assert await ask("select n from shop.stock at (version => $tag)", {"tag": "before"}) == [(1,)]
    assert await ask("select n from shop.stock at (timestamp => ?)", [datetime.now(UTC)]) == [(2,)]


async def test_a_time_without_a_zone_is_the_callers(first, sql):
    soon = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%d %H:%M")
    statement = Statement(f"select n from shop.stock at (timestamp => '{soon}')")
    assert (await collect(sql, statement))["n"].to_pylist() == [2]
    with pytest.raises(rtd.NotFoundError, match="no snapshot as of"):
        await collect(sql, statement, Caller(time_zone="Asia/Tokyo"))


async def test_a_moment_that_names_nothing_is_refused(first, ask):
    for table, kind, cause in [
        ("shop.stock at (version => 99)", rtd.NotFoundError, "99"),
        ("shop.stock at (version => 'after')", rtd.NotFoundError, "no tag 'after'"),
        ("shop.stock at (version => null)", rtd.InvalidInputError, "needs a constant"),
        ("shop.stock at (version => 1.5)", rtd.InvalidInputError, "needs a constant"),
        ("shop.stock at (version => n)", rtd.InvalidInputError, '"n"'),
        ("shop.stock at (timestamp => 'infinity')", rtd.InvalidInputError, "finite time"),
        ("information_schema.tables at (version => 1)", rtd.InvalidInputError, "no history"),
        ("(with w as (select 1) from w at (version => 1))", rtd.InvalidInputError, "WITH"),
    ]:
        with pytest.raises(kind, match=cause):
            await ask(f"from {table}")
