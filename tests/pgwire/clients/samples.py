"""A table with a column of each type that rtd stores, and the values that every client must read and write exactly."""

import json
import math
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa

from rtd.format.definition import TableDefinition
from tests.server.samples import write_arrow
from tests.support.tables import definition


class Kind(NamedTuple):
    """`cells` has up to three values, under PostgreSQL's texts for them. Nested ones are as Arrow holds them."""

    name: str
    rtd_type: str
    postgres_type: str
    cells: dict

    @property
    def is_json(self):
        return self.postgres_type == "json"

    @property
    def texts(self):
        return [*self.cells, None]

    @property
    def values(self):
        return [*(map(json.loads, self.cells) if self.is_json else self.cells.values()), None]


def _parsed(parse, *texts):
    return {text: parse(text) for text in texts}


def _integers(bits):
    return _parsed(int, str(-(2 ** (bits - 1))), str(2 ** (bits - 1) - 1), "0")


def _moments(*fractions, zone=""):
    """The very first and last days are left out, here and for dates, since asyncpg sends them as infinities."""
    seconds = ("0001-01-02 00:00:00", "9999-12-30 23:59:59", "1969-12-31 23:59:59")
    texts = (second + fraction + zone for second, fraction in zip(seconds, ("", *fractions), strict=True))
    return _parsed(datetime.fromisoformat, *texts)


def _bytes(*values):
    return {"\\x" + value.hex(): value for value in values}


def _lists(text, items):
    return {"{}": [], "{NULL}": [None], text: items}


_NOON = datetime(2024, 2, 29, 12, 0, 0, 1)
KINDS = [
    Kind("flag", "BOOLEAN", "boolean", {"t": True, "f": False}),
    Kind("tiny", "TINYINT", "smallint", _integers(8)),
    Kind("small", "SMALLINT", "smallint", _integers(16)),
    Kind("medium", "INT", "integer", _integers(32)),
    Kind("big", "BIGINT", "bigint", _integers(64)),
    Kind("single", "FLOAT", "real", _parsed(float, "-Infinity", "1.5", "NaN")),
    Kind("twice", "DOUBLE", "float8", _parsed(float, "5e-324", "1.7976931348623157e+308", "0.30000000000000004")),
    Kind("price", "DECIMAL(10, 2)", "numeric(10, 2)", _parsed(Decimal, "-99999999.99", "10000.10", "0.00")),
    Kind("whole", "DECIMAL(38, 0)", "numeric(38, 0)", _parsed(Decimal, "-" + "9" * 38, "1" + "0" * 37, "7")),
    Kind(
        "fine",
        "DECIMAL(38, 18)",
        "numeric(38, 18)",
        _parsed(Decimal, "-0.000000000000000001", f"{'9' * 20}.{'9' * 18}", "1.500000000000000000"),
    ),
    Kind("note", "STRING", "text", _parsed(str, "", 'it\'s "é😀",\t\\N\n%s $1 ?', "NULL")),
    Kind("label", "VARCHAR(4)", "varchar(4)", _parsed(str, "", "é😀ßx", " a ")),
    Kind("code", "CHAR(3)", "char(3)", _parsed(str, "abc", "é😀ß", "  x")),
    Kind("bytes", "BYTES", "bytea", _bytes(b"", bytes(range(256)), b"\\x00")),
    Kind("pair", "BINARY(2)", "bytea", _bytes(b"\0\0", b"\xff\xfe", b"'\\")),
    Kind("few", "VARBINARY(3)", "bytea", _bytes(b"", b"\0\1\2", b"a")),
    Kind("day", "DATE", "date", _parsed(date.fromisoformat, "0001-01-02", "9999-12-30", "1969-12-31")),
    Kind("clock", "TIME(3)", "time(3)", _parsed(time.fromisoformat, "00:00:00", "23:59:59.999", "12:00:00.01")),
    Kind("seconds", "TIMESTAMP(0)", "timestamp(0)", _moments("", "")),
    Kind("millis", "TIMESTAMP(3)", "timestamp(3)", _moments(".999", ".001")),
    Kind("micros", "TIMESTAMP(6)", "timestamp", _moments(".999999", ".000001")),
    Kind("instant", "TIMESTAMP_LTZ(6)", "timestamptz", _moments(".999999", ".000001", zone="+00")),
    Kind("coarse", "TIMESTAMP_LTZ(3)", "timestamptz(3)", _moments(".999", ".001", zone="+00")),
    Kind("flags", "ARRAY<BOOLEAN>", "boolean[]", _lists("{t,NULL,f}", [True, None, False])),
    Kind("tinies", "ARRAY<TINYINT>", "smallint[]", _lists("{-128,127}", [-128, 127])),
    Kind("bigs", "ARRAY<BIGINT>", "bigint[]", _lists("{9223372036854775807,NULL}", [2**63 - 1, None])),
    Kind("doubles", "ARRAY<DOUBLE>", "float8[]", _lists("{0.1,Infinity}", [0.1, math.inf])),
    Kind(
        "prices", "ARRAY<DECIMAL(5, 1)>", "numeric(5, 1)[]", _lists("{-0.1,10.0}", [Decimal("-0.1"), Decimal("10.0")])
    ),
    Kind("notes", "ARRAY<STRING>", "text[]", _lists(r'{"","NULL","a,\"b\\",é}', ["", "NULL", 'a,"b\\', "é"])),
    Kind("labels", "ARRAY<VARCHAR(4)>", "varchar(4)[]", _lists('{"a b","{}"}', ["a b", "{}"])),
    Kind("codes", "ARRAY<CHAR(2)>", "char(2)[]", _lists("{ab,NULL}", ["ab", None])),
    Kind("blobs", "ARRAY<BYTES>", "bytea[]", _lists(r'{"\\x00ff","\\x"}', [b"\0\xff", b""])),
    Kind("days", "ARRAY<DATE>", "date[]", _lists("{2024-02-29}", [_NOON.date()])),
    Kind("clocks", "ARRAY<TIME(3)>", "time(3)[]", _lists("{01:02:03.004}", [time(1, 2, 3, 4000)])),
    Kind("moments", "ARRAY<TIMESTAMP(6)>", "timestamp[]", _lists('{"2024-02-29 12:00:00.000001"}', [_NOON])),
    Kind(
        "instants",
        "ARRAY<TIMESTAMP_LTZ(6)>",
        "timestamptz[]",
        _lists('{"2024-02-29 12:00:00.000001+00"}', [_NOON.replace(tzinfo=UTC)]),
    ),
    Kind("ragged", "ARRAY<ARRAY<INT>>", "json", _parsed(json.loads, "[]", "[[1],[2,null],[]]", "[null]")),
    Kind("scores", "MAP<STRING, BIGINT>", "json", _parsed(json.loads, "{}", '{"é":9007199254740993}', '{"":null}')),
    Kind("names", "MAP<INT, STRING>", "json", {"[]": [], '[[1,"a"],[2,null]]': [(1, "a"), (2, None)]}),
    Kind("bag", "MULTISET<STRING>", "json", _parsed(json.loads, "{}", '{"a":2,"b":1}')),
    Kind(
        "file",
        "ROW<body BYTES, at TIMESTAMP_LTZ(6), parts MAP<DATE, ARRAY<DOUBLE>>>",
        "json",
        {
            '{"body":"AP8=","at":"2024-02-29T12:00:00.000001Z","parts":[["2024-02-29",[0.1]]]}': {
                "body": b"\0\xff",
                "at": _NOON.replace(tzinfo=UTC),
                "parts": [(_NOON.date(), [0.1])],
            }
        },
    ),
    Kind(
        "place",
        "ROW<city STRING, since DATE, zips ARRAY<INT>>",
        "json",
        {
            '{"city":"Köln","since":"2024-02-29","zips":[1]}': {"city": "Köln", "since": _NOON.date(), "zips": [1]},
            '{"city":null,"since":null,"zips":null}': {},
        },
    ),
]
NAMES = ["id", *(kind.name for kind in KINDS)]


def rows_of(cells):
    """Four rows, from a function that gives a kind's cells. The last is all null, apart from its key."""
    columns = [[*cells(kind), None, None, None][:4] for kind in KINDS]
    return [(number, *row) for number, row in enumerate(zip(*columns, strict=True))]


ROWS = rows_of(lambda kind: kind.values)
TEXTS = [(str(number), *row) for number, *row in rows_of(lambda kind: kind.texts)]


def with_json_as(convert):
    """`ROWS` for a client that has a form of its own for JSON, which `convert` makes of the text."""
    return rows_of(lambda kind: [*map(convert, kind.cells)] if kind.is_json else kind.values)


def assert_exact(rows, expected=ROWS):
    """This tells 0.0 from -0.0, 1.5 from 1.50 and 1 from true, and takes NaN for equal to itself."""
    differences = [
        f"{name} of row {number} is {found!r}, and not {wanted!r}"
        for number, pair in enumerate(zip(rows, expected, strict=True))
        for name, found, wanted in zip(NAMES, *pair, strict=True)
        if _exact(found) != _exact(wanted)
    ]
    if differences:
        raise AssertionError("\n".join(differences))


def _exact(value):
    if isinstance(value, list):
        return [*map(_exact, value)]
    if isinstance(value, Decimal):
        return Decimal, f"{value:f}"
    if isinstance(value, datetime) and value.tzinfo:
        return repr(value.astimezone(UTC))
    return repr(bytes(value) if isinstance(value, memoryview) else value)


@contextmanager
def sample_table(twin, name, *, filled):
    """In rtd the table is made and filled over HTTP, so that a fault in the protocol cannot hide its opposite."""
    with twin.connect() as connection:
        if twin.http:
            _create_in_rtd(twin.http, name, filled)
        else:
            columns = ", ".join(f"{kind.name} {kind.postgres_type}" for kind in KINDS)
            connection.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, {columns})")
            marks = ", ".join(f"${at + 1}" for at in range(len(NAMES)))
            connection.cursor().executemany(f"INSERT INTO {name} VALUES ({marks})", TEXTS if filled else [])
        try:
            yield
        finally:
            connection.execute(f"DROP TABLE {name}")


def _create_in_rtd(http, name, filled):
    described = definition({"id": "INT"} | {kind.name: kind.rtd_type for kind in KINDS}, ["id"])
    http.put(f"/v1/tables/{name}", json=described).ok()
    if filled:
        schema = pa.schema(field.arrow for field in TableDefinition.from_json(described).fields)
        rows = [dict(zip(NAMES, row, strict=True)) for row in rows_of(lambda kind: kind.cells.values())]
        write_arrow(http, f"/v1/tables/{name}", pa.Table.from_pylist(rows, schema)).ok()
