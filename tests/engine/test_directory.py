"""The directory lists many tables cheaply, and is never behind what its own engine has done."""

import asyncio

import anyio
import pytest

from rtd.engine.directory import DETAILS_AGE_S_MAX, NAMES_AGE_S_MAX
from rtd.errors import UnavailableError
from rtd.tasks import map_concurrently
from tests.simulation.faults import Fault
from tests.simulation.scenes import appending, batch, keyed
from tests.simulation.world import simulated


async def columns(engine):
    schemas = await engine.directory.schemas(await engine.directory.names())
    return {name: schema and list(schema.by_name) for name, schema in schemas.items()}


async def left_by_another(world, *names):
    machine = world.machine("earlier")
    engine = await machine.start()
    for name in names:
        await (await keyed(engine, name=name)).write(batch((1, "a"), (2, "b")))
    await machine.stop()


@simulated
async def test_the_engines_own_changes_show_at_once(world):
    await left_by_another(world, "t")
    engine = await world.machine().start()
    assert await columns(engine) == {"default.t": ["k", "v"]}
    await (await engine.table("t")).alter([{"drop": "v"}])
    assert await columns(engine) == {"default.t": ["k"]}
    await engine.drop_table("t")
    assert await columns(engine) == {}
    await appending(engine)
    assert (await engine.directory.schemas(["default.t"]))["default.t"].primary_keys == ()


@simulated
async def test_the_changes_of_others_show_in_time(world):
    await left_by_another(world, "altered", "dropped")
    engine = await world.machine().start()
    other = await world.machine("b").start()
    await columns(engine)
    await keyed(other, name="new")
    await other.drop_table("dropped")
    await (await other.table("altered")).alter([{"drop": "v"}])
    await anyio.sleep(NAMES_AGE_S_MAX + 1)
    assert await engine.directory.names() == ["default.altered", "default.new"]
    await anyio.sleep(DETAILS_AGE_S_MAX)
    assert await columns(engine) == {"default.altered": ["k"], "default.new": ["k", "v"]}


@simulated
async def test_listing_starts_no_table_and_callers_share_its_requests(world):
    names = [f"default.t{number}" for number in range(10)]
    await left_by_another(world, *names)
    engine = await world.machine().start()
    await anyio.sleep(10)
    tasks = asyncio.all_tasks()
    before = world.store.requests
    await map_concurrently(columns, [engine] * 5)
    assert world.store.requests - before == 2 + 3 * len(names)
    await anyio.sleep(NAMES_AGE_S_MAX + 1)
    before = world.store.requests
    await columns(engine)
    assert world.store.requests - before == 2
    assert {size.rows for size in (await engine.directory.sizes(names)).values()} == {2}
    assert asyncio.all_tasks() == tasks
    assert not engine.statistics()


@simulated
async def test_a_size_counts_the_rows_in_memory(world):
    engine = await world.machine(commit_interval_s=100).start()
    await (await keyed(engine)).write(batch((1, "a"), (2, "b")))
    size = (await engine.directory.sizes(["default.t"]))["default.t"]
    assert size.rows == 2
    assert size.bytes > 0


@simulated
async def test_an_unreadable_table_is_listed_without_a_schema(world):
    await left_by_another(world, "damaged", "sound", "unreachable")
    world.store.files["default.db/damaged/schema/schema-0"] = b"{"
    engine = await world.machine().start()
    world.inject(Fault.ERROR, "unreachable", times=None)
    assert await columns(engine) == {"default.damaged": None, "default.sound": ["k", "v"], "default.unreachable": None}


@simulated
async def test_an_outage_leaves_what_was_known(world):
    await left_by_another(world, "t")
    engine = await world.machine().start()
    with world.only(Fault.ERROR, "store", on=world.machine()), pytest.raises(UnavailableError, match="cannot list"):
        await columns(engine)
    known = await columns(engine)
    await anyio.sleep(DETAILS_AGE_S_MAX + 1)
    world.inject(Fault.ERROR, "store", times=None)
    before = len(world.steps)
    assert await columns(engine) == known
    assert not [step for step in world.steps[before:] if "schema" in step]
