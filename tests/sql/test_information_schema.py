"""The `information_schema` of DuckDB's dialect lists what the caller may read."""

import pytest

from rtd.access import Grant, Rule, Scope
from rtd.errors import NotFoundError
from rtd.sql import Caller, Statement


@pytest.fixture(autouse=True)
async def tables(db):
    columns = {"line": "INT", "order": "BIGINT", "price": "DECIMAL(10, 2)", "tags": "MAP<STRING, INT NOT NULL>"}
    await db.create_table("shop.Lines", columns, primary_key=["order", "line"])
    await db.create_table("shop.Lines_pkey", {"code": "VARCHAR(5) NOT NULL"})


async def test_databases_are_schemas_and_the_default_one_always_exists(ask):
    assert await ask("SELECT schema_name FROM information_schema.schemata ORDER BY 1") == [("default",), ("shop",)]
    assert await ask("SELECT * FROM INFORMATION_SCHEMA.TABLES ORDER BY table_name") == [
        ("rtd", "shop", "Lines", "BASE TABLE"),
        ("rtd", "shop", "Lines_pkey", "BASE TABLE"),
    ]


async def test_columns_have_rtds_types(ask):
    assert await ask(
        "SELECT column_name, data_type, is_nullable, numeric_scale, character_maximum_length "
        "FROM information_schema.columns ORDER BY table_name, ordinal_position"
    ) == [
        ("line", "INT", "NO", None, None),
        ("order", "BIGINT", "NO", None, None),
        ("price", "DECIMAL(10, 2)", "YES", 2, None),
        ("tags", "MAP<STRING, INT NOT NULL>", "YES", None, None),
        ("code", "VARCHAR(5)", "NO", None, 5),
    ]


async def test_a_key_has_its_columns_in_order_and_a_name_that_no_table_has(ask):
    assert await ask(
        "SELECT constraint_name, constraint_type, column_name FROM information_schema.table_constraints "
        "NATURAL JOIN information_schema.key_column_usage ORDER BY ordinal_position"
    ) == [("Lines_pkey1", "PRIMARY KEY", "order"), ("Lines_pkey1", "PRIMARY KEY", "line")]


@pytest.mark.parametrize("view", ["schemata", "tables", "columns", "table_constraints", "key_column_usage"])
async def test_a_hidden_table_and_its_database_show_nowhere(sql, view):
    caller = Caller(Grant((Rule(Scope.READ, "other"),)))
    async with sql.run(Statement(f"FROM information_schema.{view}"), caller) as result:
        rows = [row async for batch in result.rows for row in batch.to_pylist()]
    assert rows == ([{"catalog_name": "rtd", "schema_name": "default"}] if view == "schemata" else [])


async def test_duckdbs_own_views_stay_out_of_reach(ask):
    with pytest.raises(NotFoundError, match="character_sets"):
        await ask("FROM information_schema.character_sets")
