"""Jobs on tables of many files, and jobs that last long enough to meet outages, compactions and one another."""

import anyio
import pytest

from rtd.engine import reporting, swapping
from rtd.lake.compaction import BucketCompaction
from rtd.staging.copying import Rebucketing
from rtd.staging.matching import Matches
from rtd.tasks import task_group
from rtd.units import MIB
from tests.simulation.faults import Fault
from tests.simulation.scenes import FOLDER, batch, keyed, keys, numbered, rows, until
from tests.simulation.world import simulated

MORE_BUCKETS = [{"set": {"option": "bucket", "value": "3"}}]


async def committed(table, *batches, delete=False):
    for data in batches:
        await table.write(data, delete=delete)
        await table.commit()


def before_first_pause(monkeypatch, work):
    catch_up = swapping._catch_up

    async def disturbed(table, change):
        monkeypatch.setattr(swapping, "_catch_up", catch_up)
        seconds = await catch_up(table, change)
        await work()
        return seconds

    monkeypatch.setattr(swapping, "_catch_up", disturbed)


@simulated
async def test_two_changes_of_buckets_share_the_memory_for_staging(world):
    engine = await world.machine().start(memory_bytes=16 * MIB)
    tables = [await keyed(engine, {"file.compression": "none"}, name) for name in ("t", "u")]
    for table in tables:
        for start in range(0, 3000, 500):
            await committed(table, batch(*((key, f"{key:1000}") for key in range(start, start + 500))))
    with anyio.fail_after(600):
        async with task_group() as tasks:
            for table in tables:
                tasks.start_soon(table.alter, MORE_BUCKETS)
    assert [(table.schema.options.buckets, await table.count()) for table in tables] == [(3, 3000)] * 2


@pytest.mark.parametrize("step", ["write .*bucket-2/data-", "write .*/manifest-list"])
@simulated
async def test_a_job_outlasts_an_outage(world, step):
    table = await keyed(await world.machine().start())
    await committed(table, numbered(0, 100))
    async with task_group() as tasks:
        rule = world.inject(Fault.ERROR, f"store {step}", times=None)
        tasks.start_soon(table.alter, MORE_BUCKETS)
        await anyio.sleep(12)
        rule.withdraw()
    assert (table.schema.options.buckets, await table.count()) == (3, 100)


@simulated
async def test_writes_do_not_wait_for_the_work_that_a_late_compaction_brings(world, monkeypatch):
    table = await keyed(await world.machine().start())
    await committed(table, numbered(0, 100), numbered(50, 150))
    test_file = Matches._test_file
    is_testing = anyio.Event()

    async def slowly(*arguments):
        is_testing.set()
        await anyio.sleep(10)
        await test_file(*arguments)

    async def compact():
        await table.compact()
        monkeypatch.setattr(Matches, "_test_file", slowly)

    before_first_pause(monkeypatch, compact)
    async with task_group() as tasks:
        tasks.start_soon(table.jobs.delete_where, "k < 10")
        await is_testing.wait()
        with anyio.fail_after(3):
            await table.write(batch((200, "x")))
    assert await keys(table) == [*range(10, 150), 200]


@pytest.mark.parametrize("size", [2000, 10_000])
@simulated
async def test_a_job_gains_on_a_writer_that_is_faster_than_it(world, monkeypatch, size):
    table = await keyed(await world.machine().start())
    data = numbered(0, size)
    await committed(table, data)
    plan = Rebucketing.plan
    offsets = [-50_000]
    waits = []

    async def slowly(change, version, schema):
        await anyio.sleep((version.offsets.end - offsets[-1]) / 50_000)
        offsets.append(version.offsets.end)
        return await plan(change, version, schema)

    async def keep_writing():
        while True:
            began = anyio.current_time()
            await table.write(data)
            waits.append(anyio.current_time() - began)
            await anyio.sleep(size / 100_000)

    monkeypatch.setattr(Rebucketing, "plan", slowly)
    async with task_group() as tasks:
        tasks.start_soon(keep_writing)
        await table.alter(MORE_BUCKETS)
        await anyio.sleep(1)
        tasks.cancel_scope.cancel()
    assert max(waits) < 2
    assert await table.count() == size


@simulated
async def test_a_job_that_drops_a_damaged_file_lets_the_table_close_again(world):
    machine = world.machine()
    await committed(await keyed(await machine.start()), numbered(0, 10))
    for path in [path for path in world.store.files if path.startswith(f"{FOLDER}/bucket-0/data-")]:
        del world.store.files[path]
    table = await (await machine.restart()).table("t")
    await table.write(batch((1, "new")))
    await table.commit_despite_damage()
    assert "is missing" in reporting.problem(table.running)
    await table.jobs.replace(batch((2, "new")))
    await until(lambda: table.running.is_closed, timeout_s=7200, step_s=60)


@pytest.mark.parametrize("levels", ["2", "3"])
@simulated
async def test_a_replace_does_not_merge_its_rows_again_in_the_pause(world, monkeypatch, levels):
    table = await keyed(await world.machine().start(), {"num-levels": levels})
    await committed(table, numbered(0, 100, "old"), numbered(90, 100, "old"))
    merged = []
    merge = BucketCompaction._merge

    async def noting(part, *arguments):
        merged.append(part)
        await merge(part, *arguments)

    async def watch():
        monkeypatch.setattr(BucketCompaction, "_merge", noting)

    await anyio.sleep(120)
    before_first_pause(monkeypatch, watch)
    await table.jobs.replace(numbered(50, 150, "new"), "v = 'new'")
    assert not merged
    assert await rows(table) == [(key, "old" if key < 50 else "new") for key in range(150)]
    assert await table.check() == []


@simulated
async def test_a_match_still_counts_after_a_compaction_has_dropped_its_older_versions(world, monkeypatch):
    table = await keyed(await world.machine().start(), {"deletion-vectors.enabled": "false"})
    await committed(table, batch((1, "x")))
    await committed(table, batch((1, "x")), delete=True)
    rewrite = BucketCompaction.rewrite
    has_begun = anyio.Event()
    may_end = anyio.Event()

    async def held_up(part, **arguments):
        has_begun.set()
        await may_end.wait()
        await rewrite(part, **arguments)

    async def let_it_end():
        may_end.set()
        await until(lambda: table.running.versions.version.rows == 1)

    monkeypatch.setattr(BucketCompaction, "rewrite", held_up)
    before_first_pause(monkeypatch, let_it_end)
    async with task_group() as tasks:
        tasks.start_soon(table.compact)
        await has_begun.wait()
        await committed(table, batch((1, "again")))
        assert (await table.jobs.delete_where("v = 'again'"))["rows"] == 1
    assert await keys(table) == []
