"""A pushed filter never changes the answer."""

import random

import duckdb
import pyarrow as pa
import pytest

from rtd.sql.pushdown import DuckSource, start_query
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


async def test_a_time_finer_than_its_column_is_compared_exactly(db, ask):
    table = await db.create_table("t", {"at": "TIMESTAMP_LTZ(3)", "clock": "TIME(3)"})
    await table.write([{"at": f"1969-12-31 10:00:00.00{n}Z", "clock": f"10:00:00.00{n}"} for n in (1, 2, 3)])
    for column, constant in (('"at"', "'1969-12-31 10:00:00.0025Z'"), ("clock", "'10:00:00.0025'")):
        tests = [f"{column} {operator} {constant}" for operator in ("<", "<=", "=", "<>", ">=", ">")]
        counts = await ask("select " + ", ".join(f"(select count(*) from t where {test})" for test in tests))
        assert counts == [(2, 2, 0, 3, 1, 1)]


class Recording:
    """A source that notes what DuckDB asks of it."""

    schema = pa.schema({"a": pa.int64(), "b": pa.int64(), "c": pa.int64()})
    rows = 123_456

    def __init__(self):
        self.reads = []

    def read(self, columns, filters):
        self.reads.append((columns, [[*term.columns] for term in filters.terms], filters.is_only_scan))
        return iter(())


def test_duckdb_still_keeps_to_the_private_interface_that_rtd_relies_on():
    def run(query, **parameters):
        recording.reads.clear()
        source = DuckSource(recording)
        with duckdb.connect().register("t", source) as connection:
            source.begin_plan()
            reader, types = start_query(connection, query, parameters, 100)
            return reader.read_all().to_pylist(), types

    recording = Recording()
    assert "123,456" in str(run("explain from t"))
    assert run("select c from t where a > $least", least=1) == ([], ["BIGINT"])
    assert recording.reads == [(["a", "c"], [["a"]], True)]
    run("select c from t where a > 1 union all select c from t where b > 1")
    assert sorted(recording.reads) == [(["c"], [["a"]], False), (["c"], [["b"]], False)]
    # The optimizer does not copy a scan, and so the filters that it offers for one hold for all that is read.
    run("with w as not materialized (from t) select c from w where a = 1 union all select c from w where b = 2")
    assert [is_only_scan for _, _, is_only_scan in recording.reads] == [True]


async def test_constants_that_python_cannot_hold_lose_no_row(db, ask):
    columns = {"day": "DATE", "moment": "TIMESTAMP(6)", "zoned": "TIMESTAMP_LTZ(6)"}
    table = await db.create_table("t", columns | {"d": "DOUBLE", "s": "STRING"})
    row = {"day": "9999-12-31", "moment": "9999-12-31 23:59:59.999999"}
    await table.write([row | {"zoned": "0001-01-01 00:00:00Z", "d": float("nan"), "s": "a"}], ack="committed")
    for test in (
        "day < 'infinity'",
        "day < '10000-01-01'",
        "day > '0044-03-15 (BC)'",
        "moment < 'infinity'",
        "moment <> '10000-01-01'",
        "zoned > '-infinity'",
        "d > 'infinity'",
        "d = 'nan'",
        "not d <= 1",
        "s = 'A' collate nocase",
    ):
        assert await ask(f"select count(*) from t where {test}") == [(1,)], test


async def test_a_limit_reads_little_of_a_large_table(db, ask, scans):
    table = await db.create_table("t", {"n": "BIGINT"})
    await table.write(pa.table({"n": pa.array(range(600_000))}), ack="committed")
    assert await ask("from t limit 2") == [(0,), (1,)]
    assert sum(scan.report.rows_read for _, _, scan in scans) < 100_000
