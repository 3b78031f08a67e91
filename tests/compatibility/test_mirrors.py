"""A mirror that a release has made goes on after the upgrade, with no new copy."""

import re

import pytest

from tests.support.daemon import Daemon, eventually
from tests.support.postgres import Postgres, assert_mirrored, catch_up

pytestmark = pytest.mark.compatibility

NAMES = ["public.keyed", "public.keyless", "public.parted", "public.idle"]
TABLES = """
    CREATE TABLE keyed (id int PRIMARY KEY, note text); CREATE TABLE keyless (id int, note text);
    CREATE TABLE parted (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (5); CREATE TABLE high PARTITION OF parted DEFAULT;
    CREATE TABLE idle (id int PRIMARY KEY); INSERT INTO idle VALUES (1)
"""
LARGE_ROWS = 60_000


@pytest.fixture
def postgres():
    with Postgres(fsync="off") as server, server.connect() as connection:
        connection.execute(TABLES)
        insert(connection, 1, 2)
        yield server


def insert(connection, first, last):
    """One transaction, in which the tables' changes take turns."""
    body = "; ".join(f"INSERT INTO {table} VALUES (n, 'row')" for table in NAMES[:3])
    connection.execute(f"DO $$ BEGIN FOR n IN {first}..{last} LOOP {body}; END LOOP; END $$")


def put(daemon, url):
    return daemon.http.put("/v1/sources/m", json={"type": "postgres", "url": url, "tables": NAMES})


def upgrade(daemon, connection):
    daemon.release = None
    daemon.restart()
    return catch_up(daemon.http, connection, "m")


def assert_goes_on(daemon, connection):
    connection.execute("UPDATE parted SET id = 0 WHERE id = 7; DELETE FROM keyed WHERE id = 1")
    insert(connection, 1_000_000, 1_000_001)
    catch_up(daemon.http, connection, "m")
    for table in NAMES:
        assert_mirrored(daemon.http, connection, table)
    assert "will copy" not in daemon.log
    assert "Traceback" not in daemon.log
    assert len(connection.execute("TABLE pg_replication_slots").fetchall()) == 1


def test_a_mirror_that_was_stopped_goes_on_and_recommends_a_check(release, postgres, tmp_path):
    with postgres.connect() as connection, Daemon(tmp_path, release=release) as daemon:
        put(daemon, postgres.url()).ok()
        catch_up(daemon.http, connection, "m")
        insert(connection, 3, 6)
        catch_up(daemon.http, connection, "m")
        assert daemon.stop() == 0
        insert(connection, 7, 9)

        source = upgrade(daemon, connection)
        assert source["stale"] == {}
        assert sum("run `rtd mirror --verify m`" in warning for warning in source["warnings"]) == len(NAMES)
        assert_goes_on(daemon, connection)
        for table in NAMES:
            assert daemon.http.post(f"/v1/sources/m/tables/{table}/verify").ok()["equal"]
        assert "--verify" not in str(daemon.http.get("/v1/sources/m").ok()["warnings"])

        daemon.restart()
        catch_up(daemon.http, connection, "m")
        assert "will copy" not in daemon.log


def test_a_transaction_that_was_applied_in_part_lands_exactly_once(release, postgres, tmp_path):
    def count():
        return daemon.http.get("/v1/tables/public.keyless/count").ok()["count"]

    with postgres.connect() as connection, Daemon(tmp_path, release=release, memory="64MiB") as daemon:
        put(daemon, postgres.url()).ok()
        catch_up(daemon.http, connection, "m")
        insert(connection, 3, LARGE_ROWS)
        eventually(lambda: count() > 2)
        daemon.kill()

        source = upgrade(daemon, connection)
        assert 0 < source["rows"] < 3 * (LARGE_ROWS - 2), "the kill must fall inside the transaction"
        assert_goes_on(daemon, connection)


def test_a_mirror_with_an_administrators_publications_goes_on(release, postgres, tmp_path):
    with postgres.connect() as connection, Daemon(tmp_path, release=release) as daemon:
        connection.execute("CREATE ROLE reader LOGIN REPLICATION PASSWORD 'open-sesame'")
        connection.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader")
        url = postgres.url(user="reader", password="open-sesame")
        connection.execute(re.search("superuser run: (.*)", put(daemon, url).error(400))[1])
        put(daemon, url).ok()
        catch_up(daemon.http, connection, "m")
        insert(connection, 3, 9)

        stale = upgrade(daemon, connection)["stale"]
        assert list(stale) == ["public.parted"]
        assert_goes_on(daemon, connection)

        # Each publication gives its own advice.
        while stale:
            connection.execute(re.search("administrator run: (.*)", stale["public.parted"])[1])
            stale = catch_up(daemon.http, connection, "m")["stale"]
        connection.execute("UPDATE parted SET note = 'changed'")
        catch_up(daemon.http, connection, "m")
        for table in NAMES:
            assert_mirrored(daemon.http, connection, table)
