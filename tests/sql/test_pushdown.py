"""A pushed filter never changes the answer."""

import operator
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import reduce

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from rtd.filters import parse_filter
from rtd.sql.pushdown import push_down
from tests.support.conditions import SCHEMA, random_condition, random_rows, schema_of

ODD = schema_of({'a "b"': "STRING", "at": "TIMESTAMP_LTZ(6)"})
i, s, d = pc.field("i"), pc.field("s"), pc.field("d")
UNKNOWN = pc.utf8_length(s) == 1


@pytest.mark.parametrize(
    ("condition", "where"),
    [
        ((i > 1) & (s == "it's"), """("i" > 1) AND ("s" = 'it''s')"""),
        ((i == 1) | (i == 2) | i.is_null(), '(("i" = 1) OR ("i" = 2) OR ("i" IS NULL))'),
        (~pc.if_else(i.is_valid(), i.isin([1, 2]), pa.scalar(None, pa.bool_())), '(NOT ("i" IN (1, 2)))'),
        (pc.field("place", "zip") <= 7, '("place"."zip" <= 7)'),
        (pc.field("money") != Decimal("-0.10"), '("money" <> -0.10)'),
        (pc.field("blob") == b"\x00'", """("blob" = x'0027')"""),
        (pc.field("day") == date(2024, 2, 29), """("day" = '2024-02-29')"""),
        (pc.field("clock") < time(10, 0, 5), """("clock" < '10:00:05.000000')"""),
        (d < 0.5, '("d" < 5.00000000000000000e-01)'),
        ((i > 1) & UNKNOWN, '("i" > 1)'),
        ((i > 1) | UNKNOWN, None),
        (~((i > 1) & UNKNOWN), None),
        (~i.isin([1]), None),
        (~(d > 0.5), None),
        (pc.field("day") < pa.scalar(2**31 - 1, pa.date32()), None),
    ],
)
def test_what_is_pushed(condition, where):
    assert push_down(condition, SCHEMA)[0] == where


def test_long_lists_and_chains_are_pushed_whole():
    keys = range(0, 600, 3)
    listed = pc.if_else(i.is_valid(), i.isin(keys), pa.scalar(None, pa.bool_()))
    chained = reduce(operator.or_, (i == key for key in keys))
    for condition in (listed, chained):
        assert parse_filter(push_down(condition, SCHEMA)[0], SCHEMA).candidates("i") == set(keys)


def test_names_and_zones_are_spelled_for_the_filter():
    condition = (pc.field('a "b"') == "x") & (pc.field("at") == datetime(2024, 1, 1, tzinfo=UTC))
    where = '''("a ""b""" = 'x') AND ("at" = '2024-01-01 00:00:00.000000Z')'''
    assert push_down(condition, ODD) == (where, {'a "b"', "at"})


async def test_random_conditions_give_what_duckdb_gives_on_its_own_table(db, ask):
    generator = random.Random(0)
    rows = pa.Table.from_batches([random_rows(generator, 400)]).append_column("n", pa.array(range(400)))
    table = await db.create_table("t", rows.schema, primary_key=["n"])
    await table.write(rows[:200], ack="committed")
    await table.write(rows[200:])
    reference = duckdb.connect()
    reference.from_arrow(rows).create("t")

    compared = 0
    for _ in range(10):
        expected, selects = [], []
        for number in range(30):
            select = f"select {number}, n from t where {random_condition(generator, depth=generator.randrange(3))}"
            try:
                expected += reference.sql(select).fetchall()
            except duckdb.Error:  # Such as an overflow.
                continue
            selects.append(select)
        assert sorted(await ask(" union all ".join(selects))) == sorted(expected), selects
        compared += len(selects)
    assert compared > 250


@pytest.mark.parametrize("text", ["a\\", "a\\'", "a\r\nb", "--", "/*", "\0", " ", "{{x}}", "é\u2028"])
async def test_any_text_finds_its_row(db, ask, text):
    table = await db.create_table("t", {"k": "STRING"}, primary_key=["k"])
    await table.write([{"k": text}, {"k": "a"}])
    assert await ask(f"from t where k = decode(from_hex('{text.encode().hex()}'))") == [(text,)]
