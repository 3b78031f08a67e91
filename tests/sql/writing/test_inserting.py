from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from rtd.sql.query import Queries
from tests.support.statements import WRITER


@pytest.fixture
async def t(run):
    await run("CREATE TABLE t (id INT PRIMARY KEY, n INT, s VARCHAR(3))")


async def test_every_form_of_insert_counts_its_rows(run, t):
    for text, count in (
        ("INSERT INTO t VALUES (1, 1, 'a'), (2, DEFAULT, NULL)", 2),
        ("insert into T (S, id) values ('b', 3)", 1),
        ("INSERT INTO t VALUES (4)", 1),
        ("INSERT INTO t (id) (SELECT 5)", 1),
        ("WITH delete AS (SELECT 6 AS a) INSERT INTO t SELECT a, a FROM delete", 1),
        ("INSERT INTO t WITH x AS (SELECT 7) FROM x", 1),
        ("INSERT INTO t BY NAME SELECT 'c' AS s, 8 AS id", 1),
        ("INSERT INTO t VALUES (9), (10) LIMIT 1", 1),
        ("/* a /* nested */ comment */ INSERT INTO t VALUES ((SELECT max(id) + 1 FROM t), -- one\n 2 * 3)", 1),
        ("INSERT INTO t SELECT 1 WHERE false", 0),
    ):
        assert (await run(text))[:2] == ("INSERT", count), text
    others = [(n, None, None) for n in (4, 5, 7, 9)]
    given = [(1, 1, "a"), (2, None, None), (3, None, "b"), (6, 6, None), (8, None, "c"), (10, 6, None)]
    assert await run.rows("t") == sorted(others + given)
    await run.all("CREATE TABLE u (a INT)", "INSERT INTO u DEFAULT VALUES")
    assert await run.rows("u") == [(None,)]


async def test_a_wrong_insert_keeps_nothing(run, t):
    for text, state in (
        ("VALUES (1, 1, 'a', 1)", "42601"),
        ("SELECT 1, 1, 'a', 1", "42601"),
        ("(id, n) VALUES (1)", "42601"),
        ("(id, n) SELECT 1", "42601"),
        ("VALUES (1), (2, 2)", "42601"),
        ("(id, nothing) VALUES (1, 1)", "42703"),
        ("(id, ID) VALUES (1, 1)", "42701"),
        ("VALUES (1), (NULL)", "23502"),
        ("(n) VALUES (1)", "23502"),
        ("SELECT nullif(range, 30000) FROM range(40000)", "23502"),
        ("VALUES (1, 1, 'a'), (2, 2, 'abcd')", "22001"),
        ("VALUES (1, '1.5')", "22P02"),
        ("VALUES (1, 'one')", "22P02"),
        ("VALUES (1, 2147483648)", "22003"),
    ):
        await run.fails(f"INSERT INTO t {text}", state)
    assert await run.rows("t") == []


async def test_what_a_column_cannot_hold_is_refused(run):
    await run("CREATE TABLE t (day DATE, codes VARCHAR(2)[], bytes VARBINARY(1))")
    await run.fails("INSERT INTO t (day) VALUES ('infinity')", "22008")
    await run.fails("INSERT INTO t (codes) VALUES (['abc'])", "22001")
    await run.fails("INSERT INTO t (bytes) VALUES (?)", "22001", parameters=[b"ab"])


async def test_values_are_assigned_one_by_one_as_in_postgresql(run):
    await run(
        "CREATE TABLE t (id BIGINT, d DECIMAL(5, 2), s VARCHAR(3), ts TIMESTAMP(0), tz TIMESTAMPTZ(3), t TIME(0))"
    )
    await run(
        """INSERT INTO t VALUES
        (2.5, 1.005, 'ab    ', '1960-01-01 00:00:00.5', '2024-07-01 12:00:00.0005', '10:00:00.5'),
        (9007199254740993, 1e0, 1, DATE '2024-01-02', '2024-07-01 12:00:00+00:00', '23:59:59.9'),
        (0e0, '-7', 2.5, NULL, NULL, NULL)""",
        time_zone="Europe/Berlin",
    )
    morning = datetime(2024, 7, 1, 10, 0, 0, 1000, UTC)
    noon = datetime(2024, 7, 1, 12, tzinfo=UTC)
    assert await run.rows("t") == [
        (0, Decimal(-7), "2.5", None, None, None),
        (3, Decimal("1.01"), "ab ", datetime(1960, 1, 1, 0, 0, 1), morning, time(10, 0, 1)),
        (9007199254740993, Decimal(1), "1", datetime(2024, 1, 2), noon, time(23, 59, 59)),
    ]


async def test_plain_constants_take_no_query_and_mean_what_they_do_in_one(run, monkeypatch):
    moment = datetime(2024, 2, 29, 1, 2, 3, 4)
    cells = [
        ("SMALLINT", "-32768", None),
        ("BIGINT", "CAST(? AS INT)", 7),
        ("INT", "'12'", None),
        ("DOUBLE", "0.1", None),
        ("DOUBLE", "?", float("inf")),
        ("FLOAT", "?::DOUBLE", 0.1),
        ("DECIMAL(38, 2)", "?", Decimal("123456789012345678901234567890123456.7")),
        ("DECIMAL(5, 2)", "'1.50'::DECIMAL(4, 1)", None),
        ("TEXT", "'it''s; -- $1 ?'", None),
        ("VARCHAR(2)", "(?)", "é😀"),
        ("BLOB", "?", b"\x00\xff"),
        ("BOOLEAN", "TRUE", None),
        ("DATE", "DATE '2024-02-29'", None),
        ("DATE", "?", date(1, 1, 1)),
        ("TIMESTAMP", "?", moment),
        ("TIMESTAMP", "'2024-02-29T01:02:03.5'::timestamp", None),
        ("TIMESTAMPTZ", "'2024-02-29 01:02:03-05:30'", None),
        ("TIMESTAMPTZ", "CAST(? AS TIMESTAMPTZ)", moment.replace(tzinfo=UTC)),
        ("BOOLEAN", "CAST('False' AS BOOLEAN)", None),
        ("DOUBLE", "CAST(CAST('-1.5e-3' AS FLOAT) AS DOUBLE)", None),
        ("DOUBLE", "2.5E+10", None),
        ("TIME", "CAST('01:02:03.25' AS TIME)", None),
        ("INT[]", "NULL", None),
        ("INT", "DEFAULT", None),
    ]
    await run(f"CREATE TABLE t ({', '.join(f'c{at} {cell[0]}' for at, cell in enumerate(cells))})")
    values = ", ".join(text for _, text, _ in cells)
    parameters = [value for _, text, value in cells if value is not None]
    await run(f"INSERT INTO t SELECT {values.replace('DEFAULT', 'NULL')}", parameters)
    with monkeypatch.context() as patch:
        patch.delattr(Queries, "open")
        await run(f"INSERT INTO t VALUES ({values})", parameters)
    selected, plain = await run.rows("t")
    assert selected == plain


async def test_thousands_of_rows_keep_their_order(run, t):
    rows = ", ".join(f"({n % 1000}, ?{' + 0' if n % 3 else ''}, 'a')" for n in range(2000))
    assert (await run(f"INSERT INTO t VALUES {rows}", range(2000))).count == 2000
    assert await run.rows("t") == [(n, 1000 + n, "a") for n in range(1000)]


async def test_all_rows_of_values_have_one_time_and_random_numbers_of_their_own(run):
    await run("CREATE TABLE t (moment TIMESTAMPTZ, chance DOUBLE)")
    await run(f"INSERT INTO t VALUES {'(now(), random()), ' * 1000}(NULL, 2)")
    assert (await run("SELECT count(DISTINCT moment), count(DISTINCT chance) FROM t")).rows == [(1, 1001)]


async def test_a_plain_insert_is_merged_by_the_tables_engine(run):
    options = "'merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum'"
    await run(f"CREATE TABLE t (id INT PRIMARY KEY, n INT) WITH ({options})")
    assert (await run("INSERT INTO t VALUES (1, 2), (1, 3) RETURNING t.id AS key")).rows == [(1,), (1,)]
    await run.fails("INSERT INTO t VALUES (1, 4) RETURNING n", "0A000", "merges rows")
    assert await run.rows("t") == [(1, 5)]


async def test_copy_writes_all_of_its_rows_or_none(run, sql, t):
    async def batches(*ids):
        for number in ids:
            yield pa.record_batch({"s": ["a"], "id": pa.array([number], pa.int32())})

    assert (await sql.copy_schema(("t",), ["S", "id"], WRITER)).names == ["s", "id"]
    assert await sql.copy_in(("t",), batches(1, 2), WRITER) == 2
    with pytest.raises(Exception, match="NOT NULL") as raised:
        await sql.copy_in(("t",), batches(3, None), WRITER)
    assert raised.value.sqlstate == "23502"
    assert await run.rows("t") == [(1, None, "a"), (2, None, "a")]
