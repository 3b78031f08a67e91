"""Second daemons, takeovers, state directories that travel, and other engines."""

import json

import anyio
import pytest

from rtd.errors import ConflictError, UnavailableError, UnsupportedError
from rtd.format.alteration import altered
from rtd.lake.metadata import schema_path
from rtd.tasks import task_group
from tests.simulation.disk import Drive
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    EXPIRE_HARD,
    FOLDER,
    appending,
    batch,
    foreign_commit,
    keyed,
    keys,
    lake_rows,
    lake_table,
    logged_keys,
    rows,
    snapshot_ids,
    until,
)
from tests.simulation.world import simulated


async def owner_with_a_log(world, options=None):
    """A daemon that has committed key 1, and has key 2 in its log."""
    machine = world.machine()
    table = await keyed(await machine.start(), options)
    await table.write(batch((1, "a")), producer="p", sequence=1)
    await table.commit()
    await table.write(batch((2, "a")), producer="p", sequence=2)
    return machine, table


async def table_on(machine):
    return await (await machine.start()).table("t")


@simulated
async def test_a_second_daemon_reads_but_writes_only_after_a_clean_stop(world):
    machine, _ = await owner_with_a_log(world)
    second, snapshots = await table_on(world.machine("b")), snapshot_ids(world)
    assert await keys(second) == [1]
    for change in (lambda: second.write(batch((3, "b"))), second.truncate, second.compact, lambda: second.alter([])):
        with pytest.raises(ConflictError, match=r"owned by the daemon at .*:/state"):
            await change()
    assert snapshot_ids(world) == snapshots
    await machine.stop()
    assert (await second.write(batch((3, "b")))).offset == 3
    assert await keys(second) == [1, 2, 3]


@simulated
async def test_a_daemon_whose_claim_is_held_up_does_not_answer_from_an_old_snapshot(world):
    table = await keyed(await world.machine().start())
    pause = world.inject(Fault.PAUSE, "a store write .*manifest-list")
    async with task_group() as tasks:
        tasks.start_soon(table.write, batch((2, "a")))
        await until(lambda: pause.hits)
        await foreign_commit(world, (1, "spark"))
        assert 1 in await keys(table)
    assert await keys(table) == [1, 2]


@simulated
async def test_of_two_first_writes_at_once_one_wins_and_the_other_keeps_nothing(world):
    tables = [await appending(await world.machine(name).start()) for name in "ab"]
    winners = []

    async def write(key):
        try:
            await tables[key].write(batch((key, "x")))
            winners.append(key)
        except ConflictError:
            assert await keys(tables[key]) == []

    async with task_group() as tasks:
        tasks.start_soon(write, 0)
        tasks.start_soon(write, 1)
    (winner,) = winners
    await tables[winner].commit()
    assert await lake_rows(world) == [(winner, "x")]


@simulated
async def test_a_returning_owner_sets_its_log_aside_and_is_refused(world):
    machine, _ = await owner_with_a_log(world)
    machine.crash()
    second = await table_on(world.machine("b"))
    await second.takeover()
    await second.write(batch((2, "b")))
    await second.commit()
    table = await table_on(machine)
    assert await rows(table) == [(1, "a"), (2, "b")]
    assert logged_keys(machine.logs(set_aside=True)) == [2]
    assert any("rtd log export" in message for message in world.messages)
    with pytest.raises(ConflictError):
        await table.write(batch((3, "a")))


@simulated
async def test_an_idle_owner_notices_a_takeover_by_itself(world):
    machine, _ = await owner_with_a_log(world)
    await (await table_on(world.machine("b"))).takeover()
    await anyio.sleep(2.5)
    assert logged_keys(machine.logs(set_aside=True)) == [2]


@simulated
async def test_a_takeover_straight_after_losing_the_table_really_takes_it_back(world):
    _, table = await owner_with_a_log(world)
    await table.commit()
    await (await table_on(world.machine("b"))).takeover()
    await table.takeover()
    await table.write(batch((3, "a")))
    await table.commit()
    assert await lake_rows(world) == [(1, "a"), (2, "a"), (3, "a")]


@simulated
async def test_an_owner_paused_until_its_snapshot_number_has_expired_does_not_think_it_committed(world):
    machine, table = await owner_with_a_log(world, EXPIRE_HARD)
    number, resume, backend = snapshot_ids(world)[-1] + 1, anyio.Event(), machine.process.backend
    create, paused = backend.create, anyio.Event()

    async def create_after_pause(path, data):
        paused.set()
        await resume.wait()
        await create(path, data)

    async def commit():
        with pytest.raises(UnavailableError, match="taken over"):
            await table.commit()

    backend.create = create_after_pause
    async with task_group() as tasks:
        tasks.start_soon(commit)
        await paused.wait()
        second = await table_on(world.machine("b"))
        await second.takeover()
        await second.write(batch((3, "b")))
        await second.commit()
        await until(lambda: snapshot_ids(world)[0] > number)
        resume.set()
    assert number not in snapshot_ids(world)
    assert logged_keys(machine.logs(set_aside=True)) == [2]
    assert await lake_rows(world) == [(1, "a"), (3, "b")]


@simulated
async def test_with_a_lost_state_directory_a_takeover_keeps_offsets_and_producers(world):
    machine, _ = await owner_with_a_log(world)
    machine.crash()
    machine.drive = Drive()
    table = await table_on(machine)
    with pytest.raises(ConflictError, match="rtd takeover"):
        await table.write(batch((2, "a")))
    await table.takeover()
    assert await table.progress("p") == 1
    result = await table.write(batch((2, "a")), producer="p", sequence=2)
    assert (result.duplicate, result.offset) == (False, 2)


@simulated
async def test_of_a_state_directory_and_its_copy_only_the_first_to_start_goes_on(world):
    machine, _ = await owner_with_a_log(world)
    machine.crash()
    twin = world.machine("b")
    twin.drive = machine.drive.clone()
    table, copy = await table_on(machine), await table_on(twin)
    with pytest.raises(ConflictError):
        await copy.write(batch((3, "b")))
    await table.write(batch((3, "a")))
    assert await keys(table) == [1, 2, 3]
    assert logged_keys(twin.logs(set_aside=True)) == [2]


@simulated
async def test_a_copy_that_starts_beside_the_running_original_fences_it(world):
    machine, table = await owner_with_a_log(world)
    twin = world.machine("b")
    twin.drive = machine.drive.clone()
    await table.write(batch((3, "a")))
    assert await keys(await table_on(twin)) == [1, 2]
    await anyio.sleep(2.5)
    assert logged_keys(machine.logs(set_aside=True)) == [2, 3]
    with pytest.raises(ConflictError):
        await table.write(batch((4, "a")))


@simulated
async def test_a_restored_state_directory_brings_back_no_old_row(world):
    machine, table = await owner_with_a_log(world)
    backup = machine.drive.clone()
    await table.write(batch((2, None)), delete=True)
    await machine.stop()
    machine.drive = backup
    table = await table_on(machine)
    assert await keys(table) == [1]
    assert logged_keys(machine.logs(set_aside=True)) == [2]
    assert (await table.write(batch((3, "a")))).offset == 4


@simulated
async def test_storage_that_cannot_fence_refuses_a_takeover(world):
    machine, table = await owner_with_a_log(world)
    machine.process.backend.creates_atomically = False
    with pytest.raises(UnsupportedError, match="fence"):
        await table.takeover()


@pytest.mark.parametrize("vectors", ["true", "false"])
@simulated
async def test_a_row_that_another_engine_deleted_stays_deleted(world, vectors):
    _, table = await owner_with_a_log(world, {"deletion-vectors.enabled": vectors})
    await foreign_commit(world, (1, None), delete=True)
    await table.write(batch((3, "a")))
    await table.commit()
    assert await lake_rows(world) == [(2, "a"), (3, "a")]
    await table.compact()
    assert await keys(table) == [2, 3]
    assert await table.check() == []


@simulated
async def test_the_log_is_replayed_on_top_of_commits_made_while_the_daemon_was_down(world):
    machine, _ = await owner_with_a_log(world)
    machine.crash()
    await foreign_commit(world, (2, "spark"), (5, "spark"))
    table = await table_on(machine)
    assert await rows(table) == [(1, "a"), (2, "a"), (5, "spark")]
    assert await table.progress("p") == 2


@simulated
async def test_logged_rows_follow_an_alter_by_another_engine(world):
    _, table = await owner_with_a_log(world)
    schema = altered(table.schema, [{"rename": {"from": "v", "to": "w"}}, {"add": {"name": "v", "type": "INT"}}], 0)
    await (await lake_table(world)).files.storage.write(schema_path(1), schema.encode())
    await anyio.sleep(12)
    assert await rows(table, columns=["k", "w", "v"]) == [(1, "a", None), (2, "a", None)]


@simulated
async def test_expiry_spares_the_last_snapshot_that_says_who_owns_the_table(world):
    machine, table = await owner_with_a_log(world, EXPIRE_HARD)
    ours = await table.commit()
    await foreign_commit(world, (5, "spark"))
    await anyio.sleep(200)
    assert snapshot_ids(world)[0] == ours
    await table.write(batch((3, "a")))
    machine.crash()
    table = await table_on(machine)
    assert await keys(table) == [1, 2, 3, 5]
    assert await table.progress("p") == 2


@pytest.mark.parametrize("stop", ["clean", "crash"])
@simulated
async def test_the_consumer_file_keeps_our_properties_from_another_engines_expiry(world, stop):
    machine, table = await owner_with_a_log(world, EXPIRE_HARD)
    await anyio.sleep(100)
    await machine.stop() if stop == "clean" else machine.crash()
    await foreign_commit(world, (5, "spark"))
    held = json.loads(world.store.read(f"{FOLDER}/consumer/consumer-rtd"))["nextSnapshot"]
    assert held > 1, "the consumer file would hold back the other engine's expiry for ever"
    for number in range(held):
        world.store.delete(f"{FOLDER}/snapshot/snapshot-{number}")
    table = await table_on(machine)
    assert await keys(table) == [1, 2, 5]
    assert (await table.write(batch((2, "a")), producer="p", sequence=2)).duplicate


@simulated
async def test_an_expiry_that_ignores_the_consumer_file_loses_no_row_silently(world):
    machine, _ = await owner_with_a_log(world)
    machine.crash()
    await foreign_commit(world, (5, "spark"))
    for number in snapshot_ids(world)[:-1]:
        world.store.delete(f"{FOLDER}/snapshot/snapshot-{number}")
    table = await table_on(machine)
    assert logged_keys(machine.logs(set_aside=True)) == [2]
    await table.write(batch((3, "a")))
    assert await keys(await (await machine.restart()).table("t")) == [1, 3, 5]


@simulated
async def test_a_claim_whose_replies_were_all_lost_is_recognised_as_our_own(world):
    table = await appending(await world.machine().start())
    world.inject(Fault.LOST_REPLY, "store create", times=None)
    with pytest.raises(UnavailableError):
        await table.write(batch((1, "x")))
    world.heal()
    assert snapshot_ids(world) == [1]
    await table.write(batch((2, "x")))
    assert await keys(table) == [2]


@simulated
async def test_claims_that_keep_failing_leave_one_folder_behind(world):
    machine = world.machine()
    table = await appending(await machine.start())
    world.inject(Fault.ERROR, "store write", times=None)
    for _ in range(3):
        with pytest.raises(UnavailableError):
            await table.write(batch((1, "x")))
    assert sum("disk mkdir" in step and "/1-" in step for step in world.steps) == 1
