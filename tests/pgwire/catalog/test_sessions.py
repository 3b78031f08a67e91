"""The catalog shows each session what its token may read, as it is now, and acts only when a statement runs."""

import asyncpg
import psycopg
import pytest
from psycopg import errors

from rtd.pgwire.catalog import scene
from rtd.pgwire.catalog.lookups import LOOKUPS
from rtd.pgwire.catalog.relations import RELATIONS
from rtd.sql.listing import ListedTable
from tests.support.daemon import running_server
from tests.support.http import Http
from tests.support.twins import TABLES, Column, Table, create_in_rtd

ADMIN = "a" * 16
CLERK = "c" * 16
SECRET = [Column("secret_column", "INT", "", "a secret comment")]
HIDDEN = [Table("secret", "plans", SECRET, ("secret_column",)), Table("shop", "secrets", SECRET)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "tokens").write_text(f"admin {ADMIN}\nread {CLERK} orders\nwrite {CLERK} shop.lines\n")
    with running_server(folder, postgres=True, tokens_file=folder / "tokens") as running:
        create_in_rtd(Http(running.url, token=ADMIN), TABLES)
        yield running


@pytest.fixture
def http(server):
    return Http(server.url, token=ADMIN)


@pytest.fixture
def admin(server):
    with psycopg.connect(server.postgres_url, password=ADMIN, autocommit=True) as connection:
        yield connection


@pytest.fixture
def clerk(server):
    with psycopg.connect(server.postgres_url, password=CLERK, autocommit=True) as connection:
        yield connection


def row(connection, text, *parameters):
    return connection.execute(f"SELECT {text}", parameters or None).fetchone()


def test_hidden_tables_change_nothing_that_a_limited_token_sees(http, admin, clerk):
    def everything():
        names = [*map(".".join, RELATIONS), *(f"pg_catalog.{lookup.name}" for lookup in LOOKUPS)]
        return {name: clerk.execute(f"SELECT * FROM {name}").fetchall() for name in names}

    before = everything()
    create_in_rtd(http, HIDDEN)
    http.post("/v1/tables/secret.plans/rows", json=[{"secret_column": 1}]).ok()
    assert everything() == before
    assert "secret" not in str(before)
    (oid,) = row(admin, "'secret.plans'::regclass::oid")
    probes = "{0}::regclass, pg_table_size({0}), col_description({0}, 1), has_table_privilege({0}, 'select')"
    assert row(admin, probes.format(oid))[::2] == ("secret.plans", "a secret comment")
    assert row(clerk, probes.format(oid)) == (str(oid), None, None, None)
    for name in ("secret.plans", "secret.absent"):
        with pytest.raises(errors.UndefinedTable, match=f'^relation "{name}" does not exist$'):
            row(clerk, "%s::regclass", name)


def test_privileges_are_those_of_the_token(admin, clerk):
    asked = """has_table_privilege('orders', 'select'), has_table_privilege('orders', 'insert'),
        has_table_privilege('shop.lines', 'delete'), has_schema_privilege('shop', 'create'),
        (SELECT relacl::text FROM pg_class WHERE relname = 'orders')"""
    assert row(clerk, asked) == (True, False, True, False, "{rtd=r/rtd}")
    assert row(admin, asked) == (True, True, True, True, None)


def test_a_prepared_query_sees_each_change_at_once(http, admin):
    def columns():
        query = "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass('fresh.t') ORDER BY attnum"
        return [name for (name,) in admin.execute(query, prepare=True)]

    assert columns() == []
    create_in_rtd(http, [Table("fresh", "t", [Column("a", "INT", ""), Column("b", "INT", "")])])
    assert columns() == ["a", "b"]
    assert row(admin, "pg_table_size('fresh.t')") == (0,)
    http.post("/v1/tables/fresh.t/rows", json=[{"a": 1}, {"a": 2}]).ok()
    assert row(admin, "n_live_tup, pg_table_size(relid) > 0 FROM pg_stat_user_tables WHERE relname = 't'") == (2, True)
    http.request("PATCH", "/v1/tables/fresh.t", json={"changes": [{"drop": "a"}]}).ok()
    assert columns() == ["b"]
    http.request("DELETE", "/v1/tables/fresh.t").ok()
    assert columns() == []
    assert row(admin, "to_regnamespace('fresh')") == (None,)


def test_a_kept_translation_holds_nothing_of_another_session(server):
    queries = ["current_user", "pg_get_userbyid(10)", "10::regrole", "rolname FROM pg_roles", "to_regrole('ann')"]
    for user, last in (("ann", "ann"), ("bob", None)):
        with psycopg.connect(server.postgres_url, user=user, password=ADMIN, autocommit=True) as connection:
            assert [row(connection, query)[0] for query in queries] == [user] * 4 + [last]


def test_an_oid_depends_on_the_name_alone(admin, clerk):
    assert row(admin, "'orders'::regclass::oid") == row(clerk, "'orders'::regclass::oid") == (30446788,)


def test_names_with_one_hash_get_oids_of_their_own(monkeypatch):
    monkeypatch.setattr(scene, "_SLOTS", 11)
    seen = scene.Scene(listed=tuple(ListedTable("default", f"t{number}", "") for number in range(10)))
    assert len({seen.schemas["default"], *(entry.oid + at for entry in seen.tables for at in range(3))}) == 31


async def test_set_config_acts_when_it_runs_and_not_when_it_is_described(server):
    current = "SELECT current_setting('application_name')"
    async with asyncpg.create_pool(server.postgres_url, password=ADMIN, min_size=1) as pool, pool.acquire() as session:
        await session.prepare("SELECT set_config('application_name', 'described', false)")
        rename = await session.prepare("SELECT set_config('application_name', $1, false)")
        assert await session.fetchval(current) == ""
        for name in ("first", "it's the second"):
            assert await rename.fetchval(name) == await session.fetchval(current) == name
        assert await session.fetch("SELECT set_config('application_name', 'never', false) WHERE false") == []
        assert await session.fetchval(current) == name


def test_a_session_sees_and_ends_only_those_with_its_token(server, admin, clerk):
    ending = "pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = %s"
    with psycopg.connect(server.postgres_url, password=ADMIN, autocommit=True) as other:
        (process_id,) = row(other, "pg_backend_pid()")
        assert row(clerk, ending, process_id) is None
        assert row(clerk, "pg_terminate_backend(%s)", process_id) == (False,)
        assert row(admin, "pg_cancel_backend(%s)", process_id) == (True,)
        assert row(admin, ending, process_id) == (True,)
        with pytest.raises(errors.OperationalError):
            row(other, "1")


def test_a_timeout_ends_a_sleep(admin):
    admin.execute("SET statement_timeout = 200")
    with pytest.raises(errors.QueryCanceled):
        row(admin, "pg_sleep(100)")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pg_advisory_lock(1)", "no advisory locks"),
        ("pg_try_advisory_xact_lock(1)", "no advisory locks"),
        ("1 WHERE pg_cancel_backend(1)", "can only be a column"),
        ("pg_cancel_backend(x) FROM generate_series(9000, 11000) x", "at most 1000 times"),
        ("'{orders}'::regclass[]", "cast each element"),
        ("relname" + "::regclass::text" * 20 + " FROM pg_class", "nest too deeply"),
        ("pg_read_file('x')", "pg_read_file"),
        ("* FROM pg_catalog.pg_prepared_xacts", "pg_prepared_xacts"),
        ("* FROM duckdb_tables()", "duckdb_tables"),
    ],
)
def test_what_the_catalog_lacks_is_refused_by_name(admin, text, message):
    with pytest.raises(psycopg.Error, match=message):
        row(admin, text)
