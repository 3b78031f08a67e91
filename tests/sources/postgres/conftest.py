import itertools
from contextlib import contextmanager
from pathlib import Path

import pytest

from rtd.sources.postgres import checkpoints, watching
from tests.support.daemon import eventually, running_server
from tests.support.postgres import Postgres, assert_mirrored, catch_up

_numbers = itertools.count()
_SLOW = ("command", "migrations", "positions", "publications", "restores", "servers", "streams", "tables", "troubles")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker, so one PostgreSQL. The slow modules are left to `make test-mirror`."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("postgres"))
            if item.path.stem.removeprefix("test_") in _SLOW:
                item.add_marker(pytest.mark.mirror)


@pytest.fixture(scope="session")
def postgres():
    # The spellings of values are as unlike the mirror's as they can be.
    odd = {"TimeZone": "Asia/Kathmandu", "bytea_output": "escape", "extra_float_digits": -3}
    with Postgres(fsync="off", **odd) as server:
        yield server


def _behind(source):
    """The stale tables, but for those that an old version of PostgreSQL keeps so for good."""
    return {table for table, cause in source["stale"].items() if "before version 15" not in cause}


class Mirror:
    """A source named `m`, with a database and a daemon of its own."""

    def __init__(self, url, connection, http):
        self.url, self.connection, self.http = url, connection, http
        self.sql = connection.execute

    def put(self, *tables, **settings):
        return self.http.put("/v1/sources/m", json={"type": "postgres", "url": self.url, "tables": tables} | settings)

    def start(self, *tables, **settings):
        self.put(*tables, **settings).ok()
        return self.catch_up()

    def restart(self):
        self.http.post("/v1/sources/m/restart").ok()

    def describe(self):
        return self.http.get("/v1/sources/m").ok()

    def catch_up(self):
        return catch_up(self.http, self.connection, "m")

    def settle(self):
        """Wait until every table has all that is committed now, and return the source's description."""

        def is_settled():
            source = self.catch_up()
            return source["state"] == "following" and not _behind(source) and source

        return eventually(is_settled)

    def check(self, table, target=None):
        """Assert that the table is equal as soon as it is not reported as stale, and return its rows."""
        eventually(lambda: (target or table) not in _behind(self.catch_up()))
        return assert_mirrored(self.http, self.connection, table, target)

    def trouble(self, table, words):
        """Wait until the table is stale for a cause that has these words, and return the cause."""
        return eventually(lambda: words in (cause := self.describe()["stale"].get(table, "")) and cause)

    def copies(self, table):
        """How many copies of the table this daemon has made."""
        jobs = self.http.get(f"/v1/tables/{table}/jobs").ok()["jobs"]
        return sum(job["kind"] == "copy" and job["offset"] is not None for job in jobs)

    def failure(self):
        eventually(lambda: self.describe()["state"] == "stopped")
        return self.describe()["last_error"]

    def slots(self):
        ours = "SELECT slot_name::text FROM pg_replication_slots WHERE database = current_database()"
        return [name for (name,) in self.sql(ours)]


@contextmanager
def new_database(postgres, options=""):
    name = f"test_{next(_numbers)}"
    with postgres.connect() as connection:
        connection.execute(f"CREATE DATABASE {name} {options}")
        yield name
        in_use = "SELECT 1 FROM pg_replication_slots WHERE active AND database = %s"
        eventually(lambda: not connection.execute(in_use, [name]).fetchall())
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def open_mirror(postgres, database, folder):
    """With 64 MiB, so that transactions are whole up to 2 MiB, and with a frequent look at the catalog.

    Opening the same folder again is a restart of the daemon.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watching, "pause_after", lambda look_s: max(0.05, 5 * look_s))
        patch.setattr(checkpoints, "_INTERVAL_S", 0.2)
        with postgres.connect(database) as connection, running_server(folder, memory="64MiB") as server:
            yield Mirror(postgres.url(database), connection, server.http)


@pytest.fixture
def database(postgres):
    with new_database(postgres) as name:
        yield name


@pytest.fixture
def mirror(postgres, database, tmp_path):
    with open_mirror(postgres, database, tmp_path) as opened:
        yield opened
