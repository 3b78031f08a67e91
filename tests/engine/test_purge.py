"""After a purge no file holds a deleted value, and a purge that cannot promise that says so."""

import json
import math

import anyio
import pyarrow as pa
import pytest

from rtd.engine.purge import purge
from rtd.engine.upkeep import Upkeep
from rtd.errors import ConflictError, RtdError, UnavailableError
from rtd.lake import erasure
from rtd.lake.compaction import Compaction
from rtd.lake.dead_rows import DeadRows
from rtd.lake.version import Edit
from rtd.staging.change import Progress
from rtd.tasks import task_group
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    FOLDER,
    appending,
    batch,
    keyed,
    lake_rows,
    lake_table,
    numbered,
    rows,
    snapshot_ids,
    until,
)
from tests.simulation.world import World, simulated
from tests.support.tables import create, read, running, table_folder, tuples
from tests.support.traces import files_below, files_in_bucket, traces

SECRET = "zz-secret-7"  # It sorts last, so that statistics quote it, and is short enough for them to quote it whole.
COLUMNS = {"p": "STRING", "k": "STRING", "v": "STRING", "n": "BIGINT"}
NO_VECTORS = {"deletion-vectors.enabled": "false"}
VECTORS = {"deletion-vectors.enabled": "true"}
DELETING = {
    "vectors": VECTORS,
    "no-vectors": NO_VECTORS,
    "changelog": {"changelog-producer": "input"},
    "sequence-field": {"sequence.field": "n"},
    "sequence-field-without-vectors": {"sequence.field": "n"} | NO_VECTORS,
    "partial-update": {"merge-engine": "partial-update", "partial-update.remove-record-on-delete": "true"},
    "aggregation": {"merge-engine": "aggregation", "aggregation.remove-record-on-delete": "true"} | NO_VECTORS,
    "two-levels": {"num-levels": "2"} | VECTORS,
    "compressed": {"file.compression": "zstd"},
}


async def purged(table):
    progress = Progress()
    await purge(table.running, progress)
    assert progress.done == progress.total
    return progress.total


def row(**values):
    return {"p": "day", "k": "b", "v": "plain", "n": 1} | values


def arrow(*given):
    return pa.Table.from_pylist(list(given))


async def filled(engine, options, *doomed, key=("p", "k")):
    """A table in which the doomed rows have shared files with others, over several commits."""
    options = {"file.compression": "none", "bucket": "1" if key else "-1"} | options
    table = await create(engine, COLUMNS, key, ["p"], options)
    for number in range(3):
        await table.write(arrow(row(k=f"a{number}"), row(k=f"c{number}"), *(doomed if number < 2 else [])))
        await table.commit()
    return table


async def assert_erased(table, files):
    expected = tuples(await read(table))
    assert traces(SECRET, files())
    await purged(table)
    assert traces(SECRET, files()) == []
    assert tuples(await read(table)) == tuples(await read(table, committed=True)) == expected
    assert await table.check() == []


# The search of every file.


@pytest.mark.parametrize("kind", DELETING)
async def test_a_deleted_value_is_in_no_file_on_disk(tmp_path, kind):
    doomed = [row(k=SECRET), row(v=SECRET), row(p=SECRET)]
    async with running(tmp_path) as engine:
        table = await filled(engine, DELETING[kind], *doomed)
        await table.write(arrow(*(each | {"n": 2} for each in doomed)), delete=True)
        assert await table.count() == 6
        await assert_erased(table, lambda: files_below(tmp_path))
    assert traces(SECRET, files_below(tmp_path)) == []


async def test_a_deleted_key_column_and_partition_are_in_no_object_on_s3(tmp_path, s3):
    doomed = row(p=SECRET)
    s3.client.put_object(Bucket=s3.name, Key=f"warehouse/{FOLDER}/p={doomed['p']}/", Body=b"")  # As Hadoop marks it.
    async with running(tmp_path, s3.url, storage_options=s3.options) as engine:
        table = await filled(engine, DELETING["changelog"], doomed)
        await table.write(arrow(row(k=SECRET), row(v=SECRET), row(k="kept")))
        await table.commit()
        await table.write(arrow(doomed, row(k=SECRET), row(v=SECRET)), delete=True)
        await assert_erased(table, lambda: files_below(tmp_path) | files_in_bucket(s3))


async def test_the_search_finds_the_value_in_every_kind_of_file(tmp_path):
    async with running(tmp_path) as engine:
        await filled(engine, DELETING["changelog"] | DELETING["compressed"], row(p=SECRET, k=SECRET))
        files = {path.replace(SECRET, ""): data for path, data in files_below(tmp_path).items()}
    found = " ".join(traces(SECRET, files))
    for part in ("/data-", "/changelog-", "/manifest-list-", ".offsets", "/history/"):
        assert part in found


@pytest.mark.parametrize("options", [VECTORS, NO_VECTORS, DELETING["partial-update"]])
async def test_a_replaced_value_is_in_no_file(tmp_path, options):
    async with running(tmp_path) as engine:
        table = await filled(engine, options, row(v=SECRET))
        await table.write(arrow(row()))
        await assert_erased(table, lambda: files_below(tmp_path))


@pytest.mark.parametrize(("options", "key"), [({}, ()), ({"merge-engine": "first-row"}, ("p", "k")), ({}, ("p", "k"))])
@pytest.mark.parametrize("removal", ["truncate", "drop-column"])
async def test_what_a_truncate_or_a_dropped_column_took_is_in_no_file(tmp_path, options, key, removal):
    async with running(tmp_path) as engine:
        table = await filled(engine, options, row(v=SECRET, p=SECRET if removal == "truncate" else "day"), key=key)
        await table.compact()  # One file remains, which a compaction would leave as it is.
        await (table.truncate() if removal == "truncate" else table.alter([{"drop": "v"}]))
        await assert_erased(table, lambda: files_below(tmp_path))


async def test_orphans_and_what_other_engines_and_crashes_leave_are_erased(tmp_path):
    spill = tmp_path / "state/sql-spill/of-a-crash"
    spill.mkdir(parents=True)
    (spill / "block.tmp").write_text(SECRET)
    folder = table_folder(tmp_path)
    async with running(tmp_path) as engine:
        table = await filled(engine, {}, row())
        for path in ("p=day/bucket-0/own-prefix-1.index", "p=day/bucket-0/.1f.tmp", "manifest/x", "statistics/stat-1"):
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(SECRET)
        (folder / f"p={SECRET}-emptied/bucket-0").mkdir(parents=True)
        (folder / f"p={SECRET}-marked").mkdir()
        for partition in (f"{SECRET}-marked", "day"):
            (folder / f"p={partition}/_SUCCESS").touch()
        await assert_erased(table, lambda: files_below(tmp_path))
        assert (folder / "p=day/_SUCCESS").exists()


@pytest.mark.parametrize("key", [(), ("p", "k")])
async def test_rows_under_vectors_that_another_engine_has_switched_off_are_erased(tmp_path, key):
    async with running(tmp_path) as engine:
        table = await filled(engine, VECTORS, row(v=SECRET), key=key)
        await table.jobs.delete_where("k = 'b'")
    schemas = table_folder(tmp_path) / "schema"
    schema = json.loads((schemas / "schema-0").read_text())
    (schemas / "schema-1").write_text(json.dumps(schema | {"id": 1, "options": schema["options"] | NO_VECTORS}))
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        assert traces(SECRET, files_below(tmp_path))
        await purged(table)
        assert traces(SECRET, files_below(tmp_path)) == []
        assert await table.count() == 6


async def test_an_emptied_partition_folder_that_storage_cannot_remove_is_named(tmp_path):
    async with running(tmp_path, f"local://{tmp_path}/lake") as engine:
        table = await filled(engine, {}, row(p=SECRET))
        await table.write(arrow(row(p=SECRET)), delete=True)
        with pytest.raises(ConflictError, match=f"the empty folder .*/p={SECRET},"):
            await purged(table)
        (table_folder(tmp_path) / f"p={SECRET}/bucket-0").rmdir()
        (table_folder(tmp_path) / f"p={SECRET}").rmdir()
        await purged(table)
        assert traces(SECRET, files_below(tmp_path)) == []


# In the simulation.


def everywhere(world, machine):
    def below(node, path):
        for name, child in node.entries.items():
            is_folder = hasattr(child, "entries")
            yield from below(child, f"{path}/{name}") if is_folder else [(f"{path}/{name}", bytes(child.data))]

    return world.store.files | dict(below(machine.drive.root, ""))


async def with_deleted_row(machine, options=None):
    table = await keyed(await machine.start(), options)
    await table.write(batch((1, "a"), (2, SECRET), (3, "c")), producer="loader", sequence=7, position=("db", "42"))
    await table.commit()
    await table.write(batch((2, SECRET)), delete=True)
    return table


KEPT = [(1, "a"), (3, "c")]


async def rebucket_after_a_delete(table):
    await table.jobs.delete_where(f"v = '{SECRET}'")
    await table.alter([{"set": {"option": "bucket", "value": "2"}}])


async def cancel_a_staging_after_a_delete(table):
    await table.jobs.delete_where(f"v = '{SECRET}'")
    job = await table.jobs.begin_replace(f"v = '{SECRET}'")
    await table.jobs.stage(job["id"], arrow(row(p=SECRET, v=SECRET)))
    await table.jobs.cancel(job["id"])


JOBS = {
    "delete-rows": lambda table: table.jobs.delete_where(f"v = '{SECRET}'"),
    "delete-partitions": lambda table: table.jobs.delete_where(f"p IN ('day', '{SECRET}')"),
    "replace": lambda table: table.jobs.replace(arrow(row(v="new")), f"v IN ('new', '{SECRET}')"),
    "restore": lambda table: table.jobs.restore(1),
    "rebucket": rebucket_after_a_delete,
    "cancel": cancel_a_staging_after_a_delete,
}
KINDS = {"keyed": ({}, ("p", "k")), "append": ({}, ()), "append-with-vectors": (VECTORS, ())}


@pytest.mark.parametrize(
    ("job", "kind"),
    [*((job, "keyed") for job in JOBS), ("delete-rows", "append"), ("delete-rows", "append-with-vectors")],
)
@simulated
async def test_neither_what_a_job_removed_nor_its_condition_is_in_any_file(world, job, kind):
    machine = world.machine()
    options, key = KINDS[kind]
    table = await filled(await machine.start(), options, row(v=SECRET), row(p=SECRET, v=SECRET), key=key)
    await JOBS[job](table)
    assert traces(SECRET, everywhere(world, machine))
    await table.jobs.purge()
    assert traces(SECRET, everywhere(world, machine)) == []


@simulated
async def test_dead_rows_of_an_append_table_are_erased_and_the_others_keep_their_order(world):
    machine = world.machine()
    table = await appending(await machine.start(), VECTORS)
    for written in (batch((9, "a"), (2, SECRET), (5, "b")), batch((1, "c"))):
        await table.write(written)
        await table.commit()
    await machine.stop()
    lake = await lake_table(world)
    ((bucket, files),) = lake.version.buckets.items()
    dead = await DeadRows.load(lake.files, bucket, files)
    dead.add(files.files[0].name, pa.array([1]).to_numpy())
    await lake.commit(lake.version, Edit("OVERWRITE", indexes={bucket: await dead.save(())}))

    table = await (await machine.start()).table("t")
    await assert_erased(table, lambda: everywhere(world, machine))
    assert (await read(table))["k"].to_pylist() == [9, 5, 1]
    assert table.running.versions.version.bucket(bucket).has(files.files[1].name)


@pytest.mark.parametrize("options", [VECTORS, NO_VECTORS])
@simulated
async def test_buckets_with_nothing_to_erase_are_not_read(world, options):
    table = await create(await world.machine().start(), COLUMNS, ["p", "k"], ["p"], {"bucket": "1"} | options)
    for key in "ab":
        await table.write(arrow(row(p="clean", k=key), row(p="worn", k="same"), row(p="worn", k=key)))
        await table.commit()
    del world.steps[:]
    assert await purged(table) == 4
    assert not [step for step in world.steps if "p=clean/bucket-0/" in step]
    assert await purged(table) == 0


@simulated
async def test_hints_producers_and_positions_outlast_a_purge(world):
    machine = world.machine()
    table = await with_deleted_row(machine)
    await table.write(batch((3, "c")), producer="f" * 32, sequence=3)
    await purged(table)
    first = snapshot_ids(world)[0]
    assert [snapshot["kind"] for snapshot in await table.snapshots()] == ["COMPACT", "COMPACT"]
    assert world.store.files[f"{FOLDER}/snapshot/EARLIEST"] == str(first).encode()
    assert json.loads(world.store.files[f"{FOLDER}/consumer/consumer-rtd"]) == {"nextSnapshot": first}

    table = await (await machine.restart()).table("t")
    assert traces(SECRET, everywhere(world, machine)) == []
    assert (await table.progress("loader"), await table.progress("f" * 32), await table.position("db")) == (7, 3, "42")
    assert (await table.write(batch((4, "d")))).offset == 6


@simulated
async def test_followers_lose_the_history_and_go_on_from_the_present(world):
    table = await with_deleted_row(world.machine())
    async with table.changes() as feed:
        await purged(table)
        await table.write(batch((4, "d")))
        assert (await anext(aiter(feed)))["k"].to_pylist() == [4]
    with pytest.raises(ConflictError, match="not kept"):
        async with table.changes(0):
            pass


@pytest.mark.parametrize("options", [VECTORS, NO_VECTORS])
@simulated
async def test_writes_commits_and_reads_go_on_during_purges(world, options):
    machine = world.machine()
    table = await with_deleted_row(machine, options)
    expected = dict(KEPT)
    is_done = False

    async def keep_writing():
        while not is_done:
            key = 10 + world.random.randrange(20)
            expected[key] = str(len(world.steps))
            await table.write(batch((key, expected[key])))
            assert await rows(table, where="k <> 2") == sorted(expected.items())

    async def keep_committing():
        while not is_done:
            await table.commit()
            await anyio.sleep(0.01)

    async with task_group() as tasks:
        tasks.start_soon(keep_writing)
        tasks.start_soon(keep_committing)
        for _ in range(2):
            await table.write(batch((2, SECRET)))
            await table.write(batch((2, SECRET)), delete=True)
            await purged(table)
            assert traces(SECRET, everywhere(world, machine)) == []
        is_done = True
    await table.commit()
    assert await lake_rows(world) == sorted(expected.items())
    assert await table.check() == []


@simulated
async def test_a_flush_that_is_under_way_during_the_listing_keeps_its_files(world, monkeypatch):
    table = await with_deleted_row(world.machine())
    storage = table.running.versions.files.storage
    walk = storage.walk

    async def walk_during_a_flush():
        key = len(snapshot_ids(world)) + len(world.steps)
        expected.append((key, "new"))
        await table.write(batch((key, "new")))
        paused = world.inject(Fault.PAUSE, "create .*/snapshot-")
        tasks.start_soon(table.commit)
        await until(lambda: paused.hits)
        return await walk()

    expected = list(KEPT)
    monkeypatch.setattr(storage, "walk", walk_during_a_flush)
    async with task_group() as tasks:
        await purged(table)
    assert await lake_rows(world) == sorted(expected)


@simulated
async def test_a_write_on_its_way_to_the_disk_does_not_keep_older_rows_in_the_log(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.write(batch((2, SECRET)))
    await table.write(batch((2, None)), delete=True)
    paused = world.inject(Fault.PAUSE, "disk sync ")
    async with task_group() as tasks:
        tasks.start_soon(table.write, batch((1, "a")))
        await until(lambda: paused.hits)
        await purged(table)
    assert traces(SECRET, everywhere(world, machine)) == []
    assert await rows(table) == [(1, "a")]


@simulated
async def test_commits_pass_the_rewrite_of_a_bucket_whose_levels_are_all_in_use(world, monkeypatch):
    machine = world.machine()
    table = await keyed(await machine.start(), VECTORS | {"num-levels": "3"})
    monkeypatch.setattr(Upkeep, "_compaction_due", lambda _: math.inf)
    for written in (batch((1, "a"), (2, SECRET)), batch((3, "c"), (4, SECRET))):
        await table.write(written)
        await table.commit()
    await table.write(batch((2, None), (4, None)), delete=True)
    rewrite = Compaction.rewrite
    passed = []

    async def commit_meanwhile(work):
        await rewrite(work)
        if any(file.level > 1 for part in work._parts.values() for pick in part.picks for file in pick.files):
            await table.write(batch((1, "new")))
            with anyio.fail_after(60):
                passed.append(await table.commit())

    monkeypatch.setattr(Compaction, "rewrite", commit_meanwhile)
    await purged(table)
    assert passed
    assert traces(SECRET, everywhere(world, machine)) == []
    assert await lake_rows(world) == [(1, "new"), (3, "c")]


@simulated
async def test_a_row_that_an_earlier_compaction_copied_is_erased(world, monkeypatch):
    machine = world.machine()
    table = await keyed(await machine.start(), VECTORS)
    for written in (batch((2, SECRET)), batch((1, "a"), (3, "c"))):
        await table.write(written)
        await table.commit()
    rewrite = Compaction.rewrite
    copied = anyio.Event()

    async def slow(work):
        await rewrite(work)
        if not copied.is_set():
            copied.set()
            await anyio.sleep(60)

    monkeypatch.setattr(Compaction, "rewrite", slow)
    async with task_group() as tasks:
        tasks.start_soon(table.compact)
        await copied.wait()
        await table.write(batch((2, None)), delete=True)
        await table.commit()  # The row's file is dropped, so the bucket now looks clean.
        await assert_erased(table, lambda: everywhere(world, machine))


@pytest.mark.parametrize(
    ("path", "content", "named"),
    [
        ("tag/tag-audit", None, "the tag 'audit'"),
        ("branch/branch-trial/schema/schema-0", b"{}", "the branch 'trial'"),
        ("consumer/consumer-flink", b'{"nextSnapshot": 2}', "consumer-flink"),
        ("metadata/v1.metadata.json", b"{}", "v1.metadata.json, which rtd does not know"),
    ],
)
@pytest.mark.parametrize("appears", ["before", "meanwhile"])
@simulated
async def test_an_obstacle_is_named_and_nothing_is_removed(world, monkeypatch, path, content, named, appears):
    machine = world.machine()
    table = await with_deleted_row(machine)
    before = set(world.store.files)

    def place():
        world.store.write(f"{FOLDER}/{path}", content or world.store.files[f"{FOLDER}/snapshot/snapshot-3"])

    with monkeypatch.context() as patch:
        if appears == "before":
            place()
        else:
            fresh_start = erasure.fresh_start
            patch.setattr(erasure, "fresh_start", lambda base: place() or fresh_start(base))
        with pytest.raises(ConflictError, match=named):
            await purged(table)
    assert before <= world.store.files.keys()
    assert appears == "meanwhile" or len(world.store.files) == len(before) + 1
    assert await rows(table, snapshot=3, committed=True) == sorted([*KEPT, (2, SECRET)])
    assert table.running.monitor.problems() == []

    world.store.delete(f"{FOLDER}/{path}")
    await assert_erased(table, lambda: everywhere(world, machine))


@simulated
async def test_a_tag_that_another_engine_makes_at_the_last_moment_stays_whole_and_is_named(world):
    table = await with_deleted_row(world.machine())
    tagged = world.store.files[f"{FOLDER}/snapshot/snapshot-3"]
    world.store.on_change = lambda path: path.endswith("EARLIEST") and world.store.write(f"{FOLDER}/tag/tag-t", tagged)
    with pytest.raises(ConflictError, match="the tag 't'"):
        await purged(table)
    assert [path for path in traces(SECRET, world.store.files) if "/data-" in path]


@simulated
async def test_files_that_were_spared_for_a_passing_reader_fail_the_purge(world):
    machine = world.machine()
    table = await with_deleted_row(machine)
    versions = table.running.versions
    world.store.on_change = lambda path: path.endswith("EARLIEST") and versions.pin(3)
    with pytest.raises(ConflictError, match="came while files were being removed"):
        await purged(table)
    world.store.on_change = lambda _: None
    versions.unpin(3)
    await assert_erased(table, lambda: everywhere(world, machine))


@simulated
async def test_a_short_scan_is_waited_for_and_a_long_one_is_named(world):
    machine = world.machine()
    table = await with_deleted_row(machine)
    async with table.view() as view:
        before = table.running.versions.version.buckets
        with pytest.raises(ConflictError, match="still reading snapshot 3"):
            await purged(table)
        assert table.running.versions.version.buckets == before
        assert await view.count(None) == 2

    async def scan_briefly(task_status):
        async with table.view() as view:
            task_status.started()
            await anyio.sleep(5)
            assert await view.count("v = 'a'") == 1

    async with task_group() as tasks:
        await tasks.start(scan_briefly)
        await assert_erased(table, lambda: everywhere(world, machine))


@simulated
async def test_a_reader_that_goes_back_in_time_during_the_purge_is_named(world):
    table = await with_deleted_row(world.machine())
    versions = table.running.versions
    walk = versions.files.storage.walk

    async def walk_and_pin():
        if versions.version.id > 3:
            versions.pin(3)
        return await walk()

    versions.files.storage.walk = walk_and_pin
    with pytest.raises(ConflictError, match="still reading snapshot 3"):
        await purged(table)
    assert snapshot_ids(world)[0] == 1


@simulated
async def test_a_set_aside_log_and_another_owner_are_named(world):
    first = world.machine("a")
    await with_deleted_row(first)
    first.crash()
    second = world.machine("b")
    table = await (await second.start()).table("t")
    with pytest.raises(ConflictError, match="is owned by"):
        await purged(table)
    await table.takeover()
    await second.stop()
    with pytest.raises(ConflictError, match="the set-aside log /state/set-aside/default/t/"):
        await purged(await (await first.start()).table("t"))


@simulated
async def test_a_damaged_file_is_named_before_any_snapshot_is_removed(world):
    machine = world.machine()
    await with_deleted_row(machine, NO_VECTORS)
    (path,) = [path for path in world.store.files if "/data-" in path]
    world.store.files[path] = bytes(len(world.store.files[path]))
    table = await (await machine.restart()).table("t")
    with pytest.raises(ConflictError, match=f"damaged file.*{path.rpartition('/')[2]}"):
        await purged(table)
    assert snapshot_ids(world)[0] == 1


@simulated
async def test_a_takeover_that_is_under_way_during_the_listing_leaves_a_whole_table(world):
    table = await with_deleted_row(world.machine("a"))
    rival = await (await world.machine("b").start()).table("t")
    storage = table.running.versions.files.storage
    walk = storage.walk

    async def walk_during_a_takeover():
        if table.running.versions.version.id > 3:
            storage.walk = walk
            paused = world.inject(Fault.PAUSE, "b store create .*/snapshot-")
            tasks.start_soon(take_over)
            await until(lambda: paused.hits)
        return await walk()

    async def take_over():
        try:
            await rival.takeover()
        except UnavailableError:  # The seeded pause may outlast the time for which a takeover waits.
            await rival.takeover()

    storage.walk = walk_during_a_takeover
    async with task_group() as tasks:
        await purged(table)
    assert await lake_rows(world) == KEPT
    assert await rival.check() == []


@simulated
async def test_a_cancelled_purge_spares_what_the_next_job_stages(world):
    table = await with_deleted_row(world.machine())
    storage = table.running.versions.files.storage
    walk = storage.walk
    staged = f"{FOLDER}/bucket-0/data-staged.parquet"

    async def cancel_and_walk():
        if table.running.versions.version.id > 3:
            scope.cancel()
            await anyio.sleep(1)
            world.store.write(staged, b"")
        return await walk()

    storage.walk = cancel_and_walk
    with anyio.CancelScope() as scope:
        await purged(table)
    await table.compact()  # This waits in line behind what is left of the purge.
    assert staged in world.store.files
    assert snapshot_ids(world)[0] == 1


@simulated
async def test_the_daily_sweep_waits_while_files_are_staged(world):
    table = await keyed(await world.machine().start())
    await table.write(numbered(0, 3))
    staged = f"{FOLDER}/bucket-0/data-staged.parquet"
    world.store.write(staged, b"")
    world.store.modified_ms[staged] = 0
    table.running.versions.stagings.add("job")
    await anyio.sleep(2000)
    assert staged in world.store.files
    table.running.versions.stagings.clear()
    await until(lambda: staged not in world.store.files, timeout_s=1000, step_s=10)


@simulated
async def test_the_statistics_of_another_engine_are_dropped(world):
    machine = world.machine()
    table = await with_deleted_row(machine)
    await machine.stop()
    path = f"{FOLDER}/snapshot/snapshot-{snapshot_ids(world)[-1]}"
    world.store.write(path, json.dumps(json.loads(world.store.files[path]) | {"statistics": "stat-1"}).encode())
    world.store.write(f"{FOLDER}/statistics/stat-1", json.dumps({"max": SECRET}).encode())
    table = await (await machine.start()).table("t")
    await assert_erased(table, lambda: everywhere(world, machine))


@simulated
async def test_a_listing_that_lags_is_not_taken_for_proof(world, monkeypatch):
    table = await with_deleted_row(world.machine())
    frozen = type(world.store)()
    frozen.files, frozen.modified_ms = dict(world.store.files), dict(world.store.modified_ms)
    monkeypatch.setattr(world.store, "list", frozen.list)
    with pytest.raises(RtdError, match="listing lags"):
        await purged(table)


def test_a_loss_of_power_at_any_change_leaves_a_whole_table_and_a_second_purge_finishes():
    async def play(world, skip):
        machine = world.machine()
        table = await with_deleted_row(machine)
        changes = " (store (write|create|delete)|disk (rename|remove|sync-folder)) "
        rule = world.inject(Fault.POWER, changes, skip=skip)
        try:
            await machine.process.call(lambda _: purged(table))
        except RtdError:
            assert rule.hits
        else:
            machine.crash()  # What it has erased must not come back.
            assert traces(SECRET, everywhere(world, machine)) == []
        world.heal()
        table = await (await machine.restart()).table("t")
        assert await rows(table) == KEPT
        await purged(table)
        assert traces(SECRET, everywhere(world, machine)) == []
        assert await lake_rows(world) == KEPT
        return rule.hits

    skip = 0
    while (world := World(skip)).run(lambda: play(world, skip)):  # noqa: B023 (it is called at once)
        skip += 1
    assert skip > 30


# Other engines.


@pytest.mark.interop
@pytest.mark.parametrize("options", [VECTORS, NO_VECTORS])
async def test_other_engines_read_a_purged_table_and_java_goes_on_writing_it(tmp_path, oracles, options):
    folder = table_folder(tmp_path)
    async with running(tmp_path) as engine:
        table = await filled(engine, options | DELETING["compressed"], row(v=SECRET))
        await table.write(arrow(row()), delete=True)
        await purged(table)
        expected = oracles.lines(await read(table))
    for reader in ("java", "python", "rust"):
        assert oracles.read(reader, folder) == expected

    oracles.write(folder, [row(k="from-java", v=SECRET), row(k="kept")])
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        await table.write(arrow(row(k="from-java")), delete=True)
        assert await table.count() == 7
        await assert_erased(table, lambda: files_below(tmp_path))
        expected = oracles.lines(await read(table))
    assert oracles.read("java", folder) == expected
