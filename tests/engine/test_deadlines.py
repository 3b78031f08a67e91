"""Every wait ends, whatever storage and the log's disk do, and a caller who leaves holds nothing."""

import itertools
import re
from contextlib import suppress

import anyio
import pyarrow as pa
import pytest

from rtd.errors import UnavailableError
from rtd.tasks import task_group
from rtd.wal import Log
from tests.simulation.faults import Fault
from tests.simulation.scenes import EXPIRE_HARD, batch, foreign_commit, keyed, keys, numbered, snapshot_ids
from tests.simulation.world import simulated

ADD_NOTE = [{"add": {"name": "note", "type": "STRING"}}]


async def follow(table):
    async with table.changes(initial=True, follow=False) as feed:
        async for _ in feed:
            pass


async def write_committed(table):
    await table.commit_write(await table.write(batch((3, "a"))))


CALLS = {
    "open": lambda engine, _: engine.table("other"),
    "list": lambda engine, _: engine.list_tables(),
    "create": lambda engine, _: keyed(engine, name="new"),
    "drop": lambda engine, _: engine.drop_table("t"),
    "write": lambda _, table: write_committed(table),
    "scan": lambda _, table: keys(table),
    "lookup": lambda _, table: table.lookup(pa.table({"k": [1]})),
    "follow": lambda _, table: follow(table),
    "compact": lambda _, table: table.compact(),
    "repair": lambda _, table: table.repair(),
    "alter": lambda _, table: table.alter(ADD_NOTE),
    "truncate": lambda _, table: table.truncate(),
    "takeover": lambda _, table: table.takeover(),
    "check": lambda _, table: table.check(),
    "snapshots": lambda _, table: table.snapshots(),
}


def silence(backend):
    """No request is answered from now on, not even with an error."""

    async def never(*_):
        await anyio.sleep_forever()

    backend._request = never


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("is_owner", [False, True])
@simulated
async def test_every_call_ends_when_storage_stops_answering(world, is_owner, call):
    machine = world.machine()
    table = await keyed(await machine.start())
    for key in (1, 2):
        await table.commit_write(await table.write(batch((key, "a"))))
    await machine.stop()
    engine = await machine.start()
    table = await engine.table("t")
    if is_owner:
        await table.takeover()
    await anyio.sleep(5)
    silence(machine.process.backend)
    with anyio.fail_after(700), pytest.raises(UnavailableError):
        await CALLS[call](engine, table)


@simulated
async def test_a_commit_whose_request_is_never_answered_is_sent_again(world):
    machine = world.machine(commit_interval_s=10)
    engine = await machine.start()
    table = await keyed(engine)
    await table.write(batch((1, "a")))
    silence(machine.process.backend)
    await anyio.sleep(60)
    del machine.process.backend._request
    await anyio.sleep(700)
    assert await keys(table, committed=True) == [1]
    assert engine.problems() == {}


@simulated
async def test_a_wait_ends_on_a_table_that_has_a_problem_already(world):
    machine = world.machine()
    engine = await machine.start()
    table = await keyed(engine)
    await table.write(batch((1, "a")))
    machine.is_cut_off = True
    with pytest.raises(UnavailableError):
        await table.alter(ADD_NOTE)
    with anyio.fail_after(601), pytest.raises(UnavailableError, match=r"commit .* not done yet.*out of reach"):
        await table.commit()


@simulated
async def test_a_stop_ends_in_time_when_storage_stops_answering(world):
    machine = world.machine(stop_timeout_s=20)
    engine = await machine.start()
    await (await keyed(engine)).write(batch((1, "a")))
    silence(machine.process.backend)
    with anyio.fail_after(21):
        await machine.stop()
    assert engine.left_uncommitted == ["default.t"]
    assert await keys(await (await machine.start()).table("t")) == [1]


@simulated
async def test_a_write_queued_just_before_a_reload_that_waits_for_storage_is_answered(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.commit_write(await table.write(batch((1, "a"))))
    await foreign_commit(world, (2, "spark"))
    listing = world.inject(Fault.ERROR, "a store list", times=None)
    answers = []

    async def write(key):
        with anyio.fail_after(60):
            try:
                answers.append(await table.write(batch((key, "a"))))
            except UnavailableError as error:
                answers.append(error)

    async with task_group() as tasks:
        for key in range(10, 210):
            tasks.start_soon(write, key)
            await anyio.sleep(0.01)
    assert listing.hits
    assert any(isinstance(answer, UnavailableError) for answer in answers)
    world.heal()
    await anyio.sleep(40)
    assert await table.count() >= 2 + sum(not isinstance(answer, Exception) for answer in answers)


@simulated
async def test_a_write_ends_in_doubt_when_the_logs_disk_hangs_and_its_retry_counts_once(world, monkeypatch):
    engine = await world.machine().start()
    table = await keyed(engine)
    await table.write(batch((1, "a")))
    append = Log.append

    async def hanging(*arguments):
        await anyio.sleep(300)
        await append(*arguments)

    with monkeypatch.context() as patches:
        patches.setattr(Log, "append", hanging)
        for _ in range(2):
            with anyio.fail_after(46), pytest.raises(UnavailableError, match="may or may not have been kept"):
                await table.write(batch((2, "a")), producer="loader", sequence=1)
        assert await keys(table) == [1]
        assert "disk is slow" in engine.problems()["default.t"]
    await anyio.sleep(300)
    assert (await table.write(batch((2, "a")), producer="loader", sequence=1)).duplicate
    assert (await table.commit(), engine.budget.reserved) == (snapshot_ids(world)[-1], 0)


@simulated
async def test_a_follower_that_is_cancelled_at_any_moment_of_its_first_rows_holds_nothing(world):
    engine = await world.machine().start()
    table = await keyed(engine, {**EXPIRE_HARD, "bucket": "4", "realtime.read-view-ttl": "10 h"})
    await table.commit_write(await table.write(batch(*((key, "a") for key in range(8)))))

    async def cancel_after(scope, turns):
        for _ in range(turns):
            await anyio.sleep(0.0002 if turns > 8 else 0)
        scope.cancel()

    for turns in itertools.count():
        await table.write(batch((turns, "b")))
        async with task_group() as tasks:
            with anyio.CancelScope() as scope:
                tasks.start_soon(cancel_after, scope, turns)
                await follow(table)
        if not scope.cancelled_caught:
            break
    assert turns > 8
    await table.commit()
    await anyio.sleep(200)
    assert engine.budget.reserved == 0
    assert len(snapshot_ids(world)) == 1


@pytest.mark.parametrize("call", ["alter", "truncate"])
@pytest.mark.parametrize("hanging", ["data-", "schema-1|snapshot-", "LATEST"])
@simulated
async def test_a_command_on_storage_that_hangs_pauses_writes_only_briefly(world, call, hanging):
    machine = world.machine()
    engine = await machine.start()
    table = await keyed(engine)
    await table.write(batch((1, "a")))
    if hanging != "data-":
        await table.commit()
    backend = machine.process.backend
    request = backend._request

    async def hang(verb, path, *arguments):
        answer = await request(verb, path, *arguments)
        if verb in ("write", "create") and re.search(hanging, path):
            await anyio.sleep_forever()
        return answer

    async def command():
        with anyio.fail_after(21), suppress(UnavailableError):
            await CALLS[call](engine, table)
        del backend._request

    backend._request = hang
    async with task_group() as tasks:
        tasks.start_soon(command)
        await anyio.sleep(1)
        with anyio.fail_after(21):
            await table.write(batch((2, "a")))
    assert "disk" not in engine.problems().get("default.t", "")
    assert 2 in await keys(await (await machine.restart()).table("t"))


@pytest.mark.parametrize("call", ["alter", "truncate"])
@simulated
async def test_writes_go_on_during_the_large_commit_before_a_command(world, call):
    machine = world.machine()
    engine = await machine.start()
    table = await keyed(engine)
    await table.write(numbered(0, 4000, "x" * 1000))
    write = machine.process.backend.write

    async def slow(path, data):
        await anyio.sleep(4 if len(data) > 5000 else 0)
        await write(path, data)

    machine.process.backend.write = slow
    async with task_group() as tasks:
        tasks.start_soon(CALLS[call], engine, table)
        for key in range(10):
            await anyio.sleep(0.5)
            with anyio.fail_after(0.5):
                await table.write(batch((key, "a")))
