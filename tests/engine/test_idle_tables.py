"""A table that nobody uses costs next to nothing, and is as it was when it is next used."""

import asyncio

import anyio
import pytest

from rtd.engine.dispatcher import Dispatcher
from rtd.errors import ConflictError, NotFoundError
from rtd.tasks import task_group
from tests.simulation.scenes import appending, batch, foreign_commit, keyed, keys, lake_rows, until
from tests.simulation.world import simulated

HOUR = 3600


async def until_closed(engine):
    await until(lambda: not engine.statistics(), timeout_s=3 * HOUR, step_s=30)


async def written(machine, create=keyed):
    """An engine that owns the table, and the table, with key 1 committed."""
    engine = await machine.start()
    table = await create(engine)
    await table.commit_write(await table.write(batch((1, "a")), producer="loader", sequence=5))
    return engine, table


@pytest.mark.parametrize("create", [keyed, appending])
@pytest.mark.parametrize("is_followed", [False, True])
@simulated
async def test_an_idle_table_makes_at_most_sixty_requests_an_hour(world, create, is_followed):
    _, table = await written(world.machine(), create)

    async def follow():
        async with table.changes() as feed:
            async for _ in feed:
                pass

    async with task_group() as tasks:
        if is_followed:
            tasks.start_soon(follow)
        for _ in range(3):
            before = world.store.requests
            await anyio.sleep(HOUR)
            assert world.store.requests - before <= 60
        tasks.cancel_scope.cancel()


@simulated
async def test_a_closed_table_has_no_task_no_open_file_and_makes_no_request(world):
    machine = world.machine(commit_interval_s=10)
    engine = await machine.start()
    await anyio.sleep(1)
    tasks = asyncio.all_tasks()
    open_files = machine.process.disk.open_files
    await (await keyed(engine, name="written")).write(batch((1, "a")))
    await keys(await keyed(engine, name="read"))
    await until_closed(engine)
    assert asyncio.all_tasks() == tasks
    assert (machine.process.disk.open_files, engine.budget.reserved) == (open_files, 0)
    requests = world.store.requests
    await anyio.sleep(24 * HOUR)
    assert world.store.requests == requests


@simulated
async def test_a_table_opens_again_with_its_handles_counters_and_ownership(world):
    engine, table = await written(world.machine())
    snapshot_id = (await table.describe())["snapshot_id"]
    await until_closed(engine)
    with pytest.raises(ConflictError, match="owned by"):
        await (await (await world.machine("b").start()).table("t")).write(batch((9, "b")))

    assert (await table.write(batch((1, "a")), producer="loader", sequence=5)).duplicate
    assert (await table.write(batch((2, "a")))).offset == 2
    assert (await table.describe())["snapshot_id"] == snapshot_id
    assert await keys(await engine.table("t")) == [1, 2]
    (figures,) = engine.statistics()
    assert (figures.rows_written, figures.commits, figures.restarts) == (2, 1, 0)


@simulated
async def test_a_follower_goes_on_across_a_closing(world):
    engine, table = await written(world.machine(changes_retention_s=24 * HOUR))
    async with table.changes(0) as feed:
        batches = aiter(feed)
        assert (await anext(batches))["k"].to_pylist() == [1]
        await until_closed(engine)
        await table.write(batch((2, "a")))
        assert (await anext(batches))["k"].to_pylist() == [2]
    await table.commit()
    await until_closed(engine)
    async with table.changes(0, follow=False) as feed:
        assert [key async for rows in feed for key in rows["k"].to_pylist()] == [1, 2]


@simulated
async def test_uncommitted_rows_and_open_scans_keep_a_table_open(world):
    engine = await world.machine(commit_interval_s=10 * HOUR).start()
    await (await keyed(engine, name="dirty")).write(batch((1, "a")))
    table = await keyed(engine)
    await table.commit_write(await table.write(batch((1, "a"))))
    async with table.view() as view:
        await anyio.sleep(HOUR)
        assert len(engine.statistics()) == 2
        assert await view.count() == 1


@simulated
async def test_a_clean_stop_releases_a_closed_table(world):
    machine = world.machine()
    engine, _ = await written(machine)
    await until_closed(engine)
    await machine.stop()
    assert (engine.left_uncommitted, machine.logs(set_aside=False)) == ([], [])
    table = await (await world.machine("b").start()).table("t")
    await table.write(batch((2, "b")))
    assert await keys(table) == [1, 2]


@simulated
async def test_a_closed_table_sees_what_others_did_meanwhile(world):
    engine, table = await written(world.machine())
    await until_closed(engine)
    await foreign_commit(world, (2, "spark"))
    assert await keys(table) == [1, 2]

    await until_closed(engine)
    other = world.machine("b")
    await (await (await other.start()).table("t")).takeover()
    with pytest.raises(ConflictError, match="owned by"):
        await table.write(batch((3, "a")))

    await until_closed(engine)
    await other.process.engine.drop_table("t")
    await appending(other.process.engine)
    assert (await (await engine.table("t")).describe())["primary_key"] == []
    with pytest.raises(NotFoundError):
        await keys(table)


@pytest.mark.parametrize("delay_s", [0, 0.0005, 0.002, 0.01])
@simulated
async def test_a_write_that_meets_the_closing_is_acknowledged(world, monkeypatch, delay_s):
    engine, table = await written(world.machine())
    close = Dispatcher._close
    closing = anyio.Event()

    def noted(*arguments):
        if ending := close(*arguments):
            closing.set()
        return ending

    monkeypatch.setattr(Dispatcher, "_close", noted)
    await closing.wait()
    if delay_s:
        await anyio.sleep(delay_s)
    with anyio.fail_after(1):
        await table.write(batch((2, "a")))
    assert await keys(table) == [1, 2]
    assert engine.problems() == {}


@simulated
async def test_a_closed_table_can_be_dropped(world):
    engine, _ = await written(world.machine())
    await until_closed(engine)
    await engine.drop_table("t")
    assert world.store.files == {}


@pytest.mark.parametrize("is_closed", [False, True])
@simulated
async def test_an_owner_takes_writes_in_an_outage_however_long_it_was_idle(world, is_closed):
    machine = world.machine()
    engine, table = await written(machine)
    await (until_closed(engine) if is_closed else anyio.sleep(600))
    machine.is_cut_off = True
    with anyio.fail_after(10):
        await (await engine.table("t")).write(batch((2, "a")))
    machine.is_cut_off = False
    await table.commit()
    assert await lake_rows(world) == [(1, "a"), (2, "a")]
