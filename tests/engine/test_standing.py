"""A source can tell where its table stands: its positions, and whether anyone else has changed the rows."""

import anyio
import pytest

from rtd.engine import OffsetMovedError, Standing
from rtd.errors import NotFoundError
from rtd.lake.version import OUTSIDE_PROPERTY, Edit
from rtd.lake.version_set import StaleError
from rtd.tasks import map_concurrently
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    EXPIRE_HARD,
    appending,
    batch,
    foreign_commit,
    foreign_table,
    keyed,
    keys,
    snapshot_ids,
    until,
)
from tests.simulation.world import simulated

NOTHING = batch((0, "")).slice(0, 0)


@pytest.mark.parametrize("cause", ["interval", "commit", "commit_write", "alter", "stop"])
@simulated
async def test_a_position_without_rows_is_committed_like_any_write(world, cause):
    machine = world.machine(commit_interval_s=10)
    table = await keyed(await machine.start())
    await table.commit_write(await table.write(batch((1, "a")), position=("db", "1")))
    result = await table.write(NOTHING, position=("db", "2"), if_offset=1)
    assert (result.rows, result.offset) == (0, 2)
    assert await table.standing() == Standing(2, {"db": "2"}, {"db": "1"}, None, 0)
    causes = {
        "interval": lambda: anyio.sleep(11),
        "commit": table.commit,
        "commit_write": lambda: table.commit_write(result),
        "alter": lambda: table.alter([{"drop": "v"}]),
        "stop": machine.stop,
    }
    await causes[cause]()
    elsewhere = await (await (await world.machine("b").start()).table("t")).standing()
    assert (elsewhere.offset, elsewhere.positions, elsewhere.committed_positions) == (2, {"db": "2"}, {"db": "2"})
    assert (elsewhere.foreign_owner is None) == (cause == "stop")


@simulated
async def test_a_position_without_rows_outlasts_a_trim_and_a_loss_of_power(world):
    machine = world.machine(commit_interval_s=10)
    table = await keyed(await machine.start())
    await table.write(NOTHING, position=("committed", "1"))
    await table.commit()
    await table.write(NOTHING, position=("logged", "2"))
    table = await (await machine.restart()).table("t")
    assert (await table.standing()).positions == {"committed": "1", "logged": "2"}
    latest = snapshot_ids(world)[-1]
    await anyio.sleep(100)
    assert snapshot_ids(world)[-1] == latest


@simulated
async def test_a_position_without_rows_takes_one_offset_even_among_other_writes(world):
    table = await keyed(await world.machine().start())
    await table.write(batch((0, "a")))
    parts = [batch((1, "a")), NOTHING, NOTHING, batch((2, "a")), NOTHING]
    results = await map_concurrently(lambda rows: table.write(rows, position=("db", "1")), parts)
    assert sorted(result.offset for result in results) == [2, 3, 4, 5, 6]
    assert (await table.standing()).offset == 6


@simulated
async def test_a_position_without_rows_is_not_counted_as_a_row(world):
    table = await appending(await world.machine().start())
    for count in (1, 2):
        await table.write(NOTHING, position=("db", "1"))
        await table.write(batch((1, "a")))
        assert (await table.describe())["live_rows"] == count
        await table.commit()


@simulated
async def test_a_truncate_takes_one_offset_and_none_if_the_offset_has_moved(world):
    table = await keyed(await world.machine().start())
    await table.truncate(("db", "1"), if_offset=0)
    await table.write(batch((1, "a")))
    with pytest.raises(OffsetMovedError):
        await table.truncate(("db", "2"), if_offset=1)
    assert await keys(table) == [1]
    assert await table.standing() == Standing(2, {"db": "1"}, {"db": "1"}, None, 0)


@simulated
async def test_truncates_push_out_no_producer_that_somebody_has_named(world, monkeypatch):
    monkeypatch.setattr("rtd.engine.ledger.PRODUCERS_MAX", 2)
    table = await keyed(await world.machine().start())
    await table.write(batch((1, "a")), producer="loader", sequence=7)
    for _ in range(2):
        await table.truncate()
    assert await table.progress("loader") == 7


@simulated
async def test_a_truncate_that_a_restart_interrupts_after_its_snapshot_is_made_once(world):
    table = await keyed(await world.machine().start())
    await table.commit_write(await table.write(batch((1, "a"))))
    latest = snapshot_ids(world)[-1]
    pause = world.inject(Fault.PAUSE, f"read .*snapshot-{latest}$", skip=1)

    async def overtake():
        await until(lambda: snapshot_ids(world)[-1] > latest)
        session = table.running.session

        async def fail():
            raise StaleError("storage is ahead")

        session.tasks.start_soon(fail)

    await map_concurrently(lambda work: work(), [overtake, lambda: table.truncate(("db", "1"), if_offset=1)])
    assert pause.hits == 1
    assert await table.standing() == Standing(2, {"db": "1"}, {"db": "1"}, None, 0)


@pytest.mark.parametrize("is_running", [False, True])
@simulated
async def test_another_engines_change_of_rows_is_remembered_through_expiry_and_restarts(world, is_running):
    machine = world.machine()
    table = await keyed(await machine.start(), EXPIRE_HARD | {"deletion-vectors.enabled": "false"})
    await table.commit_write(await table.write(batch((1, "a"))))
    assert not any(OUTSIDE_PROPERTY.encode() in data for data in world.store.files.values())
    if not is_running:
        await machine.stop()
    await foreign_commit(world, (2, "b"))
    outside = snapshot_ids(world)[-1]
    spark = await foreign_table(world)
    await spark.commit(spark.version, Edit("COMPACT"))
    await anyio.sleep(3)
    if not is_running:
        table = await (await machine.start()).table("t")
    assert (await table.standing()).outside_snapshot == outside
    await table.truncate()
    await table.commit_write(await table.write(batch((3, "c"))))
    await until(lambda: outside not in snapshot_ids(world), step_s=10)
    table = await (await machine.restart()).table("t")
    assert (await table.standing()).outside_snapshot == outside


@simulated
async def test_asking_from_memory_neither_keeps_a_table_open_nor_opens_it(world):
    engine = await world.machine().start()
    table = await keyed(engine)
    await table.commit_write(await table.write(batch((1, "a")), position=("db", "1")))
    assert table.standing_if_open() == Standing(1, {"db": "1"}, {"db": "1"}, None, 0)
    await until(lambda: table.standing_if_open() is None, timeout_s=3 * 3600, step_s=30)
    assert table.running.is_closed
    assert (await table.standing()).offset == 1
    await engine.drop_table("t")
    with pytest.raises(NotFoundError):
        table.standing_if_open()
