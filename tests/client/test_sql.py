"""SQL through the client: parameters, counts, and what is repeated."""

import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rtd

KEY = UUID("39e8da32-7c4c-41dc-802d-9d21eb2f25a6")
# A parameter, the type that SQL sees, and its text.
BOUND = [
    (True, "BOOLEAN", "true"),
    (2**63 - 1, "BIGINT", "9223372036854775807"),
    (-(2**100), "HUGEINT", str(-(2**100))),
    (0.1 + 0.2, "DOUBLE", "0.30000000000000004"),
    (-0.0, "DOUBLE", "-0.0"),
    (math.nan, "DOUBLE", "nan"),
    (-math.inf, "DOUBLE", "-inf"),
    (Decimal("12345678901234567890123456789012345.670"), "DECIMAL(38,3)", "12345678901234567890123456789012345.670"),
    ("'; drop table t; -- \0 ?", "VARCHAR", "'; drop table t; -- \0 ?"),
    (b"\xff\0", "BLOB", r"\xFF\x00"),
    (date(1, 2, 3), "DATE", "0001-02-03"),
    (time(1, 2, 3, 4), "TIME", "01:02:03.000004"),
    (time(1, 2, tzinfo=timezone(timedelta(hours=2))), "TIME WITH TIME ZONE", "01:02:00+02"),
    (datetime(2024, 1, 31, 1, 2, 3, 4), "TIMESTAMP", "2024-01-31 01:02:03.000004"),
    (datetime(2024, 1, 31, tzinfo=UTC), "TIMESTAMP WITH TIME ZONE", "2024-01-31 00:00:00+00"),
    (
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        "TIMESTAMP WITH TIME ZONE",
        "2024-10-27 01:30:00+00",
    ),
    (timedelta(days=-1, microseconds=5), "INTERVAL", "-1 day 00:00:00.000005"),
    (KEY, "UUID", str(KEY)),
    ([[date(2024, 1, 31), None], ()], "DATE[][]", "[[2024-01-31, NULL], []]"),
    ({"type": "date", "value": "x"}, 'STRUCT("type" VARCHAR, "value" VARCHAR)', "{'type': date, 'value': x}"),
    (np.uint64(2**64 - 1), "UBIGINT", "18446744073709551615"),
    (np.float32(0.5), "DOUBLE", "0.5"),
    (np.bool_(False), "BOOLEAN", "false"),
    (np.array([1, 2]), "INTEGER[]", "[1, 2]"),
    (np.datetime64("2024-01-31"), "DATE", "2024-01-31"),
    (np.array(["2024-01-31T01", "NaT"], "M8[ns]"), "TIMESTAMP[]", "['2024-01-31 01:00:00', NULL]"),
    (np.timedelta64(3000, "ns"), "INTERVAL", "00:00:00.000003"),
    (pd.Timestamp("2024-01-31T09:00+09:00"), "TIMESTAMP WITH TIME ZONE", "2024-01-31 00:00:00+00"),
    (pd.Series([1, None], dtype="Int64"), "INTEGER[]", "[1, NULL]"),
    (pa.scalar(Decimal("1.50")), "DECIMAL(3,2)", "1.50"),
    (pd.NaT, '"NULL"', None),
    (None, '"NULL"', None),
]
LOOP = []
LOOP.append(LOOP)
REFUSED = [
    ([1, object()], r"\$2: SQL has no type for a object"),
    ({"big": 2**128}, r"\$big: an integer has at most 128 bits"),
    ([Decimal("1" * 39)], "at most 38 digits"),
    ([Decimal("1e-39")], "at most 38 digits"),
    ([Decimal("NaN")], "is finite"),
    ([pd.Timestamp(1)], "finer than a microsecond"),
    ([pd.Timedelta(1)], "finer than a microsecond"),
    ([np.datetime64(1, "ns")], "finer than a microsecond"),
    ([np.datetime64("20000-01-01")], "Python has no value"),
    (["\ud800"], "surrogates"),
    ([{1: 2}], "keys must be text"),
    ([LOOP], "nested more than"),
    ("7", "must be a list"),
    (7, "must be a list"),
]


@pytest.fixture
def server(reused_server):
    return reused_server


async def test_parameters_keep_their_types_and_values(db):
    columns = ", ".join(f"[typeof(${n}), ${n}::varchar]" for n in range(1, len(BOUND) + 1))
    found = await db.sql(f"select {columns}", [value for value, *_ in BOUND])
    assert [column[0].as_py() for column in found] == [expected for _, *expected in BOUND]


async def test_parameters_go_by_position_or_name(db, orders):
    await orders.write([{"id": 1, "status": "paid"}, {"id": 2, "status": "open"}])
    for query, parameters in [("id = ? and status = ?", (2, "open")), ("status = $s", {"s": "open"})]:
        assert (await db.sql(f"select id from orders where {query}", parameters)).to_pylist() == [{"id": 2}]
    with pytest.raises(rtd.InvalidInputError, match="parameter"):
        await db.sql("select ?, ?", [1])


async def test_a_value_that_cannot_be_bound_exactly_is_refused(db):
    for parameters, problem in REFUSED:
        with pytest.raises(rtd.InvalidInputError, match=problem):
            await db.sql("select ?", parameters)
        with pytest.raises(rtd.InvalidInputError, match=problem):
            await db.execute("select ?", parameters)


def test_the_blocking_client_takes_parameters(database):
    with rtd.blocking(database) as db:
        assert db.sql("select ? + 1 as n", [1]).to_arrow().to_pylist() == [{"n": 2}]
        assert db.execute("from range(?)", [3]) == 3
