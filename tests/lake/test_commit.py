from dataclasses import replace

import anyio
import pytest

from rtd.errors import ConflictError, UnavailableError
from rtd.lake import expiry
from rtd.lake.check import check_table
from rtd.lake.storage import RETRY_FOREVER
from rtd.lake.version import Edit
from rtd.lake.version_set import CommitPolicy, StaleError
from rtd.tasks import task_group
from tests.simulation.audit import Auditor
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    EXPIRE_HARD,
    FOLDER,
    add,
    batch,
    keyed,
    lake_rows,
    lake_table,
    snapshot_ids,
    staged,
    until,
)
from tests.simulation.world import simulated


@simulated
async def test_of_two_commits_on_one_base_exactly_one_lands(world):
    Auditor(world)
    tables, winners = [await lake_table(world, key=()), await lake_table(world)], []

    async def race(key):
        try:
            await add(tables[key], (key, "x"))
            winners.append(key)
        except StaleError:
            assert tables[key].version.id == 0

    async with task_group() as tasks:
        tasks.start_soon(race, 0)
        tasks.start_soon(race, 1)
    assert await lake_rows(world) == [(*winners, "x")]


@pytest.mark.parametrize("fault", [Fault.ERROR, Fault.LOST_REPLY, Fault.LATE])
@simulated
async def test_a_patient_commit_lands_once_however_its_requests_fail(world, fault):
    Auditor(world)
    table = await lake_table(world, key=())
    edit = await staged(table, (1, "x"))
    for verb in ("create", "write", "read"):
        world.inject(fault, f"store {verb}", times=20)
    await table.commit(table.version, edit, CommitPolicy(retry=RETRY_FOREVER))
    await anyio.sleep(5)
    world.heal()
    assert (snapshot_ids(world), await lake_rows(world)) == ([1], [(1, "x")])


@simulated
async def test_nothing_is_deleted_while_the_outcome_is_unknown(world):
    table = await lake_table(world, key=())
    world.inject(Fault.LOST_REPLY, "store create", times=None)
    with pytest.raises(UnavailableError):
        await add(table, (1, "x"))
    assert not any(" delete " in step for step in world.steps)
    assert await lake_rows(world) == [(1, "x")]


@simulated
async def test_a_commit_stands_even_if_its_hint_cannot_be_written(world):
    table = await lake_table(world, key=())
    await add(table, (1, "x"))
    world.inject(Fault.ERROR, "LATEST", times=None)
    await add(table, (2, "x"))
    assert world.store.read(f"{FOLDER}/snapshot/LATEST") == b"1"
    assert await lake_rows(world) == [(1, "x"), (2, "x")]


async def commit_after(table, interruption):
    """Commit a row, with something happening between the last look at storage and the creation of the snapshot."""
    backend, create = table.files.storage.backend, table.files.storage.backend.create

    async def interrupted(path, data):
        await interruption()
        await create(path, data)

    backend.create = interrupted
    with pytest.raises(StaleError):
        await add(table, (-1, "paused"))


@pytest.mark.parametrize("commits_before", [0, 1])
@simulated
async def test_creating_an_expired_number_again_is_no_commit(world, commits_before):
    other = await lake_table(world, EXPIRE_HARD, key=())
    for _ in range(commits_before):
        await add(other, (0, "x"))

    async def commit_and_expire():
        await add(other, (1, "x"))
        await add(other, (2, "x"))
        await anyio.sleep(2)
        await expiry.expire(other)

    await commit_after(await lake_table(world), commit_and_expire)
    assert snapshot_ids(world) == [other.version.id]


@simulated
async def test_files_that_expired_with_a_snapshot_make_it_stale_and_not_damaged(world):
    other = await lake_table(world, EXPIRE_HARD | {"manifest.merge-min-count": "2"}, key=())
    for key in (0, 1):
        await add(other, (key, "x"))
    table, pause = await lake_table(world), world.inject(Fault.PAUSE, "slow store read .*manifest-list")

    async def open_slowly():
        with pytest.raises(StaleError, match=r"snapshot 2 .* was removed"):
            await world.catalog("slow").open("t")

    world.random.uniform = max  # The pause is the longest.
    async with task_group() as tasks:
        tasks.start_soon(open_slowly)
        await until(lambda: pause.hits)
        for key in (2, 3):
            await add(other, (key, "x"))
        await anyio.sleep(2)
        await expiry.expire(other)
    with pytest.raises(StaleError):
        await add(table, (4, "x"))


@simulated
async def test_a_commit_that_races_a_drop_leaves_no_snapshot_for_the_next_table(world):
    table, catalog = await lake_table(world, key=()), world.catalog()
    await add(table, (1, "x"))

    async def drop():
        await catalog.begin_drop("t")
        await catalog.finish_drop("t")

    await commit_after(table, drop)
    assert await lake_rows(world) == []


@simulated
async def test_a_table_that_a_daemon_owns_is_fenced(world):
    await (await keyed(await world.machine().start())).write(batch((1, "x")))
    with pytest.raises(ConflictError, match="owned by the daemon"):
        await add(await lake_table(world), (2, "x"))
    assert snapshot_ids(world) == [1]


@simulated
async def test_a_wrong_edit_fails_before_anything_is_written(world):
    table = await lake_table(world, key=())
    edit = await staged(table, (1, "x"))
    before = await table.commit(table.version, edit), dict(world.store.files)
    with pytest.raises(ConflictError, match="added twice"):
        await table.commit(table.version, edit)
    with pytest.raises(StaleError):
        await table.commit(replace(table.version), Edit("COMPACT"))
    assert (table.version, world.store.files) == before


@pytest.mark.parametrize("limit", [2, 3, 8])
@simulated
async def test_manifests_are_merged_and_stay_few(world, limit):
    Auditor(world)
    table = await lake_table(world, {"manifest.merge-min-count": str(limit)})
    for key in range(12):
        await add(table, (key % 5, str(key)))
        assert len(table.version.manifests) <= limit
    assert await lake_rows(world) == [(0, "10"), (1, "11"), (2, "7"), (3, "8"), (4, "9")]
    assert await check_table(await lake_table(world)) == []
