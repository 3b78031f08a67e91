"""Jobs that run ahead of a consumer, and what they hold while it is away."""

import asyncio

import anyio
import numpy as np
import pyarrow as pa
import pytest

from rtd.budget import Budget
from rtd.realtime.read_ahead import Job, Step, read_ahead
from rtd.units import MIB
from tests.simulation.world import simulated

ROWS = 128 * 1024  # One MiB.


def jobs(count, ran=None, delay_s=0.01):
    def job(number):
        async def run():
            if ran is not None:
                ran.append(number)
            await anyio.sleep(delay_s)
            return Step(pa.record_batch({"n": np.arange(number * ROWS, (number + 1) * ROWS)}))

        return Job(2 * MIB, run)

    return [job(number) for number in range(count)]


def stream(budget, *arguments, **named):
    return read_ahead(jobs(*arguments, **named), budget.scans, budget.results)


def is_whole(batches, count):
    return np.array_equal(pa.Table.from_batches(batches)["n"].to_numpy(), np.arange(count * ROWS))


@simulated
async def test_consumers_that_stay_away_hold_nobody_up_and_lose_no_rows(world):
    budget = Budget(256 * MIB, wait_s=1)
    tasks = len(asyncio.all_tasks())
    away = [stream(budget, 12) for _ in range(50)]
    firsts = [await anext(batches) for batches in away]
    await anyio.sleep(1)
    assert len(asyncio.all_tasks()) == tasks
    assert budget.results.used <= budget.results.limit + 50 * MIB // 8
    assert budget.scans.used <= budget.scans.limit

    began = anyio.current_time()
    assert is_whole([batch async for batch in stream(budget, 12)], 12)
    assert anyio.current_time() - began < 0.05  # Side by side, and with no wait for memory.

    for first, batches in zip(firsts, away, strict=True):
        assert is_whole([first, *[batch async for batch in batches]], 12)
    assert budget.reserved == 0


@pytest.mark.parametrize(("job_s", "consumer_s"), [(0.01, 5), (5, 0)])
@simulated
async def test_a_lone_stream_runs_each_job_once_however_slow(world, job_s, consumer_s):
    ran = []
    async for _ in stream(Budget(64 * MIB), 20, ran, job_s):
        await anyio.sleep(consumer_s)
    assert ran == list(range(20))


@simulated
async def test_closing_ends_every_task(world):
    budget = Budget(256 * MIB)
    tasks = len(asyncio.all_tasks())
    batches = read_ahead([*jobs(1), *jobs(5, delay_s=3600)], budget.scans, budget.results)
    await anext(batches)
    assert len(asyncio.all_tasks()) == tasks + 5
    await batches.aclose()
    assert (len(asyncio.all_tasks()), budget.reserved) == (tasks, 0)


@simulated
async def test_an_error_comes_in_its_turn(world):
    async def fail():
        raise OSError("broken")

    budget = Budget(256 * MIB)
    batches = read_ahead([*jobs(1), Job(MIB, fail), *jobs(1, delay_s=3600)], budget.scans, budget.results)
    await anext(batches)
    with pytest.raises(OSError, match="broken"):
        await anext(batches)
    assert budget.reserved == 0


@simulated
async def test_a_small_job_does_not_wait_for_a_full_share(world):
    async def one_row():
        return Step(pa.record_batch({"n": [1]}))

    budget = Budget(256 * MIB)
    budget.scans.take(budget.scans.limit)
    assert [len(batch) async for batch in read_ahead([Job(1000, one_row)] * 2, budget.scans, budget.results)] == [1, 1]
    assert budget.scans.stalls == 0
