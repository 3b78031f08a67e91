"""Queries share the machine: small ones beside large ones, and all beside results that nobody reads."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import rtd
from rtd.realtime import TableView
from rtd.sql import Caller, Statement, lanes
from rtd.units import MIB

ENDLESS = "select count(*) from range(1000000000000000) where hash(range) = 1"


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@asynccontextmanager
async def running(*queries):
    tasks = [asyncio.create_task(query) for query in queries]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def test_small_queries_pass_while_the_large_lane_is_full(engine, sql, orders, ask):
    await ask("select 1")
    large = sql._loaded[0]._lanes._large
    async with running(*(ask(ENDLESS) for _ in range(5))) as endless:
        await until(lambda: len(large.running) == 4 and large._waiters == 1)
        assert sorted(turn.worker.sandbox.setup.memory_bytes // MIB for turn in large.running) == [48, 64, 128, 256]
        found = await asyncio.gather(*(ask("select note from orders where id = ?", [n]) for n in range(24)))
        assert found == [[(f"note {n}",)] for n in range(24)]
        assert not any(task.done() for task in endless)
    assert engine.budget.queries.used == 0


@pytest.mark.sql
async def test_a_query_that_runs_out_of_memory_fails_alone(orders, ask):
    async with running(ask("select len(list(range)) from range(200000000)")) as (greedy,):
        while not greedy.done():
            assert await ask("select count(*) from orders a join orders b using (id)") == [(1000,)]
        with pytest.raises(rtd.TooLargeError, match="needs more than its 512 MiB"):
            greedy.result()


async def test_a_large_query_takes_only_memory_that_is_free(engine, ask):
    budget = engine.budget
    with budget.buffers.take(budget.total - 140 * MIB):
        async with running(ask(ENDLESS)):
            await until(lambda: budget.queries.used > 36 * MIB)
            assert budget.queries.used == 96 * MIB


async def test_queries_that_wait_for_storage_hold_up_no_others(orders, ask, monkeypatch):
    healed = asyncio.Event()
    original = TableView.scan

    @asynccontextmanager
    async def stalling(view, *arguments):
        await healed.wait()
        async with original(view, *arguments) as scan:
            yield scan

    monkeypatch.setattr(TableView, "scan", stalling)
    await ask("describe orders")
    async with running(*(ask("select count(*) from orders") for _ in range(12))) as stalled:
        await asyncio.sleep(0.1)
        assert await ask("select 1") == [(1,)]
        healed.set()
        assert await asyncio.gather(*stalled) == [[(1000,)]] * 12


async def test_open_results_hold_up_nobody_up_to_their_limit(engine, sql, ask, monkeypatch):
    monkeypatch.setattr(lanes, "_STREAMS_MAX", 6)
    async with AsyncExitStack() as results:
        for _ in range(30):
            await results.enter_async_context(sql.run(Statement("from range(100)"), Caller()))
        assert engine.budget.queries.used == 0
        for _ in range(6):
            await results.enter_async_context(sql.run(Statement("from range(1000000000000)"), Caller()))
        assert engine.budget.queries.used < 128 * MIB
        with pytest.raises(rtd.OverloadedError, match="6 large results are open"):
            await ask("from range(1000000000000)")
        assert await ask("select 1") == [(1,)]
    assert engine.budget.queries.used == engine.budget.results.used == 0


@pytest.mark.parametrize(("rows", "message"), [(2000, "have not been read"), (10**12, "large results are open")])
async def test_unread_results_are_bounded_by_the_memory(tmp_path, rows, message):
    statement = Statement(f"select repeat('x', 400) || range from range({rows})")
    async with rtd.open(tmp_path, memory="128MiB") as db, AsyncExitStack() as results:
        sql = db._session.transport._sql
        with pytest.raises(rtd.OverloadedError, match=message):  # noqa: PT012
            while sql.engine.budget.reserved < 200 * MIB:
                await results.enter_async_context(sql.run(statement, Caller()))
        assert (await db.sql("select 1")).num_rows == 1
        await results.aclose()
        await results.enter_async_context(sql.run(statement, Caller()))


async def test_an_idle_result_moves_to_disk_when_its_memory_is_needed(engine, sql, ask):
    budget = engine.budget
    count = 1_500_000
    async with sql.run(Statement(f"select range, -range from range({count}) order by hash(range)"), Caller()) as idle:
        batches = [await anext(aiter(idle.rows))]
        assert budget.queries.used > 32 * MIB
        with budget.buffers.take(budget.total):
            assert len(await ask("from range(200000)")) == 200_000
        await until(lambda: budget.queries.used == 12 * MIB + 2 * batches[0].get_total_buffer_size())
        batches += [batch async for batch in idle.rows]
    assert sorted(value for batch in batches for value in batch[0].to_pylist()) == list(range(count))
    assert not list(engine.settings.state_dir.glob("sql-spill/*"))


async def test_threads_are_kept_for_the_next_queries_and_end_with_the_service(sql, ask):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name.startswith("rtd-sql")]

    await until(lambda: not threads())
    await asyncio.gather(*(ask(f"select {n}") for n in range(60)))
    assert 1 < len(threads()) <= 10
    await sql.close()
    await until(lambda: not threads())
