"""Commits come when they are due, whatever else is under way."""

import anyio
import pyarrow as pa
import pytest

from rtd.errors import OverloadedError, UnavailableError
from rtd.lake.compaction import Compaction
from rtd.tasks import task_group
from rtd.wal import Log
from tests.simulation.faults import Fault
from tests.simulation.scenes import appending, batch, keyed, lake_rows, numbered, rows, until
from tests.simulation.world import simulated
from tests.support.tables import create


@pytest.fixture
def gate(monkeypatch):
    """Holds each compaction back, once its files are written, until `is_open`."""

    class Gate:
        is_open, held = False, 0

    async def held_back(work):
        await rewrite(work)
        if work.buckets and work.lets_commits_pass:
            Gate.held += 1
            await until(lambda: Gate.is_open, timeout_s=10_000, step_s=1)

    rewrite = Compaction.rewrite
    monkeypatch.setattr(Compaction, "rewrite", held_back)
    return Gate


async def until_compacting(table, gate):
    """Commit overlapping rows, and return them as a dictionary."""
    expected = {}
    while not gate.held:
        key = len(expected) // 2
        await table.write(batch((key, "old"), (100 - key, "old")))
        await table.commit()
        await anyio.sleep(1)
        expected |= {key: "old", 100 - key: "old"}
    return expected


@pytest.mark.parametrize("vectors", ["true", "false"])
@simulated
async def test_commits_pass_a_compaction_and_outrank_what_it_copied(world, gate, vectors):
    engine = await world.machine(commit_interval_s=10).start()
    table = await keyed(engine, {"deletion-vectors.enabled": vectors})
    expected = await until_compacting(table, gate) | {1: "new"}
    await table.write(batch((1, "new")))
    await table.write(batch((2, None)), delete=True)
    del expected[2]
    await anyio.sleep(11)
    assert await lake_rows(world) == sorted(expected.items())
    assert engine.statistics()[0].compactions == 0

    gate.is_open = True
    await until(lambda: engine.statistics()[0].compactions)
    assert await lake_rows(world) == await rows(table) == sorted(expected.items())
    assert await table.check() == []


@pytest.mark.parametrize("create", [keyed, appending])
@simulated
async def test_commits_pass_a_full_compaction(world, gate, create):
    table = await create(await world.machine().start())
    for key in (1, 2):
        await table.write(batch((key, "a")))
        await table.commit()
    async with task_group() as tasks:
        tasks.start_soon(table.compact)
        await until(lambda: gate.held)
        await table.commit((await table.write(batch((3, "a")))).offset)
        gate.is_open = True
    assert await lake_rows(world) == [(1, "a"), (2, "a"), (3, "a")]
    assert await table.check() == []


@pytest.mark.parametrize(("row_bytes", "files_meanwhile"), [(100, 1), (1_500_000, 2)])
@simulated
async def test_a_third_of_dead_rows_is_purged_once_writes_leave_time(world, row_bytes, files_meanwhile):
    async def write(part, keys, value):
        rows = pa.table({"part": [part] * len(keys), "id": keys, "value": [value] * len(keys)})
        await table.commit_write(await table.write(rows))

    async def files_of_the_worn_partition():
        (bucket,) = [bucket for bucket in (await table.describe())["buckets"] if bucket["partition"] == "part=0"]
        return sum(level["files"] for level in bucket["levels"])

    engine = await world.machine(commit_interval_s=3600).start()
    columns = {"part": "BIGINT", "id": "BIGINT", "value": "STRING"}
    table = await create(engine, columns, ["part", "id"], partition_by=["part"], options={"bucket": "1"})
    await write(0, range(4000), "old")
    await write(0, range(2000), "new")
    for _ in range(70):
        await write(1, [0], "x" * row_bytes)
        await anyio.sleep(1)
    assert await files_of_the_worn_partition() == files_meanwhile
    await anyio.sleep(61)
    assert await files_of_the_worn_partition() == 1
    worn = [(0, key, "new" if key < 2000 else "old") for key in range(4000)]
    assert await lake_rows(world) == [*worn, (1, 0, "x" * row_bytes)]


@simulated
async def test_a_stop_gives_up_a_compaction_and_commits(world, gate):
    machine = world.machine()
    table = await keyed(await machine.start())
    expected = await until_compacting(table, gate) | {50: "last"}
    await table.write(batch((50, "last")))
    with anyio.fail_after(5):
        await machine.stop()
    assert await lake_rows(world) == sorted(expected.items())


@simulated
async def test_writers_that_outrun_compaction_are_pushed_back_until_it_ends(world, gate):
    engine = await world.machine(commit_interval_s=3600).start()
    engine.budget.buffers.limit = 30_000
    table = await keyed(engine, {"deletion-vectors.enabled": "false"})

    async def flood():
        for _ in range(100):
            await table.write(numbered(0, 400))

    with pytest.raises(OverloadedError):
        await flood()
    assert engine.statistics()[0].level_0_runs == 13
    gate.is_open = True
    await table.write(numbered(0, 400))


@simulated
async def test_a_write_that_a_whole_commit_overtakes_is_committed_in_its_turn(world, monkeypatch):
    table = await keyed(await world.machine(commit_interval_s=10).start())
    await table.write(batch((1, "a")))
    await anyio.sleep(9)
    append = Log.append

    async def slowly(*arguments):
        await append(*arguments)
        await anyio.sleep(3)

    monkeypatch.setattr(Log, "append", slowly)
    await table.write(batch((2, "a")))
    await anyio.sleep(11)
    assert await lake_rows(world) == [(1, "a"), (2, "a")]


@simulated
async def test_a_stop_gives_up_a_full_compaction_too(world, gate):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.write(batch((1, "a")))

    async def compact():
        with pytest.raises(UnavailableError, match="the daemon is stopping"):
            await table.compact()

    async with task_group() as tasks:
        tasks.start_soon(compact)
        await until(lambda: gate.held)
        with anyio.fail_after(5):
            await machine.stop()


@simulated
async def test_commits_pass_the_search_for_orphans(world):
    table = await keyed(await world.machine().start())
    await table.write(batch((1, "a")))
    world.random.uniform = lambda low, high: high
    listing = world.inject(Fault.PAUSE, "store list .*/manifest$")
    await until(lambda: listing.hits, timeout_s=4000, step_s=1)
    with anyio.fail_after(10):
        await table.commit((await table.write(batch((2, "a")))).offset)
