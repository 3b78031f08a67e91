import asyncio
import sys
from contextlib import asynccontextmanager

import pyarrow.csv
import pytest

import rtd
from rtd.realtime import TableView
from rtd.sql import Caller, Statement
from tests.support.daemon import running_server

ENDLESS = "select count(*) from range(1000000000000000) where hash(range) = 1"


async def test_joins_and_aggregates_see_files_and_memory(db, orders, ask):
    customers = await db.create_table("shop.customers", {"id": "INT", "name": "STRING"}, primary_key=["id"])
    await customers.write([{"id": 0, "name": "Ann"}, {"id": 1, "name": "Bo"}])
    await orders.delete([{"id": 0}, {"id": 1}])
    joined = "select name, count(*) from orders o join shop.customers c on o.customer = c.id group by 1 order by 1"
    assert await ask(joined) == [("Ann", 333), ("Bo", 332)]
    assert await ask("select count(*) from orders a join orders b on a.id = b.id + 1") == [(997,)]
    assert await ask("with orders as (from orders where id < 5) select sum(id) from orders;") == [(9,)]
    assert await ask("with recursive r(n) as (select 1 union all select n + 1 from r where n < 3) from r") == [
        (1,),
        (2,),
        (3,),
    ]


@pytest.mark.parametrize("name", ["ORDERS", "default.orders", '"default".orders', '"default.orders"'])
async def test_a_table_goes_by_each_of_its_names(orders, ask, name):
    assert await ask(f"select 'é default.x', count(*) from {name}") == [("é default.x", 1000)]


async def test_a_database_called_main_is_not_mistaken_for_the_default(db, orders, ask):
    await db.create_table("main.orders", {"id": "INT"})
    assert await ask("select (select count(*) from orders), (select count(*) from main.orders)") == [(1000, 0)]


async def test_a_query_by_key_needs_no_scan_and_any_other_reads_only_the_columns_it_needs(orders, ask, scans):
    assert await ask("select customer from orders where id = 500") == [(2,)]
    assert await ask("select customer from orders where id in (500, 501, 5000) and note <> 'note 500'") == [(0,)]
    assert await ask("select max(customer) from orders where id > 5") == [(2,)]
    assert [(where.columns, columns) for where, columns, _ in scans] == [({"id"}, ["id", "customer"])]


async def test_every_mention_of_a_table_sees_one_moment(orders, ask, monkeypatch):
    original, ids = TableView.scan, iter(range(1000, 2000))

    @asynccontextmanager
    async def after_a_write(moment, *arguments):
        await orders.write([{"id": next(ids), "customer": 0}], ack="committed")
        async with original(moment, *arguments) as scan:
            yield scan

    monkeypatch.setattr(TableView, "scan", after_a_write)
    query = "select (select count(id) from orders), (select count(customer) from default.orders where id >= 0)"
    assert await ask(query) == [(1000, 1000)]
    assert await orders.count() == 1002


async def test_a_failed_scan_fails_the_query_with_its_own_error(orders, ask, monkeypatch):
    def damaged(*_):
        raise rtd.CorruptionError("a damaged file")

    monkeypatch.setattr(TableView, "scan", damaged)
    for query in ("from orders", "select count(*) from orders"):
        with pytest.raises(rtd.CorruptionError, match="a damaged file"):
            await ask(query)


async def test_results_stream_and_leaving_early_frees_everything(engine, sql, orders):
    async with sql.run(Statement("from orders, range(1000000000000)"), Caller()) as result:
        assert (await anext(aiter(result.rows))).num_rows
    assert engine.budget.scans.used == engine.budget.queries.used == 0


async def test_a_query_ends_at_its_time_limit_or_when_cancelled(engine, ask):
    with pytest.raises(rtd.TooLargeError, match=r"limit of 0\.3 s"):
        await ask(ENDLESS, time_limit_s=0.3)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ask(ENDLESS), 0.3)
    assert (engine.budget.queries.used, await ask("select 1")) == (0, [(1,)])


async def test_large_work_spills_and_what_cannot_spill_is_refused(engine, ask):
    (engine.settings.state_dir / "sql-spill/left-by-a-crash").mkdir(parents=True)
    with engine.budget.buffers.take(engine.budget.total):
        assert await ask("select count(*) from (select distinct hash(range) from range(4000000))") == [(4_000_000,)]
        with pytest.raises(rtd.TooLargeError, match="needs more than its 48 MiB"):
            await ask("select len(list(range)) from range(100000000)")
    assert not list(engine.settings.state_dir.glob("sql-spill/*"))


async def test_the_scans_of_one_query_do_not_wait_for_each_others_memory(engine, orders, ask):
    engine.budget.scans.limit = 1
    assert await ask("select count(*) from (from orders limit 1), (from orders limit 2), orders") == [(2000,)]


async def test_concurrent_queries_each_get_their_own_answer(orders, ask):
    queries = (ask(f"select count(*) from orders a join orders b using (id) where a.id < {n}") for n in range(1, 7))
    assert await asyncio.gather(*queries) == [[(n,)] for n in range(1, 7)]


@pytest.mark.parametrize(
    ("query", "kind", "cause"),
    [
        ("selec 1", rtd.InvalidInputError, "selec"),
        ("select colour from orders", rtd.InvalidInputError, "colour"),
        ("select note::int from orders", rtd.InvalidInputError, "Could not convert"),
        ("from nowhere", rtd.NotFoundError, "nowhere"),
        ("select 1 \0 + 1", rtd.InvalidInputError, "character 10"),
        pytest.param("select " + "1+" * 900 + "1" + " " * 300_000, rtd.TooLargeError, "longer", id="long"),
    ],
)
async def test_a_bad_query_names_its_fault(orders, ask, query, kind, cause):
    with pytest.raises(kind, match=cause):
        await ask(query)


@pytest.mark.sql
async def test_a_query_may_be_as_long_as_the_limit(orders, ask):
    listed = ",".join(map(str, range(990, 40_000)))
    assert await ask(f"select count(*) from default.orders where id in ({listed})") == [(10,)]
    assert await ask(f"select len([{','.join('1' * 100_000)}])") == [(100_000,)]


async def test_without_duckdb_the_error_says_what_to_install(ask, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(rtd.UnsupportedError, match=r"rtd-lake\[sql\]"):
        await ask("select 1")


def test_the_route_answers_in_any_format(tmp_path):
    with running_server(tmp_path) as server:
        query = {"query": "select '=1' as a, sum(2) as b, null as c, 'x'::enum('x') as d, interval 1 day as e"}
        assert (
            server.http.post("/v1/sql", json=query).rows[0].items() >= {"a": "=1", "b": 2, "c": None, "d": "x"}.items()
        )
        assert b"'=1" in server.http.post("/v1/sql", json=query, headers={"accept": "text/csv"}).body
        assert "query" in server.http.post("/v1/sql", json={"sql": "select 1"}).error(400)
        assert "nowhere" in server.http.post("/v1/sql", json={"query": "from nowhere"}).error(404)
        assert "/v1/sql" in server.http.get("/openapi.json").json["paths"]


async def test_the_flights_facts_hold_before_any_commit(db, ask, shared):
    flights = pyarrow.csv.read_csv(shared / "data/flights.csv.gz")
    key = ["month", "day", "carrier", "flight", "origin"]
    table = await db.create_table("flights", flights.schema, primary_key=key, partition_by=["month"])
    await table.write(flights)
    facts = """
        select count(*), count(distinct (month, day, carrier, flight)), sum(distance), count(dep_delay), sum(dep_delay)
        from flights
    """
    assert await ask(facts) == [(336_776, 336_752, 350_217_607, 328_521, 4_152_200)]
    assert await table.count(committed=True) == 0


async def test_a_table_called_by_two_names_never_loses_a_column_to_an_outer_namesake(db, ask):
    for name, number in (("a.t", 1), ("b.t", 2)):
        await (await db.create_table(name, {"n": "INT"})).write([{"n": number}])
    assert await ask("select (select 10 * t.n + a.t.n from b.t) from a.t") == [(21,)]
    with pytest.raises(rtd.InvalidInputError, match=r"give b\.t an alias"):
        await ask("select (select 10 * t.n + b.t.n from b.t) from a.t")
