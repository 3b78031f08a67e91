import csv
import io
import json
import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtd.codecs import media
from rtd.codecs.encoding import open_encoder
from rtd.errors import InvalidInputError
from tests.codecs.samples import MEDIA_TYPES, TYPES, decoded, encoded, rows_of, same, schema_of


@pytest.mark.parametrize("kind", TYPES)
@settings(max_examples=15)
@given(st.data())
def test_every_type_reads_back_from_every_format(kind, data):
    schema = schema_of(**data.draw(st.sampled_from([{"v": kind}, {"v": kind, "w": "STRING"}])))
    rows = pa.RecordBatch.from_pylist(data.draw(rows_of(schema)), schema.arrow)
    cut = data.draw(st.integers(0, rows.num_rows))
    for media_type in MEDIA_TYPES:
        body = encoded(pa.Table.from_batches([rows[:cut], rows[cut:]]), media_type)
        assert same(decoded(body, media_type, schema), rows), body


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
def test_output_without_a_batch_is_whole(media_type):
    schema = schema_of(a="INT", b="STRING")
    body = open_encoder(media_type, schema.arrow, escape_formulas=True).finish()
    assert decoded(body, media_type, schema).num_rows == 0


def test_parquet_is_handed_over_a_row_group_at_a_time():
    batch = pa.record_batch({"v": pa.repeat("x" * 2**10, 2**14)})
    encoder = open_encoder(media.PARQUET, batch.schema, escape_formulas=False)
    pieces = [encoder.encode(batch), encoder.encode(batch), encoder.finish()]
    assert all(pieces)
    assert pq.read_table(pa.BufferReader(b"".join(pieces))) == pa.Table.from_batches([batch, batch])


def test_json_is_strict_and_exact():
    rows = pa.table(
        {
            "n": [2**63 - 1],
            "d": [Decimal("12345678901234567890.10")],
            "f": [[1.0, math.nan, -math.inf]],
            "t": [datetime(2024, 1, 2, 3, 4, 0, 500000, UTC)],
            'q"': ['\\"\n\x01é'],
            "b": [b"\xff"],
        }
    )
    assert json.loads(encoded(rows, media.JSON), parse_float=str, parse_constant=pytest.fail) == [
        {
            "n": 2**63 - 1,
            "d": "12345678901234567890.10",
            "f": ["1.0", "NaN", "-Infinity"],
            "t": "2024-01-02T03:04:00.5Z",
            'q"': '\\"\n\x01é',
            "b": "/w==",
        }
    ]


def test_csv_tells_null_from_text_that_looks_like_it():
    rows = pa.table({"a": [None, "", "NA", "x", None], "b": [1, 2, 3, None, None]})
    assert encoded(rows, media.CSV) == b'a,b\n,1\n"",2\n"NA",3\nx,\nNULL,\n'


def test_formulas_are_escaped_on_request_and_numbers_never():
    texts = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "-5.5", "a=b"]
    rows = pa.table({"=name": texts, "n": [-1] * 8, "f": [-math.inf] * 8, "_kind": ["-D"] * 8})

    def cells(escape):
        return list(csv.reader(io.StringIO(encoded(rows, media.CSV, escape_formulas=escape).decode())))

    assert [row[0] for row in cells(False)] == ["=name", *texts]
    assert [row[0] for row in cells(True)] == ["'=name", *("'" + text for text in texts[:6]), "-5.5", "a=b"]
    assert cells(True)[1][1:] == ["-1", "-Infinity", "-D"]


def test_types_that_only_sql_returns_are_written():
    rows = pa.table(
        {
            "enum": pa.array(["a"]).dictionary_encode(),
            "wait": [timedelta(days=1, seconds=2)],
            "none": pa.nulls(1),
            "pair": pa.array([[1, 2]], pa.list_(pa.uint8(), 2)),
            "view": pa.array(["x"], pa.string_view()),
        }
    )
    assert encoded(rows, media.CSV) == b'enum,wait,none,pair,view\na,"1 day, 0:00:02",,"[1,2]",x\n'
    assert json.loads(encoded(rows, media.NDJSON))["pair"] == [1, 2]


def test_an_unknown_media_type_is_refused():
    with pytest.raises(InvalidInputError, match="text/html"):
        open_encoder("text/html", pa.schema([]), escape_formulas=False)
