"""Clients write every type exactly, and are told how many rows they changed."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import adbc_driver_postgresql.dbapi
import asyncpg
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
import sqlalchemy as sa
from psycopg.types.json import Json
from sqlalchemy import orm
from sqlalchemy.dialects import postgresql

from tests.pgwire.clients.samples import KINDS, NAMES, ROWS, TEXTS, assert_exact, sample_table, with_json_as

pytestmark = pytest.mark.sql

DRIVERS = ["psycopg", "psycopg2"]
CREATE = "CREATE TABLE stock (id int PRIMARY KEY, count int)"
UPSERT = "INSERT INTO stock VALUES ({}, {}) ON CONFLICT (id) DO UPDATE SET count = stock.count + excluded.count"
DELIVERIES = [(1, 10), (2, 10), (3, 10), (1, 10)]
STOCK = [(1, 20), (3, 11), (4, 11)]
"""What is left after the deliveries, a COPY of (4, 10), one more for each key above 2, and the deletion of key 2."""


@pytest.fixture(scope="module")
def samples(twin):
    with sample_table(twin, "samples", filled=True):
        yield


@pytest.fixture
def copies(twin):
    """An empty table like the samples'. It gives a function that reads the rows."""
    with sample_table(twin, "copies", filled=False):
        yield lambda: read(twin, "copies")


@pytest.fixture
def stock(twin):
    """Gives a function that reads the table `stock`, which the test creates."""
    yield lambda: read(twin, "stock")
    with twin.connect() as connection:
        connection.execute("DROP TABLE IF EXISTS stock")


def read(twin, table):
    with twin.connect() as connection:
        return connection.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall()


def insert_with(mark):
    return f"INSERT INTO copies VALUES ({', '.join(mark.format(at + 1) for at in range(len(NAMES)))})"


def test_psql_writes_each_type_as_a_literal(twin, copies):
    def literal(text):
        return "NULL" if text is None else "'" + text.replace("'", "''") + "'"

    values = ", ".join(f"({', '.join(map(literal, row))})" for row in TEXTS)
    assert twin.psql(f"INSERT INTO copies VALUES {values}") == "INSERT 0 4\n"
    assert_exact(copies())


@pytest.mark.parametrize("form", ["text", "csv", "binary"])
def test_psql_copies_each_type_through_a_file(twin, samples, copies, tmp_path, form):
    file = f"'{tmp_path / 'rows'}' (FORMAT {form})"
    assert twin.psql(rf"\copy samples TO {file}", rf"\copy copies FROM {file}") == "COPY 4\nCOPY 4\n"
    assert_exact(copies())


def test_psql_changes_rows(twin, stock):
    changes = [
        "COPY stock FROM STDIN",
        "UPDATE stock SET count = count + 1 WHERE id > 2",
        "DELETE FROM stock WHERE id = 2",
    ]
    printed = twin.psql(CREATE, *(UPSERT.format(*row) for row in DELIVERIES), *changes, input="4\t10\n")
    assert printed.splitlines() == ["CREATE TABLE", *["INSERT 0 1"] * 4, "COPY 1", "UPDATE 2", "DELETE 1"]
    assert stock() == STOCK


@pytest.mark.parametrize("mark", ["%s", "%t", "%b"])
def test_psycopg_writes_each_type_as_a_parameter(twin, copies, mark):
    with psycopg.connect(twin.url) as connection, connection.cursor() as cursor:
        cursor.executemany(insert_with(mark), with_json_as(lambda text: Json(json.loads(text))))
        assert cursor.rowcount == 4
    assert_exact(copies())


def test_psycopg_changes_rows(twin, stock):
    with psycopg.connect(twin.url) as connection, connection.cursor() as cursor:
        cursor.execute(CREATE)
        cursor.executemany(UPSERT.format("%s", "%s"), DELIVERIES)
        assert cursor.rowcount == 4
        with cursor.copy("COPY stock FROM STDIN") as copy:
            copy.write_row((4, 10))
        assert cursor.rowcount == 1
        assert cursor.execute("UPDATE stock SET count = count + 1 WHERE id > %s", [2]).rowcount == 2
        assert cursor.execute("DELETE FROM stock WHERE id = ANY(%s) RETURNING *", [[2, 9]]).fetchall() == [(2, 10)]
    assert stock() == STOCK


async def test_asyncpg_writes_each_type_as_a_parameter_and_by_copy(twin, copies):
    async with asyncpg.create_pool(twin.url, min_size=1, max_size=1) as pool:
        await pool.executemany(insert_with("${}"), with_json_as(str))
        assert_exact(copies())
        await pool.execute("TRUNCATE copies")
        assert await pool.copy_records_to_table("copies", records=with_json_as(str)) == "COPY 4"
        assert_exact(copies())


async def test_asyncpg_changes_rows(twin, stock):
    async with asyncpg.create_pool(twin.url, min_size=1, max_size=1) as pool:
        await pool.execute(CREATE)
        await pool.executemany(UPSERT.format("$1", "$2"), DELIVERIES)
        assert await pool.copy_records_to_table("stock", records=[(10, 4)], columns=["count", "id"]) == "COPY 1"
        assert await pool.execute("UPDATE stock SET count = count + $1 WHERE id > $2", 1, 2) == "UPDATE 2"
        assert await pool.execute("DELETE FROM stock WHERE id = ANY($1)", [2, 9]) == "DELETE 1"
    assert stock() == STOCK


@pytest.mark.parametrize("driver", DRIVERS)
def test_sqlalchemy_writes_each_type_into_a_reflected_table(twin, copies, driver):
    with twin.engine(driver).begin() as connection:
        table = sa.Table("copies", sa.MetaData(), autoload_with=connection)
        for kind in KINDS:
            table.c[kind.name].type.none_as_null = True
        connection.execute(table.insert(), [dict(zip(NAMES, row, strict=True)) for row in ROWS])
    assert_exact(copies())


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_orm_of_sqlalchemy_changes_rows(twin, stock, driver):
    class Base(orm.DeclarativeBase):
        pass

    class Item(Base):
        __tablename__ = "stock"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True, autoincrement=False)
        count: orm.Mapped[int]

    engine = twin.engine(driver)
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add_all(Item(id=key, count=10) for key in (1, 2, 3))
        session.commit()
        insert = postgresql.insert(Item).values([{"id": 1, "count": 10}, {"id": 4, "count": 10}])
        added = {"count": Item.count + insert.excluded["count"]}
        session.execute(insert.on_conflict_do_update(index_elements=["id"], set_=added))
        for item in session.scalars(sa.select(Item).where(Item.id.in_([3, 4]))):
            item.count += 1
        session.delete(session.get(Item, 2))
        session.commit()
    assert stock() == STOCK


@pytest.mark.parametrize(("driver", "method"), [("psycopg", None), ("psycopg2", None), ("psycopg", "multi")])
def test_pandas_creates_appends_to_and_replaces_a_table(twin, stock, driver, method):
    frame = pd.DataFrame(
        {
            "Big": [2**63 - 1, -1],
            "some": pd.array([None, 7], "Int32"),
            "ratio": [0.1 + 0.2, None],
            "flag": [True, False],
            "the note": ["it's 100%", None],
            "at": pd.to_datetime(["2024-02-29 12:00:00.000001", None]),
            "instant": pd.to_datetime([None, "1969-12-31 23:59:59.999999"], utc=True),
            "day": [date(2024, 2, 29), None],
            "clock": [None, time(1, 2, 3, 4000)],
        }
    )
    engine = twin.engine(driver)
    frame.to_sql("stock", engine, method=method)
    frame.set_axis([2, 3]).to_sql("stock", engine, if_exists="append", method=method)
    found = pd.read_sql("SELECT * FROM stock ORDER BY index", engine, index_col="index").astype({"some": "Int32"})
    pd.testing.assert_frame_equal(
        found, pd.concat([frame, frame], ignore_index=True), check_exact=True, check_names=False
    )
    frame[["flag"]].to_sql("stock", engine, schema="default", if_exists="replace", index=False, method=method)
    assert stock() == [(False,), (True,)]


def test_jdbc_writes_each_type_in_batches(twin, samples, copies, java):
    assert java(twin, "copy") == [0, 4, 4, 4, 4, 4]
    assert_exact(copies())


def test_jdbc_changes_rows(twin, stock, java):
    assert java(twin, "change") == [4, 1, 2, [[11], [11]], 1]
    assert stock() == STOCK


def test_adbc_ingests_each_type(twin, samples, copies):
    with adbc_driver_postgresql.dbapi.connect(twin.url) as connection, connection.cursor() as cursor:
        cursor.execute("SELECT * FROM samples ORDER BY id")
        table = cursor.fetch_arrow_table()
        # ADBC reads numerics as text, but writes only decimals into them.
        for kind in KINDS:
            if kind.postgres_type.startswith("numeric"):
                table = table.set_column(NAMES.index(kind.name), kind.name, pa.array(kind.values))
        assert cursor.adbc_ingest("copies", table, mode="append") == 4
        connection.commit()
    assert_exact(copies())


def test_adbc_creates_and_replaces_a_table_and_binds_each_type(twin, stock):
    row = (1, True, 1.5, "é", b"\0", Decimal("-1.25"), date(1969, 12, 31), datetime(2024, 2, 29, tzinfo=UTC), [1, None])
    table = pa.table({f"c{at}": [value, None] for at, value in enumerate(row)})
    with adbc_driver_postgresql.dbapi.connect(twin.url) as connection, connection.cursor() as cursor:
        assert cursor.adbc_ingest("stock", pa.table({"old": [1]})) == 1
        assert cursor.adbc_ingest("stock", table, mode="replace") == 2
        assert cursor.adbc_ingest("stock", table[:1], mode="create_append") == 1
        cursor.executemany(f"INSERT INTO stock VALUES ({', '.join(f'${at + 1}' for at in range(len(row)))})", table)
        connection.commit()
    assert stock() == [row] * 3 + [(None,) * len(row)] * 2


def test_adbc_changes_rows(twin, stock):
    with adbc_driver_postgresql.dbapi.connect(twin.url) as connection, connection.cursor() as cursor:
        cursor.execute(CREATE)
        cursor.executemany(UPSERT.format("$1", "$2"), DELIVERIES)
        assert cursor.rowcount == 4
        assert (
            cursor.adbc_ingest(
                "stock", pa.table([pa.array([4], "int32"), pa.array([10], "int32")], ["id", "count"]), "append"
            )
            == 1
        )
        cursor.executemany("UPDATE stock SET count = count + 1 WHERE id > $1", [(2,)])
        assert cursor.rowcount == 2
        cursor.execute("DELETE FROM stock WHERE id = 2")
        connection.commit()
    assert stock() == STOCK
