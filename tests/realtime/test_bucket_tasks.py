"""`BucketTasks` are fed in bulk: hand-offs do not grow with the buckets, nor store writes with the requests."""

from collections import Counter

import anyio
import numpy as np
import pyarrow as pa
import pytest

from rtd.errors import UnavailableError
from rtd.format.definition import TableDefinition
from rtd.realtime import ArrowRealtimeStore, RealtimeContext, RealtimeWriter
from rtd.realtime.bucket_tasks import TASKS_MAX, BucketTasks
from rtd.tasks import task_group
from tests.simulation.world import simulated
from tests.support.tables import definition, scan


async def partitioned(world):
    catalog = world.catalog()
    await catalog.create("t", TableDefinition.from_json(definition({"p": "BIGINT"}, partition_by=["p"])))
    return await catalog.open("t")


def over(buckets):
    return pa.record_batch({"p": np.arange(buckets)})


@simulated
async def test_requests_over_a_thousand_buckets_cost_few_hand_offs_and_one_write_to_each_store(world, monkeypatch):
    counts = Counter()

    def count(owner, method):
        original = getattr(owner, method)

        def counted(*arguments, **keywords):
            counts[method] += 1
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, method, counted)

    table = await partitioned(world)
    count(BucketTasks, "_enqueue")
    count(ArrowRealtimeStore, "write")
    count(table.files.runtime, "compute")
    context = RealtimeContext(table)
    async with task_group() as tasks:
        writer = RealtimeWriter(context, tasks=tasks)
        for offset in range(0, 20_000, 1000):
            writer.apply(writer.check(over(1000)), offset)
            await anyio.sleep(0.01)
        assert counts["_enqueue"] == counts["write"] == 0
        await writer.seal()
    assert 0 < counts["_enqueue"] <= 2 * TASKS_MAX
    assert counts["write"] == 1000
    assert counts["compute"] <= 4
    assert context.statistics().sealed_rows == 20_000


@simulated
async def test_buckets_flush_side_by_side(world):
    table = await partitioned(world)
    world.random.uniform = lambda low, high: high  # A request takes 10 ms.
    async with task_group() as tasks:
        writer = RealtimeWriter(RealtimeContext(table), tasks=tasks)
        writer.apply(writer.check(over(64)), 0)
        with anyio.fail_after(64 * 0.01 / 4):
            assert len(await writer.prepare_commit_with_progress(64)) == 64


@simulated
async def test_rows_are_routed_in_the_background_and_read_once_meanwhile(world):
    context = RealtimeContext(await partitioned(world))
    rows = pa.record_batch({"p": np.arange(30_000) % 4})
    async with task_group() as tasks:
        writer = RealtimeWriter(context, tasks=tasks)
        for number in range(6):
            writer.apply(writer.check(rows), number * len(rows))
            assert (await scan(context)).num_rows == (number + 1) * len(rows)
    assert len(context.buckets) == 4


@simulated
async def test_a_store_that_fails_in_one_task_ends_the_context(world):
    class Failing(ArrowRealtimeStore):
        async def write(self, batch):
            raise OSError("no room to spill")

    table = await partitioned(world)
    context = RealtimeContext(table, Failing)
    async with task_group() as tasks:
        writer = RealtimeWriter(context, tasks=tasks)
        writer.apply(writer.check(over(100)), 0)
        with pytest.raises(OSError, match="no room to spill"):
            await writer.seal()
    with pytest.raises(UnavailableError, match="no room to spill"):
        await scan(context)
    assert table.files.budget.reserved == 0
