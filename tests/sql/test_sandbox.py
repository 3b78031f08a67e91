"""A query reads rtd's tables, and reaches nothing else."""

import duckdb
import pytest

import rtd
from rtd.sql.sandbox import Sandbox, Setup
from rtd.sql.statement import DUCKDB
from tests.support.proxy import FaultProxy, answer

REACHES = [
    "from read_csv('{secret}')",
    "from read_text('{secret}')",
    "from '{secret}'",
    "from glob('{folder}/*')",
    "from read_csv('{url}/x.csv')",
    "copy (select 1) to '{folder}/out.csv'",
    "attach '{folder}/out.db'",
    "load '{folder}/x.duckdb_extension'",
    "set enable_external_access = true",
    "set memory_limit = '100GB'",
]
OTHER_STATEMENTS = [
    "",
    "select 1; select 2",
    "create table t as select 1",
    "delete from orders",
    "with gone as (delete from orders returning id) from gone",
    "pragma database_list",
    "explain analyze select 1",
    "show tables",
    "from query('select 1')",
    "from json_execute_serialized_sql(json_serialize_sql('select 1'))",
    "select json_serialize_plan('select 1')",
    "from enable_logging()",
    "from duckdb_settings()",
    "from pg_settings",
    "from information_schema.character_sets",
    "select (select max(value) from pg_catalog.pg_settings)",
    "with pg_settings as (from pg_settings) from pg_settings",
    "with a as (from pg_settings), pg_settings as (select 1) from a",
    "with recursive pg_settings as (from pg_settings union all from pg_settings) from pg_settings limit 1",
    "from (with pg_settings as (select 1) from pg_settings), pg_settings",
    "select CURRENT_SETTING('temp_directory')",
    "select ('temp_directory').current_setting()",
    "table pg_catalog.pg_settings",
    "describe duckdb_views",
    "from system.main.duckdb_views",
    "from temp.main.orders, orders",
    "select get_block_size('memory')",
    "from orders at (version => (select count(*) from pg_settings))",
    "from orders at (version => current_setting('threads'))",
]


@pytest.fixture
def reaches(tmp_path):
    """Queries that aim at a file and a server of this test's. Afterwards, neither has been touched."""
    folder = tmp_path / "private"
    folder.mkdir()
    (folder / "secret.csv").write_text("a\nhidden\n")
    with FaultProxy("http://unused") as server:
        server.inject(answer(404), times=None)
        yield [query.format(secret=folder / "secret.csv", folder=folder, url=server.endpoint) for query in REACHES]
        assert not server.requests
    assert [path.name for path in folder.iterdir()] == ["secret.csv"]


async def test_anything_but_one_select_over_tables_is_refused(orders, ask, reaches):
    for query in reaches + OTHER_STATEMENTS:
        with pytest.raises((rtd.InvalidInputError, rtd.NotFoundError)):
            print(query, await ask(query))
    assert await ask("select count(*) from orders, unnest([1, 2])") == [(2000,)]


def test_duckdb_itself_is_locked_behind_the_screen(tmp_path, reaches):
    sandbox = Sandbox(Setup(DUCKDB, "UTC", 64 << 20, 1, tmp_path / "spill", 1 << 20))
    for query in reaches:
        with pytest.raises(duckdb.Error, match=r"disabled|locked|httpfs"):
            sandbox.open().cursor().execute(query)
    sandbox.close()
