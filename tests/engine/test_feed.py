"""Following a table's changes."""

import anyio
import pytest

from rtd.errors import ConflictError, NotFoundError, UnavailableError
from rtd.tasks import task_group
from rtd.units import KIB
from tests.simulation.faults import Fault
from tests.simulation.scenes import appending, batch, foreign_commit, keyed, numbered
from tests.simulation.world import STATE, simulated


def listed(changes):
    return [tuple(row.values()) for row in changes.to_pylist()]


async def so_far(table, start=None, **options):
    async with table.changes(start, follow=False, **options) as feed:
        return [change async for changes in feed for change in listed(changes)]


async def take(feed, count):
    found = []
    with anyio.fail_after(60):
        while len(found) < count:
            found += listed(await anext(aiter(feed)))
    return found


@simulated
async def test_a_follower_resumes_at_any_offset_across_commits_crashes_and_stops(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.write(batch((1, "a"), (2, "a")))
    await table.commit()
    await table.write(batch((1, None)), delete=True)
    table = await (await machine.restart()).table("t")
    await table.write(numbered(0, 1).slice(0, 0), position=("source", "takes an offset"))
    await table.write(batch((2, "b")))
    await machine.stop()
    table = await (await machine.start()).table("t")
    await table.write(batch((3, "c")))
    every = [(0, "+I", 1, "a"), (1, "+I", 2, "a"), (2, "-D", 1, None), (4, "+I", 2, "b"), (5, "+I", 3, "c")]
    for start in range(7):
        assert await so_far(table, start) == [change for change in every if change[0] >= start]
    with pytest.raises(ConflictError, match="end at 6"):
        await so_far(table, 7)


@simulated
async def test_the_current_rows_join_the_changes_without_gap_or_overlap(world):
    table = await keyed(await world.machine().start())
    await table.write(batch((1, "a"), (1, "b")))
    async with table.changes(initial=True) as feed:
        await table.write(batch((1, "c")))
        await table.commit()
        assert await take(feed, 2) == [(None, "+I", 1, "b"), (2, "+I", 1, "c")]
        began = anyio.current_time()
        assert (await anext(aiter(feed))).num_rows == 0
        assert anyio.current_time() - began == pytest.approx(5)


@simulated
async def test_a_live_follower_sees_each_change_once_while_segments_move_slowly_and_the_table_restarts(world):
    table = await appending(await world.machine(commit_interval_s=0.05).start())
    world.inject(Fault.PAUSE, "disk rename", times=3)

    async def write():
        for key in range(30):
            await table.write(batch((key, "x")))
            await anyio.sleep(0.03)
            if key == 20:
                await table.commit()
                await anyio.sleep(0.5)  # The other engine does not retry if a compaction gets ahead of it.
                await foreign_commit(world, (-1, "not a change of ours"))

    async with table.changes() as feed, task_group() as tasks:
        tasks.start_soon(write)
        await anyio.sleep(0.2)
        assert await take(feed, 30) == [(key, "+I", key, "x") for key in range(30)]


@simulated
async def test_changes_beyond_the_retention_are_refused_and_their_files_go(world):
    machine = world.machine(changes_retention_s=100)
    table = await appending(await machine.start())
    for key in (1, 2):
        await table.write(batch((key, "x")))
        await table.commit()
        await anyio.sleep(70)
    with pytest.raises(ConflictError, match="or from offset 1"):
        await so_far(table, 0)
    assert await so_far(table, 1) == [(1, "+I", 2, "x")]
    await machine.stop()
    await machine.start()
    await anyio.sleep(70)
    assert machine.drive.files(STATE / "tables") == {}


@simulated
async def test_a_slow_follower_holds_up_nothing_and_is_told_that_it_fell_behind(world):
    machine = world.machine(log_bytes_max=100 * KIB)
    engine = await machine.start()
    table = await appending(engine)
    async with table.changes() as feed:
        await table.write(batch((0, "x")))
        await take(feed, 1)
        for _ in range(20):
            await table.write(numbered(0, 10, "x" * 1000))
        await table.commit()
        assert engine.budget.scans.used == engine.budget.buffers.used == engine.budget.buffers.stalls == 0
        assert sum(len(file.data) for file in machine.drive.files(STATE / "tables").values()) <= 25 * KIB
        with pytest.raises(ConflictError, match="not kept here"):
            await take(feed, 1)


@simulated
async def test_no_follower_passes_a_truncate_unaware(world):
    table = await appending(await world.machine().start())
    await table.write(batch((1, "x")))
    await table.truncate()
    await table.write(batch((2, "x")))
    async with table.changes(0) as feed:
        assert await take(feed, 1) == [(0, "+I", 1, "x")]
        with pytest.raises(ConflictError, match=r"truncated.*from offset 2"):
            await take(feed, 1)


@simulated
async def test_after_an_alter_a_follower_starts_again_and_gets_old_changes_in_the_new_columns(world):
    table = await appending(await world.machine().start())
    async with table.changes() as feed:
        await table.write(batch((1, "x")))
        await table.alter([{"add": {"name": "n", "type": "INT"}}])
        await table.write(batch((2, "x")))
        assert await take(feed, 1) == [(0, "+I", 1, "x")]
        with pytest.raises(ConflictError, match="follow again from offset 1"):
            await take(feed, 1)
    assert await so_far(table, 0) == [(0, "+I", 1, "x", None), (1, "+I", 2, "x", None)]


@simulated
async def test_a_follower_is_told_when_changes_that_it_saw_were_lost_to_a_takeover(world):
    table = await appending(await world.machine().start())
    async with table.changes() as feed:
        await table.write(batch((1, "lost")))
        await take(feed, 1)
        await (await (await world.machine("b").start()).table("t")).takeover()
        await table.takeover()
        await table.write(batch((2, "has the same offset"), (3, "x")))
        with pytest.raises(ConflictError, match="set aside"):
            await take(feed, 1)


@simulated
async def test_disk_faults_and_a_drop_end_a_feed_with_errors_that_say_what_to_do(world):
    machine = world.machine()
    engine = await machine.start()
    table = await appending(engine)
    await table.write(batch((1, "x")))
    await table.commit()
    world.inject(Fault.ERROR, "disk read")
    with pytest.raises(UnavailableError, match="Input/output"):
        await so_far(table, 0)
    ((path, file),) = machine.drive.files(STATE / "tables").items()
    file.data[-1] ^= 1
    with pytest.raises(ConflictError, match="damaged; follow again"):
        await so_far(table, 0)
    machine.drive.link((path, None))
    with pytest.raises(ConflictError, match=r"No such file.*follow again"):
        await so_far(table, 0)
    async with table.changes() as feed:
        await engine.drop_table("t")
        with pytest.raises(NotFoundError):
            await take(feed, 1)


@pytest.mark.parametrize("error", [ConflictError, NotFoundError])
@simulated
async def test_a_follower_at_another_daemon_is_told_of_the_owners_write_or_drop(world, error):
    owner = await world.machine("a").start()
    table = await keyed(owner)
    other = await (await world.machine("b").start()).table("t")
    await table.commit_write(await table.write(batch((1, "a"))))
    async with other.changes() as feed:
        steps = len(world.steps)
        for _ in range(20):
            assert not (await anext(aiter(feed))).num_rows
        assert sum(step.startswith("b store") for step in world.steps[steps:]) <= 30
        if error is ConflictError:
            await table.commit_write(await table.write(batch((2, "a"))))
        else:
            await owner.drop_table("t")
        with anyio.fail_after(20), pytest.raises(error):
            await take(feed, 1)
