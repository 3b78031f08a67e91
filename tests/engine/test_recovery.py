"""Restarts, torn logs and retries."""

import errno
from contextlib import suppress

import anyio
import pyarrow as pa
import pytest

from rtd.engine.ledger import PRODUCER_IDLE_S
from rtd.errors import ConflictError, OverloadedError, UnavailableError, UnsupportedError
from rtd.tasks import task_group
from rtd.units import MIB
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    EXPIRE_HARD,
    appending,
    batch,
    keyed,
    keys,
    lake_rows,
    logged_keys,
    numbered,
    rows,
    snapshot_ids,
    until,
)
from tests.simulation.world import STATE, simulated
from tests.support.tables import create, running


def segments(machine):
    files = machine.drive.files(STATE / "tables")
    return {path: inode for path, inode in files.items() if path.parent.name != "history"}


async def crashed_after_writes(world, count):
    """A dead machine, its one segment, and where each record ends."""
    machine, ends = world.machine(), []
    table = await appending(await machine.start())
    for key in range(count):
        await table.write(batch((key, "x")))
        ((path, inode),) = segments(machine).items()
        ends.append(len(inode.data))
    machine.crash()
    return machine, path, inode, ends


@pytest.mark.parametrize("kept_bytes", [0, 1, 39, 40, 41, 100, -1])
@simulated
async def test_a_torn_last_record_is_dropped_and_writing_goes_on(world, kept_bytes):
    machine, _, inode, ends = await crashed_after_writes(world, 3)
    del inode.data[ends[1] + kept_bytes if kept_bytes >= 0 else kept_bytes :]
    table = await (await machine.start()).table("t")
    assert await keys(table) == [0, 1]
    assert (await table.write(batch((7, "x")))).offset == 3
    assert await keys(await (await machine.restart()).table("t")) == [0, 1, 7]


@simulated
async def test_an_empty_last_segment_is_harmless(world):
    machine, path, inode, _ = await crashed_after_writes(world, 2)
    machine.drive.link((path.with_name(f"{2:020}.log"), type(inode)()))
    engine = await machine.start()
    assert await keys(await engine.table("t")) == [0, 1]
    assert engine.problems() == {}


@simulated
async def test_damage_before_the_tail_stops_that_table_alone_until_a_takeover(world):
    machine, path, inode, ends = await crashed_after_writes(world, 3)
    inode.data[ends[1] - 5] ^= 1
    engine = await machine.start()
    table, other = await engine.table("t"), await appending(engine, name="other")
    assert f"{path} is damaged at byte {ends[0]}" in engine.problems()["default.t"]
    assert (await table.describe())["state"] == "failed"
    for refused in (table.count, lambda: table.write(batch((9, "x")))):
        with pytest.raises(UnavailableError, match="damaged"):
            await refused()
    await other.write(batch((1, "x")))
    await anyio.sleep(100)
    assert list(engine.problems()) == ["default.t"]

    await table.takeover()
    assert await keys(table) == [0]
    assert engine.problems() == {}
    assert len(machine.logs(set_aside=True)) == 1


@simulated
async def test_a_repaired_log_is_replayed_without_a_restart(world):
    machine, _, inode, ends = await crashed_after_writes(world, 3)
    inode.data[ends[0] + 50] ^= 1
    engine = await machine.start()
    assert engine.problems()
    inode.data[ends[0] + 50] ^= 1
    await until(lambda: not engine.problems())
    assert await keys(await engine.table("t")) == [0, 1, 2]


@simulated
async def test_a_log_that_does_not_reach_back_to_the_snapshot_is_set_aside(world):
    machine = world.machine()
    table = await appending(await machine.start())
    await table.write(batch((1, "x")))
    world.inject(Fault.ERROR, "store write", times=None)
    with anyio.move_on_after(1):
        await table.commit()
    await table.write(batch((2, "x")))
    machine.crash()
    world.heal()
    machine.drive.link((min(segments(machine)), None))
    table = await (await machine.start()).table("t")
    assert await keys(table) == []
    assert logged_keys(machine.logs(set_aside=True)) == [2]
    with pytest.raises(ConflictError, match="takeover"):
        await table.write(batch((3, "x")))


@simulated
async def test_a_crash_between_snapshot_and_trim_doubles_nothing_even_after_expiry(world):
    machine = world.machine()
    table = await appending(await machine.start(), EXPIRE_HARD)
    first = await table.write(numbered(0, 3), producer="p", sequence=1)
    crash = world.inject(Fault.POWER, "disk rename")
    with pytest.raises(UnavailableError):
        await machine.process.call(lambda _: table.commit())
    assert crash.hits == 1
    committed = snapshot_ids(world)[-1]

    table = await (await machine.start()).table("t")
    again = await table.write(numbered(0, 3), producer="p", sequence=1)
    assert (again.duplicate, again.rows, again.offset) == (True, 3, first.offset)
    await table.write(batch((3, "x")))
    await table.commit()
    await until(lambda: committed not in snapshot_ids(world))
    await machine.stop()

    table = await (await world.machine("b").start()).table("t")
    assert (await table.write(numbered(0, 3), producer="p", sequence=1)).duplicate
    assert await keys(table) == [0, 1, 2, 3]
    assert await table.check() == []


@simulated
async def test_a_producer_that_starts_over_is_told_and_counted_and_a_new_name_gets_in(world):
    engine = await world.machine().start()
    table = await appending(engine)
    await table.write(batch((1, "x")), producer="s", sequence=1000)
    await table.commit()
    skipped = await table.write(batch((2, "x")), producer="s", sequence=0)
    assert (skipped.duplicate, skipped.rows, engine.statistics()[0].duplicates) == (True, 0, 1)
    assert await table.progress("s") == 1000
    assert not (await table.write(batch((2, "x")), producer="s-again", sequence=0)).duplicate
    assert await keys(table) == [1, 2]


@simulated
async def test_a_duplicate_is_not_answered_before_its_original_is_durable(world):
    machine = world.machine()
    table = await appending(await machine.start())
    await table.write(batch((0, "x")))
    stall = world.inject(Fault.PAUSE, "disk sync ")
    began, answers = anyio.current_time(), []

    async def send():
        result = await table.write(batch((1, "x")), producer="p", sequence=0)
        answers.append((result.duplicate, anyio.current_time() - began >= 1))

    async with task_group() as tasks:
        tasks.start_soon(send)
        await until(lambda: stall.hits)
        tasks.start_soon(send)
    assert answers == [(False, True), (True, True)]
    assert await keys(await (await machine.restart()).table("t")) == [0, 1]


@simulated
async def test_an_idle_producer_is_forgotten_after_the_stated_time_and_a_position_never(world):
    machine = world.machine()
    table = await appending(await machine.start())
    await table.write(batch((1, "x")), producer="p", sequence=5, position=("source", "here"))
    for wait_s, remembered in ((PRODUCER_IDLE_S - 60, 5), (120, None)):
        await machine.stop()
        await anyio.sleep(wait_s)
        table = await (await machine.start()).table("t")
        await table.write(batch((2, "x")))
        await table.commit()
        assert (await table.progress("p"), await table.position("source")) == (remembered, "here")


@simulated
async def test_a_position_without_rows_survives_a_crash_and_a_move(world):
    machine = world.machine()
    table = await appending(await machine.start())
    await table.write(numbered(0, 1).slice(0, 0), position=("source", "42"))
    assert await (await (await machine.restart()).table("t")).position("source") == "42"
    await machine.stop()
    assert await (await (await world.machine("b").start()).table("t")).position("source") == "42"


@simulated
async def test_recovery_finishes_a_half_done_pair(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.write(batch((1, "a")))
    world.inject(Fault.POWER, "store create .*snapshot-3")
    with pytest.raises(UnavailableError):
        await machine.process.call(lambda _: table.commit())
    assert await lake_rows(world) == []
    await machine.start()
    assert await lake_rows(world) == [(1, "a")]


@simulated
async def test_columns_keep_their_values_through_alters_and_a_crash(world):
    machine = world.machine()
    table = await create(await machine.start(), {"k": "INT", "a": "STRING", "c": "STRING"}, ["k"])
    await table.write(batch((1, "a1")).rename_columns(["k", "a"]).append_column("c", pa.array(["old"])))
    await table.commit()
    await table.write(batch((2, "old")).rename_columns(["k", "c"]))
    await table.alter([{"rename": {"from": "a", "to": "b"}}, {"drop": "c"}, {"add": {"name": "c", "type": "STRING"}}])
    await table.write(batch((3, "new")).rename_columns(["k", "c"]))
    table = await (await machine.restart()).table("t")
    assert await rows(table, columns=["k", "b", "c"]) == [(1, "a1", None), (2, None, None), (3, None, "new")]


@simulated
async def test_a_truncate_that_lands_late_takes_no_acknowledged_row_with_it(world):
    machine = world.machine()
    table = await appending(await machine.start())
    await table.write(batch((1, "x")))
    await table.commit()
    snapshot = f"default.db/t/snapshot/snapshot-{snapshot_ids(world)[-1] + 1}"
    held, create_now = [], machine.process.backend.create

    async def hold(path, data):
        held.append((path, data))
        raise TimeoutError

    machine.process.backend.create = hold
    with pytest.raises(UnavailableError):
        await table.truncate()
    machine.process.backend.create = create_now
    await table.write(batch((2, "x")))
    assert held[0][0] == snapshot
    with pytest.raises(FileExistsError):
        world.store.create(*held[0])
    assert await keys(await (await machine.restart()).table("t")) == [1, 2]


@simulated
async def test_a_failed_fsync_restarts_that_table_alone(world):
    machine = world.machine()
    engine = await machine.start()
    table, other = await appending(engine), await appending(engine, name="other")
    await table.write(batch((1, "x")))
    world.inject(Fault.ERROR, "disk (sync|sync-folder) /state/tables/default/t/", times=None)
    with pytest.raises(UnavailableError, match="may or may not"):
        await table.write(batch((2, "x")), producer="p", sequence=0)
    await anyio.sleep(60)
    assert list(engine.problems()) == ["default.t"]
    assert "Input/output error" in (await table.describe())["problem"]
    await other.write(batch((1, "x")))
    world.heal()
    await until(lambda: not engine.problems())
    await table.write(batch((2, "x")), producer="p", sequence=0)
    assert [figures.restarts > 0 for figures in engine.statistics()] == [False, True]
    assert await keys(await (await machine.restart()).table("t")) == [1, 2]


@simulated
async def test_replay_commits_as_it_goes_to_stay_within_a_smaller_budget(world):
    machine = world.machine()
    table = await appending(await machine.start(memory_bytes=128 * MIB))
    for start in range(0, 30_000, 1000):
        await table.write(numbered(start, start + 1000, "x" * 800))
    assert (await table.describe())["memory"]["building_bytes"] > 20 * MIB
    machine.crash()

    engine, peak = await machine.launch(memory_bytes=16 * MIB).opened(), 0
    while not engine.is_recovered:
        peak = max(peak, engine.budget.buffers.used)
        await anyio.sleep(0.0005)
    assert MIB < peak <= engine.budget.buffers.limit
    assert await (await engine.table("t")).count(committed=True) == 30_000


async def test_a_state_directory_serves_one_engine_at_a_time(tmp_path):
    async with running(tmp_path):
        with pytest.raises(ConflictError, match="in use"):
            async with running(tmp_path):
                pass
    async with running(tmp_path) as engine:
        assert await engine.list_tables() == []


async def test_leaving_by_cancellation_still_commits_and_releases(tmp_path):
    with anyio.CancelScope() as scope:
        async with running(tmp_path) as engine:
            await (await keyed(engine)).write(batch((1, "a")))
            scope.cancel()
            await anyio.sleep_forever()
    async with running(tmp_path / "elsewhere", str(tmp_path / "lake")) as engine:
        table = await engine.table("t")
        await table.write(batch((2, "b")))
        assert await keys(table) == [1, 2]


@simulated
async def test_a_table_that_storage_refuses_holds_up_no_other(world):
    machine = world.machine()
    engine = await machine.start()
    for name in ("t", "sound"):
        await (await keyed(engine, name=name)).write(batch((1, "a")))
    world.inject(Fault.ERROR, "store write default.db/t/", times=None)
    with anyio.fail_after(60):
        engine = await machine.restart()
    assert "cannot write" in engine.problems()["default.t"]
    assert await keys(await engine.table("sound")) == [1]
    world.heal()
    assert await keys(await engine.table("t")) == [1]


@simulated
async def test_the_commit_lag_goes_on_rising_while_a_table_is_down(world):
    engine = await world.machine().start()
    table = await keyed(engine)
    await table.write(batch((1, "a")))
    world.inject(Fault.ERROR, "disk", times=None)
    with pytest.raises(UnavailableError):
        await table.write(batch((2, "a")))
    await anyio.sleep(100)
    assert engine.statistics()[0].commit_lag_s >= 100


@simulated
async def test_a_daemon_starts_on_a_full_warehouse_and_serves_reads(world):
    machine = world.machine()
    await (await keyed(await machine.start())).write(batch((1, "a")))
    await machine.stop()

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    world.store.write = refuse
    assert await keys(await (await machine.start()).table("t")) == [1]


@simulated
async def test_the_log_of_a_newer_version_is_left_as_it_is(world, monkeypatch):
    machine = world.machine()
    with monkeypatch.context() as newer:
        newer.setattr("rtd.engine.ownership._VERSION", "2")
        await (await keyed(await machine.start())).write(batch((1, "a")))
    snapshots, engine = snapshot_ids(world), await machine.restart()
    assert "a newer rtd" in engine.problems()["default.t"]
    assert (snapshot_ids(world), logged_keys(machine.logs(set_aside=False))) == (snapshots, [1])


async def test_the_state_directory_of_a_newer_version_is_refused(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/state.json").write_text('{"version": 2, "id": "x"}')
    with pytest.raises(UnsupportedError, match="a newer rtd"):
        async with running(tmp_path):
            pass


@pytest.mark.parametrize("fault", [Fault.KILL, Fault.POWER, Fault.ERROR])
@pytest.mark.parametrize("step", ["append", "sync", "truncate"])
@simulated
async def test_small_records_overwrite_padding_and_a_fault_there_loses_none(world, step, fault):
    machine = world.machine()
    table = await appending(await machine.start())
    sizes = set()
    for key in range(80):
        await table.write(batch((key, "x")))
        sizes |= {len(inode.data) for inode in segments(machine).values()}
    assert len(sizes) < 40, "each write made the file grow"
    strike = world.inject(fault, f"disk {step} ")
    with suppress(UnavailableError):
        await machine.process.call(lambda _: table.commit() if step == "truncate" else table.write(batch((80, "x"))))
    assert strike.hits
    engine = await machine.restart()
    assert (await keys(await engine.table("t")))[:80] == list(range(80))
    assert engine.problems() == {}
    assert max(len(inode.data) for inode in machine.drive.files(STATE).values()) < 64 * 1024


@pytest.mark.parametrize("settings", [{"log_bytes_max": 5 * MIB}, {"memory_bytes": 16 * MIB}])
@simulated
async def test_what_filled_the_log_or_memory_in_an_outage_is_served_after_a_restart(world, settings):
    machine = world.machine(**settings)
    table = await appending(await machine.start())
    await table.write(batch((-1, "x")))
    world.inject(Fault.ERROR, "store (write|create) default.db/t/", times=None)
    count = 1
    with suppress(OverloadedError):
        while True:
            await table.write(numbered(count, count + 100, "x" * 2000))
            count += 100
    assert await (await (await machine.restart()).table("t")).count() == count
