"""COPY FROM stores what PostgreSQL would, however its input is cut."""

import random
import tracemalloc
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from rtd.format.types import type_from_arrow
from rtd.pgwire import types
from rtd.pgwire.types import Column
from rtd.pgwire.values import lines
from rtd.sql.statement import StatementError
from tests.pgwire.values.oracle import Target, assert_same, copied, outcome, sent
from tests.pgwire.values.samples import TEXTS, sample_rows

CSV = {"format": "csv"}
BINARY = {"format": "binary"}
FORMATS = [{}, CSV, BINARY]
ZONE = "Europe/Berlin"


def target_for(rows):
    return Target(*(str(type_from_arrow(field.type)) for field in rows.schema))


def both(oracle, target, data, options):
    """What each side stores, in binary, or its SQLSTATE."""

    def theirs():
        oracle.load(data, options)
        return oracle.rows(True)

    return outcome(lambda: sent(target.load([data], options, ZONE), True)), outcome(theirs)


@pytest.mark.parametrize("options", [*FORMATS, CSV | {"escape": "\\", "quote": "'", "header": "match"}], ids=str)
def test_postgresqls_dump_is_read_exactly(oracle, options):
    rows = sample_rows(5, 300, storable=True)
    target = target_for(rows)
    oracle.create(target.columns)
    oracle.load(b"".join(copied(rows, BINARY)), BINARY)
    oracle.set_zone("America/St_Johns")
    data = b"".join(oracle.dump(options | {"header": "on"} if "header" in options else options))
    pieces = [data[start : start + 50_000] for start in range(0, len(data), 50_000)]
    assert_same(sent(target.load(pieces, options), True), sent(rows, True))


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("BOOLEAN", TEXTS["bool"]),
        *((kind, TEXTS["integer"]) for kind in ("SMALLINT", "BIGINT")),
        *((kind, TEXTS["float"]) for kind in ("FLOAT", "DOUBLE")),
        *(
            (kind, [text for text in TEXTS["numeric"] if text.lower() != "nan"])
            for kind in ("DECIMAL(5, 2)", "DECIMAL(38, 0)", "DECIMAL(2, 2)")
        ),
        ("BYTES", TEXTS["bytea"]),
        *((kind, TEXTS["day"]) for kind in ("DATE", "TIMESTAMP(0)", "TIMESTAMP(3)", "TIMESTAMP(6)")),
        ("TIMESTAMP_LTZ(4)", [text for text in TEXTS["day"] if not text.startswith("0001")]),
        *((kind, TEXTS["time"]) for kind in ("TIME(0)", "TIME(3)")),
        *((kind, TEXTS["array"]) for kind in ("ARRAY<STRING>", "ARRAY<INT>")),
        ("VARCHAR(3)", ["abc", "é€😀", "abcd", "ab    ", "abc d", ""]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_are_stored_or_refused_as_by_postgresql(oracle, kind, texts):
    target = Target(kind)
    oracle.create(target.columns)
    oracle.set_zone(ZONE)
    rows = {text: text.replace("\\", "\\\\").encode() + b"\n" for text in texts}
    results = {text: both(oracle, target, row, {}) for text, row in rows.items()}
    assert {text: pair for text, pair in results.items() if pair[0] != pair[1]} == {}
    good = [rows[text] for text, (stored, _) in results.items() if isinstance(stored, list)]
    ours, theirs = both(oracle, target, b"\\N\n".join(good * 2), {})
    assert ours == theirs
    assert len(ours) == 4 * len(good) - 1


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("decimal_38_17", "DECIMAL(25, 3)"),
        ("decimal_9_8", "DECIMAL(9, 4)"),
        ("decimal_10_2", "DECIMAL(38, 30)"),
        ("decimal_10_2", "DECIMAL(9, 1)"),
        ("decimal_38_0", "DECIMAL(5, 0)"),
        ("timestamp", "TIMESTAMP(1)"),
        ("instant_list", "ARRAY<TIMESTAMP_LTZ(0)>"),
        ("time_ms", "TIME(1)"),
    ],
)
@pytest.mark.parametrize("options", [{}, BINARY], ids=str)
def test_values_are_rounded_as_by_postgresql(oracle, name, kind, options):
    rows = sample_rows(6, 60, storable=True).select([name])
    target = Target(kind)
    oracle.create(target.columns)
    ours, theirs = both(oracle, target, b"".join(copied(rows, options)), options)
    assert ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delimiter": ",", "null": "x"},
        CSV,
        CSV | {"escape": "\\"},
        CSV | {"null": "x", "force_null": ["a", "b"], "force_not_null": ["b"]},
        CSV | {"force_not_null": ["a"]},
    ],
    ids=str,
)
def test_random_lines_are_split_as_by_postgresql(oracle, options):
    rng = random.Random(7)
    target = Target("STRING", "STRING")
    oracle.create(target.columns)
    delimiter = options.get("delimiter", "," if "format" in options else "\t")
    atoms = [*'"""\\\\xxN1470né ', '""', '"x"', '"\n"', "\\\n", f'"{delimiter}"', "\\" + delimiter]
    stored = 0
    for _ in range(150):
        fields = ["".join(rng.choices(atoms, k=rng.randrange(4))) for _ in range(4)]
        data = (delimiter.join(fields[:2]) + "\n" + delimiter.join(fields[2:]) + "\n").encode()
        ours, theirs = both(oracle, target, data, options)
        # Where there are several faults, either side may name any of them.
        assert ours == theirs or (isinstance(ours, str) and isinstance(theirs, str)), data
        stored += isinstance(ours, list)
    assert stored > 8


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (b"\xef\xbb\xbf1\ta\\\nb\r\n2\t\\N\r\n3\t\\xc3\\251\r\n\\.\r\n", {}),
        (b'\xef\xbb\xbf"a",b\r\n1,"a\nb"\r\n2,\r\n3,\xc3\xa9', CSV | {"header": "match"}),
        (b'"x\ny"\n1,"a\n"b\n2,\n"3",\xc3\xa9\n\\.', CSV | {"header": None}),
        (b"".join(copied(pa.record_batch({"a": [1, 2, 3], "b": ["a\nb", None, "é"]}), BINARY)), BINARY),
    ],
    ids=["text", "csv", "header", "binary"],
)
def test_every_cut_gives_the_same_rows(data, options):
    target = Target("BIGINT", "STRING")
    cuts = [[data[:at], data[at:]] for at in range(len(data) + 1)]
    for pieces in [*cuts, [bytes([byte]) for byte in data]]:
        assert target.load(pieces, options).to_pydict() == {"a": [1, 2, 3], "b": ["a\nb", None, "é"]}


def test_binary_values_that_look_like_rows_are_not_taken_for_them():
    inner = b"".join(copied(pa.record_batch({"a": [b"x", b""]}), BINARY))[19:-2]
    rows = pa.record_batch({"a": [inner * count for count in range(40)]})
    assert Target("BYTES").load([b"".join(copied(rows, BINARY))], BINARY) == rows


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_types_that_postgresql_lacks_come_back_as_they_left(options):
    target = Target(
        "MAP<STRING, DECIMAL(38, 10)>",
        "MAP<INT, BYTES>",
        "ROW<n BIGINT, t TIMESTAMP(6), f DOUBLE>",
        "ARRAY<ARRAY<INT>>",
    )
    values = [[("k\n", 10**27 + 1)], [(1, b"\0")], {"n": 2**63 - 1, "t": 1, "f": 0.1}, [[1], [], None]]
    arrays = [pa.array([value, None], field.type) for value, field in zip(values, target.schema, strict=True)]
    rows = pa.record_batch(arrays, schema=target.schema)
    assert target.load([b"".join(copied(rows, options, ZONE))], options) == rows


def test_nested_lists_may_be_arrays_or_json():
    rows = Target("ARRAY<ARRAY<TIMESTAMP(0)>>").load([b'{{2024-01-05},{}}\n[["2024-01-05"],[]]\n\\N\n'], {})
    assert rows["a"].to_pylist() == [[[datetime(2024, 1, 5)], []]] * 2 + [None]


def binary_copy(kind, *values):
    return b"".join(copied(pa.record_batch({"a": values}), BINARY, columns=[Column("a", kind)]))


@pytest.mark.parametrize(
    ("kinds", "data", "options", "sqlstate", "message"),
    [
        (["INT", "INT"], b"1\t2\n3\n", {}, "22P04", 'line 2: missing data for column "b"'),
        (["INT", "INT"], b"1\t2\t3\n4\n", {}, "22P04", "line 1: extra data"),
        (["STRING", "INT"], b'a,b\n"\n\n",1\nx,y\n', CSV | {"header": "on"}, "22P02", "line 5, column \"b\".*'y'"),
        (["STRING"], b'a\n"b\nc\n', CSV, "22P04", "line 2: unterminated"),
        (["STRING"], b"a\nb\rc\n", {}, "22P04", "line 2: a carriage return"),
        (["STRING"], b"a\\.\n", {}, "22P04", "line 1: end-of-copy"),
        (["STRING"], b"a\n\\.\nb\n", CSV, "22P04", "line 3: there is data after"),
        (["STRING"], b"a\n\xff\n", {}, "22021", 'line 2, column "a"'),
        (["STRING"], b"a\\0\n", {}, "22021", "0x00"),
        (["STRING"], b"b\n", {"header": "match"}, "22P04", "got 'b', expected 'a'"),
        (["STRING"], b"a\n" + b"x" * 101 + b"\n", {}, "54000", "line 2: a row is longer"),
        (["TINYINT"], b"1\n128\n", {}, "22003", "line 2"),
        (["TINYINT"], b"0xFF\n", {}, "22P02", "line 1"),
        (["DATE"], b"infinity\n", {}, "22008", "years 1 to 9999"),
        (["TIMESTAMP(0)"], b"9999-12-31 23:59:59.5\n", {}, "22008", "years 1 to 9999"),
        (["TIME(3)"], b"24:00:00\n", {}, "22008", "before 24:00:00"),
        (["DECIMAL(5, 2)"], b"NaN\n", {}, "22003", r"numeric\(5,2\)"),
        (["ARRAY<INT>"], b"{1,2}\n{}\n{3,x}\n", {}, "22P02", "line 3"),
        (["ARRAY<INT>"], b"{{1}}\n", {}, "2202E", "dimensions"),
        (["MAP<STRING, INT>"], b'{}\n{"k": "x"}\n', {}, "22P02", "line 2"),
        (["INT"], b"1\n", BINARY, "22P04", "signature"),
        (["INT"], b"", BINARY, "22P04", "unexpected end"),
        (["INT"], binary_copy(types.INT4, 1, 2)[:-3], BINARY, "22P04", "line 2: unexpected end"),
        (["INT"], binary_copy(types.INT4, 1) + b"\0", BINARY, "22P04", "data after"),
        (["INT", "INT"], binary_copy(types.INT4, 1), BINARY, "22P04", "field count is 1, expected 2"),
        (["INT"], binary_copy(types.INT8, None, 1), BINARY, "22P03", 'line 2, column "a"'),
        (["TINYINT"], binary_copy(types.INT2, 1, 128), BINARY, "22003", "line 2"),
        (["TIMESTAMP(6)"], binary_copy(types.TIMESTAMP, "infinity"), BINARY, "22008", "years 1 to 9999"),
        (["INT"], b"", CSV | {"force_quote": "*"}, "0A000", "COPY TO"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_their_place(kinds, data, options, sqlstate, message):
    for pieces in ([data], [bytes([byte]) for byte in data]):
        with pytest.raises(StatementError, match=message) as caught:
            Target(*kinds).load(pieces, options, row_bytes_max=100)
        assert caught.value.sqlstate == sqlstate


def test_a_long_row_in_small_pieces_is_scanned_only_a_few_times_over(monkeypatch):
    scanned = []
    split = lines.LineSplitter.split
    monkeypatch.setattr(lines.LineSplitter, "split", lambda self, data: scanned.append(len(data)) or split(self, data))
    rows = Target("STRING").load([b'"', *[b"abc\n"] * 50_000, b'"\n'], CSV)
    assert rows["a"].to_pylist() == ["abc\n" * 50_000]
    assert sum(scanned) < 4 * 200_000


@pytest.mark.parametrize(("byte", "options"), [(b"\t", {}), (b"\\", {}), (b'"', CSV), (b",", CSV)])
def test_a_flood_of_marks_takes_bounded_memory(byte, options):
    data = byte * 500_000 + b"\n"
    tracemalloc.start()
    try:
        outcome(Target("STRING").load, [data], options)
        assert tracemalloc.get_traced_memory()[1] < 32 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "values"),
    [("ARRAY<STRING>", [["a", None], [], None, ["", "b"]]), ("DECIMAL(9, 3)", [Decimal("-1.5"), Decimal(12345), None])],
)
def test_a_damaged_byte_among_many_binary_values_is_judged_as_by_postgresql(oracle, kind, values):
    target = Target(kind)
    oracle.create(target.columns)
    data = b"".join(copied(pa.record_batch({"a": values * 20}), BINARY))
    for at in range(19, 75):
        for byte in (0, 1, 0xFF):
            ours, theirs = both(oracle, target, data[:at] + bytes([byte]) + data[at + 1 :], BINARY)
            # PostgreSQL also takes arrays that start elsewhere than at 1, or that name a type which it does not know.
            assert ours in (theirs, "0A000", "42804") or (isinstance(ours, str) and isinstance(theirs, str)), (at, byte)


@pytest.mark.parametrize("rounds", [100, pytest.param(1500, marks=pytest.mark.sql)])
@pytest.mark.parametrize("options", [*FORMATS, CSV | {"escape": "\\", "header": "match"}], ids=str)
def test_damaged_input_raises_only_statement_errors(options, rounds):
    rng = random.Random(rounds)
    rows = sample_rows(8, 6, storable=True)
    rows = rows.append_column("map", pa.array([[("k", [1.5])]] * 6, pa.map_(pa.string(), pa.list_(pa.float64()))))
    rows = rows.append_column("deep", pa.array([[[1], []]] * 6))
    seeds = []
    for _ in range(rounds // 10):
        part = rows.select(rng.sample(range(rows.num_columns), 2)).rename_columns(["a", "b"])
        seeds.append((target_for(part), b"".join(copied(part, options | {"header": str("header" in options)}))))
    refusals = set()
    for _ in range(rounds):
        target, data = rng.choice(seeds)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(data))
            noise = rng.choice([rng.randbytes(1), bytes([rng.choice(b'\0\x7f\xff\\"\n\r,{}9')]), b""])
            data = data[:at] + noise + data[at + rng.choice([0, 1, 1, 1]) :]
        cut = rng.randrange(len(data))
        result = outcome(target.load, [data[:cut], data[cut:]], options)
        refusals.add(result if isinstance(result, str) else None)
    assert {None, "22P04"} < refusals
