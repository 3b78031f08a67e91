"""A mirror named `m` whose daemon and whose PostgreSQL may both come and go."""

import errno
import secrets
import shutil
from contextlib import ExitStack, contextmanager

from rtd.sources.postgres import checkpoints, guard, watching
from rtd.sources.postgres.position import Checkpoint
from rtd_backends.local import LocalBackend
from tests.support.daemon import eventually, running_server
from tests.support.postgres import assert_mirrored, catch_up

TABLES = """
    CREATE TABLE busy (id int PRIMARY KEY, note text); INSERT INTO busy VALUES (1, 'first');
    CREATE TABLE idle (id int PRIMARY KEY, note text); INSERT INTO idle VALUES (1, 'first')
"""
BOTH = {"public.busy", "public.idle"}


class Site:
    """`url` is what the mirror is given. The test's own statements go to `postgres`, which a failover changes."""

    def __init__(self, postgres, database, folder):
        self.postgres = postgres
        self.database = database
        self.folder = folder
        self.url = postgres.url(database)
        self.daemon = None
        self._running = ExitStack()

    @property
    def http(self):
        return self.daemon.http

    def start(self, **settings):
        self.daemon = self._running.enter_context(running_server(self.folder, **settings))

    def stop(self):
        self._running.close()

    def crash(self):
        """Stop, and leave the tables' files as `kill -9` would have. The state directory is of no use after that."""
        tables = self.folder / "warehouse/public.db"
        kept = shutil.copytree(tables, self.folder / "crashed")
        self.stop()
        shutil.rmtree(tables)
        kept.rename(tables)

    def sql(self, text):
        """The first value of each row, if the statement gives rows."""
        with self.postgres.connect(self.database) as connection:
            cursor = connection.execute(text)
            return cursor.description and [row[0] for row in cursor]

    def put(self, *tables, **settings):
        document = {"type": "postgres", "url": self.url, "tables": tables or ["busy", "idle"]} | settings
        return self.http.put("/v1/sources/m", json=document)

    def mirror(self, *tables, **settings):
        """Add the mirror, and return the ids of its copies once it follows."""
        self.put(*tables, **settings).ok()
        self.check()
        return self.copies()

    def recopy(self, table):
        self.http.post(f"/v1/sources/m/tables/{table}/recopy").ok()

    def describe(self):
        return self.http.get("/v1/sources/m").ok()

    def stale(self, table):
        """Wait until a lasting cause makes the table stale, and return what `/readyz` says of it."""
        eventually(lambda: "--without" in self.describe()["stale"].get(table, ""))
        return self.http.get("/readyz").ok()["problems"][table]

    def check(self, *stale):
        """Once the mirror has caught up, just these tables are stale, and all others equal PostgreSQL's."""
        with self.postgres.connect(self.database) as connection:
            source = catch_up(self.http, connection, "m", 30)
            assert source["stale"].keys() == set(stale), source["stale"]
            for table in set(source["tables"]) - set(stale):
                assert_mirrored(self.http, connection, table)

    def checkpoints(self):
        return list((self.folder / "warehouse/.rtd/mirrors").glob("*.json"))

    def entries(self):
        (path,) = self.checkpoints()
        return Checkpoint.decode(path.read_bytes(), path.name).tables

    def copies(self):
        return {name: entry.copy for name, entry in self.entries().items()}

    def copied_since(self, copies):
        return {name for name, copy in self.copies().items() if copy != copies.get(name)}

    def slots(self):
        ours = "database = current_database() AND NOT temporary"
        return self.sql(f"SELECT slot_name::text FROM pg_replication_slots WHERE {ours}")

    def lsn(self):
        return self.sql("SELECT (pg_current_wal_flush_lsn() - '0/0')::int8")[0]

    def confirmed(self):
        (slot,) = self.slots()
        return self.sql(
            f"SELECT (confirmed_flush_lsn - '0/0')::int8 FROM pg_replication_slots WHERE slot_name = '{slot}'"
        )[0]

    def wait_until_confirmed(self):
        end = self.lsn()
        eventually(lambda: self.confirmed() >= end)

    def wait_until_released(self):
        eventually(lambda: not self.sql("SELECT 1 FROM pg_replication_slots WHERE active AND slot_type = 'logical'"))

    def fill_log(self, size):
        self.sql(f"SELECT pg_logical_emit_message(true, 'filler', repeat('x', {size}))")


@contextmanager
def open_site(postgres, folder, monkeypatch):
    """A new database with `TABLES`, and a daemon that does in moments what would take it seconds."""
    monkeypatch.setattr(watching, "pause_after", lambda _: 0.05)
    monkeypatch.setattr(checkpoints, "_INTERVAL_S", 0.1)
    monkeypatch.setattr(guard, "_PAUSE_S", 0.1)
    database = f"site_{secrets.token_hex(4)}"
    with postgres.connect() as connection:
        connection.execute(f"CREATE DATABASE {database}")
    site = Site(postgres, database, folder)
    try:
        site.sql(TABLES)
        site.start()
        yield site
    finally:
        site.stop()
        if site.postgres is postgres and postgres.is_running:
            site.wait_until_released()
            with postgres.connect() as connection:
                connection.execute(f"DROP DATABASE IF EXISTS {database} WITH (FORCE)")


@contextmanager
def failing_storage(monkeypatch, part):
    """During the block, the warehouse fails for every path that has this text in it."""

    def failing(method):
        async def call(self, path, *arguments):
            if part in path:
                raise OSError(errno.EIO, "the disk is on fire")
            return await method(self, path, *arguments)

        return call

    with monkeypatch.context() as patches:
        for name in ("read", "write", "create", "list", "delete"):
            patches.setattr(LocalBackend, name, failing(getattr(LocalBackend, name)))
        yield
