"""Metadata has no checksums, so a table must be refused wherever it contradicts itself."""

import json
from dataclasses import replace

import pyarrow as pa
import pytest

from rtd.errors import CorruptionError, InvalidInputError, RtdError, UnsupportedError
from rtd.format.definition import TableDefinition
from rtd.format.deletion_vectors import decode_index_manifest, encode_index_line, encode_index_manifest
from rtd.format.manifests import decode_manifest, encode_manifest
from rtd.format.snapshot import Snapshot
from rtd.format.stats import Stats
from rtd.lake.check import check_table
from rtd.lake.metadata import offsets_path
from tests.simulation.world import simulated
from tests.support.reading import commit_rows
from tests.support.tables import definition, scan, tuples

ROWS = sorted(((key, 2 if key < 4 else 1 if key < 8 else 0) for key in range(12)), key=repr)


async def with_vectors(world):
    """Two buckets, each with two files that have dead rows."""
    catalog = world.catalog()
    columns = {"k": "INT", "v": "INT"}
    await catalog.create("t", TableDefinition.from_json(definition(columns, ["k"], options={"bucket": "2"})))
    table = await catalog.open("t")
    for value, count in enumerate((12, 8, 4)):
        await commit_rows(table, {"k": range(count), "v": pa.repeat(value, count)})
    return catalog, table


def path_of(table, name):
    snapshot = table.version.snapshot
    inside = {"snapshot": f"snapshot/snapshot-{snapshot.id}", "index": f"manifest/{snapshot.index_manifest}"}
    return f"default.db/t/{inside[name]}"


@pytest.mark.parametrize(("name", "decode"), [("snapshot", Snapshot.decode), ("index", decode_index_manifest)])
@simulated
async def test_no_flipped_bit_brings_replaced_rows_back(world, name, decode):
    catalog, table = await with_vectors(world)
    path = path_of(table, name)
    sound = world.store.files[path]
    decoded = decode(sound)
    buckets = table.version.buckets
    refused = 0
    for bit in range(8 * len(sound)):
        data = bytearray(sound)
        data[bit // 8] ^= 1 << bit % 8
        world.store.files[path] = bytes(data)
        try:
            # Many flips change nothing that is decoded, or nothing that a scan goes by.
            if decode(bytes(data)) != decoded and (opened := await catalog.open("t")).version.buckets != buckets:
                assert tuples(await scan(opened)) == ROWS, bit
        except RtdError:
            refused += 1
    assert refused > 4 * len(sound)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda snapshot: snapshot.pop("indexManifest"), "lost the deletion vector"),
        (lambda snapshot: snapshot.update(id=1), "calls itself snapshot 1"),
        (lambda snapshot: snapshot.update(timeMillis="soon"), "timeMillis"),
        (lambda snapshot: snapshot.update(properties={"rtd.ofgset": "1"}), "in place of 'rtd.offset'"),
    ],
)
@simulated
async def test_a_snapshot_that_contradicts_itself_is_refused(world, edit, message):
    catalog, table = await with_vectors(world)
    path = path_of(table, "snapshot")
    snapshot = json.loads(world.store.files[path])
    edit(snapshot)
    world.store.files[path] = json.dumps(snapshot).encode()
    with pytest.raises(CorruptionError, match=message):
        await catalog.open("t")


def change_snapshot(world, number, **changes):
    path = f"default.db/t/snapshot/snapshot-{number}"
    world.store.files[path] = json.dumps(json.loads(world.store.files[path]) | changes).encode()


async def with_numbered_lists(world, miscount=0):
    """Four appends of ten rows, whose lists are named as Java names them."""
    catalog = world.catalog()
    await catalog.create("t", TableDefinition.from_json(definition({"k": "INT"}, [])))
    table = await catalog.open("t")
    snapshots = []
    for number in range(4):
        await commit_rows(table, {"k": range(10 * number, 10 * number + 10)})
        snapshots.append(table.version.snapshot)
    storage = table.files.storage
    for number, snapshot in enumerate(snapshots):
        base = f"list-{2 * number}"
        delta = f"list-{2 * number + 1}"
        for old, new in ((snapshot.base_list, base), (snapshot.delta_list, delta)):
            await storage.write(f"manifest/{new}", await storage.read(f"manifest/{old}"))
        total = snapshot.total_rows + miscount
        change_snapshot(world, snapshot.id, baseManifestList=base, deltaManifestList=delta, totalRecordCount=total)
    return catalog


@simulated
async def test_a_wrong_total_is_reported_by_check_and_put_right_by_the_next_commit(world):
    catalog, table = await with_vectors(world)
    number = table.version.id
    change_snapshot(world, number, totalRecordCount=20, deltaRecordCount=7)
    table = await catalog.open("t")
    assert tuples(await scan(table)) == ROWS
    assert await check_table(table) == [f"snapshot {number} counts 20 rows, and its files have 24"]
    await commit_rows(table, {"k": [100], "v": [0]})
    assert table.version.snapshot.total_rows == 25
    assert await check_table(table) == []


@simulated
async def test_a_wrong_total_that_was_carried_forward_opens_though_another_list_would_give_it(world):
    catalog = await with_numbered_lists(world, miscount=-10)
    assert len(await scan(await catalog.open("t"))) == 40


@pytest.mark.parametrize(("key", "right"), [("baseManifestList", 6), ("deltaManifestList", 7)])
@pytest.mark.parametrize("bit", [1, 2, 4])
@simulated
async def test_a_flipped_bit_that_names_another_list_is_refused(world, key, right, bit):
    catalog = await with_numbered_lists(world)
    change_snapshot(world, 4, **{key: f"list-{right ^ bit}"})
    with pytest.raises(CorruptionError, match=f"the name of list-{right} is damaged|added twice"):
        await catalog.open("t")


@pytest.mark.parametrize("message", ["other entries than its list says", "never added"])
@simulated
async def test_a_wrong_total_is_refused_if_a_manifest_is_damaged(world, message):
    _, table = await with_vectors(world)
    name = table.version.manifests[-1].name
    path = f"default.db/t/manifest/{name}"
    entries = decode_manifest(world.store.files[path])
    at = next(at for at, entry in enumerate(entries) if not entry.adds)
    if message == "never added":
        entries[at] = entries[at]._replace(file=replace(entries[at].file, name="other.parquet"))
    else:
        del entries[at]
    world.store.files[path] = encode_manifest(name, entries, table.schema)[0]
    with pytest.raises(CorruptionError, match=message):
        await world.catalog().open("t")


@simulated
async def test_a_wrong_number_of_vectors_in_an_index_manifest_does_no_harm(world):
    catalog, table = await with_vectors(world)
    indexes = [replace(index, rows=9) for files in table.version.buckets.values() for index in files.indexes]
    world.store.files[path_of(table, "index")] = encode_index_manifest(list(map(encode_index_line, indexes)))
    assert tuples(await scan(await catalog.open("t"))) == ROWS


@simulated
async def test_keys_of_later_versions_are_ignored(world):
    catalog, table = await with_vectors(world)
    path = path_of(table, "snapshot")
    world.store.files[path] = json.dumps(json.loads(world.store.files[path]) | {"uuid": "x", "ix": 1}).encode()
    assert tuples(await scan(await catalog.open("t"))) == ROWS


@simulated
async def test_check_names_every_damaged_file(world):
    _, table = await with_vectors(world)
    names = [file.name for files in table.version.buckets.values() for file in (*files.files, *files.indexes)]
    for number, name in enumerate(names):
        (path,) = (path for path in world.store.files if path.endswith(name))
        if number % 2:
            del world.store.files[path]
        else:
            world.store.files[path] = world.store.files[path][:-3]
    problems = await check_table(table)
    assert [sum(name in problem for problem in problems) for name in names] == [1] * len(names)


def metadata_paths(table):
    snapshot = table.version.snapshot
    return {
        "first schema": "schema/schema-0",
        "later schema": "schema/schema-1",
        "snapshot": f"snapshot/snapshot-{snapshot.id}",
        "list": f"manifest/{snapshot.delta_list}",
        "manifest": f"manifest/{table.version.manifests[-1].name}",
        "index manifest": f"manifest/{snapshot.index_manifest}",
        "offsets": offsets_path(snapshot.properties),
    }


@simulated
async def test_every_damaged_metadata_file_is_named_with_its_fault(world):
    _, table = await with_vectors(world)
    await table.commit_schema(replace(table.schema, id=1))
    for path in metadata_paths(table).values():
        stored = f"default.db/t/{path}"
        sound = world.store.files[stored]
        if sound.startswith(b"{"):
            faults = {b"": "it is empty", sound[:-20]: "JSON is broken at line", b"\x80": "not UTF-8", b"{}": "missing"}
        else:
            faults = {sound[:-20]: "cut short", b"nonsense": "Avro data is damaged"}
        for data, fault in faults.items():
            world.store.files[stored] = data
            with pytest.raises(CorruptionError, match=f"/t/{path}: not a .*{fault}") as raised:
                await world.catalog().open("t")
            assert "Error" not in str(raised.value)
        world.store.files[stored] = sound


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda schema: schema.update(id=4), CorruptionError, "calls itself schema 4"),
        (lambda schema: schema.update(primaryKeys=["j"]), CorruptionError, "'j', which is not one of its columns"),
        (lambda schema: schema["fields"][1].update(id=0), CorruptionError, "have the same id"),
        (lambda schema: schema["fields"][1].pop("type"), CorruptionError, 'needs a "name" and a "type"'),
        (lambda schema: schema["fields"][1].update(type="INU"), UnsupportedError, "'INU' is not a type"),
        (lambda schema: schema["options"].update(bucket="r"), InvalidInputError, "option bucket: 'r'"),
    ],
)
@simulated
async def test_a_schema_that_makes_no_sense_is_named(world, edit, error, message):
    catalog, _ = await with_vectors(world)
    path = "default.db/t/schema/schema-0"
    schema = json.loads(world.store.files[path])
    edit(schema)
    world.store.files[path] = json.dumps(schema).encode()
    with pytest.raises(error, match=f"{path}: .*{message}"):
        await catalog.open("t")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"schema_id": 4}, "schema/schema-4 is missing, and data-"),
        ({"min_key": b"\0\0\0\1"}, "parquet: its entry in the manifest is damaged"),
        ({"key_stats": Stats(b"\0\0\0\1", b"", None)}, "parquet: its entry in the manifest is damaged"),
    ],
)
@simulated
async def test_a_damaged_manifest_entry_is_reported_with_its_data_file(world, damage, message):
    _, table = await with_vectors(world)
    name = table.version.manifests[-1].name
    path = f"default.db/t/manifest/{name}"
    entries = [entry._replace(file=replace(entry.file, **damage)) for entry in decode_manifest(world.store.files[path])]
    world.store.files[path] = encode_manifest(name, entries, table.schema)[0]
    problems = await check_table(await world.catalog().open("t"))
    assert any(message in problem for problem in problems), problems
