"""Hundreds of tables that are written at the same moment."""

import anyio
import pytest

from rtd.engine import pacer
from rtd.tasks import map_concurrently, task_group
from tests.simulation.scenes import appending, batch, keyed
from tests.simulation.world import simulated


@pytest.mark.parametrize(("tables", "begin_s"), [(1, 10), (7, 7), (40, 5)])
@simulated
async def test_a_crowd_of_commits_begins_early_by_the_time_that_it_needs(world, monkeypatch, tables, begin_s):
    monkeypatch.setattr(pacer, "_SMALL_COMMIT_S", 0.5)
    engine = await world.machine(commit_interval_s=10).start()
    created = [await appending(engine, name=f"t{number}") for number in range(tables)]
    for table in created:
        await table.commit_write(await table.write(batch((1, "a"))))
    await anyio.sleep(60)
    await map_concurrently(lambda table: table.write(batch((2, "b"))), created, tables)
    await anyio.sleep(begin_s - 0.5)
    assert {figures.commits for figures in engine.statistics()} == {1}
    await anyio.sleep(1)
    assert 2 in {figures.commits for figures in engine.statistics()}
    await anyio.sleep(10 - begin_s)
    assert {figures.commits for figures in engine.statistics()} == {2}


@simulated
async def test_the_commits_that_one_table_is_asked_for_bring_no_other_forward(world):
    engine = await world.machine(commit_interval_s=10).start()
    quiet, busy = [await appending(engine, name=name) for name in ("quiet", "busy")]
    await quiet.write(batch((1, "a")))
    began = anyio.current_time()
    while anyio.current_time() < began + 9.5:
        await busy.commit_write(await busy.write(batch((1, "a"))))
    assert await quiet.count(committed=True) == 0


@simulated
async def test_a_commit_that_is_asked_for_leaves_the_line(world, monkeypatch):
    table = await appending(await world.machine(commit_interval_s=1).start())
    written = await table.write(batch((1, "a")))
    monkeypatch.setattr(pacer, "_TURN_S_MIN", 100)
    await anyio.sleep(2)
    assert await table.count(committed=True) == 0
    with anyio.fail_after(1):
        await table.commit_write(written)


@simulated
async def test_a_compaction_that_has_fallen_far_behind_passes_the_crowd(world):
    engine = await world.machine(commit_interval_s=3600).start()
    table = await keyed(engine, {"deletion-vectors.enabled": "false"})
    runs = []
    async with task_group() as crowd:
        for _ in range(5000):
            crowd.start_soon(engine._shared.pacer.wait_for_turn)
        for number in range(30):
            await table.commit_write(await table.write(batch((1, str(number)))))
            await anyio.sleep(0.1)
            runs.append(engine.statistics()[0].level_0_runs)
        crowd.cancel_scope.cancel()
    assert 10 < max(runs) <= 14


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
