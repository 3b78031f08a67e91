"""Clients list and describe tables."""

import adbc_driver_postgresql.dbapi
import asyncpg
import pandas as pd
import pyarrow as pa
import pytest
import sqlalchemy as sa
from psycopg.types import TypeInfo

from tests.support.twins import ODD_COLUMN

pytestmark = pytest.mark.sql

ORDERS = ["id", "customer", "total", "placed", "tags"]


@pytest.fixture(params=[None, "18"], ids=["installed", "18"])
def psql(request, twin):
    """Gives the lines that a command prints, with `|` between their fields."""
    return lambda command: twin.psql(command, version=request.param).splitlines()


def test_psql_lists_tables_indexes_and_schemas(psql):
    assert psql(r"\dt")[2:-1] == ["default|events|table|rtd", "default|orders|table|rtd"]
    assert psql(r"\d")[2:-1] == psql(r"\dt")[2:-1]
    assert psql(r"\dt shop.l*")[2:-1] == ["shop|lines|table|rtd"]
    assert psql(r"\dt+ shop.kinds")[2].startswith("shop|kinds|table|rtd|permanent|heap|")
    assert psql(r"\di")[2:-1] == ["default|orders_pkey|index|rtd|orders"]
    assert psql(r"\dn")[2:-1] == ["Büro|rtd", "default|rtd", "shop|rtd"]
    assert psql(r"\dp orders")[2:-1] == ["default|orders|table|||"]


def test_psql_describes_a_table(psql):
    assert psql(r"\d orders") == [
        'Table "default.orders"',
        "Column|Type|Collation|Nullable|Default",
        "id|bigint||not null|",
        "customer|character varying(20)||not null|",
        "total|numeric(10,2)|||",
        "placed|timestamp with time zone|||",
        "tags|text[]|||",
        "Indexes:",
        '    "orders_pkey" PRIMARY KEY, btree (id)',
    ]
    assert psql(r'\d+ "Büro"."Odd-Name"')[2:] == [
        "Key|integer||not null||plain|||",
        f"{ODD_COLUMN}|text||||extended|||it's",
        "Indexes:",
        '    "Odd-Name_pkey" PRIMARY KEY, btree ("Key")',
        "Access method: heap",
    ]
    assert psql(r"\d shop.lines_pkey")[2:] == [
        'order|bigint|yes|"order"',
        "line|integer|yes|line",
        'primary key, btree, for table "shop.lines"',
    ]


def test_psql_lists_the_database_and_the_user(psql):
    assert psql(r"\l rtd")[2].startswith("rtd|rtd|UTF8|")
    assert "|pg_default|" in psql(r"\l+ rtd")[2]
    assert psql(r"\du rtd")[2].startswith("rtd|")
    assert psql(r"\dconfig TimeZone")[2] == "TimeZone|UTC"
    assert "rtd" in "".join(psql(r"\conninfo"))


def test_psql_finds_nothing_of_other_kinds(psql):
    commands = [rf"\d{kind}" for kind in ("v", "m", "s", "E", "f", "a", "T+", "D", "x none", "y", "dp")]
    assert [psql(command)[2:-1] for command in commands] == [[]] * len(commands)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy_inspects_and_reflects(twin, driver):
    engine = twin.engine(driver)
    with engine.connect() as connection:
        inspector = sa.inspect(connection)
        assert inspector.default_schema_name == "default"
        assert inspector.get_schema_names() == ["Büro", "default", "information_schema", "shop"]
        assert sorted(inspector.get_table_names()) == ["events", "orders"]
        assert inspector.get_view_names() == inspector.get_sequence_names() == []
        assert [inspector.has_table(name) for name in ("orders", "lines", "it's")] == [True, False, False]
        metadata = sa.MetaData()
        for schema in (None, "shop", "Büro"):
            metadata.reflect(connection, schema=schema)
        assert list(pd.read_sql_table("orders", connection)) == ORDERS
    orders = metadata.tables["orders"]
    assert [(column.type.compile(engine.dialect), column.nullable, column.comment) for column in orders.c] == [
        ("BIGINT", False, "The number on the receipt"),
        ("VARCHAR(20)", False, None),
        ("NUMERIC(10, 2)", True, "In euros"),
        ("TIMESTAMP WITH TIME ZONE", True, None),
        ("TEXT[]", True, None),
    ]
    lines = metadata.tables["shop.lines"]
    assert (lines.primary_key.name, lines.primary_key.columns.keys()) == ("lines_pkey", ["order", "line"])
    assert lines.indexes == lines.foreign_keys == set()
    assert not metadata.tables["events"].primary_key.columns
    assert metadata.tables["Büro.Odd-Name"].c.keys() == ["Key", ODD_COLUMN]


def test_jdbc_gives_metadata(twin, java):
    found = java(twin, "describe")
    assert found["session"] == ["rtd", "default", 63]
    assert found["schemas"] == [["Büro"], ["default"], ["information_schema"], ["pg_catalog"], ["shop"]]
    assert found["tables"] == [
        ["Büro", "Odd-Name", "TABLE"],
        ["default", "events", "TABLE"],
        ["default", "orders", "TABLE"],
        ["shop", "kinds", "TABLE"],
        ["shop", "lines", "TABLE"],
    ]
    assert found["columns"] == [
        ["id", "int8", 19, "NO", "The number on the receipt"],
        ["customer", "varchar", 20, "NO", None],
        ["total", "numeric", 10, "YES", "In euros"],
        ["placed", "timestamptz", 35, "YES", None],
        ["tags", "_text", 2**31 - 1, "YES", None],
    ]
    assert [code for (code,) in found["kinds"]] == [-7, 5, 5, 7, 1, -2, 91, 92, 2003, 2003, 1111]
    assert found["key"] == [["order", 1, "lines_pkey"], ["line", 2, "lines_pkey"]]
    assert found["identifier"] == [["id"]]
    assert found["index"] == [["lines_pkey", False, "order", "A"], ["lines_pkey", False, "line", "A"]]
    assert ["rtd", "INSERT"] in found["privileges"]
    assert {("int8", -5), ("_uuid", 2003), ("jsonb", 1111)} <= set(map(tuple, found["types"]))
    assert "ilike" in found["keywords"]
    assert found["nothing"] == [[]] * 5
    assert [row[1:] for row in found["result"][:3]] == [["int8", 0], ["varchar", 0], ["numeric", 2]]
    assert found["array"] == ["8a6e0804-2bd0-4672-b79d-d97027f9071a"]


def test_adbc_gives_objects_and_schemas(twin):
    with adbc_driver_postgresql.dbapi.connect(twin.url) as connection:
        assert connection.adbc_current_db_schema == "default"
        (catalog,) = connection.adbc_get_objects(catalog_filter="rtd").read_all().to_pylist()
        schema = connection.adbc_get_table_schema("orders")
        odd = connection.adbc_get_table_schema("Odd-Name", db_schema_filter="Büro")
    tables = {
        (one["db_schema_name"], table["table_name"]): table
        for one in catalog["catalog_db_schemas"]
        for table in one["db_schema_tables"]
    }
    assert len(tables) == 5
    columns = sorted(tables["default", "orders"]["table_columns"], key=lambda column: column["ordinal_position"])
    assert [column["column_name"] for column in columns] == ORDERS
    assert columns[2]["remarks"] == "In euros"
    (key,) = tables["shop", "lines"]["table_constraints"]
    assert (key["constraint_type"], sorted(key["constraint_column_names"])) == ("PRIMARY KEY", ["line", "order"])
    assert schema.names == ORDERS
    assert [schema.types[at] for at in (0, 3, 4)] == [pa.int64(), pa.timestamp("us", "UTC"), pa.list_(pa.string())]
    assert odd.names == ["Key", ODD_COLUMN]


async def test_asyncpg_looks_up_array_types_and_resets_a_pooled_session(twin):
    async with asyncpg.create_pool(twin.url, min_size=1, max_size=1) as pool, pool.acquire() as connection:
        statement = await connection.prepare("SELECT amounts, days FROM shop.kinds")
        assert [column.type.name for column in statement.get_attributes()] == ["numeric[]", "date[]"]


def test_psycopg_fetches_a_type(twin):
    with twin.connect() as connection:
        found = TypeInfo.fetch(connection, "bigint")
        assert (found.name, found.oid, found.array_oid, found.regtype) == ("int8", 20, 1016, "bigint")
        assert TypeInfo.fetch(connection, "hstore") is None
