import json

import anyio
import pytest

from rtd.errors import CorruptionError, NotFoundError, UnavailableError, UnsupportedError
from rtd.format.snapshot import DurableOffsets
from rtd.lake import compaction
from rtd.lake.check import check_table
from rtd.lake.expiry import ORPHAN_AGE_S, expire, old_files, remove_orphans
from tests.simulation.audit import Auditor
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    EXPIRE_HARD,
    FOLDER,
    add,
    batch,
    foreign_commit,
    keyed,
    lake_rows,
    lake_table,
    numbered,
    snapshot_ids,
    staged,
    until,
)
from tests.simulation.world import World, simulated
from tests.support.tables import tuples

LATEST = [(0, "2"), (1, "2")]


def snapshot_file(number):
    return f"{FOLDER}/snapshot/snapshot-{number}"


async def aged(world, options=EXPIRE_HARD):
    """A table whose rows were replaced twice, two seconds ago."""
    table = await lake_table(world, options)
    await add(table, (0, "0"), (1, "0"))
    await add(table, (0, "1"))
    await add(table, *LATEST)
    await add(table, (1, "2"))
    await compaction.everything(table).run()
    await anyio.sleep(2)
    return table


async def orphans_of(table):
    await anyio.sleep(ORPHAN_AGE_S + 1)
    return await remove_orphans(table, await old_files(table.files))


@pytest.mark.parametrize("options", [{}, {"deletion-vectors.enabled": "false", "changelog-producer": "input"}])
@simulated
async def test_expiry_removes_all_that_only_old_snapshots_need(world, options):
    Auditor(world)
    table = await aged(world, EXPIRE_HARD | options)
    assert await expire(table) == table.version.id - 1
    assert world.store.read(f"{FOLDER}/snapshot/EARLIEST") == str(table.version.id).encode()
    assert sum(path.endswith(".parquet") for path in world.store.files) == 1
    assert await orphans_of(table) == 0
    assert await lake_rows(world) == LATEST
    with pytest.raises(NotFoundError, match="expired"):
        await table.version_at(1)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"snapshot.num-retained.min": "3"}, 3),
        ({"snapshot.time-retained": "1 h", "snapshot.num-retained.max": "4"}, 4),
        ({"snapshot.time-retained": "1 h"}, None),
    ],
)
@simulated
async def test_the_tables_options_decide_what_is_kept(world, options, kept):
    table = await aged(world, EXPIRE_HARD | options)
    await expire(table)
    assert len(snapshot_ids(world)) == (kept or table.version.id)


@simulated
async def test_a_consumer_holds_its_snapshot_and_an_unreadable_one_holds_all(world):
    table, path = await aged(world), f"{FOLDER}/consumer/consumer-flink"
    world.store.write(path, b"{")
    with pytest.raises(CorruptionError, match="consumer-flink"):
        await expire(table)
    assert snapshot_ids(world)[0] == 1
    world.store.write(path, json.dumps({"nextSnapshot": 3}).encode())
    await expire(table)
    assert snapshot_ids(world)[0] == 3


@simulated
async def test_a_tag_stays_readable_and_a_failure_to_read_it_stops_everything(world):
    table = await aged(world)
    tagged = world.store.read(snapshot_file(4))
    world.store.write(f"{FOLDER}/tag/tag-v1", tagged)
    before = dict(world.store.files)
    world.inject(Fault.ERROR, "read .*tag-v1", times=None)
    for chore in (expire, orphans_of):
        await staged(table, (9, "an orphan"))
        with pytest.raises(UnavailableError, match="tag-v1"):
            await chore(table)
    assert before.items() <= world.store.files.items()
    world.heal()
    assert await expire(table)
    assert await orphans_of(table) == 2
    world.store.write(snapshot_file(4), tagged)
    assert await lake_rows(world, snapshot_id=4) == [(0, "1"), (1, "0")]


@simulated
async def test_a_table_with_branches_is_left_alone(world):
    table = await aged(world)
    await staged(table, (9, "perhaps the branch's"))
    world.store.write(f"{FOLDER}/branch/branch-b/schema/schema-0", b"{}")
    before = set(world.store.files)
    with pytest.raises(UnsupportedError, match="has branches"):
        await expire(table)
    assert (await orphans_of(table), set(world.store.files)) == (0, before)


@simulated
async def test_a_paused_scan_ends_with_its_own_rows_after_compaction_and_expiry(world):
    machine = world.machine()
    table = await keyed(await machine.start(), EXPIRE_HARD | {"bucket": "12"})
    await table.write(numbered(0, 100, "old"))
    await table.commit()
    await machine.stop()
    table = await (await machine.start()).table("t")
    await table.write(batch((0, "in memory")))
    async with table.scan() as plan:
        batches = aiter(plan)
        found = tuples(await anext(batches))
        await table.write(numbered(0, 100, "new"))
        await table.compact()
        await anyio.sleep(400)
        assert snapshot_ids(world)[0] == plan.snapshot_id > 1
        found += [row async for rows in batches for row in tuples(rows)]
    assert sorted(found) == [(0, "in memory"), *((key, "old") for key in range(1, 100))]
    await until(lambda: len(snapshot_ids(world)) == 1)


def test_an_expiry_that_breaks_off_at_any_change_is_finished_later():
    async def break_off(world, step):
        Auditor(world)
        table = await aged(world)
        outage = world.inject(Fault.ERROR, "store (write|delete)", skip=step, times=None)
        with pytest.raises(UnavailableError):
            await expire(table)
        assert outage.hits
        world.heal()
        table = await lake_table(world)
        await expire(table)
        await orphans_of(table)
        assert sum(path.endswith(".parquet") for path in world.store.files) == 1
        assert await check_table(table) == []

    for step in (0, 1, 2, 7, 9, 20):
        world = World()
        world.run(lambda world=world, step=step: break_off(world, step))


@simulated
async def test_a_snapshot_that_another_engine_began_to_expire_does_not_block_expiry(world):
    table = await aged(world)
    world.store.delete(f"{FOLDER}/manifest/{json.loads(world.store.read(snapshot_file(1)))['deltaManifestList']}")
    assert await expire(table) == table.version.id - 1
    assert await lake_rows(world) == LATEST


@simulated
async def test_only_old_files_that_nothing_names_are_orphans(world):
    table = await aged(world, {})
    world.store.write(f"{FOLDER}/bucket-0/notes.txt", b"not ours")
    needed = set(world.store.files)
    await staged(table, (8, "old"))
    world.store.write(f"{FOLDER}/snapshot/.1234.tmp", b"")
    await anyio.sleep(ORPHAN_AGE_S + 1)
    (young,) = (await staged(table, (9, "young"))).entries
    assert await remove_orphans(table, await old_files(table.files)) == 2
    assert set(world.store.files) == needed | {f"{FOLDER}/bucket-0/{young.file.name}"}


@simulated
async def test_a_stray_snapshot_makes_no_live_file_an_orphan(world):
    table = await lake_table(world, EXPIRE_HARD, key=())
    await add(table, (1, "x"))
    first = world.store.read(snapshot_file(1))
    await add(table, (2, "x"))
    await add(table, (3, "x"))
    world.store.delete(snapshot_file(1))
    world.store.write(snapshot_file(2), first.replace(b'"id": 1', b'"id": 2'))
    await orphans_of(table)
    assert await lake_rows(world) == [(1, "x"), (2, "x"), (3, "x")]


@simulated
async def test_the_daemon_removes_orphans_by_itself(world):
    table = await lake_table(world)
    (orphan,) = (await staged(table, (9, "x"))).entries
    await anyio.sleep(ORPHAN_AGE_S)
    await (await keyed(await world.machine().start())).write(batch((1, "x")))
    await anyio.sleep(3700)
    assert not any(path.endswith(orphan.file.name) for path in world.store.files)


@simulated
async def test_expiry_up_to_another_engines_snapshot_spares_the_offsets_that_a_later_one_names(world):
    Auditor(world)
    table = await lake_table(world, EXPIRE_HARD, key=())

    async def commit_with_offsets():
        edit = await staged(table, (0, "0"))
        edit.offsets = DurableOffsets({}, table.version.offsets.end + 1)
        await table.commit(table.version, edit)

    await commit_with_offsets()
    await foreign_commit(world, (1, "1"))
    await anyio.sleep(2)
    await table.refresh()
    await compaction.everything(table).run()
    await commit_with_offsets()
    assert await expire(table) == 1
    assert (await table.version_at(3)).offsets.end == 1
