"""Clients read every type exactly."""

import json
from datetime import date, time
from decimal import Decimal

import adbc_driver_postgresql.dbapi
import asyncpg
import pandas as pd
import psycopg
import pytest
import sqlalchemy as sa

from tests.pgwire.clients.samples import KINDS, NAMES, ROWS, TEXTS, assert_exact, rows_of, sample_table, with_json_as

pytestmark = pytest.mark.sql

ALL = "SELECT * FROM samples ORDER BY id"


@pytest.fixture(scope="module", autouse=True)
def samples(twin):
    with sample_table(twin, "samples", filled=True):
        yield


def test_psql_prints_each_value(twin):
    printed = twin.psql(ALL, flags=["--tuples-only", "--field-separator=<>", "--record-separator=<;>", "--pset=null=∅"])
    rows = [row.split("<>") for row in printed.removesuffix("\n").split("<;>")]
    assert rows == [["∅" if text is None else text for text in row] for row in TEXTS]


@pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])
def test_psycopg_reads_before_and_after_it_prepares(twin, binary):
    with psycopg.connect(twin.url) as connection:
        for _ in range(connection.prepare_threshold + 2):
            cursor = connection.execute("SELECT * FROM samples WHERE id >= %s ORDER BY id", [0], binary=binary)
            assert_exact(cursor)
        with connection.cursor("named", binary=binary) as cursor:
            assert_exact(cursor.execute(ALL))


@pytest.mark.parametrize("form", ["text", "binary"])
def test_psycopg_copies_out(twin, form):
    with psycopg.connect(twin.url) as connection:
        oids = [column.type_code for column in connection.execute(ALL).description]
        with connection.cursor().copy(f"COPY ({ALL}) TO STDOUT (FORMAT {form})") as copy:
            copy.set_types(oids)
            assert_exact(copy.rows())


@pytest.mark.parametrize("mark", ["%t", "%b"])
def test_psycopg_finds_a_row_by_a_parameter_of_each_type(twin, mark):
    with twin.connect() as connection:
        for kind in [kind for kind in KINDS if not kind.is_json]:
            at = len(kind.cells) - 1
            # The driver chooses an array's type by its values, and PostgreSQL compares only arrays of one type.
            parameter = f"{mark}::{kind.postgres_type}" if kind.postgres_type.endswith("[]") else mark
            query = f"SELECT id FROM samples WHERE {kind.name} = {parameter}"
            assert psycopg.Cursor(connection).execute(query, [kind.values[at]]).fetchall() == [(at,)], kind.name


async def test_asyncpg_reads_through_a_pool_and_a_cursor(twin):
    async with asyncpg.create_pool(twin.url, min_size=2, max_size=2) as pool:
        for _ in range(3):
            assert_exact(await pool.fetch(ALL), with_json_as(str))
        async with pool.acquire() as connection, connection.transaction():
            assert_exact([row async for row in connection.cursor(ALL, prefetch=3)], with_json_as(str))


async def test_asyncpg_is_told_the_type_of_each_parameter(twin):
    async with asyncpg.create_pool(twin.url, min_size=1, max_size=1) as pool:
        for kind in [kind for kind in KINDS if not kind.is_json]:
            at = len(kind.cells) - 1
            found = await pool.fetch(f"SELECT id FROM samples WHERE {kind.name} = $1", kind.values[at])
            assert [row["id"] for row in found] == [at], kind.name


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy_and_pandas_read_a_reflected_table(twin, driver):
    with twin.engine(driver).connect() as connection:
        table = sa.Table("samples", sa.MetaData(), autoload_with=connection)
        in_order = table.select().order_by("id")
        assert_exact(connection.execute(in_order))
        streamed = connection.execute(in_order, execution_options={"yield_per": 3})
        assert_exact(streamed)
        frame = pd.read_sql(in_order.where(table.c.id < 3), connection, coerce_float=False)
    rows = frame.astype(object).to_numpy().tolist()
    plain = [[cell.to_pydatetime() if isinstance(cell, pd.Timestamp) else cell for cell in row] for row in rows]
    assert_exact(plain, ROWS[:3])


def test_jdbc_reads_in_text_in_binary_and_in_parts(twin, java):
    runs = java(twin, "read")
    assert len(runs) == 9
    for rows in runs:
        assert_exact([[*map(from_java, row, expected)] for row, expected in zip(rows, ROWS, strict=True)])


def from_java(text, like):
    """Parse what JdbcRows.java prints, as a value of the same class as another."""
    if text is None:
        return None
    if isinstance(text, list):
        return [from_java(item, other) for item, other in zip(text, like, strict=True)]
    if isinstance(like, date | time):
        return type(like).fromisoformat(text)
    return {bytes: bytes.fromhex, float: float, Decimal: Decimal, str: str}.get(type(like), json.loads)(text)


def test_adbc_reads_arrow(twin):
    def cells(kind):
        """ADBC gives numerics and JSON as text."""
        if kind.name == "prices":
            return [items and [item and str(item) for item in items] for items in kind.values]
        return kind.texts if kind.is_json or kind.postgres_type.startswith("numeric") else kind.values

    with adbc_driver_postgresql.dbapi.connect(twin.url) as connection, connection.cursor() as cursor:
        for query, parameters in [(ALL, None), ("SELECT * FROM samples WHERE id >= $1 ORDER BY id", [0])]:
            cursor.execute(query, parameters)
            table = cursor.fetch_arrow_table()
            assert table.schema.names == NAMES
            assert_exact([[*row.values()] for row in table.to_pylist()], rows_of(cells))
