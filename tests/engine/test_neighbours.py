"""A table that is stuck on storage keeps to its part of the memory, and the others go on."""

import itertools
import os
from contextlib import suppress

import anyio
import pyarrow as pa
import pytest

from rtd.errors import CorruptionError, OverloadedError
from rtd.tasks import map_concurrently, task_group
from rtd.units import MIB
from tests.engine.test_space import fill
from tests.simulation.faults import Fault
from tests.simulation.scenes import FOLDER, batch, keyed, keys, until
from tests.simulation.world import simulated


def kilobytes(start, count):
    return batch(*((key, os.urandom(500).hex()) for key in range(start, start + count)))


async def claimed(engine, name, options=None):
    table = await keyed(engine, options, name)
    await table.commit_write(await table.write(batch((-1, "claims the table"))))
    return table


async def write_to_the_brim(table):
    count = 0
    with suppress(OverloadedError):
        while True:
            await table.write(kilobytes(count, 50))
            count += 50
    return count


def hang(backend, verb):
    """From now on such a request for a data file of the table t is never answered."""
    request = getattr(backend, verb)

    async def hanging(path, *arguments):
        return await (anyio.sleep_forever() if path.startswith(f"{FOLDER}/bucket") else request(path, *arguments))

    setattr(backend, verb, hanging)


@pytest.mark.parametrize("buckets", ["1", "8"])
@pytest.mark.parametrize("hangs", [False, True])
@simulated
async def test_a_stuck_flush_holds_up_no_commit_of_another_table(world, hangs, buckets):
    machine = world.machine(memory_bytes=16 * MIB, commit_interval_s=10)
    engine = await machine.start()
    stuck = await claimed(engine, "t", {"bucket": buckets})
    healthy = await claimed(engine, "u")
    if hangs:
        hang(machine.process.backend, "write")
    else:
        world.inject(Fault.ERROR, f"store write {FOLDER}/bucket", times=None)
    for start in range(0, 3000, 500):
        await stuck.write(kilobytes(start, 500))
    await anyio.sleep(30)
    assert engine.budget.upkeep.used > 3 * MIB
    with anyio.fail_after(2):
        await healthy.commit_write(await healthy.write(kilobytes(0, 1000)))
    assert list(engine.problems()) == ["default.t"]


@simulated
async def test_a_stuck_table_gets_most_of_the_buffers_and_leaves_room_for_another(world):
    engine = await world.machine(memory_bytes=16 * MIB).start()
    stuck = await claimed(engine, "t")
    healthy = await claimed(engine, "u")
    world.inject(Fault.ERROR, f"store write {FOLDER}/", times=None)
    assert 1000 * await write_to_the_brim(stuck) > 0.8 * engine.budget.buffers.limit
    async with task_group() as tasks:
        tasks.start_soon(write_to_the_brim, stuck)
        await anyio.sleep(1)
        with anyio.fail_after(2):
            for start in range(0, 2000, 100):
                await healthy.write(kilobytes(start, 100))


@simulated
async def test_all_that_a_run_admitted_is_served_after_a_restart_on_a_full_warehouse(world):
    machine = world.machine(memory_bytes=16 * MIB)
    engine = await machine.start()
    large = await claimed(engine, "t")
    small = [await claimed(engine, f"u{number}") for number in range(25)]
    fill(world)
    count = await write_to_the_brim(large)
    for table in small:
        await table.write(kilobytes(0, 55))
    assert engine.budget.buffers.used > 1.08 * engine.budget.buffers.limit
    engine = await machine.restart()
    assert await (await engine.table("t")).count() == count + 1
    assert [await (await engine.table(table.name)).count() for table in small] == [56] * 25


@simulated
async def test_scans_between_writes_share_one_sort_of_a_small_intake_while_a_flush_is_stuck(world, monkeypatch):
    engine = await world.machine(memory_bytes=16 * MIB, commit_interval_s=10).start()
    table = await claimed(engine, "t", {"bucket": "4"})
    world.inject(Fault.ERROR, f"store write {FOLDER}/bucket", times=None)
    await table.write(kilobytes(0, 100))
    await anyio.sleep(20)
    for start in range(100, 5100, 500):
        await table.write(kilobytes(start, 500))
    await anyio.sleep(1)
    buffers = engine.budget.buffers
    used_before = buffers.used
    used = []
    compute = engine.runtime.compute

    async def slow(*arguments, **keywords):
        used.append(buffers.used)
        await anyio.sleep(0.1)
        return await compute(*arguments, **keywords)

    async def write_and_count(number):
        await anyio.sleep(number / 1000)
        await table.write(batch((10_000 + number, "x")))
        async with table.view() as view:
            assert await view.count() == view.offset

    monkeypatch.setattr(engine.runtime, "compute", slow)
    await map_concurrently(write_and_count, range(32), 32)
    assert max(used) - used_before < 2 * MIB


@simulated
async def test_a_stuck_compaction_holds_up_no_compaction_of_another_table(world):
    machine = world.machine(memory_bytes=16 * MIB)
    engine = await machine.start()
    stuck = await claimed(engine, "t")
    healthy = await claimed(engine, "u")
    for start in (0, 500):
        await stuck.commit_write(await stuck.write(kilobytes(start, 1000)))
        await healthy.commit_write(await healthy.write(kilobytes(start, 100)))
    hang(machine.process.backend, "write")
    async with task_group() as tasks:
        tasks.start_soon(stuck.compact)
        await anyio.sleep(20)
        assert engine.budget.compactions.used == engine.budget.compactions.limit
        with anyio.fail_after(2):
            await healthy.compact()
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("step", ["rtd.lake.version_set.write_metadata", "rtd.realtime.flush.Flush.run"])
@pytest.mark.parametrize(("writers", "count"), [(8, 100), (32, 100), (64, 10)])
@simulated
async def test_a_table_whose_commits_fail_lets_in_no_more_than_it_can_replay(world, monkeypatch, step, writers, count):
    engine = await world.machine(memory_bytes=16 * MIB).start()
    table = await claimed(engine, "t")
    written = []

    async def fail(*_):
        raise CorruptionError("a file is damaged")

    async def keep_writing(number):
        for start in itertools.count(100_000 * number, count):
            with suppress(OverloadedError):
                written.append((await table.write(kilobytes(start, count))).rows)
            if anyio.current_time() > end:
                return

    monkeypatch.setattr(step, fail)
    end = anyio.current_time() + 3
    await map_concurrently(keep_writing, range(writers), writers)
    await anyio.sleep(40)
    assert engine.statistics()[0].restarts > 5
    assert await table.count() == sum(written) + 1
    assert 0.8 < 1000 * sum(written) / engine.budget.buffers.limit < 1


@simulated
async def test_a_lookup_that_hangs_holds_up_no_lookup_in_another_table(world):
    machine = world.machine(memory_bytes=16 * MIB)
    engine = await machine.start()
    for name in ("t", "u"):
        table = await claimed(engine, name, {"bucket": "5"})
        await table.commit_write(await table.write(kilobytes(0, 2000)))
    engine = await machine.restart()
    stuck = await engine.table("t")
    healthy = await engine.table("u")
    hang(machine.process.backend, "read")
    wanted = pa.table({"k": range(20)})
    async with task_group() as tasks:
        tasks.start_soon(stuck.lookup, wanted)
        await anyio.sleep(6)
        assert engine.budget.loads.used > engine.budget.loads.limit
        with anyio.fail_after(2):
            assert len(await healthy.lookup(wanted)) == 20
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize(("writers", "count"), [(4, 100), (8, 50), (64, 5)])
@simulated
async def test_writes_that_wait_through_a_restart_of_their_table_still_leave_room(world, monkeypatch, writers, count):
    engine = await world.machine(memory_bytes=16 * MIB).start()
    table = await claimed(engine, "t")
    buffers = engine.budget.buffers

    async def fail(*_):
        await anyio.sleep(1)
        raise CorruptionError("a file is damaged")

    async def keep_writing(number):
        for start in itertools.count(100_000 * number, count):
            with suppress(OverloadedError):
                await table.write(kilobytes(start, count))
            if anyio.current_time() > end:
                return

    monkeypatch.setattr("rtd.lake.version_set.write_metadata", fail)
    end = anyio.current_time() + 15
    await map_concurrently(keep_writing, range(writers), writers)
    await until(lambda: engine.statistics()[0].state == "running")
    assert engine.statistics()[0].restarts > 5
    assert 0.8 < buffers.used / buffers.limit < 0.91


@simulated
async def test_scans_that_hang_hold_up_no_scan_of_another_table(world):
    machine = world.machine(memory_bytes=16 * MIB)
    engine = await machine.start()
    for name in ("t", "u"):
        table = await claimed(engine, name, {"deletion-vectors.enabled": "false"})
        await table.commit_write(await table.write(kilobytes(0, 1000)))
        await table.commit_write(await table.write(kilobytes(0, 1000)))
    engine = await machine.restart()
    stuck = await engine.table("t")
    healthy = await engine.table("u")
    await keys(stuck)  # With the footers cached, the scans hang in jobs that hold memory.
    hang(machine.process.backend, "read")

    async def scan_stuck():
        with suppress(OverloadedError):
            await keys(stuck)

    async with task_group() as tasks:
        for _ in range(12):
            tasks.start_soon(scan_stuck)
        await anyio.sleep(7)
        assert engine.budget.scans.contended
        with anyio.fail_after(2):
            assert len(await keys(healthy)) == 1001
        tasks.cancel_scope.cancel()
