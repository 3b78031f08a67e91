"""Publishing keeps its bounds with large folders, many tags and lasting damage."""

import itertools

import anyio
import pytest

from rtd.lake.expiry import ORPHAN_AGE_S, expire
from rtd.lake.tags import tag_path
from tests.engine.test_publisher import AUDIT_S, FIRST, SECOND, Gate, problem, published, refuse, shown, upsert
from tests.simulation.iceberg_reader import ICEBERG, IcebergReader
from tests.simulation.scenes import (
    EXPIRE_HARD,
    FOLDER,
    batch,
    foreign_commit,
    foreign_table,
    keyed,
    numbered,
    snapshot_ids,
    until,
)
from tests.simulation.world import simulated

pytestmark = pytest.mark.iceberg


def stored(world, kind=""):
    return {path for path in world.store.files if path.startswith(f"{ICEBERG}/files/") and kind in path}


def tag_reads(world, since):
    return sum(f"read {FOLDER}/tag/" in step for step in world.steps[since:])


@simulated
async def test_a_folder_that_takes_long_to_list_is_swept(world):
    machine = world.machine()
    engine = await machine.start()
    table = await published(engine, EXPIRE_HARD)
    listing = machine.process.backend.list

    async def list_slowly(folder):
        await anyio.sleep(20 if folder == f"{ICEBERG}/files" else 0)
        return await listing(folder)

    machine.process.backend.list = list_slowly
    await upsert(table, 0, "y")
    await anyio.sleep(150)
    assert (len(snapshot_ids(world)), len(stored(world, "-list-")), problem(engine)) == (1, 1, "")


@pytest.mark.parametrize("verb", ["list", "delete"])
@simulated
async def test_a_commit_is_published_while_a_sweep_is_at_work(world, verb):
    machine = world.machine()
    engine = await machine.start()
    table = await published(engine, EXPIRE_HARD)
    await upsert(table, 0, "z")
    gate = Gate(machine, lambda step: step.startswith(f"{verb} {ICEBERG}/files"))
    await until(lambda: gate.held, timeout_s=100, step_s=0.5)
    with anyio.fail_after(1):
        await upsert(table, 0, "y")
    assert (shown(world), problem(engine)) == (SECOND, "")
    gate.open()
    await anyio.sleep(1)
    assert (shown(world), problem(engine)) == (SECOND, "")


@simulated
async def test_attempts_that_fail_on_a_damaged_file_leave_no_files(world):
    machine = world.machine()
    table = await keyed(await machine.start(), {"deletion-vectors.enabled": "true", "bucket": "12"})
    await table.commit_write(await table.write(numbered(0, 600)))
    await table.commit_write(await table.write(numbered(0, 60, "y")))
    await machine.stop()
    world.store.write([path for path in world.store.files if "/index/" in path][-1], b"?")
    engine = await machine.start()
    await (await engine.table("t")).alter([{"set": {"option": "rtd.iceberg", "value": "v3"}}])
    await anyio.sleep(120)
    assert "Iceberg's readers may see an older version" in problem(engine)
    assert len(stored(world)) == 0


async def with_tags(world, count, options=None):
    """The tags after the first are copies of it, as if another engine had made them."""
    table = await published(await world.machine().start(), options)
    await table.tags.create("first")
    for number in range(1, count):
        world.store.write(f"{FOLDER}/{tag_path(f'copy-{number}')}", world.store.files[f"{FOLDER}/tag/tag-first"])
    return table


@simulated
async def test_neither_a_new_tag_nor_an_idle_table_reads_the_other_tags(world):
    table = await with_tags(world, 50)
    await table.tags.create("second")
    await anyio.sleep(30)
    since = len(world.steps)
    await table.tags.create("third")
    await anyio.sleep(2 * AUDIT_S)
    assert tag_reads(world, since) <= 5
    assert len(IcebergReader(world.store).current()["refs"]) == 53


@simulated
async def test_tags_that_are_left_out_are_not_read_again_and_again(world):
    table = await published(await world.machine().start())
    await table.tags.create("first")
    unlifted = f"{FOLDER}/snapshot/snapshot-{await upsert(table, 0, 'y') - 1}"
    for number in range(20):
        world.store.write(f"{FOLDER}/{tag_path(f'unlifted-{number}')}", world.store.files[unlifted])
    await table.tags.create("second")
    await anyio.sleep(30)
    since = len(world.steps)
    await anyio.sleep(2 * AUDIT_S)
    assert tag_reads(world, since) == 0
    assert len((await table.describe())["iceberg"]["tags_left_out"]) == 20


@pytest.mark.parametrize("after_s", [0, 30])
@simulated
async def test_a_tag_that_another_engine_replaces_is_followed(world, after_s):
    """The new file has the size of the old one. Without a pause it has the same time too, as S3 counts in seconds."""
    table = await published(await world.machine().start())
    await upsert(table, 0, "y")
    await table.tags.create("second")
    await table.write(batch((0, "x")))
    await table.tags.create("moved")
    moved, second = (f"{FOLDER}/{tag_path(name)}" for name in ("moved", "second"))
    world.store.write(moved, world.store.files[moved].ljust(4000))
    await table.tags.delete("absent")
    assert shown(world, "moved") == FIRST
    await anyio.sleep(after_s)
    modified_ms = world.store.modified_ms[moved]
    world.store.write(moved, world.store.files[second].ljust(4000))
    if not after_s:
        world.store.modified_ms[moved] = modified_ms
    await anyio.sleep(AUDIT_S)
    assert shown(world, "moved") == SECOND


@simulated
async def test_a_stop_releases_the_table_though_publishing_is_slow(world):
    machine = world.machine()
    engine = await machine.start()
    table = await published(engine)
    request = machine.process.backend._request

    async def request_slowly(verb, path, *arguments):
        await anyio.sleep(4 if "/iceberg/" in path else 0)  # This is too quick to count as hanging.
        return await request(verb, path, *arguments)

    machine.process.backend._request = request_slowly
    await table.write(batch((0, "y")))
    await machine.stop()
    assert (engine.left_uncommitted, machine.logs(set_aside=False)) == ([], [])


@simulated
async def test_a_table_that_only_another_engine_writes_is_swept_of_its_old_files(world):
    engine = await world.machine().start()
    table = await keyed(engine, {"rtd.iceberg": "v3", "deletion-vectors.enabled": "true", **EXPIRE_HARD})
    for value in "abc":
        await foreign_commit(world, (0, value))
        await table.iceberg()
    await anyio.sleep(5)
    await expire(await foreign_table(world))
    await table.iceberg()
    await anyio.sleep(AUDIT_S)
    assert (len(snapshot_ids(world)), len(stored(world, "-list-"))) == (1, 3)  # Young files may be another daemon's.
    await anyio.sleep(ORPHAN_AGE_S + 1)
    await table.iceberg()
    await anyio.sleep(1)
    assert (len(stored(world, "-list-")), shown(world), problem(engine)) == (1, [(0, "c")], "")


@simulated
async def test_a_long_attempt_after_an_outage_outlasts_single_faults(world):
    machine = world.machine()
    engine = await machine.start()
    table = await published(engine, {"bucket": "30"})
    await table.commit_write(await table.write(numbered(0, 600)))
    write = machine.process.backend.write
    writes = itertools.count(1)

    async def write_with_throttling(path, data):
        if "/iceberg/files/" in path:
            is_refused = next(writes) % 20 == 0
            await anyio.sleep(1)
            if is_refused:
                raise ConnectionError("slow down")
        await write(path, data)

    end_outage = refuse(world, machine, "/iceberg/")
    await table.commit_write(await table.write(numbered(0, 150, "y")))  # Nearly every bucket gets a delete file.
    machine.process.backend.write = write_with_throttling
    end_outage()
    await until(lambda: not problem(engine), timeout_s=120, step_s=1)
    assert shown(world) == [(key, "y" if key < 150 else "x") for key in range(600)]
