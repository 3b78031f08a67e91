"""The API, which must be the same against a daemon and in process."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rtd

ROWS = [{"id": n, "status": "paid" if n % 2 else "new", "amount": n * 1.5} for n in range(6)]


def by_id(table):
    return table.sort_by("id").to_pylist()


@pytest.mark.parametrize(
    "schema",
    [
        pa.schema([("id", pa.int64()), pa.field("tags", pa.list_(pa.string()), nullable=False)]),
        {"id": pa.int64(), "tags": "ARRAY<STRING> NOT NULL"},
        [{"name": "id", "type": "BIGINT"}, {"name": "tags", "type": "ARRAY<STRING> NOT NULL"}],
    ],
)
async def test_every_spelling_of_a_schema_makes_the_same_table(db, schema):
    table = await db.create_table("shop.t", schema, primary_key="id", options={"bucket": 2})
    description = await table.describe()
    assert description["columns"] == [
        {"name": "id", "type": "BIGINT NOT NULL"},
        {"name": "tags", "type": {"type": "ARRAY NOT NULL", "element": "STRING"}},
    ]
    assert (description["primary_key"], description["options"]["bucket"]) == (["id"], "2")
    assert await db.tables() == ["shop.t"]


async def test_rows_come_in_every_shape(orders):
    await orders.write(ROWS[:1])
    await orders.write(pa.Table.from_pylist(ROWS[1:2]))
    await orders.write(pa.RecordBatch.from_pylist(ROWS[2:3]))
    await orders.write(pd.DataFrame(ROWS[3:4]))
    await orders.write(pl.DataFrame(ROWS[4:5]))
    assert await orders.write(row for row in ROWS[5:]) == rtd.WriteResult(rows=1, offset=6, duplicate=False)
    assert by_id(await orders.read()) == ROWS


async def test_upserts_and_deletes_show_at_once(db, orders):
    await orders.write(ROWS)
    await orders.write([{"id": 1, "status": "sent"}])
    await orders.delete([{"id": 2}])
    assert await orders.get(id=1) == {"id": 1, "status": "sent", "amount": None}
    assert await orders.get(id=2) is None
    assert by_id(await orders.lookup([{"id": 0}, {"id": 2}, {"id": 3}])) == [ROWS[0], ROWS[3]]
    assert by_id(await orders.read("status = 'paid'", ["id"])) == [{"id": 3}, {"id": 5}]
    assert (await orders.read(limit=2)).num_rows == 2
    assert [await orders.count(), await orders.count("id > 3"), await orders.count(committed=True)] == [5, 2, 0]
    assert await (await db.table("orders")).count() == 5


async def test_commits_and_time_travel(orders):
    await orders.write(ROWS[:2], ack="committed")
    first = (await orders.describe())["snapshot_id"]
    await orders.write(ROWS[2:])
    assert await orders.count(committed=True) == 2
    assert first < await orders.commit() <= await orders.compact()
    assert by_id(await orders.read(snapshot=first, committed=True)) == ROWS[:2]
    assert first in [snapshot["id"] for snapshot in await orders.snapshots()]
    assert await orders.check() == []
    async with orders.scan() as batches:
        assert (batches.offset, batches.schema.names) == (6, ["id", "status", "amount"])
        assert batches.snapshot_id > first


async def test_python_values_survive_exactly(db):
    row = {
        "self": 2**63 - 1,
        "price": Decimal("12345678901234567890.12"),
        "at": datetime(1969, 12, 31, 23, 59, 59, 999999, UTC),
        "day": date(2024, 2, 29),
        "zip": "00123",
        "blob": b"\x00\xff",
        "place": {"x": 1, "tags": ["a", None]},
    }
    types = [
        "BIGINT",
        "DECIMAL(22, 2)",
        "TIMESTAMP_LTZ(6)",
        "DATE",
        "STRING",
        "BYTES",
        "ROW<x INT, tags ARRAY<STRING>>",
    ]
    table = await db.create_table("t", dict(zip(row, types, strict=True)), primary_key=["self"])
    await table.write([row])
    assert await table.get(self=2**63 - 1) == row
    with pytest.raises(rtd.InvalidInputError, match="self"):
        await table.write([{"self": 1.5}])


async def test_a_named_producer_is_skipped_when_it_repeats(db):
    events = await db.create_table("events", {"n": "INT"})
    producer = "loader/1 é&?"
    assert await events.progress(producer) is None
    assert not (await events.write([{"n": 1}], producer=producer, sequence=7)).duplicate
    assert (await events.write([{"n": 1}], producer=producer, sequence=7)).duplicate
    assert (await events.progress(producer), await events.count()) == (7, 1)


async def test_concurrent_writers_lose_nothing(db):
    events = await db.create_table("events", {"n": "INT"})
    await asyncio.gather(*(events.write([{"n": n}]) for n in range(300)))
    assert sorted((await events.read())["n"].to_pylist()) == list(range(300))


async def test_errors_have_types_and_name_the_cause(db, orders):
    for call, kind, cause in [
        (db.table("nowhere").read(), rtd.NotFoundError, "nowhere"),
        (db.table("orders/rows").describe(), rtd.InvalidInputError, "orders/rows"),
        (db.table("..").describe(), rtd.InvalidInputError, r"\.\."),
        (db.create_table("orders", {"id": "INT"}), rtd.ConflictError, "orders"),
        (db.create_table("t", {"id": "MONEY"}), rtd.UnsupportedError, "MONEY"),
        (db.create_table("t", {"id": int}), rtd.InvalidInputError, "column 'id'"),
        (orders.write([{"id": 1}, {"id": None}]), rtd.InvalidInputError, "id"),
        (orders.write([{"id": 1, "colour": "red"}]), rtd.InvalidInputError, "colour"),
        (orders.write("id,1"), rtd.InvalidInputError, "list of dicts"),
        (orders.write(ROWS, producer="p"), rtd.InvalidInputError, "sequence"),
        (orders.write(ROWS, ack="soon"), rtd.InvalidInputError, "soon"),
        (orders.read("colour = 1"), rtd.InvalidInputError, "colour"),
        (orders.read(limit=-1), rtd.InvalidInputError, "limit"),
        (orders.get(status="new"), rtd.InvalidInputError, "id|status"),
    ]:
        with pytest.raises(kind, match=cause):
            await call
    assert await orders.count() == 0


async def test_a_handle_follows_changes_made_through_another(db, orders):
    await orders.write(ROWS[:1])
    await db.table("default.orders").alter([{"add": {"name": "note", "type": "STRING"}}])
    await orders.write([{"id": 1, "note": "new column"}])
    assert (await orders.get(id=1))["note"] == "new column"
    await db.drop_table("default.orders")
    await db.create_table("default.orders", {"id": "STRING"}, primary_key=["id"])
    await orders.write([{"id": "007"}])
    assert (await orders.read()).to_pylist() == [{"id": "007"}]


async def test_a_column_widened_through_another_handle_gets_every_digit(db):
    table = await db.create_table("t", {"id": "INT", "x": "FLOAT"}, primary_key=["id"])
    await table.write([{"id": 0, "x": 0.5}])
    await db.table("default.t").alter([{"retype": {"name": "x", "type": "DOUBLE"}}])
    await table.write([{"id": 1, "x": 0.1}])
    assert await table.get(id=1) == {"id": 1, "x": 0.1}


def large(count=400_000):
    """About twice the 4 MiB that one request may have."""
    return pa.table(
        {"id": np.arange(count), "status": pa.array(["paid"] * count).dictionary_encode(), "amount": np.ones(count)}
    )


async def test_data_above_the_request_limit_goes_in_parts(orders):
    assert await orders.write(large()) == rtd.WriteResult(400_000, 400_000, False)
    assert await orders.count("status = 'paid'") == 400_000
    await orders.delete(pa.table({"id": np.arange(1, 600_000)}))
    assert (await orders.read(columns=["id"])).to_pylist() == [{"id": 0}]


async def test_data_that_passes_the_limit_only_once_it_is_cast_goes_in_parts_too(orders):
    status = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int8), ["x" * 500])
    assert (await orders.write(pa.table({"id": np.arange(10_000), "status": status}))).rows == 10_000
    assert await orders.count("length(status) = 500") == 10_000


async def test_a_bad_row_in_the_last_part_keeps_out_the_first(orders):
    data = large().set_column(0, "id", pa.array([*range(399_999), None]))
    with pytest.raises(rtd.InvalidInputError, match="id"):
        await orders.write(data)
    with pytest.raises(rtd.TooLargeError, match="one request"):
        await orders.write(large(), producer="p", sequence=1)
    assert await orders.count() == 0


async def test_results_convert_without_losing_digits(db):
    table = await db.create_table("t", {"n": "BIGINT"})
    await table.write([{"n": 2**53 + 1}, {"n": None}])
    assert (await table.scan().to_pandas())["n"].dropna().tolist() == [2**53 + 1]
    assert (await table.scan().to_polars())["n"].drop_nulls().to_list() == [2**53 + 1]
    assert (await db.sql("select max(n) as n from t")).to_pylist() == [{"n": 2**53 + 1}]
    assert sum([batch.num_rows async for batch in table.scan()]) == 2


async def test_an_async_scan_exports_a_stream_to_other_threads(orders):
    await orders.write(ROWS)
    scan = orders.scan("id < 4")
    assert (await asyncio.to_thread(pl.DataFrame, scan)).sort("id").to_dicts() == ROWS[:4]
    assert await asyncio.to_thread(lambda: duckdb.from_arrow(scan).sum("id").fetchall()) == [(6,)]
    with pytest.raises(RuntimeError, match="would stop the event loop"):
        pa.table(scan)


async def test_closing_the_database_fails_the_streams_that_are_still_open(database):
    async with AsyncExitStack() as streams:
        async with database as db:
            table = await db.create_table("t", {"n": "INT"})
            await table.write([{"n": 1}])
            opened = [await streams.enter_async_context(rows) for rows in (table.scan(), db.sql("from t"))]
            following = asyncio.ensure_future(anext(aiter(await streams.enter_async_context(table.changes()))))
            await asyncio.sleep(0)
        for batches in opened:
            with pytest.raises(rtd.UnavailableError, match="before its last row"):
                await anext(aiter(batches))
        with pytest.raises(RuntimeError, match="not open"):
            await following


async def test_an_error_of_the_callers_comes_out_as_it_is(database):
    async def use():
        async with database as db:
            table = await db.create_table("t", {"n": "INT"})
            async with table.writer() as writer, table.scan(), table.changes(), db.sql("from t"):
                await writer.write({"n": 1})
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await use()
    with pytest.raises(RuntimeError, match="not open"):
        await database.tables()
    async with database as db:
        assert await db.table("t").count() == 1


async def test_a_polars_schema_one_dict_and_a_list_of_batches_are_taken(db):
    frame = pl.DataFrame({"id": [1], "tags": [["a"]], "at": [datetime(2024, 1, 2, tzinfo=UTC)]})
    table = await db.create_table("t", frame.schema, primary_key="id")
    await db.create_table("t", {"id": pl.Int64, "tags": "ARRAY<STRING>", "at": "TIMESTAMP_LTZ(6)"}, primary_key="id")
    await table.write(frame.to_arrow().to_batches() * 2)
    await table.write({"id": 42})
    assert by_id(await table.read()) == [*frame.to_dicts(), {"id": 42, "tags": None, "at": None}]
    for kind in (pl.Object, pl.Duration("us")):
        with pytest.raises(rtd.RtdError, match="column 'v'"):
            await db.create_table("u", {"v": kind})


async def test_a_repair_returns_the_files_that_it_discarded(orders, tmp_path):
    await orders.write([{"id": 1}])
    await orders.commit()
    (file,) = tmp_path.rglob("data-*.parquet")
    file.unlink()
    assert await orders.repair() == [file.name]
    assert await orders.count() == 0


@pytest.mark.parametrize("text", ["a+b c", "%41&x=1;y", "{producer}/?#é"])
async def test_text_in_a_path_or_a_query_arrives_as_it_is(orders, text):
    await orders.write([{"id": 1, "status": text}], producer=text, sequence=7, ack="committed")
    assert (await orders.count(f"status = '{text}'"), await orders.progress(text)) == (1, 7)


async def test_half_of_a_surrogate_pair_is_not_dropped_from_a_query(events):
    with pytest.raises(rtd.InvalidInputError, match="where is not valid Unicode"):
        await events.count("n = 1\ud800")
