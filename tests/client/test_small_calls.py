"""Concurrent small calls share requests, and each keeps its own result."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest

import rtd
from rtd.client.http import HttpTransport
from rtd.embedded import EngineTransport
from tests.support.daemon import eventually
from tests.support.proxy import answer, drop_reply


class Requests:
    """The number of rows in each write and lookup that any transport was given. They wait while `gate` is clear."""

    def __init__(self):
        self.write = []
        self.lookup = []
        self.gate = threading.Event()
        self.gate.set()

    def watching(self, method):
        async def watched(transport, table, rows, *arguments, **options):
            getattr(self, method.__name__).append(rows.num_rows)
            await until(self.gate.is_set)
            return await method(transport, table, rows, *arguments, **options)

        return watched


@pytest.fixture
def requests(monkeypatch):
    seen = Requests()
    for transport in (HttpTransport, EngineTransport):
        for name in ("write", "lookup"):
            monkeypatch.setattr(transport, name, seen.watching(getattr(transport, name)))
    return seen


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


def order(id, status="new"):
    return {"id": id, "status": status, "amount": id * 1.5}


async def ids(table):
    return sorted((await table.read())["id"].to_pylist())


async def test_64_tasks_share_each_request(orders, requests):
    async def work(task):
        for turn in range(5):
            await orders.write(order(task, str(turn)))
        for _ in range(5):
            assert await orders.get(id=task) == order(task, "4")
        await orders.delete({"id": task})

    await orders.lookup({"id": 0})
    await asyncio.gather(*map(work, range(64)))
    assert (requests.write, requests.lookup) == ([64] * 6, [1] + [64] * 5)
    assert await orders.count() == 0


async def test_each_write_is_told_its_own_rows_and_offset(orders):
    calls = [[order(10 * call + row) for row in range(call % 3 + 1)] for call in range(30)]
    results = await asyncio.gather(*map(orders.write, calls))
    changes = [id async for batch in orders.changes(0, follow=False) for id in batch["id"].to_pylist()]
    for rows, result in zip(calls, results, strict=True):
        assert changes[result.offset - result.rows : result.offset] == [row["id"] for row in rows]


async def test_a_request_has_a_bounded_size(orders, requests):
    await asyncio.gather(*(orders.write(order(id)) for id in range(1200)))
    assert max(requests.write) == 512
    requests.write.clear()
    await asyncio.gather(*(orders.write(order(id, "x" * 10_000)) for id in range(30)))
    assert (max(requests.write), sum(requests.write)) == (9, 30)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"id": "key", "n": 2**40}, "column 'n'"),  # Found when the joined rows are converted.
        ({"id": "k" * 20_000, "n": 1}, "a key has at most"),  # Found by the table.
        ({"id": "key", "n": 1, "colour": "red"}, "colour"),  # Never joined.
    ],
)
async def test_a_bad_write_fails_alone(db, bad, cause):
    table = await db.create_table("t", {"id": "STRING", "n": "INT"}, primary_key="id")
    await table.get(id="")
    rows = [{"id": "a", "n": 1}, bad, {"id": "b", "n": 2}]
    first, failure, last = await asyncio.gather(*map(table.write, rows), return_exceptions=True)
    assert isinstance(failure, rtd.InvalidInputError)
    assert "row 1" in str(failure)
    assert cause in str(failure)
    assert ({first.offset, last.offset}, await ids(table)) == ({1, 2}, ["a", "b"])


async def test_a_bad_lookup_fails_alone(db):
    table = await db.create_table("t", {"id": "STRING"}, primary_key="id")
    await table.write({"id": "a"})
    found = await asyncio.gather(*(table.get(id=id) for id in ("a", "k" * 20_000, "b")), return_exceptions=True)
    assert (found[0], type(found[1]), found[2]) == ({"id": "a"}, rtd.TooLargeError, None)


@pytest.mark.parametrize(
    ("kind", "ambiguous", "telling"), [("DATE", "01/02/2024", "13/02/2024"), ("DOUBLE", "1,234", "1,5")]
)
async def test_no_call_settles_how_anothers_values_are_read(db, kind, ambiguous, telling):
    table = await db.create_table("t", {"v": kind})
    results = await asyncio.gather(table.write({"v": telling}), table.write({"v": ambiguous}), return_exceptions=True)
    assert [type(result) for result in results] == [rtd.WriteResult, rtd.InvalidInputError]


async def test_text_is_no_longer_joined_once_its_column_has_become_a_date(db):
    table = await db.create_table("t", {"id": "INT", "v": "STRING"})
    await table.write({"v": "text"})
    await table.alter([{"drop": "v"}, {"add": {"name": "v", "type": "DATE"}}])
    results = await asyncio.gather(
        *(table.write({"v": v}) for v in ("13/02/2024", "01/02/2024")), return_exceptions=True
    )
    assert [type(result) for result in results] == [rtd.WriteResult, rtd.InvalidInputError]


async def test_joined_lookups_match_keys_of_every_plain_type(db, requests):
    columns = {"d": "DATE", "p": "DECIMAL(9, 2)", "at": "TIMESTAMP_LTZ(3)", "b": "BYTES", "s": "VARCHAR(3)"}
    table = await db.create_table("t", columns | {"tags": "ARRAY<INT>"}, primary_key=list(columns))
    key = {"d": date(2024, 2, 1), "p": Decimal("1.50"), "at": datetime(2024, 1, 1, tzinfo=UTC), "b": b"\0", "s": "é"}
    row = key | {"tags": [1]}
    await table.write(row)
    respelled = key | {"d": "2024-02-01", "p": Decimal("1.5"), "at": key["at"].astimezone(timezone(timedelta(hours=2)))}
    absent = key | {"s": "e"}
    first, second, none, some, empty = await asyncio.gather(
        table.get(**key),
        table.get(**respelled),
        table.get(**absent),
        table.lookup([key, absent, respelled]),
        table.lookup([absent]),
    )
    assert (first, second, none, some.to_pylist(), empty.to_pylist()) == (row, row, None, [row], [])
    assert first["tags"] is not second["tags"]
    assert empty.schema == some.schema
    assert sorted(requests.lookup) == [3, 4]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("BIGINT", [2**63 - 1, -(2**63)]),
        ("DOUBLE", [1.0, -0.0, 1e22, 5e-324, float("nan"), float("-inf")]),
        ("FLOAT", [0.1]),
        ("BOOLEAN", [False]),
        ("STRING", ["", 'é\n\0"😀', "2024-01-01"]),
        ("BYTES", [b"", b"\xff\n"]),
        ("DECIMAL(38, 10)", [Decimal("0"), Decimal("1e-10"), Decimal("-" + "9" * 28 + ".5")]),
        ("DATE", [date.min, date.max]),
        ("TIME(3)", [time(0), time(23, 59, 59, 999000)]),
        ("TIMESTAMP(6)", [datetime.min, datetime.max]),
        ("TIMESTAMP_LTZ(6)", [datetime(1969, 12, 31, 23, 59, 59, 1, UTC)]),
        ("MAP<STRING, DATE>", [{"a": date.min}]),
    ],
)
async def test_a_lone_get_gives_the_very_values_that_a_lookup_does(db, kind, values):
    table = await db.create_table("t", {"id": "INT", "day": "DATE", "v": kind}, primary_key=["id", "day"])
    for id, value in enumerate([*values, None]):
        key = {"id": id, "day": date(2024, 2, 1)}
        assert await table.get(**key) is None
        await table.write(key | {"v": value})
        assert repr([await table.get(**key)]) == repr((await table.lookup(key)).to_pylist())


async def test_a_lone_get_with_a_key_that_does_not_fit_names_its_column(db):
    table = await db.create_table("t", {"n": "INT", "s": "STRING"}, primary_key=["n", "s"])
    for key, column in [({"n": 2**40, "s": ""}, "n"), ({"n": 2**70, "s": ""}, "n"), ({"n": 1, "s": "\ud800"}, "s")]:
        with pytest.raises(rtd.InvalidInputError, match=f"column '{column}'"):
            await table.get(**key)


async def test_joined_calls_follow_a_table_that_was_made_again(db, orders):
    await orders.write(order(1))
    await db.drop_table("default.orders")
    await db.create_table("default.orders", {"id": "STRING"}, primary_key="id")
    await db.table("default.orders").write({"id": "1"})
    assert await asyncio.gather(orders.get(id=1), orders.get(id=2)) == [{"id": "1"}, None]
    await asyncio.gather(orders.write({"id": 2}), orders.write({"id": 3}))
    assert await ids(orders) == ["1", "2", "3"]


async def test_a_cancelled_caller_harms_no_other(orders, requests):
    await orders.get(id=0)
    requests.gate.clear()
    sent = [asyncio.create_task(orders.write(order(id))) for id in range(3)]
    await until(lambda: requests.write)
    queued = [asyncio.create_task(orders.write(order(id))) for id in range(3, 6)]
    await asyncio.sleep(0)
    sent[0].cancel()
    queued[0].cancel()
    requests.gate.set()
    assert [result.offset for result in await asyncio.gather(*sent[1:], *queued[1:])] == [2, 3, 4, 5]
    assert await ids(orders) == [0, 1, 2, 4, 5]


@pytest.mark.parametrize("turns", range(1, 5))
@pytest.mark.parametrize("callers", [1, 2])
async def test_a_request_that_all_its_callers_have_left_holds_up_no_other(orders, requests, turns, callers):
    await orders.get(id=0)
    requests.gate.clear()
    leaving = [asyncio.create_task(orders.write(order(id))) for id in range(callers)]
    for _ in range(turns):
        await asyncio.sleep(0)
    for task in leaving:
        task.cancel()
    await asyncio.wait(leaving)
    requests.write.clear()
    staying = asyncio.create_task(orders.write(order(9)))
    await until(lambda: requests.write)
    requests.gate.set()
    assert (await staying).offset == 1


async def test_closing_the_database_fails_the_calls_that_are_waiting(database, requests):
    async with database as db:
        table = await db.create_table("t", {"id": "INT"}, primary_key="id")
        await table.get(id=0)
        requests.gate.clear()
        calls = asyncio.gather(*(table.write({"id": id}) for id in range(600)), return_exceptions=True)
        await until(lambda: requests.write)
    failures = await asyncio.wait_for(calls, 30)
    assert all("may or may not have landed" in str(failure) for failure in failures[:512])
    assert all(isinstance(failure, rtd.UnavailableError | RuntimeError) for failure in failures)


@pytest.mark.parametrize("fault", [drop_reply, answer(503, stored=True), answer(429)])
async def test_joined_writes_land_once_through_retries(link, events, fault):
    link.inject(fault, times=2, method="POST", path="/rows")
    results = await asyncio.gather(*(events.write({"n": n}) for n in range(20)))
    assert sorted(results, key=lambda result: result.offset) == [rtd.WriteResult(1, n + 1, False) for n in range(20)]
    assert sorted((await events.read())["n"].to_pylist()) == list(range(20))
    assert link.count("GET", "events$") == 1, "they share one look at the schema"


async def test_a_refusal_after_a_lost_reply_sends_no_call_again(link, events):
    link.inject(drop_reply, method="POST", path="/rows")
    link.inject(answer(400), method="POST", path="/rows")
    calls = [asyncio.create_task(events.write({"n": n})) for n in range(3)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert any("may or may not have landed" in str(result) for result in results)
    assert sorted((await events.read())["n"].to_pylist()) == [0, 1, 2]


def test_threads_of_a_blocking_client_share_requests(database, requests):
    with rtd.blocking(database) as db, ThreadPoolExecutor(16) as pool:
        table = db.create_table("t", {"id": "INT"}, primary_key="id")
        requests.gate.clear()
        results = pool.map(lambda id: table.write({"id": id}), range(16))
        waiting = table._inner._small.writes._waiting
        eventually(lambda: len(waiting) + sum(requests.write) == 16)
        requests.gate.set()
        assert sorted(result.offset for result in results) == list(range(1, 17))
        assert len(requests.write) <= 2
        assert list(pool.map(lambda id: table.get(id=id), range(16))) == [{"id": id} for id in range(16)]
