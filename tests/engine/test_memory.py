"""Followers and partitions stay within the budget, and leave room for other tables."""

import anyio
import numpy as np
import pyarrow as pa

from rtd.tasks import task_group
from rtd.units import MIB
from rtd.wal.disk import Disk
from tests.simulation.faults import Fault
from tests.simulation.scenes import appending, batch, keyed, until
from tests.simulation.world import simulated
from tests.support.tables import create, running


async def test_a_large_write_is_loaded_once_for_fifty_followers(tmp_path, monkeypatch):
    count = 26 * 1024
    rows = pa.record_batch({"k": np.arange(count), "v": pa.repeat("x" * 1012, count)})
    sizes_read = []
    read = Disk.read

    def counted(disk, path, start, size):
        sizes_read.append(size)
        return read(disk, path, start, size)

    async with running(tmp_path, memory_bytes=256 * MIB) as engine:
        table = await appending(engine)
        await table.write(rows)
        monkeypatch.setattr(Disk, "read", counted)
        budget = engine.budget
        allocated = pa.total_allocated_bytes()
        accounted = []
        outside_the_log = []

        async def follow(rows_wanted):
            offset = 0
            async with table.changes(0, follow=False) as feed:
                async for changes in feed:
                    assert changes["k"][0].as_py() == offset
                    assert changes.get_total_buffer_size() < MIB
                    offset += changes.num_rows
                    accounted.append(budget.reserved + budget.cache.used)
                    outside_the_log.append(pa.total_allocated_bytes() - allocated)
                    if offset >= rows_wanted:
                        break
            assert offset >= rows_wanted

        async with task_group() as tasks:
            for rows_wanted in [count] * 2 + [1000] * 48:
                tasks.start_soon(follow, rows_wanted)
    assert sum(size > MIB for size in sizes_read) == 1
    assert sum(sizes_read) < 2 * rows.nbytes
    assert 2 * rows.nbytes <= max(accounted) < 4 * rows.nbytes
    assert max(outside_the_log) < 2 * rows.nbytes


@simulated
async def test_rows_over_three_thousand_partitions_hold_a_small_multiple_of_their_size(world):
    machine = world.machine(memory_bytes=256 * MIB)
    engine = await machine.start()
    columns = {"p": "BIGINT", "k": "BIGINT", "v": "STRING"}
    scattered = await create(engine, columns, ["p", "k"], ["p"], {"bucket": "1"}, "scattered")
    other = await keyed(engine)
    numbers = np.arange(30_000)
    rows = pa.record_batch({"p": numbers % 3000, "k": numbers, "v": pa.repeat("x" * 144, len(numbers))})
    buffers = engine.budget.buffers

    async def check_room():
        assert rows.nbytes <= buffers.used < 4 * rows.nbytes
        with anyio.fail_after(1):
            await other.write(batch(*((key, "x" * 1000) for key in range(200))))
        assert buffers.stalls == 0

    await scattered.write(rows)
    await check_room()
    assert await scattered.count("p < 10") == 100
    await check_room()

    uploads = world.inject(Fault.ERROR, "store write .*/scattered/.*/data-", times=None)
    async with task_group() as tasks:
        tasks.start_soon(scattered.commit)
        await until(lambda: uploads.hits > 100)
        await check_room()
        with anyio.fail_after(1):
            await other.commit()
        tasks.cancel_scope.cancel()
    machine.crash()
