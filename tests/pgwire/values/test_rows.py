"""Results and COPY TO, against PostgreSQL's own bytes."""

import json
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from rtd.pgwire import types
from rtd.pgwire.types import Column
from rtd.pgwire.values import CopyEncoder, CopyOptions
from rtd.sql.statement import StatementError
from tests.pgwire.values.oracle import assert_same, columns_of, copied, outcome, sent
from tests.pgwire.values.samples import sample_rows

BINARY = {"format": "binary"}


@pytest.fixture(scope="module")
def rows():
    return sample_rows(1, 600)


def fill(oracle, rows, columns=None):
    """PostgreSQL gets the binary form, so its text shows whether that meant the same as rtd's text."""
    oracle.create(columns or columns_of(rows))
    oracle.load(b"".join(copied(rows, BINARY, columns=columns)), BINARY)


@pytest.mark.parametrize("zone", ["UTC", "europe/paris", "America/St_Johns", "Australia/Lord_Howe", "GMT-05:30"])
@pytest.mark.parametrize("binary", [False, True])
def test_results_are_postgresqls_bytes(oracle, rows, binary, zone):
    fill(oracle, rows)
    oracle.set_zone(zone)
    expected = oracle.rows(binary)
    assert_same(sent(rows, binary, zone), expected)
    for start, stop in ((0, 0), (0, 1), (5, 6), (7, 30)):
        assert_same(sent(rows[start:stop], binary, zone), expected[start:stop])


@pytest.mark.parametrize(
    "options",
    [
        {},
        BINARY,
        {"delimiter": "|", "null": "", "header": "on"},
        {"format": "csv", "header": "true"},
        {"format": "csv", "delimiter": ";", "null": "NULL", "quote": "'", "escape": "\\", "force_quote": ["date"]},
        {"format": "csv", "delimiter": ".", "force_quote": "*"},
    ],
    ids=str,
)
def test_copy_sends_postgresqls_messages(oracle, rows, options):
    for part in (rows[:100], rows.select(["date", "text"]), rows[:0]):
        fill(oracle, part)
        assert_same([copied(part, options)], [oracle.dump(options)])


def test_a_lone_csv_value_is_not_taken_for_the_end_of_the_data(oracle, rows):
    fill(oracle, rows.select(["text"]))
    assert copied(rows.select(["text"]), {"format": "csv"}) == oracle.dump({"format": "csv"})


@pytest.mark.sql
def test_many_floats_are_postgresqls_bytes(oracle):
    rows = sample_rows(2, 20_000).select(["float32", "float64"])
    fill(oracle, rows)
    assert_same(sent(rows, False), oracle.rows(False))


@pytest.mark.parametrize(
    ("array", "kind", "expected"),
    [
        (pa.array([1, None, -(2**31)]), types.INT4, "1 - -2147483648"),
        (pa.array([2**63 - 1], pa.decimal128(38, 0)), types.INT8, "9223372036854775807"),
        (pa.array([2.0]), types.INT2, "2"),
        (pa.array([Decimal("0.1")]), types.FLOAT8, "0.1"),
        (pa.array([0.1, 1e20, -1.5e-7, None]), types.NUMERIC, "0.1 100000000000000000000 -0.00000015 -"),
        (pa.array([float("nan"), float("inf"), -float("inf"), 2.5]), types.NUMERIC, "NaN Infinity -Infinity 2.5"),
        (pa.array([1e-60, float("nan"), 0.5, None] * 8), types.NUMERIC, " ".join([f"0.{1:060} NaN 0.5 -"] * 8)),
        (pa.array([-7, 0]), types.NUMERIC, "-7 0"),
        (pa.array(["1e3", "1.50"]), types.NUMERIC, "1000 1.50"),
        (pa.array(["12"]), types.INT8, "12"),
        (pa.array([1, 2**31 - 1], pa.date32()), types.TIMESTAMPTZ, "1970-01-02_00:00:00+00 infinity"),
        (pa.array([86_400], pa.timestamp("s")), types.DATE, "1970-01-02"),
        (pa.array(["12:00:00+05:30"]), types.TIMETZ, "12:00:00+05:30"),
        (pa.array([1.5, None]), types.TEXT, "1.5 -"),
        (pa.array(["r", ""]), types.CHAR, "r "),
        (pa.array(["[1]"]), types.JSONB, "[1]"),
        (pa.array([[1, 2], None]), types.INT2VECTOR, "1_2 -"),
        (pa.array([[[1, 2], [3, None]], [], None, [[5]]]), types.INT4.array, "{{1,2},{3,NULL}} {} - {{5}}"),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), types.INT8.array, "{1,2}"),
        (pa.nulls(1), types.INTERVAL.array, "-"),
    ],
)
def test_an_array_is_cast_to_its_column(oracle, array, kind, expected):
    rows = pa.record_batch({"a": array})
    columns = [Column("a", kind)]
    texts = sent(rows, False, columns=columns)
    assert " ".join("-" if text is None else text.decode().replace(" ", "_") for [text] in texts) == expected
    binaries = [[text if text is None else oracle.echo(text, kind, False)] for [text] in texts]
    assert sent(rows, True, columns=columns) == binaries


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    ("array", "kind", "sqlstate"),
    [
        (pa.array([2**31]), types.INT4, "22003"),
        (pa.array([2**63], pa.decimal128(38, 0)), types.INT8, "22003"),
        (pa.array([Decimal("1.5")]), types.INT8, "22003"),
        (pa.array([1.5]), types.INT8, "22003"),
        (pa.array([1e300]), types.FLOAT4, "22003"),
        (pa.array([1], pa.timestamp("ns")), types.TIMESTAMP, "22008"),
        (pa.array([2**62], pa.timestamp("s")), types.TIMESTAMP, "22008"),
        (pa.array([[[1], [2, 3]]]), types.INT8.array, "2202E"),
        (pa.array([True]), types.DATE, "42804"),
    ],
)
def test_a_cast_that_would_lose_something_is_refused(array, kind, sqlstate, binary):
    with pytest.raises(StatementError, match='column "a"') as caught:
        sent(pa.record_batch({"a": array}), binary, columns=[Column("a", kind)])
    assert caught.value.sqlstate == sqlstate


def from_duckdb(expression):
    with duckdb.connect(config={"threads": 1}) as database:
        relation = database.sql(f"SELECT {expression} AS a")
        metadata = {"duckdb": str(relation.types[0])}
        [rows] = relation.to_arrow_table().to_batches()
    return pa.record_batch(rows.columns, pa.schema([rows.schema.field(0).with_metadata(metadata)]))


@pytest.mark.parametrize(
    ("expression", "name", "text"),
    [
        (f"({1 - 2**127})::HUGEINT", "numeric", str(1 - 2**127)),
        (f"[{2**128 - 1}::UHUGEINT, NULL]", "_numeric", f"{{{2**128 - 1},NULL}}"),
        (f"'-{10**50}'::BIGNUM", "numeric", f"-{10**50}"),
        ("'00101'::BIT", "text", "00101"),
        ("'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::UUID", "uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ("['{\"a\": 1}'::JSON]", "_json", '{"{\\"a\\": 1}"}'),
        ("'b'::ENUM('a', 'b')", "text", "b"),
        ("union_value(n := 2)::UNION(s VARCHAR, n INT)", "text", "2"),
        ("INTERVAL '-3000000 hours'", "interval", "-3000000:00:00"),
        ("'-infinity'::TIMESTAMP_MS", "timestamp", "-infinity"),
        ("'2024-01-05 10:20:30.000000123'::TIMESTAMP_NS", "text", "2024-01-05 10:20:30.000000123"),
        ("'10:20:30.123456789'::TIME_NS", "text", "10:20:30.123456789"),
        ("[[1], [2, 3], NULL]", "json", "[[1],[2,3],null]"),
        ("MAP {'k': 9007199254740993}", "json", '{"k":9007199254740993}'),
        ("[{'d': 12345678901234567890.123456789}]", "json", '[{"d":12345678901234567890.123456789}]'),
    ],
)
def test_duckdbs_own_types_arrive_exactly(oracle, expression, name, text):
    rows = from_duckdb(expression)
    [column] = columns_of(rows)
    assert column.type.name == name
    assert sent(rows, False) == [[text.encode()]]
    assert sent(rows, True) == [[oracle.echo(text.encode(), column.type, False)]]


@pytest.mark.parametrize("expression", ["'12:00:00+01'::TIMETZ", "1::VARIANT"])
def test_what_arrow_does_not_carry_is_refused(expression):
    assert outcome(sent, from_duckdb(expression), False) == "0A000"


def test_a_nul_is_sent_whole():
    rows = pa.record_batch({"a": ["x\0y"], "b": [{"c": "\0"}]})
    [[text, row]] = sent(rows, False)
    assert (text, json.loads(row)) == (b"x\0y", {"c": "\0"})
    assert copied(rows.select(["a"]), {}) == [b"x\\000y\n"]


def test_rows_may_have_no_columns():
    assert sent(pa.record_batch({"a": [1, 2]}).select([]), False) == [[], []]


@pytest.mark.parametrize(
    ("options", "sqlstate"),
    [
        ({"colour": "red"}, "42601"),
        ({"format": "xml"}, "22023"),
        ({"format": "binary", "null": "x"}, "42601"),
        ({"format": "binary", "header": None}, "0A000"),
        ({"header": "perhaps"}, "42601"),
        ({"header": "match"}, "0A000"),
        ({"delimiter": None}, "42601"),
        ({"delimiter": "ab"}, "0A000"),
        ({"delimiter": "n"}, "22023"),
        ({"delimiter": "\n"}, "22023"),
        ({"delimiter": "N"}, "0A000"),
        ({"quote": "'"}, "0A000"),
        ({"format": "csv", "delimiter": '"'}, "22023"),
        ({"format": "csv", "force_quote": ["b"]}, "42P10"),
        ({"format": "csv", "force_null": ["a"]}, "0A000"),
        ({"encoding": "latin1"}, "0A000"),
        ({"on_error": "ignore"}, "0A000"),
        ({"default": "x"}, "0A000"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, sqlstate):
    assert outcome(lambda: CopyEncoder([Column("a", types.TEXT)], CopyOptions.of(options), "UTC")) == sqlstate
