"""Parameters, bound by DuckDB, are the values that PostgreSQL reads."""

import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from rtd.pgwire import types
from rtd.pgwire.types import BY_OID, Column
from rtd.pgwire.values import decode_parameter
from tests.pgwire.values.oracle import columns_of, outcome, sent
from tests.pgwire.values.samples import TEXTS, sample_rows

ZONE = "Europe/Berlin"


@pytest.fixture(scope="module")
def database():
    with duckdb.connect(config={"threads": 1}) as database:
        yield database


def through_duckdb(database, data, kind, binary):
    """The binary form of what DuckDB makes of a parameter."""
    value = decode_parameter(data, kind, binary, ZONE)
    target = kind.duckdb
    inner = value
    while isinstance(inner, list) and inner and isinstance(inner := inner[0], list):
        target += "[]"
    bound = "$1" if types.NUMERIC in (kind, kind.element) else f"CAST($1 AS {target})"
    query = f"SELECT {bound}::VARCHAR" if kind is types.TIMETZ else f"SELECT {bound}"
    rows = pa.concat_batches(database.sql(query, params=[value]).to_arrow_table().to_batches())
    [[cell]] = sent(rows, True, columns=[Column("a", kind)])
    return cell


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        (types.BOOL, TEXTS["bool"]),
        *((kind, TEXTS["integer"]) for kind in (types.INT2, types.INT4, types.INT8)),
        (types.OID, ["0", "4294967295", "-1", "4294967296", "x"]),
        (types.FLOAT4, TEXTS["float"]),
        (types.FLOAT8, TEXTS["float"]),
        (types.NUMERIC, TEXTS["numeric"]),
        (types.BYTEA, TEXTS["bytea"]),
        *((kind, TEXTS["day"] + TEXTS["far day"]) for kind in (types.DATE, types.TIMESTAMP, types.TIMESTAMPTZ)),
        (types.TIME, [*TEXTS["time"], "24:00:00", "23:59:59.9999999"]),
        (types.TIMETZ, ["10:20:30+01", "10:20:30.5-03:30", "10:20 UTC", "10:20+16"]),
        (types.INTERVAL, TEXTS["interval"]),
        (types.UUID, TEXTS["uuid"]),
        (types.JSON, TEXTS["json"]),
        (types.TEXT.array, TEXTS["array"] + TEXTS["deep array"]),
        (types.INT4.array, TEXTS["array"] + TEXTS["deep array"]),
        (types.TIMESTAMPTZ.array, ['{"2024-01-05 10:20:30.5",infinity,NULL,"0044-03-15 BC"}']),
        (types.OIDVECTOR, ["1 2", "3"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_texts_are_read_or_refused_as_by_postgresql(oracle, database, kind, texts):
    oracle.set_zone(ZONE)
    ours = {text: outcome(through_duckdb, database, text.encode(), kind, False) for text in texts}
    assert ours == {text: outcome(oracle.echo, text.encode(), kind, False) for text in texts}


@pytest.mark.parametrize("count", [2, pytest.param(30, marks=pytest.mark.sql)])
@pytest.mark.parametrize("binary", [False, True])
def test_values_of_every_type_are_bound_exactly(database, binary, count):
    rows = sample_rows(3, count).drop_columns(["decimal_38_38", "decimal_38_38_list"])
    for row, expected in zip(sent(rows, binary, ZONE), sent(rows, True), strict=True):
        for column, data, cell in zip(columns_of(rows), row, expected, strict=True):
            assert through_duckdb(database, data, column.type, binary) == cell, (column, data)


@pytest.mark.parametrize(
    ("data", "kind", "binary", "sqlstate"),
    [
        (b"1" * 39, types.NUMERIC, False, "22003"),
        (b"1e-38", types.NUMERIC, False, "22003"),
        (b"1e" + b"9" * 5000, types.NUMERIC, False, "22003"),
        (b"{0.5," + b"9" * 38 + b"}", types.NUMERIC.array, False, "22003"),
        (b"{0.1,NaN}", types.NUMERIC.array, False, "22003"),
        (b"9" * 5000, types.INT8, False, "22003"),
        (b"[0:1]={1,2}", types.INT4.array, False, "0A000"),
        (b"[" * 100_000, types.JSON, False, "54001"),
        (bytes.fromhex("00000001 00000000 00000017 00100001 00000001") + bytes(2**22), types.INT4.array, True, "54000"),
        (b"\xff", types.TEXT, False, "22021"),
        (b"a\0", types.TEXT, True, "22021"),
        (b"\0\0\0", types.INT4, True, "22P03"),
        (b"\x02{}", types.JSONB, True, "22P03"),
        (bytes.fromhex("0001 0000 0000 0000 2710"), types.NUMERIC, True, "22P03"),
        (bytes.fromhex("00000001 00000000 00000017 7fffffff 00000001"), types.INT4.array, True, "22P03"),
        (bytes.fromhex("00000000 00000000 00000014"), types.INT4.array, True, "42804"),
        (bytes.fromhex("7ffffffe"), types.DATE, True, "22008"),
    ],
    ids=lambda value: str(getattr(value, "name", value))[:20],
)
def test_what_cannot_be_bound_exactly_is_refused(data, kind, binary, sqlstate):
    assert outcome(decode_parameter, data, kind, binary, "UTC") == sqlstate


def test_a_numeric_sheds_zeros_to_fit():
    assert decode_parameter(b"1.5" + b"0" * 60, types.NUMERIC, False, "UTC") == Decimal("1.5")


def test_words_for_the_present_are_read():
    before = datetime.now(UTC)
    now = decode_parameter(b"now", types.TIMESTAMPTZ, False, ZONE)
    tomorrow = decode_parameter(b"tomorrow", types.DATE, False, "UTC")
    after = datetime.now(UTC)
    assert before <= now <= after
    assert before.date() <= tomorrow - timedelta(1) <= after.date()


def test_damaged_parameters_raise_only_statement_errors():
    rng = random.Random(4)
    rows = sample_rows(4, 20)
    kinds = [column.type for column in columns_of(rows)]
    seeds = [
        (data, kind, binary)
        for binary in (False, True)
        for row in sent(rows, binary)
        for data, kind in zip(row, kinds, strict=True)
        if data
    ]
    seeds += [(text.encode(), types.INTERVAL, False) for text in TEXTS["interval"] * 10]
    seeds += [(text.encode(), types.TIMESTAMPTZ, False) for text in TEXTS["day"] * 10]
    outcomes = set()
    for _ in range(15_000):
        data, kind, binary = rng.choice(seeds)
        at = rng.randrange(len(data) + 1)
        noise = rng.choice([b"", rng.randbytes(1), b"\xff", b"\x7f", b"9999999", b".", b":", rng.choice(seeds)[0]])
        damaged = data[:at] + noise + data[at + rng.randrange(3) :]
        kind = kind if rng.random() < 0.8 else rng.choice(list(BY_OID.values()))
        outcomes.add(str(outcome(decode_parameter, damaged, kind, binary, ZONE)))
    assert {"22P02", "22P03", "22003", "22007", "22008", "22021"} <= outcomes
