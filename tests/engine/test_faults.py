"""A failed alter, a failed chore or a store that misbehaves stops nothing else, and shows under `problems`."""

from contextlib import suppress

import anyio
import pytest

from rtd.errors import InvalidInputError, UnavailableError
from rtd.lake import expiry
from rtd.lake.compaction import Compaction
from rtd.tasks import task_group
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    EXPIRE_HARD,
    FOLDER,
    batch,
    foreign_commit,
    keyed,
    keys,
    lake_rows,
    rows,
    snapshot_ids,
    until,
)
from tests.simulation.world import simulated

ADD_NOTE = [{"add": {"name": "note", "type": "STRING"}}]


async def commit_each(table, numbers):
    for key in numbers:
        await table.commit_write(await table.write(batch((key, "a"))))


@pytest.mark.parametrize("has_uncommitted_rows", [False, True])
@simulated
async def test_after_an_alter_that_the_store_fails_writes_are_acknowledged(world, has_uncommitted_rows):
    machine = world.machine()
    engine = await machine.start()
    table = await keyed(engine)
    await table.write(batch((1, "a")))
    if not has_uncommitted_rows:
        await table.commit()
    machine.is_cut_off = True
    with anyio.fail_after(10), pytest.raises(UnavailableError, match="out of reach"):
        await table.alter(ADD_NOTE)
    with anyio.fail_after(1):
        await table.write(batch((2, "b")))
    assert "an alter failed" in engine.problems()["default.t"]
    assert engine.statistics()[0].restarts == 0

    machine.is_cut_off = False
    await table.commit()
    assert await lake_rows(world) == [(1, "a"), (2, "b")]
    await table.alter(ADD_NOTE)
    assert await rows(table) == [(1, "a", None), (2, "b", None)]
    assert engine.problems() == {}


@simulated
async def test_a_write_behind_a_failing_alter_is_acknowledged(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.write(batch((1, "a")))
    machine.is_cut_off = True

    async def alter():
        with pytest.raises(UnavailableError):
            await table.alter(ADD_NOTE)

    async with task_group() as tasks:
        tasks.start_soon(alter)
        await anyio.sleep(0.5)
        with anyio.fail_after(10):
            await table.write(batch((2, "b")))
    assert await keys(table) == [1, 2]


@simulated
async def test_rows_written_after_a_failed_alter_survive_its_landing_all_the_same(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await commit_each(table, [1])
    world.inject(Fault.LOST_REPLY, "a store create .*schema-1")
    world.inject(Fault.ERROR, "a store create .*schema-1", times=None)
    with pytest.raises(UnavailableError):
        await table.alter([{"rename": {"from": "v", "to": "w"}}])
    world.heal()
    await table.write(batch((2, "b")).select(["k"]))
    await table.commit()
    assert table.schema.arrow.names == ["k", "w"]
    assert await lake_rows(world) == [(1, "a"), (2, None)]


@pytest.mark.parametrize("refused", [[{"drop": "k"}], [{"drop": "nothing"}], [*ADD_NOTE, *ADD_NOTE]])
@simulated
async def test_a_refused_alter_leaves_a_running_compaction_and_the_next_one_alone(world, refused):
    engine = await world.machine().start()
    table = await keyed(engine)
    await commit_each(table, [1, 2])
    world.random.uniform = lambda low, high: high
    upload = world.inject(Fault.PAUSE, "a store write .*/data-")
    files_before = {path for path in world.store.files if "/data-" in path}
    async with task_group() as tasks:
        tasks.start_soon(table.compact)
        await until(lambda: upload.hits)
        with anyio.fail_after(3), pytest.raises(InvalidInputError):
            await table.alter(refused)
    assert len({path for path in world.store.files if "/data-" in path} - files_before) == 1
    await commit_each(table, [3])
    await table.compact()
    assert engine.statistics()[0].files == 1
    assert engine.problems() == {}


@pytest.mark.parametrize("chore", ["compaction", "expiry", "orphan removal"])
@simulated
async def test_a_chore_with_a_bug_is_shown_and_stops_nothing_else(world, monkeypatch, chore):
    attempts = []
    rewrite = Compaction.rewrite

    async def broken(*_):
        attempts.append(anyio.current_time())
        raise ZeroDivisionError("a bug")

    async def broken_but_for_lifts(work):
        await (rewrite if work._is_lift or not work.buckets else broken)(work)

    engine = await world.machine().start()
    table = await keyed(engine, {"num-sorted-run.compaction-trigger": "3", **EXPIRE_HARD})
    with monkeypatch.context() as patches:
        if chore == "compaction":
            patches.setattr(Compaction, "rewrite", broken_but_for_lifts)
        else:
            patches.setattr(expiry, "expire" if chore == "expiry" else "old_files", broken)
        for key in range(20):
            with anyio.fail_after(5):
                await table.commit_write(await table.write(batch((key, "a"), (100, str(key)))))
            await anyio.sleep(90)
        assert engine.problems() == {"default.t": f"{chore} failed: a bug"}
    figures = engine.statistics()[0]
    assert figures.restarts == 0
    assert 2 <= len(attempts) <= 70
    assert (figures.compactions > 0) == (chore != "compaction")
    assert (snapshot_ids(world)[0] > 1) == (chore != "expiry")
    assert await keys(table, committed=True) == [*range(20), 100]

    assert all("ZeroDivisionError" in bug for bug in world.bugs)
    world.bugs.clear()
    await anyio.sleep(800)
    assert engine.problems() == {}


def hide_the_latest_snapshot(world):
    """From listings only, until the function that is returned is called."""
    whole = world.store.list

    def lagging(folder):
        latest = max(snapshot_ids(world), default=0)
        return [entry for entry in whole(folder) if entry.name != f"snapshot-{latest}"]

    world.store.list = lagging
    return lambda: setattr(world.store, "list", whole)


@simulated
async def test_a_listing_that_lags_is_shown_and_litters_nothing(world):
    machine = world.machine(commit_interval_s=1)
    await commit_each(await keyed(await machine.start()), [1])
    catch_up = hide_the_latest_snapshot(world)
    engine = await machine.restart()
    table = await engine.table("t")
    await foreign_commit(world, (2, "a"))
    files_before = len(world.store.files)
    await table.write(batch((3, "a")))
    await anyio.sleep(60)
    assert len(world.store.files) - files_before < 40
    assert "listing lags" in engine.problems()["default.t"]
    assert await keys(table) == await keys(table, committed=True) == [1, 2, 3]

    catch_up()
    await commit_each(table, [4])
    await anyio.sleep(120)
    assert engine.problems() == {}


@simulated
async def test_a_listing_that_lags_costs_no_file_that_the_latest_snapshot_needs(world):
    table = await keyed(await world.machine().start(), {"snapshot.time-retained": "10 d"})
    await commit_each(table, [1, 2])
    hide_the_latest_snapshot(world)
    for _ in range(3 * 24 * 6):  # In use, so that it stays open for its sweeps.
        await anyio.sleep(600)
        await table.progress("nobody")
    assert await table.check() == []
    assert await lake_rows(world) == [(1, "a"), (2, "a")]


@simulated
async def test_a_store_that_refuses_a_snapshot_and_never_shows_it_is_tried_ever_more_slowly(world):
    engine = await world.machine(commit_interval_s=1).start()
    table = await keyed(engine)
    await commit_each(table, [1])
    create = world.store.create

    def refuse(path, data):
        raise FileExistsError(path)

    world.store.create = refuse
    await table.write(batch((2, "a")))
    await anyio.sleep(120)
    assert sum(f"store create {FOLDER}/snapshot" in step for step in world.steps) < 25
    assert "default.t" in engine.problems()
    world.store.create = create
    await anyio.sleep(60)
    assert await lake_rows(world) == [(1, "a"), (2, "a")]
    assert engine.problems() == {}


def slow_down(world):
    """The store turns every request away for the next three seconds."""
    end = anyio.current_time() + 3
    world.fault_at = lambda step: Fault.ERROR if anyio.current_time() < end and "store" in world.steps[step] else None


@pytest.mark.parametrize("is_open", [False, True])
@simulated
async def test_reads_wait_out_three_seconds_of_slow_down_at_different_moments(world, is_open):
    machine = world.machine()
    engine = await machine.start()
    names = [f"t{number}" for number in range(4)]
    for name in names:
        await (await keyed(engine, name=name)).write(batch((1, "a")))
    await machine.stop()
    engine = await machine.start()
    for name in names if is_open else ():
        await engine.table(name)
    began = anyio.current_time()
    slow_down(world)
    ends = []

    async def read(name):
        assert await keys(await engine.table(name)) == [1]
        ends.append(anyio.current_time() - began)

    async with task_group() as tasks:
        for name in names:
            tasks.start_soon(read, name)
    assert 3 < min(ends) < max(ends) - 0.1 < 5
    assert len(world.faults) < 4 * 3 * 10
    assert engine.problems() == {}


@simulated
async def test_a_first_write_and_an_alter_wait_out_three_seconds_of_slow_down(world):
    table = await keyed(await world.machine().start())
    for request in (lambda: table.write(batch((1, "a"))), lambda: table.alter(ADD_NOTE), table.compact):
        slow_down(world)
        await request()
    assert await lake_rows(world) == [(1, "a", None)]


@simulated
async def test_a_compaction_whose_outcome_an_outage_hides_takes_the_table_out_of_no_service(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    for key in range(2):
        await table.write(batch((key, "x")))
        await table.commit()
    lost = world.inject(Fault.LOST_REPLY, "store create .*/snapshot-", times=None)
    async with task_group() as tasks:
        tasks.start_soon(compact_if_possible, table)
        await until(lambda: lost.hits)
        await anyio.sleep(10)
        world.inject(Fault.ERROR, "store list", times=None)  # Loading the table again would now fail.
        for key in range(2, 12):
            with anyio.fail_after(2.5):
                await table.write(batch((key, "x")))
            await anyio.sleep(1)
        world.heal()
    assert await keys(table) == list(range(12))


async def compact_if_possible(table):
    with suppress(UnavailableError):
        await table.compact()


@simulated
async def test_a_scan_of_keys_that_no_file_can_hold_needs_no_storage(world):
    machine = world.machine()
    table = await keyed(await machine.start(), {"deletion-vectors.enabled": "true"})
    for written in (batch((1, "a"), (2, "a")), batch((1, "b"))):
        await table.write(written)
        await table.commit()
    assert any("/index/index-" in path for path in world.store.files)
    table = await (await machine.restart()).table("t")
    await table.write(batch((9, "x")))
    machine.is_cut_off = True
    assert await keys(table, where="k > 5") == [9]


@simulated
async def test_writes_go_on_after_a_truncate_that_an_outage_stopped_before_its_snapshot(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.write(batch((1, "x")))
    await table.commit()
    machine.is_cut_off = True
    with pytest.raises(UnavailableError):
        await table.truncate()
    await table.write(batch((2, "x")))
    machine.is_cut_off = False
    assert await keys(table) == [1, 2]


def refuse_snapshots(backend):
    """The store says that each new snapshot exists, and never shows it. Returns the attempts, and how to end this."""
    create = backend.create
    attempts = []

    async def refusing(path, data):
        if "/snapshot/snapshot-" not in path:
            return await create(path, data)
        attempts.append(anyio.current_time())
        raise FileExistsError(path)

    backend.create = refusing
    return attempts, lambda: setattr(backend, "create", create)


async def assert_served_while_retries_back_off(engine, table, attempts, expected):
    await until(lambda: attempts)
    await anyio.sleep(1)
    for _ in range(200):
        with anyio.fail_after(1):
            assert await keys(table) == expected
        assert "was changed by someone else" in engine.problems()["default.t"]
        await anyio.sleep(0.5)
    assert 8 < len(attempts) < 20
    await until(lambda: "storage lists no such change" in engine.problems()["default.t"], timeout_s=1)


@simulated
async def test_a_store_that_refuses_a_snapshot_and_never_lists_it_stops_only_commits(world):
    machine = world.machine()
    engine = await machine.start()
    table = await keyed(engine)
    await commit_each(table, [1])
    attempts, heal = refuse_snapshots(machine.process.backend)
    await table.write(batch((2, "x")))
    with pytest.raises(UnavailableError, match="storage lists no such change"):
        await table.commit()
    await table.write(batch((3, "x")))
    await assert_served_while_retries_back_off(engine, table, attempts, [1, 2, 3])
    heal()
    await until(lambda: not engine.problems(), timeout_s=31)
    assert [key for key, _ in await lake_rows(world)] == [1, 2, 3]


@simulated
async def test_a_store_that_refuses_a_claim_and_never_lists_it_stops_only_writes(world):
    machine = world.machine()
    await commit_each(await keyed(await machine.start()), [1])
    machine.crash()
    attempts, heal = refuse_snapshots(machine.launch().backend)
    engine = await machine.process.opened()
    table = await engine.table("t")
    with pytest.raises(UnavailableError, match="storage lists no such change"):
        await table.write(batch((2, "x")))
    await assert_served_while_retries_back_off(engine, table, attempts, [1])
    heal()
    await until(lambda: not engine.problems(), timeout_s=31)
    await commit_each(table, [3])
    assert await keys(table) == [1, 3]


@simulated
async def test_a_store_that_refuses_a_compaction_and_never_lists_it_stops_no_read(world):
    machine = world.machine()
    engine = await machine.start()
    table = await keyed(engine, {"deletion-vectors.enabled": "false", "num-sorted-run.compaction-trigger": "2"})
    await commit_each(table, [1, 2])
    await anyio.sleep(5)
    await commit_each(table, [3])
    attempts, heal = refuse_snapshots(machine.process.backend)
    await assert_served_while_retries_back_off(engine, table, attempts, [1, 2, 3])
    compactions = engine.statistics()[0].compactions
    heal()
    await until(lambda: not engine.problems(), timeout_s=61)
    assert engine.statistics()[0].compactions > compactions
