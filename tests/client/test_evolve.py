import asyncio
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from rtd.errors import ConflictError, InvalidInputError

COLUMNS = {
    "id": "INT",
    "n": "SMALLINT",
    "price": "DECIMAL(4, 2)",
    "code": "VARCHAR(2)",
    "at": "TIMESTAMP(0)",
    "f": "FLOAT",
}


@pytest.fixture
def server(reused_server):
    return reused_server


@pytest.fixture
async def table(db):
    return await db.create_table("t", COLUMNS, primary_key=["id"])


async def changed(table):
    """The columns that are not as the table was created."""
    types = {column["name"]: column["type"] for column in (await table.describe())["columns"][1:]}
    return {name: kind for name, kind in types.items() if COLUMNS.get(name) != kind}


async def test_new_columns_take_the_types_of_their_values(table):
    await table.write({"id": 1})
    row = {"b": True, "i": 1, "x": 1.0, "d": Decimal("1.50"), "day": date(2024, 1, 2), "raw": b"\xff", "blank": ""}
    row |= {"t": datetime(2024, 1, 2, tzinfo=UTC), "tags": ["a"]}
    await table.write({"id": 2, "nothing": None, "doc": {"a": [1]}, **row}, evolve=True)
    assert await changed(table) == {
        "doc": "STRING",
        "b": "BOOLEAN",
        "i": "BIGINT",
        "x": "DOUBLE",
        "d": "DECIMAL(21, 2)",
        "day": "DATE",
        "raw": "BYTES",
        "blank": "STRING",
        "t": "TIMESTAMP(6) WITH LOCAL TIME ZONE",
        "tags": {"type": "ARRAY", "element": "STRING"},
    }
    assert (await table.get(id=2)).items() >= (row | {"doc": '{"a":[1]}'}).items()
    assert (await table.get(id=1))["i"] is None


async def test_a_type_widens_only_for_a_value_that_needs_it(table):
    await table.write(pa.table({"id": [1], "n": [7], "price": [1.25], "f": [0.1]}), evolve=True)
    assert await changed(table) == {}
    row = {"n": 70_000, "price": Decimal("123.456"), "code": "abc", "at": datetime(2024, 1, 2, 0, 0, 0, 5000)}
    await table.write({"id": 2, "f": 0.123456789, **row}, evolve=True)
    wider = {"n": "INT", "price": "DECIMAL(6, 3)", "code": "STRING", "at": "TIMESTAMP(3)", "f": "DOUBLE"}
    assert await changed(table) == wider
    assert await table.get(id=2) == {"id": 2, "f": 0.123456789, **row}
    await table.write([{"id": 3, "n": 2**40}, {"id": 4, "n": 0.5}], evolve=True)
    assert sorted((await table.read())["n"].to_pylist()) == [0.5, 7, 70_000, 2**40]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"id": 1, "new": 1}, {"id": None}], "primary key"),
        ([{"id": 1, "new": 1, "n": 2**20}, {"id": 2, "n": "many"}], "many"),
        ([{"id": 2**40, "new": 1}], "part of a key"),
        ([{"id": 1, "new": 1, "NEW": 2}], "given twice"),
        ([{"id": 1, "_offset": 1}], "reserved"),
        ([{"id": 1} | {f"c{number}": 1 for number in range(101)}], "at most 100"),
        ([{"id": 1, "doc": {"a": float("nan")}}], "nan"),
    ],
)
async def test_refused_rows_change_no_column(table, rows, cause):
    with pytest.raises(InvalidInputError, match=cause):
        await table.write(rows, evolve=True)
    assert (await table.describe())["schema_id"] == 0


async def test_evolve_does_not_go_with_ignore_unknown(table):
    with pytest.raises(InvalidInputError, match="only one of the two"):
        await table.write({"id": 1}, evolve=True, ignore_unknown=True)


async def test_a_duplicate_changes_no_column(table):
    await table.write({"id": 1, "a": 1}, evolve=True, producer="p", sequence=1)
    result = await table.write({"id": 1, "b": 1}, evolve=True, producer="p", sequence=1)
    assert (result.rows, result.offset, result.duplicate) == (1, 1, True)
    assert await changed(table) == {"a": "BIGINT"}


async def test_writers_may_bring_the_same_column_at_once(db, table):
    rows = [{"id": n, "Same" if n % 2 else "same": n if n % 3 else str(n), f"own{n}": n} for n in range(8)]
    await asyncio.gather(*(db.table("t").write(row, evolve=True) for row in rows))
    [name] = [name for name in await changed(table) if not name.startswith("own")]
    found = (await table.read()).sort_by("id").to_pylist()
    assert [(int(row[name]), row[f"own{row['id']}"]) for row in found] == [(n, n) for n in range(8)]


async def test_frames_streams_and_the_writer_evolve(table):
    await table.write(pd.DataFrame({"id": [1], "a": [1.5], "b": [{"k": 1}], "gaps": [float("nan")]}), evolve=True)
    await table.write(pl.DataFrame({"id": [2], "c": ["x"]}), evolve=True)
    await table.write(pa.table({"id": [3], "d": pa.nulls(1, pa.int8())}).to_reader(), evolve=True)
    await table.write(({"id": n, "e": n} for n in (4, 5)), evolve=True)
    async with table.writer(evolve=True) as writer:
        await writer.write({"id": 6, "g": True})
        await writer.delete({"id": 5})
    assert await changed(table) == {
        "a": "DOUBLE",
        "b": "STRING",
        "c": "STRING",
        "d": "TINYINT",
        "e": "BIGINT",
        "g": "BOOLEAN",
    }
    assert await table.count() == 5


async def test_data_that_takes_several_requests_evolves(table):
    count = (await table.describe())["request_bytes_max"] // 1000 + 100
    await table.write(
        pa.table({"id": range(count), "text": ["x" * 1000] * count, "n": [0] * (count - 1) + [2**40]}), evolve=True
    )
    assert await changed(table) == {"n": "BIGINT", "text": "STRING"}
    assert await table.count() == count


async def test_the_original_create_stays_harmless(db, table):
    await table.write({"id": 1, "n": 2**20, "new": "x"}, evolve=True)
    await db.create_table("t", COLUMNS, primary_key=["id"])
    await db.create_table("t", COLUMNS | {"n": "INT", "new": "STRING"}, primary_key=["id"])
    with pytest.raises(ConflictError, match="columns"):
        await db.create_table("t", COLUMNS | {"other": "INT"}, primary_key=["id"])


async def test_sql_looks_into_json_of_any_shape(db):
    table = await db.create_table("docs", {"id": "INT", "doc": "JSONB"})
    first = {"user": {"name": 'é"'}, "n": Decimal("0.10"), "on": date(2024, 1, 2), "l": (True, None, 2**70)}
    await table.write([{"id": 1, "doc": first}, {"id": 2, "doc": [1, {"a": 2}]}])
    text = '{"user":{"name":"é\\""},"n":0.10,"on":"2024-01-02","l":[true,null,1180591620717411303424]}'
    assert (await table.read("id = 1"))["doc"].to_pylist() == [text]
    query = (
        "select doc ->> '$.user.name' as name, json_extract(doc, '$.l[0]') as flag from docs where (doc ->> 'on') > '2'"
    )
    assert (await db.sql(query).to_arrow()).to_pylist() == [{"name": 'é"', "flag": "true"}]
    await table.write({"id": 3, "doc": "plain"})
    query = "select try(doc ->> '$[1].a') as a from docs order by id"
    assert (await db.sql(query).to_arrow())["a"].to_pylist() == [None, "2", None]


@pytest.mark.parametrize(
    ("first", "text"), [([], "[]"), ([[]], "[[]]"), ([{"a": 1}, None], '[{"a":1},null]'), ([1, [2]], "[1,[2]]")]
)
async def test_an_array_without_one_plain_type_becomes_json_whole(table, first, text):
    await table.write({"id": 1, "doc": first}, evolve=True)
    await table.write({"id": 2, "doc": [1, "1"]}, evolve=True)
    assert (await table.read()).sort_by("id")["doc"].to_pylist() == [text, '[1,"1"]']


async def test_a_text_key_takes_no_json(db):
    table = await db.create_table("names", {"name": "STRING", "n": "INT"}, primary_key=["name"])
    with pytest.raises(InvalidInputError, match="not a single value"):
        await table.write({"name": {"a": 1}, "n": 1})
    with pytest.raises(InvalidInputError, match="not a single value"):
        await table.delete([{"name": ["a", "b"]}])
