"""Expiry, the sweep for orphans and a purge know of Iceberg's files, and remove no file that is still named."""

import json

import anyio
import pyarrow as pa
import pytest

from rtd.errors import ConflictError, UnavailableError
from rtd.format.manifests import ManifestEntry
from rtd.lake.expiry import CONSUMER_PATH
from rtd.lake.version import Edit, no_change
from tests.simulation.faults import Fault
from tests.simulation.iceberg_reader import HINT, ICEBERG, IcebergReader
from tests.simulation.scenes import EXPIRE_HARD, FOLDER, appending, batch, keyed, numbered, snapshot_ids, until
from tests.simulation.store import FakeBackend
from tests.simulation.world import simulated
from tests.support.iceberg_audit import Audit
from tests.support.tables import create
from tests.support.traces import traces

V3 = {"rtd.iceberg": "v3"}
BOTH_VERSIONS = pytest.mark.parametrize("version", ["v3", "v2"])
SECRET = "zz-secret-7"
DAY_S = 86400


class Shown(IcebergReader):
    """After every change to the store, the hint must lead to sound metadata, all of whose files exist."""

    def __init__(self, world):
        super().__init__(world.store)
        self._world = world
        self._audit = Audit(lambda url: world.store.files[path_of(url)])
        self._needed = set()
        world.store.on_change = self._note

    def needs(self, snapshot):
        return set(map(path_of, self._audit.needs(snapshot)))

    def history(self):
        return [line["snapshot-id"] for line in self.current()["snapshot-log"]]

    def stored(self):
        return {path for path in self._world.store.files if path.startswith(f"{ICEBERG}/files/")}

    def unneeded(self):
        return self.stored() - self._needed

    def _note(self, path):
        try:
            if path == HINT:
                self._needed = set()
                if self.hinted():
                    metadata = self.metadata(self.hinted())
                    self._audit.check(metadata)
                    self._needed = set().union(*map(self.needs, metadata["snapshots"]))
            assert self._needed <= self._world.store.files.keys(), f"a named file is missing after a change to {path}"
        except (AssertionError, KeyError) as error:
            self._world.bugs.append(error)


def path_of(url):
    return url.removeprefix(f"{FakeBackend.url}/")


def setting(option, value):
    return [{"set": {"option": option, "value": value}}]


async def upsert(table, *keys, value="new"):
    """Commit each key by itself, and return the last snapshot's id."""
    for key in keys:
        await table.write(batch((key, value)))
        snapshot_id = await table.commit()
    return snapshot_id


async def filled(world, options):
    table = await keyed(await world.machine().start(), V3 | options)
    await table.commit_write(await table.write(numbered(0, 100, "old")))
    return table


def expected(*changed):
    return [(key, "new" if key in changed else "old") for key in range(100)]


# Expiry.


@pytest.mark.parametrize(("create", "version"), [(keyed, "v3"), (appending, "v2")])
@pytest.mark.iceberg
@simulated
async def test_the_folder_levels_off_and_holds_only_what_is_named_once_idle(world, create, version):
    shown = Shown(world)
    options = {"rtd.iceberg": version, "snapshot.time-retained": "3 s", "snapshot.num-retained.min": "2"}
    table = await create(await world.machine().start(), options | {"num-sorted-run.compaction-trigger": "4"})
    counts = []
    for key in range(60):
        await table.commit_write(await table.write(batch((key % 7, "x"), (key % 5 + 7, "x"))))
        await anyio.sleep(1)
        counts.append(sum(path.startswith(ICEBERG) for path in world.store.files))
    assert max(counts[40:]) <= 1.2 * max(counts[20:40])
    await anyio.sleep(200)
    assert set(shown.history()) <= set(snapshot_ids(world))
    assert len(snapshot_ids(world)) == 2
    assert shown.unneeded() == set()
    assert len(shown.rows()) == await table.count()


@BOTH_VERSIONS
@simulated
async def test_files_outlive_the_history_for_as_long_as_paimon_keeps_their_snapshot(world, version):
    shown = Shown(world)
    options = {"rtd.iceberg": version, "rtd.iceberg.snapshots-max": "2", "snapshot.num-retained.min": "1"}
    table = await filled(world, options | {"snapshot.time-retained": "10 min"})
    await upsert(table, 1)
    first = shown.current()["snapshots"][0]
    await anyio.sleep(400)
    await upsert(table, 2)
    held = shown.current()["snapshots"][-1]  # A long query has begun on it.
    await upsert(table, 3, 4, 5)
    await table.compact()
    assert held["snapshot-id"] < min(shown.history())

    await anyio.sleep(300)
    await upsert(table, 6)
    await until(lambda: path_of(first["manifest-list"]) not in shown.stored(), step_s=1)
    assert held["snapshot-id"] in snapshot_ids(world)
    assert shown.scan(held).rows == expected(1, 2)
    await anyio.sleep(1200)
    assert held["snapshot-id"] not in snapshot_ids(world)
    assert shown.unneeded() == set()


@simulated
async def test_an_expiry_of_rows_is_no_replace(world):
    Shown(world)
    table = await filled(world, {})
    await table.jobs.expire_rows("k < 10")
    await table.compact()
    operations = [snapshot.summary["operation"] for snapshot in (await table.iceberg()).metadata.snapshots]
    assert operations[-2:] == ["delete", "replace"]


@BOTH_VERSIONS
@simulated
async def test_a_vector_goes_with_its_data_file_though_paimons_index_file_stays(world, version):
    shown = Shown(world)
    options = {"rtd.iceberg": version, "deletion-vectors.enabled": "true"}
    table = await appending(await world.machine().start(), options)
    for start in (0, 10):
        await table.commit_write(await table.write(numbered(start, start + 10)))
    await table.jobs.delete_where("k IN (1, 11)")
    ((bucket, files),) = table.running.versions.version.buckets.items()
    assert len(files.dead_rows) == 2
    oldest = min(files.files, key=lambda file: file.min_sequence)
    edit = Edit("OVERWRITE", [ManifestEntry(False, bucket, -1, oldest)])
    await table.running.session.stages.upkeep.commit(lambda _: edit)
    await table.commit()
    assert [key for key, _ in shown.rows()] == [10, *range(12, 20)]
    assert shown.current()["snapshots"][-1]["summary"]["total-position-deletes"] == "1"


@simulated
async def test_the_files_are_gone_when_the_alter_that_switches_off_replies(world):
    Shown(world)
    table = await filled(world, {})
    await table.alter(setting("rtd.iceberg", "off"))
    assert not any(path.startswith(ICEBERG) for path in world.store.files)


# Tags.


@simulated
async def test_a_tag_keeps_its_files_until_it_is_deleted(world):
    shown = Shown(world)
    table = await filled(world, EXPIRE_HARD)
    await upsert(table, 1)
    await table.tags.create("kept")
    tagged = shown.current()["snapshots"][-1]
    await upsert(table, 2)
    await table.compact()
    await anyio.sleep(DAY_S + 3600)
    await table.count()  # A closed table is swept at its next use.
    await anyio.sleep(60)
    assert len(snapshot_ids(world)) == 1
    assert shown.rows("kept") == expected(1)
    assert shown.unneeded() == set()

    await table.tags.delete("kept")
    assert list(shown.current()["refs"]) == ["main"]
    await anyio.sleep(DAY_S)
    await table.count()
    await anyio.sleep(60)
    assert shown.needs(tagged).isdisjoint(world.store.files)
    assert shown.rows() == expected(1, 2)


@simulated
async def test_a_tag_with_manifests_of_its_own_does_not_stand_in_for_its_child(world):
    shown = Shown(world)
    table = await filled(world, {"rtd.iceberg.snapshots-max": "1", "snapshot.num-retained.min": "1"})
    parent = await upsert(table, 1)
    await table.running.session.stages.upkeep.commit(no_change)  # It has all of its parent's manifests.
    await table.tags.create("parent", parent)
    await anyio.sleep(4000)
    assert snapshot_ids(world) == [parent + 1]
    assert shown.rows() == shown.rows("parent") == expected(1)


@simulated
async def test_a_sweep_reads_the_files_of_tags_only_once(world):
    table = await filled(world, {"snapshot.num-retained.min": "1", "snapshot.num-retained.max": "1"})
    for key in range(5):
        await upsert(table, key)
        await table.tags.create(f"tag-{key}")
    for key in range(2):
        await upsert(table, key)
        begin = len(world.steps)
        await until(lambda: len(snapshot_ids(world)) == 1, step_s=1)
        await anyio.sleep(1)
    assert 0 < sum(f"read {ICEBERG}/files/" in step for step in world.steps[begin:]) <= 2


# While publishing fails.


@simulated
async def test_what_failed_attempts_have_written_is_removed(world):
    shown = Shown(world)
    table = await filled(world, EXPIRE_HARD)
    fault = world.inject(Fault.ERROR, f"create {ICEBERG}/metadata/", times=None)
    await upsert(table, 1)
    await anyio.sleep(20)
    assert len(shown.unneeded()) > 4
    fault.withdraw()
    await upsert(table, 2)
    await anyio.sleep(200)
    assert shown.unneeded() == set()
    assert shown.rows() == expected(1, 2)


@simulated
async def test_expiry_stops_at_the_snapshot_that_readers_are_left_with(world):
    shown = Shown(world)
    table = await filled(world, EXPIRE_HARD)
    last_shown = await upsert(table, 1, 2)
    fault = world.inject(Fault.ERROR, f"write {ICEBERG}/files/", times=None)
    await upsert(table, 3)
    await table.compact()
    await anyio.sleep(300)
    assert snapshot_ids(world)[0] == last_shown < snapshot_ids(world)[-1]
    assert shown.rows() == expected(1, 2)
    fault.withdraw()
    await anyio.sleep(300)
    assert len(snapshot_ids(world)) == 1
    assert shown.rows() == expected(1, 2, 3)


@simulated
async def test_expiry_stops_at_a_history_that_cannot_be_changed(world):
    shown = Shown(world)
    table = await filled(world, EXPIRE_HARD | {"rtd.iceberg.snapshots-max": "2"})
    await upsert(table, 1, 2, 3)
    oldest = shown.history()[0]
    assert snapshot_ids(world)[0] < oldest
    fault = world.inject(Fault.ERROR, f"create {ICEBERG}/metadata/", times=None)
    await upsert(table, 4)
    await anyio.sleep(300)
    assert snapshot_ids(world)[0] == oldest
    assert json.loads(world.store.files[f"{FOLDER}/{CONSUMER_PATH}"])["nextSnapshot"] == oldest
    assert shown.rows() == expected(1, 2, 3)
    fault.withdraw()
    await anyio.sleep(300)
    assert len(snapshot_ids(world)) == 1
    assert (await table.describe())["problem"] is None


@simulated
async def test_a_sweep_waits_for_a_metadata_file_that_may_be_on_its_way(world):
    Shown(world)
    table = await filled(world, {})
    world.inject(Fault.ERROR, f"create {ICEBERG}/metadata/", times=None)
    await upsert(table, 1)
    with pytest.raises(UnavailableError, match="may yet arrive"):
        await table.running.publisher.sweep(2**62)


# Purges.


async def with_deleted_secrets(world, version, key):
    """They were in a key, a value, a partition's name and a dropped column."""
    options = {"rtd.iceberg": version, "deletion-vectors.enabled": "true", "bucket": "1" if key else "-1"}
    columns = {"p": "STRING", "k": "STRING", "v": "STRING", "gone": "STRING"}
    table = await create(await world.machine().start(), columns, key, ["p"], options)
    plain = {"p": "day", "k": "a", "v": "plain", "gone": "plain"}
    for changes in ({"k": SECRET}, {"k": "b", "v": SECRET}, {"p": SECRET}, {"p": "other", "gone": SECRET}):
        await table.commit_write(await table.write(pa.Table.from_pylist([plain | changes, plain | {"k": "c"}])))
    await table.alter([{"drop": "gone"}])
    await table.jobs.delete_where(" OR ".join(f"{name} = '{SECRET}'" for name in "pkv"))
    return table


@pytest.mark.parametrize(
    ("version", "later", "key"),
    [("v3", "v3", "pk"), ("v2", "v2", "pk"), ("v2", "v2", ""), ("v2", "v3", "pk"), ("v3", "off", "pk")],
)
@simulated
async def test_a_purge_leaves_no_value_bound_or_partition(world, version, key, later):
    shown = Shown(world)
    table = await with_deleted_secrets(world, version, key)
    found = " ".join(traces(SECRET, world.store.files))
    assert "-manifest-" in found
    assert "-list-" in found
    if later != version:
        await table.alter(setting("rtd.iceberg", later))
    await table.jobs.purge()
    assert traces(SECRET, world.store.files) == []
    if later == "off":
        assert not any(path.startswith(ICEBERG) for path in world.store.files)
    else:
        assert len(shown.rows()) == await table.count() > 0


@pytest.mark.parametrize("option", ["v3", "off"])
@simulated
async def test_a_purge_removes_what_late_writes_and_earlier_histories_have_left(world, option):
    table = await with_deleted_secrets(world, "v3", ["p", "k"])
    await table.alter(setting("rtd.iceberg", option))
    for name in ("1-manifest-late.avro", "9999-manifest-rolled-back.avro", ".half-written.tmp"):
        world.store.write(f"{ICEBERG}/files/{name}", SECRET.encode())
    await table.jobs.purge()
    assert traces(SECRET, world.store.files) == []


@pytest.mark.parametrize(
    "name", ["files/3-manifest-copy.avro.bak", "files/3-deletes-copy.puffin", "metadata/snap-1.avro"]
)
@simulated
async def test_a_purge_is_refused_for_a_stranger_in_icebergs_folder(world, name):
    table = await filled(world, {})
    world.store.write(f"{ICEBERG}/{name}", SECRET.encode())
    with pytest.raises(ConflictError, match=f"{name}, which rtd does not know"):
        await table.jobs.purge()


@simulated
async def test_a_purge_is_refused_while_publishing_fails_and_passes_afterwards(world):
    shown = Shown(world)
    table = await with_deleted_secrets(world, "v3", ["p", "k"])
    rows = shown.rows()
    fault = world.inject(Fault.ERROR, f"create {ICEBERG}/metadata/", times=None)
    with pytest.raises(ConflictError, match="Iceberg's metadata"):
        await table.jobs.purge()
    assert shown.rows() == rows
    fault.withdraw()
    await table.jobs.purge()
    assert traces(SECRET, world.store.files) == []
    assert shown.rows() == rows
