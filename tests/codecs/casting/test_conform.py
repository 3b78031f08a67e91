import math
import re
import weakref
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from rtd.codecs.casting import conform, conform_keys
from rtd.codecs.casting.tables import target_of
from rtd.errors import InvalidInputError
from tests.codecs.samples import schema_of

ORDERS = schema_of(["id"], id="BIGINT NOT NULL", status="STRING NOT NULL", amount="DOUBLE")
PAIRS = pa.map_(pa.string(), pa.int64())


def cast(array, kind):
    schema = schema_of(v=kind)
    rows = conform(pa.table({"v": array}), schema).rows
    rows.validate(full=True)
    assert rows.schema == schema.arrow
    return rows["v"].to_pylist()


@pytest.mark.parametrize(
    ("array", "kind", "values"),
    [
        (pa.array(["a", None], pa.large_string()), "STRING", ["a", None]),
        (pa.array(["a", None], pa.string_view()), "STRING", ["a", None]),
        (pa.chunked_array([pa.array([text]).dictionary_encode() for text in "ab"]), "STRING", ["a", "b"]),
        (pa.DictionaryArray.from_arrays([1], ["unused", "7"]), "INT", [7]),
        (pa.RunEndEncodedArray.from_arrays([2], ["a"]), "CHAR(1)", ["a", "a"]),
        (pa.nulls(1), "ARRAY<INT>", [None]),
        (pa.array([b"ab"], pa.binary(2)), "BYTES", [b"ab"]),
        (pa.array(["é😀"]), "VARCHAR(2)", ["é😀"]),
        (pa.array([2**63 - 1], pa.uint64()), "BIGINT", [2**63 - 1]),
        (pa.array([2**64 - 1], pa.uint64()), "DECIMAL(20, 0)", [2**64 - 1]),
        (pa.array([3.0, None]), "INT", [3, None]),
        (pa.array([0.1]), "DECIMAL(3, 2)", [Decimal("0.10")]),
        (pa.array([0.1, math.inf]), "FLOAT", [float(np.float32(0.1)), math.inf]),
        (pa.array([Decimal("12.00")]), "TINYINT", [12]),
        (pa.array([0, 1]), "BOOLEAN", [False, True]),
        (pa.array([-1000], pa.timestamp("ns")), "TIMESTAMP(6)", [datetime(1969, 12, 31, 23, 59, 59, 999999)]),
        (pa.array([0], pa.timestamp("s", "Asia/Tokyo")), "TIMESTAMP_LTZ(3)", [datetime(1970, 1, 1, tzinfo=UTC)]),
        (pa.array([datetime(1960, 1, 2)]), "DATE", [date(1960, 1, 2)]),
        (pa.array([date(2024, 1, 2)], pa.date64()), "TIMESTAMP(0)", [datetime(2024, 1, 2)]),
        (pa.array([time(1, 2, 3)]), "TIME(0)", [time(1, 2, 3)]),
        (pa.array([time(10), None], pa.time32("s")), "STRING", ["10:00:00", None]),
        (pa.array([time(0), time(0, 0, 0, 1000)], pa.time32("ms")), "STRING", ["00:00:00", "00:00:00.001000"]),
        (pa.array([1000, 1], pa.time64("ns")), "STRING", ["00:00:00.000001", "00:00:00.000000001"]),
        (pa.array([[9], [1], None, []], pa.large_list(pa.int8()))[1:], "ARRAY<BIGINT NOT NULL>", [[1], None, []]),
        (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), "ARRAY<INT NOT NULL>", [[1, 2], None]),
        (
            pa.array([{"B": 1, "a": "2"}, None]),
            "ROW<a INT NOT NULL, b INT, c INT>",
            [{"a": 2, "b": 1, "c": None}, None],
        ),
        (pa.array([[("z", 0)], [("a", 1)], [("a", 2)]], PAIRS)[1:], "MAP<STRING, INT>", [[("a", 1)], [("a", 2)]]),
        (pa.array([[{"value": 1, "key": "a"}]]), "MAP<STRING, INT>", [[("a", 1)]]),
        (pa.array(['{"1": [2]}', "[[3, null]]"]), "MAP<INT, ARRAY<INT>>", [[(1, [2])], [(3, None)]]),
    ],
)
def test_lossless_casts_are_made(array, kind, values):
    assert cast(array, kind) == values


def test_nan_stays_nan():
    assert math.isnan(cast(pa.array([math.nan]), "FLOAT")[0])


@pytest.mark.parametrize(
    ("array", "kind", "message"),
    [
        (pa.array([1, 128]), "TINYINT", "128 is out of range"),
        (pa.array([1, 2**63], pa.uint64()), "BIGINT", "9223372036854775808 is out of range"),
        (pa.array([1, 1.5]), "INT", "1.5 is not a whole number"),
        (pa.array([1, math.nan]), "INT", "nan is not a whole number"),
        (pa.array([1, 2.0**53]), "BIGINT", "too large to be sure of its last digits"),
        (pa.array([1, 2**53 + 1]), "DOUBLE", "9007199254740993 is too large"),
        (pa.array([1, 1e39]), "FLOAT", "1e+39 is out of range"),
        (pa.array([1, 0.125]), "DECIMAL(5, 2)", "'0.125' has more decimal places"),
        (pa.array([1, 1000]), "DECIMAL(5, 2)", "'1000' is out of range"),
        (pa.array([1, 2]), "BOOLEAN", "'2' is neither true nor false"),
        (pa.array([None, 5]), "STRING", "5 is int64, not STRING"),
        (pa.array([None, 5]), "TIMESTAMP(3)", "5 is int64, not TIMESTAMP(3)"),
        (pa.array([None, True]), "INT", "True is bool, not INT"),
        (pa.array(["ab", "abc"]), "CHAR(2)", "'abc' is longer than the 2 characters"),
        (pa.array([b"ab", b"abc"]), "VARBINARY(2)", "b'abc' is longer than the 2 bytes"),
        (pa.array([b"a", b"\xff"]), "STRING", r"b'\xff' is not UTF-8"),
        (pa.array([b"a", b"\xff"]).view(pa.string()), "STRING", r"b'\xff' is not UTF-8"),
        (pa.array([0, 1], pa.timestamp("ns")), "TIMESTAMP(6)", "more than the 6 digits"),
        (pa.array([0, 10], pa.timestamp("us")), "TIMESTAMP(4)", "more than the 4 digits"),
        (pa.array([0, 1] + [0] * 40, pa.time32("ms")), "TIME(0)", "more than the 0 digits"),
        (pa.array([0, 2**62], pa.timestamp("us")), "TIMESTAMP(6)", "outside the years 1 to 9999"),
        (pa.array([0, -719163] + [0] * 40, pa.date32()), "DATE", "outside the years 1 to 9999"),
        (pa.array([0, 1], pa.timestamp("s")), "DATE", "has a time of day"),
        (pa.array([None, 0], pa.timestamp("us")), "TIMESTAMP_LTZ(6)", "has no time zone"),
        (pa.array([None, 0], pa.timestamp("us", "UTC")), "TIMESTAMP(6)", "has a time zone"),
        (pa.array([[1, 2], [None]], pa.list_(pa.int32())), "ARRAY<INT NOT NULL>", "'v[]': null is not allowed"),
        (pa.array([None, {"a": None}]), "ROW<a INT NOT NULL>", "'v.a': null is not allowed"),
        (pa.array([None, {"z": 1}]), "ROW<a INT>", "there is no member 'z'"),
        (pa.array([[], [{"a": [300]}]]), "ARRAY<ROW<a ARRAY<TINYINT>>>", "'v[].a[]': 300 is out of range"),
        (pa.array([[("a", 1)], [("a", 1), ("a", 2)]], PAIRS), "MAP<STRING, BIGINT>", "'a' is a key twice"),
        (pa.array(["{}", '{"1": 1, "01": 2}']), "MAP<INT, INT>", "1 is a key twice"),
        (pa.array(["{}", "[[null, 1]]"]), "MAP<INT, INT>", "null cannot be a map's key"),
        (pa.array(["[]", "[1"]), "ARRAY<INT>", "'[1' is not the JSON of"),
    ],
)
def test_a_lossy_cast_names_row_column_and_value(array, kind, message):
    with pytest.raises(InvalidInputError, match=rf"^row 2, column (?='v).*{re.escape(message)}"):
        cast(array, kind)


def test_what_a_null_hides_is_not_checked():
    hidden = pa.array(np.array([2**62, 0]), pa.timestamp("us"), mask=np.array([True, False]))
    assert cast(hidden, "TIMESTAMP(6)") == [None, datetime(1970, 1, 1)]


def test_the_view_of_a_null_is_not_followed():
    views = pa.py_buffer(np.array([1, ord("a"), 0, 0, 255, 0, 7, 1 << 30], np.int32))
    assert cast(pa.Array.from_buffers(pa.string_view(), 2, [pa.py_buffer(b"\1"), views]), "STRING") == ["a", None]


def test_malformed_buffers_are_refused():
    offsets = pa.py_buffer(np.array([0, 1 << 20, 2], np.int32))
    with pytest.raises(InvalidInputError, match="column 'v': the Arrow data is malformed"):
        cast(pa.Array.from_buffers(pa.string(), 2, [None, offsets, pa.py_buffer(b"ab")]), "STRING")


@pytest.mark.parametrize("declared", [None, ORDERS.arrow, ORDERS.arrow.with_metadata({"by": "pandas"})])
def test_rows_of_the_right_types_are_not_copied(declared):
    data = pa.table({"id": [1], "status": ["a"], "amount": [1.0]}, declared)
    changes = conform(data, ORDERS)
    assert changes.kinds is None
    assert changes.rows.schema.equals(ORDERS.arrow, check_metadata=True)
    for sent, kept in zip(data.columns, changes.rows.columns, strict=True):
        assert sent.chunk(0).buffers()[-1].address == kept.buffers()[-1].address


def test_columns_match_in_any_order_and_case_and_may_be_missing():
    rows = conform(pa.table({"Status ": ["a"], "ID": [1]}), ORDERS).rows
    assert rows.to_pylist() == [{"id": 1, "status": "a", "amount": None}]


def test_case_matters_where_the_table_has_both():
    schema = schema_of(ab="INT", AB="INT")
    assert conform(pa.table({"AB": [1]}), schema).rows.to_pylist() == [{"ab": None, "AB": 1}]
    with pytest.raises(InvalidInputError, match="no column 'Ab'"):
        conform(pa.table({"Ab": [1]}), schema)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pa.table({"id": [1], "status": ["a"], "x": [1]}), "no column 'x'; the columns are id, status, amount"),
        (pa.table([[1], [1]], ["id", "ID"]), "column 'id' is given twice"),
        (pa.table({"status": ["a"]}), "row 1, column 'id': missing, but it is part of the primary key"),
        (pa.table({"id": [1]}), "row 1, column 'status': missing, but it is NOT NULL"),
        (pa.table({"id": [1, None], "status": ["a", "b"], "amount": [1, 2]}, ORDERS.arrow), "row 2, column 'id': null"),
        (pa.table({"id": [1, None], "_kind": ["-D", "-D"]}), "row 2, column 'id': null"),
        (pa.table({"id": [1, 2], "_kind": ["-D", "+U"]}), "row 2, column 'status'"),
        (pa.table({"id": [1, 2], "_kind": ["-D", "D"]}), "row 2, column '_kind': 'D' is none of"),
    ],
)
def test_wrong_columns_and_nulls_are_refused(data, message):
    with pytest.raises(InvalidInputError, match=message):
        conform(data, ORDERS)


def test_kinds_are_read_and_retractions_need_only_a_key():
    data = pa.table({"id": range(5), "status": ["a", None, "b", None, "c"], "_kind": ["+I", "-U", "+U", "-D", None]})
    changes = conform(data, ORDERS)
    assert changes.kinds.tolist() == [0, 1, 2, 3, 0]
    assert changes.rows["status"].to_pylist() == ["a", "", "b", "", "c"]


def test_a_delete_fills_required_columns_with_zeros():
    required = {"r": "ROW<d DECIMAL(3, 1) NOT NULL, b BOOLEAN, t DATE> NOT NULL", "m": "MAP<INT, INT> NOT NULL"}
    changes = conform(pa.table({"id": [7]}), schema_of(["id"], id="INT NOT NULL", **required), delete=True)
    assert changes.kinds.tolist() == [3]
    assert changes.rows.to_pylist() == [{"id": 7, "r": {"d": 0, "b": False, "t": date(1970, 1, 1)}, "m": []}]


def test_a_target_is_made_once_and_goes_with_its_schema():
    schema = schema_of(a="INT")
    target = weakref.ref(target_of(schema))
    assert target_of(schema) is target()
    assert schema == schema_of(a="INT")
    del schema
    assert target() is None


def test_keys_come_in_the_order_of_the_key():
    schema = schema_of(["b", "a"], a="INT NOT NULL", v="INT", b="DATE NOT NULL")
    keys = conform_keys(pa.table({"a": ["1"], "v": [5], "b": ["2024-01-02"]}), schema)
    assert list(keys.to_pydict().items()) == [("b", [date(2024, 1, 2)]), ("a", [1])]
    with pytest.raises(InvalidInputError, match="column 'b': missing"):
        conform_keys(pa.table({"a": [1]}), schema)
