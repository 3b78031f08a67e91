"""Which tables and columns a mirror has as they come and go, and how one table's trouble stays its own."""

import re
import shlex
from contextlib import suppress

import psycopg
import pyarrow.parquet as pq
import pytest

from tests.sources.postgres.commands import command_for
from tests.sources.postgres.conftest import open_mirror
from tests.support.daemon import eventually
from tests.support.postgres import mirrored

TABLE = "CREATE TABLE {0} (id int PRIMARY KEY, name text); INSERT INTO {0} VALUES (1, 'one')"
SECRET = "swordfish"


@pytest.fixture
def rtd(mirror, monkeypatch, capsys):
    return command_for(mirror.http, monkeypatch, capsys)


def create(mirror, *tables):
    mirror.sql("; ".join(map(TABLE.format, tables)))


def test_readers_see_the_old_rows_until_a_new_copy_is_whole(mirror, postgres, database):
    count = 60_000
    mirror.sql(f"CREATE TABLE t AS SELECT generate_series(1, {count}) id, 1 n; ALTER TABLE t ADD PRIMARY KEY (id)")
    mirror.start("t")
    seen = set()

    def has_new_rows():
        rows = mirrored(mirror.http, "public.t")
        seen.add((rows.num_rows, tuple(rows.column_names), tuple(rows["n"].unique().to_pylist())))
        return "flag" in rows.column_names

    with postgres.connect(database) as other, other.transaction():
        other.execute("SELECT pg_current_xact_id()")  # The copy waits for this transaction.
        mirror.sql("ALTER TABLE t ALTER n TYPE bigint USING n + 1, ADD flag boolean DEFAULT true")
        mirror.trouble("public.t", "it is being copied, since the type of column 'n' has changed")
        assert not has_new_rows()
    eventually(has_new_rows)
    assert seen == {(count, ("id", "n"), (1,)), (count, ("id", "n", "flag"), (2,))}
    mirror.check("public.t")


def test_each_trouble_is_one_tables_own_and_has_a_way_on(mirror, rtd, postgres, database):
    user = f"owner_{database}"
    tables = ("dropped", "unreadable", "reserved", "other")
    create(mirror, *tables)
    mirror.sql(f"CREATE ROLE {user} LOGIN REPLICATION PASSWORD 'open'; GRANT CREATE ON DATABASE {database} TO {user}")
    mirror.sql("; ".join(f"ALTER TABLE {table} OWNER TO {user}" for table in tables))
    mirror.url = postgres.url(database, user, "open")
    mirror.start(*tables)
    mirror.sql(f"""
        DROP TABLE dropped; ALTER TABLE reserved ADD _kind text;
        REVOKE SELECT ON unreadable FROM {user}; ALTER TABLE unreadable ADD flag boolean DEFAULT true
    """)
    dropped = mirror.trouble("public.dropped", "has been dropped")
    unreadable = mirror.trouble("public.unreadable", "may not read")
    reserved = mirror.trouble("public.reserved", "'_kind' is reserved; rename it")
    mirror.sql("INSERT INTO other VALUES (2)")
    assert mirror.check("public.other").num_rows == 2
    troubled = {f"public.{table}" for table in tables[:-1]}
    assert mirror.http.get("/readyz").ok()["problems"].keys() == troubled
    for table in troubled:
        assert mirrored(mirror.http, table).to_pylist() == [{"id": 1, "name": "one"}]

    mirror.sql(re.search(r"run (GRANT.*?)\. To stop", unreadable)[1])
    rtd(*shlex.split(re.search("`rtd (.*?)`", dropped)[1])).ok()
    rtd("mirror", "--name", "m", "--no-wait", *shlex.split(re.search(r"(--exclude \S+\._kind)", reserved)[1]))
    mirror.sql("INSERT INTO reserved VALUES (2, 'two', 'kind')")
    mirror.settle()
    mirror.check("public.unreadable")
    assert mirrored(mirror.http, "public.reserved").num_rows == 2
    assert mirrored(mirror.http, "public.dropped").num_rows == 1
    assert mirror.copies("public.other") == 1


def test_a_renamed_table_goes_on_under_its_old_name(mirror):
    create(mirror, "t")
    mirror.start("t")
    mirror.sql("ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (2)")
    assert mirror.check("public.u", "public.t").num_rows == 2
    assert "public.t has been renamed to public.u" in mirror.settle()["warnings"][0]
    mirror.restart()
    mirror.sql("INSERT INTO u VALUES (3)")
    assert mirror.check("public.u", "public.t").num_rows == 3
    assert mirror.copies("public.t") == 1


def test_a_schema_brings_its_later_tables_and_says_what_it_passes_by(mirror):
    mirror.sql("CREATE SCHEMA shop")
    create(mirror, "shop.first", "shop.unwanted", "elsewhere")
    mirror.start(schemas=["shop"], without=["shop.unwanted"])
    create(mirror, "shop.later")
    mirror.sql("""
        CREATE UNLOGGED TABLE shop.scratch AS SELECT 1 n; CREATE VIEW shop.v AS SELECT 1;
        CREATE TABLE shop.parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE shop.part PARTITION OF shop.parted DEFAULT; INSERT INTO shop.parted VALUES (1)
    """)
    source = mirror.settle()
    assert sorted(source["tables"]) == ["shop.first", "shop.later", "shop.parted"]
    assert source["warnings"] == ["shop.scratch is not mirrored: it is unlogged"]

    mirror.sql("ALTER TABLE shop.scratch SET LOGGED; ALTER TABLE shop.parted DETACH PARTITION shop.part")
    mirror.sql("UPDATE shop.later SET name = 'new'")
    mirror.settle()
    for table in ("first", "later", "parted", "part", "scratch"):
        mirror.check(f"shop.{table}")


def test_children_that_a_select_leaves_out_are_not_mirrored(mirror, postgres, database):
    create(mirror, "t")
    mirror.sql("""
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF parted FOR VALUES IN (1, 2); INSERT INTO parted VALUES (1)
    """)
    mirror.start("t", "parted", "part")
    with postgres.connect(database) as other:
        other.execute("CREATE TEMPORARY TABLE mine () INHERITS (t); INSERT INTO mine VALUES (2)")
        mirror.sql("UPDATE t SET name = 'new'")
        assert mirror.check("public.t").num_rows == 1
        assert mirror.copies("public.t") == 1
    if postgres.version < 14:
        return
    with postgres.connect(database) as reader, postgres.connect(database) as migration:
        reader.execute("BEGIN; SELECT FROM parted")
        migration.execute("SET lock_timeout = '50ms'")

        def is_left_half_done():
            with suppress(psycopg.errors.LockNotAvailable):
                migration.execute("ALTER TABLE parted DETACH PARTITION part CONCURRENTLY")
            return migration.execute("SELECT FROM pg_inherits WHERE inhdetachpending").rowcount

        eventually(is_left_half_done)
    mirror.settle()
    mirror.sql("INSERT INTO part VALUES (2)")
    assert mirror.check("public.parted").num_rows == 0
    assert mirror.check("public.part").num_rows == 2


def files_with(folder, text):
    def content(path):
        return str(pq.read_table(path).to_pydict()).encode() if path.suffix == ".parquet" else path.read_bytes()

    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in content(path)]


def test_an_excluded_value_reaches_no_file_whatever_is_renamed_or_moved(postgres, database, tmp_path):
    columns = f"id int PRIMARY KEY, name text DEFAULT 'visible', secret text DEFAULT '{SECRET}'"
    excluded = ["column_renamed.secret", "table_renamed.secret", "parted.secret", "archive.secret"]
    with open_mirror(postgres, database, tmp_path) as mirror:
        mirror.sql(f"""
            CREATE TABLE column_renamed ({columns}); CREATE TABLE table_renamed ({columns});
            CREATE TABLE parted ({columns}) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF parted DEFAULT;
            CREATE TABLE archive ({columns}); CREATE TABLE events ({columns}) PARTITION BY LIST (id)
        """)
        tables = [entry.partition(".")[0] for entry in excluded]
        mirror.sql("; ".join(f"INSERT INTO {table} VALUES (1)" for table in tables))
        mirror.start(schemas=["public"], exclude=excluded)
        mirror.sql("; ".join(f"INSERT INTO {table} VALUES (2)" for table in tables))
        mirror.sql("ALTER TABLE table_renamed RENAME TO moved; ALTER TABLE moved DROP secret")
        mirror.sql(f"ALTER TABLE moved ADD secret text DEFAULT '{SECRET}'")
        mirror.settle()
    with postgres.connect(database) as connection:
        connection.execute("""
            ALTER TABLE column_renamed RENAME secret TO hidden; INSERT INTO column_renamed VALUES (3);
            ALTER TABLE moved RENAME secret TO hidden; INSERT INTO moved VALUES (3);
            ALTER TABLE parted DETACH PARTITION part; ALTER TABLE events ATTACH PARTITION archive DEFAULT
        """)
    with open_mirror(postgres, database, tmp_path) as mirror:
        source = mirror.settle()
        counts = {"column_renamed": 3, "table_renamed": 3, "moved": 3, "parted": 0, "part": 2, "events": 2}
        for table, count in counts.items():
            rows = mirrored(mirror.http, f"public.{table}")
            assert (rows.column_names, rows.num_rows) == (["id", "name"], count), table
        assert any(warning.startswith("public.events.secret is left out") for warning in source["warnings"])
    assert files_with(tmp_path, "visible")
    assert files_with(tmp_path, SECRET) == []


def test_a_slip_in_an_exclusion_lets_nothing_through(mirror):
    mirror.sql(f"CREATE TABLE users (id int PRIMARY KEY, secret text); INSERT INTO users VALUES (1, '{SECRET}')")
    for slip in ("users.secrt", "users.Secret", "user.secret"):
        assert f"no column public.{slip}" in mirror.put(schemas=["public"], exclude=[slip]).error(400)
    assert "in no table of this mirror" in mirror.put("users", exclude=["pubic.users.secret"]).error(400)
    assert "cannot be excluded" in mirror.put("users", exclude=["users.id"]).error(400)
    assert mirror.http.get("/v1/tables").ok() == {"tables": []}
    assert mirror.slots() == []
