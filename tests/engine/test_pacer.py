"""Hundreds of tables that are written at the same moment."""

import anyio
import pytest

from rtd.engine import pacer
from rtd.tasks import map_concurrently
from tests.simulation.scenes import appending, batch
from tests.simulation.world import simulated


@pytest.mark.parametrize(("tables", "begin_s"), [(1, 10), (40, 5)])
@simulated
async def test_only_a_crowd_of_commits_begins_before_the_interval_is_over(world, monkeypatch, tables, begin_s):
    monkeypatch.setattr(pacer, "_SMALL_COMMIT_S", 0.5)
    engine = await world.machine(commit_interval_s=10).start()
    created = [await appending(engine, name=f"t{number}") for number in range(tables)]
    for table in created:
        await table.commit_write(await table.write(batch((1, "a"))))
    await anyio.sleep(60)
    await map_concurrently(lambda table: table.write(batch((2, "b"))), created, tables)
    await anyio.sleep(begin_s - 0.5)
    assert {figures.commits for figures in engine.statistics()} == {1}
    await anyio.sleep(1.5)
    assert {figures.commits for figures in engine.statistics()} == {2}


@simulated
async def test_jobs_begin_one_by_one_and_an_awaited_one_passes_those_in_the_background(world):
    async def job(name):
        await shared.wait_for_turn(is_awaited=name == "awaited")
        began[name] = anyio.current_time()

    shared = pacer.Pacer()
    began = {}
    await map_concurrently(job, [*range(20), "awaited"], 21)
    times = [began[number] for number in range(20)]
    assert times == sorted(set(times))
    assert began["awaited"] < times[1]
