import subprocess
import sys
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rtd.codecs.casting import conform
from rtd.codecs.frames import to_arrow
from rtd.errors import InvalidInputError
from tests.codecs.samples import TYPES, rows_of, same, schema_of

ORDERS = schema_of(["id"], id="BIGINT NOT NULL", count="INT", status="STRING", at="TIMESTAMP(6)")
COLUMNS = {"id": [1, 2], "count": [5, None], "status": ["paid", None], "at": [datetime(2024, 1, 2, 3), None]}


def stored(data, schema=ORDERS):
    return conform(to_arrow(data, schema), schema).rows


@pytest.mark.parametrize(
    "data",
    [
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
        [pa.record_batch(COLUMNS)[:1], pa.table(COLUMNS)[1:]],
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS, index=[7, 3]),
        pd.DataFrame(COLUMNS).set_index("id"),
        pd.DataFrame(COLUMNS).astype({"status": "category", "at": "datetime64[ns]", "count": "Int64"}),
        pd.DataFrame(COLUMNS).astype(object),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"status": pl.Categorical, "id": pl.UInt64}),
        pa.table(COLUMNS).to_pylist(),
        [
            {"id": np.int32(1), "count": 5.0, "status": "paid", "at": pd.Timestamp(2024, 1, 2, 3)},
            {"id": 2, "at": pd.NaT},
        ],
    ],
    ids=lambda data: type(data).__module__,
)
def test_every_kind_of_frame_gives_the_same_rows(data):
    assert stored(data).to_pydict() == COLUMNS


@pytest.mark.parametrize("kind", TYPES)
@settings(max_examples=10)
@given(st.data())
def test_python_values_survive_in_small_and_large_lists(kind, data):
    schema = schema_of(v=kind)
    rows = data.draw(rows_of(schema))
    for many in (rows, rows * 33):
        assert same(stored(many, schema), pa.RecordBatch.from_pylist(many, schema.arrow))


def test_zones_and_ids_are_kept():
    schema = schema_of(at="TIMESTAMP_LTZ(6)", id="STRING")
    row = {"at": datetime(2024, 1, 1, 12, tzinfo=timezone(timedelta(hours=2))), "id": UUID(int=1)}
    assert stored([row], schema).to_pylist() == [{"at": datetime(2024, 1, 1, 10, tzinfo=UTC), "id": str(UUID(int=1))}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 2, "count": 1.5}, r"row 2, column 'count': '1.5' is not a whole number"),
        ({"id": True}, r"row 2, column 'id': 'true' is not a number"),
        ({"id": 2**63}, r"row 2, column 'id': '9223372036854775808' is out of range"),
        ({"id": 2, "at": datetime(2024, 1, 1, tzinfo=UTC)}, r"row 2, column 'at': .* has a time zone"),
        ({"id": 2, "status": "\ud800"}, r"row 2, column 'status': .* not valid Unicode"),
        ({"id": 2, "status": {"a"}}, r"row 2, column 'status': .* cannot be stored as STRING"),
        ({"id": 2, "colour": 1}, r"row 2: there is no column 'colour'"),
        ((2, 3), r"row 2: \(2, 3\) is not a dict"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(InvalidInputError, match=message):
        stored([{"id": 1}, row])


@pytest.mark.parametrize("frame", [pd.DataFrame, lambda columns: pl.DataFrame(columns, {"id": int, "odd": pl.Object})])
def test_an_unknown_column_of_a_frame_is_refused_by_name_whatever_it_holds(frame):
    with pytest.raises(InvalidInputError, match=r"there is no column 'odd'.*ignore_unknown=True"):
        stored(frame({"id": [1, 2], "odd": [[1], {"a": date(2024, 1, 1)}]}))


@pytest.mark.parametrize("data", ["a,b", 5, pl.Series([1])], ids=lambda data: type(data).__name__)
def test_other_things_are_refused(data):
    with pytest.raises(InvalidInputError):
        to_arrow(data, ORDERS)


def test_a_dict_is_one_row_and_never_columns():
    assert stored({"id": 42}).to_pylist() == [{"id": 42, "count": None, "status": None, "at": None}]
    assert stored({"v": [1, 2]}, schema_of(v="ARRAY<INT>")).to_pylist() == [{"v": [1, 2]}]
    with pytest.raises(InvalidInputError, match="holds columns"):
        stored(COLUMNS)


@pytest.mark.parametrize(("second", "cause"), [({"id": 2}, "item 2 is a dict"), (pa.table({"n": [2]}), "batch 2 has")])
def test_unlike_batches_are_refused(second, cause):
    with pytest.raises(InvalidInputError, match=cause):
        stored([pa.record_batch({"id": [1]}), second])


ANY_VALUE = st.recursive(
    st.one_of(
        *(st.none(), st.booleans(), st.integers(), st.floats(), st.decimals(), st.complex_numbers(), st.uuids()),
        *(
            st.text(st.characters(), max_size=5),
            st.binary(max_size=5),
            st.sampled_from([pd.NA, np.float32(1), object()]),
        ),
        *(st.dates(), st.times(), st.timedeltas(), st.datetimes(timezones=st.sampled_from([None, UTC]))),
    ),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text("ab") | st.integers(), inner),
    max_leaves=4,
)
EVERY_TYPE = schema_of(**{f"c{number}": kind for number, kind in enumerate(TYPES)})
NAMES = st.sampled_from([*EVERY_TYPE.by_name, "_kind", "C0", "unknown", "\ud800", 0, None])


@settings(max_examples=400)
@example([Decimal("sNaN")], "c0")
@given(st.lists(ANY_VALUE, min_size=1, max_size=3), NAMES)
def test_any_values_in_any_shape_give_sound_rows_or_a_refusal(values, name):
    rows = [{name: value} for value in values]
    frame = pd.Series(values, dtype=object).to_frame().set_axis(pd.Index([name], dtype=object), axis=1)
    for data in (rows, rows[0], frame, values, values[0]):
        with suppress(InvalidInputError):
            stored(data, EVERY_TYPE).validate(full=True)


def test_neither_pandas_nor_polars_is_imported():
    code = "import sys, rtd.codecs.frames; sys.exit(bool({'pandas', 'polars'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
