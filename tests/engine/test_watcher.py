"""How fresh a table is, and what that costs in requests to storage."""

import anyio
import pyarrow as pa
import pytest

from rtd.errors import ConflictError, NotFoundError
from rtd.format.alteration import altered
from rtd.tasks import task_group
from tests.simulation.scenes import EXPIRE_HARD, FOLDER, batch, foreign_commit, keyed, keys, snapshot_ids
from tests.simulation.world import simulated


async def owned(world):
    table = await keyed(await world.machine().start())
    await table.commit_write(await table.write(batch((1, "a"))))
    return table


async def use(table, seconds):
    end = anyio.current_time() + seconds
    while anyio.current_time() < end:
        await table.count()
        await anyio.sleep(0.1)


@simulated
async def test_an_owner_in_use_never_waits_for_storage_to_pin_a_view(world):
    table = await owned(world)
    requests = world.store.requests
    for _ in range(600):
        began = anyio.current_time()
        async with table.view():
            assert anyio.current_time() == began
        await anyio.sleep(0.05)
    assert world.store.requests - requests <= 40


@pytest.mark.parametrize("silence_s", [0, 0.7, 1.5, 60])
@pytest.mark.parametrize("is_used_meanwhile", [False, True])
@simulated
async def test_an_owner_is_at_most_two_seconds_behind_a_commit_or_a_takeover(world, silence_s, is_used_meanwhile):
    table = await owned(world)
    rival = await (await world.machine("b").start()).table("t")

    async def after(change):
        await use(table, 3)
        await anyio.sleep(silence_s)
        await change
        await (use(table, 2) if is_used_meanwhile else anyio.sleep(2))

    await after(foreign_commit(world, (2, "spark")))
    assert await keys(table) == [1, 2]
    await after(rival.takeover())
    with pytest.raises(ConflictError, match="owned by"):
        await table.write(batch((3, "a")))


@simulated
async def test_an_owner_in_use_notices_another_engines_alter_and_drop_in_about_ten_seconds(world):
    table = await owned(world)
    await use(table, 3)
    schema = altered(table.schema, [{"add": {"name": "note", "type": "STRING"}}], 0)
    world.store.write(f"{FOLDER}/schema/schema-1", schema.encode())
    await use(table, 11.5)
    assert table.schema.arrow.names == ["k", "v", "note"]

    for path in list(world.store.files):
        world.store.delete(path)
    with pytest.raises(NotFoundError):
        await use(table, 11.5)


@simulated
async def test_after_a_silence_an_owner_notices_a_takeover_whose_snapshot_has_expired(world):
    table = await keyed(await world.machine().start(), EXPIRE_HARD)
    await table.commit_write(await table.write(batch((1, "a"))))
    rival = await (await world.machine("b").start()).table("t")
    takeover = await rival.takeover()
    await rival.commit_write(await rival.write(batch((2, "b"))))
    await anyio.sleep(200)
    assert takeover not in snapshot_ids(world)
    assert await keys(table) == [1, 2]


@simulated
async def test_an_owner_whose_looks_are_slow_still_notices_a_takeover(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.commit_write(await table.write(batch((1, "a"))))
    read = machine.process.backend.read

    async def slowly(*arguments):
        await anyio.sleep(2.5)
        return await read(*arguments)

    machine.process.backend.read = slowly
    await (await (await world.machine("b").start()).table("t")).takeover()
    await anyio.sleep(5)
    with anyio.fail_after(2.1):
        await table.progress("nobody")
    await anyio.sleep(60)
    with pytest.raises(ConflictError, match="owned by"):
        await table.write(batch((3, "a")))


@simulated
async def test_readers_of_another_daemons_table_share_a_look_and_miss_no_commit(world):
    table = await owned(world)
    reader = await (await world.machine("b").start()).table("t")
    assert await reader.count() == 1

    async def pin():
        async with reader.view():
            pass

    steps = len(world.steps)
    async with task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(pin)
    assert 1 <= sum(step.startswith("b store") for step in world.steps[steps:]) <= 6

    for key in range(2, 6):
        await table.commit_write(await table.write(batch((key, "a"))))
        assert await reader.count() == key
    await table.commit_write(await table.write(batch((9, "a"))))
    await anyio.sleep(0.1)
    assert (await reader.lookup(pa.table({"k": [9]}))).num_rows == 1
