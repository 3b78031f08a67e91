"""A pushed filter never changes the answer."""

import random

import duckdb
import pyarrow as pa
import pytest

from tests.support.conditions import random_condition, random_rows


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
