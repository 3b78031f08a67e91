"""Small lookups share a view, and find uncommitted rows without a search."""

import asyncio

import anyio
import pyarrow as pa
import pytest

from rtd.errors import CorruptionError, InvalidInputError
from rtd.realtime import TableView, memory
from rtd.tasks import map_concurrently, task_group
from tests.simulation.scenes import batch, keyed, numbered
from tests.simulation.world import simulated
from tests.support.tables import create, tuples


def keys_of(*keys):
    return pa.record_batch({"k": list(keys)})


@pytest.fixture
def pins(monkeypatch):
    pin, calls = TableView.pin, []
    monkeypatch.setattr(TableView, "pin", lambda *given, **named: calls.append(1) or pin(*given, **named))
    return calls


@simulated
async def test_lookups_that_arrive_together_share_a_view_and_keep_their_own_rows(world, pins):
    table = await keyed(await world.machine().start(), {"bucket": "3"})
    await table.write(numbered(0, 40, "old"))
    await table.commit()
    await table.write(numbered(30, 50, "new"))
    asked = [[key, key + 1, key] for key in range(0, 60, 2)]
    found = await map_concurrently(lambda keys: table.lookup(keys_of(*keys)), asked, len(asked))
    assert [set(tuples(rows)) for rows in found] == [
        {(key, "new" if key >= 30 else "old") for key in keys if key < 50} for keys in asked
    ]
    assert max(map(len, found)) == 2
    assert len(pins) == 2


@pytest.mark.parametrize("count", [1, 20])
@simulated
async def test_a_loop_of_lookups_that_wait_for_nothing_leaves_other_tasks_their_turns(world, count):
    table = await keyed(await world.machine().start())
    await table.write(numbered(0, 20, "new"))
    for _ in range(5):
        turns = []
        asyncio.get_running_loop().call_soon(turns.append, 1)
        for _ in range(2):
            assert len(await table.lookup(keys_of(*range(count)))) == count
        assert turns


@simulated
async def test_a_bad_key_or_a_damaged_file_fails_only_the_lookup_that_has_it(world):
    machine = world.machine()
    table = await create(await machine.start(), {"k": "BIGINT", "v": "STRING"}, ["k", "v"], ["v"])
    await table.write(batch((1, "sound"), (2, "cut")))
    await machine.stop()
    (path,) = (path for path in world.store.files if "v=cut" in path)
    world.store.files[path] = world.store.files[path][:50]
    table = await (await machine.start()).table("t")
    await table.write(batch((3, "sound")))

    async def outcome(key):
        try:
            return tuples(await table.lookup(batch(key)))
        except (InvalidInputError, CorruptionError) as error:
            return error.status

    asked = [(1, "sound"), (2, "cut"), (None, "sound"), (1, "sound"), (3, "sound")]
    assert await map_concurrently(outcome, asked) == [[asked[0]], 500, 400, [asked[0]], [asked[4]]]


@simulated
async def test_a_leader_that_is_cancelled_strands_nobody(world):
    table = await keyed(await world.machine().start())
    await table.write(numbered(0, 4))
    found = []

    async def look_up(key):
        with anyio.CancelScope() as scope:
            if key == 1:
                scope.cancel()
            found.extend(tuples(await table.lookup(keys_of(key))))

    async with task_group() as tasks:
        for key in range(4):
            tasks.start_soon(look_up, key)
    assert {(0, "x"), (2, "x"), (3, "x")} <= set(found)


@simulated
async def test_the_rows_of_small_writes_are_found_without_a_search(world, monkeypatch):
    engine = await world.machine().start()
    table, expected = await keyed(engine, {"bucket": "3"}), {}
    monkeypatch.setattr(memory, "may_have_key", lambda *_: pytest.fail("memory was searched"))
    for number in range(120):
        key = world.random.randrange(30)
        expected[key] = None if number % 7 == 0 else str(number)
        await table.write(batch((key, expected[key])), delete=expected[key] is None)
        if number % 50 == 49:
            await table.commit()
        found = tuples(await table.lookup(keys_of(*range(30))))
        assert dict(found) == {key: value for key, value in expected.items() if value}
    await table.commit()
    assert engine.budget.reserved == 0
