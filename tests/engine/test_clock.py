"""A wall clock that is wrong for a while costs no retry its harmlessness, and no snapshot its expiry."""

import anyio
import pytest

from rtd.errors import ConflictError
from rtd.format.snapshot import Snapshot
from tests.simulation.clock import InlineRuntime, now_ms
from tests.simulation.scenes import FOLDER, appending, batch, keys, snapshot_ids
from tests.simulation.world import simulated

HOUR = 3600
YEAR_MS = 365 * 24 * HOUR * 1000
KEEP_TWO = {"snapshot.num-retained.min": "2"}


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        ahead_ms = 0

    monkeypatch.setattr(InlineRuntime, "now_ms", lambda _: now_ms() + Clock.ahead_ms)
    return Clock


async def commit_each(table, numbers, pause_s=10):
    for key in numbers:
        await table.commit_write(await table.write(batch((key, "a"))))
        await anyio.sleep(pause_s)


@pytest.mark.parametrize("restarts", ["never", "while it is ahead", "once it is back", "both times"])
@pytest.mark.parametrize("producer", ["loader", "0123456789abcdef" * 2])
@simulated
async def test_a_year_ahead_for_three_commits_doubles_no_retry_and_stops_no_expiry(world, clock, restarts, producer):
    machine = world.machine()
    table = await appending(await machine.start(), KEEP_TWO)
    await table.commit_write(await table.write(batch((0, "a")), producer=producer, sequence=1))
    clock.ahead_ms = YEAR_MS
    if restarts in ("while it is ahead", "both times"):
        table = await (await machine.restart()).table("t")
    await commit_each(table, [1, 2, 3])
    clock.ahead_ms = 0
    if restarts in ("once it is back", "both times"):
        table = await (await machine.restart()).table("t")

    assert (await table.write(batch((0, "a")), producer=producer, sequence=1)).duplicate
    await commit_each(table, [4, 5, 6])
    await anyio.sleep(HOUR + 200)
    assert len(snapshot_ids(world)) == 2
    assert await keys(table) == [*range(7)]


@simulated
async def test_a_year_ahead_takes_nothing_from_readers_and_followers(world, clock):
    table = await appending(await world.machine().start(), KEEP_TWO)
    await commit_each(table, [1, 2, 3])
    async with table.scan() as plan:
        clock.ahead_ms = YEAR_MS
        await commit_each(table, [4, 5, 6], pause_s=40)
        assert sum([rows.num_rows async for rows in plan]) == 3
    assert snapshot_ids(world)[0] == 1
    async with table.changes(0, follow=False) as feed:
        assert sum([rows.num_rows async for rows in feed]) == 6


@simulated
async def test_snapshots_that_were_all_dated_a_year_ahead_expire(world, clock):
    """Earlier versions handed a wrong date down from each snapshot to the next."""
    machine = world.machine()
    clock.ahead_ms = YEAR_MS
    await commit_each(await appending(await machine.start(), KEEP_TWO), range(10))
    await machine.stop()
    clock.ahead_ms = 0
    await commit_each(await (await machine.start()).table("t"), [10, 11])
    await anyio.sleep(HOUR + 200)
    assert len(snapshot_ids(world)) == 2
    assert (
        Snapshot.decode(world.store.files[f"{FOLDER}/snapshot/snapshot-{snapshot_ids(world)[-1]}"]).time_ms < now_ms()
    )


@simulated
async def test_the_followers_history_from_a_year_ahead_is_let_go(world, clock):
    machine = world.machine()
    clock.ahead_ms = YEAR_MS
    table = await appending(await machine.start())
    await commit_each(table, [1])
    clock.ahead_ms = 0
    await commit_each(table, [2])
    await anyio.sleep(HOUR + 200)
    with pytest.raises(ConflictError, match="beyond the retention"):
        async with table.changes(0):
            pass


@simulated
async def test_a_clock_that_was_a_year_behind_costs_no_producer(world, clock):
    table = await appending(await world.machine().start(), KEEP_TWO)
    await table.write(batch((0, "a")), producer="loader", sequence=1)
    clock.ahead_ms = -YEAR_MS
    await commit_each(table, [1, 2, 3])
    clock.ahead_ms = 0
    for key in range(4, 8):
        await commit_each(table, [key], pause_s=12 * HOUR)
    assert (await table.write(batch((0, "a")), producer="loader", sequence=1)).duplicate
