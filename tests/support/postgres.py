"""A PostgreSQL server of the test's own, on loopback, and a check that a mirror equals its source."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pyarrow as pa
from psycopg import sql

from tests.support.daemon import eventually, free_port
from tests.support.prerequisites import require

PGBENCH_TABLES = [f"public.pgbench_{name}" for name in ("accounts", "branches", "tellers", "history")]


def find_programs():
    """The newest of Debian's versions, or else the one on the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = found[-1] if found else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


class Postgres:
    """`with Postgres() as server:`. Its folder is made in `parent`. Keyword arguments are the server's settings."""

    def __init__(self, parent=None, /, **settings):
        self._parent = parent
        self._programs = find_programs()
        require(self._programs, "needs PostgreSQL's server programs, as in Debian's package postgresql")
        self.port, self.password = free_port(), secrets.token_hex(12)
        local = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        self.settings = local | {"wal_level": "logical", "max_replication_slots": 30, "lc_messages": "C"} | settings
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        # PostgreSQL refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}
        self._process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="rtd-postgres-", dir=self._parent))
        try:
            (self.folder / "password").write_text(self.password)
            if self._user:
                os.chown(self.folder, self._user["user"], self._user["group"])
            flags = "-D data -U postgres -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
            initdb = self._spawn("initdb", *flags.split())
            assert initdb.wait() == 0, self.log
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        if self._process:
            self.stop("immediate")
        shutil.rmtree(self.folder)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def start(self):
        self._process = self._spawn("postgres", "-D", "data", *(f"--{k}={v}" for k, v in self.settings.items()))
        eventually(self._answers, 120)
        return self

    def stop(self, mode="fast"):
        """`immediate` is a crash, after which the server has to recover."""
        self._process.send_signal({"fast": signal.SIGINT, "immediate": signal.SIGQUIT}[mode])
        self._process.wait(60)

    def url(self, database="postgres", user="postgres", password=None):
        return f"postgresql://{user}:{password or self.password}@127.0.0.1:{self.port}/{database}"

    def connect(self, database="postgres"):
        return psycopg.connect(self.url(database), autocommit=True, client_encoding="UTF8")

    @contextmanager
    def pgbench(self, *arguments):
        """A running pgbench, which is killed if it outlives the block."""
        command = [self._programs / "pgbench", *map(str, arguments), self.url()]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=self._environment, **output) as process:
            try:
                yield process
            finally:
                process.kill()

    def prepare_pgbench(self, scale):
        with self.pgbench("--initialize", "--quiet", "--scale", scale) as process:
            output = process.communicate()[0]
            assert process.returncode == 0, output

    def _spawn(self, program, *arguments):
        with (self.folder / "log").open("ab") as log:
            command = [self._programs / program, *arguments]
            return subprocess.Popen(
                command, cwd=self.folder, env=self._environment, stdout=log, stderr=log, **self._user
            )

    def _answers(self):
        assert self._process.poll() is None, self.log
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True


def catch_up(http, connection, name, timeout_s=60):
    """Wait until the source has written all that is committed now, and return its description."""
    # The position passes the log's end only at the end of a record, which a transaction's commit makes sure of.
    connection.execute("SELECT pg_logical_emit_message(true, 'test', '')")
    (end,) = connection.execute("SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint").fetchone()

    def caught_up():
        source = http.get(f"/v1/sources/{name}").ok()
        assert source["state"] != "stopped", source["last_error"]
        return (source["position_number"] or 0) >= end and source

    return eventually(caught_up, timeout_s)


def mirrored(http, table):
    reply = http.get(f"/v1/tables/{table}/rows", headers={"accept": "application/vnd.apache.arrow.stream"})
    assert reply.status == 200, reply.body
    return pa.ipc.open_stream(reply.body).read_all()


def original(connection, table, schema):
    """A table's rows as the driver reads them, which shares no code with the mirror."""
    cursor = connection.execute(sql.SQL("SELECT * FROM {}").format(sql.Identifier(*table.split(".", 1))))
    names = [column.name for column in cursor.description]
    assert sorted(names) == sorted(schema.names)
    return pa.Table.from_pylist([dict(zip(names, row, strict=True)) for row in cursor], schema)


def assert_mirrored(http, connection, table, target=None):
    """Returns the source's rows. Their columns must be of types that Arrow can sort."""
    ours = mirrored(http, target or table)
    theirs = original(connection, table, ours.schema)
    order = [(name, "ascending") for name in ours.schema.names]
    ours, theirs = ours.sort_by(order), theirs.sort_by(order)
    assert ours.equals(theirs), f"{table}: {len(ours)} rows in rtd and {len(theirs)} in PostgreSQL\n{ours}\n{theirs}"
    return theirs
