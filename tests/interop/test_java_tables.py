"""Tables of Java Paimon 2.0, each with an option that rtd must follow, put up with or refuse."""

import shutil

import pyarrow as pa
import pytest

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.manifests import decode_manifest_list
from tests.support.engines import aggregating
from tests.support.rust_reader import read_table
from tests.support.tables import create, read, running, table_folder, tuples

WRITABLE = """merge_min_count bare_milliseconds zstd_level_0 flink_watermark partition_expiry snappy_manifests
compression_suffix"""


def install(shared, folder, name):
    shutil.copytree(shared / "tables-java-2.0" / name, table_folder(folder), copy_function=shutil.copyfile)
    for path in (table_folder(folder), *table_folder(folder).rglob("*")):
        path.chmod(0o700)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("snapshot_ordering", "sequence.snapshot-ordering"),
        ("primary_branch", "scan.primary-branch"),
        ("shredded_map", "fields.m.map.storage-layout"),
    ],
)
async def test_a_table_that_would_read_otherwise_is_refused(shared, tmp_path, name, option):
    install(shared, tmp_path, name)
    async with running(tmp_path) as engine:
        with pytest.raises(UnsupportedError, match=option):
            await engine.table("t")


@pytest.mark.parametrize("name", WRITABLE.split())
async def test_options_for_writers_leave_a_table_writable(shared, tmp_path, name):
    install(shared, tmp_path, name)
    expected = [(1, "a", "2099-01-01")]
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        rows = await read(table)
        assert tuples(rows) == expected
        for key in (2, 3, 4):
            await table.write(rows.set_column(0, "k", pa.array([key], pa.int32())))
            await table.commit()
            expected.append((key, "a", "2099-01-01"))
        await table.compact()
        assert tuples(await read(table, committed=True)) == expected
        assert await table.check() == []
    assert tuples(read_table(table_folder(tmp_path))) == expected


async def test_spaces_in_sequence_field_are_no_part_of_the_names(shared, tmp_path):
    install(shared, tmp_path, "spaced_sequence_fields")
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        await table.write(pa.table({"k": [1], "a": [1], "b": [0]}))
        assert tuples(await read(table)) == [(1, 1, 1)]
        await table.write(pa.table({"k": [1], "a": [1], "b": [2]}))
        await table.commit()
        assert tuples(await read(table, committed=True)) == [(1, 1, 2)]


def test_damage_in_a_snappy_block_is_noticed(shared):
    data = max(
        (path.read_bytes() for path in (shared / "tables-java-2.0/snappy_manifests/manifest").glob("manifest-list-*")),
        key=len,
    )
    sound = decode_manifest_list(data)
    first_block = data.index(data[-16:]) + 16
    assert sound
    for at in range(first_block, len(data)):
        with pytest.raises(CorruptionError):
            assert decode_manifest_list(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]) != sound


@pytest.mark.interop
async def test_sums_that_java_has_compacted_by_lookup_read_as_in_java(oracles, tmp_path):
    folder = table_folder(tmp_path)
    options = aggregating(v="sum") | {"bucket": "1", "file.format": "parquet", "changelog-producer": "lookup"}
    fields = [{"id": 0, "name": "k", "type": "INT NOT NULL"}, {"id": 1, "name": "v", "type": "INT"}]
    oracles.create(folder, {"fields": fields, "partitionKeys": [], "primaryKeys": ["k"], "options": options})
    oracles.write(folder, [{"k": key, "v": 10} for key in range(2000)])
    oracles.write(folder, [{"k": 1, "v": 5}])
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        assert tuples(await read(table, where="k < 2")) == [(0, 10), (1, 15)]
        assert oracles.lines(await read(table)) == oracles.read("java", folder)


@pytest.mark.interop
async def test_java_reads_a_sequence_group_whose_delete_came_first(oracles, tmp_path):
    options = {"merge-engine": "partial-update", "fields.n.sequence-group": "a", "bucket": "1"}
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "INT", "n": "INT", "a": "INT"}, ["k"], options=options)
        await table.write(pa.table({"k": [1, 2], "n": [100, 100], "a": [7, 7]}), delete=True)
        await table.commit()
        await table.write(pa.table({"k": [1], "n": [1], "a": [1]}))
        await table.commit()
        rows = await read(table)
        assert tuples(rows) == [(1, 100, None)]
        assert oracles.lines(rows) == oracles.read("java", table_folder(tmp_path))
