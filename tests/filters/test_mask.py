import math
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal
from random import Random

import duckdb
import pyarrow as pa
import pytest
from hypothesis import given, settings

from rtd.filters import parse_filter
from tests.support.conditions import SCHEMA, random_condition, random_rows, randoms, schema_of

ROWS = random_rows(Random(1), 300)


@pytest.fixture(scope="module")
def duck():
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("source", pa.table(ROWS))
        connection.execute("CREATE TABLE sample AS FROM source")
        yield connection


@settings(max_examples=600)
@given(random=randoms)
def test_masks_agree_with_duckdb(duck, random):
    text = random_condition(random)
    expected = [value for (value,) in duck.execute(f"SELECT ({text})::boolean FROM sample").fetchall()]
    assert parse_filter(text, SCHEMA).mask(ROWS).to_pylist() == expected, text


@given(randoms)
def test_slices_chunks_and_pickling_change_nothing(random):
    predicate = parse_filter(random_condition(random), SCHEMA)
    expected = predicate.mask(ROWS).to_pylist()
    chunked = pa.Table.from_batches([ROWS[:3], ROWS[3:3], ROWS[3:]]).select(sorted(predicate.columns))
    assert pickle.loads(pickle.dumps(predicate)).mask(chunked).to_pylist() == expected
    assert predicate.mask(ROWS[5:5]).to_pylist() == predicate.mask(chunked[:0]).to_pylist() == []


LEAST, GREATEST, WIDE = -(2**63), 2**63 - 1, Decimal("9" * 38)


@pytest.mark.parametrize(
    ("kind", "values", "text", "expected"),
    [
        ("BIGINT", [1, 2, None], "x > 1.5", [False, True, None]),
        ("BIGINT", [1, 2, None], "x <> 1.5", [True, True, None]),
        ("BIGINT", [GREATEST, None], "x < 1e30", [True, None]),
        ("BIGINT", [2**53, 2**53 + 1], "x = 9007199254740993e0", [False, True]),
        ("BIGINT", [LEAST, GREATEST], "x < 'NaN' AND x > '-inf'", [True, True]),
        ("BIGINT", [GREATEST, LEAST], "x + 1 > x AND x - 1 < x AND x * x > 0", [True, True]),
        ("BIGINT", [LEAST], "abs(x) = 9223372036854775808 AND -x = abs(x) AND x % -1 = 0", [True]),
        ("BIGINT", [LEAST, GREATEST, -5], "x % -9223372036854775808 = x", [False, True, True]),
        ("BIGINT", [LEAST, GREATEST, -5], "-7 % x = -7", [True, True, False]),
        ("TINYINT", [-128], "x * x * x * x * x = -34359738368 AND abs(x) = 128", [True]),
        ("INT", [0, 2], "1 / x = 0.5", [None, True]),
        ("INT", [0, 2], "5 % x = 1 AND 5.5 % x = 1.5", [None, True]),
        ("INT", [2, 3], "x = 2.5::int AND -x = CAST('-2.5' AS INT)", [False, True]),
        ("DOUBLE", [0.0, 2.0], "1 / x > 0 OR 1 % x > 0", [None, True]),
        ("DOUBLE", [math.nan, math.inf, -0.0], "x IN ('NaN', 0, 5)", [True, False, True]),
        ("FLOAT", [0.1], "x = 0.1 AND x > 1e-1 AND x = 0.1::float AND x <> 0.1::double", [True]),
        ("DECIMAL(5, 2)", [Decimal("0.3")], "x = '0.30' AND x * 1e0 = 0.3 AND x < 0.3" + "0" * 60 + "1", [True]),
        ("DECIMAL(38, 0)", [WIDE], "x + x > x AND x % 10 = 9 AND x + 0.5 > x AND -x = -" + "9" * 38, [True]),
        ("DECIMAL(38, 38)", [Decimal("1e-38")], "x > 0 AND x < 1e-37 AND x / 1 = 1e-38", [True]),
        ("TIMESTAMP(3)", [0, 1], "x < '1970-01-01 00:00:00.0000000001'", [True, False]),
        ("TIMESTAMP(9)", [0, 1], "x = TIMESTAMP '1970-01-01 00:00:00.000000001'", [False, True]),
        ("TIMESTAMP(9)", [LEAST, GREATEST], "x BETWEEN '0001-01-01' AND '9999-12-31'", [True, True]),
        (
            "TIMESTAMP WITH LOCAL TIME ZONE",
            [datetime(2024, 1, 1, tzinfo=UTC)],
            "x = '2024-01-01' AND x = '2024-01-01T05:30+05:30' AND x = TIMESTAMP WITH TIME ZONE '2023-12-31 23:00-01'",
            [True],
        ),
        ("DATE", [date(2024, 1, 1)], "x < '2024-01-01 00:00:01' AND x = '2024-01-01 10:00'::date", [True]),
        ("DATE", [None], "coalesce(x, '2024-01-01') = DATE '2024-01-01'", [True]),
        ("BYTES", [b"\xff", b"", b"\xff\0"], "x = x'FF' OR length(x) = length(X'')", [True, True, False]),
        ("STRING", ["a.c", "abc", "a.c\n"], "x LIKE '_.c'", [True, False, False]),
        ("STRING", ["é" * 999, "é" * 998], "x LIKE '" + "_" * 999 + "'", [True, False]),
        ("STRING", ["(((--", "b"], "x = '" + "(" * 3 + "--' /* ( */ -- (", [True, False]),
        ("ARRAY<INT>", [[], None], "x IS NULL", [False, True]),
        ("ROW<a ROW<b INT>>", [{"a": {"b": 1}}, {"a": None}, None], "x.A.b = 1", [True, None, None]),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_edge_values_compare_exactly(kind, values, text, expected):
    schema = schema_of({"x": kind})
    assert parse_filter(text, schema).mask(pa.record_batch({"x": values}, schema.arrow)).to_pylist() == expected


def test_a_far_date_compares_with_a_fine_timestamp():
    schema = schema_of({"day": "DATE", "at": "TIMESTAMP(9)"})
    rows = pa.record_batch({"day": [date(9999, 1, 1), date(1, 1, 1)], "at": [GREATEST, LEAST]}, schema.arrow)
    assert parse_filter("day > at", schema).mask(rows).to_pylist() == [True, False]
