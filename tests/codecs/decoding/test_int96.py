"""Parquet's INT96 timestamps, in a request's body and in a file."""

import io
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rtd.cli.loading.inputs import read_parts
from rtd.codecs import media
from rtd.codecs.decoding import Caster, ReadOptions
from rtd.errors import InvalidInputError
from tests.codecs.samples import decoded, schema_of

ENDS = [datetime.min, None, datetime(1969, 12, 31, 23, 59, 59, 999999), datetime.max]


@pytest.fixture(params=["body", "file"])
def load(request):
    def run(rows, schema):
        file = io.BytesIO()
        pq.write_table(rows, file, use_deprecated_int96_timestamps=True, store_schema=False, row_group_size=2)
        if request.param == "body":
            return pa.table(decoded(file.getvalue(), media.PARQUET, schema))
        return pa.Table.from_batches(
            map(Caster(schema, ReadOptions()).cast, read_parts(file, "f", schema, ReadOptions()))
        )

    return run


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("TIMESTAMP(6)", ENDS),
        ("ARRAY<TIMESTAMP(6)>", [ENDS, [], None]),
        ("ROW<s STRING, t TIMESTAMP(6)>", [{"s": "x", "t": end} for end in ENDS]),
        ("MAP<STRING, TIMESTAMP(6)>", [[("x", end)] for end in ENDS]),
        ("MAP<TIMESTAMP(6), STRING>", [[(datetime.max, "x")]]),
    ],
)
def test_the_years_1_and_9999_are_exact(load, kind, values):
    schema = schema_of(v=kind)
    assert load(pa.table([values], schema=schema.arrow), schema)["v"].to_pylist() == values


def test_nanoseconds_are_kept_or_refused_but_never_dropped(load):
    rows = pa.table({"v": pa.array([0, 1000, -1, 1_700_000_000_123_456_789], pa.timestamp("ns"))})
    assert load(rows, schema_of(v="TIMESTAMP(9)"))["v"] == rows["v"]
    with pytest.raises(InvalidInputError, match=r"row 3, column 'v'.*more than the 6 digits"):
        load(rows, schema_of(v="TIMESTAMP(6)"))
    with pytest.raises(InvalidInputError, match="both nanoseconds and years outside"):
        load(rows.append_column("w", pa.array(ENDS)), schema_of(v="TIMESTAMP(9)", w="TIMESTAMP(6)"))


def test_a_year_that_nanoseconds_cannot_hold_does_not_wrap_around(load):
    with pytest.raises(InvalidInputError, match=r"row 1, column 'v'.*out of range"):
        load(pa.table({"v": ENDS}), schema_of(v="TIMESTAMP(9)"))
