"""The test server's restores and failovers do to a database what real ones do."""

import pytest

from tests.support.postgres import Postgres, find_programs


def run(server, text):
    with server.connect() as connection:
        cursor = connection.execute(text)
        return cursor.description and [value for (value,) in cursor]


def timeline(server):
    return run(server, "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)::int")[0]


@pytest.fixture
def server():
    with Postgres(fsync="off") as server:
        run(server, "CREATE TABLE t AS SELECT 1 AS n")
        yield server


def test_a_variable_says_where_a_version_is(tmp_path, monkeypatch):
    monkeypatch.setenv("RTD_POSTGRES_99", str(tmp_path))
    assert find_programs(99) is None
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/initdb").touch()
    assert find_programs(99) == tmp_path / "bin"


def test_a_restore_loses_later_writes_and_keeps_slots(server):
    run(server, "SELECT 1 FROM pg_create_logical_replication_slot('s', 'pgoutput')")
    of_running = server.back_up()
    run(server, "INSERT INTO t VALUES (2)")
    server.stop()
    of_stopped = server.back_up()

    server.restore(of_running)
    assert (run(server, "TABLE t"), timeline(server)) == ([1], 1)
    assert run(server, "SELECT slot_name FROM pg_replication_slots") == ["s"]
    server.restore(of_stopped, new_timeline=True)
    assert (run(server, "TABLE t"), timeline(server)) == ([1, 2], 2)


def test_a_standby_follows_and_takes_its_primarys_place(server):
    with server.standby() as standby:
        run(server, "INSERT INTO t VALUES (2)")
        standby.wait_for_replay(server)
        assert run(standby, "TABLE t") == [1, 2]
        server.stop()
        standby.promote()
        standby.stop()
        standby.start(port=server.port)
        assert standby.url() == server.url()
        assert timeline(standby) == 2
