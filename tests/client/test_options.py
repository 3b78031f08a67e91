"""The options for reading values, as arguments of a write."""

from datetime import UTC, date, datetime
from uuid import UUID

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rtd

ROWS = [{"day": "01/02/2024", "n": "1,234", "at": 1_700_000_000_123, "count": "-", "other": "x"}]
OPTIONS = {"date_order": "dmy", "decimal": ",", "time_unit": "ms", "cut_digits": True, "null": "-"}


@pytest.mark.parametrize(
    "form", [list, pa.Table.from_pylist, pa.RecordBatch.from_pylist, pd.DataFrame, pl.DataFrame, iter]
)
async def test_every_form_of_data_takes_the_options(db, form):
    table = await db.create_table("t", {"day": "DATE", "n": "DOUBLE", "at": "TIMESTAMP_LTZ(0)", "count": "INT"})
    with pytest.raises(rtd.InvalidInputError, match=r"no column 'other'.*ignore_unknown=True"):
        await table.write(form(ROWS), **OPTIONS)
    await table.write(form(ROWS), **OPTIONS, ignore_unknown=True)
    at = datetime(2023, 11, 14, 22, 13, 20, tzinfo=UTC)
    assert (await table.read()).to_pylist() == [{"day": date(2024, 2, 1), "n": 1.234, "at": at, "count": None}]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist, pd.DataFrame, pl.DataFrame])
async def test_rows_with_only_unknown_columns_are_not_dropped_in_silence(orders, form):
    with pytest.raises(rtd.InvalidInputError, match=r"none of the table's columns|no columns"):
        await orders.write(form([{"other": 1}]), ignore_unknown=True)


async def test_a_delete_takes_them_too(db):
    table = await db.create_table("t", {"day": "DATE"}, primary_key=["day"])
    await table.write([{"day": "2024-01-02"}, {"day": "2024-02-01"}])
    await table.delete({"day": "01/02/2024"}, date_order="dmy")
    assert (await table.read()).to_pylist() == [{"day": date(2024, 1, 2)}]


async def test_a_wrong_option_is_named(orders):
    with pytest.raises(TypeError, match="'dateorder'; the options are"):
        await orders.write({"id": 1}, dateorder="dmy")
    with pytest.raises(rtd.InvalidInputError, match=r"time_unit=\.\.\. takes s, ms"):
        await orders.write({"id": 1}, time_unit="h")
    assert await orders.count() == 0


async def test_polars_columns_that_arrow_lacks_are_loaded_or_refused_by_name(db):
    table = await db.create_table("t", {"n": "DECIMAL(38, 0)", "ns": "ARRAY<BIGINT>", "id": "STRING", "raw": "BYTES"})
    frame = pl.DataFrame(
        {
            "n": pl.Series([2**100], dtype=pl.Int128),
            "ns": pl.Series([[1]], dtype=pl.List(pl.Int128)),
            "id": pl.Series([UUID(int=1)], dtype=pl.Object),
        }
    )
    await table.write(frame)
    assert (await table.read()).to_pylist() == [{"n": 2**100, "ns": [1], "id": str(UUID(int=1)), "raw": None}]
    with pytest.raises(rtd.InvalidInputError, match=r"row 1, column 'raw': .* cannot be stored as BYTES"):
        await table.write(frame.select(raw="id"))  # Polars would export the object's address as eight bytes.


async def test_a_column_that_another_client_has_just_added_is_not_ignored(server):
    async with rtd.connect(server.url) as db, rtd.connect(server.url) as other:
        table = await db.create_table("t", {"id": "INT"}, primary_key=["id"])
        await table.write({"id": 1})
        await other.table("t").alter([{"add": {"name": "note", "type": "STRING"}}])
        await table.write({"id": 1, "note": "kept", "other": 0}, ignore_unknown=True)
        assert await table.get(id=1) == {"id": 1, "note": "kept"}


async def test_an_option_does_not_let_an_integer_be_rounded(db):
    table = await db.create_table("t", {"n": "FLOAT"})
    with pytest.raises(rtd.InvalidInputError, match="too large for FLOAT"):
        await table.write(pa.table({"n": [2**24 + 1]}), date_order="dmy")


async def test_a_spelling_of_null_is_text_and_leaves_the_numbers_beside_it_alone(db):
    table = await db.create_table("t", {"n": "INT"})
    with pytest.raises(rtd.InvalidInputError, match="takes a text"):
        await table.write({"n": 1}, null=[-999])
    await table.write([{"n": -999}, {"n": "-999"}, {"n": "3"}], null="-999")
    assert (await table.read())["n"].to_pylist() == [-999, None, 3]


@pytest.mark.parametrize(("name", "dtype"), [("Object id", pl.Int64), ("id", pl.Int128)])
async def test_nanoseconds_in_a_polars_struct_are_not_cut(db, name, dtype):
    table = await db.create_table("t", {"s": f"ROW<`{name}` BIGINT, t TIMESTAMP(6)>"})
    frame = pl.DataFrame({name: pl.Series([1], dtype=dtype), "t": pl.Series([1001]).cast(pl.Datetime("ns"))})
    with pytest.raises(rtd.InvalidInputError, match=r"column 's"):
        await table.write(frame.select(s=pl.struct(name, "t")))
