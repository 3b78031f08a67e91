"""Iceberg's metadata beside Paimon's other engines, which read the table and take turns at writing it."""

import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import anyio
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pypaimon_rust.datafusion import SQLContext

from rtd.engine.reporting import problem
from rtd.errors import UnsupportedError
from tests.interop.resident import resident
from tests.simulation.scenes import until
from tests.support.iceberg import iceberg_table, named_files
from tests.support.iceberg_readers import Condition, PyIceberg, Scan, plain_rows
from tests.support.rust_reader import read_table
from tests.support.tables import create, read, running, table_folder, tuples

pytestmark = pytest.mark.interop

ON = {"set": {"option": "rtd.iceberg", "value": "v3"}}
VERSIONS = pytest.mark.parametrize("version", ["v3", "v2"])
ONE_SNAPSHOT = {"snapshot.num-retained.min": "1", "snapshot.num-retained.max": "1"}
VECTORS = {"bucket": "1", "file.format": "parquet", "deletion-vectors.enabled": "true"}
NESTED = {"r": "ROW<a INT, b ARRAY<STRING>>", "k": "BIGINT", "m": "MAP<STRING, INT>", "at": "TIMESTAMP(6)"}
PYPAIMON_WRITER = """
import sys, pyarrow.parquet
from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.table.file_store_table import FileStoreTable
table = FileStoreTable.from_path(sys.argv[1])
builder = table.new_batch_write_builder()
writer = builder.new_write()
writer.write_arrow(pyarrow.parquet.read_table(sys.argv[2]).cast(PyarrowFieldParser.from_paimon_schema(table.fields)))
builder.new_commit().commit(writer.prepare_commit())
"""


@pytest.fixture(scope="module")
def java(oracles, tmp_path_factory):
    with resident(oracles, tmp_path_factory.mktemp("resident")) as engines:
        yield engines


def rows(keys, value):
    return [{"k": key, "v": value} for key in keys]


async def commit(table, keys, value):
    await table.commit_write(await table.write(pa.Table.from_pylist(rows(keys, value))))


def java_table(java, folder, options, key=("k",)):
    fields = [{"id": 0, "name": "k", "type": "BIGINT NOT NULL"}, {"id": 1, "name": "v", "type": "INT"}]
    java.create(folder, {"fields": fields, "partitionKeys": [], "primaryKeys": list(key), "options": options})


def missing_files(shown):
    return [url for url in named_files(shown) if not Path(url.removeprefix("file://")).exists()]


async def assert_caught_up(table, folder):
    """Returns pyiceberg's table."""
    await table.iceberg()
    description = await table.describe()
    assert (description["problem"], description["iceberg"]["snapshots_behind"]) == (None, 0)
    shown = iceberg_table(folder)
    assert plain_rows(shown.scan().to_arrow()) == plain_rows(await read(table, committed=True))
    assert missing_files(shown) == []
    assert await table.check() == []
    return shown


@pytest.mark.parametrize("key", [["k"], []], ids=["keyed", "append"])
async def test_every_engine_reads_and_java_writes_a_table_whose_ids_begin_at_1(
    tmp_path, oracles, java, iceberg_readers, key
):
    folder = table_folder(tmp_path)
    row = {"r": {"a": 1, "b": ["x"]}, "m": [("y", 2)], "at": datetime(2024, 2, 29, 1, 2, 3, 4)}
    async with running(tmp_path) as engine:
        table = await create(engine, NESTED, key, options={"rtd.iceberg": "v3"})
        assert table.schema.fields[0].id == 1
        for keys in (range(20), [3]):
            await table.write(pa.Table.from_pylist([row | {"k": k} for k in keys], table.schema.arrow))
            await table.commit()
        expected = oracles.lines(await read(table))
    assert java.read("java", folder) == java.read("python", folder) == oracles.lines(read_table(folder)) == expected
    assert len(read_table(folder, where="k = 5")) == 1

    java.alter(folder, [{"op": "add", "name": "n", "type": "INT"}])
    java.write(folder, [{"k": 5, "r": {"a": 9, "b": ["z"]}, "m": [["w", 1]], "n": 1}])
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        found = await read(table)
        assert oracles.lines(found) == java.read("java", folder)
        await assert_caught_up(table, folder)
    for name, reader in iceberg_readers.items():  # Java's file has no ids, even inside its nested columns.
        assert plain_rows(reader.read(Scan(f"{folder}/iceberg"))) == plain_rows(found), name


@VERSIONS
async def test_iceberg_catches_up_after_each_of_javas_turns(tmp_path, oracles, java, version):
    folder = table_folder(tmp_path)
    async with running(tmp_path) as engine:
        options = {"rtd.iceberg": version, "bucket": "2"}
        table = await create(engine, {"k": "BIGINT", "v": "INT"}, ["k"], options=options)
        await commit(table, range(50), 0)
        await commit(table, [1, 2], 1)

    def write_and_tag():
        java.write(folder, [*rows([2, 3, 99], 2), {"k": 4, "_kind": "-D"}])
        java.tend("create-tag", folder, "javas")

    def expire_all():  # The consumer's file would keep the snapshots that Iceberg shows.
        (folder / "consumer/consumer-rtd").unlink()
        java.write(folder, rows([5], 3), ONE_SNAPSHOT)
        java.compact(folder, ONE_SNAPSHOT)
        assert len(list(folder.glob("snapshot/snapshot-*"))) == 1

    for turn, tags in (
        (write_and_tag, {"javas"}),
        (lambda: java.compact(folder, ONE_SNAPSHOT), {"javas"}),
        (expire_all, {"javas"}),
        (lambda: java.tend("delete-tag", folder, "javas"), set()),
    ):
        turn()
        async with running(tmp_path) as engine:
            table = await engine.table("t")
            shown = await assert_caught_up(table, folder)
            assert oracles.lines(shown.scan().to_arrow()) == java.read("java", folder)
            assert shown.refs().keys() - {"main"} == tags
            for tag in tags:
                tagged = shown.scan(snapshot_id=shown.refs()[tag].snapshot_id).to_arrow()
                assert tuples(tagged) == tuples(await read(table, as_of=tag))
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        await commit(table, [3, 100], 4)
        await assert_caught_up(table, folder)


async def test_javas_expiry_and_orphan_removal_spare_what_iceberg_shows(tmp_path, java):
    folder = table_folder(tmp_path)
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "BIGINT", "v": "INT"}, ["k"], options={"rtd.iceberg": "v3"})
        for value in range(3):
            await commit(table, range(value, 20), value)
    published = {path for path in (folder / "iceberg").rglob("*") if path.is_file()}
    orphan = folder / "bucket-0/data-orphan-0.parquet"
    orphan.touch()
    java.compact(folder, ONE_SNAPSHOT)
    java.tend("remove-orphans", folder, f"{datetime.now(UTC) + timedelta(days=1):%Y-%m-%d %H:%M:%S}")
    assert not orphan.exists()
    assert all(path.exists() for path in published)
    assert missing_files(iceberg_table(folder)) == []


async def test_snapshots_that_java_has_expired_leave_the_history(tmp_path, java):
    folder = table_folder(tmp_path)
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "BIGINT", "v": "INT"}, ["k"], options={"rtd.iceberg": "v3"})
        for value in range(3):
            await commit(table, range(20), value)
    last = iceberg_table(folder).current_snapshot().snapshot_id
    (folder / "consumer/consumer-rtd").write_text(f'{{"nextSnapshot": {last}}}')
    java.write(folder, rows([1], 9), ONE_SNAPSHOT)
    assert missing_files(iceberg_table(folder))
    async with running(tmp_path) as engine:
        shown = await assert_caught_up(await engine.table("t"), folder)
    assert shown.snapshots()[0].snapshot_id == last


async def test_a_rollback_by_java_is_followed_even_once_its_snapshot_ids_are_used_again(tmp_path, java):
    folder = table_folder(tmp_path)
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "BIGINT", "v": "INT"}, options={"rtd.iceberg": "v3"})
        await commit(table, [1], 1)
        earlier = table.running.versions.version.id
        await commit(table, [2], 2)
    java.tend("roll-back", folder, earlier)
    for key in (3, 4, 5):
        java.write(folder, rows([key], key))
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        await table.takeover()  # The rollback has brought back a tenure that had ended.
        shown = await assert_caught_up(table, folder)
        for snapshot_id in (snapshot.snapshot_id for snapshot in shown.snapshots()):
            found = shown.scan(snapshot_id=snapshot_id).to_arrow()
            assert tuples(found) == tuples(await read(table, snapshot=snapshot_id))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"op": "rename", "name": "v", "to": "w"}, "no field ids"),
        ({"op": "retype", "name": "v", "type": "DOUBLE"}, "from INT to DOUBLE"),
    ],
    ids=["rename", "retype"],
)
async def test_an_alter_of_javas_that_iceberg_cannot_follow_is_reported_until_a_compaction(
    tmp_path, java, change, cause
):
    folder = table_folder(tmp_path)
    java_table(java, folder, VECTORS | {"rtd.iceberg": "v3"})
    java.write(folder, rows([1, 2], 1))
    async with running(tmp_path) as engine:
        await assert_caught_up(await engine.table("t"), folder)
    java.alter(folder, [change])
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        await table.iceberg()
        assert cause in problem(table.running)
        assert "rtd compact" in problem(table.running)
        assert iceberg_table(folder).scan().to_arrow().to_pylist() == rows([1, 2], 1)
        await table.compact()
        await assert_caught_up(table, folder)


async def test_switching_on_lifts_the_level_0_that_java_has_left(tmp_path, java):
    folder = table_folder(tmp_path)
    java_table(java, folder, VECTORS)
    java.write(folder, rows([1, 2], 1))
    java.write(folder, rows([2, 3], 2), {"write-only": "true"})
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        assert table.running.versions.version.with_level_0
        await table.alter([ON])
        assert tuples((await assert_caught_up(table, folder)).scan().to_arrow()) == [(1, 1), (2, 2), (3, 2)]


async def test_files_from_before_deletion_vectors_must_be_rewritten_first(tmp_path, java):
    folder = table_folder(tmp_path)
    java_table(java, folder, VECTORS | {"deletion-vectors.enabled": "false"})
    java.write(folder, rows([1, 2], 1))
    java.compact(folder)
    java.alter(folder, [{"op": "set-option", "name": "deletion-vectors.enabled", "value": "true"}])
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        with pytest.raises(UnsupportedError, match=r"no deletion vector marks; `rtd compact"):
            await table.alter([ON])
        await table.compact()
        await table.alter([ON])
        await commit(table, [2, 3], 2)
        await assert_caught_up(table, folder)


async def test_a_table_that_rtd_only_reads_is_published_if_its_writer_sets_the_option(tmp_path, java):
    folder = table_folder(tmp_path)
    java_table(java, folder, VECTORS | {"bucket": "-1", "rtd.iceberg": "v3"})
    java.write(folder, rows(range(10), 1))
    java.write(folder, rows([2], 2))
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        assert "dynamic buckets" in (await table.describe())["read_only"]
        await assert_caught_up(table, folder)


@pytest.mark.parametrize("key", [["k"], []], ids=["keyed", "append"])
@pytest.mark.parametrize("writer", ["python", "rust"])
async def test_iceberg_shows_what_pypaimon_and_rust_write(tmp_path, oracles, writer, key):
    folder = table_folder(tmp_path)
    columns = {"k": "BIGINT", "x": "DOUBLE", "at": "TIMESTAMP(6)", "d": "DECIMAL(9, 2)", "s": "STRING"}
    at = datetime(2024, 2, 29, 1, 2, 3, 456789)
    options = {"rtd.iceberg": "v3", "metadata.stats-mode": "full"}
    async with running(tmp_path) as engine:
        table = await create(engine, columns | {"l": "ARRAY<INT>"}, key, options=options)
        await table.commit_write(await table.write(pa.table({"k": [1, 2, 3]})))
        arrow = table.schema.arrow
    if writer == "python":
        oracles._require("python")
        new = [{"k": k, "x": x, "at": at, "d": Decimal("1.25"), "s": "é", "l": [1]} for k, x in ((2, math.nan), (9, 1))]
        pq.write_table(pa.Table.from_pylist(new, arrow), tmp_path / "new.parquet")
        command = [oracles.home / "venv/bin/python", "-I", "-c", PYPAIMON_WRITER, folder, tmp_path / "new.parquet"]
        await anyio.run_process(command, stderr=None)
    else:
        context = SQLContext()
        context.register_catalog("lake", {"warehouse": str(tmp_path / "lake")}, default_database="")
        rest = f"TIMESTAMP '{at}', 1.25, 'é', [1]"
        context.sql(f"""INSERT INTO lake."default".t VALUES (2, 'NaN'::DOUBLE, {rest}), (9, 1.0, {rest})""")
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        await table.commit_write(await table.write(pa.table({"k": [10]})))
        # paimon-rust numbers only some fields, so upkeep must rewrite its files.
        await until(lambda: problem(table.running) is None, timeout_s=60)
        shown = await assert_caught_up(table, folder)
        assert len(shown.scan().to_arrow()) == (5 if key else 6)
        # Arrow skips a NaN that pypaimon's Parquet footer leaves out, so only the choice of files is ours to get right.
        planned = [pq.ParquetFile(task.file.file_path).read() for task in shown.scan("x IS NAN").plan_files()]
        assert any(pc.any(pc.is_nan(file["x"])).as_py() for file in planned)
        for name, value in (("at", at), ("d", Decimal("1.25")), ("s", "é")):
            where = Condition(name, "=", pa.scalar(value, arrow.field(name).type))
            assert len(PyIceberg().read(Scan(f"{folder}/iceberg", where))) == 2, name
