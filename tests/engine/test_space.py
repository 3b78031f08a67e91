"""Space in the warehouse is given back: after kills, and when there is none left."""

import errno

import anyio
import pytest

from rtd.errors import UnavailableError
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    EXPIRE_HARD,
    FOLDER,
    appending,
    batch,
    keyed,
    keys,
    lake_rows,
    numbered,
    snapshot_ids,
    until,
)
from tests.simulation.world import simulated


def used(world):
    return sum(map(len, world.store.files.values()))


def fill(world):
    """From now on the warehouse takes no more bytes than it has. Returns a function that makes room."""
    capacity = used(world)
    write = world.store.write

    def write_if_it_fits(path, data):
        if data and used(world) + len(data) > capacity:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    world.store.write = write_if_it_fits
    return lambda: setattr(world.store, "write", write)


async def commit_each(table, numbers):
    for key in numbers:
        await table.commit_write(await table.write(batch((key, "a"))))


@pytest.mark.parametrize("how", ["crash", "stop"])
@simulated
async def test_the_orphans_of_a_kill_in_mid_expiry_go_though_the_daemon_restarts_every_half_hour(world, how):
    machine = world.machine()
    table = await keyed(await machine.start(), EXPIRE_HARD)
    await commit_each(table, range(5))
    kill = world.inject(Fault.KILL, "a store delete .*/manifest/")
    await until(lambda: kill.hits, step_s=1)
    lists = {path for path in world.store.files if "/manifest-list-" in path}
    assert len(lists) > 2 * len(snapshot_ids(world)) + 10

    await anyio.sleep(23 * 3600)
    for key in range(4):
        table = await (await machine.start()).table("t")
        await commit_each(table, [key])
        await anyio.sleep(1800)
        if how == "crash":
            machine.crash()
        else:
            await machine.stop()
    assert not lists & world.store.files.keys()
    assert await (await (await machine.start()).table("t")).check() == []


@simulated
async def test_the_orphans_of_a_table_that_falls_idle_go_too(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await commit_each(table, [1])
    orphan = f"{FOLDER}/bucket-0/data-orphan.parquet"
    world.store.write(orphan, b"left by a kill")
    await anyio.sleep(23 * 3600)
    assert orphan in world.store.files
    await anyio.sleep(3 * 3600)
    await keys(table)
    await anyio.sleep(60)
    assert orphan not in world.store.files


@pytest.mark.parametrize("create", [keyed, appending])
@simulated
async def test_on_a_full_warehouse_a_table_serves_its_log_after_a_restart_and_then_heals(world, create):
    machine = world.machine(commit_interval_s=10)
    engine = await machine.start()
    table = await create(engine)
    await commit_each(table, [1])
    make_room = fill(world)
    await table.write(batch((2, "a")))
    await anyio.sleep(30)
    await table.write(batch((3, "a")))
    assert "No space left" in engine.problems()["default.t"]

    with anyio.fail_after(15):
        engine = await machine.restart()
    table = await engine.table("t")
    assert await keys(table) == [1, 2, 3]
    assert "No space left" in engine.problems()["default.t"]
    with anyio.fail_after(10), pytest.raises(UnavailableError, match="No space left"):
        await table.write(batch((4, "a")))

    make_room()
    await anyio.sleep(40)
    assert await lake_rows(world) == [(1, "a"), (2, "a"), (3, "a")]
    assert engine.problems() == {}
    await table.write(batch((5, "a")))
    assert await keys(table) == [1, 2, 3, 5]


@pytest.mark.parametrize("restart", ["none", "with rows in the log", "with an empty log"])
@simulated
async def test_expiry_frees_a_full_warehouse(world, restart):
    machine = world.machine(commit_interval_s=10)
    engine = await machine.start()
    table = await keyed(engine, {"snapshot.num-retained.min": "1", "snapshot.time-retained": "10 min"})
    await commit_each(table, range(10))
    await anyio.sleep(5)
    fill(world)
    expected = [*range(10)]
    if restart != "with an empty log":
        await table.write(batch((10, "a")))
        expected.append(10)
    if restart != "none":
        engine = await machine.restart()
    await anyio.sleep(900)
    table = await engine.table("t")
    assert engine.problems() == {}
    await commit_each(table, [11])
    assert await keys(table, committed=True) == [*expected, 11]
    assert await table.check() == []


@pytest.mark.parametrize("restarts", [False, True])
@simulated
async def test_a_drop_frees_a_full_warehouse(world, restarts):
    machine = world.machine(commit_interval_s=10)
    engine = await machine.start()
    large = await keyed(engine, name="large")
    await commit_each(large, range(5))
    table = await keyed(engine)
    await commit_each(table, [1])
    await anyio.sleep(5)
    fill(world)
    await large.write(numbered(0, 10))
    await table.write(batch((2, "a")))
    await anyio.sleep(30)
    if restarts:
        engine = await machine.restart()
    await engine.drop_table("large")
    await anyio.sleep(40)
    assert await lake_rows(world) == [(1, "a"), (2, "a")]
    assert engine.problems() == {}
