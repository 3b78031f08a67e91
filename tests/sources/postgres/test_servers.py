"""Servers and databases that are set up in unusual ways."""

from contextlib import contextmanager
from operator import itemgetter

import pytest

from tests.sources.postgres.conftest import new_database, open_mirror
from tests.support.daemon import eventually
from tests.support.postgres import Postgres

TABLE = "CREATE TABLE {0} (id int PRIMARY KEY, note text); INSERT INTO {0} VALUES (1, 'é')"


@contextmanager
def mirror_in(encoding, postgres, folder):
    options = f"TEMPLATE template0 ENCODING {encoding}"
    with new_database(postgres, options) as database, open_mirror(postgres, database, folder) as mirror:
        yield mirror


@pytest.mark.parametrize(("encoding", "copies"), [("SQL_ASCII", 1), ("WIN1252", 2)])
def test_text_with_no_equal_in_utf8_stops_no_other_table(postgres, tmp_path, encoding, copies):
    with mirror_in(encoding, postgres, tmp_path) as mirror:
        mirror.sql(f"{TABLE.format('good')}; {TABLE.format('bad')}")
        mirror.start("good", "bad")
        mirror.sql(r"INSERT INTO bad VALUES (2, E'\x81'); INSERT INTO good VALUES (2, 'ü')")
        assert len(mirror.check("public.good")) == 2
        mirror.trouble("public.bad", "0x81")
        mirror.sql("UPDATE bad SET note = 'ö' WHERE id = 2")
        assert len(mirror.check("public.bad")) == 2
        assert mirror.copies("public.good") == copies


def test_the_defaults_of_a_database_change_nothing(mirror, database):
    mirror.sql(r"""CREATE TABLE "a\b" (id int PRIMARY KEY, "null" text[], page xml)""")
    mirror.sql(r"""INSERT INTO "a\b" VALUES (1, ARRAY[NULL, 'NULL', '\'], 'text <b/>')""")
    for setting in (
        "array_nulls = off",
        "standard_conforming_strings = off",
        "quote_all_identifiers = on",
        "xmloption = document",
        "synchronous_commit = off",
        "default_transaction_isolation = serializable",
        "default_transaction_deferrable = on",
        "default_transaction_read_only = on",
    ):
        mirror.sql(f"ALTER DATABASE {database} SET {setting}")
    mirror.start(r"public.a\b=public.t")
    mirror.sql(r'INSERT INTO "a\b" SELECT 2, "null", page FROM "a\b"')
    mirror.settle()
    expected = [{"id": number, "null": [None, "NULL", "\\"], "page": "text <b/>"} for number in (1, 2)]
    assert sorted(mirror.http.get("/v1/tables/public.t/rows").rows, key=itemgetter("id")) == expected


def test_a_table_of_another_access_method_is_not_published(mirror):
    mirror.sql("""
        CREATE FUNCTION columnar(internal) RETURNS table_am_handler LANGUAGE internal AS 'heap_tableam_handler';
        CREATE ACCESS METHOD columnar TYPE TABLE HANDLER columnar;
        CREATE ACCESS METHOD alias TYPE TABLE HANDLER heap_tableam_handler;
        CREATE TABLE other (id int PRIMARY KEY) USING columnar; CREATE TABLE plain (id int PRIMARY KEY) USING alias
    """)
    assert "access method" in mirror.start(schemas=["public"])["stale"]["public.other"]
    mirror.check("public.plain")
    assert mirror.sql("SELECT tablename FROM pg_publication_tables").fetchall() == [("plain",)]


def test_a_role_that_keeps_no_statistics_makes_a_table_without_an_identity_stale(mirror, database):
    mirror.sql(f"CREATE TABLE t (n int); CREATE ROLE {database}_loader")
    mirror.start("t")
    mirror.sql(f"ALTER ROLE {database}_loader IN DATABASE {database} SET track_counts = 'False'")
    mirror.trouble("public.t", "track_counts")


def test_rows_that_were_replicated_from_another_server_are_mirrored(mirror, database):
    mirror.sql(TABLE.format("t"))
    mirror.start("t")
    mirror.sql(f"SELECT pg_replication_origin_create('{database}'), pg_replication_origin_session_setup('{database}')")
    mirror.sql("INSERT INTO t VALUES (2, 'replicated')")
    assert len(mirror.check("public.t")) == 2


def test_a_stream_that_waits_for_a_standby_shows_its_lag(postgres, tmp_path):
    if postgres.version < 17:
        pytest.skip("failover slots need PostgreSQL 17; `make test-mirror` runs this")
    with Postgres(fsync="off") as server, open_mirror(server, "postgres", tmp_path) as mirror:
        mirror.sql(TABLE.format("t"))
        mirror.start("t")
        mirror.sql("SELECT pg_create_physical_replication_slot('absent', true)")
        mirror.sql("ALTER SYSTEM SET synchronized_standby_slots = absent")
        mirror.sql("SELECT pg_reload_conf()")
        eventually(lambda: mirror.sql("SHOW synchronized_standby_slots").fetchone() == ("absent",))
        mirror.sql("INSERT INTO t VALUES (2, 'held back')")
        eventually(lambda: (mirror.describe()["lag_s"] or 0) > 1)
        mirror.sql("ALTER SYSTEM RESET synchronized_standby_slots")
        mirror.sql("SELECT pg_reload_conf()")
        assert len(mirror.check("public.t")) == 2
        eventually(lambda: mirror.describe()["lag_s"] == 0)
