"""What small writes cost, by counts, and that each keeps its own result when they are joined."""

import asyncio

import anyio
import pyarrow as pa
import pytest

from rtd.errors import InvalidInputError
from rtd.realtime import RealtimeWriter
from rtd.tasks import task_group
from tests.simulation.scenes import batch, keyed, keys
from tests.simulation.world import simulated
from tests.support.tables import create, running


@pytest.fixture
def checks(monkeypatch):
    """The number of rows in each check so far."""
    sizes = []
    check = RealtimeWriter.check

    def counted(writer, rows, **options):
        sizes.append(rows.num_rows)
        return check(writer, rows, **options)

    monkeypatch.setattr(RealtimeWriter, "check", counted)
    return sizes


async def write_at_once(table, batches):
    """Each write's result, or the error that refused it."""
    answers = {}

    async def write(number, rows):
        try:
            answers[number] = await table.write(rows)
        except InvalidInputError as error:
            answers[number] = error

    async with task_group() as tasks:
        for number, rows in enumerate(batches):
            tasks.start_soon(write, number, rows)
    return [answers[number] for number in range(len(batches))]


@simulated
async def test_concurrent_one_row_writes_share_their_checks_and_syncs(world, checks):
    table = await keyed(await world.machine().start())
    await table.write(batch((100, "a")))
    steps = len(world.steps)
    checks.clear()
    results = await write_at_once(table, [batch((key, "a")) for key in range(64)])
    assert [(result.rows, result.offset) for result in results] == [(1, offset) for offset in range(2, 66)]
    assert 1 <= sum(" disk sync" in step for step in world.steps[steps:]) <= 2
    assert sum(checks) == 64
    assert len(checks) <= 2


@simulated
async def test_writes_that_arrive_during_a_sync_share_the_next_one(world):
    table = await keyed(await world.machine().start())
    await table.write(batch((100, "a")))
    steps = len(world.steps)
    async with task_group() as tasks:
        for key in range(64):
            tasks.start_soon(table.write, batch((key, "a")))
            await anyio.lowlevel.checkpoint()
    assert sum(" disk sync" in step for step in world.steps[steps:]) == 2


@simulated
async def test_a_lone_write_costs_one_sync_and_waits_for_no_timer(world):
    table = await keyed(await world.machine().start())
    await table.write(batch((0, "a")))
    world.random.uniform = lambda low, high: 0  # The disk takes no time, so any that passes is a timer's.
    for key in range(1, 10):
        steps = len(world.steps)
        began = anyio.current_time()
        await table.write(batch((key, "a")))
        assert anyio.current_time() == began
        assert [step.split()[1:3] for step in world.steps[steps:]] == [["disk", "append"], ["disk", "sync"]]


async def test_a_lone_write_costs_one_hand_off_to_a_thread(tmp_path, monkeypatch):
    async with running(tmp_path) as engine:
        table = await keyed(engine)
        await table.write(batch((0, "a")))
        hand_offs = []
        hand_off = engine.runtime._hand_off
        monkeypatch.setattr(engine.runtime, "_hand_off", lambda *job: hand_offs.append(job) or hand_off(*job))
        for key in range(10):
            await table.write(batch((key, "a")))
        assert len(hand_offs) == 10


@simulated
async def test_a_bad_write_among_joined_ones_fails_alone_with_its_own_row_number(world, checks):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.write(batch((1000, "a")))
    bad = batch((500, "a"), (501, "a"), (None, "a"))
    (alone,) = await write_at_once(table, [bad])
    assert "row 3" in str(alone)

    batches = [batch((key, "a")) for key in range(64)]
    batches[40] = bad
    checks.clear()
    answers = await write_at_once(table, batches)
    assert max(checks) > 60
    assert len(checks) <= 15
    assert str(answers.pop(40)) == str(alone)
    assert [result.offset for result in answers] == [*range(2, 65)]
    expected = [*range(40), *range(41, 64), 1000]
    assert await keys(table) == await keys(await (await machine.restart()).table("t")) == expected


@simulated
async def test_joined_writes_do_not_change_how_each_others_values_are_read(world):
    table = await create(await world.machine().start(), {"day": "DATE"})
    await table.write(pa.record_batch({"day": ["2024-01-01"]}))
    settled, ambiguous = await write_at_once(
        table, [pa.record_batch({"day": [text]}) for text in ("25/02/2024", "01/02/2024")]
    )
    assert settled.rows == 1
    assert isinstance(ambiguous, InvalidInputError)


@simulated
async def test_joined_writes_may_pass_together_a_limit_that_holds_for_one_request(world):
    table = await create(await world.machine().start(), {"p": "BIGINT"}, partition_by=["p"])
    await table.write(pa.record_batch({"p": [0]}))
    batches = [pa.record_batch({"p": range(start, start + 100)}) for start in range(0, 10_100, 100)]
    assert [result.rows for result in await write_at_once(table, batches)] == [100] * 101


@simulated
async def test_a_caller_who_leaves_takes_no_joined_write_with_it(world):
    engine = await world.machine().start()
    table = await keyed(engine)
    await table.write(batch((100, "a")))
    writes = [asyncio.create_task(table.write(batch((key, "a")))) for key in range(8)]
    await anyio.lowlevel.checkpoint()
    writes.pop(3).cancel()
    await asyncio.gather(*writes)
    assert set(await keys(table)) - {3} == {0, 1, 2, 4, 5, 6, 7, 100}
    await table.commit()
    assert engine.budget.reserved == 0
