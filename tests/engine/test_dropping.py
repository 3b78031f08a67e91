"""Dropping a table, and what its name may meet afterwards."""

from contextlib import suppress

import anyio
import pytest

from rtd.errors import ConflictError, NotFoundError, UnavailableError
from tests.simulation.faults import Fault
from tests.simulation.scenes import FOLDER, appending, batch, keys, logged_keys, until
from tests.simulation.world import STATE, World, simulated


async def written(machine):
    engine = await machine.start()
    table = await appending(engine)
    await table.write(batch((1, "x")), producer="p", sequence=9)
    await table.commit()
    await table.write(batch((2, "x")))
    return engine, table


@simulated
async def test_a_name_that_is_created_again_meets_nothing_of_the_old_table(world):
    machine = world.machine()
    engine, old = await written(machine)
    await engine.drop_table("t")
    assert world.store.files == machine.drive.files(STATE / "tables") == {}
    assert engine.budget.reserved == 0
    table = await appending(engine)
    for stale in (old.count, old.commit, lambda: old.write(batch((3, "x")))):
        with pytest.raises(NotFoundError):
            await stale()
    result = await table.write(batch((3, "x")), producer="p", sequence=0)
    assert (result.duplicate, result.offset) == (False, 1)
    assert await keys(await (await machine.restart()).table("t")) == [3]


@simulated
async def test_a_table_that_another_daemon_owns_cannot_be_dropped(world):
    _, table = await written(world.machine())
    with pytest.raises(ConflictError, match="owned"):
        await (await world.machine("b").start()).drop_table("t")
    assert await keys(table) == [1, 2]


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize("creates_again", [True, False])
@simulated
async def test_the_log_of_a_table_that_someone_else_dropped_is_set_aside(world, is_running, creates_again):
    machine = world.machine()
    engine, _ = await written(machine)
    if not is_running:
        machine.crash()
    for path in list(world.store.files):
        world.store.delete(path)
    if creates_again:
        await appending(await world.machine("b").start())
    engine = engine if is_running else await machine.start()
    await until(lambda: machine.logs(set_aside=True))
    assert logged_keys(machine.logs(set_aside=True)) == [2]
    assert await keys(await appending(engine)) == []
    assert list(world.store.files) == [f"{FOLDER}/schema/schema-0"]


def test_a_crash_at_any_step_of_a_drop_leaves_all_of_the_table_or_none():
    async def drop(world, step):
        machine = world.machine()
        await written(machine)
        crash = world.inject(Fault.POWER, r" (disk (?!list)|store (write|delete))", skip=step)
        with suppress(UnavailableError):
            await machine.process.call(lambda engine: engine.drop_table("t"))
        if not crash.hits:
            return "done"
        engine = await machine.start()
        if not world.store.files:
            return "gone"
        assert await keys(await engine.table("t")) == [1, 2]
        return "whole"

    outcomes = []
    while "done" not in outcomes:
        world = World(len(outcomes))
        outcomes.append(world.run(lambda world=world: drop(world, len(outcomes))))
    assert outcomes == sorted(outcomes, reverse=True)
    assert set(outcomes) == {"whole", "gone", "done"}


@pytest.mark.parametrize(("failing", "survives"), [("write .*dropped", True), ("delete .*manifest", False)])
@simulated
async def test_a_drop_that_storage_interrupts_is_settled_without_a_restart(world, failing, survives):
    engine, _ = await written(world.machine())
    world.inject(Fault.ERROR, failing, times=None)
    with pytest.raises(UnavailableError):
        await engine.drop_table("t")
    world.heal()
    await anyio.sleep(10)
    assert bool(world.store.files) == survives
    assert await keys(await appending(engine)) == ([1, 2] if survives else [])


@simulated
async def test_no_write_is_acknowledged_into_a_half_dropped_table(world):
    table = await appending(await world.machine().start())
    await world.catalog().begin_drop("t")
    with pytest.raises(NotFoundError):
        await table.write(batch((1, "x")))
    await until(lambda: not world.store.files)


@simulated
async def test_a_table_can_be_dropped_while_the_disk_is_full(world):
    machine = world.machine()
    engine, _ = await written(machine)
    machine.drive.is_full = True
    await engine.drop_table("t")
    assert world.store.files == {}


@pytest.mark.parametrize("late", ["snapshot/snapshot-2", "schema/schema-1"])
@simulated
async def test_a_new_table_inherits_nothing_that_arrived_after_the_drop(world, late):
    engine, table = await written(world.machine())
    await table.alter([{"add": {"name": "old", "type": "INT"}}])
    data = world.store.read(f"{FOLDER}/{late}")
    await engine.drop_table("t")
    world.store.write(f"{FOLDER}/{late}", data)
    table = await appending(engine)
    assert (await keys(table), table.schema.arrow.names) == ([], ["k", "v"])


@simulated
async def test_creating_a_table_deletes_no_snapshot_that_still_has_its_files(world):
    machine = world.machine()
    await written(machine)
    await machine.stop()
    files = set(world.store.files)
    world.store.delete(f"{FOLDER}/schema/schema-0")
    await appending(await machine.start())
    assert set(world.store.files) == files
