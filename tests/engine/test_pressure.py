"""When memory, the log, the disk or the store runs out."""

import errno
import itertools
import resource
import sys

import anyio
import pytest

from rtd.errors import OverloadedError, TooLargeError, UnavailableError
from rtd.tasks import map_concurrently, task_group
from rtd.units import KIB, MIB
from rtd.wal import Log
from tests.simulation.faults import Fault
from tests.simulation.scenes import appending, batch, keyed, keys, lake_rows, logged_keys, numbered, snapshot_ids, until
from tests.simulation.world import STATE, simulated
from tests.support.daemon import Daemon

WIDE = "x" * 1000


async def write_until_refused(table):
    for count in itertools.count():
        try:
            await table.write(numbered(500 * count, 500 * (count + 1), WIDE))
        except OverloadedError as error:
            return 500 * count, str(error)
        assert count < 100, "it was never pushed back"
    raise AssertionError


@pytest.mark.parametrize(
    ("settings", "cause"), [({"memory_bytes": 16 * MIB}, "uncommitted rows"), ({"log_bytes_max": 3 * MIB}, "the log")]
)
@simulated
async def test_in_an_outage_writes_are_acknowledged_then_pushed_back_then_drained(world, settings, cause):
    machine = world.machine()
    engine = await machine.start(**settings)
    table = await appending(engine)
    await table.write(batch((-1, "claims the table")))
    await anyio.sleep(0.5)  # A new owner's first expiry ends.
    machine.is_cut_off = True
    count, refusal = await write_until_refused(table)
    assert count >= 2500
    assert cause in refusal
    assert engine.budget.buffers.used <= engine.budget.buffers.limit
    assert engine.statistics()[0].log_bytes <= engine.settings.log_bytes_max
    await anyio.sleep(600)
    assert "out of reach" in engine.problems()["default.t"]
    assert await table.count() == count + 1

    machine.is_cut_off = False
    await table.write(numbered(-501, -1, WIDE))
    await table.commit()
    assert await table.count(committed=True) == count + 501
    figures = engine.statistics()[0]
    assert (figures.restarts, figures.log_bytes, engine.budget.buffers.used, engine.problems()) == (0, 0, 0, {})


@pytest.mark.parametrize("settings", [{"memory_bytes": 16 * MIB}, {"log_bytes_max": 7 * MIB}])
@simulated
async def test_many_tables_commit_early_rather_than_refuse_writes(world, settings):
    engine = await world.machine().start(**settings)
    tables = [await appending(engine, name=f"t{number}") for number in range(25)]
    for table in tables:
        await table.write(numbered(0, 300, WIDE))
    assert await map_concurrently(lambda table: table.count(), tables) == [300] * 25
    assert sum(figures.commits for figures in engine.statistics()) > 0


@simulated
async def test_a_request_over_the_limit_is_refused_by_name_and_keeps_nothing(world):
    engine = await world.machine().start(memory_bytes=16 * MIB)
    table = await appending(engine)
    with pytest.raises(TooLargeError, match="limit for one request is 2 MiB"):
        await table.write(numbered(0, 3000, WIDE))
    assert (await table.count(), engine.budget.reserved, snapshot_ids(world)) == (0, 0, [])


@pytest.mark.parametrize("when", ["before the claim", "within a segment", "between segments", "at a restart"])
@simulated
async def test_a_full_disk_refuses_writes_keeps_reads_and_heals(world, when):
    def has_history():
        return any("history" in path.parts for path in machine.drive.files(STATE))

    machine = world.machine()
    engine = await machine.start()
    table, kept = await keyed(engine), []
    if when != "before the claim":
        await table.write(batch((1, "x")))
        kept = [1]
    if when == "between segments":
        await table.commit()
    if when == "within a segment":
        await table.commit()
        await table.write(batch((1, "y")))
    assert has_history() == (when in ("within a segment", "between segments"))
    machine.drive.is_full = True
    if when == "at a restart":
        engine = await machine.restart()
        table = await engine.table("t")
    for _ in range(2):
        with pytest.raises(UnavailableError, match="No space left"):
            await table.write(batch((2, "x")))
    assert await keys(table) == kept
    assert "No space left" in engine.problems()["default.t"]
    assert not has_history()

    machine.drive.is_full = False
    await table.write(batch((3, "x")))
    assert (engine.problems(), engine.statistics()[0].restarts) == ({}, 0)
    assert await keys(await (await machine.restart()).table("t")) == [*kept, 3]


@simulated
async def test_a_disk_too_full_for_a_segments_first_record_leaves_nothing_to_set_aside(world, monkeypatch):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.commit_write(await table.write(batch((1, "x"))))

    def write(log, *_):
        raise log._full(OSError(errno.ENOSPC, "No space left"))

    monkeypatch.setattr(Log, "_write", write)
    with pytest.raises(UnavailableError, match="nothing was kept"):
        await table.write(batch((2, "x")))
    await machine.stop()
    assert machine.logs(set_aside=True) == machine.logs(set_aside=False) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_real_log_that_cannot_grow_is_cut_back_and_used_again(tmp_path):
    def write(key, size):
        return daemon.http.post("/v1/tables/t/rows", json=[{"k": key, "v": "x" * size}])

    def limit_files(size):
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with Daemon(tmp_path) as daemon:
        columns = [{"name": "k", "type": "INT"}, {"name": "v", "type": "STRING"}]
        daemon.http.put("/v1/tables/t", json={"columns": columns}).ok()
        write(1, 1).ok()
        limit_files(64 * KIB)
        assert "nothing was kept" in write(2, 100 * KIB).error(503)
        limit_files(resource.RLIM_INFINITY)
        write(3, 100 * KIB).ok()
        daemon.restart()
        assert sorted(row["k"] for row in daemon.http.get("/v1/tables/t/rows").rows) == [1, 3]


@simulated
async def test_a_stop_in_an_outage_gives_up_in_time_and_the_log_keeps_the_rows(world):
    machine = world.machine(stop_timeout_s=20)
    table = await keyed(await machine.start())
    await table.write(batch((1, "a")))
    machine.is_cut_off, began = True, anyio.current_time()
    await machine.stop()
    assert anyio.current_time() - began < 21
    assert "log keeps its rows" in world.messages[-1]
    machine.is_cut_off = False
    await machine.restart()
    assert await lake_rows(world) == [(1, "a")]


@simulated
async def test_a_failing_compaction_is_reported_and_holds_up_no_commit(world):
    engine = await world.machine().start()
    table = await appending(engine, {"compaction.min.file-num": "2"})
    await table.write(batch((0, "x")))
    await table.commit()
    failing = world.inject(Fault.ERROR, r"store write .*\.parquet", times=None, skip=1)
    await table.write(batch((1, "x")))
    await table.commit()
    await until(lambda: "compaction failed" in engine.problems().get("default.t", ""))
    failing.times = failing.hits
    await table.write(batch((2, "x")))
    await table.commit()
    assert engine.statistics()[0].files == 3
    await until(lambda: not engine.problems())
    assert engine.statistics()[0].files == 1


@simulated
async def test_counts_never_fall_or_disagree_while_slow_flushes_race_the_writer(world):
    engine = await world.machine(commit_interval_s=0.05).start()
    table, answers = await appending(engine), []
    world.fault_at = lambda step: (
        Fault.PAUSE if ".parquet" in world.steps[step] and " write " in world.steps[step] and step % 2 else None
    )

    async def watch():
        while True:
            committed = engine.statistics()[0].committed_offset
            assert await table.count(committed=True) >= committed
            found = await keys(table, columns=["k"])
            assert found == list(range(len(found)))
            answers.append(len(found))
            await anyio.sleep(1)

    async with task_group() as tasks:
        tasks.start_soon(watch)
        for start in range(0, 600, 10):
            await table.write(numbered(start, start + 10))
            await anyio.sleep(0.7)
        tasks.cancel_scope.cancel()
    assert answers == sorted(answers)
    assert len(set(answers)) > 20
    assert len(world.faults) > 1


@simulated
async def test_cancelled_writes_and_abandoned_scans_hold_nothing(world):
    engine = await world.machine().start()
    table = await keyed(engine, {"bucket": "3"})
    await table.takeover()
    cancelled = 0
    for number in range(30):
        with anyio.move_on_after(number / 4000) as scope:
            await table.write(numbered(10 * number, 10 * number + 10))
        cancelled += scope.cancelled_caught
        with anyio.move_on_after(number / 1000):
            async with table.scan() as plan:
                await anext(aiter(plan), None)
                await anyio.sleep_forever()
    await table.write(numbered(300, 310))  # A cancelled write may still land, but not after this one.
    await table.commit()
    assert 0 < cancelled < 30
    assert await table.count() in range(310 - 10 * cancelled, 311, 10)
    assert engine.budget.reserved == 0


@simulated
async def test_a_stop_sets_no_log_aside_whose_only_write_found_the_disk_full(world):
    machine = world.machine()
    engine = await machine.start()
    table = await keyed(engine)
    await table.takeover()
    await table.count()
    world.inject(Fault.OUTAGE, r"disk sync-folder .*/1-[^/]*$")
    with pytest.raises(UnavailableError, match="nothing was kept"):
        await table.write(batch((1, "x")))
    await machine.stop()
    assert engine.left_uncommitted == []
    assert machine.logs(set_aside=True) == machine.logs(set_aside=False) == []


@pytest.mark.parametrize("is_created_again", [False, True])
@simulated
async def test_a_former_owner_serves_reads_while_its_disk_has_no_room_to_set_its_log_aside(world, is_created_again):
    machine = world.machine()
    await (await keyed(await machine.start())).write(batch((1, "x")))
    machine.crash()
    engine = await world.machine("b").start()
    successor = await engine.table("t")
    await successor.takeover()
    if is_created_again:
        await engine.drop_table("t")
        successor = await keyed(engine)
    await successor.commit_write(await successor.write(batch((2, "x"))))
    machine.drive.is_full = True
    assert await keys(await (await machine.start()).table("t")) == [2]
    machine.drive.is_full = False
    await machine.restart()
    assert logged_keys(machine.logs(set_aside=True)) == [1]
