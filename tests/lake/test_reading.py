"""Faults that users have met elsewhere: filters before the merge, rows that come back, and schemas that change."""

import math

import anyio
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rtd.errors import CorruptionError, InvalidInputError, TooLargeError
from tests.support.rust_reader import read_table
from tests.support.tables import create, read, running, table_folder, tuples

KV = {"k": "INT", "v": "STRING"}
PLACES = ["memory", "committed", "compacted"]


async def put(table, rows, place="memory", **arguments):
    await table.write(pa.Table.from_pylist(rows), **arguments)
    if place != "memory":
        await (table.commit if place == "committed" else table.compact)()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("vectors", ["true", "false"])
@pytest.mark.parametrize(
    ("options", "loser", "row"),
    [
        ({}, "v = 'first'", (1, "second", 5)),
        ({"sequence.field": "n"}, "v = 'second'", (1, "first", 9)),
        ({"merge-engine": "aggregation", "fields.n.aggregate-function": "sum"}, "n < 10", (1, "second", 14)),
    ],
)
async def test_a_filter_never_uncovers_a_version_that_lost(tmp_path, options, loser, row, vectors, place):
    async with running(tmp_path) as engine:
        table = await create(engine, KV | {"n": "INT"}, ["k"], options=options | {"deletion-vectors.enabled": vectors})
        await put(table, [{"k": 1, "v": "first", "n": 9}], "compacted")
        await put(table, [{"k": 1, "v": "second", "n": 5}], place)
        assert tuples(await read(table, where=loser)) == []
        assert tuples(await read(table, where=f"v = '{row[1]}' AND n = {row[2]}")) == [row]


async def test_a_compaction_of_the_newer_runs_keeps_a_tombstone(tmp_path):
    options = {"bucket": "1", "deletion-vectors.enabled": "false", "num-sorted-run.compaction-trigger": "3"}
    async with running(tmp_path) as engine:
        table = await create(engine, KV, ["k"], options=options)
        await put(table, [{"k": key, "v": str(key**5)} for key in range(5000)], "compacted")
        await put(table, [{"k": 1, "v": "b"}], "committed")
        await put(table, [{"k": 1}], "committed", delete=True)
        await until_compacted(table)
        assert [(level["level"], level["rows"]) for level in (await table.describe())["levels"]] == [(2, 1), (3, 5000)]
        assert len(await read(table, where="k = 1")) == len(await table.lookup(pa.table({"k": [1]}))) == 0
        assert len(read_table(table_folder(tmp_path))) == 4999


async def until_compacted(table):
    with anyio.fail_after(60):
        while (await table.describe())["levels"][0]["level"] == 0:  # noqa: ASYNC110
            await anyio.sleep(0.01)


@pytest.mark.parametrize(("retention", "rows"), [("1 d", [(2, 0)]), ("0 s", [(1, 150), (2, 0)])])
async def test_a_delete_outranks_late_rows_within_the_retention(tmp_path, retention, rows):
    options = {"bucket": "1", "sequence.field": "n", "num-levels": "4", "num-sorted-run.compaction-trigger": "2"}
    async with running(tmp_path) as engine:
        table = await create(
            engine, {"k": "INT", "n": "INT"}, ["k"], options=options | {"rtd.delete-retention": retention}
        )
        await put(table, [{"k": 1, "n": 100}, {"k": 2, "n": 0}], "committed")
        await put(table, [{"k": 1, "n": 200}], "committed", delete=True)
        await until_compacted(table)
        await put(table, [{"k": 1, "n": 150}])
        assert tuples(await read(table)) == rows
        assert await table.check() == []


@pytest.mark.parametrize("row", [{"k": 1}, {"k": 1, "n": None}])
@pytest.mark.parametrize(
    ("options", "advice"),
    [({"sequence.field": "n"}, "needs column 'n'"), ({"merge-engine": "aggregation"}, "remove-record-on-delete")],
)
async def test_a_delete_that_would_do_nothing_is_refused(tmp_path, options, advice, row):
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "INT", "n": "INT"}, ["k"], options=options)
        with pytest.raises(InvalidInputError, match=advice):
            await put(table, [row], delete=True)


async def test_a_retraction_is_not_given_a_sequence_that_it_lacks(tmp_path):
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "INT", "n": "INT NOT NULL"}, ["k"], options={"sequence.field": "n"})
        with pytest.raises(InvalidInputError, match="row 1: column 'n' is NOT NULL"):
            await put(table, [{"k": 1, "_kind": "-D"}])


async def test_narrow_updates_of_wide_rows_are_merged_a_row_group_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("rtd.format.data_files.ROW_GROUP_ROWS", 10)  # As wide rows would have it.
    async with running(tmp_path) as engine:
        table = await create(
            engine, KV | {"n": "INT"}, ["k"], options={"merge-engine": "partial-update", "bucket": "1"}
        )
        await put(table, [{"k": key, "v": "wide"} for key in range(100)], "compacted")
        await put(table, [{"k": key, "n": 1} for key in range(100)])
        rows = await read(table)
        assert set(tuples(rows)) == {(key, "wide", 1) for key in range(100)}
        assert max(map(len, rows.to_batches())) == 10


async def test_a_paused_scan_leaves_room_for_other_reads(tmp_path):
    async with running(tmp_path, memory_bytes=64 << 20, write_wait_s=1) as engine:
        table = await create(engine, {"k": "BIGINT", "v": "BIGINT"}, ["k"], options={"bucket": "1"})
        await table.write(pa.table({"k": range(200_000), "v": range(200_000)}))
        other = await create(engine, KV, ["k"], name="other")
        await put(other, [{"k": 1, "v": "a"}], "committed")
        async with table.scan() as paused:
            await anext(aiter(paused))
            assert len(await read(other)) == len(await other.lookup(pa.table({"k": [1]}))) == 1


async def test_columns_keep_their_values_through_changes_and_a_crash(tmp_path):
    async with running(tmp_path, stop_timeout_s=0) as engine:
        table = await create(engine, {"k": "INT", "a": "INT", "c": "STRING"}, ["k"])
        await put(table, [{"k": 1, "a": 9, "c": "file"}], "committed")
        await put(table, [{"k": 2, "a": 10, "c": "memory"}])
        await table.alter(
            [{"rename": {"from": "a", "to": "b"}}, {"drop": "c"}, {"add": {"name": "c", "type": "STRING"}}]
        )
        await table.alter([{"retype": {"name": "b", "type": "BIGINT"}}])
        await put(table, [{"k": 3, "b": 2**40, "c": "log"}])
        with pytest.raises(InvalidInputError, match="'a'"):
            await put(table, [{"k": 4, "a": 1}])
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        assert tuples(await read(table, where="b > 9")) == [(2, 10, None), (3, 2**40, "log")]
        assert tuples(await read(table, where="c IS NULL")) == [(1, 9, None), (2, 10, None)]
        await table.commit()
        assert tuples(read_table(table_folder(tmp_path))) == tuples(await read(table))


async def test_writes_flow_while_the_schema_changes(tmp_path):
    async with running(tmp_path) as engine:
        table = await create(engine, KV)

        async def produce(start):
            for key in range(start, 120, 3):
                await put(table, [{"k": key, "v": "a"}])

        async with anyio.create_task_group() as tasks:
            for start in range(3):
                tasks.start_soon(produce, start)
            for name in "xyz":
                await table.alter([{"add": {"name": name, "type": "INT"}}])
        assert sorted((await read(table))["k"].to_pylist()) == list(range(120))


@pytest.mark.parametrize("place", PLACES)
async def test_nan_negative_zero_and_null_filter_alike_everywhere(tmp_path, monkeypatch, place):
    monkeypatch.setattr("rtd.format.data_files.ROW_GROUP_ROWS", 2)
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "INT", "x": "DOUBLE"}, ["k"], options={"bucket": "1"})
        await put(table, [{"k": key, "x": x} for key, x in enumerate([1.0, math.nan, -0.0, -0.0, None, None])], place)
        for where, keys in {
            "x > 5": [1],
            "x = 0": [2, 3],
            "x < 0": [],
            "x <> 1": [1, 2, 3],
            "x IS NULL": [4, 5],
        }.items():
            assert sorted((await read(table, where=where))["k"].to_pylist()) == keys, where
            assert await table.count(where) == len(keys)


async def test_one_key_in_every_arrow_spelling_is_one_row(tmp_path):
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "STRING"}, ["k"])
        for kind in (pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())):
            await table.write(pa.table({"k": pa.array(["a key of some length"], kind)}))
        assert await table.count() == 1


async def test_what_storage_would_refuse_later_is_refused_at_once(tmp_path):
    async with running(tmp_path) as engine:
        table = await create(engine, {"p": "STRING", "k": "STRING"}, ["p", "k"], ["p"])
        for rows, message in (
            ([{"p": "a", "k": "a"}, {"p": "/" * 90, "k": "a"}], "row 2, column 'p'"),
            ([{"p": "a", "k": "k" * 20_000}], "row 1, column 'k'"),
            ([{"p": str(at), "k": "a"} for at in range(10_001)], "10001 partitions"),
        ):
            with pytest.raises(TooLargeError, match=message):
                await put(table, rows)
        assert await table.count() == 0


async def test_files_without_key_columns_are_read(tmp_path):
    """Java's thin mode and paimon-rust leave them out."""
    from pypaimon_rust.datafusion import SQLContext

    context = SQLContext()
    context.register_catalog("lake", {"warehouse": str(tmp_path / "lake")})
    context.sql("CREATE TABLE lake.default.t (k INT NOT NULL, v STRING, PRIMARY KEY (k)) WITH ('bucket' = '2')")
    for values in ("(1, 'a'), (2, 'a')", "(2, 'b')"):
        context.sql(f"INSERT INTO lake.default.t VALUES {values}")
    assert "_KEY_k" not in pq.read_schema(next(table_folder(tmp_path).rglob("*.parquet"))).names
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        await put(table, [{"k": 3, "v": "c"}], "compacted")
        assert tuples(await read(table)) == [(1, "a"), (2, "b"), (3, "c")]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-20],
        lambda data: data[:-8] + bytes(8),
        lambda data: data.replace(b"needle", b"noodle", 1),
        lambda data: data.replace(b"\x18\x01v", b"\x18\x01w"),
    ],
)
async def test_a_damaged_file_is_named_and_other_tables_go_on(tmp_path, damage):
    async with running(tmp_path) as engine:
        for name in ("t", "sound"):
            options = {"file.compression": "none"}
            await put(
                await create(engine, KV, options=options, name=name),
                [{"k": at, "v": v} for at, v in enumerate(["a", "needle", "z"])],
            )
    (file,) = table_folder(tmp_path).rglob("*.parquet")
    file.write_bytes(damage(file.read_bytes()))
    async with running(tmp_path) as engine:
        with pytest.raises(CorruptionError, match=file.name):
            await read(await engine.table("t"))
        assert file.name in (await (await engine.table("t")).check())[0]
        assert len(await read(await engine.table("sound"))) == 3
